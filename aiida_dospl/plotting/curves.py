"""Curves over their axis, and what they are called: a prediction over its reference or image, and several spectra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aiida_dospl.errors import InputError
from aiida_dospl.model import Model, Predictions, PredictOptions, similarity
from aiida_dospl.model.compatibility import check_same_quantity
from aiida_dospl.model.scoring import aligned
from aiida_dospl.plotting import style
from aiida_dospl.spectrum import Dos, Selection, Spectrum
from aiida_dospl.spectrum.sites import KINDS, site_kinds

MOST_CURVES = len(style.DASHES)
SPINS = ["majority spin", "minority spin"]
_CHANNELS = {
    "orbital": {"dxy": "$d_{xy}$", "dyz": "$d_{yz}$", "dxz": "$d_{xz}$", "dz2": "$d_{z^2}$", "dx2-y2": "$d_{x^2-y^2}$"},
    "channel": {name: name for name in ("total", "d", "s", "p")},
}
PARTS = ("element", "site", *_CHANNELS)
Window = tuple[float, float] | None
_MIRRORED = np.diag([1.0, -1.0])
_UNPOLARISED = 0.03  # of the peak: two spins that never differ by more are drawn as one curve
_MOST_BANDS = 3  # curves that keep their error bands; more would hide each other
_GROUND = style.Look(facecolor=style.PALE, edgecolor=style.GREY, linewidth=0.6)


def plot_prediction(
    prediction: Spectrum,
    reference: Spectrum | None = None,
    others: Sequence[Spectrum] = (),
    ax: Axes | None = None,
    names: Sequence[str] = (),
    window: Window = None,
) -> Figure:
    """A prediction with its error band, over a reference that is put on the prediction's grid and broadening.

    :param others: further predictions, named by their method.
    :param names: for the legend: of the prediction, the others, and last the reference.
    :param window: the ends of the horizontal axis.
    """
    _check_alike(curves := [prediction, *others])
    if len(curves) > MOST_CURVES:
        raise InputError(f"{len(curves)} curves cannot be told apart over a reference: give at most {MOST_CURVES}.")
    (ax,) = style.panels(ax)
    labels, methods = _legend_names(curves), [method_of(curve) for curve in curves]
    title = name_of(prediction) if len(set(map(name_of, curves))) == 1 else ""
    if title and all(methods) and len(set(methods)) == len(curves):
        labels = methods if others else ["predicted"]
    if reference is None:
        _draw(ax, curves, _given(names, labels), _view(curves), window)
        return style.finish(ax, title)
    view = _view([*curves, shown := aligned(prediction, reference)[1]])
    origin = "DFT" if isinstance(reference, Dos) and reference.prediction is None else "reference"
    label = origin if reference.name == str(prediction.material) else f"{origin}: {name_of(reference)}"
    *labels, label = _given(names, [*labels, label])
    _fill(ax, shown.axis, 0, view @ shown.values, label=label, **_GROUND)
    labels = [f"{labels[i]}, {style.SIGMA} = {similarity(curve, reference):.3f}" for i, curve in enumerate(curves)]
    _draw(ax, curves, labels, view, window)
    return style.finish(ax, title)


def plot_spectra(
    spectra: Spectrum | Sequence[Spectrum] | Predictions,
    ax: Axes | None = None,
    names: Sequence[str] = (),
    window: Window = None,
) -> Figure:
    """Several curves on one pair of axes. Of more than eight, five are drawn over the range that all of them cover.

    ``names`` are for the legend, and ``window`` has the ends of the horizontal axis.
    """
    spectra = [spectra] if isinstance(spectra, Spectrum) else spectra
    style.expect(spectra, Sequence, Predictions)
    if not (count := len(spectra)):
        raise InputError("There is nothing to plot: give at least one spectrum.")
    shown = [spectra[round(row)] for row in np.linspace(0, count - 1, count if count <= MOST_CURVES else 5)]
    _check_alike(shown if isinstance(spectra, Predictions) else spectra)
    (ax,), view = style.panels(ax, size=(5.2, 3.6 + 0.1 * len(shown))), _view(shown)
    if count > MOST_CURVES:
        on_one_axis = ([np.interp(shown[0].axis, s.axis, row, 0, 0) for row in s.values] for s in spectra)
        values = spectra.values if isinstance(spectra, Predictions) else np.array(list(on_one_axis))
        values = (view := _view(shown, values)) @ values
        _fill(ax, shown[0].axis, values.min(0), values.max(0), color=style.PALE, label=f"range of all {count:,}")
    if count > _MOST_BANDS:
        shown = [curve.replace(std=None) for curve in shown]
    _draw(ax, shown, _given(names, _legend_names(shown) if count > 1 else [""]), view, window)
    return style.finish(ax, "" if count > 1 else name_of(shown[0]))


def plot_parts(
    dos: Dos,
    by: str = "element",
    model: Model | None = None,
    ax: Axes | None = None,
    names: Sequence[str] = (),
    window: Window = None,
) -> Figure:
    """One system's curves by ``element``, kind of ``site``, d ``orbital`` or ``channel``, each per atom of its own.

    :param model: the one that predicted ``dos``, which is asked for the parts that a prediction does not hold.
    """
    style.expect(dos, Dos)
    system, facts = dos.material, dos.prediction or {}

    def part(channel: str = dos.channel, **atoms: Any) -> Dos:
        if not (model and facts) or (dos.site_values is not None and channel == dos.channel):
            return dos.of_channel(channel).select(**atoms)
        options = {name: facts[name] for name in PredictOptions.model_fields if name in facts}
        return model.predict(system, **options | atoms | {"channel": channel})

    if by == "element":
        present = np.array(system.cell.symbols)[dos.selection.atoms(system)] if system.cell else system.fractions
        elements = [dos.selection.element] if dos.selection.element else sorted(set(present))
        parts = {str(name): part(element=name, sites=dos.selection.sites) for name in elements}
    elif by == "site":
        if not system.cell:
            raise InputError(f"{dos.name} has no structure, and so no kinds of site: give one that has.")
        kinds = site_kinds(system.cell)[atoms := dos.selection.atoms(system)]
        parts = {kind: part(sites=atoms[kinds == kind].tolist()) for kind in KINDS if kind in kinds}
    elif by in _CHANNELS:
        parts = {label: part(channel) for channel, label in _CHANNELS[by].items()}
    else:
        raise InputError(f"Curves cannot be drawn by {by!r}: choose from {', '.join(PARTS)}.")
    (ax,), curves = style.panels(ax), [curve.replace(std=None) for curve in parts.values()]
    _draw(ax, curves, _given(names, list(parts)), _view(curves), window)
    return style.finish(ax, name_of(dos), columns=3)


def plot_valence_band(
    dos: Dos, broadening: float = 0.2, measured: Spectrum | None = None, ax: Axes | None = None, window: Window = None
) -> Figure:
    """:meth:`~aiida_dospl.Dos.valence_band` over a ``measured`` spectrum, which is scaled to the same area.

    That has its background removed. Its axis is the binding energy in eV, or else the energy from the Fermi level.
    """
    style.expect(dos, Dos)
    (ax,), band = style.panels(ax), dos.valence_band(broadening)
    if measured is not None:
        style.expect(measured, Spectrum)
        counts = measured.values.sum(axis=0)
        axis = measured.axis * (-1 if isinstance(measured, Dos) or measured.axis @ counts < 0 else 1)
        ours = np.interp(axis, band.axis, band.values[0], 0, 0)
        if not counts[ours > 0].sum() > 0:
            raise InputError(f"{measured.name} has nothing in the valence band: give its binding energy in eV.")
        counts = counts * np.trapezoid(ours, axis) / np.trapezoid(counts * (ours > 0), axis)
        _fill(ax, axis, 0, counts[None], label=f"{name_of(measured)}, scaled", **_GROUND)
    label = f"{'predicted' if dos.prediction else 'DFT'}, broadened by {broadening:g} eV"
    _draw(ax, [band], [label], np.eye(1), window)
    ax.invert_xaxis()
    return style.finish(ax, name_of(dos))


def plot_probability(model: Model, prediction: Spectrum, ax: Axes | None = None) -> Figure:
    """The paper's probability matrix, equation (3), under the curve that equation (4) makes of it."""
    style.expect(model, Model)
    style.expect(prediction, Spectrum)
    basis: Any = model.basis
    if not hasattr(basis, "probability"):
        raise InputError("Only the paper's method has a probability image: train with the method paper.")
    facts = prediction.prediction or {}
    if facts.get("model") != model.training.fingerprint or "coefficients" not in facts:
        cure = "give one of its predictions that was made on its own and in one stage"
        raise InputError(f"{prediction.name} has no coefficients in this model's basis: {cure}.")
    images = np.ma.masked_less_equal(basis.probability(np.array(facts["coefficients"])), 0)
    (ax,), view = style.panels(ax), _MIRRORED if isinstance(prediction, Dos) else _view([prediction])
    curves = (view @ prediction.values).T
    ax.plot(prediction.axis, curves, color=style.ORANGE, linewidth=0.8, label="prediction: each column's mean")
    _frame(ax, [prediction], view)
    for heights, image in zip(np.diag(view)[:, None] * basis.ladder, images, strict=True):
        mesh = ax.pcolormesh(prediction.axis, heights, image, cmap="Greys", vmin=0, vmax=1, rasterized=True)
    top = 1.15 * basis.ladder[images.count(axis=2) > 0].max()
    ax.set_ylim(top * min(view.min(), 0), top)
    style.colour_bar(ax, mesh, "probability")
    return style.finish(ax, name_of(prediction))


