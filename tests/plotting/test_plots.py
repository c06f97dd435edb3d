"""What the plots draw, read back from their artists."""

import html
import itertools
import re
import subprocess
import sys

import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image
from pymatgen.core import Element

import aiida_dospl as dospl
from aiida_dospl import InputError, datasets, plotting
from aiida_dospl.model import Validation, score
from aiida_dospl.plotting import style
from aiida_dospl.plotting.graph import plot_trace
from aiida_dospl.plotting.pages import _summary, report
from tests.fixtures.spectra import ENERGIES, band, made_up

TERNARY = ["Cu", "Ni", "Pd", "CuNi", "CuPd", "NiPd", "Cu2NiPd", "CuNi2Pd", "CuNiPd2"]


@pytest.fixture(scope="module")
def paper(cu_ni):
    return dospl.fit(cu_ni, method="paper")


@pytest.fixture(scope="module")
def binary():
    return dospl.fit([made_up(formula) for formula in ("Cu", "Cu3Ni", "CuNi", "CuNi3", "Ni")], prior=None)


@pytest.fixture(scope="module")
def ternary():
    return dospl.fit([made_up(formula) for formula in TERNARY], prior=None)


def words(figure):
    return "\n".join(text.get_text() for text in figure.findobj(Text))


def labelled(figure, name):
    """The points on the first axes whose label starts with ``name``."""
    return np.concatenate([line.get_xydata() for line in figure.axes[0].lines if line.get_label().startswith(name)])


def legend_of(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts() if text.get_text() != "band centre"]


def trace_of(model, **changes):
    """What ``trace`` would return for a stored model."""
    node = {
        "pk": 0,
        "uuid": "0" * 32,
        "label": "M",
        "kind": "model",
        "superseded": False,
        "formula": None,
        "miller": None,
    }
    run = {"kind": "dos", "settings": {}, "sources": [], "calculation": None, "distance": None}
    runs = [
        node | run | spectrum.material.attributes | {"pk": pk, "label": spectrum.name, "name": spectrum.name}
        for pk, spectrum in enumerate(model.training.spectra, 1)
    ]
    trace = {"node": node, "model": node | {"settings": model.settings.as_dict(), "sigma": None}, "training": runs}
    empty = {"screen": None, "options": None, "references": [], "dependents": [], "dft_settings": {}, "versions": {}}
    return trace | empty | {"priors": [], "library": []} | changes


def test_a_prediction_is_mirrored_with_its_band_and_sigma(paper, cu6ni10):
    plain = paper.predict("Cu3Ni5")
    prediction = plain.replace(std=np.full_like(plain.values, 0.25))
    figure = plotting.plot_prediction(prediction, cu6ni10)
    (ax,) = figure.axes
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines[:2]], prediction.values * [[1], [-1]])
    heights = [part.get_paths()[0].vertices[:, 1] for part in ax.collections]
    assert heights[-2].max() == pytest.approx(prediction.values[0].max() + 0.25)
    assert heights[-1].min() == pytest.approx(-prediction.values[1].max() - 0.25)
    assert f"= {dospl.similarity(prediction, cu6ni10):.3f}" in words(figure)
    assert "(eV)" in ax.get_xlabel() and "(states/eV/atom/spin)" in ax.get_ylabel()
    assert "standard deviation" in words(figure)
    assert "standard deviation" not in words(plotting.plot_prediction(plain))


def test_curves_differ_without_colour():
    (ax,) = plotting.plot_spectra([made_up(formula) for formula in TERNARY[:8]]).axes
    assert len({str(line._unscaled_dash_pattern) for line in ax.lines[:16]}) == 8


def test_a_large_stack_is_drawn_as_its_range(binary):
    many = binary.predict_many(np.linspace([0, 1], [1, 0], 2000))
    figure = plotting.plot_spectra(many)
    assert len(figure.axes[0].lines) < 20 and "range of all 2,000" in words(figure)
    assert figure.axes[0].collections[0].get_paths()[0].vertices[:, 1].max() == many.values[:, 0].max()


