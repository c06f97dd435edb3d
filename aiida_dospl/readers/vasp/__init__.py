"""The output of VASP. Here is what its formats share: input tags, k-points, and the settings that follow from them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.readers.checks import BAND_PATH, VASP_SHELLS, columns_of, refuse_path
from aiida_dospl.readers.structure import input_rows
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import element_symbol

D_ORBITALS = ("dxy", "dyz", "dz2", "dxz", "dx2-y2")  # in VASP's order
_GGA = {"PE": "PBE", "RP": "RPBE", "PS": "PBEsol", "RE": "revPBE", "91": "PW91", "AM": "AM05", "CA": "LDA", "PZ": "LDA"}
_FAMILIES = {"PAW_PBE": "PBE", "PAW_RPBE": "RPBE", "PAW_GGA": "PW91", "PAW": "LDA"}
_UNSET = {"", "--", "-", "NO", "NONE", "F", "FALSE", ".FALSE."}


class Tags:
    """INCAR tags in any letter case, whose values are text as VASP takes it, or Python values."""

    def __init__(self, tags: Mapping[str, Any]) -> None:
        self._values = {name.upper(): value for name, value in tags.items()}
        self.known = bool(tags)

    def __contains__(self, name: str) -> bool:
        return bool(self._words(name))

    def _words(self, name: str) -> list[str]:
        value = self._values.get(name, [])
        if isinstance(value, list | tuple):
            return [str(item) for item in value]
        return re.findall(r"[^\s,\"']+", re.split("[!#]", str(value))[0])

    def word(self, name: str) -> str:
        """A tag's first word in capitals; '' if it is absent or switched off."""
        word = "".join(self._words(name)[:1]).upper()
        return "" if word in _UNSET else word

    def flag(self, name: str) -> bool:
        """A logical tag, false by default."""
        return self.word(name).lstrip(".").startswith(("T", "1"))

    def number(self, name: str, default: float = 0.0) -> float:
        """A tag's first number."""
        return next(iter(self.numbers(name)), default)

    def numbers(self, name: str) -> list[float]:
        """A tag's numbers up to the first other word, with repeats such as 3*0.0 written out."""
        values: list[float] = []
        for word in self._words(name):
            match = re.fullmatch(r"(?:(\d{1,3})\*)?([-+]?(?:\d+\.?\d*|\.\d+)(?:[ED][-+]?\d\d?)?)", word.upper())
            if not match:
                break
            values += [float(match[2].replace("D", "E"))] * int(match[1] or 1)
        return values

    @property
    def spin(self) -> str:
        """'none', 'collinear' or 'noncollinear'."""
        if self.noncollinear:
            return "noncollinear"
        return "collinear" if self.number("ISPIN") == 2 else "none"

    @property
    def noncollinear(self) -> bool:
        """Whether spins are vectors, as with spin-orbit coupling."""
        return self.flag("LSORBIT") or self.flag("LNONCOLLINEAR")

    @property
    def moves(self) -> bool:
        """Whether the run takes ionic steps, as a relaxation or molecular dynamics does."""
        return self.number("NSW") > 0 and self.number("IBRION") >= 0


def parse_incar(text: str) -> dict[str, str]:
    """The tags of an INCAR. Of a tag that is set twice, the first counts, as in VASP but not in pymatgen."""
    tags: dict[str, str] = {}
    for line in re.sub(r"\\[ \t]*\r?\n", " ", text).splitlines():
        for statement in re.split("[!#]", line)[0].split(";"):
            name, equals, value = statement.partition("=")
            if equals:
                tags.setdefault(name.strip().upper(), value.strip())
    return tags


def potential_element(title: str) -> str:
    """The element of a potential: 'Ni' for 'PAW_PBE Ni_pv 06Sep2000' and for 'Ni_pv'."""
    return element_symbol(title.split()[:2][-1], labelled=True)


def vasp_settings(
    tags: Mapping[str, Any],
    potentials: Sequence[str] = (),
    elements: Sequence[str] = (),
    kpoints: Sequence[int] | None = None,
    version: str | None = None,
) -> dict[str, Any]:
    """The `settings` of a `Dos` for a VASP run. What cannot be known is left out.

    Args:
        tags: the run's INCAR tags; those that are absent have VASP's defaults. Empty if unknown.
        potentials: the title or name of each species' potential, in the order of the POSCAR.
        elements: each species' element, where the potentials are unknown.
        kpoints: the mesh.
        version: VASP's version.
    """
    incar = Tags(tags)
    elements = [potential_element(title) for title in potentials] or elements
    settings: dict[str, Any] = {
        "code": "vasp",
        "code_version": version and ".".join(version.split(".")[:3]),
        "kpoints": [int(count) for count in kpoints] if kpoints is not None else None,
        "potentials": {potential_element(title): " ".join(title.split()[:3]) for title in potentials} or None,
    }
    if tags:
        settings |= _smearing(incar) | {
            "functional": _functional(incar, potentials),
            "cutoff": round(incar.number("ENCUT", incar.number("ENMAX")), 1) or None,
            "hubbard_u": _hubbard_u(incar, elements),
            "spin": incar.spin,
        }
    return {name: value for name, value in settings.items() if value is not None}


