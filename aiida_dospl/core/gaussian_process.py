"""Regression under a Gaussian prior: of a function, and of a linear model's coefficients.

Equations are those of Rasmussen and Williams, Gaussian Processes for Machine Learning (2006), sections 2.2 and 2.1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from aiida_dospl.core.curves import single

_JITTER = 1e-8
_TUNING_STEPS = 6
_TOLERANCE, _MOST_STEPS = 1e-3, 1000  # of chi squared per site; of conjugate gradients


class GaussianProcess:
    """Observations with this ``covariance``, (n, n), their noise included. One process serves all points of a curve."""

    def __init__(self, covariance: np.ndarray) -> None:
        self.covariance = covariance
        self.precision = np.linalg.inv(covariance + _JITTER * np.eye(len(covariance)))

    def predict(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For targets with this ``covariance`` (m, n) with the observations: equations (2.25) and (2.26).

        Returns the observations' weights, (m, n), and the part of each target's variance that they explain, (m,).
        """
        weights = covariance @ self.precision
        return weights, np.vecdot(weights, covariance)

    def left_out(self, values: np.ndarray, groups: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What is missed of some ``means`` (m, n) over ``values`` (n, d), and the variances expected of that.

        Each is predicted without its own group, as ``groups`` (n,) numbers them: equation (5.12), for blocks.
        """
        weights = self.precision @ values
        misses, variances = np.zeros((len(means), values.shape[1])), np.zeros(len(means))
        for group in np.unique(groups):
            members = np.flatnonzero(groups == group)
            solved = np.linalg.solve(self.precision[np.ix_(members, members)], means[:, members].T).T
            rows = np.flatnonzero(means[:, members].any(axis=1))
            misses[rows] = solved[rows] @ weights[members]
            variances[rows] = np.vecdot(solved, means[:, members])[rows]
        return misses, variances


def tuned_amplitudes(terms: np.ndarray, expected: Sequence[float], values: np.ndarray, evidence: float) -> np.ndarray:
    """The most probable amplitudes of the covariance's ``terms`` (t, n, n), given ``values`` (n, d).

    It is a fixed-point iteration on the two parts of equation (5.9), which weigh ``evidence`` times as much as the
    ``expected`` amplitudes. The last term, that of the mean, keeps its own.
    """
    amplitudes = np.array(expected, dtype=float)
    for _ in range(_TUNING_STEPS):
        precision = GaussianProcess(np.tensordot(amplitudes, terms, 1)).precision
        weights = precision @ values
        free = len(values) - amplitudes[-1] * np.vdot(precision, terms[-1])
        scale = np.vdot(weights, values) / max(free, 1) + 1e-300
        seen, due = (amplitudes * np.tensordot(terms, matrix, 2) for matrix in (weights @ weights.T / scale, precision))
        amplitudes[:-1] *= ((evidence * seen + expected / amplitudes) / (evidence * due + 1))[:-1] ** 0.8
    return amplitudes


class Quadratic(NamedTuple):
    """The cost x.hessian.x / 2 + gradient.x of a cell's parameters x, (sites * parameters,)."""

    hessian: np.ndarray
    gradient: np.ndarray

    def about(self, origin: np.ndarray) -> "Quadratic":
        """The same cost for x counted from ``origin``."""
        return Quadratic(self.hessian, self.gradient + self.hessian @ origin.ravel())


class StructuredRidge:
    """Finds the coefficients B, (features, parameters), that minimise the sum of each cell's cost at ``design @ B``.

    Each coefficient has a Gaussian prior about zero, whose width is its feature's spread times its parameter's.
    """

    def __init__(
        self,
        designs: Sequence[np.ndarray],
        costs: Sequence[Quadratic],
        feature_spreads: np.ndarray,
        parameter_spreads: np.ndarray,
    ) -> None:
        order = np.argsort([len(design) for design in designs], kind="stable")
        self.spreads, count = np.outer(feature_spreads, parameter_spreads), len(parameter_spreads)
        design = np.concatenate([designs[cell] for cell in order]) * feature_spreads
        self.owners = np.repeat(order, [len(designs[cell]) for cell in order])
        self.gradient = np.concatenate([costs[cell].gradient for cell in order]).reshape(-1, count) * parameter_spreads
        self.blocks, mean = [], np.zeros((count, count))
        for size in sorted({len(design) for design in designs}):  # cells of one size are multiplied at once
            scales = np.tile(parameter_spreads, size)
            block = np.array([costs[cell].hessian for cell in order if len(designs[cell]) == size])
            self.blocks.append((block * scales * scales[:, None]).astype(np.float32))
            mean += np.einsum("cspsq->pq", self.blocks[-1].reshape(-1, size, count, size, count)) / len(design)
        # If all sites had the mean Hessian, the problem would be diagonal in these two sets of eigenvectors.
        (sizes, self.features), (curvatures, self.parameters) = map(np.linalg.eigh, (design.T @ design, mean))
        self.diagonal = 1 + np.outer(sizes.clip(0), curvatures.clip(0))
        self.design = (design @ self.features).astype(np.float32)

    def solve(self, start: np.ndarray, cells: np.ndarray | None = None) -> np.ndarray:
        """By preconditioned conjugate gradients from ``start``; ``cells`` is a mask of those that count."""
        design = self.design if cells is None else self.design * cells[self.owners, None]
        root = self.diagonal**0.5
        ends = np.cumsum([block.size // block.shape[1] for block in self.blocks])[:-1]

        def normal(flat: np.ndarray) -> np.ndarray:
            point = flat.reshape(root.shape) / root
            sites = np.split((design @ single(point @ self.parameters.T)).ravel(), ends)
            forces = [block @ part.reshape(len(block), -1, 1) for block, part in zip(self.blocks, sites, strict=True)]
            force = np.concatenate(forces, axis=None).reshape(len(design), -1)
            return ((point + design.T @ force @ self.parameters) / root).ravel()

        right = -design.T @ self.gradient @ self.parameters / root
        first = self.features.T @ (start / self.spreads) @ self.parameters * root
        operator, tolerance = (
            scipy.sparse.linalg.LinearOperator((root.size,) * 2, normal, dtype=float),
            np.sqrt(_TOLERANCE * len(design)),
        )
        found = scipy.sparse.linalg.cg(
            operator, right.ravel(), first.ravel(), rtol=0, atol=tolerance, maxiter=_MOST_STEPS
        )[0]
        return self.features @ (found.reshape(root.shape) / root) @ self.parameters.T * self.spreads
