"""What varies with the composition: a model's map or triangle, and a screen's candidates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ase.data import atomic_numbers
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.spatial.distance import cdist

from aiida_dospl.errors import InputError
from aiida_dospl.model import Model, Score, Screen, Validation
from aiida_dospl.plotting import style
from aiida_dospl.plotting.curves import MOST_CURVES, Window, atoms_of, check_window, label_axes, plot_spectra
from aiida_dospl.spectrum import Dos
from aiida_dospl.structures.lattices import format_miller
from aiida_dospl.structures.system import System

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])  # of a triangle, in which a ternary is at fractions @ _CORNERS
_FRACTION = "atomic fraction of {1} in {0}-{1}"
_LEFT_OUT, _END_MEMBER = "left out and predicted", "end member, extrapolated"
_TARGET = style.Look(color="black", linewidth=1, linestyle="dashed", label="target")
_TRAINED = style.Look(color="black", markeredgecolor="white", clip_on=False, zorder=4, label="training composition")


def plot_model(model: Model, validation: Validation | None = None, ax: Axes | None = None) -> Figure:
    """A binary's map, a ternary's triangle, a library's pairs, or else its training spectra."""
    style.expect(model, Model)
    if model.training.is_library:
        return _plot_pairs(model, ax)
    if len(model.training.elements) == 3:
        return plot_ternary(validation or model, ax=ax)
    return plot_map(model, ax=ax) if has_map(model) else plot_spectra(model.training.spectra, ax)


def _plot_pairs(model: Model, ax: Axes | None) -> Figure:
    """How many training cells hold each pair of elements, and on the diagonal each element alone."""
    elements, (ax,) = sorted(model.elements, key=atomic_numbers.__getitem__), style.panels(ax, size=(6.4, 5.6))
    holds = (model.training.fractions[:, [model.elements.index(element) for element in elements]] > 0).astype(int)
    counts = holds.T @ holds
    np.fill_diagonal(counts, holds[holds.sum(axis=1) == 1].sum(axis=0))
    image = ax.imshow(np.ma.masked_equal(counts, 0), cmap=style.RAMP, vmin=1)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_ticks(range(len(elements)), elements, fontsize="x-small")
    ax.tick_params("x", rotation=90)
    style.colour_bar(ax, image, "cells with both elements; diagonal: the pure metal")
    return style.finish(ax, f"The {len(model.training):,} training cells")


def has_map(model: Model) -> bool:
    """Whether it is a binary of one shape and surface, so that one map shows all of it."""
    (shape, _), *others = {(system.assumed_shape, system.facet) for system in model.training.systems}
    is_binary = len(model.training.elements) == 2 and bool(np.ptp(model.training.fractions[:, 0]) > 1e-3)
    return is_binary and not others and shape != "particle"


def plot_map(
    model: Model, between: Sequence[str] | None = None, ax: Axes | None = None, window: Window = None, **options: Any
) -> Figure:
    """The predicted spectrum, summed over the spins, along a line of compositions.

    :param between: the two formulas at its ends; by default, the training compositions that lie furthest apart.
    :param window: the ends of the horizontal axis.
    :param options: those of :meth:`aiida_dospl.Model.predict`, such as ``miller``.
    """
    style.expect(model, Model)
    ends, steps = _ends(model, between), np.linspace(0, 1, 101)
    elements = sorted({*model.elements, *ends[0].fractions, *ends[1].fractions})
    start, end = (system.fractions_of(elements) for system in ends)
    trained = np.unique([system.fractions_of(elements) for system in model.training.systems], axis=0)[::-1]
    many = model.predict_many([ends[0].at(elements, start + step * (end - start)) for step in steps], **options)
    first = many[0]
    marks = np.clip((trained - start) @ (end - start) / ((end - start) ** 2).sum(), 0, 1)
    marks = marks[abs(start + np.outer(marks, end - start) - trained).max(axis=1) < 5e-3]  # those on the line
    label = f"position between\n{style.typeset(first.material.formula)} and {style.typeset(many[-1].material.formula)}"
    if len(present := np.flatnonzero(start + end)) == 2:  # a binary's axis is the fraction of its second element
        steps, marks = (np.interp(places, (0, 1), (start[present[1]], end[present[1]])) for places in (steps, marks))
        label = _FRACTION.format(*np.take(elements, present))
    (ax,) = style.panels(ax, size=(5.4, 3.6))
    mesh = ax.pcolormesh(many.axis, steps, many.values.sum(axis=1), cmap=style.RAMP, vmin=0, rasterized=True)
    label_axes(ax, first, "white")
    both_spins = f"{first.value_name}, both spins (states/eV/atom)"
    style.colour_bar(ax, mesh, both_spins if isinstance(first, Dos) else ax.get_ylabel())
    ax.set(ylabel=label, xlim=check_window(window, *first.span), ylim=(steps.min(), steps.max()))
    if len(marks):
        ax.plot(np.zeros_like(marks), marks, ">", markersize=9, transform=ax.get_yaxis_transform(), **_TRAINED)
    if isinstance(first, Dos):
        ax.plot(many.descriptors().band_centre, steps, "black", label="band centre", **style.HALO)
    surface = first.miller and format_miller(first.miller)
    return style.finish(ax, style.joined("Predicted", surface, atoms_of(first.selection)))


