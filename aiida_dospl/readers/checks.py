"""Faults of a run that would give a wrong model, whatever file it came from. Energies are from the Fermi level."""

from collections.abc import Mapping, Sequence

import numpy as np
from ase.data import chemical_symbols
from numpy.typing import ArrayLike

from aiida_dospl.core.curves import area_below
from aiida_dospl.errors import InputError
from aiida_dospl.spectrum.base import DECAYED
from aiida_dospl.spectrum.dos import LEAST_MAJORITY, WINDOW
from aiida_dospl.structures.composition import format_formula

SHELL_SIZES = {"s": 1, "p": 3, "d": 5, "f": 7}
NO_PROJECTIONS = "the run has no projected DOS: rerun with LORBIT = 11"
# The shell of each of VASP's columns, by their number: LORBIT = 10 and 11, without and with f.
VASP_SHELLS = {3: "spd", 4: "spdf", 9: "spppddddd", 16: "spppdddddfffffff"}
BAND_PATH = "the k-points lie on a band-structure path, so the DOS is no average over the zone: use a run on a mesh"
_SAME_STEP = 3e-4  # lists are printed with as few as four decimals
MAX_STEP = 0.5  # eV
COARSE_STEP = 0.2
# The group of each transition metal.
GROUPS = {chemical_symbols[before + group]: group for before in (18, 36, 68) for group in range(3, 12)}
_MISCOUNT = 1.2  # sound tetrahedron runs stray from their integral by up to 10%
_FULL_D_BAND = 8.5  # states per atom: VASP's spheres hold 8.9 to 9.9 of the ten
_D_BOTTOM = -15.0  # eV, below the d band of any transition metal
_IN_BAND, _NO_STATES = 0.5, 0.02  # states/eV/atom: ten states span at most 12 eV, and the tail above has 0.05 to 0.3
# The most and the fewest states per atom in the default window. It may hold a semicore s or p shell too, and the
# projections of some codes overcount by a quarter.
_MOST = {"s": 4, "p": 12, "d": 13, "f": 18, "total": 32}
_FEWEST = {3: 1.0, 4: 1.0, 5: 1.0, 6: 3.0} | dict.fromkeys(range(7, 12), 6.0)  # d states, by group
_ANIONS = {"N", "O", "F", "S", "Cl", "Se", "Br", "I"}  # with these, a whole spin's d states may lie above the gap
_SPIKES = "as its peaks are far narrower than the energy step: raise NEDOS (lower DeltaE), or smear by a wider SIGMA"
Window = tuple[float, float]
Amounts = Mapping[str, float]


def columns_of(channel: str, shells: Sequence[str]) -> list[int]:
    """Which of the projections with these shells add up to a channel; all of them for 'total'."""
    columns = [index for index, shell in enumerate(shells) if channel in (shell, "total")]
    if not columns:
        raise InputError(f"the run has no {channel} projections: choose from {', '.join(dict.fromkeys(shells))}")
    return columns


def is_path(points: ArrayLike, weights: ArrayLike = 1.0) -> bool:
    """Whether an explicit list of k-points, (n, 3) in any basis, is a band path.

    Points of no weight do not count, and unequal weights are those of a mesh that symmetry has reduced. Otherwise
    both lists go in straight runs of equal steps: a mesh in parallel rows, with a jump after each, and a path in
    segments that mostly join, and turn.
    """
    points = np.asarray(points, dtype=float)
    weights = np.broadcast_to(np.asarray(weights, dtype=float), len(points))
    if weights.any():  # an OUTCAR rounds those of a dense mesh to zero
        points, weights = points[weights > 0], weights[weights > 0]
    steps = np.diff(points, axis=0)
    steps = steps[steps.any(axis=1)]
    if len(steps) < 7 or np.ptp(weights) > 0.01 * weights.max():
        return False
    repeats = np.r_[False, abs(np.diff(steps, axis=0)).max(axis=1) < _SAME_STEP, False]
    runs = steps[repeats[1:] & ~repeats[:-1]]  # the first step of each
    jumps = int((~repeats[1:] & ~repeats[:-1]).sum())
    turns = int((abs(np.diff(runs, axis=0)).max(axis=1) > _SAME_STEP).sum())
    return jumps < 0.25 * len(steps) and jumps < len(runs) and 2 * turns >= len(runs) - 1


