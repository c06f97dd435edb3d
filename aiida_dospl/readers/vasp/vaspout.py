"""VASP's vaspout.h5. Of the POTCAR that it embeds, only the titles are read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.readers import disk
from aiida_dospl.readers.checks import BAND_PATH, refuse_path
from aiida_dospl.readers.disk import Files
from aiida_dospl.readers.run import Request, Run
from aiida_dospl.readers.structure import Poscar
from aiida_dospl.readers.vasp import Tags, convergence_notes, mesh_for, vasp_channels, vasp_settings
from aiida_dospl.readers.vasp.folder import parse_log, potential_titles
from aiida_dospl.spectrum import Dos
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import element_symbol

_SIGNATURE = b"\x89HDF"
_DOS = "results/electron_dos"


def run_name(path: Path) -> str | None:
    """The tag of a vaspout.h5."""
    return disk.tag_of(path, "vaspout.h5")


def read(files: Files, request: Request) -> Dos:
    """Read a vaspout.h5. Before VASP 6.5 it lacks the SCF steps, which an OUTCAR or OSZICAR beside it gives."""
    with _opened(files.use(files.main)) as h5:
        if f"{_DOS}/dos" not in h5 or "results/positions" not in h5:
            raise InputError("the file holds no DOS, as the run did not finish: run it again")
        tags = {name: _get(h5, f"input/incar/{name}") for name in h5["input/incar"]}
        incar = Tags(tags)
        notes = convergence_notes(incar, *_steps(h5, files))
        poscar = _structure(h5)
        cell = poscar.cell()
        potcar = _get(h5, "input/potcar/content") or _get(h5, "input/potcar/spec") or ""
        version = ".".join(str(_get(h5, f"version/{part}")) for part in ("major", "minor", "patch"))
        settings = vasp_settings(tags, potential_titles(potcar), poscar.elements, _mesh(h5, incar, cell), version)
        total = _array(h5, f"{_DOS}/dos")
        spins = 2 if len(total) == 2 else 1  # four rows are the density and the magnetisation
        # (spins, atoms, orbitals, energies)
        projections = _array(h5, f"{_DOS}/dospar") if f"{_DOS}/dospar" in h5 else np.zeros(0)
        return Run(
            energies=_array(h5, f"{_DOS}/energies"),
            fermi_energy=float(_array(h5, f"{_DOS}/efermi")),
            sites=vasp_channels(projections[:spins].swapaxes(0, 2)) if projections.size else {},
            atoms=cell,
            total=total[:spins],
            integrated=_array(h5, f"{_DOS}/dosi")[:spins],
            settings=settings,
            notes=notes,
            fixed_moment=incar.number("NUPDOWN", -1),
            sources=files.sources(),
        ).to_dos(request)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    disk.check_size(path.stat().st_size, disk.MAX_STREAMED)
    if not disk.head(path).startswith(_SIGNATURE):
        raise InputError("it is not an HDF5 file, or the run did not finish")
    source = path if disk.plain_name(path) == path.name else io.BytesIO(disk.bytes_of(path, disk.MAX_DOS))
    try:
        with h5py.File(source, "r", locking=False) as h5:
            yield h5
    except (OSError, RuntimeError):
        raise InputError(disk.TRUNCATED) from None


def _array(h5: Any, name: str) -> Any:
    disk.check_size(h5[name].nbytes, disk.MAX_DOS)
    return np.asarray(h5[name][()])


def _get(h5: Any, name: str) -> Any:
    """A dataset as plain Python values; None if there is none."""
    if not hasattr(h5.get(name), "dtype"):
        return None
    array = _array(h5, name)
    return (np.char.decode(array.astype(bytes), "latin-1") if array.dtype.kind in "SO" else array).tolist()


def _steps(h5: Any, files: Files) -> tuple[int, int]:
    """The number of steps in the last SCF loop (0 if unknown), and of ionic steps."""
    ionic = len(_get(h5, "intermediate/ion_dynamics/energies") or [])
    if history := _get(h5, "intermediate/ion_dynamics/oszicar"):
        return int(history[-1][0]), ionic
    log = files.beside("OSZICAR") or files.beside("OUTCAR")
    return (parse_log(disk.chunks_of(files.use(log), disk.MAX_STREAMED)).steps[0] if log else 0), ionic


def _structure(h5: Any) -> Poscar:
    group = h5["results/positions"]
    vectors, positions = _array(group, "lattice_vectors"), _array(group, "position_ions")
    if _get(group, "direct_coordinates") == 0:
        positions = positions @ np.linalg.inv(vectors)
    counts = _get(group, "number_ion_types")
    if sum(counts) != len(positions):
        raise InputError("the file is damaged: its species do not add up to its atoms")
    elements = [element_symbol(label, labelled=True) for label in _get(group, "ion_types")]
    return Poscar(vectors * (_get(group, "scale") or 1.0), positions, counts, elements)


def _mesh(h5: Any, incar: Tags, cell: Cell) -> list[int] | None:
    mode = (_get(h5, "input/kpoints/mode") or "").lower()
    if mode == "l":
        raise InputError(BAND_PATH)
    automatic = mode.startswith(("g", "m", "a"))
    if not automatic:
        group = h5["results/electron_eigenvalues"]
        refuse_path(_array(group, "kpoint_coords"), _array(group, "kpoints_symmetry_weight"))
    mesh = [_get(h5, f"input/kpoints/nkp{axis}") for axis in "xyz"]
    if automatic and all(mesh):
        return mesh
    return mesh_for(incar.number("KSPACING"), cell) if incar.number("KSPACING") > 0 and mode != "e" else None
