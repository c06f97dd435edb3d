"""The output of Quantum ESPRESSO's projwfc.x, with one file per atom and shell and no Fermi energy, and of dos.x."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from aiida_dospl.core.curves import area_below
from aiida_dospl.errors import InputError
from aiida_dospl.readers import disk, qe
from aiida_dospl.readers.checks import BAND_PATH, GROUPS, is_path
from aiida_dospl.readers.disk import Files, numbers
from aiida_dospl.readers.qe import Level, PwRun
from aiida_dospl.readers.run import Channels, Request, Run
from aiida_dospl.spectrum import ORBITALS, WINDOW, Dos

_NAME = re.compile(r"(.*)\.pdos_(?:tot|atm#(\d+)\( *(\S+?) *\)_wfc#(\d+)\(([spdf])([^)]*)\))")
_DOS_X = re.compile(rb"\s*#\s*E \(eV\)\s+dos(?:up)?\(E\).*Int dos\(E\)")
_XML = ("data-file-schema.xml*", "*.save/data-file-schema.xml*", "*/*.save/data-file-schema.xml*")
_PW, _PROJWFC = b"Program PWSCF", b"Program PROJWFC"
_SAME_PLACE = 0.01  # Å
_COPY_ALL = "copy all files of projwfc.x"


@dataclass(frozen=True, order=True)
class _Shell:
    atom: int
    number: int
    species: str
    letter: str
    j: str
    path: Path


def run_name(path: Path) -> str | None:
    """The prefix of a file of projwfc.x."""
    return match[1] if (match := _NAME.fullmatch(disk.plain_name(path))) else None


def is_dos_x(path: Path) -> bool:
    """Whether a file of any name is a table of dos.x."""
    return bool(_DOS_X.match(disk.head(path)))


def read_dos_x(files: Files, request: Request) -> Dos:
    """Read the total DOS of dos.x, with the structure from the output of pw.x."""
    if request.shell != "total":
        raise InputError("dos.x writes only the total DOS: give `channel` as total, or run projwfc.x")
    energies, total, level = _dos_x(files.use(files.main))
    pw = _pw_run(files, {}, settled=level is not None or request.overrides("fermi_energy"))
    return _run(files, pw, energies, {}, total, level).to_dos(request)


def read(files: Files, request: Request) -> Dos:
    """Read the files of one prefix, with the Fermi energy and the structure from the output of pw.x.

    Only the files of the channel are needed, if the output of pw.x or `system` tells which atoms there are.
    """
    named = {disk.plain_name(path): path for path in files.neighbours if run_name(path) == files.tag}
    total_file, channel = named.pop(f"{files.tag}.pdos_tot", None), request.shell
    letter = "d" if channel in ORBITALS else channel
    matches = [(match, path) for name, path in named.items() if (match := _NAME.fullmatch(name))]
    shells = sorted(_Shell(int(m[2]), int(m[4]), m[3], m[5], m[6], path) for m, path in matches)
    if not (total_file if channel == "total" else shells):
        raise InputError(f"the {channel} DOS is in {'pdos_atm files' if total_file else 'pdos_tot'}: {_COPY_ALL}")
    energies, curves = _curves([shell.path for shell in shells] or [files.main])
    for shell in sorted(shells, key=lambda shell: letter not in (shell.letter, "total")):
        files.use(shell.path)
    elements = {shell.atom: qe.species_element(shell.species) for shell in shells}
    projected = sum(curve[0].sum(axis=0) for curve in curves[: len(shells)])
    total, complete = _total(files.use(total_file), energies, projected) if total_file else (None, None)
    if complete is None:
        numbered = len(shells) == sum({shell.atom: shell.number for shell in shells}.values())
        complete = numbered and len({shell.atom for shell in shells if shell.letter == "s"}) == max(elements)
    pw = _pw_run(files, elements, settled=request.overrides("fermi_energy"))
    complete = complete and len(elements) == max(max(elements, default=1), len(pw.symbols) if pw else 0)
    symbols = pw.symbols if pw else tuple(elements.values()) if complete else ()

    if channel != "total":
        symbols = symbols or _stated_symbols(elements, request)
        _check_channel(shells, symbols, letter, complete)
    sites: Channels = {}
    for other in "spdf" if symbols else "":
        with suppress(InputError):
            _check_channel(shells, symbols, other, complete)
            sites |= _site_curves(shells, curves, other, len(symbols))
    level = None if pw and pw.fermi_energy is not None else _level_of_dos_x(files, energies, total)
    return _run(files, pw, energies, sites, total, level, symbols).to_dos(request)


def _site_curves(shells: list[_Shell], curves: list[np.ndarray], letter: str, atoms: int) -> Channels:
    """The sum over each atom's shells of one letter, and for d its orbitals, unless the files are by j."""
    found = [(shell, curve) for shell, curve in zip(shells, curves, strict=True) if shell.letter == letter]
    has_orbitals = letter == "d" and all(not shell.j and len(curve) == 6 for shell, curve in found)
    names = (letter, *qe.D_ORBITALS) if has_orbitals else (letter,)
    sites = np.zeros((len(names), atoms, *curves[0].shape[1:]))
    for shell, curve in found:
        sites[:, shell.atom - 1] += curve[: len(names)]
    return dict(zip(names, sites, strict=True))


