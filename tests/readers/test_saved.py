"""What we export or save comes back whole."""

import csv
import io

import numpy as np
import pytest
from ase.build import bulk
from hypothesis import given
from hypothesis import strategies as st

from aiida_dospl import Dos, InputError, Spectrum, read, read_spectrum
from aiida_dospl.model import export_csv
from aiida_dospl.readers import write_csv
from tests.fixtures.outputs import MadeUp, write

RUN = MadeUp()
SOURCES = [{"name": "DOSCAR", "sha256": "00"}]
VALUES = RUN.sites().mean(axis=0)


def exported(spectrum):
    write_csv(spectrum, handle := io.StringIO())
    return handle.getvalue()


def assert_same(copy, original):
    first, second = copy.to_record(), original.to_record()
    assert first.header == second.header
    assert first.arrays.keys() == second.arrays.keys()
    for name, array in second.arrays.items():
        np.testing.assert_array_equal(first.arrays[name], array)


@pytest.fixture(params=["run", "slab", "prediction", "xrd"])
def spectrum(request, tmp_path):
    if request.param == "run":
        return read(write(tmp_path / "run", RUN.files("doscar")), "p")
    if request.param == "xrd":
        return Spectrum([40, 41.5, 42], [0, 9, 1], "Fe3Ga", axis_name="2θ", axis_unit="°", sources=SOURCES)
    if request.param == "slab":
        return Dos(RUN.energies, VALUES, "Cu4Ni8", "211", sources=SOURCES, label="007")
    facts = {"std": VALUES / 10, "binned": True, "broadening": 0.2, "prediction": {"model": "abc"}}
    return Dos(RUN.energies, VALUES, "CuNi", sources=SOURCES, **facts)


def test_csv_and_npz_round_trip(tmp_path, spectrum):
    reader = read if isinstance(spectrum, Dos) else read_spectrum
    spectrum.save(tmp_path / "a.npz")
    assert_same(reader(tmp_path / "a.npz"), spectrum)
    assert_same(reader(write(tmp_path, {"a.csv": exported(spectrum)}) / "a.csv"), spectrum)


def test_an_export_survives_a_spreadsheet_with_decimal_commas(tmp_path, spectrum):
    rows = list(csv.reader(exported(spectrum).splitlines()))
    rows = [row if row[0].startswith("#") else [cell.replace(".", ",") for cell in row] for row in rows]
    csv.writer(saved := io.StringIO(), delimiter=";").writerows(row + [""] * (len(rows[-1]) - len(row)) for row in rows)
    assert_same(read_spectrum(write(tmp_path, {"a.csv": saved.getvalue().encode("utf-8-sig")}) / "a.csv"), spectrum)


@given(st.lists(st.sampled_from([*"=+-@,;\t\n\"'# é", "cmd()", "1"]), max_size=6).map("".join))
def test_users_text_stays_text(tmp_path_factory, text):
    spectrum = Spectrum([1, 2, 3], [0, 9, 1], "Fe", axis_name=text, label=text, notes=[text], sources=SOURCES)
    table = exported(spectrum)
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(table.splitlines(), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert_same(read_spectrum(write(tmp_path_factory.mktemp("text"), {"a.csv": table})), spectrum)


def test_a_prediction_without_its_metadata_is_still_no_dft(tmp_path):
    table = exported(Dos(RUN.energies, VALUES, "Ni", std=VALUES / 10, prediction={}))
    with pytest.raises(InputError, match="prediction"):
        read(write(tmp_path, {"a.csv": table[table.index("energy,") :]}), system="Ni")


def test_options_correct_an_export_or_are_refused(tmp_path):
    table = exported(Dos(RUN.energies, VALUES, "CuNi", channel="p"))
    write(tmp_path, {"a.csv": table})
    assert str(read(tmp_path, system="Cu3Ni", miller="111").material) == "Cu0.75Ni0.25(111)"
    for options, cause in ({"channel": "d"}, "holds the p DOS"), ({"fermi_energy": 2.0}, "already"):
        with pytest.raises(InputError, match=cause):
            read(tmp_path, **options)
    with pytest.raises(InputError, match="were changed"):
        read(write(tmp_path, {"a.csv": table.replace("# columns", "# remark")}))


def test_a_table_keeps_the_structures_magnetic_moments(tmp_path):
    atoms = bulk("Fe", cubic=True)
    atoms.set_initial_magnetic_moments([2.2, -2.2])
    export_csv(Dos(RUN.energies, VALUES, atoms), tmp_path / "dos.csv")
    assert read(tmp_path / "dos.csv").system.site_properties["magmom"] == [2.2, -2.2]
