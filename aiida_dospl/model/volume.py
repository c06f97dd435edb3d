"""The volume that a composition implies: for formulas, and to notice strain and wrong units in a structure.

Sizes are Wigner-Seitz radii, in A. They follow Vegard's law, corrected by a Gaussian process over the training cells.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from aiida_dospl.core.gaussian_process import GaussianProcess
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.structures.composition import NON_METALS, measured_volume
from aiida_dospl.structures.system import System

ABSURD = 0.15
"""A share of the bond length. It takes some 200 GPa one way, and tears the metal apart the other."""
_UNKNOWN_VOLUME = 33.0  # A^3 per atom, of an element that nobody has measured


class Volume(NamedTuple):
    """A structure's bond length over the one that its composition implies, and the standard deviation of that ratio."""

    stretch: float
    spread: float

    def is_off(self, strain: float) -> bool:
        """Whether its bonds are surely longer or shorter by more than this share."""
        return bool(abs(np.log(self.stretch)) > np.log1p(strain) + 2 * self.spread)

    def __str__(self) -> str:
        return f"{self.stretch**3:.3g} times the volume that its composition implies"


def own_radius(element: str, volumes: Mapping[str, float]) -> float:
    """A pure element's radius: from these ``volumes`` per atom, or else from its measured molar volume."""
    volume = volumes.get(element) or measured_volume(element) or _UNKNOWN_VOLUME
    return float(np.cbrt(3 * volume / (4 * np.pi)))


class Volumes:
    """What the training ``systems`` that have structures imply for the sizes of others."""

    def __init__(self, systems: Sequence[System], hyper: Hyperparameters) -> None:
        self.systems = [system for system in systems if system.cell]
        self.hyper, self.spreads = hyper, hyper.volume_spreads

    def radius(self, system: System) -> tuple[float, float]:
        """The radius that a formula or structure should have, and its variance."""
        systems, spreads = [*self.systems, system], self.spreads
        elements = sorted({element for each in systems for element in each.fractions})
        fractions = np.array([each.fractions_of(elements) for each in systems])
        pure, shrunk = (
            np.array([own_radius(element, volumes) for element in elements])
            for volumes in (self.hyper.volumes, self.hyper.volumes | self.hyper.solute_volumes)
        )
        hard = np.minimum(2 * fractions @ (pure == shrunk), 1)  # From half transition metals, the soft ones shrink.
        vegard = fractions @ pure + hard * (fractions @ (shrunk - pure))
        # The shortest bonds set the radius, so that of a non-metal can only be learned.
        unsure = np.where(np.isin(elements, list(NON_METALS)), 2.0, spreads["element"])
        missing = np.array([each.cell.undercoordination.mean() if each.cell else 0.0 for each in systems])
        missing[-1] = missing[-1] if system.cell or not self.systems else self._missing_like(system, missing[:-1])
        bcc = np.array([each.lattice == "bcc" for each in systems])
        apart = np.linalg.norm(fractions[:, None] - fractions, axis=2)
        covariance = fractions * unsure**2 @ fractions.T + spreads["mixing"] ** 2 * (1 + 2 * apart) * np.exp(-2 * apart)
        covariance += spreads["surface"] ** 2 * np.outer(missing, missing) * (1 + fractions @ fractions.T) / 2
        covariance += spreads["functional"] ** 2 + spreads["lattice"] ** 2 * np.outer(bcc, bcc)
        covariance += np.diag([spreads["twinned" if _has_fivefold_axis(s) else "arrangement"] ** 2 for s in systems])
        weights, explained = GaussianProcess(covariance[:-1, :-1]).predict(covariance[-1, :-1])
        radii = np.array([run.cell.bonds.radius for run in self.systems if run.cell])
        return float(vegard[-1] + weights @ (radii - vegard[:-1])), float(covariance[-1, -1] - explained)

    def _missing_like(self, formula: System, missing: np.ndarray) -> float:
        """The share of bonds that the training cells of a formula's shape lack."""
        alike = [run.shape == formula.assumed_shape for run in self.systems]
        return float(missing[alike].mean()) if any(alike) else 0.0

    def compare(self, system: System) -> Volume | None:
        """How a structure's volume compares with the implied one; None for a compound unlike the training cells."""
        assert system.cell
        shares = {tuple(each.fractions_of(sorted(NON_METALS)).round(6)) for each in (*self.systems, system)}
        if not NON_METALS.isdisjoint(system.fractions) and (system.shape != "bulk" or len(shares) > 1):
            return None
        implied, variance = self.radius(system)
        return Volume(system.cell.bonds.radius / implied, variance**0.5 / implied)

    def scale(self, system: System, volume: Volume | None) -> float:
        """The factor on a structure's lengths that ``rescale`` applies. A fivefold axis keeps its strain."""
        if not volume or (_has_fivefold_axis(system) and not volume.is_off(0.02)):
            return 1.0
        assert system.cell
        doubt = (volume.spread * system.cell.bonds.radius / self.spreads["guess"]) ** 2
        trusted = 1 / (1 + doubt) if self.systems and not volume.is_off(ABSURD) else 1
        return 1 + trusted * (1 / volume.stretch - 1)


def _has_fivefold_axis(system: System) -> bool:
    """Whether two bonded atoms share five neighbours, as in icosahedra and decahedra, which their shape strains."""
    if not system.cell or system.shape != "particle" or not len((bonds := system.cell.bonds.whole).first):
        return False
    bonded = scipy.sparse.csr_array((np.ones(len(bonds.first)), (bonds.first, bonds.second)))
    return bool((((bonded @ bonded) * bonded).data == 5).any())
