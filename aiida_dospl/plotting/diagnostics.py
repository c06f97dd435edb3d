"""How far a model can be trusted, and what it learned: its cross-validation, scans and principal components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aiida_dospl.errors import InputError
from aiida_dospl.model import Model, Scan, Validation
from aiida_dospl.model.neighbours import d_filling
from aiida_dospl.plotting import style
from aiida_dospl.plotting.curves import SPINS, label_axes, plot_prediction
from aiida_dospl.spectrum import make_spectrum
from aiida_dospl.structures.lattices import format_miller
from aiida_dospl.structures.system import System

_MOST_NAMED = 30  # spectra; more are drawn as a cloud of points
_MOST_ELEMENTS = 5  # that get a panel each
_SIGMA, _RESIDUAL = f"similarity {style.SIGMA} when left out", "Residual of the band model"


def plot_validation(validation: Validation, axes: Sequence[Axes] | None = None) -> Figure:
    """Two panels: each left-out spectrum's sigma beside plain mixing's, and the band centres against DFT's.

    A spectrum that is no DOS has no band centre, and shows its median case there.
    """
    style.expect(validation, Validation)
    if not (rows := [row for row in validation.rows if row["sigma"] is not None]):
        raise InputError("No spectrum could be left out, as too few would remain: train on three systems or more.")
    rows.sort(key=lambda row: (row["end_member"], -row["sigma"]))
    summary, named = validation.summary, len(rows) <= _MOST_NAMED
    sigma, mixing = ([row[name] for row in rows] for name in ("sigma", "mixing_sigma"))
    left, right = style.panels(axes, 2, (8.6, max(3.9, 1.6 + 0.17 * len(rows)) if named else 3.9))
    if named:
        _dots(left, rows, sigma, range(len(rows)))
        left.plot(mixing, range(len(rows)), "x", color=style.ORANGE, markersize=8, label="plain mixing of neighbours")
        written = style.typeset if all(row["name"] == row["system"] for row in rows) else style.plain
        style.name_rows(left, [written(row["name"]) for row in rows])
        left.set(xlabel=_SIGMA, xlim=(None, 1))
    else:
        _parity(left, rows, sigma, mixing, xlabel=_SIGMA, ylabel=f"{style.SIGMA} of plain mixing of neighbours")
    if summary["noise_floor"] is not None:
        left.axvline(summary["noise_floor"], label="agreement of replicates", **style.line(2))
    if "channel" in summary["quantity"]:
        _band_centres(right, [row for row in rows if row["band_centre_error"] is not None], summary)
    else:
        _median_case(right, validation, sorted(rows, key=lambda row: row["sigma"])[len(rows) // 2])
    title = "Interpolated: mean {} {sigma:.3f}, mixing {mixing_sigma:.3f}" if summary["tested"] else ""
    return style.finish(left, title.format(style.SIGMA, **summary))


def _dots(ax: Axes, rows: list[dict[str, Any]], x: Any, y: Any) -> None:
    """A point for each spectrum: a dot, or an open square for an end member."""
    points, ends = np.array([x, y]), np.array([row["end_member"] for row in rows], dtype=bool)
    look = style.Look(color=style.BLUE, markersize=6 if len(rows) <= _MOST_NAMED else 2.5, zorder=3)
    ax.plot(*points[:, ~ends], "o", label="" if ends.all() else "interpolated", **look)
    ax.plot(*points[:, ends], "s", mfc="white", label="end member, extrapolated" if ends.any() else "", **look)


def _parity(ax: Axes, rows: list[dict[str, Any]], x: Any, y: Any, **labels: str) -> None:
    """The points on equal axes, with the line y = x."""
    _dots(ax, rows, x, y)
    low, *_, high = sorted([*ax.get_xlim(), *ax.get_ylim()])
    ax.plot([low, high], [low, high], color=style.GREY, linewidth=0.7)
    ax.set(xlim=(low, high), ylim=(low, high), **labels)


def _band_centres(ax: Axes, rows: list[dict[str, Any]], summary: dict[str, Any]) -> None:
    true, error = (np.array([row[name] for row in rows]) for name in ("band_centre", "band_centre_error"))
    centre = f"{summary['quantity']['channel']}-band centre"
    _parity(ax, rows, true, true + error, xlabel=f"{centre} from DFT (eV)", ylabel=f"{centre} when left out (eV)")
    if summary["band_centre_error"] is not None:
        style.title(ax, f"Interpolated: mean error {summary['band_centre_error']:.3f} eV")
    limits = "over {:g} to {:g} eV".format(*summary["limits"]).replace("-", style.MINUS)
    ax.text(0.97, 0.03, limits, transform=ax.transAxes, ha="right", fontsize="small")


def _median_case(ax: Axes, validation: Validation, row: dict[str, Any]) -> None:
    index, system, summary = validation.rows.index(row), System(row["fractions"]), validation.summary
    reference = make_spectrum(summary["quantity"], validation.axis, validation.reference[index], system, binned=True)
    plot_prediction(reference.replace(values=validation.predicted[index], prediction=summary), reference, ax=ax)
    style.title(ax, f"Median case: {style.typeset(system)}")


def plot_scan(scan: Scan, axes: Sequence[Axes] | Axes | None = None) -> Figure:
    """Cross-validated sigma against the number of components and the grid: a panel for each that was scanned."""
    style.expect(scan, Scan)
    rows = sorted((row for row in scan.rows if row["sigma"] is not None), key=lambda row: row["value"])
    if not (settings := sorted({row["setting"] for row in rows})):
        raise InputError("The scan has no sigma, as no spectrum lies between the others: train on one that does.")
    panels = style.panels(axes, len(settings), (0.6 + 3.4 * len(settings), 3.0), sharey=True)
    for ax, setting in zip(panels, settings, strict=True):
        sigmas = {row["value"]: row["sigma"] for row in rows if row["setting"] == setting}
        ax.plot(list(sigmas), list(sigmas.values()), marker="o", **style.line(0))
        if setting == "grid":
            ax.set(xscale="log", xlabel="bins over the window", xticks=list(sigmas), xticklabels=list(sigmas))
            ax.minorticks_off()
        else:
            ax.set_xlabel("principal components")
            ax.locator_params("x", integer=True, min_n_ticks=1)
    panels[0].set_ylabel(f"cross-validated similarity {style.SIGMA}")
    return style.finish(panels[0])


def plot_components(model: Model, axes: Sequence[Axes] | None = None) -> Figure:
    """Two panels: the first four principal components, each scaled to its peak, and the shares of the variance.

    A component of the paper's images is drawn as the change that it makes to the curve.
    """
    style.expect(model, Model)
    example, components = model.training.spectrum(0), model.basis.component_curves[:4]
    left, right = style.panels(axes, 2, (8.2, 3.8), width_ratios=(3, 2))
    for place, rows in enumerate(components):
        for index, name in enumerate(_row_names(model, len(rows))):
            left.plot(example.axis, place - 0.4 * rows[index] / (abs(rows).max() or 1), label=name, **style.line(index))
    style.name_rows(left, [str(place + 1) for place in range(len(components))])
    label_axes(left, example)
    left.set(ylabel="component, scaled to its peak", xlim=example.span)

    shares, kept = 100 * model.basis.shares[:, :10], model.basis.coefficients.shape[-1]
    numbers, width = np.arange(1, shares.shape[1] + 1), 0.8 / len(shares)
    for index, row in enumerate(shares):  # a set of bars for each spin, if each has its own PCA
        look = style.Look(color=style.line(index)["color"], hatch="///" if index % 2 else None, edgecolor="white")
        right.bar(numbers - 0.4 + width * index, row, width, align="edge", **look)
    if kept < len(numbers):
        right.axvspan(kept + 0.5, len(numbers) + 0.5, color=style.PALE, zorder=0, label="not kept")
    right.set(xticks=numbers, xlabel="component", ylabel="share of the variance (%)", xlim=(0.4, len(numbers) + 0.5))
    style.legend(right)
    return style.finish(left, _RESIDUAL if model.bands.reason is None else "")


def plot_coefficients(model: Model, axes: Any = None) -> Figure:
    """The training systems' first three coefficients against each feature that varies, a panel each.

    The features are n_d, CN and F_mix for a DOS, and the atomic fractions for other spectra. The paper's method has a
    row of panels for each spin. In a binary, lines join neighbouring compositions.
    """
    style.expect(model, Model)
    training, features, first = model.training, _features(model), model.basis.coefficients[..., :3]
    coefficients = first if first.ndim == 3 else first[:, None]  # (spectra, spins, components)
    spins, order = _row_names(model, coefficients.shape[1]), np.argsort(training.fractions[:, -1])
    size = max(4.6, 0.8 + 2.3 * len(features)), 1.1 + 2.1 * len(spins)
    panels = style.panels(axes, len(spins) * len(features), size, nrows=len(spins), sharey="row")
    joined = len(training.elements) == 2 and len({system.composition for system in training.systems}) == len(training)
    look = {"markersize": 5 if len(training) < 50 else 2, "linewidth": 1 if joined else 0, "fillstyle": "none"}
    looks = [style.line(index) | look | {"marker": style.MARKERS[index]} for index in range(3)]
    for spin, row in enumerate(np.reshape(np.array(panels), (len(spins), -1))):
        row[0].set_ylabel(style.joined("coefficient", spins[spin]))
        for ax, (label, values) in zip(row, features.items(), strict=True):
            for index, column in enumerate(coefficients[order, spin].T):
                ax.plot(values[order], column, label=f"component {index + 1}", **looks[index])
            ax.set_xlabel(label)
            ax.tick_params("x", rotation=90 * (label == "surface"))
    return style.finish(panels[0], _RESIDUAL if model.bands.reason is None else "")


def _row_names(model: Model, count: int) -> list[str]:
    """Of ``count`` rows of curves, which in a DOS are the spins. A single row needs no name."""
    return [""] if count == 1 else SPINS if model.training.is_dos else [f"row {row + 1}" for row in range(count)]


def _features(model: Model) -> dict[str, np.ndarray]:
    """What differs between the training systems, each (spectra,), by the label of its axis."""
    training, systems = model.training, model.training.systems
    fractions = dict(zip(training.elements, training.fractions.T, strict=True))
    names = training.elements[1:] if len(fractions) == 2 else training.elements
    commonest = sorted(names, key=lambda name: -fractions[name].sum())[:_MOST_ELEMENTS]
    features = {f"atomic fraction of {name}": fractions[name] for name in sorted(commonest)}
    if training.is_dos:
        d_shell = {f"$n_d$ of {name}": d_filling(name) * x for name, x in fractions.items()}
        if 2 < len(fractions) <= _MOST_ELEMENTS:
            features = d_shell
        elif np.ptp(total := np.sum(list(d_shell.values()), axis=0)) > 1e-9:
            features = {"d occupation $n_d$": total}
    features["coordination number CN"] = np.array([system.coordination for system in systems], dtype=float)
    features[r"mixing factor $F_\mathrm{mix}$"] = np.array([system.mixing for system in systems], dtype=float)
    features = {label: x for label, x in features.items() if len(np.unique(x[np.isfinite(x)].round(6))) > 1}
    if len(set(facets := [format_miller(s.facet) if s.facet else s.assumed_shape for s in systems])) > 1:
        features["surface"] = np.array(facets)
    return features or {"training spectrum": np.arange(1, len(training) + 1)}
