"""The default model, fitted to the bundled DFT runs from the pretrained prior."""

import logging
from functools import partial

import numpy as np
import pytest
from ase.build import bulk
from ase.cluster import Icosahedron, Octahedron

import aiida_dospl as dospl
from aiida_dospl import Dos, datasets
from aiida_dospl.core.hyperparameters import Hyperparameters
from tests.model.default.cases import coverage, distance, stretched

ORDERED = "Cu", "Cu3Pt_L12", "CuPt3_L12", "Pt"


@pytest.fixture(scope="module")
def copper():
    return dospl.fit([datasets.load("Cu")])


@pytest.fixture(scope="module")
def cu_pt():
    return dospl.fit(map(datasets.load, ORDERED))


def test_the_test_alloy_from_its_structure(cu_ni_model, cu6ni10):
    new = cu_ni_model.predict(cu6ni10.system)
    assert new.prediction["band_model"] and not new.prediction["rests_on_prior"] and not new.notes
    assert dospl.similarity(new, cu6ni10) > 0.975 and coverage(new, cu6ni10) > 0.85
    assert abs(new.band_centre - cu6ni10.band_centre) < 2 * new.band_centre_std < 0.06
    assert list(new.site_table()["band_centre"]) == pytest.approx(list(cu6ni10.site_table()["band_centre"]), abs=0.05)
    assert new.site_values.min() >= 0
    np.testing.assert_allclose(new.site_values.mean(axis=0), new.values)
    parts = [cu_ni_model.predict(cu6ni10.system, element=element) for element in ("cu", "Ni")]
    np.testing.assert_allclose(0.375 * parts[0].values + 0.625 * parts[1].values, new.values, atol=1e-6)


@pytest.mark.slow
def test_the_test_alloy_from_its_formula(cu_ni_model, cu6ni10):
    new = cu_ni_model.predict("Cu6Ni10")
    assert dospl.similarity(new, cu6ni10) > 0.97 and coverage(new, cu6ni10) > 0.85
    assert new.prediction["expected_error"] > cu_ni_model.predict(cu6ni10.system).prediction["expected_error"]


def test_one_run_is_enough_and_beats_the_prior(copper):
    for name in "Cu_111", "Cu_100":
        true = datasets.load(name)
        new, before = copper.predict(true.system), dospl.pretrained().predict(true.system)
        assert 1 - dospl.similarity(new, true) < min(0.06, 0.7 * (1 - dospl.similarity(before, true)))
        assert new.prediction["rests_on_prior"] and "rests on the prior" in " ".join(new.notes)
        assert abs(new.band_centre - true.band_centre) < 2.5 * new.band_centre_std


def test_more_runs_make_it_better(copper, cu_pt):
    true = datasets.load("CuPt_L10")
    one, four = (model.predict(true.system) for model in (copper, cu_pt))
    assert dospl.similarity(four, true) > max(0.95, dospl.similarity(one, true))
    assert four.band_centre_std < one.band_centre_std
    assert [own.prediction["rests_on_prior"] for own in (one, four)] == [True, False]


@pytest.mark.parametrize("name", ["Pt", "Ni", "Fe_bcc"])
def test_the_bar_holds_for_an_element_that_no_run_has(copper, name):
    true = datasets.load(name)
    new, before = copper.predict(true.system), dospl.pretrained().predict(true.system)
    assert new.prediction["rests_on_prior"] and new.band_centre_std >= before.band_centre_std
    assert abs(new.band_centre - true.band_centre) < 3 * new.band_centre_std


@pytest.mark.parametrize(
    "beyond",
    [bulk("Cu", "bcc", 2.93), Octahedron("Cu", 3, 1), bulk("Ag"), bulk("Cu", a=3.68 * 1.07), bulk("Cu", a=3.68 * 0.94)],
    ids=["lattice", "particle", "element", "stretched", "squeezed"],
)
def test_the_bar_widens_beyond_the_runs(cu_pt, beyond):
    near, far = (cu_pt.predict(atoms) for atoms in (stretched("Cu", 1.001), beyond))
    assert far.band_centre_std > max(1.5 * near.band_centre_std, 0.015)
    assert far.prediction["expected_error"] > max(1.5 * near.prediction["expected_error"], 0.015)


def test_a_channel_that_no_run_has_keeps_the_priors_bar(copper):
    new, before = (model.predict(bulk("Cu", a=3.68), channel="s") for model in (copper, dospl.pretrained()))
    assert new.prediction["expected_error"] > before.prediction["expected_error"] / 2


