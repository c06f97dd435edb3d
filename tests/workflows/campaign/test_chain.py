"""Whole campaigns on the replay that stands in for VASP. Its spectra and energies are made up."""

import json
import os

import pytest
from aiida import orm
from aiida.engine import run_get_node
from aiida.engine.utils import instantiate_process
from aiida.manage import get_manager
from ase.build import bulk

from aiida_dospl.nodes.campaign import Ledger, describe_campaign
from aiida_dospl.nodes.lookup import find_node, training_spectra
from aiida_dospl.nodes.queries import dependents
from aiida_dospl.workflows.campaign import CampaignPlan, CampaignWorkChain

pytestmark = pytest.mark.slow
SMALL = "--atoms 4 --no-relax --points 25"  # A coarse grid spares the fit of a band model.


def jobs():
    return orm.QueryBuilder().append(orm.CalcJobNode).all(flat=True)


def states(facts):
    return {run["name"]: "reused" if run["reused"] else run["state"] for run in facts["runs"]}


def trained_on(label):
    return sorted(node.label.partition("/")[2] for node in training_spectra(find_node(label, "model")))


def test_a_campaign_outlives_a_failure_and_is_completed_extended_and_scored(commands, make_vasp_code):
    good, faulty = make_vasp_code(), make_vasp_code("crash", only="CuNi3")
    launch = f"launch Cu Ni {SMALL} --max-concurrent 2 --walltime 2 --set cutoff=444 --code"
    first = commands.json(f"{launch} {faulty.label}")
    assert (first["state"], first["counts"]) == ("finished", {"finished": 4, "failed": 1})
    assert "told to crash" in commands.text("show CuNi:campaign")
    assert trained_on("CuNi") == ["Cu2Ni2_fcc", "Cu3Ni1_fcc", "Cu_fcc", "Ni_fcc"]
    spans = [
        (node.ctime, max(job.mtime for job in node.called))
        for node in map(orm.load_node, (run["pk"] for run in first["runs"]))
    ]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 2

    paid = len(jobs())
    second = commands.json(f"{launch} {good.label} --set incar.nelm=300")
    assert [name for name, state in states(second).items() if state != "reused"] == ["Cu1Ni3_fcc"]
    assert find_node("CuNi@1").pk == first["model"]
    assert commands.json(f"{launch} {good.label}")["model"] == second["model"]
    assert len(jobs()) == paid + 1

    assert "share their DFT settings" in commands.refusal("launch --extend CuNi --add Cu2Ni --set cutoff=500")
    assert states(commands.json("launch --extend CuNi --add Cu0.7Ni0.3")) == {"Cu3Ni1_fcc": "reused"}
    assert states(commands.json("launch --extend CuNi --add Cu0.6Ni0.4 --atoms 5")) == {"Cu3Ni2_fcc": "finished"}
    assert len(trained_on("CuNi")) == 6
    assert {(job.inputs.parameters["encut"], job.get_option("max_wallclock_seconds")) for job in jobs()} == {
        (444, 7200)
    }

    model = find_node("CuNi", "model")
    assert commands.json("launch --extend CuNi --add Cu0.4Ni0.6 --dry-run")["runs"][0]["name"] == "Cu2Ni3_fcc"
    commands.text("structures --add Cu2Ni3 --atoms 5 --output candidates")
    commands.text("launch --extend CuNi --add candidates --no-train")
    assert find_node("CuNi", "model").pk == model.pk
    commands.text("predict CuNi Cu0.4Ni0.6")
    assert commands.json("score CuNi:Cu0.4Ni0.6 CuNi/Cu2Ni3_fcc")["sigma"] > 0.9

    behind = orm.QueryBuilder().append(orm.Node, filters={"id": model.pk}, tag="model")
    behind.append(orm.Dict, with_descendants="model", filters={"attributes": {"has_key": "seed"}})
    assert len({recipe.pk for recipe in behind.all(flat=True)}) == 6