def refuse_path(points: ArrayLike, weights: ArrayLike) -> None:
    """Refuse an explicit list of k-points that is a band path."""
    if is_path(points, weights):
        raise InputError(BAND_PATH)


def states_in(energies: np.ndarray, rows: np.ndarray, window: Window = WINDOW) -> np.ndarray:
    """The area under rows (..., n) within a window."""
    return np.diff(area_below(energies, rows, np.array(window)))[..., 0]


def is_late(amounts: Amounts) -> bool:
    """Whether all elements are metals of groups 7 to 11."""
    return all(GROUPS.get(element, 0) >= 7 for element in amounts)


def majority_spin(energies: np.ndarray, curves: Mapping[str, np.ndarray]) -> int:
    """Which row of the channels' `curves`, each (2, n), is the majority spin. The s or p moment may oppose it."""
    for channel in "d", "total", "f":
        if channel in curves:
            up, down = states_in(energies, np.nan_to_num(curves[channel]), (energies[0], 0.0))
            if abs(up - down) > LEAST_MAJORITY:
                return int(down > up)
    return 0


def highest_state(energies: np.ndarray, curves: Mapping[str, np.ndarray]) -> float:
    """The energy above which the channels' `curves`, each (spins, n) per atom, hold nothing."""
    if "total" in curves:
        present = curves["total"].sum(axis=0) > _NO_STATES
    else:  # projections catch only a part of the states above the d band
        present = sum(rows.sum(axis=0) for rows in curves.values()) > _NO_STATES / 10
    return float(energies[present].max(initial=energies[0]))


def is_transition_metal(amounts: Amounts) -> bool:
    """Whether a system is mostly transition metals, more than any oxide is, so that it has states at every energy."""
    return sum(count for element, count in amounts.items() if element in GROUPS) > 0.7 * sum(amounts.values())


def step_notes(energies: np.ndarray, window: Window) -> list[str]:
    """Refuse a grid that misses the window or is far too coarse, and remark on a coarse one."""
    if len(energies) < 3 or not np.isfinite(energies).all():
        raise InputError("the energies are too few, or some are unreadable: the file is incomplete")
    steps = np.diff(energies)[(energies[1:] > window[0]) & (energies[:-1] < window[1])]
    if not len(steps):
        raise InputError(
            f"the energies, {energies[0]:.4g} to {energies[-1]:.4g} eV from the Fermi level, miss the window "
            f"{window[0]:g} to {window[1]:g} eV: check their zero and unit"
        )
    step = steps.max()
    if step > MAX_STEP + 1e-3:
        raise InputError(f"the energy step of {step:.2g} eV is above {MAX_STEP} eV: raise NEDOS, or lower DeltaE")
    return [f"The energy step of {step:.2f} eV is coarse."] if step > COARSE_STEP + 1e-3 else []


def check_states_kept(energies: np.ndarray, total: np.ndarray, integrated: np.ndarray, window: Window) -> None:
    """Peaks far narrower than the step fall between the points or onto them, which the integrated DOS shows."""
    rows = np.flatnonzero((energies > window[0]) & (energies < window[1]))[1:]
    if len(rows) < 2:
        return
    found = (total[:, rows] * (energies[rows] - energies[rows - 1])).sum(axis=1)
    for states, expected in zip(found, integrated[:, rows[-1]] - integrated[:, rows[0] - 1], strict=True):
        if expected > 0.05 and (states > _MISCOUNT * expected or states < expected / _MISCOUNT):
            raise InputError(f"the DOS holds {states / expected:.0%} of the states that its integral counts, {_SPIKES}")


def check_not_overfull(energies: np.ndarray, sites: np.ndarray, channel: str) -> None:
    """Such peaks also show as more states than a d or f shell holds: here, over a tenth of all in (atoms, spins, n)."""
    states, full = states_in(energies, sites), 2 * SHELL_SIZES[channel] / sites.shape[1]
    if np.maximum(states - full, 0).sum() > 0.1 * abs(states).sum():
        raise InputError(f"an atom has {states.max():.3g} {channel} states where {full:g} fit, {_SPIKES}")


