"""The default model's answer for one structure: every atom's curve, and how far to trust a mean over any of them."""

import logging
from typing import Any

import numpy as np
import scipy

from aiida_dospl.core.curves import first_of_each, labels_of, mixing_matrix, norms
from aiida_dospl.core.lmto.hamiltonian import D_ORBITALS
from aiida_dospl.model.default.bands import CHANNELS, BandModel, Grid, SiteCurves
from aiida_dospl.model.default.error_bars import Variances
from aiida_dospl.model.default.geometry import Geometry
from aiida_dospl.model.default.regression import Regression, Sites
from aiida_dospl.spectrum import ORBITALS
from aiida_dospl.structures.adapters import VACUUM
from aiida_dospl.structures.cell import Cell

_LOG = logging.getLogger(__name__)
_APART = 100  # a distance in features at which atoms have nothing in common
_NO_RUNS = 0.0, 0.0, 1.0  # the first three Variances of a model without a regression


class AtomCurves:
    """The band ``model``'s curves of a ``cell`` plus those of the ``regression``, either of which may be None.

    ``options`` are those of :meth:`BandModel.site_curves`.
    """

    def __init__(
        self,
        cell: Cell,
        lattice: str | None,
        model: BandModel | None,
        regression: Regression | None,
        grid: Grid,
        **options: bool,
    ) -> None:
        self.cell, self.band_model, self.regression = cell, model, regression
        self.bands = model and band_curves(model, cell, grid, **options)
        if regression:
            self.sites = Sites.of_cell(cell, lattice, regression.observed.training.elements)
            self.labels, self.weights, self._variances = regression.of_atoms(self.sites)
            # The runs say nothing of other elements, and less of other volumes.
            self.is_known = self.sites.element.sum(axis=1) > 0
            self.likeness = regression.observed.volume_likeness(cell) if model else 1.0

    def curves(self, channel: str) -> np.ndarray:
        """(atoms, rows, points). The orbitals share what the regression adds to the d states."""
        bands, regression = self.bands, self.regression
        if bands and channel in ORBITALS:
            return self.curves("d") * self.share_of_d(channel)
        curves = bands.curves[:, CHANNELS.index(channel)].astype(float)[bands.sites] if bands else np.zeros(1)
        if regression:
            name = "" if channel == regression.observed.training.channel else channel
            if name in regression.curves:
                added = regression.predict(self.weights, self.sites.composition[:1], name)[self.labels]
                curves = curves + added * (self.likeness * self.is_known)[:, None, None]
        return np.maximum(curves, 0)

    def share_of_d(self, channel: str) -> np.ndarray:
        """(atoms, rows, points): the part of the d states that is in these orbitals."""
        assert self.bands and self.bands.orbitals is not None
        orbitals = [D_ORBITALS.index(name) for name in ORBITALS[channel]]
        return self.bands.orbitals[:, orbitals].sum(axis=1)[self.bands.sites]

    def variances(self, chosen: np.ndarray) -> Variances:
        """Of the mean over the ``chosen`` atoms; each is (1,)."""
        bands, from_runs = self.bands, _NO_RUNS
        if self.regression and len(known := chosen[self.is_known[chosen]]):
            different = len(np.unique(self.cell.signatures[known].round(4)))
            with_runs, without_runs = self.regression.variance_of_mean(self.sites.take(known), different)
            from_runs = self._from_runs(with_runs, without_runs, len(known) / len(chosen))
        if not (bands and self.band_model):
            return Variances.of(from_runs[0])
        sites = bands.sites[chosen]
        weights = norms(bands.curves[:, CHANNELS.index("d")])[sites] + 1e-6
        kinds = 2 * self.cell.element_indices + self.cell.is_surface  # An element's inner or outer atoms err together.
        from_bands = self.band_model.difficulty.of_mean(bands.difficulty[sites], weights / weights.sum(), kinds[chosen])
        return Variances.of(*from_runs, *from_bands, *(bands.own_noise / len(np.unique(sites)) + bands.shared_noise))

    def atom_variances(self) -> Variances:
        """Of each atom; each is (atoms,)."""
        bands, from_runs = self.bands, _NO_RUNS
        if self.regression:
            with_runs, without_runs = self._variances[self.labels].T
            from_runs = self._from_runs(with_runs, without_runs, 1.0 * self.is_known)
        if not bands:
            return Variances.of(from_runs[0])
        return Variances.of(*from_runs, *bands.difficulty[bands.sites].T, *(bands.own_noise + bands.shared_noise))

    def _from_runs(self, with_runs: Any, without_runs: Any, known_share: Any) -> tuple[Any, Any, Any]:
        """The first three :class:`Variances`, from the Gaussian process's two and the share of atoms that runs have."""
        left = without_runs - self.likeness**2 * (without_runs - with_runs)
        return known_share * left, known_share * left / without_runs, 1 - known_share


