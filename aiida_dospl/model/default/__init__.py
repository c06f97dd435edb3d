"""The default method: a band model where that applies, and a site regression of what it misses, or of everything.

prior + training spectra -> parameters -> Hamiltonian -> solver -> + residual -> site spectra -> selection
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from aiida_dospl.core.curves import Descriptors
from aiida_dospl.core.hyperparameters import METHOD_VERSION, Hyperparameters
from aiida_dospl.errors import InputError
from aiida_dospl.model.default import alloys
from aiida_dospl.model.default.admission import Admission, why_no_bands
from aiida_dospl.model.default.alloys import TABLED, AlloyTable, TableRow
from aiida_dospl.model.default.atoms import AtomCurves
from aiida_dospl.model.default.bands import CHANNELS, BandModel, Grid
from aiida_dospl.model.default.error_bars import ErrorBars, Variances
from aiida_dospl.model.default.learning import Learner
from aiida_dospl.model.default.library import LibraryLearner
from aiida_dospl.model.default.regression import RegressedAlloys, Regression
from aiida_dospl.model.domain import Domain
from aiida_dospl.model.method import Bands, Basis, Estimate, Method
from aiida_dospl.model.settings import Settings
from aiida_dospl.model.targets import Targets
from aiida_dospl.record import Record
from aiida_dospl.spectrum import ORBITALS, Spectrum
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.system import System

_SAME = 1e-4  # of a bond length: so near must a structure be to a run's, to get that run's own spectrum


class DefaultMethod(Method):
    """It learns through :class:`Learner`, answers for structures by :class:`AtomCurves`, and for formulas by table."""

    title = "default method"
    channels = CHANNELS
    _last: tuple[Hashable, bool, AtomCurves] | None = None

    @classmethod
    def takes_prior(cls, settings: Settings, spectra: Sequence[Spectrum]) -> bool:
        return not why_no_bands(settings, spectra, Hyperparameters(), has_prior=True)

    def as_prior(self) -> Record:
        if not self.band_model:
            raise InputError(
                f"A prior needs a band model, and this one has none, as {self.bands.reason}: give another."
            )
        return replace(self.bands, misses={}).to_record()

    @property
    def is_outdated(self) -> bool:
        return self.bands.attributes.get("method_version") != METHOD_VERSION

    # Learning

    @cached_property
    def hyper(self) -> Hyperparameters:
        """The constants that it was fitted with; before that, this version's."""
        return Hyperparameters(**self.bands.attributes["hyperparameters"] if "bands" in vars(self) else {})

    @cached_property
    def _learner(self) -> Learner:
        return (LibraryLearner if self.training.is_library else Learner)(self.training, self.hyper)

    @cached_property
    def bands(self) -> Bands:
        return self._learner.bands()

    @cached_property
    def basis(self) -> Basis:
        return self._learner.basis(self.bands)

    @cached_property
    def regression(self) -> Record:
        return self._learner.regression(self.bands, self.basis)

    # What was learned

    @cached_property
    def band_model(self) -> BandModel | None:
        """None if it does not apply to these runs."""
        return None if self.bands.reason else BandModel.of(self.bands)

    @cached_property
    def residual(self) -> Regression | None:
        """The site regression."""
        arrays = self.regression.arrays
        curves = {name.removeprefix("curves_"): rows for name, rows in arrays.items() if name.startswith("curves_")}
        if not curves:
            return None
        return Regression(self._learner.observations, curves, arrays["amplitudes"], arrays.get("drift"))

    @cached_property
    def bars(self) -> ErrorBars:
        """The calibration of the error bars."""
        fitted, modes = self.regression.attributes, self.regression.arrays["modes"]
        prior_misfit = self.bands.attributes.get("prior_misfit", 0.0)
        return ErrorBars(fitted["scales"], fitted["factors"], modes, prior_misfit, self.training.edges, self.hyper)

    @property
    def elements(self) -> list[str]:
        return sorted(self.band_model.metals) if self.band_model else self.training.elements

    @cached_property
    def domain(self) -> Domain:
        return Domain(self.training, self.hyper)

    # Predicting

    def admit(self, targets: Targets) -> list[Targets]:
        channel = targets.options.channel or self.training.channel
        known = [*CHANNELS, *ORBITALS] if self.band_model else self._learner.channels
        if channel not in known:
            cure = "choose one of those" if self.band_model else "train on runs that have it, with their structures"
            raise InputError(f"This model gives the channels {', '.join(known)}, and not {channel}: {cure}.")
        batches = Admission(self.training, self.domain, self.band_model, self.matching_run).admit(targets)
        self.table_systems(batches)  # which refuses too many
        return batches

    def estimate(self, targets: Targets) -> Estimate:
        channel = targets.options.channel or self.training.channel
        if cell := targets.system.cell:
            estimate = self._of_structure(targets, cell, channel)
        else:
            estimate = self._with_bars(targets, *self._of_formulas(targets, channel), channel)
        notes = (*estimate.notes, *self._notes(targets, _shell(channel)))
        return replace(estimate, notes=notes, facts=estimate.facts | {"rests_on_prior": targets.rests_on_prior})

    def _of_formulas(self, targets: Targets, channel: str) -> tuple[np.ndarray, Variances]:
        """From the band model's table of random alloys, from the regression of whole spectra, or from both."""
        trained = self.training.channel
        if not self.band_model:
            curves, variance = self._regressed.predict(targets, "" if channel == trained else channel)
            return curves.clip(0, out=curves), Variances.of(variance)
        curves, variances = self._alloys.interpolate(targets, channel)
        if self.residual and _shell(channel) == trained and self._lies_among_random_runs(targets):
            tabled = curves if channel == trained else self._alloys.interpolate(targets, trained)[0]
            regressed = self._regressed.predict(targets.over(self.training.elements), "")[0].clip(0)
            curves = curves + self.hyper.regressed_share * (regressed - tabled) * (curves + 1e-9) / (tabled + 1e-9)
        return curves, Variances(*variances.T)

    def _lies_among_random_runs(self, targets: Targets) -> bool:
        """Whether the runs themselves are arrangements of these random alloys, between which regression does well."""
        alike = [run for run in self.training.systems if run.assumed_shape == targets.system.assumed_shape]
        random = {run.composition for run in alike if len(run.fractions) > 1 and not run.is_ordered}
        is_resolved = targets.options.selection.is_everything or bool(self.domain.resolved)
        return len(random) > 1 and is_resolved and not (targets.rests_on_prior or targets.extrapolated.any())

    def _notes(self, targets: Targets, shell: str) -> Iterator[str]:
        """What a user must know to read the band model's curves."""
        if not self.band_model:
            return
        if shell != "total" and shell not in self.bars.scales:
            yield (
                f"Its {shell} states are projected as in the library's Quantum ESPRESSO runs. VASP counts fewer, and "
                "other codes' d-band centres differ by about 0.1 eV, which is not in the error bar."
            )
        present = np.array(targets.elements)[targets.fractions.any(axis=0)]
        if not self.band_model.polarised and self.hyper.starting_moments.keys() & set(present):
            yield "Predicted without spin, as the training runs were computed."
        if shell == "d" and not any(self.band_model.metals[name].has_d_band for name in present):
            yield "These metals have no d band: ask for the total DOS (--channel total, channel='total')."

    def _of_structure(self, targets: Targets, cell: Cell, channel: str) -> Estimate:
        """Every atom's curve, and their mean over the selected atoms. A training structure gets its run's own."""
        system, volume, notes = targets.system, targets.volume, []
        scale = self.domain.volumes.scale(system, volume) if targets.options.rescale else 1.0
        facts = {"volume_factor": scale**3, "volume_ratio": volume and volume.stretch**3}
        if targets.options.rescale:
            notes.append(f"Scaled its volume by {scale**3:.3f}, to that which its composition implies.")
        elif volume and abs(volume.stretch - 1) > Admission.STRAINED:
            notes.append(f"Predicted as given, with {volume}. If its lengths are a guess, --rescale scales them all.")
        chosen, run = targets.options.selection.atoms(system), self.matching_run(system)
        computed = _curves_of_run(run, cell, _shell(channel), needs_sites=bool(self.band_model)) if run else None
        if run and computed is not None and channel not in ORBITALS:
            curves = computed
            of_mean = Variances.of(np.zeros(1))
            of_atoms = Variances.of(np.zeros(len(cell)))
            notes = [f"This is the training structure {run.name}, and its own spectrum."]
            facts |= {"volume_factor": 1.0, "band_model": False}
        else:
            knows_lattices = self.band_model or any(other.lattice for other in self.training.systems)
            atoms = self._solved(cell, scale, system.lattice if knows_lattices else None, channel in ORBITALS)
            curves = atoms.curves(channel) if computed is None else computed * atoms.share_of_d(channel)
            of_mean, of_atoms = atoms.variances(chosen), atoms.atom_variances()
            notes += atoms.bands.notes if atoms.bands else ()
            facts["band_model"] = bool(self.band_model)
        estimate = self._with_bars(targets, curves[chosen].mean(axis=0, keepdims=True), of_mean, channel)
        if self.band_model or self.domain.resolved:
            bars = self._centre_bars(targets, curves, of_atoms, channel)
            estimate = replace(estimate, site_values=curves, site_centre_std=bars)
        return replace(estimate, notes=tuple(notes), facts=facts)

    def _solved(self, cell: Cell, scale: float, lattice: str | None, orbitals: bool) -> AtomCurves:
        """The last structure is remembered, so that another channel or selection of it costs nothing."""
        key = cell.fingerprint, scale, lattice
        last_key, had_orbitals, _ = self._last or (None, False, None)
        if not self._last or last_key != key or (orbitals and not had_orbitals):
            scaled = cell if scale == 1 else replace(cell, lattice=cell.lattice * scale)
            self._last = key, orbitals, self._atoms(scaled, lattice, orbitals=orbitals)
        return self._last[2]

    def _atoms(self, cell: Cell, lattice: str | None, **options: bool) -> AtomCurves:
        grid = Grid(self.training.edges, self.training.settings.broadening, self.hyper)
        try:
            return AtomCurves(cell, lattice, self.band_model, self.residual, grid, **options)
        except np.linalg.LinAlgError as error:
            raise InputError("The band model has no solution, as some atoms are too close: correct them.") from error

    def _with_bars(self, targets: Targets, curves: np.ndarray, variances: Variances, channel: str) -> Estimate:
        errors = self.bars.errors(curves, self._in_channel(variances, channel), _shell(channel))
        return Estimate(curves, errors, self._centre_bars(targets, curves, variances, channel))

    def _centre_bars(self, targets: Targets, curves: np.ndarray, variances: Variances, channel: str) -> Any:
        """The standard deviations of the band centres; None unless the curves are a DOS."""
        band = Descriptors(self.training.edges, curves, targets.options.limits or (-np.inf, np.inf))
        variances = self._in_channel(variances, channel)
        return self.bars.of_band_centre(band, variances, _shell(channel)) if self.training.is_dos else None

    def _in_channel(self, variances: Variances, channel: str) -> Variances:
        """The band model's variances are those of the d states, and larger in the others."""
        factor = self.band_model.difficulty.channels.get(_shell(channel), 1.0) if self.band_model else 1.0
        return variances._replace(blur=factor * variances.blur, level=max(factor, 1) * variances.level)

    def matching_run(self, system: System) -> Spectrum | None:
        """The training spectrum of this very structure at this volume, in any setting of its cell."""
        for row, run in enumerate(self.training.user_systems):
            is_alike = run.composition == system.composition
            if is_alike and run.cell and system.cell and run.cell.same_structure(system.cell, _SAME):
                return self.training.spectrum(row)
        return None

    @cached_property
    def _regressed(self) -> RegressedAlloys:
        """The regression of whole spectra. With a band model it is not stored, as it is quick to fit."""
        if self.residual and not self.band_model:
            return RegressedAlloys(self.residual)
        curves = {"": self._learner.spectra(self.training.channel)}
        return RegressedAlloys(Regression.fit(self._learner.observations, curves, is_residual=False))

    @cached_property
    def _alloys(self) -> AlloyTable:
        return AlloyTable(self._random_alloy, self.hyper)

    def _random_alloy(self, system: System) -> TableRow:
        """The mean over some quasirandom cells of one composition."""
        is_alloy, rows = len(system.amounts) > 1, []
        for seed in range(alloys.by_elements(self.hyper.alloy_arrangements, system)):
            atoms = self._atoms(self._random_cell(system, seed), system.lattice, orbitals=True, quick=is_alloy)
            rows.append(_table_row(atoms, system))
        curves, variances = (np.mean(arrays, axis=0) for arrays in zip(*rows, strict=True))
        variances[..., -2:] += np.square(self.hyper.formula_error) * is_alloy  # to the solver's two
        return TableRow(curves, variances)

    def _random_cell(self, system: System, seed: int = 0) -> Cell:
        radius, _ = self.domain.volumes.radius(system)
        return alloys.random_cell(system, radius, alloys.slab_layers(self.training, self.hyper), self.hyper, seed)

    def random_slabs(self, system: System, surface_atoms: int) -> list[Cell]:
        if not (self.band_model or self.domain.resolved):
            raise InputError("This model cannot tell atoms apart: train on runs with structures and site projections.")
        return alloys.shuffled(self._random_cell(system), system.fractions, surface_atoms)

    def table_systems(self, batches: Sequence[Targets]) -> dict[str, System]:
        return self._alloys.needed(batches) if self.band_model else {}

    def table(self, systems: dict[str, System]) -> Record:
        table = self._alloys.to_record(systems) if self.band_model else super().table(systems)
        return table.marked(fingerprint=self.training.fingerprint)

    def use_table(self, table: Record) -> None:
        if table.attributes["fingerprint"] != self.training.fingerprint:
            raise InputError("The table was filled by another model: give one of this model, or none.")
        self._alloys.add(table)

    def error_band(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return self.bars.band(values, errors)

    def describe(self) -> str:
        sites = "the surroundings of each site" if any(run.cell for run in self.training.systems) else "the composition"
        regression = (
            f"reduced to {self.basis.coefficients.shape[-1]} principal components, after Yeo et al. [1], whose "
            f"coefficients follow from {sites} by a Gaussian process. The error bars are scaled to the misses on "
            "left-out compositions."
        )
        if not self.band_model:
            return f"The curves were {regression}"
        start = "from a pretrained model " if self.training.prior else ""
        bands = (
            f"A self-consistent tight-binding LMTO model was fitted {start}to the training cells. A formula is "
            "predicted as the mean over quasirandom cells, interpolated in composition. "
        )
        rest = f"What it misses was {regression}" if self.residual else "The error bars come from left-out alloys."
        return bands + rest


def _shell(channel: str) -> str:
    """The channel itself, or d for some of the d orbitals."""
    return "d" if channel in ORBITALS else channel


def _table_row(atoms: AtomCurves, system: System) -> TableRow:
    """The means over each element and over the whole alloy: of all atoms, and for a slab of the surface too."""
    curves, variances = [], []
    by_atom = np.stack([atoms.curves(channel) for channel in TABLED], axis=1)
    everywhere, symbols = np.ones(len(atoms.cell), bool), np.array(atoms.cell.symbols)
    for region in [everywhere, atoms.cell.is_surface] if system.shape == "slab" else [everywhere]:
        groups = [np.flatnonzero(region & (symbols == element)) for element in system.amounts]
        means = np.array([by_atom[rows].mean(axis=0) for rows in groups])
        curves.append([*means, np.tensordot(system.fractions_of(list(system.amounts)), means, 1)])
        variances.append([np.ravel(atoms.variances(rows)) for rows in [*groups, np.flatnonzero(region)]])
    return TableRow(np.array(curves), np.array(variances))


def _curves_of_run(run: Spectrum, cell: Cell, channel: str, needs_sites: bool) -> np.ndarray | None:
    """A run's site curves in the order of the atoms of another setting of its cell; None if it lacks them."""
    rows = run.all_channels.get(channel)
    assert run.material.cell
    if rows is None or (needs_sites and len(rows) < len(run.material.cell)):
        return None
    if len(rows) == 1:
        return np.repeat(rows, len(cell), axis=0)
    signatures, labels = np.unique(cell.signatures.round(6), return_inverse=True)
    gaps = abs(signatures[:, None] - run.material.cell.signatures)
    matches = gaps < gaps.min(axis=1, keepdims=True) + _SAME / 10
    return np.tensordot(matches / matches.sum(axis=1, keepdims=True), rows, 1)[labels]
