"""What is recognised in a structure, against cells that ASE builds."""

from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import bcc100, bulk, fcc110, fcc111, hcp0001, surface
from ase.cluster import Decahedron, Icosahedron, Octahedron
from ase.spacegroup import crystal
from hypothesis import given, settings
from hypothesis import strategies as st
from pymatgen.core import Lattice, Structure

from aiida_dospl import InputError
from aiida_dospl.structures.lattices import parse_miller
from aiida_dospl.structures.system import System, systems_from_record, systems_to_record

METALS = {
    "fcc": "Ag Al Au Ca Cu Ir Ni Pb Pd Pt Rh Sr",
    "hcp": "Cd Co Hf Mg Os Re Ru Sc Ti Y Zn Zr",
    "bcc": "Ba Cr Cs Fe K Mo Na Nb Ta V W",
}


@pytest.mark.parametrize("lattice", METALS)
def test_every_metal_has_12_or_8_bonds(lattice):
    for element in METALS[lattice].split():
        system = System.of(bulk(element))
        assert (system.lattice, system.shape, system.coordination) == (lattice, "bulk", 8 if lattice == "bcc" else 12)


def test_mixing_of_ordered_alloys():
    cell = bulk("Cu", cubic=True)
    for symbols, mixing in ("Cu3Pt", 1 / 2), ("Cu2Pt2", 2 / 3), ("Cu4", 0):
        cell.symbols = symbols
        assert System.of(cell).mixing == pytest.approx(mixing)


@given(
    metal=st.sampled_from(["Pt", "Fe"]),
    miller=st.sampled_from([(1, 0, 0), (1, 1, 0), (1, 1, 1), (2, 1, 0), (2, 1, 1), (3, 1, 1), (3, 2, 1)]),
    seed=st.integers(0, 999),
)
def test_a_turned_and_shaken_slab_keeps_its_miller_index(metal, miller, seed):
    random = np.random.default_rng(seed)
    slab = surface(metal, miller, 12, vacuum=6, periodic=True)
    slab.rattle(0.03, seed=seed)
    slab.rotate(random.uniform(0, 180), random.normal(size=3), rotate_cell=True)
    slab.translate(random.normal(size=3) * 9)
    system = System.of(slab[random.permutation(len(slab))])
    assert (system.shape, system.miller) == ("slab", miller)


def test_open_directions_get_their_vacuum():
    assert System.of(fcc111("Pt", (2, 2, 4))).coordination == (9 + 12 + 12 + 9) / 4
    particle = System.of(Icosahedron("Pt", 2))
    assert (particle.shape, particle.coordination) == ("particle", pytest.approx((12 + 12 * 6) / 13))
    assert System.of(hcp0001("Ru", (1, 1, 5), vacuum=6), miller="0001").facet == (0, 0, 1)


@pytest.mark.parametrize("text", ["2-11", "2 -1 1", "(2,-1,1)", [2, -1, 1], np.array([2.0, -1, 1])])
def test_miller_indices_as_typed(text):
    assert parse_miller(text) == (2, -1, 1)


@pytest.mark.parametrize(
    ("source", "stated", "named"),
    [
        (fcc111("Pt", (1, 1, 4), vacuum=6), {"miller": (1, 0, 0)}, r"not a \(100\) slab"),
        (bulk("Pt"), {"miller": (1, 1, 1)}, "is bulk, not slab"),
        (bulk("Pt"), {"lattice": "bcc"}, "is fcc, not bcc"),
        (bulk("Pt", a=0.39), {}, "angstrom"),
        (bulk("Pt") + bulk("Pt"), {}, "Atoms . and . are 0.00 A apart"),
        (Structure(Lattice.cubic(3), [{"Cu": 0.5, "Ni": 0.5}], [[0, 0, 0]]), {}, "partly occupied"),
        ("Cu", {"miller": "21"}, "'21' is not a Miller index"),
        ("Cu" * 101, {}, "over 200 characters"),
    ],
)
def test_refusals(source, stated, named):
    with pytest.raises(InputError, match=named):
        System.of(source, **stated)


def shaken(atoms, spread, seed=0):
    """Displaced by this standard deviation along each axis, in A, and turned."""
    random, atoms = np.random.default_rng(seed), atoms.copy()
    atoms.positions += random.normal(scale=spread, size=(len(atoms), 3))
    atoms.rotate(random.uniform(0, 180), random.normal(size=3), rotate_cell=True)
    return atoms


def tetragonal(ratio):
    return Atoms("FePt", scaled_positions=[(0, 0, 0), (0.5, 0.5, 0.5)], cell=[2.8, 2.8, 2.8 * ratio], pbc=True)


@pytest.mark.parametrize(
    ("atoms", "lattice", "miller"),
    [
        (bulk("Ni") * 3, "fcc", None),
        (bulk("Fe") * 3, "bcc", None),
        (bulk("Co") * 7, "hcp", None),
        (bulk("Zn") * 3, "hcp", None),
        (tetragonal(1.36) * 3, "fcc", None),
        (tetragonal(1.05) * 3, "bcc", None),
        (fcc110("Cu", (2, 2, 4), vacuum=7), "fcc", (1, 1, 0)),
        (fcc111("Cu", (9, 9, 3), vacuum=7), "fcc", (1, 1, 1)),
        (bcc100("Fe", (2, 2, 4), vacuum=7), "bcc", (1, 0, 0)),
        (hcp0001("Co", (2, 2, 3), vacuum=7), "hcp", (0, 0, 1)),
        (surface(bulk("Ru"), (1, 0, 1), 6, vacuum=7) * (2, 2, 1), "hcp", (1, 0, 1)),
        (Octahedron("Cu", 4, 1), "fcc", None),
        *((Icosahedron("Cu", shells), None, None) for shells in (2, 3, 4, 6)),
        *((Decahedron("Cu", *sizes), None, None) for sizes in [(2, 1, 0), (3, 1, 0), (3, 8, 0), (2, 2, 1)]),
        (bulk("Cu", "sc", 2.4) * 3, None, None),
        (crystal("NbSn", [(0.25, 0, 0.5), (0, 0, 0)], spacegroup=223, cellpar=5.29), None, None),
        (crystal("MgCu", [(0, 0, 0), (0.625,) * 3], spacegroup=227, cellpar=7.03), None, None),
    ],
    ids=lambda value: value.get_chemical_formula() if isinstance(value, Atoms) else "",
)
@settings(max_examples=4)
@given(spread=st.floats(0, 0.1), seed=st.integers(0, 999))
def test_lattices_are_told_apart_with_displaced_atoms(atoms, lattice, miller, spread, seed):
    system = System.of(shaken(atoms, spread, seed))
    assert (system.lattice, system.miller) == (lattice, miller)


def test_an_icosahedron_that_was_stored_as_hcp_opens_without_a_lattice():
    systems = [System.of(Icosahedron("Pt", 4)), System.of(bulk("Co"))]
    record = systems_to_record([replace(system, lattice="hcp") for system in systems])
    assert [system.lattice for system in systems_from_record(record)] == [None, "hcp"]
