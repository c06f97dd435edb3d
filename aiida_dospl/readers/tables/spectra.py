"""Spectra in tables.

A DOS has one table, or one for each element as from sumo (Fe_dos.dat) and VASPKIT (PDOS_Fe_UP.dat). Any other spectrum,
such as XPS, XRD or Raman, has two columns with its own axis and units.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from aiida_dospl.errors import InputError
from aiida_dospl.readers import checks, disk
from aiida_dospl.readers.disk import Files
from aiida_dospl.readers.qe import projwfc
from aiida_dospl.readers.run import Request, checked_dos, same_axes, without_orbitals
from aiida_dospl.readers.saved import exported_record, restored
from aiida_dospl.readers.tables import (
    Column,
    DosTable,
    NotASpectrum,
    Table,
    column_names,
    is_energy,
    meaning,
    parse_table,
    spin_rows,
)
from aiida_dospl.readers.vasp import doscar
from aiida_dospl.readers.vasp.folder import VaspFolder
from aiida_dospl.spectrum import CHANNELS, Dos, Spectrum
from aiida_dospl.structures.composition import format_formula

_ELEMENT = f"(?P<element>{'|'.join(chemical_symbols[1:])})"
_BY_ELEMENT = (
    re.compile(rf"(?:(?P<run>.+)_)?(?:{_ELEMENT}|total)_dos\.dat"),
    re.compile(rf"(?:PDOS_{_ELEMENT}|TDOS)(?:_(?P<spin>UP|DW|SOC))?\.dat"),
)
_NOT_SPECTRA = re.compile(r"IP?T?DOS.*|manifest|README.*|(POS|CONT|IN)CAR.*", re.IGNORECASE)  # IPDOS is an integral
_QUESTIONS = (
    ("where the Fermi level is", "`fermi_energy` (0 if the energies count from it)"),
    ("what it is summed over", "`per` (atom or cell)"),
    ("which elements it is of", "`system`"),
)
Curves = dict[Column, np.ndarray]
Found = dict[str, tuple[np.ndarray, Curves]]  # by channel, the energies and the columns
_SIGNAL = re.compile(r"intensity|counts?|cps|signal|absorbance", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[].*[)\]]|-?|k?ev|deg(rees?)?|°|cm\W*1|1/\w+|nm|counts(/s)?|cps|a\.? ?u\.?|arb.*", re.IGNORECASE
)


def _name_parts(path: Path) -> dict[str, str] | None:
    return next((match.groupdict("") for name in _BY_ELEMENT if (match := name.fullmatch(disk.plain_name(path)))), None)


def elements_name(path: Path) -> str | None:
    """For a table of sumo or VASPKIT, the prefix that it was given, if any."""
    return None if (parts := _name_parts(path)) is None or projwfc.is_dos_x(path) else parts.get("run", "")


def single_name(path: Path) -> str | None:
    """The name of a table."""
    match = disk.TABLE_NAME.fullmatch(disk.plain_name(path))
    return match[0] if match and match[2] != "npz" and not _NOT_SPECTRA.fullmatch(match[1]) else None


def read_single(files: Files, request: Request) -> Spectrum:
    """Read a table as a DOS, or as some other spectrum if that is requested."""
    if not request.spectrum and projwfc.is_dos_x(files.main):
        return projwfc.read_dos_x(files, request)
    try:
        table = parse_table(disk.text_of(files.use(files.main), disk.MAX_TABLE))
    except InputError as error:
        raise (InputError if request.spectrum or _hints_at_dos(files.main) else NotASpectrum)(str(error)) from None
    if record := exported_record(table):
        return restored(record, files, request)
    if request.spectrum:
        return two_columns(table, files, request)
    named, name = DosTable(table, request.columns), files.main.name
    energies, curves = named.curves(request.shell)
    if any(name.endswith("_up_std") for name in named.names):
        raise InputError("it has a prediction's standard deviations, and is no DFT result: use the file as exported")
    spins = any(column.spin is not None for column in curves)
    if re.search(r"(?i)(?<![a-z])(up|down|dw|dn)(?![a-z])", name) and not (spins or request.columns):
        raise InputError("by its name it holds one spin: put both into one table, or name its `columns`")
    if re.match(r"PDOS_(A\d+|SUM|USER)", name) and not request.overrides("per"):
        raise InputError("by its name it holds chosen atoms: use the tables by element, or say what it alone is `per`")
    found = {request.shell: (energies, curves)}
    for other in named.channels:
        with suppress(InputError):
            found[other] = found.get(other) or named.curves(other)
    level = 0.0 if named.starts_from_fermi_level() else None
    return _dos(found, files, request, level, {channel: named.per(channel) for channel in found})


def _hints_at_dos(path: Path) -> bool:
    lines = [re.split(r"[\s,;|#]+", line) for line in disk.decoded(disk.head(path)).splitlines()]
    return any("dospl_kind" in words or (any(map(is_energy, words)) and any(map(meaning, words))) for words in lines)


def read_elements(files: Files, request: Request) -> Dos:
    """Add up the tables of all elements, or for the total DOS read that table.

    Both programs sum over an element's atoms, and by default count from the Fermi level.
    """
    table_in = cache(lambda path: DosTable(parse_table(disk.text_of(files.use(path), disk.MAX_TABLE)), request.columns))
    found = {request.shell: _joined(files, request.shell, table_in)}
    for other in CHANNELS:
        with suppress(InputError):
            found[other] = found.get(other) or _joined(files, other, table_in, by_name=True)
    if "total" in found and not _total_fits(found):
        if request.shell == "total":
            raise InputError("its total DOS is of another run than the elements' tables beside it: write all again")
        del found["total"]
    return _dos(found, files, request, 0.0, dict.fromkeys(found, "cell"))


def _total_fits(found: Found) -> bool:
    """Whether the table of the total DOS has the grid of the elements' tables, and holds their states."""
    sums = {name: (axis, np.abs(list(curves.values())).sum(axis=0)) for name, (axis, curves) in found.items()}
    energies, total = sums["total"]
    shells = [sums[shell] for shell in "spd" if shell in sums]
    if not shells:
        return True
    moved = max(abs(axis[[0, -1]] - energies[[0, -1]]).max() for axis, _ in shells)
    parts = np.sum([np.interp(energies, axis, states) for axis, states in shells], axis=0)
    excess = np.clip(parts - total, 0, None)[1:].sum()  # spheres that overlap count a little more than the total
    return moved <= 1.5 * np.diff(energies).max() and excess <= 0.2 * parts[1:].sum()


