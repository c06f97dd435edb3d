"""Storing a user's own spectra."""

import pickle

import numpy as np
from aiida import orm
from ase.build import bulk

from aiida_dospl import Dos
from aiida_dospl.calculations.store import store_dos
from aiida_dospl.nodes import from_node
from aiida_dospl.nodes.lookup import earlier_results, remember, request_key
from tests.fixtures.spectra import ENERGIES, band, made_up


def test_a_spectrum_descends_from_the_structure_node_that_it_was_made_with():
    first, second = (orm.StructureData(ase=bulk("Cu")) for _ in range(2))
    nodes = [store_dos(made_up(structure)) for structure in (first, second, first)]
    assert [node.creator.inputs.system.uuid for node in nodes] == [first.uuid, second.uuid, first.uuid]
    assert nodes[0].pk == nodes[2].pk
    assert pickle.loads(pickle.dumps(made_up(first))).material.formula == "Cu"


def test_a_structure_node_that_was_changed_since_is_not_linked():
    structure = orm.StructureData(ase=bulk("Cu"))
    dos = made_up(structure)
    structure.set_ase(bulk("Ni"))
    assert from_node(store_dos(dos)).material.formula == "Cu"


def test_other_site_spectra_get_their_own_node():
    sites = np.array([band(-3), band(-1)])
    first, swapped = (Dos(ENERGIES, sites.mean(0), bulk("Co"), site_values=rows) for rows in (sites, sites[::-1]))
    assert store_dos(first).pk == store_dos(first).pk != store_dos(swapped).pk
    np.testing.assert_array_equal(from_node(store_dos(swapped)).site_values, swapped.site_values)


def test_every_channel_is_kept():
    sites = np.array([band(-3), band(-1)])
    channels = {"s": sites / 9, "dx2-y2": sites / 5, "total": 2 * sites.mean(0)}
    plain, rich = (Dos(ENERGIES, sites.mean(0), bulk("Co"), None, sites, channels=own) for own in ({}, channels))
    assert store_dos(plain).pk != store_dos(rich).pk == store_dos(rich).pk
    np.testing.assert_equal(from_node(orm.load_node(store_dos(rich).pk)).channels, rich.channels)


def test_a_selection_is_kept(cu6ni10):
    assert from_node(store_dos(cu6ni10.select("Ni"))).selection.element == "Ni"


def test_a_request_counts_options_by_value_and_other_nodes_by_identity():
    first, second = (orm.StructureData(ase=bulk("Cu")) for _ in range(2))
    key = request_key(first, orm.Dict({"cutoff": 400, "spin": True}))
    assert (
        key == request_key(first, {"spin": True, "cutoff": 400}) != request_key(second, {"spin": True, "cutoff": 400})
    )
    remember(run := orm.ArrayData(label="dos").store(), key)
    assert earlier_results(key) == earlier_results(key, label="dos") == [run]
    assert earlier_results("another key") == earlier_results(key, label="other") == []
