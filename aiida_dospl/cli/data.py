"""Data into and out of a profile: ``import``, ``adopt``, ``example`` and ``export``."""

import logging
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from aiida_dospl.cli import convert, emit, filled_table, lookup, open_profile, options, orm, store, table, with_profile
from aiida_dospl.errors import InputError

_INTERRUPTED = 130  # a shell's exit status after Ctrl-C
_LOG = logging.getLogger(__name__)


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.FILE)
@options.new_group("The group that gets the spectra; a dry run needs none.")
@click.option("--channel", metavar="NAME", help="The main curve: s, p, d, f, total, t2g, eg or dz2.  [default: d]")
@click.option("--system", metavar="FORMULA", help="The cell's atoms, where the files name none.")
@options.MILLER
@click.option("--fermi-energy", type=float, metavar="EV", help="On the file's scale; 0 for tables that count from it.")
@click.option("--manifest", type=options.FILE, help="A table of such options by run.  [default: PATH/manifest.csv]")
@click.option("--window", **options.INTERVAL, help="What the grid must cover.  [default: -10 5]")
@click.option("--columns", metavar="NAMES", help="A table's columns, as in energy,d_up,d_down; - skips one.")
@click.option("--per", metavar="[atom|cell]", help="What a table is summed over, if its header does not say.")
@click.option("--spectrum", is_flag=True, help="The tables hold XPS, XRD or other spectra, in two columns.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Processes that read.  [default: all cores]")
@options.DRY_RUN
@options.JSON
def import_command(paths: list[Path], group: str | None, dry_run: bool, as_json: bool, **request: Any) -> None:
    """Read DFT output or tables, in whole trees, into a group.

    Each node is labelled by its path below PATH. Importing again adds only what is new, and replaces what was
    corrected. Among several runs, --fermi-energy and --per count only for those whose files are silent.
    The exit status is 1 if any run was refused.
    """
    from aiida_dospl.calculations.importing import import_runs
    from aiida_dospl.readers.discovery import find_jobs
    from aiida_dospl.readers.run import Request

    if group:
        open_profile()
    elif not dry_run:
        raise InputError("Name the group that gets the spectra with --group.")
    manifest, jobs = request.pop("manifest"), request.pop("jobs")
    planned, runs = find_jobs(paths, Request(**options.given(request)), manifest), []
    try:
        for outcome in import_runs(planned, group, dry_run, jobs):
            # A reader names its arguments as `fermi_energy`; here they are options.
            cause = outcome.cause and re.sub(r"`(\w+)`", lambda name: f"--{name[1].replace('_', '-')}", outcome.cause)
            runs.append(asdict(outcome) | {"cause": cause})
            _LOG.info("[%d/%d] %s", len(runs), len(planned), outcome.label)
    except KeyboardInterrupt:
        click.echo(f"\nStopped after {len(runs)} of {len(planned)} runs: repeat the command to go on.", err=True)
    counts = Counter(run["status"] for run in runs)
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "nothing"
    heading = "Dry run, with nothing stored" if dry_run else f"Group {group}"
    result = {"group": group, "dry_run": dry_run, "counts": counts, "runs": runs}
    emit(result, [*_import_lines(runs), f"{heading}: {summary}."], as_json)
    if len(runs) < len(planned):
        sys.exit(_INTERRUPTED)
    if counts["refused"] or counts["skipped"] == len(runs):
        sys.exit(1)


def _import_lines(runs: list[dict[str, Any]]) -> list[str]:
    """A table of what was read, then what was not, with each cause once."""
    read, unread = [run for run in runs if run["system"]], defaultdict(list)
    columns = {"label": "run", "status": "status", "pk": "pk", "system": "system", "band_centre": "centre/eV"}
    columns = {name: title for name, title in columns.items() if any(run[name] is not None for run in read)}
    rows = [[*(run[name] for name in columns), " ".join(run["notes"])] for run in read]
    for run in sorted((run for run in runs if run["cause"]), key=lambda run: run["status"] == "refused"):
        unread[run["status"], run["cause"]].append(run["label"])
    causes = [f"{status} {', '.join(labels)}: {cause}" for (status, cause), labels in unread.items()]
    return table(rows, [*columns.values(), "notes"]) + causes if read else causes