def _joined(
    files: Files, channel: str, table_in: Callable[[Path], DosTable], by_name: bool = False
) -> tuple[np.ndarray, Curves]:
    """The energies, and a channel's curves from all tables that hold it; `by_name`, only from columns named so."""
    named = [(path, _name_parts(path)) for path in files.neighbours if elements_name(path) == files.tag]
    tables = [(path, parts) for path, parts in named if parts and bool(parts["element"]) != (channel == "total")]
    if not tables:
        wanted = "the total DOS" if channel == "total" else "each element, only the total DOS"
        raise InputError(f"there is no table for {wanted}: write it with sumo or VASPKIT, or choose another channel")
    grid, curves = None, {}
    for path, parts in tables:
        with disk.explained(path.name):
            if by_name and channel not in table_in(path).channels:
                raise InputError(f"it has no {channel} DOS")
            energies, found = table_in(path).curves(channel)
            grid = energies if grid is None else grid
            if energies.shape != grid.shape or not np.allclose(energies, grid, atol=1e-3):
                raise InputError(f"its energies are not those of {tables[0][0].name}: one is cut, or of another run")
        for column, curve in found.items():
            spin = {"UP": 0, "DW": 1}.get(parts.get("spin", ""), column.spin)
            curves[replace(column, element=parts["element"] or None, spin=spin)] = curve
    return energies, curves


def _dos(found: Found, files: Files, request: Request, level: float | None, told: dict[str, str | None]) -> Dos:
    """The DOS per atom. The `level`, and what each channel is `told` to be per, are None unless the table says."""
    folder, channel, window = VaspFolder(files), request.shell, request.window
    energies, curves = found[channel]
    known = folder.atoms is not None or request.system is not None or bool(folder.why_no_atoms)
    material = request.material(folder.atoms, "; ".join(folder.why_no_atoms)) if known else None
    beside = doscar.level_on_grid(files, energies)
    level = request.answer("fermi_energy", level if beside is None else beside)
    per = request.answer("per", told[channel])
    # For one atom both answers are the same. Two atoms of a late metal would show as more d states than fit.
    if per is None and material and np.isclose(sum(material.amounts.values()), 1):
        late = channel == "d" and checks.is_late(material.amounts) and not any(column.element for column in curves)
        per = "atom" if folder.atoms or late else None
    if level is None or per is None or material is None:
        answers = zip(_QUESTIONS, (level, per, material), strict=True)
        unknown, cure = zip(*(words for words, answer in answers if answer is None), strict=True)
        raise InputError(f"nothing says {', or '.join(unknown)}: give {' and '.join(cure)}")

    notes = folder.notes + checks.step_notes(energies - level, window)
    pers = {name: request.answer("per", told[name]) or per for name in found}
    parts = {channel: _parts(curves, material.amounts, channel, per)}
    for name, (axis, columns) in found.items():
        with suppress(InputError):
            on_grid = {column: np.interp(energies, axis, curve) for column, curve in columns.items()}
            parts[name] = parts.get(name) or _parts(on_grid, material.amounts, name, pers[name])
    energies, whole = energies - level, material.amounts
    channels = {name: _mean(pieces)[None] for name, pieces in parts.items()}
    if level == 0 and channel == "d" and checks.is_late(whole):
        _check_zero(energies[1:], channels["d"][0, :, 1:].sum(axis=0))
    if not same_axes(folder.atoms, material.cell):
        channels = without_orbitals(channels, channel)

    def check_scale(name: str, kept: slice) -> None:
        for amounts, rows in parts[name]:
            shares = {element: count / sum(amounts.values()) for element, count in amounts.items()}
            divided_by = amounts if pers[name] == "cell" else shares
            checks.check_scale(energies[kept], rows[:, kept].sum(axis=0), divided_by, name, whole)

    def check(name: str, kept: slice) -> None:
        if told[channel] and not request.answer("per", told[name]):
            raise InputError("nothing says whether they are per atom or per cell")
        check_scale(name, kept)
        if name == channel != "d" and "d" in parts and pers["d"] == "cell":  # a d band shows a wrong count best
            check_scale("d", slice(1, None))
        for amounts, rows in parts[name] if name == "d" else ():
            checks.check_enough_bands(energies[kept], rows[:, kept].sum(axis=0), amounts, window)

    settings = (folder.settings() if folder.tags.known else {}) | ({"fermi_energy": float(level)} if level else {})
    details: dict[str, Any] = {"settings": settings, "sources": files.sources(), "notes": notes}
    return checked_dos(energies, channels, material, request, check, **details)


