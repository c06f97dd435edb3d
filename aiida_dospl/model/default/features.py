"""What the band model knows of a site: its metal's textbook parameters, and the features that correct them.

Each parameter is linear in the features. A feature is known by its name, such as ``Cu*compression``, so a model can
take on elements that its prior lacks.
"""

from collections.abc import Mapping
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import scipy

from aiida_dospl.core.hyperparameters import Hyperparameters
from aiida_dospl.core.lmto.hamiltonian import CENTRES, D_WIDTH, EXCHANGE, PARAMETERS, Crystal
from aiida_dospl.model.volume import own_radius
from aiida_dospl.structures.bonds import FULL_WEIGHT
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import periodic_table

_Named = dict[str, np.ndarray]
_NEIGHBOURS_SHARE = 0.75  # of the volume that a site's surroundings would take unstrained; the rest is its own
_LEAST_SPREAD = 0.01  # of the bond length; it rounds off the kink that a spread has at zero
_PRODUCTS = [
    *[(name, name) for name in ("compression", "local_compression", "undercoordination")],
    *[(f"{trait}_contrast",) * 2 for trait in ("valence", "electronegativity")],
    ("compression", "local_compression"),
    *[("undercoordination", name) for name in ("compression", "valence_contrast", "electronegativity_contrast")],
    ("undercoordination", "size_contrast"),
]
_BY_ELEMENT = (
    "compression",
    "undercoordination",
    "valence_contrast",
    "electronegativity_contrast",
    "sp_contrast",
    "size_contrast",
)


class Metal(NamedTuple):
    """An element's group and row, its electronegativity on Pauling's scale, and its Wigner-Seitz radius in A."""

    group: int
    row: int
    electronegativity: float
    radius: float

    @classmethod
    def named(cls, symbol: str, hyper: Hyperparameters) -> "Metal":
        """From pymatgen's periodic table."""
        element = periodic_table(symbol)
        return cls(element.group, element.row, float(element.X), own_radius(symbol, hyper.volumes))

    @property
    def has_d_band(self) -> bool:
        """False for Al, Mg or Sn, whose nearest d levels lie far above the Fermi level."""
        return self.row > 3 and self.group <= 12

    @property
    def valence(self) -> int:
        """The electrons outside the core. From gallium on, the full d shell belongs to the core."""
        return self.group if self.group <= 12 else self.group - 10

    def traits(self, hyper: Hyperparameters) -> dict[str, float]:
        """Numbers of order one, by which like elements share what is learned."""
        group = min(self.group, 12) if self.row > 3 else 12
        plain = {"valence": group, "row": self.row, "electronegativity": self.electronegativity}
        plain |= {"sp": not self.has_d_band, "size": np.log(self.radius), "band_edge": (group - 7) ** 2}
        return {name: (plain[name] - zero) / unit for name, (zero, unit) in hyper.trait_units.items()}

    def textbook(self, hyper: Hyperparameters) -> dict[str, float]:
        """Its entries in the textbook tables, at its own radius."""
        if not self.has_d_band:
            return hyper.textbook_sp | {"d_electrons": np.nan}
        by_group = {name: np.interp(self.group, hyper.textbook["group"], row) for name, row in hyper.textbook.items()}
        by_row = {name: row[min(self.row, 6) - 4] for name, row in hyper.textbook_rows.items()}
        return by_group | by_row | {"d_width": by_group["d_width"] * by_row["d_width"]}

    def parameters(self, radii: np.ndarray, hyper: Hyperparameters) -> np.ndarray:
        """(n, PARAMETERS): a first guess for its atoms, where the Wigner-Seitz ``radii`` (n,) are these."""
        textbook, (*_, d_power) = self.textbook(hyper), hyper.band_width_powers
        result = np.tile([hyper.textbook_shared.get(name, 0.0) for name in PARAMETERS], (len(radii), 1))
        result[:, CENTRES[1]] *= (hyper.typical_radius / radii) ** 2  # above s, as for free electrons
        result[:, CENTRES] += [textbook["s_centre"], textbook["s_centre"], textbook["d_centre"]]
        # Without a d band, the d states are free electrons too, and widen as the s and p states do.
        width = textbook["d_width"] * (self.radius / radii) ** (d_power if self.has_d_band else 2)
        result[:, D_WIDTH] = np.log(width / hyper.band_widths[2] * (radii / hyper.typical_radius) ** d_power) / 2
        result[:, EXCHANGE[0]] = textbook["stoner"]
        return result


