"""Making and using a model: ``train``, ``validate``, ``predict`` and ``score``."""

from pathlib import Path
from typing import Any

import click

from aiida_dospl.cli import convert, describe, emit, lookup, options, plotting, store
from aiida_dospl.cli.data import export_command, site_tables, write_site_tables
from aiida_dospl.errors import InputError

STACK_FROM = 10


@click.command("train")
@click.argument("group", type=options.existing_group)
@click.option("--label", help="The model's name.  [default: the group's]")
@click.option("--exclude", multiple=True, metavar="NODE|FORMULA", help="Leave out a node, or all of a composition.")
@click.option("--prior", metavar="[MODEL|none]", help="The model to start from.  [default: pretrained]")
@options.FIT_SETTINGS
@options.FOLDS
@options.REPLACE
@options.JSON
def train_command(group: Any, label: str | None, exclude: list[str], as_json: bool, **settings: Any) -> None:
    """Train a model on a group of spectra, and cross-validate it.

    It starts from the pretrained model where that applies, and then one run is enough.
    The same training again returns the model that exists.
    """
    from aiida_dospl.workflows.train import train_model

    spectra = lookup.group_spectra(group, exclude)
    settings = options.given(settings)
    if (prior := settings.get("prior", lookup.PRETRAINED)) != lookup.PRETRAINED:
        settings["prior"] = None if prior.lower() == "none" else lookup.find_node(prior, "model")
    model, is_new = train_model(spectra, group.label if label is None else label, **settings)
    facts, lines = describe.describe(model, new=is_new)
    emit(facts, lines if is_new else ["This model was trained before.", *lines], as_json)


@click.command("validate")
@click.argument("model", type=options.NodeType("model", store=False))
@options.FOLDS
@click.option("--components", metavar="N,N", type=options.whole_numbers, help="Scan these numbers of components.")
@click.option("--grids", metavar="N,N", type=options.whole_numbers, help="Scan these numbers of bins and levels.")
@options.JSON
def validate_command(model: Any, as_json: bool, **choices: Any) -> None:
    """Cross-validate a model, leaving out whole compositions.

    With --components or --grids, cross-validate with each of those instead.
    """
    emit(*describe.describe(store.store_validation(model, **options.given(choices))), as_json)


@click.command("predict")
@click.argument("model", type=options.NodeType("model", store=False))
@click.argument("named", nargs=-1, required=True, metavar="SYSTEM...", **options.SYSTEMS)
@options.MILLER
@options.PREDICT_OPTIONS
@click.option("--plot", type=options.PLOT_FILE, help="Draw the curves, as .png, .svg or .pdf.")
@click.option("--export", type=options.EXPORT_FILE, help="Write the curves, as .csv or .npz.")
@options.SITE_TABLES
@options.OVERWRITE
@options.JSON
def predict_command(
    model: Any, named: list[Any], plot: Path | None, export: Path | None, overwrite: bool, as_json: bool, **choices: Any
) -> None:
    """Predict the curves of formulas or structures.

    MODEL is one of yours, or `pretrained`, which needs no DFT. A SYSTEM is a formula, a structure file, a folder of
    them, or the pk of a StructureData. Each gets a node of its own; ten or more, or several that are exported to one
    file, are stacked in one. The tables of sites are those of a structure or, for a formula with --miller, of the
    surfaces of some random slabs.
    """
    names, systems = zip(*named, strict=True)
    paths = options.given({kind: choices.pop(kind) for kind in ("site_table", "adsorption_sites")})
    is_stack = len(systems) >= STACK_FROM or (export and len(systems) > 1)
    choices = options.given(choices)
    if paths:
        nodes = _with_sites(model, named, paths, overwrite, choices)
    elif is_stack:
        nodes = [store.store_stack(model, systems, names, **choices)]
    else:
        nodes = store.store_predictions(model, systems, names, **choices)
    if export:
        click.get_current_context().invoke(export_command, node=nodes[0], file=export, overwrite=overwrite)
    if plot:
        curves = convert.from_node(nodes[0]) if is_stack else [convert.from_node(node) for node in nodes]
        figure = plotting.plot_prediction(curves[0]) if len(curves) == 1 else plotting.plot_spectra(curves)
        plotting.save_figure(figure, plot, overwrite)
    facts, texts = zip(*map(describe.describe, nodes), strict=True)
    if len(nodes) > 1:
        for name, about, text in zip(names, facts, texts, strict=True):
            about["given_as"], text[0] = name, f"{name}: {text[0]}"
    emit(facts, (line for text in texts for line in text), as_json)


def _with_sites(model: Any, named: list[Any], paths: dict[str, Path], overwrite: bool, choices: Any) -> list[Any]:
    """Predict one system, and write the tables of its sites."""
    (name, system), *others = named
    if others:
        raise InputError(f"A table of sites is that of one system, and there are {len(named)}: predict one at a time.")
    if not isinstance(system, str):
        nodes = store.store_predictions(model, [system], [name], lambda dos: site_tables(dos, paths), **choices)
        write_site_tables(convert.from_node(nodes[0]), paths, overwrite)
        return nodes
    if any(path.suffix.lower() != ".csv" for path in paths.values()):
        raise InputError(f"The sites of {system} lie in several slabs, which no xyz file holds: write them as .csv.")
    whole, slabs = store.store_surface(model, system, **choices)
    write_site_tables([convert.from_node(slab) for slab in slabs], paths, overwrite)
    return [whole]


@click.command("score")
@click.argument("prediction", type=options.NodeType("prediction"))
@click.argument("reference", type=options.NodeType("dos", "spectrum"))
@options.WAIVE
@options.JSON
def score_command(prediction: Any, reference: Any, waive: list[str], as_json: bool) -> None:
    """Compare a prediction with a stored DFT result.

    Sigma is 1 less the relative l2 distance from the reference, on the prediction's grid and with its broadening.
    """
    emit(*describe.describe(store.store_score(prediction, reference, waive)), as_json)
