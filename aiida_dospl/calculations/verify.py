"""Recomputing a model or its result from the stored training spectra and settings. Nothing is stored."""

import logging
import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from aiida import orm
from aiida.orm.implementation.utils import clean_value

from aiida_dospl.calculations import steps
from aiida_dospl.core.curves import UNITS
from aiida_dospl.errors import InputError
from aiida_dospl.model import Model, Screen, Settings
from aiida_dospl.model.model import PRETRAINED_FILE, check_runs, method_of
from aiida_dospl.nodes import from_node, lookup, node_to_record, to_node
from aiida_dospl.nodes.lookup import SPECTRA, check_kind, kind_of, parent
from aiida_dospl.nodes.pretrained import pretrained_uuid
from aiida_dospl.record import Record
from aiida_dospl.structures.system import System

KINDS = ("model", "prediction", "predictions", "screen")
TOLERANCE = 1e-3
"""Of the peak."""
_MOST_PROBES, _MOST_SOLVED = 30, 3  # training systems at which models are compared, without and with a band model
_STRETCH = 1.005  # so that a training cell is solved, and not answered by its own spectrum
_FIGURES = [*(name for name in UNITS if name != "upper_edge"), "band_centre_std"]  # the edge jumps by whole bins
_LOG = logging.getLogger(__name__)


def verify(node: Any) -> dict[str, Any]:
    """Train again, predict again, and compare with what is stored.

    ``differences`` has the largest of each comparison as a share of its peak, which is None if the two sides are of
    different things. ``outcome`` is ``verified`` if the ``largest`` of all is under :data:`TOLERANCE`, and otherwise
    ``damaged``. What an earlier version of the method made is only checked against its spectra and its own curves,
    and if it passes, the outcome is ``method changed``.
    """
    check_kind(node, *KINDS)
    model = node if kind_of(node) == "model" else parent(node, "model")
    stored, spectra = from_node(model, "model"), lookup.training_spectra(model)
    if spectra:
        differences, again = _of_training(model, stored, [from_node(spectrum, *SPECTRA) for spectrum in spectra])
    else:  # A library takes far too long to fit. That of another release is not even at hand.
        differences, again = _of_bundled(model) if model.uuid == pretrained_uuid() else {}, stored
    if node is not model:
        differences |= _of_result(node, to_node(again), stored.is_outdated)
    largest = max(differences.values(), default=0.0)
    is_comparable = bool(differences) and not stored.is_outdated
    outcome = "damaged" if largest >= TOLERANCE else "verified" if is_comparable else "method changed"
    finite = {name: gap if gap < math.inf else None for name, gap in (differences | {"largest": largest}).items()}
    figures = {"largest": finite.pop("largest"), "differences": finite, "tolerance": TOLERANCE}
    made_with, trained_with = (made.creator.base.attributes.get("version", {}).get("plugin") for made in (node, model))
    about = {"pk": node.pk, "model": model.pk, "spectra": len(spectra), "trained_with": trained_with}
    return about | figures | {"made_with": made_with, "outcome": outcome, "verified": outcome == "verified"}


def _of_training(model: orm.Node, stored: Model, spectra: list[Any]) -> tuple[dict[str, float], Model]:
    """A model against its spectra and against a new fit, which is returned. An outdated one has no fit to compare."""
    settings = parent(parent(lookup.first_version(model), "digitized"), "settings")
    prior = lookup.prior_of(model)
    chosen = Settings.of(settings.get_dict() | {"prior": None})
    training = check_runs(spectra, chosen, stored.training.prior).digitize()
    same = stored.settings == training.settings and stored.elements == training.elements
    gaps = {"training curves": _difference(stored.training.values, training.values) if same else math.inf}
    if prior and stored.training.prior:  # The model holds a copy of it.
        linked = node_to_record(prior, "model").part("bands").arrays
        gaps["prior"] = _of_arrays(stored.training.prior.arrays, linked)
    if stored.is_outdated:
        return gaps, stored
    _LOG.info("Training again on %d spectra", len(spectra))
    return gaps | {"model's curves": _of_models(stored, again := Model(method_of(training)))}, again


def _of_bundled(model: orm.Node) -> dict[str, float]:
    """The pretrained model and its library against the file that this release bundles."""

    def gap(node: orm.Node, bundled: Record) -> float:
        stored = node_to_record(node)
        return (
            _of_arrays(stored.arrays, bundled.arrays)
            if stored.attributes == clean_value(bundled.attributes)
            else math.inf
        )

    bundled = Record.load(PRETRAINED_FILE)
    return {"bundled model": gap(model, bundled), "library": gap(parent(model, "digitized"), bundled.part("training"))}


