"""Figures and pages: ``plot`` and ``report``."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from aiida_dospl.cli import convert, lookup, options, plotting, store, with_profile
from aiida_dospl.errors import InputError
from aiida_dospl.output import check_writable, writing

_CURVES = ("dos", "spectrum", "prediction")
_PAGE_FILE = options.OutputFile(".html", ".htm")
_OF_SITES: dict[str, Callable[..., Any]] = {
    "structure": lambda dos, node, **given: plotting.plot_structure(dos, **given),
    "histogram": lambda dos, node, **given: plotting.plot_histogram(_with_sites(dos, node), **given),
    "valence": lambda dos, node, reference=None, **given: plotting.plot_valence_band(dos, measured=reference, **given),
}
_PLOTS: dict[str, dict[str, Callable[..., Any]]] = {
    "dos": {"curves": lambda dos, node, **given: _curves(dos, node, **given), **_OF_SITES},
    "spectrum": {"curves": lambda spectrum, node, **given: _curves(spectrum, node, **given)},
    "predictions": {"curves": lambda stack, node, **given: _together([node], **given)},
    "digitized": {"curves": lambda training, node, **given: _spectra(training.spectra, **given)},
    "prediction": {
        "curves": lambda prediction, node, **given: _curves(prediction, node, **given),
        "probability": lambda prediction, node: plotting.plot_probability(_input(node, "model"), prediction),
        **_OF_SITES,
    },
    "score": {
        "curves": lambda score, node, **given: _spectra([score.prediction], **{"reference": score.reference} | given),
        "probability": lambda score, node: plotting.plot_probability(_input(node, "model"), _input(node, "prediction")),
    },
    "model": {
        "map": lambda model, node, **given: plotting.plot_map(model, **given),
        "ternary": lambda model, node: plotting.plot_ternary(_latest(node, "validation") or model, _tests(node)),
        "curves": lambda model, node, **given: _spectra(model.training.spectra, **given),
        "components": lambda model, node: plotting.plot_components(model),
        "coefficients": lambda model, node: plotting.plot_coefficients(model),
        "validation": lambda model, node: plotting.plot_validation(_latest(node, "validation", "validate")),
        "scan": lambda model, node: plotting.plot_scan(_latest(node, "scan", "validate --components 1,2,3")),
    },
    "validation": {
        "validation": lambda validation, node: plotting.plot_validation(validation),
        "ternary": lambda validation, node: plotting.plot_ternary(validation),
    },
    "scan": {"scan": lambda scan, node: plotting.plot_scan(scan)},
    "screen": {
        "screen": lambda screen, node: plotting.plot_screen(screen),
        "ranking": lambda screen, node: plotting.plot_ranking(screen),
    },
}
"""For each kind of node its plots, the default one first. Each takes the node's object, the node and its options."""
KINDS = list(dict.fromkeys(kind for plots in _PLOTS.values() for kind in plots))
_OPTIONS = {
    "curves": {"reference", "by", "names", "window"},
    "map": {"between", "miller", "element", "window"},
    "structure": {"column"},
    "histogram": {"column", "by"},
    "valence": {"reference", "broadening", "window"},
}
"""What each plot takes. Without --kind, the options choose the first that takes them all."""
_FLAGS = {"names": "name", "window": "range"}


