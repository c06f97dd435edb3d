"""The structures of ASE, pymatgen and AiiDA as plain arrays, with the refusal of those that would mislead a model."""

from collections import Counter
from itertools import combinations
from typing import Any

import numpy as np
import scipy

from aiida_dospl.errors import InputError
from aiida_dospl.structures.composition import format_formula

VACUUM = 5.0
"""An empty layer at least this thick, in A, is vacuum. The widest gap between a bulk metal's planes is 4.3 A."""
MOMENTS = "magnetic_moments"
"""The attribute of a StructureData that holds its sites' moments, for which AiiDA has no place of its own."""
LEAST_MOMENT = 0.25
"""In Bohr magnetons. A smaller moment, as a magnet induces on its neighbours, says nothing of the magnetic order."""
_WHOLE = 0.99  # the occupancy from which a site holds a whole atom
_GAPS = 0.4, 0.28, 0.2, 0.1  # bond lengths between planes: wide for displaced atoms, narrow for stepped surfaces
_ADSORBATES = "H", "C", "N", "O", "F", "S", "Cl"
_NARROW, _WIDE = 4, 9  # atoms in a plane: small clusters match by chance below the first, and never from the second
_ROD = 2.0  # a round rod is this many times as long as it is wide


def structure_arrays(structure: Any) -> tuple[np.ndarray, np.ndarray, tuple[str, ...], np.ndarray | None]:
    """The cell vectors (3, 3) in A, the fractional positions (atoms, 3), the symbols and the magnetic moments."""
    check_whole_atoms(structure)
    moments = magnetic_moments(structure)
    if hasattr(structure, "frac_coords") and all(structure.pbc):  # pymatgen's Structure
        symbols = tuple(species.symbol for species in structure.species)
        return np.array(structure.lattice.matrix), np.array(structure.frac_coords), symbols, moments
    for converter in "get_ase", "to_ase_atoms":  # of AiiDA, and of pymatgen
        if hasattr(structure, converter):
            structure = getattr(structure, converter)()
    if not hasattr(structure, "get_chemical_symbols"):
        raise InputError(
            f"A {type(structure).__name__} is not a system: give a formula, a pymatgen Structure or ASE Atoms."
        )
    atoms = _with_vacuum(structure) if len(structure) and not structure.pbc.all() else structure
    return np.array(atoms.cell), atoms.get_scaled_positions(wrap=False), tuple(atoms.get_chemical_symbols()), moments


def _with_vacuum(atoms: Any) -> Any:
    """ASE's Atoms with vacuum along each axis that is not periodic, where they need not even have a cell vector."""
    room = atoms.cell.lengths() - np.ptp(atoms.positions, axis=0)
    is_boxed = atoms.cell.orthorhombic and room.min() >= VACUUM
    if not (atoms.pbc.any() or is_boxed) and is_slab_without_cell(atoms.positions, np.array(atoms.symbols)):
        raise InputError(
            f"{atoms.get_chemical_formula()} has equal layers as a slab has, but no periodic cell: give it with its "
            f"cell and pbc, as a POSCAR or extended xyz file; if it is a particle, give it a box with {VACUUM:g} A to "
            "spare along each axis."
        )
    atoms = atoms.copy()
    atoms.center(vacuum=2 * VACUUM, axis=np.flatnonzero(~atoms.pbc).tolist())
    return atoms


def check_whole_atoms(structure: Any) -> None:
    """Refuse partly occupied sites. ASE shows each as its commonest element, and keeps the rest in ``info``."""
    cure = "give a cell of whole atoms, or the formula"
    if getattr(structure, "is_alloy", False) or getattr(structure, "has_vacancies", False):
        raise InputError(f"The structure has partly occupied sites: {cure}.")
    if not getattr(structure, "is_ordered", True):
        amounts = structure.composition.get_el_amt_dict()
    elif not hasattr(structure, "arrays") or not (amounts := _partial_amounts(structure)):
        return
    formula = format_formula({element: amount / sum(amounts.values()) for element, amount in sorted(amounts.items())})
    raise InputError(f"The structure has partly occupied sites: {cure} {formula}.")


