"""The band model: from a structure, through its sites' parameters and the Hamiltonian, to their curves."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from aiida_dospl.core.curves import centres_of, labels_of, single
from aiida_dospl.core.hyperparameters import METHOD_VERSION, Hyperparameters
from aiida_dospl.core.lmto.chebyshev import ChebyshevSolver
from aiida_dospl.core.lmto.exact import ExactSolver
from aiida_dospl.core.lmto.hamiltonian import (
    ENERGIES,
    EXCHANGE,
    PARAMETERS,
    POTENTIALS,
    PROJECTION,
    SPLITTING,
    STEP,
    Hamiltonian,
    Hopping,
    Solver,
    Spectra,
)
from aiida_dospl.core.lmto.selfconsistency import Stage, occupied, self_consistent
from aiida_dospl.errors import InputError
from aiida_dospl.model.default.error_bars import Difficulty
from aiida_dospl.model.default.features import Metal
from aiida_dospl.model.default.geometry import Geometry
from aiida_dospl.model.method import Bands
from aiida_dospl.spectrum.dos import LEAST_MAJORITY
from aiida_dospl.structures.composition import format_formula

CHANNELS = "s", "p", "d", "total"
"""What the band model is fitted to. The total is all of its states, which no DFT code's projection changes."""


@dataclass(frozen=True, eq=False)
class Grid:
    """The runs' bins, between ``edges``, on which their curves have this ``broadening`` in eV already."""

    edges: np.ndarray
    broadening: float
    hyper: Hyperparameters

    def binning(self, smearing: float) -> np.ndarray:
        """(ENERGIES, bins): the means over the bins, after a Gaussian of this width and the broadening."""
        return _binning(self.edges[0], self.edges[-1], len(self.edges) - 1, float(np.hypot(smearing, self.broadening)))

    def projection(self, parameters: np.ndarray) -> np.ndarray:
        """(sites, CHANNELS, 3, bins): how much of the model's s, p and d states the DFT code counts in each channel.

        Each weight tilts with the energy, as antibonding states lie closer to their atoms than bonding ones.
        """
        centre, width = self.hyper.projection_tilt
        terms = single([np.ones(len(self.edges) - 1), np.tanh((centres_of(self.edges) - centre) / width)])
        seen = np.eye(3, dtype=np.float32)[:, :, None] + single(parameters[:, PROJECTION]).reshape(-1, 3, 3, 2) @ terms
        return np.concatenate([seen, np.ones_like(seen[:, :1])], axis=1)

    def curves(self, spectra: np.ndarray, parameters: np.ndarray, smearing: float) -> np.ndarray:
        """(spins, sites, CHANNELS, bins): a solver's ``spectra`` as the DFT code would count them."""
        return np.einsum("gclb,sglb->sgcb", self.projection(parameters), spectra[:, :, :3] @ self.binning(smearing))


@lru_cache(maxsize=64)
def _binning(low: float, high: float, bins: int, smearing: float) -> np.ndarray:
    width = np.sqrt(max(smearing**2 - STEP**2 / 6, STEP**2 / 4))  # The solver's grid has smeared the states a little.
    shares = np.diff(scipy.special.ndtr((np.linspace(low, high, bins + 1) - ENERGIES[:, None]) / width), axis=1)
    return single(shares * STEP * bins / (high - low))


