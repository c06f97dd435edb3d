"""Results as HTML: in a notebook, and as a report about a model, a screen or a structure's sites.

The templates escape every value in a page.
"""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure

from aiida_dospl.model import Model, Predictions, Scan, Score, Screen, Validation
from aiida_dospl.output import format_value, join_words
from aiida_dospl.plotting.compositions import goal_of, has_map, plot_map, plot_model, plot_screen, plot_ternary
from aiida_dospl.plotting.curves import atoms_of, method_of, plot_parts, plot_prediction, plot_spectra
from aiida_dospl.plotting.diagnostics import plot_components, plot_scan, plot_validation
from aiida_dospl.plotting.sites import plot_histogram, plot_structure
from aiida_dospl.plotting.style import SIGMA, heading, joined, to_bytes
from aiida_dospl.spectrum import Dos, Spectrum
from aiida_dospl.structures.lattices import format_miller
from aiida_dospl.structures.system import System

Row = dict[str, Any]
Table = Row | list[Row]  # values by their names, or rows whose keys head the columns
Blocks = Iterator[str | Table | tuple[Figure, str]]  # paragraphs, tables, and figures with their captions
MOST_LISTED = 200  # training spectra; more are summarised
MOST_SITES = 2500  # rows of a table of sites, which then take a megabyte
_CODES = {"vasp": "VASP", "gpaw": "GPAW"} | dict.fromkeys(["qe", "quantum espresso"], "Quantum ESPRESSO")


def to_html(thing: Spectrum | Model | Predictions | Score | Validation | Scan | Screen) -> str:
    """A result as a notebook shows it: a title, a small table and a plot."""
    table: Table
    figure: Figure | bool
    match thing:
        case Spectrum():
            title, table = f"{thing.value_name} of {thing.name}", of_spectrum(thing)
            figure = plot_prediction(thing) if thing.prediction else plot_spectra(thing)
        case Model():
            title, figure, count = f"Model of {thing.training.title}", plot_model(thing), len(thing.training)
            names = ", ".join(thing.training.spectrum(row).name if row < 10 else "…" for row in range(min(count, 11)))
            table = {"elements": thing.elements, "trained on": f"{count} spectra: {names}", **thing.settings.as_dict()}
        case Predictions():
            title = f"{len(thing):,} predictions" + (", the first 10 listed" if len(thing) > 10 else "")
            first, figure = [thing[row] for row in range(min(len(thing), 10))], plot_spectra(thing)
            table = [{"system": one.name} | _figures(one, ["band_centre", "band_width", "filling"]) for one in first]
        case Score():
            title, table, figure = "Score", thing.figures, plot_prediction(thing.prediction, thing.reference)
        case Validation():
            title = "Cross-validation"
            table = of_validation(thing)
            figure = has_sigma(thing) and plot_validation(thing)
        case Scan():
            title, table, figure = "Scan", thing.rows, has_sigma(thing) and plot_scan(thing)
        case Screen():
            title = f"{len(thing):,} candidates, by {thing.goal}"
            table, figure = [of_candidate(thing, row) for row in thing.best()], plot_screen(thing)
    return render("notebook.html", title=title, table=table, figure=figure, notes=getattr(thing, "notes", []))


def has_sigma(result: Validation | Scan) -> bool:
    """Whether any spectrum was tested, so that there is something to plot."""
    return any(row["sigma"] is not None for row in result.rows)


def number(value: float | None, error: float | None = None, unit: str = "") -> str:
    """With three decimals; empty if it is unknown."""
    if value is None or value != value:
        return ""
    return f"{value:z.3f}{'' if error is None else f' ± {error:.3f}'} {unit}".rstrip()


def grid(spectrum: Spectrum) -> str:
    """Such as ``100 bins from -10 to 5 eV``."""
    (low, high), kind = spectrum.span, "bins" if spectrum.binned else "points"
    return f"{len(spectrum.axis)} {kind} from {low:.4g} to {high:.4g} {spectrum.axis_unit}".rstrip()