def check_scale(energies: np.ndarray, curve: np.ndarray, amounts: Amounts, channel: str, system: Amounts) -> None:
    """Refuse a `curve` (n,) per atom that came from dividing by the wrong `amounts`, which are part of `system`."""
    states, atoms = abs(states_in(energies, curve)), sum(amounts.values())
    fewest = sum(count * _FEWEST.get(GROUPS.get(element, 0), 0) for element, count in amounts.items()) / atoms
    if not _ANIONS.isdisjoint(system) or energies[0] > -7 or energies[-1] < 2:  # or the grid holds a part of the band
        fewest /= 3
    most = _MOST.get(channel, _MOST["d"])
    if states > most or (channel in ("d", "total") and atoms > 1.001 and states < fewest):
        verdict = "more than an atom holds" if states > most else "too few for a d band"
        raise InputError(
            f"for {format_formula(amounts)} it has {states:.3g} {channel} states per atom, {verdict}: "
            "give `system` with the atom counts of the cell, and check `per`"
        )


def check_enough_bands(
    energies: np.ndarray, d: np.ndarray, amounts: Amounts, window: Window, total: np.ndarray | None = None
) -> None:
    """Refuse a run whose highest band lies inside the d band: the DOS falls to zero there, as if that were its edge.

    A whole d band holds most of the shell, and in a metal ends in a thin tail. Only the cell's `total` (n,) can show
    that the bands ended in a gap. `d` (n,) is per atom of `amounts`.
    """
    share = sum(count for element, count in amounts.items() if element in GROUPS) / sum(amounts.values())
    present = energies[np.maximum(d, 0 if total is None else total) > _NO_STATES * share]
    if not share or not len(present) or not -0.5 < (top := present[-1]) < window[1]:
        return
    states, last = (states_in(energies, d, (low, top)) / share for low in (_D_BOTTOM, top - 1))
    full = _FULL_D_BAND + 1 if top < 1 else _FULL_D_BAND  # so close to the Fermi level, even a nearly full band is cut
    if (states < full and last > _IN_BAND) or (total is not None and states < _FULL_D_BAND - 1):
        raise InputError(
            f"the bands run out {top:.1f} eV above the Fermi level, with {states:.1f} of the 10 d states of "
            f"{format_formula(amounts)}: raise NBANDS (nbnd) or EMAX, or give a `window` that ends below that"
        )


def cell_atoms(amounts: Amounts) -> int:
    """The number of atoms by which a sum over the cell is divided."""
    if any(abs(count - round(count)) > 1e-6 for count in amounts.values()):
        raise InputError(f"it is summed over the cell: give `system` as its atom counts, not {format_formula(amounts)}")
    return round(sum(amounts.values()))


def first_row(energies: np.ndarray, values: np.ndarray, window: Window, states_below: bool = False) -> int:
    """1 if states lie below the grid, as VASP then heaps them into the first row; else 0."""
    curve = values.sum(axis=0)
    step = energies[1] - energies[0]
    heaped = not curve[0] <= max(5 * abs(curve[1:3]).max(), 0.02 / step)
    if not (states_below or heaped):
        return 0
    if energies[0] > window[0] + step:
        raise InputError(
            f"the grid starts at {energies[0]:.3g} eV, inside the window, and states lie below it: "
            "lower EMIN, or give a `window` that starts above that"
        )
    return 1


def check_finite(energies: np.ndarray, sites: np.ndarray, first: int = 0) -> None:
    """Refuse (atoms, spins, n) with a value that overflowed; `first` rows were dropped before these."""
    if not np.isfinite(sites).all():
        atom, _, row = np.argwhere(~np.isfinite(sites))[0]
        place = f"row {first + row + 1}" + (f" of atom {atom + 1}" if len(sites) > 1 else "")
        raise InputError(f"the DOS overflowed (****) or is NaN in {place}, at {energies[row]:.2f} eV: raise SIGMA")


def check_ends(energies: np.ndarray, values: np.ndarray, window: Window, upper: bool = True) -> None:
    """Refuse a grid that stops inside the window before the DOS has decayed.

    Only d and f bands have an `upper` end; for the others, training says how far the window may reach.
    """
    inside = (energies >= window[0]) & (energies <= window[1])
    peak = values[:, inside].max(initial=0)
    slack = energies[1] - energies[0]
    ends = (0, energies[0] > window[0] + slack), (-1, energies[-1] < (window[1] if upper else 0) - slack)
    for end, short in ends:
        if short and values[:, end].max() > DECAYED * peak:
            raise InputError(
                f"the grid stops at {energies[end]:.3g} eV, inside the band and the window {window[0]:g} to "
                f"{window[1]:g} eV: widen EMIN and EMAX, or give a narrower `window`"
            )
