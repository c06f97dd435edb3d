"""Ranking many candidates by a descriptor of their predicted curves, or by likeness to a reference."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from aiida_dospl.core.curves import slices
from aiida_dospl.errors import InputError
from aiida_dospl.model.model import Model
from aiida_dospl.model.predictions import Predictions
from aiida_dospl.model.scoring import aligned, sigma
from aiida_dospl.model.screening.followup import worth_checking
from aiida_dospl.model.screening.result import Screen, ScreenOptions
from aiida_dospl.model.settings import PredictOptions
from aiida_dospl.model.targets import Targets, elements_of
from aiida_dospl.output import join_words
from aiida_dospl.spectrum import Selection, Spectrum
from aiida_dospl.structures.composition import Limits
from aiida_dospl.structures.lattices import Miller, canonical_miller, format_miller
from aiida_dospl.structures.system import System, is_one_system

__all__ = ["Screen", "ScreenOptions", "Search", "screen"]
MAX_CANDIDATES, MAX_SYSTEMS = 1_000_000, 20_000
"""The most candidates on a grid, and in a list."""
RESEMBLES = 0.7
"""The least sigma of curves that look alike: PtPd has that with Pt, and no two of nine late metals have over 0.6."""
_USUAL_GRID, _USUAL_STEPS = 20_000, (100, 50, 40, 20, 10, 8, 5, 4, 2, 1)
_BATCH_VALUES = 1_000_000  # numbers in the curves that exist at one time
_BLOCK_VALUES = 50_000  # numbers in the curves that are perturbed at once, which then fit the processor's cache
_SHAPES, _SMOOTH = 8, 0.02  # of error, that are tried on each curve; the share of the axis over which they are alike
_NOTED = 3  # how many of the best structures keep their notes, and how many causes of leaving some out are shown
_QUIET_SECONDS = 3  # between reports of progress
_LOG = logging.getLogger(__name__)


def screen(
    model: Model, systems: Any = None, *, like: Spectrum | None = None, names: Sequence[str] = (), **options: Any
) -> Screen:
    """Rank a grid of compositions, or a list of formulas or structures with their ``names``.

    Give a ``target`` for a descriptor, or a spectrum that the candidates should be ``like``. The options are the fields
    of :class:`aiida_dospl.model.screening.ScreenOptions`.

    >>> from aiida_dospl import datasets, fit
    >>> model = fit(datasets.load_experiment("cu-ni")[0], method="paper")
    >>> screen(model, like=datasets.load("Cu"), at_most={"Cu": 0.75}, step=0.25).name(0)
    'Cu0.75Ni0.25'
    """
    return Search(model, systems, like, names, ScreenOptions.of(options)).run()


class Search:
    """A screen that has not run yet. Making one is cheap, and refuses all that can be refused.

    ``fractions`` (n, elements) has every candidate, and ``systems`` and ``names`` those of a list. ``batches`` are the
    ones that will be predicted, each with the surface that was asked for. ``options`` are complete.
    """

    def __init__(
        self, model: Model, systems: Any, like: Spectrum | None, names: Sequence[str], options: ScreenOptions
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"A {type(model).__name__} is not a model: give what fit or load returned.")
        self.model, self.like = model, like
        self.by = options.by or ("band_centre" if like is None or options.target is not None else "sigma")
        _check_goal(model, self.by, options.target, like)
        options = options.model_copy(update={"by": self.by, "millers": _distinct_surfaces(model, options)})
        self.systems, self.names = _listed(systems, names, options)
        self.elements = _elements(model, self.systems, options)
        limits = Limits.of(self.elements, options.at_least, options.at_most)
        step = None if self.systems else _grid_step(limits, options)
        self.fractions = (
            limits.grid(round(1 / step)) if step else np.array([s.fractions_of(self.elements) for s in self.systems])
        )
        self.options = options.model_copy(update={"step": step})
        self.batches, self.notes = self._admit(limits)
        if options.step and step and abs(step / options.step - 1) > 1e-6:
            self.notes.append(f"The step is {step:.6g}, the nearest that divides 1.")

        first = self._predict(self.batches[0][1].take(slice(1)))[0]
        self.reference = None if like is None else self._reference(first, like)
        self.target = options.target if isinstance(options.target, float) else None
        if self.by != "sigma":
            if self.reference and options.target is None:
                self.target = self.reference.descriptors(first.limits)[self.by]
            if not np.isfinite([first.descriptors()[self.by], self.target or 0]).all():
                raise InputError("{} is undefined between {:g} and {:g} eV: widen them.".format(self.by, *first.limits))

    def __len__(self) -> int:
        return sum(len(batch) for _, batch in self.batches)

    def _admit(self, limits: Limits) -> tuple[list[tuple[Miller | None, Targets]], list[str]]:
        """The batches to predict, and a note for each reason why candidates were left out."""
        rows, left_out, causes = np.flatnonzero(limits.contain(self.fractions)), Counter[str](), []
        left_out["lie outside the limits"] = len(self.fractions) - len(rows)
        if (element := self.options.element) in self.elements:
            has_element = self.fractions[rows, self.elements.index(element)] > 0
            rows, left_out[f"hold no {element}"] = rows[has_element], int(np.sum(~has_element))
        if not len(rows):
            raise InputError(f"All candidates {' or '.join(+left_out)}: loosen the limits, or give others.")
        admitted = []
        for miller in self.options.surfaces:
            batches = self._targets(rows, miller, extrapolate=True)
            inside = np.sort(np.concatenate([batch.rows[~batch.extrapolated] for batch in batches]))
            if len(inside) < len(rows) and not self.options.extrapolate:
                left_out["lie outside the training set, which --extrapolate allows"] += len(rows) - len(inside)
                causes += [f"{cause}." for batch in batches for cause in batch.causes]
                # If no alloy is left, asking for all of them has the model refuse in its own words.
                is_useful = len(inside) and (self.systems or self.fractions[inside].max(axis=1).min() < 1)
                batches = self._targets(inside if is_useful else rows, miller, extrapolate=False)
            admitted += [(miller, batch) for batch in batches]
        notes = [f"Left out {count:,} that {reason}." for reason, count in (+left_out).items()]
        return admitted, notes + list(dict.fromkeys(causes))[:_NOTED]

    def _targets(self, rows: np.ndarray, miller: Miller | None, extrapolate: bool) -> list[Targets]:
        """Some candidates on one surface, as the model admits them."""
        candidates = [self.systems[row] for row in rows] if self.systems else self.fractions[rows]
        options = PredictOptions.of(self.options.for_predict(miller) | {"extrapolate": extrapolate})
        return [replace(batch, rows=rows[batch.rows]) for batch in self.model.admit(candidates, options, self.elements)]

    def _predict(self, targets: Targets) -> Predictions:
        return self.model.answer_many([replace(targets, rows=np.arange(len(targets)))])

    def _reference(self, prediction: Spectrum, like: Spectrum) -> Spectrum:
        """The reference on the model's grid: its selected atoms, or the whole of it if it has none of those."""
        if not isinstance(like, Spectrum):
            raise InputError(f"The reference is a {type(like).__name__}: give a Dos, as read returns it.")
        try:
            reference = aligned(prediction, like)[1]
        except InputError:
            reference = aligned(prediction.replace(selection=Selection()), like)[1]
            self.notes.append(f"The selected atoms are compared with the whole of {like.name}.")
        if like.prediction is None:
            self.model.training.check_comparable(like, self.options.waive)
        return reference

    def run(self) -> Screen:
        """Predict some curves at a time, keep their figures alone, and sort."""
        parts, notes = [], {}
        for index, chunk, many in self._predictions():
            notes[index] = many.cases[0].notes
            marks = {"candidate": chunk.rows, "extrapolated": chunk.extrapolated, "batch": np.full(len(chunk), index)}
            parts.append(marks | self._figures(many))
        columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
        misses, millers = self._misses(columns[self.by]), [miller for miller, _ in self.batches]
        surfaces = np.array([self.options.surfaces.index(miller) for miller in millers])[columns["batch"]]
        order = np.lexsort([columns["candidate"], surfaces, misses.round(12)])  # ties keep the order of the request
        candidates, batches = columns.pop("candidate")[order], columns.pop("batch")[order]
        pairs = zip(candidates, batches, strict=True) if self.names else ()
        runs = [run for run in self.model.training.user_systems if run.fractions.keys() <= set(self.elements)]
        trained = np.reshape([run.fractions_of(self.elements) for run in runs], (-1, len(self.elements)))
        reached = None if self.target is None else bool(misses[order[0]] <= self.options.tolerance)
        found = Screen(
            elements=self.elements,
            fractions=self.fractions[candidates],
            extrapolated=columns.pop("extrapolated")[order],
            system_index=batches.astype(np.int32),
            figures={name: column[order] for name, column in columns.items()},
            systems=[batch.system for _, batch in self.batches],
            names=np.array([_on_surface(self.names[row], millers[batch]) for row, batch in pairs], dtype=str),
            next_rows=np.zeros(0, dtype=int),
            training_fractions=trained,
            options=self.options,
            target=self.target,
            reference=self.like.name if self.like else None,
            reached=bool(-misses[order[0]] >= RESEMBLES) if self.by == "sigma" else reached,
            notes=[],
        )
        next_rows = worth_checking(found, misses[order], runs)
        said = [*_shortfall(found), *_constraints(found), *self.notes, *_assumed(found, notes)]
        return replace(found, notes=said, next_rows=next_rows)

    def _predictions(self) -> Iterator[tuple[int, Targets, Predictions]]:
        """Each batch's index, a chunk of it, and that chunk's curves."""
        done, told = 0, time.monotonic()
        for index, (_, batch) in enumerate(self.batches):
            for chunk in batch.chunks(_BATCH_VALUES // self.model.training.values[0].size + 1):
                if time.monotonic() > told + _QUIET_SECONDS:
                    _LOG.info("Screened %s of %s", f"{done:,}", f"{len(self):,}")
                    told = time.monotonic()
                yield index, chunk, self._predict(chunk)
                done += len(chunk)

    def _misses(self, values: np.ndarray) -> np.ndarray:
        """How far each value of the ranked figure is from the goal. Lower is better, and an undefined one is worst."""
        sign = 1 if self.options.target == "lowest" else -1
        return np.nan_to_num(sign * values if self.target is None else abs(values - self.target), nan=np.inf)

    def _figures(self, many: Predictions) -> dict[str, np.ndarray]:
        """Sigma, every descriptor, and the error bars that the method allows; each is (curves,)."""
        figures = {"sigma": sigma(many.values, self.reference.values)} if self.reference else {}
        figures |= many.figures()
        if many.band_centre_std is not None:
            figures["band_centre_std"] = many.band_centre_std
        if f"{self.by}_std" not in figures and many.std is not None:
            figures[f"{self.by}_std"] = self._error_bars(many, many.std, figures[self.by])
        return figures

    def _error_bars(self, many: Predictions, std: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """The root mean square change of the ranked figure from its ``own`` values, if the curves are off by ``std``.

        Errors in neighbouring bins go together, so each trial moves a whole curve by one of :attr:`_error_shapes`.
        """
        band = None if self.by == "sigma" else many.descriptors()
        squares, size = np.zeros(len(many)), _BLOCK_VALUES // std[0].size + 1
        for rows in slices(len(many), size):
            trials = np.maximum(many.values[rows] + std[rows] * self._error_shapes[:, None], 0)
            if band:
                moved = getattr(replace(band, values=trials), self.by)
            elif self.reference:
                moved = sigma(trials, self.reference.values)
            squares[rows] = ((moved - exact[rows]) ** 2).mean(axis=0)
        return np.sqrt(squares)

    @cached_property
    def _error_shapes(self) -> np.ndarray:
        """Smooth random curves, (shapes, rows, points), whose mean square is 1 in each bin."""
        rows, points = self.model.training.values.shape[1:]
        shapes = scipy.ndimage.gaussian_filter1d(
            np.random.default_rng(0).normal(size=(_SHAPES, 1, points)), _SMOOTH * points
        )
        return np.repeat(shapes / np.sqrt((shapes**2).mean(axis=0)), rows, axis=1)


def _check_goal(model: Model, by: str, target: float | str | None, like: Spectrum | None) -> None:
    if like is None and (by == "sigma" or not model.training.is_dos):
        raise InputError("There is nothing to be like: give a reference spectrum (--like, like=).")
    if by != "sigma" and not model.training.is_dos:
        raise InputError(f"Only a DOS has a {by}: rank these spectra by their likeness to a reference alone.")
    if like is None and target is None:
        raise InputError(f"There is nothing to rank by: give a --target for the {by}, or a reference with --like.")
    if by == "sigma" and target is not None:
        raise InputError("Sigma is ranked from the highest: leave out the target.")


def _elements(model: Model, systems: list[System], options: ScreenOptions) -> list[str]:
    """The columns of the candidates' compositions: those asked for or else the runs', and those of a list."""
    asked = sorted(set(options.elements)) or model.training.user_elements
    if not (asked or systems):
        raise InputError(f"The model has {len(model.elements)} metals: name those to screen (--elements, elements=).")
    return elements_of([*systems, *(System({element: 1}) for element in asked)], asked, model.method.elements)


def _listed(systems: Any, names: Sequence[str], options: ScreenOptions) -> tuple[list[System], list[str]]:
    """A list's systems and their names, which are their formulas unless there are ``names``; none for a grid."""
    if systems is None:
        if len(names):
            raise InputError("There are names, and no list of candidates: give one, or leave the names out.")
        return [], []
    if options.step:
        raise InputError("A step belongs to a grid, and the candidates are a list: leave one of them out.")
    if is_one_system(systems) or not np.iterable(systems):
        raise InputError(f"The candidates are one {type(systems).__name__}: give a list of formulas or structures.")
    if isinstance(systems, np.ndarray) and systems.dtype.kind in "fi":
        raise InputError("The candidates are an array of numbers: give formulas or structures, or a step for a grid.")
    given = list(systems)
    if not 0 < len(given) <= MAX_SYSTEMS:
        raise InputError(f"{len(given):,} candidates were given: give 1 to {MAX_SYSTEMS:,}.")
    if len(names) not in (0, len(given)):
        raise InputError(f"There are {len(names)} names for {len(given)} candidates: give one each.")
    known = [System.of(system) for system in given]
    return known, [str(name) for name in list(names) or known]


def _grid_step(limits: Limits, options: ScreenOptions) -> float:
    """The nearest step that divides 1. A grid that is too large is refused before it is made."""
    usual = (steps for steps in _USUAL_STEPS if limits.count(steps) <= _USUAL_GRID)
    steps = round(1 / options.step) if options.step else next(usual, 1)
    count = limits.count(steps) * len(options.surfaces)
    if count > MAX_CANDIDATES:
        size = f"{count:,}" if count < 1e18 else f"over 1e{len(str(count)) - 1}"
        raise InputError(
            f"A step of {1 / steps:g} gives {size} candidates, and a screen holds {MAX_CANDIDATES:,}: "
            "give a larger --step, or tighter limits."
        )
    if not count:
        raise InputError(f"No multiples of {1 / steps:g} lie within the limits: give another --step, or loosen them.")
    return 1 / steps


def _distinct_surfaces(model: Model, options: ScreenOptions) -> tuple[Miller, ...]:
    """One of each set of indices that are equivalent on every lattice that may be meant, as they give one curve."""
    of_runs = {system.lattice for system in model.training.user_systems}
    millers, lattices = options.millers, {options.lattice} if options.lattice else of_runs or {"fcc", "hcp"}
    kept = {tuple(canonical_miller(miller, lattice) for lattice in lattices): miller for miller in sorted(millers)}
    return tuple(sorted(kept.values()))


def _on_surface(name: str, miller: Miller | None) -> str:
    return name.removesuffix(format_miller(miller)) + format_miller(miller) if miller else name


def _assumed(found: Screen, notes: dict[int, Sequence[str]]) -> list[str]:
    """From each batch's ``notes``: what was assumed about all formulas, and about the best structures."""
    lines = [note for index, said in notes.items() if not found.systems[index].cell for note in said]
    for row, index in enumerate(found.system_index[:_NOTED]):
        lines += [f"{found.name(row)}: {note}" for note in notes[index] if found.systems[index].cell]
    return list(dict.fromkeys(lines))


def _shortfall(found: Screen) -> list[str]:
    """The note on a target that no candidate reaches, or a reference that none resembles."""
    if found.reached is not False:
        return []
    if found.target is None:
        best = f"the best has a sigma of {found.values[0]:.2f}, and curves that look alike have {RESEMBLES} or more"
        return [f"No candidate resembles {found.reference}: {best}."]
    low, high, unit = np.nanmin(found.values), np.nanmax(found.values), f" {found.unit}".rstrip()
    hint = " A finer step may reach it." if found.is_grid and low < found.target < high else ""
    return [
        f"No candidate reaches the target of {found.target:.4g}{unit}: they span {low:.3f} to {high:.3f}{unit}, "
        f"and the best misses it by {abs(found.values[0] - found.target):.3f}{unit}.{hint}"
    ]


def _constraints(found: Screen) -> list[str]:
    """The note on the limits that the best candidate lies on, or on a grid within one step of."""
    options, best = found.options, dict(zip(found.elements, found.fractions[0], strict=True))
    active = [
        f"{side} {bound:.4g} {element}"
        for side, bounds in (("at least", options.at_least), ("at most", options.at_most))
        for element, bound in bounds.items()
        if 0 < bound < 1
        and options.at_least.get(element) != options.at_most.get(element)
        and abs(best.get(element, 0) - bound) < 0.999 * (options.step or 1e-6)
    ]
    return [f"The best lies on the limit of {join_words(active)}: a better one may lie beyond."] if active else []
