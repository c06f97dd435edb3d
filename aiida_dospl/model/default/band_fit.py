"""Fitting the band model to the training runs, by Gauss-Newton steps under a Gaussian prior.

A cell's potentials are free in the fit, and the self-consistency equations count as further noisy observations. So a
cell's error in its levels does not bend the band widths, and no magnetic solution is lost on the way.
"""

import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from aiida_dospl.core.curves import Descriptors, centres_of, group_means, norms, single, smooth
from aiida_dospl.core.gaussian_process import Quadratic, StructuredRidge
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.lmto.exact import ExactSolver, derivatives
from aiida_dospl.core.lmto.hamiltonian import (
    D_CENTRE,
    HAMILTONIAN,
    PARAMETERS,
    POTENTIALS,
    PROJECTION,
    SHIFT,
    SPLITTING,
    STEP,
    Hopping,
    of_spin,
    spin_signs,
)
from aiida_dospl.core.lmto.selfconsistency import Filling, following, newton_step, occupied, self_consistent
from aiida_dospl.model.compatibility import has_moments, is_unpolarised_magnet
from aiida_dospl.model.default.alloys import random_cell, slab_layers, with_lattice
from aiida_dospl.model.default.bands import CHANNELS, BandModel, Grid, stages_for
from aiida_dospl.model.default.error_bars import Difficulty, causes, fit_variances, steepness
from aiida_dospl.model.default.features import Metal
from aiida_dospl.model.default.geometry import Geometry
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.model.volume import Volumes
from aiida_dospl.spectrum import Dos, Spectrum

_LOG = logging.getLogger(__name__)


class FitBins:
    """The bins of the runs' ``grid`` that lie within the ``fit_window``, merged up to the ``fit_step``."""

    def __init__(self, grid: Grid) -> None:
        (low, high), step = grid.hyper.fit_window, grid.edges[1] - grid.edges[0]
        edges = grid.edges[(grid.edges >= low) & (grid.edges <= high)][:: max(int(grid.hyper.fit_step / step), 1)]
        self.runs, self.grid = grid, replace(grid, edges=edges)
        self.members = single(np.searchsorted(edges, centres_of(grid.edges))[:, None] - 1 == np.arange(len(edges) - 1))

    def filters(self, smearing: float, smoothing: float) -> tuple[np.ndarray, np.ndarray]:
        """Onto these bins from the solver's grid, with this ``smearing``, and from the runs' bins.

        Both are smoothed to at least ``smoothing``, in eV.
        """
        width = np.sqrt(max(smoothing**2 - self.grid.broadening**2, 0)) / (self.grid.edges[1] - self.grid.edges[0])
        return smooth(self.grid.binning(smearing), width), smooth(self.members / self.members.sum(axis=0), width)


class Linear(NamedTuple):
    """A cell to first order in its unknowns, which are each group's free parameters and then its potentials.

    ``slopes`` (spins, groups, CHANNELS, bins, unknowns) are those of the groups' curves. ``hessian`` and ``gradient``
    are those of half the squared relative ``misfit``. ``imbalance`` (groups * POTENTIALS,) is what the potentials lack
    of self-consistency, with its own ``imbalance_slopes``.
    """

    slopes: np.ndarray
    hessian: np.ndarray
    gradient: np.ndarray
    misfit: float
    imbalance: np.ndarray
    imbalance_slopes: np.ndarray


