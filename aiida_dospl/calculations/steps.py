"""The pipeline's steps as calcfunctions, and the functions that read and check their inputs."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from aiida import orm

from aiida_dospl import __version__
from aiida_dospl import model as pipeline
from aiida_dospl.calculations.recording import compute_and_store, once, step
from aiida_dospl.errors import InputError
from aiida_dospl.model import PredictOptions, ScanOptions, ScreenOptions, Settings, ValidateOptions
from aiida_dospl.model.model import check_runs, method_of
from aiida_dospl.model.screening import Search
from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import CheckedRuns
from aiida_dospl.nodes import from_node, system_from_node, system_node, to_node
from aiida_dospl.nodes.inputs import check_stacked, spectrum_from_raw, stacked, stacked_structures, targets_from_node
from aiida_dospl.nodes.lookup import (
    PRETRAINED,
    SPECTRA,
    earlier_results,
    kind_of,
    name_of,
    parent,
    request_key,
    result_label,
    structure_name,
)
from aiida_dospl.nodes.pretrained import pretrained_node, pretrained_uuid

SystemNode = orm.StructureData | orm.Str
_LOG = logging.getLogger(__name__)
_PREDICT: Any = lambda: orm.Dict(PredictOptions().as_dict())  # noqa: E731, as AiiDA wants a new node for each call
_VALIDATE: Any = lambda: orm.Dict(ValidateOptions().as_dict())  # noqa: E731
opened = once(from_node)
"""The object in a node, which the checks and the steps of one command share."""


@step
def make_dos(raw: orm.ArrayData, system: SystemNode, settings: orm.Dict) -> orm.ArrayData:
    """A DOS, or another spectrum, from parsed arrays, its structure or formula, and its DFT settings."""
    return to_node(spectrum_from_raw(raw, system, settings))


def checked_runs(spectra: Iterable[orm.Node], settings: Any, prior: Any = None) -> CheckedRuns:
    """Refuse what :func:`digitize` would, without binning anything. ``prior`` is a model's node."""
    return _checked_runs(list(spectra), Settings.of(dict(settings)).as_dict(), prior)


@once
def _checked_runs(spectra: list[orm.Node], settings: dict[str, Any], prior: Any) -> CheckedRuns:
    samples = [opened(node, *SPECTRA) for node in spectra]
    return check_runs(samples, Settings.of(settings), prior and opened(prior, "model").as_prior())


@step
def digitize(settings: orm.Dict, prior: orm.ArrayData | None = None, **spectra: orm.ArrayData) -> orm.ArrayData:
    """Check the training spectra, and put them on one grid. The pretrained model is linked unasked, if it is used."""
    return to_node(checked_runs(spectra.values(), settings, prior).digitize())


@step
def bands(digitized: orm.ArrayData) -> orm.ArrayData:
    """Learn the band model, or record why there is none."""
    return to_node(_method(digitized).bands)


@step
def pca(digitized: orm.ArrayData, bands: orm.ArrayData) -> orm.ArrayData:
    """The principal components of the spectra, less what the band model explains."""
    return to_node(_method(digitized, bands=bands).basis)


@step
def fit(digitized: orm.ArrayData, bands: orm.ArrayData, basis: orm.ArrayData) -> orm.ArrayData:
    """Learn how the coefficients follow from the system."""
    return to_node(pipeline.Model(_method(digitized, bands=bands, basis=basis)))


def _method(digitized: orm.ArrayData, **parts: orm.ArrayData) -> Any:
    """The method with the parts that it has learned. Those of other spectra or settings would give a wrong model."""
    training = opened(digitized, "digitized")
    learned = {kind: opened(node, kind) for kind, node in parts.items()}
    for kind, node in parts.items():
        if parent(node, "digitized").base.attributes.get("fingerprint") != training.fingerprint:
            source = f"other spectra or settings than {name_of(digitized)}"
            raise InputError(f"{name_of(node)} was learned from {source}: give the {kind} of that one.")
    return method_of(training, **learned)


@step
def renew(model: orm.ArrayData, prior: orm.ArrayData | None = None) -> orm.ArrayData:
    """Fit a model of an earlier method again, from the spectra that it holds. A pretrained ``prior`` is linked too."""
    return to_node(opened(model, "model").renewed)


@step
def validate(model: orm.ArrayData, options: orm.Dict = _VALIDATE) -> orm.ArrayData:
    """Cross-validate a model, leaving out whole compositions."""
    return to_node(pipeline.validate(opened(model, "model"), **ValidateOptions.of(options.get_dict()).as_dict()))


def is_validated_apart(node: orm.ArrayData) -> bool:
    """Whether :func:`validate` takes this model. A library of many elements is cross-validated in its fit."""
    return not opened(node, "model").training.is_library


