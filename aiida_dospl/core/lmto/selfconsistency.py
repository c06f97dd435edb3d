"""Self-consistent levels. A metal keeps each atom nearly neutral, and splits the spins by the atom's moment.

For each site, with n electrons in excess of its valence, n_d d electrons in excess of the usual, and a d moment m:

    shift = U (n - <n>) + U_cell <n - excess>,   d_shift = U_d n_d,   splitting = I m

The mean <> is over the cell. U_cell is large, so that the electron count sets the Fermi level. The splitting is
larger in those d orbitals that carry more of the moment, in proportion to the orbital exchange parameter.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy

from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.lmto.hamiltonian import (
    D_SHIFT,
    ENERGIES,
    EXCESS,
    EXCHANGE,
    ORBITAL_SPLITTING,
    POTENTIALS,
    SHIFT,
    SPLITTING,
    STEP,
    Crystal,
    Hamiltonian,
    Solver,
    Spectra,
    spin_signs,
)

_LOG = logging.getLogger(__name__)
_SLOW = 150  # atoms, from which progress is reported
_COARSE = 4  # points of the energy grid that are merged to estimate susceptibilities
_HISTORY, _CAUTION = 5, 0.01  # the steps that Anderson mixing remembers, and its ridge against nearly equal ones


@dataclass(frozen=True, eq=False)
class Filling:
    """What the equations need to know of the sites, each (sites,) but the last.

    Attributes:
        shares: of the atoms.
        valences: electrons of the neutral atom.
        d_electrons: those of them that are usually in the d shell; NaN for a metal without a d band.
        field_norms: (sites, 2), the squared norms of the first two crystal fields.
    """

    shares: np.ndarray
    valences: np.ndarray
    d_electrons: np.ndarray
    field_norms: np.ndarray

    def potentials(self, parameters: np.ndarray, occupations: np.ndarray, hyper: Hyperparameters) -> np.ndarray:
        """The potentials, (..., sites, POTENTIALS), that ``occupations`` (..., spins, sites, channels) give rise to."""
        up, down = occupations[..., 0, :, :], occupations[..., -1, :, :]
        charges, moments = (up + down)[..., :3].sum(axis=-1) - self.valences, up - down
        mean = (charges @ self.shares)[..., None]
        count = (charges - parameters[..., EXCESS]) @ self.shares
        result = np.zeros((*charges.shape, len(POTENTIALS)))
        result[..., SHIFT] = hyper.coulomb * (charges - mean) + hyper.cell_coulomb * count[..., None]
        result[..., D_SHIFT] = hyper.d_coulomb * np.nan_to_num((up + down)[..., 2] - self.d_electrons)
        result[..., SPLITTING] = parameters[..., EXCHANGE[0]] * moments[..., 2]
        if occupations.shape[-3] == 2:
            norms = self.field_norms + hyper.least_field_norm
            result[..., ORBITAL_SPLITTING] = parameters[..., EXCHANGE[1:]] * moments[..., 3:5] / norms
        return result


def occupied(hyper: Hyperparameters, fermi_level: float = 0.0) -> np.ndarray:
    """(ENERGIES,): the weights that sum a spectrum to its electrons."""
    return STEP * scipy.special.ndtr((fermi_level - ENERGIES) / hyper.occupation_smearing)


class Solution(NamedTuple):
    """The ``spectra`` of a ``hamiltonian``, and the rms ``error`` of its levels before the last step, in eV."""

    hamiltonian: Hamiltonian
    spectra: Spectra
    error: float


class Stage(NamedTuple):
    """Iterate with ``solver`` until a step is below ``tolerance`` in eV, or for this many ``steps``."""

    solver: Solver
    tolerance: float
    steps: int


def self_consistent(
    hamiltonian: Hamiltonian, filling: Filling, stages: Sequence[Stage], orbitals: bool = False
) -> Solution:
    """Iterate through the ``stages``, by Newton steps and Anderson mixing (J. ACM 12, 547, 1965).

    The last step is not solved again: each site's curves are moved by it. ``orbitals`` is passed to the solver.
    """
    weights, longest = np.sqrt(filling.shares)[:, None], hamiltonian.hyper.longest_step
    for number, stage in enumerate(stages, 1):
        points: list[np.ndarray] = []
        steps: list[np.ndarray] = []
        for _ in range(stage.steps):
            if (atoms := len(hamiltonian.crystal)) > _SLOW:
                _LOG.info("Levels of %d atoms: stage %d of %d, step %d", atoms, number, len(stages), len(steps) + 1)
            spectra = stage.solver.spectra(hamiltonian, orbitals and stage is stages[-1])
            fermi_level, step = newton_step(hamiltonian, filling, spectra.values)
            hamiltonian = hamiltonian.moved(-fermi_level * np.eye(len(POTENTIALS))[SHIFT])
            error = float(np.linalg.norm((weights * step)[:, : SPLITTING + 1]))
            points.append(hamiltonian.potentials)
            steps.append(step)
            if error > stage.tolerance:
                step = _mixed(np.array(points[-_HISTORY:]), np.array(steps[-_HISTORY:]), weights)
            hamiltonian = hamiltonian.moved(step.clip(-longest, longest))
            if error <= stage.tolerance:
                break
    values = rigidly_shifted(spectra.values, steps[-1].clip(-longest, longest), fermi_level)
    return Solution(hamiltonian, spectra._replace(values=values), error)


def _mixed(points: np.ndarray, steps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The step from the last point, by the mixture of earlier points that has the least step left."""
    last = (steps[-1] * weights).ravel()
    changes = ((steps[:-1] - steps[-1]) * weights).reshape(len(steps) - 1, steps[0].size)
    shares = np.linalg.solve(changes @ changes.T + _CAUTION * (last @ last) * np.eye(len(changes)), -changes @ last)
    mixed = steps[-1] + np.tensordot(shares, points[:-1] + steps[:-1] - points[-1] - steps[-1], 1)
    # A step against the force would lead to an unstable solution, such as iron without a moment.
    return mixed if (mixed * weights).ravel() @ last > 0 else steps[-1]