@settings(max_examples=10)
@given(st.text(r"$\_^{}%<a", min_size=1, max_size=12))
def test_labels_are_never_mathematics(label):
    figure = plotting.plot_spectra([made_up("Cu", label=label), made_up("Ni", label=r"_$\frac$")])
    texts = figure.axes[0].get_legend().get_texts()[:2]
    assert [text._preprocess_math(text.get_text().strip()) for text in texts] == [(label, False), (r"_$\frac$", False)]


def test_other_spectra_have_no_spin_or_fermi_level():
    angles, names = np.linspace(40, 48, 81), {"axis_name": "angle $x^$", "axis_unit": "deg"}
    spectra = [dospl.Spectrum(angles, band(43 + x / 4, energies=angles), f"Cu{4 - x}Ni{x}", **names) for x in range(5)]
    model, paper = dospl.fit(spectra), dospl.fit(spectra, method="paper")
    figures = [
        plotting.plot_prediction(model.predict("CuNi2"), spectra[3]),
        plotting.plot_probability(paper, paper.predict("CuNi2")),
        plotting.plot_validation(dospl.validate(model)),
        plotting.plot_map(model),
        plotting.plot_components(paper),
    ]
    assert all(r"angle \$x^\$ (deg)" in words(figure) for figure in figures)
    for text in [*map(words, figures), words(plotting.plot_coefficients(model))]:
        assert not re.search(r"spin|eV|E_|DFT|band|n_d", text)
    assert figures[0].axes[0].get_ylim()[0] == 0


def test_the_probability_image_averages_to_the_curve(paper):
    prediction = paper.predict("Cu3Ni5")
    meshes = plotting.plot_probability(paper, prediction).axes[0].collections
    for mesh, curve in zip(meshes, prediction.values * [[1], [-1]], strict=True):
        edges = mesh.get_coordinates()[:, 0, 1]
        np.testing.assert_allclose((edges[1:] + edges[:-1]) / 2 @ mesh.get_array().filled(0), curve, atol=1e-9)


def test_the_map_runs_between_its_ends(binary, ternary):
    (ax,) = plotting.plot_map(binary, ("Cu3Ni", "Ni")).axes
    assert ax.get_ylim() == (0.25, 1) and ax.get_ylabel() == "atomic fraction of Ni in Cu-Ni"
    np.testing.assert_allclose(ax.collections[0].get_array()[-1], binary.predict("Ni").values.sum(axis=0), atol=1e-9)
    marks = labelled(plotting.plot_map(ternary, ("CuNi", "Pd")), "training")
    np.testing.assert_allclose(marks[:, 1], [0, 0.5, 1])


def test_components_and_coefficients(paper, binary):
    bars = plotting.plot_components(paper).axes[1].containers
    assert [sum(bar.get_height() for bar in spin) for spin in bars] == pytest.approx([100, 100])
    figure = plotting.plot_coefficients(paper)
    assert len(figure.axes) == 4 and "CN" not in words(figure)  # it is 12 throughout
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xdata(), [1, 0.95, 0.9, 0.85, 0.8])
    assert len(plotting.plot_components(binary).axes) == 2 and len(plotting.plot_coefficients(binary).axes) == 1


def test_the_triangle_puts_each_error_at_its_composition(ternary):
    validation, reference = dospl.validate(ternary), made_up("CuNiPd")
    test = score(ternary.predict("CuNiPd"), reference, ternary)
    drawn = {dots.get_label(): dots for dots in plotting.plot_ternary(validation, [test]).axes[0].collections}
    inner, star = drawn["left out and predicted"], drawn["test"]
    assert inner.get_clim() == star.get_clim() == (0, max(inner.get_array().max(), star.get_array().max()))
    row = next(row for row in validation.rows if row["fractions"] == {"Ni": 0.5, "Pd": 0.5})
    (index,) = np.flatnonzero(np.isclose(inner.get_offsets(), [0.75, 3**0.5 / 4]).all(axis=1))
    assert inner.get_array()[index] == pytest.approx(100 * (1 - row["sigma"]))
    np.testing.assert_allclose(star.get_offsets(), [[0.5, 3**0.5 / 6]], atol=1e-5)


