"""The two fits of the default method: the band model, and then the regression with its error bars."""

import logging
from dataclasses import replace
from functools import cached_property

import numpy as np

from aiida_dospl.core.curves import Descriptors, norms, single
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.errors import InputError
from aiida_dospl.model.compatibility import has_moments
from aiida_dospl.model.default.admission import why_no_bands
from aiida_dospl.model.default.band_fit import BandFit
from aiida_dospl.model.default.bands import BandModel, method_attributes
from aiida_dospl.model.default.error_bars import MOST_SIGMAS, ErrorBars, Variances
from aiida_dospl.model.default.regression import Observations, Regression
from aiida_dospl.model.method import Bands, Basis
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.record import Record

_LOG = logging.getLogger(__name__)


class Learner:
    """Makes the three stored parts of a model. Each needs only the ``training`` set and the parts before it."""

    def __init__(self, training: TrainingSet, hyper: Hyperparameters) -> None:
        self.training, self.hyper, self.channel = training, hyper, training.channel

    @cached_property
    def observations(self) -> Observations:
        """The runs as the regression sees them."""
        return Observations(self.training, self.hyper)

    @cached_property
    def channels(self) -> list[str]:
        """Those that every run has."""
        others = set.intersection(*(set(spectrum.channels) for spectrum in self.training.spectra))
        return sorted({self.channel, *others})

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
        model, misses = self._with_misses(fit)
        bands = replace(model.stored(), misses=misses)
        bands.attributes.update(converged=converged, misfit=fit.misfit, prior_misfit=fit.prior_misfit)
        return bands

    def _with_misses(self, fit: BandFit) -> tuple[BandModel, dict[str, np.ndarray]]:
        """The fitted model, and by channel what it misses of each observation. Also how it errs on left-out runs."""
        curves, misses = [cell.predicted() for cell in fit.cells], {}
        for channel in self.channels:
            by_run = []
            for dos, predicted in zip(self.training.spectra, fit.by_atom(curves, channel), strict=True):
                computed = dos.all_channels[channel]
                is_by_atom = dos.material.cell and len(computed) == len(predicted)
                by_run.append(computed - (predicted if is_by_atom else predicted.mean(axis=0)))
            misses[channel] = self.observations.gather(by_run)
        left_out = fit.left_out(self.observations.folds % (2 * self.hyper.folds))
        misses["left_out"] = fit.by_cell(curves, self.channel) - fit.by_cell(left_out, self.channel)
        misses["difficulty"] = np.array([cell.difficulty(fit.model.difficulty) for cell in fit.cells])
        return fit.model, misses

    def spectra(self, channel: str) -> np.ndarray:
        """The runs' curves in one channel, (observations, rows, points)."""
        return self.observations.gather([spectrum.all_channels[channel] for spectrum in self.training.spectra])

    def _observed(self, bands: Bands, channel: str) -> np.ndarray:
        """What the regression learns, in that shape: the band model's misses, or else the spectra."""
        return self.spectra(channel) if bands.reason else bands.misses[channel]

    def basis(self, bands: Bands) -> Basis:
        """The principal components of what the regression learns, with the coefficients of each whole run."""
        basis = Basis.of_curves(self._observed(bands, self.channel), self.training.settings.components)
        return replace(basis, coefficients=self.observations.totals @ basis.coefficients)

    def regression(self, bands: Bands, basis: Basis) -> Record:
        """The Gaussian process's curves and amplitudes, and the calibration of the error bars."""
        curves = {name: single(self._observed(bands, name)) for name in self.channels if name != self.channel}
        coefficients = np.tensordot(
            self._observed(bands, self.channel) - basis.mean, basis.components, ((1, 2), (1, 2))
        )
        curves[""] = single(basis.curves(coefficients))
        fitted = Regression.fit(self.observations, curves, is_residual=not bands.reason)
        arrays = {f"curves_{name}": rows for name, rows in curves.items()} | {"amplitudes": fitted.amplitudes}
        arrays |= {} if fitted.drift is None else {"drift": fitted.drift}
        bars = self._calibrated(bands, fitted)
        return Record("regression", {"scales": bars.scales, "factors": bars.factors}, arrays | {"modes": bars.modes})

    def _calibrated(self, bands: Bands, fitted: Regression) -> ErrorBars:
        """From each run, left out with all of its composition: by the regression, then by the band model too."""
        training, hyper, scales = self.training, self.hyper, {}
        for name in sorted(fitted.curves, reverse=True):  # The runs' own channel, "", comes last, and is used below.
            misses, variances, prior_variances = fitted.left_out(name)
            dropped = self._observed(bands, name or self.channel) - fitted.curves[name]  # with the last components
            misses += np.tensordot(self.observations.totals, dropped, 1)
            curves = np.array([s.channels[name].mean(axis=0) for s in training.spectra]) if name else training.values
            scales[name or self.channel], modes = ErrorBars.of_regression(misses, variances, curves)
        bars = ErrorBars(scales, [1, 1], modes, 0.0, training.edges, hyper)
        if len(training) == 1:
            return replace(bars, factors=[hyper.one_run_factor] * 2)
        # A run whose element no other has says nothing about predictions for the elements of the runs.
        folds, present = self.observations.folds, training.fractions > 0
        tested = np.array([all(present[folds != fold].any(axis=0) >= present[run]) for run, fold in enumerate(folds)])
        factors = np.array([1.0, hyper.interpolation_share if len(training) > hyper.few_runs else 1])
        if bands.reason or not tested.any():
            return replace(bars, factors=factors.tolist()) if tested.any() else bars
        # Scale the bars of the curve and of the band centre to the misses, in units of those bars.
        expected = Variances.of(variances, variances / prior_variances, 0, *bands.misses["difficulty"].T)
        misses += bands.misses["left_out"]
        band = Descriptors(training.edges, curves)
        missed = Descriptors(training.edges, curves - misses)
        sigmas = [
            norms(misses) / norms(curves) / bars.errors(curves, expected, self.channel),
            np.nan_to_num((band.band_centre - missed.band_centre) / bars.of_band_centre(band, expected, self.channel)),
        ]
        squares = np.minimum(np.square(sigmas)[:, tested], MOST_SIGMAS**2).sum(axis=1)
        factors *= np.sqrt((squares + hyper.calibration_runs) / (tested.sum() + hyper.calibration_runs))
        return replace(bars, factors=factors.tolist())
