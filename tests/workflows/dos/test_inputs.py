"""What the builders write for VASP, and what they refuse before anything is submitted."""

import pytest
from aiida import orm
from aiida.engine import run
from ase import Atoms
from ase.build import bulk, fcc111
from pymatgen.io.vasp import Incar, Kpoints

from aiida_dospl import InputError
from aiida_dospl.nodes import structure_node
from aiida_dospl.structures.cell import Cell
from aiida_dospl.workflows.dos import engine_for
from aiida_dospl.workflows.dos.vasp import VaspDosWorkChain
from tests.fixtures.commands import count_nodes

PROTOCOLS = ("fast", "balanced", "stringent", "paper")
COPPER, SLAB = bulk("Cu", a=3.6), fcc111("Pt", (2, 2, 4), a=3.92, vacuum=7.5, periodic=True)


@pytest.fixture
def build(vasp_code):
    def build(atoms=COPPER, protocol="balanced", options=None, **overrides):
        structure = orm.StructureData(ase=atoms)
        return VaspDosWorkChain.get_builder_from_protocol(vasp_code, structure, protocol, overrides, options)

    return build


@pytest.fixture
def inputs(build):
    """The INCAR of each step, with the mesh of its KPOINTS as ``MESH``."""

    def inputs(*arguments, **overrides):
        files = VaspDosWorkChain.preview(build(*arguments, **overrides))
        return {
            step: {**Incar.from_str(files[f"{step}/INCAR"]), "MESH": Kpoints.from_str(files[f"{step}/KPOINTS"]).kpts[0]}
            for step in {name.split("/")[0] for name in files}
        }

    return inputs


@pytest.mark.filterwarnings("error::pymatgen.io.vasp.inputs.BadIncarWarning")
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_names_its_functional_and_writes_known_tags(inputs, protocol):
    for tags in inputs(SLAB, protocol, spin=True).values():
        assert tags["GGA"].upper() == ("RP" if protocol == "paper" else "PE")
        Incar({tag: value for tag, value in tags.items() if tag != "MESH"}).check_params()
    settings = VaspDosWorkChain.get_settings(protocol, {"moments": {"Pd": 0.5}}, relax=False)
    assert all(VaspDosWorkChain.get_settings(other, settings) == settings for other in PROTOCOLS)


def test_a_bulk_cell_relaxes_with_smearing_and_ends_with_tetrahedra(inputs):
    steps = inputs()
    assert {"ISIF": 3, "IBRION": 2, "ISMEAR": 1, "EDIFFG": -0.03, "MESH": (16,) * 3}.items() <= steps["relax"].items()
    static = steps["static"]
    assert {"NSW": 0, "ISMEAR": -5, "LORBIT": 11, "ISPIN": 1, "MESH": (21,) * 3}.items() <= static.items()
    assert (static["EMAX"] - static["EMIN"]) / (static["NEDOS"] - 1) == pytest.approx(0.01)
    assert static["EMIN"] < -5 - 10 and static["EMAX"] > 11 + 5  # Fermi levels of a slab and of a dense bulk metal
    assert "LDIPOL" not in static and "MAGMOM" not in static


def test_the_paper_protocol_is_appendix_b(inputs):
    bulk_cell, slab = inputs(bulk("Cu", cubic=True) * 2, "paper"), inputs(SLAB, "paper")
    assert {"ENCUT": 520, "ISPIN": 2, "MESH": (8, 8, 8)}.items() <= bulk_cell["static"].items()
    assert {"EDIFFG": -0.05, "ISIF": 2, "MESH": (4, 4, 1)}.items() <= slab["relax"].items()
    assert inputs(COPPER, "paper", kpoints_spacing=0.2)["static"]["MESH"] == (16, 16, 16)


def test_a_slab_has_a_dipole_correction_at_its_centre(inputs):
    slab = SLAB.copy()
    slab.translate([0, 0, 0.4 * slab.cell[2, 2]])
    slab.wrap()
    for tags in inputs(slab).values():
        assert (tags["LDIPOL"], tags["IDIPOL"], tags["DIPOL"]) == (True, 3, [0.5, 0.5, 0.9])
    assert "LDIPOL" not in inputs(slab, dipole=False)["static"]


def test_a_particle_has_one_kpoint_and_gaussian_smearing(inputs):
    steps = inputs(Atoms("Pt2", [(0, 0, 0), (0, 0, 2.4)], cell=[12, 12, 14], pbc=True), "paper")
    assert [(tags["MESH"], tags["ISMEAR"]) for tags in steps.values()] == [((1, 1, 1), 0)] * 2
    assert steps["relax"]["ISIF"] == 2