@click.command("plot")
@click.argument("labels", nargs=-1, metavar="NODE...", shell_complete=options.complete_label())
@click.option("-o", "--output", type=options.PLOT_FILE, help="A .png, .svg or .pdf file.  [default: plot-PK.png]")
@click.option("--kind", type=click.Choice(KINDS, case_sensitive=False), metavar="KIND", help="One of those above.")
@click.option("--reference", metavar="NODE", help="A spectrum to draw beneath the curves, with their sigma.")
@click.option("--group", type=options.existing_group, metavar="LABEL", help="Plot this group's spectra.")
@click.option("--by", type=str.lower, metavar="PART", help="A curve for each element, site, orbital or channel.")
@click.option("--column", metavar="NAME", help="Of the site table, to colour or count.  [default: band_centre]")
@click.option("--range", "window", nargs=2, type=float, metavar="LOW HIGH", help="The ends of the energy axis.")
@click.option("--name", "names", multiple=True, metavar="TEXT", help="A curve's name in the legend; one for each.")
@click.option("--title", metavar="TEXT", help="In place of the figure's own; '' for none.")
@click.option("--broadening", type=float, help="Of a valence band: a standard deviation in eV.  [default: 0.2]")
@click.option("--between", nargs=2, metavar="FORMULA FORMULA", help="The ends of a map.  [default: the furthest apart]")
@options.MILLER
@click.option("--element", metavar="SYMBOL", help="A map of this element's atoms alone.")
@click.option("--dpi", type=click.IntRange(20, 1200), default=300, show_default=True, help="Of a PNG file.")
@options.OVERWRITE
@with_profile
def plot_command(labels: list[str], output: Path | None, group: Any, dpi: int, overwrite: bool, **choices: Any) -> None:
    """Plot a node, or several spectra and predictions together.

    \b
    Node                  KIND; the first is the default
    DOS, prediction       curves, structure, histogram, valence
    spectrum, stack       curves
    prediction, score     curves, probability (the paper's method)
    model                 map (binary) or ternary, curves, components,
                          coefficients, validation, scan
    validation            validation, ternary
    scan                  scan
    screen                screen, ranking

    The histogram of a formula with a Miller index is over the surface atoms of its random alloy.
    """
    if len(labels) > 1 and labels[-1].lower().endswith(options.PLOT_FILE.suffixes):
        raise InputError(f"{labels[-1]} is no node: name the file with --output.")
    nodes = [lookup.find_node(label) for label in labels] + (lookup.group_spectra(group) if group else [])
    if not nodes:
        raise InputError("There is nothing to plot: name a node, or a group of spectra with --group.")
    if choices["kind"] in (None, "map", "ternary"):  # which predict
        nodes = list(map(_current, nodes))
    path = output or Path("-".join(filter(None, ["plot", str(nodes[0].pk), choices["kind"]])) + ".png")
    check_writable(path, overwrite)
    given = {name: value for name, value in choices.items() if value not in (None, ())}
    if "reference" in given:
        given["reference"] = convert.from_node(lookup.find_node(given["reference"], *_CURVES))
    title, figure = given.pop("title", None), _draw(nodes, **given)
    if title is not None:
        plotting.style.title(figure.axes[0], plotting.style.plain(title, longest=100))
    plotting.save_figure(figure, path, overwrite, dpi=dpi)
    click.echo(f"The plot is {path}")


def _draw(nodes: list[Any], kind: str | None = None, **given: Any) -> Any:
    """The figure of this ``kind``, or else the node's first that takes the ``given`` options."""
    node, own_kind = nodes[0], lookup.kind_of(nodes[0])
    thing, plots = convert.from_node(node), _PLOTS.get(str(own_kind), {})
    if own_kind == "model" and not (kind or given or nodes[1:]):
        return plots["ternary"](thing, node) if len(thing.training.elements) == 3 else plotting.plot_model(thing)
    fitting = [name for name in plots if given.keys() <= _OPTIONS.get(name, set())]
    kind = kind or ("curves" if nodes[1:] else next(iter([*fitting, *plots]), ""))
    if kind not in plots and not nodes[1:]:
        cure = f"{kind} plot: choose from {', '.join(plots)}" if plots else "plot: plot what was made from it"
        raise InputError(f"{lookup.name_of(node)} is a {own_kind}, which has no {cure}.")
    if extra := min(given.keys() - _OPTIONS.get(kind, set()), default=None):
        owners = " or ".join(name for name, taken in _OPTIONS.items() if extra in taken)
        raise InputError(f"--{_FLAGS.get(extra, extra)} belongs to the {owners} plot, not to {kind}: leave it out.")
    if not nodes[1:]:
        return plots[kind](thing, node, **given)
    if kind == "histogram":
        return plotting.plot_histogram([convert.from_node(each, "dos", "prediction") for each in nodes], **given)
    if kind != "curves":
        raise InputError(f"The {kind} plot shows one node: give one.")
    return _together(nodes, **given)


def _curves(curve: Any, node: Any, by: str | None = None, **given: Any) -> Any:
    """One curve, or its parts."""
    if by and "reference" not in given:
        return plotting.plot_parts(curve, by, curve.prediction and _input(node, "model"), **given)
    return _spectra([curve], by=by, **given)


