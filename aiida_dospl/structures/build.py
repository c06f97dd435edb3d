"""Building the structure of a recipe: ideal crystals, intermetallics, slabs and quasirandom alloys."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk, find_optimal_cell_shape, make_supercell, sort, surface
from ase.data import atomic_numbers, reference_states
from ase.geometry import minkowski_reduce
from ase.neighborlist import neighbor_list

from aiida_dospl.errors import InputError
from aiida_dospl.output import PathLike, check_writable, writing
from aiida_dospl.structures.composition import measured_volume, periodic_table
from aiida_dospl.structures.lattices import CLOSE_PACKED, PRIMITIVE, format_miller, own_lattice
from aiida_dospl.structures.system import System

HEAVIEST = 96  # Curium.
_SHELLS = 3  # of neighbours, in which a quasirandom cell is made like a random alloy
_SHUFFLES, _ROUNDS, _SWAPS = 5000, 40, 100  # the search for one: arrangements tried, then rounds of so many swaps


def target_of(system: System) -> str:
    """A system's composition and surface, such as 'Cu0.25Ni0.75(111)', whatever its lattice and cell."""
    if system.facet:
        return system.formula + format_miller(system.facet)
    return system.formula if system.assumed_shape == "bulk" else f"{system.formula} {system.shape}"


@dataclass(frozen=True)
class Recipe:
    """One bulk cell or slab. ``Design`` makes recipes; equal recipes give equal structures.

    :param counts: atoms of each element in the cell. For an intermetallic, in its primitive cell.
    :param lattice: 'fcc', 'bcc' or 'hcp'.
    :param volume: Å³ per atom.
    :param ordering: the intermetallic's type, such as 'L12', or ``None`` for a random alloy or a pure metal.
    :param repeat: the primitive cells in a bulk intermetallic's cell, or the repeats of a slab in its plane.
    :param slab: for a slab, its ``miller`` indices, ``layers`` and ``vacuum``.
    :param seed: for the arrangement of a random alloy.
    """

    counts: Mapping[str, int]
    lattice: str
    volume: float
    ordering: str | None = None
    repeat: int = 1
    slab: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0

    @property
    def formula(self) -> str:
        """Such as 'Cu8Ni24'; a pure metal is its symbol."""
        if len(self.counts) == 1:
            return next(iter(self.counts))
        return "".join(f"{element}{count}" for element, count in sorted(self.counts.items()))

    @property
    def cell_counts(self) -> Mapping[str, int]:
        """Atoms of each element in the whole cell, of an intermetallic too."""
        return Counter(self.build().symbols) if self.ordering else self.counts

    @property
    def fractions(self) -> dict[str, float]:
        """Atomic fraction of each element."""
        return {element: count / sum(self.counts.values()) for element, count in sorted(self.counts.items())}

    @property
    def target(self) -> str:
        """The composition and surface: recipes that share it differ in lattice or ordering."""
        return target_of(System(self.counts, miller=self.slab.get("miller"), lattice=self.lattice))

    @property
    def name(self) -> str:
        """Such as 'Cu8Ni24_fcc', 'Ni3Pt1_L12' or 'Cu_fcc_211'; valid as a link label and as a file name."""
        indices = [str(index).replace("-", "m") for index in self.slab.get("miller", ())]  # m for minus
        miller = ("_" if any(len(index) > 1 for index in indices) else "").join(indices)
        return "_".join(filter(None, [self.formula, self.ordering or self.lattice, miller]))

    def as_dict(self) -> dict[str, Any]:
        """Plain data, from which ``Recipe(**data)`` restores the recipe."""
        return asdict(self)

    def build(self) -> Atoms:
        """The structure, with its sites sorted by element."""
        parent = primitive_cell(self.lattice, self.volume, self.formula if len(self.counts) == 1 else None)
        built = sort(self._build_slab(parent) if self.slab else self._build_bulk(parent))
        positions = built.get_scaled_positions().round(10) % 1
        return Atoms(built.numbers, cell=built.cell[:].round(10) + 0.0, scaled_positions=positions, pbc=True)

    def _build_bulk(self, parent: Atoms) -> Atoms:
        if self.ordering:
            cell = ordered_cell(parent, self.ordering, self.counts)
            return compact_supercell(cell, len(cell) * self.repeat) if self.repeat > 1 else cell
        atoms = sum(self.counts.values())
        cell = compact_supercell(parent, atoms) if atoms > len(parent) else parent
        return random_alloy(cell, self.counts, self.seed, atoms)

    def _build_slab(self, parent: Atoms) -> Atoms:
        crystal = ordered_cell(parent, self.ordering, self.counts) if self.ordering else parent
        slab = widen(cut_slab(crystal, parent, self.lattice, **self.slab), self.repeat)
        return slab if self.ordering else random_alloy(slab, self.counts, self.seed, self.repeat)


