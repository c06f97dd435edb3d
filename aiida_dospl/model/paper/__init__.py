"""The method of Yeo, Kim, Kim and Han, "Pattern Learning Electronic Density of States", Sci. Rep. 9, 5879 (2019).

Each curve becomes an image, the images get a PCA, and a target's coefficients are interpolated between its neighbours
in the training set. It learns nothing beyond that PCA, and has no error bar.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.model.method import Basis, Estimate, Method
from aiida_dospl.model.neighbours import facet_shares, needed_facets, trained_facets, training_weights
from aiida_dospl.model.paper.image import ImageBasis
from aiida_dospl.model.settings import PredictOptions, Settings
from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import MAX_VALUES
from aiida_dospl.output import join_words
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.lattices import LOW_INDEX, Miller, format_miller
from aiida_dospl.structures.system import System

FEATURES = {"n_d": "the d occupation", "cn": "the coordination number", "f_mix": "the share of unlike bonds"}
LEVELS, COMPONENTS = 100, 3
"""The paper's height of the image in pixels, and its number of principal components."""
_STRAIN = 0.02  # of the bond length: about the gap between computed and measured lattice constants
_SIZE = 0.5  # bonds an atom, by which a particle may lie beyond those of the training set


class PaperMethod(Method):
    """An alloy's high-index surface takes two stages: first its own low-index surfaces, then a PCA of those."""

    title = "the paper's method"
    own_settings = ("levels", "features")
    grid_settings = ("points", "levels")
    uses_sites = False

    @classmethod
    def complete(cls, settings: Settings, spectra: Sequence[Spectrum]) -> Settings:
        settings = super().complete(settings, spectra)
        bare = [spectrum for spectrum in spectra if not spectrum.material.cell]
        if bare and settings.features not in (None, ("n_d",)):
            raise InputError(f"The features cn and f_mix need structures, and {bare[0].name} has none: use n_d alone.")
        points, levels = settings.points or 0, settings.levels or LEVELS
        if len(spectra) * len(spectra[0].values) * points * min(len(spectra), levels) > MAX_VALUES:
            raise InputError(f"{len(spectra)} images of {points} x {levels} are too large: lower points or levels.")
        features: tuple[str, ...] = settings.features or (("n_d",) if bare else tuple(sorted(FEATURES)))
        components = settings.components or min(COMPONENTS, len(spectra) - 1)
        return settings.model_copy(update={"features": features, "levels": levels, "components": components})

    @cached_property
    def basis(self) -> Basis:
        return ImageBasis.of(self.training.values, self.training)

    def admit(self, targets: Targets) -> list[Targets]:
        """Only runs of the targets' own shape and facet count, as only those are interpolated between."""
        if not targets.options.selection.is_everything:
            raise InputError("The paper's method gives the whole cell's curve only: use the default method for sites.")
        targets = self.domain.place(targets)
        targets = self.domain.check(targets, targets.members, targets.members)
        return [self._check(batch) for batch in self.domain.by_lattice(targets)]

    def _check(self, targets: Targets) -> Targets:
        system, known = targets.system, trained_facets(self.training, targets)
        if not (needed := needed_facets(system, known)):
            targets = targets.beyond(f"{system} is not a cubic surface of known index", "train on slabs of its index")
        elif missing := " and ".join(format_miller(facet) for facet in needed if facet and facet not in known):
            targets = targets.beyond(f"{system} needs training slabs of {missing}, which the model lacks", "add them")
        if system.shape == "particle" and system.coordination:
            bonds = [mean for row in targets.members if (mean := self.training.systems[row].coordination)]
            if bonds and not min(bonds) - _SIZE < system.coordination < max(bonds) + _SIZE:
                cause = f"{system} has {system.coordination:.1f} bonds an atom, and the training particles"
                targets = targets.beyond(f"{cause} {min(bonds):.1f} to {max(bonds):.1f}", "add one of its size")
        targets = targets.unstrained(_STRAIN, self.title)
        for facet in self._first_facets(targets):
            for surface in self._on_facet(targets, facet):
                if surface.extrapolated.any():
                    marked = np.isin(np.arange(len(targets)), surface.rows[surface.extrapolated])
                    targets = targets.beyond(surface.causes[0], "", marked)
        return targets

    def estimate(self, targets: Targets) -> Estimate:
        if facets := self._first_facets(targets):
            surfaces = np.empty((len(targets), len(facets), *self.training.values.shape[1:]))
            for column, facet in enumerate(facets):
                for surface in self._on_facet(targets, facet):
                    surfaces[surface.rows, column] = self.estimate(surface).values
            estimates = [self.second_stage(targets, curves)[1] for curves in surfaces]
            return replace(estimates[0], values=np.concatenate([one.values for one in estimates]))
        weights = training_weights(self.training, targets, self.training.settings.features or ())
        coefficients = np.tensordot(weights, self.basis.coefficients, 1)
        return Estimate(self.basis.curves(coefficients), facts={"coefficients": coefficients[0].tolist()})

    def first_stage(self, targets: Targets) -> list[System]:
        amounts = dict(zip(targets.elements, targets.fractions[0].tolist(), strict=True))
        return [System(amounts, None, "slab", facet, targets.system.lattice) for facet in self._first_facets(targets)]

    def second_stage(self, targets: Targets, curves: np.ndarray) -> tuple[Basis, Estimate]:
        if len(facets := self._first_facets(targets)) != len(curves):
            raise InputError("These are not the low-index surfaces of this target: give those from predict_surfaces.")
        basis, shares = ImageBasis.of(curves, self.training), facet_shares(targets.system, facets)
        coefficients = np.tensordot([[shares.get(facet, 0.0) for facet in facets]], basis.coefficients, 1)
        note = "Predicted in two stages, through this alloy's low-index surfaces."
        return basis, Estimate(basis.curves(coefficients), notes=(note,))

    def _first_facets(self, targets: Targets) -> list[Miller]:
        """The low-index facets of the first stage. One stage is enough for one composition, or for one facet."""
        known = trained_facets(self.training, targets)
        compositions = {self.training.systems[row].composition for row in targets.members}
        facets: list[Miller] = [facet for facet in LOW_INDEX if facet in known]
        is_staged = len(compositions) > 1 and len(facet_shares(targets.system, known)) > 1 and len(facets) > 1
        return facets if is_staged else []

    def _on_facet(self, targets: Targets, facet: Miller) -> list[Targets]:
        """The same compositions as formulas on another surface; their ``rows`` are their places among ``targets``."""
        system = System(targets.system.amounts, None, "slab", facet, targets.system.lattice)
        options, rows = PredictOptions(extrapolate=targets.options.extrapolate), np.arange(len(targets))
        return self.admit(
            Targets(system, targets.elements, targets.fractions, rows, options, np.zeros(len(rows), bool))
        )

    def describe(self) -> str:
        settings = self.training.settings
        features = join_words([words for name, words in FEATURES.items() if name in (settings.features or ())])
        return (
            f"Following our reading of Yeo et al. [1], each curve became an image of {settings.points} by "
            f"{settings.levels} pixels; {settings.components} principal components were kept, and their coefficients "
            f"interpolated between the nearest training systems by {features}."
        )
