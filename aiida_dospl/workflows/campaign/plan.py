"""A campaign before its first job: from a user's choices to its inputs, and from those to its checked runs.

A slab's width cannot relax, so it comes from its metals' bulk cells, relaxed with the same settings.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from aiida import orm
from aiida.manage import get_config_option
from aiida.orm.implementation.utils import clean_value
from aiida_vasp.utils.dict_merge import recursive_merge

from aiida_dospl.calculations.recording import run_step
from aiida_dospl.calculations.steps import build_structure
from aiida_dospl.errors import InputError
from aiida_dospl.model import Settings, ValidateOptions
from aiida_dospl.model.model import check_runs
from aiida_dospl.model.picking import Effort, design_for, training_set
from aiida_dospl.model.settings import PRETRAINED
from aiida_dospl.nodes import from_node
from aiida_dospl.nodes.campaign import CampaignRun, Ledger, campaign_of, campaigns_labelled
from aiida_dospl.nodes.inputs import spectra_inputs
from aiida_dospl.nodes.lookup import check_label, name_of, prior_of, training_spectra
from aiida_dospl.spectrum.dos import WINDOW, Dos
from aiida_dospl.structures.build import Recipe, atomic_volume, target_of, vegard_volume
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.design import Design, unique
from aiida_dospl.structures.lattices import canonical_miller
from aiida_dospl.structures.system import System
from aiida_dospl.workflows.dos import engine_for
from aiida_dospl.workflows.dos.inputs import oppose_moments, with_opposed_moments
from aiida_dospl.workflows.dos.settings import job_options, load_code

_QUEUED_RUNS = 10  # at once, on a computer with a scheduler
RESUME = "If it was cut off, `verdi process repair` and then `verdi daemon start` resume it."
_SLOTS = "daemon.worker_process_slots"
_PROCESSES_PER_RUN = 4  # Each takes a slot of a daemon worker; with none left for the innermost, all wait for ever.
_WAIVED_AS = {"family": "potentials", "incar": "hubbard_u", "parameters": "hubbard_u"}  # Others contain their waiver.


@dataclass
class CampaignRequest:
    """A user's choices for a campaign. What is left out comes from the protocol, or from the model that is extended."""

    builder: Any  # the campaign's, which is to be filled
    code: Any = None
    add: Any = ()  # further systems: formulas such as 'Cu0.6Ni0.4' and 'Ni3Pt:L12', or structures
    start: Any = ()  # DOS nodes that exist, for a new model
    protocol: str | None = None  # the DFT settings; `balanced` by default
    overrides: Mapping[str, Any] | None = None  # DFT settings that replace the protocol's
    options: Mapping[str, Any] | None = None  # scheduler options for every job
    design: Mapping[str, Any] | None = None  # fields of `Design`, such as `scheme`, `lattice` and `millers`
    training: Mapping[str, Any] | None = None  # the settings of `fit`, and `folds`
    label: str | None = None  # the model's; by default its elements

    def __post_init__(self) -> None:
        """Sort ``add`` into formulas, and structures under link labels that are made from their own labels."""
        systems = [self.add] if isinstance(self.add, str | orm.StructureData) else list(self.add)
        self.formulas = [system for system in systems if isinstance(system, str)]
        self.structures: dict[str, orm.StructureData] = {}
        for system in (system for system in systems if not isinstance(system, str)):
            if not isinstance(system, orm.StructureData):
                raise InputError(f"A {type(system).__name__} cannot be added: give a formula or a StructureData.")
            name = "_".join(re.findall("[A-Za-z0-9]+", system.label))[:60] or system.get_formula()
            name = name if name[0].isalpha() else f"structure_{name}"
            while name in self.structures:
                name += f"_{len(self.structures)}"
            self.structures[name] = system

    def for_elements(self, elements: Sequence[str]) -> Any:
        """The builder for a new model. The compositions of ``start`` and ``add`` replace the default ones."""
        settings, start = self._settings({}), list(self.start)
        design = design_for({**(self.design or {}), "elements": elements}, self._fit, Effort.of(settings))
        covered = [*(from_node(node, "dos").material for node in start), *map(System.of, self.structures.values())]
        recipes = training_set(design, self.formulas, covered, Effort.of(settings))
        if not (present := {element for system in (*recipes, *covered) for element in system.fractions}):
            raise InputError("There is nothing to compute: name elements, as in `launch Cu Ni`, or systems with --add.")
        return self._fill(settings, design, recipes, start, "".join(sorted(present)))

    def for_model(self, model: orm.ArrayData) -> Any:
        """The builder that computes ``add`` as the model's own runs were, and train again."""
        trained, campaign = from_node(model, "model"), campaign_of(model)
        if campaign:
            self.code = load_code(self.code or campaign.inputs.code)
            if engine_for(self.code) is not engine_for(used := campaign.inputs.code):
                raise InputError(f"{name_of(model)} was computed with {used.full_label}: give a code like it, or none.")
            settings = self._settings(campaign.inputs.settings.get_dict(), trained.elements)
            cells = campaign.inputs.design.get_dict()
            mpi = {} if self.code.with_mpi is None else {"withmpi": self.code.with_mpi}
            self.options = recursive_merge(campaign.inputs.options.get_dict() | mpi, self.options or {})
        elif self.code is None:
            raise InputError(f"No campaign computed the runs of {name_of(model)}: give --code, and their DFT settings.")
        else:
            facets = {system.facet for system in trained.training.systems if system.facet}
            settings, cells = self._settings({}), {"millers": facets, "elements": trained.elements}
        before = trained.settings.as_dict()
        if (self.training or {}).get("method", before["method"]) != before["method"]:
            before.update(components=None, levels=None, features=None, prior=Settings().prior)
        self.training = before | dict(self.training or {})
        design = design_for(self.design or {}, self._fit, Effort.of(settings), cells)
        recipes = unique(recipe for formula in self.formulas for recipe in design.recipes(formula))
        self._fill(settings, design, recipes, training_spectra(model), model.label or "".join(trained.elements))
        if campaign and campaign.inputs.code.computer.pk == self.code.computer.pk:
            self.builder.max_concurrent = campaign.inputs.max_concurrent
        if self._fit.prior not in (None, PRETRAINED):
            self.builder.train.prior = prior_of(model)
        self.builder.replace = self.builder.label.value == model.label
        return self.builder

    @property
    def _fit(self) -> Settings:
        return Settings.of({name: value for name, value in (self.training or {}).items() if name != "folds"})

    def _settings(self, before: dict[str, Any], elements: Sequence[str] = ()) -> dict[str, Any]:
        """The DFT settings. They may differ from those used ``before`` only where that leaves the results the same."""
        engine = engine_for(self.code)
        overrides = recursive_merge(before, self.overrides or {}) if before and not self.protocol else self.overrides
        settings = engine.get_settings(self.protocol or "balanced", overrides)
        if changed := ", ".join(engine.differences(before, settings, elements)):
            raise InputError(f"All runs of a model share their DFT settings: keep its {changed}, or start a new one.")
        return settings

    def _fill(self, settings: Any, design: Design, recipes: list[Recipe], spectra: list[Any], label: str) -> Any:
        code, fit, options = load_code(self.code), dict(self.training or {}), dict(self.options or {})
        validation = {"folds": fit.pop("folds")} if "folds" in fit else {}
        # One k-point setting gives the cells of different surfaces spacings that training would refuse to mix.
        facets = {canonical_miller(miller) for miller in design.millers}
        facets |= {tuple(facet) for node in spectra if (facet := node.base.attributes.get("facet", None))}
        are_ours = all(map(engine_for(code).settings_behind, spectra))
        if len(facets) > 1 and are_ours and not (self.structures and settings["slab_kpoints"]):
            fit["waive"] = [*Settings.of(fit).waive, "kpoints"]
        if isinstance(sizes := options.get("resources"), Mapping) and set(sizes) == {"num_mpiprocs_per_machine"}:
            options["resources"] = {**sizes, "num_machines": 1}
        builder = self.builder
        builder.update(code=code, settings=settings, options=job_options(code, options), design=design.as_dict())
        builder.update(recipes=[recipe.as_dict() for recipe in recipes], structures=self.structures)
        builder.update(spectra=spectra_inputs(spectra), label=label if self.label is None else self.label)
        builder.train.update(settings=Settings.of(fit).as_dict(), validation=ValidateOptions.of(validation).as_dict())
        builder.max_concurrent = 1 if code.computer.scheduler_type == "core.direct" else _QUEUED_RUNS
        builder.update(should_train=True, replace=False)
        return builder


