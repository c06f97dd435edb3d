"""Spectra that this package saved, as .npz or as a CSV table, which say everything about themselves.

Above the header of the table, each stored attribute has a row: `# name`, then its value as JSON.
"""

import csv
import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.output import spreadsheet_text
from aiida_dospl.readers.disk import Files
from aiida_dospl.readers.run import Request, same_axes, without_orbitals
from aiida_dospl.readers.tables import NotASpectrum, Table, is_number
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Dos, Spectrum, spectrum_from_record
from aiida_dospl.spectrum.base import check_sites, finite_array
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.system import System

_DERIVED = ("fingerprint", "elements", "fractions", "facet")
_MAX_VALUES = 2_000_000  # of the other channels by site; a table of more could not be read again


def run_name(path: Path) -> str | None:
    """The name of an .npz file, unless another program wrote it."""
    if path.suffix != ".npz":
        return None
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        if "dospl_attributes.npy" not in archive.namelist():
            return None
    return path.name


def read(files: Files, request: Request) -> Spectrum:
    """Read an .npz file that `Spectrum.save` wrote."""
    return restored(Record.load(files.use(files.main)), files, request)


def restored(record: Record, files: Files, request: Request) -> Spectrum:
    """The spectrum in a record. The options may add to what it says of its system, or correct a formula."""
    if "quantity" not in record.attributes or "sources" not in record.attributes:
        raise NotASpectrum(f"it holds a {record.kind}, not a spectrum")
    spectrum = spectrum_from_record(record)
    if record.attributes["formula"] != spectrum.material.formula:
        raise InputError("its formula and its amounts differ: export it again, and correct it with `system`")
    if spectrum.site_values is not None:
        sites = finite_array(spectrum.site_values, "site values", spectrum.material)
        check_sites(sites, spectrum.values, spectrum.material)
    if isinstance(spectrum, Dos) and request.channel not in (None, spectrum.channel):
        if not spectrum.channels:
            raise InputError(f"it holds the {spectrum.channel} DOS, not {request.channel}: leave out `channel`")
        spectrum = spectrum.of_channel(request.shell).replace(settings=spectrum.settings | {"majority_spin": 0})
    if request.answer("fermi_energy", 0) not in (0, spectrum.settings.get("fermi_energy")):
        raise InputError("its energies are already from the Fermi level: leave out `fermi_energy`")
    material = spectrum.material
    if request.system is not None:
        stated = replace(request, miller=None).material(material.cell)
        if stated.cell or stated.composition != material.composition:
            material = System.of(stated, material.miller, material.shape)
    if isinstance(spectrum, Dos) and not same_axes(spectrum.material.cell, material.cell):
        spectrum = spectrum.replace(channels=without_orbitals(spectrum.channels, spectrum.channel))
    return spectrum.replace(material=System.of(material, request.miller), sources=spectrum.sources or files.sources())


def write_csv(spectrum: Spectrum, handle: TextIO) -> None:
    """Write the axis and the values, then a prediction's standard deviation, the site values and other channels."""
    record = spectrum.to_record()
    rows, sites = len(spectrum.values), 0 if spectrum.site_values is None else len(spectrum.site_values)
    metadata = {"dospl_kind": record.kind} | record.header
    channels = spectrum.channels
    if sum(block.size for block in channels.values()) > _MAX_VALUES:
        channels = {name: block.mean(axis=0, keepdims=True) for name, block in channels.items()}
    counts = {name: len(block) for name, block in channels.items()}
    metadata["columns"] = {"rows": rows, "std": spectrum.std is not None, "sites": sites, "channels": counts}
    if spectrum.site_centre_std is not None:
        metadata["site_centre_std"] = {"eV": spectrum.site_centre_std.tolist()}
    writer = csv.writer(handle, lineterminator="\n")
    writer.writerows((f"# {name}", _cell(value)) for name, value in metadata.items() if name not in _DERIVED)
    if spectrum.material.cell:
        writer.writerows(_structure_rows(spectrum.material.cell))
    writer.writerow(_header(spectrum, sites, counts))
    blocks = [rows for rows in (spectrum.axis, spectrum.values, spectrum.std, spectrum.site_values) if rows is not None]
    columns = [column for block in (*blocks, *channels.values()) for column in block.reshape(-1, len(spectrum.axis))]
    writer.writerows(zip(*(column.astype(str).tolist() for column in columns), strict=True))