def test_validation_and_scan(paper, cu_ni):
    validation = dospl.validate(paper)
    figure = plotting.plot_validation(validation)
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    drawn = {names[int(y)]: x for x, y in labelled(figure, "interpolated")}
    assert drawn == {style.typeset(row["name"]): row["sigma"] for row in validation.rows if not row["end_member"]}
    scan = dospl.scan(cu_ni, paper, components=[2, 1], grids=[20, 40])
    components, grids = plotting.plot_scan(scan).axes
    assert components.lines[0].get_xydata().tolist() == [[1, scan.rows[1]["sigma"]], [2, scan.rows[0]["sigma"]]]
    assert list(grids.lines[0].get_xdata()) == [20, 40]


def test_screens(binary, ternary):
    line = dospl.screen(binary, target=-1.2)
    assert labelled(plotting.plot_screen(line), "best").tolist() == [[line.fractions[0, 1], line.values[0]]]
    area = dospl.screen(ternary, target=-1.2, step=0.05)
    _, nickel, palladium = area.fractions[0]
    best = labelled(plotting.plot_screen(area), "best")
    np.testing.assert_allclose(best, [[nickel + palladium / 2, palladium * 3**0.5 / 2]])
    thin = dospl.screen(ternary, target=-9, step=0.1, at_least={"Pd": 0.2}, at_most={"Pd": 0.2})
    assert "not reached" in words(plotting.plot_screen(thin))
    four = dospl.fit([made_up(formula) for formula in ("Cu", "Ni", "Pd", "Fe", "CuNiPdFe")], prior=None)
    assert "The best 15 of 29" in words(plotting.plot_screen(dospl.screen(four, target=-1.5, step=0.25)))


def test_own_axes_are_used_and_no_setting_changes(paper, tmp_path):
    before, figure = dict(mpl.rcParams), Figure()
    left, *right = figure.subplots(1, 3)
    assert plotting.plot_model(paper, ax=left) is plotting.plot_components(paper, right) is figure
    assert all(ax.has_data() for ax in figure.axes)
    for name, start in ("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF"):
        plotting.save_figure(figure, tmp_path / name, dpi=30)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert b"/Type3" not in (tmp_path / "a.pdf").read_bytes()
    assert len(Image.open(tmp_path / "a.PNG").convert("L").getcolors()) > 50
    assert dict(mpl.rcParams) == before
    with pytest.raises(InputError, match="exists"):
        plotting.save_figure(figure, tmp_path / "a.svg")


def test_pyplot_is_not_imported():
    code = "import sys, aiida_dospl.plotting; sys.exit('matplotlib.pyplot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_refusals(paper, binary):
    two = dospl.fit([made_up("Cu"), made_up("Ni")], method="paper")
    for action, cause in [
        (lambda: plotting.plot_spectra([]), "nothing to plot"),
        (lambda: plotting.plot_spectra([made_up("Cu"), made_up("Ni")], names=["a"]), "1 names for 2 curves"),
        (lambda: plotting.plot_spectra(made_up("Cu"), window=(2, -2)), "lower end first"),
        (lambda: plotting.plot_map(dospl.pretrained()), "name the map's ends"),
        (lambda: plotting.plot_prediction(paper), "got a Model"),
        (lambda: plotting.plot_ternary(paper), "three elements"),
        (lambda: plotting.plot_map(paper, ("CuNi", "Cu2Ni2")), "two that differ"),
        (lambda: plotting.plot_probability(binary, binary.predict("CuNi")), "Only the paper's method"),
        (lambda: plotting.plot_probability(paper, two.predict("Cu")), "no coefficients"),
        (lambda: plotting.plot_validation(dospl.validate(two)), "too few"),
        (lambda: plotting.plot_components(paper, Figure().subplots()), "has 2 panels"),
        (lambda: plotting.save_figure(Figure(), "a.jpg"), "unknown format"),
    ]:
        with pytest.raises(InputError, match=cause):
            action()