def _spectra(curves: Any, reference: Any = None, by: str | None = None, **given: Any) -> Any:
    if by:
        raise InputError("--by splits one DOS or prediction: give one, and no --reference.")
    if reference or (len(curves) == 1 and curves[0].prediction):
        return plotting.plot_prediction(curves[0], reference, list(curves)[1:], **given)
    return plotting.plot_spectra(curves, **given)


def _together(nodes: list[Any], **given: Any) -> Any:
    """Several curves. One computed spectrum among predictions of its own composition is their reference."""
    things = [convert.from_node(node, *_CURVES, "predictions") for node in nodes]
    if len(things) == 1:
        return _spectra(things[0], **given)
    curves = [curve for thing in things for curve in (thing if isinstance(thing, Iterable) else [thing])]
    computed = [row for row, curve in enumerate(curves) if curve.prediction is None]
    if len(computed) == 1 and "reference" not in given and len({curve.material.composition for curve in curves}) == 1:
        given["reference"], names = curves.pop(row := computed[0]), list(given.get("names", ()))
        given["names"] = names[:row] + names[row + 1 :] + names[row : row + 1]
    return _spectra(curves, **given)


def _with_sites(dos: Any, node: Any) -> Any:
    """The DOS itself; or for the prediction of a formula, those of its random slabs, which are stored once."""
    if dos.material.cell or not dos.prediction:
        return dos
    model, formula, asked = (lookup.parent(node, name) for name in ("model", "system", "options"))
    _, slabs = store.store_surface(model, formula.value, **asked.get_dict())
    return [convert.from_node(slab) for slab in slabs]


@click.command("report")
@click.argument("node", type=options.NodeType("model", "screen", "prediction", "dos"))
@click.option("-o", "--output", type=_PAGE_FILE, help="An .html file.  [default: report-PK.html]")
@options.OVERWRITE
def report_command(node: Any, output: Path | None, overwrite: bool) -> None:
    """Write one HTML page about a model, a screen or a structure.

    That of a model or screen has the training set, validation, tests and plots; that of a structure's prediction or
    DFT run has the coloured structure and its tables of sites. Each has provenance, methods and what to cite.
    """
    from aiida_dospl.nodes.trace import trace
    from aiida_dospl.plotting.pages import report, structure_report

    node = _current(node)
    kind = lookup.kind_of(node)
    thing = convert.from_node(node)
    path = output or Path(f"report-{node.pk}.html")
    with writing(path, overwrite) as partial:
        if kind == "dos":
            page = structure_report(thing, trace(node))
        else:
            source = node if kind == "model" else lookup.parent(node, "model")
            model, validation, origin = convert.from_node(source), _latest(source, "validation"), trace(node)
            if not (origin["training"] or origin["library"]):
                raise InputError(f"{lookup.name_of(source)} has no provenance: train it in this profile.")
            if kind == "prediction":
                page = structure_report(thing, origin, model, validation)
            else:
                page = report(model, origin, validation, _tests(source), thing if kind == "screen" else None)
        partial.write_text(page, encoding="utf-8")
    click.echo(f"The report is {path}")


def _current(node: Any) -> Any:
    """The node itself; but for a model of an earlier method, its recorded refit."""
    from aiida_dospl.calculations.steps import current

    return current(node) if lookup.kind_of(node) == "model" else node


def _input(node: Any, label: str) -> Any:
    return convert.from_node(lookup.parent(node, label))


def _latest(model: Any, kind: str, command: str | None = None) -> Any:
    """A model's latest validation or scan. If it has none: None, or a refusal that names the ``command``."""
    if not (found := lookup.results_of(model, [kind])) and command:
        raise InputError(f"{lookup.name_of(model)} has no {kind} yet: run `{command}`.")
    return convert.from_node(found[-1]) if found else None


def _tests(model: Any) -> list[Any]:
    """The scores of a model's predictions against spectra of the same system that it was not trained on."""
    independent = {"attributes.same_system": True, "attributes.spectrum_in_training": False}
    return [convert.from_node(score) for score in lookup.results_of(model, ["score"], independent)]
