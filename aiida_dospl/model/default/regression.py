"""The site regression: a Gaussian process from a site's surroundings to its curve, or to what the band model misses."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import scipy

from aiida_dospl.core.curves import estimate_drift, first_of_each, group_means, labels_of, shifted, slices
from aiida_dospl.core.gaussian_process import GaussianProcess, tuned_amplitudes
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.model.default.alloys import ideal_cell, slab_layers, with_lattice
from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.model.volume import own_radius
from aiida_dospl.spectrum import Selection
from aiida_dospl.structures.bonds import FULL_WEIGHT
from aiida_dospl.structures.cell import EXPOSED, Cell
from aiida_dospl.structures.system import System

GEOMETRY = "undercoordination", "second_undercoordination", "strain", "stacking"
FINEST = 0.0213
"""Sites whose features round to the same multiples of this are one; no simple fraction lies halfway between two."""
_STACKING: dict[str | None, float] = {"bcc": 1, "hcp": -1}
_NEW = -1.0  # the arrangement of a structure that is no training run
_CHUNK, _SAMPLE = 1000, 300  # sites at once, and those that stand for a large selection in its variance
_MANY, _NODES = 200, 2049  # So many compositions of a binary are interpolated between so many.


@dataclass(frozen=True, eq=False)
class Sites:
    """Sites, a row each. The first three are (n, elements), and the others (n,).

    :param element: one for the site's own; or the fractions, where a row stands for all sites of a random alloy.
    :param neighbours: the composition of its first shell, and ``composition`` that of its cell.
    :param undercoordination: the share of bonds that it lacks; the ``second_`` one is by generalised coordination.
    :param strain: of its bonds, against the cell's.
    :param stacking: 1 for bcc, -1 for hcp, and otherwise 0.
    :param exposure: the cell's mean undercoordination, which is zero in bulk.
    :param arrangement: a number that tells cells of one composition apart; zero for a perfect crystal or a formula.
    :param noise: one over the number of different sites that the row is the mean of; zero in a perfect crystal.
    """

    element: np.ndarray
    neighbours: np.ndarray
    composition: np.ndarray
    undercoordination: np.ndarray
    second_undercoordination: np.ndarray
    strain: np.ndarray
    stacking: np.ndarray
    exposure: np.ndarray
    arrangement: np.ndarray
    noise: np.ndarray

    def __len__(self) -> int:
        return len(self.element)

    @classmethod
    def of_cell(cls, cell: Cell, lattice: str | None, elements: Sequence[str]) -> "Sites":
        """A row for each atom. An element that is not among ``elements`` counts in no column."""
        element = (np.array(cell.symbols)[:, None] == np.array(elements)).astype(float)
        lengths = np.log(cell.bonds.lengths)
        geometry = [cell.undercoordination, 1 - cell.generalised_coordination / FULL_WEIGHT, lengths - lengths.mean()]
        is_perfect = len(cell.counts) == 1 and abs(np.array(geometry)).max() < FINEST
        exposure = 0 if cell.shape == "bulk" else cell.undercoordination.mean()
        arrangement, noise = (0, 0) if is_perfect else (_NEW, 1)
        shared = np.outer([_STACKING.get(lattice, 0), exposure, arrangement, noise], np.ones(len(cell)))
        composition = np.tile(element.mean(axis=0), (len(cell), 1))
        return cls(element, cell.neighbour_shares(elements), composition, *geometry, *shared)

    def as_alloy(self, fractions: np.ndarray) -> "Sites":
        """The same geometry in a random alloy of these ``fractions``, (elements,)."""
        rows, zeros = np.tile(fractions, (len(self), 1)), np.zeros(len(self))
        return replace(self, element=rows, neighbours=rows, composition=rows, arrangement=zeros, noise=zeros)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Every field by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def columns(self, *names: str) -> np.ndarray:
        """Some fields side by side, (n, columns)."""
        return np.column_stack([getattr(self, name) for name in names])

    def take(self, rows: np.ndarray | slice) -> "Sites":
        """Some of the sites."""
        return Sites(*(array[rows] for array in self.arrays.values()))

    def merged(self, labels: np.ndarray) -> "Sites":
        """The means of the rows that share each label."""
        return Sites(*(group_means(labels, array) for array in self.arrays.values()))

    def pooled(self, labels: np.ndarray, cell: Cell) -> "Sites":
        """The same for the atoms of a ``cell``. A mean over more different sites is less noisy."""
        different = np.unique(np.c_[labels, cell.signatures.round(4)], axis=0)[:, 0].astype(int)
        merged = self.merged(labels)
        return replace(merged, noise=merged.noise / np.bincount(different))


def geometry_likeness(a: Sites, b: Sites, hyper: Hyperparameters) -> np.ndarray:
    """The factor of the kernel that the geometry gives, (a, b)."""
    lengths = [hyper.kernel_lengths[name] for name in GEOMETRY]
    return np.exp(-_squares(a.columns(*GEOMETRY) / lengths, b.columns(*GEOMETRY) / lengths) / 2)


def kernel_terms(a: Sites, b: Sites, hyper: Hyperparameters, geometry: np.ndarray | None = None) -> list[np.ndarray]:
    """The terms, each (a, b), that the amplitudes weigh; a site's own noise, the last but one, is zero here.

    Four are smooth, two are rough in the composition, two belong to one cell alone, and the last is each element's
    mean curve. ``geometry`` replaces :func:`geometry_likeness`, for rows that stand for several kinds of site.
    """
    lengths, element = hyper.kernel_lengths, a.element @ b.element.T
    geometry = geometry_likeness(a, b, hyper) if geometry is None else geometry
    # Under the root, since spectra change fastest near a pure metal, as the first solute atoms smear its peaks.
    apart = _squares(*(np.sqrt(side.composition + lengths["dilute"]) / lengths["composition"] for side in (a, b)))
    composition = _matern(apart) * geometry
    of_cell = [lengths["exposure"], lengths["cell_stacking"]]
    apart += _squares(*(sites.columns("exposure", "stacking") / of_cell for sites in (a, b)))
    rough = np.exp(-np.sqrt(apart) / lengths["rough"])
    private = np.exp(-np.sqrt(apart + (a.arrangement[:, None] - b.arrangement) ** 2) / lengths["own"])
    near = element * _matern(_squares(a.neighbours, b.neighbours) / lengths["neighbours"] ** 2)
    mean = element * np.where((a.exposure[:, None] > 0) == (b.exposure > 0), 1, hyper.bulk_surface_likeness)
    smooth = [near * composition, element * composition, near * geometry, composition]
    return [*smooth, rough, element * rough, private, element * private, 0 * private, mean]


def _squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return scipy.spatial.distance.cdist(a, b, "sqeuclidean")


def _matern(squares: np.ndarray) -> np.ndarray:
    """The Matern kernel of order 3/2, from squared distances in length scales."""
    distances = np.sqrt(3 * squares)
    return (1 + distances) * np.exp(-distances)


def ideal_sites(system: System, training: TrainingSet, hyper: Hyperparameters) -> tuple[Sites, np.ndarray]:
    """The kinds of site in a formula's bulk or slab, and their shares. A slab is like those in training, if any."""
    slabs = [run for run in training.systems if system.shape == "slab" == run.shape and run.facet == system.facet]
    cells = [run.cell for run in slabs if run.cell and run.lattice in (None, system.lattice)]
    cells = cells or [ideal_cell(system, slab_layers(training, hyper), hyper)]
    sites = joined([Sites.of_cell(cell, system.lattice, training.elements) for cell in cells])
    shares = np.concatenate([np.full(len(cell), 1 / len(cell) / len(cells)) for cell in cells])
    labels = labels_of(sites.columns(*GEOMETRY[:2]) / FINEST)
    sites = replace(sites, exposure=np.full(len(sites), shares @ sites.exposure))
    return sites.merged(labels), np.bincount(labels, shares)


