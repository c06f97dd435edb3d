"""What a user asks of a file, what a reader finds in it, and the `Dos` that the two make."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.readers import checks
from aiida_dospl.spectrum import ORBITALS, WINDOW, Dos, parse_channel
from aiida_dospl.spectrum.dos import channel_curves
from aiida_dospl.structures.cell import VACUUM, Cell
from aiida_dospl.structures.composition import format_formula, measured_volume, periodic_table, same_fractions
from aiida_dospl.structures.system import System

_DENSE, _OPEN = 1.2, 1.35  # of the pure metals' volume; between the two, the shape stays unknown
PER = ("atom", "cell")
_SAME_MOMENT = 0.15  # Bohr magnetons per atom: what a coarse step makes of the integral at the Fermi level
_GAP = 0.01  # states/eV/atom, below the tail of any metal
_BROAD = ("s", "p", "total")  # these channels go on above any highest band
Atoms = Cell | Sequence[str] | None
Channels = dict[str, np.ndarray]


@dataclass(frozen=True)
class Box:
    """The number of atoms, the volume per atom in Å³, and the cell's three lengths in Å."""

    atoms: int
    volume: float
    lengths: np.ndarray

    def holds(self, lattice: np.ndarray, atoms: int, tolerance: float) -> bool:
        """Whether a structure has these atoms and this cell, to a relative tolerance in length."""
        return (
            atoms == self.atoms
            and np.allclose(np.linalg.norm(lattice, axis=1), self.lengths, rtol=tolerance)
            and bool(np.isclose(abs(np.linalg.det(lattice)) / atoms, self.volume, rtol=3 * tolerance))
        )

    def shape(self, fractions: Mapping[str, float]) -> str | None:
        """Bulk, slab or particle, by how much more room the atoms have than in their pure metals."""
        metals = {name: share for name, share in fractions.items() if periodic_table(name).is_metal}
        if sum(metals.values()) < 0.75 or not all(map(measured_volume, metals)):
            return None
        room = self.volume / sum(share * (measured_volume(metal) or 0) for metal, share in metals.items())
        if room < _DENSE:
            return "bulk"
        if room < _OPEN or self.lengths.max() * (1 - 1 / room) < VACUUM:
            return None
        return "particle" if room > 3 and self.lengths.min() > 0.8 * self.lengths.max() else "slab"


@dataclass(frozen=True)
class Request:
    """The options of `read`. With `spectrum`, a table holds some other spectrum than a DOS.

    The options named in `shared` were given once for many runs, and count only where a run's files are silent.
    """

    channel: str | None = None
    system: Any = None
    miller: Any = None
    fermi_energy: float | None = None
    window: tuple[float, float] = WINDOW
    columns: str | Sequence[str] | None = None
    per: str | None = None
    spectrum: bool = False
    shared: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.channel is not None:
            object.__setattr__(self, "channel", parse_channel(self.channel))
        if self.per is not None:
            object.__setattr__(self, "per", str(self.per).strip().lower())
        if self.per not in (None, *PER):
            raise InputError(f"a table cannot be per {self.per!r}: choose from {', '.join(PER)}")
        level = self.fermi_energy
        if level is not None and not (isinstance(level, int | float | np.number) and math.isfinite(level)):
            raise InputError(f"{level!r} is not a Fermi energy: give a number in eV")
        if len(self.window) != 2 or not self.window[0] < self.window[1]:
            raise InputError(f"{self.window} is not a window: give the lower and the upper energy in eV")

    @property
    def shell(self) -> str:
        """The channel that becomes the `values` of the Dos."""
        return self.channel or "d"

    def answer(self, name: str, told: Any = None) -> Any:
        """The option `fermi_energy` or `per` for a run whose files have `told` that value, or None."""
        given = getattr(self, name)
        return told if given is None or (told is not None and name in self.shared) else given

    def overrides(self, name: str) -> bool:
        """Whether an option was given for this very run."""
        return getattr(self, name) is not None and name not in self.shared

    def material(self, atoms: Atoms = None, why_none: str = "", box: Box | None = None) -> System:
        """The system, from the atoms that the files name and the options, which must agree."""
        stated = None if self.system is None else System.of(self.system)
        if atoms is not None:
            symbols = symbols_of(atoms)
            found = System.of(atoms) if isinstance(atoms, Cell) else System(dict(sorted(Counter(symbols).items())))
            if stated is not None:
                _check_agreement(stated, found, symbols)
                found = stated if stated.cell else found
        elif stated is not None:
            found = stated
        else:
            reason = f" ({why_none})" if why_none else ""
            raise InputError(f"the elements are not known{reason}: give them as `system`")
        shape = box.shape(found.fractions) if box and not found.cell else None
        if shape == "bulk" and self.miller is not None:
            raise InputError("its cell has no room for vacuum, so it is no slab: leave out `miller`")
        shape = shape if self.miller is None else None
        return System.of(found, self.miller, shape)


