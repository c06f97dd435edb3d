"""The DOS from VASP, through aiida-vasp's work chain that restarts failed jobs."""

import math
import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from aiida import orm
from aiida.engine import ProcessBuilder, ProcessHandlerReport, ToContext, process_handler, while_
from aiida_vasp.assistant.parameters import ParametersMassage
from aiida_vasp.data.potcar import PotcarData, PotcarGroup
from aiida_vasp.parsers.content_parsers import incar, kpoints, poscar
from aiida_vasp.parsers.vasp import ParserSettingsConfig
from aiida_vasp.workchains.v2.vasp import VaspWorkChain
from pydantic import AfterValidator, model_validator

from aiida_dospl.calculations.recording import step
from aiida_dospl.errors import InputError
from aiida_dospl.readers.vasp import Tags, vasp_settings
from aiida_dospl.structures.composition import element_symbol
from aiida_dospl.workflows.dos import DosWorkChain, read_retrieved
from aiida_dospl.workflows.dos.inputs import MARGIN, InputSet, slab_centre
from aiida_dospl.workflows.dos.settings import DftSettings, Keywords

_GGA = {"PBE": "PE", "RPBE": "RP", "PBEsol": "PS"}
_FERMI_LEVELS = (-7.0, 13.0)  # eV. EMIN and EMAX are absolute, so they allow for any metal's slab or bulk.
_REAL_SPACE_ATOMS = 30  # Above this, VASP advises projecting in real space.
_FEW_RANKS = 8  # Up to here, VASP's default of one rank for a band is good.
_SMALLEST_GROUP = 4  # ranks for one k-point
_STRESS_MARGIN = 1.3  # VASP advises this much more than a potential's ENMAX where the volume changes.
_LOOSE_SYMPREC = 1e-4  # ten times the default; more could impose a symmetry that the cell lacks
_RELAXATION_TAGS, _DOS_TAGS = {"ibrion", "isif", "nsw", "potim", "nfree"}, {"lorbit", "emin", "emax"}


class VaspSettings(DftSettings):
    """``potentials`` names an element's POTCAR, if not after the element alone; ``incar`` holds further tags."""

    engine = "vasp"
    potentials: dict[Annotated[str, AfterValidator(element_symbol)], str]
    incar: Keywords

    @model_validator(mode="after")
    def _tags_take_effect(self) -> Self:
        for tag, value in self.incar.items():
            self.check_keyword(tag, name := f"The INCAR tag {tag.upper()}")
            if tag in _RELAXATION_TAGS and not self.relax:
                raise ValueError(f"{name} has no effect without a relaxation: leave it out, or set `relax`")
            try:
                ParametersMassage({"incar": {tag: value}})
            except ValueError:
                raise ValueError(f"{name} is unknown to aiida-vasp: check its spelling") from None
        if Tags(self.incar).number("LORBIT", 11) < 10:
            raise ValueError("LORBIT below 10 gives no projected DOS: leave it out")
        if Tags(self.incar).number("NSW", 1) < 1 or Tags(self.incar).number("IBRION", 2) not in (1, 2, 3):
            raise ValueError("With this NSW or IBRION nothing relaxes: leave it out, and set `relax` to false")
        return self


class VaspRestartWorkChain(VaspWorkChain):
    """aiida-vasp's work chain, with the two restarts that it lacks."""

    def prepare_inputs(self) -> None:
        """A relaxation goes on from VASP's last structure, whose kinds, such as Fe1 and Fe2, have become elements."""
        super().prepare_inputs()
        by_element = {potential.element: potential for potential in self.ctx.inputs.potential.values()}
        self.ctx.inputs.potential = {kind.name: by_element[kind.symbol] for kind in self.ctx.inputs.structure.kinds}

    @process_handler(priority=1500)
    def handler_bravais_lattice(self, node: orm.CalcJobNode) -> ProcessHandlerReport | None:
        """VASP 6 refuses a cell that is nearly symmetric. As custodian does, loosen SYMPREC, and then drop symmetry."""
        tags, log = self.ctx.inputs.parameters, getattr(node.outputs, "retrieved", None)
        if node.is_finished_ok or not log or "Inconsistent Bravais" not in read_retrieved(log, "vasp_output"):
            return None
        if Tags(tags).number("ISYM", 2) <= 0:
            return None
        cure = {"symprec": _LOOSE_SYMPREC} if Tags(tags).number("SYMPREC") < _LOOSE_SYMPREC else {"isym": 0}
        tags.update(cure)
        self.report(f"VASP found inconsistent Bravais lattices: trying {cure}")
        return ProcessHandlerReport(do_break=True)


