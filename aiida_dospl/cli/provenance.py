"""What a profile holds and where it came from: ``list``, ``show``, ``trace``, ``gather`` and ``verify``."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from aiida_dospl import __version__
from aiida_dospl.cli import cut, describe, emit, fields, filled_table, lookup, options, plotting, table, with_profile
from aiida_dospl.cli.launch import campaign_lines
from aiida_dospl.output import format_settings

Row = dict[str, Any]
NEWEST, SCREENFUL, _FEW = 50, 15, 8  # rows of `list`, of `trace`, and of a library or `gather`, without --all
_KINDS = ("dos", "spectrum", "model", "prediction", "predictions", "score", "validation", "scan", "screen")
_SEE_ALL = "; --all shows them"


@click.command("list")
@click.option("--kind", multiple=True, type=click.Choice(_KINDS, False), help="One at a time, for several.")
@click.option("--elements", multiple=True, metavar="SYMBOLS", help="With all of these, as Cu,Ni; others may be there.")
@options.FRACTION_LIMITS
@options.MILLER
@click.option("--band-centre", **options.INTERVAL, help="Between these, in eV.")
@click.option("--min-sigma", type=float, help="Scores, validations and cross-validated models that reach this.")
@click.option("--model", type=options.NodeType("model"), help="Made from this model.")
@click.option("--group", type=options.existing_group, help="Members of this group.")
@click.option("--all", "everything", is_flag=True, help=f"More than the newest {NEWEST}; --json always has all.")
@options.JSON
@with_profile
def list_command(kind: list[str], elements: list[str], everything: bool, as_json: bool, **filters: Any) -> None:
    """List spectra, models, predictions, scores and screens."""
    from aiida_dospl.nodes.queries import find, rows_of

    query = find(*kind, elements=options.split_elements(elements), **filters)
    total, rows = query.count(), rows_of(query, None if everything or as_json else NEWEST)
    lines = _node_table(rows) if rows else ["Nothing was found. `import`, `adopt` and `example` store spectra."]
    if total > len(rows):
        lines.append(f"These are the newest {len(rows)} of {total:,}: filter them, or give --all.")
    emit(rows, lines, as_json)


def _node_table(rows: list[Row]) -> list[str]:
    def cells(row: Row) -> Row:
        names = {"pk": row["pk"], "kind": row["kind"], "label": row["label"] or None, "system": _system(row)}
        figures = {"centre/eV": row["band_centre"], "sigma": row["sigma"]}
        return names | figures | {"status": "superseded" if row["superseded"] else ""}

    return filled_table([cells(row) for row in rows])


def _system(row: Row) -> str | None:
    from aiida_dospl.structures.lattices import format_miller

    if row["formula"]:
        return row["formula"] + (format_miller(row["miller"]) if row["miller"] else "")
    symbols = row.get("elements") or ()
    elements = f"{len(symbols)} elements" if len(symbols) > _FEW else "-".join(symbols)
    return f"{row['count']:,} of {elements}" if row.get("count") and elements else elements or None


@click.command("show")
@click.argument("node", type=options.NodeType())
@options.JSON
def show_command(node: Any, as_json: bool) -> None:
    """Show a spectrum, model, prediction or score, or a campaign's progress."""
    from aiida_dospl.nodes.campaign import describe_campaign, is_campaign

    if is_campaign(node):
        emit(facts := describe_campaign(node), campaign_lines(facts), as_json)
    else:
        emit(*describe.describe(node), as_json)


@click.command("trace")
@click.argument("node", type=options.NodeType())
@click.option("--graph", type=options.PLOT_FILE, help="Draw it, as .png, .svg or .pdf.")
@click.option("--all", "everything", is_flag=True, help="Every row of the tables, not a screenful.")
@options.OVERWRITE
@options.JSON
def trace_command(node: Any, graph: Path | None, everything: bool, overwrite: bool, as_json: bool) -> None:
    """Show where a curve came from, and what depends on it.

    For a prediction, screen or model: the training spectra, nearest first, with their files and SHA-256 checksums or
    their calculations, the nearest cells of the pretrained model's library, and all settings and versions. For a DOS,
    a structure, a calculation or a work chain: the models and predictions that would be wrong if it were.
    """
    from aiida_dospl.nodes.trace import trace

    found, most = trace(node), None if everything else SCREENFUL
    if graph:
        from aiida_dospl.plotting.graph import plot_trace

        plotting.save_figure(plot_trace(found), graph, overwrite)
    lines = _trace_heading(found)
    if training := found["training"]:
        order = "" if training[0]["distance"] is None else ", nearest first"
        runs = cut(_run_table(training[:most], found["dft_settings"]), len(training), most, _SEE_ALL)
        lines += ["", f"Trained on {len(training)} spectra{order}:", *runs]
    if cells := found["library"]:
        order, few = "" if cells[0]["distance"] is None else ", nearest first", most and _FEW
        columns = "distance", "shape", "lattice", "atoms"
        listed = [{"cell": c["name"], "system": _system(c)} | {name: c[name] for name in columns} for c in cells[:few]]
        runs = cut(filled_table(listed), len(cells), few, _SEE_ALL)
        whose = "Its prior was trained" if training else "Trained"
        lines += ["", f"{whose} on a library of {len(cells):,} DFT cells (pk {cells[0]['pk']}){order}:", *runs]
    for run in found["references"]:
        heading = "Came from:" if run["pk"] == node.pk else "Compared with:"
        lines += ["", heading, *_run_table([run | {"distance": None}], found["dft_settings"])]
    if rows := sorted(found["dependents"], key=lambda row: row["kind"] != "model"):
        lines += ["", f"These depend on it: {_counts(Counter(row['kind'] for row in rows).items())}"]
        lines += cut(_node_table(rows[:most]), len(rows), most, _SEE_ALL)
    else:
        lines += ["", "Nothing depends on it."]
    emit(found, lines, as_json)


