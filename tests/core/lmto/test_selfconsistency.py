"""Self-consistent levels against their own equations, written out here, and against plain damped iteration."""

import numpy as np
import pytest
from ase.build import bulk, fcc100
from scipy.special import ndtr

from aiida_dospl.core.lmto.exact import ExactSolver
from aiida_dospl.core.lmto.hamiltonian import D_SHIFT, ENERGIES, EXCHANGE, SHIFT, SPLITTING, STEP
from aiida_dospl.core.lmto.selfconsistency import Stage, rigidly_shifted, self_consistent
from tests.core.lmto.crystals import distance, gaussians, geometry_of, textbook


def solved(geometry, start, tolerance=1e-3, steps=60):
    return self_consistent(start, geometry.filling, [Stage(ExactSolver(geometry.mesh("coarse")), tolerance, steps)])


def electrons(geometry, hamiltonian):
    """(2, sites, 3), from the Hamiltonian solved anew."""
    values = ExactSolver(geometry.mesh("coarse")).spectra(hamiltonian).values
    return values[[0, -1], :, :3] @ (STEP * ndtr(-ENERGIES / geometry.hyper.occupation_smearing))


@pytest.fixture(scope="module")
def skin():
    atoms = fcc100("Pd", (1, 1, 3), vacuum=6, periodic=True)
    atoms.symbols[0] = "Fe"
    return geometry_of(atoms)


def test_the_solution_meets_its_equations(skin):
    hamiltonian, _, error = solved(skin, textbook(skin, 2.5 * (skin.symbols == "Fe")))
    (up, down), hyper, potentials = electrons(skin, hamiltonian), skin.hyper, hamiltonian.potentials
    charges = (up + down).sum(axis=1) - np.where(skin.symbols == "Fe", 8, 10)
    shifts = hyper.coulomb * (charges - charges.mean()) + hyper.cell_coulomb * charges.mean()
    assert error < 1e-3 and abs(charges.mean()) < 0.05
    assert potentials[:, SHIFT] == pytest.approx(shifts, abs=0.03)
    d_excess = (up + down)[:, 2] - skin.filling.d_electrons
    assert potentials[:, D_SHIFT] == pytest.approx(hyper.d_coulomb * d_excess, abs=0.01)
    moments = (up - down)[:, 2]
    assert potentials[:, SPLITTING] == pytest.approx(hamiltonian.parameters[:, EXCHANGE[0]] * moments, abs=0.01)
    assert 2.5 < moments.max() < 4


@pytest.mark.parametrize("seed", range(2))
def test_the_start_does_not_matter(skin, seed):
    start = textbook(skin, 2.5 * (skin.symbols == "Fe"))
    moved = start.moved(np.random.default_rng(seed).normal(0, [1, 0.5, 0.2, 0, 0], start.potentials.shape))
    first, second = (solved(skin, own, 0.005).spectra.values[:, :, 2] @ gaussians(0.15) for own in (start, moved))
    assert distance(first, second) < 0.015


@pytest.mark.parametrize(("metal", "start", "least", "most"), [("Fe", 0.3, 1.8, 2.8), ("Cu", 1.0, -0.01, 0.01)])
def test_a_moment_grows_only_where_it_is_stable(metal, start, least, most):
    geometry = geometry_of(bulk(metal))
    up, down = electrons(geometry, solved(geometry, textbook(geometry, start)).hamiltonian)
    assert least < (up - down).sum() < most


def test_too_few_steps_leave_an_error(skin):
    assert solved(skin, textbook(skin, 1.0), steps=1).error > 0.1


def test_curves_follow_their_levels():
    peak = np.exp(-(ENERGIES**2))
    moved = rigidly_shifted(np.tile(peak, (2, 1, 3, 1)), np.array([[0.33, 0.1, 0.4, 0, 0]]), fermi_level=0.2)
    centres = (moved @ ENERGIES / peak.sum())[:, 0]
    np.testing.assert_allclose(centres, [[0.13, 0.13, 0.03], [0.13, 0.13, 0.43]], atol=1e-6)
