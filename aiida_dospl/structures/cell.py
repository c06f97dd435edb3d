"""The one type of atomic structure: a periodic cell as plain arrays, with what its bonds say about each atom."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from ase.data import atomic_numbers

from aiida_dospl.errors import InputError
from aiida_dospl.structures.adapters import LEAST_MOMENT, VACUUM, structure_arrays
from aiida_dospl.structures.bonds import FULL_WEIGHT, Bonds, Pairs, find_bonds, find_pairs
from aiida_dospl.structures.composition import format_formula
from aiida_dospl.structures.lattices import Miller, miller_of_plane

if TYPE_CHECKING:
    from pymatgen.core import Structure

MAX_ATOMS = 200_000
EXPOSED = 0.12
"""An atom that lacks more than this share of its bonds is at the surface: two of twelve, or one of eight."""
REACH = 1.81
"""How far an atom's surroundings reach, in bond lengths: between the third and fourth shell of fcc and of bcc."""
_MIN_VOLUME, _MIN_HEIGHT, _MAX_LENGTH = 2.0, 0.2, 2000.0  # A^3 per atom, A, A
_MAX_CELLS = 1e6  # further out, a position has too few digits left
_BONDS: WeakValueDictionary[bytes, Bonds] = WeakValueDictionary()  # by geometry, for as long as any cell has them


