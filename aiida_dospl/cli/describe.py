"""A node in words and as JSON, without loading its curves."""

from collections.abc import Callable, Iterable
from typing import Any

from aiida import orm

from aiida_dospl.calculations.steps import is_validated_apart
from aiida_dospl.cli import cut, fields, filled_table, table
from aiida_dospl.core.curves import UNITS
from aiida_dospl.core.hyperparameters import METHOD_VERSION
from aiida_dospl.model.validation import summary_lines
from aiida_dospl.nodes import lookup
from aiida_dospl.nodes.lookup import attributes_of, check_kind, is_superseded, name_of, names_in, optional_parent
from aiida_dospl.nodes.queries import RESULTS
from aiida_dospl.output import format_settings, format_value
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Selection
from aiida_dospl.structures.lattices import format_miller

Facts = dict[str, Any]
_ROWS = 20
_SCORED = {
    "sigma": ("sigma", "{sigma:.4f}"),
    "band_centre_error": ("band centre", "off by {band_centre_error:+z.3f} eV, from {limits[0]:g} to {limits[1]:g} eV"),
    "atom_centre_error": ("atoms' centres", "off by {atom_centre_error:.3f} eV on average"),
    "surface_centre_error": ("surface's centre", "off by {surface_centre_error:+z.3f} eV"),
    "formula_sigma": ("formula alone", "sigma {formula_sigma:.4f}"),
    "formula_centre_error": ("its band centre", "off by {formula_centre_error:+z.3f} eV"),
}
_PARTS = ("training", "basis", "regression", "predicted", "reference", "spectra", "systems", "cases")


def describe(node: orm.Node, **shown: Any) -> tuple[Facts, list[str]]:
    """The JSON and the lines that ``show`` prints, with ``shown`` in place of the node's own attributes."""
    check_kind(node)
    record = Record.from_header(attributes_of(node), {}, name_of(node))
    facts = record.attributes | {"pk": node.pk, "uuid": node.uuid, "label": node.label, "kind": record.kind} | shown
    heading = f"{record.kind.capitalize()} {name_of(node).removeprefix('Node ')}"
    if record.kind in RESULTS and (model := optional_parent(node, "model")):
        facts |= {"model": model.pk, "superseded": is_superseded(model.label)}
        heading += f", from the {'superseded model' if facts['superseded'] else 'model'} {name_of(model)}"
    lines = [heading, *_WRITERS.get(record.kind, _other)(node, facts)]
    return {name: value for name, value in facts.items() if name not in _PARTS}, lines


def _system(system: Facts) -> str:
    """Such as ``Cu0.75Pt0.25 (211) slab, fcc, 32 atoms``."""
    words = [system["formula"], system["miller"] and format_miller(system["miller"]), system["shape"]]
    parts = [" ".join(filter(None, words)), system["lattice"], system["atoms"] and f"{system['atoms']} atoms"]
    return ", ".join(filter(None, parts))


def _figure(facts: Facts, name: str, unit: str = "") -> str:
    """Such as ``-2.031 +- 0.045 eV``."""
    error = "" if facts.get(f"{name}_std") is None else f" +- {facts[f'{name}_std']:.3f}"
    return "undefined" if facts[name] is None else f"{facts[name]:z.3f}{error} {unit}".rstrip()


def _name(row: Facts) -> str:
    return f"{row['name']} (extrapolated)" if row["extrapolated"] else row["name"]


def _notes(notes: Iterable[str]) -> list[tuple[str, str]]:
    return [("note", note) for note in notes]


def _spectrum(node: orm.Node, facts: Facts) -> list[str]:
    if "channel" in facts:
        low, high = facts["limits"]
        rows = [("figures", f"{facts['channel']} states of {Selection.stored_in(facts)}, {low:g} to {high:g} eV")]
        rows += [(n.replace("_", " ").replace("fermi", "Fermi level"), _figure(facts, n, UNITS[n])) for n in UNITS]
    else:
        rows = [("curve", "{value_name} over {axis_name} {axis_unit}".format(**facts["quantity"]))]
    if facts["prediction"] is None:
        rows.append(("settings", format_settings(facts["settings"]) or "unknown"))
    rows += [("file", f"{source['name']}, sha256 {source['sha256'][:16]}") for source in facts["sources"]]
    return fields(("system", _system(facts)), *rows, *_notes(facts["notes"]))


def _stack(node: Any, facts: Facts) -> list[str]:
    notes = list(dict.fromkeys(note for case in facts["cases"] for note in case["notes"]))
    curves = f"{facts['count']:,} over {'-'.join(facts['elements'])}; `export` writes them with their figures"
    lines = fields(("curves", curves), *_notes(cut(notes[:_ROWS], len(notes), _ROWS)))
    if "channel" not in facts["quantity"] or not (names := names_in(node)[:_ROWS]):
        return lines
    stored = {"extrapolated", "band_centre", "band_centre_std"}.intersection(node.get_arraynames())
    columns = {"name": names} | {name: node.get_array(name) for name in stored}
    rows = [{name: column[row] for name, column in columns.items()} for row in range(len(names))]
    centres = table(([_name(row), _figure(row, "band_centre")] for row in rows), ["system", "band centre/eV"])
    return [*lines, "", *cut(centres, facts["count"], _ROWS)]


