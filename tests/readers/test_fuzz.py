"""Whatever is done to a file, the outcome is a result or a refusal of one line."""

import io
import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiida_dospl import Dos, InputError, read
from aiida_dospl.readers import write_csv
from aiida_dospl.readers.discovery import find_jobs
from aiida_dospl.readers.run import Request
from tests.fixtures.outputs import MadeUp, write

RUN = MadeUp(symbols=("Cu", "Ni"), orbitals=3, points=45)
WORDS = [
    b"",
    b"0",
    b"-1",
    b"1e999",
    b"nan",
    b"99999999999",
    b"****",
    b"\n",
    b'"',
    b"<",
    b"\xff\x00",
    b",",
    b"null",
    b"[]",
]
EDITS = st.lists(
    st.tuples(st.sampled_from(["cut", "word", "line", "double"]), st.floats(0, 1), st.sampled_from(WORDS)),
    min_size=1,
    max_size=3,
)


def cases():
    write_csv(Dos(RUN.energies, RUN.sites().mean(axis=0), "CuNi", site_values=RUN.sites()), export := io.StringIO())
    inputs = {"DOSCAR": RUN.doscar(), "POSCAR": RUN.poscar(), "INCAR": RUN.incar(), "KPOINTS": "k\n0\nG\n9 9 9\n"}
    return {
        "vasprun.xml": RUN.files("vasprun"),
        "vaspout.h5": RUN.files("vaspout"),
        "DOSCAR": RUN.files("doscar"),
        "OUTCAR": RUN.files("doscar"),
        "POSCAR": inputs,
        "INCAR": inputs,
        "KPOINTS": inputs,
        "x.pdos_atm#1(Cu1)_wfc#2(d)": RUN.files("projwfc"),
        "nscf.out": RUN.files("projwfc"),
        "x.xml": RUN.projwfc() | {"x.xml": RUN.pw_xml()},
        "dos.csv": RUN.files("table"),
        "export.csv": {"export.csv": export.getvalue()},
        "manifest.csv": {"a/DOSCAR": RUN.doscar(), "manifest.csv": "path,system,miller,fermi_energy\na,CuNi,111,5\n"},
    }


CASES = cases()


def damaged(content, edits):
    data = content if isinstance(content, bytes) else content.encode()
    for how, place, word in edits:
        pieces = re.split(rb"([\w.+-]+)", data) if how == "word" else data.splitlines(keepends=True) or [b""]
        index = int(place**2 * (len(pieces) - 1))  # headers matter most
        pieces[index] = pieces[index] * 2 if how == "double" else word
        data = data[: int(place * len(data))] if how == "cut" else b"".join(pieces)
    return data


@pytest.mark.filterwarnings("error", "ignore:Creating AiiDA configuration folder")
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=40)
@given(edits=EDITS)
def test_damage(tmp_path_factory, name, edits):
    folder = write(tmp_path_factory.mktemp("fuzz"), CASES[name] | {name: damaged(CASES[name][name], edits)})
    try:
        if name == "manifest.csv":
            (job,) = find_jobs([folder], Request())
            dos = job.found.read(job.request)
        else:
            dos = read(folder)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert np.isfinite(dos.values).all()
        dos.save(folder / "whole.npz")


@pytest.mark.parametrize("name", ["vasprun.xml", "vaspout.h5", "DOSCAR", "x.pdos_atm#1(Cu1)_wfc#2(d)", "nscf.out"])
@settings(max_examples=25)
@given(place=st.floats(0, 1))
def test_a_file_that_is_cut_short_gives_the_same_curves_or_none(tmp_path_factory, name, place):
    files = CASES[name] | {name: damaged(CASES[name][name], [("cut", place, b"")])}
    whole = read(write(tmp_path_factory.mktemp("whole"), CASES[name]))
    with suppress(InputError):
        dos = read(write(tmp_path_factory.mktemp("cut"), files))
        np.testing.assert_array_equal(dos.energies, whole.energies)
        np.testing.assert_array_equal(dos.values, whole.values)
