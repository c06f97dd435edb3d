"""From stored spectra to a cross-validated model."""

import logging
from collections.abc import Iterable
from typing import Any

from aiida import orm
from aiida.engine import ExitCode, ProcessBuilder, WorkChain, if_, run_get_node
from plumpy import KilledError

from aiida_dospl.calculations import steps
from aiida_dospl.calculations.recording import sharing_work, step_key
from aiida_dospl.calculations.steps import checked_runs
from aiida_dospl.calculations.store import store_validation
from aiida_dospl.errors import InputError
from aiida_dospl.model import Settings, ValidateOptions
from aiida_dospl.model.training import CheckedRuns
from aiida_dospl.nodes.inputs import spectra_inputs
from aiida_dospl.nodes.lookup import (
    PRETRAINED,
    assign_label,
    check_label,
    exclusively,
    find_group,
    group_spectra,
    model_key,
    remember,
    same_model,
)

_LOG = logging.getLogger(__name__)


def validate_inputs(inputs: Any, namespace: Any) -> str | None:
    """Refuse before anything is stored. A work chain that supplies the spectra itself gets the settings checked."""
    try:
        Settings.of(inputs.get("settings", {}))
        ValidateOptions.of(inputs.get("validation", {}))
        if "spectra" in namespace:
            checked_runs(inputs.get("spectra", {}).values(), inputs.get("settings", {}), inputs.get("prior"))
    except InputError as error:
        return str(error)
    return None


class TrainWorkChain(WorkChain):
    """Digitize, learn the band model, run the PCA, fit and cross-validate."""

    @classmethod
    def define(cls, spec: Any) -> None:
        super().define(spec)
        spec.input_namespace("spectra", valid_type=orm.ArrayData, dynamic=True, help="The training DOS, by any names.")
        spec.input("settings", valid_type=orm.Dict, default=orm.Dict, help="Any of the fields of `Settings`.")
        spec.input("prior", valid_type=orm.ArrayData, required=False, help="A model to start from, not the pretrained.")
        spec.input("validation", valid_type=orm.Dict, default=orm.Dict, help="`folds`: the most refits, 5 by default.")
        spec.inputs.validator = validate_inputs
        validate = if_(cls.should_validate)(cls.run_validate)  # type: ignore[arg-type]
        spec.outline(cls.run_digitize, cls.run_bands, cls.run_pca, cls.run_fit, validate, cls.results)
        spec.output("model", valid_type=orm.ArrayData, help="All that `predict` needs.")
        spec.output("basis", valid_type=orm.ArrayData, help="The principal components.")
        spec.output("validation", valid_type=orm.ArrayData, required=False, help="Its cross-validated error.")
        spec.exit_code(401, "ERROR_TRAINING_FAILED", message="The step `{step}` refused its inputs: {cause}")
        spec.exit_code(402, "ERROR_VALIDATION_FAILED", message="The step `{step}` refused its inputs: {cause}")

    @classmethod
    def get_builder_from_spectra(
        cls, spectra: str | orm.Group | Iterable[orm.Node], folds: int = 5, **settings: Any
    ) -> ProcessBuilder:
        """A builder for a group, its label or a list of DOS nodes; the keyword arguments are those of ``fit``.

        Their ``prior`` is ``pretrained``, None or a model's node.
        """
        group = find_group(spectra) if isinstance(spectra, str) else spectra
        nodes = group_spectra(group) if isinstance(group, orm.Group) else list(group)
        builder, runs = cls.get_builder(), _runs(nodes, **settings)
        builder.settings = orm.Dict(runs.settings.as_dict())
        if runs.settings.prior not in (None, PRETRAINED):
            builder.prior = steps.current(settings["prior"])
        builder.spectra = spectra_inputs(nodes)
        builder.validation = orm.Dict(ValidateOptions.of({"folds": folds}).as_dict())
        return builder

    def run_digitize(self) -> ExitCode | None:
        """Put the spectra on one grid, with every setting, defaults included, as an input."""
        spectra, prior = self.inputs.spectra.values(), self.inputs.get("prior")
        runs = checked_runs(spectra, self.inputs.settings, prior)
        self.ctx.key, settings = model_key(runs.fingerprint, spectra), _completed(self.inputs.settings, runs.settings)
        inputs = spectra_inputs(spectra) | ({"prior": prior} if prior and runs.prior else {})
        return self._run("digitized", steps.digitize, settings=settings, **inputs)

    def run_bands(self) -> ExitCode | None:
        """Learn the band model."""
        return self._run("bands", steps.bands, digitized=self.ctx.digitized)

    def run_pca(self) -> ExitCode | None:
        """Find the principal components."""
        return self._run("basis", steps.pca, digitized=self.ctx.digitized, bands=self.ctx.bands)

    def run_fit(self) -> ExitCode | None:
        """Fit the coefficients."""
        return self._run("model", steps.fit, self.ctx.key, **{n: self.ctx[n] for n in ("digitized", "bands", "basis")})

    def should_validate(self) -> bool:
        """A library of many elements is cross-validated in its fit."""
        return steps.is_validated_apart(self.ctx.model)

    def run_validate(self) -> ExitCode | None:
        """Cross-validate."""
        options = _completed(self.inputs.validation, ValidateOptions.of(self.inputs.validation))
        inputs = {"model": self.ctx.model, "options": options}
        return self._run("validation", steps.validate, step_key(steps.validate, inputs), **inputs)

    def results(self) -> None:
        """Attach the outputs."""
        self.out_many({name: self.ctx[name] for name in ("model", "basis", "validation") if name in self.ctx})

    def _run(self, output: str, step: Any, key: str = "", **inputs: Any) -> ExitCode | None:
        """Run a step. A repeat of the request with this ``key`` will find its result."""
        _LOG.info("Running %s", step.__name__)
        try:
            result, node = step.run_get_node(**inputs, metadata={"call_link_label": step.__name__})
        except KilledError:
            self.kill(msg_text="Interrupted.")
            return None
        if node.exit_status:
            code = "ERROR_VALIDATION_FAILED" if output == "validation" else "ERROR_TRAINING_FAILED"
            return self.exit_codes[code].format(step=step.__name__, cause=node.exit_message)
        if key:
            remember(result, key)
        self.ctx[output] = result
        return None


