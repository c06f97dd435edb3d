"""The sites of a slab or particle: the structure in the colours of a column of its table, and their histogram."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection, PathCollection
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.textpath import TextPath
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D
from scipy.spatial.distance import cdist

from aiida_dospl.errors import InputError
from aiida_dospl.model.settings import suggestion
from aiida_dospl.plotting import style
from aiida_dospl.plotting.curves import name_of
from aiida_dospl.spectrum import Dos
from aiida_dospl.spectrum.sites import KINDS, surface_table
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.lattices import format_miller

_TIMES = " \N{MULTIPLICATION SIGN} "
_OBLIQUE = 1.0, 1.0, 1.0  # the direction from which a particle is seen: a (111) facet, as most are built
_LEAST_WIDTH = 4.5  # bond lengths, to which a narrow slab is repeated
_ANGLES, _LETTERS = np.arange(12) * np.pi / 6, 0.215  # where a symbol is tried, and its radius in bond lengths
_MOST_NAMED = 200  # visible atoms; the symbols on more would be too small to read


def plot_structure(dos: Dos, column: str = "band_centre", axes: Sequence[Axes] | None = None) -> Figure:
    """Two views of the atoms, coloured by a ``column`` of :meth:`~aiida_dospl.Dos.site_table`.

    A slab is seen from above and from the side, and anything else from outside and cut through its middle.
    """
    style.expect(dos, Dos)
    table, cell = dos.site_table(), dos.material.cell
    assert cell
    values, panels = _column(table, column), style.panels(axes, 2, (7.4, 3.7))
    if is_number := pd.api.types.is_numeric_dtype(values):
        middle, half = (values.max() + values.min()) / 2, max((values.max() - values.min()) / 2, 0.005)
        scale = ScalarMappable(Normalize(middle - half, middle + half), style.RAMP)
        colours = scale.to_rgba(values.to_numpy())
    else:
        palette = {name: style.FILLS[index % len(style.FILLS)] for index, name in enumerate(_groups(values))}
        colours = to_rgba_array(values.map(palette).tolist())
    for ax, (title, atoms, places) in zip(panels, _views(cell), strict=True):
        _draw_atoms(ax, places / cell.bonds.length, colours[atoms], table.element.to_numpy()[atoms])
        ax.text(0.5, -0.01, title, transform=ax.transAxes, ha="center", va="top", fontsize="small")
    reach = max(abs(panel.dataLim.get_points()).max() for panel in panels) + 0.55
    for ax in panels:
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
        ax.set_axis_off()
    if is_number:
        style.colour_bar(panels[1], scale, style.heading(str(values.name), dos.channel))
    else:
        entries = [Patch(facecolor=colour, edgecolor="black", label=name) for name, colour in palette.items()]
        panels[1].legend(handles=entries, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return style.finish(panels[0], name_of(dos))


def _views(cell: Cell) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Each view's title, its atoms by index, and their places (n, 3) in A: to the right, up, and to the viewer."""
    places, bond = cell.unwrapped, cell.bonds.length
    copies = np.where(cell.vacuum, 1, np.ceil(_LEAST_WIDTH * bond / np.linalg.norm(cell.lattice, axis=1))).astype(int)
    places = (np.array(list(np.ndindex(*copies)))[:, None] @ cell.lattice + places).reshape(-1, 3)
    atoms, places = np.arange(len(places)) % len(cell), places - places.mean(axis=0)
    cells = f", {_TIMES.join(map(str, copies[~cell.vacuum]))} cells" if copies.max() > 1 else ""
    if cell.shape == "slab":
        normal = np.linalg.inv(cell.lattice)[:, cell.vacuum.argmax()]
        above = places @ _frame(normal, cell.lattice[cell.vacuum.argmin()]).T
        # Seen along the bonds in the surface, the atoms line up in rows, and a step shows its profile.
        bonds = cell.bonds.pairs.vectors
        along = np.cross(normal, right := np.cross(normal, bonds[abs(bonds @ normal).argmin()]))
        return [(f"from above{cells}", atoms, above), ("from the side", atoms, places @ _frame(-along, right).T)]
    behind = places[:, 2] < 0.25 * bond
    outside = places @ _frame(np.array(_OBLIQUE), np.array([1.0, -1, 0])).T
    return [(f"from outside{cells}", atoms, outside), ("cut through the middle", atoms[behind], places[behind])]


