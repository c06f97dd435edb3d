"""What every DFT run is told: the settings, the protocols that fill them, and the code with its scheduler options."""

import os
from collections.abc import Mapping
from functools import partial
from importlib.resources import files
from typing import Annotated, Any, ClassVar, Literal

import yaml
from aiida import orm
from aiida.common.exceptions import MultipleObjectsError, NotExistent
from aiida.engine import CalcJob
from pydantic import AfterValidator, BeforeValidator, Field

from aiida_dospl.errors import InputError
from aiida_dospl.model.settings import Choices, suggestion
from aiida_dospl.structures.composition import element_symbol

PROTOCOLS = yaml.safe_load(files(__package__).joinpath("protocols.yaml").read_text())
KEYWORDS = yaml.safe_load(files(__package__).joinpath("keywords.yaml").read_text())
CREATE_CODE = "`verdi code create core.code.installed --computer {computer} --default-calc-job-plugin {plugin}`"
_SPELT = BeforeValidator(lambda name: str(name).strip().upper().replace("SOL", "sol"))
_OWN_OPTIONS = ("input_filename", "output_filename", "parser_name")  # they differ from job to job

element_of = partial(element_symbol, labelled=True)
Kind = Annotated[str, AfterValidator(lambda name: element_of(name) and name.capitalize())]
"""A name for some atoms of one element, as ``Fe``, ``Fe1`` or ``Fe_up``."""
Divisions = Annotated[int, Field(ge=1, le=200)]
_Scalar = bool | int | float | Annotated[str, Field(pattern=r"^[^\n\r;'\"]*$")]
Keywords = dict[Annotated[str, AfterValidator(str.lower)], _Scalar | list[_Scalar]]
"""For a code's input file. Text cannot end its line or its quotes, and so cannot set another keyword."""


class DftSettings(Choices):
    """What every DFT code is told. Energies are in eV, lengths in A, and k-point spacings include 2 pi."""

    _noun = "DFT setting"
    engine: ClassVar[str]  # the code's name in protocols.yaml, keywords.yaml and the settings of a DOS

    functional: Annotated[Literal["PBE", "RPBE", "PBEsol"], _SPELT]
    family: str
    cutoff: float = Field(ge=150, le=5000)
    kpoints_spacing: float = Field(ge=0.02, le=2)
    scf_kpoints_spacing: float = Field(ge=0.02, le=2)
    kpoints: tuple[Divisions, Divisions, Divisions] | None
    slab_kpoints: tuple[Divisions, Divisions, Divisions] | None
    smearing: Literal["tetrahedron", "gaussian"]
    smearing_width: float = Field(ge=0.01, le=1)
    window: tuple[Annotated[float, Field(ge=-100, lt=0)], Annotated[float, Field(gt=0, le=30)]]
    energy_step: float = Field(ge=0.001, le=0.1)
    bands_factor: float = Field(gt=0, le=10)
    energy_tolerance: float = Field(gt=0, le=1e-2)
    spin: bool | Literal["auto"]
    moments: dict[Kind, Annotated[float, Field(ge=-15, le=15)]]
    relax: bool
    force_tolerance: float = Field(gt=0, le=1)
    fixed_fraction: float = Field(ge=0, lt=1)
    dipole: bool

    def check_keyword(self, keyword: str, described: str) -> None:
        """Refuse a keyword of the code's own that a setting decides, or that the work chain cannot serve."""
        if setting := KEYWORDS[self.engine]["decided_by"].get(keyword):
            raise ValueError(f"{described} follows from the setting `{setting}`: give that instead")
        if keyword in KEYWORDS[self.engine]["unsupported"]:
            raise ValueError(f"{described} is not supported here: run such a calculation yourself, and adopt it")


def load_code(code: orm.AbstractCode | str) -> Any:
    """A code's node, from itself or its label, pk or UUID."""
    try:
        return code if isinstance(code, orm.AbstractCode) else orm.load_code(str(code))
    except MultipleObjectsError:
        raise InputError(f"Several codes are named {code!r}: give a pk from `verdi code list`.") from None
    except (NotExistent, ValueError):
        create = CREATE_CODE.format(computer="COMPUTER", plugin="vasp.vasp") + " (or quantumespresso.pw)"
        raise InputError(f"There is no code {code!r}: see `verdi code list`, or set one up with {create}.") from None


def check_code(code: Any, plugin: str) -> None:
    """Refuse a code of another plugin, or one that cannot start. No connection is opened."""
    computer = code.computer
    create = CREATE_CODE.format(computer=computer.label if computer else "COMPUTER", plugin=plugin)
    if computer is None or code.default_calc_job_plugin != plugin:
        raise InputError(f"{code.label} is not an installed {plugin} code: set one up with {create}.")
    if not computer.is_configured:
        configure = f"`verdi computer configure {computer.transport_type} {computer.label}`"
        raise InputError(f"The computer {computer.label} is not configured: run {configure}.")
    is_local = type(code) is orm.InstalledCode and computer.transport_type == "core.local"
    if is_local and (path := code.filepath_executable).is_absolute() and not os.access(path, os.X_OK):
        raise InputError(f"The code {code.full_label} runs {path}, which is no program: replace it with {create}.")


def job_options(code: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked scheduler options; by default one machine for 12 hours, with MPI unless the code is without."""
    if not isinstance(options, Mapping):
        raise InputError(f"The options {options!r} are no mapping: give them as {{'queue_name': 'short'}}.")
    defaults = {"resources": {"num_machines": 1}, "max_wallclock_seconds": 12 * 3600}
    options = {**defaults, "withmpi": code.with_mpi is not False, **options}
    ports: Any = CalcJob.spec().inputs["metadata"]["options"]  # type: ignore[index]
    names = [name for name in ports if name not in _OWN_OPTIONS]
    for name, value in options.items():
        if name not in names:
            raise InputError(f"{name!r} is not a scheduler option: {suggestion(name, names)}.")
        if error := ports[name].validate(value):
            raise InputError(f"The scheduler option {name} cannot be {value!r}: {error.message}.")
    if code.with_mpi not in (None, options["withmpi"]):
        raise InputError(f"The option withmpi contradicts the set-up of the code {code.full_label}: leave it out.")
    count_ranks(code.computer, options["resources"])
    return options


def count_ranks(computer: orm.Computer, resources: Mapping[str, Any]) -> int:
    """The MPI ranks that these resources come to on a computer; they are refused if its scheduler takes others."""
    scheduler, filled = computer.get_scheduler(), dict(resources)
    try:
        scheduler.preprocess_resources(filled, computer.get_default_mpiprocs_per_machine())
        return scheduler.create_job_resource(**filled).get_tot_num_mpiprocs()
    except (TypeError, ValueError) as error:
        raise InputError(f"The resources {resources} do not suit {computer.label}: {str(error).rstrip('.')}.") from None