def _runs(spectra: list[Any], prior: Any = PRETRAINED, **settings: Any) -> CheckedRuns:
    """The checked runs for a ``prior`` that is a node, as well as for one that is a setting."""
    if isinstance(prior, orm.Node):
        return checked_runs(spectra, settings, steps.current(prior))
    return checked_runs(spectra, settings | {"prior": prior})


def _completed(given: orm.Dict, complete: Settings | ValidateOptions) -> orm.Dict:
    """The given node if it leaves nothing to a default, or else a new one."""
    return given if given.get_dict() == complete.as_dict() else orm.Dict(complete.as_dict())


@sharing_work()
def train_model(
    spectra: list[Any], label: str, replace: bool = False, folds: int = 5, **settings: Any
) -> tuple[orm.ArrayData, bool]:
    """Run the work chain and label its model, unless that model exists. Returns it, and whether it is new."""
    fingerprint = _runs(spectra, **settings).fingerprint
    earlier = same_model(fingerprint, spectra, label)
    check_label(label, replace or bool(earlier and earlier.label))
    if earlier and steps.is_validated_apart(earlier):
        store_validation(earlier, folds=folds)  # which is new for other folds, or after an interruption
    elif not earlier:
        _, chain = run_get_node(TrainWorkChain.get_builder_from_spectra(spectra, folds, **settings))
        if not chain.is_finished_ok:
            raise InputError(chain.exit_message)
    with exclusively():
        if model := same_model(fingerprint, spectra, label):
            assign_label(model, label, replace)
            return model, not earlier
    return train_model(spectra, label, replace, folds, **settings)  # Another command gave this model another label.
