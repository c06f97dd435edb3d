"""The sites of a structure as tables: its atoms, and the top, bridge and hollow sites of its surface."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from aiida_dospl.errors import InputError
from aiida_dospl.output import PathLike, write_table, writing
from aiida_dospl.structures.bonds import bond_weights
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import format_formula

KINDS = ("bulk", "terrace", "step", "edge", "corner")
SUFFIXES = (".csv", ".xyz", ".extxyz")
_NEAR = 1.5  # bond lengths: past the second neighbours in fcc, which are across the trough of (110)
_STRAIGHT = -0.9  # the cosine between two bonds in one row; across the edge of an icosahedron it is -0.81
_TOUCHING = 0.88, 1.12  # bond lengths from a resting atom to those that it touches; below a step the next is at 1.15
_DIAGONAL = 0.17  # the cosine under which a third atom sees a diagonal: 0 in a square, and 0.33 for bcc's long bridge


def site_kinds(cell: Cell) -> np.ndarray:
    """Each atom's entry of :data:`KINDS`, as on a polyhedron, and so alike on every lattice.

    Two straight rows of atoms cross in a terrace atom. One runs through an atom of a slab's step or a particle's edge,
    and none through a corner, kink or adatom.
    """
    kinds, pairs = np.full(len(cell), "bulk", dtype="U7"), cell.surroundings
    if cell.shape == "bulk":  # though a vacancy's neighbours lack bonds
        return kinds
    pairs = pairs.where(cell.is_surface[pairs.first] & (pairs.stretches(cell.bonds.lengths) < _NEAR))
    atoms = np.flatnonzero(cell.is_surface)
    places = np.searchsorted(atoms, pairs.first), np.arange(len(pairs.first)) - pairs.first.searchsorted(pairs.first)
    directions = np.zeros((len(atoms), places[1].max(initial=0) + 1, 3))
    directions[places] = pairs.vectors / pairs.distances[:, None]
    is_bond = np.zeros(directions.shape[:2], dtype=bool)
    is_bond[places] = bond_weights(pairs.stretches(cell.bonds.lengths)) > 0
    rows = np.triu(directions @ directions.swapaxes(1, 2) < _STRAIGHT)
    is_flat = (rows & is_bond[:, None] & is_bond[..., None]).sum(axis=(1, 2)) > 1
    is_flat |= cell.undercoordination[atoms] < 0.2  # the foot of a step, where the rows of hcp zigzag
    ridge = "edge" if cell.shape == "particle" else "step"
    kinds[atoms] = np.where(is_flat, "terrace", np.where(rows.any(axis=(1, 2)), ridge, "corner"))
    return kinds


def atom_table(cell: Cell, figures: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """A row for each atom: where it is and what is around it, and then ``figures``, each (atoms,)."""
    symbols, bonds = np.array(cell.symbols), cell.bonds.whole
    columns = {"index": np.arange(len(cell)), "element": symbols}
    columns |= dict(zip("xyz", (cell.positions @ cell.lattice).T.round(8) + 0.0, strict=True))
    columns |= {"coordination": cell.coordination, "generalised_coordination": cell.generalised_coordination}
    columns["kind"] = site_kinds(cell)
    for element in cell.counts:
        columns[f"neighbours_{element}"] = np.bincount(bonds.first[symbols[bonds.second] == element], None, len(cell))
    return pd.DataFrame({**columns, **figures})


def surface_table(slabs: Sequence[Any], adsorption: bool = False) -> pd.DataFrame:
    """The surface atoms, or the ``adsorption`` sites, of several Dos in one table; its column ``slab`` counts them."""
    tables = [dos.adsorption_sites() if adsorption else dos.site_table().query("kind != 'bulk'") for dos in slabs]
    table = pd.concat(tables, keys=range(len(tables)), names=["slab"]).reset_index(level=0).reset_index(drop=True)
    counts = [name for name in table if name.startswith("neighbours_")]
    return table.fillna(dict.fromkeys(counts, 0)).astype(dict.fromkeys(counts, int))


def adsorption_table(cell: Cell, figures: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """A row for each top, bridge and hollow site, with the mean position and the mean ``figures`` of its atoms."""
    bond, places = cell.bonds.length, cell.unwrapped
    reach = np.where(cell.vacuum, 0, np.ceil(3.3 * bond / cell.heights)).astype(int)
    images = np.array(list(product(*(range(-count, count + 1) for count in reach)))) @ cell.lattice
    points, home = (places[:, None] + images).reshape(-1, 3), len(images) // 2
    is_surface = np.repeat(cell.is_surface, len(images))
    tops = np.flatnonzero(cell.is_surface) * len(images) + home

    def once(site: np.ndarray) -> tuple[int, ...]:
        """Moving a site by a cell vector adds one number to all of its points, so the first is moved home."""
        return tuple((site - site[0] % len(images) + home).tolist())

    hollows = {once(site): is_hcp for site, is_hcp in _hollows(points / bond, is_surface, tops)}
    for site in list(hollows):  # Among displaced atoms, some corners of a hollow pass for another.
        for part in (part for size in range(3, len(site)) for part in combinations(site, size)):
            hollows.pop(once(np.array(part)), None)
    bridges = {once(np.take(site, pair)) for site in hollows for pair in _sides(points[list(site)])}
    sites = [*((top,) for top in tops.tolist()), *sorted(bridges), *sorted(hollows)]
    starts = np.cumsum([0, *map(len, sites)])
    members, sizes = np.concatenate(sites), np.diff(starts)

    def mean(values: np.ndarray) -> np.ndarray:
        return (np.add.reduceat(values, starts[:-1]).T / sizes).T

    atoms = [[point // len(images) for point in site] for site in sites]
    is_packed = cell.lattice_name != "bcc"
    shift = cell.positions @ cell.lattice - places  # so that a site lies at its first atom as that was given
    centres = mean(points[members])
    columns = {
        "kind": np.array(["top", "bridge", "hollow"])[np.minimum(sizes, 3) - 1],
        "fold": sizes,
        "stacking": [("hcp" if hollows[site] else "fcc") if len(site) == 3 and is_packed else "" for site in sites],
        "atoms": [" ".join(map(str, site)) for site in atoms],
        "elements": [format_formula(Counter(sorted(cell.symbols[atom] for atom in site))) for site in atoms],
        **dict(zip("xyz", (centres + shift[[site[0] for site in atoms]]).T.round(8) + 0.0, strict=True)),
    }
    if cell.shape == "slab":
        heights = (centres - places.mean(axis=0)) @ np.linalg.inv(cell.lattice)[:, cell.vacuum.argmax()]
        columns["side"] = np.where(heights > -1e-6, "upper", "lower")
    figures = {"generalised_coordination": cell.generalised_coordination, **figures}
    return pd.DataFrame(columns | {name: mean(values[members // len(images)]) for name, values in figures.items()})


def _hollows(points: np.ndarray, is_surface: np.ndarray, tops: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """The surface points on which one more atom could rest, and whether an atom lies right beneath each such hollow.

    ``points`` (n, 3) are in bond lengths. The atom is tried on each of the ``tops`` with any two of its neighbours.
    """
    surface = np.flatnonzero(is_surface)
    everything, outer = scipy.spatial.KDTree(points), scipy.spatial.KDTree(points[surface])
    near = outer.query(points[tops], 13, distance_upper_bound=_NEAR)[1][:, 1:]
    pairs = near[:, list(combinations(range(12), 2))]
    top, pair = np.nonzero((pairs < len(surface)).all(axis=2))
    origins = points[tops[top]]
    a, b = (points[surface[other]] - origins for other in pairs[top, pair].T)
    normals = np.cross(a, b)
    squares = [(side**2).sum(axis=1, keepdims=True) + 1e-12 for side in (a, b, normals)]
    centres = np.cross(squares[0] * b - squares[1] * a, normals) / (2 * squares[2])  # of the circle through the three
    heights = 1 - (centres**2).sum(axis=1, keepdims=True)
    fits = (heights[:, 0] > 0) & (squares[2][:, 0] > 0.1)
    centres, lifts = (origins + centres)[fits], (normals * np.sqrt(abs(heights) / squares[2]))[fits]
    above, below = np.r_[centres + lifts, centres - lifts], np.r_[centres - lifts, centres + lifts]
    is_free = everything.query(above)[0] > _TOUCHING[0]
    touched = np.sort(outer.query(above[is_free], 8, distance_upper_bound=_TOUCHING[1])[1], axis=1)
    touched, first = np.unique(touched, axis=0, return_index=True)
    is_covered = everything.query(below[is_free][first])[0] < 0.35  # in an fcc hollow the nearest is at 0.58
    return [
        (surface[row[row < len(surface)]], is_hcp) for row, is_hcp in zip(touched, is_covered.tolist(), strict=True)
    ]


def _sides(corners: np.ndarray) -> list[tuple[int, int]]:
    """The pairs among a hollow's ``corners`` (n, 3) that are not its diagonals."""
    arms = corners - corners[:, None]
    arms /= np.linalg.norm(arms, axis=2, keepdims=True) + 1e-12
    is_diagonal = (arms @ arms.swapaxes(1, 2) < _DIAGONAL) & arms.any(axis=2)[:, None] & arms.any(axis=2)[..., None]
    return [pair for pair in combinations(range(len(corners)), 2) if not is_diagonal[:, *pair].any()]


def write_sites(table: pd.DataFrame, path: PathLike, overwrite: bool = False, cell: Cell | None = None) -> None:
    """Write any of these tables as CSV; or that of all atoms of a ``cell`` as extended xyz, with an array a column."""
    suffix = Path(path).suffix.lower()
    if suffix not in (allowed := SUFFIXES if cell else SUFFIXES[:1]):
        raise InputError(f"{path} has an unknown format for this table: end its name in {' or '.join(allowed)}.")
    if not cell or suffix == ".csv":
        rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
        return write_table(path, [list(table), *rows], overwrite)
    from ase import Atoms
    from ase.io import write

    atoms = Atoms(cell.symbols, table[[*"xyz"]].to_numpy(), cell=cell.lattice, pbc=True)
    for name, column in table.drop(columns=["element", *"xyz"]).dropna(axis=1, how="all").items():
        atoms.new_array(name, np.array(column.tolist()))
    with writing(path, overwrite) as partial, partial.open("w", encoding="utf-8") as handle:
        write(handle, atoms, format="extxyz")
