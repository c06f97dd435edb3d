"""The VASP work chain, run on replayed outputs."""

import re

import numpy as np
import pytest
from aiida import orm
from aiida.engine import run_get_node
from aiida_vasp.data.potcar import PotcarFileData
from ase.build import bulk, fcc111, hcp0001
from ase.io import read
from pymatgen.io.vasp import Incar, Kpoints, Poscar

from aiida_dospl.nodes import from_node
from aiida_dospl.workflows.dos import calculations_of, error_line
from aiida_dospl.workflows.dos.vasp import VaspDosWorkChain
from tests.fixtures.dft import LICENSED

pytestmark = pytest.mark.filterwarnings("ignore::pymatgen.io.vasp.inputs.BadPoscarWarning")


def alloy(symbols="CuNiCuNi"):
    atoms = bulk("Cu", a=3.56, cubic=True)
    atoms.symbols = symbols
    return atoms


def launch(code, atoms, relax=False, options=None, miller=None, **overrides):
    structure = orm.StructureData(ase=atoms)
    builder = VaspDosWorkChain.get_builder_from_protocol(code, structure, "balanced", overrides, options, relax)
    if miller:
        builder.miller = orm.List(miller)
    return run_get_node(builder).node


def written(job, name):
    return job.base.repository.get_object_content(name)


def test_a_static_run_ends_in_a_dos_that_descends_from_its_inputs(vasp_code):
    builder = VaspDosWorkChain.get_builder_from_protocol(vasp_code, orm.StructureData(ase=alloy()), relax=False)
    builder.metadata.label = "my alloy"
    preview, summary = VaspDosWorkChain.preview(builder), VaspDosWorkChain.summary(builder)
    outputs, process = run_get_node(builder)

    assert process.is_finished_ok, process.exit_message
    (job,) = calculations_of(process)
    calls = process.base.links.get_outgoing(orm.ProcessNode).all_link_labels()
    assert sorted(calls) == ["adopt", "energy", "standardize", "static"]
    assert {f"static/{name}": written(job, name) for name in ("INCAR", "KPOINTS", "POSCAR")} == preview
    assert Poscar.from_str(written(job, "POSCAR")).site_symbols == ["Cu", "Ni"]
    assert Incar.from_str(written(job, "INCAR"))["MAGMOM"] == [0.2, 0.2, 1.0, 1.0]

    dos = from_node(outputs["dos"])
    assert outputs["dos"].label == "my alloy"
    assert summary.items() <= dos.settings.items()
    # The replay's bands: 0.8 of each element's centre and 0.2 of their mean, which is -1.95 eV.
    assert dos.band_centre == pytest.approx(-1.95, abs=0.01)
    centres = (dos.site_values.sum(axis=1) @ dos.energies) / dos.site_values.sum(axis=(1, 2))
    np.testing.assert_allclose(centres, [-2.39, -2.39, -1.51, -1.51], atol=0.01)
    assert outputs["energy"].value == pytest.approx(-16.4)
    assert "band_properties" not in job.outputs.misc  # aiida-vasp has not loaded vasprun.xml, with its projections.
    assert outputs["structure"].get_site_kindnames() == ["Cu", "Cu", "Ni", "Ni"]
    assert job.outputs.remote_folder.is_empty

    query = orm.QueryBuilder().append(orm.Node, filters={"id": outputs["dos"].pk}, tag="dos")
    ancestors = query.append(orm.Node, with_descendants="dos", project="*").all(flat=True)
    assert {builder.structure.pk, job.inputs.parameters.pk, job.inputs.kpoints.pk} <= {node.pk for node in ancestors}
    assert LICENSED.encode() in job.inputs.potential.Cu.get_content()
    for node in [outputs["dos"], *ancestors]:
        assert not isinstance(node, PotcarFileData)
        repository = node.base.repository
        files = [
            repository.get_object_content(root / name, "rb") for root, _, names in repository.walk() for name in names
        ]
        assert LICENSED not in f"{files}{node.base.attributes.all}"


@pytest.mark.slow
def test_a_relaxed_slab_keeps_its_fixed_layers_and_gets_a_static_run(vasp_code):
    slab = fcc111("Pt", (1, 1, 4), a=3.92, vacuum=7.5, periodic=True)
    options = {"max_wallclock_seconds": 600, "prepend_text": "# my module"}
    process = launch(vasp_code, slab, relax=True, options=options)

    assert process.is_finished_ok, process.exit_message
    relax, static = calculations_of(process)
    assert [any(row) for row in Poscar.from_str(written(relax, "POSCAR")).selective_dynamics] == [0, 0, 1, 1]
    assert Incar.from_str(written(relax, "INCAR"))["ISIF"] == 2
    assert Incar.from_str(written(static, "INCAR"))["LORBIT"] == 11
    assert Kpoints.from_str(written(static, "KPOINTS")).kpts == [(18, 18, 1)]
    moved = process.outputs.structure.get_ase().positions[:, 2] - slab.positions[:, 2]
    np.testing.assert_allclose(moved, np.array([0, 0, -0.001, -0.001]) * slab.cell[2, 2], atol=1e-5)
    assert static.inputs.structure == process.outputs.structure
    assert from_node(process.outputs.dos).miller == (1, 1, 1)
    for job in relax, static:
        assert job.get_option("max_wallclock_seconds") == 600
        assert "# my module" in written(job, "_aiidasubmit.sh")