class SiteCurves(NamedTuple):
    """What the band model gives for a structure.

    :param sites: (atoms,), each atom's row in the next three.
    :param curves: (sites, CHANNELS, 2, bins), with the majority spin first.
    :param orbitals: (sites, 5, 2, bins), each d orbital's share of the d states; None unless they were asked for.
    :param difficulty: (sites, 2), as :meth:`Difficulty.of` gives it.
    :param own_noise: the solver's variance in one site's curve, relative, and in its band centre, in eV^2.
    :param shared_noise: the same for errors that all sites share, which no mean removes.
    """

    sites: np.ndarray
    curves: np.ndarray
    orbitals: np.ndarray | None
    difficulty: np.ndarray
    own_noise: np.ndarray
    shared_noise: np.ndarray
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class BandModel:
    """A site's parameters are the textbook's, plus its ``features`` times ``coefficients`` (features, PARAMETERS).

    ``smearing`` is the standard deviation in eV that makes its spectra as smooth as those of the DFT runs. It is not
    ``polarised`` if those were of magnets computed without spin.
    """

    metals: Mapping[str, Metal]
    features: Sequence[str]
    coefficients: np.ndarray
    smearing: float
    polarised: bool
    difficulty: Difficulty
    hyper: Hyperparameters

    @classmethod
    def textbook(cls, hyper: Hyperparameters) -> "BandModel":
        """The model before any fit."""
        nothing = np.zeros((0, len(PARAMETERS)))
        return cls({}, [], nothing, hyper.occupation_smearing, True, Difficulty.first(hyper), hyper)

    def stored(self) -> Bands:
        """As plain data."""
        attributes = {"smearing": self.smearing, "polarised": self.polarised, "difficulty": asdict(self.difficulty)}
        attributes |= {"metals": {symbol: list(metal) for symbol, metal in self.metals.items()}}
        arrays = {"features": np.array(self.features), "coefficients": single(self.coefficients)}
        return Bands(None, arrays, attributes | method_attributes(self.hyper))

    @classmethod
    def of(cls, bands: Bands) -> "BandModel":
        """The inverse of :meth:`stored`."""
        stored: dict[str, Any] = bands.attributes | bands.arrays
        metals = {symbol: Metal(*entry) for symbol, entry in stored["metals"].items()}
        fitted = stored["features"].tolist(), stored["coefficients"], stored["smearing"], stored["polarised"]
        return cls(metals, *fitted, Difficulty(**stored["difficulty"]), Hyperparameters(**stored["hyperparameters"]))

    @cached_property
    def rows(self) -> dict[str, int]:
        """Each feature's row of the coefficients."""
        return {name: row for row, name in enumerate(self.features)}

    def parameters(self, geometry: Geometry) -> np.ndarray:
        """(sites, PARAMETERS). A feature that no training cell had adds nothing."""
        values, names, _ = geometry.features
        known = [column for column, name in enumerate(names) if name in self.rows]
        return geometry.textbook + values[:, known] @ self.coefficients[[self.rows[names[column]] for column in known]]

    def hamiltonian(self, geometry: Geometry, moments: np.ndarray) -> Hamiltonian:
        """Before self-consistency, with the sites' spins split by these ``moments``; without spin if all are zero."""
        parameters = self.parameters(geometry)
        potentials = np.zeros((len(moments), len(POTENTIALS)))
        potentials[:, SPLITTING] = parameters[:, EXCHANGE[0]] * moments
        hopping = Hopping.of(geometry.crystal, parameters, self.hyper)
        return Hamiltonian(geometry.crystal, parameters, potentials, 1 + bool(moments.any()), hopping, self.hyper)

    def starting_moments(self, geometry: Geometry) -> np.ndarray:
        """(sites,): each element's usual moment, or the structure's own if that is larger, in the structure's order."""
        cell = geometry.cell
        usual = np.array([self.hyper.starting_moments.get(symbol, 0.0) for symbol in cell.symbols])
        sizes = usual if cell.moments is None else np.maximum(usual, abs(cell.moments))
        return geometry.crystal.mean @ np.where(cell.antiparallel, -sizes, sizes) * self.polarised

    def site_curves(self, geometry: Geometry, grid: Grid, orbitals: bool = False, quick: bool = False) -> SiteCurves:
        """Solve a structure self-consistently; ``quick`` is for the cells of a random alloy, which are averaged."""
        hyper, stages = self.hyper, stages_for(geometry, quick)
        start = self.hamiltonian(geometry, self.starting_moments(geometry))
        by_orbital = orbitals and not geometry.is_symmetric
        hamiltonian, spectra, error = self_consistent(start, geometry.filling, stages, by_orbital)
        if error > hyper.worst_step:
            formula = format_formula(geometry.cell.counts)
            raise InputError(f"The levels of {formula} do not converge: check its geometry and moments.")
        smearing = max(self.smearing, spectra.resolution)
        curves = grid.curves(spectra.values, hamiltonian.parameters, smearing)
        difficulty = self.difficulty.of(geometry, hamiltonian.potentials[:, SPLITTING], hyper)
        electrons = geometry.crystal.shares @ spectra.values[:, :, :3].sum(axis=2) @ occupied(hyper)
        # Without spin there is one row, which is then both the first and the last.
        majority_first = [-1, 0] if electrons[-1] > electrons[0] + LEAST_MAJORITY else [0, -1]
        sites, shares = geometry.sites, None
        if orbitals and geometry.is_symmetric:
            spectra = _orbital_spectra(geometry, hamiltonian, stages[-1].solver)
            curves = curves[:, sites]
            difficulty = difficulty[sites]
            sites = np.arange(len(sites))
        if orbitals:
            states = np.maximum(spectra.values[majority_first, :, -5:] @ grid.binning(smearing), 0) + 1e-6
            shares = np.moveaxis(states / states.sum(axis=2, keepdims=True), 0, 2)
        curves = np.moveaxis(curves[majority_first], 0, 2)
        return SiteCurves(
            sites[geometry.origins], curves, shares, difficulty, *_solver_noise(geometry, stages[-1], error)
        )


