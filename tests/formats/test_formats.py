"""What a release stored opens whole. A model of an earlier method is fitted again, and its results stay as they are.

Each folder is named after its format. The first holds a default model of four bundled cells as a file, two of its
predictions, and an archive of that model and of one by the paper's method, with every kind of result.
"""

from pathlib import Path

import numpy as np
import pytest
from aiida import orm
from aiida.tools.archive import import_archive

import aiida_dospl as dospl
from aiida_dospl.calculations import steps, verify
from aiida_dospl.model import KINDS, score
from aiida_dospl.nodes import from_node, kind_of, queries
from aiida_dospl.nodes.lookup import find_node, parent
from tests.fixtures.evidence import scale_array, store_made_up

FOLDER = Path(__file__).with_name("1")


def test_a_model_file():
    model, stored = (dospl.load(FOLDER / f"{name}.npz") for name in ("model", "structure"))
    assert model.is_outdated and model.bands.reason is None
    for prediction in stored, dospl.load(FOLDER / "formula.npz"):
        assert prediction.prediction["model"] == model.training.fingerprint
    assert dospl.similarity(model.predict(stored.system), stored) > 0.85


def test_an_archive(aiida_profile_clean):
    import_archive(FOLDER / "archive.aiida")
    nodes = [node for node in orm.QueryBuilder().append(orm.ArrayData).all(flat=True) if kind_of(node) in KINDS]
    assert {kind_of(node) for node in nodes} == set(KINDS) - {"spectrum", "table"}
    for node in nodes:
        thing = from_node(node)
        assert set(node.get_arraynames()) <= set(thing.to_record().arrays)
        if kind_of(node) == "score":
            inputs = (from_node(parent(node, name)) for name in ("prediction", "reference", "model"))
            assert score(*inputs).figures["sigma"] == pytest.approx(thing.figures["sigma"])
        if kind_of(node) in verify.KINDS:
            found, expected = verify.verify(node), "verified" if node.label.startswith("paper") else "method changed"
            assert (found["outcome"], found["made_with"]) == (expected, "0.1.0")
    for label in "m:Cu2Ni2", "m:2-systems", "Cu":
        restore = scale_array(find_node(label), "values", np.linspace(1, 1.1, find_node(label).get_shape("axis")[0]))
        assert verify.verify(find_node("m" if label == "Cu" else label))["outcome"] == "damaged"
        restore()


def test_an_old_model_is_fitted_again_once_as_a_step(commands):
    import_archive(FOLDER / "archive.aiida")
    old, before = find_node("m"), find_node("m:Cu2Ni2").get_array("values")
    assert "earlier version of the method" in commands.text("show m")
    for line in "predict m Cu", "predict m Ni":
        assert commands.invoke(line).stderr.count("earlier version of the method") == 1
    renewed = parent(find_node("m:Ni"), "model")
    assert renewed == parent(find_node("m:Cu"), "model") == steps.predict(old, "Cu").creator.inputs.model
    assert [parent(renewed, link) for link in ("model", "prior")] == [old, find_node("pretrained")]
    np.testing.assert_array_equal(find_node("m:Cu2Ni2").get_array("values"), before)
    assert len(commands.json("trace m:Ni")["training"]) == 4
    assert commands.json("verify m:Ni")["verified"]
    assert queries.predictions(model=old).count() == commands.json("gather m")["members"]["prediction"] == 5
    store_made_up("Cu", "Ni", label="m", replace=True)
    assert commands.json("show m@1:Ni")["superseded"]


def test_a_model_with_a_prior_and_its_prediction_in_format_2():
    model, stored = (dospl.load(Path(__file__).parent / "2" / f"{name}.npz") for name in ("model", "prediction"))
    assert model.settings.prior == "pretrained" and len(stored.site_table()) == len(stored.system)
    assert dospl.similarity(model.predict(stored.system), stored) > 0.9999


@pytest.mark.parametrize("name", ["slab", "formula"])
def test_a_stored_model_predicts_as_it_did(name):
    """If this fails, an equation or a definition has changed: raise METHOD_VERSION, so that models are fitted again."""
    model, stored = (dospl.load(Path(__file__).parent / "2" / f"{each}.npz") for each in ("model", name))
    assert dospl.similarity(model.predict(stored.system), stored) > 0.999
