"""The DOS from Quantum ESPRESSO, through aiida-quantumespresso. That plugin is optional, so it is loaded on use."""

import re
from functools import cached_property
from importlib.util import find_spec
from typing import Annotated, Any, Self

from aiida import orm
from aiida.common.exceptions import InputValidationError
from aiida.engine import ProcessBuilder, ToContext, while_
from aiida.plugins import CalculationFactory, GroupFactory, WorkflowFactory
from pydantic import AfterValidator, model_validator

from aiida_dospl.calculations.recording import step
from aiida_dospl.errors import InputError
from aiida_dospl.readers.qe import BOHR, RYDBERG, qe_settings
from aiida_dospl.workflows.dos import DosWorkChain
from aiida_dospl.workflows.dos.inputs import MARGIN, InputSet, slab_centre
from aiida_dospl.workflows.dos.settings import CREATE_CODE, DftSettings, Keywords, check_code, count_ranks

_PW, _PROJWFC = "quantumespresso.pw", "quantumespresso.projwfc"
_KBAR_PER_FORCE = 40.0  # the tolerance of the pressure, in kbar, for each eV/A of that of the forces
_PULAY_STRESS_LEFT = 501  # the exit status of a cell that converged, and then showed stress in its own plane waves
_DIPOLE_RAMP = 1.0  # A of vacuum over which the correcting potential drops back


class QeSettings(DftSettings):
    """``density_cutoff`` is in eV like ``cutoff``; ``parameters`` holds further keywords of pw.x, in its own units."""

    engine = "qe"
    density_cutoff: float
    parameters: dict[Annotated[str, AfterValidator(str.upper)], Keywords]

    @model_validator(mode="after")
    def _keywords_take_effect(self) -> Self:
        if self.density_cutoff < 4 * self.cutoff:
            raise ValueError(f"A cutoff of {self.cutoff:g} eV needs a `density_cutoff` of at least {4 * self.cutoff:g}")
        namelists = ["CONTROL", "SYSTEM", "ELECTRONS"] + (["IONS", "CELL"] if self.relax else [])
        for namelist, keywords in self.parameters.items():
            if namelist not in namelists:
                raise ValueError(f"No step reads the namelist {namelist}: choose from {', '.join(namelists)}")
            for keyword in keywords:
                self.check_keyword(keyword.split("(")[0], f"The keyword {keyword}")
        return self


