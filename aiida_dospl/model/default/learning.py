"""The two fits of the default method: the band model, and then the regression with its error bars."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from aiida_dospl.core.curves import Descriptors, norms, single
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.pca import principal_components
from aiida_dospl.errors import InputError
from aiida_dospl.model.compatibility import has_moments
from aiida_dospl.model.default.admission import why_no_bands
from aiida_dospl.model.default.band_fit import BandFit
from aiida_dospl.model.default.bands import BandModel, method_attributes
from aiida_dospl.model.default.error_bars import ErrorBars, Variances
from aiida_dospl.model.default.regression import Observations, Regression
from aiida_dospl.model.method import Bands, Basis
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Dos

_LOG = logging.getLogger(__name__)
_LIBRARY_COMPONENTS = 12  # only for its plots
_MOST_SIGMAS = 4  # A miss counts as no larger than this, so that one odd run does not set all bars.


class Learner:
    """Makes the three stored parts of a model. Each needs only the ``training`` set and the parts before it.

    A library's band model stands alone, as what it misses of one cell says nothing about the next.
    """

    def __init__(self, training: TrainingSet, hyper: Hyperparameters) -> None:
        self.training, self.hyper, self.own_channel = training, hyper, training.quantity.get("channel", "")

    @cached_property
    def seen(self) -> Observations:
        """The runs as the regression sees them."""
        return Observations(self.training, self.hyper)

    @cached_property
    def channels(self) -> list[str]:
        """Those that every run has."""
        others = set.intersection(*(set(spectrum.channels) for spectrum in self.training.spectra))
        return sorted({self.own_channel, *others})

    def bands(self) -> Bands:
        """The band model with what it misses of the runs, or the reason why there is none."""
        training, hyper = self.training, self.hyper
        if reason := why_no_bands(training.settings, training.spectra, hyper, bool(training.prior)):
            return Bands(reason, attributes=method_attributes(hyper))
        prior = BandModel.textbook(hyper)
        if training.prior:
            prior = BandModel.of(Bands.from_record(training.prior))
            hyper = hyper.for_refit(len(training), any(map(has_moments, training.spectra)))
        fit = BandFit(training, prior, hyper)
        try:
            converged = fit.run()
            reason = f"it misses these spectra by {fit.misfit:.0%}" if fit.misfit > hyper.worst_misfit else None
        except np.linalg.LinAlgError:
            reason = "it found no solution for these cells"
        if reason and len(training) == 1:
            raise InputError(f"One run needs the band model, and {reason}: check the run, or add more.")
        if reason:
            return Bands(reason, attributes=method_attributes(hyper))
        if not converged:
            _LOG.warning("The band model did not converge in %d steps; the error bars allow for it.", hyper.fit_steps)
        left_out = fit.left_out(fit.library_folds() if training.is_library else self.seen.folds % (2 * hyper.folds))
        model = replace(fit.model, difficulty=fit.difficulty(left_out)) if training.is_library else fit.model
        stored = model.stored()
        stored.attributes.update(converged=converged, misfit=fit.misfit, prior_misfit=fit.prior_misfit)
        return replace(stored, misses=self._misses(fit, left_out))

    def _misses(self, fit: BandFit, left_out: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """By channel, what the band model misses of each observation. Also what it gets wrong of left-out runs."""

        def wholes(curves: Sequence[np.ndarray]) -> np.ndarray:
            return np.array([atoms.mean(axis=0) for atoms in fit.by_atom(curves, self.own_channel)])

        if self.training.is_library:
            return {self.own_channel: self.training.values - wholes(left_out)}
        curves, misses = [cell.predicted() for cell in fit.cells], {}
        for channel in self.channels:
            by_run = []
            for dos, predicted in zip(self.training.spectra, fit.by_atom(curves, channel), strict=True):
                assert isinstance(dos, Dos)
                run = dos.all_channels[channel]
                is_by_atom = dos.material.cell and len(run) == len(predicted)
                by_run.append(run - (predicted if is_by_atom else predicted.mean(axis=0)))
            misses[channel] = self.seen.gather(by_run)
        difficulty = [cell.difficulty(fit.model.difficulty) for cell in fit.cells]
        return misses | {"left_out": wholes(curves) - wholes(left_out), "difficulty": np.array(difficulty)}

    def _observed(self, bands: Bands, channel: str) -> np.ndarray:
        """What the regression learns, (observations, rows, points): the band model's misses, or else the spectra."""
        return self.spectra(channel) if bands.reason else bands.misses[channel]

    def spectra(self, channel: str) -> np.ndarray:
        """The runs' curves in one channel, (observations, rows, points)."""
        spectra = self.training.spectra
        if channel != self.own_channel:
            return self.seen.gather([own.channels[channel] for own in spectra])
        return self.seen.gather([own.finest_values for own in spectra])

    def basis(self, bands: Bands) -> Basis:
        """The principal components of what the regression learns."""
        training, curves = self.training, self._observed(bands, self.own_channel)
        stands_alone = training.is_library and not bands.reason
        count = training.settings.components or (_LIBRARY_COMPONENTS if stands_alone else None)
        pca, shape = principal_components(curves.reshape(len(curves), -1), count), curves.shape[1:]
        coefficients = pca.coefficients if stands_alone else self.seen.totals @ pca.coefficients
        components = single(pca.vectors.reshape(-1, *shape))
        return Basis(pca.mean.reshape(shape), components, coefficients, pca.shares[None])

    def regression(self, bands: Bands, basis: Basis) -> Record:
        """The Gaussian process's curves and amplitudes, and the calibration of the error bars."""
        if self.training.is_library and not bands.reason:
            return Record("regression", {"scales": {}, "factors": [1, 1]}, {"modes": basis.components[:1] * 0})
        own = self.own_channel
        curves = {name: single(self._observed(bands, name)) for name in self.channels if name != own}
        coefficients = np.tensordot(self._observed(bands, own) - basis.mean, basis.components, ((1, 2), (1, 2)))
        curves[""] = single(basis.curves(coefficients))
        fitted = Regression.fit(self.seen, curves, is_residual=not bands.reason)
        arrays = {f"curves_{name}": rows for name, rows in curves.items()} | {"amplitudes": fitted.amplitudes}
        arrays |= {} if fitted.drift is None else {"drift": fitted.drift}
        bars = self._calibrated(bands, fitted)
        return Record("regression", {"scales": bars.scales, "factors": bars.factors}, arrays | {"modes": bars.modes})

    def _calibrated(self, bands: Bands, fitted: Regression) -> ErrorBars:
        """From each run, left out with all of its composition: by the regression, then by the band model too."""
        training, own, scales = self.training, self.own_channel, {}
        for name in sorted(fitted.curves, reverse=True):  # The runs' own channel comes last, and is used below.
            misses, variances, priors = fitted.left_out(name)
            # What the components that were not kept would have added is missed too.
            misses += np.tensordot(self.seen.totals, self._observed(bands, name or own) - fitted.curves[name], 1)
            wholes = np.array([s.channels[name].mean(axis=0) for s in training.spectra]) if name else training.values
            scales[name or own], modes = ErrorBars.of_regression(misses, variances, wholes)
        bars = ErrorBars(scales, [1, 1], modes, 0.0, training.edges, self.hyper)
        if len(training) == 1:
            return replace(bars, factors=[self.hyper.one_run_factor] * 2)
        # A run whose element no other has says nothing about predictions for the elements of the runs.
        folds, present = self.seen.folds, training.fractions > 0
        known = np.array([all(present[folds != fold].any(axis=0) >= present[run]) for run, fold in enumerate(folds)])
        shares = np.array([1, self.hyper.interpolation_share if len(training) > self.hyper.few_runs else 1])
        if bands.reason or not known.any():
            return replace(bars, factors=shares.tolist()) if known.any() else bars
        expected = Variances.of(variances, variances / priors, 0, *bands.misses["difficulty"].T)
        misses += bands.misses["left_out"]
        edges = training.edges
        band, missed = (Descriptors(edges, x, (edges[0], edges[-1])) for x in (wholes, wholes - misses))
        sigmas = [
            norms(misses) / norms(wholes) / bars.errors(wholes, expected, own),
            np.nan_to_num((band.band_centre - missed.band_centre) / bars.of_band_centre(band, expected, own)),
        ]
        squares, weight = np.minimum(np.square(sigmas)[:, known], _MOST_SIGMAS**2), self.hyper.calibration_runs
        factors = shares * np.sqrt((squares.sum(axis=1) + weight) / (known.sum() + weight))
        return replace(bars, factors=factors.tolist())
