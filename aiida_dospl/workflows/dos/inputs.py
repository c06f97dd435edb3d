"""From a structure and the settings to what any DFT code needs: k-points, moments, fixed atoms and bands."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, product
from typing import Any, ClassVar

import numpy as np
from aiida import orm
from aiida.engine import ProcessBuilder

from aiida_dospl.calculations.recording import step
from aiida_dospl.errors import InputError
from aiida_dospl.nodes import structure_node
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import periodic_table
from aiida_dospl.structures.design import antiparallel_moments
from aiida_dospl.structures.system import System
from aiida_dospl.workflows.dos.settings import DftSettings, check_code, count_ranks, job_options

_LAYER_GAP = 0.25  # A; atoms closer in height share a layer
MARGIN = 1.0  # eV by which the DOS reaches beyond the window, so that broadening finds data there
_SEED_MOMENT = 0.2  # Bohr magnetons, for an element without one of its own; from zero a run cannot polarise
_TETRAHEDRON_DIVISIONS = 4  # VASP needs four irreducible k-points, which a hexagonal 3 x 3 x 1 mesh lacks
_OCCUPIED_WIDTH = 9.0  # eV from the bottom of a metal's sp band to its Fermi level
_KINETIC = 3.81  # hbar^2 / 2m, in eV A^2
_MAX_VOLUME = 45.0  # A^3 per atom; the rest is vacuum, which holds few states


def kpoint_mesh(cell: Cell, spacing: float, at_least: int = 1) -> tuple[int, ...]:
    """The fewest divisions that put k-points at most ``spacing`` (1/A, with 2 pi) apart; one across vacuum.

    The mesh has the crystal's symmetry, without which VASP cannot reduce its tetrahedra. In a centred cell, such as
    D0_22's or a (311) slab's, that can take equal divisions of unequal vectors.
    """
    divisions = np.maximum(np.ceil((2 * np.pi / cell.heights / spacing).round(3)), at_least)
    least = tuple(np.where(cell.vacuum, 1, divisions).astype(int).tolist())
    choices = [[1] if empty else range(count, max(least) + 1) for count, empty in zip(least, cell.vacuum, strict=True)]
    if len(meshes := sorted(product(*choices), key=math.prod)) == 1:
        return least
    from pymatgen.symmetry.analyzer import SpacegroupAnalyzer

    rotations = np.unique(SpacegroupAnalyzer(cell.to_structure(), 1e-3).get_symmetry_dataset().rotations, axis=0)
    return next((mesh for mesh in meshes if not (rotations * mesh % np.c_[list(mesh)]).any()), least)


def slab_heights(cell: Cell) -> np.ndarray:
    """(atoms,), the fractional coordinate across the vacuum; continuous through a slab that crosses the cell's face."""
    return cell.unwrapped @ np.linalg.inv(cell.lattice)[:, cell.vacuum.argmax()]


def slab_centre(cell: Cell) -> float:
    """The fractional coordinate midway between the two surfaces; the middle of the vacuum is half a cell away."""
    heights = slab_heights(cell)
    return float((heights.min() + heights.max()) / 2 % 1)


def bottom_layers(cell: Cell, fraction: float) -> list[bool]:
    """For each atom of a slab, whether it is in the lowest ``fraction`` of the layers, rounded down."""
    heights = slab_heights(cell) * cell.heights[cell.vacuum.argmax()]
    ordered = np.sort(heights)
    layers = ordered[np.diff(ordered, prepend=-np.inf) > _LAYER_GAP]
    return (heights < layers[int(fraction * len(layers) + 1e-9)]).tolist()