class TrainingCell:
    """A run's ``measured`` curves by channel, each (spins, sites or 1, bins), and the state of their fit.

    The sites fall into a few groups, whose parameters are varied as one. A run with its own k-``mesh`` is solved on
    that, so that the model shares the mesh's artefacts. One step of the fit is :meth:`solve`, :meth:`linearise`,
    :meth:`quadratic` and :meth:`move`. A cell that is too large for the exact solver has no slopes by the Hamiltonian,
    so it teaches the projection and the residual.
    """

    def __init__(
        self, geometry: Geometry, measured: Mapping[str, np.ndarray], bins: FitBins, mesh: np.ndarray | None
    ) -> None:
        self.geometry, self.measured, self.bins, self.mesh, self.hyper = geometry, measured, bins, mesh, geometry.hyper
        cell, shares, firsts = geometry.cell, geometry.crystal.shares, np.unique(geometry.sites, return_index=True)[1]
        self.groups = np.arange(len(shares))
        if len(shares) > self.hyper.most_groups:
            kinds = np.c_[geometry.symbols, cell.antiparallel[firsts], cell.is_surface[firsts] & (cell.shape != "bulk")]
            self.groups = np.unique(kinds, axis=0, return_inverse=True)[1]
        self.shares = np.bincount(self.groups, shares)
        self.pool = single((self.groups == np.arange(len(self.shares))[:, None]) * shares / self.shares[:, None])
        # A run's bands may run out inside the window. Only the energies below that are fitted.
        edges, curve = bins.runs.edges, np.sum([rows.mean(axis=(0, 1)) for rows in measured.values()], axis=0)
        top = edges[1 + np.flatnonzero(np.r_[True, curve[1:] > self.hyper.empty_dos])[-1]]
        self.fitted_bins = np.searchsorted(
            bins.grid.edges[1:], top - self.hyper.fading_bands if top < edges[-2] else np.inf
        )
        self.is_large = len(cell) > self.hyper.exact_atoms
        self._relaxation, self._unbalanced = 0.9, np.zeros((len(shares), len(POTENTIALS)))

    @cached_property
    def filling(self) -> Filling:
        """That of the groups, each of which has one element."""
        own, firsts = self.geometry.filling, np.unique(self.groups, return_index=True)[1]
        return Filling(self.shares, own.valences[firsts], own.d_electrons[firsts], self.pool @ own.field_norms)

    def design(self, places: Mapping[str, int]) -> np.ndarray:
        """(groups, features): the groups' mean features, in the columns that ``places`` gives their names."""
        values, names, _ = self.geometry.features
        design, used = np.zeros((len(self.pool), len(places))), [n for n, name in enumerate(names) if name in places]
        design[:, [places[names[column]] for column in used]] = self.pool @ values[:, used]
        return design

    def begin(self, model: BandModel, trusted: bool) -> None:
        """Start from the run's own moments and levels; or from self-consistent levels, if the model is ``trusted``."""
        edges, spins, d_states = self.bins.runs.edges, len(next(iter(self.measured.values()))), self.measured.get("d")
        is_resolved = d_states is not None and d_states.shape[1] == len(self.groups)
        moments = replace(model, polarised=spins == 2).starting_moments(self.geometry)
        if d_states is not None and is_resolved:
            moments = (d_states[0] - d_states[-1]) @ np.diff(np.minimum(edges, 0))
        self.hamiltonian = replace(model.hamiltonian(self.geometry, moments), spins=spins)
        if trusted or d_states is None or not is_resolved:
            stage = stages_for(self.geometry)[0]._replace(tolerance=self.hyper.longest_step / 4, steps=5)
            self.hamiltonian, spectra, _ = self_consistent(self.hamiltonian, self.geometry.filling, [stage])
            self.spectra = spectra.values
            return
        areas = np.cumsum(d_states.clip(1e-9), axis=-1)
        medians = edges[1:][(areas < areas[..., -1:] / 2).sum(axis=-1)].mean(axis=0)
        has_band = np.isfinite(self.geometry.filling.d_electrons)
        self.hamiltonian.potentials[has_band, SHIFT] = (medians - self.hamiltonian.parameters[:, D_CENTRE])[has_band]

    def solve(self, coarse: bool) -> None:
        """Compute the spectra, and the step that balances the sites of each group with each other."""
        if self.is_large:
            self.hamiltonian, spectra, _ = self_consistent(
                self.hamiltonian, self.geometry.filling, stages_for(self.geometry)[: 2 - coarse]
            )
            self.spectra = spectra.values
            return
        solver = stages_for(self.geometry)[0 if coarse else -1].solver if self.mesh is None else ExactSolver(self.mesh)
        self.spectra = solver.spectra(self.hamiltonian).values
        if len(self.pool) < len(self.groups):
            step, longest = (
                newton_step(self.hamiltonian, self.geometry.filling, self.spectra)[1],
                self.hyper.longest_step / 2,
            )
            step -= (self.pool @ step)[self.groups]
            if np.vdot(step, self._unbalanced) < -0.7 * np.vdot(self._unbalanced, self._unbalanced):  # It overshot.
                self._relaxation *= 0.6
            self._unbalanced = self._relaxation * step.clip(-longest, longest)

    def _curves(self, onto_bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The groups' shells, (spins, groups, 3, bins), and their channels, (spins, groups, CHANNELS, bins)."""
        shells = self.spectra[:, :, :3] @ onto_bins
        curves = np.einsum("gclb,sglb->sgcb", self.bins.grid.projection(self.hamiltonian.parameters), shells)
        return np.einsum("hg,sgcb->shcb", self.pool, shells), np.einsum("hg,sgcb->shcb", self.pool, curves)

    def _observed(self, curves: np.ndarray) -> np.ndarray:
        """The weighted rows of ``curves`` (spins, groups, CHANNELS, bins, ...) that were measured, end to end."""
        rows = []
        for channel, measured in self.measured.items():
            weights = np.diag(self.shares**0.5) if measured.shape[1] == len(self.groups) else self.shares[None]
            rows.append(
                np.tensordot(single(weights), curves[:, :, CHANNELS.index(channel), : self.fitted_bins], (1, 1))
            )
        return np.concatenate([own.reshape(-1, *curves.shape[4:]) for own in rows])

    def _wanted(self, from_runs: np.ndarray) -> np.ndarray:
        wanted = np.zeros((self.hamiltonian.spins, len(self.pool), len(CHANNELS), from_runs.shape[1]))
        for channel, rows in self.measured.items():
            wanted[:, :, CHANNELS.index(channel)] = (self.pool @ rows if rows.shape[1] > 1 else rows) @ from_runs
        return self._observed(wanted)

    def misfit(self, filters: tuple[np.ndarray, np.ndarray]) -> float:
        """The relative l2 error of the measured curves, through the :meth:`FitBins.filters`."""
        wanted = self._wanted(filters[1])
        return float(np.linalg.norm(self._observed(self._curves(filters[0])[1]) - wanted) / np.linalg.norm(wanted))

    def linearise(self, filters: tuple[np.ndarray, np.ndarray], free: np.ndarray, projection_only: bool) -> None:
        """Find the slopes by the ``free`` parameters and by the potentials, or by the projection alone."""
        hamiltonian, hyper, count = self.hamiltonian, self.hyper, len(self.pool)
        projection_only |= self.is_large
        (shells, curves), wanted = self._curves(filters[0]), self._wanted(filters[1])
        point = self.pool @ np.c_[hamiltonian.parameters, hamiltonian.potentials]
        # A unit step in one unknown gives its exact slope in all that follows, which is linear in any one of them.
        units = np.eye(point.shape[1])[np.r_[free, -len(POTENTIALS) : 0]]
        raw = np.zeros((*shells.shape[:2], self.spectra.shape[2], shells.shape[3] + 1, count, len(units)), np.float32)
        if not projection_only:
            columns, mesh = (
                np.intersect1d(free, HAMILTONIAN),
                self.geometry.mesh("coarse") if self.mesh is None else self.mesh,
            )
            seen_through = np.c_[filters[0], occupied(hyper)]
            found = derivatives(hamiltonian, mesh, self.groups[self.geometry.sites], seen_through, columns)
            # If all levels rise together the spectra only move, so their own, denser mesh gives that slope.
            rigid = np.einsum("hg,sgcb->shcb", self.pool, self.spectra @ np.gradient(seen_through, STEP, axis=0))
            by_level = found[..., np.searchsorted(columns, D_CENTRE)]
            by_level += (rigid - by_level.sum(axis=-1))[..., None] * self.shares
            for spin, sign in enumerate(spin_signs(hamiltonian.spins)):
                chain = of_spin(*_split(point[:, None] + units), sign) - of_spin(*_split(point[:, None]), sign)
                raw[spin] = np.einsum("gcbhp,hup->gcbhu", found[spin], single(chain[..., columns]), optimize=True)
        weights, is_projection = self.bins.grid.projection(point), units[:, PROJECTION].any(axis=1)
        slopes = np.einsum("gclb,sglbhu->sgcbhu", weights, raw[:, :, :3, :-1], optimize=True)
        changes = self.bins.grid.projection(units[is_projection]) - self.bins.grid.projection(0 * units[:1])
        for group in range(count):
            slopes[:, group, :, :, group][..., is_projection] = np.einsum("uclb,slb->scbu", changes, shells[:, group])
        slopes, size = slopes.reshape(*slopes.shape[:4], -1), np.linalg.norm(wanted)
        misses, jacobian = (self._observed(curves) - wanted) / size, self._observed(slopes).astype(float) / size

        occupations = self.spectra @ occupied(hyper)
        imbalance = hamiltonian.potentials - self.geometry.filling.potentials(
            hamiltonian.parameters, occupations, hyper
        )
        steps = np.eye(count)[:, None, :, None] * units[:, None]  # (groups, unknowns, groups, all columns)
        occupations, moved = self.pool @ occupations, np.moveaxis(raw[:, :, :, -1], (3, 4), (0, 1))
        response = _split(steps)[1] - self.filling.potentials(_split(point + steps)[0], occupations + moved, hyper)
        response += self.filling.potentials(_split(point)[0], occupations, hyper)
        balance = [
            own * (not projection_only)
            for own in ((self.pool @ imbalance).ravel(), response.reshape(slopes.shape[-1], -1).T)
        ]
        self.linear = Linear(
            slopes, jacobian.T @ jacobian, jacobian.T @ misses, float(np.linalg.norm(misses)), *balance
        )
        self._is_potential, self._moved = np.tile(np.arange(len(units)) >= len(free), count), np.zeros(slopes.shape[-1])

    def quadratic(self, damping: np.ndarray) -> Quadratic:
        """The cost of a change of the free parameters, with the potentials that are the best for it.

        ``damping`` (free,) is a further curvature, which keeps a step where first order holds.
        """
        hyper, linear, count, own = self.hyper, self.linear, len(self.pool), self._is_potential
        curves = count if max(rows.shape[1] for rows in self.measured.values()) > 1 else 1
        weight = 2 * curves / hyper.spectral_noise**2 / (1 + (linear.misfit / hyper.outlier_misfit) ** 2)
        hessian, gradient = weight * linear.hessian, weight * linear.gradient
        for potential, noise in enumerate(hyper.potential_noise):
            rows, covariance = (
                slice(potential, None, len(POTENTIALS)),
                np.diag(noise**2 / np.minimum(np.bincount(self.groups), 4)),
            )
            if potential == SHIFT:  # the sites' differences, and the cell's count
                differences = np.eye(count) - self.shares
                covariance = differences @ covariance @ differences.T + (hyper.cell_coulomb * hyper.count_noise) ** 2
            slopes, precision = linear.imbalance_slopes[rows], np.linalg.inv(covariance)
            left = linear.imbalance[rows] + slopes @ self._moved
            precision /= 1 + left @ precision @ left / (count + 6)  # Student's t, for the odd cell
            hessian += slopes.T @ precision @ slopes
            gradient += slopes.T @ precision @ linear.imbalance[rows]
        gradient += hessian @ self._moved
        hessian[np.diag_indices(len(own))] += np.tile(np.r_[damping, np.ones(len(POTENTIALS))], count)
        # The potentials are eliminated by the Schur complement.
        self._best = -np.linalg.solve(hessian[own][:, own], np.c_[hessian[own][:, ~own], gradient[own]])
        reduced = np.c_[hessian[~own][:, ~own], gradient[~own]] + hessian[~own][:, own] @ self._best
        return Quadratic(reduced[:, :-1], reduced[:, -1])

    def move(self, model: BandModel, change: np.ndarray) -> float:
        """Take the parameters of ``model``, which differ by ``change`` (groups, free); returns that of the curves."""
        own, longest, moved = self._is_potential, self.hyper.longest_step, self._moved
        moved[~own], moved[own] = change.ravel(), (self._best @ np.r_[change.ravel(), 1]).clip(-longest, longest)
        self._solved = self.hamiltonian.parameters, model.smearing
        parameters, step = model.parameters(self.geometry), moved[own].reshape(len(self.pool), -1)[self.groups]
        hopping = Hopping.of(self.geometry.crystal, parameters, self.hyper)
        self.hamiltonian = replace(
            self.hamiltonian.moved(step + self._unbalanced), parameters=parameters, hopping=hopping
        )
        return float(np.sqrt(moved @ self.linear.hessian @ moved))

    def difficulty(self, difficulty: Difficulty) -> tuple[float, float]:
        """The variances that a model with this ``difficulty`` expects of the cell's curve: blur and level."""
        sites = difficulty.of(self.geometry, self.hamiltonian.potentials[:, SPLITTING], self.hyper)
        return difficulty.of_mean(sites, self.geometry.crystal.shares, self.groups)

    def predicted(self, change: np.ndarray | float = 0.0) -> np.ndarray:
        """(spins, sites, CHANNELS, bins): the self-consistent curves after the last move, to first order.

        ``change`` (groups, free) is a further one of the parameters.
        """
        linear, own, step = self.linear, self._is_potential, self._moved.copy()
        step[~own] += np.ravel(change)
        stiffness, imbalance = linear.imbalance_slopes[:, own], linear.imbalance + linear.imbalance_slopes @ step
        # The splitting is held a little, since first order says nothing near the onset of magnetism.
        held = np.diag(np.tile(np.arange(len(POTENTIALS)) >= SPLITTING, len(self.pool)) * 0.01 + 1e-9)
        step[own] -= np.linalg.solve(stiffness.T @ stiffness + held, stiffness.T @ imbalance)
        spectra = following(self.spectra, self._unbalanced) if self._unbalanced.any() else self.spectra
        return (
            self.bins.runs.curves(spectra, *self._solved) + (linear.slopes @ step @ self.bins.members.T)[:, self.groups]
        )


def _split(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parameters and the potentials in ``point`` (..., PARAMETERS + POTENTIALS)."""
    return point[..., : len(PARAMETERS)], point[..., len(PARAMETERS) :]


class BandFit:
    """The fit of a ``prior`` model to a training set. A prior without metals is the textbook's."""

    def __init__(self, training: TrainingSet, prior: BandModel, hyper: Hyperparameters) -> None:
        self.training, self.hyper, self.is_refit, self.prior_misfit = training, hyper, bool(prior.metals), 0.0
        self.new_metals = {name: Metal.named(name, hyper) for name in training.elements if name not in prior.metals}
        metals = {**prior.metals, **self.new_metals}
        self.bins = FitBins(Grid(training.edges, training.settings.broadening, hyper))
        self.cells = [self._cell(dos, metals) for dos in training.spectra]

        by_kind = hyper.refit_feature_spreads if self.is_refit else hyper.feature_spreads
        spreads = {}
        for features in (cell.geometry.features for cell in self.cells):
            for name, kind in zip(features.names, features.kinds, strict=True):
                if kind in by_kind:
                    is_new = self.is_refit and name.split("*")[0] in self.new_metals
                    spreads[name] = by_kind[kind] * (hyper.new_metal_spread if is_new else 1)
        by_parameter = _by_prefix(hyper.refit_parameter_spreads if self.is_refit else hyper.parameter_spreads)
        self.free = np.flatnonzero(by_parameter)
        self.spreads = np.array(list(spreads.values())), by_parameter[self.free]
        self.designs = [cell.design({name: place for place, name in enumerate(spreads)}) for cell in self.cells]
        self.change = np.zeros((len(spreads), len(self.free)))

        names = list(dict.fromkeys([*prior.features, *sorted(spreads)]))
        coefficients = np.r_[prior.coefficients, np.zeros((len(names) - len(prior.features), len(PARAMETERS)))]
        keeps_spin = prior.polarised and not any(map(is_unpolarised_magnet, training.spectra))
        polarised = keeps_spin or any(map(has_moments, training.spectra))
        self.start = BandModel(metals, names, coefficients, prior.smearing, polarised, prior.difficulty, hyper)
        self.model, self.rows = self.start, np.array([self.start.rows[name] for name in spreads])

    def _cell(self, dos: Spectrum, metals: dict[str, Metal]) -> TrainingCell:
        """A run without a structure stands on a quasirandom cell."""
        assert isinstance(dos, Dos)
        training, hyper, cell = self.training, self.hyper, dos.material.cell
        channels = {name: rows for name, rows in dos.all_channels.items() if name in CHANNELS}
        if not cell:
            formula = with_lattice(dos.material, training, hyper)
            cell = random_cell(
                formula, Volumes(training.systems, hyper).radius(formula)[0], slab_layers(training, hyper), hyper
            )
            channels = {name: rows.mean(axis=0)[None] for name, rows in channels.items()}
        elif len(channels.get("d", ())) == len(cell):  # The spectra tell which moments are antiparallel.
            cell = replace(cell, moments=Descriptors(training.edges, channels["d"], dos.limits).moment)
        mesh = [dos.settings.get(name) for name in ("kpoints", "kpoint_shift")] if dos.material.cell else [None]
        geometry = Geometry.of(cell, metals, hyper, reduce=not all(mesh))
        sites, spins = geometry.sites[geometry.origins], 1 + has_moments(dos)
        pooled = {name: rows if len(rows) == 1 else group_means(sites, rows) for name, rows in channels.items()}
        measured = {
            name: rows.swapaxes(0, 1) if spins == 2 else rows.mean(axis=1)[None] for name, rows in pooled.items()
        }
        return TrainingCell(
            geometry, measured, self.bins, geometry.mesh_of(*map(np.array, mesh)) if all(mesh) else None
        )

    def run(self) -> bool:
        """Fit, and return whether that converged. From a prior, the first step refits the projection alone."""
        hyper, is_trusted = self.hyper, not self.new_metals
        *steps, (last_smoothing, damping) = hyper.refit_steps if is_trusted else hyper.first_steps
        for cell in self.cells:
            cell.begin(self.model, is_trusted)
        if is_trusted:
            self._step(steps[0][0], 0, projection_only=True)
            self.prior_misfit = self.misfit
        elif self.is_refit:
            self.prior_misfit = hyper.usual_prior_misfit
        for number, (smoothing, step_damping) in enumerate(steps):
            if number or not is_trusted:
                for cell in self.cells:
                    cell.solve(coarse=True)
            self._step(smoothing, step_damping)
        # Slopes from the coarse mesh are too noisy for curves that are not smoothed.
        smoothing = last_smoothing if all(cell.mesh is not None for cell in self.cells) else hyper.refit_steps[-1][0]
        for _ in range(hyper.fit_steps):
            for cell in self.cells:
                cell.solve(coarse=False)
            misfits = [sum(cell.misfit(self.bins.filters(own, 0)) for cell in self.cells) for own in hyper.smearings]
            self.model = replace(self.model, smearing=hyper.smearings[np.argmin(misfits)])
            change = self._step(smoothing, damping)
            if change < hyper.fit_tolerance[0] + (hyper.fit_tolerance[1] * self.misfit if smoothing else 0):
                return True
        return False

    @property
    def misfit(self) -> float:
        """The mean relative error of the runs' curves before the last step."""
        return float(np.mean([cell.linear.misfit for cell in self.cells]))

    def _step(self, smoothing: float, damping: float, projection_only: bool = False) -> float:
        """One step on curves that are smoothed by so many eV; returns their mean relative change."""
        filters = self.bins.filters(self.model.smearing, smoothing)
        for cell in self.cells:
            cell.linearise(filters, self.free, projection_only)
        step = self._ridge(damping).solve(self.change) - self.change
        self.change, coefficients = self.change + step, self.start.coefficients.copy()
        coefficients[np.ix_(self.rows, self.free)] += self.change
        self.model = replace(self.model, coefficients=coefficients)
        moves = [cell.move(self.model, design @ step) for cell, design in zip(self.cells, self.designs, strict=True)]
        _LOG.info(
            "Band model: misfit %.1f%%; this step changes the curves by %.1f%%", 100 * self.misfit, 100 * np.mean(moves)
        )
        return float(np.mean(moves))

    def _ridge(self, damping: float) -> StructuredRidge:
        """The least-squares problem for the coefficients' change from the start, as the cells were last linearised."""
        curvatures = damping / _by_prefix(self.hyper.parameter_spreads)[self.free] ** 2
        pairs = zip(self.cells, self.designs, strict=True)
        return StructuredRidge(
            self.designs, [cell.quadratic(curvatures).about(-own @ self.change) for cell, own in pairs], *self.spreads
        )

    def left_out(self, folds: np.ndarray) -> list[np.ndarray]:
        """Each run's curves, as :meth:`TrainingCell.predicted` gives them, from a fit without its fold."""
        ridge = self._ridge(0)
        curves: dict[int, np.ndarray] = {}
        for fold in np.unique(folds):
            change = ridge.solve(self.change, folds != fold) - self.change
            curves |= {
                row: self.cells[row].predicted(self.designs[row] @ change)
                for row in np.flatnonzero(folds == fold).tolist()
            }
        return [curves[row] for row in range(len(folds))]

    def by_atom(self, curves: Sequence[np.ndarray], channel: str) -> list[np.ndarray]:
        """One channel of each run's ``curves``, as (atoms, 2, bins)."""
        pairs = zip(self.cells, curves, strict=True)
        return [
            own[[0, -1], :, CHANNELS.index(channel)].swapaxes(0, 1)[cell.geometry.sites[cell.geometry.origins]]
            for cell, own in pairs
        ]

    def library_folds(self) -> np.ndarray:
        """(runs,): all alloys of one set of elements are left out together, and pure metals one by one."""
        names = [" ".join(system.fractions) for system in self.training.systems]
        names = [name if " " in name else f"{name}{row}" for row, name in enumerate(names)]
        return np.array([zlib.crc32(name.encode()) % self.hyper.folds for name in names])

    def difficulty(self, left_out: Sequence[np.ndarray]) -> Difficulty:
        """Learn where the model errs from what it misses of a library's ``left_out`` runs that have d bands."""
        edges, d = self.training.edges, CHANNELS.index("d")
        cells, cell_causes, cell_misses, site_causes, site_misses = [], [], [], [], []
        blurs: dict[str, list[float]] = {}
        for cell, predicted in zip(self.cells, left_out, strict=True):
            shares, banded = cell.geometry.crystal.shares, np.isfinite(cell.geometry.filling.d_electrons)
            if not banded.any():
                continue
            misses = _centres(edges, predicted[:, :, d], shares) - _centres(edges, cell.measured["d"], shares)
            own = causes(cell.geometry, cell.hamiltonian.potentials[:, SPLITTING])
            weights = shares * norms(predicted[:, :, d].swapaxes(0, 1))
            cells.append(cell)
            cell_causes.append({name: np.average(values, weights=weights) for name, values in own.items()})
            cell_misses.append(misses[-1])
            site_causes += [{name: values[site] for name, values in own.items()} for site in np.flatnonzero(banded)]
            site_misses += [*misses[:-1][banded]]
            for channel, rows in cell.measured.items():
                curve = shares @ predicted[:, :, CHANNELS.index(channel)]
                truth = shares @ rows if rows.shape[1] > 1 else rows[:, 0]
                error = min(norms(curve - truth) / norms(truth), 1)
                blurs.setdefault(channel, []).append(error / steepness(curve, edges[1] - edges[0]))
        factors = {name: float(np.median(own) / np.median(blurs["d"])) ** 2 for name, own in blurs.items()}
        blur, level = (
            fit_variances(cell_causes, np.array(blurs["d"])),
            fit_variances(site_causes, np.array(site_misses)),
        )
        found = Difficulty(blur, level, 0, factors)
        # A cell's variance is linear in the shared part, between those with none and with all of it shared.
        apart, together = ([cell.difficulty(replace(found, shared=own))[1] for cell in cells] for own in (0, 1))
        least, seen = np.mean(np.divide(apart, together)), np.mean(np.minimum(np.square(cell_misses) / together, 16))
        return replace(found, shared=float(np.clip((seen - least) / (1 - least + 1e-9), 0, 1)))


def _centres(edges: np.ndarray, curves: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """(sites + 1,): the band centres of ``curves`` (spins, sites, bins), and then that of their mean by ``shares``."""
    by_site = curves.swapaxes(0, 1)
    return Descriptors(edges, np.r_[by_site, [np.tensordot(shares, by_site, 1)]], (edges[0], edges[-1])).band_centre


def _by_prefix(table: dict[str, float]) -> np.ndarray:
    """(PARAMETERS,): for each, the entry with the longest start of its name, or zero."""
    keys = [max((key for key in table if name.startswith(key)), key=len, default="") for name in PARAMETERS]
    return np.array([table.get(key, 0.0) for key in keys])
