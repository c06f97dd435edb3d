"""A trace as a diagram: columns of boxes for the files, spectra, model and results. All lengths are in points.

Graphviz could lay them out, but needs the program ``dot``, which pip does not install.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch
from matplotlib.transforms import Bbox

from aiida_dospl.output import format_settings
from aiida_dospl.plotting import style
from aiida_dospl.structures.lattices import format_miller

Row = Mapping[str, Any]
MOST_BOXES, _NEAREST = 20, 3
_FONT, _LINE, _PAD, _GUTTER = 8, 10.5, 4, 38
_COLOURS = {"dos": "#dfeaf5", "spectrum": "#dfeaf5", "reference": "#dfeaf5", "model": "#fbe6d4"}


class _Box(NamedTuple):
    """Lines of text, the first in bold. An arrow comes from each box whose ``key`` is among the ``inputs``."""

    key: int | str
    colour: str
    lines: Sequence[str]
    inputs: Sequence[int | str] = ()


def plot_trace(trace: Row) -> Figure:
    """Draw what :func:`aiida_dospl.nodes.trace.trace` returns. The traced node has a heavy outline."""
    figure = style.Plot(dpi=72)  # so that a pixel is a point
    ax = figure.add_axes((0, 0, 1, 1))
    columns = {heading: boxes for heading, boxes in _columns(trace).items() if boxes}
    top, left = max(map(_height, columns.values())) / 2, 0.0
    places: dict[Any, Bbox] = {}
    for heading, boxes in columns.items():
        width = ax.text(left, top + _PAD, heading, size=_FONT, color=style.GREY).get_window_extent().width
        left += _draw_column(ax, boxes, left, width, places, trace["node"]["pk"]) + _GUTTER
    notes = {"DFT": format_settings(trace["dft_settings"]), "Versions": format_settings(trace["versions"])}
    footer = [line for name, text in notes.items() if text for line in textwrap.wrap(f"{name}: {text}", int(left / 5))]
    ax.text(0, -top - _PAD, "\n".join(style.plain(line, len(line)) for line in footer), size=_FONT, va="top")
    low, high, right = -top - _LINE * (len(footer) + 1), top + 2 * _LINE, left - _GUTTER + _PAD
    ax.set(xlim=(-_PAD, right), ylim=(low, high), frame_on=False, xticks=[], yticks=[])
    figure.set_size_inches((right + _PAD) / 72, (high - low) / 72)
    return figure


def _height(boxes: Sequence[_Box]) -> float:
    return sum(len(box.lines) * _LINE + 2 * _PAD for box in boxes)


def _draw_column(ax: Axes, boxes: list[_Box], left: float, width: float, places: dict[Any, Bbox], traced: int) -> float:
    """Stack the boxes about y = 0, add them to ``places``, and return their width, which is at least ``width``."""
    tops = [_height(boxes) / 2 - _height(boxes[:index]) for index in range(len(boxes))]
    for box, top in zip(boxes, tops, strict=True):
        for row, line in enumerate(box.lines):
            text = ax.text(left + _PAD, top - (row + 0.9) * _LINE, line, size=_FONT, weight="normal" if row else "bold")
            width = max(width, 1.04 * text.get_window_extent().width + 2 * _PAD)
    for box, top in zip(boxes, tops, strict=True):
        place = places[box.key] = Bbox([[left, top - _height([box]) + _PAD], [left + width, top]])
        outline = style.Look(ec="black", lw=1.6) if box.key == traced else style.Look(ec=style.GREY, lw=0.5)
        shape = place.min, place.width, place.height, "round,pad=0,rounding_size=3"
        ax.add_patch(FancyBboxPatch(*shape, facecolor=box.colour, **outline))
        for source in (places[key] for key in box.inputs):  # An arrow keeps its height until the last gutter.
            start, end = source.intervaly.mean(), place.intervaly.mean()
            x, y = [source.x1, left - _GUTTER + _PAD, left - 2.5 * _PAD, left - 2.5], [start, start, end, end]
            ax.plot(x, y, ">-", markevery=[3], markersize=3.5, color=style.GREY, linewidth=0.6, zorder=0.5)
    return width


def _columns(trace: Row) -> dict[str, list[_Box]]:
    """The boxes under each heading, from left to right."""
    node, model, screen, training = trace["node"], trace["model"], trace["screen"], trace["training"]
    references = [run if run["pk"] == node["pk"] else run | {"kind": "reference"} for run in trace["references"]]
    runs = {run["pk"]: run for run in training[:MOST_BOXES] + references}.values()  # a reference may be trained on
    spectra = "spectra, nearest first" if training and training[0]["distance"] is not None else "spectra"
    columns = {"files or calculations": [_source(run) for run in runs] + _rest(training)}
    columns[spectra] = [_node(run, [f"source of {run['pk']}"]) for run in runs] + _rest(training)
    inputs = [run["pk"] for run in runs]
    if model:
        sigma = "" if model["sigma"] is None else f"cross-validated sigma {model['sigma']:.3f}"
        settings = format_settings(model["settings"]).split("; ")
        start = [_node(prior, [], "prior") for prior in trace["priors"]]
        if cells := trace["library"]:
            lines = [f"library of {len(cells)} cells", *(style.plain(cell["label"]) for cell in cells[:_NEAREST])]
            start.append(_Box("library", _COLOURS["dos"], lines))
        columns[spectra] += start
        sources = [run["pk"] for run in training[:MOST_BOXES]] + [box.key for box in start]
        columns["model"] = [_node(model, sources, *settings, sigma)]
        inputs = [row["pk"] for row in (model, *references)]
    if screen:
        columns["screen"], inputs = [_node(screen, inputs, f"rank {screen['rank']}")], [screen["pk"]]
    if node["pk"] not in inputs:
        columns["traced"] = [_node(node, inputs)]
    models = [row for row in trace["dependents"] if row["kind"] == "model"]
    results = sorted((row for row in trace["dependents"] if row["kind"] != "model"), key=lambda row: row["model"] or 0)
    drawn = [row["pk"] for row in models[:MOST_BOXES]]
    boxes = [_node(row, [row["model"] if row["model"] in drawn else node["pk"]]) for row in results[:MOST_BOXES]]
    columns["models that depend on it"] = [_node(row, [node["pk"]]) for row in models[:MOST_BOXES]] + _rest(models)
    return columns | {"results that depend on it": boxes + _rest(results)}


def _source(run: Row) -> _Box:
    lines = ["given as arrays", "no file"]
    if job := run["calculation"]:
        lines = [f"{job['process']}, pk {job['pk']}", style.joined(job["code"], job["computer"], by="@")]
    elif run["sources"]:
        file, *others = run["sources"]
        lines = [f"{file['name']} and {len(others)} more" if others else file["name"], f"sha256 {file['sha256'][:12]}"]
    return _Box(f"source of {run['pk']}", "#f0f0f0", [style.plain(line) for line in lines])


def _node(row: Row, inputs: Sequence[int | str], *more: str) -> _Box:
    system = style.joined(row["formula"], row["miller"] and format_miller(row["miller"]), by="")
    remark = "superseded" if row["superseded"] else f"distance {row['distance']:.2f}" if row.get("distance") else ""
    details = style.joined((name := row.get("name", row["label"])) and row["kind"], system, f"pk {row['pk']}", remark)
    lines = [style.plain(name or row["kind"]), details, *(style.plain(line) for line in more if line)]
    return _Box(row["pk"], _COLOURS.get(row["kind"], "#e0f1e8"), lines, inputs)


def _rest(rows: Sequence[Row]) -> list[_Box]:
    return [_Box("", "white", [f"and {len(rows) - MOST_BOXES:,} more"])] if len(rows) > MOST_BOXES else []