def _run(
    files: Files,
    pw: PwRun | None,
    energies: np.ndarray,
    sites: Channels,
    total: np.ndarray | None,
    level: Level,
    symbols: Sequence[str] = (),
) -> Run:
    """The curves, with what the output of pw.x adds to them."""
    settings = (pw.settings if pw else {"code": "qe"}) | _broadening(files)
    spins = {rows.shape[-2] for rows in (*sites.values(), total) if rows is not None}
    if spins == {1, 2}:
        settings["spin"] = "noncollinear"
    if settings.get("spin") == "noncollinear":  # its two columns are along z, not along each atom's moment
        sites = {name: rows.sum(axis=1, keepdims=True) for name, rows in sites.items()}
    elif spins == {2}:
        settings["spin"] = "collinear"
    return Run(
        energies=energies,
        fermi_energy=pw.fermi_energy if pw and level is None else level,
        sites=sites,
        atoms=(pw.cell or pw.symbols if pw else symbols) or None,
        total=total,
        settings=settings,
        sources=files.sources(),
        why_no_atoms="there is no output of pw.x for it",
    )


def _stated_symbols(elements: Mapping[int, str], request: Request) -> tuple[str, ...]:
    """Each atom's element, where those that have no files are known only from `system`."""
    stated = request.material(None, "some pdos_atm files are missing, and there is no output of pw.x")
    if stated.cell and len(stated.cell) >= max(elements):
        return tuple(elements.get(atom, symbol) for atom, symbol in enumerate(stated.cell.symbols, 1))
    absent = {name: share for name, share in stated.fractions.items() if name not in elements.values()}
    atoms = len(elements) / (1 - sum(absent.values())) if len(absent) < len(stated.fractions) else 0
    rest = [name for name, share in absent.items() for _ in range(round(atoms * share))]
    if max(elements) > len(elements) + len(rest):
        raise InputError(f"the pdos_atm files of some atoms of {stated} are missing: {_COPY_ALL}")
    return tuple(elements.get(atom) or rest.pop(0) for atom in range(1, len(elements) + len(rest) + 1))


def _check_channel(shells: list[_Shell], symbols: Sequence[str], channel: str, complete: bool) -> None:
    """Refuse a set that lacks files of the channel. An atom has none if its potential has no such orbital."""
    shells = [shell for shell in shells if shell.letter == channel]
    by_atom: dict[int, list[_Shell]] = {}
    by_species: dict[str, set[int]] = {}
    for shell in shells:
        by_atom.setdefault(shell.atom, []).append(shell)
        by_species.setdefault(shell.species, set()).add(shell.number)
    present = {symbols[atom - 1] for atom in by_atom}
    for atom, element in enumerate(symbols, 1):
        if files := by_atom.get(atom):  # with spin-orbit coupling, any shell but s has two values of j
            one_j = files[0].j and channel != "s" and len({shell.j for shell in files}) == 1
            lost = one_j or len(files) < len(by_species[files[0].species])
        else:
            lost = element in present or {"d": element in GROUPS, "f": False}.get(channel, not complete)
        if lost:
            raise InputError(f"the {channel} files of atom {atom} are incomplete or missing: {_COPY_ALL}")
    if not shells:
        raise InputError(f"there are no files of the {channel} DOS: choose another `channel`, or {_COPY_ALL}")


def _table(path: Path) -> tuple[bytes, np.ndarray]:
    with disk.explained(path.name):
        header, *rows = disk.bytes_of(path, disk.MAX_TABLE).strip().splitlines() or [b""]
        if re.match(rb"# *ik\b", header):
            raise InputError("it is resolved by k-point, as for a band structure: rerun with kresolveddos = .false.")
        # Older versions write an energy below -100 eV, as of a semicore state, as asterisks.
        return header, numbers(list(dropwhile(lambda row: row.startswith(b"*"), rows)))