def symbols_of(atoms: Cell | Sequence[str]) -> tuple[str, ...]:
    """Each atom's element."""
    return atoms.symbols if isinstance(atoms, Cell) else tuple(atoms)


def _check_agreement(stated: System, found: System, symbols: tuple[str, ...]) -> None:
    if not same_fractions(stated.fractions, found.fractions):
        raise InputError(f"the run is of {format_formula(found.amounts)}, not {stated}: correct or leave out `system`")
    if stated.cell and stated.cell.symbols != symbols:
        raise InputError("the run has other atoms than `system`, or another order: correct or leave out `system`")


@dataclass(frozen=True)
class Run:
    """The DOS of a DFT run, as its files hold it. An unpolarised run has one row, which holds both spins.

    Attributes:
        energies: (n,), in eV on the code's own scale, like `fermi_energy`.
        fermi_energy: a pair where pw.x held the moment fixed, and each spin has its own.
        sites: by channel, the states per eV as (atoms, spins, n).
        atoms: the structure, or each atom's element, or None with `why_no_atoms`.
        total: (spins, n), all states per eV and cell.
        integrated: (spins, n), the states per cell below each energy.
        fixed_moment: VASP's NUPDOWN, which is negative if the moment is free.
        total_is_scaled: whether VASP is known to have divided `total` by its ionic steps.
        box: the cell's size, where that is all a file tells.
    """

    energies: np.ndarray
    fermi_energy: float | tuple[float, float] | None
    sites: Channels
    atoms: Atoms
    total: np.ndarray | None = None
    integrated: np.ndarray | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sources: list[dict[str, str]] = field(default_factory=list)
    box: Box | None = None
    why_no_atoms: str = ""
    fixed_moment: float = -1.0
    total_is_scaled: bool = False

    def to_dos(self, request: Request) -> Dos:
        """Check the run, and give its DOS per atom, from the Fermi level."""
        channel, window, sites = request.shell, request.window, self.sites
        level = self._fermi_level(request)
        if isinstance(level, tuple):
            return self._with_one_level(*level).to_dos(request)
        energies = self.energies - level
        notes = self.notes + checks.step_notes(energies, window)
        if self.total is not None and self.integrated is not None:
            checks.check_states_kept(energies, self.total, self.integrated, window)
        material = request.material(self.atoms, self.why_no_atoms, self.box)
        atoms = self.box.atoms if self.box else len(self.atoms or ()) or checks.cell_atoms(material.amounts)
        total = self._total_per_atom(sites, channel, level, atoms)
        channels = sites if total is None else sites | {"total": total[None]}
        if not sites and channel != "total":
            raise InputError(checks.NO_PROJECTIONS)
        if self.settings.get("code") == "qe" and not any(rows.any() for rows in channels.values()):
            raise InputError("its DOS is all zero, as projwfc.x writes it for some tetrahedra: rerun with a degauss")
        if not same_axes(self.atoms, material.cell):
            channels = without_orbitals(channels, channel)

        def check(name: str, kept: slice) -> None:
            axis, rows = energies[kept], channels[name][..., kept]
            if name in ("d", "f"):
                checks.check_not_overfull(axis, rows, name)
            if name == "d":
                all_states = None if total is None else total[:, kept].sum(axis=0)
                for amounts, curves in self._by_element(rows, material):
                    checks.check_enough_bands(axis, curves.mean(axis=0).sum(axis=0), amounts, window, all_states)
            if self.atoms is None and self.box is None:
                checks.check_scale(axis, rows.mean(axis=0).sum(axis=0), material.amounts, name, material.amounts)

        return checked_dos(
            energies,
            channels,
            material,
            request,
            check,
            from_code=True,
            states_below=self.integrated is not None and self.integrated[:, 0].sum() > 0.01,
            settings=self.settings | {"fermi_energy": float(level)},
            sources=self.sources,
            notes=notes,
        )

    def _fermi_level(self, request: Request) -> float | tuple[float, float]:
        level = request.answer("fermi_energy", self.fermi_energy)
        if self.fermi_energy is None and level == 0 and not request.overrides("fermi_energy"):
            level = None  # that zero is meant for tables, and no code's energies start from the Fermi level
        if level is not None and np.isfinite(level).all():
            return level
        if self.settings.get("code") == "qe":
            cure = "put the output of pw.x beside it, or give its `fermi_energy`"
            raise InputError(f"projwfc.x writes no Fermi energy: {cure}")
        raise InputError("the file has no readable Fermi energy: give its `fermi_energy`")

    def _by_element(self, sites: np.ndarray, material: System) -> list[tuple[Mapping[str, float], np.ndarray]]:
        """The sites of each element; or all of them, if their order is not known."""
        if self.atoms is None:
            return [(material.amounts, sites)]
        symbols = np.array(symbols_of(self.atoms))
        return [({element: 1}, sites[symbols == element]) for element in material.amounts]

    def _with_one_level(self, up: float, down: float) -> "Run":
        """Spin down moved so that its Fermi energy is that of spin up. A spin with a gap between them takes either."""
        states: Any = self.total
        if "d" in self.sites or states is None:
            states = self.sites.get("d", next(iter(self.sites.values()))).mean(axis=0)
        gaps = [np.interp((up + down) / 2, self.energies, row) < _GAP for row in states]
        if all(gaps):
            return replace(self, fermi_energy=max(up, down))
        if any(gaps) or len(states) == 1:
            return replace(self, fermi_energy=down if gaps[0] else up)
        moved = self.energies + (down - up)
        kept = (moved >= self.energies[0]) & (moved <= self.energies[-1])

        def aligned(rows: np.ndarray) -> np.ndarray:
            shifted = np.apply_along_axis(lambda row: np.interp(moved, self.energies, row), -1, rows[..., 1, :])
            return np.stack([rows[..., 0, :], shifted], axis=-2)[..., kept]

        sites = {name: aligned(rows) for name, rows in self.sites.items()}
        total = None if self.total is None else aligned(self.total)
        return replace(self, energies=self.energies[kept], fermi_energy=up, sites=sites, total=total)

    def _total_per_atom(self, sites: Channels, channel: str, level: float, atoms: int) -> np.ndarray | None:
        """The total DOS, unless VASP scaled it down. Its integral also shows whether each spin had its own level."""
        if self.total is None:
            return None
        electrons = [] if self.integrated is None else [np.interp(level, self.energies, n) for n in self.integrated]
        projected = sum(np.nansum(rows[..., 1:]) for name, rows in sites.items() if name not in ORBITALS)
        too_few = bool(electrons) and sum(electrons) < 0.5 * atoms  # every atom has a valence electron
        if self.total_is_scaled or too_few or np.nansum(self.total[:, 1:]) < 0.6 * projected:
            if channel == "total":
                cure = "use the vasprun.xml, or a static run"
                raise InputError(f"its total DOS is scaled down by the ionic steps of a relaxation: {cure}")
            return None
        is_fixed = channel in ("d", *ORBITALS) and len(electrons) == 2 and self.fixed_moment >= 0
        if is_fixed and abs(electrons[0] - electrons[1] - self.fixed_moment) > _SAME_MOMENT * atoms:
            raise InputError("NUPDOWN gave each spin its own Fermi energy, and VASP writes one: rerun without NUPDOWN")
        return self.total / atoms


