"""The Hamiltonian and its exact solver, against a dense matrix in real space, sum rules and finite differences."""

import numpy as np
import pytest
from ase.build import bulk, fcc111

from aiida_dospl.core.lmto.exact import ExactSolver, derivatives
from aiida_dospl.core.lmto.hamiltonian import (
    DISTORTIONS,
    ENERGIES,
    FIELD,
    HAMILTONIAN,
    HOPPING,
    PARAMETERS,
    SPIN_SLOPES,
    STEP,
    WIDTHS,
)
from tests.core.lmto.crystals import distance, gaussians, geometry_of, textbook, whole_mesh, with_parameters


def shaken_pair():
    atoms = bulk("Ni", a=3.75, orthorhombic=True)
    atoms.symbols[0] = "Pt"
    atoms.rattle(0.08, seed=2)
    return geometry_of(atoms)


def with_every_term(hamiltonian):
    parameters = hamiltonian.parameters.copy()
    parameters[:, [*FIELD, *HOPPING]] += np.random.default_rng(1).normal(0, 0.05, (len(parameters), 1))
    parameters[0, [*FIELD, *HOPPING]] *= np.random.default_rng(2).normal(size=len(FIELD) + len(HOPPING))
    return with_parameters(hamiltonian, parameters)


def test_spectra_equal_those_of_a_dense_supercell():
    """H = C + V + D (S + S O S) D is written out for 3 x 2 x 2 cells, whose states are those of that k-mesh."""
    hamiltonian, counts = with_every_term(textbook(shaken_pair(), [0.6, 0.1])), (3, 2, 2)
    crystal, hopping = hamiltonian.crystal, hamiltonian.hopping
    couplings = np.zeros((*counts, 2, 9, *counts, 2, 9))
    for cell in np.ndindex(*counts):
        for a, b, image, block in zip(crystal.first, crystal.second, crystal.images, hopping.constants, strict=True):
            couplings[(*cell, a, slice(None), *(cell + image) % counts, b)] += block
    couplings = couplings.reshape(216, 216)
    np.testing.assert_allclose(couplings, couplings.T, atol=1e-5)

    found = ExactSolver(whole_mesh(*counts)).spectra(hamiltonian, orbitals=True).values @ gaussians(0.3)
    for own, spin in zip(found, hamiltonian.by_spin(), strict=True):
        roots, distortions = np.tile(spin.roots, 12), np.tile(hopping.distortions, 12)
        matrix = np.outer(roots, roots) * (couplings + couplings @ np.diag(distortions) @ couplings)
        for atom in range(24):
            matrix[9 * atom : 9 * atom + 9, 9 * atom : 9 * atom + 9] += spin.onsite[atom % 2]
        energies, vectors = np.linalg.eigh(matrix)
        peaks = np.exp(-(((energies[:, None] - np.linspace(-8, 3, 45)) / 0.3) ** 2) / 2) / (0.3 * np.sqrt(2 * np.pi))
        by_orbital = (vectors[:18] ** 2 @ peaks).reshape(2, 9, -1)
        np.testing.assert_allclose(own[:, :3], np.add.reduceat(by_orbital, [0, 1, 4], axis=1), atol=0.01)
        np.testing.assert_allclose(own[:, -5:], by_orbital[:, 4:], atol=0.005)


def pure_d_band(atoms):
    """The states, centre and standard deviation of a d band whose atoms have neither s nor p orbitals that hop."""
    geometry = geometry_of(atoms, band_widths=(1e-9, 1e-9, 0.13), screening=(1e-5, 1e-5, 1e-5))
    hamiltonian = textbook(geometry)
    parameters = hamiltonian.parameters.copy()
    parameters[:, DISTORTIONS] = 0
    hamiltonian = with_parameters(hamiltonian, parameters)
    states = STEP * ExactSolver(whole_mesh(8, 8, 8)).spectra(hamiltonian).values[0, 0, 2]
    centre, (spin,) = states @ ENERGIES / states.sum(), hamiltonian.by_spin()
    deviation = np.sqrt(states @ (ENERGIES - centre) ** 2 / states.sum())
    return states.sum(), centre - spin.onsite[0, 8, 8], deviation, spin.roots[8] ** 2


