"""Running the steps for a user. A repeated request returns its earlier result, and a new result gets a label."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from aiida import orm

from aiida_dospl import __version__, datasets
from aiida_dospl.calculations import steps
from aiida_dospl.calculations.recording import compute_and_store, result_of, run_step, sharing_work
from aiida_dospl.model import PredictOptions, ScanOptions, ScreenOptions
from aiida_dospl.model.screening.result import check_rank
from aiida_dospl.nodes import from_node, lookup, system_node
from aiida_dospl.nodes.inputs import raw_inputs, spectra_inputs, stacked
from aiida_dospl.nodes.lookup import earlier_results, parent, request_key, result_label, structure_name
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.system import System


def store_dos(spectrum: Spectrum, label: str | None = None) -> orm.ArrayData:
    """Store a Dos or Spectrum through ``make_dos``. If it is there already under this label, that node is returned.

    A StructureData that it was made with becomes its input.
    """
    inputs, label = raw_inputs(spectrum), spectrum.label if label is None else label
    details = spectrum.details | {"label": label, "sites": spectrum.site_values is not None}
    if spectrum.selection.is_everything:  # as in the keys that version 0.1.0 stored
        del details["selection"]
    if spectrum.material.cell and inputs["system"] is spectrum.material.cell.node:
        details["structure"] = inputs["system"].uuid
    key = request_key(spectrum.fingerprint, spectrum.quantity, spectrum.material, details)
    for node in earlier_results(key, label=label):
        stored = from_node(node).all_channels
        if all(np.array_equal(stored.get(name), rows) for name, rows in spectrum.all_channels.items()):
            return node
    return compute_and_store(steps.make_dos, inputs, lambda: label, key)


def store_experiment(name: str, group: str) -> list[tuple[orm.Group, list[orm.ArrayData]]]:
    """A bundled experiment's training spectra in the ``group``, and its test spectra in ``group-test``."""
    stored = []
    for label, spectra in zip((group, f"{group}-test"), datasets.load_experiment(name), strict=True):
        nodes = [store_dos(spectrum) for spectrum in spectra]
        members, _ = orm.Group.collection.get_or_create(label)
        members.add_nodes(nodes)
        stored.append((members, nodes))
    return stored


@sharing_work()
def store_predictions(
    model: orm.ArrayData, systems: Sequence[Any], names: Sequence[str] = (), check: Any = None, **options: Any
) -> list[orm.ArrayData]:
    """A prediction node for each formula or structure. A StructureData stays the prediction's own input.

    A Cell, as it is read from a file, is labelled by its entry of ``names``. ``check`` may refuse a new curve
    before it is stored.
    """
    chosen, requests = PredictOptions.of(options).as_dict(), []
    for system, name in zip_longest(systems, names):  # All are checked before the first is computed.
        node = system_node(system)
        asked = chosen.copy()
        name = name if isinstance(system, Cell) else None
        if isinstance(system, System) and not system.cell:  # The formula's node cannot hold these.
            asked.update(miller=asked["miller"] or system.miller, lattice=asked["lattice"] or system.lattice)
        inputs = {"model": steps.current(model), "system": node, "options": orm.Dict(asked)}
        target = steps.target_of(**inputs)
        origin = node if node is system or node.is_stored else name
        key = request_key(inputs["model"], target.system, asked, origin, __version__)
        alias = _title(target.system, chosen) if name else None  # A file's prediction is found by its system too.
        requests.append((inputs, key, _title(name or target.system, chosen), alias))
    predictions = []
    for inputs, key, title, alias in requests:
        if check and not earlier_results(key):
            check(from_node(steps.predict.compute(**inputs)))
        predictions.append(_prediction(inputs, partial(result_label, model, title), key))
        if alias and lookup.SYSTEM not in predictions[-1].base.extras.keys():  # noqa: SIM118, as it is no dict
            predictions[-1].base.extras.set(lookup.SYSTEM, alias)
    return predictions


@sharing_work()
def store_surface(model: orm.ArrayData, formula: str, miller: Any = None, **options: Any) -> tuple[Any, list[Any]]:
    """The prediction of a formula's surface, and those of the random slabs that show how its sites differ."""
    slabs = steps.opened(steps.current(model), "model").random_slabs(formula, miller, **options)
    (whole,) = store_predictions(model, [formula], miller=miller, **options)
    names = [f"{from_node(whole).material}:slab-{number + 1}" for number in range(len(slabs))]
    return whole, store_predictions(model, slabs, names, **options | {"lattice": None, "extrapolate": True})


