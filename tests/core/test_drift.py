"""Moving peaks, on made-up curves whose speeds are known."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aiida_dospl.core.curves import estimate_drift, shifted
from aiida_dospl.core.hyperparameters import Hyperparameters


def peak(centre):
    return np.exp(-(((np.arange(100) - centre) / 4) ** 2) / 2)


@given(st.floats(-10, 10))
def test_a_shifted_peak_is_the_peak_elsewhere(shift):
    np.testing.assert_allclose(shifted(peak(50)[None], np.full((1, 100), shift))[0], peak(50 + shift), atol=1e-3)


def test_two_peaks_drift_apart():
    x, constants = np.linspace(0, 1, 5), Hyperparameters().drift
    curves = np.array([[peak(25 - 6 * share) + peak(70 + 10 * share)] for share in x])
    drift = estimate_drift(np.c_[x, 1 - x], curves, np.zeros(5), **constants)
    speeds = drift[0, 0] - drift[1, 0]
    assert -6 < speeds[22] < -3 and 5 < speeds[75] < 10  # damped, as real curves are noisy
    assert not estimate_drift(np.c_[x, 1 - x], curves, np.arange(5), **constants).any()