class VaspInputs(InputSet):
    """The INCAR, KPOINTS, POSCAR and potentials of the steps ``relax`` and ``static``."""

    code_plugin = "vasp.vasp"
    settings_class = VaspSettings
    steps = ("static",)
    least_cutoff = 1 / _STRESS_MARGIN

    def builder(self, step: str, more_bands: float = 1.0, parent: Any = None) -> ProcessBuilder:
        names = {kind.name: self.potentials[kind.symbol].full_name for kind in self.structure.kinds}
        builder = VaspRestartWorkChain.get_builder()
        builder.update(code=self.code, structure=self.structure)
        builder.parameters = {"incar": self.relax_tags() if step == "relax" else self.static_tags(more_bands)}
        builder.update(potential_family=self.settings.family, potential_mapping=names)
        builder.kpoints = self.kpoints(for_dos=step == "static")
        builder.calc.metadata.options = self.options
        builder.clean_workdir = False
        if step == "static":
            usual = ParserSettingsConfig()
            # aiida-vasp fails a converged run for a Fermi level missed in any iteration.
            parser = {"critical_notification_errors": [x for x in usual.critical_notification_errors if x != "dentet"]}
            # It would also hold every projection in memory, at eight times the file's size. `adopt` reads that file.
            unread = {"file_mapping": usual.file_mapping | {"vasprun.xml": "unread"}, "check_completeness": False}
            builder.settings = {"parser_settings": parser | unread}
        elif any(self.fixed):
            builder.dynamics = {"positions_dof": [[not fixed] * 3 for fixed in self.fixed]}
        return builder

    def relax_tags(self) -> dict[str, Any]:
        """The INCAR of the relaxation. In a slab or particle only atoms move."""
        given = {tag: value for tag, value in self.settings.incar.items() if tag not in _DOS_TAGS}
        if not self.is_bulk and Tags(given).number("ISIF") in (3, 6, 7, 8):
            raise InputError(f"ISIF = {given['isif']} would close the vacuum of a slab or particle: leave it out.")
        tags = self._shared_tags() | self._parallel_tags(for_dos=False)
        tags.update(ibrion=2, isif=3 if self.is_bulk else 2, nsw=100, nelmin=4, ediffg=-self.settings.force_tolerance)
        tags.update(ismear=0 if self.cell.shape == "particle" else 1)  # Tetrahedra give wrong forces in a metal.
        return tags | given

    def static_tags(self, more_bands: float = 1.0) -> dict[str, Any]:
        """The INCAR of the static run, which gives the DOS."""
        given = {tag: value for tag, value in self.settings.incar.items() if tag not in _RELAXATION_TAGS}
        bottom, top = self.settings.window
        low = Tags(given).number("EMIN", _FERMI_LEVELS[0] + bottom - MARGIN)
        high = Tags(given).number("EMAX", _FERMI_LEVELS[1] + top + MARGIN)
        if high - low < top - bottom:
            raise InputError(f"EMIN = {low:g} and EMAX = {high:g} are closer than the window is wide: leave them out.")
        if len(valence := self._from_potcars("ZVAL")) < len(self.potentials):
            raise InputError(f"A potential of {self.settings.family} states no ZVAL: upload VASP's own POTCARs.")
        tags = self._shared_tags() | self._parallel_tags(for_dos=True)
        tags.update(ibrion=-1, nsw=0, ismear=-5 if self.has_tetrahedra else 0, lorbit=11, emin=low, emax=high)
        tags.update(nedos=round((high - low) / self.settings.energy_step) + 1)
        return tags | {"nbands": self.count_bands(valence, more_bands)} | given

    def _shared_tags(self) -> dict[str, Any]:
        settings, atoms = self.settings, len(self.cell)
        tags = {"gga": _GGA[settings.functional], "encut": settings.cutoff, "sigma": settings.smearing_width}
        tags.update(prec="Accurate", lasph=True, lreal="Auto" if atoms > _REAL_SPACE_ATOMS else False)
        tags.update(algo="Normal", nelm=200, ediff=float(f"{settings.energy_tolerance * atoms:.3g}"))
        tags.update(ispin=1, lwave=False, lcharg=False)
        if moments := self.moments():
            tags.update(ispin=2, magmom=moments, lmaxmix=4)
        if self.has_dipole:
            origin = [round(slab_centre(self.cell), 4) if axis == self.axis else 0.5 for axis in range(3)]
            tags.update(ldipol=True, idipol=self.axis + 1, dipol=origin, amin=0.01)
        return tags

    def _parallel_tags(self, for_dos: bool) -> dict[str, int]:
        """By default every rank gets bands of its own, which pads the dozen bands of one atom to the number of ranks.

        So the ranks share out the k-points, in groups of about a rank for each atom.
        """
        if self.ranks <= _FEW_RANKS or self.settings.incar.keys() & {"kpar", "ncore", "npar"}:
            return {}
        irreducible = math.prod(self.mesh(for_dos)) / (12 if self.is_slab else 48)  # at the highest symmetry
        groups = largest_divisor(self.ranks, min(irreducible, self.ranks / max(len(self.cell), _SMALLEST_GROUP)))
        size = self.ranks // groups
        return {"kpar": groups, "ncore": largest_divisor(size, math.sqrt(size)) if size > _FEW_RANKS else 1}

    @cached_property
    def potentials(self) -> dict[str, PotcarData]:
        """Each element's potential."""
        label = self.settings.family
        upload = f"`aiida-vasp potcar uploadfamily --path POTPAW_FOLDER --name {label} --description TEXT`"
        if label not in (families := orm.QueryBuilder().append(PotcarGroup, project="label").all(flat=True)):
            others = f", or set `family` to {' or '.join(sorted(families))}" if families else ""
            raise InputError(f"There is no family of VASP potentials named {label}: upload it with {upload}{others}.")
        names = {element: self.settings.potentials.get(element, element) for element in self.cell.counts}
        for element, name in names.items():
            if name not in (present := PotcarData.get_full_names(label, element)):
                others = f", or set `potentials` of {element} to {' or '.join(sorted(present))}" if present else ""
                raise InputError(f"{label} has no potential {name} for {element}: add it with {upload}{others}.")
        return PotcarData.get_potcars_dict(list(names), label, names)

    def _from_potcars(self, name: str) -> dict[str, float]:
        """A number for each element whose POTCAR states it. That text is licensed: only ZVAL and ENMAX are read."""
        texts = {element: potential.get_content().decode("latin-1") for element, potential in self.potentials.items()}
        found = {element: re.search(rf"{name}\s*=\s*([\d.]+)", text) for element, text in texts.items()}
        return {element: float(match[1]) for element, match in found.items() if match}

    def files(self, step: str) -> dict[str, str]:
        builder = self.builder(step)
        dynamics = builder["dynamics"].get_dict() if "dynamics" in builder else None
        with tempfile.TemporaryDirectory() as folder:
            incar.IncarParser(data=orm.Dict(builder["parameters"]["incar"])).write(f"{folder}/INCAR")
            kpoints.KpointsParser(data=builder["kpoints"]).write(f"{folder}/KPOINTS")
            poscar.PoscarParser(data=self.structure, precision=10, options=dynamics).write(f"{folder}/POSCAR")
            return {path.name: path.read_text() for path in sorted(Path(folder).iterdir())}

    def summary(self) -> dict[str, Any]:
        titles = [potential.title for potential in self.potentials.values()]
        return vasp_settings(self.static_tags(), titles, kpoints=self.mesh(for_dos=True))

    def recommended_cutoffs(self) -> dict[str, dict[str, float]]:
        return {element: {"cutoff": _STRESS_MARGIN * enmax} for element, enmax in self._from_potcars("ENMAX").items()}