def method_attributes(hyper: Hyperparameters) -> dict[str, object]:
    """What every model of the default method stores about the method itself."""
    return {"method_version": METHOD_VERSION, "hyperparameters": asdict(hyper)}


def stages_for(geometry: Geometry, quick: bool = False) -> list[Stage]:
    """A coarse and a fine stage: of the exact solver for small cells, and of the linear one for large cells."""
    hyper, atoms, periodic = geometry.hyper, len(geometry.cell), tuple(~geometry.cell.vacuum)
    if atoms > hyper.exact_atoms:
        probes = hyper.probes[0], max(hyper.probes[1], hyper.probed_atoms // atoms)  # The solver calls them colours.
        probing = map(ChebyshevSolver, probes, hyper.chebyshev_resolutions, [periodic] * 2)
        return list(map(Stage, probing, hyper.probe_tolerances, hyper.probe_steps))
    solvers = [ExactSolver(geometry.mesh(density)) for density in ("coarse", "medium" if quick else "dense")]
    stages = list(map(Stage, solvers, hyper.level_tolerances, hyper.alloy_steps if quick else hyper.level_steps))
    return stages if any(periodic) else [stages[1]._replace(steps=sum(hyper.level_steps))]  # a particle


def _orbital_spectra(geometry: Geometry, hamiltonian: Hamiltonian, solver: Solver) -> Spectra:
    """Solve once more for each atom, since symmetry turns one atom's orbitals into other orbitals of the next."""
    crystal = replace(geometry.crystal, sites=np.arange(len(geometry.sites)))
    parameters, potentials = hamiltonian.parameters[geometry.sites], hamiltonian.potentials[geometry.sites]
    each = replace(hamiltonian, crystal=crystal, parameters=parameters, potentials=potentials)
    if isinstance(solver, ExactSolver):
        solver = ExactSolver(geometry.without_symmetry(solver.mesh))
    return solver.spectra(each, orbitals=True)


def _solver_noise(geometry: Geometry, stage: Stage, error: float) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """The last three fields of :class:`SiteCurves`, after a last ``stage`` that left this ``error`` in the levels."""
    cell, hyper, solver = geometry.cell, geometry.hyper, stage.solver
    probing = solver.noise(geometry.crystal, hyper.image_length) if isinstance(solver, ChebyshevSolver) else 0
    # A large cell gets few k-points, which are too few if its atoms are nearly all alike, as in a shaken crystal.
    kinds = labels_of(np.c_[12 * cell.neighbour_shares(list(cell.counts)), cell.element_indices, cell.coordination])
    shortfall = 1 - geometry.mesh_length(len(cell)) / geometry.mesh_length(kinds.max() + 1)
    harmless, severe = hyper.mesh_shortfalls
    sampling = 0.0 if cell.vacuum.all() else hyper.sampling_error * max(shortfall - harmless, 0) / (severe - harmless)
    shared, notes = np.array([sampling**2, 0.0]), []
    if error > stage.tolerance:
        shared += (error / 2) ** 2  # The last step was still taken. A shift of 1 eV changes a curve by about 100%.
        notes = [f"The levels did not converge: their last step was {error:.2f} eV, which is in the error bars."]
    return np.square(hyper.probing_noise) * probing, shared, tuple(notes)
