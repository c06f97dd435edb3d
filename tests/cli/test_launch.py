"""``structures``, and all that ``launch`` does before it submits anything."""

import pytest
from aiida import orm
from ase.io import read
from pymatgen.io.vasp import Incar

from aiida_dospl.calculations.store import store_dos
from aiida_dospl.spectrum import Dos
from aiida_dospl.workflows.train import train_model
from tests.fixtures.commands import Commands, count_nodes


@pytest.fixture(scope="module")
def profile(aiida_profile):
    """Emptied once for all tests here, as uploading the potentials takes longer than they do."""
    aiida_profile.reset_storage()


@pytest.fixture
def commands(profile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands()


@pytest.fixture
def launch(commands, vasp_code):
    """The start of a command line for small cells."""
    return f"launch --code {vasp_code.label} --atoms 4"


def store_group(label, formulas, **settings):
    """Made-up spectra that claim the given DFT settings."""
    energies = range(-12, 7)
    nodes = [
        store_dos(Dos(energies, [0] * 8 + [5 + index] + [0] * 10, formula, settings=settings), formula)
        for index, formula in enumerate(formulas)
    ]
    orm.Group(label).store().add_nodes(nodes)
    return nodes


def test_structures_writes_poscars_and_keeps_existing_ones(commands, tmp_path):
    rows = commands.json("structures ni,pt --atoms 8 --add Ni3Pt:L12 --output cells")
    assert [row["atoms"] for row in rows] == [1, 8, 8, 1, 4]
    assert read(tmp_path / "cells/Ni2Pt6_fcc.vasp").get_chemical_symbols() == ["Ni"] * 2 + ["Pt"] * 6
    assert "Ni_fcc.vasp exists" in commands.refusal("structures Cu Ni --atoms 4 --output cells")
    assert len(list((tmp_path / "cells").iterdir())) == 5
    assert "nothing to build" in commands.refusal("structures --output other")
    assert not (tmp_path / "other").exists()


def test_the_cost_of_a_campaign_is_told_without_a_code(commands):
    cheap, paper = (commands.json(f"launch Cu Ni --dry-run {option}") for option in ("", "--method paper"))
    assert [run["atoms"] for run in paper["runs"]] == [1, 32, 32, 32, 1]
    assert (cheap["new_runs"], paper["new_runs"], paper["expected_error"]) == (3, 5, None)
    assert cheap["core_hours"] < paper["core_hours"] / 10
    assert commands.json("launch Cu Ni --dry-run --no-relax")["core_hours"] < cheap["core_hours"]
    line = (
        f"3 runs of roughly {cheap['core_hours']:g} core-hours in all, for an error (1 - sigma) on random alloys of 0.0"
    )
    assert line in commands.text("structures Cu Ni")
    assert commands.json("structures Cu Ni --design paper") == commands.json("structures Cu Ni --method paper")
    assert "2 runs of" in commands.text("structures --add Cu --add Fe --miller 110")
    assert "the pretrained model lacks Mg" in commands.refusal("structures Cu Mg --design cheapest")


@pytest.mark.parametrize("what", ["Cu Pt --miller 111", "--add Cr --set spin=false", "--add MnNi:L10 --miller 111"])
def test_a_dry_run_counts_the_same_runs_with_a_code_and_without(commands, vasp_code, what):
    without, checked = (commands.json(f"launch {what} --dry-run {code}") for code in ("", f"--code {vasp_code.label}"))
    assert without["new_runs"] == checked["new_runs"]
    assert without["core_hours"] == pytest.approx(checked["core_hours"], rel=0.1)


@pytest.mark.parametrize(("cells", "manganese"), [("", 2), ("--protocol paper", 16)])
def test_an_intermetallic_of_manganese_is_run_as_an_antiferromagnet_too(commands, vasp_code, cells, manganese):
    runs = commands.json(f"launch --add MnPt:L10 {cells} --no-train --dry-run --code {vasp_code.label}")["runs"]
    parallel, opposed = (Incar.from_str(run["inputs"]["static/INCAR"])["MAGMOM"][:manganese] for run in runs)
    assert (sum(parallel), sum(opposed)) == (4 * manganese, 0)


def test_chromium_is_run_in_both_magnetic_orders(commands, vasp_code):
    launch = f"launch --add Cr --code {vasp_code.label} --dry-run"
    runs = commands.json(launch)["runs"]
    incars = [Incar.from_str(run["inputs"]["static/INCAR"]) for run in runs]
    assert [incar["MAGMOM"] for incar in incars] == [[3, 3], [3, -3]]
    assert [run["name"] for run in commands.json(f"{launch} --set spin=false")["runs"]] == ["Cr_bcc"]


def test_a_dry_run_shows_the_inputs_and_stores_nothing(commands, launch):
    before = count_nodes()
    text = commands.text(f"{launch} Cu Ni --dry-run --set functional=rpbe --set incar.nelm=300 --set cutoff=450")
    assert count_nodes() == before
    assert "RPBE, cutoff 450 eV, relaxed" in text
    assert "PAW_PBE Cu 01Jan2000, PAW_PBE Ni 01Jan2000" in text
    assert "5 new, 0 reused, 1 at a time" in text
    incar = text.split("==> Cu3Ni1_fcc/static/INCAR <==")[1].split("==>")[0].upper()
    assert {"GGA = RP", "NELM = 300"} <= set(incar.splitlines())


def test_a_fixed_mesh_gets_cells_of_one_size(commands, launch):
    runs = commands.json(f"{launch} Cu Ni --steps 2 --protocol paper --dry-run")["runs"]
    assert [(run["atoms"], run["kpoints"]) for run in runs] == [(4, [8, 8, 8])] * 3


@pytest.mark.parametrize("protocol", ["paper", "fast"])
def test_surfaces_that_share_a_k_point_setting_train_together(commands, vasp_code, protocol):
    surfaces = "--miller 100 --miller 110 --miller 111 --miller 211"
    plan = commands.json(f"launch Cu --code {vasp_code.label} --protocol {protocol} {surfaces} --dry-run")
    assert [run["for_width"] for run in plan["runs"]] == [True, False, False, False, False]


def test_own_structures_replace_the_default_at_their_composition(commands, launch, tmp_path):
    commands.text("structures --add CuNi:L11 --add Cu2Ni --atoms 3 --output mine")
    (tmp_path / "mine/Cu1Ni1_L11.vasp").rename(tmp_path / "mine/50 % (best).vasp")
    (tmp_path / "mine/candidates.csv").write_text("not,a,structure")
    runs = commands.json(f"{launch} Cu Ni --steps 2 --add mine --dry-run")["runs"]
    assert [run["name"] for run in runs] == ["Cu_fcc", "Ni_fcc", "structure_50_best", "Cu2Ni1_fcc"]


def test_a_starting_group_saves_its_compositions_if_its_settings_agree(commands, launch):
    store_group("ends", ["Cu", "Ni"], code="vasp", functional="RPBE")
    assert "differ in functional" in commands.refusal(f"{launch} Cu Ni --start ends")
    assert "differ in spin" in commands.refusal(f"{launch} Cu Ni --start ends --set functional=RPBE")
    plan = commands.json(f"{launch} Cu Ni --start ends --set functional=RPBE --set spin=false --dry-run")
    assert [run["name"] for run in plan["runs"]] == ["Cu3Ni1_fcc", "Cu2Ni2_fcc", "Cu1Ni3_fcc"]


def test_a_model_of_imported_spectra_keeps_its_label_unless_it_is_extended(commands, launch):
    train_model(store_group("noble", ["Ag", "Pd"], code="vasp", functional="PBE"), "AgPd")
    assert "belongs to another model" in commands.refusal(f"{launch} Ag Pd")
    assert "give --code" in commands.refusal("launch --extend AgPd --add AgPd")
    assert "nothing to add" in commands.refusal(f"{launch} --extend AgPd")
    plan = commands.json(f"{launch} --extend AgPd --add Ag0.7Pd0.3 --dry-run")
    assert (plan["label"], plan["existing_spectra"], plan["runs"][0]["name"]) == ("AgPd", 2, "Ag3Pd1_fcc")


def test_scheduler_options_get_aiidas_names(commands, launch):
    line = f"{launch} Cu --no-train --queue short --account 123 --ranks 2 --walltime 1:30:00 --option qos=low --dry-run"
    assert commands.json(line)["options"] == {
        "queue_name": "short",
        "account": "123",
        "qos": "low",
        "max_wallclock_seconds": 5400,
        "withmpi": False,
        "resources": {"num_machines": 1, "num_mpiprocs_per_machine": 2},
    }


def test_refusals(commands, launch):
    for arguments, message in {
        "": "nothing to compute",
        "Cu --method paper": "at least two distinct",
        "Cu Rh": "Rh",
        "Cu Ni --code missing": "verdi code create",
        "Cu Ni --set cutof=500": "use cutoff",
        "Cu Ni --set cutoff": "has no value",
        "Cu Ni --option qeue_name=a": "use queue_name",
        "Cu Ni --walltime 1:30": "no wall time",
        "Cu Ni --add missing.cif": "no file or folder",
        "Cu Ni --target-error 0.1": "needs a budget",
        "Cu Ni --target-error 10 --budget 9": "a share such as 0.1",
        "Cu Ni --target-error 0.1 --budget 4": "too small for the first 5 runs",
        "Cu Ni --max-concurrent 0": "cannot go at once",
        "Cu Ni --max-concurrent 500": "worker_process_slots",
        "Cu Ni --layers 6": "name a surface with --miller",
        "Cu Ni --miller 111": "--atoms is the size of a bulk cell",
        "Cu Ni --label 12": "no label",
        "Cu Ni --steps 1 --window -15 5": "--set window=[-15,5]",
        "Cu Ni --steps 1 --components 4": "at most 1",
        "Cu Ni --extend CuNi": "name new systems with --add",
    }.items():
        assert message in commands.refusal(f"{launch} {arguments}")
    assert "give --code" in commands.refusal("launch Cu Ni")
