"""Where a result came from and what was made from it, as JSON, from attributes alone.

Nodes are handled as rows, plain dictionaries, since each access to a loaded node's attributes would be a query.
"""

import math
from collections import defaultdict
from typing import Any

from aiida import orm

from aiida_dospl.nodes.lookup import SPECTRA, is_superseded, name_of, query_from
from aiida_dospl.nodes.queries import Row, dependents, model_sigmas, rows_of
from aiida_dospl.record import Record

_OF_A_RUN = ("fractions", "miller", "facet", "shape", "lattice", "atoms", "sources", "settings")


def trace(node: orm.Node) -> dict[str, Any]:
    """Both directions from a spectrum, model or result; from any other node, such as a calculation, its dependents.

    ``training`` has the nearest system first: by kind, then by ``distance``, the share of the atoms that would have to
    change, then by the angle between the surfaces. ``dft_settings`` are those that all training runs share.
    ``priors`` are the models that it started from, and ``library`` has the cells of the pretrained one, nearest first.
    """
    traced = _row(node.pk, node.uuid, node.label, node.base.attributes.all)
    if kind := traced["kind"]:
        Record.from_header(traced["attributes"], {}, name_of(node))  # refuses a newer format
    inputs = _inputs(traced) if kind and kind not in SPECTRA else {}
    model, picked = _first("model", traced, *inputs.values()), _inputs(inputs.get("system"))
    screen = _first("screen", *picked.values()) if "rank" in picked else None
    lineage = _lineage(model or _first("digitized", traced, *inputs.values()))
    digitized = _first("digitized", *lineage)
    training = [row for row in _inputs(digitized).values() if row["kind"] in SPECTRA]
    library = next((row for row in lineage if row["kind"] == "digitized" and not _inputs(row)), None)
    reference = traced if kind in SPECTRA else (_inputs(screen) or inputs).get("reference")
    references = [reference] if reference and "sources" in reference["attributes"] else []

    subject = traced["attributes"]["best"][0] if kind == "screen" else traced["attributes"] if kind else {}
    jobs = _jobs([row["pk"] for row in training + references])
    runs, compared = ([_run(row, jobs.get(row["pk"]), subject) for row in rows] for rows in (training, references))
    cells = sorted((_run(cell, None, subject) for cell in _cells(library)), key=lambda run: _remoteness(run, subject))
    made = [row["pk"] for row in (traced if kind else None, inputs.get("system"), screen, *lineage) if row]
    superseded = bool(model and is_superseded(model["label"]))
    if model:
        sigma, settings = model_sigmas([model["pk"]]).get(model["pk"]), model["attributes"]["settings"]
        model = _summary(model) | {"settings": settings, "sigma": sigma, "superseded": superseded}
    title = kind or getattr(node, "process_label", None) or type(node).__name__
    return {
        "node": _summary(traced) | {"kind": title, "superseded": superseded},
        "options": inputs["options"]["attributes"] if "options" in inputs else None,
        "screen": screen and _summary(screen) | {"rank": picked["rank"]["attributes"]["value"]},
        "model": model,
        "training": sorted(runs, key=lambda run: _remoteness(run, subject)),
        "references": compared,
        "priors": [_summary(row) for row in lineage if row.get("is_prior")],
        "library": cells,
        "dft_settings": _shared([run["settings"] for run in runs or cells or compared]),
        "versions": _versions(made, (runs or cells[:1]) + compared),
        "dependents": rows_of(dependents(node)),
    }


def _row(pk: int | None, uuid: str, label: str, attributes: Row) -> Row:
    return {"pk": pk, "uuid": uuid, "label": label, "kind": attributes.get("dospl_kind"), "attributes": attributes}


def _summary(row: Row) -> Row:
    names = {name: row[name] for name in ("pk", "uuid", "label", "kind")} | {"superseded": False}
    return names | {name: row["attributes"].get(name) for name in ("formula", "miller")}


def _first(kind: str, *rows: Row) -> Row | None:
    """By kind and not by link label, as a user's own calcfunction may name its inputs in any way."""
    return next((row for row in rows if row["kind"] == kind), None)


def _lineage(start: Row | None) -> list[Row]:
    """A model or a training set, and then all those that it was made from, its own before its prior's."""
    if start is None:
        return []
    inputs = _inputs(start)
    source = _first("digitized", *inputs.values()) or inputs.get("model")
    return [start, *_lineage(source), *_lineage(inputs["prior"] | {"is_prior": True} if "prior" in inputs else None)]