def test_the_default_campaign_makes_three_small_runs_and_grows(commands, vasp_code):
    facts = commands.json(
        f"launch Ag Pd --no-relax --folds 2 --code {vasp_code.label} --target-error 0.0001 --budget 4"
    )
    assert (facts["state"], facts["stopped"], facts["plan"]["new_runs"]) == ("finished", "budget", 3)
    assert len(trained_on("AgPd")) == 4
    assert max(len(job.inputs.structure.sites) for job in jobs()) <= 8
    assert find_node("AgPd", "model").base.attributes.get("settings")["prior"] == "pretrained"


def test_a_default_binary_outlives_the_failure_of_one_run(commands, make_vasp_code):
    code = make_vasp_code("crash", only="AgPd3")
    facts = commands.json(f"launch Ag Pd --no-relax --folds 2 --code {code.label}")
    assert (facts["state"], facts["counts"]) == ("finished", {"finished": 2, "failed": 1})
    assert trained_on("AgPd") == ["Ag1Pd1_fcc", "Ag_fcc"]


def test_the_magnetic_order_lower_in_energy_is_kept(commands, vasp_code):
    launch = f"launch --add Cr --no-relax --no-train --code {vasp_code.label}"
    assert {run["name"]: run["kept"] for run in commands.json(launch)["runs"]} == {
        "Cr_bcc": False,
        "Cr_bcc_opposed": True,
    }
    assert [run["action"] for run in commands.json(f"{launch} --dry-run")["runs"]] == ["reuse"] * 2
    assert len(jobs()) == 2


def test_a_slot_is_refilled_while_the_first_run_goes_on(commands, aiida_computer_local, make_vasp_code, tmp_path):
    """The first job waits until the third has started, and gives up after two minutes."""
    computer, gate = aiida_computer_local(label="gated"), tmp_path / "gate"
    wait = f"for _ in $(seq 120); do [ -e {gate} ] && break; sleep 1; done; [ -e {gate} ] || exit"
    computer.set_prepend_text(f"case $(sed -n 6p POSCAR | xargs) in Ag) {wait};; Cu) touch {gate};; esac")
    code = make_vasp_code(computer=computer).label
    facts = commands.json(f"launch --add Ag --add Au --add Cu --no-relax --no-train --max-concurrent 2 --code {code}")
    assert (facts["counts"], len(jobs())) == ({"finished": 3}, 3)


def test_a_structure_whose_run_is_reused_has_that_run_among_its_dependents(aiida_profile_clean, vasp_code):
    for _ in range(2):
        cells = [orm.StructureData(ase=bulk(metal), label=metal) for metal in ("Cu", "Ni")]
        builder = CampaignWorkChain.get_builder_from_protocol(vasp_code, add=cells, overrides={"relax": False})
        builder.should_train = False
        outputs, _ = run_get_node(builder)
        assert dependents(cells[0]).all(flat=True) == [outputs["spectra"]["Cu"]]
    assert len(jobs()) == 2


def test_the_lattice_lower_in_energy_is_kept_and_files_find_their_runs(commands, vasp_code):
    launch = f"launch {SMALL} --code {vasp_code.label} --no-train --add"
    facts = commands.json(f"{launch} Cu3Fe --add CuFe3")
    assert {run["name"] for run in facts["runs"] if run["kept"]} == {"Cu3Fe1_fcc", "Cu1Fe3_bcc"}
    assert orm.load_group(facts["group"]).count() == 2
    commands.text("structures --atoms 4 --add Cu3Fe --output cells")
    assert commands.json(f"{launch} cells --dry-run")["new_runs"] == 0
    assert commands.json(f"{launch} cells --dry-run --set cutoff=400")["new_runs"] == 2


def test_runs_are_added_until_the_budget_or_the_target_is_reached(commands, vasp_code):
    launch = f"launch Ag Pd --steps 1 --atoms 8 --no-relax --points 25 --code {vasp_code.label}"
    facts = commands.json(f"{launch} --target-error 0.0001 --budget 4")
    assert (facts["stopped"], len(facts["runs"]), len(trained_on("AgPd"))) == ("budget", 4, 4)
    assert facts["runs"][2]["name"] == "Ag4Pd4_fcc"
    assert facts["errors"][0] is None
    assert "not reached within the budget of 4" in commands.text(f"show {facts['pk']}")
    reached = commands.json("launch --extend AgPd --target-error 0.5 --budget 3")
    assert (reached["stopped"], reached["model"], len(jobs())) == ("target", facts["model"], 4)


