"""The exact solver, which diagonalises the Hamiltonian at each k-point. Its time grows as the cube of the atoms.

The eigenvectors also give the slopes of the spectra that a fit needs, by first-order perturbation theory. A change dH
moves state m by <m|dH|m>, and changes its share <m|W|m> of a channel W by 2 Re sum_n <m|W|n> <n|dH|m> / (E_m - E_n).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import scipy

from aiida_dospl.core.curves import mixing_matrix, single, slices
from aiida_dospl.core.lmto.hamiltonian import (
    CENTRES,
    D_CENTRE,
    DISTORTIONS,
    ENERGIES,
    FIELD,
    HOPPING,
    STEP,
    WIDTHS,
    Crystal,
    Hamiltonian,
    OneSpin,
    Spectra,
)
from aiida_dospl.core.lmto.structure_constants import MOMENTUM, SHELLS

_CHUNK = 150_000  # matrix elements at a time, which then fit the processor's cache
_TO_SHELLS = np.eye(3, dtype=np.float32)[:, MOMENTUM]
_SLOPE_CHUNK = 1_500_000  # the same for the slopes
_DEGENERATE = 1e-3  # eV; states closer than this do not mix
_Factors = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class ExactSolver:
    """``mesh`` (k-points, 4) has the fractional coordinates and the weights of the k-points."""

    mesh: np.ndarray

    def spectra(self, hamiltonian: Hamiltonian, orbitals: bool = False) -> Spectra:
        """Each state is shared between the two nearest points of the energy grid."""
        crystal, spins, operators = hamiltonian.crystal, hamiltonian.by_spin(), hamiltonian.d_operators(orbitals)
        sums = BlochSum(crystal, hamiltonian.hopping.constants)
        values = np.zeros((len(spins), len(ENERGIES), len(crystal) * (3 + operators.shape[1])), np.float32)
        for points in chunks(self.mesh, _CHUNK // (9 * len(crystal)) ** 2 + 1):
            hopping = second_order(sums.at(points), hamiltonian.hopping.distortions)
            for total, spin in zip(values, spins, strict=True):
                energies, vectors = diagonalise(hopping, spin)
                wanted = states_below(energies, ENERGIES[-1])
                shares = characters(vectors[..., :wanted], operators) * points[:, 3, None, None].astype(np.float32)
                total += onto_grid(energies[:, :wanted]).T @ shares.reshape(-1, shares.shape[-1]) / STEP
        by_site = [crystal.mean @ total.T.reshape(len(crystal), -1) for total in values]
        return Spectra(np.reshape(by_site, (len(spins), len(crystal.shares), -1, len(ENERGIES))))


def mean_value_point(lattice: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """The k-point, (3,), at which the nearest shells of lattice vectors cancel: Baldereschi, PRB 7, 5212 (1973).

    A mesh that is shifted by this point of its own supercell has a third of the error of one with as many points
    that is centred, unless symmetry thins the latter.
    """
    vectors = np.array(list(product(*(range(-2, 3) if repeats else [0] for repeats in periodic))))
    lengths = np.linalg.norm(vectors @ lattice, axis=1)
    lengths /= lengths[lengths > 0].min()
    vectors, lengths = (array[(lengths > 0) & (lengths < 2.1)] for array in (vectors, lengths))
    points = np.array(list(product(*(np.arange(16) / 16 if repeats else [0] for repeats in periodic))))
    waves = np.cos(2 * np.pi * points @ vectors.T) / lengths**3
    same_shell = np.exp(-(((lengths[:, None] - lengths) / 0.05) ** 2))
    return points[np.vecdot(waves @ same_shell, waves).round(6).argmin()]


def chunks(mesh: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """The rows of ``mesh``, ``size`` at a time. Those where the Hamiltonian is real, and twice as quick, come apart."""
    real = _is_real(mesh)
    for points in mesh[real], mesh[~real]:
        yield from (points[rows] for rows in slices(len(points), size))


def _is_real(mesh: np.ndarray) -> np.ndarray:
    return (abs(2 * mesh[:, :3] - np.rint(2 * mesh[:, :3])) < 1e-9).all(axis=1)


class BlochSum:
    """The matrix in k-space of ``blocks`` (n, 9, 9) between a crystal's ``pairs`` of atoms, by default all."""

    def __init__(self, crystal: Crystal, blocks: np.ndarray, pairs: np.ndarray | slice = slice(None)) -> None:
        self.size = 9 * len(crystal)
        images, width = crystal.images[pairs], 2 * abs(crystal.images).max() + 1
        _, firsts, cells = np.unique(images @ width ** np.arange(3), return_index=True, return_inverse=True)
        rows, columns = (9 * atoms[pairs, None] + np.arange(9) for atoms in (crystal.first, crystal.second))
        places = (rows[:, :, None] * self.size + columns[:, None]).ravel()
        self.images = images[firsts]
        self.matrix: Any = scipy.sparse.coo_array(
            (blocks.ravel(), (np.repeat(cells, 81), places)), (len(firsts), self.size**2)
        )
        self.matrix = self.matrix.tocsr().T

    def at(self, points: np.ndarray) -> np.ndarray:
        """(k-points, 9 atoms, 9 atoms)."""
        phases = np.exp(2j * np.pi * self.images @ points[:, :3].T).astype(np.complex64)
        sums = self.matrix @ (phases.real.copy() if _is_real(points).all() else phases)
        return np.ascontiguousarray(sums.T).reshape(-1, self.size, self.size)


