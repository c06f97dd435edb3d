"""A spectrum: rows of values over an axis, the system that they belong to, and which of its atoms they cover."""

import copy
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from aiida_dospl.core.curves import bin_means, centres_of, edges_of
from aiida_dospl.errors import InputError
from aiida_dospl.output import Result
from aiida_dospl.record import Record
from aiida_dospl.structures.composition import element_symbol, format_formula
from aiida_dospl.structures.lattices import Miller
from aiida_dospl.structures.system import System, systems_to_record

_NOTE = re.compile(r"The mean over (?:all|the) (surface )?(?:(\w+) )?atoms(?: with the indices ([\d, ]+))?\.")
DECAYED = 0.05
"""A curve that ends below this share of its peak has decayed, and counts as zero beyond."""
_DETAILS = ("label", "settings", "sources", "notes", "binned", "broadening", "prediction")
MAX_POINTS = 1_000_000
_SITE_TOLERANCE = 0.01  # of the peak


@dataclass(frozen=True)
class Selection:
    """The atoms of ``element``, or of any, among ``sites``: ``all``, ``surface``, or indices counted from zero."""

    element: str | None = None
    sites: str | tuple[int, ...] = "all"

    @classmethod
    def of(cls, element: str | None = None, sites: str | Iterable[int] = "all") -> "Selection":
        """From what a user typed, or from :meth:`as_dict`."""
        if isinstance(sites, str) and sites not in ("all", "surface"):
            raise InputError(f"{sites!r} selects no sites: give all, surface, or the indices of atoms.")
        return cls(element_symbol(element) if element else None, sites if isinstance(sites, str) else tuple(sites))

    @classmethod
    def stored_in(cls, attributes: Mapping[str, Any]) -> "Selection":
        """That of a stored spectrum. Version 0.1.0 had no attribute for it, and said it only in a note."""
        if "selection" in attributes:
            return cls.of(**attributes["selection"])
        if not (match := next(filter(None, map(_NOTE.fullmatch, attributes["notes"])), None)):
            return cls()
        surface, element, indices = match.groups()
        return cls.of(element, map(int, indices.split(",")) if indices else "surface" if surface else "all")

    def as_dict(self) -> dict[str, Any]:
        """As JSON."""
        return {
            "element": self.element,
            "sites": self.sites if isinstance(self.sites, str) else [*map(int, self.sites)],
        }

    @property
    def is_everything(self) -> bool:
        """Whether no atom is left out."""
        return self == Selection()

    @property
    def name(self) -> str:
        """For a legend, such as ``surface Pt atoms`` or ``atoms 0, 2``."""
        atoms = f"{self.element} atoms" if self.element else "atoms"
        if isinstance(self.sites, str):
            return atoms if self.sites == "all" else f"surface {atoms}"
        return f"{atoms} {', '.join(map(str, self.sites))}"

    def __str__(self) -> str:
        return f"{'all' if self.sites == 'all' else 'the'} {self.name}"

    @property
    def notes(self) -> tuple[str, ...]:
        """What a user is told about a curve of these atoms."""
        return () if self.is_everything else (f"The mean over {self}.",)

    def check(self, system: System) -> None:
        """Refuse to select what a formula or structure of this kind does not have."""
        if self.element and self.element not in system.fractions:
            raise InputError(f"{system} has no {self.element}: choose an element from {', '.join(system.fractions)}.")
        if self.sites == "surface" and system.assumed_shape == "bulk":
            raise InputError(f"{system} is bulk and has no surface: give a slab or a particle, or a Miller index.")
        if not isinstance(self.sites, str) and not system.cell:
            raise InputError(f"The formula {system} has no atoms to number: give a structure, or an element.")

    def atoms(self, system: System) -> np.ndarray:
        """The indices of the selected atoms in a system that has a structure."""
        self.check(system)
        assert system.cell
        cell, chosen = system.cell, np.arange(len(system.cell))
        if self.sites == "surface":
            chosen = chosen[cell.is_surface]
        elif self.sites != "all":
            if wrong := [index for index in self.sites if index not in range(len(cell))]:
                raise InputError(f"{system} has no atom {wrong[0]}: give indices from 0 to {len(cell) - 1}.")
            chosen = np.unique(np.array(self.sites, dtype=int))
        if self.element:
            chosen = chosen[np.array(cell.symbols)[chosen] == self.element]
        if not len(chosen):
            raise InputError(
                f"{system} has no {self.element or 'atom'} among the sites {self.sites}: choose other atoms."
            )
        return chosen