def _cells(library: Row | None) -> list[Row]:
    """The spectra that are stacked in a library, each as if it were a node with the stack's pk."""
    if library is None:
        return []
    pairs = zip(library["attributes"]["spectra"], library["attributes"]["systems"], strict=True)
    return [library | {"label": run["label"], "kind": "dos", "attributes": run | system} for run, system in pairs]


def _creators(pks: list[int], *columns: str) -> orm.QueryBuilder:
    return query_from(pks, *columns).append(orm.CalculationNode, with_outgoing="start", tag="step")


def _inputs(row: Row | None) -> dict[str, Row]:
    """The inputs of the calculation that made a node, by link label. The row keeps them for the next call."""
    if row and "inputs" not in row:
        query, columns = _creators([row["pk"]]), ["id", "uuid", "label", "attributes"]
        query.append(orm.Data, with_outgoing="step", project=columns, edge_project="label")
        row["inputs"] = {label: _row(*values) for *values, label in query.all()}
    return row["inputs"] if row else {}


def _jobs(spectra: list[int]) -> dict[int, Row]:
    """By a spectrum's pk, the last job whose outputs became it. One that only made its structure is not that."""
    query = _creators(spectra, "id")
    query.append(orm.Data, with_outgoing="step", edge_filters={"label": {"!in": ["structure", "system"]}}, tag="output")
    columns = ["id", "uuid", "attributes.process_label", "dbcomputer_id"]
    query.append(orm.CalcJobNode, with_outgoing="output", project=columns, tag="job")
    if not (found := query.order_by({"job": "ctime"}).all()):
        return {}
    computers = dict(orm.QueryBuilder().append(orm.Computer, project=["id", "label"]).all())
    query = query_from([row[1] for row in found], "id")
    codes = dict(query.append(orm.Data, with_outgoing="start", edge_filters={"label": "code"}, project="label").all())
    return {
        spectrum: {"pk": pk, "uuid": uuid, "process": name, "code": codes.get(pk), "computer": computers.get(computer)}
        for spectrum, pk, uuid, name, computer in found
    }


def _run(spectrum: Row, job: Row | None, subject: Row) -> Row:
    """A spectrum with its files or its calculation, and its distance from the traced system."""
    run: Row = _summary(spectrum) | {name: spectrum["attributes"][name] for name in _OF_A_RUN} | {"distance": None}
    if "fractions" in subject:
        common = sum(min(x, subject["fractions"].get(element, 0)) for element, x in run["fractions"].items())
        run["distance"] = abs(round(1.0 - common, 9))
    return run | {"name": run["label"] or run["formula"], "calculation": job}


def _remoteness(run: Row, subject: Row) -> tuple[Any, ...]:
    if run["distance"] is None:
        return sorted(run["fractions"].items()), run["facet"] or [], run["name"]
    one, other, cosine = run["facet"], subject["facet"], 0.0
    if one and other:
        cosine = sum(a * b for a, b in zip(one, other, strict=True)) / math.hypot(*one) / math.hypot(*other)
    other_shape = (run["shape"] or "bulk") != (subject["shape"] or "bulk")
    return other_shape, run["distance"], -cosine, run["lattice"] != subject["lattice"], run["name"]


def _versions(made: list[int], runs: list[Row]) -> dict[str, list[str]]:
    """Those of the DFT codes, and of AiiDA and the plugins that made these nodes and runs."""
    columns = ["process_type", "attributes.version"]
    steps = query_from(made + [run["pk"] for run in runs])
    steps.append(orm.CalculationNode, with_outgoing="start", project=columns)
    jobs = query_from([run["calculation"]["pk"] for run in runs if run["calculation"]], *columns)
    found = [(run["settings"].get("code"), run["settings"].get("code_version")) for run in runs]
    for process_type, version in steps.all() + jobs.all():
        # A plugin's name is aiida- and the start of its entry points, or else the name of its package.
        group, _, name = (process_type or "").rpartition(":")
        package, version = name.partition(".")[0].replace("_", "-"), version or {}
        plugin = f"aiida-{package}" if group else package
        found += [("aiida-core", version.get("core")), (plugin, version.get("plugin"))]
    versions = defaultdict(list)
    for package, number in sorted({(package, str(number)) for package, number in found if package and number}):
        versions[package].append(number)
    return dict(versions)


def _shared(settings: list[Row]) -> Row:
    """The settings on which no two runs disagree. Those per element, such as the potentials, are merged."""
    shared: Row = {}
    for name, first in settings[0].items() if settings else ():
        if all(isinstance(each.get(name), dict) for each in settings):
            merged = {key: item for each in settings for key, item in each[name].items()}
            if all(each[name].items() <= merged.items() for each in settings):
                shared[name] = dict(sorted(merged.items()))
        elif all(each.get(name) == first for each in settings):
            shared[name] = first
    return shared