def second_order(constants: np.ndarray, distortions: np.ndarray) -> np.ndarray:
    """S + S O S."""
    return constants + (constants * distortions) @ constants


def diagonalise(hopping: np.ndarray, spin: OneSpin) -> tuple[np.ndarray, np.ndarray]:
    """The energies (k, states) and the eigenvectors (k, atoms, 9, states), from S + S O S at some k-points."""
    count, size, atoms = *hopping.shape[:2], np.arange(len(spin.onsite))
    matrices = hopping * np.outer(spin.roots, spin.roots)
    matrices.reshape(count, -1, 9, len(atoms), 9)[:, atoms, :, atoms] += spin.onsite[:, None]
    energies, solve = (
        np.empty((count, size), np.float32),
        scipy.linalg.lapack.cheevd if np.iscomplexobj(hopping) else scipy.linalg.lapack.ssyevd,
    )
    workspace = 3 * size * (size + 64)  # the default is too small for LAPACK's blocked code, and a third slower
    for index, matrix in enumerate(matrices):
        # LAPACK works in place on the transpose, which is the complex conjugate.
        energies[index], vectors, failed = solve(matrix.T, lwork=workspace, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("The band model has no solution.")
        matrix[:] = vectors.conj()
    return energies, matrices.reshape(count, -1, 9, size)


def states_below(energies: np.ndarray, top: float) -> int:
    """The most states below ``top`` at any of the k-points, and at least one."""
    return max(int((energies < top).sum(axis=1).max()), 1)


def characters(vectors: np.ndarray, operators: np.ndarray) -> np.ndarray:
    """(k, states, atoms * channels): each state's share of every atom's s, p and d shell and of its ``operators``."""
    count, atoms, _, states = vectors.shape
    shares = _TO_SHELLS @ np.square(abs(vectors))
    if operators.size:
        applied = (operators.reshape(atoms, -1, 5) @ vectors[:, :, 4:]).reshape(count, atoms, -1, 5, states)
        shares = np.concatenate([shares, (applied * vectors[:, :, None, 4:].conj()).real.sum(axis=3)], axis=2)
    return shares.reshape(count, -1, states).swapaxes(1, 2)


def onto_grid(energies: np.ndarray) -> Any:
    """Sparse (energies.size, ENERGIES): linear interpolation. States above the grid drop out; those below pile up."""
    places = np.maximum(energies.reshape(-1, 1) - single(ENERGIES[0]), 0) / single(STEP)
    points = np.floor(places) + single([0, 1])
    shares = (1 - abs(places - points)) * (points < len(ENERGIES))
    return mixing_matrix(np.minimum(points, len(ENERGIES) - 1).astype(np.int32), shares, len(ENERGIES))


def derivatives(
    hamiltonian: Hamiltonian, mesh: np.ndarray, groups: np.ndarray, filters: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """The slopes of the groups' mean spectra, seen through ``filters`` (ENERGIES, n), by some parameters of each group.

    ``groups`` (atoms,) numbers sets of whole sites, and ``columns`` are places in ``HAMILTONIAN``: those of the centres
    and of the first two fields, and any others. The result is (spins, groups, channels, n, groups, columns), with the
    channels s, p and d, and with spin the two fields.
    """
    crystal, spins = hamiltonian.crystal, hamiltonian.by_spin()
    members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
    sums, shapes = BlochSum(crystal, hamiltonian.hopping.constants), {}
    if np.isin(HOPPING, columns).any():
        corrections = zip(HOPPING, crystal.corrections(hamiltonian.hyper), strict=True)
        shapes = {column: BlochSum(crystal, blocks, pairs) for column, (pairs, blocks) in corrections}
    channels = np.searchsorted(columns, [*CENTRES, *FIELD[: 2 * (len(spins) - 1)]])
    top = ENERGIES[np.flatnonzero(abs(filters).max(axis=1) > 1e-3 * abs(filters).max())[-1]]
    tables = single(filters / STEP), single(np.gradient(filters / STEP, STEP, axis=0))
    size, matrices = 9 * len(crystal), len(members) * len(columns)
    result = np.zeros((len(spins), len(members) * len(channels) * matrices, filters.shape[1]), np.float32)
    for points in chunks(mesh, _SLOPE_CHUNK // (matrices * size**2) + 1):
        constants = sums.at(points)
        corrected = {column: shape.at(points) for column, shape in shapes.items()}
        hopping = second_order(constants, hamiltonian.hopping.distortions)
        for total, spin in zip(result, spins, strict=True):
            energies, vectors = diagonalise(hopping, spin)
            factors = dict(_factors(hamiltonian, spin, energies, vectors, constants, corrected, columns))
            parts = [
                [[side[:, atoms].reshape(len(points), -1, size) for side in factors[c]] for c in columns]
                for atoms in members
            ]
            wanted = states_below(energies, top)
            step = max(_SLOPE_CHUNK // (matrices * size), 32)
            for states in slices(wanted, step):
                mixing, shifting = _response(parts, energies, states, channels)
                grid = onto_grid(energies[:, states])
                weights = single(points[:, 3, None, None])
                for change, table in zip((mixing, shifting), tables, strict=True):
                    total += (change * weights).reshape(-1, len(total)).T @ (grid @ table)
    result = result.reshape(len(spins), len(members), len(channels), len(members), len(columns), -1)
    result[..., np.searchsorted(columns, D_CENTRE), :] = result[..., :3, :].sum(axis=-2)  # s and p count from d
    return np.moveaxis(result, -1, 3) / np.bincount(groups).astype(np.float32).reshape(-1, 1, 1, 1, 1)


def _factors(
    hamiltonian: Hamiltonian,
    spin: OneSpin,
    energies: np.ndarray,
    vectors: np.ndarray,
    constants: np.ndarray,
    corrections: dict[int, np.ndarray],
    columns: np.ndarray,
) -> Iterator[tuple[int, _Factors]]:
    """For each parameter, L and R, (k, atoms, rows, states), such that an atom's part of <m|dH|n> is L^H R."""

    def times(matrix: np.ndarray, states: np.ndarray) -> np.ndarray:
        return (matrix @ states.reshape(matrix.shape)).reshape(vectors.shape)

    def both(*sides: np.ndarray) -> _Factors:
        return np.concatenate(sides, axis=2), np.concatenate(sides[::-1], axis=2)

    hopped = vectors * energies[:, None, None] - spin.onsite @ vectors  # D (S + S O S) D, applied
    scaled = vectors * spin.roots.reshape(-1, 9, 1)
    coupled = times(constants, scaled)
    for shell, centre, width, distortion in zip(SHELLS, CENTRES, WIDTHS, DISTORTIONS, strict=True):
        yield centre, (vectors[:, :, shell],) * 2
        yield width, both(vectors[:, :, shell], hopped[:, :, shell])
        yield distortion, (coupled[:, :, shell],) * 2
    for number, column in enumerate(FIELD):
        if column in columns:
            yield column, (vectors, hamiltonian.crystal.fields[:, number] @ vectors)
    dressed = scaled + 2 * hamiltonian.hopping.distortions.reshape(-1, 9, 1) * coupled
    for column, shape in corrections.items():
        yield column, both(scaled / 4, dressed / 4, times(shape, scaled), times(shape, dressed))


def _response(
    parts: list[list[list[np.ndarray]]], energies: np.ndarray, states: slice, channels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For some ``states``: the change of their shares, and their shares times their shifts; (k, states, all slopes)."""
    count, size = energies.shape
    changes = np.empty((count, len(parts), len(parts[0]), states.stop - states.start, size), parts[0][0][0].dtype)
    for group, factors in enumerate(parts):
        for column, (left, right) in enumerate(factors):
            np.matmul(left[..., states].conj().swapaxes(1, 2), right, out=changes[:, group, column])
    gaps = energies[:, states, None] - energies[:, None]
    # The derivative by a band centre, or by a field, is also the operator of that channel.
    weighted = changes[:, :, channels] * (2 * gaps / (gaps**2 + _DEGENERATE**2))[:, None, None]
    weighted, flat = (array.reshape(count, -1, *array.shape[3:]).view(np.float32) for array in (weighted, changes))
    mixing = weighted.transpose(0, 2, 1, 3) @ flat.transpose(0, 2, 3, 1)
    shifts = np.moveaxis(changes[..., states].diagonal(axis1=3, axis2=4).real, -1, 1)
    shifting = shifts[..., channels].reshape(*mixing.shape[:3], 1) * shifts.reshape(*mixing.shape[:2], 1, -1)
    return mixing.reshape(*mixing.shape[:2], -1), shifting.reshape(*mixing.shape[:2], -1)
