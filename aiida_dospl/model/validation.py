"""Cross-validation: predicting each training spectrum by a model that has not seen it. And scans of it."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.model.domain import Domain
from aiida_dospl.model.model import METHODS, Model, check_runs, method_of
from aiida_dospl.model.neighbours import COMPOSITION, training_weights
from aiida_dospl.model.scoring import formula_errors, sigma, similarity, site_errors
from aiida_dospl.model.settings import ScanOptions, Settings, ValidateOptions
from aiida_dospl.model.training import CheckedRuns, TrainingSet, distinct_systems
from aiida_dospl.output import Result
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.lattices import LOW_INDEX
from aiida_dospl.structures.system import System, grouped

_LOG = logging.getLogger(__name__)
_VISIBLE = 0.03  # of the peak; lower values do not count towards the coverage
_MOST_REPLICATES = 30  # of one composition, that are compared with each other
_MOST_FORMULAS = 12  # that are tested beside their structures if there is a band model, as each takes seconds
_CENTRE_ERRORS = "band_centre_error", "atom_centre_error", "surface_centre_error", "formula_centre_error"
Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Validation(Result):
    """Each training spectrum, predicted by a model that never saw its composition.

    ``rows`` has a dictionary per spectrum; ``summary`` has the means over those that can be interpolated, and apart
    the end members' sigma. ``predicted`` and ``reference`` are (spectra, rows, points), with NaN where untested.
    """

    summary: dict[str, Any]
    rows: list[Row]
    axis: np.ndarray
    predicted: np.ndarray
    reference: np.ndarray

    def table(self) -> list[Sequence[Any]]:
        """A header, and then a row for each spectrum."""
        return _table(self.rows)

    def to_record(self) -> Record:
        """The arrays and attributes that are stored."""
        arrays = {"axis": self.axis, "predicted": self.predicted, "reference": self.reference}
        return Record("validation", self.summary | {"rows": self.rows}, arrays)

    @classmethod
    def from_record(cls, record: Record) -> "Validation":
        """The inverse of :meth:`to_record`."""
        summary = dict(record.attributes)
        rows = summary.pop("rows")
        return cls(summary, rows, **record.arrays)

    def __str__(self) -> str:
        return "\n".join(summary_lines(self.summary))


@dataclass(frozen=True, eq=False)
class Scan(Result):
    """What was tried: ``rows`` of ``setting`` (components or grid), ``value`` and ``sigma``."""

    rows: list[Row]

    def table(self) -> list[Sequence[Any]]:
        """A header, and then a row for each trial."""
        return _table(self.rows)

    def to_record(self) -> Record:
        """The attributes that are stored."""
        return Record("scan", {"rows": self.rows})

    @classmethod
    def from_record(cls, record: Record) -> "Scan":
        """The inverse of :meth:`to_record`."""
        return cls(record.attributes["rows"])


def validate(model: Model | TrainingSet, **options: Any) -> Validation:
    """Cross-validate a model: fit every step again without a composition, and predict that.

    ``folds`` limits the number of fits.
    """
    training = model.training if isinstance(model, Model) else model
    if not isinstance(training, TrainingSet):
        raise InputError(f"A {type(model).__name__} cannot be validated: give the model that fit returned.")
    if training.is_library:
        raise InputError("A model of so many elements was cross-validated in its fit: read its error bars instead.")
    folds, ends = make_folds(training, ValidateOptions.of(options).folds)
    predicted = np.full(training.values.shape, np.nan)
    rows: list[Row] = [
        {"name": s.name, "system": str(s.material), "fractions": s.material.fractions, "end_member": bool(end)}
        | dict.fromkeys(("sigma", "mixing_sigma", "formula_sigma", "band_centre", *_CENTRE_ERRORS, "coverage"))
        for s, end in zip(training.spectra, ends, strict=True)
    ]
    alloys = [row for row, system in enumerate(training.systems) if not (ends[row] or system.is_ordered)]
    sampled = alloys[:: -(-len(alloys) // _MOST_FORMULAS) or 1]
    for row, refit, prediction, mixed in _left_out(training, folds):
        predicted[row], reference = prediction.values, training.spectra[row]
        rows[row] |= _figures(prediction, mixed, reference) | site_errors(prediction, reference)
        if row in (alloys if refit.bands.reason else sampled):
            rows[row] |= formula_errors(refit, prediction, reference)
    summary = _summary(rows, training) | {"folds": len(folds)}
    return Validation(summary, rows, training.axis, predicted, training.values)


def scan(samples: Iterable[Spectrum], settings: Settings | Model, **options: Any) -> Scan:
    """Cross-validate with each of ``components`` and each of ``grids``, and otherwise with a model's settings.

    All grids are scored on the finest, since a coarse grid scored on itself hides what it lost.
    """
    chosen = ScanOptions.of(options)
    trials = scan_trials(list(samples), settings, chosen)
    sets = [(setting, value, runs.digitize()) for setting, value, runs in trials]
    finest = max(
        (trial for setting, _, trial in sets if setting == "grid"), key=lambda trial: len(trial.axis), default=None
    )
    rows = []
    for setting, value, training in sets:
        _LOG.info("Scanning %s = %d", setting, value)
        folds, ends = make_folds(training, chosen.folds)
        truth = finest if finest and setting == "grid" else training
        sigmas = [
            similarity(prediction.on_grid(truth.edges, truth.settings.broadening, sites=False), truth.spectra[row])
            for row, _, prediction, _ in _left_out(training, [fold for fold in folds if not ends[fold].all()])
            if not ends[row]
        ]
        rows.append({"setting": setting, "value": value, "sigma": _mean(sigmas)})
    return Scan(rows)


def scan_trials(
    spectra: list[Spectrum], like: Settings | Model, options: ScanOptions
) -> list[tuple[str, int, CheckedRuns]]:
    """Each setting and value that a scan will try, with its runs. Whatever it would refuse is refused here."""
    base, prior = (like.settings, like.training.prior) if isinstance(like, Model) else (like, None)
    trials = [("components", count, {"components": count}) for count in options.components]
    trials += [("grid", size, dict.fromkeys(METHODS[base.method].grid_settings, size)) for size in options.grids]
    if not trials:
        raise InputError("There is nothing to scan: give components or grids, such as components=[1, 2, 3].")
    return [(name, n, check_runs(spectra, Settings.of(base.as_dict() | change), prior)) for name, n, change in trials]


def make_folds(training: TrainingSet, most: int) -> tuple[list[list[int]], np.ndarray]:
    """At most ``most`` sets of spectra to leave out together, and which spectra, (n,), are end members.

    A whole composition is left out at once, or its replicates would give it away. End members cannot be interpolated,
    and get folds of their own, so that the others are not tested without them.
    """
    units = grouped(training.systems, lambda system: system.composition)
    ends = np.zeros(len(training), dtype=bool)
    if len(units) > 1:
        domain = Domain(training)
        for runs in (np.array(rows) for facets in domain.places.values() for rows in facets.values()):
            ends[runs] = domain.hull(runs).corners
    elif len(units := grouped(training.systems, _kind)) > 1:  # the surfaces or sizes of one alloy
        sizes = [_particle_size(system) for system in training.systems]
        extremes = {0, min(filter(None, sizes), default=0), max(sizes)}
        ends[:] = [s.facet in LOW_INDEX if s.facet else _particle_size(s) in extremes for s in training.systems]
    else:  # arrangements of one alloy
        units = [[row] for row in range(len(training))]
    outer = [unit for unit in units if ends[unit].all()]
    inner = [unit for unit in units if not ends[unit].all()]
    inner_folds = min(len(inner), most - 1 if outer else most)
    return _deal(inner, inner_folds) + _deal(outer, min(len(outer), most - inner_folds)), ends


def _kind(system: System) -> Hashable:
    """What replicates share, besides the composition."""
    return system.assumed_shape, system.facet, system.lattice, _particle_size(system)


def _particle_size(system: System) -> int:
    return len(system.cell) if system.cell and system.shape == "particle" else 0


def _deal(units: list[list[int]], folds: int) -> list[list[int]]:
    """Like cards, so that neighbours in composition land in different folds."""
    return [[row for unit in units[fold::folds] for row in unit] for fold in range(folds)]


def _left_out(training: TrainingSet, folds: list[list[int]]) -> Iterator[tuple[int, Model, Spectrum, np.ndarray]]:
    """Each left-out spectrum's index, the model without it, its prediction, and its neighbours' plain mix."""
    for number, fold in enumerate(folds, 1):
        _LOG.info("Cross-validating, fold %d of %d", number, len(folds))
        rest = [row for row in range(len(training)) if row not in fold]
        if distinct_systems(training.systems[row] for row in rest) < (1 if training.prior else 2):
            continue
        try:
            model = Model(method_of(training.subset(rest)))
        except InputError:  # such as a single run that the band model misses
            continue
        has_bulk = any(system.assumed_shape == "bulk" for system in model.training.systems)
        for row in fold:
            system = training.systems[row]
            if not system.shape and not has_bulk:
                continue
            try:
                target = model.target(system if system.cell else replace(system, lattice=None), extrapolate=True)
            except InputError:  # such as an element that no other run has
                continue
            # Plain mixing knows only the elements of the runs, and takes any run if none is like the target.
            plain = target.over(model.elements)
            shares = plain.fractions + 1e-9
            members = plain.members if len(plain.members) else np.arange(len(rest))
            plain = replace(plain, fractions=shares / shares.sum(), members=members)
            weights = training_weights(model.training, plain, COMPOSITION)[0]
            yield row, model, model.answer(target), np.maximum(np.tensordot(weights, model.training.values, 1), 0)


def _figures(prediction: Spectrum, mixed: np.ndarray, reference: Spectrum) -> dict[str, float]:
    """How well one spectrum was predicted. Its coverage is the share of its values within the 95% error band."""
    figures: Row = {"sigma": sigma(prediction.values, reference.values), "mixing_sigma": sigma(mixed, reference.values)}
    if prediction.std is not None:
        inside = abs(prediction.values - reference.values) <= 1.96 * prediction.std
        figures["coverage"] = inside[reference.values > _VISIBLE * reference.values.max()].mean()
    if (centre := reference.descriptors().get("band_centre")) is not None:
        figures |= {"band_centre": centre, "band_centre_error": prediction.descriptors()["band_centre"] - centre}
    return {name: float(value) for name, value in figures.items() if np.isfinite(value)}


def _summary(rows: list[Row], training: TrainingSet) -> dict[str, Any]:
    inner = [row for row in rows if row["sigma"] is not None and not row["end_member"]]
    replicates = grouped(training.systems, lambda system: (system.composition, _kind(system)))
    pairs = (pair for group in replicates for pair in permutations(group[:_MOST_REPLICATES], 2))
    means = {name: _mean(row[name] for row in inner) for name in ("sigma", "mixing_sigma", "formula_sigma", "coverage")}
    means |= {name: _mean(row[name] and abs(row[name]) for row in inner) for name in _CENTRE_ERRORS}
    return means | {
        "worst_sigma": min((row["sigma"] for row in inner), default=None),
        "limits": training.settings.as_dict()["window"],
        "end_member_sigma": _mean(row["sigma"] for row in rows if row["end_member"]),
        "noise_floor": _mean(float(sigma(training.values[a], training.values[b])) for a, b in pairs),
        "tested": len(inner),
        "formulas": sum(row["formula_sigma"] is not None for row in inner),
        "untested": sum(row["sigma"] is None for row in rows),
        "elements": training.elements,
        "method": training.settings.method,
        "quantity": training.quantity,
    }


def summary_lines(summary: dict[str, Any]) -> list[str]:
    """A validation's summary in words. Each line is left out if its figure is unknown."""
    lines = {
        "sigma": "sigma {sigma:.3f} over {tested} spectra, worst {worst_sigma:.3f}; "
        "plain mixing of neighbours gives {mixing_sigma:.3f}",
        "band_centre_error": "mean error in the band centre {band_centre_error:.3f} eV "
        "({limits[0]:g} to {limits[1]:g} eV)",
        "atom_centre_error": "  of single atoms {atom_centre_error:.3f} eV",
        "surface_centre_error": "  of the surface atoms together {surface_centre_error:.3f} eV",
        "formula_sigma": "from the formula alone, without the structure: sigma {formula_sigma:.3f} over {formulas}",
        "formula_centre_error": "  with a mean error in the band centre of {formula_centre_error:.3f} eV",
        "coverage": "{coverage:.0%} of the values lie within the 95% error band",
        "noise_floor": "noise floor: replicates agree with each other to sigma {noise_floor:.3f}",
        "end_member_sigma": "end members, which must be extrapolated: sigma {end_member_sigma:.3f}",
    }
    if not summary["tested"] and summary["end_member_sigma"] is None:
        return ["It cannot be cross-validated, as too few runs would remain, so the error is unknown: add some."]
    known = [line.format(**summary) for name, line in lines.items() if summary.get(name) is not None]
    if not summary["tested"]:
        known.insert(0, "no spectrum can be interpolated from the others, so the error is unknown: add one in between")
    if summary["untested"]:
        known.append(f"{summary['untested']} spectra are untested, as too few others would remain")
    return [f"Cross-validation in {summary['folds']} folds:", *(f"  {line}" for line in known)]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _table(rows: list[Row]) -> list[Sequence[Any]]:
    header = [name for name in rows[0] if name != "fractions" and any(row[name] is not None for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]