def joined(parts: Sequence[Sites]) -> Sites:
    """Their rows, end to end."""
    return Sites(*map(np.concatenate, zip(*(part.arrays.values() for part in parts), strict=True)))


def _stretch(cell: Cell, hyper: Hyperparameters) -> float:
    """The logarithm of its bond length over that of Vegard's law."""
    radii = [own_radius(element, hyper.volumes) for element in cell.counts]
    return float(np.log(cell.bonds.radius / np.average(radii, weights=list(cell.counts.values()))))


class Observations:
    """What a training set shows: a curve for each group of like sites in a run, or else one for its whole cell.

    Each observation is a mean over some of the ``sites``, by the sparse matrix ``pool`` (observations, sites).
    ``owners`` (observations,) is each one's run, and ``totals`` (runs, observations) gives the runs' whole curves.
    """

    def __init__(self, training: TrainingSet, hyper: Hyperparameters) -> None:
        self.training, self.hyper = training, hyper
        parts, shares, pools, self._labels = [], [], [], []
        for spectrum, (sites, share, labels) in zip(training.spectra, self._groups(), strict=True):
            is_resolved = labels is not None and spectrum.site_values is not None
            parts.append(sites)
            pools.append(np.eye(len(share)) if is_resolved else share[None])
            shares.append(share if is_resolved else np.ones(1))
            self._labels.append(labels if is_resolved else None)
        # Each structure gets a number, and so do formulas that would otherwise have to share one curve.
        cells = [part.columns("composition", "exposure", "stacking", "arrangement")[0] for part in parts]
        twins = labels_of(1e4 * np.array(cells))
        for number, (part, copies) in enumerate(zip(parts, np.bincount(twins)[twins], strict=True), 1):
            part.arrangement[:] = number * (part.arrangement[0] != 0 or copies > 1)
        self.sites, self.pool = joined(parts), scipy.sparse.block_diag(pools, "csr")
        self.owners = np.repeat(np.arange(len(parts)), [len(weights) for weights in shares])
        self.totals = (self.owners == np.arange(len(parts))[:, None]) * np.concatenate(shares)

    def _groups(self) -> list[tuple[Sites, np.ndarray, np.ndarray | None]]:
        """Each run's groups of like sites, their shares, and for a structure each atom's group."""
        training, ideal = self.training, {}
        groups: list[tuple[Sites, np.ndarray, np.ndarray | None]] = []
        atoms = [Sites.of_cell(s.cell, s.lattice, training.elements) if s.cell else None for s in training.systems]
        features = [run and np.c_[100 * run.element, run.columns("neighbours", *GEOMETRY[:2])] for run in atoms]
        for resolution in FINEST * 1.5 ** np.arange(14):
            labels = [None if rows is None else labels_of(rows / resolution) for rows in features]
            if sum(found.max() + 1 for found in labels if found is not None) <= self.hyper.most_observations:
                break
        for row, (system, sites, by_atom) in enumerate(zip(training.systems, atoms, labels, strict=True)):
            if system.cell and sites and by_atom is not None:
                groups.append((sites.pooled(by_atom, system.cell), np.bincount(by_atom) / len(by_atom), by_atom))
            else:
                formula = with_lattice(system, training, self.hyper)
                if (kind := (formula.shape, formula.facet, formula.lattice)) not in ideal:
                    ideal[kind] = ideal_sites(formula, training, self.hyper)
                groups.append((ideal[kind][0].as_alloy(training.fractions[row]), ideal[kind][1], None))
        return groups

    def gather(self, by_run: Sequence[np.ndarray]) -> np.ndarray:
        """(observations, ...) from each run's curves, (atoms or 1, ...)."""
        parts = []
        for labels, rows in zip(self._labels, by_run, strict=True):
            labels = np.zeros(len(rows), int) if labels is None else labels
            parts.append(group_means(labels, np.broadcast_to(rows, (len(labels), *rows.shape[1:]))))
        return np.concatenate(parts)

    @cached_property
    def covariance_terms(self) -> np.ndarray:
        """(terms, observations, observations), with the sites' own noise."""
        terms = kernel_terms(self.sites, self.sites, self.hyper)
        terms[-2] = np.diag(self.sites.noise)
        return np.array([self.pool @ (self.pool @ term).T for term in terms])

    def volume_likeness(self, cell: Cell) -> float:
        """The factor of the kernel for a ``cell`` that is stretched or squeezed further than any run is."""
        stretch, (low, high) = _stretch(cell, self.hyper), self._stretches
        beyond = max(low - stretch, stretch - high, 0)
        if not all(system.cell for system in self.training.systems):  # whose volumes are only guessed
            beyond += self.hyper.guessed_stretch
        return float(np.exp(-((beyond / self.hyper.kernel_lengths["volume"]) ** 2) / 2))

    @cached_property
    def _stretches(self) -> tuple[float, float]:
        stretches = [_stretch(system.cell, self.hyper) if system.cell else 0.0 for system in self.training.systems]
        return min(stretches), max(stretches)

    @cached_property
    def folds(self) -> np.ndarray:
        """(runs,): those of one composition are left out together, unless there are fewer than three."""
        groups = labels_of(1e6 * self.training.fractions)
        return groups if groups.max() > 1 else np.arange(len(groups))


