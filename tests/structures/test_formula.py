"""Formulas as people type them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiida_dospl import InputError
from aiida_dospl.readers.checks import GROUPS
from aiida_dospl.structures.composition import format_formula, parse_formula

METALS = [*GROUPS, "Al", "Zn", "Ga", "Cd", "In", "Sn", "Mg", "Pb", "Bi"]


@given(
    amounts=st.dictionaries(st.sampled_from(METALS), st.sampled_from([1, 3, 0.25]), min_size=1, max_size=5),
    case=st.sampled_from([str.upper, str.lower, str.swapcase]),
)
def test_an_alloy_in_any_case_is_itself_or_is_named_in_the_refusal(amounts, case):
    formula = format_formula(amounts)
    assert parse_formula(formula) == amounts
    try:
        assert parse_formula(case(formula)) == amounts
    except InputError as error:
        assert f"write {formula} or" in str(error)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("CU", "Cu"), ("PD3AG", "AgPd3"), ("CuNI", "CuNi"), ("coni", "CoNi"), ("Cu0,5Ni0,5", "Cu0.5Ni0.5")],
        *[("Cu₃Pt", "Cu3Pt"), ("Cu1e-3NI", "Cu0.001Ni"), ("WC", "CW"), ("CoO", "CoO"), ("LiFePO4", "FeLiO4P")],
        *[("CsPbI3", "CsI3Pb"), ("UO2", "O2U"), ("C1O", "CO")],
    ],
)
def test_what_has_one_reading(typed, meant):
    assert format_formula(parse_formula(typed)) == meant


@pytest.mark.parametrize(("typed", "cure"), [("CO", "Co or C1O"), ("PtCO", "PtCo or Pt1C1O"), ("NIO", "NiO or")])
def test_what_has_two_readings(typed, cure):
    with pytest.raises(InputError, match=f"letter case.*write {cure}"):
        parse_formula(typed)