def name_of(curve: Spectrum) -> str:
    """The user's label, or else the system; the atoms that the curve covers; and whether it is extrapolated."""
    label = curve.label
    if curve.prediction and ":" in label:  # as in MODEL:FILE:OPTION, or MODEL:FORMULA
        said = curve.channel, curve.selection.element, "surface"
        parts = [part for part in label.split(":")[1:] if part not in said and not part.startswith("sites=")]
        label = "" if f":{curve.material}" in label else ":".join(parts)
    name = style.plain(label) if label else style.typeset(curve.material)
    name = style.joined(name, atoms_of(curve.selection))
    return f"{name} (extrapolated)" if (curve.prediction or {}).get("extrapolated") else name


def atoms_of(selection: Selection) -> str:
    """Such as ``surface Pt atoms``; empty for all atoms."""
    return "" if selection.is_everything else style.plain(selection.name, 32)


def method_of(curve: Spectrum) -> str:
    """The method that predicted the curve; empty for a computed or measured one."""
    return style.METHODS[curve.prediction["method"]] if curve.prediction else ""


def _legend_names(curves: Sequence[Spectrum]) -> list[str]:
    """The curves' names. If two are equal, the methods, the predictions' labels, or else numbers tell them apart."""
    mixed = len({curve.prediction is None for curve in curves}) > 1
    channels = [curve.channel for curve in curves]
    named = [style.joined(name_of(c), channels[i] if len(set(channels)) > 1 else "") for i, c in enumerate(curves)]
    for details in (
        ["predicted" if mixed and curve.prediction else "" for curve in curves],
        [method_of(curve) for curve in curves],
        [style.plain(curve.label) if curve.prediction else "" for curve in curves],
        [f"curve {index + 1}" for index in range(len(curves))],
    ):
        if len(set(names := list(map(style.joined, named, details)))) == len(curves):
            break
    return names


