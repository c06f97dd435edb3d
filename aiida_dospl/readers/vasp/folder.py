"""What OUTCAR, OSZICAR, POTCAR and the other files beside a DOSCAR say: a run's atoms, settings and convergence."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.readers import disk
from aiida_dospl.readers.checks import BAND_PATH, refuse_path
from aiida_dospl.readers.disk import Files, numbers
from aiida_dospl.readers.run import Box
from aiida_dospl.readers.structure import Poscar, parse_poscar
from aiida_dospl.readers.vasp import (
    Tags,
    convergence_notes,
    mesh_for,
    parse_incar,
    parse_kpoints,
    potential_element,
    vasp_settings,
)
from aiida_dospl.structures.cell import Cell

_TAGS = (
    "ENCUT|ISMEAR|SIGMA|ISPIN|LSORBIT|LNONCOLLINEAR|NELM|NSW|IBRION|ISIF|LORBIT|GGA|METAGGA|LHFCALC|AEXX|HFSCREEN"
    "|LUSE_VDW|IALGO|NUPDOWN"
)
_HEADER_CHUNKS = 16  # the echo of the input ends within the first megabytes
_OVERLAP = 1000
_ITERATION = re.compile(rb"Iteration +(\d+)\( *(\d+)\)")
_OSZICAR_STEP = re.compile(rb"\n(?:DAV|RMM|CG |CGA|SDA|DIA|DMP|EDD): *(\d+) ")
_OSZICAR_IONIC = re.compile(rb"\n *(\d+) [FT]=")


@dataclass(frozen=True)
class Outcar:
    """The start of an OUTCAR, which echoes the input, and how the run ended. An OSZICAR tells only the `steps`.

    Those are the number of steps in the last SCF loop, and of ionic steps.
    """

    header: str
    steps: tuple[int, int]
    fermi_energy: float | None
    finished: bool

    @property
    def tags(self) -> dict[str, str]:
        """The tags that VASP used, defaults included."""
        echo = self.header.partition("Startparameter for this run")[2]
        tags = dict(reversed(re.findall(rf"(?<![\w])({_TAGS}) *= *([^\s;]+)", echo)))
        if tags.get("METAGGA") == "T":  # some versions do not say which
            del tags["METAGGA"]
        hubbard = dict(re.findall(r"for each species (LDAU[LUJ]) *=(.*)", echo))
        return tags | hubbard | {"LDAU": "T" if hubbard else "F"}

    @property
    def version(self) -> str | None:
        """VASP's version."""
        return match[1] if (match := re.search(r"vasp\.(\d+\.\d+(\.\d+)?)", self.header)) else None

    @property
    def counts(self) -> list[int]:
        """The number of atoms of each species."""
        match = re.search(r"ions per type =([ \d]+)", self.header)
        return [int(count) for count in match[1].split()] if match else []

    @property
    def potentials(self) -> list[str]:
        """The title of each species' potential."""
        titles = potential_titles(self.header) or re.findall(r"POTCAR: +(\S.*)", self.header)
        return titles[: len(self.counts)]

    def mesh(self) -> list[int] | None:
        """The mesh of k-points, if there is one. Refuses a band path."""
        # The path of a KPOINTS_OPT would come after the mesh.
        if "interpolating k-points between" in re.split("Automatic generation|generate k-points", self.header)[0]:
            raise InputError(BAND_PATH)
        if match := re.search(r"generate k-points for: +(\d+) +(\d+) +(\d+)", self.header):
            return [int(count) for count in match.groups()]
        listed = re.search(r"k-points in reciprocal lattice and weights.*\n((?: +-?\d.*\n)+)", self.header)
        if listed and "Automatic generation of k-mesh" not in self.header:
            table = numbers(listed[1].encode().splitlines())
            refuse_path(table[:, :3], table[:, 3])
        return None


def potential_titles(text: str) -> list[str]:
    """The titles in a POTCAR, or in a copy or summary of one."""
    return [title.strip() for title in re.findall(r'(?:TITEL *=|"titel": ")([^"\n]+)', text)]


def parse_log(chunks: Iterable[bytes]) -> Outcar:
    """Read an OUTCAR or an OSZICAR, in constant memory."""
    header, tail, electronic, ionic, fermi_energy, finished = b"", b"\n", 0, 0, None, False
    for number, chunk in enumerate(chunks):
        if not electronic and number < _HEADER_CHUNKS:
            header += chunk
        text = tail + chunk  # a line may straddle two chunks
        tail = text[-_OVERLAP:]
        if found := _ITERATION.findall(text):
            ionic, electronic = found[-1]
        elif b"vasp." not in header[:10_000]:
            electronic = [electronic, *_OSZICAR_STEP.findall(text)][-1]
            ionic = [ionic, *_OSZICAR_IONIC.findall(text)][-1]
        if found := re.findall(rb"E-fermi *: *(-?\d+\.\d+)\s", text):
            fermi_energy = float(found[-1])
        finished = finished or b"General timing and accounting" in text
    echo = _ITERATION.split(header, maxsplit=1)[0].decode("latin-1")
    return Outcar(echo, (int(electronic), int(ionic)), fermi_energy, finished)


@dataclass(frozen=True)
class Header:
    """What a DOSCAR says of its run: the cell's size, the Fermi energy in eV, and the number of spin rows."""

    box: Box
    fermi_energy: float
    spins: int

    def matches(self, outcar: Outcar) -> bool:
        """Whether an OUTCAR may be of this run."""
        if outcar.counts and sum(outcar.counts) != self.box.atoms:
            return False
        level = outcar.fermi_energy
        return not outcar.finished or level is None or abs(level - self.fermi_energy) <= 0.01