class QeInputs(InputSet):
    """The inputs of pw.x for the steps ``relax``, ``scf`` and ``nscf``, and those of projwfc.x."""

    code_plugin = _PW
    settings_class = QeSettings
    steps = ("scf", "nscf", "projwfc")
    least_cutoff = 0.7  # At 0.44, the stress in Fe is wrong by 650 kbar; at 0.72, by 22.

    def builder(self, step: str, more_bands: float = 1.0, parent: Any = None) -> ProcessBuilder:
        if step == "projwfc":
            return self._projwfc(parent)
        pseudos = {kind.name: self.pseudos[kind.symbol] for kind in self.structure.kinds}
        builder: Any = WorkflowFactory(f"{_PW}.base").get_builder()  # type: ignore[union-attr]
        builder.pw.update(code=self.code, structure=self.structure, pseudos=pseudos)
        builder.pw.parameters = orm.Dict(self.namelists(step, more_bands))
        builder.pw.metadata.options = self.options
        builder.kpoints = self.kpoints(for_dos=step == "nscf")
        if step == "relax" and any(self.fixed):
            builder.pw.settings = orm.Dict({"FIXED_COORDS": [[fixed] * 3 for fixed in self.fixed]})
        if parent:
            builder.pw.parent_folder = parent.outputs.remote_folder
        return builder

    def namelists(self, step: str, more_bands: float = 1.0) -> dict[str, Any]:
        """The keywords of pw.x for one step, in its units of Rydberg and Bohr."""
        settings, atoms = self.settings, len(self.cell)
        valence = {element: pseudo.z_valence for element, pseudo in self.pseudos.items()}
        control: dict[str, Any] = {"calculation": step}
        system = {"input_dft": settings.functional, "ecutwfc": round(settings.cutoff / RYDBERG, 3)}
        system.update(ecutrho=round(settings.density_cutoff / RYDBERG, 3))
        electrons: dict[str, Any] = {"mixing_beta": 0.4, "mixing_mode": "plain" if self.is_bulk else "local-TF"}
        threshold = settings.energy_tolerance * atoms / RYDBERG / 10  # for an estimate of the error, not for a change
        electrons.update(electron_maxstep=150, conv_thr=float(f"{threshold:.3g}"))
        namelists = {"CONTROL": control, "SYSTEM": system, "ELECTRONS": electrons}
        if step == "nscf" and self.has_tetrahedra:
            system.update(occupations="tetrahedra_opt")
        else:
            system.update(occupations="smearing", degauss=round(settings.smearing_width / RYDBERG, 6))
            system.update(smearing="gaussian" if step == "nscf" else "cold")
        if moments := self.moments():
            sites = zip(self.structure.get_site_kindnames(), self.cell.symbols, moments, strict=True)
            shares = {kind: round(max(-1, min(1, moment / valence[element])), 4) for kind, element, moment in sites}
            system.update(nspin=2, starting_magnetization=shares)
        if self.has_dipole:
            ramp = _DIPOLE_RAMP / float(self.cell.heights[self.axis])
            start = min(max((slab_centre(self.cell) + 0.5 - ramp / 2) % 1, 1e-4), 1 - 1e-4)
            control.update(tefield=True, dipfield=True)
            system.update(edir=self.axis + 1, eamp=0.0, emaxpos=round(start, 4), eopreg=round(ramp, 4))
        if step == "relax":
            control.update(nstep=100, etot_conv_thr=round(1e-4 * atoms, 6))
            control.update(forc_conv_thr=float(f"{settings.force_tolerance * BOHR / RYDBERG:.3g}"))
            namelists.update(IONS={})
        if step == "relax" and any(self.fixed):
            system.update(nosym=True)  # Fixed layers break the symmetry between a slab's two sides at the first move.
        if step == "relax" and self.is_bulk:
            control.update(calculation="vc-relax")
            namelists.update(CELL={"press_conv_thr": round(_KBAR_PER_FORCE * settings.force_tolerance, 3)})
        if step == "nscf":
            system.update(nbnd=self.count_bands(valence, more_bands))
            electrons.update(diago_full_acc=True)
        return {name: keywords | settings.parameters.get(name, {}) for name, keywords in namelists.items()}

    def _projwfc(self, nscf: Any) -> ProcessBuilder:
        """projwfc.x takes its tetrahedra or smearing from the NSCF run, which a preview does not have yet."""
        builder: Any = CalculationFactory(_PROJWFC).get_builder()  # type: ignore[union-attr]
        code = self.ports.get("projwfc_code")
        options = self.options | ({"withmpi": code.with_mpi} if code and code.with_mpi is not None else {})
        if code:
            check_code(code, _PROJWFC)
            if code.computer.pk != self.code.computer.pk:
                raise InputError(f"{code.full_label} cannot read the files of pw.x: give a code on the same computer.")
            builder.code = code
            builder.metadata.options = options
        namelist = {"deltae": self.settings.energy_step}
        settings: dict[str, Any] = {"PARENT_FOLDER_SYMLINK": True}  # The wavefunctions can be many GB.
        if nscf:
            found = nscf.outputs.output_parameters
            fermi, (low, high) = found["fermi_energy"], self.settings.window
            ranks = count_ranks(self.code.computer, options["resources"]) if options["withmpi"] else 1
            settings["CMDLINE"] = parallel_flags(ranks, found["number_of_k_points"], found["smooth_fft_grid"][2])
            namelist.update(emin=round(fermi + low - MARGIN, 3), emax=round(fermi + high + MARGIN, 3))
            builder.parent_folder = nscf.outputs.remote_folder
        builder.update(parameters=orm.Dict({"PROJWFC": namelist}), settings=orm.Dict(settings))
        return builder

    @cached_property
    def family(self) -> Any:
        """The group of pseudopotentials."""
        label, query = self.settings.family, orm.QueryBuilder().append(GroupFactory("pseudo.family"))
        if label in (families := {family.label: family for family in query.all(flat=True)}):
            return families[label]
        sssp = re.fullmatch(r"SSSP/(.+)/(.+)/(.+)", label)
        source = "sssp -v {} -x {} -p {}".format(*sssp.groups()) if sssp else f"family FOLDER {label} -P pseudo.upf"
        others = f", or set `family` to {' or '.join(sorted(families))}" if families else ""
        raise InputError(f"No pseudopotentials are named {label}: run `aiida-pseudo install {source}`{others}.")

    @cached_property
    def pseudos(self) -> dict[str, Any]:
        """Each element's pseudopotential."""
        pseudos = {element: self.family.pseudos.get(element) for element in self.cell.counts}
        for element, pseudo in pseudos.items():
            if not hasattr(pseudo, "z_valence"):
                install = "`aiida-pseudo install family FOLDER LABEL -P pseudo.upf`"
                raise InputError(f"{self.family.label} has no UPF file for {element}: run {install}, and set `family`.")
            if re.search(r'number_of_wfc="\s*0"|\s0\s+\d+\s+Number of Wavefunctions', pseudo.get_content()):
                raise InputError(f"{pseudo.filename} has no atomic wavefunctions to project on: set another `family`.")
        return pseudos

    def files(self, step: str) -> dict[str, str]:
        builder: Any = self.builder(step)
        if step == "projwfc":
            return {"aiida.in": builder.process_class.generate_input_file(builder.parameters.get_dict())}
        pw, write = builder.pw, CalculationFactory(_PW)._generate_pwcp_inputdata  # type: ignore[union-attr]
        try:
            settings = pw.settings.get_dict() if "settings" in pw else {}
            return {"aiida.in": write(pw.parameters, settings, pw.pseudos, pw.structure, builder.kpoints)[0]}
        except (InputValidationError, ValueError) as error:
            raise InputError(f"The `parameters` cannot be written: {error}") from error

    def summary(self) -> dict[str, Any]:
        names = {element: pseudo.filename for element, pseudo in self.pseudos.items()}
        return qe_settings(self.namelists("nscf"), names, self.mesh(for_dos=True))

    def recommended_cutoffs(self) -> dict[str, dict[str, float]]:
        if not hasattr(self.family, "get_recommended_cutoffs") or not self.family.get_cutoff_stringencies():
            return {}
        pairs = {element: self.family.get_recommended_cutoffs(elements=element, unit="eV") for element in self.pseudos}
        return {element: {"cutoff": waves, "density_cutoff": density} for element, (waves, density) in pairs.items()}