def standardized(structure: orm.StructureData, kinds: Collection[str] = ()) -> orm.StructureData:
    """The same atoms, periodic, grouped by kind, and with a slab's vacuum along its normal; itself if it is so.

    Only ``kinds`` stay apart from their element: ASE's tags, as on each layer of its slabs, become kinds too. Other
    atoms whose moments are antiparallel get a kind such as Cr2.
    VASP makes a species of every run of equal kinds, and corrects a dipole only along a lattice vector.
    """
    cell, given = Cell.of(structure), structure.get_site_kindnames()
    names = []
    for name, symbol, is_down in zip(given, cell.symbols, cell.antiparallel, strict=True):
        usual = f"{symbol}2" if is_down else symbol
        names.append(name if name in kinds and name != symbol else usual)
    atoms = structure.get_ase()
    atoms.pbc = True
    with suppress(InputError, np.linalg.LinAlgError):  # An open direction keeps its own vacuum if it has enough.
        cell = periodic if ((periodic := Cell.of(atoms)).vacuum == cell.vacuum).all() else cell
    lattice, positions = cell.lattice.copy(), cell.positions.copy()
    if cell.shape == "slab":
        axis = cell.vacuum.argmax()
        normal = np.linalg.inv(lattice)[:, axis]
        lattice[axis], positions[:, axis] = normal / (normal @ normal), slab_heights(cell)
    is_grouped = names == given and len(list(groupby(names))) == len(set(names))
    if is_grouped and all(structure.pbc) and np.allclose(lattice, cell.lattice, rtol=0, atol=1e-4):
        return structure
    result = orm.StructureData(cell=lattice.tolist())
    for index in np.argsort(names, kind="stable"):
        result.append_atom(name=names[index], symbols=cell.symbols[index], position=positions[index] @ cell.lattice)
    return result


@step
def standardize(structure: orm.StructureData, kinds: orm.List) -> orm.StructureData:
    """Record :func:`standardized`, for a structure that it changes."""
    return standardized(structure, kinds.get_list())


def with_opposed_moments(structure: orm.StructureData) -> orm.StructureData:
    """The same atoms, with the moments of Cr and Mn set against their neighbours'."""
    return structure_node(replace(cell := Cell.of(structure), moments=antiparallel_moments(cell)))


@step
def oppose_moments(structure: orm.StructureData) -> orm.StructureData:
    """Record :func:`with_opposed_moments`."""
    return with_opposed_moments(structure)