def test_a_run_of_a_new_element_leaves_the_priors_own_alone():
    """The library's rhenium stands for technetium, which lies above it in the periodic table."""
    prior = dospl.pretrained()
    run = next(dos for dos in prior.training.spectra if dos.label == "Re_fcc")
    atoms = run.system.to_ase_atoms()
    atoms.symbols = "Tc"
    model = dospl.fit([Dos(run.energies, run.values, atoms, binned=True)])
    atoms.set_cell(atoms.cell * 1.001, scale_atoms=True)
    assert dospl.similarity(model.predict(atoms), run) > 0.9
    for other in bulk("Pt", a=3.95), bulk("Cu", a=3.65):
        assert model.predict(other).band_centre == pytest.approx(prior.predict(other).band_centre, abs=0.1)


def test_a_users_runs_of_many_metals_are_no_library():
    runs = [dos for dos in dospl.pretrained().training.spectra if dos.label.endswith("_fcc")][:21]
    model = dospl.fit(Dos(d.energies, d.channels["total"][0], d.system, channel="total", binned=True) for d in runs)
    assert model.predict(bulk("Cu", "bcc", 2.9)).prediction["rests_on_prior"]


def test_a_model_is_the_prior_of_another(cu_pt):
    true, run = datasets.load("Pt"), [datasets.load("Cu_111")]
    chained, plain = dospl.fit(run, prior=cu_pt), dospl.fit(run)
    assert chained.settings.prior == cu_pt.name and plain.settings.prior == "pretrained"
    assert dospl.similarity(chained.predict(true.system), true) > dospl.similarity(plain.predict(true.system), true)


def test_a_fit_that_does_not_converge_says_so(monkeypatch, caplog):
    hurried = partial(Hyperparameters, fit_steps=1, fit_tolerance=(0, 0))
    monkeypatch.setattr("aiida_dospl.model.default.Hyperparameters", hurried)
    with caplog.at_level(logging.WARNING, "aiida_dospl"):
        assert not dospl.fit([datasets.load("Pt")]).bands.attributes["converged"]
    assert "did not converge" in caplog.text


@pytest.mark.parametrize("scale", [0.98, 1.02])
def test_a_structure_is_predicted_as_given_unless_it_is_rescaled(cu_pt, scale):
    true, guess = datasets.load("CuPt_L10"), stretched("CuPt_L10", scale)
    given, scaled = cu_pt.predict(guess), cu_pt.predict(guess, rescale=True)
    assert distance(scaled, cu_pt.predict(true.system)) < 0.02
    assert scaled.prediction["volume_factor"] == pytest.approx(scale**-3, rel=0.005)
    assert f"{scaled.prediction['volume_factor']:.3f}" in " ".join(scaled.notes)
    assert 2 < np.log(scaled.band_centre / given.band_centre) / np.log(scale) < 5  # a pure d band's width has power 5
    assert given.prediction["volume_ratio"] == pytest.approx(scale**3, rel=0.005)
    assert "times the volume" in " ".join(given.notes)


@pytest.mark.parametrize(("factor", "shift"), [(0.97, -0.259), (1.03, 0.218)])
def test_a_refit_keeps_the_response_to_strain(copper, factor, shift):
    """The shifts are Quantum ESPRESSO's, from a = 3.68 A."""
    strained, relaxed = (copper.predict(bulk("Cu", a=3.68 * own)) for own in (factor, 1))
    assert strained.band_centre - relaxed.band_centre == pytest.approx(shift, abs=0.05)


def test_a_strained_surface_through_every_door(cu_pt_surfaces):
    slabs = [stretched("Pt_111", factor, factor, 1) for factor in (0.96, 1, 1.04)]
    centres = [cu_pt_surfaces.predict(slab).band_centre for slab in slabs]
    assert centres == pytest.approx([-2.57, -2.23, -1.97], abs=0.08)
    assert cu_pt_surfaces.predict_many(slabs).descriptors().band_centre == pytest.approx(centres)
    assert dospl.screen(cu_pt_surfaces, slabs, target="lowest").values == pytest.approx(centres)
    assert cu_pt_surfaces.predict(slabs[0], strained=True).band_centre == centres[0]
    rescaled = cu_pt_surfaces.predict(slabs[0], rescale=True).band_centre
    assert cu_pt_surfaces.predict(slabs[0], strained=False).band_centre == rescaled == pytest.approx(-2.23, abs=0.05)


def test_an_icosahedron_keeps_its_own_strain_when_rescaled(cu_pt_surfaces):
    particles = Icosahedron("Pt", 2, 4.0), Octahedron("Pt", 3, 1, 4.1), Icosahedron("Pt", 2, 6.0)
    factors = [new.prediction["volume_factor"] for new in cu_pt_surfaces.predict_many(particles, rescale=True)]
    assert factors[:2] == pytest.approx([1, (4.0 / 4.1) ** 3], abs=0.015)
    assert factors[2] == pytest.approx(1.5**-3, rel=0.1)


