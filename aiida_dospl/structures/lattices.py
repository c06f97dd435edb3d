"""The lattices fcc, bcc and hcp and their planes: which lattice a structure has, and Miller indices.

A lattice is recognised by matching the atoms' neighbour shells with ideal ones, as in polyhedral template matching
(Larsen, Schmidt and Schiotz, 2016). A shell need not be complete here, so that thin slabs are recognised too.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from ase.data import atomic_numbers, reference_states

from aiida_dospl.errors import InputError
from aiida_dospl.structures.composition import NON_METALS

LATTICES = ("fcc", "bcc", "hcp")
PRIMITIVE = {"fcc": (1 - np.eye(3)) / 2, "bcc": 0.5 - np.eye(3), "hcp": np.eye(3)}
"""The rows of each primitive cell, in units of the conventional one, to which Miller indices refer."""
CLOSE_PACKED = {"fcc": (1, 1, 1), "bcc": (0, 1, 1), "hcp": (0, 0, 2)}
_AXES = {
    "fcc": np.eye(3) / 2**0.5,
    "bcc": np.eye(3) * 0.549,  # so that its twelve nearest neighbours are one bond away in the mean
    "hcp": np.array([[1 / 3, 0, 0], [-1 / 6, 3**0.5 / 6, 0], [0, 0, (2 / 3) ** 0.5]]),
}
"""For each lattice, three steps along its conventional axes, in bond lengths. Whole steps reach every neighbour."""
_STEPS = {"fcc": (2, 2, 2), "bcc": (2, 2, 2), "hcp": (3, 3, 2)}  # how many of those steps make each axis
_WORST_MISFIT = 0.17  # bond lengths, rms; an icosahedron misses fcc by 0.22, and displacements of 0.2 A give 0.13
_UNDECIDED = 0.01  # bond lengths: fcc and hcp fit alike, as they do at the surface of (111)
_MAJORITY = 0.6  # of the atoms; a structure with less on one lattice has none
_PARALLEL = 0.9  # the cosine between the c axes of two atoms in one grain
Miller = tuple[int, int, int]
MAX_INDEX = 99
LOW_INDEX = ((1, 0, 0), (1, 1, 0), (1, 1, 1))
"""The three simplest surfaces of a cubic metal, between which all others lie."""


class Lattice(NamedTuple):
    """``name`` is fcc, bcc or hcp, and ``axes`` (3, 3) has the vectors of its conventional cell as rows, in A."""

    name: str
    axes: np.ndarray


def own_lattice(element: str) -> str | None:
    """The metal's lattice at room temperature, or ``None`` if that is none of fcc, bcc and hcp (Mn, Ga, Sn)."""
    symmetry = (reference_states[atomic_numbers[element]] or {}).get("symmetry")
    return symmetry if symmetry in LATTICES and element not in NON_METALS else None


def ideal_crystal(name: str, bond: float) -> tuple[np.ndarray, np.ndarray]:
    """A lattice's primitive cell with this ``bond`` length in A: its vectors (3, 3), and its fractional positions."""
    positions = [[0, 0, 0], [1 / 3, 2 / 3, 0.5]] if name == "hcp" else [[0.0, 0, 0]]
    return bond * PRIMITIVE[name] @ (np.diag(_STEPS[name]) @ _AXES[name]), np.array(positions)


def recognise_lattice(shells: np.ndarray, bond: float) -> Lattice | None:
    """The lattice that most atoms lie on. Each atom votes for the ideal neighbour shell that fits its own best.

    ``shells`` (atoms, neighbours, 3) holds the vectors to each atom's neighbours, padded with zeros, and ``bond`` is
    the typical bond length; both are in A.

    Other crystals, glasses, mixed stackings and clusters without an inside have none. Nor do icosahedra and decahedra,
    until they are so large that most of their atoms lie within the fcc grains.
    """
    if not len(shells):
        return None
    shells, frames = shells / bond, _own_frames(shells)
    matches = [_match(shells, frames, name) for name in _AXES]
    misfits = np.array([misfit for misfit, _ in matches])
    votes = np.where(misfits.min(axis=0) < _WORST_MISFIT, misfits.argmin(axis=0), -1)
    # An atom that fits fcc and hcp alike does not vote.
    voters = (abs(misfits[0] - misfits[2]) > _UNDECIDED) | ~np.isin(votes, (0, 2))
    for index, (name, (misfit, rotations)) in enumerate(zip(_AXES, matches, strict=True)):
        agreed, rotation = voters & (votes == index), rotations[misfit.argmin()]
        if name == "hcp":  # the twin planes of fcc are hcp too, but face different ways
            agreed &= abs(rotations[:, :, 2] @ rotation[:, 2]) > _PARALLEL
        if agreed.sum() > _MAJORITY * voters.sum():
            # Fit the axes to the bonds of all these atoms, which averages their displacements away.
            vectors = shells[agreed].reshape(-1, 3)
            steps = np.rint(vectors @ rotation @ np.linalg.inv(_AXES[name]))
            return Lattice(name, np.linalg.lstsq(steps / _STEPS[name], vectors * bond)[0])
    return None


