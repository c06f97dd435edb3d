"""Which structures to compute: a spread of compositions, in cells of one size, on the right lattices and surfaces."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import combinations, combinations_with_replacement
from math import comb
from typing import Any, Self

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.structures import build
from aiida_dospl.structures.build import ORDERINGS, Recipe, atomic_volume, target_of
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import element_symbol, format_formula, parse_formula
from aiida_dospl.structures.lattices import LATTICES, canonical_miller, own_lattice, parse_miller
from aiida_dospl.structures.system import System

MAX_COMPOSITIONS = 1000
MAX_CELL_ATOMS = 1000
LIMITS = {
    "atoms": (2, MAX_CELL_ATOMS),
    "steps": (1, MAX_CELL_ATOMS),
    "layers": (2, 30),
    "sites": (1, 64),
    "vacuum": (8, 100),
    "seed": (0, 2**32 - 1),
}
SCHEMES = "cheapest", "paper"
MAGNETS = {"Cr": 3.0, "Mn": 4.0, "Fe": 3.0, "Co": 2.0, "Ni": 1.0}
"""Bohr magnetons, by which neighbours count in choosing a magnetic order."""
ANTIFERROMAGNETS = "Cr", "Mn"


@dataclass(frozen=True)
class Design:
    """The rules by which a composition becomes a structure. Every field is plain data, so that it can be stored.

    :param elements: the metals to mix.
    :param atoms: in a bulk alloy's cell; by default 32, or 16 if no lattice is fcc.
    :param steps: train on every composition in steps of ``1 / steps``, instead of the default set.
    :param lattice: 'fcc', 'bcc' or 'hcp' for every structure. By default an alloy is made on each of its metals' own.
    :param millers: the surfaces, for slabs instead of bulk cells.
    :param layers: a slab's thickness, in close-packed planes.
    :param sites: atoms in each plane of an alloy slab.
    :param vacuum: between a slab and its image, in Å.
    :param constants: lattice constants in Å, of metals on their own lattices, instead of the measured ones.
    :param primitive: whether pure metals and intermetallics get their smallest cell, which gives the same DOS for less.
    :param seed: for the arrangement of random alloys.
    :param scheme: 'paper' for a spread of compositions in large cells, or 'cheapest' for a few small cells that
        :mod:`aiida_dospl.model.picking` chooses.
    """

    elements: Sequence[str] = ()
    atoms: int | None = None
    steps: int | None = None
    lattice: str | None = None
    millers: Sequence[Any] = ()
    layers: int = 4
    sites: int = 4
    vacuum: float = 15.0
    constants: Mapping[str, float] = field(default_factory=dict)
    primitive: bool = True
    seed: int = 0
    scheme: str = "paper"

    def __post_init__(self) -> None:
        for name, (low, high) in LIMITS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise InputError(f"{name} is {value}: give a value from {low} to {high}.")
        if self.lattice not in (None, *LATTICES):
            raise InputError(f"{self.lattice!r} is not a lattice: choose from {', '.join(LATTICES)}.")
        if self.scheme not in SCHEMES:
            raise InputError(f"{self.scheme!r} is not a design: choose from {', '.join(SCHEMES)}.")
        elements = sorted(set(map(_metal, self.elements)))
        lattices = {self.lattice} if self.lattice else set(map(own_lattice, elements))
        tidied = {
            "elements": elements,
            "atoms": self.atoms or (16 if lattices and "fcc" not in lattices else 32),
            "millers": sorted(map(list, {parse_miller(miller) for miller in self.millers})),
            "constants": {_metal(name): _constant(_metal(name), value) for name, value in self.constants.items()},
        }
        for name, value in tidied.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Self:
        """The design of a user's choices, over any ``stored`` ones. A choice that would have no effect is refused."""
        if unknown := sorted(given.keys() - cls.__dataclass_fields__.keys()):
            raise InputError(f"{unknown[0]!r} is no part of a design: use {', '.join(cls.__dataclass_fields__)}.")
        design = cls(**{**(stored or {}), **given})
        if design.millers and "atoms" in given:
            raise InputError("--atoms is the size of a bulk cell: give that of a slab with --sites and --layers.")
        if not design.millers and (idle := [name for name in ("layers", "sites", "vacuum") if name in given]):
            raise InputError(f"--{idle[0]} is for slabs: leave it out, or name a surface with --miller.")
        if "steps" in given and not given.get("elements"):
            raise InputError("--steps spreads compositions between elements: leave it out, or name them.")
        return design

    def as_dict(self) -> dict[str, Any]:
        """Plain data, from which ``Design(**data)`` restores the design."""
        return asdict(self)

    def training_set(self, named: Iterable[str] = (), covered: Iterable[System] = ()) -> list[Recipe]:
        """The ``named`` systems, and each default composition that neither they nor the ``covered`` systems have."""
        chosen = [recipe for text in named for recipe in self.recipes(text)]
        taken = {recipe.target for recipe in chosen} | set(map(target_of, covered))
        defaults = [
            recipe for amounts in compositions(self.elements, self.steps) for recipe in self._random(amounts, None)
        ]
        return unique([recipe for recipe in defaults if recipe.target not in taken] + chosen)

    def recipes(self, system: str | Mapping[str, float]) -> list[Recipe]:
        """One recipe for each lattice and surface of a system: 'Cu0.6Ni0.4', 'CuFe:bcc', 'Ni3Pt:L12', or amounts.

        A random alloy gets the nearest composition that its cell holds; that is refused if it loses an element.
        """
        formula, _, kind = system.partition(":") if isinstance(system, str) else (format_formula(system), "", "")
        amounts = parse_formula(formula)
        kinds = {name.lower(): name for name in (*LATTICES, *ORDERINGS)}
        if kind and (kind := kind.strip().lower().replace("_", "")) not in kinds:
            raise InputError(f"{system!r} names no known structure: after the colon, use {', '.join(kinds.values())}.")
        if kinds.get(kind) in ORDERINGS:
            return list(self._ordered(amounts, kinds[kind]))
        recipes = list(self._random(amounts, kind or None))
        for recipe in recipes:
            if lost := sorted(amounts.keys() - recipe.counts.keys()):
                raise InputError(f"The cell is too small to hold any {lost[0]} of {formula}: raise --atoms or --sites.")
        return recipes

    def width_cells(self, slab: Recipe, primitive: bool) -> dict[str, Recipe]:
        """For each metal of a slab, its bulk cell on the same lattice, unless its lattice constant was given."""
        bulk = Design(lattice=slab.lattice, atoms=self.atoms, primitive=primitive)
        return {metal: bulk.recipes(metal)[0] for metal in slab.counts if slab.slab and metal not in self.constants}

    def _random(self, amounts: Mapping[str, float], lattice: str | None) -> Iterator[Recipe]:
        """The recipes of a random alloy or a pure metal."""
        for each in self._lattices(amounts, lattice):
            basis = 2 if each == "hcp" else 1  # atoms in the primitive cell
            smallest = self.primitive and len(amounts) == 1
            least = least_repeats(dict.fromkeys(amounts, 1))
            for slab in self._surfaces(each):
                if slab:
                    # A pure hcp metal has its own c/a, and so may need other planes for the same thickness.
                    parent = build.primitive_cell(each, 12.0, min(amounts) if len(amounts) == 1 else None)
                    repeat = least if smallest else self.sites
                    atoms = repeat * len(build.cut_slab(parent, parent, each, **slab))
                else:
                    repeat, atoms = 1, max(basis, least) if smallest else self.atoms or 0
                if atoms > MAX_CELL_ATOMS:
                    raise InputError(f"A slab would have {atoms} atoms: lower --layers or --sites.")
                if atoms % basis:
                    raise InputError(f"An hcp cell cannot have {atoms} atoms: give an even number.")
                counts = apportion(amounts, atoms)
                if len(counts) == 1 < len(amounts):  # so dilute that the cell holds a pure metal
                    yield from self._random(counts, lattice)
                else:
                    yield self._recipe(counts, each, repeat=repeat, slab=slab, seed=self.seed if len(counts) > 1 else 0)

    def _ordered(self, amounts: Mapping[str, float], name: str) -> Iterator[Recipe]:
        """The recipes of an intermetallic, such as ``L12``."""
        ordering = ORDERINGS[name]
        atoms = sum(ordering.ratio)
        counts = apportion(amounts, atoms)
        exact = all(abs(counts.get(key, 0) / atoms - x / sum(amounts.values())) < 0.01 for key, x in amounts.items())
        if not exact or tuple(sorted(counts.values(), reverse=True)) != ordering.ratio:
            ratio = ":".join(map(str, np.array(ordering.ratio) // min(ordering.ratio)))
            raise InputError(f"{format_formula(amounts)} cannot be {name}: give elements in the ratio {ratio}.")
        for slab in self._surfaces(None):
            repeat = 1 if self.primitive else (self.sites if slab else self.atoms or 0) // atoms
            repeat = max(repeat, least_repeats(counts))
            yield self._recipe(counts, ordering.lattice, ordering=name, repeat=repeat, slab=slab)

    def _recipe(self, counts: Mapping[str, int], lattice: str, **details: Any) -> Recipe:
        volumes = {element: atomic_volume(element, self.constants.get(element)) for element in counts}
        return Recipe(counts, lattice, build.vegard_volume(counts, volumes), **details)

    def _lattices(self, amounts: Mapping[str, float], named: str | None) -> list[str]:
        """The lattice that was named; or else those of the alloy's metals; or else those of the design's others."""
        if lattice := named or self.lattice:
            return [lattice]
        native, everyone = (
            sorted({lattice for element in elements if (lattice := own_lattice(element))})
            for elements in (amounts, [*amounts, *self.elements])
        )
        if not everyone:
            raise InputError(f"{'-'.join(amounts)} has no fcc, bcc or hcp metal: name one with --lattice.")
        if self.millers and len(everyone) > 1:
            raise InputError(f"{' and '.join(everyone)} metals do not share their surfaces: choose with --lattice.")
        return native or everyone

    def _surfaces(self, lattice: str | None) -> list[dict[str, Any]]:
        """The arguments of each distinct slab, or one empty set for bulk. An ordering has no ``lattice`` symmetry."""
        millers = {canonical_miller(tuple(each), lattice) if lattice else tuple(each): each for each in self.millers}
        slabs = [{"miller": miller, "layers": self.layers, "vacuum": self.vacuum} for miller in millers.values()]
        return slabs or [{}]


def compositions(elements: Sequence[str], steps: int | None = None) -> list[dict[str, float]]:
    """Relative amounts on a grid of ``1 / steps``; by default, quarters: 5 for a binary and 15 for a ternary.

    Quarters would be 35 and 70 for four and five elements. These get the pure metals, each pair's midpoint, the centre,
    and for each element the alloy that is half of it: 15 and 21, which fix every linear and pair term.
    """
    if steps is None and len(elements) > 3:
        mixes = [*combinations(elements, 1), *combinations(elements, 2), tuple(elements)]
        mixes += [(*elements, *[rich] * (len(elements) - 2)) for rich in elements]
        count = len(mixes)
    else:
        steps = steps or 4
        count = comb(len(elements) + steps - 1, steps)
        mixes = list(combinations_with_replacement(elements, steps)) if count <= MAX_COMPOSITIONS else []
    if count > MAX_COMPOSITIONS:
        raise InputError(f"That is {count:,} compositions, over {MAX_COMPOSITIONS:,}: use fewer elements or --steps.")
    return [{element: float(mix.count(element)) for element in sorted(set(mix))} for mix in mixes]


def apportion(amounts: Mapping[str, float], atoms: int) -> dict[str, int]:
    """Share ``atoms`` in the proportions of ``amounts``, by the largest remainders. Zeros are left out."""
    shares = np.array(list(amounts.values())) / sum(amounts.values()) * atoms
    counts = np.floor(shares + 1e-9).astype(int)
    counts[np.argsort((counts - shares).round(9), kind="stable")[: atoms - counts.sum()]] += 1
    return {element: int(count) for element, count in zip(amounts, counts, strict=True) if count}


def least_repeats(counts: Mapping[str, int]) -> int:
    """Two for a cell of up to two atoms with a single Cr or Mn, whose nearest neighbours would all share its moment."""
    return 2 if sum(counts.values()) <= 2 and 1 in map(counts.get, ANTIFERROMAGNETS) else 1


def has_two_orders(counts: Mapping[str, float]) -> bool:
    """Whether a cell holds Cr or Mn, and another magnetic atom whose moment that may follow or oppose."""
    return not counts.keys().isdisjoint(ANTIFERROMAGNETS) and sum(counts.get(name, 0) for name in MAGNETS) > 1


def antiparallel_moments(cell: Cell) -> np.ndarray:
    """(atoms,): Cr and Mn are flipped, one at a time, while that sets them further against their bonded neighbours.

    That gives the known orders: opposed sublattices in bcc Cr, alternating (001) planes in fcc Mn, opposed Mn atoms in
    NiMn and PtMn, and Cr or Mn against a host of Fe or Co.
    """
    moments, bonds = np.array([MAGNETS.get(symbol, 0.0) for symbol in cell.symbols]), cell.bonds.whole
    is_free, others = np.isin(cell.symbols, ANTIFERROMAGNETS), bonds.first != bonds.second
    while True:
        gains = is_free * moments * np.bincount(bonds.first, others * moments[bonds.second], len(cell))
        if gains.max() <= 0:
            return moments
        moments[gains.argmax()] *= -1


def unique(recipes: Iterable[Recipe]) -> list[Recipe]:
    """The recipes in order, each once."""
    return list({recipe.name: recipe for recipe in recipes}.values())


def _metal(text: str) -> str:
    """An element's symbol; one that is no metal of known volume is refused."""
    atomic_volume(symbol := element_symbol(text.strip(" ,")))
    return symbol


def _constant(element: str, value: float) -> float:
    """A metal's lattice constant in A, refused unless its volume is within a factor of two of the measured one."""
    if not own_lattice(element):
        raise InputError(f"{element} is not fcc, bcc or hcp by itself: leave out its lattice constant.")
    if not 0.5 < atomic_volume(element, value if 0 < value < 100 else 100) / atomic_volume(element) < 2:
        raise InputError(f"{value} is no lattice constant of {own_lattice(element)} {element}: give it in angstrom.")
    return float(value)