def test_results_show_in_a_notebook(binary):
    dos = made_up("CuNi2", centre=-2, label="<b>$x$")
    assert "&lt;b&gt;$x$" in (page := dos._repr_html_()) and "<b>" not in page and "-2.000" in page
    for thing, expected in [
        (binary, "Model of Cu-Ni"),
        (binary.predict_many(np.linspace([0, 1], [1, 0], 50)), "the first 10 listed"),
        (dospl.validate(binary), "over 3 spectra"),
        (dospl.screen(binary, target=-9), "No candidate reaches"),
    ]:
        page = thing._repr_html_()
        assert expected in page and "<table>" in page and 'src="data:image/png' in page
    assert plotting.plot_spectra([dos])._repr_png_().startswith(b"\x89PNG")


def test_selected_atoms_are_named(cu6ni10):
    figure = plotting.plot_spectra([cu6ni10, cu6ni10.select("Ni"), cu6ni10.select(sites=[0, 3])])
    assert legend_of(figure) == ["Cu6Ni10", "Cu6Ni10, Ni atoms", "Cu6Ni10, atoms 0, 3"]


@pytest.mark.parametrize(
    "name", ["map", "model", "ternary", "components", "coefficients", "validation", "scan", "screen", "ranking"]
)
def test_an_object_of_the_wrong_type_is_refused(name):
    with pytest.raises(dospl.InputError, match="got a Dos"):
        getattr(plotting, f"plot_{name}")(made_up("Cu"))


def test_curves_of_one_name_are_told_apart(binary, paper):
    default, other = binary.predict("Ni").replace(std=None), paper.predict("Ni")
    for curves, names in [
        ([made_up("Ni"), other], ["Ni", "Ni, predicted"]),
        ([default, other], ["Ni, default method", "Ni, the paper's method"]),
        ([other.replace(label="A:Ni"), other.replace(label="B:Ni")], ["Ni, A:Ni", "Ni, B:Ni"]),
        ([made_up("Ni"), made_up("Ni", centre=-3)], ["Ni, curve 1", "Ni, curve 2"]),
    ]:
        assert legend_of(plotting.plot_spectra(curves)) == names
    beyond = other.replace(prediction=other.prediction | {"extrapolated": True})
    assert legend_of(plotting.plot_prediction(other, others=[beyond])) == ["Ni", "Ni (extrapolated)"]


def test_a_deep_band_is_shown_and_empty_energies_are_not():
    energies = np.linspace(-60, 30, 901)
    (ax,) = plotting.plot_spectra(dospl.Dos(energies, band(-15, energies=energies), "Ga")).axes
    # A Gaussian falls to 5% of its peak at 2.45 standard deviations, and the plot adds 1 eV.
    assert ax.get_xlim() == pytest.approx((-18.45, 5), abs=0.1)


def test_a_large_model_is_summarised():
    metals = [Element.from_Z(number).symbol for number in (*range(21, 31), *range(39, 49), 72, 73)]
    pairs = list(itertools.combinations(metals, 2))
    spectra = [made_up(a + b, centre=-1 - row / 100, label=f"run-{row}") for row, (a, b) in enumerate(pairs)]
    model, small = dospl.fit(spectra, method="paper"), dospl.validate(dospl.fit(spectra[:4], method="paper"))
    tested = {"mixing_sigma": 0.5, "band_centre": -2.0, "band_centre_error": 0.1, "end_member": False}
    rows = [tested | {"name": f"run-{row}", "sigma": 1 - row / 1000} for row in range(len(pairs))]
    validation = Validation(small.summary | {"elements": metals}, rows, small.axis, small.predicted, small.reference)
    page = report(model, trace_of(model), validation)
    assert re.findall(r"run-(\d+)", page) == [str(row) for row in range(230, 210, -1)]
    assert ">231</td>" in page and "sources of the 231 spectra" in page
    assert [ax.get_xlabel() for ax in plotting.plot_coefficients(model).axes] == ["d occupation $n_d$"] * 2