@pytest.mark.slow
def test_a_slab_that_cannot_be_recognised_takes_the_given_miller_index(vasp_code):
    process = launch(vasp_code, hcp0001("Co", (1, 1, 4), vacuum=7.5), miller=[0, 0, 1])
    assert from_node(process.outputs.dos).miller == (0, 0, 1)


@pytest.mark.slow
def test_a_relaxation_is_repeated_until_the_volume_settles(make_vasp_code):
    process = launch(make_vasp_code("compressed"), bulk("Ni", a=3.5), relax=True)

    # 10.72 A^3 grow by 6.1% twice, pass the replay's 12 A^3, and then change by 0.6%.
    assert [job.inputs.parameters["nsw"] for job in calculations_of(process)] == [100, 100, 100, 0]
    assert process.outputs.structure.get_cell_volume() == pytest.approx(3.5**3 / 4 * 1.02**6 * 1.002**3)


@pytest.mark.slow
def test_a_cell_may_shrink_far_if_its_cutoff_is_known_to_suffice(make_vasp_code):
    atoms = bulk("FeAl", "cesiumchloride", a=3.05)
    process = launch(make_vasp_code("contracting"), atoms, relax=True)
    assert process.outputs.structure.get_cell_volume() == pytest.approx((3.05 * 0.94 * 1.002) ** 3)


@pytest.mark.slow
def test_a_relaxation_is_not_repeated_after_a_later_failure(make_vasp_code):
    failed = launch(make_vasp_code("static_crash"), bulk("Pd"), relax=True)
    again = launch(make_vasp_code(), bulk("Pd"), relax=True, incar={"algo": "Fast"}, kpoints_spacing=0.2)

    assert failed.exit_status == 402
    assert [job.inputs.parameters["nsw"] for job in calculations_of(again)] == [0]
    assert again.outputs.structure == calculations_of(failed)[0].outputs.structure


@pytest.mark.slow
def test_a_relaxation_with_two_kinds_of_one_element_restarts(make_vasp_code):
    iron = bulk("Fe", cubic=True)
    iron.set_tags([1, 2])
    process = launch(make_vasp_code("out_of_time"), iron, relax=True, moments={"Fe1": 3, "Fe2": -3})

    assert process.is_finished_ok, process.exit_message
    jobs = calculations_of(process)
    assert [job.inputs.parameters["nsw"] for job in jobs] == [100, 100, 0]
    assert all(Incar.from_str(written(job, "INCAR"))["MAGMOM"] == [3, -3] for job in jobs)


@pytest.mark.slow
def test_an_inconsistent_bravais_lattice_is_cured_by_symprec_and_then_isym(make_vasp_code):
    process = launch(make_vasp_code("bravais"), bulk("Au"))

    assert process.is_finished_ok, process.exit_message
    tried = [tuple(map(job.inputs.parameters.get, ("symprec", "isym"))) for job in calculations_of(process)]
    assert tried == [(None, None), (1e-4, None), (1e-4, 0)]


def test_symmetry_tags_keep_finished_runs_reusable():
    usual, cured = (VaspDosWorkChain.get_settings("fast", {"incar": x}) for x in ({}, {"symprec": 1e-4, "isym": 0}))
    assert VaspDosWorkChain.differences(usual, cured, ["Cu"]) == []


def boxed(*lines):
    """The layout of VASP 6's fatal errors."""
    letters = ["EEEEEEE  RRRRRR   RRRRRR   OOOOOOO  RRRRRR      ###     ###     ###"] * 2
    rows = ["", *letters, "", *lines, "", "  ---->  I REFUSE TO CONTINUE WITH THIS SICK JOB ... BYE!!! <----", ""]
    return "".join([f" {'-' * 77}\n", *(f"|     {row:72}|\n" for row in rows), f" {'-' * 77}\n"])