def _curves(paths: list[Path]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The energies, and each shell's DOS as (1 + orbitals, spins, energies): their sum comes first."""
    header, first = _table(paths[0])
    spins = 2 if b"ldosup" in header else 1
    disk.check_size(len(paths) * first.nbytes, disk.MAX_DOS)
    curves = []
    for path in paths:
        _, table = _table(path)
        if len(table) != len(first) or not np.allclose(table[:, 0], first[:, 0]):
            raise InputError(f"{path.name} and {paths[0].name} differ in their energies: one is truncated")
        curves.append(table[:, 1:].T.reshape(-1, spins, len(table)))
    return first[:, 0], curves


def _total(path: Path, energies: np.ndarray, found: np.ndarray | int) -> tuple[np.ndarray, bool]:
    """The total DOS as (spins, energies), and whether the projections `found` are all that the file has summed."""
    header, table = _table(path)
    if len(table) != len(energies):
        raise InputError(f"{path.name} and the pdos_atm files differ in their energies: some are truncated")
    spins = 2 if re.search(rb"\sdosup", header) else 1
    projected = table[:, 1 + spins :].sum(axis=1)
    excess, slack = found - projected, 0.01 * abs(projected).sum()
    if excess[projected > 0].clip(0).sum() > 2 * slack or excess.sum() > slack:
        raise InputError(f"the pdos_atm files hold more than {path.name}: remove those of another run")
    return table[:, 1 : 1 + spins].T, bool(-excess.sum() <= slack)


def _dos_x(path: Path) -> tuple[np.ndarray, np.ndarray, Level]:
    """The energies, the total DOS as (spins, energies), and the Fermi energy in the header."""
    header, table = _table(path)
    levels = re.findall(rb"-?\d+\.\d{3}", header.partition(b"EFermi")[2])
    return table[:, 0], table[:, 1:-1].T, qe.level_of([float(level) for level in levels])


def _level_of_dos_x(files: Files, energies: np.ndarray, total: np.ndarray | None) -> Level:
    """The Fermi energy of the tables of dos.x beside the run, unless they disagree or count other states."""
    levels = {}
    for path in filter(is_dos_x, _own(files, files.neighbours)):
        axis, theirs, level = _dos_x(path)
        if level is None or (total is not None and len(total) != len(theirs)):
            continue
        if total is not None:
            both = max(axis[0], energies[0]), min(axis[-1], energies[-1])
            limits = np.clip(np.max(level) + np.linspace(*WINDOW, 30), *both)
            ours = area_below(energies, total, limits)
            if np.ptp(area_below(axis, theirs, limits) - ours, axis=1).max() > 0.1 * np.ptp(ours, axis=1).max():
                continue
        levels[level] = path
    if len(levels) != 1:
        return None
    level, path = levels.popitem()
    files.use(path)
    return level


def _own(files: Files, paths: Sequence[Path]) -> list[Path]:
    """Among several runs in a folder, the paths that are named after this one."""
    stem = re.sub(r"([._-]p?dos)*(\.dat)?$", "", files.tag)
    named = re.compile(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])")
    return [path for path in paths if files.alone or named.search(str(path.relative_to(files.main.parent)))]


def _outputs(files: Files, program: bytes, below: bool = False) -> list[Path]:
    """The outputs of a program in the run's folder, or `below` it in the subfolders that hold no DOS of their own."""
    paths = [] if below else files.neighbours
    for folder in sorted(files.main.parent.glob("[!.]*/")) if below else ():
        with suppress(OSError):
            inner = disk.data_files(folder)
            if not any(run_name(path) is not None or is_dos_x(path) for path in inner):
                paths += inner
    return [path for path in _own(files, paths) if run_name(path) is None and program in disk.head(path)]


def _nearest_outputs(files: Files, program: bytes) -> list[Path]:
    return _outputs(files, program) or _outputs(files, program, below=True)


def _parse_pw(path: Path) -> PwRun:
    with disk.explained(path.name):
        data = disk.bytes_of(path, disk.MAX_DOS)
        return qe.parse_output(disk.decoded(data)) if _PW in disk.head(path) else qe.parse_xml(data)


