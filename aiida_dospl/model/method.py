"""The seam between the shared pipeline and a method. Shared code knows a method only through :class:`Method`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from aiida_dospl.core.curves import single
from aiida_dospl.core.pca import principal_components
from aiida_dospl.errors import InputError
from aiida_dospl.model.domain import Domain
from aiida_dospl.model.settings import Settings
from aiida_dospl.model.targets import Targets
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.system import System


@dataclass(frozen=True, eq=False)
class Estimate:
    """A method's answer for m targets.

    :param values: (m, rows, points), the curves of the selected atoms.
    :param errors: (m,), their expected relative l2 errors, which is one less sigma.
    :param band_centre_std: (m,), in eV.
    :param site_values: (atoms, rows, points), for a structure; and ``site_centre_std`` (atoms,), in eV.
    :param notes: for the user.
    :param facts: JSON that is stored with the prediction of a single target.
    """

    values: np.ndarray
    errors: np.ndarray | None = None
    band_centre_std: np.ndarray | None = None
    site_values: np.ndarray | None = None
    site_centre_std: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Bands:
    """A band model's parameters, which only its method can read; or the ``reason`` why a model has none.

    ``misses`` is what it leaves of the training spectra. The next steps learn from that, and a model does not keep it.
    """

    reason: str | None = None
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    misses: dict[str, np.ndarray] = field(default_factory=dict)

    def to_record(self) -> Record:
        """The arrays and attributes that are stored."""
        record = Record("bands", self.attributes | {"used": self.reason is None, "reason": self.reason}, self.arrays)
        return record.including(misses=Record("misses", arrays=self.misses))

    @classmethod
    def from_record(cls, record: Record) -> "Bands":
        """The inverse of :meth:`to_record`."""
        arrays = {name: array for name, array in record.arrays.items() if not name.startswith("misses__")}
        misses = record.part("misses").arrays if "misses" in record.attributes else {}
        return cls(record.attributes["reason"], arrays, record.attributes, misses)


@dataclass(frozen=True, eq=False)
class Basis:
    """Principal components of curves: ``mean`` is (rows, points), and ``components`` (p, rows, points).

    ``coefficients`` (spectra, p) are those of the training spectra, and ``shares`` (1, all components) is each
    component's share of the variance, kept or not. A method that represents curves in another way subclasses this.
    """

    representation: ClassVar[str] = "curve"
    mean: np.ndarray
    components: np.ndarray
    coefficients: np.ndarray
    shares: np.ndarray

    @staticmethod
    def of_curves(curves: np.ndarray, count: int | None) -> "Basis":
        """The first ``count`` components of ``curves`` (n, rows, points), or all of them."""
        pca, shape = principal_components(curves.reshape(len(curves), -1), count), curves.shape[1:]
        return Basis(
            pca.mean.reshape(shape), single(pca.vectors.reshape(-1, *shape)), pca.coefficients, pca.shares[None]
        )

    def curves(self, coefficients: np.ndarray) -> np.ndarray:
        """The curves, (m, rows, points), of m sets of coefficients."""
        return np.tensordot(coefficients, self.components, 1) + self.mean

    @property
    def component_curves(self) -> np.ndarray:
        """What each component adds to a curve, (p, rows, points)."""
        return self.components

    def to_record(self) -> Record:
        """The arrays and attributes that are stored."""
        attributes = {"representation": self.representation, "components": self.coefficients.shape[-1]}
        return Record("basis", attributes, {part.name: getattr(self, part.name) for part in fields(self)})

    @staticmethod
    def from_record(record: Record) -> "Basis":
        """The inverse of :meth:`to_record`."""
        kinds = {kind.representation: kind for kind in Basis.__subclasses__()} | {Basis.representation: Basis}
        return kinds[record.attributes["representation"]](**record.arrays)


class Method:
    """A way to learn from a training set, and to answer for targets.

    It learns three parts in turn, :attr:`bands`, :attr:`basis` and :attr:`regression`, each a node of the graph. A part
    is learned when it is first read, unless it was ``stored`` and is passed to the constructor under its name.
    """

    title: ClassVar[str]
    """What messages and legends call it."""
    own_settings: ClassVar[tuple[str, ...]] = ()
    """The fields of ``Settings`` that no other method takes."""
    grid_settings: ClassVar[tuple[str, ...]] = ("points",)
    """The fields of ``Settings`` that a scan of the grid varies."""
    uses_sites: ClassVar[bool] = True
    """Whether the training set keeps its site spectra."""
    channels: ClassVar[tuple[str, ...]] = ()
    """The other channels that the training set keeps."""

    def __init__(self, training: TrainingSet, **stored: Bands | Basis | Record) -> None:
        self.training = training
        vars(self).update(stored)

    @classmethod
    def complete(cls, settings: Settings, spectra: Sequence[Spectrum]) -> Settings:
        """The settings with this method's defaults for these spectra. It refuses those that it cannot follow."""
        if settings.components and settings.components >= len(spectra):
            raise InputError(
                f"components = {settings.components} is more than {len(spectra)} training spectra hold: "
                f"ask for at most {len(spectra) - 1}, or add spectra."
            )
        return settings

    @classmethod
    def takes_prior(cls, settings: Settings, spectra: Sequence[Spectrum]) -> bool:
        """Whether it can start from another model. With one, a single spectrum is enough."""
        return False

    def as_prior(self) -> Record:
        """What another fit needs to start from this one."""
        raise InputError(f"A model of the {self.title} cannot be a prior: give one of the default method.")

    @property
    def is_outdated(self) -> bool:
        """Whether its stored parts are those of an earlier version of the method, so that it must be fitted again."""
        return False

    @cached_property
    def bands(self) -> Bands:
        """The band model."""
        return Bands(f"{self.title} has none")

    @cached_property
    def basis(self) -> Basis:
        """The principal components."""
        raise NotImplementedError

    @cached_property
    def regression(self) -> Record:
        """Whatever else it needs to get from a system to its coefficients."""
        return Record("regression")

    @property
    def elements(self) -> list[str]:
        """The elements that it answers for, in alphabetical order: those of the runs, and of the prior."""
        return self.training.elements

    @cached_property
    def domain(self) -> Domain:
        """The checks of what the training set covers, for :meth:`admit` to use."""
        return Domain(self.training)

    def admit(self, targets: Targets) -> list[Targets]:
        """The targets in batches that :meth:`estimate` takes, with their assumptions made. It must be cheap.

        All that can be refused without solving anything is refused here, or marked as extrapolated.
        """
        raise NotImplementedError

    def estimate(self, targets: Targets) -> Estimate:
        """The curves of a batch that :meth:`admit` returned, or of a part of one."""
        raise NotImplementedError

    def table_systems(self, batches: Sequence[Targets]) -> dict[str, System]:
        """The systems that these formulas are interpolated between, by their keys in a :meth:`table`."""
        return {}

    def table(self, systems: dict[str, System]) -> Record:
        """The curves of some :meth:`table_systems`, computed if need be."""
        raise InputError("This model predicts formulas without a table: predict them directly.")

    def use_table(self, table: Record) -> None:
        """Take the curves of an earlier :meth:`table`, so that they are not computed again."""

    def error_band(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """The standard deviations, (m, rows, points), of estimated curves that have these expected ``errors``."""
        raise NotImplementedError

    def describe(self) -> str:
        """How the model was made, for the methods paragraph of a paper. Yeo et al. are reference [1]."""
        raise NotImplementedError

    def random_slabs(self, system: System, surface_atoms: int) -> list[Cell]:
        """Random arrangements of a formula's surface, which together have at least so many ``surface_atoms``."""
        raise InputError(f"A model of {self.title} has no curves of single atoms: use the default method.")

    def first_stage(self, targets: Targets) -> list[System]:
        """If a single target takes two stages, each a step in the graph: the systems that are predicted first."""
        return []

    def second_stage(self, targets: Targets, curves: np.ndarray) -> tuple[Basis, Estimate]:
        """The PCA of the first stage's ``curves``, (systems, rows, points), and the answer that follows from it."""
        raise InputError(f"{targets.system} takes one stage: use predict.")
