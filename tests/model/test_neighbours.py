import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiida_dospl.model.neighbours import SystemFeatures, interpolation_weights


def features(fractions, *structural):
    fractions = np.array(fractions, dtype=float)
    return SystemFeatures(
        fractions, fractions * np.linspace(1, 0.8, fractions.shape[1]), np.c_[fractions[:, :0], *structural]
    )


@pytest.mark.parametrize("mixing", [(0.375, 0.377), (0.375, 0.375), (0.30, 0.34)])
def test_a_feature_without_a_sound_line_drops_out(mixing):
    known = features([[0.25, 0.75], [0.75, 0.25]], mixing)
    np.testing.assert_allclose(interpolation_weights(known, features([[0.5, 0.5]], [0.53])), [[0.5, 0.5]])


def test_tied_neighbours_share_their_weight():
    square = np.array([[0.3, 0.3, 0.4], [0.3, 0.4, 0.3], [0.4, 0.3, 0.3], [0.2, 0.2, 0.6]])
    known = SystemFeatures(square, np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]]), square[:, :0])
    new = SystemFeatures(np.array([[0.3, 0.3, 0.4]]), np.zeros((1, 2)), np.zeros((1, 0)))
    np.testing.assert_allclose(interpolation_weights(known, new), [[0.25] * 4], atol=1e-6)


@given(seed=st.integers(0, 999), elements=st.integers(2, 5))
def test_weights_sum_to_one_and_pick_a_training_system_itself(seed, elements):
    random = np.random.default_rng(seed)
    known = features(random.dirichlet(np.ones(elements), 9), random.random(9))
    new = features(random.dirichlet(np.ones(elements), 5), random.random(5))
    np.testing.assert_allclose(interpolation_weights(known, new).sum(axis=1), 1)
    np.testing.assert_allclose(interpolation_weights(known, known), np.eye(9), atol=1e-9)
