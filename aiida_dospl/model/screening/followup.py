"""Which candidates DFT should check, and their structures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.model.screening.result import Screen
from aiida_dospl.structures.composition import Limits
from aiida_dospl.structures.system import System

if TYPE_CHECKING:
    from ase import Atoms

    from aiida_dospl.structures.design import Design

_WIDEST_BAR = 10  # times the median; a wider one says that the figure is undefined, as aluminium's d-band centre is
_COMPUTED, _APART = 0.05, 0.1
"""A composition is as good as computed, or too like one that was chosen, if fewer of its atoms than this differ."""


def worth_checking(found: Screen, misses: np.ndarray, trained: Sequence[System]) -> np.ndarray:
    """The rows to check: the best that has no DFT yet, then those that would be best if their error fell their way.

    ``misses`` (n,) is each row's distance from the goal. Compositions are kept apart, so that each run tells something
    new. An ordered training cell does not stand for the random alloy of its composition.
    """
    errors = np.zeros(len(misses)) if found.errors is None else np.nan_to_num(found.errors)
    best_cases = misses - errors * (errors <= _WIDEST_BAR * np.median(errors))
    free = np.isfinite(misses)
    cells = np.array([system.cell.fingerprint if system.cell else "" for system in found.systems])[found.system_index]

    def rule_out(system: System, radius: float) -> None:
        """Take out this very structure, and the formulas within ``radius`` of its composition."""
        if system.cell:
            free[cells == system.cell.fingerprint] = False
        alike = np.array([not case.cell and _same_kind(case, system) for case in found.systems])[found.system_index]
        fractions = system.fractions_of(found.elements)
        free[alike & (abs(found.fractions - fractions).sum(axis=1) / 2 < radius - 1e-9)] = False

    for system in trained:
        rule_out(system, 0 if system.is_ordered else _COMPUTED)
    chosen: list[int] = []
    while len(chosen) < found.options.checks and free.any():
        chosen.append(int(np.where(free, best_cases if chosen else misses, np.inf).argmin()))
        rule_out(found.system(chosen[-1]), _APART)
    return np.array(chosen, dtype=int)


def _same_kind(one: System, other: System) -> bool:
    """Whether they have one shape and facet, and no different lattices."""
    lattices = {one.lattice, other.lattice} - {None}
    return (one.assumed_shape, one.facet) == (other.assumed_shape, other.facet) and len(lattices) < 2


def structures_to_check(found: Screen, design: "Design | None" = None) -> dict[str, "Atoms"]:
    """The candidates that DFT should check, under names such as ``rank1_Cu6Ni14Pt12_fcc``."""
    return dict(structure_of(found, row, design) for row in found.next_rows.tolist())


def structure_of(found: Screen, row: int, design: "Design | None" = None) -> tuple[str, "Atoms"]:
    """A name for a candidate, and its own structure, or else a quasirandom cell built by ``design``.

    That cell has the nearest composition that it can hold within the screen's limits.
    """
    from ase.build import sort

    from aiida_dospl.structures.design import Design

    system = found.system(row)
    if system.cell:
        atoms = sort(system.cell.to_structure().to_ase_atoms())
        return f"rank{row + 1}_{atoms.get_chemical_formula()}", atoms
    fields = (design or Design(found.varied)).as_dict()
    if system.shape == "slab" and not system.miller:
        raise InputError(f"The training slabs have no Miller index, so {system} cannot be built: give them theirs.")
    fields |= {"millers": [system.miller] if system.miller else [], "lattice": system.lattice or fields["lattice"]}
    builder = Design(**fields)
    size = sum(builder.recipes(dict.fromkeys(system.fractions, 1.0))[0].counts.values())
    limits = Limits.of(found.elements, found.options.at_least, found.options.at_most)
    counts = zip(found.elements, limits.nearest_counts(found.fractions[row], size).tolist(), strict=True)
    recipe = builder.recipes({element: count for element, count in counts if count})[0]
    return f"rank{row + 1}_{recipe.name}", recipe.build()
