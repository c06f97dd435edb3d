"""Interpolating between the training systems around a target, as a row of weights that sum to one.

These are equations (5) to (8) of Yeo et al., and their cube of Miller indices. The paper's method weighs coefficients
so, by the features n_d, CN and F_mix. Every validation weighs the curves themselves so, by composition alone, as the
baseline that a model should beat.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.structures.composition import Hull, periodic_table
from aiida_dospl.structures.lattices import Miller
from aiida_dospl.structures.system import System, grouped

COMPOSITION = ("composition",)
"""The features of plain mixing."""
MIN_CONTRAST = 0.03
"""CN / 12 or F_mix must differ by this much between two systems to give a line."""
MAX_REACH = 1.0
"""No line is followed further than this many intervals beyond its two systems."""


class SystemFeatures(NamedTuple):
    """Of m systems: ``fractions`` and n_d, ``d_shell``, are (m, elements); ``structural`` holds CN / 12 and F_mix.

    A feature that is not used has no columns.
    """

    fractions: np.ndarray
    d_shell: np.ndarray
    structural: np.ndarray

    def take(self, rows: np.ndarray) -> "SystemFeatures":
        """Some of the systems."""
        return SystemFeatures(*(array[rows] for array in self))


def training_weights(training: TrainingSet, targets: Targets, features: Collection[str]) -> np.ndarray:
    """The weights, (targets, training spectra), by these ``features``: first among facets, then among compositions."""
    weights, system = np.zeros((len(targets), len(training))), targets.system
    for facet, share in facet_shares(system, trained_facets(training, targets)).items():
        runs = np.array([row for row in targets.members if training.systems[row].facet == facet])
        # On another surface, the target would have other bonds than its own.
        there = replace(system, coordination=None, mixing=None) if system.miller and facet != system.facet else system
        weights[:, runs] += share * _on_one_facet(training, runs, targets.fractions, there, features)
    return weights


def trained_facets(training: TrainingSet, targets: Targets) -> list[Miller | None]:
    """The facets of the training spectra that are like the targets; None stands for bulk, and for an unknown one."""
    return list(dict.fromkeys(training.systems[row].facet for row in targets.members))


def needed_facets(system: System, known: Sequence[Miller | None]) -> dict[Miller | None, float]:
    """The facets that a system's surface is made of, with their shares; empty if that cannot be told.

    A cubic surface that is not ``known`` is a mix of (100), (110) and (111). Its inverse indices, with zero for zero,
    are scaled onto the skin of the unit cube, and interpolated between the corners of that face.
    """
    if system.facet in known:
        return {system.facet: 1.0}
    if len(known) == 1 and None in (known[0], system.facet):
        return {known[0]: 1.0}
    if not system.facet or system.lattice == "hcp":
        return {}
    largest, *others = sorted((1 / index if index else 0.0 for index in system.facet), reverse=True)
    a, b = (inverse / largest for inverse in others)
    shares = {(1, 0, 0): (1 - a) * (1 - b), (1, 1, 0): a * (1 - b) + b * (1 - a), (1, 1, 1): a * b}
    return {corner: share for corner, share in shares.items() if share > 0}


def facet_shares(system: System, known: Sequence[Miller | None]) -> dict[Miller | None, float]:
    """The needed facets that are ``known``, with shares that sum to one; if none is, all known ones alike."""
    shares = {facet: share for facet, share in needed_facets(system, known).items() if facet in known}
    shares = shares or dict.fromkeys(known, 1.0)
    return {facet: share / sum(shares.values()) for facet, share in shares.items()}


def bonding(systems: Sequence[System]) -> np.ndarray:
    """CN and F_mix of each system, (2, systems); NaN without a structure."""
    return np.array([(system.coordination, system.mixing) for system in systems], dtype=float).T


@cache
def d_filling(element: str) -> float:
    """The filled share of the free atom's outermost d shell: 0.8 for Ni, 1 for Cu, 0 for Al."""
    shells = [(n, count) for n, orbital, count in periodic_table(element).full_electronic_structure if orbital == "d"]
    return max(shells, default=(0, 0))[1] / 10


def _on_one_facet(
    training: TrainingSet, runs: np.ndarray, fractions: np.ndarray, target: System, names: Collection[str]
) -> np.ndarray:
    """The weights, (m, runs), for m compositions of the ``target``."""

    def features(fractions: np.ndarray, coordination: np.ndarray, mixing: np.ndarray) -> SystemFeatures:
        d_shell = fractions * list(map(d_filling, training.elements)) if "n_d" in names else fractions[:, :0]
        structural = np.c_[coordination / 12, mixing][:, ["cn" in names, "f_mix" in names]]
        return SystemFeatures(fractions, fractions if "composition" in names else d_shell, structural)

    systems, trained = [training.systems[row] for row in runs], training.fractions[runs]
    (coordination, mixing), merge = bonding(systems), _merge_replicates(systems, target)
    known = features(merge @ trained, merge @ coordination, merge @ mixing)

    # A formula is a random alloy, with the coordination number of the nearest system on its lattice.
    new_mixing = 1 - (fractions**2).sum(axis=1) if target.mixing is None else np.full(len(fractions), target.mixing)
    new_coordination = np.full(len(fractions), np.nan if target.coordination is None else target.coordination)
    if target.coordination is None and "cn" in names:
        alike = [row for row, other in enumerate(systems) if other.lattice == target.lattice] or list(range(len(runs)))
        new_coordination = coordination[alike][((fractions[:, None] - trained[alike]) ** 2).sum(axis=2).argmin(axis=1)]
    return interpolation_weights(known, features(fractions, new_coordination, new_mixing)) @ merge


