"""The output of Quantum ESPRESSO. Here is what pw.x says about a run: Fermi energy, structure and settings.

ASE's reader fails on the output of old versions, and knows neither the settings nor a Fermi energy for each spin.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.readers.checks import is_path
from aiida_dospl.readers.disk import numbers
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import element_symbol

D_ORBITALS = ("dz2", "dxz", "dyz", "dx2-y2", "dxy")  # in the order of projwfc.x
RYDBERG = 13.605693123  # eV
BOHR = 0.529177211  # Å
_FUNCTIONALS = {
    "SLA PW PBX PBC": "PBE",
    "SLA PW PBE PBE": "PBE",
    "SLA PW PSX PSC": "PBEsol",
    "PBESOL": "PBEsol",
    "SLA PW HHNX PBC": "RPBE",
    "SLA PW REVX PBC": "revPBE",
    "REVPBE": "revPBE",
    "SLA PW GGX GGC": "PW91",
    "SLA PZ NOGX NOGC": "LDA",
    "PZ": "LDA",
    "HSE": "HSE06",
}
_SMEARINGS = {"g": "gaussian", "f": "fermi-dirac", "c": "marzari-vanderbilt", "mv": "marzari-vanderbilt"}
_SMEARINGS |= {"ma": "marzari-vanderbilt", "me": "methfessel-paxton", "mp": "methfessel-paxton"}
_NGAUSS = {0: "gaussian", 1: "methfessel-paxton", -1: "marzari-vanderbilt", -99: "fermi-dirac"}

Level = float | tuple[float, float] | None


@dataclass(frozen=True)
class PwRun:
    """One run of pw.x.

    Attributes:
        calculation: 'scf', 'nscf', or 'bands' for any run on a path. A relaxation is 'relax' in the text output,
            and 'scf' in the XML, which is always of the latest run.
        fermi_energy: in eV; the highest occupied level of an insulator; one for each spin if the moment is fixed.
        cell: None where the output does not end with the final structure.
        points: the number of k-points, for some versions counted once for each spin.
        fault: why the run cannot be used; empty if it can.
    """

    calculation: str
    fermi_energy: Level
    symbols: tuple[str, ...]
    cell: Cell | None
    settings: dict[str, Any]
    points: int = 0
    fault: str = ""


def level_of(energies: Sequence[float]) -> Level:
    """No Fermi energy, one, or that of each spin."""
    return (energies[0], energies[1]) if len(energies) == 2 else max(energies, default=None)


def species_element(label: str) -> str:
    """The element of a species label, which may run on without a separator: 'Fe' for 'Feup'."""
    try:
        return element_symbol(label[:2], labelled=True)
    except InputError:
        return element_symbol(label[:1], labelled=True)


def qe_settings(
    parameters: Mapping[str, Mapping[str, Any]],
    pseudos: Mapping[str, str] | None = None,
    kpoints: Sequence[int] | None = None,
    functional: str | None = None,
    version: str | None = None,
) -> dict[str, Any]:
    """The `settings` of a `Dos` for a Quantum ESPRESSO run. What cannot be known is left out.

    Args:
        parameters: the namelists of the pw.x run that projwfc.x read, with energies in Ry.
        pseudos: the file name of each species' pseudopotential.
        kpoints: the mesh.
        functional: as pw.x names it; by default `input_dft`.
        version: the version of pw.x.
    """
    system = {key.lower(): value for namelist in parameters.values() for key, value in namelist.items()}
    name = " ".join((functional or system.get("input_dft", "")).split("(")[0].upper().split())
    polarised = "collinear" if system.get("nspin") == 2 else "none"
    hubbard = system.get("hubbard_u", {})
    settings = {
        "code": "qe",
        "code_version": version,
        "functional": _FUNCTIONALS.get(name, name) or None,
        "cutoff": round(system.get("ecutwfc", 0) * RYDBERG, 1) or None,
        "kpoints": [int(count) for count in kpoints] if kpoints is not None else None,
        "potentials": {species_element(label): file for label, file in (pseudos or {}).items()} or None,
        "hubbard_u": None if hubbard is None else {species_element(k): round(u, 4) for k, u in hubbard.items() if u},
        "spin": "noncollinear" if system.get("noncolin") else polarised,
    }
    settings |= _smearing(system)
    return {key: value for key, value in settings.items() if value is not None}


def projwfc_smearing(namelist: Mapping[str, Any]) -> dict[str, Any]:
    """The smearing that the input of projwfc.x asks for; empty if it leaves that to pw.x."""
    given = {key.lower(): value for key, value in namelist.items()}
    if not given.get("degauss"):
        return {}
    kind = _NGAUSS.get(given.get("ngauss", 0), "methfessel-paxton")
    return {"smearing": kind, "smearing_width": round(given["degauss"] * RYDBERG, 4)}


def _smearing(system: Mapping[str, Any]) -> dict[str, Any]:
    occupations = str(system.get("occupations", "")).lower()
    if occupations.startswith("tetrahedra"):
        return {"smearing": "tetrahedron"}
    if occupations != "smearing":
        return {}
    name = str(system.get("smearing", "gaussian")).lower().replace("-", "")
    kind = _SMEARINGS.get(name[:2]) or _SMEARINGS.get(name[:1])
    return {"smearing": kind, "smearing_width": round(system.get("degauss", 0) * RYDBERG, 4)}


def parse_xml(data: bytes) -> PwRun:
    """Read the data-file-schema.xml of pw.x, whose units are Hartree and Bohr."""
    root = ElementTree.fromstring(data)

    def values(path: str) -> list[float]:
        return [float(word) for element in root.iterfind(path) for word in (element.text or "").split()]

    def attributes(path: str) -> dict[str, str]:
        return next((element.attrib for element in root.iterfind(path)), {})

    atoms = root.findall("output/atomic_structure/atomic_positions/atom")
    symbols = tuple(species_element(atom.attrib["name"]) for atom in atoms)
    lattice = np.reshape(values("output/atomic_structure/cell/*"), (3, 3))
    positions = np.reshape(values("output/atomic_structure/atomic_positions/atom"), (-1, 3)) @ np.linalg.inv(lattice)

    bands = "output/band_structure"
    names = ("two_fermi_energies", "fermi_energy", "highestOccupiedLevel")
    levels = [2 * RYDBERG * level for level in next(filter(None, (values(f"{bands}/{name}") for name in names)), [])]
    fermi = max(levels, default=None) if root.findtext(f"{bands}/occupations_kind") == "fixed" else level_of(levels)
    mesh = attributes(f"{bands}/starting_k_points/monkhorst_pack")
    calculation = root.findtext("input/control_variables/calculation", "scf")
    if calculation == "nscf" and not mesh and (points := root.findall(f"{bands}/ks_energies/k_point")):
        alat = float(attributes("output/atomic_structure")["alat"])
        fractional = np.reshape(values(f"{bands}/ks_energies/k_point"), (-1, 3)) @ lattice.T / alat
        if is_path(fractional, [float(point.attrib["weight"]) for point in points]):
            calculation = "bands"

    hubbard = {u.attrib["specie"]: float(u.text or 0) for u in root.iterfind("output/dft/dftU/Hubbard_U")}
    version = attributes("general_info/creator").get("VERSION", "")
    system = {
        "ecutwfc": 2 * values("output/basis_set/ecutwfc")[0],
        "nspin": 2 if root.findtext(f"{bands}/lsda") == "true" else 1,
        "noncolin": root.findtext(f"{bands}/noncolin") == "true",
        "occupations": root.findtext(f"{bands}/occupations_kind", ""),
        "smearing": root.findtext(f"{bands}/smearing", ""),
        "degauss": 2 * float(attributes(f"{bands}/smearing").get("degauss", 0)),
        "hubbard_u": _hubbard_in_ev(hubbard, version),
    }
    species = root.iterfind("output/atomic_species/species")
    settings = qe_settings(
        {"SYSTEM": system},
        {kind.attrib["name"]: kind.findtext("pseudo_file", "") for kind in species},
        [int(mesh[f"nk{axis}"]) for axis in "123"] if mesh else None,
        root.findtext("output/dft/functional"),
        version or None,
    )
    if calculation not in ("nscf", "bands"):  # those two never claim convergence
        calculation = "scf"
    failed = root.findtext("output/convergence_info/scf_conv/convergence_achieved") == "false"
    fault = "the SCF loop did not converge" if failed and calculation == "scf" else ""
    cell, count = Cell(lattice * BOHR, positions, symbols), int(root.findtext(f"{bands}/nks", "0"))
    return PwRun(calculation, fermi, symbols, cell, settings, count, fault)


def _hubbard_in_ev(hubbard: dict[str, float], version: str) -> dict[str, float] | None:
    """The XML has U in Ry up to version 7.0, and in Hartree in 7.5. For those between, only the output tells."""
    if hubbard and "7.1" <= version < "7.5":
        return None
    return {label: u * RYDBERG * (2 if version >= "7.5" else 1) for label, u in hubbard.items()}


def parse_output(text: str) -> PwRun:
    """Read the standard output of pw.x."""

    def last(pattern: str) -> str:
        return str(["", *re.findall(pattern, text)][-1])

    if "JOB DONE" not in text or "tau(" not in text:
        return PwRun("scf", None, (), None, {}, fault="the run did not finish")
    count = int(last(r"number of atoms/cell *= *(\d+)"))
    start = max(text.rfind(f"positions ({unit} units)") for unit in ("alat", "a_0"))
    sites = re.findall(r"\d+ +(\S+) +tau\( *\d+\) = \(([^)]*)\)", text[start:])[:count]
    symbols = tuple(species_element(label) for label, _ in sites)
    axes = numbers([row.encode() for row in re.findall(r" a\([123]\) = \(([^)]*)\)", text)[-3:]])
    positions = numbers([row.encode() for _, row in sites]) @ np.linalg.inv(axes)
    moved = "ATOMIC_POSITIONS (" in text[start:]
    cell = None if moved else Cell(axes * float(last(r"celldm\(1\)= *(\S+)")) * BOHR, positions, symbols)

    levels = last(r"(?:the Fermi energy is|Fermi energies are)((?: +-?\d+\.\d+)+)")
    levels = levels or last(r"highest occupied[^:\n]*: *(-?\d+\.\d+)")
    fermi = level_of([float(level) for level in levels.split()])
    if "Self-consistent Calculation" in text[start:]:
        calculation = "relax" if "ATOMIC_POSITIONS (" in text else "scf"
    else:
        calculation = "bands" if fermi is None or _lists_a_path(text[start:], axes) else "nscf"

    sampling = last(r"number of k points= *\d+(.*)").strip()
    system = {
        "ecutwfc": float(last(r"kinetic-energy cutoff *= *(\S+)")),
        "nspin": 2 if "Starting magnetic structure" in text else 1,
        "noncolin": bool(re.search("Noncollinear calculation|Non magnetic calculation with spin-orbit", text)),
        "occupations": "tetrahedra" if "tetrahedron" in sampling else "smearing" if "smearing" in sampling else "",
        "smearing": sampling,
        "degauss": float(last(r"smearing, width \(Ry\)= *(\S+)") or 0),
        "hubbard_u": _printed_hubbard_u(text),
    }
    pseudos = dict(re.findall(r"PseudoPot\. # *\d+ for +(\S+) +read from file:\s+(?:.*/)?(\S+)", text))
    functional, version = last(r"Exchange-correlation *= *(.*)"), last(r"Program PWSCF v\.(\S+)")
    settings = qe_settings({"SYSTEM": system}, pseudos, None, functional, version or None)
    failed = text.rfind("convergence NOT achieved") > text.rfind("convergence has been achieved")
    fault = "the SCF loop did not converge" if failed else ""
    return PwRun(calculation, fermi, symbols, cell, settings, int(last(r"number of k points= *(\d+)")), fault)


def _lists_a_path(text: str, axes: np.ndarray) -> bool:
    listed = re.findall(r" k\( *\d+\) = \(([^)]*)\), wk = *(\S+)", text.partition("cryst. coord.\n")[0])
    if not listed:
        return False
    table = numbers([" ".join(row).encode() for row in listed])
    return is_path(table[:, :3] @ axes.T, table[:, 3])


def _printed_hubbard_u(text: str) -> dict[str, float] | None:
    """U in eV by species, from the lines of version 7.1 and later or the table of earlier ones."""
    found = re.findall(r"\bU\((\w+)-\d[spdf]\) *= *(\d+\.\d+)", text)
    if table := re.search(r"atomic species +L +U .*\n((?:.*\d.*\n)+)", text):
        found += re.findall(r"(?m)^ *(\w+) +\d +(\d+\.\d+)", table[1])
    if not found and re.search("Hubbard energy|[AT]\\+U calculation", text):
        return None
    return {label: float(u) for label, u in found}
