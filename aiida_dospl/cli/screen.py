"""Ranking candidates: ``screen``."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from aiida_dospl.cli import convert, describe, emit, lookup, options, orm, plotting, store
from aiida_dospl.cli.data import export_command
from aiida_dospl.errors import InputError

_SPECTRA = options.complete_label("dos", "spectrum")


@options.ReadBy
def _writable_folder(name: str) -> Path:
    folder = Path(name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot make the folder {name}, as {nearest} is no writable folder: give another.")
    return Path(name)


@click.command("screen")
@click.argument("model", type=options.NodeType("model", "screen", store=False))
@click.argument("candidates", nargs=-1, metavar="[CANDIDATE]...", **options.SYSTEMS)
@click.option("--target", metavar="[VALUE|highest|lowest]", help="The descriptor's value to come near.")
@click.option("--by", metavar="FIGURE", help="One of those above.  [default: band_centre; with --like, sigma]")
@click.option("--like", metavar="NODE", shell_complete=_SPECTRA, help="A reference DOS.")
@click.option("--elements", multiple=True, metavar="SYMBOLS", help="The grid's, as Cu,Ni,Pt.  [default: the runs']")
@options.FRACTION_LIMITS
@click.option("--step", type=float, help="The grid's, in atomic fraction.  [default: 0.01, up to a ternary]")
@click.option("--group", type=options.existing_group, metavar="LABEL", help="Screen this group's structures.")
@click.option("--miller", "millers", multiple=True, metavar="HKL", help="The surfaces, as 111,100,211.")
@options.PREDICT_OPTIONS
@click.option("--tolerance", type=float, help="How near counts as reaching the target.  [default: 0.02]")
@click.option("--checks", type=int, help="Candidates to propose for DFT.  [default: 3]")
@options.WAIVE
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="Candidates to show.")
@click.option("--predict", type=options.whole_numbers, default="", metavar="RANKS", help="Store these curves, as 1,2.")
@click.option("--export", type=options.EXPORT_FILE, help="Write all candidates, as .csv or .npz.")
@click.option("--plot", type=options.PLOT_FILE, help="Draw them, as .png, .svg or .pdf.")
@click.option("--structures", type=_writable_folder, metavar="DIR", help="Write those for DFT as POSCAR files.")
@click.option("--atoms", type=click.IntRange(2, 1000), help="In each of those bulk cells.  [default: as `structures`]")
@options.OVERWRITE
@options.JSON
def screen_command(model: Any, top: int, predict: list[int], overwrite: bool, as_json: bool, **request: Any) -> None:
    """Rank compositions, surfaces or structures.

    The candidates are a grid of compositions, unless you give formulas, structure files, folders of them, or a group.
    They are ranked by likeness to a reference, or by a FIGURE: band_centre, band_width, skewness, filling, upper_edge,
    at_fermi or moment. With an earlier screen in place of MODEL, that is shown, written or predicted from.

    \b
    screen pretrained --elements Ag,Pd,Pt --target -2.0 --export all.csv
    screen CuNiPt --like Pt --at-most Pt=0.4 --structures next
    screen CuNiPt:screen-1 --predict 1
    """
    export, plot, folder, atoms = (request.pop(name) for name in ("export", "plot", "structures", "atoms"))
    if atoms and folder is None:
        raise InputError(f"--atoms {atoms} is the size of the cells that --structures writes: give both, or neither.")
    request["elements"] = options.split_elements(request["elements"])
    asked = {name: value for name, value in request.items() if value or type(value) in (int, float, str)}
    if lookup.kind_of(model) == "model":
        node = _run(model, predict, **asked)
    elif asked:
        raise InputError(f"{lookup.name_of(model)} is a finished screen: give a model, to screen with other options.")
    else:
        node = model
    found = convert.from_node(node)
    curves = [describe.describe(curve) for curve in store.store_candidates(node, predict)]
    facts, lines = describe.describe(node, best=found.best(top), predictions=[curve for curve, _ in curves])
    lines += [line for _, text in curves for line in ("", *text)]
    if folder:
        facts["structures"], told = _write_structures(lookup.parent(node, "model"), found, folder, atoms, overwrite)
        lines += ["", *told]
    if export:
        click.get_current_context().invoke(export_command, node=node, file=export, overwrite=overwrite)
    if plot:
        plotting.save_figure(plotting.plot_screen(found), plot, overwrite)
    emit(facts, lines, as_json)


def _run(model: Any, ranks: list[int], candidates: Any = (), group: Any = None, like: Any = None, **rest: Any) -> Any:
    """The screen of the candidates, or of a group's structures, or else of a grid."""
    names, systems = [name for name, _ in candidates], [system for _, system in candidates] or None
    if group is not None:
        if candidates:
            raise InputError(f"There are candidates, such as {names[0]}, and a --group: give one or the other.")
        systems = lookup.oldest_first(group.nodes)
        if others := [lookup.name_of(node) for node in systems if not isinstance(node, orm.StructureData)]:
            raise InputError(f"The group {group.label} holds {others[0]}: give a group of StructureData alone.")
    return store.store_screen(model, systems, names, None if like is None else _reference(like, model), ranks, **rest)


def _reference(name: str, model: Any) -> Any:
    """A spectrum or a prediction. A label that several nodes have means the one that the model was trained on."""
    try:
        return lookup.find_node(name, *lookup.SPECTRA, "prediction")
    except InputError:
        if os.path.exists(name):  # noqa: PTH110
            raise InputError(f"{name} is a file or folder: `import` it, and give its label to --like.") from None
        runs = lookup.training_spectra(model) if model.is_stored else []
        if len(trained := [node for node in runs if node.label == name]) != 1:
            raise
        return trained[0]


def _write_structures(model: Any, found: Any, folder: Path, atoms: int | None, overwrite: bool) -> tuple[list, list]:
    """Write the candidates that DFT should check, built like a campaign's own. Returns the files and a report."""
    from aiida_dospl.model.screening.followup import structures_to_check
    from aiida_dospl.nodes.campaign import design_of
    from aiida_dospl.structures.build import write_poscars
    from aiida_dospl.structures.design import Design

    if not found.to_check():
        return [], [f"Wrote nothing to {folder}: no candidate is left to check."]
    design = design_of(model)
    fields = (design or {"elements": found.varied}) | options.given({"atoms": atoms})
    paths = write_poscars(structures_to_check(found, Design(**fields)), folder, overwrite)
    extend = "" if model.label == lookup.PRETRAINED else f" --extend {model.pk}"  # Any new model starts from that one.
    launch = f"launch{extend} --add {shlex.quote(str(folder))}{'' if design else ' --code CODE'}"
    advice = [f"To compute and learn from them: {launch}"] if "band_centre" in found.figures else []
    return paths, ["Wrote " + ", ".join(map(str, paths)), *advice]
