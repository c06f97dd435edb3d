"""The density of states: a spectrum with two spins, a Fermi level and a band to describe."""

import math
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from aiida_dospl.core.curves import UNITS, Descriptors, area_below, bin_edges, bin_means, centres_of, edges_of
from aiida_dospl.errors import InputError
from aiida_dospl.output import PathLike
from aiida_dospl.record import Record
from aiida_dospl.spectrum.base import Spectrum, finite_array
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.system import System

if TYPE_CHECKING:
    from pandas import DataFrame

ORBITALS = {"t2g": ("dxy", "dyz", "dxz"), "eg": ("dx2-y2", "dz2")}
ORBITALS |= {orbital: (orbital,) for orbital in (*ORBITALS["t2g"], *ORBITALS["eg"])}
"""The channels within the d shell, and the orbitals that each is the sum of. They refer to the structure's axes."""
CHANNELS = ("s", "p", "d", "f", "total", *ORBITALS)
WINDOW = (-10.0, 5.0)
"""The default range of energies, in eV from the Fermi level."""
SWAPPED = "The spins were swapped, so that the majority spin comes first."
_DESCRIPTOR_BINS = 1500
LEAST_MAJORITY = 0.005
"""Bohr magnetons per atom; below this moment, neither spin is the majority."""


def parse_channel(text: str) -> str:
    """A channel's name in any letter case, also as ``d_xy``, ``dz^2`` or ``x2-y2``."""
    plain = re.sub(r"[\s_^-]", "", str(text).lower())
    for channel in CHANNELS:
        if channel.replace("-", "") in (plain, f"d{plain}") and plain:
            return channel
    raise InputError(f"{text!r} is not a channel: choose from {', '.join(CHANNELS)}.")


