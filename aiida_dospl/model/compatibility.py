"""Like with like: spectra from different DFT settings differ as much as different alloys do."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.spectrum import Dos, Spectrum

CUTOFF_RATIO = 1.25  # the highest plane-wave cutoff over the lowest
SPACING_RATIO = 1.2  # the widest k-point spacing over the narrowest, unless the meshes are dense
U_TOLERANCE = 0.1  # eV; an OUTCAR has one decimal
# A mesh is dense if its spacing, in 1/A, is below a floor or below this multiple of the smearing width in eV.
_DENSE_SPACING, _DENSE_PER_WIDTH = 0.2, 2.5
_NAMES_SHOWN = 4
_MAGNETS = {"Mn": 0.0, "Fe": 0.0, "Co": 0.0, "Ni": 0.4, "Eu": 0.0, "Gd": 0.0}
"""An alloy is taken to be magnetic above this atomic fraction: Ni loses its moment when diluted, the others keep it."""
_SPLIT = 0.05  # the spins' relative difference, above which a run has moments; it is 0.25 in Ni
_NEAR = 0.1  # in atomic fraction: a polarised run this near shows whether an alloy is magnetic

# What a comparison returns on a mismatch: its subject, and the runs concerned with each one's value (None: unknown).
Listing = tuple[str, list[tuple[Spectrum, str | None]]]


def check_same_quantity(first: Spectrum, other: Spectrum) -> None:
    """Refuse to compare a d DOS with a p DOS, or with a diffraction pattern."""

    def shows(spectrum: Spectrum) -> str:
        rows = f"{len(spectrum.values)} x {spectrum.value_name}"
        return f"{spectrum.name} holds {rows} [{spectrum.value_unit}] over {spectrum.axis_name} [{spectrum.axis_unit}]"

    if other.quantity != first.quantity or len(other.values) != len(first.values):
        raise InputError(f"{shows(first)}, but {shows(other)}: give spectra of one channel, axis and unit.")


def check_compatible(spectra: Sequence[Spectrum], waive: Collection[str] = ()) -> None:
    """Refuse spectra whose settings differ, unless the setting is named in ``waive``. Unknown is no mismatch."""
    if unknown := [name for name in waive if name not in _COMPARISONS]:
        raise InputError(f"{unknown[0]!r} is not a setting that can be waived: choose from {', '.join(WAIVABLE)}.")
    names = WAIVABLE if any(spectrum.settings for spectrum in spectra) else ("channel", "spin")
    found = {name: listing for name in names if name not in waive and (listing := _COMPARISONS[name](spectra))}
    if found:
        differences = ", and in ".join(_describe(listing) for listing in found.values())
        options = " ".join(f"--waive {name}" for name in found)
        raise InputError(f"The runs differ in {differences}: leave some out, or accept that with {options}.")


def _describe(listing: Listing) -> str:
    """Such as ``functional (PBE: Cu, Ni; RPBE: Cu8Ni8)``."""
    subject, runs = listing
    groups: dict[str, list[str]] = {}
    for spectrum, value in runs:
        groups.setdefault(value or "unknown", []).append(spectrum.name)
    parts = []
    for value, names in sorted(groups.items()):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        parts.append(f"{value}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return f"{subject} ({'; '.join(parts)})"


def _same_word(name: str, spectra: Sequence[Spectrum]) -> Listing | None:
    """Compare a setting that is a name, such as the functional, in any letter case."""
    values = [(spectrum.settings | spectrum.quantity).get(name) for spectrum in spectra]
    differ = len({str(value).lower() for value in values if value}) > 1
    return (name, list(zip(spectra, values, strict=True))) if differ else None


def _by_element(spectra: Sequence[Spectrum]) -> dict[str, list[Spectrum]]:
    holders: dict[str, list[Spectrum]] = {}
    for spectrum in spectra:
        for element in spectrum.material.fractions:
            holders.setdefault(element, []).append(spectrum)
    return holders


def _potentials(spectra: Sequence[Spectrum]) -> Listing | None:
    for element, runs in _by_element(spectra).items():
        titles = [(run.settings.get("potentials") or {}).get(element) for run in runs]
        if any(title and " " not in title for title in titles):  # 'Ni_pv' stands for any 'PAW_PBE Ni_pv 06Sep2000'
            titles = [title and title.split()[:2][-1] for title in titles]
        if len(set(titles) - {None}) > 1:
            return f"the potential of {element}", list(zip(runs, titles, strict=True))
    return None


def _numbers(subject: str, runs: Sequence[Spectrum], values: Sequence[float | None], form: str) -> Listing:
    return subject, [(run, None if v is None else form.format(v)) for run, v in zip(runs, values, strict=True)]


def _hubbard_u(spectra: Sequence[Spectrum]) -> Listing | None:
    for element, runs in _by_element(spectra).items():
        values = [None if (u := run.settings.get("hubbard_u")) is None else u.get(element, 0.0) for run in runs]
        known = [value for value in values if value is not None]
        if known and max(known) - min(known) > U_TOLERANCE:
            return _numbers(f"the Hubbard U of {element}", runs, values, "{:g} eV")
    return None


def _cutoff(spectra: Sequence[Spectrum]) -> Listing | None:
    values = [spectrum.settings.get("cutoff") for spectrum in spectra]
    known = [value for value in values if value]
    differ = known and max(known) > CUTOFF_RATIO * min(known)
    return _numbers("cutoff", spectra, values, "{:.0f} eV") if differ else None


class _Mesh(NamedTuple):
    """A mesh's mean spacing in 1/A, and the widest spacing that gives this mesh when rounded up."""

    spacing: float
    asked: float
    dense: bool