@step
def scan(model: orm.ArrayData, options: orm.Dict, **spectra: orm.ArrayData) -> orm.ArrayData:
    """Cross-validate a model's training spectra with other numbers of components and other grids."""
    samples = [opened(node, *SPECTRA) for node in spectra.values()]
    return to_node(pipeline.scan(samples, opened(model, "model"), **ScanOptions.of(options.get_dict()).as_dict()))


@once
def target_of(model: orm.ArrayData, system: orm.Data, options: orm.Dict) -> Targets:
    """What the inputs of :func:`predict` ask for. This is quick, and refuses all that needs no solving."""
    return opened(model, "model").target(system_from_node(system), **PredictOptions.of(options.get_dict()).as_dict())


@once
def targets_of(model: orm.ArrayData, targets: orm.ArrayData, options: orm.Dict) -> list[Targets]:
    """The same for :func:`predict_many`."""
    return opened(model, "model").targets(targets_from_node(targets), **PredictOptions.of(options.get_dict()).as_dict())


@step
def tabulate(model: orm.ArrayData, alloys: orm.ArrayData) -> orm.ArrayData:
    """The curves of the random alloys between which formulas are interpolated."""
    systems = zip(alloys.base.attributes.get("names", []), targets_from_node(alloys), strict=True)
    return to_node(opened(model, "model").method.table(dict(systems)))


def _use_tables(model: orm.ArrayData, inputs: dict[str, Any]) -> dict[str, Any]:
    """Give the model the tables among these inputs, and return the others."""
    for link in (tables := [link for link, node in inputs.items() if _is_table(node)]):
        opened(model, "model").method.use_table(opened(inputs[link], "table"))
    return {link: node for link, node in inputs.items() if link not in tables}


def _is_table(node: Any) -> bool:
    return isinstance(node, orm.Node) and kind_of(node) == "table"


@step
def predict(
    model: orm.ArrayData, system: SystemNode, options: orm.Dict = _PREDICT, **tables: orm.ArrayData
) -> orm.ArrayData:
    """The curve of one structure or formula. The tables that a formula needs are made and linked unasked."""
    if wrong := _use_tables(model, tables):
        raise InputError(f"The input {min(wrong)} is no table: leave it out, or correct its name.")
    target = target_of(model, system, options)
    _LOG.info("Predicting %s", target.system)
    return to_node(opened(model, "model").answer(target))