def _prediction(inputs: dict[str, Any], label: Callable[[], str], key: str) -> orm.ArrayData:
    """The result of ``predict``. Where the method takes two stages, each is a step of its own."""
    if not steps.opened(inputs["model"], "model").method.first_stage(steps.target_of(**inputs)):
        return result_of(steps.predict, inputs, label, key)
    surfaces = result_of(steps.predict_surfaces, inputs, key=request_key(key, "surfaces"))
    return result_of(steps.predict_facet, inputs | {"surfaces": surfaces}, label, key)


def _title(system: System | str, options: dict[str, Any]) -> str:
    """The system, and the options that set it apart from the plain prediction."""
    sites, limits = options["sites"], options["limits"] and "{:g}..{:g}".format(*options["limits"])
    sites = sites if isinstance(sites, str) else "sites=" + ",".join(map(str, sites))
    flags = [name for name in ("strained", "rescale", "bare") if options[name]]
    parts = [str(system), options["lattice"], options["channel"], options["element"], sites, *flags, limits]
    return ":".join(part for part in parts if part and part != "all")


@sharing_work()
def store_stack(
    model: orm.ArrayData, systems: Sequence[Any], names: Sequence[str] = (), **options: Any
) -> orm.ArrayData:
    """The predictions of many formulas or structures in one node, from one node of targets and any StructureData."""
    targets, structures = stacked(systems, names)
    inputs = {"model": model, "targets": targets, "options": orm.Dict(PredictOptions.of(options).as_dict())}
    return result_of(steps.predict_many, inputs | structures, partial(result_label, model, f"{len(systems)}-systems"))


def store_score(prediction: orm.ArrayData, reference: orm.ArrayData, waive: Collection[str] = ()) -> orm.ArrayData:
    """Score a prediction against a stored spectrum."""
    lookup.check_kind(prediction, "prediction")
    lookup.check_kind(reference, *lookup.SPECTRA)
    inputs = {"prediction": prediction, "reference": reference, "model": parent(prediction, "model")}
    label = partial(result_label, prediction, f"vs:{reference.label or reference.pk}")
    return result_of(steps.score, inputs | {"waive": orm.List(sorted(waive))}, label)


@sharing_work()
def store_validation(model: orm.ArrayData, **options: Any) -> orm.ArrayData:
    """A model's cross-validation or, given ``components`` or ``grids``, a scan over those."""
    chosen = ScanOptions.of(options)
    if not (chosen.components or chosen.grids) or not steps.is_validated_apart(model):  # which refuses
        return result_of(steps.validate, {"model": model, "options": orm.Dict({"folds": chosen.folds})})
    spectra = spectra_inputs(lookup.training_spectra(model))
    return result_of(steps.scan, {"model": model, "options": orm.Dict(chosen.as_dict()), **spectra})


@sharing_work()
def store_screen(
    model: orm.ArrayData,
    systems: Sequence[Any] | None = None,
    names: Sequence[str] = (),
    like: orm.ArrayData | None = None,
    ranks: Sequence[int] = (),
    **options: Any,
) -> orm.ArrayData:
    """Screen a grid or a list of ``systems`` as ``MODEL:screen-N``. It must be long enough for the ``ranks``."""
    inputs: dict[str, Any] = {"model": steps.current(model), "options": orm.Dict(ScreenOptions.of(options).as_dict())}
    if like is not None:
        inputs["reference"] = like
    if systems is not None:
        if not len(names) and all(isinstance(system, orm.StructureData) for system in systems):
            names = [structure_name(node) for node in systems]
        candidates, structures = stacked(systems, names)
        inputs |= {"candidates": candidates, **structures}
    search = steps.search_of(**inputs)
    for rank in ranks:
        check_rank(rank, len(search))
    inputs["options"].set_dict(search.options.as_dict())  # with the step and the figure that were left to defaults
    return result_of(steps.screen, inputs, partial(result_label, model, "screen", numbered=True))


@sharing_work()
def store_candidates(screen: orm.ArrayData, ranks: Sequence[int]) -> list[orm.ArrayData]:
    """The predictions of a screen's candidates, which descend from that screen."""
    for rank in ranks:
        check_rank(rank, screen.base.attributes.get("count"))
    predictions = []
    for rank in ranks:
        if not (found := earlier_results(key := request_key(screen, rank, __version__))):
            model = steps.current(parent(screen, "model"))
            inputs = {"model": model, **run_step(steps.pick, screen=screen, rank=orm.Int(rank))}
            found = [_prediction(inputs, partial(result_label, screen, f"rank-{rank}"), key)]
        predictions.append(found[0])
    return predictions