@dataclass(frozen=True, eq=False)
class Cell:
    """A bulk crystal, a slab or a particle. Make one with :meth:`of`.

    :param lattice: (3, 3), a cell vector in each row, in A.
    :param positions: (atoms, 3), as fractions of those vectors.
    :param moments: (atoms,), the collinear magnetic moments that it came with, in Bohr magnetons.
    :param node: the AiiDA StructureData that it was read from, so that results can be linked to it.
    """

    lattice: np.ndarray
    positions: np.ndarray
    symbols: tuple[str, ...]
    moments: np.ndarray | None = None
    node: Any = None

    def __post_init__(self) -> None:
        if not 0 < len(self) <= MAX_ATOMS:
            raise InputError(f"The structure has {len(self):,} atoms: give one with 1 to {MAX_ATOMS:,}.")
        if not (np.isfinite(self.lattice).all() and np.isfinite(self.positions).all()):
            raise InputError("The structure has NaN or infinite coordinates: correct its cell and positions.")
        if abs(self.positions).max() > _MAX_CELLS:
            raise InputError(f"An atom lies {abs(self.positions).max():.3g} cells away: correct the positions.")
        lengths = np.linalg.norm(self.lattice, axis=1)
        if self.volume < _MIN_VOLUME * len(self) or lengths.max() > _MAX_LENGTH or self.heights.min() < _MIN_HEIGHT:
            sides = " x ".join(f"{length:.3g}" for length in lengths)
            raise InputError(f"A cell of {sides} A with {len(self)} atoms is no solid: give the cell in angstrom.")

    def __len__(self) -> int:
        return len(self.symbols)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"node": None}  # AiiDA's nodes cannot be pickled

    @classmethod
    def of(cls, structure: Any) -> "Cell":
        """Convert a pymatgen Structure or Molecule, ASE Atoms or an AiiDA StructureData."""
        if isinstance(structure, cls):
            return structure
        return cls(*structure_arrays(structure), node=structure if hasattr(structure, "uuid") else None)

    def to_structure(self) -> "Structure":
        """The same cell as a pymatgen Structure."""
        from pymatgen.core import Structure

        properties = None if self.moments is None else {"magmom": self.moments.tolist()}
        return Structure(self.lattice, self.symbols, self.positions, site_properties=properties)

    def take(self, atoms: np.ndarray, lattice: np.ndarray, positions: np.ndarray) -> "Cell":
        """Some of the atoms, by index, at new fractional ``positions`` in another ``lattice``."""
        symbols = tuple(np.array(self.symbols)[atoms].tolist())
        return Cell(lattice, positions, symbols, None if self.moments is None else self.moments[atoms])

    @property
    def counts(self) -> dict[str, int]:
        """The number of atoms of each element, in alphabetical order."""
        return dict(sorted(Counter(self.symbols).items()))

    @property
    def element_indices(self) -> np.ndarray:
        """(atoms,): the place of each atom's element in :attr:`counts`."""
        return np.unique(self.symbols, return_inverse=True)[1]

    @property
    def volume(self) -> float:
        """In A^3."""
        return abs(float(np.linalg.det(self.lattice)))

    @property
    def heights(self) -> np.ndarray:
        """The distances between the cell's opposite faces, (3,), in A."""
        return 1 / np.linalg.norm(np.linalg.inv(self.lattice), axis=0)

    def _widest_gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """Along each axis, where the widest gap between atoms starts and how wide it is; both (3,), as fractions."""
        planes = np.sort(self.positions % 1, axis=0)
        gaps = np.diff(planes, axis=0, append=planes[:1] + 1)
        return planes[gaps.argmax(axis=0), range(3)], gaps.max(axis=0)

    @cached_property
    def vacuum(self) -> np.ndarray:
        """For each of the three axes, whether a layer of vacuum lies across it."""
        return self._widest_gaps()[1] * self.heights >= VACUUM

    @property
    def unwrapped(self) -> np.ndarray:
        """The positions, (atoms, 3) in A, with a slab or particle in one piece even if the cell's faces cut it."""
        is_above = self.vacuum & (self.positions % 1 > self._widest_gaps()[0])
        return (self.positions % 1 - is_above) @ self.lattice

    @property
    def shape(self) -> str:
        """``bulk`` with no vacuum, ``slab`` with vacuum across one axis, and ``particle`` with more."""
        return ("bulk", "slab", "particle", "particle")[int(self.vacuum.sum())]

    @cached_property
    def bonds(self) -> Bonds:
        """Which atoms are bonded, and how strongly. Cells that differ only in their elements share these."""
        key = self.lattice.tobytes() + self.positions.tobytes()
        return _BONDS.get(key) or _BONDS.setdefault(key, find_bonds(self.lattice, self.positions))

    @property
    def lattice_name(self) -> str | None:
        """``fcc``, ``bcc`` or ``hcp``; None for any other structure."""
        return self.bonds.lattice.name if self.bonds.lattice else None

    @property
    def miller(self) -> Miller | None:
        """The Miller indices of a slab; None for other shapes, and where they cannot be told."""
        if self.shape != "slab" or not self.bonds.lattice:
            return None
        return miller_of_plane(self.lattice[~self.vacuum], self.bonds.lattice)

    @cached_property
    def coordination(self) -> np.ndarray:
        """Each atom's coordination number, (atoms,): 12 inside fcc and hcp, and 8 inside bcc."""
        return np.bincount(self.bonds.whole.first, minlength=len(self))

    @cached_property
    def undercoordination(self) -> np.ndarray:
        """The share of its bond weights that each atom lacks, (atoms,): 0 inside a metal, and 0.25 on fcc (111)."""
        return 1 - self.bonds.sum() / FULL_WEIGHT

    @property
    def is_surface(self) -> np.ndarray:
        """For each atom of a slab or particle, whether it is at the surface."""
        return self.coordination < (1 - EXPOSED) * (8 if self.lattice_name == "bcc" else 12)

    @property
    def generalised_coordination(self) -> np.ndarray:
        """Each atom's neighbours, counted by their own shares of bonds (Calle-Vallejo et al., 2014): 7.5 on (111)."""
        return self.bonds.sum(1 - self.undercoordination[self.bonds.pairs.second])

    def neighbour_shares(self, elements: Sequence[str]) -> np.ndarray:
        """(atoms, elements): each element's share of every atom's bonds. An atom with none counts as its own."""
        kinds = np.array(self.symbols) == np.array(elements)[:, None]
        return np.transpose([self.bonds.mean(is_kind[self.bonds.pairs.second], is_kind) for is_kind in kinds])

    @cached_property
    def antiparallel(self) -> np.ndarray:
        """For each atom, whether its moment opposes the cell's; in an antiferromagnet, that of the first atom."""
        if self.moments is None:
            return np.zeros(len(self), dtype=bool)
        moments = np.where(abs(self.moments) > LEAST_MOMENT, self.moments, 0)
        majority = moments.sum().round(6) or moments[(moments != 0).argmax()]
        return moments * majority < 0

    @property
    def species(self) -> np.ndarray:
        """(atoms,): a number that atoms share if they are of one element and one spin direction."""
        return 2 * self.element_indices + self.antiparallel

    @cached_property
    def surroundings(self) -> Pairs:
        """The pairs of atoms within :data:`REACH`."""
        pairs = find_pairs(self.lattice, self.positions, REACH * self.bonds.lengths.max())
        return pairs.where(pairs.stretches(self.bonds.lengths) < REACH)

    @cached_property
    def signatures(self) -> np.ndarray:
        """A number for each atom, which two atoms share only if their elements, spins and surroundings agree.

        It does not change if the cell is scaled, turned or repeated. As in the Weisfeiler-Lehman test of graphs, each
        atom starts from a label, and three times over mixes in its neighbours' numbers, the nearer ones more.
        """
        pairs = self.surroundings
        labels = np.array([atomic_numbers.get(symbol, 0) for symbol in self.symbols]) + self.antiparallel / 2
        nearness = 1 - pairs.stretches(self.bonds.lengths) / REACH
        signatures = labels
        for _ in range(3):
            signatures = labels + np.bincount(pairs.first, nearness * np.sin(signatures[pairs.second] / 3), len(self))
        return signatures

    def same_structure(self, other: "Cell", tolerance: float = 0.01) -> bool:
        """Whether both are one crystal, slab or particle, whatever their orientation, supercell and order of atoms.

        ``tolerance`` is about the share of a bond length by which atoms may differ in position.
        """
        if abs(self.bonds.length / other.bonds.length - 1) > tolerance or self.lattice_name != other.lattice_name:
            return False
        shares = gcd(len(self), len(other))  # The same sites must make up the same shares of both.
        ours, theirs = (np.sort(cell.signatures).reshape(shares, -1) for cell in (self, other))
        return bool(max(abs(ours - theirs[:, :1]).max(), abs(theirs - ours[:, :1]).max()) < tolerance)

    def difference(self, other: "Cell", tolerance: float) -> str | None:
        """What keeps this from being a copy of ``other``, atom by atom and to ``tolerance`` in A; None if it is one."""
        if self.symbols != other.symbols:
            return f"{format_formula(self.counts)}, in its own order of atoms"
        if abs(self.lattice - other.lattice).max() > tolerance:
            return "a cell of another size or shape"
        return "atoms at other positions" if other.distances_to(self.positions).max() > tolerance else None

    def distances_to(self, positions: np.ndarray) -> np.ndarray:
        """From each atom to the nearest image of one fractional position, (3,), or of its own, (atoms, 3); in A."""
        return np.linalg.norm(((positions - self.positions + 0.5) % 1 - 0.5) @ self.lattice, axis=-1)

    @cached_property
    def fingerprint(self) -> str:
        """A checksum, which is equal for exact copies."""
        moments = np.zeros(0) if self.moments is None else self.moments
        numbers = np.r_[self.lattice.ravel(), self.positions.ravel(), moments].round(6) + 0.0  # -0.0 becomes 0.0
        return hashlib.sha256(numbers.tobytes() + " ".join(self.symbols).encode()).hexdigest()[:16]
