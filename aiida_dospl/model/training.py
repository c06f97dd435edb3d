"""The first step: check the training spectra, and put them on one grid."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from aiida_dospl import __version__
from aiida_dospl.core.curves import bin_edges
from aiida_dospl.errors import InputError
from aiida_dospl.model.compatibility import check_compatible, check_same_quantity
from aiida_dospl.model.settings import Settings
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Spectrum, make_spectrum
from aiida_dospl.spectrum.base import stored_details
from aiida_dospl.structures.system import System, systems_from_record, systems_to_record

MAX_SPECTRA = 2000
MAX_VALUES = 100_000_000
"""The most numbers in all training curves together: 800 MB."""
_MAX_OWN_POINTS = 2000
_LIBRARY_ELEMENTS, _LIBRARY_RUNS = 20, 200


class TrainingSet:
    """Spectra on one grid, in a fixed order.

    It holds their stored form, so that a large one opens at once: structures and spectra are made when first asked for.
    ``prior`` is what the method takes from the model that it starts from, if any. ``axis`` (points,) has the centres of
    the bins, and ``values`` is (spectra, rows, points). ``origins`` are the spectra's fingerprints before binning,
    and ``fingerprint`` is that of the whole, and so of its model.
    """

    def __init__(self, record: Record) -> None:
        self._record, attributes = record, record.attributes
        self.settings = Settings.of({"prior": None} | attributes["settings"])  # Format 1 had no prior.
        self.elements: list[str] = attributes["elements"]
        self.quantity: dict[str, str] = attributes["quantity"]
        self.channel = self.quantity.get("channel", "")
        self.origins: list[str] = attributes["origins"]
        self.fingerprint: str = attributes["fingerprint"]
        self.axis, self.values = record.arrays["axis"], record.arrays["values"]
        self.prior = record.part("prior") if "prior" in attributes else None

    @classmethod
    def of(
        cls, spectra: list[Spectrum], origins: list[str], settings: Settings, fingerprint: str, prior: Record | None
    ) -> "TrainingSet":
        """From spectra on one grid. Their site spectra, and each other channel, are stored end to end."""
        systems = [spectrum.material for spectrum in spectra]
        structures = systems_to_record(systems)
        arrays = {"axis": spectra[0].axis, "values": np.array([spectrum.values for spectrum in spectra])}
        curves = [
            {f"channel_{name}": rows for name, rows in run.channels.items()}
            | ({} if run.site_values is None else {"site_values": run.site_values})
            for run in spectra
        ]
        for name in {name for run in curves for name in run}:
            arrays[name] = np.concatenate([run[name] for run in curves if name in run])
        attributes = {
            "settings": settings.as_dict(),
            "method": settings.method,
            "elements": sorted({element for system in systems for element in system.fractions}),
            "quantity": spectra[0].quantity,
            "training_size": len(spectra),
            "fingerprint": fingerprint,
            "origins": origins,
            "spectra": [
                s.details
                | {"sites": 0 if s.site_values is None else len(s.site_values)}
                | {"channels": {name: len(rows) for name, rows in s.channels.items()}}
                for s in spectra
            ],
        }
        record = Record("digitized", attributes | structures.attributes, arrays | structures.arrays)
        training = cls(record.including(prior=prior) if prior else record)
        training.spectra, training.systems = spectra, systems  # with all that was already computed about them
        return training

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def fractions(self) -> np.ndarray:
        """Each spectrum's composition, (spectra, elements)."""
        entries = self._record.attributes["systems"]
        return np.array([[entry["fractions"].get(element, 0.0) for element in self.elements] for entry in entries])

    @cached_property
    def systems(self) -> list[System]:
        """Each spectrum's system."""
        return systems_from_record(self._record)

    @cached_property
    def spectra(self) -> list[Spectrum]:
        """The binned spectra."""
        return [self.spectrum(row) for row in range(len(self))]

    def spectrum(self, row: int) -> Spectrum:
        """One of :attr:`spectra`, without making the others."""
        runs = self._record.attributes["spectra"][: row + 1]
        details = stored_details(runs[-1])
        spectrum = make_spectrum(self.quantity, self.axis, self.values[row], self.systems[row], **details)

        def block(array: str, counts: list[int]) -> np.ndarray:
            return self._record.arrays[array][sum(counts[:-1]) : sum(counts)].astype(float)

        sites = block("site_values", [run["sites"] for run in runs]) if runs[-1]["sites"] else None
        channels = {
            name: block(f"channel_{name}", [run["channels"].get(name, 0) for run in runs])
            for name in runs[-1].get("channels", ())
        }
        return spectrum.replace(site_values=sites, channels=channels)

    @property
    def edges(self) -> np.ndarray:
        """The edges of the bins, (points + 1,)."""
        return grid_edges(self.settings)

    @cached_property
    def is_library(self) -> bool:
        """Whether its model needs no prior to answer for any alloy of many metals, as the pretrained one does."""
        has_sites = all(entry["sites"] for entry in self._record.attributes["spectra"])
        is_broad = len(self.elements) >= _LIBRARY_ELEMENTS and len(self) >= _LIBRARY_RUNS
        return is_broad and has_sites and not self.prior and self.channel == "d"

    @property
    def user_systems(self) -> list[System]:
        """The runs that stand for what their user wants. A library's do not: they are thin, strained and coarse."""
        return [] if self.is_library else self.systems

    @property
    def user_elements(self) -> list[str]:
        """The elements of those."""
        return [] if self.is_library else self.elements

    @property
    def title(self) -> str:
        """Such as ``Cu-Ni``, or ``31 metals``."""
        return "-".join(self.user_elements) or f"{len(self.elements)} metals"

    @property
    def is_dos(self) -> bool:
        """Whether the spectra have spins and a Fermi level."""
        return bool(self.channel)

    @cached_property
    def dft_settings(self) -> dict[str, Any]:
        """The DFT settings that all runs have in common."""
        first, *others = (entry["settings"] for entry in self._record.attributes["spectra"])
        return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}

    @property
    def summary(self) -> dict[str, Any]:
        """The attributes by which a model is looked up."""
        names = "settings", "method", "elements", "quantity", "training_size", "fingerprint"
        return {name: self._record.attributes[name] for name in names}

    def check_comparable(self, reference: Spectrum, waive: Iterable[str]) -> None:
        """Refuse a reference with other DFT settings than the runs. A library stands for no one's settings."""
        spectra = [*self.spectra, reference] if self.user_systems else []
        check_compatible(spectra, {*waive, *self.settings.waive, "channel"})

    def subset(self, rows: list[int]) -> "TrainingSet":
        """Some of the spectra, with the same settings."""
        spectra, origins = [self.spectra[row] for row in rows], [self.origins[row] for row in rows]
        return TrainingSet.of(spectra, origins, self.settings, _checksum([self.fingerprint, rows]), self.prior)

    def renewed(self, prior: Record | None) -> "TrainingSet":
        """The same spectra for a fit by this version, from this ``prior``."""
        settings = self.settings.model_copy(update={"prior": prior and prior.attributes["name"]})
        fingerprint = _checksum([self.fingerprint, prior and prior.attributes["fingerprint"], __version__])
        return TrainingSet.of(self.spectra, self.origins, settings, fingerprint, prior)

    def to_record(self) -> Record:
        """The arrays and attributes that are stored."""
        return self._record