def _parts(curves: Curves, amounts: checks.Amounts, channel: str, per: str) -> list[tuple[checks.Amounts, np.ndarray]]:
    """The atoms that each set of columns stands for, with their curves per atom as (spins, n)."""
    elements = {column.element for column in curves}

    def part(element: str | None) -> tuple[checks.Amounts, np.ndarray]:
        atoms = amounts if element is None else {element: amounts[element]}
        rows = spin_rows({column: curve for column, curve in curves.items() if column.element == element}, channel)
        return atoms, rows / (checks.cell_atoms(atoms) if per == "cell" else 1)

    if None in elements:
        return [part(None)]
    if missing := [element for element in amounts if element not in elements]:
        raise InputError(f"there is no {channel} DOS for {', '.join(missing)}: give one for each element of the system")
    if foreign := sorted(str(element) for element in elements if element not in amounts):
        raise InputError(f"there is a DOS for {', '.join(foreign)}, which is not in {format_formula(amounts)}")
    parts = [part(element) for element in amounts]
    if len({len(rows) for _, rows in parts}) > 1:
        raise InputError("some elements have columns for each spin and others do not: give all alike")
    return parts


def _mean(parts: list[tuple[checks.Amounts, np.ndarray]]) -> np.ndarray:
    return np.average([rows for _, rows in parts], axis=0, weights=[sum(atoms.values()) for atoms, _ in parts])


def _check_zero(energies: np.ndarray, d: np.ndarray) -> None:
    """The d band of a late transition metal is about half full or more, and never wholly below -6 eV."""
    deep, occupied, whole = (checks.states_in(energies, d, (energies[0], top)) for top in (-6.0, 0.0, 5.0))
    if whole > 0 and (occupied < 0.35 * whole or deep > 0.9 * whole):
        raise InputError("its d band lies too far from zero for that to be the Fermi level: give its `fermi_energy`")


def two_columns(table: Table, files: Files, request: Request) -> Spectrum:
    """The first column is the axis, unless only its name is that of a signal, or only the second is in order."""
    names = column_names(request.columns) if request.columns else _header(table)
    if len(names) != table.width:
        raise InputError(f"it has {table.width} columns, but `columns` has {len(names)} names")
    used = [index for index, name in enumerate(names) if name != "-" and np.isfinite(table.numbers[:, index]).any()]
    if len(used) != 2:
        raise InputError(f"it has {len(used)} columns of numbers: name two with `columns`, and the others -")

    def rank(column: int) -> tuple[bool, bool]:
        steps = np.diff(table.numbers[:, column])
        return bool(_SIGNAL.match(names[column])), bool((steps > 0).any() and (steps < 0).any())

    used.sort(key=rank)
    axis, values = table.curves(used[0], used[1:])
    (axis_name, axis_unit), (value_name, value_unit) = (_name_and_unit(names[index]) for index in used)
    return Spectrum(
        axis,
        values,
        request.material(),
        axis_name=axis_name or "x",
        axis_unit=axis_unit,
        value_name=value_name or "intensity",
        value_unit=value_unit,
        sources=files.sources(),
    )


def _header(table: Table) -> list[str]:
    """The names, with the units of a row below them; empty ones if there is no header."""
    names = table.header(lambda name: not _UNIT.fullmatch(name)) or table.header(bool) or []
    if len(names) != table.width:
        return [""] * table.width
    below = table.above[-1]
    if below[-1] == names[-1] or len(below) != table.width or not all(map(_UNIT.fullmatch, below)):
        return names
    units = [unit.strip("()[]-") for unit in below]
    return [f"{name} ({unit})" if unit else name for name, unit in zip(names, units, strict=True)]


def _name_and_unit(text: str) -> tuple[str, str]:
    """('Binding energy', 'eV') for 'Binding energy (eV)', 'Binding energy [eV]' and 'Binding energy / eV'."""
    match = re.fullmatch(r"([^(\[]*)[(\[](.*)[)\]]|(.*) / (.*)", text[:200].strip())
    name, unit = (part.strip() for part in match.groups() if part is not None) if match else (text[:200].strip(), "")
    return name, unit