def of_spectrum(spectrum: Spectrum) -> Row:
    """Its system, grid and descriptors."""
    limits = "{:g} to {:g} eV".format(*spectrum.limits) if isinstance(spectrum, Dos) else ""
    facts = {"predicted by": method_of(spectrum), "grid": grid(spectrum), "figures over": limits}
    return {"system": str(spectrum.material)} | facts | _figures(spectrum, spectrum.descriptors())


def _figures(of: Spectrum | Row, names: Iterable[str]) -> Row:
    """The named descriptors of a curve or a candidate, with their error bars, and whether it is extrapolated."""
    known = of.descriptors() | (of.prediction or {}) if isinstance(of, Spectrum) else of
    figures = {heading(name): number(known.get(name), known.get(f"{name}_std")) for name in names}
    return figures | {"note": "extrapolated" if known.get("extrapolated") else ""}


def of_validation(validation: Validation) -> Row:
    """Its summary."""
    summary = validation.summary
    mean = f"{number(summary['sigma'])} over {summary['tested']} spectra, in {summary['folds']} folds"
    return {
        f"mean {SIGMA}": mean if summary["tested"] else "unknown: no spectrum lies between the others",
        f"worst {SIGMA}": number(summary["worst_sigma"]),
        f"{SIGMA} of plain mixing": number(summary["mixing_sigma"]),
        f"{SIGMA} between replicates": number(summary["noise_floor"]),
        f"{SIGMA} of end members": number(summary["end_member_sigma"]),
        "mean error in the band centre": number(summary["band_centre_error"], unit="eV"),
        "the same, of single atoms": number(summary.get("atom_centre_error"), unit="eV"),
        "the same, of the surface atoms together": number(summary.get("surface_centre_error"), unit="eV"),
        "the same, from the formula alone": number(summary.get("formula_centre_error"), unit="eV"),
        f"{SIGMA} from the formula alone": number(summary.get("formula_sigma")),
        "values within the 95% band": None if summary["coverage"] is None else f"{summary['coverage']:.0%}",
        "untested spectra": summary["untested"] or None,
    }


def of_candidate(screen: Screen, row: Row) -> Row:
    """One of ``screen.best()`` or ``screen.to_check()``, with its ranked figure and its band centre."""
    names = {"candidate": row["name"], "formula": "" if row["name"].startswith(row["formula"]) else row["formula"]}
    return {"rank": row["rank"]} | names | _figures(row, [screen.by, "band_centre"])


def _cells(table: Table) -> tuple[list[str], list[list[str]]]:
    """A table's header and rows as text, without the values or columns that are empty."""
    if isinstance(table, dict):
        return [], [[key.replace("_", " "), text] for key in table if (text := format_value(table[key], ", "))]
    header = [key for key in table[0] if any(format_value(row[key]) for row in table)]
    return header, [[format_value(row[key], ", ") for key in header] for row in table]


def _image(figure: Figure, dpi: int, sharpness: float) -> Row:
    """The attributes of the figure's ``img``; it is shown at ``dpi``, with ``sharpness`` times the pixels."""
    data = to_bytes(figure, dpi=round(dpi * sharpness))
    pixels = int.from_bytes(data[16:20])  # the first field of a PNG's header
    return {"src": f"data:image/png;base64,{base64.b64encode(data).decode()}", "width": round(pixels / sharpness)}


