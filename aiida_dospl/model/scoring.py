"""Comparing a prediction with a computed or measured spectrum: the similarity sigma, equation (9) of Yeo et al."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aiida_dospl.core.curves import Descriptors, edges_of
from aiida_dospl.errors import InputError
from aiida_dospl.model.compatibility import check_same_quantity
from aiida_dospl.model.model import Model
from aiida_dospl.model.settings import Settings
from aiida_dospl.model.training import grid_edges, with_grid
from aiida_dospl.output import Result
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Dos, Spectrum, spectrum_from_record
from aiida_dospl.structures.composition import same_fractions

_SAME_SITE = 0.8  # A: how far an atom may have relaxed, and still be the one with that index in the other structure


def sigma(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """1 - |values - reference| / |reference|, with l2 norms over the last two axes, the rows and the points."""
    return 1 - np.sqrt(((values - reference) ** 2).sum(axis=(-2, -1)) / (reference**2).sum(axis=(-2, -1)))


def similarity(prediction: Spectrum, reference: Spectrum) -> float:
    """Sigma, which is 1 for equal curves. The reference is first put on the prediction's grid and broadening.

    Two curves that are not binned are compared on the default grid.
    """
    first, second = aligned(prediction, reference)
    return float(sigma(first.values, second.values))


def aligned(prediction: Spectrum, reference: Spectrum) -> tuple[Spectrum, Spectrum]:
    """Both curves on one grid, with the same broadening, and of the same atoms if the reference has their element."""
    for spectrum in prediction, reference:
        if not isinstance(spectrum, Spectrum):
            raise InputError(f"A {type(spectrum).__name__} is not a spectrum: compare two Dos or Spectrum objects.")
    reference = _in_channel_of(prediction, reference)
    if prediction.prediction:
        element, sites = prediction.selection.element, prediction.selection.sites
        reference = reference.select(element if element in reference.material.fractions else None, sites)
    grid = next((spectrum for spectrum in (prediction, reference) if spectrum.binned), None)
    edges = edges_of(grid.axis) if grid else grid_edges(with_grid(Settings(), [prediction, reference]))
    broadening = prediction.broadening if prediction.binned else max(prediction.broadening, reference.broadening)
    prediction, reference = (s.on_grid(edges, broadening, sites=False) for s in (prediction, reference))
    if not reference.values.any():
        raise InputError(
            f"The {reference.value_name} of {reference.name} is zero in the window: give another reference."
        )
    return prediction, reference


def _in_channel_of(prediction: Spectrum, reference: Spectrum) -> Spectrum:
    """A DOS that has several channels is compared in that of the prediction."""
    if isinstance(prediction, Dos) and isinstance(reference, Dos) and reference.channels:
        reference = reference.of_channel(prediction.channel)
    check_same_quantity(prediction, reference)
    return reference


def site_errors(prediction: Spectrum, reference: Spectrum) -> dict[str, float]:
    """Errors of band centres in eV, as far as both structures have their atoms' curves.

    ``atom_centre_error`` is the mean absolute error of single atoms, which needs the atoms in one order.
    ``surface_centre_error`` is that of all surface atoms together, with its sign.
    """
    ours, theirs = prediction.material.cell, reference.material.cell
    if not (isinstance(prediction, Dos) and ours and theirs) or prediction.site_values is None:
        return {}
    if (reference := _in_channel_of(prediction, reference)).site_values is None:
        return {}
    edges, errors = edges_of(prediction.axis), {}
    true = reference.replace(channels={}).on_grid(edges, prediction.broadening).site_values
    assert true is not None

    def gaps(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        return np.subtract(*(Descriptors(edges, rows, prediction.limits).band_centre for rows in (predicted, true)))

    if ours.symbols == theirs.symbols and theirs.distances_to(ours.positions).max() < _SAME_SITE:
        errors["atom_centre_error"] = abs(gaps(prediction.site_values, true)).mean()
    if all(cell.shape != "bulk" and cell.is_surface.any() for cell in (ours, theirs)):
        surfaces = prediction.site_values[ours.is_surface], true[theirs.is_surface]
        errors["surface_centre_error"] = gaps(*(rows.mean(axis=0) for rows in surfaces))
    return {name: float(error) for name, error in errors.items() if np.isfinite(error)}


def formula_errors(model: Model, prediction: Spectrum, reference: Spectrum) -> dict[str, float]:
    """For a structure's prediction, the ``formula_sigma`` and ``formula_centre_error`` of its bare formula.

    There are none for a particle or an ordered compound, which no formula stands for.
    """
    system, facts = prediction.material, prediction.prediction or {}
    if not system.cell or system.shape == "particle" or system.is_ordered or not isinstance(facts["sites"], str):
        return {}
    if model.is_outdated:  # It would answer by another method than the one that made the prediction.
        return {}
    options = {name: facts.get(name) for name in ("channel", "element", "sites", "limits")}
    try:
        formula = model.predict(replace(system, cell=None, coordination=None, mixing=None), extrapolate=True, **options)
    except InputError:  # such as a slab whose surface cannot be told
        return {}
    first, second = aligned(formula, reference)
    errors = {"formula_sigma": float(sigma(first.values, second.values))}
    if isinstance(first, Dos):
        errors["formula_centre_error"] = first.band_centre - second.descriptors(first.limits)["band_centre"]
    return {name: float(error) for name, error in errors.items() if np.isfinite(error)}


@dataclass(frozen=True, eq=False)
class Score(Result):
    """A prediction and its reference on one grid, and ``figures``: sigma, and what the training set shared with it."""

    prediction: Spectrum
    reference: Spectrum
    figures: dict[str, Any]

    def table(self) -> list[Sequence[Any]]:
        """A header, and then a row for each bin."""
        curve = self.prediction
        header = [f"{side} {row}" for side in ("predicted", "reference") for row in curve.row_names]
        axis = f"{curve.axis_name} ({curve.axis_unit})" if curve.axis_unit else curve.axis_name
        return [[axis, *header], *np.vstack([curve.axis, curve.values, self.reference.values]).T.tolist()]

    def to_record(self) -> Record:
        """The arrays and attributes that are stored."""
        record = Record("score", self.prediction.material.attributes | self.figures)
        return record.including(predicted=self.prediction.to_record(), reference=self.reference.to_record())

    @classmethod
    def from_record(cls, record: Record) -> "Score":
        """The inverse of :meth:`to_record`."""
        prediction, reference = (spectrum_from_record(record.part(name)) for name in ("predicted", "reference"))
        others = {"predicted", "reference", *prediction.material.attributes}
        return cls(prediction, reference, {k: v for k, v in record.attributes.items() if k not in others})


def score(prediction: Spectrum, reference: Spectrum, model: Model, waive: Collection[str] = ()) -> Score:
    """Compare like with like, and say whether the reference, its structure or its composition was trained on."""
    maker = prediction.prediction and prediction.prediction["model"]
    if maker != model.training.fingerprint and not (maker and maker == model.method.training.fingerprint):
        raise InputError(f"{prediction.name} was not predicted by this model: give the model that made it.")
    if reference.prediction is not None:
        raise InputError(f"The reference {reference.name} is a prediction: give a computed or measured spectrum.")
    _in_channel_of(prediction, reference)
    model.training.check_comparable(reference, waive)
    predicted, true = prediction.material, reference.material
    if set(predicted.fractions).isdisjoint(true.fractions) or true.shape not in (None, predicted.assumed_shape):
        raise InputError(f"The prediction is of {predicted}, and the reference of {true}: give a reference like it.")
    alike = [system for system in model.training.systems if system.composition == true.composition]
    first, second = aligned(prediction, reference)
    figures: dict[str, Any] = {
        "sigma": float(sigma(first.values, second.values)),
        "method": model.settings.method,
        "same_system": same_fractions(predicted.fractions, true.fractions) and predicted.facet == true.facet,
        "spectrum_in_training": reference.fingerprint in model.training.origins,
        "structure_in_training": any(true.cell and run.cell and true.cell.same_structure(run.cell) for run in alike),
        "composition_in_training": bool(alike),
        "waive": sorted(waive),
    }
    if isinstance(first, Dos):
        centres = [dos.descriptors(first.limits)["band_centre"] for dos in (first, second)]
        figures |= {"band_centre_error": centres[0] - centres[1], "limits": list(first.limits)}
    if figures["same_system"]:
        figures |= site_errors(prediction, reference) | formula_errors(model, prediction, reference)
    return Score(first, second, figures)
