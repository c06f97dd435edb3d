"""Formulas as random alloys: the interpolation alone on a made-up table, and then with the band model."""

import numpy as np
import pytest
from ase.build import bulk
from hypothesis import given
from hypothesis import strategies as st

import aiida_dospl as dospl
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.model.default.alloys import TABLED, AlloyTable, TableRow
from tests.model.default.cases import distance, mixed, pretrained_with

METALS = ["Ag", "Au", "Cu", "Pd", "Pt"]
AMOUNTS = st.lists(st.integers(0, 12), min_size=5, max_size=5).filter(any)


def made_up_node(system):
    """Its curve is the fractions, and their squares."""
    fractions = np.array([system.amounts.get(metal, 0) for metal in METALS]) / sum(system.amounts.values())
    rows = len(system.amounts) + 1
    return TableRow(np.tile([fractions, fractions**2], (1, rows, len(TABLED), 1, 1)), np.ones((1, rows, 5)))


def interpolated(*amounts):
    formulas = ["".join(f"{metal}{n}" for metal, n in zip(METALS, row, strict=True) if n) for row in amounts]
    (targets,) = dospl.pretrained().targets(formulas, lattice="fcc")
    table = AlloyTable(made_up_node, Hyperparameters())
    return table.interpolate(targets, "d")[0], table


@given(AMOUNTS)
def test_interpolation_is_linear_between_the_nearest_compositions(amounts):
    """A straight line is exact, and a parabola is missed by less than the square of the step."""
    fractions, (((linear, square),), table) = np.divide(amounts, sum(amounts)), interpolated(amounts)
    np.testing.assert_allclose(linear, fractions, atol=1e-6)
    assert -1e-3 < (square - fractions**2).min() <= (square - fractions**2).max() < 1 / table.divisions**2
    assert len(table.rows) <= np.count_nonzero(amounts)


@given(AMOUNTS, AMOUNTS)
def test_other_formulas_in_the_request_change_nothing(amounts, others):
    np.testing.assert_allclose(interpolated(amounts, others)[0][0], interpolated(amounts)[0][0], atol=1e-9)


@pytest.mark.parametrize("miller", [None, (1, 1, 1), (1, 0, 0)])
def test_a_formulas_lattice_does_not_depend_on_its_company(miller):
    model, formulas = dospl.pretrained(), ["Co", "Ru", "CoRu", "Pt", "Mo", "MoPt3"]
    together = {row: own.system.lattice for own in model.targets(formulas, miller) for row in own.rows}
    assert together == {row: model.target(own, miller).system.lattice for row, own in enumerate(formulas)}


@pytest.mark.parametrize(
    ("formula", "lattice"),
    [
        ("Fe", "bcc"),
        ("FeCo", "bcc"),
        ("Fe64Ni36", "fcc"),
        ("Ru", "hcp"),
        ("CuNi", "fcc"),
        ("CoCrFeMnNi", "fcc"),
        ("MoNbTaW", "bcc"),
        ("HfNbTaTiZr", "bcc"),
    ],
)
def test_a_formula_gets_its_known_lattice_and_says_so(formula, lattice):
    target = dospl.pretrained().target(formula)
    assert target.system.lattice == lattice and lattice in " ".join(target.notes)


@pytest.mark.parametrize("miller", ["0001", "10-10", "11-20"])
def test_four_miller_indices_mean_hcp(miller):
    assert dospl.pretrained().target("Ru", miller).system.lattice == "hcp"


def test_a_formula_is_like_a_random_cell_and_equals_its_row():
    model, cell = dospl.pretrained(), mixed(bulk("Ag", a=4.045) * 4, "Pd", 0.5)
    new, silver = model.predict("AgPd"), model.predict("AgPd", element="Ag")
    assert distance(new, model.predict(cell)) < 0.06
    np.testing.assert_allclose((silver.values + model.predict("PdAg", element="pd").values) / 2, new.values, atol=0.005)
    assert silver.band_centre < new.band_centre - 0.7
    row = model.predict_many(["Pt", "Pd2Ag2", "Mo"])[1]
    np.testing.assert_allclose([row.values, row.std], [new.values, new.std], atol=1e-9)
    assert row.band_centre_std == pytest.approx(new.band_centre_std)


def test_a_stored_table_answers_without_solving(monkeypatch):
    first, second = dospl.pretrained(), pretrained_with()
    table = first.method.table(first.method.table_systems(first.targets(["Pt", "Mo"])))
    second.method.use_table(table)
    monkeypatch.setattr("aiida_dospl.model.default.bands.self_consistent", None)
    np.testing.assert_array_equal(second.predict("Mo").values, first.predict("Mo").values)


def test_too_many_compositions_are_refused_before_any_is_solved():
    model = dospl.pretrained()
    with pytest.raises(dospl.InputError, match="fewer elements"):
        model.targets(np.random.default_rng(0).dirichlet(np.ones(len(model.elements)), 400), lattice="fcc")