def _of_result(node: Any, model: orm.ArrayData, is_outdated: bool) -> dict[str, float]:
    """A result against the same step with another ``model``; or, if outdated, its figures against its own curves."""
    if is_outdated:
        result = from_node(node)
        if kind_of(node) == "screen":
            return {}  # It holds no curves.
        is_same = getattr(result, "fingerprint", None) == node.base.attributes.get("fingerprint", None)
        return {"figures against curves": max(_of_predictions(node, to_node(result)).values()) if is_same else math.inf}
    inputs = node.creator.base.links.get_incoming(orm.Data).nested() | {"model": model}
    # `predict` does both of the paper's stages, and solves what it finds in no table.
    inputs = {link: given for link, given in inputs.items() if link != "surfaces" and kind_of(given) != "table"}
    if kind_of(node) == "screen":
        return _of_screens(from_node(node), steps.search_of(**inputs).run())
    stack = steps.predict_many if "targets" in inputs else steps.predict_surfaces
    return _of_predictions(node, (steps.predict if kind_of(node) == "prediction" else stack).compute(**inputs))


def _difference(stored: Any, again: Any, floor: float = 0) -> float:
    """The largest, as a share of the peak of ``again``, or of ``floor`` if that is more. None is undefined."""
    stored, again = np.array(stored, dtype=float), np.array(again, dtype=float)
    if stored.shape != again.shape or (np.isfinite(stored) != (known := np.isfinite(again))).any():
        return math.inf
    gap, peak = abs(stored[known] - again[known]).max(initial=0), abs(again[known]).max(initial=floor)
    return float(gap / peak) if peak else math.inf if gap else 0.0


def _of_arrays(stored: dict[str, np.ndarray], original: dict[str, np.ndarray]) -> float:
    """Of arrays by name that should be copies."""
    if stored.keys() != original.keys():
        return math.inf
    unequal = [(stored[name], rows) for name, rows in original.items() if not np.array_equal(stored[name], rows)]
    return max((_difference(*pair) if pair[0].dtype.kind == "f" else math.inf for pair in unequal), default=0.0)


def _of_curves(stored: dict[str, Any], again: dict[str, Any]) -> float:
    """Of two sets of arrays by name. The error band is measured against the curve's peak."""
    floors = {"axis": 0, "values": 0, "site_values": 0, "fractions": 0, "std": abs(again["values"]).max()}
    return max(_difference(stored.get(name), again.get(name), floor) for name, floor in floors.items())


def _of_models(stored: Model, again: Model) -> float:
    """By what they predict, as equal models may differ in the signs and order of their components."""
    most = _MOST_PROBES if again.bands.reason else _MOST_SOLVED
    systems: list[Any] = again.training.systems[:: (len(again.training) - 1) // most + 1]
    if again.bands.reason:
        for one, other in pairwise(systems.copy()):  # and half way between them
            amounts = {e: one.fractions.get(e, 0) + other.fractions.get(e, 0) for e in again.elements}
            systems.append(System({e: x for e, x in amounts.items() if x}, shape=one.shape, miller=one.miller))
    else:
        systems = [replace(run.cell, lattice=run.cell.lattice * _STRETCH) if run.cell else run for run in systems]
    gaps = [_of_curves(_curves(stored, system), expected) for system in systems if (expected := _curves(again, system))]
    return max(gaps, default=math.inf)


def _curves(model: Model, system: System) -> dict[str, Any]:
    """The arrays of a prediction by name; none if the model refuses it."""
    try:
        return vars(model.predict(system, extrapolate=True))
    except InputError:
        return {}


def _of_predictions(*nodes: orm.Node) -> dict[str, float]:
    """The curves, and the figures that queries and tables show."""
    stored, again = map(node_to_record, nodes)
    one, other = stored.attributes | stored.arrays, again.attributes | again.arrays
    same = all(one.get(name) == other.get(name) for name in ("formula", "miller", "elements"))
    figures = max(_difference(one.get(name), other.get(name), 1) for name in _FIGURES) if same else math.inf
    return {"predicted curves": _of_curves(stored.arrays, again.arrays), "predicted figures": figures}


def _of_screens(stored: Screen, again: Screen) -> dict[str, float]:
    """Candidate by candidate, as near ties may change places, and then rank by rank."""

    def columns(found: Screen) -> list[Any]:
        order = np.lexsort([*found.fractions.T, found.case_index, *([found.names] if len(found.names) else [])])
        figures = (found.figures.get(name) for name in (*_FIGURES, "sigma"))
        return [found.fractions[order], *(None if column is None else column[order] for column in figures)]

    figures = max(_difference(one, other, 1) for one, other in zip(columns(stored), columns(again), strict=True))
    one, other = (
        found.values if again.target is None else abs(found.values - again.target) for found in (stored, again)
    )
    return {"candidates' figures": figures, "ranking": _difference(one, other, 1)}