@dataclass(frozen=True, eq=False)
class CheckedRuns:
    """Spectra that can be trained on, with complete ``settings``. Making one is cheap, as nothing is binned yet."""

    spectra: list[Spectrum]
    settings: Settings
    keep_sites: bool
    prior: Record | None = None

    def __post_init__(self) -> None:
        """Refuse all that binning would."""
        edges = grid_edges(self.settings)
        curves = sum(len(s.site_values) if self.keep_sites and s.site_values is not None else 1 for s in self.spectra)
        if curves * len(self.spectra[0].values) * len(edges) > MAX_VALUES:
            raise InputError(
                f"{curves:,} curves of {len(edges) - 1:,} points are too many: lower points, or give fewer."
            )
        for spectrum in self.spectra:
            spectrum.check_grid(edges, self.settings.broadening)
            first = np.searchsorted(spectrum.axis, edges[0], "right")
            last = np.searchsorted(spectrum.axis, edges[-1])
            if spectrum.values[:, max(first - 1, 0) : last + 1].max() <= 0 and not spectrum.channels:
                raise InputError(
                    f"The {spectrum.value_name} of {spectrum.name} is zero throughout the window: "
                    "choose another channel or window, or leave it out."
                )

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal spectra, site spectra, systems, settings and version, and so for equal models."""

        def content(spectrum: Spectrum) -> list[Any]:
            system, sites = spectrum.material, spectrum.site_values if self.keep_sites else None
            structure = str(system), system.lattice, system.cell and system.cell.fingerprint
            curves = ([] if sites is None else [("sites", sites)]) + sorted(spectrum.channels.items())
            checksums = {name: hashlib.sha256(np.float32(rows + 0.0).tobytes()).hexdigest() for name, rows in curves}
            return [spectrum.fingerprint, spectrum.quantity, structure, checksums]

        prior = self.prior and self.prior.attributes["fingerprint"]
        return _checksum([list(map(content, self.spectra)), self.settings.as_dict(), prior, __version__])

    def digitize(self) -> TrainingSet:
        """Bin the spectra."""
        edges, broadening = grid_edges(self.settings), self.settings.broadening
        binned = [spectrum.on_grid(edges, broadening, self.keep_sites) for spectrum in self.spectra]
        origins = [run.fingerprint for run in self.spectra]
        return TrainingSet.of(binned, origins, self.settings, self.fingerprint, self.prior)


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def check_spectra(samples: Iterable[Spectrum]) -> list[Spectrum]:
    """Refuse anything but distinct computed or measured spectra of one quantity."""
    if isinstance(samples, Spectrum) or not isinstance(samples, Iterable):
        raise InputError(f"The training set is one {type(samples).__name__}: give a list of Dos or Spectrum objects.")
    spectra = list(samples)
    if len(spectra) > MAX_SPECTRA:
        raise InputError(f"{len(spectra):,} training spectra are too many: give at most {MAX_SPECTRA:,}.")
    seen: dict[str, Spectrum] = {}
    for spectrum in spectra:
        if not isinstance(spectrum, Spectrum):
            raise InputError(f"A {type(spectrum).__name__} is not a spectrum: give Dos or Spectrum objects.")
        if spectrum.prediction is not None:
            raise InputError(f"{spectrum.name} is a prediction: train on computed or measured spectra only.")
        check_same_quantity(spectra[0], spectrum)
        if spectrum.fingerprint in seen and spectrum.values.any():
            twin = seen[spectrum.fingerprint]
            raise InputError(f"{twin.name} and {spectrum.name} are the same spectrum twice: leave one out.")
        seen[spectrum.fingerprint] = spectrum
    return spectra


def distinct_systems(systems: Iterable[System]) -> int:
    """How many differ in composition, lattice, surface or cell."""
    return len({(s.composition, s.lattice, s.assumed_shape, s.facet, s.cell and s.cell.fingerprint) for s in systems})


def with_grid(settings: Settings, spectra: Sequence[Spectrum]) -> Settings:
    """The settings with the ``window`` and ``points`` that these spectra get by default."""
    low, high = window = settings.window or spectra[0].default_window or _common_span(spectra)
    if settings.broadening > (high - low) / 4:
        raise InputError(
            f"broadening = {settings.broadening:g} would flatten the curves: give under {(high - low) / 4:g}."
        )
    own_points = (int(np.sum((spectrum.axis >= low) & (spectrum.axis <= high))) for spectrum in spectra)
    points = settings.points or spectra[0].default_points or max(2, min(*own_points, _MAX_OWN_POINTS))
    return settings.model_copy(update={"window": window, "points": points})


def grid_edges(settings: Settings) -> np.ndarray:
    """The edges of the bins, (points + 1,), of complete settings."""
    assert settings.window and settings.points
    return bin_edges(settings.window, settings.points)


def _common_span(spectra: Sequence[Spectrum]) -> tuple[float, float]:
    last, first = max(spectra, key=lambda s: s.span[0]), min(spectra, key=lambda s: s.span[1])
    if last.span[0] >= first.span[1]:
        raise InputError(f"The axes of {first.name} and {last.name} do not overlap: check their units.")
    return last.span[0], first.span[1]