def _mesh(spectrum: Spectrum) -> _Mesh | None:
    counts, cell = spectrum.settings.get("kpoints"), spectrum.material.cell
    if not counts or not cell or cell.vacuum.all():
        return None
    lengths, counts = (2 * np.pi / cell.heights)[~cell.vacuum], np.array(counts)[~cell.vacuum]
    # The zone's volume, not the product of its edges, so that the choice of cell does not matter.
    skew = np.prod(cell.heights) / cell.volume if len(counts) == 3 else 1.0
    spacing = float((np.prod(lengths / counts) * skew) ** (1 / len(counts)))
    asked = max(spacing, float((lengths / np.maximum(counts - 1, 1e-9)).min()))
    width = spectrum.settings.get("smearing_width") or 0.0
    return _Mesh(spacing, asked, spacing <= max(_DENSE_SPACING, _DENSE_PER_WIDTH * min(width, 0.1)))


def _kpoints(spectra: Sequence[Spectrum]) -> Listing | None:
    meshes = [_mesh(spectrum) for spectrum in spectra]
    coarsest = max((mesh.spacing for mesh in meshes if mesh and not mesh.dense), default=0.0)
    if coarsest <= SPACING_RATIO * min((mesh.asked for mesh in meshes if mesh), default=0.0):
        return None
    return _numbers("k-point spacing", spectra, [mesh.spacing if mesh else None for mesh in meshes], "{:.2f}/A")


def _splitting(dos: Spectrum) -> float:
    """The largest difference between the spins over their sum: of any site, as an antiferromagnet's cancel."""
    rows = dos.channels.get("d", dos.all_channels[dos.channel])
    up, down = rows[:, 0], rows[:, 1]
    return float((abs(up - down).sum(axis=1) / (abs(up + down).sum(axis=1) + 1e-300)).max())


def has_moments(dos: Spectrum) -> bool:
    """Whether a run's spins differ on any site."""
    return _splitting(dos) > _SPLIT / 2


def is_unpolarised_magnet(dos: Spectrum) -> bool:
    """Whether a run of an alloy that is usually magnetic was computed without spin."""
    return not _splitting(dos) and dos.settings.get("spin") != "collinear" and _is_magnet(dos, [])


def _spin(spectra: Sequence[Spectrum]) -> Listing | None:
    """A magnet's run with equal spins, beside runs with moments; whatever the settings say or leave unsaid."""
    if not all(isinstance(spectrum, Dos) for spectrum in spectra):
        return None
    splittings = [(spectrum, _splitting(spectrum)) for spectrum in spectra]
    polarised = [(run, splitting > _SPLIT) for run, splitting in splittings if splitting]
    if not (magnetic := [run for run, has_moments in polarised if has_moments]):
        return None
    if not (odd := [run for run, splitting in splittings if not splitting and _is_magnet(run, polarised)]):
        return None
    return "spin", [(run, "magnetic but unpolarised" if run in odd else "polarised") for run in magnetic + odd]


def _is_magnet(run: Spectrum, polarised: Sequence[tuple[Spectrum, bool]]) -> bool:
    """Whether an unpolarised run should have had moments. Polarised runs of its alloy tell, or else its elements."""
    shares, near = run.material.fractions, []
    magnets = [element for element, share in shares.items() if share > _MAGNETS.get(element, 1)]
    for other, has_moments in polarised:
        theirs = other.material.fractions
        if theirs.keys() == shares.keys():
            if not has_moments and magnets and all(theirs[element] >= shares[element] for element in magnets):
                return False  # Even an alloy that is richer in the magnetic elements has no moments.
            same_shape = other.material.assumed_shape == run.material.assumed_shape
            if same_shape and max(abs(theirs[element] - shares[element]) for element in shares) < _NEAR:
                near.append(has_moments)
    return all(near) if near else bool(magnets)


_COMPARISONS: dict[str, Callable[[Sequence[Spectrum]], Listing | None]] = {
    "channel": partial(_same_word, "channel"),
    "code": partial(_same_word, "code"),
    "functional": partial(_same_word, "functional"),
    "hubbard_u": _hubbard_u,
    "potentials": _potentials,
    "smearing": partial(_same_word, "smearing"),
    "cutoff": _cutoff,
    "kpoints": _kpoints,
    "spin": _spin,
}
WAIVABLE = tuple(_COMPARISONS)
