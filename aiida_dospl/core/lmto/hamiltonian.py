"""The band model's Hamiltonian: its parameters by name, its matrices, and what a solver makes of it.

    H = C + V + D (S + S O S) D

There are nine orbitals on each atom. C holds the band centres, V the crystal field, D the square roots of the band
widths and O = gamma - alpha their distortion. S are the screened structure constants, with fitted two-centre
corrections. This is the LMTO Hamiltonian D S (1 - O S)^-1 D to second order in S, which keeps it sparse.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy

from aiida_dospl.core.curves import single
from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.lmto.structure_constants import MOMENTUM, between, two_centre_shapes

FIELDS = {
    "dd2": ("dd", 2),
    "dd4": ("dd", 4),
    "sd2": ("sd", 2),
    "pd1": ("pd", 1),
    "pd3": ("pd", 3),
    "sp1": ("sp", 1),
    "pp2": ("pp", 2),
    "dd2_valence": ("dd", 2),
    "dd4_valence": ("dd", 4),
}
"""The crystal field's terms: the shells that each mixes, and its multipole. The last two weigh each neighbour by how
much its valence differs from the site's."""

HOPPINGS = {
    "dd_sigma": ("dd", 0, 1),
    "dd_pi": ("dd", 1, 1),
    "dd_delta": ("dd", 2, 1),
    "sd_sigma": ("sd", 0, 1),
    "pd_sigma": ("pd", 0, 1),
    "pd_pi": ("pd", 1, 1),
    "sp_sigma": ("sp", 0, 1),
    "pp_pi": ("pp", 1, 1),
    "dd_sigma_2": ("dd", 0, 2),
    "dd_pi_2": ("dd", 1, 2),
    "sd_sigma_2": ("sd", 0, 2),
    "pd_sigma_2": ("pd", 0, 2),
}
"""Two-centre corrections to the structure constants: the shells, |m| about the bond, and the shell of neighbours."""

_GROUPS = {
    "centre": ("s", "p", "d"),  # eV; those of s and p count from that of d
    "width": ("s", "p", "d"),  # the logarithm of a factor on the orbital's hopping
    "distortion": ("s", "p", "d"),  # gamma - alpha of the LMTO method
    "field": tuple(FIELDS),  # eV
    "hopping": tuple(HOPPINGS),
    "spin_slope": ("centre_s", "centre_p", "width_d"),  # how these change with the spin's d level, per eV
    "exchange": ("stoner", "orbital"),  # eV per Bohr magneton
    "electrons": ("excess",),  # what the site adds to the cell's count, beyond its valence
    "projection": tuple(f"{seen}_{shell}{term}" for seen in "spd" for shell in "spd" for term in ("", "_tilt")),
}
PARAMETERS = tuple(f"{group}_{name}" for group, names in _GROUPS.items() for name in names)
STEP = 0.05
ENERGIES = STEP * np.arange(-300, 180)
"""The grid of a solver's spectra, in eV."""
D_ORBITALS = "dxy", "dyz", "dxz", "dx2-y2", "dz2"


def columns(prefix: str) -> np.ndarray:
    """The places in ``PARAMETERS`` of the names that start with ``prefix``."""
    return np.flatnonzero([name.startswith(prefix) for name in PARAMETERS])


CENTRES, WIDTHS, DISTORTIONS, FIELD, HOPPING, SPIN_SLOPES, EXCHANGE, (EXCESS,), PROJECTION = map(columns, _GROUPS)
D_CENTRE, D_WIDTH = CENTRES[2], WIDTHS[2]
HAMILTONIAN = np.arange(HOPPING[-1] + 1)
"""The parameters that one spin's Hamiltonian is made of."""

POTENTIALS = "shift", "d_shift", "splitting", "splitting_dd2", "splitting_dd4"
"""What self-consistency adds to a site, in eV: a shift of all its levels, one of the d level alone, the exchange
splitting, and the parts of that which differ among the d orbitals as the first two crystal fields do."""
SHIFT, D_SHIFT, SPLITTING = range(3)
ORBITAL_SPLITTING = slice(3, 5)


