"""Compositions: elements and formulas as users type them, and the regions that limits or runs span."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil, comb, floor
from typing import Any

import numpy as np
import scipy
from ase.data import atomic_numbers, chemical_symbols
from ase.units import mol

from aiida_dospl.errors import InputError

MAX_FORMULA_LENGTH = 200
NON_METALS = {"H", "He", "B", "C", "N", "O", "F", "Ne", "P", "S", "Cl", "Ar", "As", "Se", "Br", "Kr", "I", "Xe", "Rn"}
_LETTERS = re.compile(r"(?!(?<=\d)[eE][-+]?\d)[A-Za-z]+")  # a run of letters, but not the e of 1e-3
_STABLE = set(chemical_symbols[1:84])  # up to bismuth: nobody means polonium by PO4
_NO_FORMULAS = {
    "@": "is a core-shell particle, which a formula cannot describe: give its structure",
    r"\(-?\d[-\d ]{2,}\)$|^\S*[a-zA-Z] [0-3]{3}$": "ends in a Miller index: give that apart (--miller, miller=)",
    r"^[A-Z][a-z]?(-[\d.]+[A-Z][a-z]?)+$": "is in per cent by weight: give amounts of atoms, as in Ti86Al10V4",
}
_ROUNDING = 1e-9
TOLERANCE = 1e-3
"""How far outside, in atomic fraction, still counts as inside: 0.333 is a third."""


def element_symbol(text: str, labelled: bool = False) -> str:
    """``Fe`` from ``fe`` or ``FE``; if it may be ``labelled``, as DFT codes' species are, from ``Fe1`` or ``Fe_pv``."""
    name = str(text).strip()
    symbol = (re.split("[^A-Za-z]", name)[0] if labelled else name).capitalize()
    if not atomic_numbers.get(symbol):
        raise InputError(f"{name[:20]!r} is not an element: give its symbol, such as Pt.")
    return symbol


def periodic_table(element: str) -> Any:
    """pymatgen's entry for an element. It is imported late, as few commands need it."""
    from pymatgen.core import Element

    return Element(element)


def measured_volume(element: str) -> float | None:
    """A^3 per atom of the pure element, if that is known."""
    return (molar := periodic_table(element).molar_volume) and float(molar) * 1e24 / mol


def parse_formula(text: str) -> dict[str, float]:
    """The amount of each element in a formula such as ``Cu0.375Ni0.625``, in alphabetical order.

    An alloy may be typed in any letter case, unless that spells something else too, as ``CO`` does.

    >>> parse_formula("CU3NI")
    {'Cu': 3.0, 'Ni': 1.0}
    """
    from pymatgen.core import Composition

    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"{text[:20]!r}... is over {MAX_FORMULA_LENGTH} characters: give a formula such as Cu3Ni.")
    cure = "write element symbols with their capitals, each followed by a positive amount, as in Cu0.375Ni0.625"
    plain = unicodedata.normalize("NFKC", text).strip()  # subscripts become digits
    for pattern, cause in _NO_FORMULAS.items():
        if re.search(pattern, plain):
            raise InputError(f"{text!r} {cause}.")
    formula = _with_capitals(re.sub(r"(?<=\d),(?=\d)", ".", plain))
    try:
        amounts = dict(sorted(Composition(formula).get_el_amt_dict().items()))
    except (ValueError, OverflowError) as error:
        raise InputError(f"{text!r} is not a formula: {cure}.") from error
    if unknown := [symbol for symbol in _symbols(formula) if not atomic_numbers.get(symbol)]:
        raise InputError(f"{text!r} has the unknown element {unknown[0]}: {cure}.")
    if not 0 < sum(amounts.values()) < math.inf:
        raise InputError(f"{text!r} names no atoms: {cure}.")
    return amounts


def format_formula(amounts: Mapping[str, float], decimals: int = 4) -> str:
    """A formula with rounded amounts. An amount of one is not written, and one that would round to zero is kept."""

    def digits(amount: float) -> str:
        text = f"{amount:.{decimals}f}".rstrip("0").rstrip(".")
        if text == "0":
            return f"{amount:.12f}".rstrip("0")
        return "" if text == "1" else text

    return "".join(f"{element}{digits(amount)}" for element, amount in amounts.items() if amount > 0)


def _symbols(formula: str) -> list[str]:
    """The symbols as typed, each starting at a capital."""
    return re.findall("[A-Z][a-z]*|[a-z]+", " ".join(_LETTERS.findall(formula)))


