"""A structure as the band model takes it: primitive, with its symmetry, its k-points and its structure constants."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from aiida_dospl.core.curves import first_of_each
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.lmto.exact import mean_value_point
from aiida_dospl.core.lmto.hamiltonian import FIELDS, Crystal
from aiida_dospl.core.lmto.selfconsistency import Filling
from aiida_dospl.core.lmto.structure_constants import crystal_field, screened_constants
from aiida_dospl.model.default.features import Features, Metal, site_features
from aiida_dospl.structures.bonds import BOND, Pairs, bond_weights
from aiida_dospl.structures.cell import Cell


@dataclass(frozen=True, eq=False)
class Geometry:
    """A primitive ``cell``, in the axes of the structure that it was made from, with its point group's ``rotations``.

    ``sites`` (atoms,) numbers its sets of equal atoms, and ``origins`` gives each atom of the structure's place in it.
    """

    cell: Cell
    rotations: np.ndarray
    sites: np.ndarray
    origins: np.ndarray
    metals: Mapping[str, Metal]
    hyper: Hyperparameters

    @classmethod
    def of(cls, cell: Cell, metals: Mapping[str, Metal], hyper: Hyperparameters, reduce: bool = True) -> "Geometry":
        """The same for every order of the atoms and every supercell. Atoms of opposite spin are not equal."""
        origins, rotations = np.arange(len(cell)), np.eye(3, dtype=np.intc)[None]
        if cell.vacuum.all():
            return cls(cell, rotations, _equal_atoms_of_particle(cell), origins, metals, hyper)
        symmetry = _symmetry(cell, hyper)
        if reduce:
            cell, origins = _primitive(cell, symmetry)
            symmetry = _symmetry(cell, hyper)
        sites = np.arange(len(cell))
        if symmetry is not None:
            sites = np.unique(symmetry.equivalent_atoms, return_inverse=True)[1]
            rotations = np.unique(symmetry.rotations, axis=0)
        if len(cell) > hyper.exact_atoms:  # The linear solver has no mesh, so a step or a wire is repeated.
            repeats = np.where(cell.vacuum, 1, np.ceil(hyper.least_period / cell.heights)).astype(int)
            images = np.array(list(np.ndindex(*repeats)))
            positions = ((images[:, None] + cell.positions) / repeats).reshape(-1, 3)
            atoms = np.tile(np.arange(len(cell)), len(images))
            cell = cell.take(atoms, repeats[:, None] * cell.lattice, positions)
            sites = sites[atoms]
        return cls(cell, rotations, sites, origins, metals, hyper)

    @property
    def is_symmetric(self) -> bool:
        """Whether symmetry saves any k-points or sites."""
        return len(self.rotations) > 1 or self.sites.max() + 1 < len(self.sites)

    @cached_property
    def symbols(self) -> np.ndarray:
        """(sites,): each site's element."""
        return np.array(self.cell.symbols)[first_of_each(self.sites)]

    def mesh_length(self, sites: int) -> float:
        """The size, in A, of the supercell that the dense mesh stands for if so many ``sites`` differ.

        Few sites need more k-points, as no disorder smooths their spectra.
        """
        length, few, least = self.hyper.mesh_length
        return max(length * (1 + few / np.sqrt(sites)), least)

    def mesh(self, density: str) -> np.ndarray:
        """The k-points and their weights, (k, 4), at one of the ``mesh_densities``.

        It is a whole mesh through the mean-value point, unless symmetry thins an ordinary one to under half of that.
        """
        hyper, periodic = self.hyper, ~self.cell.vacuum
        length = hyper.mesh_densities[density] * self.mesh_length(len(self.cell))
        sides = np.linalg.norm(self.cell.lattice, axis=1) * hyper.typical_radius / self.cell.bonds.radius
        lengths = np.array([[length], [length * hyper.mean_value_length]])
        counts, fewer = np.where(periodic, np.maximum(lengths / sides + 0.3, 1), 1).astype(int)  # rounded up from .7
        # A shifted mesh is the better one where there are few points, but breaks the symmetry of fcc and hcp.
        ordinary = self.mesh_of(counts, periodic & ((counts % 2 == 0) | (counts == 1)) & (counts < 8))
        if not periodic.any() or 2 * len(ordinary) < fewer.prod():
            return ordinary
        shift = mean_value_point(fewer[:, None] * self.cell.lattice, periodic)
        return np.c_[(np.array(list(np.ndindex(*fewer))) + shift) / fewer, np.full(fewer.prod(), 1 / fewer.prod())]

    def mesh_of(self, counts: np.ndarray, shifted: np.ndarray) -> np.ndarray:
        """The same for a Monkhorst-Pack mesh of ``counts`` (3,), which is ``shifted`` (3,) by half a step or not."""
        import spglib

        with warnings.catch_warnings(action="ignore"):  # of spglib's change to exceptions
            found: Any = spglib.get_stabilized_reciprocal_mesh(counts, self.rotations, is_shift=shifted.astype(int))
        points, weights = np.unique(found[0], return_counts=True)
        return np.c_[(found[1][points] + shifted / 2) / counts, weights / weights.sum()]

    def without_symmetry(self, mesh: np.ndarray) -> np.ndarray:
        """Each point of an irreducible ``mesh`` with all its images, as single orbitals need; k and -k count as one."""
        images = (mesh[:, :3] @ self.rotations).reshape(-1, 3)
        keys = np.minimum(*(np.rint(sign * images * 5040) % 5040 @ 5040 ** np.arange(3) for sign in (1, -1)))
        _, firsts, labels = np.unique(keys, return_index=True, return_inverse=True)
        weights = np.bincount(labels, np.tile(mesh[:, 3], len(self.rotations))) / len(self.rotations)
        return np.c_[images[firsts], weights]

    @cached_property
    def crystal(self) -> Crystal:
        """Raises ``LinAlgError`` if some atoms are far too close."""
        cell, hyper = self.cell, self.hyper
        atoms, pairs = np.arange(len(cell)), cell.surroundings
        radii, stretches = cell.bonds.lengths / BOND, pairs.stretches(cell.bonds.lengths)
        first, second = np.r_[atoms, pairs.first], np.r_[atoms, pairs.second]
        images = np.r_[np.zeros((len(cell), 3), int), pairs.images]
        constants = _screened(pairs, radii, np.array(hyper.screening))
        # Each coupling was screened from both of its ends, and the mean of the two is Hermitian.
        forth, back = np.lexsort((*images.T, second, first)), np.lexsort((*-images.T, first, second))
        constants[forth] = (constants[forth] + constants[back].swapaxes(1, 2)) / 2
        bonded = bond_weights(stretches)
        beyond = (1 - bonded) * np.interp(stretches, hyper.second_shell, (1, 0))
        shells = np.c_[np.zeros((2, len(cell))), [bonded, beyond]]
        pair_arrays = first, second, images, constants, np.r_[0 * atoms, stretches], shells
        return Crystal(cell.lattice, cell.positions, self.sites, radii, *pair_arrays, self._fields())

    def _fields(self) -> np.ndarray:
        """(atoms, FIELDS, 9, 9): the shapes of the potential that each atom's neighbours make."""
        cell, bonds, pairs = self.cell, self.cell.bonds, self.cell.bonds.pairs
        by_element = {symbol: self.metals[symbol].traits(self.hyper)["valence"] for symbol in cell.counts}
        valences = np.array([by_element[symbol] for symbol in cell.symbols])
        strengths = bonds.weights * pairs.stretches(bonds.lengths) ** -self.hyper.field_power
        plain = scipy.sparse.csr_array(
            (strengths, (pairs.first, np.arange(len(strengths)))), (len(cell), len(strengths))
        )
        contrast = plain * (valences[pairs.second] - valences[pairs.first])
        directions = pairs.vectors / pairs.distances[:, None]
        fields = [crystal_field(directions, contrast if "valence" in name else plain, *FIELDS[name]) for name in FIELDS]
        return np.stack(fields, axis=1, dtype=np.float32)

    @cached_property
    def features(self) -> Features:
        """Of each site."""
        return site_features(self.cell, self.crystal, self.metals, self.hyper)

    @cached_property
    def filling(self) -> Filling:
        """The sites' electrons."""
        crystal, metals = self.crystal, [self.metals[symbol] for symbol in self.symbols]
        usual = {metal: metal.textbook(self.hyper)["d_electrons"] for metal in set(metals)}
        valences, d_electrons = np.transpose([(metal.valence, usual[metal]) for metal in metals])
        return Filling(crystal.shares, valences, d_electrons, crystal.mean @ (crystal.fields[:, :2] ** 2).sum((2, 3)))

    @cached_property
    def textbook(self) -> np.ndarray:
        """(sites, PARAMETERS): the first guess, to which the fitted terms are added."""
        radii = self.crystal.mean @ self.crystal.radii
        parts = [self.metals[symbol].parameters(radii, self.hyper) for symbol in self.cell.counts]
        return np.array(parts)[np.searchsorted(list(self.cell.counts), self.symbols), np.arange(len(radii))]