def _ends(model: Model, between: Sequence[str] | None) -> list[System]:
    """The formulas at the two ends of a map."""
    if between is None and model.training.is_library:
        raise InputError(f"The model has {len(model.elements)} metals: name the map's ends (--between, between=).")
    if between is None:
        trained = np.unique(model.training.fractions, axis=0)[::-1]
        rows = divmod(cdist(trained, trained).round(9).argmax(), len(trained))
        ends = [System({}).at(model.elements, trained[row]) for row in rows]
    elif isinstance(between, str) or len(between) != 2:
        raise InputError(f"between = {between!r} is not two formulas: give the ends of the line, such as Cu and Ni.")
    else:
        ends = [System.of(formula) for formula in between]
    if ends[0].composition == ends[1].composition:
        only = between[0] if between else model.training.systems[0].formula
        cure = "give two that differ" if between else "plot its training spectra instead"
        raise InputError(f"A map needs two compositions, and there is only {only}: {cure}.")
    return ends


def plot_ternary(trained: Model | Validation, scores: Sequence[Score] = (), ax: Axes | None = None) -> Figure:
    """The training compositions of three elements; those of a validation are shaded by their error, 1 - sigma.

    Spectra of one composition share a point, with their mean error.

    :param scores: tests against spectra that were not trained on, drawn as stars.
    """
    style.expect(trained, Model, Validation)
    elements = trained.training.elements if isinstance(trained, Model) else trained.summary["elements"]
    if len(elements) != 3:
        raise InputError(f"A triangle needs three elements, and the model has {', '.join(elements)}: plot its map.")
    errors: dict[str, Any] = defaultdict(lambda: defaultdict(list))  # in percent, by role and by composition
    for role, system, sigma in _spectra_of(trained, scores):
        errors[role][tuple(system.fractions_of(elements).round(6))].append(100 * (1 - sigma))
    (ax,) = style.panels(ax, size=(5.2, 4.4))
    _draw_triangle(ax, elements)
    few, scale = sum(map(len, errors.values())) <= 30, Normalize(vmin=0)
    for role, group in errors.items():
        points, means = np.array(list(group)) @ _CORNERS, [np.mean(sigmas) for sigmas in group.values()]
        marker, size = {"test": ("*", 170), _END_MEMBER: ("s", 70)}.get(role, ("o", 70))
        look = style.Look(marker=marker, s=size if few else size / 3.5, ec="black", lw=0.6, zorder=4, label=role)
        if role in ("test", _LEFT_OUT):
            scale.vmax = np.nanmax([scale.vmax or 0, *means])
            ax.scatter(points[:, 0], points[:, 1], c=means, cmap=f"{style.RAMP}_r", norm=scale, **look)
        else:
            ax.scatter(*points.T, color="white", **look)
        for fractions, point, mean in zip(group, points, means, strict=True):
            if few and np.isfinite(mean):  # The number stands above its point, but on an edge inside, clear of ticks.
                inwards = _CORNERS.mean(axis=0) - point
                shift = (0, 0.05) if min(fractions) else 0.09 * inwards / np.hypot(*inwards)
                ax.annotate(f"{mean:.1f}", point + shift, size="x-small", ha="center", va="center", **style.HALO)
    if shaded := [dots for dots in ax.collections if dots.norm is scale]:
        style.colour_bar(ax, shaded[0], f"error, 1 {style.MINUS} {style.SIGMA} (%)")
    return style.finish(ax)