def _partial_amounts(atoms: Any) -> dict[str, float]:
    """Each element's amount, if ASE read a partly occupied site from a PDB or a CIF file; otherwise nothing."""
    symbols, amounts, partial = np.array(atoms.symbols), Counter[str](), False
    if "occupancy" in atoms.arrays:
        shares = atoms.arrays["occupancy"]
        partial = bool(((shares > 0) & (shares < _WHOLE)).any())
        return {symbol: shares[symbols == symbol].sum() for symbol in set(symbols) if partial}
    if not isinstance(sites := atoms.info.get("occupancy"), dict):
        return {}
    kinds = atoms.arrays.get("spacegroup_kinds", atoms.get_tags()).astype(str)
    for kind, shares in sites.items():
        placed = symbols[kinds == str(kind)]
        if len(set(placed)) > 1:  # the user has since put whole atoms on these sites
            amounts.update(placed.tolist())
        elif len(placed):
            amounts.update({element: share * len(placed) for element, share in shares.items()})
            partial |= max(shares.values()) < _WHOLE
    return dict(amounts) if partial else {}


def magnetic_moments(structure: Any) -> np.ndarray | None:
    """The initial moments, or else a calculation's, (atoms,) in Bohr magnetons; None if there are only zeros."""
    if hasattr(structure, "site_properties"):  # pymatgen
        sources = [structure.site_properties.get(name) for name in ("magmom", "final_magmom")]
        sources.append([getattr(species, "spin", None) for species in structure.species])
    elif hasattr(structure, "arrays"):  # ASE
        sources = [structure.arrays.get(name) for name in ("initial_magmoms", "magmoms", "magmom")]
        sources.append(getattr(structure.calc, "results", {}).get("magmoms"))
    else:
        sources = [structure.base.attributes.get(MOMENTS, None)] if hasattr(structure, "get_ase") else []
    for source in sources:
        if source is not None and (moments := _collinear(source)).any():
            if len(moments) != len(getattr(structure, "sites", structure)):
                raise InputError(f"The structure has {len(moments)} magnetic moments: give one for each atom, or none.")
            return moments
    return None


def _collinear(source: Any) -> np.ndarray:
    """Numbers stay as they are, and vectors become their components along the common axis."""
    try:
        moments = np.array([0.0 if m is None else getattr(m, "global_moment", m) for m in source], dtype=float)
    except (TypeError, ValueError):
        moments = np.array([np.nan])
    if not np.isfinite(moments).all():
        raise InputError("The structure's magnetic moments are not all numbers: correct or remove them.")
    if moments.ndim == 1 or not moments.any():
        return moments
    axis = moments[np.linalg.norm(moments, axis=1).argmax()]
    axis = axis * np.sign(axis[abs(axis).argmax()]) / np.linalg.norm(axis)
    if np.linalg.norm(moments - np.outer(moments @ axis, axis), axis=1).max() > 2 * LEAST_MOMENT:
        raise InputError(
            "The structure's magnetic moments are not collinear: give them along one axis, or remove them."
        )
    return moments @ axis


def is_slab_without_cell(positions: np.ndarray, symbols: np.ndarray) -> bool:
    """Whether atoms at Cartesian ``positions`` are a slab that has lost its cell, as in a plain xyz file.

    Every atomic plane of a periodic slab has the same number of atoms, whereas a particle's planes taper or alternate.
    So the planes are counted across the three axes, and across the directions of the lattice. Lengths are in bonds.
    """
    positions = positions[~np.isin(symbols, _ADSORBATES)]
    if len(positions) < 3 or not np.isfinite(positions).all():
        return False
    distances, neighbours = scipy.spatial.KDTree(positions).query(positions, min(13, len(positions)))
    if not (bond := np.median(distances[:, 1:3])):
        return False
    positions, bonded = positions / bond, distances < 1.25 * bond
    normals = np.r_[np.eye(3), _lattice_normals((positions[neighbours] - positions[:, None]) * bonded[..., None])]
    heights = normals @ positions.T
    atoms, spacings = np.transpose([_planes(along) for along in heights])
    extents, start = np.ptp(heights, axis=1), positions.min(axis=0)
    short, middle, long = np.sqrt(abs(np.linalg.eigvalsh(np.cov(positions.T))))
    # A slab as programs write it starts at the origin along two axes, and after its vacuum along the third.
    if atoms[start.argmax()] and start.max() > 1 > np.sort(abs(start))[1]:
        return True
    # A narrow cell leaves a column along z: longer or more loosely bonded than a cluster, but no straight chain.
    if 0 < atoms[2] < _NARROW and extents[2] > 2 and middle > 0.1:
        return bool(bonded[:, 1:].sum(axis=1).mean() < min(4, len(positions) / 2) or len(positions) >= 8 * atoms[2])
    # Equal planes of few atoms count only across an axis, or if there are more than three of them.
    is_axis = np.arange(len(atoms)) < 3
    layered = (atoms >= _WIDE) | (atoms >= _NARROW) & (is_axis | (len(positions) > 3 * atoms))
    if not layered.any() or _is_cube_or_square_rod(normals, layered, spacings, extents):
        return False
    is_round_rod = _ROD * middle < long and middle < 1.15 * short and atoms.max() > _NARROW
    return not is_round_rod