def _trace_heading(trace: Row) -> list[str]:
    node, model, screen = trace["node"], trace["model"], trace["screen"]
    kind = "DOS" if node["kind"] == "dos" else node["kind"][:1].upper() + node["kind"][1:]
    asked = {name: value for name, value in (trace["options"] or {}).items() if value not in (False, "all", None)}
    sigma = f", cross-validated sigma {model['sigma']:.3f}" if model and model["sigma"] is not None else ""
    facts = fields(
        ("system", _system(node)),
        ("options", format_settings(asked)),
        ("screen", screen and f"rank {screen['rank']} of {_name(screen)}"),
        ("model", model and _name(model) + sigma),
        ("prior", ", from ".join(map(_name, trace["priors"]))),
        ("settings", model and format_settings(model["settings"])),
        ("DFT", format_settings(trace["dft_settings"])),
        ("versions", "; ".join(f"{name} {', '.join(numbers)}" for name, numbers in trace["versions"].items())),
    )
    return [_name(node) if node["kind"] == node["label"] else f"{kind} {_name(node)}", *facts]


def _name(row: Row) -> str:
    name = f"{row['label']} (pk {row['pk']})" if row["label"] else f"pk {row['pk']}"
    return f"{name}, superseded" if row["superseded"] else name


def _counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{kind} ({count:,})" for kind, count in counts)


def _run_table(runs: list[Row], shared_settings: Row) -> list[str]:
    def cells(run: Row) -> Row:
        source = ", ".join(f"{file['name']} {file['sha256'][:12]}" for file in run["sources"]) or "no file"
        if job := run["calculation"]:
            source = f"{job['process']} {job['pk']}, {'@'.join(filter(None, [job['code'], job['computer']]))}"
        apart = {
            name: value for name, value in run["settings"].items() if name not in (*shared_settings, "fermi_energy")
        }
        names = {"pk": run["pk"], "spectrum": run["label"] or None, "system": _system(run), "distance": run["distance"]}
        return names | {"source": source.rstrip(", "), "own settings": format_settings(apart)}

    return filled_table([cells(run) for run in runs])


@click.command("gather")
@click.argument("model", type=options.NodeType("model"))
@options.new_group("The group to fill.  [default: MODEL-evidence]")
@click.option("--all", "everything", is_flag=True, help=f"More than {_FEW} of each kind of private data.")
@options.JSON
def gather_command(model: Any, group: str | None, everything: bool, as_json: bool) -> None:
    """Gather a model's evidence into a group, to archive.

    That is the model with its training spectra, validations, predictions, scores, screens and reference runs. It lists
    the host names, accounts, paths and e-mail addresses that AiiDA would publish with them, and refuses a POTCAR under
    any name. Run it again to add later results, or with another model and the same group.
    """
    from aiida_dospl.nodes.evidence import gather

    evidence, archived, private = gather(model, group)
    counts = Counter(map(lookup.type_of, evidence.nodes))
    rows, most = [], None if everything else _FEW
    for kind, values in private.items():
        # Paths below another that is listed come last, as each job has a folder of its own.
        roots = tuple(value.partition("{")[0].rstrip(os.sep) + os.sep for value in values)
        ordered = sorted(values, key=lambda value: value.startswith(roots) and "{" not in value)
        first, *others = cut(ordered[:most], len(values), most, _SEE_ALL) or ["none"]
        rows += [(kind, first), *(("", value) for value in others)]
    lines = [
        f"The group {evidence.label} holds {_counts(sorted(counts.items()))}",
        f"With their provenance, its archive has {len(archived):,} nodes, and would publish:",
        *fields(*rows),
        f"To write it:\n  verdi archive create --groups {shlex.quote(evidence.label)} -- evidence.aiida",
    ]
    emit({"group": evidence.label, "members": counts, "nodes": len(archived), "private": private}, lines, as_json)


@click.command("verify")
@click.argument("node", type=options.NodeType("model", "prediction", "predictions", "screen"))
@options.JSON
def verify_command(node: Any, as_json: bool) -> None:
    """Recompute a model, prediction or screen, and compare.

    The model is trained again from its stored spectra and settings, and the pretrained one is compared with the
    bundled file; nothing is stored. The exit status is 1 unless the largest difference is under 0.1% of the peak.
    """
    from aiida_dospl.calculations.verify import verify

    def share(gap: float | None) -> str:
        return "one of system, grid or settings" if gap is None else f"{100 * gap:.3g}% of the peak"

    result = verify(node)
    lines = [f"{lookup.name_of(node)} was made with aiida-dospl {result['made_with']}, and this is {__version__}."]
    if (version := result["trained_with"]) not in (None, result["made_with"]):
        lines.append(f"Its model was trained with aiida-dospl {version}.")
    rows = [[name, share(gap)] for name, gap in result["differences"].items()]
    lines += table(rows, ["compared", "largest difference"])
    gap = f"the largest difference is {share(result['largest'])}, and the limit {result['tolerance']:.1%}"
    verdicts = {
        "verified": f"Verified: {gap}.",
        "damaged": f"NOT verified: it was altered or damaged, as {gap}.",
        "method changed": "NOT recomputed: the method has changed since. These checks show no damage; to recompute "
        f"it, install aiida-dospl {version}.",
    }
    lines.append(verdicts[result["outcome"]])
    emit(result, lines, as_json)
    if not result["verified"]:
        sys.exit(1)
