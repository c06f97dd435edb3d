"""Structure files: VASP's POSCAR and CONTCAR, and whatever ASE reads."""

import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.readers import disk
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import element_symbol

_POSCAR = re.compile(r"POSCAR|CONTCAR|\.vasp$|^[^.]*$|\.txt$|\.\d[^.]*$", re.IGNORECASE)
_NOT_POSCAR = re.compile(r"OUTCAR|XDATCAR|\.(cif|xyz|extxyz)$", re.IGNORECASE)


def read_structure(path: str | os.PathLike[str]) -> Cell:
    """Read a POSCAR, a CIF, an xyz file or any other text format of ASE's; of several frames, the last.

    A folder stands for its CONTCAR, or else its POSCAR.
    """
    with disk.explained(path):
        given = Path(path).expanduser()
        if not (file := structure_file_in(given) if given.is_dir() else given):
            raise InputError("the folder has no CONTCAR or POSCAR: give a structure file")
        name, text = disk.plain_name(file), disk.text_of(file)
        if _POSCAR.search(name) and not _NOT_POSCAR.search(name):
            return parse_poscar(text).cell()
        return _read_with_ase(name, text)


def structure_file_in(folder: Path) -> Path | None:
    """A calculation's CONTCAR, or else its POSCAR, compressed or not."""
    files = disk.Files(folder / "POSCAR")
    return files.beside("CONTCAR") or files.beside("POSCAR")


def _read_with_ase(name: str, text: str) -> Cell:
    import ase.io
    from ase.io.formats import filetype

    text = "\n".join(text.splitlines()) + "\n"
    try:
        with warnings.catch_warnings(action="ignore"):
            kind = filetype(name.lower() if "." in name else name, read=False)
            stream = io.BytesIO(text.encode()) if kind == "cif" else io.StringIO(text)
            if kind not in ase.io.formats.ioformats or (kind != "cif" and ase.io.formats.ioformats[kind].isbinary):
                raise InputError("its format is not known: give a POSCAR, a .cif or an .xyz file")
            atoms = ase.io.read(stream, format=kind, do_not_split_by_at_sign=True)
    except InputError:
        raise
    except Exception as error:  # ASE's readers fail in every way, with assertions and StopIteration too
        raise InputError("it is empty, or cannot be read as a structure: check its format") from error
    return Cell.of(atoms)


@dataclass(frozen=True)
class Poscar:
    """A lattice (3, 3) in Å, fractional positions (atoms, 3), and each species' count and element, if named."""

    lattice: np.ndarray
    positions: np.ndarray
    counts: list[int]
    elements: list[str]

    def cell(self, elements: Sequence[str] = ()) -> Cell:
        """The structure. `elements` name the species of a file that does not."""
        elements = self.elements or elements
        if len(elements) != len(self.counts):
            raise InputError("it names no elements (VASP 4 format): add a line of symbols above the counts")
        return Cell(self.lattice, self.positions, tuple(np.repeat(elements, self.counts).tolist()))


def parse_poscar(text: str) -> Poscar:
    """Read the text of a POSCAR, of VASP 4 or later.

    pymatgen and ASE fail on some that VASP takes, and invent elements for one of VASP 4.
    """
    rows = input_rows(text)
    start = next((index for index, row in enumerate(rows) if _is_number(row[0])), len(rows))
    if len(rows) < start + 7:
        raise InputError("it is incomplete, or is not a POSCAR")
    lattice = np.array([row[:3] for row in rows[start + 1 : start + 4]], dtype=float).reshape(3, 3)
    scale = _scale(rows[start], lattice)
    rest = iter(rows[start + 4 :])
    labels, counts, mode = _species(rest)
    if mode.startswith("s"):
        mode = next(rest, [""])[0].lower()
    coordinates = [row[:3] for row in islice(rest, sum(counts))]
    if len(coordinates) < sum(counts) or any(len(row) < 3 for row in coordinates):
        raise InputError(f"it is incomplete: it lacks positions for some of its {sum(counts)} atoms")
    positions = np.array(coordinates, dtype=float)
    if mode.startswith(("c", "k")):
        positions = positions @ np.linalg.inv(lattice)
    return Poscar(lattice * scale, positions, counts, [element_symbol(label, labelled=True) for label in labels])


def input_rows(text: str) -> list[list[str]]:
    """The words in each line of a POSCAR or KPOINTS, less the title, comments and empty lines."""
    return [words for line in text.splitlines()[1:] if (words := re.split("[!#]", line)[0].split())]


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word))


def _scale(row: list[str], lattice: np.ndarray) -> np.ndarray:
    """One factor, one for each Cartesian axis, or if negative the cell's volume."""
    factors = np.array(list(takewhile(_is_number, row)), dtype=float)
    scale = factors[:3] if len(factors) >= 3 else factors[:1]
    volume = abs(np.linalg.det(lattice)) if np.isfinite(lattice).all() else 0.0
    if volume < 1e-9 or not scale.all():
        raise InputError("its lattice has no volume")
    return np.cbrt(-scale[:1] / volume) if scale[0] < 0 else scale


def _species(rows: Iterator[list[str]]) -> tuple[list[str], list[int], str]:
    """Labels, counts and the word that follows them. VASP wraps both lists after 20 species."""
    labels: list[str] = []
    counts: list[int] = []
    for row in rows:
        if row[0].isdecimal():
            counts += map(int, takewhile(str.isdecimal, row))
        elif not counts:
            labels += row
        elif sum(counts) and len(labels) in (0, len(counts)):
            return labels, counts, row[0].lower()
        else:
            break
    raise InputError("its lines of elements and of counts do not agree")