def _pw_runs(files: Files) -> dict[Path, PwRun]:
    """The runs of pw.x in the folder, or else below it. A job's other step, SCF or not, counts from there too."""
    paths = _own(files, [path for pattern in _XML for path in sorted(files.main.parent.glob(pattern))])
    paths += _nearest_outputs(files, b"<qes:espresso") + _nearest_outputs(files, _PW)
    runs = {path: _parse_pw(path) for path in dict.fromkeys(paths)}
    cells = [run.cell for run in runs.values() if run.cell]
    missing = {"scf", "nscf"} - {run.calculation for run in runs.values()}
    for path in _outputs(files, _PW, below=True) if missing else ():
        with suppress(InputError):
            run = runs.get(path) or _parse_pw(path)
            same_cell = any(run.cell and not run.cell.difference(cell, _SAME_PLACE) for cell in cells)
            if same_cell and run.calculation in missing and not run.fault:
                runs[path] = run
    return runs


def _pw_run(files: Files, elements: Mapping[int, str], settled: bool) -> PwRun | None:
    """The run that projwfc.x read: that with the k-points which it lists, else the non-self-consistent or static one.

    `elements` are those known, by atom. Unless the Fermi energy is `settled`, such runs must agree about it.
    """
    found = _pw_runs(files)
    runs = {p: run for p, run in found.items() if elements.items() <= set(enumerate(run.symbols, 1)) or not run.symbols}
    if found and not runs:
        raise InputError(f"{next(iter(found)).name} has other atoms than the pdos_atm files: move it away")
    if any(len(run.symbols) == len(elements) > 0 for run in runs.values()):
        runs = {path: run for path, run in runs.items() if len(run.symbols) <= len(elements)}
    for path, run in runs.items():
        if run.fault:
            raise InputError(f"{path.name}: {run.fault}; move it away if it belongs to another calculation")
    listed = _listed_kpoints(files)
    if _read_a_path(listed, runs.values()):
        raise InputError(BAND_PATH)
    meshes = {path: run for path, run in runs.items() if run.calculation != "bands"}
    runs = {path: run for path, run in meshes.items() if any(_has_points(run, rows) for rows in listed)} or meshes
    kinds = {run.calculation for run in runs.values()}
    last = next((kind for kind in ("nscf", "scf", "relax") if kind in kinds), None)
    best = {path: run for path, run in runs.items() if run.calculation == last}
    names = " and ".join(str(path.relative_to(files.main.parent)) for path in best)
    if len({run.symbols for run in best.values()}) > 1:
        raise InputError(f"{names} have different atoms: keep one")
    levels = [np.max(run.fermi_energy) for run in best.values() if run.fermi_energy is not None]
    if not settled and levels and np.ptp(levels) > 0.002:
        raise InputError(f"{names} have different Fermi energies: keep one, or give `fermi_energy`")
    known = {name: value for path in reversed(best) for name, value in best[path].settings.items()}
    used = [best[files.use(path)] for path in best]
    return replace(used[0], settings=known) if used else None


def _listed_kpoints(files: Files) -> list[list[bytes]]:
    """The rows of k-points in each output of projwfc.x that has them."""
    outputs = (disk.chunks_of(path, disk.MAX_STREAMED) for path in _nearest_outputs(files, _PROJWFC))
    lists = ([row for chunk in chunks for row in re.findall(rb" k = ([-\d. ]+)\r?\n", chunk)] for chunks in outputs)
    return [rows for rows in lists if rows]


def _has_points(run: PwRun, rows: list[bytes]) -> bool:
    return len(rows) in (run.points, 2 * run.points)  # once for each spin


def _read_a_path(listed: list[list[bytes]], runs: Collection[PwRun]) -> bool:
    """Whether projwfc.x read a band run: by the k-points that it `listed`, or else if no mesh came after the SCF."""
    verdicts = []
    for rows in listed:
        kinds = {run.calculation for run in runs if _has_points(run, rows)}
        verdicts.append(kinds == {"bands"} if len(kinds) == 1 else is_path(numbers(rows)))
    kinds = {run.calculation for run in runs}
    return any(verdicts) if verdicts else "bands" in kinds and "nscf" not in kinds


def _broadening(files: Files) -> dict[str, Any]:
    """The smearing that projwfc.x or dos.x reports, which may be its own."""
    for path in _nearest_outputs(files, _PROJWFC if run_name(files.main) is not None else b"Program DOS"):
        start = next(disk.chunks_of(files.use(path), disk.MAX_STREAMED))
        if match := re.search(rb"ngauss,degauss= *(-?\d+) +(\d+\.\d+)", start):
            return qe.projwfc_smearing({"ngauss": int(match[1]), "degauss": float(match[2])})
    return {}