def label_axes(ax: Axes, spectrum: Spectrum, colour: str = "black") -> None:
    """Name both axes, and for a DOS draw the Fermi level."""
    ax.set_xlabel(style.with_unit(style.plain(spectrum.axis_name), style.plain(spectrum.axis_unit)))
    ax.set_ylabel(style.with_unit(style.plain(spectrum.value_name), style.plain(spectrum.value_unit)))
    if isinstance(spectrum, Dos):
        ax.set_xlabel(r"$E - E_\mathrm{F}$ (eV)")
        ax.axvline(0, color=colour, linewidth=0.7, linestyle=(0, (6, 3)))
        ax.text(0, 0.98, r" $E_\mathrm{F}$", transform=ax.get_xaxis_transform(), va="top", size="small", color=colour)


def check_window(window: Window, low: float, high: float) -> tuple[float, float]:
    """The user's ends of an axis whose curves span ``low`` to ``high``, or else those."""
    start, end = window or (low, high)
    if not (-np.inf < start < end < np.inf and start < high and end > low):
        raise InputError(f"The curves span {low:.4g} to {high:.4g}: give a range within that, its lower end first.")
    return start, end


def _given(names: Sequence[str], ours: Sequence[str]) -> list[str]:
    """The user's names for the legend, or else our own."""
    if names and len(names) != len(ours):
        raise InputError(f"There are {len(names)} names for {len(ours)} curves: give one each.")
    return [style.plain(name) for name in names] or list(ours)