@click.command("adopt")
@click.argument("processes", nargs=-1, metavar="[PROCESS]...")
@click.option("--from-group", "sources", multiple=True, metavar="LABEL", help="Adopt every process in this group.")
@options.new_group("The group that gets the DOS nodes; created if new.", required=True)
@click.option("--channel", type=click.Choice(["s", "p", "d", "f", "total"]), default="d", show_default=True)
@options.MILLER
@click.option("--window", **options.INTERVAL, help="The energies to cover, in eV.  [default: -10 5]")
@options.DRY_RUN
@options.JSON
@with_profile
def adopt_command(processes: list[str], sources: list[str], group: str, as_json: bool, **choices: Any) -> None:
    """Turn finished aiida-vasp or aiida-quantumespresso runs into DOS nodes.

    A PROCESS is a calculation or a work chain, named by pk, UUID or label. Adopting one again adds nothing. One that
    is refused does not stop the others, and makes the exit status 1.
    """
    from aiida_dospl.calculations.adopt import adopt_into

    if group in sources:
        raise InputError(f"The group {group} holds the processes, so it could not be trained on: give another --group.")
    nodes = [lookup.find_node(name) for name in processes]
    for label in sources:
        if not (members := [node for node in lookup.find_group(label).nodes if isinstance(node, orm.ProcessNode)]):
            raise InputError(f"The group {label} holds no calculation or work chain: see `verdi group show {label}`.")
        nodes += lookup.oldest_first(members)
    if not nodes:
        raise InputError("There is nothing to adopt: give processes, or --from-group.")
    rows = [adopt_into(group, node, **choices) for node in {node.pk: node for node in nodes}.values()]
    columns = "process", "status", "pk", "label", "system", "band_centre"
    lines = table([[row.get(name) for name in columns] for row in rows], columns)
    lines += [f"{row['process']}: {note}" for row in rows for note in row["notes"]]
    adopted = sum(row["status"] != "refused" for row in rows)
    verb = "would be" if choices["dry_run"] else "are"
    emit(rows, [*lines, f"{adopted} of {len(rows)} {verb} in the group {group}."], as_json)
    if adopted < len(rows):
        sys.exit(1)


@click.command("example")
@click.argument("name")
@options.JSON
@with_profile
def example_command(name: str, as_json: bool) -> None:
    """Store a bundled set of GPAW spectra, to try the other commands on.

    NAME is cu-ni, cu-fe, cu-ni-pt, ordered-to-random, facets or alloy-facets. The training spectra go in the group
    NAME, and the test spectra in NAME-test.
    """
    stored = store.store_experiment(name, name)
    rows = [{"group": group.label, "label": node.label, "pk": node.pk} for group, nodes in stored for node in nodes]
    emit(rows, filled_table(rows), as_json)


@click.command("export")
@click.argument("node", type=options.NodeType())
@click.argument("file", type=options.EXPORT_FILE, required=False)
@options.SITE_TABLES
@options.OVERWRITE
def export_command(node: Any, file: Path | None, overwrite: bool, **paths: Any) -> None:
    """Write a node to FILE, as .csv or .npz.

    Any node goes to .npz, which `aiida_dospl.load` reads without a profile. Spectra, predictions, validations and
    scans also go to .csv. The DOS of a structure, computed or predicted, has tables of its sites: as .csv, or the
    atoms as extended .xyz.
    """
    from aiida_dospl.model import export_csv

    if paths := options.given(paths):
        write_site_tables(convert.from_node(node, "dos", "prediction"), paths, overwrite)
    elif not file:
        raise InputError("There is nothing to write: give a FILE, --site-table or --adsorption-sites.")
    if file and file.suffix.lower() == ".csv":
        export_csv(convert.from_node(node), file, overwrite, lookup.names_in(node))
    elif file:
        record = convert.node_to_record(node)
        if "label" in record.attributes:
            record.attributes["label"] = node.label
        record.save(file, overwrite)


def site_tables(dos: Any, kinds: Iterable[str]) -> dict[str, Any]:
    """The tables of these ``kinds``, ``site_table`` and ``adsorption_sites``."""
    if "channel" not in dos.quantity:
        raise InputError(f"{dos.name} is no DOS, so its sites have no figures: leave out their tables.")
    return {kind: getattr(dos, kind)() for kind in kinds}


def write_site_tables(dos: Any, paths: dict[str, Path], overwrite: bool) -> None:
    """Write the tables of a Dos to the ``paths``, by kind. Of a list of slabs, those of all their surfaces together."""
    from aiida_dospl.spectrum.sites import surface_table, write_sites

    if isinstance(dos, list):
        tables, cell = {kind: surface_table(dos, adsorption=kind != "site_table") for kind in paths}, None
    else:
        tables, cell = site_tables(dos, paths), dos.material.cell
    for kind, path in paths.items():
        write_sites(tables[kind], path, overwrite, cell)