def _spectra_of(trained: Model | Validation, scores: Sequence[Score]) -> Iterator[tuple[str, System, float]]:
    """Each spectrum's role, system and sigma, which is NaN if it was not tested."""
    if isinstance(trained, Model):
        yield from (("training composition", system, np.nan) for system in trained.training.systems)
    for row in trained.rows if isinstance(trained, Validation) else ():
        role = "untested" if row["sigma"] is None else _END_MEMBER if row["end_member"] else _LEFT_OUT
        yield role, System(row["fractions"]), np.nan if row["sigma"] is None else row["sigma"]
    yield from (("test", score.prediction.material, score.figures["sigma"]) for score in scores)


def plot_screen(screen: Screen, ax: Axes | Sequence[Axes] | None = None) -> Figure:
    """The ranked figure over the compositions, with the best candidate and those that DFT should check next.

    A ternary takes one pair of axes for each of up to three surfaces. Anything that fits neither a line nor a triangle
    goes to :func:`plot_ranking`.
    """
    style.expect(screen, Screen)
    title = f"By {style.plain(goal_of(screen), longest=70)}" + (" (not reached)" if screen.reached is False else "")
    if len(screen.varied) == 2 and len(screen.cases) <= MOST_CURVES:
        return _screen_line(screen, ax, title)
    if len(screen.varied) == 3 and len(screen.cases) <= 3:
        return _screen_triangles(screen, ax, title)
    return plot_ranking(screen, ax)  # type: ignore[arg-type]


def plot_ranking(screen: Screen, ax: Axes | None = None, count: int = 15) -> Figure:
    """The best ``count`` candidates by name, with their error bars."""
    style.expect(screen, Screen)
    rows = np.arange(min(count, len(screen)))
    (ax,) = style.panels(ax, size=(6.0, 1.7 + 0.21 * len(rows)))
    errors = None if screen.errors is None else screen.errors[rows]
    ax.errorbar(screen.values[rows], rows, xerr=errors, fmt="o", color=style.BLUE, lw=1, label=_predicted(screen))
    _mark(ax, screen, np.c_[screen.values[rows], rows], rows, best=False)
    if screen.target is not None:
        ax.axvline(screen.target, **_TARGET)
    style.name_rows(ax, [_name(screen, row) for row in rows.tolist()])
    ax.set_xlabel(style.heading(screen.by))
    ax.locator_params(axis="x", nbins=5)
    ax.ticklabel_format(axis="x", useOffset=False)
    return style.finish(ax, f"The best {len(rows)} of {len(screen):,}")


