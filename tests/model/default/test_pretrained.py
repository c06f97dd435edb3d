"""The pretrained model against what is known of metals, and against what symmetry demands."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc100, fcc111, surface
from ase.cluster import Icosahedron
from hypothesis import given, settings
from hypothesis import strategies as st

import aiida_dospl as dospl
from aiida_dospl.core.hyperparameters import Hyperparameters
from tests.model.default.cases import BIN, cube, distance, electrons, pretrained_with


def predict(system, **options):
    return dospl.pretrained().predict(system, **options)


@pytest.mark.parametrize(
    ("atoms", "valence"),
    [
        (bulk("Cu", a=3.65), 11),
        (bulk("Mo", a=3.18), 6),
        (bulk("Fe", a=2.85), 8),
        (bulk("Ti"), 4),
        (cube("NiAl", 2.89, "bcc"), 6.5),
        (cube("Pd3Y", 4.13), 8.25),
    ],
    ids=["Cu", "Mo", "Fe", "Ti", "NiAl", "Pd3Y"],
)
def test_the_states_below_the_fermi_level_hold_the_valence_electrons(atoms, valence):
    assert electrons(predict(atoms, channel="total")) == pytest.approx(valence, abs=0.15)


@pytest.mark.parametrize(
    ("atoms", "moment", "tolerance"),
    [(bulk("Fe", a=2.85), 2.2, 0.2), (bulk("Co"), 1.6, 0.15), (bulk("Ni"), 0.62, 0.1), (bulk("Pd"), 0, 0.01)],
    ids=["Fe", "Co", "Ni", "Pd"],
)
def test_the_elements_have_their_measured_spin_moments(atoms, moment, tolerance):
    assert predict(atoms, channel="total").moment == pytest.approx(moment, abs=tolerance)


def test_the_moments_of_a_structure_choose_its_magnetic_order():
    """MnPt is an antiferromagnet, with 3.6 to 4.3 Bohr magnetons on Mn and none on Pt."""
    cells = [cube("MnPtPtMn", 3.9, moments=moments) for moments in ([3, 0, 0, -3], [-3, 0, 0, -3], None)]
    opposed, flipped, plain = map(predict, cells)
    first, *platinum, last = opposed.site_table()["moment"]
    assert 3 < abs(first) < 4.4 and [first + last, *platinum] == pytest.approx([0, 0, 0], abs=0.03)
    assert plain.moment > 1.5 and distance(flipped, plain) < 0.01 and distance(opposed, plain) > 0.3


@pytest.mark.parametrize(("factor", "shift"), [(0.97, -0.259), (1.03, 0.218)])
def test_a_full_d_band_moves_with_the_volume_as_in_dft(factor, shift):
    """The shifts are Quantum ESPRESSO's, with PBE, SSSP potentials and 10 x 10 x 10 k-points, from a = 3.68 A."""
    strained, relaxed = (predict(bulk("Cu", a=3.68 * own)) for own in (factor, 1))
    assert strained.band_centre - relaxed.band_centre == pytest.approx(shift, abs=0.05)


def test_a_d_band_rises_and_narrows_at_a_surface():
    table = predict(fcc100("Pd", (1, 1, 5), a=3.96, vacuum=7)).site_table()
    centres, widths = table["band_centre"].to_numpy(), table["band_width"].to_numpy()
    assert centres == pytest.approx(centres[::-1]) and 0.15 < centres[0] - centres[2] < 0.6
    assert widths[0] / widths[2] == pytest.approx((8 / 12) ** 0.5, abs=0.08)  # as the root of the bonds
    assert centres[2] == pytest.approx(predict(bulk("Pd", a=3.96)).band_centre, abs=0.1)


def test_hcp_has_the_states_of_fcc_in_another_shape():
    """The two differ from the third neighbour shell on, so in the DOS' moments only from the fourth on."""
    fcc, hcp = predict(bulk("Rh", a=3.85)), predict(bulk("Rh", "hcp", a=3.85 / 2**0.5, covera=(8 / 3) ** 0.5))
    assert hcp.values.sum() == pytest.approx(fcc.values.sum(), rel=0.02)
    assert (hcp.band_centre, hcp.band_width) == pytest.approx((fcc.band_centre, fcc.band_width), abs=0.08)
    assert 0.08 < distance(hcp, fcc) < 0.3


def shaken():
    atoms = cube("CuPdPdAu", 3.95)
    atoms.rattle(0.05, seed=0)
    return atoms


