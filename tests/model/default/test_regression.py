"""The site regression, which is the whole model where the band model does not apply."""

from dataclasses import replace

import numpy as np
import pytest
from ase.build import bulk
from hypothesis import given
from hypothesis import strategies as st

import aiida_dospl as dospl
from aiida_dospl import Dos, Spectrum, datasets
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.model.default.regression import Sites, kernel_terms
from aiida_dospl.structures.cell import Cell
from tests.fixtures.spectra import ENERGIES, band, made_up
from tests.model.default.cases import coverage


@pytest.fixture(scope="module")
def formulas(cu_ni):
    return [Dos(dos.energies, dos.values, dos.material.formula) for dos in cu_ni]


@given(st.integers(0, 999))
def test_each_term_of_the_kernel_is_a_covariance(seed):
    random, sites = np.random.default_rng(seed), Sites.of_cell(Cell.of(bulk("Cu")), "fcc", ["Cu", "Ni", "Pt"])
    arrays = {name: random.random((30, *own.shape[1:])) / 3 for name, own in sites.arrays.items()}
    sites = replace(sites, **arrays | {"exposure": arrays["exposure"] * random.integers(2, size=30)})
    assert np.linalg.eigvalsh(kernel_terms(sites, sites, Hyperparameters())).min() > -1e-9


def test_the_test_alloy_from_formulas_alone(formulas, cu6ni10):
    model = dospl.fit(formulas)
    new = model.predict("Cu6Ni10")
    assert "needs structures" in model.bands.reason and model.settings.prior is None
    assert dospl.similarity(new, cu6ni10) > 0.96 and coverage(new, cu6ni10) > 0.85
    assert np.linalg.norm(new.std) == pytest.approx(new.prediction["expected_error"] * np.linalg.norm(new.values))
    assert min(dospl.similarity(model.predict(dos.system), dos) for dos in formulas) > 0.999
    with pytest.raises(dospl.InputError, match="has site spectra"):
        model.predict("CuNi", element="Cu")


def test_the_band_widens_away_from_the_data(formulas):
    many = dospl.fit(formulas[1:4], prior=None).predict_many([[0.5, 0.5], [0.62, 0.38], [0.95, 0.05]], extrapolate=True)
    assert (np.diff(many.errors) > 0).all() and (np.diff(many.band_centre_std) > 0).all()
    assert many.extrapolated.tolist() == [False, False, True]


@pytest.mark.parametrize("options", [{}, {"limits": (-8, 0)}])
def test_many_formulas_equal_each_alone(formulas, options):
    model, x = dospl.fit(formulas), np.r_[0.2501, 0.5, np.random.default_rng(0).random(998)]
    many = model.predict_many(np.c_[x, 1 - x], **options)
    for row in 0, 1, 500, 999:
        alone = model.predict(f"Cu{x[row]:.10f}Ni{1 - x[row]:.10f}", **options)
        np.testing.assert_allclose([many.values[row], many.std[row]], [alone.values, alone.std], atol=1e-4)
        assert many.band_centre_std[row] == pytest.approx(alone.band_centre_std, abs=1e-4)


def test_it_tells_hcp_from_fcc():
    cells = {"fcc": bulk("Co", "fcc", 3.54), "hcp": bulk("Co", "hcp", 2.5)}
    centres = {"fcc": -1.0, "hcp": -1.6}
    model = dospl.fit([made_up(cells[name], centres[name]) for name in cells], broadening=1.1)
    assert model.bands.reason
    for name, centre in centres.items():
        shaken = cells[name] * 3
        shaken.rattle(0.01, seed=1)
        assert model.predict("Co", lattice=name).band_centre == pytest.approx(centre, abs=0.02)
        assert model.predict(shaken).band_centre == pytest.approx(centre, abs=0.1)


def spiky(metal, centre):
    return Dos(ENERGIES, band(-7, 0.3) + band(centre, 0.3) + band(-4, 0.2), bulk(metal))


@pytest.mark.parametrize(
    ("samples", "choices", "reason"),
    [
        (lambda: [made_up("Cu"), made_up("Ni")], {"prior": None}, "needs structures"),
        (lambda: [made_up(bulk(f"{e}O", "rocksalt", a=4.2)) for e in ("Ni", "Co")], {}, "compounds of O"),
        (lambda: [made_up(bulk(e, "diamond", a=5.3)) for e in ("Cu", "Ni")], {}, "open structures"),
        (lambda: [made_up(bulk(e)) for e in ("Cu", "Ni")], {"window": (-2, 2)}, "window"),
        (lambda: [Spectrum(ENERGIES, band(-n), bulk(e)) for n, e in enumerate(("Cu", "Ni"))], {}, "total DOS"),
        (lambda: [spiky("Cu", 2), spiky("Pt", 3)], {}, "misses these spectra"),
    ],
)
def test_the_band_model_drops_out(samples, choices, reason):
    training = samples()
    model = dospl.fit(training, **choices)
    assert reason in model.bands.reason
    assert dospl.similarity(model.predict(training[0].material), training[0]) > 0.99
    with pytest.raises(dospl.InputError):
        dospl.fit(training[:1], **choices)


def test_facets_of_formulas_are_told_apart_by_their_sites():
    slabs = [datasets.load(f"Pt_{facet}") for facet in (100, 110, 111)]
    model = dospl.fit([Dos(dos.energies, dos.values, "Pt", dos.miller) for dos in slabs], prior=None)
    assert min(dospl.similarity(model.predict("Pt", dos.miller), dos) for dos in slabs) > 0.999
    new = model.predict("Pt", (2, 1, 1))
    assert 1 - dospl.similarity(new, datasets.load("Pt_211")) < 1.5 * new.prediction["expected_error"] < 0.1


def test_a_moving_peak_stays_one_peak():
    def alloy(x):
        return Dos(ENERGIES, band(-4 + 1.5 * x, 0.4), f"Cu{1 - x}Ni{x}")

    model = dospl.fit([alloy(x) for x in (0, 0.5, 1)], prior=None)
    mixed = Dos(ENERGIES, (alloy(0).values + alloy(0.5).values) / 2, "Cu3Ni")
    assert 1 - dospl.similarity(model.predict("Cu3Ni"), alloy(0.25)) < (1 - dospl.similarity(mixed, alloy(0.25))) / 2