def _screened(pairs: Pairs, radii: np.ndarray, screening: np.ndarray) -> np.ndarray:
    """(atoms + pairs, 9, 9): each atom with itself, and then the pairs. Equal clusters are screened once."""
    count = len(radii)
    result, known = np.empty((count + len(pairs.first), 9, 9), np.float32), {}
    starts = np.searchsorted(pairs.first, np.arange(count + 1))
    clusters = np.c_[pairs.vectors, radii[pairs.second]] / radii[pairs.first, None]
    rounded = np.rint(1e4 * clusters + 0.123).astype(np.int32)
    order = np.lexsort((*rounded.T, pairs.first))
    for atom in range(count):
        cluster_pairs = order[starts[atom] : starts[atom + 1]]
        if (key := rounded[cluster_pairs].tobytes()) not in known:
            cluster = np.r_[[[0, 0, 0, 1]], clusters[cluster_pairs]]
            known[key] = screened_constants(cluster[:, :3], cluster[:, 3], screening)
        result[np.r_[atom, count + cluster_pairs]] = known[key]
    return result


def _symmetry(cell: Cell, hyper: Hyperparameters) -> Any:
    """spglib's dataset, or None if it finds none."""
    import spglib

    if len(cell) > hyper.most_atoms:
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            structure: Any = cell.lattice, cell.positions, cell.species
            return spglib.get_symmetry_dataset(structure, hyper.symmetry_tolerance)
        except Exception:  # which class it raises depends on the version
            return None


def _primitive(cell: Cell, symmetry: Any) -> tuple[Cell, np.ndarray]:
    """The smallest cell with the shortest vectors, and each atom's place in it."""
    from ase.geometry import minkowski_reduce

    origins = np.arange(len(cell)) if symmetry is None else symmetry.mapping_to_primitive
    kept = first_of_each(origins)
    lattice = np.array(minkowski_reduce(symmetry.primitive_lattice if len(kept) < len(cell) else cell.lattice)[0])
    positions = cell.positions @ cell.lattice @ np.linalg.inv(lattice)
    offsets = (positions - positions[kept][origins] + 0.5) % 1 - 0.5
    means = np.transpose([np.bincount(origins, axis) for axis in offsets.T]) / np.bincount(origins)[:, None]
    return cell.take(kept, lattice, (positions[kept] + means) % 1), origins


def _equal_atoms_of_particle(cell: Cell) -> np.ndarray:
    """By their surroundings and their distance from the centre, since spglib knows no fivefold axes."""
    places = cell.unwrapped
    distances = np.linalg.norm(places - places.mean(axis=0), axis=1)
    return np.unique(np.c_[cell.signatures.round(4), distances.round(2)], axis=0, return_inverse=True)[1]