def _frame(towards: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Right-handed unit vectors, (3, 3): about ``right``, up, and ``towards`` the viewer."""
    frame = np.array([np.cross(up := np.cross(towards, right), towards), up, towards])
    return frame / np.linalg.norm(frame, axis=1, keepdims=True)


def _draw_atoms(ax: Axes, places: np.ndarray, colours: np.ndarray, symbols: np.ndarray) -> None:
    """Discs at ``places`` (n, 3) in bond lengths, from the back. In an alloy, those in full view bear their symbols."""
    order = np.argsort(places[:, 2].round(3), kind="stable")
    points = places[order, :2] - (places[:, :2].max(axis=0) + places[:, :2].min(axis=0)) / 2
    look = style.Look(units="xy", offsets=points, offset_transform=ax.transData, rasterized=len(points) > 3000)
    edges = style.Look(edgecolors="#222222", linewidths=min(0.6, 4 / np.ptp(points, axis=0).max(initial=1)))
    ax.add_collection(EllipseCollection(1, 1, 0, facecolors=colours[order], **look, **edges), autolim=False)
    ax.update_datalim(points)
    if len(set(symbols)) == 1 or len(points) > 10 * _MOST_NAMED:
        return
    # A symbol stands in the middle of its disc, or else in the part that nearer atoms leave free.
    spots = points[:, None] + np.r_[[[0, 0]], 0.2 * np.c_[np.cos(_ANGLES), np.sin(_ANGLES)]]
    room = np.array([cdist(tries, points[row + 1 :]).min(axis=1, initial=1) - 0.5 for row, tries in enumerate(spots)])
    spots = spots[range(len(spots)), np.where(room[:, 0] > _LETTERS, 0, room.argmax(axis=1))]
    if len(shown := np.flatnonzero(room.max(axis=1) > _LETTERS)) <= _MOST_NAMED:
        shapes = {symbol: TextPath((0, 0), symbol, size=0.34) for symbol in set(symbols)}
        letters = [
            shape.transformed(Affine2D().translate(x - shape.vertices[:, 0].max() / 2, y - 0.12))
            for shape, (x, y) in zip(map(shapes.__getitem__, symbols[order[shown]]), spots[shown], strict=True)
        ]
        inks = np.where(colours[order[shown], :3] @ [0.3, 0.59, 0.11] > 0.45, "black", "white").tolist()
        ax.add_collection(PathCollection(letters, facecolors=inks, linewidths=0), autolim=False)


def plot_histogram(
    sites: Dos | Sequence[Dos] | pd.DataFrame, column: str = "band_centre", by: str = "element", ax: Axes | None = None
) -> Figure:
    """How a ``column`` is distributed over the sites of each element, or of each value of the column ``by``.

    :param sites: one or more Dos, of which the surface atoms count, or in bulk all; or any of their tables.
    """
    counted, title, channel = "sites", "", ""
    if not isinstance(sites, pd.DataFrame):
        spectra: list[Any] = list(sites) if isinstance(sites, Sequence) and sites else [sites]
        for dos in spectra:
            style.expect(dos, Dos)
        has_surface = all(dos.material.assumed_shape != "bulk" for dos in spectra)
        channel = spectra[0].channel
        sites = surface_table(spectra) if has_surface else pd.concat([dos.site_table() for dos in spectra])
        counted, title = "surface atoms" if has_surface else "atoms", _name_of_all(spectra)
    values, groups = _column(sites, column), _column(sites, by)
    if not pd.api.types.is_numeric_dtype(values):
        raise InputError(f"The column {values.name} holds no numbers to count: give another, such as band_centre.")
    (ax,) = style.panels(ax, size=(5.2, 3.9))
    edges = _bins(values.dropna().to_numpy())
    for index, name in enumerate(_groups(groups)):
        counted_values, look = values[groups == name].dropna(), style.line(index)
        label = f"{style.plain(str(name))}: {counted_values.mean():z.2f} ± {counted_values.std(ddof=0):.2f}".replace(
            "-", style.MINUS
        )
        look |= {"edgecolor": (colour := look.pop("color")), "facecolor": (colour, 0.25), "linewidth": 1.1}
        ax.stairs(np.histogram(counted_values, edges)[0], edges, fill=True, label=label, **look)
    ax.set(xlabel=style.heading(str(values.name), channel), ylabel=counted, ylim=(0, 1.15 * ax.get_ylim()[1]))
    ax.locator_params("y", integer=True)
    if (bar := sites.get(f"{values.name}_std", values[:0]).median()) > 0:
        place, look = edges[0] + bar, style.Look(transform=ax.get_xaxis_transform(), color=style.GREY)
        ax.errorbar(place, 0.95, xerr=bar, capsize=2.5, linewidth=1, **look)
        ax.text(place + bar, 0.95, "  typical error of one site", va="center", size="small", **look)
    return style.finish(ax, title, columns=3, title="mean ± spread over the sites")


def _bins(values: np.ndarray) -> np.ndarray:
    """Edges at round numbers; whole numbers get a bin each."""
    if values.dtype.kind == "i":
        return np.arange(values.min() - 0.5, values.max() + 1)
    ticks = MaxNLocator(int(np.clip(2.5 * len(values) ** 0.5, 10, 60)), steps=[1, 2, 2.5, 4, 5, 10])
    return np.asarray(ticks.tick_values(values.min() - 0.02, values.max() + 0.02))


def _name_of_all(spectra: Sequence[Dos]) -> str:
    """Such as ``Ir-Pd-Pt (111), 15 slabs``."""
    if len(spectra) == 1:
        return name_of(spectra[0])
    elements = "-".join(sorted({element for dos in spectra for element in dos.material.fractions}))
    facet, *others = {dos.material.facet for dos in spectra}
    if facet and not others:
        return f"{elements} {format_miller(facet)}, {len(spectra)} slabs"
    return f"{elements}, {len(spectra)} structures"


def _column(table: pd.DataFrame, name: str) -> Any:
    """By its name in any letter case, also with spaces or American spelling."""
    names = {column.lower(): column for column in table if table[column].notna().any()}
    plain = "_".join(name.lower().replace("-", " ").split())
    plain = plain.replace("center", "centre").replace("lized", "lised").replace("neighbors", "neighbours")
    if plain not in names:
        raise InputError(f"These sites have no column {name!r}: {suggestion(plain, names.values())}.")
    return table[names[plain]]


def _groups(values: Any) -> list[Any]:
    """The distinct values in order; kinds of site go from bulk to corner."""
    return sorted(set(values), key=KINDS.index if set(values) <= set(KINDS) else None)
