"""The structured ridge regression against the normal equations, written out in full."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aiida_dospl.core.gaussian_process import Quadratic, StructuredRidge

FEATURES, PARAMETERS = 9, 3


def problem(seed):
    """Cells of one to three sites, each of which observes J x = y for its sites' parameters x."""
    random, designs, observations = np.random.default_rng(seed), [], []
    for cell, sites in enumerate(random.integers(1, 4, 6)):
        designs.append(np.c_[random.normal(size=(sites, 3)), np.tile(np.eye(6)[cell], (sites, 1))])
        observations.append((random.normal(0, 2, (12, sites * PARAMETERS)), random.normal(0, 4, 12)))
    spreads = random.uniform(0.3, 2, FEATURES), random.uniform(0.3, 2, PARAMETERS)
    costs = [Quadratic(jacobian.T @ jacobian, -jacobian.T @ seen) for jacobian, seen in observations]
    rows = [own @ np.kron(design, np.eye(PARAMETERS)) for design, (own, _) in zip(designs, observations, strict=True)]

    def exact(kept):
        """The coefficients, and the inverse of their covariance."""
        matrix, seen = (np.concatenate(np.array(own)[kept]) for own in (rows, [seen for _, seen in observations]))
        precision = matrix.T @ matrix + np.diag(np.outer(*spreads).ravel() ** -2)
        return np.linalg.solve(precision, matrix.T @ seen), precision

    return StructuredRidge(designs, costs, *spreads), exact


def sigmas(found, expected, precision):
    """How many standard deviations of the posterior the solution is from the exact one, at most."""
    return np.sqrt((found.ravel() - expected) @ precision @ (found.ravel() - expected))


@given(st.integers(0, 999))
def test_it_solves_the_normal_equations(seed):
    ridge, exact = problem(seed)
    assert sigmas(ridge.solve(np.zeros((FEATURES, PARAMETERS))), *exact(np.ones(6, bool))) < 0.5


@given(st.integers(0, 999), st.integers(0, 5))
def test_a_cell_that_is_left_out_leaves_no_trace(seed, cell):
    """It starts from the fit to all cells, each of which has a feature that no other has."""
    (ridge, exact), kept = problem(seed), np.arange(6) != cell
    found = ridge.solve(ridge.solve(np.zeros((FEATURES, PARAMETERS))), kept)
    assert sigmas(found, *exact(kept)) < 1


def test_a_cost_about_another_origin_differs_by_a_constant():
    random = np.random.default_rng(0)
    root, gradient, origin = random.normal(size=(4, 4)), *random.normal(size=(2, 4))
    cost, points = Quadratic(root @ root.T, gradient), random.normal(size=(5, 4))

    def value(own, x):
        return np.vecdot(x @ own.hessian, x) / 2 + x @ own.gradient

    np.testing.assert_allclose(value(cost.about(origin), points), value(cost, points + origin) - value(cost, origin))
