"""``import``: whole trees, again and again."""

import gzip
import json
import os
import signal
import sqlite3
import threading

import pytest
from aiida import orm
from click.testing import CliRunner

from aiida_dospl import Dos, read
from aiida_dospl.calculations import steps
from aiida_dospl.cli import dospl
from aiida_dospl.nodes import from_node
from aiida_dospl.readers import write_csv
from tests.fixtures.outputs import MadeUp, write

pytestmark = pytest.mark.usefixtures("aiida_profile_clean")


def run_import(*arguments, status=0):
    """Each run's outcome, by label."""
    result = CliRunner().invoke(
        dospl, ["import", "--group", "g", "--json", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return {run["label"]: run for run in json.loads(result.stdout)["runs"]}


def statuses(*arguments, status=0):
    return {label: run["status"] for label, run in run_import(*arguments, status=status).items()}


def members():
    return {node.label: node for node in orm.load_group("g").nodes}


def node_count():
    return orm.QueryBuilder().append(orm.Node).count()


@pytest.fixture
def tree(tmp_path):
    write(tmp_path / "bulk/a", MadeUp().files("vasprun"))
    return write(tmp_path, {"slab/DOSCAR": MadeUp(shift=0.3, lengths=(3.6, 3.6, 18)).doscar()})


def test_one_bad_folder_loses_no_other_and_a_repeat_adds_only_what_is_new(tree):
    write(tree, {"energies.csv": "x,energy\n0,1\n1,2\n", "notes.txt": "to do"})
    first = run_import(tree, "--jobs", 2, status=1)
    assert [run["status"] for run in first.values()] == ["skipped", "skipped", "new", "refused"]
    assert "give them as --system" in first["slab"]["cause"]
    assert from_node(members()["bulk/a"]).fingerprint == read(tree / "bulk/a").fingerprint
    assert statuses(tree / "bulk", tree / "slab", "--system", "CuNi3") == {"bulk/a": "unchanged", "slab": "new"}
    count = node_count()
    xml = tree / "bulk/a/vasprun.xml"
    xml.with_suffix(".xml.gz").write_bytes(gzip.compress(xml.read_bytes()))
    xml.unlink()
    assert statuses(tree / "bulk") == {"bulk/a": "unchanged"}
    assert node_count() == count


def test_corrected_metadata_or_a_rerun_replaces_the_node_in_the_group(tree):
    old = run_import(tree / "slab", "--system", "CuNi")["slab"]["pk"]
    write(tree, {"slab/manifest.csv": "path,system,miller\nDOSCAR,CuNi3,111\n"})
    assert run_import(tree / "slab")["slab"]["replaces"] == [old]
    assert str(from_node(members()["slab"]).material) == "Cu0.25Ni0.75(111)"
    write(tree, {"slab/DOSCAR": MadeUp(shift=0.5, lengths=(3.6, 3.6, 18)).doscar()})
    assert statuses(tree / "slab") == {"slab": "replaced"}
    assert orm.load_group("g").count() == 1
    assert orm.load_node(old).label == "slab@replaced"


def test_a_manifest_that_repeats_a_run_s_label_keeps_its_node(tree):
    old = run_import(tree / "bulk")["a"]["pk"]
    write(tree, {"bulk/manifest.csv": "path,label\na,a\n"})
    run_import(tree / "bulk")
    assert {label: node.pk for label, node in members().items()} == {"a": old}


def test_another_run_under_the_same_label_replaces_nothing(tree):
    write(tree / "other/a", MadeUp(shift=1).files("vasprun"))
    assert [statuses(tree / root) for root in ("bulk", "other")] == [{"a": "new"}] * 2
    assert orm.load_group("g").count() == 2


def test_a_copy_is_skipped_and_one_under_another_formula_refused(tmp_path):
    files = {f"{name}/DOSCAR": MadeUp().doscar() for name in "abc"}
    write(tmp_path, files | {"manifest.csv": "path,system\na,Fe\nb,Fe\nc,Ni\n"})
    assert statuses(tmp_path, status=1) == {"a": "new", "b": "skipped", "c": "refused"}


def test_a_dry_run_stores_nothing_and_prints_the_table(tree):
    result = CliRunner().invoke(dospl, ["import", str(tree), "--dry-run", "--group", "g"])
    assert result.exit_code == 1
    assert "[2/2] slab" in result.stderr
    assert result.stdout.splitlines()[2].split() == ["bulk/a", "new", "CuNi3", "-1.450"]
    assert "refused slab: the elements are not known" in result.stdout
    assert (node_count(), orm.Group.collection.count()) == (0, 0)


def test_tables_are_asked_about_once_and_the_answers_leave_other_runs_alone(tmp_path):
    for index, name in enumerate("ab"):
        write(tmp_path, {f"{name}/dos.csv": MadeUp(shift=index / 10).table(), f"{name}/POSCAR": MadeUp().poscar()})
    told = MadeUp(shift=0.2).table("E-Ef,d_up/cell,d_down/cell", (4, 4))
    write(tmp_path, {"c/dos.csv": told, "c/POSCAR": MadeUp().poscar(), "d/vasprun.xml": MadeUp(shift=0.3).vasprun()})
    asked = CliRunner().invoke(dospl, ["import", str(tmp_path), "--dry-run"]).stdout
    assert asked.count("--fermi-energy") == asked.count("--per") == asked.count("refused a, b: ") == 1

    write(tmp_path / "e", MadeUp(shift=0.4).projwfc())
    runs = run_import(tmp_path, "--fermi-energy", 0, "--per", "Atom", status=1)
    assert [runs[name]["band_centre"] for name in "abcd"] == pytest.approx([-1.45, -1.35, -1.25, -1.15], abs=1e-3)
    assert "no Fermi energy" in runs["e"]["cause"]

    write(tmp_path, {"Manifest.CSV": "path,fermi_energy,per\n.,0,atom\nd,4.25,\ne,5.25,\n"})
    centres = [run["band_centre"] for run in run_import(tmp_path).values()]
    assert centres == pytest.approx([-1.45, -1.35, -1.25, -0.15, -1.05], abs=1e-3)


def test_a_formula_in_capitals_is_its_metals_or_is_refused(tmp_path):
    write(tmp_path, {f"{name}/DOSCAR": MadeUp(shift=index / 10).doscar() for index, name in enumerate("ab")})
    runs = run_import(write(tmp_path, {"manifest.csv": "PATH,SYSTEM\na,CU\nb,CO\n"}), status=1)
    assert runs["a"]["system"] == "Cu"
    assert "write Co or C1O" in runs["b"]["cause"]


def test_ctrl_c_inside_a_step_leaves_nothing_half_stored(tree, monkeypatch):
    def interrupted(raw, system, settings):
        if isinstance(system, orm.Str):
            os.kill(os.getpid(), signal.SIGINT)
        return original(raw, system, settings)

    original = steps.spectrum_from_raw
    with monkeypatch.context() as patch:
        patch.setattr(steps, "spectrum_from_raw", interrupted)
        assert statuses(tree, "--system", "CuNi3", status=130) == {"bulk/a": "new"}
    assert node_count() == 5
    assert statuses(tree, "--system", "CuNi3") == {"bulk/a": "unchanged", "slab": "new"}
    assert node_count() == 10


@pytest.mark.slow
def test_a_locked_database_is_waited_for_longer_than_aiida_would(tree, aiida_profile):
    other = sqlite3.connect(f"{aiida_profile.storage_config['filepath']}/database.sqlite", check_same_thread=False)
    other.execute("BEGIN IMMEDIATE")
    threading.Timer(6, other.close).start()
    assert statuses(tree / "bulk") == {"a": "new"}
    assert node_count() == 5


def test_other_spectra_are_imported_and_predictions_are_not(tmp_path):
    write(tmp_path, {"Fe.xy": "2theta (deg),I\n40,1\n41,9\n42,2\n", "manifest.csv": "path,system\nFe.xy,Fe\n"})
    with (tmp_path / "predicted.csv").open("w") as handle:
        write_csv(Dos([-3, -2, -1], [0, 4, 0], "Cu", prediction={"model": "abc"}), handle)
    assert statuses(tmp_path, "--spectrum", status=1) == {"Fe": "new", "predicted": "refused"}
    assert from_node(members()["Fe"]).axis_unit == "deg"
