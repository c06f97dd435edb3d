"""A DOSCAR names neither its atoms nor its columns, and the files beside it may be of another run."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiida_dospl import InputError, read
from aiida_dospl.readers.disk import exponent_fields
from tests.fixtures.outputs import PATH, MadeUp, rows, write

RUN = MadeUp()
OTHER = MadeUp(symbols=("Pt",) * 4, lengths=(3.9, 3.9, 3.9), fermi=7.0, spins=1)


def beside(folder, run=RUN, **files):
    return write(folder, {"DOSCAR": run.doscar(), **files})


@pytest.mark.parametrize(("spins", "orbitals"), [(1, 16), (4, 4)])
def test_sixteen_columns_are_told_apart_by_their_values(tmp_path, spins, orbitals):
    run = MadeUp(spins=spins, orbitals=orbitals)
    dos = read(beside(tmp_path, run), system="CuNi3")
    np.testing.assert_allclose(dos.site_values, run.sites(), atol=5e-4)
    assert "recognised by their values" in dos.notes[0]


def test_fortran_exponents_windows_line_ends_and_any_name(tmp_path):
    text = re.sub(r"\d\.\d{4}E-[2-9]\d", "0.1234-100", RUN.doscar()).replace("\n", "\r\n")
    assert "0.1234-100" in text
    dos = read(write(tmp_path, {"run7.dat": text + "\r\n"}) / "run7.dat", system="CuNi3")
    np.testing.assert_allclose(dos.site_values, RUN.sites(), atol=5e-4)


@given(st.lists(st.floats(-1e90, 1e90).filter(lambda x: x == 0 or abs(x) > 1e-90), min_size=2, max_size=8))
def test_the_fast_path_equals_python_s_float(values):
    words = [f"{value:12.4E}" for value in values]
    table = exponent_fields([f"-1.0{''.join(words)}".encode()] * 2, 4, range(1, len(words)))
    np.testing.assert_allclose(table[:, 1], [float(word) for word in words[1:]], rtol=1e-14)
    assert exponent_fields([b"-1.0  0.1234-100"], 4, [0]) is None


def test_a_nedos_of_five_digits_touches_its_neighbour(tmp_path):
    run = MadeUp(symbols=("Cu",), spins=1, orbitals=3, points=10_001)
    np.testing.assert_allclose(read(beside(tmp_path, run), system="Cu").energies, run.energies, atol=1e-7)


def test_a_file_cut_in_its_last_number_is_truncated(tmp_path):
    with pytest.raises(InputError, match="truncated"):
        read(write(tmp_path, {"DOSCAR": RUN.doscar()[:-3]}), system="CuNi3")


def test_a_foreign_contcar_gives_way_to_the_poscar_or_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"elements are not known \(CONTCAR: its cell"):
        read(beside(tmp_path, CONTCAR=OTHER.poscar()))
    assert read(beside(tmp_path, POSCAR=RUN.poscar())).material.cell.symbols == RUN.symbols
    with pytest.raises(InputError, match="name different atoms"):
        read(beside(tmp_path, CONTCAR=RUN.poscar().replace("Cu Ni", "Ni Cu")))


def test_the_contcar_of_a_relaxed_cell_need_not_have_the_header_s_lengths(tmp_path):
    incar = RUN.incar() + "NSW = 50; IBRION = 2; ISIF = 3"
    dos = read(beside(tmp_path, INCAR=incar, POSCAR=RUN.poscar(), CONTCAR=MadeUp(lengths=(3.5, 3.5, 3.5)).poscar()))
    assert dos.system.lattice.a == pytest.approx(3.5)
    (tmp_path / "CONTCAR").unlink()
    assert read(tmp_path).system == "CuNi3"


def test_atoms_from_before_a_relaxation_are_noted(tmp_path):
    dos = read(beside(tmp_path, INCAR=RUN.incar() + "NSW = 50; IBRION = 2; ISIF = 2", POSCAR=RUN.poscar()))
    assert any("before they moved" in note for note in dos.notes)


def test_elements_are_never_guessed(tmp_path):
    with pytest.raises(InputError, match="VASP 4"):
        read(beside(tmp_path, CONTCAR=RUN.poscar(symbols=False)))
    assert read(tmp_path, system="CuNi3").system == "CuNi3"
    potcar = "TITEL = PAW_PBE Cu_pv 01Jan2000\nTITEL = PAW_PBE Ni 01Jan2000\n"
    assert read(beside(tmp_path, POTCAR=potcar)).material.cell.symbols == RUN.symbols
    with pytest.raises(InputError, match="not those of the potentials"):
        read(beside(tmp_path, CONTCAR=RUN.poscar().replace("Cu Ni", "Ni Cu")))


def test_an_outcar_alone_gives_the_formula_and_outranks_the_incar(tmp_path):
    dos = read(beside(tmp_path, OUTCAR=RUN.outcar(), INCAR=RUN.incar().replace("450", "300")))
    assert (dos.system, dos.settings["cutoff"]) == ("CuNi3", 450)


def test_settings_of_another_run_are_not_taken(tmp_path):
    dos = read(beside(tmp_path, OUTCAR=OTHER.outcar(), INCAR=OTHER.incar(), POSCAR=RUN.poscar()))
    assert dos.settings == {"code": "vasp", "spin": "collinear", "fermi_energy": 5.25}
    assert len(dos.notes) == 2


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"OUTCAR": RUN.outcar(finished=False)}, "OUTCAR is truncated"),
        ({"INCAR": RUN.incar(), "OSZICAR": "DAV:  39  -1.0\nRMM:  40  -1.0\n   1 F= -1.0\n"}, "NELM = 40"),
    ],
)
def test_logs_show_an_unfinished_run(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        read(beside(tmp_path, **files), system="CuNi3")


def test_the_mesh_comes_from_kpoints_or_else_kspacing(tmp_path):
    beside(tmp_path, POSCAR=RUN.poscar(), INCAR=RUN.incar() + "KSPACING = 0.25")
    assert read(tmp_path).settings["kpoints"] == [7, 7, 7]  # 2 pi / 3.6 / 0.25 = 6.98
    assert read(beside(tmp_path, KPOINTS="mesh\n0\nGamma\n4 5 6\n0 0 0\n")).settings["kpoints"] == [4, 5, 6]


@pytest.mark.parametrize(
    ("lengths", "shape"), [((3.6, 3.6, 3.6), "bulk"), ((3.6, 3.6, 16.0), "slab"), ((12.0, 12.0, 12.0), "particle")]
)
def test_the_volume_per_atom_tells_the_shape(tmp_path, lengths, shape):
    assert read(beside(tmp_path, MadeUp(lengths=lengths)), system="CuNi3").material.shape == shape


def test_a_dense_cell_has_no_miller_index(tmp_path):
    with pytest.raises(InputError, match="no slab"):
        read(beside(tmp_path), system="CuNi3", miller="111")


def test_each_of_several_runs_in_a_folder_has_only_its_own_structure(tmp_path):
    write(
        tmp_path,
        {"DOSCAR_a": RUN.doscar(), "CONTCAR_a": RUN.poscar(), "DOSCAR_b": RUN.doscar(), "POSCAR": RUN.poscar()},
    )
    assert read(tmp_path / "DOSCAR_a").material.cell
    with pytest.raises(InputError, match="elements are not known"):
        read(tmp_path / "DOSCAR_b")
    with pytest.raises(InputError, match="2 runs"):
        read(tmp_path)


def test_dynamics_repeat_the_total_block_and_may_change_the_cell(tmp_path):
    earlier = "".join(MadeUp(fermi=5.0).doscar(projected=False).splitlines(keepends=True)[5:])
    lines = RUN.doscar().splitlines(keepends=True)
    files = {"DOSCAR": "".join([*lines[:5], earlier * 2, *lines[5:]]), "INCAR": RUN.incar() + "NSW = 9; ISIF = 3"}
    dos = read(write(tmp_path, files | {"CONTCAR": MadeUp(lengths=(3.7, 3.7, 3.7)).poscar()}))
    assert dos.settings["fermi_energy"] == 5.25
    np.testing.assert_allclose(dos.site_values, RUN.sites(), atol=5e-4)


def test_the_counts_of_a_thousand_atoms_touch(tmp_path):
    run = MadeUp(symbols=("Cu",) * 1000, spins=1, lengths=(22.7, 22.7, 22.7))
    dos = read(write(tmp_path, {"DOSCAR": run.doscar(projected=False)}), "total", system="Cu")
    np.testing.assert_allclose(dos.values.sum(axis=0), run.total()[0][0] / 1000, atol=1e-3)


def test_a_relaxation_s_total_is_refused_without_projections_too(tmp_path):
    class Scaled(MadeUp):
        def total(self):
            return tuple(part / 99 for part in super().total())

    incar = RUN.incar() + "NSW = 2; IBRION = 2"
    for files in {"DOSCAR": Scaled().doscar(False)}, {"DOSCAR": RUN.doscar(False), "INCAR": incar}:
        with pytest.raises(InputError, match="scaled down"):
            read(write(tmp_path, files), "total", system="CuNi3")


def test_an_outcar_s_path_counts_only_in_place_of_the_mesh(tmp_path):
    path = " interpolating k-points between supplied coordinates\n"
    outcar = RUN.outcar().replace("   ions per", f"{path}   ions per")
    assert read(beside(tmp_path, OUTCAR=outcar)).settings["kpoints"] == [9, 9, 9]
    with pytest.raises(InputError, match="band-structure path"):
        read(beside(tmp_path, OUTCAR=outcar.replace(" generate k-points for:  9  9  9\n", "")))


@pytest.mark.parametrize("size", [12, 43, 60])
def test_an_outcar_rounds_the_weights_of_a_dense_mesh(tmp_path, size):
    def listing(points, weights):
        table = " k-points in reciprocal lattice and weights: list\n" + rows(np.c_[points, weights.round(3)], "{:.8f}")
        return beside(tmp_path, OUTCAR=RUN.outcar().replace(" generate k-points for:  9  9  9\n", f"{table}\n"))

    grid = np.indices((size,) * 3).reshape(3, -1).T
    wedge, counts = np.unique(np.sort(np.minimum(grid, size - grid), axis=1), axis=0, return_counts=True)
    np.testing.assert_allclose(read(listing(wedge / size, counts / size**3)).site_values, RUN.sites(), atol=5e-4)
    with pytest.raises(InputError, match="band-structure path"):
        read(listing(PATH, np.full(len(PATH), 1 / size**2)))
