"""train, predict, score, validate, show and export, as a user runs them."""

import csv
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from aiida import orm
from ase.build import bulk

import aiida_dospl as dospl
from aiida_dospl import datasets
from aiida_dospl import model as pipeline
from aiida_dospl.calculations.store import store_dos
from aiida_dospl.model import KINDS, Model
from aiida_dospl.model.paper import PaperMethod
from aiida_dospl.model.training import CheckedRuns
from aiida_dospl.structures.system import System
from tests.fixtures.commands import count_nodes
from tests.fixtures.spectra import made_up

FORMULAS = ["Cu3Fe", "CuFe", "CuFe3", "Fe"]


@pytest.fixture
def alloys(commands):
    """The commands, with a group of made-up spectra."""
    orm.Group("alloys").store().add_nodes([store_dos(made_up(formula), formula) for formula in FORMULAS])
    return commands


@pytest.mark.parametrize("method", ["default", "paper"])
def test_the_commands_agree_with_python(alloys, method):
    expected = dospl.fit([made_up(formula) for formula in FORMULAS], method=method, points=50, broadening=0.2)
    printed = alloys.text(f"train alloys --label m --method {method} --points 50 --broadening 0.2")
    assert str(dospl.validate(expected)) in printed
    (prediction,) = alloys.json("predict m Cu2Fe3 --export p.csv --limits -10 0")
    curve = expected.predict("Cu2Fe3")
    assert prediction["formula"] == "Cu0.4Fe0.6"
    assert prediction["band_centre"] == pytest.approx(curve.descriptors((-10, 0))["band_centre"])
    np.testing.assert_allclose(dospl.read("p.csv").values, curve.values, atol=1e-6)
    alloys.text("export m m.npz")
    np.testing.assert_allclose(dospl.load("m.npz").predict("Cu2Fe3").values, curve.values, atol=1e-9)
    score = alloys.json(f"score {prediction['uuid'][:13]} CuFe")
    assert score["sigma"] == pytest.approx(dospl.similarity(curve, made_up("CuFe")))
    assert "no independent test" in alloys.text(f"show {score['pk']}")


def test_repeats_store_nothing_and_a_replaced_model_stays(alloys):
    lines = ["train alloys --label m", "predict m CuFe2", "validate m", "score m:Cu0.3333Fe0.6667 CuFe"]
    first = [alloys.json(line) for line in lines]
    before = count_nodes()
    assert [alloys.json(line) for line in lines[1:]] == first[1:]
    assert alloys.json(lines[0]) == first[0] | {"new": False}
    assert count_nodes() == before
    assert "--replace" in alloys.refusal("train alloys --label m --points 50")
    assert alloys.json("train alloys --label m --points 50 --replace")["pk"] != first[0]["pk"]
    assert alloys.json("show m@1")["pk"] == first[0]["pk"]
    assert "superseded model m@1" in alloys.text("show m@1:Cu0.3333Fe0.6667")


def test_exclude_takes_labels_and_compositions(alloys):
    assert alloys.json("train alloys --prior none --exclude Fe --exclude Cu0.5Fe0.5")["training_systems"] == [
        "CuFe3",
        "Cu3Fe",
    ]


def test_a_label_that_looks_like_a_uuid_and_one_that_is_ambiguous(alloys):
    assert alloys.json("show Fe")["formula"] == "Fe"
    twin = store_dos(made_up("Fe", -3), "Fe")
    assert f"the pks {twin.pk} (dos, " in alloys.refusal("show Fe")


def test_many_structure_files_are_stacked(alloys):
    alloys.text("train alloys --label m --method paper")
    Path("cells").mkdir()
    for count in range(1, 11):
        cell = bulk("Fe", cubic=True) * 2
        cell.symbols[:count] = "Cu"
        cell.write(f"cells/={count}.vasp")
    paths = " ".join(str(Path(f"cells/={count}.vasp").resolve()) for count in range(1, 11))
    before = count_nodes()
    (stack,) = alloys.json(f"predict m {paths} --export all.csv")
    assert (stack["count"], count_nodes() - before) == (10, 4)
    rows = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
    assert [(row["name"], float(row["Cu"])) for row in rows] == [(f"'={n}.vasp", n / 16) for n in range(1, 11)]


def test_both_stages_of_an_alloy_surface_are_in_the_graph(commands):
    commands.text("example alloy-facets")
    commands.text("train alloy-facets --label m --method paper")
    (result,) = commands.json("predict m Cu3Pt --miller 211")
    second = orm.load_node(result["pk"]).creator
    first = second.inputs.surfaces
    assert [system["miller"] for system in first.base.attributes.get("systems")] == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert second.outputs.basis.base.attributes.get("components") == 2
    expected = dospl.fit(datasets.load_experiment("alloy-facets")[0], method="paper").predict("Cu3Pt", (2, 1, 1))
    np.testing.assert_allclose(second.outputs.result.get_array("values"), expected.values, atol=1e-9)
    (picked,) = commands.json("screen m Cu3Pt --miller 211 --target -2 --predict 1")["predictions"]
    assert "surfaces" in orm.load_node(picked["pk"]).creator.inputs
    assert commands.json(f"trace {picked['pk']}")["screen"]["rank"] == 1


def test_scans(alloys):
    alloys.text("train alloys --label m --method paper")
    scan = alloys.json("validate m --components 1,2 --grids 50")
    assert [(row["setting"], row["value"]) for row in scan["rows"]] == [
        ("components", 1),
        ("components", 2),
        ("grid", 50),
    ]