class Dos(Spectrum):
    """A projected density of states.

    :param energies: (n,), in eV from the Fermi level.
    :param values: (2, n), in states per eV, atom and spin; spin down is not negated. A single row holds both spins
        of an unpolarised run, and is halved into two. The majority spin is put first, and a swap is noted.
    :param channel: ``s``, ``p``, ``d``, ``f``, ``total``, ``t2g``, ``eg`` or a d orbital such as ``dz2``.
    :param channels: the run's other channels by name, each shaped like ``values`` or like ``site_values``. They are
        kept as (atoms or 1, 2, n), and :meth:`of_channel` gives any of them.

    The other parameters are those of :class:`Spectrum`.

    >>> round(Dos([-3, -2, -1], [0, 4, 0], "Cu").band_centre, 6)
    -2.0
    """

    default_window, default_points = WINDOW, 100
    _AXIS_PLURAL = "energies"

    def __init__(
        self,
        energies: Any,
        values: Any,
        system: Any,
        miller: Any = None,
        site_values: Any = None,
        *,
        channel: str = "d",
        channels: Mapping[str, Any] | None = None,
        **details: Any,
    ) -> None:
        self.channel = channel = parse_channel(channel)
        names: dict[str, Any] = {
            "axis_name": "E - E_F",
            "axis_unit": "eV",
            "value_name": f"{channel} DOS",
            "value_unit": "states/eV/atom/spin",
        }
        super().__init__(energies, values, system, miller, site_values, **names, **details)
        if len(self.values) > 2:
            raise InputError(f"The values of {self.material} have {len(self.values)} rows: give one per spin.")
        atoms = round(sum(self.material.amounts.values())) if self.site_values is None else len(self.site_values)
        for name, given in (channels or {}).items():
            rows = np.atleast_2d(finite_array(given, f"{name} states", self.material))
            rows = rows[:, None] if rows.ndim == 2 and len(rows) != len(self.values) else rows
            rows = rows if rows.ndim == 3 else rows[None]
            if rows.shape[1:] != self.values.shape or len(rows) not in (1, atoms):
                raise InputError(
                    f"The {name} states of {self.material} have shape {np.shape(given)}: give them like its values."
                )
            self.channels[parse_channel(name)] = rows.astype(np.float32)
        self.channels.pop(channel, None)
        if len(self.values) == 1:
            self._map_rows(lambda rows: np.repeat(rows / 2, 2, axis=-2))
        elif self.prediction is None and not self.binned:
            self._put_majority_first()

    def _put_majority_first(self) -> None:
        """A reader may state the majority spin, as the moment of the s or p states alone can oppose the cell's."""
        up, down = area_below(self.axis, self.values, np.zeros(1))[:, 0]
        stated = self.settings.get("majority_spin")
        is_reversed = down > up + LEAST_MAJORITY if stated is None else stated
        if is_reversed:
            self._map_rows(lambda rows: np.ascontiguousarray(rows[..., ::-1, :]))
            self.notes.append(SWAPPED)
        if stated:
            self.settings["majority_spin"] = 0

    def _map_rows(self, change: Callable[[np.ndarray], np.ndarray]) -> None:
        for name in "values", "site_values", "std":
            if (rows := getattr(self, name)) is not None:
                setattr(self, name, change(rows))
        self.channels = {name: change(rows) for name, rows in self.channels.items()}

    def of_channel(self, channel: str) -> "Dos":
        """The same run in another of its channels; ``t2g`` and ``eg`` are summed from the d orbitals."""
        if (channel := parse_channel(channel)) == self.channel:
            return self
        known = self.all_channels
        if (rows := channel_curves(known, channel)) is None:
            cure = f"predict it with channel={channel}" if self.prediction else "import a run that resolves them"
            raise InputError(f"{self.name} has no {channel} states, only {', '.join(known)}: {cure}.")
        by_site = len(rows) > 1 or (self.site_values is not None and len(self.site_values) == 1)
        return self.replace(
            channel=channel,
            value_name=f"{channel} DOS",
            settings=self.settings | {"majority_spin": 0},  # whatever the moment of this channel alone
            values=rows.mean(axis=0),
            site_values=rows if by_site else None,
            channels={name: curves for name, curves in known.items() if name != channel},
        )

    @property
    def energies(self) -> np.ndarray:
        """(n,), in eV from the Fermi level."""
        return self.axis

    @property
    def quantity(self) -> dict[str, str]:
        return {"channel": self.channel}

    @property
    def row_names(self) -> list[str]:
        return ["up", "down"]

    @property
    def kind(self) -> str:
        return "dos" if self.prediction is None else "prediction"

    @property
    def limits(self) -> tuple[float, float]:
        """The energies that descriptors cover by default: the window of a binned curve, or else -10 to 5 eV.

        A prediction may have been asked for with others.
        """
        low, high = (self.prediction or {}).get("limits") or (self.span if self.binned else WINDOW)
        return round(low, 9), round(high, 9)

    def _describe(
        self, limits: tuple[float, float] | None = None, spin: int | None = None, rows: np.ndarray | None = None
    ) -> Descriptors:
        low, high = limits or self.limits
        if not -math.inf < low < high < math.inf:
            raise InputError(f"The limits {low:g} to {high:g} eV are reversed or empty: give the lower one first.")
        if spin not in (None, 0, 1):
            raise InputError(f"{spin!r} is not a spin: give 0 for the majority, 1 for the minority, or None for both.")
        if rows is None:
            rows = self.values if spin is None else self.values[[spin]]
        if self.binned:
            if low < self.span[0] - 1e-6 or high > self.span[1] + 1e-6:
                raise InputError(
                    f"The limits {low:g} to {high:g} eV reach outside the window, {self.limits[0]:g} to "
                    f"{self.limits[1]:g} eV: give limits inside it, or train with a wider one."
                )
            return Descriptors(edges_of(self.axis), rows, (low, high))
        edges = bin_edges((min(low, -0.1), max(high, 0.1)), _DESCRIPTOR_BINS)
        return Descriptors(edges, bin_means(self.axis, rows, edges), (low, high))

    def descriptors(self, limits: tuple[float, float] | None = None, spin: int | None = None) -> dict[str, float]:
        """Band centre, width, skewness, filling, upper edge, DOS at the Fermi level and moment.

        :param limits: the energies that they cover, in eV; :attr:`limits` by default.
        :param spin: 0 for the majority spin alone, 1 for the minority spin; one spin has no moment.
        """
        band = self._describe(limits, spin)
        return {name: float(getattr(band, name)) for name in UNITS if spin is None or name != "moment"}

    @property
    def band_centre(self) -> float:
        """The mean energy within :attr:`limits`, in eV."""
        return float(self._describe().band_centre)

    @property
    def band_centre_std(self) -> float | None:
        """The standard deviation of a predicted :attr:`band_centre`, in eV; None unless the default model made it."""
        return (self.prediction or {}).get("band_centre_std")

    @property
    def band_width(self) -> float:
        """The standard deviation of the energy within :attr:`limits`, in eV."""
        return float(self._describe().band_width)

    @property
    def filling(self) -> float:
        """The share of the states within :attr:`limits` that lie below the Fermi level."""
        return float(self._describe().filling)

    @property
    def at_fermi(self) -> float:
        """The DOS at the Fermi level, in states per eV and atom, for both spins together."""
        return float(self._describe().at_fermi)

    @property
    def moment(self) -> float:
        """This channel's magnetic moment, in Bohr magnetons per atom."""
        return float(self._describe().moment)

    def valence_band(self, broadening: float) -> Spectrum:
        """The occupied states of both spins over the binding energy: photoemission with equal cross sections.

        :param broadening: the standard deviation of the instrument's Gaussian in eV, which is its FWHM over 2.355.
        """
        if not 0 <= broadening <= 2:
            raise InputError(f"A broadening of {broadening:g} eV is no spectrometer's: give 0 to 2 eV.")
        if (depth := -max(self.span[0], min(self.limits[0], WINDOW[0]))) <= 0 or self.span[1] < 0:
            raise InputError(f"{self.name} does not span the Fermi level: give a DOS that does.")
        below, edges = (bin_edges((start, depth), 600) for start in (0, -1 - 3 * broadening))
        occupied = bin_means(self.axis, self.values.sum(axis=0), -below[::-1], binned=self.binned)[::-1]
        values = bin_means(centres_of(below), occupied, edges, broadening, binned=True)
        names: dict[str, Any] = {"axis_name": "binding energy", "axis_unit": "eV", "value_unit": "states/eV/atom"}
        names |= {name: getattr(self, name) for name in ("label", "prediction", "selection")}
        return Spectrum(centres_of(edges), values, self.material, value_name=f"occupied {self.value_name}", **names)

    def _site_figures(self, limits: tuple[float, float] | None) -> tuple[Cell, dict[str, np.ndarray]]:
        """The structure, and each atom's descriptors."""
        cell, rows = self.material.cell, self.all_channels[self.channel]
        if not cell or len(rows) != len(cell) or not self.selection.is_everything:
            cure = "give a run with its structure and site projections"
            if self.prediction:
                cure = "predict all atoms of a structure, with a default model whose runs have site projections"
            raise InputError(f"{self.name} has no {self.value_name} of each atom: {cure}.")
        band, bars = self._describe(limits, rows=rows), self.site_centre_std
        if bars is None or band.limits != self.limits:
            bars = np.full(len(cell), np.nan)
        return cell, {"band_centre": bars, "band_centre_std": bars} | {name: getattr(band, name) for name in UNITS}

    def site_table(self, limits: tuple[float, float] | None = None) -> "DataFrame":
        """A row for each atom: its index, element, position, coordination, kind of site, neighbours and descriptors.

        Only a prediction has ``band_centre_std``, and only within its own :attr:`limits`.
        """
        from aiida_dospl.spectrum.sites import atom_table

        return atom_table(*self._site_figures(limits))

    def adsorption_sites(self, limits: tuple[float, float] | None = None) -> "DataFrame":
        """A row for each top, bridge and hollow site of a slab or particle, with the means over its atoms."""
        from aiida_dospl.spectrum.sites import adsorption_table

        cell, figures = self._site_figures(limits)
        if cell.shape == "bulk" or not cell.is_surface.any():
            raise InputError(f"{self.name} is bulk and has no surface: give a slab or a particle.")
        return adsorption_table(cell, figures)

    def write_sites(self, path: PathLike, overwrite: bool = False) -> None:
        """Write :meth:`site_table` as ``.csv``, or as extended xyz (``.xyz``, ``.extxyz``) for ASE and OVITO."""
        from aiida_dospl.spectrum.sites import write_sites

        write_sites(self.site_table(), path, overwrite, self.material.cell)

    def to_pymatgen(self) -> Any:
        """pymatgen's Dos of this channel, summed over the cell or the formula's amounts, with the Fermi level at 0.

        With a structure and site spectra it is a CompleteDos, whose total is this channel's alone.
        """
        from pymatgen.electronic_structure import dos as theirs
        from pymatgen.electronic_structure.core import OrbitalType, Spin

        def by_spin(rows: np.ndarray) -> dict[Any, np.ndarray]:
            return {Spin.up: rows[0].copy(), Spin.down: rows[1].copy()}

        cell = self.material.cell
        total = theirs.Dos(0.0, self.energies.copy(), by_spin(self.values * sum(self.material.amounts.values())))
        if not cell or self.site_values is None or len(self.site_values) != len(cell) or len(self.channel) > 1:
            return total
        structure = cell.to_structure()
        sites = zip(structure, self.site_values, strict=True)
        projections: Any = {site: {OrbitalType[self.channel]: by_spin(rows)} for site, rows in sites}
        return theirs.CompleteDos(structure, total, projections)

    @classmethod
    def from_pymatgen(cls, dos: Any, system: Any = None, channel: str | None = None, **details: Any) -> "Dos":
        """One channel of pymatgen's CompleteDos, d by default, with its structure and site spectra.

        A plain Dos needs its ``channel``, and the ``system`` whose atoms it is summed over. ``details`` are the
        constructor's, such as ``miller`` and ``settings``.
        """
        return cls(**_read_pymatgen(dos, system, channel), **details)

    def to_record(self) -> Record:
        record = super().to_record()
        figures = {name: value if math.isfinite(value) else None for name, value in self.descriptors().items()}
        record.attributes.update(figures, channel=self.channel, limits=list(self.limits))
        if self.band_centre_std is not None:
            record.attributes["band_centre_std"] = self.band_centre_std
        return record


