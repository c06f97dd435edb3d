"""From a structure to its DOS: the steps that all DFT codes share. Each code's own module has its outline."""

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from itertools import product, starmap
from typing import Any, ClassVar

from aiida import orm
from aiida.engine import ExitCode, ProcessBuilder, ToContext, WorkChain, append_
from aiida.orm.implementation.utils import clean_value
from aiida.plugins import WorkflowFactory
from aiida_vasp.utils.dict_merge import recursive_merge

from aiida_dospl.calculations.adopt import adopt, adopt_inputs
from aiida_dospl.calculations.recording import run_step
from aiida_dospl.errors import InputError
from aiida_dospl.nodes import from_node
from aiida_dospl.nodes.campaign import cause_of_failure
from aiida_dospl.structures.cell import Cell
from aiida_dospl.workflows.dos.inputs import InputSet, standardize
from aiida_dospl.workflows.dos.settings import KEYWORDS, PROTOCOLS, check_code, element_of, job_options, load_code

_MAX_ATTEMPTS = 4  # of one step
_MORE_BANDS = 1.4  # in each attempt, over the one before
_CONVERGED_VOLUME = 0.02  # A relaxation keeps its first cell's plane waves, so after a larger change it is repeated.
_MAX_SHRINKAGE = 0.15  # Too few plane waves collapse a cell. With enough, it is real: FeAl is as far below Vegard's.
_SAME_PLACE = 1e-4  # A; a structure is the same after a trip through a file
_RELAXED = "dospl_relaxed"  # the extra of a run that holds the UUID of its relaxed ``structure``
_DOS_SETTINGS = {"kpoints_spacing", "smearing", "window", "energy_step"}  # They have no part in a relaxation.
_LAUNCHERS = r"srun|mpirun|mpiexec|prterun|application called|MPI_ABORT|with errorcode|Abort\(|\[\S+\]"
_LAUNCHER_LINE = rf"(?m)^[ \t]*(?:{_LAUNCHERS}).*\n?"
_KILL_LINE = r"(?m)^[ \t]*(?:slurmstepd|=).*\n?"  # Slurm's and Intel MPI's, which also follow a code's own error
_HARMLESS_LINE = r"(?m)^.*(?:WARNING: small aliasing|sent help message|orte_base_help_aggregate).*\n?"
_COMPLAINTS = r"error|very bad news|routine \w+ failed|not found|no such file|killed|cancelled|segmentation|denied"
_ERRORS = (
    # VASP 6's boxes, below their large letters ERROR or BUG
    r"(?:#{3}|\(_\))[ |]*\n\|[ |]*\n((?:\|[^#\n]*\n)+?)\|.*(?:I REFUSE TO CONTINUE|If you are not a developer)",
    r"(?m)^ *(Error in routine .*\n.*)",  # Quantum ESPRESSO's
    r"(?m)^(forrtl: severe.*)",  # Intel Fortran's, above a traceback for each rank
    rf"(?im)^(.*(?:{_COMPLAINTS}).*(?:\n.*)?)",
)
_LOG_END = 3000  # characters, in which a plain line can be the cause; earlier ones are warnings that the run outlived
ENGINES = {"vasp.vasp": "dospl.dos.vasp", "quantumespresso.pw": "dospl.dos.qe"}
"""The work chain's entry point for each calculation plugin that a code can be set up with."""