def _lattice_normals(bonds: np.ndarray) -> np.ndarray:
    """Unit vectors along an inner atom's bonds, and across any two; ``bonds`` is (atoms, n, 3), padded with zeros."""
    shell = bonds[bonds.any(axis=2).sum(axis=1).argmax()]
    shell = shell[shell.any(axis=1)]
    pool = np.r_[shell, bonds[:: len(bonds) // 500 + 1].reshape(-1, 3)]
    for _ in range(2):  # the mean over all like bonds is free of the atoms' displacements
        alike = np.linalg.norm(shell[:, None] - pool, axis=2) < 0.25
        shell = alike @ pool / alike.sum(axis=1, keepdims=True)
    normals = np.r_[shell, np.cross(shell[:, None], shell)[np.triu_indices(len(shell), 1)]]
    normals = normals[np.linalg.norm(normals, axis=1) > 0.5]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return normals[~np.tril(abs(normals @ normals.T) > 0.995, -1).any(axis=1)]


def _planes(heights: np.ndarray) -> tuple[int, float]:
    """From the atoms' ``heights`` along a direction: the atoms in each plane, or 0 if they differ, and the spacing."""
    heights, spacing = np.sort(heights), 0.0
    for gap in _GAPS:
        starts = np.flatnonzero(np.diff(heights, prepend=-np.inf) > gap)
        counts = np.diff(starts, append=len(heights))
        if len(counts) < 2:
            continue
        steps = np.diff(np.add.reduceat(heights, starts) / counts)
        thin = heights[starts + counts - 1] - heights[starts] < 0.55 * np.median(steps)
        if thin.all() and steps.max() < 1.6 * steps.min():
            spacing = spacing or steps.mean()
            if _are_equal(counts):
                return counts.max(), steps.mean()
        for outer in [0, 1], [-1, -2]:  # the layers that were held fixed, under a surface that has rebuilt itself
            first, second = counts[outer]
            if first == second >= _WIDE and thin[outer].all() and len(heights) % first == 0 and len(counts) > 2:
                return first, steps[outer[0]]
    return 0, spacing


def _are_equal(counts: np.ndarray) -> bool:
    """Whether three or more planes, or two wide ones, have equal ``counts``, but for adatoms or one vacancy."""
    full = counts.max()
    odd = np.flatnonzero(counts < full)
    if len(odd) == 1 and len(counts) > 3 and full >= _NARROW:
        return bool(counts[odd[0]] == full - 1 or (odd[0] in (0, len(counts) - 1) and counts[odd[0]] <= full / 2))
    return not len(odd) and (len(counts) > 2 or full >= _WIDE)


def _is_cube_or_square_rod(normals: np.ndarray, layered: np.ndarray, spacings: np.ndarray, extents: np.ndarray) -> bool:
    """These particles are often stacked from whole cubic cells, and so have equal planes along the cube's axes."""
    spacing = spacings[layered].max()
    for axes in map(list, combinations(np.flatnonzero(abs(spacings - spacing) < 0.05 * spacing), 3)):
        frame, (short, middle, long) = normals[axes], np.sort(extents[axes])
        if abs(frame @ frame.T - np.eye(3)).max() < 0.1 and (abs(normals[layered] @ frame.T).max(axis=1) > 0.99).all():
            return bool(middle - short < spacing / 2 and not middle + spacing / 2 < long < 1.5 * middle)
    return False
