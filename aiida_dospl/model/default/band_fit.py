"""Fitting the band model to the training runs, by Gauss-Newton steps under a Gaussian prior.

A cell's potentials are free in the fit, and the self-consistency equations count as further noisy observations. So a
cell's error in its levels does not bend the band widths, and no magnetic solution is lost on the way.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from aiida_dospl.core.curves import Descriptors, centres_of, first_of_each, group_means, single, smooth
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
from aiida_dospl.core.lmto.selfconsistency import (
    Filling,
    Stage,
    newton_step,
    occupied,
    rigidly_shifted,
    self_consistent,
)
from aiida_dospl.model.compatibility import has_moments, is_unpolarised_magnet
from aiida_dospl.model.default.alloys import random_cell, slab_layers, with_lattice
from aiida_dospl.model.default.bands import CHANNELS, BandModel, Grid, stages_for
from aiida_dospl.model.default.error_bars import Difficulty
from aiida_dospl.model.default.features import Metal
from aiida_dospl.model.default.geometry import Geometry
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.model.volume import Volumes
from aiida_dospl.spectrum import Spectrum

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
        cell, shares, firsts = geometry.cell, geometry.crystal.shares, first_of_each(geometry.sites)
        self.groups = np.arange(len(shares))
        if len(shares) > self.hyper.most_groups:
            kinds = np.c_[geometry.symbols, cell.antiparallel[firsts], cell.is_surface[firsts] & (cell.shape != "bulk")]
            self.groups = np.unique(kinds, axis=0, return_inverse=True)[1]
        self.shares = np.bincount(self.groups, shares)
        self.pool = single((self.groups == np.arange(len(self.shares))[:, None]) * shares / self.shares[:, None])
        # A run's bands may run out inside the window. Only the energies below that are fitted.
        curve = np.sum([rows.mean(axis=(0, 1)) for rows in measured.values()], axis=0)
        top = bins.runs.edges[1 + np.flatnonzero(np.r_[True, curve[1:] > self.hyper.empty_dos])[-1]]
        last = top - self.hyper.fading_bands if top < bins.runs.edges[-2] else np.inf
        self.fitted_bins = np.searchsorted(bins.grid.edges[1:], last)
        self.is_large = len(cell) > self.hyper.exact_atoms
        self._mixing = self.hyper.site_mixing[0]
        self._unbalanced = np.zeros((len(shares), len(POTENTIALS)))  # the step between the sites of each group

    @cached_property
    def filling(self) -> Filling:
        """That of the groups, each of which has one element."""
        sites, firsts = self.geometry.filling, first_of_each(self.groups)
        return Filling(self.shares, sites.valences[firsts], sites.d_electrons[firsts], self.pool @ sites.field_norms)

    def design(self, places: Mapping[str, int]) -> np.ndarray:
        """(groups, features): the groups' mean features, in the columns that ``places`` gives their names."""
        values, names, _ = self.geometry.features
        used = [column for column, name in enumerate(names) if name in places]
        design = np.zeros((len(self.pool), len(places)))
        design[:, [places[names[column]] for column in used]] = self.pool @ values[:, used]
        return design

    def begin(self, model: BandModel, trusted: bool) -> None:
        """Start from the run's own moments and levels; or from self-consistent levels, if the model is ``trusted``."""
        edges, d_states = self.bins.runs.edges, self.measured.get("d")
        spins = len(next(iter(self.measured.values())))
        is_resolved = d_states is not None and d_states.shape[1] == len(self.groups)
        moments = replace(model, polarised=spins == 2).starting_moments(self.geometry)
        if d_states is not None and is_resolved:
            moments = (d_states[0] - d_states[-1]) @ np.diff(np.minimum(edges, 0))
        self.hamiltonian = replace(model.hamiltonian(self.geometry, moments), spins=spins)
        if trusted or d_states is None or not is_resolved:
            return self._converge(
                [stages_for(self.geometry)[0]._replace(tolerance=self.hyper.longest_step / 4, steps=5)]
            )
        # Each d level starts where the run has half of its d states below.
        areas = np.cumsum(d_states.clip(1e-9), axis=-1)
        medians = edges[1:][(areas < areas[..., -1:] / 2).sum(axis=-1)].mean(axis=0)
        has_band = np.isfinite(self.geometry.filling.d_electrons)
        self.hamiltonian.potentials[has_band, SHIFT] = (medians - self.hamiltonian.parameters[:, D_CENTRE])[has_band]

    def _converge(self, stages: Sequence[Stage]) -> None:
        self.hamiltonian, spectra, _ = self_consistent(self.hamiltonian, self.geometry.filling, stages)
        self.spectra = spectra.values

    def solve(self, coarse: bool) -> None:
        """Compute the spectra, and the step that balances the sites of each group with each other."""
        if self.is_large:
            return self._converge(stages_for(self.geometry)[: 1 if coarse else 2])
        solver = stages_for(self.geometry)[0 if coarse else -1].solver if self.mesh is None else ExactSolver(self.mesh)
        self.spectra = solver.spectra(self.hamiltonian).values
        if len(self.pool) < len(self.groups):
            _, step = newton_step(self.hamiltonian, self.geometry.filling, self.spectra)
            step -= (self.pool @ step)[self.groups]
            (_, overshoot, slowing), longest = self.hyper.site_mixing, self.hyper.longest_step / 2
            if np.vdot(step, self._unbalanced) < -overshoot * np.vdot(self._unbalanced, self._unbalanced):
                self._mixing *= slowing
            self._unbalanced = self._mixing * step.clip(-longest, longest)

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
            fitted = curves[:, :, CHANNELS.index(channel), : self.fitted_bins]
            rows.append(np.tensordot(single(weights), fitted, (1, 1)).reshape(-1, *curves.shape[4:]))
        return np.concatenate(rows)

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
        groups, projection = len(self.pool), self.bins.grid.projection
        shells, curves = self._curves(filters[0])
        point = self.pool @ np.c_[self.hamiltonian.parameters, self.hamiltonian.potentials]
        # A unit step in one unknown gives its exact slope in all that follows, which is linear in any one of them.
        units = np.eye(point.shape[1])[np.r_[free, -len(POTENTIALS) : 0]]
        raw = np.zeros((*shells.shape[:2], self.spectra.shape[2], shells.shape[3] + 1, groups, len(units)), np.float32)
        if moves_bands := not (projection_only or self.is_large):
            raw[:] = list(self._spectral_slopes(filters[0], free, point, units))
        slopes = np.einsum("gclb,sglbhu->sgcbhu", projection(point), raw[:, :, :3, :-1], optimize=True)
        is_projection = units[:, PROJECTION].any(axis=1)
        changes = projection(units[is_projection]) - projection(0 * units[:1])
        for group in range(groups):
            slopes[:, group, :, :, group][..., is_projection] = np.einsum("uclb,slb->scbu", changes, shells[:, group])
        slopes = slopes.reshape(*slopes.shape[:4], -1)

        wanted = self._wanted(filters[1])
        misses = (self._observed(curves) - wanted) / np.linalg.norm(wanted)
        jacobian = self._observed(slopes).astype(float) / np.linalg.norm(wanted)
        balance = [part * moves_bands for part in self._imbalance(raw[:, :, :, -1], point, units)]
        self.linear = Linear(
            slopes, jacobian.T @ jacobian, jacobian.T @ misses, float(np.linalg.norm(misses)), *balance
        )
        self._is_potential = np.tile(np.arange(len(units)) >= len(free), groups)
        self._moved = np.zeros(slopes.shape[-1])  # the unknowns' change since this linearisation

    def _spectral_slopes(
        self, onto_bins: np.ndarray, free: np.ndarray, point: np.ndarray, units: np.ndarray
    ) -> Iterator:
        """For each spin, (groups, channels, bins + 1, groups, unknowns). The last bin is the occupation."""
        columns = np.intersect1d(free, HAMILTONIAN)
        mesh = self.geometry.mesh("coarse") if self.mesh is None else self.mesh
        filters = np.c_[onto_bins, occupied(self.hyper)]
        found = derivatives(self.hamiltonian, mesh, self.groups[self.geometry.sites], filters, columns)
        # If all levels rise together the spectra only move, so their own, denser mesh gives that slope.
        rigid = np.einsum("hg,sgcb->shcb", self.pool, self.spectra @ np.gradient(filters, STEP, axis=0))
        by_level = found[..., np.searchsorted(columns, D_CENTRE)]
        by_level += (rigid - by_level.sum(axis=-1))[..., None] * self.shares
        # By the chain rule, from the parameters that one spin feels to the unknowns.
        for slopes, sign in zip(found, spin_signs(self.hamiltonian.spins), strict=True):
            chain = of_spin(*_split(point[:, None] + units), sign) - of_spin(*_split(point[:, None]), sign)
            yield np.einsum("gcbhp,hup->gcbhu", slopes, single(chain[..., columns]), optimize=True)

    def _imbalance(self, slopes: np.ndarray, point: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the groups' potentials lack of self-consistency, and its slopes, from the occupations' ``slopes``."""
        hamiltonian, hyper, groups = self.hamiltonian, self.hyper, len(self.pool)
        by_site = self.spectra @ occupied(hyper)
        imbalance = hamiltonian.potentials - self.geometry.filling.potentials(hamiltonian.parameters, by_site, hyper)
        steps = np.eye(groups)[:, None, :, None] * units[:, None]  # (groups, unknowns, groups, all columns)
        before = self.pool @ by_site
        after = before + np.moveaxis(slopes, (3, 4), (0, 1))
        response = _split(steps)[1] - self.filling.potentials(_split(point + steps)[0], after, hyper)
        response += self.filling.potentials(_split(point)[0], before, hyper)
        return (self.pool @ imbalance).ravel(), response.reshape(groups * len(units), -1).T

    def quadratic(self, damping: np.ndarray) -> Quadratic:
        """The cost of a change of the free parameters, with the potentials that are the best for it.

        ``damping`` (free,) is a further curvature, which keeps a step where first order holds.
        """
        hyper, linear, groups = self.hyper, self.linear, len(self.pool)
        curves = groups if max(rows.shape[1] for rows in self.measured.values()) > 1 else 1
        weight = 2 * curves / hyper.spectral_noise**2 / (1 + (linear.misfit / hyper.outlier_misfit) ** 2)
        hessian, gradient = weight * linear.hessian, weight * linear.gradient
        for potential, noise in enumerate(hyper.potential_noise):
            covariance = np.diag(noise**2 / np.minimum(np.bincount(self.groups), hyper.most_averaged_sites))
            if potential == SHIFT:  # the sites' differences, and the cell's count
                differences = np.eye(groups) - self.shares
                covariance = differences @ covariance @ differences.T + (hyper.cell_coulomb * hyper.count_noise) ** 2
            rows = slice(potential, None, len(POTENTIALS))
            slopes, precision = linear.imbalance_slopes[rows], np.linalg.inv(covariance)
            left = linear.imbalance[rows] + slopes @ self._moved
            precision /= 1 + left @ precision @ left / (groups + hyper.outlier_degrees)
            hessian += slopes.T @ precision @ slopes
            gradient += slopes.T @ precision @ linear.imbalance[rows]
        gradient += hessian @ self._moved
        hessian[np.diag_indices(len(hessian))] += np.tile(np.r_[damping, np.ones(len(POTENTIALS))], groups)
        # The potentials are eliminated by the Schur complement.
        gone, kept = self._is_potential, ~self._is_potential
        self._best = -np.linalg.solve(hessian[gone][:, gone], np.c_[hessian[gone][:, kept], gradient[gone]])
        reduced = np.c_[hessian[kept][:, kept], gradient[kept]] + hessian[kept][:, gone] @ self._best
        return Quadratic(reduced[:, :-1], reduced[:, -1])

    def move(self, model: BandModel, change: np.ndarray) -> float:
        """Take the parameters of ``model``, which differ by ``change`` (groups, free); returns that of the curves."""
        step = (self._best @ np.r_[change.ravel(), 1]).clip(-self.hyper.longest_step, self.hyper.longest_step)
        self._moved[~self._is_potential], self._moved[self._is_potential] = change.ravel(), step
        self._solved = self.hamiltonian.parameters, model.smearing
        moved = self.hamiltonian.moved(step.reshape(len(self.pool), -1)[self.groups] + self._unbalanced)
        parameters = model.parameters(self.geometry)
        self.hamiltonian = replace(
            moved, parameters=parameters, hopping=Hopping.of(moved.crystal, parameters, self.hyper)
        )
        return float(np.sqrt(self._moved @ self.linear.hessian @ self._moved))

    def difficulty(self, difficulty: Difficulty) -> tuple[float, float]:
        """The variances that a model with this ``difficulty`` expects of the cell's curve: blur and level."""
        sites = difficulty.of(self.geometry, self.hamiltonian.potentials[:, SPLITTING], self.hyper)
        return difficulty.of_mean(sites, self.geometry.crystal.shares, self.groups)

    def predicted(self, change: np.ndarray | float = 0.0) -> np.ndarray:
        """(spins, sites, CHANNELS, bins): the self-consistent curves after the last move, to first order.

        ``change`` (groups, free) is a further one of the parameters.
        """
        linear, step = self.linear, self._moved.copy()
        step[~self._is_potential] += np.ravel(change)
        stiffness = linear.imbalance_slopes[:, self._is_potential]
        imbalance = linear.imbalance + linear.imbalance_slopes @ step
        is_splitting = np.tile(np.arange(len(POTENTIALS)) >= SPLITTING, len(self.pool))
        held = np.diag(self.hyper.splitting_stiffness * is_splitting + 1e-9)
        step[self._is_potential] -= np.linalg.solve(stiffness.T @ stiffness + held, stiffness.T @ imbalance)
        spectra = rigidly_shifted(self.spectra, self._unbalanced) if self._unbalanced.any() else self.spectra
        first_order = linear.slopes @ step @ self.bins.members.T
        return self.bins.runs.curves(spectra, *self._solved) + first_order[:, self.groups]


def _split(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parameters and the potentials in ``point`` (..., PARAMETERS + POTENTIALS)."""
    return point[..., : len(PARAMETERS)], point[..., len(PARAMETERS) :]


class BandFit:
    """The fit of a ``prior`` model to a training set. A prior without metals is the textbook's."""

    def __init__(self, training: TrainingSet, prior: BandModel, hyper: Hyperparameters) -> None:
        self.training, self.hyper = training, hyper
        self.is_refit, self.prior_misfit = bool(prior.metals), 0.0
        self.new_metals = {name: Metal.named(name, hyper) for name in training.elements if name not in prior.metals}
        metals = {**prior.metals, **self.new_metals}
        self.bins = FitBins(Grid(training.edges, training.settings.broadening, hyper))
        self.cells = [self._cell(dos, metals) for dos in training.spectra]

        # The unknowns are the changes of the coefficients, with prior widths by feature and by parameter.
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
        training, hyper, cell = self.training, self.hyper, dos.material.cell
        channels = {name: rows for name, rows in dos.all_channels.items() if name in CHANNELS}
        if not cell:
            formula = with_lattice(dos.material, training, hyper)
            radius, _ = Volumes(training.systems, hyper).radius(formula)
            cell = random_cell(formula, radius, slab_layers(training, hyper), hyper)
            channels = {name: rows.mean(axis=0)[None] for name, rows in channels.items()}
        elif len(channels.get("d", ())) == len(cell):  # The spectra tell which moments are antiparallel.
            cell = replace(cell, moments=Descriptors(training.edges, channels["d"]).moment)
        mesh = [dos.settings.get(name) for name in ("kpoints", "kpoint_shift")] if dos.material.cell else [None]
        geometry = Geometry.of(cell, metals, hyper, reduce=not all(mesh))
        measured, is_magnetic = {}, has_moments(dos)
        for name, rows in channels.items():
            by_site = rows if len(rows) == 1 else group_means(geometry.sites[geometry.origins], rows)
            measured[name] = by_site.swapaxes(0, 1) if is_magnetic else by_site.mean(axis=1)[None]
        kpoints = geometry.mesh_of(*map(np.array, mesh)) if all(mesh) else None
        return TrainingCell(geometry, measured, self.bins, kpoints)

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
            misfits = [
                sum(cell.misfit(self.bins.filters(width, 0)) for cell in self.cells) for width in hyper.smearings
            ]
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
        self.change = self.change + step
        coefficients = self.start.coefficients.copy()
        coefficients[np.ix_(self.rows, self.free)] += self.change
        self.model = replace(self.model, coefficients=coefficients)
        pairs = zip(self.cells, self.designs, strict=True)
        moved = float(np.mean([cell.move(self.model, design @ step) for cell, design in pairs]))
        _LOG.info("Band model: misfit %.1f%%; this step changes the curves by %.1f%%", 100 * self.misfit, 100 * moved)
        return moved

    def _ridge(self, damping: float) -> StructuredRidge:
        """The least-squares problem for the coefficients' change from the start, as the cells were last linearised."""
        curvatures = damping / _by_prefix(self.hyper.parameter_spreads)[self.free] ** 2
        pairs = zip(self.cells, self.designs, strict=True)
        costs = [cell.quadratic(curvatures).about(-design @ self.change) for cell, design in pairs]
        return StructuredRidge(self.designs, costs, *self.spreads)

    def left_out(self, folds: np.ndarray) -> list[np.ndarray]:
        """Each run's curves, as :meth:`TrainingCell.predicted` gives them, from a fit without its fold."""
        ridge = self._ridge(0)
        curves: dict[int, np.ndarray] = {}
        for fold in np.unique(folds):
            change = ridge.solve(self.change, folds != fold) - self.change
            for row in np.flatnonzero(folds == fold).tolist():
                curves[row] = self.cells[row].predicted(self.designs[row] @ change)
        return [curves[row] for row in range(len(folds))]

    def by_atom(self, curves: Sequence[np.ndarray], channel: str) -> list[np.ndarray]:
        """One channel of each run's ``curves``, as (atoms, 2, bins)."""
        by_site = [rows[[0, -1], :, CHANNELS.index(channel)].swapaxes(0, 1) for rows in curves]
        return [
            rows[cell.geometry.sites[cell.geometry.origins]] for cell, rows in zip(self.cells, by_site, strict=True)
        ]

    def by_cell(self, curves: Sequence[np.ndarray], channel: str) -> np.ndarray:
        """The same for whole cells, (runs, 2, bins)."""
        return np.array([atoms.mean(axis=0) for atoms in self.by_atom(curves, channel)])


def _by_prefix(table: dict[str, float]) -> np.ndarray:
    """(PARAMETERS,): for each, the entry with the longest start of its name, or zero."""
    keys = [max((key for key in table if name.startswith(key)), key=len, default="") for name in PARAMETERS]
    return np.array([table.get(key, 0.0) for key in keys])
