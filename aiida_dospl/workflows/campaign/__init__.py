"""From element names to a validated model: structures, DFT, training, and more DFT until the model is good enough."""

from collections.abc import Sequence
from typing import Any

from aiida import orm
from aiida.engine import ExitCode, ProcessBuilder, ToContext, WorkChain, if_, while_

from aiida_dospl.errors import InputError
from aiida_dospl.model.picking import Effort, next_recipes
from aiida_dospl.nodes import from_node
from aiida_dospl.nodes.campaign import CampaignRun, Ledger, campaigns_labelled, cause_of_failure, error_of
from aiida_dospl.nodes.inputs import spectra_inputs
from aiida_dospl.nodes.lookup import assign_label, same_model, validation_of
from aiida_dospl.workflows.campaign.plan import CampaignPlan, CampaignRequest
from aiida_dospl.workflows.train import TrainWorkChain, checked_runs

_HOPELESS = 3  # This many failures before any success point to the set-up, not to a structure.
_ENOUGH = 3  # The fewest spectra that can be cross-validated without a prior.


class CampaignWorkChain(WorkChain):
    """Build structures, compute their DOS, train and validate; then add runs until an error or a budget is reached."""

    @classmethod
    def define(cls: Any, spec: Any) -> None:
        super().define(spec)
        optional = {"dynamic": True, "required": False}
        spec.input("code", valid_type=orm.AbstractCode, help="VASP, or Quantum ESPRESSO's pw.x.")
        spec.input("settings", valid_type=orm.Dict, help="The DFT settings of every run.")
        spec.input("options", valid_type=orm.Dict, help="The scheduler options of every job.")
        spec.input("design", valid_type=orm.Dict, help="The fields of `Design`, by which further cells are built.")
        spec.input("recipes", valid_type=orm.List, help="The structures to build, each as the fields of `Recipe`.")
        spec.input("label", valid_type=orm.Str, help="The model's label.")
        spec.input_namespace("structures", valid_type=orm.StructureData, **optional, help="Further ones, by name.")
        spec.input_namespace("spectra", valid_type=orm.ArrayData, **optional, help="Existing DOS to train on as well.")
        spec.expose_inputs(TrainWorkChain, namespace="train", exclude=("spectra",))
        spec.input("max_concurrent", valid_type=orm.Int, default=lambda: orm.Int(1), help="The most runs at once.")
        spec.input("target_error", valid_type=orm.Float, required=False, help="One minus the sigma to reach.")
        spec.input("budget", valid_type=orm.Int, required=False, help="The most runs in all, reused ones included.")
        spec.input("should_train", valid_type=orm.Bool, default=lambda: orm.Bool(True), help="False for DFT alone.")
        spec.input("replace", valid_type=orm.Bool, default=lambda: orm.Bool(False), help="Take a label that is in use.")
        spec.inputs.validator = cls._validate
        spec.outline(
            cls.setup,
            while_(cls.has_new_runs)(
                while_(cls.should_run_dft)(cls.run_dft),
                cls.inspect_dft,
                if_(cls.should_train)(cls.run_train, cls.inspect_train),
                cls.add_runs,
            ),
            cls.results,
        )
        spec.output("model", valid_type=orm.ArrayData, required=False, help="The last model.")
        spec.output("validation", valid_type=orm.ArrayData, required=False, help="Its cross-validation.")
        spec.output_namespace("spectra", valid_type=orm.ArrayData, **optional, help="The DOS of each kept run.")
        spec.exit_code(401, "ERROR_TOO_FEW_RUNS", message="{failed} of {planned} runs failed, first {name}: {cause}")
        spec.exit_code(402, "ERROR_TRAINING_FAILED", message="The runs are stored, but training failed: {cause}")
        spec.exit_code(403, "ERROR_CANNOT_START_RUN", message="{name} could not start: {cause}")

    @staticmethod
    def _validate(inputs: Any, _: Any) -> None:
        """Refuse before anything is stored, unless a parent work chain has yet to fill one of the ports."""
        if {"code", "settings", "options", "design", "recipes", "label", "train"} <= set(inputs):
            CampaignPlan(inputs).check()

    @classmethod
    def get_builder_from_protocol(cls, code: Any, elements: Sequence[str] = (), **choices: Any) -> ProcessBuilder:
        """A builder for the training set of ``elements``. The ``choices`` are the fields of a `CampaignRequest`."""
        return CampaignRequest(cls.get_builder(), code, **choices).for_elements(elements)

    @classmethod
    def get_builder_from_model(cls, model: orm.ArrayData, add: Any = (), **changes: Any) -> ProcessBuilder:
        """A builder that computes only ``add``, and retrains under the model's label; ``changes`` as above."""
        return CampaignRequest(cls.get_builder(), add=add, **changes).for_model(model)

    @property
    def plan(self) -> CampaignPlan:
        return CampaignPlan(self.inputs)

    @property
    def ledger(self) -> Ledger:
        return Ledger.of(self.node)  # a copy, which has to be saved

    @property
    def is_hopeless(self) -> bool:
        """Whether all that this campaign computed itself has failed, and often enough."""
        failed, finished = map(self.ledger.in_state, ("failed", "finished"))
        return len(failed) >= _HOPELESS and all(run.reused or run.for_width for run in finished)

    @property
    def spectra(self) -> list[orm.ArrayData]:
        """Those at hand and those of the kept runs. One at hand goes if a rival has proved lower in energy."""
        computed = [run.process.outputs.dos for run in self.ledger.in_state("finished")]
        at_hand = [node for node in self.plan.spectra if node not in computed]
        return list(dict.fromkeys(at_hand + [run.process.outputs.dos for run in self.ledger.kept()]))

    def setup(self) -> None:
        """Open the ledger, and take the label ``LABEL:campaign`` from any earlier campaign."""
        if not self.node.label:
            self.node.label = f"{self.plan.label}:campaign"
            for earlier in campaigns_labelled(self.plan.label):
                if earlier.label == self.node.label and earlier.pk != self.node.pk:
                    earlier.label += f"-{earlier.pk}"
        Ledger(self.plan.first_runs(), self.plan.request).save(self.node)

    def has_new_runs(self) -> bool:
        return self.ctx.get("inspected") != len(self.ledger.runs)

    def should_run_dft(self) -> bool:
        states = self.ledger.states()
        return "running" in states or ("waiting" in states and not self.is_hopeless)

    def run_dft(self) -> ExitCode | None:
        """Fill the free slots, and wait until any run ends. Slabs wait for their bulk cells."""
        ledger = self.ledger
        for run in [] if self.is_hopeless else ledger.in_state("waiting"):
            running = ledger.in_state("running")
            awaits_width = not run.for_width and any(other.for_width for other in running)
            if awaits_width or len(running) >= self.inputs.max_concurrent.value:
                break
            try:
                self._start(run, ledger)
            except InputError as error:
                return self.exit_codes.ERROR_CANNOT_START_RUN.format(name=run.name, cause=error)
        for run in ledger.in_state("running"):
            self.to_context(awaited=run.process)
        return None

    def _on_awaitable_finished(self, awaitable: Any) -> None:
        """Go on after the first of the awaited processes. AiiDA itself can only wait for all, which idles the slots."""
        if awaitable in self._awaitables:  # Otherwise an earlier step awaited it.
            self._awaitables = [awaitable]
            super()._on_awaitable_finished(awaitable)

    def _start(self, run: CampaignRun, ledger: Ledger) -> None:
        needed = [recipe.name for recipe in self.plan.bulk_recipes(run.recipe).values()]
        bulk = {other.name: other.process for other in ledger.runs if other.name in needed}
        for name, process in bulk.items():
            if not process.is_finished_ok:
                raise InputError(f"its width comes from {name}, which failed. {cause_of_failure(process)}")
        _, builder, earlier = self.plan.prepare(run, bulk, record=True)
        process = earlier or self.submit(builder)
        run.uuid, run.reused = process.uuid, process.caller != self.node
        ledger.save(self.node)
        self.report(f"{'reusing' if run.reused else 'launched'} {run.name}: {process.process_label}<{process.pk}>")

    def inspect_dft(self) -> ExitCode | None:
        """Report the failures, and give up unless enough spectra remain, with every element among them."""
        failed, self.ctx.inspected = self.ledger.in_state("failed"), len(self.ledger.runs)
        for run in failed:
            self.report(f"{run.name} failed, <{run.process.pk}>: {cause_of_failure(run.process)}")
        if not failed or "model" in self.ctx:  # A model that was trained outlives the failure of runs picked for it.
            return None
        wanted = {element for run in failed for element in run.process.inputs.structure.get_symbols_set()}
        present = {element for node in self.spectra for element in node.base.attributes.get("elements")}
        is_enough = wanted <= present and (self.plan.design.scheme == "cheapest" or len(self.spectra) >= _ENOUGH)
        if self.ledger.kept() and (is_enough or not self.should_train()):
            return None
        first = {"name": failed[0].name, "cause": cause_of_failure(failed[0].process)}
        return self.exit_codes.ERROR_TOO_FEW_RUNS.format(failed=len(failed), planned=self.ctx.inspected, **first)

    def should_train(self) -> bool:
        return self.inputs.should_train.value

    def run_train(self) -> ToContext | ExitCode | None:
        """Train on all that there is, unless that very model exists."""
        spectra, self.ctx.training = self.spectra, None
        try:
            fingerprint = checked_runs(spectra, self.plan.training, self.plan.prior).fingerprint
        except InputError as error:
            return self.exit_codes.ERROR_TRAINING_FAILED.format(cause=error)
        if (model := same_model(fingerprint, spectra, self.plan.label)) and (validation := validation_of(model)):
            self.ctx.update(model=model, validation=validation)
            return None
        inputs = self.exposed_inputs(TrainWorkChain, "train") | {"metadata": {"call_link_label": "train"}}
        return ToContext(training=self.submit(TrainWorkChain, spectra=spectra_inputs(spectra), **inputs))

    def inspect_train(self) -> ExitCode | None:
        if training := self.ctx.training:
            if not training.is_finished_ok:
                return self.exit_codes.ERROR_TRAINING_FAILED.format(cause=cause_of_failure(training))
            self.ctx.update(model=training.outputs.model, validation=training.outputs.validation)
        if (error := error_of(self.ctx.validation)) is not None:
            self.report(f"the cross-validated error is {error:.3f}")
        return None

    def add_runs(self) -> None:
        """Given a target error, add the runs of the next composition to the ledger, or note why there are none."""
        if "target_error" not in self.inputs or self.has_new_runs():  # as when a crash makes this step run twice
            return
        ledger, error, plan = self.ledger, error_of(self.ctx.validation), self.plan
        known, tried = from_node(self.ctx.model).training.systems, {run.target for run in ledger.runs}
        new = plan.runs_of(next_recipes(plan.design, known, tried, Effort.of(plan.settings)))
        if error is not None and error <= self.inputs.target_error.value:
            ledger.stopped = "target"
        elif self.is_hopeless or not new:
            ledger.stopped = "failures" if self.is_hopeless else "compositions"
        elif sum(not run.for_width for run in ledger.runs + new) > self.inputs.budget.value:
            ledger.stopped = "budget"
        else:
            ledger.runs += [run for run in new if all(run.name != other.name for other in ledger.runs)]
        ledger.save(self.node)

    def results(self) -> None:
        """Group the spectra, label the model and attach the outputs."""
        ledger, label = self.ledger, self.plan.label
        ledger.group = f"{label}:runs-{self.node.pk}"
        orm.Group.collection.get_or_create(ledger.group)[0].add_nodes(self.spectra)
        ledger.save(self.node)
        self.out_many({f"spectra.{run.name}": run.process.outputs.dos for run in ledger.kept()})
        if self.should_train():
            try:
                assign_label(self.ctx.model, label, self.plan.may_replace)
            except InputError:  # Another command has taken the label meanwhile.
                assign_label(self.ctx.model, f"{label}-{self.node.pk}", replace=True)
            self.report(f"the model is {self.ctx.model.label}")
            self.out_many({"model": self.ctx.model, "validation": self.ctx.validation})