def _screen_line(screen: Screen, axes: Any, title: str) -> Figure:
    (ax,) = style.panels(axes)
    x = _varied(screen, screen.fractions)[:, 1]
    errors = np.zeros(len(screen)) if screen.errors is None else screen.errors
    for index, case in enumerate(screen.cases):
        rows = np.flatnonzero(screen.case_index == index)
        look: style.Look = style.line(index) | {"label": (case or "bulk") if any(screen.cases) else _predicted(screen)}
        if screen.is_grid and len(rows) > 1:
            rows = rows[np.argsort(x[rows])][:: len(rows) // 2000 + 1]  # more points would look the same
            ax.plot(x[rows], y := screen.values[rows], **look)
            ax.fill_between(x[rows], y - errors[rows], y + errors[rows], color=look["color"], alpha=0.25, lw=0)
        else:
            ax.errorbar(x[rows], screen.values[rows], errors[rows], **look | style.Look(linestyle="", marker="."))
    if screen.target is not None:
        ax.axhline(screen.target, **_TARGET)
    _mark(ax, screen, np.c_[x, screen.values], np.arange(len(screen)))
    trained, (low, high) = _varied(screen, screen.training_fractions)[:, 1], ax.get_xlim()
    if len(trained := trained[(trained >= low) & (trained <= high)]):
        ax.plot(trained, np.zeros_like(trained), "^", markersize=9, transform=ax.get_xaxis_transform(), **_TRAINED)
    ax.set(xlabel=_FRACTION.format(*screen.varied), ylabel=style.heading(screen.by))
    return style.finish(ax, title)


def _screen_triangles(screen: Screen, axes: Any, title: str) -> Figure:
    count = len(screen.cases)
    panels = style.panels(axes, count, (1.3 + 3.9 * count, 4.7))
    points, trained = (_varied(screen, rows) @ _CORNERS for rows in (screen.fractions, screen.training_fractions))
    levels = MaxNLocator(14, steps=[1, 2, 5, 10]).tick_values(np.nanmin(screen.values), np.nanmax(screen.values))
    for index, (ax, case) in enumerate(zip(panels, screen.cases, strict=True)):
        _draw_triangle(ax, screen.varied)
        rows = np.flatnonzero((screen.case_index == index) & np.isfinite(screen.values))
        shades = _shade(ax, screen, points[rows], screen.values[rows], levels)
        _mark(ax, screen, points, rows)
        ax.plot(*trained.T, "o", markersize=4.5, **_TRAINED)
        figure = style.finish(ax, (case or "bulk") if count > 1 else title)
    style.colour_bar(panels[-1], shades, style.heading(screen.by))
    return figure


def _shade(ax: Axes, screen: Screen, points: np.ndarray, values: np.ndarray, levels: Any) -> Any:
    """Colour the ``points``, (n, 2): with filled contours if they cover an area, and otherwise with a dot each."""
    if not screen.is_grid or len(points) < 3 or np.linalg.matrix_rank(points - points[0], tol=1e-6) < 2:
        look = style.Look(s=90 if len(points) < 60 else 25, ec="black", lw=0.3, zorder=3, cmap=style.RAMP)
        return ax.scatter(points[:, 0], points[:, 1], c=values, vmin=levels[0], vmax=levels[-1], **look)
    # One point in each of 100 x 100 pixels is enough: a finer grid looks the same, and is slow to triangulate.
    _, kept = np.unique(np.rint(100 * points / np.ptp(points, axis=0)), axis=0, return_index=True)
    x, y, z = points[kept, 0], points[kept, 1], values[kept]
    if screen.target is not None and values.min() < screen.target < values.max():
        ax.tricontour(x, y, z, levels=[screen.target], colors="black", linestyles="dashed").set(**style.HALO)
        ax.plot([], [], **_TARGET)  # a contour has no entry in a legend
    return ax.tricontourf(x, y, z, levels=levels, cmap=style.RAMP)


def _mark(ax: Axes, screen: Screen, points: np.ndarray, rows: np.ndarray, best: bool = True) -> None:
    """Mark the best candidate and those to check, if they are among ``rows``. Row i is drawn at ``points[i]``."""
    look = style.Look(markeredgecolor="black", markeredgewidth=0.8, clip_on=False, zorder=6)
    if best and 0 in rows:
        ax.plot(*points[0], "w*", markersize=16, label=f"best: {_name(screen, 0)}", **look)
    if len(checked := np.intersect1d(screen.next_rows, rows)):
        label = "check with DFT" if "band_centre" in screen.figures else "check next"
        ax.plot(*points[checked].T, "D", color=style.ORANGE, markersize=5.5, label=label, **look)


def _varied(screen: Screen, fractions: np.ndarray) -> np.ndarray:
    """The fractions of the screened elements, in those compositions that hold no others."""
    screened = fractions[:, [screen.elements.index(element) for element in screen.varied]]
    return screened[screened.sum(axis=1) > 1 - 1e-4]


def _name(screen: Screen, row: int) -> str:
    name = screen.name(row)
    name = style.typeset(name) if name == str(screen.system(row)) else style.plain(name)
    return f"{name} (extrapolated)" if screen.extrapolated[row] else name


def _predicted(screen: Screen) -> str:
    return "predicted" if screen.errors is None else "predicted ± 1 standard deviation"


def goal_of(screen: Screen) -> str:
    """What it ranks by, and of which atoms."""
    atoms = screen.options.selection
    return screen.goal if atoms.is_everything else f"{screen.goal}, for {atoms}"


def _draw_triangle(ax: Axes, elements: Sequence[str]) -> None:
    """A ternary's frame and grid, with each element's atomic fraction along the side that ends in its corner."""
    ax.set(aspect="equal", xlim=(-0.12, 1.12), ylim=(-0.16, 0.98))
    ax.set_axis_off()
    ax.fill(*_CORNERS.T, fill=False, edgecolor="black", linewidth=0.9, zorder=2)
    centre, centred = _CORNERS.mean(axis=0), style.Look(ha="center", va="center")
    for index, (element, angle) in enumerate(zip(elements, (60, 0, -60), strict=True)):
        corner, after, before = np.roll(_CORNERS, -index, axis=0)
        for share in 0.2, 0.4, 0.6, 0.8:
            start, end = (share * corner + (1 - share) * other for other in (before, after))
            ax.plot(*np.c_[start + 0.025 * (before - after), end], color="#9a9a9a", linewidth=0.5, zorder=1.5)
            ax.annotate(f"{share:g}", start + 0.06 * (before - after), fontsize="x-small", **centred)
        ax.annotate(element, corner + 0.13 * (corner - centre), fontweight="bold", **centred)
        outside = centre - 0.73 * (after - centre)
        ax.annotate(f"atomic fraction of {element}", outside, fontsize="small", rotation=angle, **centred)
