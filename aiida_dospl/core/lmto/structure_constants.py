"""How the s, p and d orbitals of different atoms couple, as far as the geometry decides it.

The structure constants are those of the tight-binding LMTO method (Andersen and Jepsen, Phys. Rev. Lett. 53, 2571,
1984). An atom's nine orbitals are s, x, y, z, xy, yz, xz, x2-y2 and 3z2-r2, in the axes of the structure.
"""

from functools import cache
from itertools import product

import numpy as np
import scipy

from aiida_dospl.core.curves import single

MOMENTUM = np.repeat([0, 1, 2], [1, 3, 5])
"""Each orbital's angular momentum."""
SHELLS = slice(0, 1), slice(1, 4), slice(4, 9)
"""The s, the p and the d orbitals."""

_POWERS = np.array([powers for powers in product(range(5), repeat=3) if sum(powers) <= 4])
_ODD_FACTORIAL = np.array([1, 1, 3, 15, 105])  # (2l - 1)!!


def _orbitals(vectors: np.ndarray) -> np.ndarray:
    """The real solid harmonics at ``vectors`` (n, 3), scaled so that a shell's squares sum to r^2l; (n, 9)."""
    x, y, z = vectors.T
    d = np.sqrt(3) * np.c_[x * y, y * z, x * z, (x**2 - y**2) / 2]
    return np.c_[np.ones(len(x)), vectors, d, z**2 - (x**2 + y**2) / 2]


def _monomials(vectors: np.ndarray) -> np.ndarray:
    """x^a y^b z^c up to the fourth degree; (n, 35)."""
    powers = np.ones((5, *vectors.T.shape), vectors.dtype)
    for degree in range(1, 5):
        powers[degree] = powers[degree - 1] * vectors.T
    return (powers[_POWERS[:, 0], 0] * powers[_POWERS[:, 1], 1] * powers[_POWERS[:, 2], 2]).T


@cache
def _multipoles() -> np.ndarray:
    """The part of each product of two orbitals that has momentum l, as a polynomial of degree l; (5, 35, 9, 9)."""
    heights, weights = np.polynomial.legendre.leggauss(5)  # with ten angles, exact up to degree nine
    z, angle = np.repeat(heights, 10), np.tile(np.arange(10) * np.pi / 5, 5)
    directions = np.c_[np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z]
    orbitals = _orbitals(directions) * np.sqrt(2 * MOMENTUM + 1)
    products = np.einsum("u,ua,ub->uab", np.repeat(weights, 10) / 20, orbitals, orbitals).reshape(-1, 81)
    table = np.zeros((5, len(_POWERS), 81))
    for degree in range(5):
        projector = (2 * degree + 1) * np.polynomial.Legendre.basis(degree)(directions @ directions.T)
        terms = _POWERS.sum(axis=1) == degree
        table[degree, terms] = np.linalg.lstsq(_monomials(directions)[:, terms], projector @ products)[0]
    return table.reshape(5, -1, 9, 9)


@cache
def _bare_table() -> np.ndarray:
    total, factorials = MOMENTUM[:, None] + MOMENTUM, _ODD_FACTORIAL[MOMENTUM]
    factors = -2 * (-1.0) ** MOMENTUM * _ODD_FACTORIAL[total] / np.outer(factorials, factorials)
    table = sum(multipole * (total == degree) for degree, multipole in enumerate(_multipoles())) * factors
    return table.reshape(-1, 81).astype(np.float32)


def bare_constants(vectors: np.ndarray) -> np.ndarray:
    """The unscreened couplings, (n, 9, 9), to atoms at ``vectors`` (n, 3) in Wigner-Seitz radii; zero on the site."""
    squares = (vectors**2).sum(axis=1, keepdims=True)
    squares[squares == 0] = np.inf
    return ((_monomials(vectors / squares) / np.sqrt(squares)) @ _bare_table()).reshape(-1, 9, 9)


def screened_constants(places: np.ndarray, radii: np.ndarray, screening: np.ndarray) -> np.ndarray:
    """The short-ranged couplings S = S0 (1 - alpha S0)^-1 of a cluster's first atom to all of them; (n, 9, 9).

    ``places`` (n, 3) and the Wigner-Seitz ``radii`` (n,) are in units of the first atom's radius. ``screening`` is
    alpha for s, p and d. Raises ``LinAlgError`` if some atoms are far too close.
    """
    places, alpha, size = places.astype(np.float32), screening[MOMENTUM], 9 * len(places)
    bare = bare_constants((places - places[:, None]).reshape(-1, 3)).reshape(len(places), -1, 9, 9)
    scales = (radii[:, None] ** (MOMENTUM + 0.5)).astype(np.float32)
    matrix = -bare.swapaxes(1, 2).reshape(size, size)
    matrix[np.diag_indices(size)] = (1 / (alpha * scales**2)).ravel()
    _, columns, failed = scipy.linalg.lapack.sposv(matrix.T, np.eye(size, 9, dtype=np.float32), overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("The structure constants cannot be screened.")
    blocks = columns.reshape(-1, 9, 9).swapaxes(1, 2) / (alpha[:, None] * alpha * scales[:, None])
    blocks[0] -= np.diag(1 / alpha)
    return blocks


def between(shells: str) -> np.ndarray:
    """(9, 9): true between the orbitals of two shells, such as ``"pd"``, in either order."""
    one, other = ("spd".index(shell) == MOMENTUM for shell in shells)
    return np.outer(one, other) | np.outer(other, one)


def crystal_field(directions: np.ndarray, strengths: np.ndarray, shells: str, multipole: int) -> np.ndarray:
    """How neighbours in ``directions`` (n, 3) mix two ``shells`` of an atom, by one multipole of their potential.

    ``strengths`` is a sparse (atoms, n) matrix of each neighbour's weight. The result is (atoms, 9, 9).
    """
    table = _multipoles()[multipole] * between(shells) / (2 * multipole + 1)
    return np.tensordot(strengths @ _monomials(directions), table, 1)


def two_centre_shapes(directions: np.ndarray) -> np.ndarray:
    """The Slater-Koster factors of the sigma, pi and delta integrals of bonds along ``directions``; (3, n, 9, 9).

    A shell's sigma orbital is the harmonics' value along the bond, and its two pi orbitals their slopes across it.
    """
    along = _orbitals(directions)
    slopes = np.stack([_orbitals(directions + step) - _orbitals(directions - step) for step in np.eye(3) / 2], axis=1)
    across = (slopes - directions[:, :, None] * (directions[:, None] @ slopes)) / np.sqrt([1, 1, 3])[MOMENTUM]
    sigma, pi = along[:, :, None] * along[:, None], across.swapaxes(1, 2) @ across
    shapes = np.array([sigma, pi, (np.eye(9) - sigma - pi) * between("dd")], dtype=np.float32)
    return shapes * single(-1) ** MOMENTUM.astype(np.float32)
