"""Formulas as random alloys: quasirandom cells, and a table of their curves to interpolate any composition in."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from aiida_dospl.core.curves import mixing_matrix
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.lmto.hamiltonian import D_ORBITALS
from aiida_dospl.errors import InputError
from aiida_dospl.model.default.features import Metal
from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.record import Record
from aiida_dospl.spectrum import ORBITALS
from aiida_dospl.structures.bonds import BOND
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.lattices import (
    CLOSE_PACKED,
    Miller,
    canonical_miller,
    format_miller,
    ideal_crystal,
    own_lattice,
)
from aiida_dospl.structures.system import System

_LOG = logging.getLogger(__name__)
TABLED = "s", "p", "d", "total", *D_ORBITALS
MAX_ROWS = 4000
"""The most compositions that one request may need in the table: all of seven elements, or about half an hour."""
_PLANE_HEIGHT, _VACUUM = 1.48, 12.0  # between close-packed planes in Wigner-Seitz radii; A
_LAST_BCC_GROUP = 6  # chromium's; rhenium and ruthenium, which follow, are hcp again
_VOLUME = 12.0  # A^3 per atom, at which cells are built


def usual_lattices(elements: Sequence[str], fractions: np.ndarray, like: System, hyper: Hyperparameters) -> np.ndarray:
    """(m,): the lattice that each composition most likely takes, in the shape of ``like``.

    It is bcc by the valence electrons per atom (Guo et al., J. Appl. Phys. 109, 103505, 2011), and in ferritic steels.
    An alloy of hcp metals is hcp, but for a surface other than (0001), since users mean cubic indices by (111).
    """
    native, rule = np.array([own_lattice(element) for element in elements]), hyper.lattice_rule
    metals = [Metal.named(element, hyper) for element in elements]
    valence = (fractions @ np.array([metal.valence for metal in metals])).round(9)
    iron, cobalt, chromium, nickel, manganese = (
        fractions @ (np.array(elements) == name) for name in ("Fe", "Co", "Cr", "Ni", "Mn")
    )
    with_d_band = fractions @ np.array([metal.has_d_band for metal in metals]) > rule["transition_metals"]
    is_early = with_d_band & (valence >= hyper.least_bcc_valence) & (valence < rule["valence"])
    is_ferritic = fractions @ (native == "bcc") + cobalt * (iron >= 1 - rule["ferritic"]) > rule["ferritic"]
    is_austenitic = (chromium >= hyper.austenite["chromium"]) & (nickel + manganese / 2 >= hyper.austenite["nickel"])
    is_bcc = is_early | (is_ferritic & ~is_austenitic)
    of_hcp = (fractions @ (native == "hcp")).round(9)
    is_beta = is_early & (valence <= _LAST_BCC_GROUP)
    is_hcp = np.where(valence < hyper.least_bcc_valence, of_hcp > 0.5, (of_hcp >= rule["hcp"]) & ~is_beta)
    is_basal = like.miller is None or not any(like.miller[:2])
    is_bcc |= is_hcp & with_d_band & (valence < rule["valence"])  # for its surfaces with cubic indices
    lattices = np.where(is_hcp & is_basal, "hcp", np.where(is_bcc, "bcc", "fcc"))
    pure = native[fractions.argmax(axis=-1)]
    return np.where((fractions.max(axis=-1) > 1 - 1e-9) & np.isin(pure, ["bcc", "fcc"]), pure, lattices)


def with_lattice(system: System, training: TrainingSet, hyper: Hyperparameters) -> System:
    """A training formula on the lattice of the nearest run that has one; or else on its usual one, or on fcc."""
    if system.lattice:
        return system
    fractions = system.fractions_of(training.elements)
    if known := [row for row, other in enumerate(training.systems) if other.lattice]:
        nearest = known[((training.fractions[known] - fractions) ** 2).sum(axis=1).argmin()]
        return replace(system, lattice=training.systems[nearest].lattice)
    if not training.prior:  # Regression alone then treats all formulas alike.
        return system
    return replace(system, lattice=str(usual_lattices(training.elements, fractions, system, hyper)))


def slab_layers(training: TrainingSet, hyper: Hyperparameters) -> int:
    """The thickness of the training slabs in close-packed planes."""
    slabs = [run.cell for run in training.user_systems if run.cell and run.shape == "slab"]
    filled = [4 / 3 * np.pi * len(c) * c.bonds.radius**2 * c.heights[c.vacuum][0] / c.volume for c in slabs]  # in radii
    return max(round(float(np.median(filled)) / _PLANE_HEIGHT), 1) if slabs else hyper.slab_layers


def ideal_cell(system: System, layers: int, hyper: Hyperparameters) -> Cell:
    """The smallest cell of a formula's lattice and surface, filled with one metal."""
    if system.shape == "slab":
        return random_cell(replace(system, amounts={"Cu": 1}), hyper.typical_radius, layers, hyper)
    vectors, positions = ideal_crystal(system.lattice or "fcc", BOND * hyper.typical_radius)
    return Cell(vectors, positions, ("Cu",) * len(positions))