@settings(max_examples=3)
@given(st.permutations(range(4)), st.floats(1, 179), st.floats(-20, 20), st.sampled_from([1, (1, 2, 1), (3, 1, 2)]))
def test_order_rotation_origin_and_supercell_change_nothing(order, angle, offset, repeats):
    atoms = shaken()[list(order)] * repeats
    atoms.rotate(angle, (1, 2, 3), rotate_cell=True)
    atoms.translate([offset, 0.4, -offset / 3])
    new, expected = predict(atoms), predict(shaken())
    np.testing.assert_allclose(new.site_values[:4], expected.site_values[list(order)], atol=0.03)
    assert distance(new, expected) < 0.01
    assert new.band_centre_std == pytest.approx(expected.band_centre_std, rel=0.02)


def test_turning_a_slab_permutes_its_orbitals():
    flat, upright = (fcc100("Pd", (1, 1, 3), a=3.96, vacuum=7, periodic=True) for _ in range(2))
    upright.rotate(120, (1, 1, 1), rotate_cell=True)  # x becomes y, y becomes z, and z becomes x
    before, after = (
        {name: predict(atoms, channel=name).site_values for name in ("dxy", "dyz", "dxz", "dz2", "dx2-y2")}
        for atoms in (flat, upright)
    )
    for old, new in ("dxy", "dyz"), ("dyz", "dxz"), ("dxz", "dxy"):
        np.testing.assert_allclose(after[new], before[old], atol=0.005)
    np.testing.assert_allclose(after["dz2"], before["dz2"] / 4 + 3 / 4 * before["dx2-y2"], atol=0.005)
    assert abs(before["dxy"] - before["dyz"]).max() > 0.1


def test_t2g_and_eg_make_up_the_d_band():
    """In bcc, the bonding states below the pseudogap are mostly t2g, and the peak above it is eg."""
    d, t2g, eg, dxy = (predict(bulk("Mo", a=3.18), channel=name) for name in ("d", "t2g", "eg", "dxy"))
    np.testing.assert_allclose([t2g.values + eg.values, 3 * dxy.values], [d.values, t2g.values], atol=0.005)
    assert t2g.filling > eg.filling + 0.05 and eg.values.max() > t2g.values.max()


def test_t2g_and_eg_make_up_the_d_band_of_a_library_cell_too():
    cell = next(own.cell for own in dospl.pretrained().training.systems if own.fractions.keys() == {"Au", "Cu"})
    d, t2g, eg = (predict(cell, channel=name) for name in ("d", "t2g", "eg"))
    np.testing.assert_allclose(t2g.values + eg.values, d.values, atol=0.005)


def test_the_shells_make_up_nearly_all_states():
    s, p, d, total = (predict(bulk("Ir", a=3.89), channel=name) for name in ("s", "p", "d", "total"))
    assert electrons(s) + electrons(p) + electrons(d) == pytest.approx(electrons(total), rel=0.05)
    assert 9 < d.values.sum() * BIN < 10.2 and "Quantum ESPRESSO" in " ".join(d.notes)


def test_a_metal_without_a_d_band_gets_no_sharp_d_band_centre():
    table = predict(cube("NiAl", 2.89, "bcc")).site_table()
    assert table["band_centre_std"][0] < 0.2
    assert not table["band_centre_std"][1] < 0.2


def test_no_metal_has_a_bar_of_nearly_zero():
    """Two meshes of the same DFT code differ by more than these."""
    model = dospl.pretrained()
    cells = [bulk(metal, "fcc", 1.003 * np.cbrt(4 * volume)) for metal, volume in Hyperparameters().volumes.items()]
    many = model.predict_many(cells, channel="total")
    too_sure = (many.errors < 0.01) | (many.band_centre_std < 0.01)
    assert not np.array(model.elements)[many.fractions[too_sure].argmax(axis=1)].tolist()


def test_levels_that_do_not_converge_are_reported_and_widen_the_bars():
    atoms = Icosahedron("Pt", 2)
    atoms.symbols[:4] = "Fe"
    hurried, patient = pretrained_with(level_steps=(1, 1)).predict(atoms), predict(atoms)
    assert ["did not converge" in " ".join(own.notes) for own in (hurried, patient)] == [True, False]
    assert hurried.band_centre_std > patient.band_centre_std
    assert abs(hurried.band_centre - patient.band_centre) < 2 * hurried.band_centre_std


def test_adsorbates_are_refused_or_left_out():
    clean, covered = (fcc111("Pt", (1, 1, 3), a=3.99, vacuum=8, periodic=True) for _ in range(2))
    add_adsorbate(covered, "O", 1.2, "fcc")
    with pytest.raises(dospl.InputError, match=r"holds O, and adsorbates are not modelled.*bare=True"):
        predict(covered)
    np.testing.assert_allclose(predict(covered, bare=True).site_values, predict(clean).site_values, atol=1e-6)


