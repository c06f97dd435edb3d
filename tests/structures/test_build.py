"""Training structures, against crystallography worked out by hand and pymatgen's symmetry analysis."""

from collections import Counter

import numpy as np
import pytest
from ase.neighborlist import neighbor_list
from hypothesis import given
from hypothesis import strategies as st
from pymatgen.core import Structure

from aiida_dospl.errors import InputError
from aiida_dospl.structures.build import Recipe
from aiida_dospl.structures.design import Design, apportion, compositions
from aiida_dospl.structures.system import System


def build(system, **design):
    (recipe,) = Design(**design).recipes(system)
    return recipe.build()


def names(recipes):
    return [recipe.name for recipe in recipes]


def unlike_share(atoms, cutoff):
    first, second = neighbor_list("ij", atoms, cutoff)
    return np.mean(atoms.numbers[first] != atoms.numbers[second])


def test_a_binary_gets_the_papers_five_compositions():
    expected = ["Cu_fcc", "Cu24Ni8_fcc", "Cu16Ni16_fcc", "Cu8Ni24_fcc", "Ni_fcc"]
    assert names(Design(["ni", "Cu"]).training_set()) == expected


@pytest.mark.parametrize(("count", "expected"), [(1, 1), (2, 5), (3, 15), (4, 15), (5, 21)])
def test_the_default_compositions_fix_all_linear_and_pair_terms(count, expected):
    elements = ["Ag", "Au", "Cu", "Pd", "Pt"][:count]
    fractions = [recipe.fractions for recipe in Design(elements).training_set()]
    x = np.array([[each.get(element, 0) for element in elements] for each in fractions])
    assert len(x) == expected
    assert np.linalg.matrix_rank((x[:, :, None] * x[:, None]).reshape(len(x), -1)) == count * (count + 1) // 2


def test_unlike_metals_are_mixed_on_both_lattices_unless_one_is_named():
    recipes = names(Design(["Cu", "Fe"]).training_set(["CuFe:B2", "CuFe3:BCC"]))
    assert recipes == ["Cu_fcc", "Cu24Fe8_bcc", "Cu24Fe8_fcc", "Fe_bcc", "Cu1Fe1_B2", "Cu8Fe24_bcc"]
    assert {recipe.lattice for recipe in Design(["Cu", "Fe"], lattice="fcc").training_set()} == {"fcc"}


def test_a_metal_without_a_simple_lattice_borrows_its_partners():
    assert names(Design(["Mn", "Pt"], steps=2).training_set()) == ["Mn_fcc", "Mn16Pt16_fcc", "Pt_fcc"]
    assert build("Mn", lattice="fcc").get_volume() == pytest.approx(2 * 8.91**3 / 58, rel=0.01)  # one for each spin


def test_cells_are_the_papers_cubes_with_vegards_lattice_constant():
    fcc, bcc = build("Cu3Pt"), build("FeV", elements=["Fe", "V"])
    assert (len(fcc), len(bcc)) == (32, 16)
    assert fcc.cell.cellpar() == pytest.approx([2 * (0.75 * 3.61 + 0.25 * 3.92)] * 3 + [90] * 3)
    assert bcc.cell.cellpar() == pytest.approx([2.87 + 3.02] * 3 + [90] * 3)
    assert build("Cu", constants={"Cu": 3.7}).get_volume() == pytest.approx(3.7**3 / 4)
    assert build("Zn").cell.cellpar()[[0, 2]] == pytest.approx([2.66, 2.66 * 1.856])


def test_full_size_cells_for_a_fixed_k_point_mesh():
    assert [len(recipe.build()) for recipe in Design(["Ni", "Pt"], primitive=False, steps=1).training_set()] == [32, 32]
    assert build("NiPt:L10", primitive=False).cell.cellpar() == pytest.approx([3.52 + 3.92] * 3 + [90] * 3)


@pytest.mark.parametrize(
    ("system", "cutoff", "random"), [("CuNi", 3, 0.5), ("CuNi3", 3, 0.375), ("FeV:bcc", 2.7, 0.5), ("CoRu", 3, 0.5)]
)
def test_quasirandom_cells_have_a_random_alloys_bonds(system, cutoff, random):
    assert unlike_share(build(system), cutoff) == pytest.approx(random, abs=0.011)


def test_every_pair_of_five_elements_is_about_as_common_as_at_random():
    atoms = build("IrPdPtRhRu:fcc")
    first, second = neighbor_list("ij", atoms, 3)
    kinds = np.unique(atoms.numbers, return_inverse=True)[1]
    pairs, shares = np.histogram2d(kinds[first], kinds[second], 5)[0] / len(first), np.bincount(kinds) / len(atoms)
    assert np.linalg.norm(pairs - np.outer(shares, shares)) < 0.016  # the best shuffle alone gives 0.023


def test_the_seed_fixes_the_arrangement():
    (recipe,) = Design(seed=3).recipes("CuNi")
    assert Recipe(**recipe.as_dict()).build() == recipe.build() != build("CuNi", seed=4)


@pytest.mark.parametrize(
    ("system", "group"),
    [
        ("NiPt:L10", 123),
        ("CuPt:L11", 166),
        ("Ni3Pt:L1_2", 221),
        ("Ni3V:D022", 139),
        ("FeCo:b2", 221),
        ("Fe3Al:D03", 225),
        ("Cu2MnAl:L21", 225),
        ("Ti3Al:D019", 194),
    ],
)
def test_intermetallics_have_their_space_groups(system, group):
    assert Structure.from_ase_atoms(build(system)).get_space_group_info()[1] == group


