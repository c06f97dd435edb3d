"""Adopting runs that aiida-vasp and aiida-quantumespresso made with their own protocols."""

import json
import uuid
from unittest.mock import Mock

import numpy as np
import pytest
from aiida import orm
from aiida.engine import run_get_node
from aiida.plugins import WorkflowFactory
from ase.build import bulk, fcc111, hcp0001
from click.testing import CliRunner

from aiida_dospl import InputError
from aiida_dospl.calculations.adopt import adopt, adopt_inputs
from aiida_dospl.cli import dospl
from aiida_dospl.nodes import from_node
from aiida_dospl.readers.qe import D_ORBITALS
from aiida_dospl.readers.vasp.vasprun import read_vasprun
from aiida_dospl.workflows.dos import calculations_of, engine_for
from tests.fixtures.commands import count_nodes
from tests.fixtures.dft import QE_FAMILY

WITH_DOS = {"parser_settings": {"include_node": ["dos"]}}
UNSORTED = bulk("Cu", a=3.56, cubic=True)
UNSORTED.symbols = "CuNiCuNi"


def run_vasp(code, atoms, settings=None, **incar):
    overrides = {"parameters": {"incar": incar}, "settings": settings or {}}
    builder = WorkflowFactory("vasp.v2.vasp").get_builder_from_protocol(
        code, orm.StructureData(ase=atoms), overrides=overrides, options={"withmpi": False}
    )
    return run_get_node(builder).node


@pytest.fixture
def group():
    return f"adopted-{uuid.uuid4().hex[:6]}"


@pytest.fixture
def command(group):
    """Run ``adopt``, and give its exit status and rows."""

    def command(*arguments):
        result = CliRunner().invoke(dospl, ["adopt", "--group", group, "--json", *map(str, arguments)])
        return result.exit_code, json.loads(result.stdout or "null") or result.stderr

    return command


def test_a_run_without_a_dos_output_is_adopted_once(vasp_code, command, group, monkeypatch):
    process = run_vasp(vasp_code, UNSORTED, WITH_DOS, lorbit=10)
    (job,) = calculations_of(process)
    assert process.is_finished_ok and "dos" not in process.outputs
    before = count_nodes()

    assert "is not a window" in command(process.pk, "--window", "-10", "inf")[1][0]["notes"][0]
    assert command(process.pk, "--dry-run")[1][0]["status"] == "new"
    assert count_nodes() == before and not orm.Group.collection.count({"label": group})
    monkeypatch.setattr("aiida_dospl.calculations.adopt.read_vasprun", reader := Mock(wraps=read_vasprun))
    status, (row,) = command(process.pk)
    assert (status, row["status"], row["system"], reader.call_count) == (0, "new", "Cu2Ni2", 1)
    assert row["band_centre"] == pytest.approx(-1.95, abs=0.01)
    node, after = orm.load_node(row["pk"]), count_nodes()
    assert from_node(node).material.cell.symbols == ("Cu", "Ni", "Cu", "Ni")
    assert {"functional": "PBEsol", "cutoff": 550}.items() <= from_node(node).settings.items()
    made_from = node.creator.inputs
    assert (made_from.structure, made_from.parameters) == (process.inputs.structure, job.inputs.parameters)

    _, rows = command(process.pk, job.uuid)
    assert [(again["status"], again["pk"]) for again in rows] == [("known", node.pk)] * 2
    assert count_nodes() == after
    assert list(orm.load_group(group).nodes) == [node]
    assert command(process.pk, "--channel", "total", "--window", -10, 1)[1][0]["status"] == "new"


def test_what_is_no_finished_run_is_refused(aiida_localhost, command, group):
    assert "Name the group" in command("--group", " ", 1)[1]
    running, data = orm.CalcJobNode(computer=aiida_localhost).store(), orm.Int(1).store()
    status, rows = command(running.pk, data.pk)
    assert status == 1
    assert "has not finished" in rows[0]["notes"][0] and "no calculation or work chain" in rows[1]["notes"][0]
    assert "nothing to adopt" in command()[1]
    assert "give another --group" in command("--from-group", group)[1]
    assert not orm.Group.collection.count({"label": group})


@pytest.mark.slow
def test_a_group_is_adopted_past_its_bad_members(make_vasp_code, command, group):
    copper = bulk("Cu")
    processes = [
        run_vasp(make_vasp_code("crash"), copper),
        run_vasp(make_vasp_code(), copper, lorbit=0),
        run_vasp(make_vasp_code("wrong_elements"), copper),
        run_vasp(make_vasp_code(), copper),
    ]
    orm.Group(f"{group}-runs").store().add_nodes([*processes, processes[0].inputs.structure])
    before = orm.QueryBuilder().append(orm.CalcFunctionNode).count()

    status, rows = command("--from-group", f"{group}-runs")
    assert status == 1
    for row, cause in zip(rows[:3], ["failed", "rerun with LORBIT = 11", "not of the Cu that went in"], strict=True):
        assert row["status"] == "refused" and cause in row["notes"][0]
    assert [node.pk for node in orm.load_group(group).nodes] == [rows[3]["pk"]]
    assert orm.QueryBuilder().append(orm.CalcFunctionNode).count() == before + 1
    assert adopt.run_get_node(**adopt_inputs(processes[2]))[1].exit_status == 300


