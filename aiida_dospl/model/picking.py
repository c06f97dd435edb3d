"""Which DFT runs to make: one at a time, the cell that removes the most of the model's variance for its cost.

The variance is that of the site regression, averaged over random alloys of all compositions. Like any Gaussian
process's it depends on where the runs lie and not on their results, so a whole campaign is planned before any DFT.
"""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.errors import InputError
from aiida_dospl.model.default.alloys import ideal_cell, usual_lattices
from aiida_dospl.model.default.geometry import Geometry
from aiida_dospl.model.default.regression import Sites, joined, kernel_terms
from aiida_dospl.model.model import METHODS, pretrained
from aiida_dospl.model.settings import Settings
from aiida_dospl.model.training import with_grid
from aiida_dospl.spectrum import Dos
from aiida_dospl.structures.build import Recipe, target_of
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.design import ANTIFERROMAGNETS, Design, has_two_orders, least_repeats, unique
from aiida_dospl.structures.system import System

_LOG = logging.getLogger(__name__)
_HYPER = Hyperparameters()
_RUNS_PER_ELEMENT = 1.5  # 3 for a binary, and 8 for five elements
_SIZES = 1, 2, 4, 8  # atoms in the cheap cells
_DRAWS, _PER_SIZE, _TARGETS = 400, 12, 48  # compositions: drawn and kept for each size, and those to be predicted
_MOST_KNOWN = 150  # runs at hand that are allowed for; the cost grows with the cube
_PRIOR_ERROR = {"bulk": 0.06, "slab": 0.12}
"""The relative error of a random alloy's d DOS that goes with the prior variance; scaled to the benchmark's pools."""
_LEAST_SHARE = 1 / 16  # of the prior variance, however many runs there are: no design in the pools erred less
_CORE_SECONDS, _CALIBRATED_AT = (0.13, 1e-3), 545.0
"""For each spin, fitted to the library's runs at this cutoff in eV: by A^3, and by A^3, atom and k-point."""
_ANY_RUN = 0.05  # core-hours, that a run is charged beyond its work: a few seconds of a node to start and to collect
_CUBIC_ATOMS = 30  # From about here, orthogonalising the bands outweighs their Fourier transforms.


class Effort(NamedTuple):
    """The DFT settings that decide what a run costs. The defaults are the protocol ``balanced``'s for VASP."""

    cutoff: float = 520.0
    kpoints_spacing: float = 0.15
    relax: bool = True
    kpoints: Sequence[int] | None = None
    slab_kpoints: Sequence[int] | None = None
    spin: bool | str = "auto"

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Effort":
        """From all DFT settings."""
        return cls(*(settings[name] for name in cls._fields))

    def orders(self, recipe: Recipe) -> int:
        """The runs that a structure takes: one for each magnetic order."""
        return 2 if self.spin and has_two_orders(recipe.cell_counts) else 1

    def core_hours(self, cell: Cell) -> float:
        """A rough estimate for one run; the number of steps in a relaxation is a rule of thumb."""
        rotations = Geometry.of(cell, {}, _HYPER, reduce=False).rotations
        fixed = {"bulk": self.kpoints, "slab": self.slab_kpoints}.get(cell.shape)
        mesh = fixed or np.where(cell.vacuum, 1, np.ceil(2 * np.pi / cell.heights / self.kpoints_spacing))
        inside = np.prod(mesh) / len(np.unique(np.r_[rotations, -rotations], axis=0))
        bands = (inside + inside**0.5) * len(cell) * (1 + len(cell) / _CUBIC_ATOMS)  # The root counts the zone's faces.
        is_magnetic = not _HYPER.starting_moments.keys().isdisjoint(cell.counts)
        spins = 2 if (is_magnetic if self.spin == "auto" else self.spin) else 1
        steps = 1 + self.relax * (1 + math.sqrt(3 * len(cell) / len(rotations)))
        waves = cell.volume * (self.cutoff / _CALIBRATED_AT) ** 1.5
        return float(steps * spins * waves * (_CORE_SECONDS[0] + _CORE_SECONDS[1] * bands) / 3600)