def largest_divisor(number: int, limit: float) -> int:
    """The largest divisor of ``number`` that is at most ``limit``; 1 if there is none."""
    return max((divisor for divisor in range(1, int(limit) + 1) if number % divisor == 0), default=1)


class VaspDosWorkChain(DosWorkChain):
    """Compute a structure's projected DOS with VASP: an optional relaxation, then a static run."""

    input_set = VaspInputs
    log_name = "vasp_output"

    @classmethod
    def define(cls: Any, spec: Any) -> None:
        super().define(spec)
        spec.outline(
            cls.setup,
            while_(cls.should_relax)(cls.run_relax, cls.inspect_relax),
            while_(cls.needs_more_bands)(cls.run_static, cls.inspect_calculation, cls.inspect_bands),
            cls.results,
            cls.clean_folders,
        )

    def run_static(self) -> ToContext:
        return self.start("static")

    def relaxed_structure(self) -> orm.StructureData | None:
        return self.last.outputs.structure if self.last.is_finished_ok and "structure" in self.last.outputs else None

    def bottom_of_highest_band(self) -> float:
        """From the OUTCAR, which ends with the Fermi level and then, for each k-point, a row for each band."""
        iterations = re.split(r"(?m)^[A-Z]{2,3} ?: +\d+ ", read_retrieved(self.last.outputs.retrieved, self.log_name))
        if "WARNING: DENTET" in "".join(iterations[-2:]):
            raise InputError("tetrahedra found no Fermi level (DENTET): lower `kpoints_spacing`, or change `smearing`.")
        ending = read_retrieved(self.last.outputs.retrieved, "OUTCAR").rpartition("E-fermi :")[2]
        if not (highest := re.findall(r"band energies.*\n(?: +\d+ +(\S+) +\S+ *\n)+", ending)):
            raise InputError("the OUTCAR lists no band energies.")
        return min(map(float, highest)) - float(ending.split(maxsplit=1)[0])

    def total_energy(self) -> orm.Float:
        return self.record("energy", vasp_energy, retrieved=self.last.outputs.retrieved)


@step
def vasp_energy(retrieved: orm.FolderData) -> orm.Float:
    """The energy at zero smearing, in eV. It is the OUTCAR's, as VASP 5 writes another into vasprun.xml."""
    if not (energies := re.findall(r"energy\(sigma->0\) *= *(-?[\d.]+)", read_retrieved(retrieved, "OUTCAR"))):
        raise InputError("the OUTCAR states no energy.")
    return orm.Float(float(energies[-1]))