def rigidly_shifted(values: np.ndarray, step: np.ndarray, fermi_level: float = 0.0) -> np.ndarray:
    """Spectra (spins, sites, channels, ENERGIES) from a new ``fermi_level``, each moved with its site's levels."""
    result = np.empty_like(values)
    for spin, sign in enumerate(spin_signs(len(values))):
        for channel in range(values.shape[2]):
            move = step[:, SHIFT] - fermi_level + (channel >= 2) * (step[:, D_SHIFT] + sign / 2 * step[:, SPLITTING])
            places = np.clip(np.arange(len(ENERGIES)) - move[:, None] / STEP, 0, len(ENERGIES) - 1.001)
            below, above = (np.take_along_axis(values[spin, :, channel], places.astype(int) + n, 1) for n in (0, 1))
            result[spin, :, channel] = below + (places % 1) * (above - below)
    return result


def newton_step(hamiltonian: Hamiltonian, filling: Filling, values: np.ndarray) -> tuple[float, np.ndarray]:
    """The Fermi level of the spectra ``values``, and from it the step (sites, POTENTIALS) to self-consistency."""
    hyper, parameters, shares = hamiltonian.hyper, hamiltonian.parameters, filling.shares
    states = 2 * shares @ values[:, :, :3].sum(axis=2).mean(axis=0)
    wanted = shares @ (filling.valences + parameters[:, EXCESS])
    shift = shares @ hamiltonian.potentials[:, SHIFT]

    def unbalanced(level: float) -> float:
        return shift - level - hyper.cell_coulomb * (states @ occupied(hyper, level) - wanted)

    fermi_level = scipy.optimize.brentq(unbalanced, -1e3, 1e3)
    occupations = values @ occupied(hyper, fermi_level).astype(np.float32)
    step = filling.potentials(parameters, occupations, hyper) - hamiltonian.potentials
    step[:, SHIFT] += fermi_level
    response = _Susceptibility(hamiltonian.crystal, values[[0, -1], :, :3], fermi_level, hyper)
    # Near the Stoner threshold a full Newton step would be endless, and beyond it would run the wrong way.
    stoner = np.minimum(parameters[:, EXCHANGE[0]], hyper.most_stoner_gain / response.of_moment)
    d_coulomb = hyper.d_coulomb * np.isfinite(filling.d_electrons)

    def stiffness(flat: np.ndarray) -> np.ndarray:
        shift, d_shift, splitting = flat.reshape(3, -1)
        sp, up, down = response.lost(shift + np.array([0 * shift, d_shift - splitting / 2, d_shift + splitting / 2]))
        lost = sp + up + down
        charge = hyper.coulomb * lost + (hyper.cell_coulomb - hyper.coulomb) * (shares @ lost)
        return flat + np.r_[charge, d_coulomb * (up + down), stoner * (up - down)]

    operator = scipy.sparse.linalg.LinearOperator((3 * len(shares),) * 2, stiffness, dtype=float)
    step[:, :3] = (
        scipy.sparse.linalg.gmres(operator, step[:, :3].T.ravel(), rtol=1e-3, restart=30, maxiter=2)[0].reshape(3, -1).T
    )
    return fermi_level, step