def _frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Orthonormal axes, (n, 3, 3), from n pairs of vectors: along their sum, in their plane, and across it."""
    along, across = first + second, np.cross(first, second)
    frames = np.stack([along, np.cross(across, along), across], axis=1)
    return frames / (np.linalg.norm(frames, axis=2, keepdims=True) + 1e-12)


def _own_frames(shells: np.ndarray) -> np.ndarray:
    """Each atom's own axes, from its nearest neighbour and the neighbour that is nearest to that one."""
    gaps = np.linalg.norm(shells[:, 1:] - shells[:, :1], axis=2) + 1e3 * ~shells[:, 1:].any(axis=2)
    return _frames(shells[:, 0], shells[np.arange(len(shells)), 1 + gaps.argmin(axis=1)])


@cache
def _template(name: str) -> tuple[np.ndarray, np.ndarray]:
    """An ideal atom's neighbours out to the second shell, (n, 3), and all distinct axes that it could have."""
    steps = np.array(list(product(range(-4, 5), repeat=3)))
    if name == "hcp":
        sites = ((steps[:, :2] - np.outer(steps[:, 2] % 2, (1, 2))) % 3 == 0).all(axis=1)
    else:
        sites = steps.sum(axis=1) % 2 == 0 if name == "fcc" else np.ptp(steps % 2, axis=1) == 0
    points = steps[sites] @ _AXES[name]
    lengths = np.linalg.norm(points, axis=1)
    points, near = points[(lengths > 0) & (lengths < 1.5)], points[(lengths > 0) & (lengths < 1.2)]
    gaps = np.linalg.norm(near[:, None] - near, axis=2)
    first, second = np.nonzero((gaps > 0) & (gaps < 1.2))
    frames = _frames(near[first], near[second])
    views = {frozenset(map(tuple, (points @ frame.T).round(3))): frame for frame in frames}
    return points, np.array(list(views.values()))


def _match(shells: np.ndarray, frames: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each shell's rms distance from a lattice, in bond lengths, and the rotation that takes it there."""
    points, views = _template(name)
    present, atoms = np.asarray(shells.any(axis=2)), np.arange(len(shells))
    # Try each of the ideal axes, and pair every neighbour with the nearest ideal one.
    overlaps = (shells @ frames.swapaxes(1, 2))[:, None] @ (views @ points.T) - (points**2).sum(axis=1) / 2
    view = (overlaps.max(axis=3) * present[:, None]).sum(axis=2).argmax(axis=1)
    ideal = points[overlaps[atoms, view].argmax(axis=2)] * present[..., None]
    count = present.sum(axis=1) + 1

    def products(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The covariance, (atoms, 3, 3), of two shells with their central atom, which is displaced like any other."""
        means = one.sum(axis=1)[:, :, None] * other.sum(axis=1)[:, None] / count[:, None, None]
        return one.swapaxes(1, 2) @ other - means

    left, singular, right = np.linalg.svd(products(shells, ideal))  # Kabsch's rotation, with a free scale
    real, other = (np.trace(products(part, part), axis1=1, axis2=2) for part in (shells, ideal))
    return np.sqrt(abs(other - singular.sum(axis=1) ** 2 / real) / count), left @ right


def miller_numbers(value: str | Sequence[Any]) -> list[float]:
    """The numbers in an index as it was typed: four if it is hexagonal, and none if it cannot be read."""
    try:
        if isinstance(value, str):
            text = value.strip("()[]{} ")
            pieces = re.findall(r"-?\d", text) if re.fullmatch(r"(-?\d)+", text) else re.split(r"[\s,;]+", text)
        else:
            pieces = list(value)
        return [float(piece) for piece in pieces]
    except (TypeError, ValueError):
        return []


def parse_miller(value: str | Sequence[Any]) -> Miller:
    """Three indices from ``(2, 1, 1)``, ``"211"``, ``"-2 1 1"`` or ``"(2,1,1)"``; hexagonal ``"0001"`` too."""
    numbers = miller_numbers(value)
    if len(numbers) == 4 and sum(numbers[:3]) == 0:
        del numbers[2]  # the third of four hexagonal indices follows from the first two
    if len(numbers) != 3 or not any(numbers) or not all(n.is_integer() and abs(n) <= MAX_INDEX for n in numbers):
        raise InputError(
            f"{value!r} is not a Miller index: give three whole numbers up to {MAX_INDEX}, not all zero, as (2, 1, 1)."
        )
    return int(numbers[0]), int(numbers[1]), int(numbers[2])


def format_miller(miller: Sequence[int]) -> str:
    """``(211)``, or ``(10 1 1)`` where the digits would run together."""
    separator = "" if all(0 <= index < 10 for index in miller) else " "
    return f"({separator.join(map(str, miller))})"


def canonical_miller(miller: Sequence[int], lattice: str | None = None) -> Miller:
    """The facet, one index for all that name it: (2, 1, 1) for (112), (-2 1 1) and (422) of a cubic metal."""
    a, b, c = (index // math.gcd(*miller) for index in miller)
    if lattice == "hcp":
        low, middle, _ = sorted(map(abs, (a, b, a + b)))
        return middle, low, abs(c)
    low, middle, high = sorted(map(abs, (a, b, c)))
    return high, middle, low


def miller_of_plane(vectors: np.ndarray, lattice: Lattice) -> Miller | None:
    """The plane of a slab's two periodic ``vectors`` (2, 3), in A; None if they are too distorted to tell."""
    steps = 1 if lattice.name == "hcp" else 2  # centred lattices also repeat after half an axis
    in_axes = steps * vectors @ np.linalg.pinv(lattice.axes)
    normal = np.cross(*np.rint(in_axes).astype(int))
    if abs(in_axes - np.rint(in_axes)).max() > 0.3 or not normal.any():
        return None
    return canonical_miller(normal.tolist(), lattice.name)