def same_axes(run: Atoms, stated: Cell | None) -> bool:
    """Whether a structure that the user states is not turned against the run's own, as far as both are known."""
    if not isinstance(run, Cell) or stated is None:
        return True
    ours, theirs = (cell.lattice / np.linalg.norm(cell.lattice, axis=1, keepdims=True) for cell in (run, stated))
    return np.allclose(ours, theirs, atol=0.05)


def without_orbitals(channels: Channels, asked: str) -> Channels:
    """The channels that stay the same when the structure is turned."""
    if asked in ORBITALS:
        raise InputError("`system` has other axes than the run, to which its d orbitals refer: leave out `system`")
    return {name: rows for name, rows in channels.items() if name not in ORBITALS}


def checked_dos(
    energies: np.ndarray,
    channels: Channels,
    material: System,
    request: Request,
    check: Callable[[str, slice], None],
    *,
    from_code: bool = False,
    states_below: bool = False,
    **details: Any,
) -> Dos:
    """The Dos of the channel asked for, with the others.

    A fault in that channel refuses the run; a fault in another drops only the other.

    Args:
        energies: (n,), in eV from the Fermi level.
        channels: each (atoms or 1, spins, n), in states per eV and atom.
        check: the source's own check of a channel, on a slice of the energies.
        from_code: whether these are a DFT code's own curves, by site, and not a table's.
        states_below: whether states are known to lie below the grid.
        details: the settings, sources and notes.
    """
    asked, window = request.shell, request.window
    channels = {asked: _channel(channels, asked)} | channels
    # The d orbitals stand or fall with their sum.
    judged_by = {name: "d" if name in ORBITALS and "d" in channels else name for name in channels}
    means = {name: channels[name].mean(axis=0) for name in judged_by.values()}
    start = checks.first_row(energies, means[judged_by[asked]], window, states_below)
    kept, notes = slice(start, None), details.pop("notes")
    if start:
        notes.append("The first row was dropped: it holds the states below the grid.")

    top = checks.highest_state(energies, means)
    ends_early = top < window[1] - (energies[1] - energies[0])
    cut = f"its states end {top:.1f} eV above the Fermi level, inside the window"
    lacks_bands = ends_early and top < energies[-2]  # otherwise the grid ends, which training sees for itself
    # Elsewhere the end may be a gap, or how the author of a table wanted it.
    is_surely_cut = lacks_bands and from_code and checks.is_transition_metal(material.amounts)
    if lacks_bands and asked in _BROAD:
        notes.append(f"The DOS is incomplete, as {cut}.")

    faults: dict[str, str] = {}
    for name, curve in means.items():
        try:
            if checks.first_row(energies, curve, window) > start:
                raise InputError("the first row holds the states below the grid")
            checks.check_finite(energies[kept], channels[name][..., kept], start)
            if not curve[:, kept].any():
                raise InputError(f"its {name} DOS is zero throughout: choose another `channel`")
            checks.check_ends(energies[kept], curve[:, kept], window, upper=name not in _BROAD)
            check(name, kept)
            if name in _BROAD and (is_surely_cut or (ends_early and name != asked)):
                raise InputError(f"{cut}: raise NBANDS (nbnd) or EMAX, or give a `window` that ends below that")
        except InputError as error:
            if name == judged_by[asked]:
                raise
            faults[name] = str(error).partition(": ")[0]
    for cause in dict.fromkeys(faults.values()):
        if names := [name for name in faults if faults[name] == cause and means[name].any()]:
            notes.append(f"Channels left out ({', '.join(names)}): {cause}.")

    sound = {name: rows[..., kept] for name, rows in channels.items() if judged_by[name] not in faults}
    main = sound.pop(asked)
    others = {name: rows for name, rows in sound.items() if rows.shape[1] == main.shape[1]}
    if asked != "d" and main.shape[1] == 2:  # a d DOS orders its spins by its own moment
        polarised = {name: curve[:, kept] for name, curve in means.items() if len(curve) == 2}
        details["settings"] |= {"majority_spin": checks.majority_spin(energies[kept], polarised)}
    details |= {"channel": asked, "channels": others, "notes": notes}
    sites = main if from_code and asked != "total" else None
    return Dos(energies[kept], main.mean(axis=0), material, site_values=sites, **details)


def _channel(channels: Channels, name: str) -> np.ndarray:
    """The curves of one channel, or a refusal that says why the run lacks it."""
    if (curves := channel_curves(channels, name)) is not None:
        return curves
    if name not in ORBITALS:
        raise InputError(f"the run has no {name} DOS: choose a `channel` from {', '.join(channels)}")
    cure = "rerun VASP with LORBIT = 11, or projwfc.x without spin-orbit coupling"
    raise InputError(f"the run does not resolve the d orbitals, so it has no {name} DOS: {cure}")
