"""The nodes that carry data into the graph: a parsed spectrum, and a stack of targets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from aiida import orm

from aiida_dospl.errors import InputError
from aiida_dospl.nodes import node_to_record, system_from_node, system_node, to_node
from aiida_dospl.nodes.lookup import name_of
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Selection, Spectrum, make_spectrum
from aiida_dospl.structures.system import System, systems_from_record, systems_to_record

_RAW_DETAILS = ("sources", "notes", "binned", "broadening")
_STATED = ("miller", "shape", "lattice")


def raw_inputs(spectrum: Spectrum) -> dict[str, orm.Data]:
    """The inputs of ``make_dos``: ``raw``, ``system`` and ``settings``."""
    if spectrum.prediction is not None:
        raise InputError(f"{spectrum.name} is a prediction, and would be stored as DFT: predict it from its model.")
    attributes = {name: value for name, value in spectrum.details.items() if name in _RAW_DETAILS}
    attributes |= {name: spectrum.material.attributes[name] for name in _STATED}
    attributes |= {"quantity": spectrum.quantity, "selection": spectrum.selection.as_dict()}
    arrays = {"axis": spectrum.axis, "values": spectrum.values, "site_values": spectrum.site_values}
    if spectrum.channels:  # in one array, as AiiDA's time to store a node goes with its number of files
        attributes["channels"] = [[name, len(rows)] for name, rows in spectrum.channels.items()]
        arrays["channels"] = np.concatenate(list(spectrum.channels.values()))
    raw = Record("raw", attributes, {name: array for name, array in arrays.items() if array is not None})
    return {"raw": to_node(raw), "system": system_node(spectrum.material), "settings": orm.Dict(spectrum.settings)}


def spectrum_from_raw(raw: orm.ArrayData, system: orm.Data, settings: orm.Dict) -> Spectrum:
    """The inverse of :func:`raw_inputs`."""
    record = node_to_record(raw, "raw")
    attributes, arrays = record.attributes, dict(record.arrays)
    material = system_from_node(system, **{name: attributes[name] for name in _STATED})
    details = {name: attributes[name] for name in _RAW_DETAILS}
    details |= {"settings": settings.get_dict(), "selection": Selection.stored_in(attributes)}
    counts = dict(attributes.get("channels", ()))
    parts = np.split(arrays.pop("channels"), np.cumsum(list(counts.values()))[:-1]) if counts else []
    channels = dict(zip(counts, parts, strict=True))
    return make_spectrum(attributes["quantity"], system=material, **arrays, **details).replace(channels=channels)


def spectra_inputs(nodes: Iterable[orm.Node]) -> dict[str, Any]:
    """Spectrum nodes under the link labels ``spectrum_0``, ``spectrum_1`` and so on, in the order of their content."""
    ordered = sorted(nodes, key=lambda node: node.base.attributes.get("fingerprint", ""))
    return {f"spectrum_{index}": node for index, node in enumerate(ordered)}


def targets_node(targets: np.ndarray | Sequence[Any], names: Sequence[str] = ()) -> orm.ArrayData:
    """An array of fractions, or a list of systems with their ``names``, as the input of ``predict_many``.

    Any StructureData among them is stored, and becomes an input of each step that takes this node.
    """
    if isinstance(targets, np.ndarray):
        return to_node(Record("targets", {"count": len(targets)}, {"fractions": targets.astype(float)}))
    stack, structures = stacked(targets, names)
    for structure in structures.values():
        structure.store()
    return stack


def stacked(systems: Sequence[Any], names: Sequence[str]) -> tuple[orm.ArrayData, dict[str, orm.StructureData]]:
    """One unstored node of all the systems, and the StructureData among them under link labels with their rows."""
    record = systems_to_record([System.of(system) for system in systems])
    attributes = record.attributes | {"count": len(systems), "names": list(names)}
    structures = {f"structure_{row}": node for row, node in enumerate(systems) if isinstance(node, orm.StructureData)}
    if structures:
        attributes["structures"] = {link: node.uuid for link, node in structures.items()}
    return to_node(Record("targets", attributes, record.arrays)), structures


def stacked_structures(stack: orm.Data, linked: Iterable[str]) -> dict[str, orm.StructureData]:
    """The StructureData in a stack by link label, less those that are ``linked`` and any that this profile lacks."""
    uuids = dict(stack.base.attributes.get("structures", {}))
    if not (links := sorted(uuids.keys() - linked)):
        return {}
    filters = {"uuid": {"in": [uuids[link] for link in links]}}
    found = dict(orm.QueryBuilder().append(orm.StructureData, filters=filters, project=["uuid", "*"]).all())
    return {link: found[uuids[link]] for link in links if uuids[link] in found}


def check_stacked(node: orm.ArrayData, structures: Mapping[str, Any]) -> None:
    """Refuse inputs beside a stack that are not the structures which it holds."""
    uuids = node.base.attributes.get("structures", {})
    if unknown := [link for link, structure in structures.items() if uuids.get(link) != structure.uuid]:
        raise InputError(f"The input {unknown[0]} is not in the stack, {name_of(node)}: give it to `targets_node`.")


def targets_from_node(node: orm.ArrayData) -> np.ndarray | list[System]:
    """The inverse of :func:`targets_node`."""
    record = node_to_record(node, "targets")
    return record.arrays["fractions"] if "fractions" in record.arrays else systems_from_record(record)