@dataclass(frozen=True, eq=False)
class Regression:
    """``curves`` has each channel's observations, (observations, rows, points); that of the runs themselves is "".

    ``drift`` (elements, rows, points) is how many bins their features move with each fraction. It is None where the
    curves are what a band model misses, which fades to zero away from the runs.
    """

    observed: Observations
    curves: Mapping[str, np.ndarray]
    amplitudes: np.ndarray
    drift: np.ndarray | None

    @classmethod
    def fit(cls, observed: Observations, curves: Mapping[str, np.ndarray], is_residual: bool) -> "Regression":
        """Tune the amplitudes to the runs' own channel."""
        hyper, values = observed.hyper, curves[""].reshape(len(curves[""]), -1)
        expected = hyper.residual_amplitudes if is_residual else hyper.amplitudes
        values = values if is_residual else values - values.mean(axis=0)
        amplitudes = tuned_amplitudes(observed.covariance_terms, expected, values, hyper.amplitude_evidence)
        return cls(observed, curves, amplitudes, None if is_residual else _drift(observed))

    @cached_property
    def process(self) -> GaussianProcess:
        """Of the observations."""
        return GaussianProcess(np.tensordot(self.amplitudes, self.observed.covariance_terms, 1))

    def _kernel(self, a: Sites, b: Sites, geometry: np.ndarray | None = None) -> np.ndarray:
        return np.tensordot(self.amplitudes, kernel_terms(a, b, self.observed.hyper, geometry), 1)

    def weights(self, sites: Sites, geometry: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The observations' weights for these sites, (sites, observations), and the variance that they explain."""
        return self.process.predict((self.observed.pool @ self._kernel(sites, self.observed.sites, geometry).T).T)

    def predict(self, weights: np.ndarray, fractions: np.ndarray, channel: str) -> np.ndarray:
        """(n, rows, points), from the ``weights`` of sites in cells with these ``fractions``, (n or 1, elements)."""
        if self.drift is not None:  # What the weights leave goes to the mean curve.
            weights = weights + (1 - weights.sum(axis=1, keepdims=True)) / weights.shape[1]
        curves = np.tensordot(weights, self.curves[channel], 1)
        if self.drift is not None and self.drift.any() and not channel:
            origin, moved, returned = self._moving
            curves += shifted(np.tensordot(weights, moved, 1), np.tensordot(fractions - origin, self.drift, 1))
            curves -= np.tensordot(weights, returned, 1)
        return curves

    @cached_property
    def _moving(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean composition, the part of each curve that drifts, moved there, and the same moved back again."""
        assert self.drift is not None
        fractions = self.observed.training.fractions[self.observed.owners]
        shifts = np.tensordot(fractions - (origin := fractions.mean(axis=0)), self.drift, 1)
        moved = shifted(self.observed.hyper.drift["share"] * self.curves[""], -shifts)
        return origin, moved, shifted(moved, shifts)

    def left_out(self, channel: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What is missed of each run's whole curve without its fold; its expected variance, and that with no runs."""
        observed, curves = self.observed, self.curves[channel]
        values = (curves if self.drift is None else curves - curves.mean(axis=0)).reshape(len(curves), -1)
        misses, variances = self.process.left_out(values, observed.folds[observed.owners], observed.totals)
        prior = np.vecdot(observed.totals @ self.process.covariance, observed.totals)
        return misses.reshape(-1, *curves.shape[1:]), variances, prior

    def of_atoms(self, atoms: Sites) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A label for each atom; for each label the weights, and the variance left and with no runs, (labels, 2)."""
        labels = labels_of(1e6 * atoms.columns("element", "neighbours", *GEOMETRY))
        sites = atoms.take(first_of_each(labels))
        parts = [self.weights(sites.take(rows)) for rows in slices(len(sites), _CHUNK)]
        weights, explained = map(np.concatenate, zip(*parts, strict=True))
        prior = np.full(len(sites), self.amplitudes.sum() - self.amplitudes[-2] * (1 - sites.noise[0]))
        return labels, weights, np.c_[prior - explained, prior]

    def variance_of_mean(self, atoms: Sites, different: int) -> tuple[float, float]:
        """The variance left and with no runs, of the mean over ``atoms``, of which so many are ``different``."""
        order = np.lexsort(atoms.columns(*GEOMETRY, "neighbours", "element").round(6).T)
        picks, counts = np.unique(((np.arange(_SAMPLE) + 0.5) * len(order) / _SAMPLE).astype(int), return_counts=True)
        sample, shares = atoms.take(order[picks]), counts / _SAMPLE
        sample = replace(sample, element=np.c_[sample.element, 1 - sample.element.sum(axis=1)])  # for other elements
        prior = shares @ self._kernel(sample, sample) @ shares + self.amplitudes[-2] * atoms.noise.mean() / different
        covariance = self.observed.pool @ (shares @ self._kernel(atoms.take(order[picks]), self.observed.sites))
        return float(prior - self.process.predict(covariance)[1]), float(prior)


def _drift(observed: Observations) -> np.ndarray:
    """From each element's curves, or else from whole cells', where a band that grows could pass for one that moves."""
    training, rows = observed.training, []
    resolved = [run for run in training.spectra if run.material.cell and run.site_values is not None]
    for spectrum in resolved or training.spectra:
        system = spectrum.material
        for element in system.fractions if resolved else [None]:
            kind = f"{element} {system.assumed_shape} {system.facet}"
            rows.append((system.fractions_of(training.elements), spectrum.select(element).values, kind))
    fractions, curves, kinds = map(np.array, zip(*rows, strict=True))
    return estimate_drift(fractions, curves, kinds, **observed.hyper.drift)


class RegressedAlloys:
    """Formulas without a band model: every site has the alloy's mean neighbours."""

    def __init__(self, regression: Regression) -> None:
        self.regression, self.training, self.hyper = regression, regression.observed.training, regression.observed.hyper
        self._sites: dict[Hashable, tuple[Sites, np.ndarray]] = {}
        self._line: dict[Hashable, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def predict(self, targets: Targets, channel: str) -> tuple[np.ndarray, np.ndarray]:
        """The curves, (m, rows, points), and their variances."""
        system, selection = targets.system, targets.options.selection
        if (kind := (system.shape, system.facet, system.lattice)) not in self._sites:
            self._sites[kind] = ideal_sites(system, self.training, self.hyper)
        if len(targets) < _MANY or len(self.training.elements) != 2:
            return self._exact(targets.fractions, *self._sites[kind], selection, channel)
        if (key := (kind, selection, channel)) not in self._line:
            nodes = np.unique(np.r_[np.linspace(0, 1, _NODES), self.training.fractions[:, 0]].round(12))
            self._line = {key: (nodes, *self._exact(np.c_[nodes, 1 - nodes], *self._sites[kind], selection, channel))}
        nodes, curves, variances = self._line[key]
        places = np.interp(targets.fractions[:, 0], nodes, np.arange(len(nodes))).clip(0, len(nodes) - 1 - 1e-9)
        values = curves[places.astype(int) + 1] - (below := curves[places.astype(int)])
        values *= (places % 1)[:, None, None]
        return np.add(values, below, out=values), np.interp(targets.fractions[:, 0], nodes, variances)

    def _exact(
        self, fractions: np.ndarray, sites: Sites, shares: np.ndarray, selection: Selection, channel: str
    ) -> tuple[np.ndarray, np.ndarray]:
        regression, amplitudes = self.regression, self.regression.amplitudes
        if selection.sites == "surface":
            shares = shares * (sites.undercoordination >= min(EXPOSED, sites.undercoordination.max()))
        shares = shares / shares.sum()
        is_selected = np.array(self.training.elements) == selection.element
        element = np.broadcast_to(is_selected, fractions.shape) * 1.0 if selection.element else fractions
        alloys = sites.as_alloy(fractions[0]).take(np.zeros(len(fractions), int))
        alloys = replace(alloys, element=element, neighbours=fractions, composition=fractions)
        likeness = shares @ geometry_likeness(sites, regression.observed.sites, self.hyper)
        weights, explained = regression.weights(alloys, likeness)
        # The kernel of each alloy with itself, term by term.
        same = (element**2).sum(axis=1)
        geometry = shares @ geometry_likeness(sites, sites, self.hyper) @ shares
        terms = [*[same * geometry] * 3, geometry, 1, same, 1, same, 0, same]
        prior = sum(amplitude * term for amplitude, term in zip(amplitudes, terms, strict=True))
        return regression.predict(weights, fractions, channel), prior - explained
