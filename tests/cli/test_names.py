"""Every result can be named and told apart, after repeats, replacements, upgrades and imports."""

import csv
from datetime import timedelta
from pathlib import Path

import pytest
from aiida import orm
from aiida.engine import run
from aiida.manage import get_manager
from aiida.manage.caching import enable_caching
from aiida.orm.entities import EntityTypes
from ase.build import bulk

from aiida_dospl.calculations.store import store_dos, store_validation
from aiida_dospl.nodes.lookup import find_node, training_spectra, validation_of
from aiida_dospl.workflows.train import TrainWorkChain
from tests.fixtures.evidence import store_made_up
from tests.fixtures.spectra import made_up


@pytest.fixture
def model(commands):
    trained = store_made_up("Cu", "CuNi", "Ni", label="M_%")
    orm.Group("runs").store().add_nodes(training_spectra(trained))
    return trained


def cell(symbols, constant=3.6):
    atoms = bulk("Cu", a=constant, cubic=True)
    atoms.symbols = symbols
    return atoms


def test_cells_of_one_formula_in_folders_get_their_own_names_and_labels(commands, model):
    for folder, constant in ("Cu3Ni", 3.6), ("wide", 3.7):
        Path(folder).mkdir()
        cell("Cu3Ni", constant).write(f"{folder}/cell.vasp")
    results = commands.json("predict M_% ./Cu3Ni wide Cu3Ni")
    assert [(result["given_as"], result["label"], result["atoms"]) for result in results] == [
        ("Cu3Ni/cell", "M_%:Cu3Ni/cell", 4),
        ("wide/cell", "M_%:wide/cell", 4),
        ("Cu3Ni", "M_%:Cu0.75Ni0.25", None),
    ]
    assert "names several nodes" in commands.refusal("show M_%:Cu3Ni")
    cell("CuNi3").write("POSCAR")
    assert (
        commands.json("predict M_% POSCAR") == [commands.json("show M_%:CuNi3")] == [commands.json("show M_%:POSCAR")]
    )
    found = commands.json("screen M_% ./Cu3Ni wide --like Cu")
    assert {row["name"] for row in found["best"]} == {"Cu3Ni/cell", "wide/cell"}


def test_calculation_folders_with_compressed_structures_are_found(commands, model):
    for name, file in ("a", "POSCAR.gz"), ("b", "CONTCAR.gz"):
        Path("cells", name).mkdir(parents=True)
        cell("Cu3Ni" if name == "a" else "CuNi3").write(f"cells/{name}/{file}", format="vasp")
    assert [result["given_as"] for result in commands.json("predict M_% cells")] == ["a", "b"]
    assert commands.json("predict M_% cells/a")[0]["atoms"] == 4


def test_a_spectrum_named_by_a_number_does_not_hide_a_pk(commands, model):
    structure = orm.StructureData(ase=cell("Cu3Ni")).store()
    for node in model, structure:
        store_dos(made_up("Cu"), str(node.pk))
    assert commands.json(f"predict {model.pk} {structure.pk}")[0]["atoms"] == 4
    assert commands.json(f"show {model.pk}")["kind"] == "dos"


def test_a_replaced_model_takes_its_scores_and_evidence_with_it(commands, model):
    for line in "predict M_% Cu3Ni", "score M_%:Cu0.75Ni0.25 CuNi", "gather M_%":
        commands.text(line)
    store_made_up("Cu", "Ni", label="M_%", replace=True)
    assert commands.json("show M_%@1:Cu0.75Ni0.25:vs:CuNi")["superseded"]
    assert commands.json("gather M_%")["members"] == {"dos": 2, "model": 1, "validation": 1}
    assert model.pk in {node.pk for node in orm.load_group("M_%@1-evidence").nodes}


def test_the_latest_validation_goes_by_time_folds_and_version(commands, model, monkeypatch):
    first = validation_of(model)
    again = commands.json("train runs --label M_% --method paper --folds 3")
    assert (again["pk"], again["validation"]["folds"]) == (model.pk, 3)
    later = {"id": first.pk, "ctime": first.ctime + timedelta(days=1)}  # as if an import had given it the lower pk
    get_manager().get_profile_storage().bulk_update(EntityTypes.NODE, [later])
    assert validation_of(model).pk == store_validation(model, folds=2).pk == first.pk
    monkeypatch.setattr("aiida_dospl.calculations.recording.__version__", "99.0")
    assert store_validation(model, folds=2).pk != first.pk


def test_a_model_from_the_cache_does_not_take_the_label(model):
    with enable_caching():
        copy = run(TrainWorkChain.get_builder_from_spectra("runs", folds=2, method="paper"))["model"]
    assert copy.creator.base.caching.is_created_from_cache
    assert find_node("M_%").pk == model.pk


def test_a_stack_keeps_its_error_bars(commands):
    nodes = [store_dos(made_up(cell(symbols))) for symbols in ("Cu4", "Cu2Ni2", "Ni4")]
    orm.Group("cells").store().add_nodes(nodes)
    commands.text("train cells --points 20 --folds 2")
    (one,) = commands.json("predict cells Cu3Ni")
    text = commands.text("predict cells Cu3Ni CuNi3 --export both.csv")
    assert f"{one['band_centre']:.3f} +- {one['band_centre_std']:.3f}" in text
    row = next(csv.DictReader(Path("both.csv").read_text().splitlines()))
    assert (float(row["band_centre_std"]), row["extrapolated"]) == (pytest.approx(one["band_centre_std"]), "0")