def test_bad_input_gets_one_line_and_stores_nothing(alloys):
    alloys.text("train alloys --label m")
    alloys.text("predict m CuFe")
    Path("taken.csv").write_text("mine")
    orm.Group("mixed").store().add_nodes(orm.Int(1).store())
    for line, named in {
        "train nothing": "No group has the label 'nothing'",
        "train mixed": "a Int and no DOS",
        "train alloys --label 12": "'12' is no label",
        "train alloys --label x --window 5 -10": "window = (5.0, -10.0)",
        "train alloys --label x --components 4": "at most 3",
        "train alloys --label x --folds 1": "folds = 1",
        "train alloys --label x --exclude Pt": "'Pt'",
        "train alloys --label x --prior none --exclude Fe --exclude CuFe --exclude CuFe3": "two distinct systems",
        "train alloys --label x --prior m": "A prior needs a band model",
        "train alloys --label x --prior Fe": "is a dos: give a model",
        "train alloys --label pretrained": "names the bundled model",
        "predict pretrained CuO": "element O",
        "screen pretrained --target -2": "--elements",
        "screen pretrained --elements Pt --like nothing": "No node has",
        "validate pretrained": "cross-validated in its fit",
        "validate pretrained --components 1": "cross-validated in its fit",
        "predict m CuFe3 CuPt": "element Pt",
        "predict m Cu": "Cu is outside",
        "predict m CuFe --miller 111": "bulk cells alone",
        "predict m absent.vasp": "absent.vasp is not a file",
        "predict m CuFe3 --export taken.csv": "taken.csv exists",
        "predict m CuFe3 --plot absent/p.png": "not a writable folder",
        "predict m CuFe3 --export p.txt": ".csv or .npz",
        "predict Fe CuFe": "is a dos: give a model",
        "score m Fe": "is a model: give a prediction",
        "score m:Cu0.5Fe0.5 m:Cu0.5Fe0.5": "is a prediction: give a dos",
        "validate m --components 9": "components = 9",
        "export m m.csv": "export it as .npz",
        "show 99999": "No node",
    }.items():
        assert named in alloys.refusal(line), line
    assert sorted(path.name for path in Path().iterdir()) == ["taken.csv"]


def test_each_thing_is_done_once(alloys, monkeypatch):
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kw: calls.update([name]) or original(*args, **kw))

    def calls_of(line):
        calls.clear()
        alloys.text(line)
        return {name: calls[name] for name in ("digitize", "from_record", "target", "_of_cell", "estimate", "score")}

    for owner, name in (CheckedRuns, "digitize"), (Model, "target"), (System, "_of_cell"), (pipeline, "score"):
        count(owner, name)
    assert calls_of("train alloys --label m --method paper")["digitize"] == 1
    count(PaperMethod, "estimate")
    monkeypatch.setitem(KINDS, "model", lambda record: calls.update(["from_record"]) or Model.from_record(record))
    cell = bulk("Fe", cubic=True)
    cell.symbols = "CuFe"
    cell.write("POSCAR")
    once = {"digitize": 0, "from_record": 1, "target": 2, "_of_cell": 1, "estimate": 2, "score": 0}
    assert calls_of("predict m POSCAR CuFe3 --extrapolate") == once
    assert calls_of("predict m POSCAR CuFe3 --extrapolate") == once | {"estimate": 0}
    assert calls_of("score m:Cu0.25Fe0.75 CuFe3") == dict.fromkeys(once, 0) | {"from_record": 1, "score": 1}


def test_progress_goes_to_standard_error_and_a_late_refusal_stores_nothing(alloys, monkeypatch):
    def refuse(*arguments):
        raise dospl.InputError("it did not converge")

    alloys.text("train alloys --label m --method paper")
    assert alloys.invoke("predict m CuFe3").stderr == "Predicting Cu0.25Fe0.75\n"
    monkeypatch.setattr(PaperMethod, "estimate", refuse)
    before = count_nodes()
    for line in "predict m CuFe", "predict m CuFe Fe --export both.csv", "validate m --folds 2":
        assert alloys.invoke(line).stderr.endswith("Error: it did not converge\n")
    assert count_nodes() == before


@pytest.mark.slow
def test_list_and_trace_import_no_model(shell):
    shell.run("aiida-dospl", "example", "facets")
    program = "import sys; from aiida_dospl.cli import script; script(standalone_mode=False); print(*sys.modules)"
    for line in "list", "trace Cu_111":
        modules = shell.run(sys.executable, "-c", program, *line.split()).splitlines()[-1].split()
        parts_of_scipy = {f"scipy.{name}" for name in ("linalg", "ndimage", "optimize", "sparse", "spatial", "special")}
        assert not {"aiida_dospl.model", "pymatgen", "matplotlib", *parts_of_scipy} & set(modules)


@pytest.mark.parametrize("words", [["--help"], ["predict", "--help"]])
def test_help_imports_nothing_heavy(words):
    script = (
        f"import sys; from aiida_dospl.cli import script; script({words}, standalone_mode=False);"
        "assert not {'pymatgen', 'matplotlib', 'scipy', 'numpy', 'aiida'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_no_profile(tmp_path):
    (tmp_path / ".aiida").mkdir()
    command = [sys.executable, "-c", "from aiida_dospl.cli import script; script()", "show", "x"]
    result = subprocess.run(command, env=os.environ | {"AIIDA_PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        1,
        "Error: AiiDA has no default profile: create one with `verdi presto`.\n",
    )