class _Uncertainty:
    """The site regression's covariance over a ``design``'s alloys and groups of ``others``, given the ``known``."""

    def __init__(self, design: Design, known: Sequence[System], others: Sequence[Sequence[System]] = ()) -> None:
        self.design, known = design, known[:: len(known) // _MOST_KNOWN + 1]
        systems = [*known, *(system for group in others for system in group)]
        self.elements = sorted({*design.elements, *(element for system in systems for element in system.fractions)})
        draws = np.random.default_rng(0).dirichlet(np.ones(len(design.elements)), _TARGETS // 2)
        mixes = [dict(zip(design.elements, x, strict=True)) for x in (*draws, *draws[:, ::-1])]
        surfaces: Any = [{"shape": "slab", "miller": tuple(miller)} for miller in design.millers] or [{}]
        alloys = [System(mix, lattice=usual_lattice(design, mix), **surface) for mix in mixes for surface in surfaces]
        self._ideal: dict[Any, Sites] = {}
        parts = [self._sites(system, number) for number, system in enumerate(alloys + systems)]
        sites = joined(parts)
        terms = kernel_terms(sites, sites, _HYPER)
        terms[-2] = np.diag(sites.noise + 1e-6)
        self.covariance = np.tensordot(_HYPER.residual_amplitudes, terms, 1)
        sizes = [len(alloys), len(known), *map(len, others)]
        owners = np.repeat(np.repeat(range(len(sizes)), sizes), list(map(len, parts)))
        self.targets, seen, *self.rows = (np.flatnonzero(owners == owner) for owner in range(len(sizes)))
        # What belongs to one cell alone, no run can tell of another.
        self._private = np.tensordot(_HYPER.residual_amplitudes[-4:-1], terms[-4:-1], 1).diagonal()[self.targets].sum()
        self.prior = self.variance
        self.observe(seen)

    def _sites(self, system: System, number: int) -> Sites:
        """A row for each element, at the surface and inside. A formula has its lattice's sites, in a random alloy."""
        key = system.shape, system.facet, system.lattice
        if not system.cell and key in self._ideal:
            return self._ideal[key].as_alloy(system.fractions_of(self.elements))
        cell = system.cell or ideal_cell(system, self.design.layers, _HYPER)
        labels = np.unique(np.c_[cell.symbols, cell.is_surface], axis=0, return_inverse=True)[1]
        sites = Sites.of_cell(cell, system.lattice, self.elements).pooled(labels, cell)
        if not system.cell:
            self._ideal[key] = sites
            return self._sites(system, number)
        return replace(sites, arrangement=number * sites.arrangement)

    def _explained(self, rows: np.ndarray, of: np.ndarray) -> np.ndarray:
        """(rows, of): a square root of the covariance that observing ``rows`` explains."""
        covariance = self.covariance[rows]
        return np.linalg.solve(np.linalg.cholesky(covariance[:, rows]), covariance[:, of])

    def gain(self, other: int) -> float:
        """The share of the prior variance that one of the ``others`` would remove."""
        return float((self._explained(self.rows[other], self.targets) ** 2).sum() / self.prior)

    def observe(self, rows: np.ndarray) -> None:
        """Take these sites as computed."""
        explained = self._explained(rows, np.arange(len(self.covariance)))
        self.covariance -= explained.T @ explained

    @property
    def variance(self) -> float:
        """The variance that runs could remove, summed over the alloys."""
        return float(self.covariance.diagonal()[self.targets].sum() - self._private)


def usual_lattice(design: Design, amounts: dict[str, Any]) -> str:
    """The lattice on which the model takes an alloy to be. All slabs share one, as their Miller indices must."""
    if design.lattice or design.millers:
        return design.lattice or design.recipes(design.elements[0])[0].lattice
    fractions = np.array([list(amounts.values())]) / sum(amounts.values())
    return str(usual_lattices(list(amounts), fractions, System(amounts), _HYPER)[0])


def has_prior(elements: Iterable[str], settings: Settings) -> bool:
    """Whether training will start from a prior that knows these elements. Only then do a few small cells suffice."""
    flat = [Dos([-30, 30], [1, 1], Cell(2.5 - 2.5 * np.eye(3), np.zeros((1, 3)), ("Ag",)))]
    applies = settings.prior and METHODS[settings.method].takes_prior(with_grid(settings, flat), flat)
    return bool(applies) and set(elements) <= set(pretrained().elements)


def _candidates(design: Design, sizes: Iterable[int]) -> Iterator[list[Recipe]]:
    """For each size, the compositions with the most elements. The paper's design runs each on all of its surfaces."""
    generator, count = np.random.default_rng(0), len(design.elements)
    for size in sizes:
        draws = generator.multinomial(size, generator.dirichlet(np.ones(count), _DRAWS)).tolist()
        mixes = dict.fromkeys(tuple(row) for row in draws if math.gcd(*row) == 1)
        for row in sorted(mixes, key=lambda row: row.count(0))[: max(_PER_SIZE, 2 * count)]:
            counts = {element: atoms for element, atoms in zip(design.elements, row, strict=True) if atoms}
            atoms = max(size * least_repeats(counts), 2)
            small = replace(design, atoms=atoms, sites=max(2, size // 4), lattice=usual_lattice(design, counts))
            with suppress(InputError):  # Some surfaces' cells are too small for the most dilute alloys.
                if design.scheme == "paper":
                    yield design.recipes(counts)
                else:
                    yield from ([recipe] for recipe in small.recipes(counts))


def best_first(
    design: Design, known: Sequence[System], groups: Sequence[Sequence[System]], costs: Sequence[float], runs: int
) -> Iterator[int]:
    """The index of the group of systems that is worth most beside the ``known``, then the next, up to so many runs."""
    uncertainty, left = _Uncertainty(design, known, groups), set(range(len(groups)))
    orders = [1 + has_two_orders(group[0].amounts) for group in groups]
    dearest = 1 if set(ANTIFERROMAGNETS).isdisjoint(design.elements) else 2  # the runs that a further cell may take
    facets, seen = {system.facet for group in groups for system in group}, list(known)

    def cells_needed(systems: Sequence[System]) -> int:
        """Until every element and every surface is in an alloy; a cell can bring four elements, and one surface."""
        alloys = [system for system in systems if len(system.fractions) >= min(2, len(design.elements))]
        unseen = set(design.elements).difference(*map(_elements_shown, alloys))
        return max(math.ceil(len(unseen) / 4), len(facets - {alloy.facet for alloy in alloys}))

    def rank(index: int) -> tuple[int, float]:
        """First, that the runs left over suffice for the cells still needed; then the gain for the cost."""
        short = cells_needed([*seen, *groups[index]]) - (runs - orders[index]) // dearest
        worth = uncertainty.gain(index) / (costs[index] + _ANY_RUN) / orders[index]
        return max(short, 0), -round(math.log(worth + 1e-30), 6)

    while left := {index for index in left if orders[index] <= runs}:
        yield (best := min(sorted(left), key=rank))
        uncertainty.observe(uncertainty.rows[best])
        left = left - {best}
        runs = runs - orders[best]
        seen += groups[best]


def _elements_shown(alloy: System) -> set[str]:
    """Cr and Mn count only in a cell that lets them oppose another moment."""
    return set(alloy.fractions).difference(() if has_two_orders(alloy.amounts) else ANTIFERROMAGNETS)


def _picks(
    design: Design, known: Sequence[System], groups: Iterable[list[Recipe]], effort: Effort, runs: int
) -> Iterator[list[Recipe]]:
    """:func:`best_first` for groups of recipes; of those with one target, the first stands for all."""
    taken, first = set(map(target_of, known)), dict[str, list[Recipe]]()
    for group in groups:
        if group := [recipe for recipe in group if recipe.target not in taken]:
            first.setdefault(group[0].target, group)
    recipes = list(first.values())
    systems = [[System.of(recipe.build()) for recipe in group] for group in recipes]
    costs = [sum(effort.core_hours(system.cell) for system in group if system.cell) for group in systems]
    return (recipes[index] for index in best_first(design, known, systems, costs, runs))


def design_for(choices: Mapping[str, Any], settings: Settings, effort: Effort, stored: Any = None) -> Design:
    """The design of a user's ``choices``, over any ``stored`` ones. Its scheme is the cheapest wherever that can be."""
    design = Design.of(choices, stored)
    if effort.slab_kpoints if design.millers else effort.kpoints:  # A fixed mesh suits cells of one size only.
        design = replace(design, primitive=False)
    lacking = sorted(set(design.elements) - set(pretrained().elements))
    reasons = {
        "--steps spreads the compositions evenly": "steps" in choices,
        "a fixed k-point mesh or --full-cells needs cells of one size": not design.primitive,
        f"the pretrained model lacks {', '.join(lacking)}": bool(lacking),
        "this model cannot start from the pretrained one": not has_prior(design.elements, settings),
    }
    why_not = next(filter(reasons.get, reasons), None)
    if why_not and choices.get("scheme") == "cheapest":
        raise InputError(f"The cheapest design does not apply, as {why_not}: leave out --design.")
    is_sized = choices.keys() & {"atoms", "sites"}
    if lacking and not (is_sized or stored or choices.keys() & {"scheme", "steps"}):
        _LOG.info("The pretrained model lacks %s, so this is the paper's design.", ", ".join(lacking))
    usual = "paper" if why_not or is_sized else (stored or {}).get("scheme", "cheapest")
    return replace(design, scheme=choices.get("scheme", usual))


def training_set(design: Design, named: Iterable[str], covered: Sequence[System], effort: Effort) -> list[Recipe]:
    """The structures of a new model: the ``named`` systems, and those of the design's scheme beside the ``covered``."""
    if design.scheme == "paper" or not design.elements:
        return design.training_set(named, covered)
    chosen = unique(recipe for text in named for recipe in design.recipes(text))
    known = [*covered, *(System.of(recipe.build()) for recipe in chosen)]
    runs = math.ceil(_RUNS_PER_ELEMENT * len(design.elements)) + len(design.millers[1:])
    picks = _picks(design, known, _candidates(design, _SIZES), effort, runs)
    return [recipe for group in picks for recipe in group] + chosen


def next_recipes(design: Design, known: Sequence[System], tried: Collection[str], effort: Effort) -> list[Recipe]:
    """What a model of the ``known`` systems should compute next, other than the targets that were ``tried``."""
    design = replace(design, elements=[element for system in known for element in system.fractions])
    groups = _candidates(design, sorted({*_SIZES, 16 if design.millers else design.atoms or 1}))
    untried = ([recipe for recipe in group if recipe.target not in tried] for group in groups)
    return next(_picks(design, known, untried, effort, runs=2), [])


def expected_error(design: Design, systems: Sequence[System], settings: Settings) -> float | None:
    """One less sigma for a random alloy, roughly, from a model of these runs; None without a prior, or any alloy."""
    elements = [element for system in systems for element in system.fractions]
    if len(set(elements)) < 2 or not has_prior(elements, settings):
        return None
    lattice = design.lattice or (systems[0].lattice or "fcc" if design.millers else None)  # Added slabs may have any.
    uncertainty = _Uncertainty(replace(design, elements=elements, lattice=lattice), systems)
    share = max(uncertainty.variance / uncertainty.prior, _LEAST_SHARE)
    return _PRIOR_ERROR["slab" if design.millers else "bulk"] * math.sqrt(share)