def _merge_replicates(systems: Sequence[System], target: System) -> np.ndarray:
    """Weights, (compositions, systems), that make one system of all that share a composition.

    That is the mean of those on the target's lattice. Particles are interpolated linearly by their CN instead.
    """
    groups = grouped(systems, lambda system: system.composition)
    merge = np.zeros((len(groups), len(systems)))
    for row, columns in enumerate(groups):
        if target.shape == "particle" and target.coordination and all(systems[column].cell for column in columns):
            bonds = bonding([systems[column] for column in columns])[0].round(6)
            values, which, repeats = np.unique(bonds, return_inverse=True, return_counts=True)
            place = np.interp(target.coordination, values, np.arange(len(values)))
            merge[row, columns] = np.maximum(1 - abs(which - place), 0) / repeats[which]
        else:
            columns = [column for column in columns if systems[column].lattice == target.lattice] or columns
            merge[row, columns] = 1 / len(columns)
    return merge


def interpolation_weights(known: SystemFeatures, new: SystemFeatures) -> np.ndarray:
    """The weights, (new, known), of systems of distinct compositions.

    A target that lacks some element uses only the systems that lack it too, if there are enough of them.
    """
    weights = np.zeros((len(new.fractions), len(known.fractions)))
    patterns = (new.fractions > 0) @ 2.0 ** np.arange(new.fractions.shape[1])  # a number for each set of elements
    for pattern in np.unique(patterns):
        rows = np.flatnonzero(patterns == pattern)
        absent = new.fractions[rows[0]] == 0
        columns = np.flatnonzero(~known.fractions[:, absent].any(axis=1))
        if len(columns) < min(2, np.sum(~absent)):
            columns = np.arange(len(known.fractions))
        hull = Hull(known.fractions[columns])
        if hull.dimensions == 0:
            weights[np.ix_(rows, columns)] = 1 / len(columns)
        else:
            rule = _between_two if hull.dimensions == 1 else _nearest
            weights[np.ix_(rows, columns)] = rule(hull, known.take(columns), new.take(rows))
    return weights


def _between_two(hull: Hull, known: SystemFeatures, new: SystemFeatures) -> np.ndarray:
    """Equation (5): each feature places the target between the two systems around it, and their mean is taken."""
    x, new_x = (hull.coordinates(side.fractions)[:, 0] for side in (known, new))
    order = np.argsort(x)
    upper = np.clip(np.searchsorted(x[order], new_x), 1, len(x) - 1)
    low, high = order[upper - 1], order[upper]
    by_composition = np.clip((new_x - x[low]) / (x[high] - x[low]), -MAX_REACH, 1 + MAX_REACH)

    contrast = known.structural[high] - known.structural[low]
    usable = abs(contrast) >= MIN_CONTRAST
    places = (new.structural - known.structural[low]) / np.where(usable, contrast, 1)
    usable &= abs(places - 0.5) <= 0.5 + MAX_REACH
    # n_d is linear in the composition, so its line puts the target where the composition does.
    d_shell = known.d_shell.sum(axis=1)
    use_composition = (abs(d_shell[high] - d_shell[low]) > 1e-9) | ~usable.any(axis=1)
    place = ((places * usable).sum(axis=1) + by_composition * use_composition) / (usable.sum(axis=1) + use_composition)
    on_a_system = np.minimum(abs(by_composition), abs(by_composition - 1)) < 1e-6
    place = np.where(on_a_system, by_composition.round(), place)

    weights, rows = np.zeros((len(new_x), len(x))), np.arange(len(new_x))
    weights[rows, low], weights[rows, high] = 1 - place, place
    return weights


def _nearest(hull: Hull, known: SystemFeatures, new: SystemFeatures) -> np.ndarray:
    """Equations (6) to (8): the nearest systems, three in a ternary and any that tie, weighted by 1 / d."""

    def vectors(features: SystemFeatures) -> np.ndarray:  # a trace of the composition decides where the features cannot
        return np.c_[features.d_shell, features.structural, 1e-4 * features.fractions]

    distances = np.maximum(((vectors(new)[:, None] - vectors(known)) ** 2).sum(axis=2), 1e-30)
    furthest = np.partition(distances, hull.dimensions, axis=1)[:, hull.dimensions, None]
    inverse = np.where(distances <= furthest * (1 + 1e-6), 1 / distances, 0)
    return inverse / inverse.sum(axis=1, keepdims=True)
