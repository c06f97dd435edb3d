"""The Quantum ESPRESSO work chain: its input files with stub pseudopotentials, and real runs."""

import io
import re

import numpy as np
import pytest
from aiida import orm
from aiida.engine import run_get_node
from aiida.plugins import DataFactory, GroupFactory
from ase.build import bulk, fcc111
from ase.io.espresso import read_espresso_in, read_fortran_namelist

import aiida_dospl as dospl
from aiida_dospl.calculations.adopt import adopt_inputs
from aiida_dospl.nodes import from_node
from aiida_dospl.workflows.dos import calculations_of, engine_for, qe
from aiida_dospl.workflows.dos.qe import QeDosWorkChain
from tests.fixtures.dft import QE_FAMILY, QE_TINY, setup_qe

pytest.importorskip("aiida_quantumespresso")
NICKEL = bulk("Ni", a=3.52)


@pytest.fixture
def stub_code(aiida_profile, aiida_computer_local, aiida_code_installed):
    """pw.x in name alone, on a computer of its own."""
    family, created = GroupFactory("pseudo.family.cutoffs").collection.get_or_create("stubs")
    for element, valence, wavefunctions in [("Ni", 18, 5), ("Pt", 16, 4), ("Ag", 19, 0)] * created:
        text = (
            f'<UPF version="2"><PP_HEADER element="{element}" z_valence="{valence}" number_of_wfc="{wavefunctions}"/>'
        )
        family.add_nodes(DataFactory("pseudo.upf")(io.BytesIO(text.encode()), filename=f"{element}.upf").store())
    cutoffs = {"Ni": 45, "Pt": 90, "Ag": 50}
    family.set_cutoffs({name: {"cutoff_wfc": ry, "cutoff_rho": 8 * ry} for name, ry in cutoffs.items()}, "normal", "Ry")
    return aiida_code_installed(default_calc_job_plugin="quantumespresso.pw", computer=aiida_computer_local())


@pytest.fixture
def build(stub_code, aiida_code_installed):
    aiida_code_installed(default_calc_job_plugin="quantumespresso.projwfc", computer=stub_code.computer)

    def build(atoms=NICKEL, protocol="balanced", options=None, **overrides):
        structure, overrides = orm.StructureData(ase=atoms), {"family": "stubs", **overrides}
        return engine_for(stub_code).get_builder_from_protocol(stub_code, structure, protocol, overrides, options)

    return build


def keywords(text):
    """All namelists as one, read by ASE."""
    return {
        key: value
        for namelist in read_fortran_namelist(io.StringIO(text))[0].values()
        for key, value in namelist.items()
    }


def test_the_inputs_of_a_magnetic_bulk_cell(build):
    builder = build(protocol="fast", functional="RPBE", parameters={"electrons": {"Mixing_Beta": 0.2}})
    files = QeDosWorkChain.preview(builder)
    relax, scf, nscf = (keywords(files[f"{step}/aiida.in"]) for step in ("relax", "scf", "nscf"))

    assert [step["calculation"] for step in (relax, scf, nscf)] == ["vc-relax", "scf", "nscf"]
    for step in relax, scf, nscf:
        assert (step["input_dft"], step["nspin"], step["mixing_beta"]) == ("RPBE", 2, 0.2)
        assert (step["ecutwfc"], step["ecutrho"]) == pytest.approx((40, 320), rel=0.002)
        assert step["starting_magnetization(1)"] == pytest.approx(1 / 18, abs=1e-4)
    assert relax["forc_conv_thr"] == pytest.approx(0.05 / 25.711, rel=0.005)
    assert (scf["smearing"], scf["degauss"]) == ("cold", pytest.approx(0.0147, abs=1e-4))
    assert (nscf["occupations"], "degauss" in nscf) == ("tetrahedra_opt", False)
    assert nscf["nbnd"] >= 4 + 5 + 2
    assert "13 13 13 0 0 0" in files["nscf/aiida.in"]
    summary = QeDosWorkChain.summary(builder)
    assert (summary["functional"], summary["potentials"]) == ("RPBE", {"Ni": "Ni.upf"})


