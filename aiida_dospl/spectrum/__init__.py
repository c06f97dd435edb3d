"""Curves that belong to a system: any spectrum, and the density of states."""

from collections.abc import Mapping
from typing import Any

from aiida_dospl.record import Record
from aiida_dospl.spectrum.base import Selection, Spectrum, stored_details
from aiida_dospl.spectrum.dos import CHANNELS, ORBITALS, WINDOW, Dos, parse_channel
from aiida_dospl.structures.system import System, systems_from_record

__all__ = [
    "CHANNELS",
    "ORBITALS",
    "WINDOW",
    "Dos",
    "Selection",
    "Spectrum",
    "make_spectrum",
    "parse_channel",
    "spectrum_from_record",
]


def make_spectrum(quantity: Mapping[str, Any], axis: Any, values: Any, system: System, **details: Any) -> Any:
    """A Dos or a plain Spectrum, whichever ``quantity`` describes."""
    return (Dos if "channel" in quantity else Spectrum)(axis, values, system, **quantity, **details)


def spectrum_from_record(record: Record) -> Spectrum:
    """The inverse of :meth:`Spectrum.to_record`."""
    attributes, arrays = record.attributes, record.arrays
    (system,) = systems_from_record(Record("systems", {"systems": [attributes]}, arrays))
    spectrum = make_spectrum(
        attributes["quantity"], arrays["axis"], arrays["values"], system, **stored_details(attributes)
    )
    channels = {name: arrays[f"channel_{name}"] for name in CHANNELS if f"channel_{name}" in arrays}
    unchecked = {name: arrays.get(name) for name in ("site_values", "std", "site_centre_std")}
    return spectrum.replace(channels=channels, **unchecked)