@pytest.mark.parametrize(
    ("atoms", "shells"),
    [
        (bulk("Cu", a=3.61), {0.5: 12, 1: 6, 1.5: 24}),
        (bulk("Fe", a=2.87), {0.75: 8, 1: 6, 2: 12}),
    ],
    ids=["fcc", "bcc"],
)
def test_a_canonical_d_band_has_the_moments_of_its_bonds(atoms, shells):
    """Five states about C, with the variance Delta^2 (60^2 + 2 40^2 + 2 10^2) / 5 sum (w / R)^10."""
    states, centre, deviation, width = pure_d_band(atoms)
    side = np.cbrt(4 * np.pi / 3 * (4 if 0.5 in shells else 2))  # of the cube, in Wigner-Seitz radii
    variance = 1400 * sum(count / (square * side**2) ** 5 for square, count in shells.items())
    assert (states, centre) == pytest.approx((5, 0), abs=0.01)
    assert deviation == pytest.approx(width * variance**0.5, rel=0.03)


def test_a_d_band_narrows_by_heines_law():
    wide, narrow = (pure_d_band(bulk("Cu", a=a))[2] for a in (3.5, 3.8))
    assert wide / narrow == pytest.approx((3.8 / 3.5) ** 5, rel=0.005)


@pytest.mark.parametrize("kind", ["L12", "slab"])
def test_symmetry_changes_no_site_spectrum(kind):
    atoms = bulk("Cu", cubic=True) if kind == "L12" else fcc111("Cu", (1, 1, 3), vacuum=6, periodic=True)
    atoms.symbols[1] = "Au"
    geometry, counts = geometry_of(atoms), np.array([4, 4, 4] if kind == "L12" else [6, 6, 1])
    hamiltonian, reduced = textbook(geometry), geometry.mesh_of(counts, 0 * counts)
    meshes = reduced, whole_mesh(*counts), geometry.without_symmetry(reduced)
    first, *others = (ExactSolver(mesh).spectra(hamiltonian).values @ gaussians(0.15) for mesh in meshes)
    assert len(reduced) < counts.prod() / 4 and first.shape[1] == 2
    for other in others:
        assert distance(first, other) < 1e-3


@pytest.mark.parametrize("kind", ["shaken", "cubic"])
def test_derivatives_equal_finite_differences(kind):
    """A cubic cell has degenerate states, between which first-order perturbation theory does not mix."""
    atoms = bulk("Fe", a=2.9, cubic=True)
    atoms.symbols[0] = "Rh"
    hamiltonian = with_every_term(textbook(shaken_pair() if kind == "shaken" else geometry_of(atoms), [0.6, 0.1]))
    parameters, mesh, filters = hamiltonian.parameters.copy(), whole_mesh(3, 2, 2), gaussians(0.5)
    mesh = mesh if kind == "shaken" else whole_mesh(3, 3, 3)
    parameters[:, SPIN_SLOPES] = 0
    found = derivatives(with_parameters(hamiltonian, parameters), mesh, hamiltonian.crystal.sites, filters, HAMILTONIAN)
    for column in HAMILTONIAN:
        step = np.zeros_like(parameters)
        step[column % 2, column] = 0.003 if column in DISTORTIONS else 0.02 if column in WIDTHS else 0.05
        above, below = (
            ExactSolver(mesh).spectra(with_parameters(hamiltonian, parameters + own)).values @ filters
            for own in (step, -step)
        )
        expected, slopes = (above - below) / 2, found[..., column % 2, column] * step.max()
        assert np.linalg.norm(slopes - expected) < 0.04 * np.linalg.norm(expected) + 3e-4, PARAMETERS[column]