def test_a_broken_set_up_ends_the_campaign_early(commands, make_vasp_code):
    result = commands.invoke(f"launch Cu Ni {SMALL} --code {make_vasp_code('crash').label} --json")
    facts = json.loads(result.stdout)
    assert (result.exit_code, facts["counts"]) == (1, {"failed": 3, "waiting": 2})
    assert "3 of 5 runs failed" in facts["cause"]
    node = orm.load_node(facts["pk"])
    assert (node.exit_status, list(node.outputs)) == (401, [])


@pytest.mark.parametrize("ledger_was_saved", [True, False])
def test_a_step_that_is_run_again_starts_nothing_twice(commands, vasp_code, monkeypatch, ledger_was_saved):
    """A worker that dies before a step's checkpoint leaves the step to be run again."""
    builder = CampaignWorkChain.get_builder_from_protocol(vasp_code, ["Cu", "Ni"], design={"steps": 1})
    runner = get_manager().create_runner(communicator=None)
    process = instantiate_process(runner, builder)
    monkeypatch.setattr(process, "submit", lambda child: instantiate_process(runner, child).node)
    process.setup()
    untouched = process.ledger
    process.run_dft()
    started = process.ledger.runs[0].uuid
    if not ledger_was_saved:
        untouched.save(process.node)
    process.run_dft()
    assert [run.uuid for run in Ledger.of(process.node).runs] == [started, None]
    assert describe_campaign(process.node)["counts"] == {"running": 1, "waiting": 1}
    assert "still at work on CuNi" in commands.refusal(f"launch Cu Ni {SMALL} --code {vasp_code.label}")


def test_scheduler_options_reach_every_job_of_a_surface_campaign(
    aiida_profile_clean, aiida_computer, make_vasp_code, tmp_path, monkeypatch
):
    """Slurm's commands are stood in for by scripts that run a job at once."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, text in {
        "sbatch": 'bash "$1" >out 2>&1; echo "Submitted batch job $$"',
        "squeue": "",
        "sacct": "",
    }.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    transport = {"use_login_shell": False, "safe_interval": 0}
    code = make_vasp_code(computer=aiida_computer(scheduler_type="core.slurm", configuration_kwargs=transport))
    resources = {"num_machines": 2, "num_mpiprocs_per_machine": 24}
    options = {"queue_name": "short", "account": "p42", "resources": resources, "max_wallclock_seconds": 5400}
    named = {"design": {"millers": ["111"], "steps": 1}, "training": {"points": 25}}
    builder = CampaignWorkChain.get_builder_from_protocol(code, ["Cu", "Pt"], options=options, **named)
    assert builder.max_concurrent == 10

    outputs, node = run_get_node(builder)

    assert node.is_finished_ok, node.exit_message
    assert [dos.base.attributes.get("miller") for dos in outputs["spectra"].values()] == [[1, 1, 1]] * 2
    assert len(jobs()) >= 8  # a relaxation and a static run for each slab and each bulk metal
    runs = {run.name: run.process for run in Ledger.of(node).runs}
    for metal, measured in ("Cu", 3.61), ("Pt", 3.92):
        relaxed = (4 * runs[f"{metal}_fcc"].outputs.structure.get_cell_volume()) ** (1 / 3)
        assert relaxed != pytest.approx(measured, rel=1e-3)
        assert runs[f"{metal}_fcc_111"].inputs.structure.cell_lengths[0] == pytest.approx(relaxed / 2**0.5)
        assert runs[f"{metal}_fcc_111"].outputs.dos in dependents(runs[f"{metal}_fcc"]).all(flat=True)
    assert all(job.earlier for job in CampaignPlan(builder).check())
    expected = ["--partition=short", "--account=p42", "--nodes=2", "--ntasks-per-node=24", "--time=01:30:00"]
    for job in jobs():
        script = job.base.repository.get_object_content("_aiidasubmit.sh").splitlines()
        assert {f"#SBATCH {option}" for option in expected} <= set(script)
