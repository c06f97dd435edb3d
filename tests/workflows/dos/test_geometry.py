"""Meshes, fixed layers and the standard form, for slabs however they lie in their cell."""

import numpy as np
import pytest
from aiida import orm
from ase.build import bulk, fcc111, fcc211
from hypothesis import given
from hypothesis import strategies as st

from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.design import Design
from aiida_dospl.workflows.dos import inputs


def test_the_mesh_follows_the_reciprocal_vectors():
    assert inputs.kpoint_mesh(Cell.of(bulk("Cu", a=3.6)), 0.2) == (16, 16, 16)  # 2 pi sqrt(3) / 3.6 / 0.2 = 15.1
    assert inputs.kpoint_mesh(Cell.of(bulk("Cu", a=3.6, cubic=True) * (1, 2, 8)), 0.2, 4) == (9, 5, 4)


@pytest.mark.parametrize("spacing", [0.1, 0.15, 0.25])
def test_the_mesh_has_the_symmetry_of_a_centred_cell(spacing):
    """A mirror of this body-centred tetragonal cell turns its first reciprocal vector into a sum with the third."""
    lattice = np.array([[3, 0, 0], [0, 3, 0], [1.5, 1.5, 3.6]])
    mesh = np.array(inputs.kpoint_mesh(Cell(lattice, np.zeros((1, 3)), ("Cu",)), spacing))
    steps = np.linalg.inv(lattice).T / mesh[:, None]
    mirrored = steps * [-1, 1, 1] @ np.linalg.inv(steps)
    np.testing.assert_allclose(mirrored, mirrored.round(), atol=1e-9)
    assert (2 * np.pi * np.linalg.norm(steps, axis=1) <= spacing).all()


@given(
    layers=st.integers(2, 7), shift=st.floats(-1, 1), axis=st.integers(0, 2), fraction=st.sampled_from([0, 0.3, 0.5])
)
def test_the_lowest_layers_are_fixed_wherever_the_slab_lies(layers, shift, axis, fraction):
    atoms = fcc111("Pt", (2, 1, layers), vacuum=6, periodic=True)
    atoms.rattle(0.02, seed=1)
    order = np.roll(range(3), axis + 1)
    positions = ((atoms.get_scaled_positions() + np.array([0, 0, shift])) % 1)[:, order]
    cell = Cell(atoms.cell[:][order], positions, tuple(atoms.symbols))

    assert inputs.kpoint_mesh(cell, 0.2)[axis] == 1
    from_bottom = layers - atoms.get_tags()
    assert inputs.bottom_layers(cell, fraction) == (from_bottom < int(fraction * layers)).tolist()
    assert abs((inputs.slab_centre(cell) - shift) % 1 - 0.5) < 0.01


def test_the_close_planes_of_a_stepped_slab_are_layers():
    cell = Cell.of(fcc211("Cu", (3, 1, 4), vacuum=6))
    assert sum(inputs.bottom_layers(cell, 0.5)) == 6


@given(tilt=st.tuples(st.floats(-2, 2), st.floats(-2, 2)), shift=st.floats(0, 20))
def test_the_standard_form_keeps_every_distance(aiida_profile, tilt, shift):
    atoms = fcc111("Pt", (2, 1, 3), vacuum=6, periodic=True)
    atoms.symbols = "PtCuPtCuCuPt"
    atoms.cell[2, :2] = tilt
    atoms.translate([0, 0, shift])
    atoms.wrap()

    standard = inputs.standardized(orm.StructureData(ase=atoms))
    result = standard.get_ase()
    assert standard.get_site_kindnames() == ["Cu"] * 3 + ["Pt"] * 3
    assert result.cell.angles()[:2] == pytest.approx([90, 90])
    expected = atoms[[1, 3, 4, 0, 2, 5]].get_all_distances(mic=True)
    np.testing.assert_allclose(result.get_all_distances(mic=True), expected, atol=1e-6)
    assert inputs.standardized(standard) is standard


@pytest.mark.parametrize(("given", "expected"), [(6, 12), (1, 20), (None, 20)])
def test_an_open_slab_keeps_its_vacuum_or_gets_one(aiida_profile, given, expected):
    result = inputs.standardized(orm.StructureData(ase=fcc111("Pt", (1, 1, 3), vacuum=given))).get_ase()
    assert result.pbc.all()
    assert result.cell[2, 2] - np.ptp(result.positions[:, 2]) == pytest.approx(expected)


@pytest.mark.parametrize(("system", "against"), [("Cr", 8), ("Mn:fcc", 8), ("CrFe:B2", 8), ("Mn2Ni2:fcc", 4)])
def test_chromium_and_manganese_start_in_their_known_orders(system, against):
    """All eight neighbours oppose in bcc, eight of twelve in fcc Mn, and the four Mn atoms in L1_0 NiMn."""
    (recipe,) = Design(atoms=4).recipes(system)
    cell = Cell.of(inputs.with_opposed_moments(orm.StructureData(ase=recipe.build())))
    bonds, is_nickel = cell.bonds.whole, np.array(cell.symbols) == "Ni"
    opposed = (cell.moments[bonds.first] * cell.moments[bonds.second] < 0) & ~is_nickel[bonds.second]
    assert set(np.bincount(bonds.first, opposed)[~is_nickel]) == {against}
