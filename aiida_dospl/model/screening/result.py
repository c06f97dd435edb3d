"""What a user asks of a screen, and the ranked candidates that it gives."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from aiida_dospl.core.curves import UNITS, slices
from aiida_dospl.errors import InputError
from aiida_dospl.model.settings import Names, PredictOptions
from aiida_dospl.output import Result
from aiida_dospl.record import Record
from aiida_dospl.structures.composition import element_symbol, format_formula, parse_fractions
from aiida_dospl.structures.lattices import Miller, format_miller, miller_numbers, parse_miller
from aiida_dospl.structures.system import System, systems_from_record, systems_to_record

FIGURES = (*UNITS, "sigma")
EXTREMES = ("highest", "lowest")
_ARRAYS = ("fractions", "extrapolated", "system_index", "names", "next_rows", "training_fractions")
_ATTRIBUTES = ("elements", "target", "reference", "reached", "notes")
_TABLE_BLOCK = 10_000


def _figure(value: Any) -> str:
    name = str(value).strip().lower().replace("-", "_").replace(" ", "_").replace("center", "centre")
    if name not in FIGURES:
        raise ValueError(f"choose from {', '.join(FIGURES)}")
    return name


def _target(value: Any) -> float | str:
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        return text if text in EXTREMES else float(text)
    except ValueError:
        raise ValueError("give a number, or highest or lowest") from None


def _each_index(value: Any) -> list[Any]:
    """Each Miller index as it was typed, from one or several: ``"111,100"`` is two, and ``(1, 1, 1)`` is one."""
    indices: list[Any] = []
    given = value if isinstance(value, list | tuple) else [value]
    one = len(given) in (3, 4) and all(isinstance(part, int) and abs(part) < 10 for part in given)
    for each in [given] if one else given:
        pieces = each.replace(",", " ").split() if isinstance(each, str) else []
        indices += pieces if pieces and all(sum(map(str.isdigit, piece)) > 2 for piece in pieces) else [each]
    return indices


def _surfaces(value: Any) -> list[Miller]:
    return sorted(set(map(parse_miller, _each_index(value))))


def _fractions(value: Any) -> Any:
    return parse_fractions(value) if isinstance(value, Mapping) else value


Fractions = Annotated[dict[str, float], BeforeValidator(_fractions)]


class ScreenOptions(PredictOptions):
    """The options of :func:`aiida_dospl.screen`: these, and those of :meth:`aiida_dospl.Model.predict`."""

    by: Annotated[str, BeforeValidator(_figure)] | None = None
    """A descriptor, or ``sigma``. By default sigma if there is a reference, and otherwise the band centre."""
    target: Annotated[float | str, BeforeValidator(_target)] | None = None
    """The descriptor's value to come near, or ``highest`` or ``lowest``; by default the reference's own value."""
    tolerance: Annotated[float, Field(ge=0)] = 0.02
    """How near, in the descriptor's unit, counts as reaching the target."""
    elements: Annotated[tuple[str, ...], Names, AfterValidator(lambda names: tuple(map(element_symbol, names)))] = ()
    """The elements of the grid; those of the training runs by default. The pretrained model needs them."""
    at_least: Fractions = Field(default_factory=dict)
    """The lowest atomic fraction of any elements, as ``{"Ni": 0.2}``."""
    at_most: Fractions = Field(default_factory=dict)
    """The highest atomic fraction of any elements."""
    step: Annotated[float, Field(ge=1e-9, le=1)] | None = None
    """Of the grid, in atomic fraction: 0.01, or as much coarser as keeps it to 20,000 compositions."""
    millers: Annotated[tuple[Miller, ...], BeforeValidator(_surfaces), Field(max_length=1000)] = ()
    """Several surfaces, on each of which every composition is a candidate."""
    checks: Annotated[int, Field(ge=0, le=100)] = 3
    """How many candidates to propose for DFT."""
    waive: Annotated[tuple[str, ...], Names] = ()
    """DFT settings in which the reference may differ from the training runs."""

    @model_validator(mode="before")
    @classmethod
    def _hexagonal_surfaces(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Four Miller indices mean hcp, which then holds for all of the surfaces."""
        sizes = {len(miller_numbers(index)) for index in _each_index(values.get("millers", ()))}
        if values.get("lattice") or 4 not in sizes:
            return values
        if 3 in sizes:
            raise InputError("Four Miller indices mean hcp, and three a cubic lattice: give one kind, or --lattice.")
        return values | {"lattice": "hcp"}

    @property
    def surfaces(self) -> list[Miller | None]:
        """``miller`` and ``millers`` together; None stands for whatever the model assumes."""
        return [*sorted({*self.millers, *filter(None, [self.miller])})] or [None]

    def for_predict(self, miller: Miller | None) -> dict[str, Any]:
        """The options of a prediction on one surface."""
        return {name: getattr(self, name) for name in PredictOptions.model_fields} | {"miller": miller}


def check_rank(rank: int, count: int) -> None:
    """Refuse a rank that none of ``count`` candidates has."""
    if not 1 <= rank <= count:
        raise InputError(f"There is no rank {rank}: give 1 to {count:,}.")


@dataclass(frozen=True, eq=False)
class Screen(Result):
    """What :func:`aiida_dospl.screen` returns. Its rows are sorted, so row 0 is rank 1; it holds no curves.

    ``fractions`` is (n, elements), and each of ``figures`` is (n,). A row has one of ``systems``, by its entry in
    ``system_index``: its structure, or on a grid all but its composition. A grid has no ``names``. ``next_rows`` are
    those that DFT should check. ``reached`` says whether a row is within the tolerance of ``target``, or resembles the
    reference; it is None for an extreme.
    """

    elements: list[str]
    fractions: np.ndarray
    figures: dict[str, np.ndarray]
    extrapolated: np.ndarray
    systems: Sequence[System]
    system_index: np.ndarray
    names: np.ndarray
    next_rows: np.ndarray
    training_fractions: np.ndarray
    options: ScreenOptions
    target: float | None
    reference: str | None
    reached: bool | None
    notes: list[str]

    def __len__(self) -> int:
        return len(self.fractions)

    @property
    def by(self) -> str:
        """The name of the ranked figure."""
        return str(self.options.by)

    @property
    def unit(self) -> str:
        """The unit of the ranked figure."""
        return UNITS.get(self.by, "")

    @property
    def values(self) -> np.ndarray:
        """The ranked figure, (n,)."""
        return self.figures[self.by]

    @property
    def errors(self) -> np.ndarray | None:
        """Its standard deviation, (n,); the paper's method has none."""
        return self.figures.get(f"{self.by}_std")

    @property
    def goal(self) -> str:
        """Such as ``band centre nearest -2 eV``."""
        name = self.by.replace("at_fermi", "DOS at the Fermi level").replace("_", " ")
        if self.by == "sigma":
            return f"likeness (sigma) to {self.reference}"
        if self.target is None:
            return f"{self.options.target} {name}"
        goal = f"{name} nearest {self.target:.4g} {self.unit}".rstrip()
        return goal if self.options.target is not None else f"{goal}, that of {self.reference}"

    @property
    def is_grid(self) -> bool:
        """Whether the candidates are a grid of compositions, and not a list."""
        return not len(self.names)

    @cached_property
    def varied(self) -> list[str]:
        """The elements that some candidate holds."""
        return [element for element, column in zip(self.elements, self.fractions.T, strict=True) if column.any()]

    @cached_property
    def _surfaces(self) -> list[str]:
        return [format_miller(system.miller) if system.miller else "" for system in self.systems]

    @cached_property
    def cases(self) -> list[str]:
        """A grid's surfaces, such as ``(111)``; bulk cells, and a list of candidates, have the one case ``""``."""
        return sorted(set(self._surfaces)) if self.is_grid else [""]

    @cached_property
    def case_index(self) -> np.ndarray:
        """Each row's entry in :attr:`cases`."""
        return np.array([self.cases.index(name) if self.is_grid else 0 for name in self._surfaces])[self.system_index]

    def system(self, row: int) -> System:
        """A candidate, which ``model.predict(found.system(row), **found.predict_options(row))`` predicts again."""
        check_rank(row + 1, len(self))
        return self.systems[self.system_index[row]].at(self.elements, self.fractions[row])

    def predict_options(self, row: int) -> dict[str, Any]:
        """The options under which a candidate was predicted."""
        return self.options.for_predict(self.system(row).miller)

    def name(self, row: int) -> str:
        """A listed candidate's own name, or else its formula and surface."""
        return str(self.system(row)) if self.is_grid else str(self.names[row])

    def row(self, row: int) -> dict[str, Any]:
        """One candidate as JSON; ``value`` and ``error`` are those of the ranked figure."""
        figures = {name: float(column[row]) for name, column in self.figures.items()}
        known = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        system = self.system(row).attributes
        return {
            "rank": row + 1,
            "name": self.name(row),
            **{name: system[name] for name in ("formula", "fractions", "shape", "miller", "facet", "lattice")},
            "value": known[self.by],
            "error": known.get(f"{self.by}_std"),
            "extrapolated": bool(self.extrapolated[row]),
            **known,
        }

    def best(self, count: int = 10) -> list[dict[str, Any]]:
        """The first rows, as JSON."""
        return [self.row(row) for row in range(min(count, len(self)))]

    def to_check(self) -> list[dict[str, Any]]:
        """The rows that DFT should check next, as JSON."""
        return [self.row(row) for row in self.next_rows.tolist()]

    def table(self) -> Iterator[Sequence[Any]]:
        """A header, and then every row."""
        ranked = sorted(self.figures, key=lambda name: (not name.startswith(self.by), name))
        check = "check_with_dft" if "band_centre" in self.figures else "check_next"
        yield ["rank", "name", "miller", "lattice", *self.elements, *ranked, "extrapolated", check]
        checked = set(self.next_rows.tolist())
        lattices = [system.lattice or "" for system in self.systems]
        millers = ["({} {} {})".format(*system.miller) if system.miller else "" for system in self.systems]
        for rows in slices(len(self), _TABLE_BLOCK):
            numbers = np.column_stack([self.fractions[rows], *(self.figures[name][rows] for name in ranked)]).tolist()
            flags = zip(numbers, self.system_index[rows].tolist(), self.extrapolated[rows].tolist(), strict=True)
            for row, (values, index, beyond) in enumerate(flags, rows.start):
                formula = format_formula(dict(zip(self.elements, values, strict=False)))
                name = formula + self._surfaces[index] if self.is_grid else str(self.names[row])
                yield [row + 1, name, millers[index], lattices[index], *values, int(beyond), int(row in checked)]

    def to_record(self) -> Record:
        """The arrays and attributes that are stored."""
        systems = systems_to_record(self.systems)
        attributes = {name: getattr(self, name) for name in (*_ATTRIBUTES, "by", "unit", "goal")}
        attributes |= {"count": len(self), "options": self.options.as_dict()}
        attributes |= {"best": self.best(), "next": self.to_check()}
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return Record("screen", attributes | systems.attributes, arrays | self.figures | systems.arrays)

    @classmethod
    def from_record(cls, record: Record) -> "Screen":
        """The inverse of :meth:`to_record`."""
        stored: dict[str, Any] = record.attributes | record.arrays
        names = [name + suffix for name in FIGURES for suffix in ("", "_std")]
        return cls(
            figures={name: stored[name] for name in names if name in stored},
            systems=systems_from_record(record),
            options=ScreenOptions.of(stored["options"]),
            **{name: stored[name] for name in (*_ARRAYS, *_ATTRIBUTES)},
        )

    def __repr__(self) -> str:
        return f"<Screen of {len(self):,} candidates for the {self.goal}; the best is {self.name(0)}>"
