"""What a spectrum belongs to: a composition, and whatever else is known of its structure and surface."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.record import Record
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import format_formula, parse_formula
from aiida_dospl.structures.lattices import LATTICES, Miller, canonical_miller, format_miller, parse_miller

SHAPES = ("bulk", "slab", "particle")


@dataclass(frozen=True, eq=False)
class System:
    """A formula or a structure, with None for whatever is unknown. Make one with :meth:`of`.

    :param amounts: of each element; for a structure, its numbers of atoms.
    :param shape: ``bulk``, ``slab`` or ``particle``.
    :param lattice: ``fcc``, ``bcc`` or ``hcp``.
    :param coordination: the mean coordination number of its atoms.
    :param mixing: the share of its bonds that join unlike atoms.
    """

    amounts: Mapping[str, float]
    cell: Cell | None = None
    shape: str | None = None
    miller: Miller | None = None
    lattice: str | None = None
    coordination: float | None = None
    mixing: float | None = None

    @classmethod
    def of(cls, source: Any, miller: Any = None, shape: str | None = None, lattice: str | None = None) -> "System":
        """From a formula or a structure. What the other arguments state must agree with what a structure shows."""
        if isinstance(source, cls):
            system = source
        elif isinstance(source, str):
            system = cls(parse_formula(source))
        elif hasattr(source, "get_el_amt_dict"):  # pymatgen's Composition
            system = cls(parse_formula(source.formula))
        else:
            system = cls._of_cell(Cell.of(source))
        if miller is not None:
            miller = parse_miller(miller)
            system = system._stating("shape", "slab", SHAPES)
        system = system._stating("shape", shape, SHAPES)._stating("lattice", lattice, LATTICES)
        if miller is None:
            return system
        if system.cell and system.miller and canonical_miller(miller, system.lattice) != system.facet:
            raise InputError(f"{system} is not a {format_miller(miller)} slab: correct or leave out the Miller index.")
        return replace(system, miller=miller)

    @classmethod
    def _of_cell(cls, cell: Cell) -> "System":
        symbols, bonds = np.array(cell.symbols), cell.bonds.whole
        mixing = int(np.sum(symbols[bonds.first] != symbols[bonds.second])) / max(len(bonds.first), 1)
        return cls(cell.counts, cell, cell.shape, cell.miller, cell.lattice_name, len(bonds.first) / len(cell), mixing)

    def _stating(self, name: str, value: Any, choices: Sequence[str]) -> "System":
        """With the shape or lattice that a user states."""
        if value is None:
            return self
        value, known = str(value).strip().lower(), getattr(self, name)
        if value not in choices:
            raise InputError(f"{value!r} is not a {name}: choose from {', '.join(choices)}.")
        if self.cell and known not in (None, value):
            raise InputError(f"The structure {self} is {known}, not {value}: give a {value} structure, or its formula.")
        return replace(self, **{name: value})

    def at(self, elements: Sequence[str], fractions: Iterable[float]) -> "System":
        """A formula of this shape, surface and lattice at another composition. A structure has only its own."""
        if self.cell:
            return self
        return replace(self, amounts={name: float(x) for name, x in zip(elements, fractions, strict=True) if x > 0})

    @cached_property
    def fractions(self) -> dict[str, float]:
        """Each element's share of the atoms, in alphabetical order."""
        total = sum(self.amounts.values())
        return {element: amount / total for element, amount in sorted(self.amounts.items()) if amount > 0}

    def fractions_of(self, elements: Sequence[str]) -> np.ndarray:
        """The shares of these elements, (elements,), with zero for one that is absent."""
        return np.array([self.fractions.get(element, 0.0) for element in elements])

    @cached_property
    def composition(self) -> tuple[tuple[str, float], ...]:
        """The fractions as a key that is equal for equal compositions."""
        return tuple((element, round(fraction, 6)) for element, fraction in self.fractions.items())

    @property
    def formula(self) -> str:
        """The normalised formula, such as ``Cu0.375Ni0.625``."""
        return format_formula(self.fractions)

    @property
    def assumed_shape(self) -> str:
        """The shape, which is bulk unless another is known."""
        return self.shape or "bulk"

    @property
    def is_ordered(self) -> bool:
        """Whether its share of unlike bonds exceeds a random alloy's by 0.1, as that of L1_2 does by 0.125."""
        return (self.mixing or 0) > 1.1 - sum(x**2 for x in self.fractions.values())

    @property
    def facet(self) -> Miller | None:
        """The Miller index in the one form that all its equivalents share."""
        return self.miller and canonical_miller(self.miller, self.lattice)

    def __str__(self) -> str:
        name = format_formula(self.cell.counts) if self.cell else self.formula
        if self.miller:
            return name + format_miller(self.miller)
        return name if self.assumed_shape == "bulk" else f"{name} {self.shape}"

    @property
    def attributes(self) -> dict[str, Any]:
        """Everything but the cell's arrays, as JSON."""
        return {
            "formula": self.formula,
            "elements": list(self.fractions),
            "fractions": self.fractions,
            "amounts": dict(self.amounts),
            "atoms": len(self.cell) if self.cell else None,
            "shape": self.shape,
            "miller": self.miller and list(self.miller),
            "facet": self.facet and list(self.facet),
            "lattice": self.lattice,
            "coordination": self.coordination,
            "mixing": self.mixing,
        }


def is_one_system(thing: Any) -> bool:
    """Whether this is a formula or a structure. Both can be looped over, and so could pass for a list of systems."""
    return isinstance(thing, str) or hasattr(thing, "symbols") or hasattr(thing, "sites")


def grouped(systems: Sequence[System], key: Callable[[System], Hashable]) -> list[list[int]]:
    """The indices of the systems, in groups that share a key."""
    groups: dict[Hashable, list[int]] = {}
    for row, system in enumerate(systems):
        groups.setdefault(key(system), []).append(row)
    return list(groups.values())


def systems_to_record(systems: Sequence[System]) -> Record:
    """Any number of systems as one record, with the atoms of their cells end to end."""
    arrays = {}
    if cells := [system.cell for system in systems if system.cell]:
        arrays = {
            "cells": np.array([cell.lattice for cell in cells]),
            "positions": np.concatenate([cell.positions for cell in cells]),
            "symbols": np.array([symbol for cell in cells for symbol in cell.symbols], dtype="U2"),
        }
    if any(cell.moments is not None for cell in cells):
        arrays["moments"] = np.concatenate([np.zeros(len(c)) if c.moments is None else c.moments for c in cells])
    return Record("systems", {"systems": [system.attributes for system in systems]}, arrays)


def systems_from_record(record: Record) -> list[System]:
    """The inverse of :func:`systems_to_record`."""
    systems, arrays, start, cells = [], record.arrays, 0, 0
    for entry in record.attributes["systems"]:
        cell, lattice = None, entry["lattice"]
        if entry["atoms"]:
            atoms, start = slice(start, start + entry["atoms"]), start + entry["atoms"]
            symbols = tuple(arrays["symbols"][atoms].tolist())
            moments = arrays.get("moments", np.zeros(0))[atoms]
            cell = Cell(arrays["cells"][cells], arrays["positions"][atoms], symbols, moments if moments.any() else None)
            cells += 1
            if (entry["shape"], lattice) == ("particle", "hcp"):  # Version 0.1.0 stored icosahedra so.
                lattice = cell.lattice_name
        amounts = dict(sorted(entry["amounts"].items()))
        miller = entry["miller"] and tuple(entry["miller"])
        systems.append(System(amounts, cell, entry["shape"], miller, lattice, entry["coordination"], entry["mixing"]))
    return systems
