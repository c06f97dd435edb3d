"""Curves on equal bins: binning, smoothing and shifting them, and the descriptors of a band."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

_GAUSSIAN_REACH = 5  # standard deviations, beyond which a Gaussian is cut off
_STEPS_PER_WIDTH = 20  # points of the fine grid in one standard deviation
_MAX_FINE_POINTS = 200_000
UNITS = {
    "band_centre": "eV",
    "band_width": "eV",
    "skewness": "",
    "filling": "",
    "upper_edge": "eV",
    "at_fermi": "states/eV/atom",
    "moment": "mu_B/atom",
}
"""Every descriptor's name and unit."""
_DRIFT_STEPS, _DRIFT_CURVES = 5, 300


def bin_edges(window: tuple[float, float], points: int) -> np.ndarray:
    """The ``points + 1`` edges of equal bins over ``window``."""
    return np.linspace(window[0], window[1], points + 1)


def centres_of(edges: np.ndarray) -> np.ndarray:
    """The centres of the bins between ``edges``."""
    return (edges[1:] + edges[:-1]) / 2


def edges_of(centres: np.ndarray) -> np.ndarray:
    """The edges of equal bins with these centres."""
    half = (centres[-1] - centres[0]) / (len(centres) - 1) / 2
    return bin_edges((centres[0] - half, centres[-1] + half), len(centres))


def area_below(axis: np.ndarray, rows: np.ndarray, limits: np.ndarray, binned: bool = False) -> np.ndarray:
    """The exact area under ``rows`` (..., n) up to each of ``limits`` (m,); shape (..., m).

    A curve is straight between its points, or constant within each bin if it is ``binned``, and zero outside.
    """
    knots = edges_of(axis) if binned else axis
    left, right = (rows, rows) if binned else (rows[..., :-1], rows[..., 1:])
    steps = np.diff(knots)
    areas = (left + right) * (steps / 2)
    before = np.cumsum(areas, axis=-1) - areas
    limits = np.clip(limits, knots[0], knots[-1])
    piece = np.minimum(np.searchsorted(knots, limits, side="right") - 1, len(steps) - 1)
    depth = limits - knots[piece]
    start = left[..., piece]
    return before[..., piece] + depth * (start + (right[..., piece] - start) * (depth / steps[piece] / 2))