def random_alloy(cell: Atoms, counts: Mapping[Any, int], seed: int, group: int) -> Atoms:
    """``cell``, filled so that each run of ``group`` sites, a slab's plane, is closest to the whole's composition."""
    # Deal each element's atoms evenly along the list of sites.
    spread = sorted(((i + 0.5) / count, element) for element, count in counts.items() for i in range(count))
    cell.symbols[:] = [element for _, element in spread]
    return cell if len(counts) == 1 else quasirandom(cell, seed, group)


class Ordering(NamedTuple):
    """An intermetallic, as a supercell of its parent lattice.

    ``matrix`` multiplies the parent's primitive cell. ``ratio`` holds the sites of each sublattice, most first, and
    ``minority`` the fractional positions, in the supercell, of those that follow the first sublattice.
    """

    lattice: str
    matrix: tuple[tuple[int, int, int], ...]
    ratio: tuple[int, ...]
    minority: tuple[tuple[float, float, float], ...]


ORDERINGS = {
    "L10": Ordering("fcc", ((0, 0, 1), (-1, 1, 0), (-1, -1, 1)), (1, 1), ((0.5, 0.5, 0.5),)),
    "L11": Ordering("fcc", ((1, -1, 0), (0, 1, -1), (1, 1, 0)), (1, 1), ((0, 0, 0),)),
    "L12": Ordering("fcc", ((-1, 1, 1), (1, -1, 1), (1, 1, -1)), (3, 1), ((0, 0, 0),)),
    "D022": Ordering("fcc", ((-1, 1, 1), (1, -1, 1), (1, 1, 0)), (3, 1), ((0, 0, 0),)),
    "B2": Ordering("bcc", ((0, 1, 1), (1, 0, 1), (1, 1, 0)), (1, 1), ((0, 0, 0),)),
    "D03": Ordering("bcc", ((2, 1, 1), (1, 2, 1), (1, 1, 2)), (3, 1), ((0, 0, 0),)),
    "L21": Ordering("bcc", ((2, 1, 1), (1, 2, 1), (1, 1, 2)), (2, 1, 1), ((0, 0, 0), (0.5, 0.5, 0.5))),
    "D019": Ordering("hcp", ((2, 0, 0), (0, 2, 0), (0, 0, 1)), (6, 2), ((0, 0, 0), (2 / 3, 1 / 3, 0.5))),
}


def atomic_volume(element: str, constant: float | None = None) -> float:
    """Å³ per atom of the pure metal: as measured, or with the lattice constant ``constant`` (Å) on its own lattice."""
    if own_lattice(element):
        crystal = _own_crystal(element, constant)
        return float(crystal.get_volume() / len(crystal))
    species, volume = periodic_table(element), measured_volume(element)
    if not (volume and (species.is_metal or species.is_metalloid)) or species.Z > HEAVIEST or element in ("At", "Fr"):
        raise InputError(f"{element} is not a metal of known volume: give its structures as files.")
    return volume


def vegard_volume(counts: Mapping[str, int], volumes: Mapping[str, float]) -> float:
    """Å³ per atom from the metals' own, by Vegard's law: the lattice constant is linear in the composition."""
    lengths = [volumes[element] ** (1 / 3) for element in counts]
    return round(float(np.average(lengths, weights=list(counts.values())) ** 3), 6)


def primitive_cell(lattice: str, volume: float, element: str | None = None) -> Atoms:
    """The empty primitive cell at ``volume`` Å³ per atom; hcp has the c/a of ``element``, or else the ideal one."""
    crystal = _own_crystal(element) if element and own_lattice(element) == lattice else bulk("X", lattice, a=3.0)
    scale = (volume * len(crystal) / crystal.get_volume()) ** (1 / 3)
    positions = crystal.get_scaled_positions()
    return Atoms(numbers=[0] * len(crystal), cell=crystal.cell[:] * scale, scaled_positions=positions, pbc=True)