class DosWorkChain(WorkChain):
    """Relax a structure if asked to, and compute its projected DOS with enough bands to cover the window.

    The context holds the latest ``structure`` and, under each step's name, the process of each attempt at it.
    """

    input_set: ClassVar[type[InputSet]]
    log_name: ClassVar[str]  # the retrieved file that holds the code's messages

    @classmethod
    def define(cls, spec: Any) -> None:
        super().define(spec)
        spec.input("code", valid_type=orm.AbstractCode, help="The DFT code.")
        spec.input("structure", valid_type=orm.StructureData, help="A bulk cell, a slab or a particle.")
        spec.input("settings", valid_type=orm.Dict, help="All DFT settings, as `get_settings` returns them.")
        spec.input("options", valid_type=orm.Dict, help="The scheduler options of every job.")
        spec.input("miller", valid_type=orm.List, required=False, help="Of a slab that is hcp, or under three layers.")
        emptied = "Whether to empty the jobs' remote folders once the DOS is stored. Those of a failed run stay."
        spec.input("clean_workdir", valid_type=orm.Bool, default=lambda: orm.Bool(True), help=emptied)
        spec.inputs.validator = cls._validate
        spec.output("dos", valid_type=orm.ArrayData, help="The projected DOS, for the cell and each site.")
        spec.output("structure", valid_type=orm.StructureData, help="The structure that the DOS belongs to.")
        spec.output("energy", valid_type=orm.Float, help="The total energy of that structure, in eV per cell.")
        spec.exit_code(401, "ERROR_RELAXATION_FAILED", "The relaxation failed: {cause}")
        spec.exit_code(402, "ERROR_CALCULATION_FAILED", "The {step} calculation failed: {cause}")
        spec.exit_code(403, "ERROR_VOLUME_NOT_SETTLED", "The volume still changed by {change:.0%}: raise `cutoff`.")
        spec.exit_code(404, "ERROR_TOO_FEW_BANDS", "The bands end at E_F + {top:.1f} eV: raise `bands_factor`.")
        spec.exit_code(405, "ERROR_UNUSABLE_RESULT", "The result cannot be used: {cause}")
        spec.exit_code(406, "ERROR_CELL_COLLAPSED", "The cell shrank by {loss:.0%}: raise `cutoff`, or start smaller.")

    @classmethod
    def _validate(cls, ports: Mapping[str, Any], _: Any) -> None:
        """Refuse a builder that was filled by hand, unless a parent work chain has yet to fill one of its ports."""
        if {"code", "structure", "settings", "options"} <= set(ports):
            cls.preview(ports)

    @classmethod
    def get_settings(cls, protocol: str = "balanced", overrides: Any = None, relax: bool | None = None) -> dict:
        """Every setting, as JSON. Given back as ``overrides``, they reproduce themselves under any protocol."""
        if not isinstance(overrides, Mapping | None):
            raise InputError(f"The overrides {overrides!r} are no mapping: give them as {{'cutoff': 500}}.")
        if protocol not in PROTOCOLS["protocols"]:
            raise InputError(f"{protocol!r} is not a protocol: choose from {', '.join(PROTOCOLS['protocols'])}.")
        kind, overrides = cls.input_set.settings_class, {**(overrides or {})}
        values = recursive_merge(PROTOCOLS["default"], PROTOCOLS["protocols"][protocol])
        values = {name: value for name, value in values.items() if name in kind.model_fields} | values[kind.engine]
        overrides.update({} if relax is None else {"relax": relax})
        if any("kpoints" in name for name in overrides):
            values.update(kpoints=None, slab_kpoints=None)  # The protocol's meshes would hide the override.
        return kind.of(recursive_merge(values, overrides)).as_dict()

    @classmethod
    def get_builder_from_protocol(
        cls,
        code: orm.AbstractCode | str,
        structure: orm.StructureData,
        protocol: str = "balanced",
        overrides: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        relax: bool | None = None,
    ) -> ProcessBuilder:
        """A checked builder that is ready to launch. Nothing is stored.

        :param overrides: settings that replace the protocol's; each takes effect or is refused.
        :param options: scheduler options for every job, such as ``resources``, ``queue_name`` and ``account``.
        :param relax: whether to relax the structure first; every protocol does.
        :raises InputError: if anything is wrong or missing, with the command that sets it up.
        """
        if not isinstance(structure, orm.StructureData):
            raise InputError(f"A {type(structure).__name__} cannot be run: give a StructureData.")
        builder, code = cls.get_builder(), load_code(code)
        check_code(code, cls.input_set.code_plugin)
        builder.update(code=code, structure=structure, options=job_options(code, options or {}))
        builder.update(settings=cls.get_settings(protocol, overrides, relax), **cls.other_codes(code))
        cls.preview(builder)
        return builder

    @classmethod
    def other_codes(cls, code: Any) -> dict[str, orm.AbstractCode]:
        """The inputs for any further programs that the work chain runs."""
        return {}

    @classmethod
    def summary(cls, builder: Mapping[str, Any]) -> dict[str, Any]:
        """Code, functional, cutoff, potentials, smearing, mesh and spin, as the DOS' ``settings`` will have them."""
        return cls.input_set(builder).summary()

    @classmethod
    def preview(cls, builder: Mapping[str, Any]) -> dict[str, str]:
        """The input files by ``step/name``, all for the unrelaxed structure. Nothing is stored."""
        return cls.input_set(builder).preview()

    @classmethod
    def decisive(cls, settings: Mapping[str, Any], elements: Collection[str] | None = None) -> dict[str, Any]:
        """The settings that decide the result, for a structure of ``elements``. Runs that share them are the same."""
        kept = {name: value for name, value in settings.items() if name != "bands_factor"}
        solver = KEYWORDS[cls.input_set.settings_class.engine]["solver"]
        for name in kept.keys() & {"incar", "parameters"}:
            kept[name] = {keyword: value for keyword, value in kept[name].items() if keyword not in solver}
        for name in kept.keys() & {"moments", "potentials"}:
            kept[name] = {kind: x for kind, x in kept[name].items() if not elements or element_of(kind) in elements}
        return kept

    @classmethod
    def differences(cls, first: Mapping[str, Any], second: Mapping[str, Any], elements: Collection[str]) -> list[str]:
        """The names of the :meth:`decisive` settings that differ."""
        one, other = (clean_value(cls.decisive(settings, elements)) for settings in (first, second))
        return sorted(name for name in one if one[name] != other.get(name))

    @classmethod
    def earlier_runs(cls, ports: Mapping[str, Any], ignored: Collection[str] = ()) -> list[Any]:
        """All runs of the same atoms, spins and decisive settings, but for those ``ignored``; oldest first."""
        structure, settings = ports["structure"], ports["settings"].get_dict()
        cell, kinds = Cell.of(structure), structure.get_site_kindnames()
        ours, same_size = {"process_type": cls.build_process_type()}, {"attributes.sites": {"of_length": len(cell)}}
        query = orm.QueryBuilder().append(orm.WorkChainNode, filters=ours, project="id", tag="run")
        query.append(orm.Dict, with_outgoing="run", edge_filters={"label": "settings"}, project="attributes")
        query.append(orm.StructureData, with_outgoing="run", filters=same_size, project=["attributes.sites", "id"])
        return [
            orm.load_node(run)
            for run, its_settings, its_sites, its_structure in query.order_by({"run": "id"}).all()
            if [site["kind_name"] for site in its_sites] == kinds
            and set(cls.differences(its_settings, settings, cell.counts)) <= set(ignored)
            and not cell.difference(its_cell := Cell.of(orm.load_node(its_structure)), _SAME_PLACE)
            and (cell.antiparallel == its_cell.antiparallel).all()
        ]

    @classmethod
    def settings_behind(cls, dos: Any) -> dict[str, Any] | None:
        """All DFT settings of a DOS node that this work chain made; None for any other."""
        run = dos.creator and dos.creator.caller
        return run.inputs.settings.get_dict() if run and run.process_type == cls.build_process_type() else None

    @property
    def dft(self) -> InputSet:
        """Makes the inputs for the latest structure."""
        return self.input_set(self.inputs, self.ctx.get("structure"))

    @property
    def last(self) -> Any:
        """The process that was started last."""
        return self.ctx[self.ctx.step][-1]

    def setup(self) -> None:
        """Put the structure in the form that the codes need, or take it from a run that failed after relaxing it."""
        dft, structure = self.dft, self.inputs.structure
        self.ctx.update(is_relaxed=not dft.settings.relax, has_enough_bands=False)
        for run in self.earlier_runs(self.inputs, ignored=_DOS_SETTINGS) if dft.settings.relax else []:
            if run.is_terminated and not run.is_finished_ok and (relaxed := run.base.extras.get(_RELAXED, None)):
                self.ctx.update(structure=orm.load_node(relaxed["structure"]), is_relaxed=True)
                self.report(f"reusing the structure that {run.process_label}<{run.pk}> relaxed before it failed")
                return
        if dft.unrelaxed is not structure:
            kinds = orm.List(sorted(dft.settings.moments))
            structure = self.record("standardize", standardize, structure=structure, kinds=kinds)
        self.ctx.structure = structure

    def record(self, name: str, calcfunction: Any, **inputs: Any) -> Any:
        """Run a calcfunction as the step ``name``."""
        return run_step(calcfunction, **inputs, metadata={"call_link_label": name})

    def start(self, step: str, parent: Any = None) -> ToContext:
        """Submit an attempt at a step. ``parent`` is the finished process whose files it reads."""
        builder: Any = self.dft.builder(step, _MORE_BANDS ** len(self.ctx.get(step, [])), parent)
        builder.metadata.call_link_label = self.ctx.step = step
        process = self.submit(builder)
        self.report(f"launched {step}: {process.process_label}<{process.pk}>")
        return ToContext({step: append_(process)})

    def should_relax(self) -> bool:
        return not self.ctx.is_relaxed

    def run_relax(self) -> ToContext:
        return self.start("relax")

    def inspect_relax(self) -> ExitCode | None:
        """Accept the relaxed structure once its volume has converged.

        The plugins' own loops do not serve. PwRelaxWorkChain repeats a converged cell for its Pulay stress, and then
        fails, even for Cu. VaspRelaxWorkChain adds a static run, on the coarse k-points of the relaxation.
        """
        if (relaxed := self.relaxed_structure()) is None:
            return self.exit_codes.ERROR_RELAXATION_FAILED.format(cause=self._cause())
        dft, after = self.dft, Cell.of(relaxed)
        if after.symbols != dft.cell.symbols:
            cause = f"the relaxation of {dft.structure.get_formula()} returned {relaxed.get_formula()}."
            return self.exit_codes.ERROR_UNUSABLE_RESULT.format(cause=cause)
        loss = 1 - after.volume / dft.unrelaxed.get_cell_volume()
        change = abs(after.volume / dft.cell.volume - 1)
        if loss > _MAX_SHRINKAGE and len(dft.recommended_cutoffs()) < len(after.counts):
            return self.exit_codes.ERROR_CELL_COLLAPSED.format(loss=loss)
        self.ctx.update(structure=relaxed, is_relaxed=change <= _CONVERGED_VOLUME)
        if self.ctx.is_relaxed:
            self.node.base.extras.set(_RELAXED, {"structure": relaxed.uuid})
        elif len(self.ctx.relax) == _MAX_ATTEMPTS:
            return self.exit_codes.ERROR_VOLUME_NOT_SETTLED.format(change=change)
        self.report(f"the volume changed by {change:.1%}")
        return None

    def inspect_calculation(self) -> ExitCode | None:
        if self.last.is_finished_ok:
            return None
        return self.exit_codes.ERROR_CALCULATION_FAILED.format(step=self.ctx.step, cause=self._cause())

    def needs_more_bands(self) -> bool:
        return not self.ctx.has_enough_bands

    def inspect_bands(self) -> ExitCode | None:
        """The DOS is complete only up to the lowest energy of the highest band, which must lie above the window."""
        try:
            top = self.bottom_of_highest_band()
        except InputError as error:
            return self.exit_codes.ERROR_UNUSABLE_RESULT.format(cause=error)
        self.report(f"the bands reach {top:.1f} eV above the Fermi level")
        self.ctx.has_enough_bands = top >= self.inputs.settings["window"][1]
        if self.needs_more_bands() and len(self.ctx[self.ctx.step]) == _MAX_ATTEMPTS:
            return self.exit_codes.ERROR_TOO_FEW_BANDS.format(top=top)
        return None

    def results(self) -> ExitCode | None:
        """Adopt the last step's output, which checks that it belongs to the structure that went in."""
        dft = self.dft
        try:
            dos = self.record("adopt", adopt, **adopt_inputs(self.last, miller=dft.miller, window=dft.settings.window))
            low, high = (spectrum := from_node(dos)).span
            if low > dft.settings.window[0] or high < dft.settings.window[1]:
                raise InputError(f"its energies, {low:.1f} to {high:.1f} eV from the Fermi level, miss the window.")
            self.out_many({"energy": self.total_energy(), "dos": dos, "structure": self.ctx.structure})
        except InputError as error:
            return self.exit_codes.ERROR_UNUSABLE_RESULT.format(cause=error)
        dos.label = self.node.label or str(spectrum.material)
        return None

    def clean_folders(self) -> None:
        for job in calculations_of(self.node) if self.inputs.clean_workdir else []:
            if "remote_folder" not in job.outputs or job.base.caching.is_created_from_cache:
                continue
            if job.outputs.remote_folder.base.links.get_outgoing(orm.CalcJobNode).first():
                job.base.caching.is_valid_cache = False  # A job that starts from a cached copy would find no files.
            try:
                job.outputs.remote_folder._clean()
            except Exception as error:  # Transports raise many kinds, and none may cost a finished result.
                self.report(f"could not empty the folder of {job.process_label}<{job.pk}>: {error}")

    def _cause(self) -> str:
        """Why the last step failed, in the words of its last job: a restart work chain says only that it gave up."""
        jobs = calculations_of(self.last)
        culprit = jobs[-1] if jobs and not jobs[-1].is_finished_ok else self.last
        names = (self.log_name, "_scheduler-stderr.txt") if "retrieved" in culprit.outputs else ()
        line = error_line(*(read_retrieved(culprit.outputs.retrieved, name) for name in names))
        quote = f' ("{line}")' if line else ""
        return f"{cause_of_failure(culprit).rstrip('.')}{quote}. See `verdi process report {culprit.pk}`."

    @abstractmethod
    def relaxed_structure(self) -> orm.StructureData | None:
        """The result of the last relaxation; None if it failed."""

    @abstractmethod
    def bottom_of_highest_band(self) -> float:
        """In the last step, in eV above the Fermi level; an InputError if that cannot be told."""

    @abstractmethod
    def total_energy(self) -> orm.Float:
        """The cell's energy in eV, from a calcfunction."""