def _model(node: Any, facts: Facts) -> list[str]:
    training = zip(facts["training"]["spectra"], facts["training"]["systems"], strict=True)
    names = facts["training_systems"] = [spectrum["label"] or _system(system) for spectrum, system in training]
    facts["superseded"] = is_superseded(node.label)
    facts["variance_shares"] = node.get_array("basis__shares")[:, :12].round(6).tolist()
    bands, status = facts["bands"], ["superseded"] if facts["superseded"] else []
    if facts["method"] == "default" and bands.get("method_version") != METHOD_VERSION:
        status.append("of an earlier version of the method; it is fitted again when it is first used")
    prior = facts["settings"].get("prior") and lookup.prior_of(node)
    used = "used" if bands["used"] else f"none: {bands['reason']}"
    listed = ", ".join(names) if len(names) <= _ROWS else f"{', '.join(names[:5])}, ...; `trace` lists them"
    lines = fields(
        ("status", "; ".join(status)),
        ("elements", ", ".join(facts["elements"])),
        ("trained on", f"{len(names)} {'spectrum' if len(names) == 1 else 'spectra'}: {listed}"),
        ("prior", prior and f"{name_of(prior)}, which answers beyond these runs"),
        ("settings", format_settings(facts["settings"] | {"prior": None})),
        ("band model", used if "channel" in facts["quantity"] else None),
        *(("variance", " ".join(f"{share:.1%}" for share in shares[:8])) for shares in facts["variance_shares"]),
    )
    if validation := lookup.validation_of(node):
        facts["validation"] = {name: value for name, value in attributes_of(validation).items() if name != "rows"}
        return lines + summary_lines(facts["validation"])
    if not is_validated_apart(node):
        return [*lines, "Its error bars come from alloys that were left out of its fit."]
    return [*lines, "It has not been cross-validated: run `validate`."]


def _validation(node: orm.Node, facts: Facts) -> list[str]:
    columns = {"name": "left out", "sigma": "sigma", "mixing_sigma": "mixing", "formula_sigma": "formula"}
    columns |= {"band_centre_error": "centre error/eV", "atom_centre_error": "atoms'/eV"}
    rows = [
        {title: row.get(name) for name, title in columns.items()} | {"": "end member" if row["end_member"] else ""}
        for row in facts["rows"]
    ]
    return filled_table(rows) + summary_lines(facts)


def _scan(node: orm.Node, facts: Facts) -> list[str]:
    return table(([row["setting"], row["value"], row["sigma"]] for row in facts["rows"]), ["scan", "value", "sigma"], 4)


def _score(node: orm.Node, facts: Facts) -> list[str]:
    shared = ", ".join(what for what in ("spectrum", "structure", "composition") if facts[f"{what}_in_training"])
    seen = shared and f"the reference's {shared}: this is no independent test"
    figures = [(name, line.format(**facts)) for key, (name, line) in _SCORED.items() if facts.get(key) is not None]
    return fields(
        *figures,
        ("prediction", _system(facts)),
        ("reference", _system(facts["reference"]) + ("" if facts["same_system"] else "; not the predicted system")),
        ("in training", seen or "neither the reference, nor its structure, nor its composition"),
        ("waived", ", ".join(facts["waive"])),
    )


def _screen(node: orm.Node, facts: Facts) -> list[str]:
    """What was asked, the best candidates, and those that DFT should check."""
    options, is_dos = facts["options"], "band_centre" in facts["best"][0]
    size = [f"{facts['count']:,}", options["step"] and f"in steps of {options['step']:.4g}"]
    size += [f"{e} at {end} {x:g}" for end in ("least", "most") for e, x in options[f"at_{end}"].items()]
    goal = f"{facts['goal']}; {Selection.of(options['element'], options['sites'])}"
    units = {facts["by"]: facts["unit"]} | ({"band_centre": "eV"} if is_dos else {})
    kinds = ["lattice"] if len({system["lattice"] for system in facts["systems"]}) > 1 else []
    headers = ["rank", "candidate", *kinds]
    headers += [f"{name.replace('_', ' ')}/{unit}".rstrip("/") for name, unit in units.items()]

    def ranking(rows: list[Facts]) -> list[str]:
        cells = ([row["rank"], _name(row), *map(row.get, kinds), *(_figure(row, x) for x in units)] for row in rows)
        return table(cells, headers)

    lines = fields(("ranked by", goal), ("candidates", ", ".join(filter(None, size))), *_notes(facts["notes"]))
    lines += ["", *ranking(facts["best"])]
    if facts["next"]:
        lines += ["", "DFT should check:" if is_dos else "Measure or compute next:", *ranking(facts["next"])]
    return lines


def _other(node: orm.Node, facts: Facts) -> list[str]:
    hidden = {"pk", "uuid", "label", "kind", *_PARTS}
    return fields(*((name, format_value(value)[:200]) for name, value in facts.items() if name not in hidden))


_WRITERS: dict[str, Callable[[Any, Facts], list[str]]] = dict.fromkeys(("dos", "spectrum", "prediction"), _spectrum)
_WRITERS.update(predictions=_stack, model=_model, validation=_validation, scan=_scan, score=_score, screen=_screen)