def _cell(value: Any) -> str:
    """JSON puts text in quotes, so no spreadsheet takes it for a formula; nor can one cut it at a semicolon."""
    if isinstance(value, int | float):  # in brackets, a number is safe from rounding and from a decimal comma
        return json.dumps([value])
    return json.dumps(value).replace(";", r"\u003b")


def _structure_rows(cell: Cell) -> Iterator[tuple[str, str]]:
    """The cell vectors, and each atom's element, fractional position and any magnetic moment."""
    yield "# cell", json.dumps(cell.lattice.tolist())
    numbers = cell.positions if cell.moments is None else np.c_[cell.positions, cell.moments]
    for index, (symbol, place) in enumerate(zip(cell.symbols, numbers.tolist(), strict=True), 1):
        yield f"# site{index}", json.dumps([symbol, *place])


def _header(spectrum: Spectrum, sites: int, channels: dict[str, int]) -> list[str]:
    if isinstance(spectrum, Dos):
        axis, names = "energy", [f"{spectrum.channel}_up", f"{spectrum.channel}_down"]
    else:
        axis, name = _title(spectrum.axis_name, spectrum.axis_unit), _title(spectrum.value_name, spectrum.value_unit)
        names = [name] if len(spectrum.values) == 1 else [f"{name}_{row + 1}" for row in range(len(spectrum.values))]
    deviations = [f"{name}_std" for name in names if spectrum.std is not None]
    header = [axis, *names, *deviations, *(f"site{site + 1}_{name}" for site in range(sites) for name in names)]
    for channel, count in channels.items():
        prefixes = [f"site{site + 1}_" for site in range(count)] if count > 1 else [""]
        header += [f"{prefix}{channel}_{spin}" for prefix in prefixes for spin in ("up", "down")]
    return header


def _title(name: str, unit: str) -> str:
    """A column's name that stays text in a spreadsheet."""
    text = " ".join((f"{name} ({unit})" if unit else name).replace(";", " ").split())
    return f"'{text}" if is_number(text) else spreadsheet_text(text)


def exported_record(table: Table) -> Record | None:
    """What `write_csv` wrote into a table; None if the table is another's."""
    rows = {row[0].lstrip("# "): row[1] for row in table.above if row[0].startswith("#") and len(row) == 2}
    if not any("dospl_kind" in row[0] or "dospl_format" in row[0] for row in table.above):
        return None
    try:
        header = {name: _value(cell) for name, cell in rows.items() if cell[0] in '"[{n'}
        count, std, sites = (header["columns"][key] for key in ("rows", "std", "sites"))
        channels = header["columns"].get("channels", {})
        atoms = [header.pop(f"site{index + 1}") for index in range(header["atoms"] or 0)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError("the rows that start with # were changed: export it again, or delete them all") from None
    if table.width != 1 + count * (1 + std + sites + sum(channels.values())):
        raise InputError("columns were added or removed since its export: export it again, or delete the # rows")
    axis, curves = table.curves(0, range(1, table.width))
    lengths = [1, std, sites, *channels.values()]
    values, deviations, site_values, *others = np.split(curves.reshape(-1, count, len(axis)), np.cumsum(lengths)[:-1])
    arrays = {"axis": axis, "values": values[0]}
    arrays |= {f"channel_{name}": block.astype(np.float32) for name, block in zip(channels, others, strict=True)}
    if std:
        arrays["std"] = deviations[0]
    if sites:
        arrays["site_values"] = site_values
    if "site_centre_std" in header:
        arrays["site_centre_std"] = np.array(header.pop("site_centre_std")["eV"], dtype=float)
    if atoms:
        arrays["cells"] = np.array([header.pop("cell")], dtype=float)
        arrays["symbols"] = np.array([atom[0] for atom in atoms])
        numbers = np.array([atom[1:] for atom in atoms], dtype=float)
        arrays["positions"], arrays["moments"] = numbers[:, :3], numbers[:, 3:].ravel()
    return Record.from_header(header, arrays, "the table")


def _value(cell: str) -> Any:
    value = json.loads(cell)
    boxed = isinstance(value, list) and len(value) == 1 and isinstance(value[0], int | float)
    return value[0] if boxed else value
