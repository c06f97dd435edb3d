"""Error bars: where the band model errs, what the regression adds, and what both do to a curve and its band centre.

A curve's expected relative error e and the standard deviation c of its band centre follow from

    e^2 = f^2 (S^2 v + r u blur steepness^2)           + w (blur steepness^2 + (k_e m)^2) + solver
    c^2 = g^2 (S^2 v (modes^2 + unseen_shift^2) + r u level) + w (level + (k_c m)^2)      + solver_level

``blur`` and ``level`` are the band model's errors in energy, learned from left-out cells of the library. The first term
is for the elements of the user's runs: v is the Gaussian process's variance, u the share of it that the runs leave
unexplained, and r the ``refit_share``. S, f and g come from left-out runs. The second is for the share w of atoms that
no run speaks for. There, the user's code may differ from the library's as much as it did on the runs, by m.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from aiida_dospl.core.curves import Descriptors, norms, slices, smooth
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.model.default.geometry import Geometry

MOST_SIGMAS = 4
"""In calibration a miss counts as no larger than this many error bars, so that one odd run does not set them all."""
_MOST_MODES, _CHUNK = 12, 500


class Variances(NamedTuple):
    """The causes of error of m curves, each (m,). In the module's equations, the first three are v, u and w.

    ``blur`` and ``level`` are the band model's variances in eV^2 of the peaks' energies and of the band centre.
    ``solver`` and ``solver_level`` are what an approximate solver adds to the relative error and to the centre.
    """

    regression: np.ndarray
    unexplained: np.ndarray
    other_elements: np.ndarray
    blur: np.ndarray
    level: np.ndarray
    solver: np.ndarray
    solver_level: np.ndarray

    @classmethod
    def of(cls, *first: ArrayLike) -> "Variances":
        """From the first few fields, which may be single numbers; the others are zero."""
        return cls(*np.broadcast_arrays(*first, *np.zeros((len(cls._fields) - len(first), 1))))


def causes(geometry: Geometry, splitting: np.ndarray) -> dict[str, np.ndarray]:
    """What may make a site hard to predict, each (sites,): its element, its squared surroundings, and a moment."""
    values, names, kinds = geometry.features
    kept = ("constant", "element", "surroundings")
    squares = {name: column**2 for name, kind, column in zip(names, kinds, values.T, strict=True) if kind in kept}
    return squares | {"moment": np.minimum(abs(splitting), 1)}


@dataclass(frozen=True)
class Difficulty:
    """The band model's variance in eV^2 for each of a site's :func:`causes`.

    ``level`` is that of a site's band centre, of which the ``shared`` part is the same on all sites of a cell. ``blur``
    is that of the energies of its peaks, which is ``channels`` times as large in the other channels.
    """

    blur: Mapping[str, float]
    level: Mapping[str, float]
    shared: float
    channels: Mapping[str, float]

    @classmethod
    def first(cls, hyper: Hyperparameters) -> "Difficulty":
        """The starting values, for a model that has no library to learn them from."""
        return cls(hyper.first_difficulty, hyper.first_difficulty, hyper.first_shared_error, {})

    def of(self, geometry: Geometry, splitting: np.ndarray, hyper: Hyperparameters) -> np.ndarray:
        """(sites, 2): blur and level."""
        found = causes(geometry, splitting)
        variances = [sum(table.get(name, 0) * found[name] for name in found) for table in (self.blur, self.level)]
        is_unknown = ~np.isin(geometry.symbols, list(self.level)) & bool(self.channels)  # to a library
        return np.transpose(variances + hyper.unknown_difficulty * is_unknown)

    def of_mean(self, difficulty: np.ndarray, weights: np.ndarray, kinds: np.ndarray) -> tuple[float, float]:
        """Blur and level of a mean with ``weights`` (n,) over sites; sites of one of ``kinds`` (n,) err together."""
        spreads = weights * np.sqrt(difficulty[:, 1])
        level = self.shared * spreads.sum() ** 2 + (1 - self.shared) * (np.bincount(kinds, spreads) ** 2).sum()
        return float(weights @ difficulty[:, 0]), float(level)


def steepness(curves: np.ndarray, step: float) -> np.ndarray:
    """The relative change of ``curves`` (..., rows, points) per unit of a shift, on bins of this width."""
    return norms(np.diff(curves)) / step / norms(curves)


@dataclass(frozen=True, eq=False)
class ErrorBars:
    """The calibration of a model: S by channel in ``scales``, f and g in ``factors``, and m, the ``prior_misfit``.

    ``modes`` (m, rows, points) is a square root of the covariance of the regression's misses, with norm one.
    """

    scales: Mapping[str, float]
    factors: Sequence[float]
    modes: np.ndarray
    prior_misfit: float
    edges: np.ndarray
    hyper: Hyperparameters

    @staticmethod
    def of_regression(misses: np.ndarray, variances: np.ndarray, curves: np.ndarray) -> tuple[float, np.ndarray]:
        """S and the modes, from the ``misses`` on left-out ``curves`` (n, rows, points) and the ``variances`` (n,).

        Those far from the rest count least, since interpolation is what the error bars are for.
        """
        weights = variances**-0.5 / (variances**-0.5).sum()
        sizes = np.maximum(norms(curves), 0.1 * np.median(norms(curves)))
        scaled = misses.reshape(len(misses), -1) * (np.sqrt(weights / variances) / sizes)[:, None]
        _, values, modes = np.linalg.svd(scaled, full_matrices=False)
        modes = (modes * values[:, None])[:_MOST_MODES].reshape(-1, *misses.shape[1:])
        return float(np.linalg.norm(values)), modes / (np.linalg.norm(modes) or 1)

    def errors(self, curves: np.ndarray, variances: Variances, channel: str) -> np.ndarray:
        """The expected relative l2 errors, one less sigma, of ``curves`` (m, rows, points)."""
        squares = self.factors[0] ** 2 * self._regression(variances, channel) + self.hyper.least_error**2
        if variances.blur.any():
            slopes = steepness(curves, self.edges[1] - self.edges[0])
            squares += variances.blur * slopes**2 * self._band_share(variances, channel, self.factors[0])
            squares += variances.other_elements * (self.hyper.code_error[0] * self.prior_misfit) ** 2
            squares += variances.solver + self._empty_channel_variance(curves)
        return np.sqrt(squares)

    def of_band_centre(self, band: Descriptors, variances: Variances, channel: str) -> np.ndarray:
        """The standard deviations, (m,) in eV, of the centres of ``band``."""
        relative = self._regression(variances, channel) + self.hyper.least_error**2
        moved = np.linalg.norm(band.centre_change(self.modes), axis=-1) * norms(band.values)
        squares = self.factors[1] ** 2 * relative * (moved**2 + self.hyper.unseen_shift**2)
        if variances.blur.any():
            squares += variances.level * self._band_share(variances, channel, self.factors[1])
            squares += variances.other_elements * (self.hyper.code_error[1] * self.prior_misfit) ** 2
            squares += variances.solver_level + self._empty_channel_variance(band.values)  # Noise is 1 eV off.
        return np.sqrt(squares)

    def _regression(self, variances: Variances, channel: str) -> np.ndarray:
        return self.scales.get(channel, 0) ** 2 * np.maximum(variances.regression, 0)

    def _band_share(self, variances: Variances, channel: str, factor: float) -> np.ndarray | float:
        """Of the band model's variance. All of it is left in a channel that the runs lack."""
        if channel not in self.scales:
            return 1.0
        return factor**2 * self.hyper.refit_share * variances.unexplained + variances.other_elements

    def _empty_channel_variance(self, curves: np.ndarray) -> np.ndarray:
        """The relative variance of a channel that holds nearly nothing, such as the d states of aluminium."""
        return np.minimum(self.hyper.least_dos**2 * curves[0].size / norms(curves) ** 2, 1)

    def band(self, curves: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Standard deviations for ``curves`` (m, rows, points) whose l2 norms are ``errors`` (m,) times the curves'."""
        (*shares, width), result = self.hyper.error_shape, np.empty_like(curves)
        for rows in slices(len(curves), _CHUNK):
            some = curves[rows]
            high, steep = abs(smooth(np.array([some, np.gradient(some, axis=-1) ** 2]), width * some.shape[-1]))
            parts = [
                part / (part.sum(axis=(1, 2), keepdims=True) + 1e-30) for part in (high, steep, np.ones_like(some))
            ]
            result[rows] = np.sqrt(np.tensordot(shares, parts, 1)) * (errors[rows] * norms(some))[:, None, None]
        return result