class PlannedRun(NamedTuple):
    """A run, the builder of its DOS work chain, and a finished or running work chain that makes it needless, if any."""

    run: CampaignRun
    builder: Any
    earlier: Any


class CampaignPlan:
    """The runs that follow from the inputs of a campaign, or from its builder."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.inputs, self.engine, self.label = inputs, engine_for(inputs["code"]), inputs["label"].value
        self.settings = inputs["settings"].get_dict()
        self.design = Design(**inputs["design"].get_dict())
        self.structures = inputs.get("structures", {})
        self.spectra = list(inputs.get("spectra", {}).values())
        self.training, self.prior = inputs["train"]["settings"].get_dict(), inputs["train"].get("prior")

    def first_runs(self) -> list[CampaignRun]:
        """The runs that the inputs name: those for the slabs' width, and then the smallest first."""
        recipes = [Recipe(**fields) for fields in self.inputs["recipes"].get_list()]
        runs = self.runs_of(recipes)
        atoms = {run.name: sum(Recipe(**run.recipe).cell_counts.values()) for run in runs if run.recipe}
        for name, structure in sorted(self.structures.items()):
            if any(run.name == name for run in runs):
                raise InputError(f"A structure and a formula are both named {name}: rename the file, or leave one out.")
            runs.append(CampaignRun(name, target_of(System.of(structure))))
            atoms[name] = len(structure.sites)
        return sorted(runs, key=lambda run: 0 if run.for_width else atoms[run.name])

    def runs_of(self, recipes: list[Recipe]) -> list[CampaignRun]:
        """A run for each recipe and magnetic order, after those of the bulk cells that give slabs their width."""
        bulk = unique(cell for recipe in recipes for cell in self.bulk_recipes(recipe.as_dict()).values())
        runs = []
        for each in bulk + recipes:
            run = CampaignRun(each.name, each.target, each.as_dict(), for_width=each in bulk)
            if Effort.of(self.settings).orders(each) == 1:
                runs.append(run)
            elif run.for_width:
                runs.append(replace(run, opposed=True))
            else:
                runs += [run, replace(run, name=f"{run.name}_opposed", opposed=True)]
        return runs

    def bulk_recipes(self, recipe: Mapping[str, Any] | None) -> dict[str, Recipe]:
        """By metal, the bulk cells whose relaxation gives a slab its width."""
        if not (recipe and self.settings["relax"]):
            return {}
        return self.design.width_cells(Recipe(**recipe), primitive=not self.settings["kpoints"])

    def prepare(self, run: CampaignRun, finished: Mapping[str, Any], record: bool = False) -> PlannedRun:
        """Check a run. ``finished`` has the bulk runs' work chains by name; ``record`` stores what has to be built."""
        structure = self._structure(run.recipe, finished, record) if run.recipe else self.structures[run.name]
        if run.opposed:
            structure = run_step(oppose_moments, structure=structure) if record else with_opposed_moments(structure)
        builder: Any = self.engine.get_builder()
        builder.update({name: self.inputs[name] for name in ("code", "settings", "options")}, structure=structure)
        builder.update(self.engine.other_codes(builder.code))
        builder.metadata.update(label=f"{self.label}/{run.name}", call_link_label=run.name)
        if run.recipe and run.recipe["slab"]:
            builder.miller = list(run.recipe["slab"]["miller"])
        self.engine.preview(builder)
        usable = [old for old in self.engine.earlier_runs(builder) if old.is_finished_ok or not old.is_terminated]
        return PlannedRun(run, builder, min(usable, key=lambda old: not old.is_finished_ok, default=None))

    def _structure(self, recipe: dict[str, Any], finished: Mapping[str, Any], record: bool) -> orm.StructureData:
        """A recipe's structure; the one that it gave before, if any, as another version could arrange it otherwise."""
        names = {metal: bulk.name for metal, bulk in self.bulk_recipes(recipe).items()}
        if cells := {metal: finished[name].outputs.structure for metal, name in names.items() if name in finished}:
            volumes = {metal: atomic_volume(metal, self.design.constants.get(metal)) for metal in recipe["counts"]}
            volumes |= {metal: cell.get_cell_volume() / len(cell.sites) for metal, cell in cells.items()}
            recipe = recipe | {"volume": vegard_volume(recipe["counts"], volumes)}
        alike, built = {"attributes.lattice": recipe["lattice"]}, {"attributes.function_name": "build_structure"}
        query = orm.QueryBuilder().append(orm.Dict, filters=alike, project="attributes", tag="recipe")
        query.append(orm.CalcFunctionNode, with_incoming="recipe", filters=built, tag="step")
        query.append(orm.StructureData, with_incoming="step", project="id")
        if pks := [pk for stored, pk in query.all() if stored == clean_value(recipe)]:
            return orm.load_node(min(pks))  # type: ignore[return-value]
        if record:
            return run_step(build_structure, recipe=orm.Dict(recipe), **cells)
        return orm.StructureData(ase=Recipe(**recipe).build())

    @property
    def request(self) -> str:
        """A checksum, equal for two campaigns that ask for the same model, on whichever computer."""
        asked = [self.engine.decisive(self.settings), self.inputs["recipes"].get_list(), self.training]
        asked.append(sorted(Cell.of(structure).fingerprint for structure in self.structures.values()))
        asked.append(sorted(node.uuid for node in self.spectra))
        asked.append([self.inputs[name].value for name in ("target_error", "budget") if name in self.inputs])
        rounded = json.loads(json.dumps(asked), parse_float=lambda text: f"{float(text):.10g}", parse_int=str)
        return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def may_replace(self) -> bool:
        """Whether the label may be taken from its model: if asked to, or if this is that model's campaign once more."""
        same = [other for other in campaigns_labelled(self.label) if Ledger.of(other).request == self.request]
        labels = [other.outputs.model.label for other in same if "model" in other.outputs]
        return self.inputs["replace"].value or self.label in labels

    def check(self) -> list[PlannedRun]:
        """The first runs; an InputError if one could not start, or they could not train a model. Nothing is stored."""
        runs, trains = self.first_runs(), self.inputs["should_train"].value
        self._check_limits(sum(not run.for_width for run in runs))
        check_label(self.label, replace=not trains or self.may_replace)
        for other in campaigns_labelled(self.label):
            if trains and other.inputs.should_train and not other.is_terminated:
                raise InputError(f"Campaign {other.pk} is still at work on {self.label}: wait for it. {RESUME}")
        bulk = [self.prepare(run, {}) for run in runs if run.for_width]
        finished = {run.name: earlier for run, _, earlier in bulk if earlier and earlier.is_finished_ok}
        planned = [self.prepare(run, finished) for run in runs if not run.for_width]
        if trains:
            self._check_training(planned)
        return bulk + planned

    def _check_limits(self, runs: int) -> None:
        most = max(1, get_config_option(_SLOTS) // _PROCESSES_PER_RUN - 1)
        if not 1 <= (limit := self.inputs["max_concurrent"].value) <= most:
            raise InputError(f"{limit} runs cannot go at once: give 1 to {most}, or raise {_SLOTS}.")
        if ("target_error" in self.inputs) != ("budget" in self.inputs):
            raise InputError("A target error needs a budget, and a budget a target: give --target-error and --budget.")
        if "budget" not in self.inputs:
            return
        if not self.inputs["should_train"]:
            raise InputError("A target error needs a model: leave out --no-train.")
        if not 0 < (target := self.inputs["target_error"].value) < 1:
            raise InputError(f"The target error {target:g} is not 1 - sigma: give a share such as 0.1, for sigma 0.9.")
        if (budget := self.inputs["budget"].value) < (runs := max(runs, 1)):
            raise InputError(f"The budget {budget} is too small for the first {runs} runs: raise it.")

    def _check_training(self, planned: list[PlannedRun]) -> None:
        """Check the spectra at hand with placeholders for those to come, which refuses all that training would."""
        fit = Settings.of(self.training)
        (low, high), covered = fit.window or WINDOW, self.settings["window"]
        if low < covered[0] or high > covered[1]:
            cure = f"narrow --window, or give --set window=[{min(low, covered[0]):g},{max(high, covered[1]):g}]"
            raise InputError(f"The model's window, {low:g} to {high:g} eV, is wider than that of the DFT runs: {cure}.")
        for node in self.spectra:
            theirs = self.engine.settings_behind(node) or self.settings
            names = self.engine.differences(self.settings, theirs, node.base.attributes.get("elements"))
            if names := [name for name in names if not any(word in _WAIVED_AS.get(name, name) for word in fit.waive)]:
                raise InputError(f"{node.label} was run with another {', '.join(names)}: give the same with --set.")
        spectra = [from_node(node, "dos") for node in self.spectra]
        if "budget" in self.inputs:  # The pure metals stand for the runs to be picked, which may mix any of them.
            systems = [*(dos.material for dos in spectra), *(System.of(job.builder.structure) for job in planned)]
            design = replace(self.design, elements=[element for system in systems for element in system.fractions])
            planned = planned + [self.prepare(self.runs_of(design.recipes(x))[-1], {}) for x in design.elements]
        for run, builder, earlier in planned:
            if not (earlier and earlier.is_finished_ok and earlier.outputs.dos in self.spectra):
                spectra.append(placeholder_dos(builder, run.name, len(spectra)))
        check_runs(spectra, fit, self.prior and from_node(self.prior, "model").as_prior())


def placeholder_dos(builder: Any, name: str, number: int = 0) -> Dos:
    """A flat DOS with the structure and settings that a builder's DOS will have. ``number`` tells equal ones apart."""
    settings = builder.process_class.summary(builder)
    spins = [0.15, 0.05] if settings["spin"] == "collinear" else [0.1, 0.1]
    (low, high), values = builder.settings["window"], np.outer(spins, np.ones(50)) + number * 1e-6
    return Dos(np.linspace(low, high, 50), values, builder.structure, settings=settings, label=f"the planned {name}")
