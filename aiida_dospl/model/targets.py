"""What a model is asked for: formulas and structures, in batches that differ only in composition."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from aiida_dospl.core.curves import slices
from aiida_dospl.errors import InputError
from aiida_dospl.model.settings import PredictOptions
from aiida_dospl.model.volume import Volume
from aiida_dospl.structures.bonds import find_pairs
from aiida_dospl.structures.composition import NON_METALS, format_formula
from aiida_dospl.structures.system import System, grouped

EXTRAPOLATED = "Extrapolated beyond the training set."
_AROUND = 4.0  # A, which reaches from an atom in any hollow to the second layer of the metal
_ENCLOSED = 0.15  # An atom is inside the metal if the unit vectors to the metal atoms around it average to less.
_COMPOUND = 0.1  # non-metals inside for each metal atom; fewer are a solute below the surface


@dataclass(frozen=True, eq=False)
class Targets:
    """One structure, or m formulas that share their shape, surface and lattice, which ``system`` holds.

    :param fractions: (m, elements), the compositions.
    :param rows: (m,), their places in the user's request.
    :param extrapolated: (m,), which of them are unlike anything that the model has seen; ``causes`` say why.
    :param members: the indices of the training spectra of their shape, and of their facet if there are any.
    :param notes: what was assumed about them, for the user.
    :param volume: how a structure's volume compares with the one that its composition implies.
    :param rests_on_prior: whether they lie beyond the training runs of a model that has a prior.
    """

    system: System
    elements: list[str]
    fractions: np.ndarray
    rows: np.ndarray
    options: PredictOptions
    extrapolated: np.ndarray
    members: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    notes: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()
    volume: Volume | None = None
    rests_on_prior: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, some: np.ndarray | slice) -> "Targets":
        """Some of the compositions."""
        return replace(self, fractions=self.fractions[some], rows=self.rows[some], extrapolated=self.extrapolated[some])

    def over(self, elements: list[str]) -> "Targets":
        """With these columns of the fractions, which must include every element that the targets have."""
        fractions = self.fractions @ (np.array(self.elements)[:, None] == elements)
        return self if elements == self.elements else replace(self, elements=elements, fractions=fractions)

    def on_lattice(self, name: str, why: str) -> "Targets":
        """These formulas with the lattice that is assumed for them, and a note that says ``why``."""
        note = f"Assumed a random alloy on the {name} lattice, {why}."
        return replace(self, system=replace(self.system, lattice=name), notes=(*self.notes, note))

    def chunks(self, size: int) -> Iterator["Targets"]:
        """At most ``size`` compositions at a time."""
        return map(self.take, slices(len(self), size))

    def name(self, mask: np.ndarray) -> str:
        """The name of the first target for which ``mask`` (m,) is true."""
        fractions = dict(zip(self.elements, self.fractions[mask.argmax()], strict=True))
        return str(self.system) if self.system.cell else format_formula(fractions)

    def beyond(self, cause: str, cure: str, mask: np.ndarray | bool = True) -> "Targets":
        """Refuse targets unlike anything that the model has seen; or mark them, if the user asked to extrapolate."""
        if not self.options.extrapolate:
            raise InputError(f"{cause}: {cure}, or ask to extrapolate (--extrapolate, extrapolate=True).")
        added = (EXTRAPOLATED, f"{cause}.") if self.system.cell else (EXTRAPOLATED,)
        notes = tuple(dict.fromkeys(self.notes + added))
        return replace(self, extrapolated=self.extrapolated | mask, notes=notes, causes=(*self.causes, cause))

    def unstrained(self, strain: float, model: str) -> "Targets":
        """For a ``model`` that feels no volume: a structure whose bonds are off by over ``strain`` is beyond it."""
        if self.options.rescale or not (self.volume and self.volume.is_off(strain)):
            return self
        cure = "ask for the curve at the implied volume (--rescale, rescale=True)"
        return self.beyond(f"{self.system} has {self.volume}, and {model} feels no volume", cure)


def is_amounts(systems: Any) -> bool:
    """Whether these are rows of numbers, and not systems."""
    return isinstance(systems[0], np.ndarray | list | tuple | float | int | np.number)


def read_targets(systems: Any, elements: list[str], others: list[str], options: PredictOptions) -> list[Targets]:
    """The batches in an array (n, elements) of amounts, or in a list of systems, which may have ``others`` too."""
    if is_amounts(systems):
        fractions = _normalised(systems, elements)
        first = System(dict(zip(elements, fractions[0].tolist(), strict=True)))
        batches = [(System.of(first, options.miller, lattice=options.lattice), np.arange(len(fractions)))]
    else:
        given = [_without_adsorbates(System.of(system), options) for system in systems] if options.bare else systems
        known = [System.of(system, options.miller, lattice=options.lattice) for system in given]
        elements = elements_of(known, elements, others)
        fractions = np.array([system.fractions_of(elements) for system in known])
        groups = grouped(known, lambda s: object() if s.cell else (s.shape, s.miller, s.lattice))
        batches = [(known[rows[0]], np.array(rows)) for rows in groups]
    return [
        Targets(system, elements, fractions[rows], rows, options, np.zeros(len(rows), dtype=bool))
        for system, rows in batches
    ]


def elements_of(systems: list[System], elements: list[str], known: list[str]) -> list[str]:
    """The ``elements`` and those of the systems, in alphabetical order. One that is not ``known`` is refused."""
    for system in systems:
        if not (unknown := [element for element in system.fractions if element not in known]):
            continue
        if NON_METALS.issuperset(unknown) and _has_adsorbates(system):
            raise InputError(
                f"{system} holds {', '.join(unknown)}, and adsorbates are not modelled: predict the metal without "
                "them (--bare, bare=True)."
            )
        raise InputError(
            f"{system} has the element {unknown[0]}, and the model knows only {', '.join(known)}: "
            f"leave it out, or train on spectra with {unknown[0]}."
        )
    return sorted({*elements, *(element for system in systems for element in system.fractions)})


def _has_adsorbates(system: System) -> bool:
    """Whether this is a metal slab or particle with non-metals on it, and not a carbide, hydride or other compound."""
    if not (cell := system.cell) or system.shape == "bulk" or NON_METALS.issuperset(cell.counts):
        return False
    is_metal, pairs = ~np.isin(cell.symbols, list(NON_METALS)), find_pairs(cell.lattice, cell.positions, _AROUND)
    pairs = pairs.where(~is_metal[pairs.first] & is_metal[pairs.second])
    sums = np.zeros((len(cell), 3))
    np.add.at(sums, pairs.first, pairs.vectors / pairs.distances[:, None])
    is_inside = np.linalg.norm(sums, axis=1) < _ENCLOSED * np.bincount(pairs.first, minlength=len(cell))
    return bool(is_inside.sum() <= _COMPOUND * is_metal.sum())


def _without_adsorbates(system: System, options: PredictOptions) -> System:
    """A slab or particle without its non-metals. The other atoms keep their places and their order."""
    cell = system.cell
    if not cell or NON_METALS.isdisjoint(cell.counts):
        return system
    if not _has_adsorbates(system):
        raise InputError(f"{system} is no metal surface with adsorbates: leave out --bare.")
    is_adsorbate = np.isin(cell.symbols, list(NON_METALS))
    metal, first_gone = np.flatnonzero(~is_adsorbate), is_adsorbate.argmax()
    if not isinstance(options.sites, str) and max(options.sites, default=-1) >= first_gone:
        raise InputError(
            f"Atom {first_gone} of {system} is an adsorbate, so --bare renumbers those after it: move the adsorbates "
            "to the end of the structure, or choose atoms by --element or from --site-table."
        )
    return System.of(cell.take(metal, cell.lattice, cell.positions[metal]))


def _normalised(rows: Any, elements: list[str]) -> np.ndarray:
    """Rows of amounts as fractions that sum to one."""
    cure = f"give one row per target, with a column for each of {', '.join(elements)}"
    try:
        amounts = np.array(rows, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The fractions are not an array of numbers: {cure}.") from error
    if amounts.ndim != 2 or amounts.shape[1] != len(elements):
        raise InputError(f"The fractions have shape {amounts.shape}: {cure}.")
    totals = amounts.sum(axis=1)
    if not (good := (amounts >= -1e-9).all(axis=1) & (totals > 0) & np.isfinite(totals)).all():
        row = int(good.argmin())
        raise InputError(
            f"Row {row} of the fractions is {amounts[row].tolist()}: give numbers from zero up, not all zero."
        )
    fractions = amounts / totals[:, None]
    return np.where(fractions < 1e-9, 0.0, fractions)