def test_a_slab_has_its_lower_half_fixed_and_its_dipole_in_the_vacuum(build):
    slab = fcc111("Pt", (1, 1, 4), a=3.92, vacuum=7.5, periodic=True)
    slab.translate([0, 0, 0.25 * slab.cell[2, 2]])
    slab.wrap()
    text = QeDosWorkChain.preview(build(slab))["relax/aiida.in"]

    relax = keywords(text)
    assert (relax["calculation"], relax["dipfield"], relax["edir"], relax["eamp"]) == ("relax", True, 3, 0)
    assert relax["emaxpos"] + relax["eopreg"] / 2 == pytest.approx(0.25, abs=1e-3)
    assert read_espresso_in(io.StringIO(text)).constraints[0].get_indices().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("ranks", "kpoints", "planes", "flags"),
    [(1, 72, 25, ""), (12, 72, 25, ""), (48, 72, 25, "-nk 4"), (47, 72, 25, "-nk 47"), (192, 1, 120, "-pd .true.")],
)
def test_projwfc_gets_pools_of_fewer_ranks_than_planes(ranks, kpoints, planes, flags):
    assert qe.parallel_flags(ranks, kpoints, planes) == flags.split()


def test_scheduler_options_reach_every_job(build):
    options = {"queue_name": "short", "account": "alloys", "resources": {"num_machines": 2}}
    for builder in map(qe.QeInputs(build(options=options)).builder, ["relax", "scf", "nscf", "projwfc"]):
        assert options.items() <= dict(builder.get("pw", builder)["metadata"]["options"]).items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"family": "SSSP/1.3/PBE/efficiency"}, "aiida-pseudo install sssp -v 1.3 -x PBE -p efficiency`.* stubs"),
        ({"family": "mine"}, "aiida-pseudo install family FOLDER mine"),
        ({"atoms": bulk("Cu")}, "no UPF file for Cu"),
        ({"atoms": bulk("Ag")}, "Ag.upf has no atomic wavefunctions"),
        ({"atoms": bulk("Pt"), "protocol": "fast"}, "too low to relax a cell with Pt.* `cutoff` to 1225"),
        ({"cutoff": 3000}, "`density_cutoff` of at least 12000"),
        ({"parameters": {"SYSTEM": {"ecutwfc": 50}}}, "follows from the setting `cutoff`"),
        ({"parameters": {"SYSTEM": {"starting_magnetization(1)": 1}}}, "`moments`"),
        ({"parameters": {"CONTROL": {"outdir": "mine"}}}, "outdir"),
        ({"parameters": {"ELECTRON": {"mixing_beta": 0.1}}}, "No step reads the namelist ELECTRON"),
        ({"parameters": {"IONS": {"upscale": 10}}, "relax": False}, "No step reads the namelist IONS"),
        ({"incar": {"ncore": 4}}, "not a DFT setting"),
    ],
)
def test_what_would_not_work_is_refused(build, arguments, message):
    with pytest.raises(dospl.InputError, match=message):
        build(**arguments)


def test_a_missing_projwfc_code_is_refused_with_its_command(stub_code):
    with pytest.raises(dospl.InputError, match=r"verdi code create .* quantumespresso\.projwfc"):
        QeDosWorkChain.get_builder_from_protocol(stub_code, orm.StructureData(ase=NICKEL))


def test_a_missing_extra_is_one_line(stub_code, monkeypatch):
    monkeypatch.setattr(qe, "find_spec", lambda name: None)
    with pytest.raises(dospl.InputError, match=re.escape("pip install 'aiida-dospl[qe]'")):
        engine_for(stub_code).get_builder_from_protocol(stub_code, orm.StructureData(ase=NICKEL))


@pytest.mark.dft
def test_a_real_run_of_nickel_is_ferromagnetic_and_equals_its_import(qe_code, tmp_path):
    overrides = QE_TINY | {"relax": False}
    builder = QeDosWorkChain.get_builder_from_protocol(qe_code, orm.StructureData(ase=NICKEL), "fast", overrides)
    builder.clean_workdir = orm.Bool(False)
    outputs, process = run_get_node(builder)

    assert process.is_finished_ok, process.exit_message
    dos = from_node(outputs["dos"])
    assert dos.moment == pytest.approx(0.65, abs=0.15)  # 0.62 in experiment, with the sp electrons
    assert dos.band_centre == pytest.approx(-1.4, abs=0.3)
    assert np.trapezoid(dos.values, dos.energies) == pytest.approx([5, 5], abs=0.3)
    assert QeDosWorkChain.summary(builder).items() <= dos.settings.items()
    scf, _, projwfc = calculations_of(process)
    assert outputs["energy"].value == scf.outputs.output_parameters["energy"]
    assert adopt_inputs(process)["total"] == projwfc.outputs.Dos

    imported = dospl.read(projwfc.get_remote_workdir())
    np.testing.assert_allclose(dos.energies, imported.energies, atol=1e-6)
    np.testing.assert_allclose(dos.values, imported.values, atol=0.01 * dos.values.max())  # The files hold 3 digits.


