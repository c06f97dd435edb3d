"""Spectra, models and structures to and from plain AiiDA nodes. The modules beside this query their graph."""

from typing import Any

from aiida import orm

from aiida_dospl.errors import InputError
from aiida_dospl.nodes.lookup import attributes_of, check_kind, kind_of, name_of
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.adapters import MOMENTS
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import format_formula
from aiida_dospl.structures.system import System

__all__ = ["from_node", "kind_of", "to_node"]
_ORBITAL, _IN_NODES = "dx2-y2", "dx2_y2"  # AiiDA allows no hyphen in an array's name


def to_node(thing: Any) -> orm.ArrayData:
    """An unstored ArrayData of a Dos, a model or anything else that has a record, or of a record itself."""
    if not isinstance(thing, Record) and not hasattr(thing, "to_record"):
        raise InputError(f"A {type(thing).__name__} cannot become a node: give a spectrum, a model or a prediction.")
    record = thing if isinstance(thing, Record) else thing.to_record()
    node = orm.ArrayData(label=record.attributes.get("label", ""))
    node.base.attributes.set_many(record.header)
    for name, array in record.arrays.items():
        node.set_array(name.replace(_ORBITAL, _IN_NODES), array.copy(order="C"))  # equal arrays need equal hashes
    return node


def node_to_record(node: Any, *kinds: str) -> Record:
    """A node's arrays and attributes; it must be of one of ``kinds``, if any are given."""
    check_kind(node, *kinds)
    arrays = {name.replace(_IN_NODES, _ORBITAL): array for name, array in node.get_iterarrays()}
    return Record.from_header(attributes_of(node), arrays, name_of(node))


def from_node(node: orm.Node, *kinds: str) -> Any:
    """The object that a node holds; it must be of one of ``kinds``, if any are given."""
    from aiida_dospl.model import from_record  # which `list` and `trace` do without

    thing = from_record(node_to_record(node, *kinds), name_of(node))
    return thing.replace(label=node.label) if isinstance(thing, Spectrum) and node.label else thing


def structure_node(cell: Cell) -> orm.StructureData:
    """An unstored StructureData with the atoms in the same order, and any magnetic moments."""
    node = orm.StructureData(cell=cell.lattice.tolist())
    for symbol in cell.counts:
        node.append_kind(orm.Kind(symbols=symbol, name=symbol))
    # append_site copies all earlier sites each time, which takes minutes for a large cell.
    places = zip(cell.symbols, (cell.positions @ cell.lattice).tolist(), strict=True)
    node.base.attributes.set("sites", [{"kind_name": symbol, "position": place} for symbol, place in places])
    if cell.moments is not None:
        node.base.attributes.set(MOMENTS, cell.moments.tolist())
    return node


def system_node(system: Any) -> orm.StructureData | orm.Str:
    """A formula or a structure as an input. A cell gives the StructureData that it came from, if that is unchanged."""
    if isinstance(system, orm.StructureData):
        return system
    if not isinstance(system, Cell):
        system = System.of(system)
        return system_node(system.cell) if system.cell else orm.Str(format_formula(system.amounts, decimals=12))
    if isinstance(system.node, orm.StructureData) and Cell.of(system.node).fingerprint == system.fingerprint:
        return system.node
    return structure_node(system)


def system_from_node(node: orm.Node, **stated: Any) -> System:
    """The inverse of :func:`system_node`, with any ``stated`` Miller index, shape and lattice."""
    return System.of(node.value if isinstance(node, orm.Str) else node, **stated)
