"""What a training set can answer for, and what is assumed about a target that is only a formula."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations, product

import numpy as np
import scipy

from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.errors import InputError
from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.model.volume import ABSURD, Volumes
from aiida_dospl.structures.adapters import LEAST_MOMENT
from aiida_dospl.structures.composition import TOLERANCE, Hull
from aiida_dospl.structures.lattices import LATTICES, Miller, format_miller, own_lattice
from aiida_dospl.structures.system import System

_CROWDED = 0.65  # of a structure's bond length: no two metal atoms are closer
_MORE_MIXED = 3.0
"""A target may have this many times the unlike pairs of the run that has most: an alloy of 10% then reaches 50%."""
_OTHER_LATTICE = 0.2
"""A run on the target's lattice may differ from it in this share of the atoms more than the nearest run does."""
_OPPOSED = 0.05  # Bohr magnetons: the mean moment of an element's sites, above which it has a direction
_PLURALS = {"bulk": "bulk cells", "slab": "slabs", "particle": "particles"}


class Domain:
    """The shapes, facets, lattices, compositions, volumes and magnetic orders of a training set.

    A method admits targets by calling :meth:`place`, :meth:`check` and :meth:`by_lattice` in turn. ``runs`` are always
    indices of training spectra.
    """

    def __init__(self, training: TrainingSet, hyper: Hyperparameters | None = None) -> None:
        self.training, self.hyper = training, hyper or Hyperparameters()
        self._hulls: dict[bytes, Hull] = {}

    @cached_property
    def places(self) -> dict[str, dict[Miller | None, list[int]]]:
        """The runs of each shape and facet."""
        places: dict[str, dict[Miller | None, list[int]]] = {}
        for row, system in enumerate(self.training.systems):
            places.setdefault(system.assumed_shape, {}).setdefault(system.facet, []).append(row)
        return places

    @cached_property
    def resolved(self) -> list[System]:
        """The training structures that have site spectra."""
        return [run.material for run in self.training.spectra if run.material.cell and run.site_values is not None]

    def hull(self, runs: np.ndarray) -> Hull:
        """The compositions that these runs span."""
        if (key := runs.tobytes()) not in self._hulls:
            self._hulls[key] = Hull(self.training.fractions[runs])
        return self._hulls[key]

    @cached_property
    def volumes(self) -> Volumes:
        """The sizes of the training cells."""
        return Volumes(self.training.user_systems, self.hyper)

    def place(self, targets: Targets) -> Targets:
        """Find the runs of the targets' shape and facet. A structure gets its volume, and a formula its shape."""
        return self.find_members(self.with_shape(self.with_volume(targets)))

    def find_members(self, targets: Targets) -> Targets:
        """With the runs of their shape and facet as ``members``."""
        system, shape = targets.system, targets.system.assumed_shape
        if (facets := self.places.get(shape)) is None:
            trained = " and ".join(_PLURALS[name] for name in self.places)
            cause = f"{str(system).removesuffix(' ' + shape)} is {'bulk' if shape == 'bulk' else 'a ' + shape}"
            targets = replace(targets, members=np.arange(len(self.training)))
            return targets.beyond(
                f"{cause}, and the model was trained on {trained} alone", f"train on {_PLURALS[shape]}"
            )
        if system.miller and not system.cell and list(facets) == [None]:
            targets = targets.beyond(
                f"The training slabs have no Miller index, so {system} may be another surface",
                "leave the index out, give the training spectra theirs",
            )
        members = facets.get(system.facet) or sorted(row for rows in facets.values() for row in rows)
        return replace(targets, members=np.array(members))

    def check(self, targets: Targets, runs: np.ndarray, mixing_runs: np.ndarray) -> Targets:
        """Refuse or mark what is unlike ``runs``. Any of ``mixing_runs`` may show how two elements mix."""
        targets = self._check_compositions(targets, runs)
        targets = self._check_mixing(targets, mixing_runs)
        targets = self._check_lattice(targets, runs)
        return self._check_magnetic_order(targets)

    def by_lattice(self, targets: Targets) -> list[Targets]:
        """Split formulas that state no lattice, giving each the lattice of its nearest run."""
        lattices = [self.training.systems[row].lattice for row in targets.members]
        names = sorted(set(filter(None, lattices)), key=lambda name: (-lattices.count(name), name))
        if targets.system.cell or targets.system.lattice or not names:
            return [targets]
        nearest = np.zeros(len(targets), dtype=int)
        if len(names) > 1:  # In a tie the commoner lattice wins, as it comes first.
            gaps = [self._gaps(targets, targets.members[[lattice == name for lattice in lattices]]) for name in names]
            nearest = np.round(gaps, 9).argmin(axis=0)
        why = "that of the nearest training system"
        return [targets.take(nearest == index).on_lattice(names[index], why) for index in np.unique(nearest)]

    def with_volume(self, targets: Targets) -> Targets:
        """Refuse a structure that can only be a mistake, such as one in the wrong unit."""
        system = targets.system
        if not system.cell:
            return targets
        if len(system.cell) > 1 and system.coordination == 0:
            raise InputError(f"No two atoms of {system} are near enough for a bond: give the structure in angstrom.")
        volume = self.volumes.compare(system)
        if volume and len((bonds := system.cell.bonds.whole).first):
            closest, usual = bonds.distances.argmin(), np.median(bonds.distances)
            if bonds.distances[closest] < _CROWDED * usual:
                raise InputError(
                    f"Atoms {bonds.first[closest] + 1} and {bonds.second[closest] + 1} of {system} are "
                    f"{bonds.distances[closest]:.2f} A apart, and most {usual:.2f} A: correct their positions."
                )
        if volume and volume.is_off(ABSURD) and not targets.options.rescale:
            raise InputError(
                f"{system} has {volume}, which no metal has: check its lattice constant and units, or have it scaled "
                "(--rescale, rescale=True)."
            )
        return replace(targets, volume=volume)

    def with_shape(self, targets: Targets) -> Targets:
        """A bare formula means bulk; or, to a model that has no bulk cell, the one surface that it was trained on."""
        system = targets.system
        if system.shape or "bulk" in self.places:
            return targets
        facets = list(self.places.get("slab", ()))
        if not facets:
            raise InputError(f"The model was trained on particles, and {system} has no size: give a structure.")
        if len(facets) > 1:
            names = ", ".join(format_miller(facet) for facet in sorted(filter(None, facets)))
            raise InputError(
                f"The model was trained on the surfaces {names} and on no bulk cell, so it cannot answer for bulk "
                f"{system}: give a Miller index (--miller, miller=)."
            )
        slab = f"{format_miller(facets[0])} slab" if facets[0] else "slab"
        system = replace(system, shape="slab", miller=facets[0])
        return replace(targets, system=system, notes=(f"Taken as a {slab}, as in training.",))

    def _check_compositions(self, targets: Targets, runs: np.ndarray) -> Targets:
        if not (outside := ~self.hull(runs).contains(targets.fractions)).any():
            return targets
        absent = targets.fractions[outside.argmax()] * ~self.training.fractions[runs].any(axis=0)
        if absent.any():  # Only runs of another shape or surface have it.
            element = targets.elements[absent.argmax()]
            kinds = {self.training.systems[row].facet for row in runs}
            kind = f"{format_miller(facet)} slabs" if (facet := kinds.pop()) and not kinds else None
            kind = kind or _PLURALS[self.training.systems[runs[0]].assumed_shape]
            cause = f"{targets.name(outside)} has {element}, and the training {kind} have none"
            return targets.beyond(cause, f"train on {kind} with {element}", outside)
        cause = f"{targets.name(outside)} is outside the compositions that the training set spans, {self._span(runs)}"
        return targets.beyond(cause, "stay within them, add a training run", outside)

    def _check_mixing(self, targets: Targets, runs: np.ndarray) -> Targets:
        """Two pure metals span their alloys' compositions, but say nothing of what mixing does to either.

        The share of A-B pairs in a random alloy goes as the product of the two fractions, which is at most 0.25.
        """
        known, new = self.training.fractions[runs], targets.fractions
        for (a, first), (b, second) in combinations(enumerate(targets.elements), 2):
            allowed = _MORE_MIXED * (known[:, a] * known[:, b]).max()
            if allowed < 0.25 and (too_mixed := new[:, a] * new[:, b] > allowed + TOLERANCE).any():
                does = "does nearly as much" if allowed else "does"
                cause = f"{targets.name(too_mixed)} mixes {first} with {second}, and no training run {does}"
                targets = targets.beyond(cause, f"add a run of an alloy such as {first}{second}", too_mixed)
        return targets

    def _check_lattice(self, targets: Targets, runs: np.ndarray) -> Targets:
        """Some run must have the targets' lattice, at a composition like theirs."""
        system, others = targets.system, [self.training.systems[row] for row in runs]
        if not (system.cell or system.lattice):
            return targets
        stated = {other.lattice for other in others}
        if targets.options.lattice and not system.cell and system.lattice not in stated:
            known = ", ".join(sorted(filter(None, stated))) or "no known lattice"
            raise InputError(f"No training system is {system.lattice} (they have {known}): leave the lattice out.")
        (lattice,) = _possible_lattices(system)
        possible = [_possible_lattices(other) for other in others]
        alike = runs[[lattice in names for names in possible]]
        kind, cure = system.lattice or "on no fcc, bcc or hcp lattice", "add a run on its lattice"
        if not len(alike):
            known = " or ".join(sorted({name or "on other lattices" for names in possible for name in names}))
            return targets.beyond(f"{system} is {kind}, and the training runs of its shape are {known}", cure)
        if len(alike) == len(runs):
            return targets
        far = self._gaps(targets, alike) > self._gaps(targets, runs) + _OTHER_LATTICE + TOLERANCE
        far &= ~self.hull(alike).contains(targets.fractions)
        cause = f"{targets.name(far)} is {kind}, and the training runs that are span only {self._span(alike)}"
        return targets.beyond(cause, cure, far) if far.any() else targets

    def _check_magnetic_order(self, targets: Targets) -> Targets:
        """The model cannot be told a magnetic order; it gives the one that its runs have."""
        cell = targets.system.cell
        if not cell or cell.moments is None or not cell.antiparallel.any() or not self.training.is_dos:
            return targets
        is_trained = any(other.cell and other.cell.fingerprint == cell.fingerprint for other in self.training.systems)
        if is_trained or not (unseen := _opposite_pairs(cell.symbols, cell.moments, LEAST_MOMENT) - self._opposed):
            return targets
        return targets.beyond(
            f"{targets.system} has antiparallel moments on {' and '.join(min(map(sorted, unseen)))}, "
            "and the model gives only the magnetic order of its training runs",
            "remove the moments for that order, compute this one with DFT",
        )

    @cached_property
    def _opposed(self) -> set[frozenset[str]]:
        """The pairs of elements whose moments point opposite ways in some run, as those of Fe and Cr do."""
        pairs = set()
        for dos in self.training.spectra:
            if (cell := dos.material.cell) and cell.moments is not None:
                pairs |= _opposite_pairs(cell.symbols, cell.moments, LEAST_MOMENT)
            if cell and dos.site_values is not None:
                moments = [dos.select(element).descriptors()["moment"] for element in cell.counts]
                pairs |= _opposite_pairs(list(cell.counts), np.array(moments), _OPPOSED)
        return {pair for pair in pairs if len(pair) == 2}

    def _gaps(self, targets: Targets, runs: np.ndarray) -> np.ndarray:
        """From each target to the nearest of these runs, (m,); in a binary, the share of the atoms that differ."""
        return scipy.spatial.KDTree(self.training.fractions[runs]).query(targets.fractions)[0] / np.sqrt(2)

    def _span(self, runs: np.ndarray) -> str:
        """The end members of these runs, in words."""
        corners = sorted({self.training.systems[row].formula for row in runs[self.hull(runs).corners]})
        if len(corners) < 3:
            return " to ".join(corners)
        return ", ".join(corners if len(corners) <= 6 else [*corners[:6], "..."])


def _possible_lattices(system: System) -> set[str | None]:
    """A formula's lattice is that which all its metals have, or else any. A particle with none is twinned fcc."""
    if system.lattice or system.cell:
        return {system.lattice or ("fcc" if system.shape == "particle" else None)}
    native = {own_lattice(element) for element in system.fractions}
    return native if len(native) == 1 and None not in native else {*LATTICES, None}


def _opposite_pairs(symbols: Sequence[str], moments: np.ndarray, least: float) -> set[frozenset[str]]:
    """The pairs of elements, or single elements, that have moments above ``least`` in both directions."""
    up, down = (set(np.array(symbols)[sign * moments > least].tolist()) for sign in (1, -1))
    return set(map(frozenset, product(up, down)))