def _functional(incar: Tags, potentials: Sequence[str]) -> str | None:
    """Without a tag that says otherwise, VASP uses the functional of the potentials."""
    chosen = incar.word("METAGGA") or incar.word("XC") or incar.word("GGA")
    families = [title.split()[0] for title in potentials if "_GW" not in title]  # those are 'PAW' in any family
    name = _GGA.get(chosen, chosen) or (_FAMILIES.get(families[0]) if families else None)
    if incar.flag("LHFCALC"):
        exact, screening = incar.number("AEXX", 0.25), round(incar.number("HFSCREEN"), 1)
        hybrid = {(0.25, 0.2): "HSE06", (0.25, 0.3): "HSE03", (0.25, 0.0): "PBE0"}.get((exact, screening))
        hybrid = hybrid or f"hybrid(AEXX={exact:g},HFSCREEN={screening:g})"
        name = hybrid if name in (None, "PBE") else f"{name}+{hybrid}"
    return f"{name}+vdW-DF" if name and incar.flag("LUSE_VDW") else name


def _smearing(incar: Tags) -> dict[str, Any]:
    method = incar.number("ISMEAR", 1)
    if method <= -4:
        return {"smearing": "tetrahedron"}
    kind = "methfessel-paxton" if method > 0 else {0.0: "gaussian", -1.0: "fermi-dirac"}.get(method)
    return {"smearing": kind, "smearing_width": incar.number("SIGMA", 0.2)}


def _hubbard_u(incar: Tags, elements: Sequence[str]) -> dict[str, float] | None:
    """U - J in eV for the elements that have one."""
    if not incar.flag("LDAU"):
        return {}
    padding = [0.0] * len(elements)
    shells = incar.numbers("LDAUL") + [2.0] * len(elements)
    rows = zip(elements, shells, incar.numbers("LDAUU") + padding, incar.numbers("LDAUJ") + padding, strict=False)
    return {element: round(u - j, 4) for element, shell, u, j in rows if shell >= 0 and u != j} if elements else None


def convergence_notes(incar: Tags, electronic_steps: int, ionic_steps: int) -> list[str]:
    """Refuse a run whose last SCF loop ran out of steps, and remark on a relaxation that did."""
    limit = int(incar.number("NELM", 60))
    algo = incar.word("ALGO") or ("NONE" if "ALGO" in incar else "")
    # These diagonalise once, or only evaluate the orbitals of an earlier run.
    one_step = incar.number("IALGO") in (2, 3, 4, 90) or algo.startswith(("NON", "NOT", "EX", "EI", "DIAG", "SU"))
    if electronic_steps >= limit and not (one_step and limit == 1):
        raise InputError(f"the last SCF loop did not converge in NELM = {limit} steps: continue the run, or raise NELM")
    if incar.moves and incar.number("IBRION") in (1, 2, 3) and ionic_steps >= incar.number("NSW"):
        return [f"The relaxation stopped at NSW = {incar.number('NSW'):g} steps, and may not have converged."]
    return []


def vasp_channels(projections: np.ndarray, shells: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """The channels in `projections`, (orbitals, atoms, spins, n). By default their number tells their `shells`."""
    shells = shells or VASP_SHELLS[len(projections)]
    channels = {shell: projections[columns_of(shell, shells)].sum(axis=0) for shell in "spdf" if shell in shells}
    if shells.count("d") == len(D_ORBITALS):
        channels |= zip(D_ORBITALS, projections[columns_of("d", shells)], strict=True)
    return channels


def mesh_for(spacing: float, cell: Cell) -> list[int]:
    """The mesh that VASP makes for KSPACING, in 1/Å."""
    lengths = 2 * np.pi * np.linalg.norm(np.linalg.inv(cell.lattice), axis=0)
    return [max(1, math.ceil(length / spacing)) for length in lengths]


def parse_kpoints(text: str) -> list[int] | None:
    """The mesh of a VASP KPOINTS file, if it states one. Refuses a band path."""
    rows = input_rows(text)
    count, mode = int(rows[0][0]), rows[1][0][0].lower()
    if count > 0 and mode == "l":
        raise InputError(BAND_PATH)
    if count > 0:
        table = np.array([row[:4] for row in rows[2 : 2 + count]], dtype=float)
        refuse_path(table[:, :3], table[:, 3])
        return None
    return [int(float(word)) for word in rows[2][:3]] if mode in "gm" else None