def compact_supercell(primitive: Atoms, atoms: int) -> Atoms:
    """The supercell of ``atoms`` sites that is closest to a cube: 2 x 2 x 2 cubes for 32 fcc or 16 bcc sites."""
    matrix = find_optimal_cell_shape(primitive.cell, atoms // len(primitive), "sc", lower_limit=-1, upper_limit=1)
    if matrix is None:  # The narrow search is a hundred times faster, but misses some prime sizes.
        matrix = find_optimal_cell_shape(primitive.cell, atoms // len(primitive), "sc")
    if matrix is None:
        raise InputError(f"Found no compact cell of {atoms} atoms: choose another number, such as a multiple of 4.")
    return make_supercell(primitive, matrix)


def oblique_supercell(primitive: Atoms, atoms: int, rank: int) -> Atoms:
    """Of the supercells of ``atoms`` sites with the longest shortest vector, that with this ``rank`` from zero.

    A cube folds the zone's corners onto its centre, and so misses the DOS of a random alloy by twice as much.
    """
    return make_supercell(
        primitive, _oblique_matrices(tuple(map(tuple, primitive.cell[:])), atoms // len(primitive))[rank]
    )


@cache
def _oblique_matrices(vectors: tuple[tuple[float, ...], ...], cells: int) -> list[np.ndarray]:
    shapes = {}
    for a, b in combinations_with_replacement(range(cells // 2 + 1), 2):
        matrix = np.array([[cells, 0, 0], [a, 1, 0], [b, 0, 1]])
        reduced, change = minkowski_reduce(matrix @ vectors)
        lengths = np.sort(np.linalg.norm(reduced, axis=1)).round(3)
        shapes[-lengths[0], lengths.sum().round(3)] = change @ matrix * round(np.linalg.det(change))
    return [shapes[key] for key in sorted(shapes)]


def ordered_cell(primitive: Atoms, ordering: str, counts: Mapping[str, int]) -> Atoms:
    """The primitive cell of an intermetallic on the parent lattice ``primitive``; ``counts`` are its atoms."""
    cell = make_supercell(primitive, np.array(ORDERINGS[ordering].matrix))
    majority, *others = sorted(counts, key=lambda element: (-counts[element], element))
    cell.symbols[:] = majority
    minority = [element for element in others for _ in range(counts[element])]
    for element, position in zip(minority, ORDERINGS[ordering].minority, strict=True):
        offsets = cell.get_scaled_positions() - position
        cell.symbols[int(np.abs(offsets - offsets.round()).sum(axis=1).argmin())] = element
    return cell


def _own_crystal(element: str, constant: float | None = None) -> Atoms:
    state: Any = reference_states[atomic_numbers[element]]
    return bulk(element, state["symmetry"], a=constant or state["a"], covera=state.get("c/a"))


def cut_slab(crystal: Atoms, parent: Atoms, lattice: str, miller: Sequence[int], layers: int, vacuum: float) -> Atoms:
    """The narrowest stoichiometric slab of ``crystal``, with its normal along z and its atoms from bottom to top.

    ``parent`` is the primitive cell of the ``lattice`` that ``crystal`` is built on. The slab is as thick as ``layers``
    close-packed planes, so that open surfaces, whose planes are closer, get more of them. It is cut where the planes
    are furthest apart, and ``vacuum`` Å separate it from its image.
    """
    reciprocal = np.linalg.inv(np.linalg.solve(PRIMITIVE[lattice], parent.cell[:]))
    # The same plane, in the indices of the crystal's own cell.
    indices = np.rint(2 * crystal.cell[:] @ reciprocal @ miller).astype(int)
    indices //= np.gcd.reduce(indices)
    period = 1 / np.linalg.norm(np.linalg.solve(crystal.cell[:], indices))
    thickness = layers / np.linalg.norm(reciprocal @ CLOSE_PACKED[lattice])
    repeats = max(1, int(thickness / period + 0.501))
    cuts = []
    for origin in crystal.positions:
        shifted = crystal.copy()
        shifted.translate(-origin)
        cuts.append(surface(shifted, indices, repeats, vacuum=vacuum / 2, tol=1e-6, periodic=True))
    # The thinnest slab was cut at the widest gap between planes.
    slab = min(cuts, key=lambda cut: round(cut.cell[2, 2], 4))
    return widen(slab[np.argsort(slab.positions[:, 2].round(4), kind="stable")], 1)


def widen(slab: Atoms, sites: int) -> Atoms:
    """``slab`` repeated ``sites`` times in its plane, as compactly as can be; the copies of an atom are consecutive."""
    widths = [width for width in range(1, sites + 1) if sites % width == 0]
    matrices = [
        _reduced(np.array([[width, 0, 0], [shear, sites // width, 0], [0, 0, 1]]), slab)
        for width in widths
        for shear in range(width)
    ]
    best = min(matrices, key=lambda matrix: round(float(np.square(matrix @ slab.cell[:]).sum()), 6))
    wide = make_supercell(slab, best, order="atom-major")
    wide.set_cell(wide.cell.standard_form()[0], scale_atoms=True)
    return wide


def _reduced(matrix: np.ndarray, slab: Atoms) -> np.ndarray:
    """The right-handed matrix of the same supercell with the shortest vectors in the plane."""
    reduced: np.ndarray = minkowski_reduce(matrix @ slab.cell[:], pbc=[True, True, False])[1] @ matrix
    reduced[2] = 0, 0, 1
    reduced[1] *= int(np.sign(np.linalg.det(reduced)))
    return reduced


def quasirandom(cell: Atoms, seed: int, group: int) -> Atoms:
    """A special quasirandom structure (Zunger et al., 1990): the arrangement with the most random pairs of atoms.

    Atoms move only within each run of ``group`` sites, such as a slab's plane. The best of many seeded shuffles is
    taken, and then improved by swapping two atoms at a time.
    """
    shells, generator = _neighbour_shells(cell), np.random.default_rng(seed)

    def best_of(arrangements: np.ndarray) -> np.ndarray:
        return arrangements[_short_range_order(arrangements, shells).round(9).argmin()]

    shuffles = np.tile(cell.numbers, (_SHUFFLES, 1))
    for start in range(0, len(cell), group):
        shuffles[:, start : start + group] = generator.permuted(shuffles[:, start : start + group], axis=1)
    numbers, rows = best_of(shuffles), np.arange(1, _SWAPS + 1)
    for _ in range(_ROUNDS):
        first = generator.integers(len(cell), size=_SWAPS)
        second = first - first % group + generator.integers(group, size=_SWAPS)
        swapped = np.tile(numbers, (_SWAPS + 1, 1))  # Row 0 stays as it is, and wins a tie.
        swapped[rows, first], swapped[rows, second] = numbers[second], numbers[first]
        numbers = best_of(swapped)
    return Atoms(numbers, cell.positions, cell=cell.cell, pbc=True)


def _neighbour_shells(cell: Atoms) -> np.ndarray:
    """How many images of site j lie in each neighbour shell of site i, (shells, sites, sites)."""
    spacing = cell.get_all_distances(mic=True)[np.triu_indices(len(cell), 1)].min()
    first, second, distances = neighbor_list("ijd", cell, 1.8 * spacing)
    distances = distances.round(4)
    radii = np.unique(distances)[:_SHELLS]
    shells = np.zeros((len(radii), len(cell), len(cell)))
    for shell, radius in zip(shells, radii, strict=True):
        np.add.at(shell, (first[distances == radius], second[distances == radius]), 1)
    return shells


def _short_range_order(arrangements: np.ndarray, shells: np.ndarray) -> np.ndarray:
    """For each row of atomic numbers, the squared distance of its pair probabilities from a random alloy's.

    Each shell counts a quarter as much as the one before.
    """
    occupied = (arrangements[:, None, :] == np.unique(arrangements[0])[:, None]).astype(float)  # (n, elements, sites)
    fractions = occupied[0].mean(axis=1)
    order = np.zeros(len(arrangements))
    for index, shell in enumerate(shells):
        pairs = occupied @ shell @ occupied.transpose(0, 2, 1) / shell.sum()
        order += ((pairs - np.outer(fractions, fractions)) ** 2).sum(axis=(1, 2)) / 4**index
    return order


def write_poscars(structures: Mapping[str, Atoms], folder: PathLike, overwrite: bool = False) -> list[Path]:
    """Write each structure to ``folder/NAME.vasp``, or refuse before writing any. The folder is created if need be."""
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}; give another.") from error
    paths = [check_writable(folder / f"{name}.vasp", overwrite) for name in structures]
    for path, atoms in zip(paths, structures.values(), strict=True):
        with writing(path, overwrite) as partial:
            atoms.write(partial, format="vasp", direct=True)
    return paths