def band_curves(model: BandModel, cell: Cell, grid: Grid, **options: bool) -> SiteCurves:
    """Of the whole structure; or, if it is too large, of each class of like atoms in some fragments of it."""
    geometry, hyper = Geometry.of(cell, model.metals, model.hyper), model.hyper
    if len(geometry.cell) <= hyper.most_atoms:
        return model.site_curves(geometry, grid, **options)
    weight = hyper.fragment_weights
    features = np.c_[_APART * cell.species, weight["coordination"] * cell.coordination, cell.generalised_coordination]
    shares, lengths = cell.neighbour_shares(list(cell.counts)), np.log(cell.bonds.lengths)
    features = np.c_[features, weight["neighbours"] * shares, weight["strain"] * lengths]
    classes, parts, samples = labels_of(features[:, :2]), [], np.zeros(0, int)
    for number in range(hyper.fragments[0]):
        # The next fragment lies around the class whose atoms are the least well represented.
        need = np.bincount(classes) ** hyper.fragment_need / (
            1 + np.bincount(classes[samples], minlength=classes.max() + 1)
        )
        centre = np.random.default_rng(number).choice(np.flatnonzero(classes == need.argmax()))
        _LOG.info("Solving fragment %d of %d", number + 1, hyper.fragments[0])
        fragment, atoms, is_inner = _fragment(cell, centre, *np.multiply(hyper.fragments[1:], cell.bonds.radius))
        part = model.site_curves(Geometry.of(fragment, model.metals, hyper), grid, **options)
        parts.append((part, is_inner))
        samples = np.r_[samples, atoms[is_inner]]
    labels = labels_of(features)
    firsts = features[first_of_each(labels)]
    distances, nearest = scipy.spatial.KDTree(features[samples]).query(
        firsts, min(hyper.fragment_samples, len(samples))
    )
    weights = np.exp(distances[:, :1] ** 2 - distances**2)
    weights /= weights.sum(axis=1, keepdims=True)
    blend = mixing_matrix(nearest, weights, len(samples))

    def blended(name: str) -> np.ndarray:
        values = np.concatenate([getattr(part, name)[part.sites[is_inner]] for part, is_inner in parts])
        return (blend @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    curves = blended("curves")
    orbitals = blended("orbitals") if options.get("orbitals") else None
    difficulty = blended("difficulty") + (hyper.fragment_error[1] * np.minimum(distances[:, :1], 10)) ** 2
    size = f"It has over {hyper.most_atoms:,} atoms"
    note = f"{size}, so each has the curve of like atoms in {len(parts)} fragments of it."
    return SiteCurves(labels, curves, orbitals, difficulty, np.zeros(2), np.square(hyper.fragment_error), (note,))


def _fragment(cell: Cell, centre: int, radius: float, skin: float) -> tuple[Cell, np.ndarray, np.ndarray]:
    """The atoms within ``radius`` of one, as a particle; their indices; and which lie deeper than ``skin``, in A."""
    from pymatgen.optimization.neighbors import find_points_in_spheres

    places, lattice = np.ascontiguousarray(cell.unwrapped), np.array(cell.lattice, order="C")
    periodic = (~cell.vacuum).astype(np.int64)
    _, atoms, images, distances = find_points_in_spheres(places, places[[centre]], float(radius), periodic, lattice)
    side = 2 * radius + 2 * VACUUM
    positions = (places[atoms] + images @ lattice - places[centre]) / side + 0.5
    return cell.take(atoms, side * np.eye(3), positions), atoms, distances < radius - skin