@dataclass
class VaspFolder:
    """The companions of a run's DOS. With a `header`, those left from another run are found out and not used.

    Attributes:
        atoms: the structure, or failing that each atom's element; None if no file tells.
        why_no_atoms: what was wrong with each structure file that was not used.
    """

    files: Files
    header: Header | None = None
    notes: list[str] = field(default_factory=list)
    why_no_atoms: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._outcar = self._read_outcar()
        self._tags = self._read_tags()
        self.tags = Tags(self._tags)
        self._cell_changes = self.tags.moves and self.tags.number("ISIF") >= 3
        self._potentials = self._read_potentials()
        self._elements = [potential_element(title) for title in self._potentials]
        self.atoms = self._read_atoms()
        self._check_convergence()

    def settings(self) -> dict[str, Any]:
        """The run's settings, as far as they are known."""
        version = self._outcar.version if self._outcar else None
        return vasp_settings(self._tags, self._potentials, self._elements, self._mesh(), version)

    def _read_outcar(self) -> Outcar | None:
        if not (path := self.files.beside("OUTCAR")):
            return None
        with disk.explained(path.name):
            outcar = parse_log(disk.chunks_of(path, disk.MAX_STREAMED))
            if "vasp." not in outcar.header[:10_000]:
                raise InputError("it is not an OUTCAR; move it away to read the DOSCAR without it")
        if self.header and not self.header.matches(outcar):
            self.notes.append(f"{path.name} belongs to another run, and was not used.")
            return None
        if not outcar.finished:
            raise InputError(f"{path.name} is truncated, as the run did not finish: finish it, or copy it again")
        self.files.use(path)
        return outcar

    def _read_tags(self) -> dict[str, str]:
        """The OUTCAR has what VASP used, where an INCAR may have been edited since."""
        used = self._outcar.tags if self._outcar else {}
        if not (path := self.files.beside("INCAR")):
            return used
        with disk.explained(path.name):
            stated = parse_incar(disk.text_of(path))
        spins = 2 if Tags(stated).spin == "collinear" else 1
        if self.header and spins != self.header.spins:
            self.notes.append(f"{path.name} belongs to another run (ISPIN differs), and was not used.")
            return used
        self.files.use(path)
        return stated | used

    def _read_potentials(self) -> list[str]:
        if self._outcar:
            return self._outcar.potentials
        if not (path := self.files.beside("POTCAR")):
            return []
        with disk.explained(path.name):
            return potential_titles(disk.text_of(self.files.use(path), disk.MAX_TABLE))

    def _read_atoms(self) -> Cell | list[str] | None:
        paths = [path for kind in ("CONTCAR", "POSCAR") if (path := self.files.beside(kind))]
        found = [(path, *structure) for path in paths if (structure := self._read_structure(path))]
        if len({cell.symbols for _, _, cell in found}) > 1:
            self.why_no_atoms.append("CONTCAR and POSCAR name different atoms")
        elif found:
            path, poscar, cell = found[0]
            self._elements = self._elements or poscar.elements
            self.notes += [f"{path.name} was used in place of {reason}." for reason in self.why_no_atoms]
            self.files.use(path)
            if "POSCAR" not in path.name.upper() or not self.tags.moves:
                return cell
            if self._cell_changes:  # The DOS is of the relaxed cell, which only a CONTCAR has.
                return list(cell.symbols)
            self.notes.append(f"The atoms are where {path.name} has them, before they moved: add the CONTCAR.")
            return cell
        if self._outcar and self._elements:
            return np.repeat(self._elements, self._outcar.counts).tolist()  # type: ignore[no-any-return]
        return None

    def _read_structure(self, path: Path) -> tuple[Poscar, Cell] | None:
        # A DOSCAR's header has the cell that the run started from.
        tolerance = 0.1 if self._cell_changes else 0.002
        try:
            with disk.explained(path.name):
                poscar = parse_poscar(disk.text_of(path))
                if self.header and not self.header.box.holds(poscar.lattice, sum(poscar.counts), tolerance):
                    raise InputError("its cell or number of atoms is not the DOSCAR's")
                if poscar.elements and self._elements and poscar.elements != self._elements:
                    raise InputError(f"its elements are not those of the potentials ({' '.join(self._elements)})")
                return poscar, poscar.cell(self._elements)
        except InputError as error:
            self.why_no_atoms.append(str(error).removesuffix("."))
            return None

    def _check_convergence(self) -> None:
        if self._outcar:
            self.notes += convergence_notes(self.tags, *self._outcar.steps)
        elif self._tags and (path := self.files.beside("OSZICAR")):
            oszicar = parse_log(disk.chunks_of(self.files.use(path), disk.MAX_TABLE))
            self.notes += convergence_notes(self.tags, *oszicar.steps)

    def _mesh(self) -> list[int] | None:
        if self._outcar and (mesh := self._outcar.mesh()):
            return mesh
        if path := self.files.beside("KPOINTS"):
            with disk.explained(path.name):
                return parse_kpoints(disk.text_of(self.files.use(path)))
        spacing = self.tags.number("KSPACING")
        return mesh_for(spacing, self.atoms) if spacing > 0 and isinstance(self.atoms, Cell) else None