def channel_curves(channels: Mapping[str, np.ndarray], name: str) -> np.ndarray | None:
    """One of the ``channels``, or for t2g and eg the sum of their d orbitals; None if those are missing."""
    parts = (name,) if name in channels else ORBITALS.get(name, (name,))
    return np.sum([channels[part] for part in parts], axis=0, dtype=float) if channels.keys() >= set(parts) else None


def _read_pymatgen(source: Any, system: Any, channel: str | None) -> dict[str, Any]:
    """The arguments of our Dos, which is per atom, from pymatgen's, which is per cell."""
    if not all(hasattr(source, name) for name in ("efermi", "energies", "densities")):
        raise InputError(f"A {type(source).__name__} is not pymatgen's Dos: give a Dos or a CompleteDos.")
    is_complete = hasattr(source, "pdos")
    if is_complete and system is not None:
        raise InputError("A CompleteDos has its own structure: leave out the system.")
    if not is_complete and (system is None or channel is None):
        raise InputError(
            "pymatgen's Dos names neither its atoms nor its orbitals: give the system that it is summed over and its "
            "channel, as in system='Cu3Ni', channel='d'."
        )
    material, channel = System.of(source.structure if is_complete else system), channel or "d"
    arguments = {"energies": np.asarray(source.energies) - source.efermi, "system": material, "channel": channel}
    if not is_complete or channel == "total":
        per_cell = _rows(source.densities) * (getattr(source, "norm_vol", None) or 1)
        return arguments | {"values": per_cell / sum(material.amounts.values())}
    sites = []
    for site in source.structure:
        orbitals = source.pdos.get(site, {}).items()
        shell = [_rows(curves) for name, curves in orbitals if str(name).lstrip("0123456789")[0] == channel]
        if not shell:
            raise InputError(f"The CompleteDos has no {channel} states of its {site.species_string}: choose a channel.")
        sites.append(np.sum(shell, axis=0))
    return arguments | {"values": np.mean(sites, axis=0), "site_values": np.array(sites)}


def _rows(by_spin: dict[Any, Any]) -> np.ndarray:
    """pymatgen's curves by spin as one array, spin up first."""
    return np.array([by_spin[spin] for spin in sorted(by_spin, key=int, reverse=True)], dtype=float)