class Features(NamedTuple):
    """``values`` (sites, n), with the ``names`` (n,) of the columns and the ``kinds`` of term that they are."""

    values: np.ndarray
    names: list[str]
    kinds: list[str]

    def named(self, name: str) -> np.ndarray:
        """(sites,): one feature."""
        return self.values[:, self.names.index(name)]


def site_features(cell: Cell, crystal: Crystal, metals: Mapping[str, Metal], hyper: Hyperparameters) -> Features:
    """Each feature is about one in size where it matters, and zero in a pure metal at its own volume."""
    symbols, shape = list(cell.counts), (len(cell),) * 2
    element = (np.array(cell.symbols)[:, None] == symbols).astype(float)
    first, second = (
        scipy.sparse.csr_array((weights, (crystal.first, crystal.second)), shape) for weights in crystal.shells
    )
    bonds = first.sum(axis=1)

    near = cell.neighbour_shares(symbols)
    far = second @ element + first @ (first @ element) / FULL_WEIGHT + 1e-9 * element
    far /= far.sum(axis=1, keepdims=True)
    by_element = [metals[symbol].traits(hyper) for symbol in symbols]
    traits = {name: np.array([values[name] for values in by_element]) for name in hyper.trait_units}
    radii = np.array([metals[e].radius for e in symbols])
    logs = np.log(crystal.stretches + (crystal.stretches == 0))
    spread = np.bincount(crystal.first, crystal.shells[0] * logs**2) / (bonds + 1e-9)
    local_volume = (_NEIGHBOURS_SHARE * near + (1 - _NEIGHBOURS_SHARE) * element) @ radii**3
    geometry = {
        "compression": np.log(element @ radii / crystal.radii),
        "local_compression": np.log(np.cbrt(local_volume) / crystal.radii),
        "undercoordination": cell.undercoordination,
        "second_undercoordination": (bonds - cell.generalised_coordination) / FULL_WEIGHT,
        "bond_spread": np.hypot(spread**0.5, _LEAST_SPREAD) - _LEAST_SPREAD,  # which tells bcc from fcc
    }
    units = hyper.surrounding_units
    surroundings = {name: values / units[name] for name, values in geometry.items()}
    surroundings |= {f"{name}_contrast": (near - element) @ trait / units["contrast"] for name, trait in traits.items()}
    second_order = {f"{a}*{b}": surroundings[a] * surroundings[b] for a, b in _PRODUCTS}
    around = cell.bonds.mean(crystal.radii[cell.bonds.pairs.second], crystal.radii)
    second_order["strain_gradient"] = np.log(around / crystal.radii) / units["strain_gradient"]
    for name in "valence", "electronegativity", "size":
        second_order[f"{name}_variance"] = (near @ traits[name] ** 2 - (near @ traits[name]) ** 2) / units["contrast"]
    for name in "valence", "electronegativity", "sp", "size":
        second_order[f"far_{name}_contrast"] = 2 * (far - near) @ traits[name] / units["contrast"]
    own_traits = {name: element @ trait for name, trait in traits.items()}
    elements = dict(zip(symbols, element.T, strict=True))
    neighbours = {f"near_{symbol}": column for symbol, column in zip(symbols, (near - element).T, strict=True)}
    x = dict(zip(symbols, np.tile(element.mean(axis=0), (len(element), 1)).T, strict=True))
    composition = {f"all_{symbol}": x[symbol] - elements[symbol] for symbol in symbols}
    for (a, b), order in product(combinations(symbols, 2), (0, 1)):  # the first two terms of Redlich and Kister
        composition[f"mixing_{a}_{b}_{order}"] = 4 * x[a] * x[b] * (x[a] - x[b]) ** order
    terms = {
        "constant": {"constant": np.ones(len(cell))},
        "trait": own_traits,
        "element": elements,
        "surroundings": surroundings,
        "second_order": second_order,
        "trait_surroundings": _products(own_traits, surroundings),
        "trait_second_order": _products(own_traits, second_order),
        "element_surroundings": _products(elements, {name: surroundings[name] for name in _BY_ELEMENT}),
        "neighbour": neighbours,
        "pair": _products(elements, neighbours),
        "composition": _products(elements, composition),
    }
    values = np.array([column for named in terms.values() for column in named.values()])
    names, kinds = zip(*((name, kind) for kind, named in terms.items() for name in named), strict=True)
    return Features(crystal.mean @ values.T, list(names), list(kinds))


def _products(first: _Named, second: _Named) -> _Named:
    return {f"{a}*{b}": first[a] * second[b] for a, b in product(first, second)}