@pytest.mark.slow
@pytest.mark.parametrize("slab", [False, True])
def test_the_relax_work_chain_that_loses_its_dos(vasp_code, slab):
    """With the cell free, its static run forgets the request; with the cell fixed, there is no static run."""
    atoms = fcc111("Cu", (1, 1, 4), vacuum=6, periodic=True) if slab else bulk("Cu")
    atoms.set_tags(0)
    builder = WorkflowFactory("vasp.v2.relax").get_builder_from_protocol(
        vasp_code,
        orm.StructureData(ase=atoms),
        overrides={"vasp": {"settings": WITH_DOS}} if not slab else {},
        options={"withmpi": False},
        relax_settings={"shape": not slab, "volume": not slab},
    )
    process = run_get_node(builder).node
    assert process.is_finished_ok and "dos" not in process.outputs

    node = adopt(**adopt_inputs(process))
    assert node.creator.inputs.retrieved.creator == calculations_of(process)[-1]
    assert node.creator.inputs.parameters.get("nsw", 0) == (60 if slab else 0)
    np.testing.assert_allclose(from_node(node).material.cell.lattice, process.outputs.relax.structure.cell, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("spins", [1, 2])
def test_the_dos_output_alone_gives_the_same_curves_as_vasprun(vasp_code, spins):
    process = run_vasp(vasp_code, UNSORTED, WITH_DOS, ispin=spins)
    (job,) = calculations_of(process)
    from_file = from_node(adopt(**adopt_inputs(process)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(job.base.repository), "list_object_names", lambda self: [])  # as with ALWAYS_STORE off
        inputs = adopt_inputs(process)
    assert "retrieved" not in inputs
    from_arrays = from_node(adopt(**inputs))
    np.testing.assert_allclose(from_arrays.energies, from_file.energies, atol=1e-6)
    np.testing.assert_allclose(from_arrays.site_values, from_file.site_values, atol=1e-6)
    assert from_arrays.settings == from_file.settings
    assert from_arrays.channels.keys() >= from_file.channels.keys() >= {"dxz", "dz2"}
    np.testing.assert_allclose(from_arrays.channels["dxz"], from_file.channels["dxz"], atol=1e-6)


@pytest.mark.slow
def test_our_own_work_chain_is_known_and_a_miller_index_replaces_its_dos(vasp_code, command, group):
    slab = orm.StructureData(ase=hcp0001("Co", (1, 1, 2), vacuum=7.5))  # too thin to show its lattice
    outputs, process = run_get_node(engine_for(vasp_code).get_builder_from_protocol(vasp_code, slab))

    (row,) = command(process.pk)[1]
    assert (row["status"], row["pk"]) == ("known", outputs["dos"].pk)
    (row,) = command(process.pk, "--miller", "0001")[1]
    assert (row["status"], row["system"]) == ("new", "Co2(001)")
    assert [node.pk for node in orm.load_group(group).nodes] == [row["pk"]]


@pytest.mark.dft
def test_the_pdos_work_chain_of_aiida_quantumespresso(qe_code, qe_prefix):
    dos_code = orm.InstalledCode(
        qe_code.computer, str(qe_prefix / "bin/dos.x"), default_calc_job_plugin="quantumespresso.dos"
    ).store()
    projwfc_code = engine_for(qe_code).other_codes(qe_code)["projwfc_code"]
    step = {"pseudo_family": QE_FAMILY, "pw": {"parameters": {"SYSTEM": {"ecutwfc": 25, "ecutrho": 200}}}}
    atoms = bulk("Cu", "bcc", a=3.0, cubic=True)
    atoms.symbols = "PtCu"
    builder = WorkflowFactory("quantumespresso.pdos").get_builder_from_protocol(
        qe_code,
        dos_code,
        projwfc_code,
        orm.StructureData(ase=atoms),
        "fast",
        {"scf": step, "nscf": step},
        {"withmpi": False},
    )
    builder.scf.kpoints_distance = builder.nscf.kpoints_distance = orm.Float(0.6)
    builder.nbands_factor = orm.Float(1.5)
    process = run_get_node(builder).node
    assert process.is_finished_ok, process.exit_message

    dos = from_node(adopt(**adopt_inputs(process)))
    assert {"code": "qe", "functional": "PBE", "kpoints": [4, 4, 4]}.items() <= dos.settings.items()
    # Platinum, which went in first, has the d holes.
    platinum, copper = np.trapezoid(dos.site_values.sum(axis=1) * (dos.energies < 0), dos.energies)
    assert 8 < platinum < copper < 10.3
    for one, *alike in ("dxy", "dyz", "dxz"), ("dz2", "dx2-y2"):  # as the cell is cubic, but for its tetrahedra
        gaps = {name: abs(dos.channels[name] - dos.channels[one]).sum() for name in D_ORBITALS if name != one}
        assert 3 * max(gaps[name] for name in alike) < min(gap for name, gap in gaps.items() if name not in alike)
    with pytest.raises(InputError, match=r"neither VASP nor projwfc\.x"):
        adopt_inputs(calculations_of(process)[0])