def bin_means(
    axis: np.ndarray, rows: np.ndarray, edges: np.ndarray, broadening: float = 0.0, binned: bool = False
) -> np.ndarray:
    """The means of ``rows`` (..., n) over equal bins, after a Gaussian of standard deviation ``broadening``.

    Unlike sampling the curve at the bins' centres, this keeps its area, and so the number of states.
    """
    points, width = len(edges) - 1, edges[1] - edges[0]
    if not broadening:
        return np.diff(area_below(axis, rows, edges, binned), axis=-1) / width
    # Split each bin into fine steps. One kernel then applies the Gaussian, and averages over the steps of a bin.
    split = int(min(np.ceil(_STEPS_PER_WIDTH * width / broadening), _MAX_FINE_POINTS // points + 1))
    step = width / split
    margin = int(np.ceil(_GAUSSIAN_REACH * broadening / step))
    fine = edges[0] + step * np.arange(-margin, points * split + margin + 1)
    means = np.diff(area_below(axis, rows, fine, binned), axis=-1) / step
    gaussian = np.exp(-0.5 * (np.arange(-margin, margin + 1) * step / broadening) ** 2)
    kernel = np.convolve(gaussian / gaussian.sum(), np.full(split, 1 / split))
    return np.lib.stride_tricks.sliding_window_view(means, len(kernel), axis=-1)[..., ::split, :] @ kernel


def smooth(rows: np.ndarray, width: float) -> np.ndarray:
    """``rows`` (..., points) after a Gaussian whose standard deviation is ``width`` points; mirrored at the ends."""
    return scipy.ndimage.gaussian_filter1d(rows, width, axis=-1) if width else rows


def single(values: ArrayLike) -> np.ndarray:
    """As an array in single precision, which is enough for spectra and twice as fast."""
    return np.asarray(values, dtype=np.float32)


def norms(curves: np.ndarray) -> np.ndarray:
    """The l2 norms of ``curves`` (..., rows, points), never quite zero."""
    return np.sqrt(np.einsum("...rp,...rp->...", curves, curves)) + 1e-30


def slices(count: int, size: int) -> list[slice]:
    """``count`` rows, ``size`` at a time."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def mixing_matrix(indices: np.ndarray, weights: np.ndarray, count: int) -> Any:
    """Sparse (m, count): each row mixes some of ``count`` things, with these ``indices`` and ``weights``, (m, k)."""
    starts = np.arange(0, weights.size + 1, weights.shape[1], dtype=indices.dtype)
    return scipy.sparse.csr_array((weights.ravel(), indices.ravel(), starts), (len(weights), count))


def labels_of(features: np.ndarray) -> np.ndarray:
    """(n,): labels from zero without gaps, which are equal for rows of ``features`` (n, d) that round to the same."""
    return np.unique(np.rint(features) + 0.0, axis=0, return_inverse=True)[1]


def first_of_each(labels: np.ndarray) -> np.ndarray:
    """The index at which each of the ``labels`` first occurs."""
    return np.unique(labels, return_index=True)[1]


def group_means(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The means, (groups, ...), of the ``rows`` (n, ...) that share each of the ``labels`` (n,)."""
    counts = np.bincount(labels)
    sums = np.add.reduceat(rows[np.argsort(labels, kind="stable")], np.cumsum(counts) - counts, dtype=float)
    return (sums.T / counts).T


@dataclass(frozen=True, eq=False)
class Descriptors:
    """The figures that sum up a band, for any number of DOS curves at once; each has the shape (...).

    ``values`` (..., spins, bins) is in states/eV/atom. ``edges`` (bins + 1,) are those of its equal bins, and
    ``limits`` the energies that count, both in eV from the Fermi level. A descriptor of an empty band is NaN.
    """

    edges: np.ndarray
    values: np.ndarray
    limits: tuple[float, float] = (-np.inf, np.inf)

    @cached_property
    def _density(self) -> np.ndarray:
        """The DOS of both spins together, (..., bins)."""
        return self.values.sum(axis=-2)

    @cached_property
    def _inside(self) -> np.ndarray:
        """The edges, moved within the limits, so that a bin outside has no width."""
        return np.clip(self.edges, *self.limits)

    @cached_property
    def _occupied(self) -> np.ndarray:
        """The width of each bin that lies within the limits and below the Fermi level."""
        return np.diff(np.minimum(self._inside, 0))

    def _per_state(self, weights: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return (self._density @ weights) / (self._density @ np.diff(self._inside))

    def _mean_power(self, power: int) -> np.ndarray:
        return self._per_state(np.diff(self._inside) * centres_of(self._inside) ** power)

    @cached_property
    def band_centre(self) -> np.ndarray:
        """The mean energy of the states, in eV: for a d band, the descriptor of Hammer and Norskov."""
        return self._mean_power(1)

    def centre_change(self, changes: np.ndarray) -> np.ndarray:
        """(..., m): how far each of ``changes`` (m, spins, bins) to the values moves the centre, to first order."""
        widths = np.diff(self._inside)
        moments = np.tile([widths, widths * centres_of(self._inside)], self.values.shape[-2]).T
        before, added = (rows.reshape(*rows.shape[:-2], -1) @ moments for rows in (self.values, changes))
        with np.errstate(divide="ignore", invalid="ignore"):
            return (added[:, 1] - before[..., 1:] / before[..., :1] * added[:, 0]) / before[..., :1]

    @cached_property
    def band_width(self) -> np.ndarray:
        """The standard deviation of their energies, in eV."""
        return np.sqrt(np.maximum(self._mean_power(2) - self.band_centre**2, 0))

    @property
    def skewness(self) -> np.ndarray:
        """Their third central moment over the width cubed: negative if the band has a tail to low energies."""
        centre, width = self.band_centre, self.band_width
        with np.errstate(divide="ignore", invalid="ignore"):
            return (self._mean_power(3) - 3 * centre * width**2 - centre**3) / width**3

    @property
    def filling(self) -> np.ndarray:
        """The share of the states that lie below the Fermi level."""
        return self._per_state(self._occupied)

    @property
    def upper_edge(self) -> np.ndarray:
        """The energy, in eV, of the highest peak of the DOS's Hilbert transform, as in pymatgen."""
        bins = len(self.edges) - 1  # Row i of the kernel has 1 / (edge - centre i), with equal bins as the unit.
        kernel = np.lib.stride_tricks.sliding_window_view(1 / np.arange(0.5 - bins, bins), bins + 1)[::-1].copy()
        transform = (self._density * np.diff(self._inside)) @ kernel
        return np.where(np.isnan(self.band_centre), np.nan, self.edges[transform.argmax(axis=-1)])

    @property
    def at_fermi(self) -> np.ndarray:
        """The DOS of both spins at the Fermi level, in states/eV/atom; linear between the two nearest bins."""
        if not self.edges[0] <= 0 <= self.edges[-1]:
            return np.full(self._density.shape[:-1], np.nan)
        centres = centres_of(self.edges)
        place = np.interp(0, centres, np.arange(len(centres)))
        return self._density @ np.maximum(1 - abs(np.arange(len(centres)) - place), 0)

    @property
    def moment(self) -> np.ndarray:
        """The occupied states of the majority spin less those of the minority spin, in Bohr magnetons per atom."""
        return (self.values[..., 0, :] - self.values[..., -1, :]) @ self._occupied


def shifted(curves: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """``curves`` (..., points), each point moved up by its own number of bins; by cubic interpolation.

    scipy shifts a whole array by one amount, and its ``map_coordinates`` is over ten times slower here.
    """
    points = curves.shape[-1]
    padded = np.concatenate([curves[..., :1], curves, curves[..., -1:], curves[..., -1:]], axis=-1)
    places = np.clip(np.arange(points) - shifts, 0, points - 1)
    index = places.astype(np.intp)
    t = places - index
    index = index + (points + 3) * np.arange(curves.size // points).reshape(*curves.shape[:-1], 1)
    before, left, right, after = (padded.ravel()[offset:].take(index) for offset in range(4))
    cubic = 3 * (left - right) + after - before
    return left + t / 2 * (right - before + t * (before + right - 2 * left - cubic + t * cubic))


def estimate_drift(fractions: np.ndarray, curves: np.ndarray, kinds: np.ndarray, **constants: float) -> np.ndarray:
    """(elements, rows, points): the bins by which each part of the curves (n, rows, points) moves per fraction.

    Mixing two curves whose peaks lie apart gives two low peaks, where the alloy has one in between; so curves are moved
    to one composition before they are mixed. The speeds are an optical flow (Lucas and Kanade, 1981).
    Only neighbours in composition whose ``kinds`` (n,) are equal are compared. The ``constants`` are those of
    ``Hyperparameters.drift``.
    """
    drift = np.zeros((fractions.shape[1], *curves.shape[1:]))
    kept = slice(None, None, len(curves) // _DRIFT_CURVES + 1)
    fractions, curves, points = fractions[kept], curves[kept], curves.shape[-1]
    first, second = _gabriel_pairs(fractions, kinds[kept])
    if not len(first):
        return drift
    curves = smooth(curves, constants["detail"] * points)
    steps = fractions[second] - fractions[first]
    directions = steps / (steps**2).sum(axis=1, keepdims=True)
    region = constants["region"] * points
    for _ in range(_DRIFT_STEPS):
        shifts = np.tensordot(steps, drift, 1)
        forth = shifted(curves[first], shifts / 2)
        back = shifted(curves[second], -shifts / 2)
        slopes = np.gradient(forth + back, axis=-1) / 2
        normal = np.tensordot(directions[:, :, None] * steps[:, None], smooth(slopes**2, region), (0, 0))
        right = np.tensordot(directions.T, smooth(slopes * (forth - back + slopes * shifts), region), 1)
        damping = (constants["damping"] * np.trace(normal).mean() + 1e-300) * np.eye(len(drift))
        drift = np.linalg.solve(normal.T + damping, right.T[..., None])[..., 0].T
    return drift.clip(-constants["longest"] * points, constants["longest"] * points)


def _gabriel_pairs(fractions: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, ...]:
    """The pairs of different compositions that have no third between them: the Gabriel graph."""
    squares = np.where(kinds[:, None] == kinds, ((fractions[:, None] - fractions) ** 2).sum(axis=2), np.inf)
    detours = np.array([(row + squares).min(axis=1) for row in squares])
    return np.nonzero(np.triu(np.isfinite(squares) & (squares > 1e-6) & (detours > squares - 1e-9)))