class Spectrum(Result):
    """Any spectrum of an alloy, such as XPS, XRD or Raman.

    :param axis: (n,), increasing.
    :param values: (n,) or (rows, n); kept as (rows, n).
    :param system: a formula, a pymatgen Structure, ASE Atoms or a StructureData.
    :param miller: the surface's Miller indices; recognised if ``system`` is an fcc, bcc or hcp slab.
    :param site_values: (atoms, rows, n), whose mean over atoms is ``values``.
    :param settings: how it was computed or measured.
    :param sources: the ``name`` and ``sha256`` of each file that it was read from.
    :param notes: what a user should know about it, a line each.
    :param binned: whether the values are means over equal bins that are centred on ``axis``.
    :param broadening: the standard deviation of a Gaussian that was already applied, in the axis' unit.
    :param std: a prediction's standard deviation, shaped like ``values``.
    :param prediction: for a predicted curve, what was asked and of which model; None for a computed or measured one.
    :param selection: the atoms that it is the mean of; :meth:`select` sets it.

    >>> Spectrum([40, 41, 42], [0, 9, 1], "Fe3Ga", axis_name="2 theta", axis_unit="degrees").values.shape
    (1, 3)
    """

    default_window: ClassVar[tuple[float, float] | None] = None
    default_points: ClassVar[int | None] = None
    """The grid that a model gets unless it is given one; None to follow the training spectra's own."""
    channel = ""  # Only a DOS has one.
    _AXIS_PLURAL = "axis values"

    def __init__(
        self,
        axis: Any,
        values: Any,
        system: Any,
        miller: Any = None,
        site_values: Any = None,
        *,
        axis_name: str = "x",
        axis_unit: str = "",
        value_name: str = "intensity",
        value_unit: str = "",
        label: str = "",
        settings: Mapping[str, Any] | None = None,
        sources: Sequence[Mapping[str, str]] = (),
        notes: Sequence[str] = (),
        binned: bool = False,
        broadening: float = 0.0,
        std: Any = None,
        prediction: Mapping[str, Any] | None = None,
        selection: Selection | None = None,
    ) -> None:
        self.material = System.of(system, miller)
        if isinstance(system, str):
            self.system = system
        self.axis = finite_array(axis, self._AXIS_PLURAL, self.material)
        _check_axis(self.axis, self._AXIS_PLURAL, self.material)
        self.values = np.atleast_2d(finite_array(values, "values", self.material))
        _check_rows(self.values, len(self.axis), self.material)
        self.site_values = None if site_values is None else finite_array(site_values, "site values", self.material)
        if self.site_values is not None:
            self.site_values = self.site_values[:, None] if self.site_values.ndim == 2 else self.site_values
            check_sites(self.site_values, self.values, self.material)
        self.std = None if std is None else np.atleast_2d(finite_array(std, "standard deviations", self.material))
        self.axis_name, self.axis_unit, self.value_name, self.value_unit = axis_name, axis_unit, value_name, value_unit
        self.label, self.binned, self.broadening = label, binned, float(broadening)
        self.settings = dict(settings or {})
        self.sources = [dict(s) for s in sources]
        self.notes = list(notes)
        self.prediction = None if prediction is None else dict(prediction)
        self.selection = selection or Selection()
        self.channels: dict[str, np.ndarray] = {}
        self.site_centre_std: np.ndarray | None = None

    @cached_property
    def system(self) -> Any:
        """The pymatgen Structure, or the formula if there is none."""
        cell = self.material.cell
        return cell.to_structure() if cell else format_formula(self.material.amounts, decimals=10)

    @property
    def all_channels(self) -> dict[str, np.ndarray]:
        """Its own channel and any others, each (atoms or 1, rows, points): by atom where that is known."""
        return {self.channel: self.values[None] if self.site_values is None else self.site_values, **self.channels}

    @property
    def miller(self) -> Miller | None:
        """The surface's Miller indices."""
        return self.material.miller

    @property
    def name(self) -> str:
        """The label, or else the system."""
        return self.label or str(self.material)

    @property
    def span(self) -> tuple[float, float]:
        """The ends of the axis, or of its outer bins."""
        knots = edges_of(self.axis) if self.binned else self.axis
        return float(knots[0]), float(knots[-1])

    @property
    def quantity(self) -> dict[str, str]:
        """What the curve shows, as keyword arguments of the constructor; only equal quantities can be compared."""
        return {name: getattr(self, name) for name in ("axis_name", "axis_unit", "value_name", "value_unit")}

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of the axis and the values, which is equal for copies of one curve."""
        return hashlib.sha256(self.axis.tobytes() + (self.values + 0.0).tobytes()).hexdigest()[:16]

    @property
    def row_names(self) -> list[str]:
        """What each row of ``values`` is called in a table."""
        rows = len(self.values)
        return [self.value_name] if rows == 1 else [f"{self.value_name} {row + 1}" for row in range(rows)]

    def descriptors(self, limits: tuple[float, float] | None = None) -> dict[str, float]:
        """The figures that sum the curve up, by name. Only a DOS has any."""
        if limits:
            raise InputError(f"limits = {limits} are those of a band centre, which only a DOS has: leave them out.")
        return {}

    def replace(self, **changes: Any) -> Self:
        """A copy with other attributes, which are not checked again."""
        other = copy.copy(self)
        vars(other).pop("fingerprint", None)
        if "material" in changes:
            vars(other).pop("system", None)
        vars(other).update(changes)
        return other

    def select(self, element: str | None = None, sites: str | Sequence[int] = "all") -> Self:
        """The mean curve of some atoms: those of ``element`` among ``sites``, which is all, surface or their indices.

        The result has no error bar; for one, give the same options to ``predict``.
        """
        selection = Selection.of(element, sites)
        selection.check(self.material)
        takes_all = selection.sites == "all" and (not element or len(self.material.fractions) == 1)
        if takes_all or selection == self.selection:
            return self
        if self.site_values is None or not self.material.cell:
            raise InputError(
                f"{self.name} has no site spectra with a structure, so these atoms cannot be told apart: "
                "give a run with both, or use the whole cell."
            )
        no_error_bars = {"band_centre_std": None, "expected_error": None}
        atoms, count = selection.atoms(self.material), len(self.site_values)
        return self.replace(
            values=self.site_values[atoms].mean(axis=0),
            site_values=None,
            channels={
                name: rows[atoms].mean(axis=0)[None] for name, rows in self.channels.items() if len(rows) == count
            },
            site_centre_std=None,
            std=None,
            selection=selection,
            notes=[*self.notes, *selection.notes],
            prediction=self.prediction and self.prediction | selection.as_dict() | no_error_bars,
        )

    def on_grid(self, edges: np.ndarray, broadening: float = 0.0, sites: bool = True) -> Self:
        """The means over the equal bins between ``edges``.

        :param broadening: the Gaussian's standard deviation in all; what was already applied is not applied again.
        :param sites: whether to keep the site spectra.
        """
        self.check_grid(edges, broadening)
        further = max(broadening**2 - self.broadening**2, 0) ** 0.5  # the widths of Gaussians add in quadrature
        centres, site_values = centres_of(edges), self.site_values if sites else None
        channels = {name: rows if sites else rows.mean(axis=0)[None] for name, rows in self.channels.items()}
        if self.binned and further < 1e-6 and centres.shape == self.axis.shape and np.allclose(centres, self.axis):
            return self.replace(axis=centres, site_values=site_values, channels=channels)

        def binned(rows: np.ndarray) -> np.ndarray:
            return np.maximum(self._means(rows, edges, further), 0)

        return self.replace(
            axis=centres,
            values=binned(self.values),
            site_values=None if site_values is None else binned(site_values),
            std=None if self.std is None else binned(self.std),
            channels={name: binned(rows) for name, rows in channels.items()},
            binned=True,
            broadening=float(broadening),
        )

    def _means(self, rows: np.ndarray, edges: np.ndarray, broadening: float) -> np.ndarray:
        means = bin_means(self.axis, rows, edges, broadening, self.binned)
        if not broadening:
            return means
        # A curve that ends with the window would fade there, so weigh by the part of the Gaussian that met data.
        reach = min(self.span[0], edges[0]), max(self.span[1], edges[-1])
        return means / bin_means(np.array(reach), np.ones(2), edges, broadening)

    def check_grid(self, edges: np.ndarray, broadening: float) -> None:
        """Refuse a grid on which the curve would be cut off, and less broadening than the curve has."""
        if broadening < self.broadening - 1e-9:
            raise InputError(
                f"{self.name} is already broadened by {self.broadening:g}, more than the {broadening:g} asked for: "
                "ask for at least that much, or give the curve as it was computed."
            )
        (low, high), slack = self.span, min(edges[1] - edges[0], self.axis[1] - self.axis[0]) * 0.51
        window = f"the window {edges[0]:g} to {edges[-1]:g} {self.axis_unit}".rstrip()
        if low >= edges[-1] or high <= edges[0]:
            raise InputError(f"{self.name} spans {low:g} to {high:g}, outside {window}: check its zero and unit.")
        for end, place, is_short in (0, low, low > edges[0] + slack), (-1, high, high < edges[-1] - slack):
            if is_short and self.values[:, end].max() > DECAYED * self.values.max():
                raise InputError(
                    f"{self.name} stops at {place:.4g}, before its curve has decayed and inside {window}: "
                    "narrow the window, or give the curve over a wider range."
                )

    @property
    def details(self) -> dict[str, Any]:
        """The label, settings, notes and so on, as JSON. :func:`stored_details` reads them back."""
        return {name: getattr(self, name) for name in _DETAILS} | {"selection": self.selection.as_dict()}

    @property
    def kind(self) -> str:
        """The ``dospl_kind`` that it is stored as."""
        return "spectrum" if self.prediction is None else "prediction"

    def to_record(self) -> Record:
        """The arrays and attributes that are stored."""
        arrays = {"axis": self.axis, "values": self.values, "site_values": self.site_values, "std": self.std}
        arrays |= {f"channel_{name}": rows for name, rows in self.channels.items()}
        arrays["site_centre_std"] = self.site_centre_std
        attributes = {"quantity": self.quantity, "fingerprint": self.fingerprint, **self.details}
        return Record(
            self.kind,
            attributes | self.material.attributes,
            {name: array for name, array in arrays.items() if array is not None}
            | systems_to_record([self.material]).arrays,
        )

    def __repr__(self) -> str:
        origin = "" if self.prediction is None else "predicted, "
        low, high = self.span
        axis = f"{len(self.axis)} points from {low:.4g} to {high:.4g} {self.axis_unit}".rstrip()
        return f"<{type(self).__name__} of {self.material}: {origin}{axis}>"


def stored_details(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A spectrum's keyword arguments, from its stored :attr:`~Spectrum.details`."""
    return {name: attributes[name] for name in _DETAILS} | {"selection": Selection.stored_in(attributes)}