def test_kinds_can_start_antiparallel(inputs):
    iron = bulk("Fe", cubic=True)
    iron.set_tags([1, 2])
    assert inputs(iron, moments={"Fe2": -3})["static"]["MAGMOM"] == [3, -3]
    iron.set_tags([2, 1])
    assert inputs(iron, moments={"Fe1": -3, "Fe2": 2})["static"]["MAGMOM"] == [2, -3]
    assert inputs(iron, spin=False)["static"]["ISPIN"] == 1


def test_bands_hold_the_semicore_electrons_too(inputs):
    nickel = bulk("Ni", cubic=True)
    plain, semicore = (inputs(nickel, potentials={"Ni": name})["static"]["NBANDS"] for name in ("Ni", "Ni_pv"))
    assert plain >= 4 * (5 + 2)
    assert semicore == plain + 4 * 3


@pytest.mark.parametrize(
    ("atoms", "ranks", "incar", "expected"),
    [
        (COPPER, 48, {}, (12, 1)),
        (bulk("Cu", cubic=True) * 2, 48, {}, (1, 6)),
        (bulk("Cu", cubic=True) * 2, 128, {}, (4, 4)),
        (SLAB, 48, {}, (3, 4)),
        (COPPER, 8, {}, (None, None)),
        (COPPER, 48, {"npar": 4}, (None, None)),
    ],
)
def test_many_ranks_share_out_the_kpoints(vasp_code, aiida_code_installed, atoms, ranks, incar, expected):
    code = aiida_code_installed(default_calc_job_plugin="vasp.vasp", with_mpi=True)
    options = {"resources": {"num_machines": 1, "num_mpiprocs_per_machine": ranks}}
    structure = orm.StructureData(ase=atoms)
    builder = VaspDosWorkChain.get_builder_from_protocol(code, structure, "balanced", {"incar": incar}, options, False)
    tags = Incar.from_str(VaspDosWorkChain.preview(builder)["static/INCAR"])
    assert (tags.get("KPAR"), tags.get("NCORE")) == expected


def test_only_some_settings_decide_a_result():
    def decisive(elements=None, **overrides):
        return VaspDosWorkChain.decisive(VaspDosWorkChain.get_settings(overrides=overrides), elements)

    assert decisive(incar={"NCORE": 4, "algo": "Fast", "nelm": 400}, bands_factor=2) == decisive()
    for nickel in {"potentials": {"Ni": "Ni_pv"}}, {"moments": {"Ni2": -1}}:
        assert decisive(["Cu"], **nickel) == decisive(["Cu"])
        assert decisive(["Cu", "Ni"], **nickel) != decisive(["Cu", "Ni"])
        assert decisive(**nickel) != decisive()
    assert decisive(cutoff=600) != decisive() != decisive(incar={"ivdw": 12})