def render(template: str, **values: Any) -> str:
    """One of ``templates/``, filled in."""
    loader, escape = jinja2.PackageLoader("aiida_dospl.plotting"), jinja2.select_autoescape()
    templates = jinja2.Environment(loader=loader, autoescape=escape, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters.update(cells=_cells, image=_image, join_words=join_words)
    return templates.get_template(template).render(**values)


def report(
    model: Model,
    origin: Row,
    validation: Validation | None = None,
    tests: Sequence[Score] = (),
    screen: Screen | None = None,
) -> str:
    """The page. It names no computer, account or path of the profile.

    :param origin: the trace of the model's node, or of the screen's.
    :param tests: scores against spectra that were not trained on.
    """
    errors = validation.summary if validation and validation.summary["tested"] else None
    why = "no training spectrum lies between the others" if validation else "it has not been cross-validated"
    warnings = {
        f"The model's error is unknown: {why}.": not (errors or _is_calibrated(model)),
        screen.notes[0] if screen and screen.notes else "": screen and screen.reached is False,
    }
    sections = {
        "Candidates": screen and _candidates(screen),
        "Validation": not _is_calibrated(model) and _validation(validation, tests),
        "Independent tests": tests and _tests(tests),
        "Training set": _training(model, origin),
        "Model": _model(model),
        "Methods": [_methods(model, origin, errors, screen)],
    }
    return _page("Screen" if screen else "Model", origin, _summary(model, errors, screen), sections, warnings)


def structure_report(dos: Dos, origin: Row, model: Model | None = None, validation: Validation | None = None) -> str:
    """The page of a structure's sites, from a DFT run or from a prediction with its ``model``."""
    table, is_bulk = dos.site_table(), dos.material.shape == "bulk"
    errors = validation.summary if validation and validation.summary["tested"] else None
    centre = f"{dos.channel}-band centre"
    summary = [
        f"The {'predicted' if dos.prediction else 'computed'} {dos.value_name} of each atom in {dos.material}.",
        f"Their {centre}s span {table.band_centre.min():.2f} to {table.band_centre.max():.2f} eV.",
        *dos.notes,
    ]
    atoms = "atoms" if is_bulk else "surface atoms"
    sections: Row = {
        "Structure": [
            (plot_structure(dos), f"The atoms, coloured by their {centre}."),
            (plot_histogram(dos), f"The {centre}s of the {atoms}."),
        ],
        "Curves": [
            (plot_parts(dos), "The mean curve of each element's atoms."),
            *([] if is_bulk else [(plot_parts(dos, "site"), "The mean curve of each kind of site.")]),
            of_spectrum(dos),
        ],
        "Atoms": _site_tables(table, ["element", "kind"]),
        "Adsorption sites": not is_bulk and _site_tables(dos.adsorption_sites(), ["kind", "elements"]),
        "Methods": model and [_methods(model, origin, errors, None), *_accuracy(model, errors, dos.material)],
    }
    return _page("Sites of", origin, summary, sections, {})


def _page(title: str, origin: Row, summary: Iterable[str], sections: Row, warnings: Row) -> str:
    if (model := origin["model"]) and model["superseded"]:
        warnings = {f"The model {model['label']} is superseded: a later one took its label.": True} | warnings
    return render(
        "report.html",
        title=f"{title} {origin['node']['label'] or origin['node']['uuid'][:8]}",
        summary=" ".join(summary),
        warnings=[text for text, applies in warnings.items() if applies],
        sections={name: blocks for name, blocks in (sections | {"Provenance": _provenance(origin)}).items() if blocks},
        codes=join_words(sorted({_CODES[code] for code in origin["versions"] if code in _CODES})),
    )


def _site_tables(table: Any, by: list[str]) -> Blocks:
    """The means over each group of like sites, and then every site."""

    def rows(part: Any) -> list[Row]:
        return [
            {heading(name): number(cell) if isinstance(cell, float) else cell for name, cell in row.items()}
            for row in part.to_dict("records")
        ]

    groups = table.groupby(by)
    means = groups[["generalised_coordination", "band_centre", "band_centre_std", "band_width", "filling"]].mean()
    yield f"The means by {join_words(by)}, and then each site."
    yield rows(groups.size().rename("sites").to_frame().join(means).reset_index())
    if len(table) > MOST_SITES:
        yield f"These are the first {MOST_SITES:,} of {len(table):,}; the CSV file of the table has them all."
    first = [table.columns[0], *by, "band_centre", "band_centre_std"]  # A narrow page hides the last columns.
    yield rows(table.head(MOST_SITES)[list(dict.fromkeys([*first, *table]))])


def _summary(model: Model, errors: Row | None, screen: Screen | None) -> Iterator[str]:
    if screen:
        best = screen.row(0)
        value = number(best["value"], best["error"], screen.unit)
        yield f"Of {len(screen):,} candidates ranked by {goal_of(screen)}, {best['name']} is first, at {value}."
    what = f"{model.training.spectrum(0).value_name} of {model.training.title}"
    yield f"The model predicts the {what} from {len(model.training)} spectra ({model.method.title})."
    if screen:
        yield from _accuracy(model, errors, screen.system(0), screen.options.sites == "surface")
    else:
        yield from _accuracy(model, errors)


def _accuracy(model: Model, errors: Row | None, like: System | None = None, surface: bool = False) -> Iterator[str]:
    """The cross-validated errors that apply to systems ``like`` this one, or to its ``surface`` atoms."""
    is_formula = like and not like.cell and any(system.cell for system in model.training.systems)
    if _is_calibrated(model):
        yield "The model's error bars are one standard deviation, learned from alloys that were left out of its fit."
    if errors:
        names = ("formula_sigma", "formula_centre_error")
        if not (is_quoted := is_formula and errors.get(names[0]) is not None):
            names = ("sigma", "band_centre_error")
        kind = "formulas" if is_quoted else "its training systems"
        yield f"For {kind}, its cross-validated similarity {SIGMA} is {errors[names[0]]:.3f}, where 1 is perfect."
        centres = {"a whole cell": names[1]}
        centres |= {"the surface atoms of a structure": "surface_centre_error"} if surface else {}
        centres |= {"a single atom": "atom_centre_error"} if like and like.cell else {}
        if known := [f"{errors[key]:.3f} eV for {of}" for of, key in centres.items() if errors.get(key) is not None]:
            yield f"The band centre is off by {join_words(known)}, on average."
        if is_formula and not is_quoted:
            yield "Those figures are for structures; a formula stands for any random arrangement, and is less exact."


def _is_calibrated(model: Model) -> bool:
    """Whether it is a band model of many elements, whose fit has left out alloys in place of a validation."""
    return model.training.is_library and model.bands.reason is None


def _candidates(screen: Screen) -> Blocks:
    yield plot_screen(screen), f"The candidates, ranked by {goal_of(screen)}. All figures are predictions."
    yield [of_candidate(screen, row) for row in screen.best()]
    yield joined(None if screen.errors is None else "Errors are one standard deviation.", *screen.notes, by=" ")
    if checks := screen.to_check():
        yield "DFT should check these next:" if "band_centre" in screen.figures else "Measure or compute these next:"
        yield [of_candidate(screen, row) for row in checks]


def _validation(validation: Validation | None, tests: Sequence[Score]) -> Blocks:
    if validation is None:
        yield "None is stored: run the command validate, and write the report again."
        return
    ends = "End members cannot be interpolated from the others, and count apart."
    yield f"Each training spectrum was predicted by a model that never saw its composition. {ends}"
    yield of_validation(validation)
    if has_sigma(validation):
        yield plot_validation(validation), "The left-out spectra, beside plain mixing of their neighbours."
        if len(validation.summary["elements"]) == 3:
            yield plot_ternary(validation, tests), "The error at each training composition, in percent."
    if len(rows := validation.rows) > MOST_LISTED:
        yield f"The worst 20 of the {len(rows):,} spectra:"
        rows = sorted(rows, key=lambda row: (row["sigma"] is None, row["sigma"]))[:20]
    yield [{"left out": row["name"]} | _errors(row) for row in rows]


def _errors(figures: Row) -> Row:
    """The columns that say how well one spectrum was predicted, from a validation's row or a score's figures."""
    names = {"sigma": SIGMA, "mixing_sigma": f"{SIGMA} of mixing", "formula_sigma": f"{SIGMA} of the formula"}
    names |= {"band_centre_error": "error in the band centre (eV)", "atom_centre_error": "of single atoms (eV)"}
    names |= {"surface_centre_error": "of the surface (eV)"}
    flags = [name.replace("_", " ") for name in ("end_member", "composition_in_training") if figures.get(name)]
    note = "untested" if figures["sigma"] is None else flags
    return {words: number(figures.get(key)) for key, words in names.items()} | {"note": note}


def _tests(tests: Sequence[Score]) -> Blocks:
    tests = sorted(tests, key=lambda test: test.figures["sigma"])
    yield "Predictions that were scored against spectra outside the training set, the worst first."
    named = {test: joined(str(test.prediction.material), atoms_of(test.prediction.selection)) for test in tests}
    yield [{"reference": test.reference.name, "predicted for": named[test]} | _errors(test.figures) for test in tests]
    for test in tests[:4]:
        yield plot_prediction(test.prediction, test.reference), f"The prediction over {test.reference.name}."


def _training(model: Model, origin: Row) -> Blocks:
    runs, shared = origin["training"] or origin["library"], origin["dft_settings"]
    kinds = [joined(r["lattice"], r["miller"] and format_miller(r["miller"]), r["shape"], by=" ") for r in runs]
    if len(runs) > MOST_LISTED:
        yield [{"kind": kind or "unknown", "spectra": count} for kind, count in Counter(kinds).most_common()]
    else:
        differing = sorted({name for run in runs for name in run["settings"]} - {*shared, "fermi_energy"})
        yield [
            {"spectrum": run["name"], "formula": run["formula"], "kind": kind, "atoms": run["atoms"]}
            | {name.replace("_", " "): run["settings"].get(name) for name in differing}
            for run, kind in zip(runs, kinds, strict=True)
        ]
    if shared:
        yield f"All runs share these settings{'; energies are in eV' if model.training.is_dos else ''}."
        yield shared
    if model.training.is_library:
        yield plot_model(model), "The pairs of elements that the training cells hold."
    else:
        yield plot_spectra(model.training.spectra), "The training spectra, on the model's grid."


def _model(model: Model) -> Blocks:
    yield model.settings.as_dict()
    if has_map(model):
        yield plot_map(model), "The prediction over the compositions."
    yield plot_components(model), "The principal components, and their shares of the variance."


def _provenance(origin: Row) -> Blocks:
    yield "A UUID names its node in any profile that imports the archive, where verify recomputes the model."
    uuids = {node["kind"]: node["uuid"] for node in (origin["node"], origin["model"]) if node}
    yield uuids | {f"prior {node['label']}": node["uuid"] for node in origin["priors"]} | origin["versions"]
    if origin["options"]:
        yield "The options that were given:"
        yield {name: value for name, value in origin["options"].items() if value is not False}
    runs = origin["training"] + [run | {"name": f"reference: {run['name']}"} for run in origin["references"]]
    if len(origin["training"]) > MOST_LISTED:
        yield f"The command trace, with --all, lists the sources of the {len(runs):,} spectra."
    elif runs:
        source = "calculation, or files with the start of their SHA-256"
        yield [{"spectrum": run["name"], "UUID": run["uuid"], source: _source(run)} for run in runs]


def _source(run: Row) -> str:
    if job := run["calculation"]:
        return f"{job['process']} {job['uuid']}"
    return "\n".join(f"{file['name']} {file['sha256'][:16]}" for file in run["sources"])


def _methods(model: Model, origin: Row, errors: Row | None, screen: Screen | None) -> str:
    """A paragraph for a paper. Its sentences are in ``templates/methods.txt``."""
    dft = {name: format_value(value, ", ") for name, value in origin["dft_settings"].items() if value}
    example, code = model.training.spectrum(0), dft.get("code", "")
    phrases = {
        "functional": "the {functional} functional",
        "cutoff": "a plane-wave cutoff of {cutoff} eV",
        "smearing_width": "{smearing} smearing of {smearing_width} eV",
        "potentials": "the potentials {potentials}",
        "hubbard_u": "Hubbard U in eV of {hubbard_u}",
        "kpoints": "a k-point mesh of {kpoints}",
    }
    bounds = {"at least": screen.options.at_least, "at most": screen.options.at_most} if screen else {}
    more = {
        "code": joined(_CODES.get(code, code), dft.get("code_version"), by=" "),
        "used": [phrase.format_map({"smearing": "a"} | dft) for name, phrase in phrases.items() if name in dft],
        "trace": origin,
        "elements": model.training.title,
        "grid": grid(example),
        "goal": screen and goal_of(screen),
        "limits": [f"{side} {x:.4g} {element}" for side, bound in bounds.items() for element, x in bound.items()],
    }
    text = render("methods.txt", model=model, example=example, errors=errors, screen=screen, **more)
    return " ".join(text.split())