@pytest.mark.parametrize(
    ("system", "options", "cause"),
    [
        ("CuLi", {}, "element Li"),
        (bulk("NiO", "rocksalt", a=4.2), {}, "element O"),
        (bulk("NiO", "rocksalt", a=4.2), {"bare": True}, "no metal surface"),
        (bulk("Sn", "diamond", a=6.6), {}, "open structures"),
        (Atoms("Pt"), {}, "three neighbours"),
        (Atoms("CuPt", [(0, 0, 0), (0, 0, 2.5)]), {}, "three neighbours"),
        (bulk("Pt", a=5.9), {"extrapolate": True}, "times the volume"),
        ("CuNi", {"sites": "surface"}, "bulk and has no surface"),
        ("CuNi", {"sites": [0]}, "no atoms to number"),
        ("Cu", {"element": "Ni"}, "has no Ni"),
        (bulk("Cu"), {"sites": [1]}, "no atom 1"),
        (bulk("Cu"), {"sites": []}, "choose other atoms"),
        (bulk("Cu"), {"strained": True, "rescale": True}, "leave one out"),
        (bulk("Cu"), {"channel": "f"}, "f"),
    ],
)
def test_refusals(system, options, cause):
    with pytest.raises(dospl.InputError, match=cause):
        dospl.pretrained().target(system, **options)


@pytest.mark.parametrize(
    ("lattice", "formulas"),
    [
        (
            "fcc",
            "Fe74Cr18Ni8 Fe68Cr18Ni12Mo2 Fe64Ni36 CoCrFeMnNi FeMn Mn3Ir TiAl Ni3Al Co70Cr30 Cu70Zn30 Al0.3CoCrFeNi",
        ),
        ("bcc", "Fe83Cr17 Fe90Ni10 FeCo NiAl FeAl NiTi Ti85Mo15 Ti76Nb24 HfNbTaTiZr MoNbTaW AlCoCrFeNi W75Re25"),
        ("hcp", "Ti86Al10V4 Ti70Al30 TiZr Co85Cr15 OsRu ReRu Zr98Nb2 CdZn"),
    ],
)
def test_known_alloys_get_their_known_lattices(lattice, formulas):
    found = {formula: dospl.pretrained().target(formula).system.lattice for formula in formulas.split()}
    assert found == dict.fromkeys(found, lattice)


def test_three_miller_indices_of_an_hcp_metal_are_cubic_but_for_the_basal_plane():
    basal, cubic = (dospl.pretrained().target("Co", miller) for miller in ("002", "111"))
    assert (basal.system.lattice, cubic.system.lattice) == ("hcp", "fcc")
    assert "for hcp give four" in cubic.notes[0]


def test_a_screen_keeps_hexagonal_surfaces_apart():
    found = dospl.screen(dospl.pretrained(), ["Ru"], millers="0001,10-10", target=-1.5)
    alone = {name: predict("Ru", miller=name).band_centre for name in ("0001", "10-10")}
    assert sorted(found.values) == pytest.approx(sorted(alone.values()))
    with pytest.raises(dospl.InputError, match="give one kind"):
        dospl.screen(dospl.pretrained(), ["Ru"], millers="0001,111", target=-1.5)


@pytest.mark.parametrize(("formula", "a"), [("TiC", 4.33), ("NiO", 4.2), ("PdH", 4.09)])
def test_a_compounds_slab_is_no_metal_with_adsorbates(formula, a):
    slab = surface(bulk(formula, "rocksalt", a=a, cubic=True), (1, 0, 0), 2, vacuum=7, periodic=True)
    for options, cause in ({}, "the model knows only"), ({"bare": True}, "no metal surface"):
        with pytest.raises(dospl.InputError, match=cause):
            dospl.pretrained().target(slab, **options)


def test_a_full_layer_in_deep_hollows_is_adsorbed_and_renumbers_no_selected_atom():
    slab = fcc100("Pd", (1, 1, 3), a=3.95, vacuum=7, periodic=True)
    add_adsorbate(slab, "H", 0.2, "hollow")
    assert dospl.pretrained().target(slab, bare=True, sites=[2]).system.amounts == {"Pd": 3}
    with pytest.raises(dospl.InputError, match="renumbers"):
        dospl.pretrained().target(slab[::-1], bare=True, sites=[1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Pt@Au", "core-shell"),
        ("Pt(111)", "Miller"),
        ("Cu3Pt 211", "Miller"),
        ("Cu-30Zn", "weight"),
        ("brass", "symbols"),
    ],
)
def test_names_that_are_no_formulas_are_refused(text, cause):
    with pytest.raises(dospl.InputError, match=cause):
        dospl.pretrained().target(text)