def _count_non_metals(formula: str) -> int:
    return sum(symbol in NON_METALS or symbol not in _STABLE for symbol in _symbols(formula))


def _with_capitals(formula: str) -> str:
    """The formula as typed, unless its letters also spell one with fewer non-metals, as ``cu3ni`` spells Cu3Ni."""
    typed = _symbols(formula)
    is_valid = all(map(atomic_numbers.get, typed))
    if is_valid and not _count_non_metals(formula):
        return formula
    spellings = {word: _spellings(word) for word in _LETTERS.findall(formula)}
    if not all(spellings.values()):
        return formula
    best = _LETTERS.sub(lambda word: spellings[word[0]][0], formula)
    other = _LETTERS.sub(lambda word: spellings[word[0]][-1], formula)
    if is_valid and _count_non_metals(formula) <= _count_non_metals(best):
        return formula
    if not is_valid and _count_non_metals(best) and formula.isalpha() and len(formula) > 4:
        return formula  # a name such as brass, which only happens to spell BrAsS
    may_be_meant = is_valid and {"U", "I"}.isdisjoint(typed)  # CU is no uranium carbide, and NI no nitrogen iodide
    if best == other and not may_be_meant and not _count_non_metals(best):
        return best
    literal = re.sub("(?<=[A-Za-z])(?=[A-Z])", "1", formula)  # C1O for CO
    choices = " or ".join(dict.fromkeys([best, other, literal] if is_valid else [best, other]))
    raise InputError(f"The letter case of {formula!r} leaves its elements in doubt: write {choices}.")


def _spellings(word: str) -> list[str]:
    """The one or two ways of cutting letters into symbols that have the fewest non-metals."""
    found: list[list[str]] = [[""]]  # the best ways for the first 0, 1, 2, ... letters
    for end in range(1, len(word) + 1):
        last = {start: word[start:end].capitalize() for start in range(max(end - 2, 0), end)}
        ways = [way + symbol for start, symbol in last.items() if symbol in _STABLE for way in found[start]]
        fewest = min(map(_count_non_metals, ways), default=0)
        found.append([way for way in ways if _count_non_metals(way) == fewest][:2])
    return found[-1]


def parse_fractions(shares: Mapping[str, Any]) -> dict[str, float]:
    """Atomic fractions by element, from numbers or from text such as ``0.4`` or ``40%``."""
    fractions = {}
    for element, share in shares.items():
        text = str(share).strip()
        try:
            fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            fraction = -1
        if not 0 <= fraction <= 1:
            raise InputError(f"{element}={text} is no atomic fraction: give 0 to 1, as in Pt=0.4, or Pt=40%.")
        fractions[element_symbol(element)] = fraction
    return dict(sorted(fractions.items()))


def same_fractions(one: Mapping[str, float], other: Mapping[str, float]) -> bool:
    """Whether both are one composition, if either may be rounded to two decimals, as CuNi2 is in Cu0.33Ni0.67."""
    return one.keys() == other.keys() and all(abs(one[element] - other[element]) < 0.006 for element in one)


def fraction_limits(
    at_least: Mapping[str, Any], at_most: Mapping[str, Any]
) -> tuple[dict[str, float], dict[str, float]]:
    """The lower and upper limits as fractions by element. Limits that cross are refused."""
    lower, upper = parse_fractions(at_least), parse_fractions(at_most)
    for element, low in lower.items():
        if low > upper.get(element, 1):
            raise InputError(f"{element} cannot be at least {low:g} and at most {upper[element]:g}: swap the limits.")
    return lower, upper