def of_spin(parameters: np.ndarray, potentials: np.ndarray, sign: float) -> np.ndarray:
    """The parameters that one spin feels, (..., HAMILTONIAN), once the ``potentials`` (..., POTENTIALS) are added.

    ``sign`` is -1 for spin up, +1 for spin down, and 0 without spin.
    """
    felt, exchange = parameters[..., HAMILTONIAN], sign / 2 * potentials[..., SPLITTING]
    felt[..., D_CENTRE] += potentials[..., SHIFT] + potentials[..., D_SHIFT] + exchange
    felt[..., CENTRES[:2]] -= potentials[..., [D_SHIFT]]
    felt[..., [*CENTRES[:2], D_WIDTH]] += exchange[..., None] * parameters[..., SPIN_SLOPES]
    felt[..., FIELD[:2]] += sign / 2 * potentials[..., ORBITAL_SPLITTING]
    return felt


def spin_signs(spins: int) -> tuple[float, ...]:
    """The ``sign`` of each of one or two spins, for :func:`of_spin`."""
    return (0.0,) if spins == 1 else (-1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Crystal:
    """A geometry as the Hamiltonian needs it. A site is a set of atoms that symmetry makes equal.

    Attributes:
        lattice: (3, 3), a vector per row in A.
        positions: (atoms, 3), fractional.
        sites: (atoms,), the site of each atom.
        radii: (atoms,), the local Wigner-Seitz radii in A.
        first, second, images: (pairs,), (pairs,) and (pairs, 3): two atoms, and the cell of the second. Each atom is
            paired with itself too, and every pair is listed from both ends.
        constants: (pairs, 9, 9), the screened structure constants.
        stretches: (pairs,), each distance over the local length of a bond.
        shells: (2, pairs), how far a pair counts as first and as second neighbours.
        fields: (atoms, FIELDS, 9, 9), the shapes of the crystal field.
    """

    lattice: np.ndarray
    positions: np.ndarray
    sites: np.ndarray
    radii: np.ndarray
    first: np.ndarray
    second: np.ndarray
    images: np.ndarray
    constants: np.ndarray
    stretches: np.ndarray
    shells: np.ndarray
    fields: np.ndarray

    def __len__(self) -> int:
        return len(self.sites)

    @cached_property
    def shares(self) -> np.ndarray:
        """(sites,): each site's share of the atoms."""
        return np.bincount(self.sites) / len(self)

    @cached_property
    def mean(self) -> Any:
        """Sparse (sites, atoms): the mean over each site's atoms."""
        return scipy.sparse.csr_array(
            (single(1 / np.bincount(self.sites)[self.sites]), (self.sites, np.arange(len(self))))
        )

    @cached_property
    def bonds(self) -> Any:
        """Sparse (sites, sites): how many bonds an atom of one site has to those of another."""
        shape = len(self), len(self.shares)
        return self.mean @ scipy.sparse.csr_array((self.shells[0], (self.first, self.sites[self.second])), shape)

    def corrections(self, hyper: Hyperparameters) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of ``HOPPINGS``, the pairs that it acts on and its blocks, (n, 9, 9), when its parameter is one."""
        for number, weights in enumerate(self.shells, 1):
            pairs = np.flatnonzero(weights)
            vectors = self.positions[self.second[pairs]] + self.images[pairs] - self.positions[self.first[pairs]]
            vectors = vectors @ self.lattice
            shapes = two_centre_shapes(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
            for (shells, bond, neighbours), size in zip(HOPPINGS.values(), hyper.hopping_sizes, strict=True):
                if neighbours == number:
                    power = 1 + sum(map("spd".index, shells))  # as the bare structure constants fall
                    strengths = size * weights[pairs] * (self.stretches[pairs] / np.sqrt(number)) ** -power
                    yield pairs, shapes[bond] * between(shells) * strengths[:, None, None].astype(np.float32)


@dataclass(frozen=True, eq=False)
class Hopping:
    """The part of the Hamiltonian that neither spin nor self-consistency changes.

    ``constants`` (pairs, 9, 9) is S with its corrections, and ``distortions`` (9 atoms,) is the diagonal of O.
    """

    constants: np.ndarray
    distortions: np.ndarray

    @classmethod
    def of(cls, crystal: Crystal, parameters: np.ndarray, hyper: Hyperparameters) -> "Hopping":
        """From each site's ``parameters``; a bond takes the mean of those of its two ends."""
        by_atom = parameters[crystal.sites].astype(np.float32)
        constants = crystal.constants.copy()
        for column, (pairs, blocks) in zip(HOPPING, crystal.corrections(hyper), strict=True):
            ends = by_atom[crystal.first[pairs], column] + by_atom[crystal.second[pairs], column]
            constants[pairs] += blocks * ends[:, None, None] / 2
        return cls(constants, by_atom[:, DISTORTIONS[MOMENTUM]].ravel())


class OneSpin(NamedTuple):
    """``onsite`` (atoms, 9, 9) is C + V, and ``roots`` (9 atoms,) is the diagonal of D."""

    onsite: np.ndarray
    roots: np.ndarray


@dataclass(frozen=True, eq=False)
class Hamiltonian:
    """A crystal with its sites' ``parameters`` (sites, PARAMETERS) and ``potentials`` (sites, POTENTIALS).

    It has one or two ``spins``. Energies count from the Fermi level once the potentials are self-consistent.
    """

    crystal: Crystal
    parameters: np.ndarray
    potentials: np.ndarray
    spins: int
    hopping: Hopping
    hyper: Hyperparameters

    def moved(self, step: np.ndarray) -> "Hamiltonian":
        """With ``step`` added to the potentials."""
        return replace(self, potentials=self.potentials + step)

    def by_spin(self) -> list[OneSpin]:
        """The parts that differ between the spins."""
        crystal, hyper, parts = self.crystal, self.hyper, []
        typical = hyper.band_widths * (hyper.typical_radius / crystal.radii[:, None]) ** hyper.band_width_powers
        for sign in spin_signs(self.spins):
            felt = of_spin(self.parameters, self.potentials, sign)[crystal.sites].astype(np.float32)
            centres = felt[:, CENTRES] + felt[:, [D_CENTRE]] * single([1, 1, 0])
            onsite = np.einsum("nf,nfab->nab", felt[:, FIELD], crystal.fields)
            onsite[:, range(9), range(9)] += centres[:, MOMENTUM]
            roots = np.sqrt(typical) * np.exp(felt[:, WIDTHS])
            parts.append(OneSpin(onsite, roots[:, MOMENTUM].ravel().astype(np.float32)))
        return parts

    def d_operators(self, orbitals: bool = False) -> np.ndarray:
        """(atoms, n, 5, 5): what is counted within the d shell, for the channels after s, p and d.

        With spin these are the first two crystal fields. With ``orbitals``, the five ``D_ORBITALS`` follow.
        """
        fields = self.crystal.fields[:, : 2 * (self.spins - 1), 4:, 4:]
        one_each = np.eye(5, dtype=np.float32)[: 5 * orbitals, :, None] * np.eye(5, dtype=np.float32)
        return np.concatenate([fields, np.broadcast_to(one_each, (len(fields), *one_each.shape))], axis=1)


class Spectra(NamedTuple):
    """``values`` (spins, sites, channels, ENERGIES) are states per eV, atom and spin, before any smearing.

    The channels are s, p, d, and then the Hamiltonian's ``d_operators``. They hold no detail finer than a Gaussian of
    standard deviation ``resolution`` in eV.
    """

    values: np.ndarray
    resolution: float = 0.0


class Solver(Protocol):
    """From a Hamiltonian to its spectra by spin, site and channel."""

    def spectra(self, hamiltonian: Hamiltonian, orbitals: bool = False) -> Spectra:
        """With ``orbitals``, the last five channels are the d orbitals, and each atom must be a site of its own."""