def finite_array(values: Any, name: str, system: System) -> np.ndarray:
    """A read-only copy as floats. ``name`` and ``system`` say in a refusal what was wrong."""
    try:
        array = np.array(values, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} of {system} are not an array of numbers: give rows of equal length.") from error
    if not np.isfinite(array).all():
        where = [int(index) for index in np.argwhere(~np.isfinite(np.atleast_1d(array)))[0]]
        raise InputError(f"The {name} of {system} hold NaN or infinity at index {where}: correct or remove that point.")
    array.flags.writeable = False
    return array


def _check_axis(axis: np.ndarray, name: str, system: System) -> None:
    """Refuse an axis that is not one row of increasing numbers."""
    if axis.ndim != 1 or not 2 <= len(axis) <= MAX_POINTS:
        raise InputError(f"The {name} of {system} have shape {axis.shape}: give one row of 2 to {MAX_POINTS:,} points.")
    if not (rising := axis[1:] > axis[:-1]).all():
        index = int(rising.argmin())
        raise InputError(
            f"The {name} of {system} are not in increasing order ({axis[index + 1]:g} follows {axis[index]:g}): "
            "sort them with their values, and remove repeats."
        )


def _check_rows(values: np.ndarray, points: int, system: System) -> None:
    """Refuse rows that are not as long as the axis, or that are negated, as spin down often is in plots."""
    if values.ndim != 2 or values.shape[1] != points or not len(values):
        raise InputError(
            f"The values of {system} have shape {values.shape}: give rows of {points} points, as the axis."
        )
    if (negated := -values.min(axis=1) > np.maximum(2 * values.max(axis=1), 1e-3 * abs(values).max())).any():
        raise InputError(f"Row {negated.argmax()} of the values of {system} is negative: give it with positive sign.")


def check_sites(site_values: np.ndarray, values: np.ndarray, system: System) -> None:
    """Refuse site spectra unless there is one for each atom, and their mean is the cell's spectrum."""
    atoms = len(system.cell) if system.cell else max(len(np.atleast_1d(site_values)), 1)
    if site_values.shape != (atoms, *values.shape):
        raise InputError(
            f"The site values of {system} have shape {site_values.shape}: give {(atoms, *values.shape)}, "
            "one spectrum per atom."
        )
    if (gap := abs(site_values.mean(axis=0) - values).max()) > _SITE_TOLERANCE * abs(values).max():
        raise InputError(
            f"The mean of the site values of {system} differs from its values by up to {gap:.3g}: give both per atom."
        )