def calculations_of(process: orm.ProcessNode) -> list[orm.CalcJobNode]:
    """The jobs that a process ran, or itself if it is one, oldest first."""
    jobs = (node for node in (process, *process.called_descendants) if isinstance(node, orm.CalcJobNode))
    return sorted(jobs, key=lambda node: node.ctime)


def read_retrieved(retrieved: orm.FolderData, name: str) -> str:
    """The text of a file that a job left; empty if it left none."""
    files = retrieved.base.repository
    return files.get_object_content(name, "rb").decode(errors="replace") if name in files.list_object_names() else ""


def error_line(*logs: str) -> str:
    """The code's own last error in any of the ``logs``. A launcher, such as srun, is quoted only if nothing else is."""
    logs = tuple(re.sub(_HARMLESS_LINE, "", log) for log in logs)
    cleaned = [re.sub(_LAUNCHER_LINE, "", log) for log in logs]
    own = [re.sub(_KILL_LINE, "", log) for log in cleaned]
    searches = [*product(_ERRORS[:-1], own), *((_ERRORS[-1], log[-_LOG_END:]) for log in (*own, *cleaned, *logs))]
    found = next(filter(None, starmap(re.findall, searches)), [""])
    return " ".join(found[-1].replace("|", " ").split())[:300]


def engine_for(code: orm.AbstractCode | str) -> type[DosWorkChain]:
    """The work chain that runs a code, given as a node or by its label."""
    code = load_code(code)
    if (plugin := code.default_calc_job_plugin) not in ENGINES:
        wanted = f"`--default-calc-job-plugin` {' or '.join(ENGINES)}"
        raise InputError(f"{code.full_label} is set up for {plugin or 'no plugin'}: give a code created with {wanted}.")
    return WorkflowFactory(ENGINES[plugin])  # type: ignore[return-value]