@step
def predict_many(
    model: orm.ArrayData, targets: orm.ArrayData, options: orm.Dict = _PREDICT, **linked: orm.Data
) -> orm.ArrayData:
    """The curves of many targets, stacked in one node. Their structures and tables are linked unasked."""
    check_stacked(targets, _use_tables(model, linked))
    trained, batches = opened(model, "model"), targets_of(model, targets, options)
    count = sum(map(len, batches))

    def estimate(batch: Targets) -> Any:
        if batch.system.cell and batch.rows[0] % (count // 100 + 1) == 0:  # a hundred lines at most
            _LOG.info("Predicting %s, %d of %d", batch.system, batch.rows[0] + 1, count)
        return trained.method.estimate(batch)

    return to_node(trained.answer_many(batches, estimate))


@step
def predict_surfaces(model: orm.ArrayData, system: SystemNode, options: orm.Dict = _PREDICT) -> orm.ArrayData:
    """The first of the paper's two stages for an alloy surface: the alloy's low-index surfaces."""
    return to_node(opened(model, "model").first_stage(target_of(model, system, options)))


@step
def predict_facet(
    surfaces: orm.ArrayData, model: orm.ArrayData, system: SystemNode, options: orm.Dict = _PREDICT
) -> dict[str, orm.ArrayData]:
    """The second stage: the PCA of the low-index surfaces, and the surface that is interpolated from them."""
    trained, target = opened(model, "model"), target_of(model, system, options)
    basis, estimate = trained.method.second_stage(target, opened(surfaces, "predictions").values)
    return {"basis": to_node(basis), "result": to_node(trained.answer(target, estimate))}


@step
def score(
    prediction: orm.ArrayData,
    reference: orm.ArrayData,
    model: orm.ArrayData,
    waive: orm.List = lambda: orm.List([]),  # type: ignore[assignment]
) -> orm.ArrayData:
    """Sigma against a computed or measured spectrum, and whether that was in the model's training set."""
    curves = opened(prediction, "prediction"), opened(reference, *SPECTRA)
    return to_node(pipeline.score(*curves, opened(model, "model"), waive.get_list()))


@step
def screen(
    model: orm.ArrayData,
    options: orm.Dict,
    reference: orm.ArrayData | None = None,
    candidates: orm.ArrayData | None = None,
    **linked: orm.Data,
) -> orm.ArrayData:
    """Rank a grid of compositions, or stacked candidates, or structures, by the fields of ``ScreenOptions``."""
    return to_node(search_of(model, options, reference, candidates, **_use_tables(model, linked)).run())


@once
def search_of(model: Any, options: Any, reference: Any = None, candidates: Any = None, **structures: Any) -> Search:
    """What the inputs of :func:`screen` ask for. This is quick, and refuses all that the screen would."""
    if candidates is not None:
        check_stacked(candidates, structures)
        systems: Any = targets_from_node(candidates)
        names = candidates.base.attributes.get("names", [])
    elif wrong := [link for link, node in structures.items() if not isinstance(node, orm.StructureData)]:
        raise InputError(f"The input {wrong[0]} is no StructureData: give one, or correct the input's name.")
    else:
        systems = [structures[link] for link in sorted(structures)] or None
        names = [structure_name(structure) for structure in systems or ()]
    like = None if reference is None else opened(reference, *SPECTRA, "prediction")
    return Search(opened(model, "model"), systems, like, names, ScreenOptions.of(options.get_dict()))


@step
def pick(screen: orm.ArrayData, rank: orm.Int) -> dict[str, orm.Data]:
    """The ``system`` and ``options`` with which ``predict`` gives the curve of a candidate; the best has rank 1."""
    found, row = opened(screen, "screen"), rank.value - 1
    options = PredictOptions.of(found.predict_options(row)).as_dict()
    return {"system": system_node(found.system(row)), "options": orm.Dict(options)}


@step
def build_structure(recipe: orm.Dict, **bulk: orm.StructureData) -> orm.StructureData:
    """The bulk cell or slab that ``recipe``, the fields of a ``Recipe``, describes.

    ``bulk`` links the relaxed cells that the recipe's volume was taken from.
    """
    from aiida_dospl.structures.build import Recipe  # ASE's builders take half a second to import

    parsed = Recipe(**recipe.get_dict())
    return orm.StructureData(ase=parsed.build(), label=parsed.name)


# The inputs that are linked unasked, whoever calls a step.


@once
def current(model: orm.ArrayData) -> orm.ArrayData:
    """The model or, if an earlier version of the method made it, the result of :func:`renew`, which runs once."""
    if not opened(model, "model").is_outdated:
        return model
    if found := earlier_results(key := request_key(model, "renewed", pretrained_uuid(), __version__)):
        _LOG.warning("%s is of an earlier version of the method, so %s answers.", name_of(model), name_of(found[0]))
        return found[0]
    uses_bundled = opened(model, "model").renewed.settings.prior == PRETRAINED
    prior = {"prior": pretrained_node(store=False)} if uses_bundled else {}
    return compute_and_store(renew, {"model": model, **prior}, partial(result_label, model, "renewed"), key)


def _with_prior(inputs: dict[str, Any]) -> dict[str, Any]:
    if inputs.get("prior"):
        return inputs | {"prior": current(inputs["prior"])}
    spectra = [node for node in inputs.values() if isinstance(node, orm.ArrayData)]
    uses_bundled = checked_runs(spectra, inputs.get("settings", {})).settings.prior == PRETRAINED
    return inputs | {"prior": pretrained_node(store=False)} if uses_bundled else inputs


def _with_model(inputs: dict[str, Any]) -> dict[str, Any]:
    return inputs | {"model": current(inputs["model"])} if "model" in inputs else inputs


def _with_tables(inputs: dict[str, Any]) -> dict[str, Any]:
    """Also the structures in a stack, and the model's tables that cover the request. One is made for what is left."""
    inputs, stack = _with_model(inputs), inputs.get("targets", inputs.get("candidates"))
    inputs |= stacked_structures(stack, inputs) if isinstance(stack, orm.ArrayData) else {}
    model, is_structure = inputs.get("model"), isinstance(inputs.get("system"), orm.StructureData)
    if not model or is_structure or opened(model, "model").bands.reason or any(map(_is_table, inputs.values())):
        return inputs
    request = {"options": _PREDICT()}
    for link, given in inputs.items():  # as the step will see them, since a caller may give a plain str or dict
        if link != "metadata" and given is not None:
            request[link] = given if isinstance(given, orm.Node) else orm.to_aiida_type(given)
    if "system" in request:
        batches = [target_of(model, request["system"], request["options"])]
    elif "targets" in request:
        batches = targets_of(model, request["targets"], request["options"])
    else:
        batches = [batch for _, batch in search_of(**request).batches]
    missing, tables = opened(model, "model").method.table_systems(batches), []
    key = request_key(model, "table", __version__)
    for table in earlier_results(key) if missing else ():
        if found := missing.keys() & set(table.base.attributes.get("keys")):
            missing = {name: system for name, system in missing.items() if name not in found}
            tables.append(table)
    if missing:
        alloys, _ = stacked(list(missing.values()), list(missing))
        tables.append(compute_and_store(tabulate, {"model": model, "alloys": alloys}, str, key))
    return inputs | {f"table_{number}": table for number, table in enumerate(tables)}


digitize.process_class.add_implied_inputs = _with_prior
validate.process_class.add_implied_inputs = scan.process_class.add_implied_inputs = _with_model
for _step in predict, predict_many, screen:
    _step.process_class.add_implied_inputs = _with_tables
renew.process_class.is_shared = tabulate.process_class.is_shared = True
