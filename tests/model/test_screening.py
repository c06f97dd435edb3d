"""Most models here mix made-up bands linearly, so that their figures can be worked out by hand."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiida_dospl as dospl
from aiida_dospl import Dos, InputError, Spectrum, datasets
from aiida_dospl.model import export_csv
from aiida_dospl.model.screening.followup import structures_to_check
from aiida_dospl.structures.system import System
from tests.fixtures.spectra import ENERGIES, band, made_up

CENTRES = {"Cu": -3.0, "Ni": -1.0, "Pt": -2.2}
BY_HAND = 0.03  # eV, which covers the pixels of the paper's method


def paper(*formulas, **details):
    def mixed(formula):
        rows = sum(x * band(CENTRES[element]) for element, x in System.of(formula).fractions.items())
        return Dos(ENERGIES, [rows * 1.1, rows * 0.9], formula, **details)

    return dospl.fit(map(mixed, formulas), method="paper", levels=400)


@pytest.fixture(scope="module")
def binary():
    return paper("Cu", "CuNi", "Ni")


@pytest.fixture(scope="module")
def ternary():
    return paper("Cu", "Ni", "Pt", "CuNiPt")


@pytest.fixture(scope="module")
def real(cu_ni):
    return dospl.fit(cu_ni, points=25)


def test_a_target_is_found_where_linear_mixing_puts_it(binary):
    found = dospl.screen(binary, target=-1.6)
    assert len(found) == 101
    assert found.reached and found.errors is None
    assert found.fractions[0] == pytest.approx([0.3, 0.7], abs=BY_HAND / 2)
    assert found.values == pytest.approx(found.fractions @ [-3, -1], abs=BY_HAND)
    assert (np.diff(abs(found.values + 1.6)) >= 0).all()


def test_a_target_out_of_reach_is_said_to_be(binary):
    found = dospl.screen(binary, target=-0.5, at_most={"Ni": 0.5})
    assert found.reached is False
    assert found.name(0) == "Cu0.5Ni0.5"
    assert found.notes[0].startswith("No candidate reaches the target of -0.5 eV")
    assert "finer step" in dospl.screen(binary, target=-1.5, step=0.5).notes[0]


def test_extremes_and_a_reference_as_the_target(binary):
    assert dospl.screen(binary, by="Band center", target="lowest").name(0) == "Cu"
    assert dospl.screen(binary, by="at_fermi", target="highest").name(0) == "Ni"
    found = dospl.screen(binary, like=made_up("Pt", -2.2), by="band_centre")
    assert found.target == pytest.approx(-2.2, abs=1e-3)
    assert found.fractions[0, 0] == pytest.approx(0.6, abs=BY_HAND / 2)


@given(st.integers(0, 10), st.integers(0, 10))
def test_every_row_is_what_predict_gives(ternary, most, row):
    reference = made_up("Pt", -2.2)
    found = dospl.screen(ternary, like=reference, at_most={"Pt": most / 10}, step=0.1)
    assert len(found) == sum(11 - platinum for platinum in range(most + 1))
    assert (np.diff(found.values) <= 1e-12).all()
    curve = ternary.predict(found.system(row), **found.predict_options(row))
    assert found.values[row] == pytest.approx(dospl.similarity(curve, reference))
    assert found.figures["filling"][row] == pytest.approx(curve.filling)


def test_batches_do_not_change_the_result(ternary, monkeypatch):
    whole = dospl.screen(ternary, target=-2, step=0.05)
    monkeypatch.setattr("aiida_dospl.model.screening._BATCH_VALUES", 7000)
    parts = dospl.screen(ternary, target=-2, step=0.05)
    assert np.array_equal(parts.fractions, whole.fractions)
    assert np.array_equal(parts.next_rows, whole.next_rows)


def test_the_grid_keeps_to_the_training_set_unless_told():
    model = paper("Cu3Ni", "CuNi3")
    found = dospl.screen(model, target=-3)
    assert (len(found), found.name(0)) == (51, "Cu0.75Ni0.25")
    assert any(note.startswith("Left out 50 that lie outside the training set") for note in found.notes)
    assert dospl.screen(model, target=-3, extrapolate=True).extrapolated.sum() == 50
    with pytest.raises(InputError, match="outside the compositions"):
        dospl.screen(model, target=-3, at_least={"Cu": 0.9})


def test_surfaces():
    facets = {"100": -2.0, "110": -1.5, "111": -2.5}
    model = dospl.fit([made_up("Cu", centre, miller=miller) for miller, centre in facets.items()], method="paper")
    found = dospl.screen(model, target=-2.0, millers=["111,110", (2, 1, 1)])
    assert found.name(0) == "Cu(211)"
    assert found.cases == ["(110)", "(111)", "(211)"]
    assert [row["name"] for row in found.to_check()] == ["Cu(211)"]
    ((name, atoms),) = structures_to_check(found).items()
    assert (name, System.of(atoms).facet) == ("rank1_Cu_fcc_211", (2, 1, 1))
    with pytest.raises(InputError, match="give a Miller index"):
        dospl.screen(model, target=-2.0)


def test_listed_structures_keep_their_names_and_cells(real, cu_ni, cu6ni10, tmp_path):
    systems = [dos.system for dos in (*cu_ni, cu6ni10)] + ["Cu0.9Ni0.1"]
    names = [*"abcde", "=new()", "formula"]
    found = dospl.screen(real, systems, names=names, like=cu6ni10, at_least={"Cu": 0.01})
    assert "Left out 1 that lie outside the limits." in found.notes
    assert [row["name"] for row in found.to_check()] == ["=new()", "formula"]
    row = found.names.tolist().index("=new()")
    assert found.values[row] == pytest.approx(dospl.similarity(real.predict(cu6ni10.system), cu6ni10))
    found.save(tmp_path / "screen.npz")
    again = dospl.load(tmp_path / "screen.npz")
    assert again.best() == found.best()
    assert again.system(row).cell.fingerprint == cu6ni10.material.cell.fingerprint
    export_csv(again, tmp_path / "screen.csv")
    table = list(csv.DictReader((tmp_path / "screen.csv").read_text().splitlines()))
    assert (len(table), table[row]["name"], table[row]["check_with_dft"]) == (6, "'=new()", "1")
    assert float(table[row]["sigma"]) == pytest.approx(found.values[row])


def test_dft_is_sent_to_new_and_distinct_compositions(binary):
    found = dospl.screen(binary, target=-3, checks=3)
    assert found.name(0) == "Cu"
    assert found.fractions[found.next_rows, 1] == pytest.approx([0.05, 0.15, 0.25])


def test_an_ordered_training_cell_does_not_stand_for_the_random_alloy():
    model = dospl.fit([datasets.load(name) for name in ("Ni", "NiPt_L10", "Pt")], method="paper")
    found = dospl.screen(model, target="lowest", step=0.5)
    assert [row["name"] for row in found.to_check()] == ["Ni0.5Pt0.5"]


def test_plain_spectra_are_ranked_by_likeness():
    def pattern(formula, peak):
        return Spectrum(ENERGIES, band(peak), formula, axis_name="2 theta")

    model = dospl.fit([pattern("Fe", -3), pattern("FeGa", -2), pattern("Ga", -1)])
    assert dospl.screen(model, like=pattern("Pd", -2)).name(0) == "Fe0.5Ga0.5"
    with pytest.raises(InputError, match="give a reference"):
        dospl.screen(model, target=-2)


def test_a_reference_from_other_dft_needs_a_waiver():
    model, reference = (
        paper("Cu", "CuNi", "Ni", settings={"functional": "PBE"}),
        made_up("Pt", settings={"functional": "LDA"}),
    )
    with pytest.raises(InputError, match="functional"):
        dospl.screen(model, like=reference)
    assert len(dospl.screen(model, like=reference, waive=["functional"])) == 101


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "not allowed|nothing to rank by"),
        ({"target": "near"}, "give a number, or highest or lowest"),
        ({"target": float("nan")}, "not allowed"),
        ({"by": "colour"}, "choose from band_centre"),
        ({"by": "sigma"}, "give a reference"),
        ({"step": 1e-4}, "50,015,001 candidates"),
        ({"step": 1e-9}, "500,000,001,500,000,001 candidates"),
        ({"step": 0}, "step = 0 is not allowed"),
        ({"step": 0.5, "at_least": {"Pt": 0.1}, "at_most": {"Pt": 0.2}}, "No multiples of 0.5"),
        ({"systems": "CuNi"}, "give a list"),
        ({"systems": []}, "0 candidates"),
        ({"systems": ["Cu"], "at_most": {"Cu": 0.5}}, "All candidates lie outside the limits"),
        ({"systems": ["Au"]}, "has the element Au"),
        ({"like": "Pt"}, "give a Dos"),
        ({"limits": (-20, 0)}, "outside the window"),
        ({"stepp": 0.1}, "not a setting"),
    ],
)
def test_refusals(ternary, options, message):
    with pytest.raises(InputError, match=message):
        dospl.screen(ternary, **{"target": -2} | options)


def test_error_bars_shrink_towards_the_training_set(real, cu6ni10):
    by_centre = dospl.screen(real, target=-2.0, step=0.125)
    assert by_centre.errors[0] == pytest.approx(real.predict(by_centre.system(0)).band_centre_std)
    found = dospl.screen(real, like=datasets.load("Cu"), step=0.125)
    rows = {found.name(row): row for row in range(len(found))}
    row = rows["Cu0.375Ni0.625"]
    assert 0 <= found.errors[rows["Ni"]] < found.errors[row] < 0.1
    true = dospl.similarity(cu6ni10.on_grid(real.training.edges), datasets.load("Cu"))
    assert abs(found.values[row] - true) < 3 * found.errors[row]


def test_one_elements_atoms(real):
    found = dospl.screen(real, like=datasets.load("Pt"), element="Ni", step=0.25)
    assert "Left out 1 that hold no Ni." in found.notes
    nickel = real.predict(found.name(0), element="Ni")
    assert found.figures["band_centre"][0] == pytest.approx(nickel.band_centre)
    assert found.values[0] == pytest.approx(dospl.similarity(nickel, datasets.load("Pt")))


def test_surface_atoms_against_a_slab_or_a_bulk_reference():
    slabs = datasets.load_experiment("facets")[0]
    model = dospl.fit(slabs, points=25)
    options = {"millers": [slab.miller for slab in slabs], "sites": "surface"}
    found = dospl.screen(model, like=slabs[0], **options)
    assert (found.system(0).facet, found.values[0]) == (slabs[0].material.facet, pytest.approx(1, abs=0.03))
    assert "The selected atoms are compared with the whole of Pt." in (
        dospl.screen(model, like=datasets.load("Pt"), **options).notes
    )


def test_equivalent_surfaces_are_one_candidate_and_arguments_may_be_plain():
    runs = [made_up("Cu", -2 - i / 10, miller=hkl) for i, hkl in enumerate(["100", "110", "111"])]
    trained = dospl.fit(runs, prior=None)
    found = dospl.screen(trained, target=-2, millers="112,211,111")
    assert sorted(found.name(row) for row in range(len(found))) == ["Cu(111)", "Cu(211)"]
    found = dospl.screen(trained, ["Cu", "Cu"], names=np.array(["a", "b"]), target=-2, millers=(2, 1, 1))
    assert found.names.tolist() == ["a(211)", "b(211)"]


def test_the_table_of_measured_spectra_asks_for_no_dft():
    curves = [Spectrum(ENERGIES, band(-3 + 2 * x), f"Cu{1 - x}Ni{x}") for x in (0, 0.5, 1)]
    header = next(dospl.screen(dospl.fit(curves), like=curves[1], step=0.25).table())
    assert header[-1] == "check_next"


def test_a_reference_that_nothing_resembles_is_said_to_be(binary):
    found = dospl.screen(binary, like=made_up("Ag", -5))
    assert found.reached is False and found.notes[0].startswith("No candidate resembles Ag")
    assert dospl.screen(binary, like=made_up("Au", -3)).reached


def test_a_best_candidate_on_a_limit_is_said_to_be(binary):
    def said(**options):
        return [note for note in dospl.screen(binary, step=0.1, **options).notes if "lies on" in note]

    assert "the limit of at most 0.55 Ni:" in said(target="highest", at_most={"Ni": 0.55})[0]
    assert "the limit of at least 0.2 Ni:" in said(target=-3, at_least={"Ni": 0.2})[0]
    assert not said(target=-2.2, at_most={"Ni": 0.5}) and not said(target=-3, at_most={"Ni": 0})


def test_a_refusal_names_the_slabs_that_are_missing():
    runs = [made_up("Cu", -2.1, miller="111"), made_up("CuPt", -2.6, miller="111"), made_up("Cu"), made_up("Ni")]
    with pytest.raises(InputError, match=r"train on \(111\) slabs with Ni"):
        dospl.screen(dospl.fit(runs, method="paper"), target=-2, miller="111", at_least={"Ni": 0.2})
