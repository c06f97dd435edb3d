"""Small Hamiltonians with the textbook's parameters, which no fit has touched."""

from dataclasses import replace

import numpy as np

from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.lmto.hamiltonian import ENERGIES, STEP, Hopping
from aiida_dospl.model.default.bands import BandModel
from aiida_dospl.model.default.features import Metal
from aiida_dospl.model.default.geometry import Geometry
from aiida_dospl.structures.cell import Cell


def geometry_of(atoms, reduce=True, **constants):
    hyper = Hyperparameters(**constants)
    return Geometry.of(Cell.of(atoms), {e: Metal.named(e, hyper) for e in set(atoms.symbols)}, hyper, reduce)


def textbook(geometry, moments=0.0):
    return BandModel.textbook(geometry.hyper).hamiltonian(geometry, np.zeros(len(geometry.symbols)) + moments)


def with_parameters(hamiltonian, parameters):
    hopping = Hopping.of(hamiltonian.crystal, parameters, hamiltonian.hyper)
    return replace(hamiltonian, parameters=parameters, hopping=hopping)


def whole_mesh(*counts):
    """Every point of a mesh through Gamma, with no use of symmetry."""
    points = np.array(list(np.ndindex(*counts))) / counts
    return np.c_[points, np.full(len(points), 1 / len(points))]


def gaussians(width, centres=None):
    """(ENERGIES, centres): what smears a solver's spectra."""
    centres = np.linspace(-8, 3, 45) if centres is None else centres
    return STEP * np.exp(-(((ENERGIES[:, None] - centres) / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi))


def distance(one, other):
    return np.linalg.norm(one - other) / np.linalg.norm(other)
