"""The solver for large cells, whose time is linear in the atoms: the kernel polynomial method with probing.

A site's spectrum follows from the moments <i|T_n(H)|i> of Chebyshev polynomials (Weisse et al., Rev. Mod. Phys. 78,
275, 2006). Atoms that lie far apart share a colour, and are probed by the same vectors with random signs (Tang and
Saad, Numer. Linear Algebra Appl. 19, 485, 2012). What they see of each other is noise, which averages out over atoms.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import scipy

from aiida_dospl.core.curves import first_of_each, single
from aiida_dospl.core.lmto.hamiltonian import ENERGIES, STEP, Crystal, Hamiltonian, OneSpin, Spectra
from aiida_dospl.core.lmto.structure_constants import MOMENTUM

_COLOURS_AT_ONCE, _ATOMS_AT_ONCE, _ROWS_AT_ONCE = 8, 8, 500  # so that the work stays in the processor's cache
_MARGIN = 0.5  # eV beyond the estimated ends of the spectrum
_REACH = 2.5  # the last moment, in standard deviations of the Gaussian's Fourier transform


@dataclass(frozen=True, eq=False)
class ChebyshevSolver:
    """Probes with this many ``colours``, for a Gaussian of standard deviation ``resolution`` in eV.

    ``periodic`` (3,) marks the axes without vacuum. Along those, the colours take turns with periodic and with
    antiperiodic boundaries, which are the k-points where the Hamiltonian is real.
    """

    colours: int
    resolution: float
    periodic: tuple[bool, ...]

    def noise(self, crystal: Crystal, image_length: float) -> float:
        """The variance of a site's spectrum, over that with one colour.

        It comes from atoms of the same colour, and from an atom's own images, as from one colour at ``image_length``.
        """
        periods = np.linalg.norm(crystal.lattice[list(self.periodic)], axis=1)
        return (len(crystal.shares) > self.colours) / self.colours + float(((image_length / periods) ** 3).sum())

    def spectra(self, hamiltonian: Hamiltonian, orbitals: bool = False) -> Spectra:
        """One atom of each site is probed. The batches of colours are shared among the processor's cores."""
        crystal, generator = hamiltonian.crystal, np.random.default_rng(0)
        shuffled = generator.permutation(len(crystal))
        probed = shuffled[first_of_each(crystal.sites[shuffled])]
        colours = _colouring(crystal, probed, self.colours)
        signs = generator.choice(single([-1, 1]), (len(probed), 9))
        operators = _operators(hamiltonian, probed, orbitals)
        points = list(product(*((0, 1) if periodic else (0,) for periodic in self.periodic)))
        count = min(math.ceil((colours.max() + 1) / _COLOURS_AT_ONCE / len(points)) * len(points), colours.max() + 1)
        values = np.zeros((hamiltonian.spins, *operators.shape[:2], len(ENERGIES)), np.float32)
        for number, point in enumerate(points[:count]):
            hopping = _hopping(hamiltonian, np.array(point))
            batches = [np.flatnonzero(colours % count == batch) for batch in range(number, count, len(points))]
            for total, spin in zip(values, hamiltonian.by_spin(), strict=True):
                matrix = _Matrix(hopping, spin, self.resolution)
                jobs = ([array[rows] for rows in batches] for array in (probed, colours // count, signs, operators))
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    for rows, moments in zip(batches, pool.map(matrix.moments, *jobs), strict=True):
                        total[rows] = moments @ matrix.series
        return Spectra(values, self.resolution)


def _colouring(crystal: Crystal, atoms: np.ndarray, count: int) -> np.ndarray:
    """Each of the ``atoms`` in turn takes the colour that is the least crowded around it."""
    positions, colours = single(crystal.positions[atoms]), np.zeros(len(atoms), int)
    crowding, lattice = np.zeros((count, len(atoms)), np.float32), single(crystal.lattice)
    for atom in np.lexsort(positions.round(2).T):
        colours[atom] = crowding[:, atom].argmin()
        offsets = positions - positions[atom]
        crowding[colours[atom]] += (np.square((offsets - np.rint(offsets)) @ lattice).sum(axis=1) + 1) ** -2
    return colours


def _operators(hamiltonian: Hamiltonian, atoms: np.ndarray, orbitals: bool) -> np.ndarray:
    """(atoms, channels, 81): the three shells, and then the operators within the d shell."""
    within_d = hamiltonian.d_operators(orbitals)[atoms]
    operators = np.zeros((len(within_d), 3 + within_d.shape[1], 9, 9), np.float32)
    operators[:, MOMENTUM, range(9), range(9)] = 1
    operators[:, 3:, 4:, 4:] = within_d
    return operators.reshape(*operators.shape[:2], 81)


def _hopping(hamiltonian: Hamiltonian, point: np.ndarray) -> Any:
    """S + S O S in blocks, without the smallest. ``point`` is 1 where a boundary is antiperiodic."""
    crystal, count = hamiltonian.crystal, len(hamiltonian.crystal)
    keys, places = np.unique(crystal.first * count + crystal.second, return_inverse=True)
    phases = scipy.sparse.csr_array((single(1 - 2 * (crystal.images @ point % 2)), (places, np.arange(len(places)))))
    blocks = (phases @ hamiltonian.hopping.constants.reshape(-1, 81)).reshape(-1, 9, 9)
    columns = keys % count
    starts = np.searchsorted(keys // count, np.arange(count + 1))
    dressed = blocks * hamiltonian.hopping.distortions.reshape(-1, 9, 1)[keys // count]
    dressed[keys // count == columns] += np.eye(9, dtype=np.float32)
    right, parts = scipy.sparse.bsr_array((dressed, columns, starts), (9 * count,) * 2), []
    for first in range(0, count, _ROWS_AT_ONCE):
        ends = starts[first : first + _ROWS_AT_ONCE + 1]
        span = slice(ends[0], ends[-1])
        part = (
            scipy.sparse.bsr_array((blocks[span], columns[span], ends - ends[0]), (9 * len(ends) - 9, 9 * count))
            @ right
        )
        rows = np.repeat(np.arange(len(ends) - 1), np.diff(part.indptr))
        kept = np.linalg.norm(part.data, axis=(1, 2)) > hamiltonian.hyper.least_hopping
        kept |= part.indices == first + rows
        parts.append((first + rows[kept], part.indices[kept], part.data[kept]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


class _Matrix:
    """One spin's Hamiltonian, scaled so that its energies lie between -1 and 1, with a row of blocks for each atom."""

    def __init__(self, hopping: Any, spin: OneSpin, resolution: float) -> None:
        (rows, columns, blocks), roots, count = hopping, spin.roots.reshape(-1, 9), len(spin.onsite)
        blocks = blocks * roots[rows, :, None] * roots[columns, None]
        blocks[rows == columns] += spin.onsite
        starts = np.searchsorted(rows, np.arange(count + 1))
        guess = single(np.random.default_rng(0).normal(size=9 * count))
        low, high = scipy.sparse.linalg.eigsh(
            scipy.sparse.bsr_array((blocks, columns, starts)), 2, which="BE", v0=guess, tol=5e-3
        )[0]
        self.centre = float(high + low) / 2
        self.half_width = float(high - low) / 2 + _MARGIN
        blocks[rows == columns] -= single(self.centre * np.eye(9))
        blocks *= 2 / self.half_width
        self.parts = []
        for first in range(0, count, _ATOMS_AT_ONCE):
            ends = starts[first : first + _ATOMS_AT_ONCE + 1]
            places = ends[:-1, None] + np.arange(np.diff(ends).max())
            real = places < ends[1:, None]
            padded = (blocks[places * real] * real[:, :, None, None]).swapaxes(1, 2).reshape(len(places), 9, -1)
            self.parts.append((slice(first, first + len(places)), columns[places * real], padded))
        self.count, self.orders = count, int(_REACH * self.half_width / resolution)

    def moments(self, atoms: np.ndarray, colours: np.ndarray, signs: np.ndarray, operators: np.ndarray) -> np.ndarray:
        """(atoms, channels, orders), by T_n+1 = 2 H T_n - T_n-1 on nine vectors for each of the atoms' colours."""
        vectors = np.zeros((self.count, 9, 9 * (colours.max() + 1)), np.float32)
        columns, earlier = 9 * colours[:, None] + np.arange(9), np.zeros_like(vectors)
        vectors[atoms[:, None], np.arange(9), columns] = signs
        result = np.empty((*operators.shape[:2], self.orders), np.float32)
        for order in range(self.orders):
            blocks = vectors[atoms[:, None], :, columns] * signs[:, :, None]
            result[..., order] = np.vecdot(operators, blocks.reshape(-1, 1, 81))
            for rows, neighbours, matrix in self.parts:
                gathered = vectors.take(neighbours, axis=0).reshape(len(matrix), -1, vectors.shape[2])
                np.subtract(matrix @ gathered, earlier[rows], out=earlier[rows])
            vectors, earlier = earlier if order else earlier / 2, vectors
        return result

    @cached_property
    def series(self) -> np.ndarray:
        """(orders, ENERGIES): each moment's part of the mean spectrum around each point, with the last ones tapered."""
        edges = np.r_[-np.inf, ENERGIES[1:] - STEP / 2, ENERGIES[-1] + STEP / 2]
        angles = np.arccos(np.clip((edges - self.centre) / self.half_width, -1, 1))
        order = np.arange(self.orders)[:, None]
        below = np.where(order, 2 * np.sin(order * angles) / np.maximum(order, 1), angles) / np.pi
        return single(-np.diff(below) / STEP * np.clip(5 * (1 - order / self.orders), 0, 1))