class InputSet(ABC):
    """Makes each step's inputs from the work chain's ``ports``, for its first structure or a later ``structure``."""

    code_plugin: ClassVar[str]
    settings_class: ClassVar[type[DftSettings]]
    steps: ClassVar[tuple[str, ...]]  # those that follow the relaxation
    least_cutoff: ClassVar[float]  # the share of a recommended cutoff below which no cell may relax

    def __init__(self, ports: Mapping[str, Any], structure: orm.StructureData | None = None) -> None:
        self.ports, self.code = ports, ports["code"]
        check_code(self.code, self.code_plugin)
        self.options = job_options(self.code, ports["options"].get_dict())
        self.ranks = count_ranks(self.code.computer, self.options["resources"]) if self.options["withmpi"] else 1
        self.settings: Any = self.settings_class.of(ports["settings"].get_dict())
        self.unrelaxed = standardized(ports["structure"], self.settings.moments)
        self.miller = System.of(ports["structure"], ports["miller"].get_list() if "miller" in ports else None).miller
        self.structure = structure or self.unrelaxed
        self.cell = Cell.of(self.structure)
        self.is_bulk, self.is_slab = self.cell.shape == "bulk", self.cell.shape == "slab"
        self.axis = int(self.cell.vacuum.argmax())  # of a slab, the lattice vector that crosses the vacuum
        self.fixed = bottom_layers(self.cell, self.settings.fixed_fraction) if self.is_slab else []
        self.has_dipole = self.is_slab and self.settings.dipole
        # A particle has no Brillouin zone to cut into tetrahedra.
        self.has_tetrahedra = self.settings.smearing == "tetrahedron" and self.cell.shape != "particle"

    @abstractmethod
    def builder(self, step: str, more_bands: float = 1.0, parent: Any = None) -> ProcessBuilder:
        """The process of one step. ``parent`` is the finished process whose files it reads."""

    @abstractmethod
    def files(self, step: str) -> dict[str, str]:
        """The text of each input file that a step writes, potentials apart."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The ``settings`` that the DOS will have."""

    @abstractmethod
    def recommended_cutoffs(self) -> dict[str, dict[str, float]]:
        """For each element whose potential tells, the ``cutoff`` in eV to relax a cell at, and any that go with it."""

    def preview(self) -> dict[str, str]:
        """All input files, by ``step/name``. Writing them refuses whatever would keep a step from starting."""
        steps = ("relax", *self.steps) if self.settings.relax else self.steps
        files = {f"{step}/{name}": text for step in steps for name, text in self.files(step).items()}
        # Too few plane waves shrink a cell that is free to relax, long before they spoil its DOS.
        advice = self.recommended_cutoffs() if self.settings.relax and self.is_bulk else {}
        hardest = max(advice, key=lambda element: advice[element]["cutoff"], default=None)
        if hardest and self.settings.cutoff < round(self.least_cutoff * advice[hardest]["cutoff"], 3):
            needed = " and ".join(f"`{name}` to {value:.0f}" for name, value in advice[hardest].items())
            raise InputError(f"The cutoff is too low to relax a cell with {hardest}: set {needed}, or do not relax.")
        return files

    def moments(self) -> list[float] | None:
        """Each atom's initial moment in Bohr magnetons; None for an unpolarised run."""
        known, kinds = self.settings.moments, self.unrelaxed.get_site_kindnames()  # VASP's relaxation forgets kinds.
        if (cell := Cell.of(self.ports["structure"])).moments is not None and cell.antiparallel.any():
            # The structure gives the directions, and the sizes for elements that the settings lack.
            largest = {
                symbol: float(abs(cell.moments[np.array(cell.symbols) == symbol]).max()) for symbol in cell.counts
            }
            sizes = {symbol: abs(known.get(symbol, size)) for symbol, size in largest.items()}
            known = {f"{symbol}2": -size for symbol, size in sizes.items()} | known | sizes
        given = [known.get(kind) for kind in kinds]
        is_polarised = any(given) if self.settings.spin == "auto" else self.settings.spin
        return [_SEED_MOMENT if moment is None else moment for moment in given] if is_polarised else None

    def mesh(self, for_dos: bool) -> tuple[int, ...]:
        """The Gamma-centred k-point mesh of the DOS, or else of relaxation and self-consistency."""
        settings, tetrahedra = self.settings, for_dos and self.has_tetrahedra
        name, other = ("slab_kpoints", "kpoints") if self.is_slab else ("kpoints", "slab_kpoints")
        if self.cell.shape == "particle" or not (settings.kpoints or settings.slab_kpoints):
            spacing = settings.kpoints_spacing if for_dos else settings.scf_kpoints_spacing
            return kpoint_mesh(self.cell, spacing, _TETRAHEDRON_DIVISIONS if tetrahedra else 1)
        if (given := getattr(settings, name)) is None:
            raise InputError(f"The DFT setting {other} does not apply to a {self.cell.shape} cell: give `{name}`.")
        if self.is_slab and given[2] != 1:
            raise InputError(f"The DFT setting slab_kpoints cannot be {list(given)}: end it with 1, for the vacuum.")
        if tetrahedra and math.prod(given) < _TETRAHEDRON_DIVISIONS**2:
            raise InputError(f"{name} = {list(given)} are too few for tetrahedra: give more, or `smearing: gaussian`.")
        return (*given[: self.axis], 1, *given[self.axis : 2]) if self.is_slab else given

    def kpoints(self, for_dos: bool) -> orm.KpointsData:
        """:meth:`mesh` as a node."""
        kpoints = orm.KpointsData()
        kpoints.set_cell(self.cell.lattice.tolist())
        kpoints.set_kpoints_mesh(self.mesh(for_dos))
        return kpoints

    def count_bands(self, valence: Mapping[str, float], more_bands: float) -> int:
        """Bands per spin that reach past the window, given each element's valence electrons.

        They hold the electrons, the empty part of each d and f shell, and as many states as free electrons would have.
        """
        bound = 0.0
        for element in map(periodic_table, self.cell.symbols):
            empty_d = min(10, 12 - element.group) if element.row >= 4 and element.group < 12 else 0
            empty_f = 14 if element.is_lanthanoid or element.is_actinoid else 0
            bound += (valence[element.symbol] + empty_d + empty_f) / 2
        wavenumber = math.sqrt((_OCCUPIED_WIDTH + self.settings.window[1] + MARGIN) / _KINETIC)
        free = min(self.cell.volume, _MAX_VOLUME * len(self.cell)) * wavenumber**3 / (6 * math.pi**2)
        return math.ceil((bound + free + 2) * self.settings.bands_factor * more_bands)