def random_cell(system: System, radius: float, layers: int, hyper: Hyperparameters, seed: int = 0) -> Cell:
    """A quasirandom cell near a formula's composition, with this Wigner-Seitz ``radius`` in A.

    A slab has so many ``layers``. Each ``seed`` gives another arrangement, and in bulk another shape. An element
    whose amount is zero gets a lone atom; in a slab, one at the surface and one inside.
    """
    lattice = system.lattice or "fcc"
    facet = (system.facet or canonical_miller(CLOSE_PACKED[lattice], lattice)) if system.shape == "slab" else None
    ranked = sorted(system.fractions, key=lambda element: -system.fractions[element])
    shares = tuple(round(system.fractions[element], 9) for element in ranked)
    size = hyper.alloy_slab_atoms if facet else by_elements(hyper.alloy_atoms, system)
    # A pure hcp metal keeps its own c/a. Alloys with the same shares can all use one arrangement.
    atoms = _arranged(shares, lattice, ranked[0] if len(system.amounts) == 1 else None, facet, layers, size, seed)
    scale = radius / np.cbrt(3 * _VOLUME / (4 * np.pi))
    symbols = [ranked[kind - 1] for kind in atoms.numbers]
    for solute in (element for element, amount in system.amounts.items() if not amount):
        symbols[-1] = symbols[len(symbols) // 2 if facet else -1] = solute
    return Cell(atoms.cell[:] * scale, atoms.get_scaled_positions(), tuple(symbols))


def shuffled(slab: Cell, fractions: dict[str, float], surface_atoms: int) -> list[Cell]:
    """Copies of a slab, filled at random until they have so many ``surface_atoms``; a pure metal needs only one.

    The elements are dealt like cards, so that each copy, and all the surfaces together, come close to ``fractions``.
    """
    copies = -(-surface_atoms // int(slab.is_surface.sum())) if len(fractions) > 1 else 1
    symbols = np.empty((copies, len(slab)), dtype="U2")
    generator = np.random.default_rng(0)
    for atoms in slab.is_surface, ~slab.is_surface:
        count = copies * atoms.sum()
        deck = np.cumsum(list(fractions.values())).searchsorted(np.arange(0.5, count) / count)
        symbols[:, atoms] = generator.permuted(np.array(list(fractions))[deck].reshape(-1, copies).T, axis=1)
    return [replace(slab, symbols=tuple(row)) for row in symbols.tolist()]


def by_elements(choices: Sequence[Any], system: System) -> Any:
    """Of ``choices`` for one, two, three or more elements, that for this system."""
    return choices[min(len(system.amounts), len(choices)) - 1]


@lru_cache(maxsize=512)
def _arranged(
    shares: tuple[float, ...], lattice: str, metal: str | None, facet: Miller | None, layers: int, size: int, seed: int
) -> Any:
    """ASE Atoms whose atomic numbers count the elements from one."""
    from aiida_dospl.structures import build

    parent = atoms = build.primitive_cell(lattice, _VOLUME, metal)
    group = size  # the sites among which atoms may change places
    if facet:
        atoms = build.cut_slab(parent, parent, lattice, facet, layers, _VACUUM)
        group = 1 if metal else 8 if 8 * len(atoms) <= size else 4
        atoms = build.widen(atoms, group)
    elif not metal:
        atoms = build.oblique_supercell(parent, size, seed)
    # Each element gets an atom, and the others go to whichever is furthest below its share.
    counts = np.ones(len(shares), int)
    for _ in range(len(atoms) - len(shares)):
        counts[np.argmax(np.multiply(shares, len(atoms)) - counts)] += 1
    return build.random_alloy(atoms, dict(enumerate(counts.tolist(), 1)), seed, group)


class TableRow(NamedTuple):
    """One composition's row of the table, for all atoms and then for the surface: of each element, and last of any.

    ``curves`` is (1 or 2, elements + 1, TABLED, 2, bins), and ``variances`` (1 or 2, elements + 1, Variances).
    """

    curves: np.ndarray
    variances: np.ndarray


class AlloyTable:
    """Curves at the compositions whose fractions are whole ``alloy_divisions``, each computed by ``solve`` when needed.

    Between them it is linear on the simplices of Freudenthal's triangulation. These are the same whichever other
    elements a request has, so a formula gets the same curve alone and in a screen.
    """

    def __init__(self, solve: Callable[[System], TableRow], hyper: Hyperparameters) -> None:
        self.solve, self.divisions = solve, hyper.alloy_divisions
        self.rows: dict[str, TableRow] = {}

    def _corners(self, targets: Targets) -> tuple[dict[str, System], np.ndarray, np.ndarray]:
        """By key, the systems that the targets lie between; and each one's indices and weights, both (m, corners)."""
        element = targets.options.element
        used = np.flatnonzero(targets.fractions.any(axis=0) | (np.array(targets.elements) == element))
        ends = np.cumsum(targets.fractions[:, used], axis=1)
        ends = (self.divisions * ends[:, :-1] / ends[:, -1:]).round(9)
        below = np.floor(ends)
        # Each corner raises one more of the running sums, in the order of what they have left over.
        order = np.argsort(below - ends, axis=1, kind="stable")
        weights = -np.diff(np.take_along_axis(ends - below, order, 1), prepend=1, append=0)
        raised = np.argsort(order, axis=1)[:, None] < np.arange(len(used))[:, None]
        counts = np.diff(np.int8(below[:, None] + raised), prepend=0, append=self.divisions).astype(np.int8)
        weights = weights * (weights > 1e-8)
        counts = np.where(weights[..., None] > 0, counts, counts[range(len(counts)), weights.argmax(axis=1), None])
        distinct, indices = np.unique(counts.view(f"V{len(used)}").ravel(), return_inverse=True)
        rows = distinct.view(np.int8).reshape(-1, len(used)).tolist()
        names = [targets.elements[column] for column in used]
        # A selected element that a corner lacks stays there with the count zero, which stands for a lone atom.
        corners = [{name: n for name, n in zip(names, row, strict=True) if n or name == element} for row in rows]
        systems = {_key(targets.system, counts): replace(targets.system, amounts=counts) for counts in corners}
        return systems, indices.reshape(weights.shape), weights / weights.sum(axis=1, keepdims=True)

    def needed(self, batches: Sequence[Targets]) -> dict[str, System]:
        """The compositions that these targets lie between, by their keys; too many are refused."""
        needed: dict[str, System] = {}
        for chunk in (chunk for batch in batches if not batch.system.cell for chunk in batch.chunks(20_000)):
            needed |= self._corners(chunk)[0]
            if len(needed) > MAX_ROWS:
                raise InputError(f"These formulas need over {MAX_ROWS:,} cells to be solved: ask for fewer elements.")
        return needed

    def fill(self, needed: dict[str, System]) -> None:
        """Compute those that are missing."""
        missing, told = [key for key in needed if key not in self.rows], time.monotonic()
        for done, key in enumerate(missing):
            if time.monotonic() > told + 5:
                _LOG.info("Solving random alloys: %d of %d compositions", done, len(missing))
                told = time.monotonic()
            curves, variances = self.solve(needed[key])
            self.rows[key] = TableRow(curves.astype(np.float16), variances)

    def interpolate(self, targets: Targets, channel: str) -> tuple[np.ndarray, np.ndarray]:
        """The curves, (m, 2, bins), and the variances, (m, Variances), of the selected atoms."""
        corners, indices, weights = self._corners(targets)
        self.fill(corners)
        element, region = targets.options.element, int(targets.options.sites == "surface")
        channels = [TABLED.index(name) for name in ORBITALS.get(channel, [channel])]
        curves, variances = [], []
        for key, corner in corners.items():
            atoms = list(corner.amounts).index(element) if element else -1
            curves.append(self.rows[key].curves[region, atoms, channels].sum(axis=0, dtype=float))
            variances.append(self.rows[key].variances[region, atoms])
        mixing = mixing_matrix(indices, weights, len(corners))
        mixed = mixing @ np.reshape(curves, (len(curves), -1))
        return mixed.reshape(-1, *curves[0].shape), mixing @ np.array(variances)

    def to_record(self, needed: dict[str, System]) -> Record:
        """The part that is ``needed``, with the rows' first two axes end to end."""
        self.fill(needed)
        rows = [self.rows[key] for key in needed]
        arrays = {
            name: np.concatenate([np.concatenate(getattr(row, name)) for row in rows]) for name in TableRow._fields
        }
        arrays["shapes"] = np.array([row.curves.shape[:2] for row in rows])
        return Record("table", {"keys": list(needed)}, arrays)

    def add(self, record: Record) -> None:
        """The inverse of :meth:`to_record`."""
        shapes = record.arrays["shapes"]
        parts = [np.split(record.arrays[name], shapes.prod(axis=1).cumsum()[:-1]) for name in TableRow._fields]
        for key, shape, *arrays in zip(record.attributes["keys"], shapes, *parts, strict=True):
            self.rows[key] = TableRow(*(array.reshape(*shape, *array.shape[1:]) for array in arrays))


def _key(system: System, counts: dict[str, int]) -> str:
    """Such as ``Cu3Ni5 fcc (111)``."""
    surface = (format_miller(system.facet) if system.facet else "slab") if system.shape == "slab" else "bulk"
    return f"{''.join(f'{element}{count}' for element, count in counts.items())} {system.lattice} {surface}"