def parallel_flags(ranks: int, kpoints: int, planes: int) -> list[str]:
    """The fewest pools that leave each rank two FFT planes. Unlike pw.x, projwfc.x chooses none, and aborts.

    Pencils are the last resort, for too few k-points: in a small cell they leave some ranks without plane waves.
    """
    choices = [pools for pools in range(1, min(ranks, kpoints) + 1) if ranks % pools == 0]
    pools = next((pools for pools in choices if 2 * ranks <= planes * pools), choices[-1])
    flags = ["-nk", str(pools)] if pools > 1 else []
    return [*flags, "-pd", ".true."] if ranks > planes * pools else flags


class QeDosWorkChain(DosWorkChain):
    """Compute a structure's projected DOS with Quantum ESPRESSO: optional relaxation, SCF, NSCF and projwfc.x."""

    input_set = QeInputs
    log_name = "aiida.out"

    @classmethod
    def define(cls: Any, spec: Any) -> None:
        super().define(spec)
        spec.input("projwfc_code", valid_type=orm.AbstractCode, help="projwfc.x, on the same computer as `code`.")
        spec.outline(
            cls.setup,
            while_(cls.should_relax)(cls.run_relax, cls.inspect_relax),
            cls.run_scf,
            cls.inspect_calculation,
            while_(cls.needs_more_bands)(cls.run_nscf, cls.inspect_calculation, cls.inspect_bands),
            cls.run_projwfc,
            cls.inspect_calculation,
            cls.results,
            cls.clean_folders,
        )

    @classmethod
    def other_codes(cls, code: Any) -> dict[str, orm.AbstractCode]:
        """The newest projwfc.x of the same computer; one in the folder of pw.x, and so of its version, comes first."""
        if find_spec("aiida_quantumespresso") is None:
            raise InputError("Quantum ESPRESSO needs an optional plugin: run `pip install 'aiida-dospl[qe]'`.")
        filters = {"attributes.input_plugin": _PROJWFC, "dbcomputer_id": code.computer.pk}
        codes = orm.QueryBuilder().append(orm.InstalledCode, filters=filters).all(flat=True)
        if not (visible := [other for other in codes if not other.is_hidden]):
            create = CREATE_CODE.format(computer=code.computer.label, plugin=_PROJWFC)
            raise InputError(f"{code.computer.label} has no code for projwfc.x: set one up with {create}.")
        folder = code.get_executable().parent
        return {"projwfc_code": max(visible, key=lambda other: (other.get_executable().parent == folder, other.ctime))}

    def run_scf(self) -> ToContext:
        return self.start("scf")

    def run_nscf(self) -> ToContext:
        return self.start("nscf", parent=self.ctx.scf[-1])

    def run_projwfc(self) -> ToContext:
        return self.start("projwfc", parent=self.ctx.nscf[-1])

    def relaxed_structure(self) -> orm.StructureData | None:
        return self.last.outputs.output_structure if self.last.exit_status in (0, _PULAY_STRESS_LEFT) else None

    def bottom_of_highest_band(self) -> float:
        outputs = self.last.outputs
        return float(outputs.output_band.get_bands()[..., -1].min() - outputs.output_parameters["fermi_energy"])

    def total_energy(self) -> orm.Float:
        return self.record("energy", qe_energy, output_parameters=self.ctx.scf[-1].outputs.output_parameters)


@step
def qe_energy(output_parameters: orm.Dict) -> orm.Float:
    """The total energy of an SCF run, in eV."""
    return orm.Float(output_parameters["energy"])
