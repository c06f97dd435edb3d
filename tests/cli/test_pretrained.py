"""The pretrained model, priors, tables of formulas and tables of sites, through the commands and in the graph."""

import csv
from pathlib import Path

import numpy as np
import pytest
from aiida import orm
from aiida.engine import workfunction
from aiida.tools.archive import create_archive, import_archive
from ase.build import bulk, fcc111

import aiida_dospl as dospl
from aiida_dospl import datasets
from aiida_dospl.calculations import steps
from aiida_dospl.calculations.store import store_dos
from aiida_dospl.model.default import DefaultMethod
from aiida_dospl.nodes import from_node, kind_of, queries
from aiida_dospl.nodes.lookup import find_node
from tests.fixtures.evidence import scale_array, store_made_up


def inputs_of(label):
    return find_node(label).creator.base.links.get_incoming(orm.Data).nested()


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_it_is_the_same_node_in_every_profile_and_is_verified_without_a_fit(commands, aiida_profile_clean):
    (first,) = commands.json("predict pretrained Pt")
    assert first["band_centre"] == pytest.approx(dospl.pretrained().predict("Pt").band_centre)
    create_archive([orm.load_node(first["pk"])], "pt.aiida")
    aiida_profile_clean.reset_storage()

    users = store_made_up("Cu", "Ni")
    users.label = "pretrained"  # which version 0.1.0 allowed
    assert "the earlier one is pretrained@1" in commands.invoke("show pretrained").stderr
    import_archive("pt.aiida")
    assert sorted(node.label for node in queries.models().all(flat=True)) == ["pretrained", "pretrained@1"]
    assert commands.json("predict pretrained Pt")[0]["uuid"] == first["uuid"]

    cells = commands.json("trace pretrained:Pt")["library"]
    assert len(cells) == len(dospl.pretrained().training)
    assert [cells[0][name] for name in ("formula", "lattice", "shape", "distance")] == ["Pt", "fcc", "bulk", 0]
    assert commands.json("verify pretrained:Pt")["verified"]
    scale_array(find_node("pretrained"), "bands__coefficients", 1.01)
    assert "altered or damaged" in commands.invoke("verify pretrained").stdout


def test_one_run_is_enough_and_a_prediction_descends_from_every_prior(commands):
    for name in "Cu", "Pt":
        orm.Group(f"only-{name}").store().add_nodes(store_dos(datasets.load(name)))
    assert commands.json("train only-Cu --label first")["settings"]["prior"] == "pretrained"
    assert "first (pk" in commands.text("train only-Pt --label second --prior first")
    assert not commands.json("train only-Pt --label second --prior first")["new"]
    beyond, own = commands.json("predict second Ag Pt")
    assert (beyond["prediction"]["rests_on_prior"], own["prediction"]["rests_on_prior"]) == (True, False)
    expected = dospl.fit([datasets.load("Pt")], prior=dospl.fit([datasets.load("Cu")])).predict("Ag")
    assert beyond["band_centre"] == pytest.approx(expected.band_centre, abs=1e-4)

    traced = commands.json("trace second:Ag")
    assert [row["label"] for row in traced["training"] + traced["priors"]] == ["Pt", "first", "pretrained"]
    assert traced["library"][0]["formula"] == "Ag"
    for source in "Cu", "pretrained:library":
        assert find_node("second:Ag") in queries.dependents(find_node(source)).all(flat=True)
    assert commands.json("verify second:Ag")["verified"]
    assert commands.json("gather pretrained")["members"] == {"model": 1}  # and nothing of the user's
    assert steps.digitize(orm.Dict(), run=find_node("Cu")).creator.inputs.prior == find_node("pretrained")


def test_a_composition_is_solved_once_whoever_asks(commands, monkeypatch):
    solved, solve = [], DefaultMethod._random_alloy
    monkeypatch.setattr(DefaultMethod, "_random_alloy", lambda *own: solved.append(own[1].formula) or solve(*own))

    @workfunction
    def own_workflow(model):
        return steps.predict(model, "Au", {"channel": "total"})

    commands.text("predict pretrained Ag")
    gold = own_workflow(find_node("pretrained"))
    assert gold.creator.inputs.table_0.creator.caller is None  # so that no later archive takes that workflow along
    solved.clear()
    commands.text("predict pretrained Ag Au --channel s --export both.csv")
    assert not solved
    assert list(rows("both.csv")[0])[:4] == ["name", "Ag", "Au", "band_centre"]
    assert [kind_of(node) for node in inputs_of("pretrained:2-systems").values()].count("table") == 2
    best = commands.json("screen pretrained --elements Au,Ag --step 1 --target highest --channel total")["best"][0]
    assert (best["name"], best["band_centre"]) == ("Au", pytest.approx(from_node(gold).band_centre))
    assert queries.find("table").count() == 2


def test_tables_of_sites(commands):
    slab = fcc111("Pt", (1, 1, 3), vacuum=6, periodic=True)
    covered = slab + bulk("Cu")
    covered.symbols[-1], covered.positions[-1] = "H", slab.positions[-1] + [0, 0, 1.6]
    covered.write("covered.vasp")
    assert "--bare" in commands.refusal("predict pretrained covered.vasp")
    (found,) = commands.json("predict pretrained covered.vasp --bare --site-table s.csv --adsorption-sites a.csv")
    assert found["label"] == "pretrained:covered.vasp:bare"
    expected = dospl.pretrained().predict(slab).site_table().band_centre
    np.testing.assert_allclose([float(row["band_centre"]) for row in rows("s.csv")], expected, atol=1e-4)
    assert [row["fold"] for row in rows("a.csv") if row["side"] == "upper"] == [*"122233"]

    commands.text("predict pretrained Pt --miller 111 --site-table formula.csv")
    assert [row["coordination"] for row in rows("formula.csv")] == ["9", "9"]
    assert find_node("pretrained:Pt(111):slab-1").base.attributes.get("shape") == "slab"
    store_dos(datasets.load("Cu8Ni8"))
    commands.text("export Cu8Ni8 --site-table dft.csv")
    assert len(rows("dft.csv")) == 16
    for line, named in {
        "export Cu8Ni8": "nothing to write",
        "export Cu8Ni8 --site-table x.csv --adsorption-sites y.csv": "has no surface",
        "predict pretrained Pt --site-table x.csv": "--miller",
        "predict pretrained Pt --miller 100 --site-table x.xyz": "write them as .csv",
        "predict pretrained Pt Pd --site-table x.csv": "one at a time",
    }.items():
        assert named in commands.refusal(line), line
    assert not Path("x.csv").exists()


def test_a_screen_of_hexagonal_surfaces_writes_hcp_slabs_for_a_new_campaign(commands):
    text = commands.text("screen pretrained Ru --miller 0001,10-10 --target -1.5 --structures next")
    assert sorted(path.stem[6:] for path in Path("next").iterdir()) == ["Ru_hcp_001", "Ru_hcp_100"]
    assert "launch --add next --code CODE" in text