def test_a_stepped_alloy_surface_and_its_surface_atoms(cu_pt_surfaces):
    true = datasets.load("Cu3Pt_211")
    new, surface = (cu_pt_surfaces.predict(true.system, **own) for own in ({}, {"element": "Cu", "sites": "surface"}))
    assert dospl.similarity(new, true) > 0.96 and coverage(new, true) > 0.8
    assert surface.band_centre == pytest.approx(true.select("Cu", "surface").band_centre, abs=0.06)
    assert surface.band_centre > new.select("Cu").band_centre + 0.05


@pytest.mark.parametrize("name", ORDERED)
def test_only_a_training_structure_gets_its_own_spectrum(cu_pt, name):
    true = datasets.load(name)
    same, nearly = cu_pt.predict(true.system * (1, 2, 1)), cu_pt.predict(stretched(name, 1.0003))
    assert name in same.notes[0] and dospl.similarity(same, true) > 0.999999
    assert nearly.prediction["band_model"] and not nearly.notes and dospl.similarity(nearly, true) > 0.98


def test_totals_alone_train_the_band_model_which_tells_the_atoms_apart():
    model = dospl.fit(Dos(dos.energies, dos.values, dos.system) for dos in map(datasets.load, ORDERED))
    true = datasets.load("CuPt_L10")
    new = model.predict(true.system)
    assert dospl.similarity(new, true) > 0.94
    assert list(new.site_table()["band_centre"]) == pytest.approx(list(true.site_table()["band_centre"]), abs=0.12)


def test_a_run_without_a_structure_counts_for_structures(copper):
    platinum, true = datasets.load("Pt"), datasets.load("Pt_111")
    both = dospl.fit([datasets.load("Cu"), Dos(platinum.energies, platinum.values, "Pt")])
    better, worse = (1 - dospl.similarity(model.predict(true.system), true) for model in (both, copper))
    assert better < 0.8 * worse


def test_without_a_prior_the_band_model_answers_only_near_its_runs():
    model = dospl.fit(map(datasets.load, ("Cu", "Pt")), prior=None)
    assert model.predict(bulk("Cu", a=3.6)).band_centre < model.predict(bulk("Cu", a=3.7)).band_centre - 0.1
    causes = {"mixes Cu with Pt": "CuPt", "is bcc": bulk("Cu", "bcc", 2.93), "a particle": Octahedron("Pt", 3, 1)}
    for cause, system in (causes | {"element Ni": "Ni"}).items():
        with pytest.raises(dospl.InputError, match=cause):
            model.predict(system)
    assert model.predict(datasets.load("CuPt_L10").system, extrapolate=True).prediction["extrapolated"]


def test_a_model_file_is_small_and_predicts_the_same(cu_pt, tmp_path):
    cu_pt.save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").stat().st_size < 5e6
    loaded = dospl.load(tmp_path / "model.npz")
    assert loaded.settings == cu_pt.settings
    for system in "Pd", datasets.load("CuPt_L10").system:
        first, second = (model.predict(system) for model in (loaded, cu_pt))
        np.testing.assert_allclose([first.values, first.std], [second.values, second.std], atol=1e-6)


def test_runs_on_their_usual_lattices_leave_the_usual_rule_in_force():
    def lattice(model, formula):
        return model.target(formula).system.lattice

    copper, iron = datasets.load("Cu"), datasets.load("Fe_bcc")
    model = dospl.fit([copper, iron])
    assert [lattice(model, formula) for formula in ("Cu0.4Fe0.6", "Cu0.1Fe0.9")] == ["fcc", "bcc"]
    against = dospl.fit([copper, iron, datasets.load("Cu8Fe8_bcc")])
    assert lattice(against, "Cu0.4Fe0.6") == "bcc"


def test_the_pretrained_model_notes_a_measured_lattice_constant():
    notes = [" ".join(dospl.pretrained().predict(bulk("Pt", a=a)).notes) for a in (3.92, 3.97)]
    assert ["--rescale" in text for text in notes] == [True, False]


@pytest.mark.parametrize("names", [("Cu", "Ni"), ("Cu12Ni4", "Cu4Ni12")])
def test_the_error_bars_from_two_runs_hold_on_unseen_alloys(names):
    model, truth = dospl.fit(map(datasets.load, names)), datasets.load("Cu6Ni10")
    new = model.predict(truth.system)
    assert coverage(new, truth) > 0.88
    assert 1 / 3 < (1 - dospl.similarity(new, truth)) / new.prediction["expected_error"] < 2
    assert abs(new.band_centre - truth.band_centre) < 1.96 * new.band_centre_std < 0.15
