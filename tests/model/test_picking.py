"""Which runs a campaign makes first and next, and what they are expected to cost."""

import pytest
import spglib
from ase.build import bulk

import aiida_dospl as dospl
from aiida_dospl import datasets
from aiida_dospl.model.picking import Effort, best_first, design_for, expected_error, next_recipes, training_set
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.design import Design, has_two_orders
from aiida_dospl.structures.system import System


def picked(elements, covered=(), **choices):
    design = design_for({"elements": elements.split(), **choices}, dospl.Settings(), Effort())
    return training_set(design, [], covered, Effort())


def core_hours(recipe):
    return Effort().core_hours(Cell.of(recipe.build()))


@pytest.mark.parametrize(
    ("elements", "most"), [("Cu Ni", 3), ("Cr Mn", 3), ("Ir Pd Pt Rh Ru", 8), ("Co Cr Fe Mn Ni", 8)]
)
def test_a_few_runs_hold_every_element_for_under_a_tenth_of_the_cost(elements, most):
    recipes, paper = picked(elements), picked(elements, scheme="paper")
    assert sum(1 + has_two_orders(recipe.counts) for recipe in recipes) <= most
    assert {element for recipe in recipes for element in recipe.counts} == set(elements.split())
    assert any(len(recipe.counts) > 1 for recipe in recipes)
    alloys = [recipe for recipe in paper if len(recipe.counts) > 1]
    assert 2 * sum(map(core_hours, recipes)) < sum(map(core_hours, alloys[:3])) / 10


@pytest.mark.parametrize("elements", ["Mn Pt", "Mn Ni", "Cr Fe", "Co Cr Fe Ni", "Co Cr Fe Mn Ni"])
def test_chromium_and_manganese_are_in_alloys_that_can_order_both_ways(elements):
    alloys = [recipe.counts for recipe in picked(elements) if len(recipe.counts) > 1 and has_two_orders(recipe.counts)]
    assert {"Cr", "Mn"} & set(elements.split()) <= {element for counts in alloys for element in counts}
    assert all(sum(counts.values()) > 2 for counts in alloys)


@pytest.mark.parametrize(("elements", "millers"), [("Cu Pt", ["111", "211"]), ("Ag Pd", ["100", "110", "111"])])
def test_every_surface_gets_an_alloy(elements, millers):
    alloys = [recipe for recipe in picked(elements, millers=millers) if len(recipe.counts) > 1]
    assert {recipe.name[-3:] for recipe in alloys} == set(millers)


def test_the_cheapest_runs_beat_the_papers_method_with_the_papers_design():
    assert {recipe.name for recipe in picked("Ni Cu")} == {"Cu_fcc", "Ni_fcc", "Cu1Ni1_fcc"}
    ours = dospl.fit(map(datasets.load, ["Cu", "Ni", "CuNi_L10"]))
    training, (test, *_) = datasets.load_experiment("cu-ni")
    paper = dospl.fit(training, method="paper")
    errors = [1 - dospl.similarity(model.predict(test.material.cell), test) for model in (ours, paper)]
    assert errors[0] < errors[1]
    assert 0.4 < errors[0] / expected_error(Design(), ours.training.systems, ours.settings) < 2


def test_the_papers_design_stays_where_it_is_asked_for_or_needed():
    for choices, settings, effort in [
        ({"atoms": 16}, {}, Effort()),
        ({"steps": 2}, {}, Effort()),
        ({}, {"method": "paper"}, Effort()),
        ({}, {"prior": None}, Effort()),
        ({}, {}, Effort(kpoints=(8, 8, 8))),
        ({"elements": ["Cu", "Mg"]}, {}, Effort()),
    ]:
        assert design_for({"elements": ["Cu", "Ni"]} | choices, dospl.Settings.of(settings), effort).scheme == "paper"


def test_surfaces_get_slabs_and_runs_at_hand_are_not_repeated():
    assert {tuple(recipe.slab["miller"]) for recipe in picked("Cu", millers=["100", "111"])} == {(1, 0, 0), (1, 1, 1)}
    assert all(len(recipe.counts) == 2 for recipe in picked("Ag Pd", [System.of("Ag"), System.of(bulk("Pd"))]))


def test_at_equal_cost_the_pick_lies_in_the_one_wide_gap():
    known, pool = ([System.of(f"Ag{n}Pd{8 - n}") for n in counts] for counts in ((0, 1, 2, 8), (3, 5, 7)))
    assert list(best_first(Design(["Ag", "Pd"]), known, [[system] for system in pool], [1, 1, 1], 1)) == [1]
    assert list(best_first(Design(["Ag", "Pd"]), known, [[system] for system in pool], [1, 9, 9], 1)) == [0]


def test_the_papers_design_grows_on_all_of_its_surfaces():
    millers = [(1, 0, 0), (1, 1, 1)]
    known = [System.of(f"Ag{x}Pd{1 - x}", own, lattice="fcc") for x in (0, 0.125, 0.25, 1) for own in millers]
    recipes = next_recipes(Design(millers=millers), known, [], Effort())
    assert [tuple(recipe.slab["miller"]) for recipe in recipes] == millers
    assert all(0.3 < recipe.fractions["Ag"] < 1 for recipe in recipes)


def test_picks_never_repeat_and_each_lowers_the_expected_error():
    design, known, errors = Design(atoms=4, scheme="cheapest"), [System.of(bulk("Ag")), System.of(bulk("Pd"))], []
    while recipes := next_recipes(design, known, ["Ag0.5Pd0.5"], Effort()):
        known += [System.of(recipe.build()) for recipe in recipes]
        errors.append(expected_error(design, known, dospl.Settings()))
    assert sorted(8 * system.fractions["Ag"] for system in known[2:]) == [1, 2, 3, 5, 6, 7]
    assert errors == sorted(set(errors), reverse=True)


def test_the_expected_error_has_a_floor_however_many_formulas_are_known():
    known = [System({"Cu": n, "Ni": 150 - n}, lattice="fcc") for n in range(1, 150)]
    assert expected_error(Design(), known, dospl.Settings()) == pytest.approx(0.015)


@pytest.mark.parametrize(("name", "seconds"), [("Pt", 43), ("CuNi_L10", 35), ("Cu8Ni8", 330), ("Pt_111", 43)])
def test_the_cost_is_of_the_size_of_runs_that_it_was_not_fitted_to(name, seconds):
    mesh = datasets.runs()[name]["kpoints"]
    effort = Effort(relax=False, kpoints=mesh, slab_kpoints=mesh)
    assert 0.1 < 3600 * effort.core_hours(datasets.load(name).material.cell) / seconds < 10


def test_a_cell_without_symmetry_needs_no_exception_class_that_older_spglib_lacks(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("too close distance between atoms")

    symmetric = Effort().core_hours(cell := Cell.of(bulk("Cu")))
    monkeypatch.delattr(spglib, "SpglibError", raising=False)
    monkeypatch.setattr(spglib, "get_symmetry_dataset", fail)
    assert Effort().core_hours(cell) > symmetric
