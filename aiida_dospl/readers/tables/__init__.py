"""A table as people save it: its delimiter, title, header and rows of numbers, and what its columns mean.

The readers of pandas and numpy must be told where the numbers start and end, and what the delimiter and mark are.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from ase.data import atomic_numbers

from aiida_dospl.errors import InputError
from aiida_dospl.readers.checks import SHELL_SIZES
from aiida_dospl.spectrum import CHANNELS, ORBITALS

MAX_CELLS = 5_000_000
_SAMPLE = 40  # lines by which to tell the delimiter
MAX_ROWS = 1_000_000
MAX_LINE = 1_000_000  # characters
SPACES = " "
DELIMITERS = ("\t", ";", "|", ",", SPACES)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eEdD][-+]?\d+|[-+]\d{3})?")
# A word, with a unit in brackets that follows it; or quoted text.
_WORD = re.compile(r'"([^"]*)"|([^\s"]+(?: ?[(\[][^()\[\]]{0,40}[)\]](?!\S))?)')
# 1,234.5 or 1.234,5 or 1 234,5 as a cell of its own
_GROUPED = r"-?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:\.\d{3})+,\d+|(?:[ \u00a0\u202f']\d{3})+(?:[.,]\d+)?)"
_THOUSANDS = re.compile(rf'(?m)(?<=[;\t"]){_GROUPED}(?=[;\t"\r]|$)|^{_GROUPED}(?=[;\t])')
_LOOKALIKES = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{NO-BREAK SPACE}": " "})
NAME_THEM = "name the columns with `columns`, as in energy,d_up,d_down"


class NotASpectrum(InputError):
    """A file that shows no sign of being a spectrum, which the walk over a tree passes by."""


@dataclass(frozen=True)
class Table:
    """Numbers as (rows, columns), NaN where a cell has none; each row's line in the file; and the cells above them."""

    numbers: np.ndarray
    lines: np.ndarray
    above: list[list[str]]

    @property
    def width(self) -> int:
        """The number of columns."""
        return int(self.numbers.shape[1])

    def header(self, accepts: Callable[[str], bool]) -> list[str] | None:
        """The column names: the last row above the numbers that has a name which `accepts` likes."""
        for row in reversed(self.above):
            names = [row[0].lstrip("#% "), *row[1:]]
            names = names[1:] if not names[0] and len(names) > self.width else names
            if len(names) > 1 and any(map(accepts, names)):
                return names
        return None

    def side_by_side(self) -> "Table":
        """Blocks that repeat one axis, as p4vasp and xmgrace write them, turned into further columns."""
        axis = self.numbers[:, 0]
        blocks = int((axis == axis[0]).sum())
        if blocks < 2 or len(axis) % blocks or len(axis) < 3 * blocks or np.ptp(axis.reshape(blocks, -1), axis=0).any():
            return self
        first, *rest = np.split(self.numbers, blocks)
        return Table(np.hstack([first, *(block[:, 1:] for block in rest)]), self.lines[: len(first)], [])

    def curves(self, axis: int, columns: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The axis (n,) in increasing order, and the columns as (columns, n). Rows that repeat count once."""
        chosen = [axis, *columns]
        numbers = self.numbers[:, chosen]
        if not np.isfinite(numbers).all():
            row, column = np.argwhere(~np.isfinite(numbers))[0]
            raise InputError(
                f"line {self.lines[row]} has no number in column {chosen[column] + 1}: correct or remove it"
            )
        numbers, rows = np.unique(numbers, axis=0, return_index=True)
        if len(twice := np.flatnonzero(np.diff(numbers[:, 0]) == 0)):
            first, second = sorted(self.lines[rows[twice[0] : twice[0] + 2]])
            raise InputError(
                f"lines {first} and {second} give different values at {numbers[twice[0], 0]:g}: "
                "keep one curve in each column"
            )
        return numbers[:, 0], numbers[:, 1:].T


def column_names(columns: str | Sequence[str]) -> list[str]:
    """The names that a user gave, as a list or with commas between them."""
    return [name.strip() for name in (re.split("[,;]", columns) if isinstance(columns, str) else columns)]


def parse_table(text: str) -> Table:
    """Find the numbers in a table, below any title and header, and above any footer."""
    text = _THOUSANDS.sub(lambda number: re.sub(r"[^-\d.,]|\.(?=.*,)|,(?=.*\.)", "", number[0]), text)
    lines = [(number, line) for number, line in enumerate(lines_of(text), 1) if line.strip(' \t,;|"&')]
    delimiter, numeric = _layout([line for _, line in lines if not _is_comment(line)])
    delimiters = 0 if delimiter == SPACES else text.count(delimiter)
    if max(len(lines) * (numeric[-1] + 1), delimiters) > MAX_CELLS:
        raise InputError(f"too large: the limit for a table is {MAX_CELLS:,} cells")
    rows = [(number, cells) for number, line in lines if (cells := split(line, delimiter))]
    first, last = _extent([cells for _, cells in rows], numeric, delimiter)
    above = [cells for _, cells in rows[:first]]
    headers = above[-2:]  # which may be repeated further down
    body = [(number, cells) for number, cells in rows[first:last] if not _is_comment(cells[0]) and cells not in headers]
    width = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    for number, cells in body:
        if any(map(is_number, cells[width:])) or (len(cells) < width and delimiter == SPACES):
            raise InputError(f"line {number} has {len(cells)} values, and the others {width}: correct or remove it")
    if delimiter != "," or '"' in text:
        check_decimal_marks(cell for _, cells in body for cell in cells)
    numbers = [[*map(to_number, cells[:width]), *[np.nan] * (width - len(cells))] for _, cells in body]
    return Table(np.array(numbers), np.array([number for number, _ in body]), above)


def _extent(rows: list[list[str]], numeric: tuple[int, ...], delimiter: str) -> tuple[int, int]:
    """Where the rows of values start and end. One at the start that lacks a number is a fault, not a title."""

    def numbers_in(cells: list[str]) -> int:
        return 0 if _is_comment(cells[0]) else sum(is_number(cells[i]) for i in numeric if i < len(cells))

    first = next(index for index, cells in enumerate(rows) if numbers_in(cells) == len(numeric))
    while first and numbers_in(rows[first - 1]) >= max(1, len(numeric) // 2):
        widths = {len(cells) for cells in rows[max(first - 2, 0) : first + 1]}
        if delimiter == SPACES and (first < 2 or len(widths) > 1):  # a title such as "Scan 4"
            break
        first -= 1
    ends = (index for index in reversed(range(len(rows))) if is_number("".join(rows[index][numeric[0] :][:1])))
    return first, next(ends) + 1


def _is_comment(text: str) -> bool:
    """Whether a line is a comment, which a spreadsheet's #DIV/0! is not."""
    return text.lstrip(' "').startswith(("#", "@", "%")) and not re.match(r"#[A-Z/0]+[!?]|#N/A", text)


def _layout(lines: list[str]) -> tuple[str, tuple[int, ...]]:
    """The delimiter that cuts the most lines into numbers, and the columns that then hold numbers."""
    sample = [line[:100_000] for line in lines[:: len(lines) // _SAMPLE + 1]]
    best: tuple[tuple[int, int], str, tuple[int, ...]] = ((0, 0), "", ())
    for delimiter in DELIMITERS:
        rows = [split(line, delimiter) for line in sample]
        patterns = Counter(tuple(index for index, cell in enumerate(row) if is_number(cell)) for row in rows)
        numeric = next((pattern for pattern, _ in patterns.most_common() if len(pattern) > 1), ())
        clean = sum(len(row) > 1 and all(is_number(cell) for cell in row if cell) for row in rows)
        score = (clean, sum(count for pattern, count in patterns.items() if len(pattern) > 1))
        if numeric and score > best[0]:
            best = (score, delimiter, numeric)
    if not best[2]:
        raise InputError("it is empty, or has no rows of two or more numbers")
    return best[1], best[2]


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, with a decimal point or comma."""
    return len(cell) < 100 and _NUMBER.fullmatch(cell) is not None


def to_number(cell: str) -> float:
    """A cell's number; NaN if it has none."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return float(re.sub(r"[dD]|(?<=\d)(?=[-+])", "e", cell.replace(",", "."))) if is_number(cell) else float("nan")


def lines_of(text: str) -> list[str]:
    """The lines, with a word processor's minus signs and spaces made plain."""
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise InputError(f"too large: the limit for a table is {MAX_ROWS:,} rows")
    lines = (text if text.isascii() else text.translate(_LOOKALIKES)).splitlines()
    if max(map(len, lines), default=0) > MAX_LINE:
        raise InputError(f"too large: the limit for a table's line is {MAX_LINE:,} characters")
    return lines


def split(line: str, delimiter: str) -> list[str]:
    """The cells of one line, less the empty ones at its end."""
    if delimiter == SPACES:
        cells = [quoted or word for quoted, word in _WORD.findall(line)] if re.search(r'["(\[]', line) else line.split()
    elif '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"it is not a table ({error})") from None
    else:
        cells = line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def check_decimal_marks(cells: Iterable[str]) -> None:
    """Refuse numbers in which a comma may stand between thousands."""
    marked = [cell for cell in cells if ("," in cell or "." in cell) and is_number(cell)]
    commas = [cell for cell in marked if "," in cell]
    if commas and (len(commas) < len(marked) or all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)):
        raise InputError(
            f"the comma in {commas[0]} could be a decimal mark or stand between thousands: "
            "save the table with one kind of decimal mark, and no separator of thousands"
        )


_SPINS = dict.fromkeys(("up", "majority", "maj", "alpha", "spin1", "spinup"), 0)
_SPINS |= dict.fromkeys(("down", "dn", "dw", "dwn", "minority", "min", "beta", "spin2", "spindown"), 1)
_TOTAL = {"total", "tot", "tdos", "dos"}
_FILLERS = {"pdos", "ldos", "band", "spin", "states", "orbital", "projected", "sum"}
_FILLERS |= {"per", "atom", "unit", "cell", "ev"}
_ORBITAL = re.compile(r"\d?(s|p[xyz]?|d(?:xy|yz|xz|zx|z2|x2)?|t2g|eg|f[xyzm0-7]*)(?:dos)?(up|down|dn|dw)?")
_ENERGY = re.compile(r"(e|en|ene|energy|energies|energie)(\W*ev)?([\W_].*)?|e\W*ef(ermi)?", re.IGNORECASE)
_OTHER_UNIT = re.compile(r"(?<![a-z])(ry|rydberg|ha|hartree|mev|kev|a\.?u)(?![a-z])", re.IGNORECASE)
_FERMI = r"(e[ _{(]*f(ermi)?|fermi)(?![a-z])"
_MINUS_FERMI = re.compile(rf"(-|minus|\be(?=[ _]e))[\W_]*{_FERMI}", re.IGNORECASE)
_FROM_FERMI = re.compile(rf"(?<!not )\b(relative to|from|w\.?r\.?t\.?|shifted to|vs\.?) (the )?{_FERMI}", re.IGNORECASE)
_PER = r"(?<!atoms)(?<!atoms )(?:/|per)[ _(]*(?:ev\W+)?(?:unit[ _-]?|super)?(atom|cell)(?![a-z])"
_SYMBOLS = str.maketrans({"↑": " up ", "↓": " down ", "²": "2", "^": None})


@dataclass(frozen=True)
class Column:
    """An orbital ('d', 'dxy', 'total', or '' if unnamed), a spin (None for both), and an element (None for all)."""

    orbital: str
    spin: int | None
    element: str | None

    @property
    def shell(self) -> str:
        """The channel that the orbital belongs to."""
        return {"total": "total", "t2g": "d", "eg": "d"}.get(self.orbital, self.orbital[:1])


def is_energy(name: str) -> bool:
    """Whether a column's name is that of an energy, such as 'Energy (eV)' or 'E-Ef'."""
    return _ENERGY.fullmatch(name.strip()) is not None and meaning(name) is None


def meaning(name: str) -> Column | None:
    """What a name such as 'd_up', 'Fe 3d (down)' or 'dxy' stands for; None for anything else, such as 'd_up_std'."""
    text = re.sub(r"[(\[][^()\[\]]*(/|ev|arb|a\.u)[^()\[\]]*[)\]]", " ", name[:200].lower().translate(_SYMBOLS))
    text = re.sub(r"d?_?x2[-_ ]?y2", "dx2", re.sub(r"(?<=spin)[ _](?=[12])|(?<=\bd)_(?=[xyz])", "", text)).strip()
    text = re.sub(r"(?<=\bf)[-_](?=\d)", "m", text)  # f-3 and sumo's f_3 are not f3
    words = re.findall("[a-z0-9]+", re.sub(r"(?<=\w) ?-$", " down", re.sub(r"(?<=\w) ?\+$", " up", text)))
    spin = next((_SPINS[word] for word in words if word in _SPINS), None)
    orbital = "total" if _TOTAL.intersection(words) else ""
    words = [word for word in words if word not in _SPINS and word not in _TOTAL and word not in _FILLERS]
    if match := next(filter(None, map(_ORBITAL.fullmatch, reversed(words))), None):
        words.remove(match[0])
        orbital = {"dx2": "dx2-y2", "dzx": "dxz"}.get(match[1], match[1])
        spin = _SPINS.get(match[2], spin)
    element = words.pop().capitalize() if words and atomic_numbers.get(words[-1].capitalize()) else None
    return Column(orbital, spin, element) if not words and (orbital or spin is not None) else None


class DosTable:
    """A table whose columns are named, by its header or by `columns`."""

    def __init__(self, table: Table, columns: str | Sequence[str] | None = None) -> None:
        self._table = table.side_by_side()
        self.names = _names(self._table, columns, blocks=len(table.numbers) // len(self._table.numbers))
        self._meanings = {index: column for index, name in enumerate(self.names) if (column := meaning(name))}
        named = {name for column in self._meanings.values() for name in (column.shell, column.orbital)}
        self.channels = [channel for channel in CHANNELS if channel in named]

    def curves(self, channel: str) -> tuple[np.ndarray, dict[Column, np.ndarray]]:
        """The energies (n,), and the curves (n,) of the columns that belong to a channel."""
        chosen = self._chosen(channel)
        energies, curves = self._table.curves(_energy_column(self._table, self.names), list(chosen))
        return energies, dict(zip(chosen.values(), curves, strict=True))

    def _chosen(self, channel: str) -> dict[int, Column]:
        names = {channel, *ORBITALS.get(channel, ())}
        chosen = {index: column for index, column in self._meanings.items() if names & {column.shell, column.orbital}}
        if not any(column.orbital or column.element for column in self._meanings.values()):
            chosen = {index: Column(channel, column.spin, None) for index, column in self._meanings.items()}
        if not chosen:
            error = InputError if self._meanings else NotASpectrum
            raise error(
                f"none of its columns ({', '.join(self.names)[:80]}) is named as the {channel} DOS: {NAME_THEM}"
            )
        if len(set(chosen.values())) < len(chosen):
            raise InputError(f"two of its columns have the same meaning: {NAME_THEM}")
        return chosen

    def _said_of(self, columns: Collection[int]) -> tuple[str, str]:
        """The names and units of some columns, and the text of the title."""
        header = self._table.header(is_energy) or []
        rows = [row for row in (self.names, header, *self._table.above[-1:]) if len(row) == self._table.width]
        title = [" ".join(row) for row in self._table.above if row[-1:] != header[-1:]]
        return " | ".join(row[index][:200] for row in rows for index in columns), " | ".join(title)[:2000]

    def starts_from_fermi_level(self) -> bool:
        """Whether the header says so, as 'E-Ef' does, or the title."""
        name, title = self._said_of([_energy_column(self._table, self.names)])
        return bool(_MINUS_FERMI.search(name) or _FROM_FERMI.search(f"{name} | {title}"))

    def per(self, channel: str) -> str | None:
        """'atom' or 'cell', if the header or the title says one of them."""
        names, title = self._said_of(self._chosen(channel))
        said = re.findall(_PER, names.lower()) or re.findall(rf"(?:ev|states|dos)[^|,;.]{{0,12}}?{_PER}", title.lower())
        return said[0] if len(set(said)) == 1 else None


def _names(table: Table, columns: str | Sequence[str] | None, blocks: int) -> list[str]:
    if columns:
        names = column_names(columns)
        names = names if any(map(is_energy, names)) else ["energy", *names]
    elif header := table.header(is_energy):
        names = header
    elif blocks > 1:
        raise InputError(f"nothing says which of its {blocks} blocks is which: {NAME_THEM}, with - for a block to skip")
    else:
        raise NotASpectrum(f"it has no header with a column of energies: {NAME_THEM}")
    if len(names) != table.width and (columns or len(names) < table.width or any(map(meaning, names[table.width :]))):
        raise InputError(f"it has {table.width} columns of values, but {len(names)} names for them: {NAME_THEM}")
    return names[: table.width]


def _energy_column(table: Table, names: list[str]) -> int:
    """Of several columns of energies, that from the Fermi level."""
    found = [index for index, name in enumerate(names) if is_energy(name)]
    found = [index for index in found if _MINUS_FERMI.search(names[index])] or found
    if not found or np.ptp(np.nan_to_num(table.numbers[:, found]), axis=1).any():
        raise InputError(f"it must have one column of energies: {NAME_THEM}, with - for a column to skip")
    if re.match(r"\W*e_?f(ermi)?\W*-\W*e|.*binding", names[found[0]], re.IGNORECASE):
        raise InputError(f"its energies ({names[found[0]][:40]}) count downwards: convert the table to E - E_F")
    units = [row[found[0]] for row in table.above[-1:] if len(row) == table.width]
    if unit := _OTHER_UNIT.search(" ".join([names[found[0]], *units])):
        raise InputError(f"its energies are in {unit[0]}: convert the table to eV")
    return found[0]


def spin_rows(curves: dict[Column, np.ndarray], channel: str) -> np.ndarray:
    """One element's curves as (spins, n), summed over orbitals. Spin down is made positive as a whole."""
    spins = {column.spin for column in curves}
    if spins - {None} not in (set(), {0, 1}):
        raise InputError(f"it has the {channel} DOS of only one spin: give both, or their sum")
    rows, size = [], len(ORBITALS[channel]) if channel in ORBITALS else SHELL_SIZES.get(channel)
    for spin in (0, 1) if 0 in spins else (None,):
        parts = {column.orbital: curve for column, curve in curves.items() if column.spin == spin}
        parts = {name: -curve if spin == 1 and curve.sum() < 0 else curve for name, curve in parts.items()}
        if channel not in parts and parts.keys() != {"t2g", "eg"} and len(parts) != size:
            raise InputError(f"it has only {', '.join(parts)} of the {channel} orbitals: give all, or their sum")
        rows.append(parts[channel] if channel in parts else sum(parts.values()))
    return np.array(rows)