def test_the_methods_paragraph_states_what_was_used(binary):
    screen = dospl.screen(binary, target=-1.2, step=0.1, at_least={"Ni": 0.2})
    settings = {"code": "qe", "functional": "<b>{PBE}", "smearing_width": 0.1, "kpoints": [4, 4, 1]}
    page = report(binary, trace_of(binary, dft_settings=settings), screen=screen)
    assert "<b>" not in page and "it has not been cross-validated" in page
    for sentence in (
        "of 5 Cu-Ni systems, computed with Quantum ESPRESSO, using the <b>{PBE} functional, a smearing of 0.1 eV and "
        "a k-point mesh of 4, 4, 1. Each curve was averaged over 100 bins from -10 to 5 eV about the Fermi level",
        " 9 candidates, with atomic fractions of at least 0.2 Ni, were ranked by band centre nearest -1.2 eV.",
    ):
        assert sentence in html.unescape(page)


def test_a_reference_that_was_trained_on_has_one_box(binary):
    trace = trace_of(binary)
    trace |= {"node": trace["node"] | {"pk": 99, "kind": "score"}, "references": trace["training"][:1]}
    figure = plot_trace(trace)
    assert len(re.findall(r"pk 1$", words(figure), re.MULTILINE)) == 1
    assert len(figure.axes[0].lines) == 5 + 5 + 2  # arrows to the spectra, to the model and to the score


def test_a_non_magnet_is_one_curve_with_its_band_centre():
    dos = dospl.Dos(ENERGIES, 2 * band(-2), "Pt")
    figure = plotting.plot_spectra(dos, window=(-1, 2))
    (ax,) = figure.axes
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 2 * band(-2))
    assert "spin" not in words(figure) and ax.get_ylim() == pytest.approx(
        (0, 1.1 * 2 * band(-2, energies=-1)), rel=0.06
    )
    np.testing.assert_allclose(labelled(plotting.plot_spectra(dos), "band centre"), [[-2, 0]], atol=1e-4)
    assert "minority spin" in words(plotting.plot_spectra([dos, made_up("Ni")]))
    assert legend_of(plotting.plot_spectra([dos, made_up("Pt", channel="p")])) == ["Pt, d", "Pt, p"]


def test_sites_are_drawn_as_their_table_has_them():
    dos = datasets.load("Cu3Pt_211")
    table = dos.site_table()
    surface = table[table.kind != "bulk"]
    above = plotting.plot_structure(dos, "Band center").axes[0].collections[0]
    shares = (table.band_centre - table.band_centre.min()) / np.ptp(table.band_centre)
    highest = mpl.colormaps["viridis"](shares[table.z > table.z.max() - 0.01])
    assert tuple(above.get_facecolors()[-1]) in map(tuple, highest)
    assert {*map(tuple, above.get_facecolors())} == {*map(tuple, mpl.colormaps["viridis"](shares))}
    counts = [steps.get_data().values.sum() for steps in plotting.plot_histogram(dos).axes[0].patches]
    assert counts == surface.groupby("element").size().tolist()
    figure = plotting.plot_parts(dos, "site")
    steps = dos.site_values[table.kind == "step"].mean(axis=0).sum(axis=0)
    np.testing.assert_allclose(labelled(figure, "step")[:, 1], steps)
    with pytest.raises(InputError, match="use band_width"):
        plotting.plot_structure(dos, "bandwidth")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_measured_valence_band_is_scaled_on_either_axis(sign):
    dos = dospl.Dos(ENERGIES, band(-5), "Ag")
    measured = dospl.Spectrum(axis := np.linspace(-12, 12, 241), 700 * band(5 * sign, energies=axis), "Ag")
    (ax,) = plotting.plot_valence_band(dos, 0, measured).axes
    outline = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(outline[outline[:, 1].argmax()], [5, band(-5).max()], rtol=0.01)
    assert ax.xaxis_inverted()


def test_a_report_quotes_the_error_of_what_was_ranked(paper, cu_ni):
    validation = dospl.validate(paper)
    validation.summary.update(sigma=0.911, formula_sigma=0.822)
    for systems, quoted in (None, "0.822"), ([dos.system for dos in cu_ni[:2]], "0.911"):
        summary = _summary(paper, validation.summary, dospl.screen(paper, systems, target=-2))
        assert f"is {quoted}, where" in " ".join(summary)