class _Susceptibility:
    """An estimate of the electrons that sites lose as their levels rise, in s and p, in d up and in d down.

    If all levels rise, the states at the Fermi level empty. If one site's rises alone, it loses what second-order
    perturbation theory gives for its own spectrum, and the difference goes to its neighbours.
    """

    def __init__(self, crystal: Crystal, values: np.ndarray, fermi_level: float, hyper: Hyperparameters) -> None:
        slope = np.gradient(occupied(hyper, fermi_level), -STEP)
        moved = np.roll(values, -round(np.clip(fermi_level, -3, 3) / STEP), axis=-1)
        states = moved.reshape(*values.shape[:3], -1, _COARSE).sum(axis=-1) * STEP
        states[..., -1] += ([1, 3, 5] - states.sum(axis=-1)) / 2  # those above the grid, about twice as far away
        alone = np.vecdot(states @ _lindhard(hyper.occupation_smearing), states) / [1, 3, 5]
        self.together, alone = (np.r_[[x[:, :, :2].sum(axis=(0, 2))], x[:, :, 2]].T for x in (values @ slope, alone))
        self.of_moment = np.maximum(self.together, alone)[:, 1:].mean(axis=1) + 1e-9
        self.bonds, self.count = crystal.bonds, crystal.bonds.sum(axis=1)[:, None]
        # Where a peak lies at the Fermi level the flow is negative. The floor keeps the whole estimate positive, for
        # levels that alternate and for a neighbour without such a peak; else a step would run the wrong way.
        floor = -0.4 * self.together.min(axis=0)
        self.flow = np.maximum(alone - self.together, floor) / np.maximum(self.count, 1) / 2
        self.diagonal = self.together + self.flow * self.count + self.bonds @ self.flow

    def lost(self, levels: np.ndarray) -> np.ndarray:
        """(3, sites), for ``levels`` (3, sites)."""
        around = self.bonds @ np.c_[levels.T, self.flow * levels.T]
        return (self.diagonal * levels.T - self.flow * around[:, :3] - around[:, 3:]).T


@cache
def _lindhard(smearing: float) -> np.ndarray:
    """(f(E) - f(E')) / (E' - E) on the coarse grid."""
    energies = ENERGIES.reshape(-1, _COARSE).mean(axis=1)
    others = energies + STEP / 10  # so that the diagonal is the slope
    filled, other = (scipy.special.ndtr(-axis / np.hypot(smearing, _COARSE * STEP)) for axis in (energies, others))
    return ((filled[:, None] - other) / (others - energies[:, None])).astype(np.float32)
