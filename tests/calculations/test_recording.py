"""Links and labels stay right through stacks, AiiDA's cache, interruptions and commands that run at once."""

import os
import subprocess
import sys
import time

import pytest
from aiida import orm
from aiida.engine import run_get_node
from aiida.manage import get_config
from aiida.manage.caching import enable_caching
from aiida.plugins import CalculationFactory
from ase.build import bulk, fcc111

from aiida_dospl import InputError
from aiida_dospl.calculations import steps
from aiida_dospl.calculations.steps import screen
from aiida_dospl.calculations.store import (
    store_candidates,
    store_dos,
    store_predictions,
    store_score,
    store_screen,
    store_stack,
)
from aiida_dospl.calculations.verify import verify
from aiida_dospl.nodes import from_node, queries
from aiida_dospl.nodes.inputs import targets_node
from aiida_dospl.nodes.lookup import assign_label, exclusively, training_spectra
from aiida_dospl.workflows import train
from aiida_dospl.workflows.dos.inputs import standardize
from tests.fixtures.evidence import store_made_up
from tests.fixtures.spectra import made_up

RIVAL = """
import sys
from aiida import load_profile, orm
from aiida_dospl.nodes.lookup import assign_label
load_profile(sys.argv[1])
node = orm.load_node(int(sys.argv[2]))
print(flush=True)
sys.stdin.readline()
assign_label(node, "X")
"""


@pytest.fixture
def model(commands):
    return store_made_up("Cu", "CuNi", "Ni", label="M")


def cell(label=""):
    return orm.StructureData(ase=bulk("Cu"), label=label)


def dependents(node):
    return queries.dependents(node).all(flat=True)


def again(result, **more):
    """The calculation that made a node, once more and with caching on."""
    step = result.creator
    with enable_caching():
        return step.process_class.run_get_node(**step.base.links.get_incoming(orm.Data).nested(), **more)[1]


def test_a_structure_is_linked_however_it_is_stacked(model):
    for make in (
        lambda node: store_stack(model, ["CuNi", node]),
        lambda node: store_stack(model, ["CuNi", node]),  # an equal structure is another node
        lambda node: store_screen(model, [node, "CuNi"], target=-2),
        lambda node: store_screen(model, [cell().store() for _ in range(100)] + [node], target=-2),
        lambda node: steps.predict_many(model, targets_node([node, node])),
        lambda node: screen(model, orm.Dict({"target": -2}), candidates=targets_node([node])),
    ):
        result = make(node := cell().store())
        assert dependents(node) == [result]
    assert verify(result)["verified"]
    node = cell()
    assert store_stack(model, [node]) == store_stack(model, [node]) == dependents(node)[0]
    _, refused = steps.predict_many.run_get_node(model, targets_node([node]), stranger=cell())
    assert "stranger is not in the stack" in refused.exit_message


def test_what_a_work_chain_copied_has_dependents(model):
    settings = orm.Dict({"method": "paper"})  # `digitize` gets a copy with the defaults
    spectra = {node.label: node for node in training_spectra(model)}
    outputs, _ = run_get_node(train.TrainWorkChain, spectra=spectra, settings=settings)
    assert set(dependents(settings)) == {outputs["model"], outputs["validation"]}


def test_a_cache_hit_copies_no_name(model):
    (prediction,) = store_predictions(model, ["Cu3Ni"])
    reference, found = store_dos(made_up("Cu3Ni"), "run"), store_screen(model, [cell().store()], target=-2)
    mixed = orm.StructureData(ase=fcc111("Cu", (1, 1, 3), vacuum=6))
    results = [model, prediction, reference, found, *store_candidates(found, [1])]
    results += [store_score(prediction, reference)]
    results += [store_stack(model, [cell().store()]), standardize(mixed, orm.List([]))]
    for result in results:
        result.label, result.description = result.label or "mine", "mine"
        result.base.extras.set("sample", 1)
        hit = again(result, metadata={"label": "second"})
        assert (hit.base.caching.is_created_from_cache, hit.label) == (True, "second")
        copy = hit.outputs.result
        assert (copy.label, copy.description, list(copy.base.extras.all)) == ("", "", ["_aiida_hash"])
    with enable_caching():
        assert store_dos(made_up("Cu3Ni"), "other").label == "other"


def test_a_result_that_quotes_a_label_is_no_hit_for_another(model):
    with enable_caching():
        for name in "first", "second":
            found = CalculationFactory("dospl.screen")(model, orm.Dict({"target": -2}), one=cell(name))
            assert found.base.attributes.get("best")[0]["name"] == name
            spectra = [store_dos(made_up(formula), f"{name}/{formula}") for formula in ("Cu", "Ni")]
            trained = train.train_model(spectra, name, method="paper")[0].base.attributes.get("training")
            assert {spectrum["label"] for spectrum in trained["spectra"]} == {f"{name}/Cu", f"{name}/Ni"}


@pytest.mark.parametrize("line", ["predict M Cu3Ni", "predict M Cu3Ni CuNi3 --export a.csv", "screen M --target -2"])
def test_an_interruption_leaves_no_unlabelled_result(commands, model, monkeypatch, line):
    def interrupt(node, label):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(orm.ArrayData, "label", property(orm.Node.label.fget, interrupt))
        assert commands.invoke(line).exit_code == 1
    commands.text(line)
    (result,) = queries.find("prediction", "predictions", "screen").all(flat=True)
    assert result.label.startswith("M:")


@pytest.mark.parametrize(
    ("rival", "label", "outcome"),
    [(("Cu", "Pd"), "X", None), (("Cu", "Ni"), "X", ["X"]), (("Cu", "Ni"), "Y", ["X", "Y"])],
)
def test_a_label_that_is_taken_during_training_stays_taken(any_backend, monkeypatch, rival, label, outcome):
    def overtaken(builder):
        monkeypatch.undo()
        result = run_get_node(builder)
        store_made_up(*rival, label=label)
        return result

    monkeypatch.setattr(train, "run_get_node", overtaken)
    if outcome:
        assert store_made_up("Cu", "Ni", label="X").label == "X"
    else:
        with pytest.raises(InputError, match="label X belongs to another model"):
            store_made_up("Cu", "Ni", label="X")
    assert sorted(node.label for node in queries.models().all(flat=True) if node.label) == (outcome or ["X"])


@pytest.mark.slow
def test_a_label_that_is_being_given_is_waited_for(any_backend):
    first, second = (orm.ArrayData() for _ in range(2))
    for node in first, second:
        node.base.attributes.set("dospl_kind", "model")
        node.store()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"AIIDA_PATH": get_config().dirpath}
    rival = subprocess.Popen(
        [sys.executable, "-c", RIVAL, any_backend.name, str(second.pk)], env=env, text=True, **pipes
    )
    rival.stdout.readline()
    with exclusively():
        print(file=rival.stdin, flush=True)
        time.sleep(1)
        assign_label(first, "X")
    assert "label X belongs to another model" in rival.communicate()[1]
    assert (first.label, second.label) == ("X", "")


def test_magnetic_moments_are_stored_with_their_structure(aiida_profile):
    atoms = bulk("Fe", cubic=True)
    atoms.set_initial_magnetic_moments([2, -2])
    assert from_node(store_dos(made_up(atoms))).material.cell.moments.tolist() == [2, -2]
