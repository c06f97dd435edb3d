"""What all plots share: their figure, line styles, labels and legend, and saving."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.transforms import ScaledTranslation

from aiida_dospl.core.curves import UNITS
from aiida_dospl.errors import InputError
from aiida_dospl.model import model
from aiida_dospl.output import PathLike, writing

Look = dict[str, Any]  # keyword arguments for matplotlib
BLUE, ORANGE, GREY, PALE = "#0b4f8a", "#d9650f", "#6b6b6b", "#dcdcdc"
COLOURS = (BLUE, ORANGE, "#111111", "#2f9e6e", "#a8327f", "#5aa9dd", "#8a6d00", "#808080")
FILLS = ("#dcdcdc", "#5aa9dd", ORANGE, BLUE, "#f2c94c", "#2f9e6e", "#a8327f", "#111111")
DASHES = ("-", "--", ":", "-.", (0, (9, 2)), (0, (2.2, 1)), (0, (5, 1, 1, 1, 1, 1)), (0, (1, 2.6)))
MARKERS = "os^DvP*X"
RAMP = "viridis"  # its lightness rises steadily, so that it reads in grey
HALO: Look = {"path_effects": [withStroke(linewidth=2.6, foreground="white")]}  # legible on any ground
METHODS = {name: method.title for name, method in model.METHODS.items()}
SIGMA, MINUS = "\N{GREEK SMALL LETTER SIGMA}", "\N{MINUS SIGN}"
_UNDATED = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}  # so that equal figures give equal files


class Plot(Figure):
    """A figure that pyplot does not know of, and that a notebook still shows."""

    def _repr_png_(self) -> bytes:
        return to_bytes(self)


def expect(thing: Any, *kinds: type) -> None:
    """Refuse to plot an object of another type."""
    if not isinstance(thing, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise InputError(f"This plot shows a {wanted}, and got a {type(thing).__name__}: give a {wanted}.")


def panels(axes: Any, count: int = 1, size: tuple[float, float] = (5.2, 3.6), **layout: Any) -> list[Axes]:
    """The user's ``count`` axes, or those of a new figure of ``size`` inches. ``layout`` goes to ``subplots``."""
    if axes is None:
        axes = Plot(figsize=size, layout="constrained").subplots(ncols=count // layout.get("nrows", 1), **layout)
    if len(given := list(np.ravel(axes))) != count:
        raise InputError(f"This plot has {count} panels, and {len(given)} axes were given: give {count}, or none.")
    return given


def finish(ax: Axes, text: str = "", **layout: Any) -> Any:
    """Give a panel its :func:`legend`, and ``text`` as its title; return its figure."""
    if text:
        title(ax, text)
    legend(ax, **layout)
    return ax.get_figure(root=True)


def line(index: int) -> Look:
    """The colour and dashes of the index-th curve. The dashes tell curves apart in grey."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.4}


def plain(text: str, longest: int = 48) -> str:
    """A user's text on one short line. matplotlib would read ``$`` as mathematics, and hide a label such as ``_a``."""
    text = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    if len(text) > longest:
        text = f"{text[: longest // 3]}…{text[-2 * longest // 3 :]}"
    return re.sub("^_", " _", text.replace("$", r"\$"))


def typeset(system: object) -> str:
    """A system's name, with its amounts as subscripts."""
    return re.sub(r"([A-Z][a-z]?)(\d[\d.]*)", r"\1$_{\\mathregular{\2}}$", str(system))


def joined(*parts: str | None, by: str = ", ") -> str:
    """Those parts that are not empty, as one text."""
    return by.join(filter(None, parts))


def with_unit(name: str, unit: str) -> str:
    """The label of an axis or a column."""
    return f"{name} ({unit})" if unit else name


def heading(name: str, channel: str = "") -> str:
    """Sigma, a descriptor or a column of sites in words, with its unit. The band's may name its ``channel``."""
    words = {"sigma": f"similarity {SIGMA}", "at_fermi": "DOS at the Fermi level"}.get(name, name.replace("_", " "))
    if channel not in ("", "total") and name in UNITS | {"band_centre_std": ""}:
        words = f"{channel}-{words}" if name.startswith("band") else f"{words}, {channel} states"
    unit = "Å" if name in ("x", "y", "z") else UNITS.get(name.removesuffix("_std"), "")
    return with_unit(words.replace(" std", ", standard deviation"), unit.replace("mu_B", "Bohr magnetons"))


def title(ax: Axes, text: str) -> None:
    """Write a heading at the left, in the size of the labels."""
    ax.set_title(text, loc="left", fontsize="medium")


def legend(ax: Axes, columns: int = 2, title: str | None = None) -> None:
    """List each label once, below the axes. The panels of a figure of ours share a legend."""
    figure, look = ax.figure, Look(frameon=False, fontsize="small", handlelength=2.6)
    look |= {"title": title, "title_fontsize": "small"}
    shared = isinstance(figure, Plot) and len(figure.axes) > 1
    entries = [zip(*panel.get_legend_handles_labels(), strict=True) for panel in (figure.axes if shared else [ax])]
    handles = {label: handle for pairs in entries for handle, label in pairs}
    if handles and shared:
        figure.legends.clear()
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, **look)
    elif handles:
        below = ax.transAxes + ScaledTranslation(0, -0.45 if ax.axison else 0, figure.dpi_scale_trans)
        look |= {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        longest = max(len(re.sub(r"\\mathregular|[$_{}]", "", label)) for label in handles)  # as it is printed
        ax.legend(handles.values(), handles, ncols=columns if longest <= 32 else 1, **look)


def colour_bar(ax: Axes, shown: Any, label: str) -> None:
    """Draw the colour scale of what is ``shown`` beside the axes."""
    ax.figure.colorbar(shown, cax=ax.inset_axes((1.03, 0, 0.035, 1)), label=label)


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Name the rows of a plot that has a point at each of y = 0, 1, 2 and so on, from the top."""
    ax.set_yticks(range(len(names)), names, fontsize="small")
    ax.set(ylim=(len(names) - 0.4, -0.6), axisbelow=True)
    ax.grid(axis="y", color=PALE, linewidth=0.6)


def to_bytes(figure: Figure, kind: str = "png", dpi: int = 110, metadata: Mapping[str, str] | None = None) -> bytes:
    """The figure as the content of a PNG, SVG or PDF file."""
    buffer, fields = io.BytesIO(), {**_UNDATED[kind], **(metadata or {})}
    with mpl.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "dospl"}):
        figure.savefig(buffer, format=kind, dpi=dpi, bbox_inches="tight", metadata=fields)
    return buffer.getvalue()


def save_figure(
    figure: Figure, path: PathLike, overwrite: bool = False, metadata: Mapping[str, str] | None = None, dpi: int = 300
) -> None:
    """Write PNG, SVG or PDF, by the name. A PDF embeds TrueType fonts, as journals ask."""
    if (kind := Path(path).suffix[1:].lower()) not in _UNDATED:
        raise InputError(f"{path} has an unknown format: end its name in .png or .svg or .pdf.")
    with writing(path, overwrite) as partial:
        partial.write_bytes(to_bytes(figure, kind, dpi, metadata))
