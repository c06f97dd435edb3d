"""Learning from a library: so many metals and cells that the band model stands alone, as the pretrained one does.

What it misses of one cell says nothing about the next, so there is no residual. Those misses teach its error bars.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy

from aiida_dospl.core.curves import Descriptors, norms
from aiida_dospl.core.lmto.hamiltonian import SPLITTING
from aiida_dospl.model.default.band_fit import BandFit
from aiida_dospl.model.default.bands import CHANNELS, BandModel
from aiida_dospl.model.default.error_bars import MOST_SIGMAS, Difficulty, causes, steepness
from aiida_dospl.model.default.learning import Learner
from aiida_dospl.model.method import Bands, Basis
from aiida_dospl.record import Record

_COMPONENTS = 12  # of the misses, only for plots
_REWEIGHTINGS = 8


class LibraryLearner(Learner):
    """Where the band model cannot be fitted, it learns as any other does."""

    def _with_misses(self, fit: BandFit) -> tuple[BandModel, dict[str, np.ndarray]]:
        """All alloys of one set of elements are left out together, and pure metals one by one."""
        names = [" ".join(system.fractions) for system in self.training.systems]
        names = [name if " " in name else f"{name}{row}" for row, name in enumerate(names)]
        left_out = fit.left_out(np.array([zlib.crc32(name.encode()) % self.hyper.folds for name in names]))
        misses = {self.channel: self.training.values - fit.by_cell(left_out, self.channel)}
        return replace(fit.model, difficulty=learn_difficulty(fit, left_out)), misses

    def basis(self, bands: Bands) -> Basis:
        if bands.reason:
            return super().basis(bands)
        return Basis.of_curves(bands.misses[self.channel], self.training.settings.components or _COMPONENTS)

    def regression(self, bands: Bands, basis: Basis) -> Record:
        if bands.reason:
            return super().regression(bands, basis)
        return Record("regression", {"scales": {}, "factors": [1, 1]}, {"modes": basis.components[:1] * 0})


def learn_difficulty(fit: BandFit, left_out: Sequence[np.ndarray]) -> Difficulty:
    """Learn where the model errs, from what it misses of the ``left_out`` runs that have d bands."""
    edges, d = fit.training.edges, CHANNELS.index("d")
    cells, cell_causes, cell_misses, site_causes, site_misses = [], [], [], [], []
    blurs: dict[str, list[float]] = {}  # by channel, each cell's error as a shift in eV
    for cell, predicted in zip(fit.cells, left_out, strict=True):
        shares = cell.geometry.crystal.shares
        if not (has_d_band := np.isfinite(cell.geometry.filling.d_electrons)).any():
            continue
        misses = _centres(edges, predicted[:, :, d], shares) - _centres(edges, cell.measured["d"], shares)
        by_site = causes(cell.geometry, cell.hamiltonian.potentials[:, SPLITTING])
        weights = shares * norms(predicted[:, :, d].swapaxes(0, 1))
        cells.append(cell)
        cell_causes.append({name: np.average(values, weights=weights) for name, values in by_site.items()})
        cell_misses.append(misses[-1])
        site_causes += [{name: values[site] for name, values in by_site.items()} for site in np.flatnonzero(has_d_band)]
        site_misses += [*misses[:-1][has_d_band]]
        for channel, rows in cell.measured.items():
            curve = shares @ predicted[:, :, CHANNELS.index(channel)]
            truth = shares @ rows if rows.shape[1] > 1 else rows[:, 0]
            error = min(norms(curve - truth) / norms(truth), 1)
            blurs.setdefault(channel, []).append(error / steepness(curve, edges[1] - edges[0]))
    factors = {channel: float(np.median(blur) / np.median(blurs["d"])) ** 2 for channel, blur in blurs.items()}
    found = Difficulty(fit_variances(cell_causes, blurs["d"]), fit_variances(site_causes, site_misses), 0, factors)
    # A cell's variance is linear in the shared part, between those with none and with all of it shared.
    apart, together = ([cell.difficulty(replace(found, shared=share))[1] for cell in cells] for share in (0, 1))
    least = np.mean(np.divide(apart, together))
    seen = np.mean(np.minimum(np.square(cell_misses) / together, MOST_SIGMAS**2))
    return replace(found, shared=float(np.clip((seen - least) / (1 - least + 1e-9), 0, 1)))


def _centres(edges: np.ndarray, curves: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """(sites + 1,): the band centres of ``curves`` (spins, sites, bins), and then that of their mean by ``shares``."""
    by_site = curves.swapaxes(0, 1)
    return Descriptors(edges, np.r_[by_site, [np.tensordot(shares, by_site, 1)]]).band_centre


def fit_variances(rows: Sequence[Mapping[str, float]], misses: Sequence[float]) -> dict[str, float]:
    """The variances, none negative, whose sums over each row's causes best explain its squared miss.

    Each miss is taken to be Gaussian, so the fit is least squares with weights from the last fit's variances.
    """
    names, squares = sorted({name for row in rows for name in row}), np.square(misses)
    design = np.array([[row.get(name, 0.0) for name in names] for row in rows])
    least = np.median(squares) / 2  # No site is free of error, however well a few cells of its element were predicted.
    expected = np.full(len(rows), squares.mean())
    for _ in range(_REWEIGHTINGS):
        scaled = np.minimum(squares / expected, MOST_SIGMAS**2) - least / expected
        variances = scipy.optimize.nnls(design / expected[:, None], scaled)[0]
        expected = design @ variances + least
    variances[names.index("constant")] += least
    return dict(zip(names, variances.tolist(), strict=True))
