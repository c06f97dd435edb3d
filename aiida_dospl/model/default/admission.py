"""Which spectra the band model can learn from, and which targets a model of the default method answers for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.errors import InputError
from aiida_dospl.model.default.alloys import usual_lattices
from aiida_dospl.model.default.bands import CHANNELS, BandModel
from aiida_dospl.model.domain import Domain
from aiida_dospl.model.settings import Settings
from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.composition import NON_METALS
from aiida_dospl.structures.system import System

_LEAST_WINDOW, _WIDEST_BIN, _WIDEST_BROADENING = (-5.0, 1.0), 0.5, 1.0  # eV
_MOST_MISSING = 0.3, 0.8  # of the twelve bonds: in the mean over a bulk cell, and on any one atom
_ON_PRIOR = "It lies beyond the training runs, so it rests on the prior."


def why_no_bands(
    settings: Settings, spectra: Sequence[Spectrum], hyper: Hyperparameters, has_prior: bool
) -> str | None:
    """Why the band model does not apply to these runs, if it does not."""
    assert settings.window and settings.points
    (low, high), systems = settings.window, [spectrum.material for spectrum in spectra]
    if spectra[0].channel not in CHANNELS:
        return "it is made for the s, p, d and total DOS"
    if low > _LEAST_WINDOW[0] or high < _LEAST_WINDOW[1]:
        return "it needs a window from at most {:g} to at least {:g} eV".format(*_LEAST_WINDOW)
    if (high - low) / settings.points > _WIDEST_BIN + 1e-9 or settings.broadening > _WIDEST_BROADENING:
        return f"it needs bins of at most {_WIDEST_BIN:g} eV, and a broadening of at most {_WIDEST_BROADENING:g} eV"
    if not any(system.cell for system in systems):
        is_enough = len({system.composition for system in systems}) >= hyper.formula_runs
        if not has_prior or (is_enough and any(len(system.fractions) > 1 for system in systems)):
            return "it needs structures"
    return next(filter(None, map(_why_not, systems)), None)


def _why_not(system: System) -> str | None:
    """Why the band model does not apply to a system, if it does not."""
    if others := NON_METALS.intersection(system.fractions):
        return f"it is made for metals, not for compounds of {min(others)}"
    if not system.cell:
        return "it needs a particle's structure" if system.shape == "particle" else None
    if system.shape == "bulk" and system.cell.undercoordination.mean() > _MOST_MISSING[0]:
        return "it is made for close-packed and bcc metals, not for open structures"
    if (missing := system.cell.undercoordination).max() > _MOST_MISSING[1]:
        return f"it needs three neighbours for each atom, and atom {missing.argmax() + 1} has fewer"
    return None


@dataclass(frozen=True)
class Admission:
    """Refuses, marks or completes targets. ``matching_run`` gives the run that has a structure, if any."""

    STRAINED: ClassVar[float] = 0.01
    """A share of the bond length, which moves a d-band centre by 0.1 eV."""

    training: TrainingSet
    domain: Domain
    band_model: BandModel | None
    matching_run: Callable[[System], Spectrum | None]

    def admit(self, targets: Targets) -> list[Targets]:
        """Without a prior, a model answers only for what is like its runs."""
        if self.band_model and (self.training.prior or self.training.is_library):
            targets = self.domain.with_volume(targets)
            batches = self._near_and_beyond(targets) if self.training.prior else [targets]
            self._selected(replace(targets, system=batches[0].system))
            batches = [part for batch in batches for part in self._by_usual_lattice(batch, self.band_model.hyper)]
        else:
            batches = self.domain.by_lattice(self._like_runs(self.domain.place(targets)))
            batches = [self._check_selection(batch) for batch in batches]
        return [self._check_structure(batch) for batch in batches]

    def _like_runs(self, targets: Targets) -> Targets:
        """The model sees sites, whatever surface they are on, so all slabs and particles count for any of them."""
        everything = np.arange(len(self.training))
        surfaces = everything[[system.assumed_shape != "bulk" for system in self.training.systems]]
        runs = surfaces if targets.system.assumed_shape != "bulk" and len(surfaces) else targets.members
        return self.domain.check(targets, runs, everything)

    def _near_and_beyond(self, targets: Targets) -> list[Targets]:
        """Split the targets into those near the training runs, and those that rest on the prior."""
        domain, elements = self.domain, self.training.elements
        if len(domain.places.get("slab", ())) == len(domain.places) == 1:
            targets = domain.with_shape(targets)
        is_strained = targets.volume and targets.volume.is_off(2 * self.STRAINED) and not targets.options.rescale
        is_near = targets.fractions @ ~np.isin(targets.elements, elements) == 0
        is_near &= targets.system.assumed_shape in domain.places and not is_strained
        batches = []
        if is_near.any():
            options = targets.options.model_copy(update={"extrapolate": True, "lattice": None})
            trial = self._like_runs(domain.find_members(replace(targets.take(is_near).over(elements), options=options)))
            is_near[is_near.copy()] = ~trial.extrapolated
            near = replace(targets.take(is_near).over(elements), members=trial.members)
            parts = [near] if self._runs_have_usual_lattices(near) else domain.by_lattice(near)
            batches = [batch.over(targets.elements) for batch in parts if len(batch)]
        if not is_near.all():
            batches.append(replace(targets.take(~is_near), notes=(*targets.notes, _ON_PRIOR), rests_on_prior=True))
        return batches

    def _runs_have_usual_lattices(self, targets: Targets) -> bool:
        """Whether these are bulk formulas whose runs all follow the usual rule, which then holds between them too."""
        if targets.system.cell or targets.system.assumed_shape != "bulk":
            return False
        assert self.band_model
        training, rows = self.training, targets.members
        usual = usual_lattices(training.elements, training.fractions[rows], targets.system, self.band_model.hyper)
        return [training.systems[row].lattice for row in rows] == list(usual)

    def _by_usual_lattice(self, targets: Targets, hyper: Hyperparameters) -> list[Targets]:
        """Formulas that have no lattice yet get their most likely one."""
        if targets.system.cell or targets.system.lattice:
            return [targets]
        lattices = usual_lattices(targets.elements, targets.fractions, targets.system, hyper)
        why = "the usual one at its composition; --lattice sets another"
        if targets.system.miller:
            as_bulk = usual_lattices(targets.elements, targets.fractions, replace(targets.system, miller=None), hyper)
            if (as_bulk != lattices).any():
                why = "as three Miller indices are taken to be cubic; for hcp give four, or --lattice hcp"
        return [targets.take(lattices == name).on_lattice(name, why) for name in np.unique(lattices).tolist()]

    def _check_structure(self, targets: Targets) -> Targets:
        system = targets.system
        if self.band_model and (reason := _why_not(system)):
            raise InputError(f"The band model cannot take {system}, as {reason}: give another structure, or a formula.")
        if self.band_model or not system.cell or self.matching_run(system):
            return targets
        return targets.unstrained(self.STRAINED, "a model without a band model")

    def _selected(self, targets: Targets) -> System:
        """Refuse a selection of atoms that the targets do not have. Returns a system with all of their elements."""
        system = targets.system
        if system.cell:
            targets.options.selection.atoms(system)
            return system
        # In a grid of compositions, one without the element stands for its dilute limit.
        system = system.at(targets.elements, targets.fractions.mean(axis=0))
        targets.options.selection.check(system)
        return system

    def _check_selection(self, targets: Targets) -> Targets:
        """Without a prior, only runs with site spectra can tell atoms apart."""
        element, sites, system = targets.options.element, targets.options.sites, self._selected(targets)
        known = [other for other in self.domain.resolved if sites != "surface" or other.shape != "bulk"]
        resolved = {name for run in known for name in run.fractions}
        missing = [name for name in ([element] if element else system.fractions) if name not in resolved]
        if not missing or (sites == "all" and (not element or len(system.fractions) == 1)):
            return targets
        kind = "slab or particle" if sites == "surface" else "structure"
        cause = f"No training {kind} with {missing[0]} has site spectra, so the model cannot tell these atoms apart"
        cure = "train on runs with structures and site projections"
        if not self.domain.resolved:
            raise InputError(f"{cause}: {cure}, or predict the whole cell.")
        return targets.beyond(cause, f"{cure}, predict the whole cell")