@dataclass(frozen=True, eq=False)
class Limits:
    """The lowest and highest atomic fraction of each element; both are (elements,)."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, elements: Sequence[str], at_least: Mapping[str, Any], at_most: Mapping[str, Any]) -> "Limits":
        """From limits as users give them. They are refused if no composition of ``elements`` meets them."""
        lower, upper = fraction_limits(at_least, at_most)
        if unknown := sorted({*lower, *upper} - set(elements)):
            raise InputError(f"There is a limit on {unknown[0]}: give limits on {', '.join(elements)} only.")
        limits = cls(np.array([lower.get(e, 0.0) for e in elements]), np.array([upper.get(e, 1.0) for e in elements]))
        if not limits.lower.sum() - _ROUNDING <= 1 <= limits.upper.sum() + _ROUNDING:
            raise InputError(
                f"Within the limits, the fractions sum to between {limits.lower.sum():g} and {limits.upper.sum():g}, "
                "never to 1: loosen them."
            )
        return limits

    def contain(self, fractions: np.ndarray) -> np.ndarray:
        """Which of ``fractions``, (..., elements), lie within."""
        return ((fractions >= self.lower - _ROUNDING) & (fractions <= self.upper + _ROUNDING)).all(axis=-1)

    def _ranges(self, steps: int) -> list[tuple[int, int]]:
        """The fewest and the most of ``steps`` atoms that each element may have."""
        pairs = zip(self.lower * steps, self.upper * steps, strict=True)
        return [(ceil(low - 1e-6), floor(high + 1e-6)) for low, high in pairs]

    def count(self, steps: int) -> int:
        """How many rows :meth:`grid` would have, without making them.

        n spare atoms can be shared among k elements in comb(n + k - 1, n) ways. By inclusion and exclusion, the ways
        that exceed one upper limit are subtracted, those that exceed two are added again, and so on.
        """
        ranges = self._ranges(steps)
        signs = Counter({steps - sum(low for low, _ in ranges): 1})
        for low, high in ranges:
            signs.subtract({left - (high - low + 1): sign for left, sign in signs.items() if left > high - low})
        return sum(sign * comb(left + len(ranges) - 1, left) for left, sign in signs.items() if left >= 0)

    def grid(self, steps: int) -> np.ndarray:
        """Every composition in multiples of ``1 / steps``, (n, elements).

        It grows by one element at a time: each row is repeated for every count that the later elements can complete.
        """
        ranges, counts = self._ranges(steps), np.zeros((1, 0), dtype=np.int64)
        for index, (low, high) in enumerate(ranges):
            left, later = steps - counts.sum(axis=1), ranges[index + 1 :]
            first = np.maximum(low, left - sum(most for _, most in later))
            choices = np.maximum(np.minimum(high, left - sum(least for least, _ in later)) - first + 1, 0)
            added = np.arange(choices.sum()) + np.repeat(first + choices - choices.cumsum(), choices)
            counts = np.column_stack([np.repeat(counts, choices, axis=0), added])
        return counts / steps

    def nearest_counts(self, fractions: np.ndarray, atoms: int) -> np.ndarray:
        """The atoms of each element in a cell that is nearest to ``fractions``, within the limits if any cell is."""
        exact = (fractions * atoms).round(6)
        cells = np.array([cell for cell in product(*({floor(x), ceil(x)} for x in exact)) if sum(cell) == atoms])
        return cells[np.lexsort((((cells - exact) ** 2).sum(axis=1).round(9), ~self.contain(cells / atoms)))[0]]


class Hull:
    """The convex hull of n compositions, ``points`` (n, elements): all that can be mixed from them."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.origin = points, points.mean(axis=0)
        _, spreads, axes = np.linalg.svd(points - self.origin, full_matrices=False)
        self.axes = axes[spreads > 1e-6]
        self.dimensions = len(self.axes)

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """The coordinates, (m, dimensions), of ``points`` within the line, plane or space that the hull spans."""
        return (points - self.origin) @ self.axes.T

    @cached_property
    def _is_whole_simplex(self) -> bool:
        """Whether every element that occurs is also there pure, so that the hull holds all their alloys."""
        peaks = self.points.max(axis=0)
        return bool(np.all((peaks == 0) | (peaks > 1 - 1e-9)))

    @cached_property
    def _qhull(self) -> Any:
        return scipy.spatial.ConvexHull(self.coordinates(self.points))

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Which of ``points`` (m, k) lie inside."""
        inner = self.coordinates(points)
        inside = abs(points - self.origin - inner @ self.axes).max(axis=1) <= TOLERANCE
        if self._is_whole_simplex or not self.dimensions:
            return inside
        if self.dimensions == 1:
            inner_points = self.coordinates(self.points)
            return (
                inside
                & (inner[:, 0] >= inner_points.min() - TOLERANCE)
                & (inner[:, 0] <= inner_points.max() + TOLERANCE)
            )
        for face in self._qhull.equations:
            inside &= inner @ face[:-1] + face[-1] <= TOLERANCE
        return inside

    @property
    def corners(self) -> np.ndarray:
        """Which of its own points, (n,), cannot be mixed from other compositions: the end members."""
        if self._is_whole_simplex:
            return self.points.max(axis=1) > 1 - 1e-9
        inner = self.coordinates(self.points)
        ends = self._qhull.vertices if self.dimensions > 1 else [*inner.argmin(axis=0), *inner.argmax(axis=0), 0][:2]
        return (abs(self.points[:, None] - self.points[ends]).max(axis=2) < 1e-6).any(axis=1)