def test_overrides_take_effect_in_the_steps_that_read_them(inputs):
    steps = inputs(functional="pbesol", cutoff=600, incar={"NCORE": 4, "nsw": 20, "LORBIT": 10})
    assert {"GGA": "Ps", "ENCUT": 600, "NCORE": 4, "NSW": 20}.items() <= steps["relax"].items()
    assert {"GGA": "Ps", "ENCUT": 600, "NCORE": 4, "NSW": 0, "LORBIT": 10}.items() <= steps["static"].items()
    assert set(inputs(relax=False)) == {"static"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"protocol": "precise"}, "choose from fast, balanced"),
        ({"cutof": 500}, "use cutoff"),
        ({"density_cutoff": 5000}, "not a DFT setting"),
        ({"cutoff": 40}, "cutoff = 40 is not allowed"),
        ({"cutoff": float("nan")}, "cutoff = nan is not allowed"),
        ({"functional": "B3LYP"}, "must be 'PBE', 'RPBE' or 'PBEsol'"),
        ({"moments": {"Nx": 1}}, "'Nx' is not an element"),
        ({"kpoints": [2, 2, 2]}, "too few for tetrahedra"),
        ({"kpoints": [8, 8]}, "kpoints = .* is not allowed"),
        ({"atoms": SLAB, "slab_kpoints": [4, 4, 4]}, "end it with 1"),
        ({"atoms": SLAB, "kpoints": [6, 6, 1]}, "does not apply to a slab cell: give `slab_kpoints`"),
        ({"atoms": SLAB, "protocol": "paper", "kpoints": [6, 6, 1]}, "does not apply to a slab"),
        ({"slab_kpoints": [6, 6, 1]}, "does not apply to a bulk cell"),
        ({"atoms": COPPER * (1, 1, 2) + COPPER}, "are 0.00 A apart"),
        ({"atoms": SLAB, "incar": {"isif": 3}}, "close the vacuum"),
        ({"atoms": bulk("Li"), "protocol": "fast"}, "too low to relax a cell with Li.* `cutoff` to 649"),
        ({"potentials": {"Cu1": "Cu_pv"}}, "'Cu1' is not an element"),
        ({"incar": {"nsw": 0}}, "nothing relaxes"),
        ({"incar": {"metagga": "scan"}}, "not supported"),
        ({"options": "short"}, "no mapping"),
        ({"incar": {"ENCUT": 600}}, "ENCUT follows from the setting `cutoff`"),
        ({"incar": {"magmom": [1]}}, "`moments`"),
        ({"incar": {"ncores": 4}}, "NCORES is unknown"),
        ({"incar": {"lorbit": 0}}, "no projected DOS"),
        ({"incar": {"ldau": True}}, "not supported"),
        ({"incar": {"nsw": 5}, "relax": False}, "no effect without a relaxation"),
        ({"incar": {"system": "mine\nENCUT = 1"}}, "incar = .* is not allowed"),
        ({"family": "PBE.64"}, "uploadfamily --path POTPAW_FOLDER --name PBE.64.* or set `family` to PBE.54"),
        ({"atoms": bulk("Rh")}, "no potential Rh_pv for Rh: add it with `aiida-vasp"),
        ({"atoms": bulk("Ni"), "potentials": {"Ni": "Cu"}}, "set `potentials` of Ni to Ni or Ni_pv"),
        ({"options": {"queue": "short"}}, "use queue_name"),
        ({"options": {"max_wallclock_seconds": "1h"}}, "max_wallclock_seconds cannot be '1h'"),
        ({"options": {"resources": {"num_nodes": 2}}}, "resources .* do not suit"),
        ({"options": {"withmpi": True}}, "contradicts"),
    ],
)
def test_what_would_not_work_is_refused_in_one_line(build, arguments, message):
    nodes = count_nodes()
    with pytest.raises(InputError, match=message) as refusal:
        build(**arguments)
    assert "\n" not in str(refusal.value)
    assert count_nodes() == nodes


def test_a_builder_that_was_changed_by_hand_is_checked_at_launch(build):
    builder = build()
    builder.structure = orm.StructureData(ase=bulk("Rh"))
    with pytest.raises(ValueError, match="no potential Rh_pv"):
        run(builder)


def test_the_engine_follows_from_the_code(vasp_code, aiida_code_installed):
    assert engine_for(vasp_code.full_label) is VaspDosWorkChain
    with pytest.raises(InputError, match="verdi code create"):
        engine_for("absent@nowhere")
    with pytest.raises(InputError, match=r"set up for core\.arithmetic\.add"):
        engine_for(aiida_code_installed(default_calc_job_plugin="core.arithmetic.add"))


def test_a_code_that_cannot_start_is_refused(aiida_code_installed, aiida_computer_local, tmp_path):
    structure = orm.StructureData(ase=COPPER)
    missing = aiida_code_installed(default_calc_job_plugin="vasp.vasp", filepath_executable=str(tmp_path / "vasp_std"))
    with pytest.raises(InputError, match="vasp_std, which is no program"):
        VaspDosWorkChain.get_builder_from_protocol(missing, structure)
    computer = aiida_computer_local(label="unconfigured", configure=False)
    unreachable = aiida_code_installed(default_calc_job_plugin="vasp.vasp", computer=computer)
    with pytest.raises(InputError, match=r"verdi computer configure core\.local unconfigured"):
        VaspDosWorkChain.get_builder_from_protocol(unreachable, structure)


def test_an_antiferromagnet_is_not_computed_as_a_ferromagnet(vasp_code):
    iron = bulk("Fe", cubic=True)
    iron.set_initial_magnetic_moments([2, -2])
    engine = engine_for(vasp_code)
    builder = engine.get_builder_from_protocol(vasp_code, structure_node(Cell.of(iron)))
    assert Incar.from_str(engine.preview(builder)["static/INCAR"])["MAGMOM"] == [3, -3]