@pytest.mark.parametrize(
    ("metal", "miller", "spacing", "planes", "bonds"),
    [
        ("Cu", "111", 3.61 / 3**0.5, 4, 9),
        ("Cu", "100", 3.61 / 2, 5, 8),
        ("Cu", "110", 3.61 / 8**0.5, 7, 7),
        ("Cu", "211", 3.61 / 24**0.5, 11, 7),
        ("Fe", "110", 2.87 / 2**0.5, 4, 10),
        ("Fe", "100", 2.87 / 2, 6, 9),
        ("Ru", "001", 2.70 * 1.584 / 2, 4, 9),
    ],
)
def test_slabs_have_the_planes_and_broken_bonds_of_their_surface(metal, miller, spacing, planes, bonds):
    slab = build(metal, millers=[miller])
    heights = np.sort(slab.positions[:, 2])
    assert np.diff(heights) == pytest.approx([spacing] * (planes - 1))
    assert slab.cell[2] == pytest.approx([0, 0, np.ptp(heights) + 15])
    assert np.linalg.det(slab.cell) > 0
    assert np.bincount(neighbor_list("i", slab, 3.0)).min() == bonds
    assert System.of(slab, miller=miller).shape == "slab"


def test_a_slab_is_cut_where_fewest_bonds_break():
    assert np.bincount(neighbor_list("i", build("Ru", millers=["100"]), 3.0)).min() == 8  # The other cut leaves 6.


@pytest.mark.parametrize("miller", ["111", "100", "211"])
def test_every_plane_of_an_alloy_slab_has_its_composition(miller):
    slab = build("CuNi3", millers=[miller])
    planes = Counter(zip(slab.positions[:, 2].round(3), slab.get_chemical_symbols(), strict=True))
    assert {(element, count) for (_, element), count in planes.items()} == {("Cu", 1), ("Ni", 3)}


def test_slabs_of_an_intermetallic_keep_its_order():
    layered, mixed = (build("NiPt:L10", millers=[miller]) for miller in ("001", "100"))
    assert layered.symbols[np.argsort(layered.positions[:, 2])].get_chemical_formula("all") in ("NiPt" * 2, "PtNi" * 2)
    assert len(set(mixed.positions[:, 2].round(3))) == len(mixed) / 2


def test_equivalent_surfaces_are_built_once():
    assert len(Design(millers=["100", "001", "111"]).recipes("Cu")) == 2


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=5), st.integers(1, 200))
def test_whole_atoms_are_within_one_of_their_share(amounts, atoms):
    counts = apportion(dict(zip("ABCDE", amounts, strict=False)), atoms)
    assert sum(counts.values()) == atoms
    for name, amount in zip("ABCDE", amounts, strict=False):
        assert abs(counts.get(name, 0) - amount / sum(amounts) * atoms) < 1


@given(st.sampled_from(["fcc", "bcc", "hcp"]), st.tuples(*[st.integers(-2, 3)] * 3).filter(any), st.integers(1, 3))
def test_any_slab_is_a_piece_of_its_crystal(lattice, miller, sites):
    (recipe,) = Design(lattice=lattice, millers=[miller], sites=sites, primitive=False).recipes("Pt")
    slab = recipe.build()
    nearest = (recipe.volume * (27**0.5 / 4 if lattice == "bcc" else 2**0.5)) ** (1 / 3)
    assert len(slab) == recipe.counts["Pt"]
    assert neighbor_list("d", slab, 3.0).min() == pytest.approx(nearest)
    assert np.bincount(neighbor_list("i", slab, 1.05 * nearest)).max() == (8 if lattice == "bcc" else 12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Design(["Cu", "Xx"]), "'Xx' is not an element"),
        (lambda: Design(["Cu", "O"]), "O is not a metal"),
        (lambda: Design(["Ar"]), "Ar is not a metal"),
        (lambda: Design(["Cu"], atoms=10**6), "atoms is 1000000"),
        (lambda: Design(["Cu"], constants={"Cu": 0.361}), "in angstrom"),
        (lambda: Design(["Cu", "Fe"], millers=["111"]).training_set(), "choose with --lattice"),
        (lambda: Design(["Mn", "Ga"]).training_set(), "name one with --lattice"),
        (lambda: Design(atoms=5).recipes("CoRu"), "even number"),
        (lambda: Design().recipes("NiPt:L12"), "ratio 3:1"),
        (lambda: Design().recipes("Ni0.7Pt0.3:L12"), "ratio 3:1"),
        (lambda: Design().recipes("NiPt:A15"), "no known structure"),
        (lambda: Design().recipes("Cu0.999Ni0.001"), "too small to hold any Ni"),
        (lambda: compositions(["Ag", "Au", "Cu", "Pd", "Pt"], 100), "4,598,126 compositions"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("metal", ["Ru", "Ti", "Zn"])
def test_an_hcp_slab_has_the_atoms_that_its_recipe_counts(metal):
    for recipe in Design(millers=["0001", "10-10", "11-20", "10-11"], layers=6).recipes(metal):
        assert len(recipe.build()) == recipe.counts[metal]