def _view(curves: Sequence[Spectrum], values: np.ndarray | None = None) -> np.ndarray:
    """The matrix that turns a curve's rows into the lines that are drawn.

    The minority spin of a DOS goes downwards; but if none of the curves, or ``values``, is magnetic, the spins add up.
    """
    if not isinstance(curves[0], Dos):
        return np.eye(len(curves[0].values))
    pairs = [curve.values for curve in curves] if values is None else [np.moveaxis(values, -2, 0)]
    is_magnetic = any(abs(up - down).max() > _UNPOLARISED * up.max() for up, down in pairs)
    return _MIRRORED if is_magnetic else np.ones((1, 2))


def _frame(ax: Axes, curves: Sequence[Spectrum], view: np.ndarray, window: Window = None) -> None:
    """Set the labels, and limits around what has been drawn. Two spins get equal halves of the height."""
    first, (low, high) = curves[0], (min(c.span[0] for c in curves), max(c.span[1] for c in curves))
    if isinstance(first, Dos) and not all(curve.binned for curve in curves):  # DFT may reach far beyond its bands.
        bands = np.hstack([curve.axis[curve.values.max(axis=0) >= 0.05 * curve.values.max()] for curve in curves])
        low, high = max(low, min(first.limits[0], bands.min() - 1)), min(high, max(first.limits[1], low + 1))
    areas = [path for area in ax.collections for path in area.get_paths()]
    x, y = np.vstack([path.vertices for path in [*areas, *(line.get_path() for line in ax.lines)]]).T
    start, end = check_window(window, x.min(), x.max()) if window else (low, high)
    heights = np.r_[0, y[(x >= start) & (x <= end)]]
    top = 1.1 * abs(heights).max() or 1
    ax.set(xlim=(start, end), ylim=(-top if view is _MIRRORED else heights.min(), top))
    label_axes(ax, first)
    if isinstance(first, Dos):
        name = first.value_name if len({curve.value_name for curve in curves}) == 1 else "DOS"
        ax.set_ylabel(f"{name} ({first.value_unit if view is _MIRRORED else 'states/eV/atom'})")
    if view is _MIRRORED:
        ax.yaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
        ax.axhline(0, color="black", linewidth=0.6)
        for spin, height in zip(SPINS, (0.95, 0.05), strict=True):
            ax.text(0.02, height, spin, transform=ax.transAxes, va="center", size="small", color=style.GREY)


def _check_alike(spectra: Sequence[Spectrum]) -> None:
    for spectrum in spectra:
        style.expect(spectrum, Spectrum)
        if not (isinstance(spectrum, Dos) and isinstance(spectra[0], Dos)):  # Channels may share the axes.
            check_same_quantity(spectra[0], spectrum)


def _draw(ax: Axes, curves: Sequence[Spectrum], names: Sequence[str], view: np.ndarray, window: Window) -> None:
    """The curves, their error bands, and each band centre as a triangle on the energy axis."""
    for index, (curve, name) in enumerate(zip(curves, names, strict=True)):
        ax.plot(curve.axis, (view @ curve.values).T, label=name, zorder=3, **(look := style.line(index)))
        if curve.std is not None:
            low = view @ np.maximum(curve.values - curve.std, 0)
            high = view @ (curve.values + curve.std)
            _fill(ax, curve.axis, low, high, color=look["color"], alpha=0.3, lw=0, label="± 1 standard deviation")
    _frame(ax, curves, view, window)
    (low, high), mark = ax.get_xlim(), style.Look(marker="^", markersize=7, linestyle="", markeredgewidth=0)
    bands = {i: c for i, c in enumerate(curves) if isinstance(c, Dos) and c.channel != "total"}
    for index, dos in (bands := {i: dos for i, dos in bands.items() if low < dos.band_centre < high}).items():
        error = f" ± {dos.band_centre_std:.2f}" if dos.band_centre_std else ""
        label = f"band centre, {dos.band_centre:.2f}{error} eV".replace("-", style.MINUS) if len(curves) == 1 else ""
        ax.plot(dos.band_centre, 0, color=style.line(index)["color"], clip_on=False, zorder=5, label=label, **mark)
    if bands and len(curves) > 1:
        ax.plot([], [], color=style.GREY, label="band centre", **mark)


def _fill(ax: Axes, axis: np.ndarray, low: Any, high: np.ndarray, **look: Any) -> None:
    for edges in zip(*np.broadcast_arrays(low, high), strict=True):
        ax.fill_between(axis, *edges, **look)