@pytest.mark.dft
def test_a_real_relaxation_of_copper_and_its_gaussian_dos(qe_code):
    overrides = {"family": QE_FAMILY, "kpoints": [6, 6, 6], "smearing": "gaussian"}
    structure = orm.StructureData(ase=bulk("Cu", a=3.6))
    outputs, process = run_get_node(QeDosWorkChain.get_builder_from_protocol(qe_code, structure, "fast", overrides))

    assert process.is_finished_ok, process.exit_message
    assert (4 * outputs["structure"].get_cell_volume()) ** (1 / 3) == pytest.approx(3.63, abs=0.02)  # PBE's
    dos = from_node(outputs["dos"])
    assert (dos.settings["smearing"], dos.settings["smearing_width"]) == ("gaussian", pytest.approx(0.2))
    assert np.trapezoid(dos.values, dos.energies) == pytest.approx([5, 5], abs=0.3)


@pytest.mark.dft
def test_a_keyword_that_pw_rejects_is_quoted(qe_code):
    overrides = QE_TINY | {"parameters": {"ELECTRONS": {"mixing_betta": 0.2}}}
    builder = QeDosWorkChain.get_builder_from_protocol(qe_code, orm.StructureData(ase=NICKEL), "fast", overrides)
    process = run_get_node(builder).node
    assert process.exit_status == 401
    assert "mixing_betta" in process.exit_message


@pytest.mark.dft
def test_a_real_slab_relaxes_with_fixed_layers_and_no_dipole(qe_code):
    """With the symmetry between its two sides, pw.x aborts in checkallsym."""
    slab = orm.StructureData(ase=fcc111("Al", (1, 1, 3), a=4.2, vacuum=4, periodic=True))
    coarse = {"cutoff": 150, "density_cutoff": 600, "slab_kpoints": [2, 2, 1], "smearing": "gaussian"}
    overrides = QE_TINY | coarse | {"dipole": False, "force_tolerance": 0.1}
    builder = QeDosWorkChain.get_builder_from_protocol(qe_code, slab, "fast", overrides)
    outputs, process = run_get_node(qe.QeInputs(builder).builder("relax"))

    assert process.is_finished_ok, process.exit_message
    moved = abs(outputs["output_structure"].get_ase().positions - slab.get_ase().positions).max(axis=1)
    assert moved[0] < 1e-5 < 0.01 < moved[2]


@pytest.mark.dft
def test_a_real_projwfc_runs_on_more_ranks_than_fft_planes(qe_code, qe_prefix, aiida_computer_local):
    """Only projwfc.x runs under MPI here, since pw.x would crawl on a machine with few cores."""
    computer = aiida_computer_local(label="oversubscribed")
    mpirun = [f"{qe_prefix}/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    computer.set_mpirun_command([*mpirun, "--mca", "btl", "^tcp", "-np", "{tot_num_mpiprocs}"])
    overrides = QE_TINY | {"relax": False, "cutoff": 150, "density_cutoff": 600, "kpoints": [4, 4, 4]}
    structure, code = orm.StructureData(ase=bulk("Al")), setup_qe(computer, qe_prefix)
    options = {"resources": {"num_machines": 1, "num_mpiprocs_per_machine": 16}}
    builder = QeDosWorkChain.get_builder_from_protocol(code, structure, "fast", overrides, options)
    path, plugin = str(qe_prefix / "bin/projwfc.x"), "quantumespresso.projwfc"
    builder.projwfc_code = orm.InstalledCode(computer, path, default_calc_job_plugin=plugin, with_mpi=True).store()
    builder.clean_workdir = orm.Bool(False)
    process = run_get_node(builder).node

    *_, nscf, projwfc = calculations_of(process)
    assert nscf.outputs.output_parameters["smooth_fft_grid"][2] < 16
    assert projwfc.is_finished_ok, process.exit_message
    assert re.search("running on +16 processor", projwfc.outputs.retrieved.get_object_content("aiida.out"))