SRUN = "srun: error: node12: tasks 0-47: Exited with exit code 1\nsrun: Terminating StepId=7.0\n"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            boxed("ZBRENT: fatal error in bracketing", "please rerun") + SRUN,
            "ZBRENT: fatal error in bracketing please rerun",
        ),
        (boxed("No initial positions read in") * 48 + "STOP 1\n" * 900 + SRUN, "No initial positions read in"),
        (" WARNING: an error that was outlived\n" + boxed("One.", "", "Two."), "One. Two."),
        (" Error EDDDAV: Call to ZHEGV failed.\n" + SRUN * 48, "Error EDDDAV: Call to ZHEGV failed."),
        (
            "DAV: 1\nslurmstepd: error: CANCELLED DUE TO TIME LIMIT\n" + SRUN,
            "slurmstepd: error: CANCELLED DUE TO TIME LIMIT",
        ),
        ("DAV: 1\nsrun: error: node12: task 3: Out Of Memory\n", "srun: error: node12: task 3: Out Of Memory"),
        ("DAV: 1\n", ""),
        (" Error EDDDAV: ZHEGV failed\n\n=====\n=   KILLED BY SIGNAL: 9 (Killed)\n", "Error EDDDAV: ZHEGV failed"),
        (" ZBRENT: fatal error\n\nslurmstepd: error: STEP 7.0 CANCELLED\n" + SRUN, "ZBRENT: fatal error"),
        ("forrtl: severe (174): SIGSEGV\n" + "vasp 0000 Unknown\n" * 300 + SRUN, "forrtl: severe (174): SIGSEGV"),
        (
            " LAPACK: Routine ZPOTRF failed!\nMPI_ABORT was invoked\nwith errorcode 1.\n",
            "LAPACK: Routine ZPOTRF failed!",
        ),
        ("|  (_)  |\n|   |\n|  internal error in: a.F |\n|  If you are not a developer |\n", "internal error in: a.F"),
        (" WARNING: small aliasing (wrap around) errors must be expected\nDAV: 1\n", ""),
        ("DAV: 1\n[pc:7] 1 more process has sent help message help.txt / cma-permission-denied\n", ""),
    ],
    ids=lambda text: " ".join(re.findall("[A-Za-z]+", text)[-3:]),
)
def test_the_codes_own_error_is_quoted_before_the_launchers(log, cause):
    assert error_line(log, "") == cause


@pytest.mark.slow
def test_a_fermi_level_missed_in_an_early_iteration_does_no_harm(make_vasp_code):
    process = launch(make_vasp_code("early_dentet"), bulk("Cu"))
    assert "dentet" in [item["name"] for item in calculations_of(process)[0].outputs.misc["notifications"]]
    assert process.is_finished_ok


@pytest.mark.slow
def test_bands_that_fall_short_of_the_window_are_added(make_vasp_code):
    process = launch(make_vasp_code("few_bands"), alloy())

    first, second = (job.inputs.parameters["nbands"] for job in calculations_of(process))
    assert first < 36 <= second
    assert process.outputs.dos.creator.inputs.parameters["nbands"] == second


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "incar"), [(None, {"lorbit": 10}), ("f_orbitals", {})])
def test_projections_that_aiida_vasp_cannot_parse_still_give_a_dos_and_energy(make_vasp_code, fault, incar):
    process = launch(make_vasp_code(fault), bulk("Cu"), incar=incar)

    assert "total_energies" not in calculations_of(process)[0].outputs.misc
    assert from_node(process.outputs.dos).band_centre == pytest.approx(-2.5, abs=0.01)
    assert process.outputs.energy.value == pytest.approx(-4.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "relax", "status", "cause"),
    [
        ("crash", True, 401, "this replay was told to crash"),
        ("crash", False, 402, "this replay was told to crash"),
        ("unconverged", False, 402, "electronic structure is not converged"),
        ("expanding", True, 403, "volume still changed by 6%"),
        ("collapsing", True, 406, "cell shrank by 20%"),
        ("no_bands", False, 404, "E_F + 2.0 eV"),
        ("late_dentet", False, 405, "found no Fermi level"),
        ("truncated", False, 405, "truncated"),
        ("wrong_elements", False, 405, "not of the Cu that went in, but of Ag"),
        ("wrong_elements", True, 405, "relaxation of Cu returned Ag"),
        ("wrong_cell", False, 405, "another size or shape"),
    ],
)
def test_a_failed_run_names_its_cause(make_vasp_code, fault, relax, status, cause):
    process = launch(make_vasp_code(fault), bulk("Cu"), relax)

    assert process.exit_status == status
    assert cause in process.exit_message
    assert "\n" not in process.exit_message
    assert not list(process.outputs)
    assert not calculations_of(process)[-1].outputs.remote_folder.is_empty


@pytest.mark.slow
def test_real_output_of_an_iron_nickel_cell(make_vasp_code, shared):
    folder = shared / "data/feni-vasp/bulk/x0.25_sqs16"
    atoms = read(folder / "CONTCAR")
    process = launch(make_vasp_code(folder=folder), atoms, window=[-9, 1])

    assert process.is_finished_ok, process.exit_message
    dos = from_node(process.outputs.dos)
    assert dos.site_values.shape == (16, 2, 301)
    assert dos.settings["fermi_energy"] == pytest.approx(8.42296802)
    assert process.outputs.energy.value == pytest.approx(-99.26299334)  # OUTCAR's; VASP 5.4.4 writes 0 in the XML
    assert 1.0 < dos.moment < 1.3  # Slater-Pauling: 0.25 x 2.9 + 0.75 x 0.6
