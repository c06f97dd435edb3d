"""A trained model, and the steps that make it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.model.compatibility import check_compatible
from aiida_dospl.model.default import DefaultMethod
from aiida_dospl.model.method import Bands, Basis, Estimate, Method
from aiida_dospl.model.paper import PaperMethod
from aiida_dospl.model.predictions import ERROR_BARS, Case, Predictions
from aiida_dospl.model.settings import PRETRAINED, PredictOptions, Settings
from aiida_dospl.model.targets import Targets, is_amounts, read_targets
from aiida_dospl.model.training import CheckedRuns, TrainingSet, check_spectra, distinct_systems, with_grid
from aiida_dospl.output import Result
from aiida_dospl.record import Record
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.system import System, is_one_system

METHODS: dict[str, type[Method]] = {"default": DefaultMethod, "paper": PaperMethod}
PRETRAINED_FILE = Path(__file__).parents[1] / "datasets" / "pretrained.npz"
_LOG = logging.getLogger(__name__)
MAX_VALUES = 250_000_000
"""The most numbers in all curves of one ``predict_many``: a million compositions on the default grid, 2 GB."""
SURFACE_ATOMS = 240
"""Of a random alloy, for a histogram: about 50 for each of five elements, from 15 small slabs."""
_CHUNK_VALUES = 100_000  # numbers in the curves that are estimated at once, which then fit the processor's cache


def fit(samples: Iterable[Spectrum], prior: "Model | str | None" = PRETRAINED, **settings: Any) -> "Model":
    """Learn from one or more spectra. The other keyword arguments are the fields of :class:`aiida_dospl.Settings`.

    The default method starts from the ``prior``: the pretrained model, another Model, or None.

    >>> from aiida_dospl import datasets
    >>> model = fit([datasets.load(name) for name in ("Cu", "Cu8Ni8", "Ni")], method="paper")
    >>> model.predict("Cu3Ni").values.shape
    (2, 100)
    """
    given, name = (prior, prior.name) if isinstance(prior, Model) else (None, prior)
    runs = check_runs(samples, Settings.of(settings | {"prior": name}), given.as_prior() if given else None)
    return Model(method_of(runs.digitize()))


@cache
def pretrained() -> "Model":
    """The bundled model of 31 metals, which answers for any of their alloys with no DFT run of yours.

    >>> round(pretrained().predict("Fe").moment)
    2
    """
    return Model.from_record(Record.load(PRETRAINED_FILE))


def check_runs(samples: Iterable[Spectrum], settings: Settings, prior: Record | None = None) -> CheckedRuns:
    """Refuse what would give a wrong model, and complete the settings. The order of the spectra does not matter.

    ``prior`` is from :meth:`Model.as_prior`. It is not needed if the settings name the pretrained model, or none.
    """
    method, spectra = METHODS[settings.method], check_spectra(samples)
    if not spectra:
        raise InputError("The training set has no spectra: give at least one.")
    check_compatible(spectra, settings.waive)
    for key, other in METHODS.items():
        for name in other.own_settings:
            if other is not method and (value := getattr(settings, name)) is not None:
                raise InputError(f"{name} = {value!r} belongs to {other.title}: leave it out, or set method to {key}.")
    prior = _prior_for(spectra, settings := with_grid(settings, spectra), prior)
    if not prior and distinct_systems(spectrum.material for spectrum in spectra) < 2:
        raise InputError(
            f"The training set has only one system, {spectra[0].material}, and no prior: give at least two distinct "
            "systems."
        )
    settings = method.complete(settings.model_copy(update={"prior": prior and prior.attributes["name"]}), spectra)
    spectra.sort(key=lambda s: (s.material.composition, s.material.shape or "", s.material.facet or (), s.fingerprint))
    kept = [s.replace(channels={n: rows for n, rows in s.channels.items() if n in method.channels}) for s in spectra]
    return CheckedRuns(kept, settings, method.uses_sites, prior)


def _prior_for(spectra: list[Spectrum], settings: Settings, given: Record | None) -> Record | None:
    """The prior that the fit will use. The pretrained one is dropped where it does not apply; another is refused."""
    applies = METHODS[settings.method].takes_prior(settings, spectra)
    if given and given.attributes["name"] != PRETRAINED and not applies:
        raise InputError("These spectra or settings cannot start from a prior, which needs the band model: give none.")
    if not given and settings.prior not in (None, PRETRAINED):
        raise InputError(f"prior = {settings.prior!r} is no model: give {PRETRAINED}, None, or the model itself.")
    return (given or pretrained().as_prior()) if applies and (given or settings.prior) else None


def method_of(training: TrainingSet, **stored: Bands | Basis | Record) -> Method:
    """The method that the training set's settings name, with the parts that it has already learned."""
    return METHODS[training.settings.method](training, **stored)


class Model(Result):
    """What :func:`aiida_dospl.fit` returns."""

    def __init__(self, method: Method) -> None:
        self._stored, self.training = method, method.training
        # Reading a part learns it, unless the method was given it.
        self.bands, self.basis, self._regression = method.bands, method.basis, method.regression

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier version of the method made it. It then predicts as :attr:`renewed` does."""
        return self._stored.is_outdated

    @cached_property
    def renewed(self) -> "Model":
        """The model fitted again by this version, from the spectra and settings that it holds."""
        _LOG.warning("This model was made by an earlier version of the method, so it is fitted again from its runs.")
        prior = self.training.prior
        prior = None if prior and prior.attributes["name"] == PRETRAINED else prior
        settings = Settings.of(self.training.summary["settings"])  # Format 1 names no prior, and gets the default.
        return Model(method_of(self.training.renewed(_prior_for(self.training.spectra, settings, prior))))

    @property
    def method(self) -> Method:
        """What makes its predictions."""
        return self.renewed.method if self.is_outdated else self._stored

    @property
    def name(self) -> str:
        """``pretrained`` for the bundled model, and the fingerprint of any other."""
        is_bundled = self.training.is_library and self.training.fingerprint == pretrained().training.fingerprint
        return PRETRAINED if is_bundled else self.training.fingerprint

    def as_prior(self) -> Record:
        """What another fit needs to start from this model, with its ``name`` and ``fingerprint``."""
        return self.method.as_prior().marked(name=self.name, fingerprint=self.training.fingerprint)

    @property
    def elements(self) -> list[str]:
        """Those of the training runs in alphabetical order, which is that of the columns in :meth:`predict_many`."""
        return list(self.training.elements)

    @property
    def settings(self) -> Settings:
        """Every setting, defaults included."""
        return self.training.settings

    def predict(self, system: Any, miller: Any = None, **options: Any) -> Any:
        """The Dos, or Spectrum, of a formula or a structure, on the model's grid.

        The options are the fields of :class:`aiida_dospl.model.PredictOptions`. What was assumed is in the result's
        ``notes``.
        """
        return self.answer(self.target(system, miller, **options))

    def predict_many(self, systems: Any, miller: Any = None, **options: Any) -> Predictions:
        """The curves of an (n, elements) array of fractions or of a list of systems; options as in :meth:`predict`."""
        return self.answer_many(self.targets(systems, miller, **options))

    def surface_sites(self, formula: Any, miller: Any, surface_atoms: int = SURFACE_ATOMS, **options: Any) -> list[Any]:
        """The Dos of each of :meth:`random_slabs`; ``spectrum.sites.surface_table`` joins their sites."""
        slabs = self.random_slabs(formula, miller, surface_atoms, **options)
        # The formula has been admitted, and one slab's composition may stray a little from it.
        return [self.predict(slab, **options | {"lattice": None, "extrapolate": True}) for slab in slabs]

    def random_slabs(self, formula: Any, miller: Any, surface_atoms: int = SURFACE_ATOMS, **options: Any) -> list[Cell]:
        """Slabs of a random alloy with at least so many ``surface_atoms`` in all; the same ones at each call."""
        target = self.target(formula, miller, **options)
        if target.system.cell or target.system.shape != "slab":
            raise InputError(f"{target.system} is no formula of a surface: give one with its Miller index (--miller).")
        if not target.options.selection.is_everything:
            raise InputError("A table of sites has every surface atom: leave out --element and --sites, and filter it.")
        if not 1 <= surface_atoms <= 100 * SURFACE_ATOMS:
            raise InputError(f"surface_atoms = {surface_atoms} is not allowed: give 1 to {100 * SURFACE_ATOMS:,}.")
        return self.method.random_slabs(target.system, surface_atoms)

    def target(self, system: Any, miller: Any = None, **options: Any) -> Targets:
        """The cheap half of :meth:`predict`: what it would answer for, with its assumptions made, or its refusal."""
        return self.targets([System.of(system)], miller, **options)[0]

    def targets(self, systems: Any, miller: Any = None, **options: Any) -> list[Targets]:
        """The cheap half of :meth:`predict_many`."""
        chosen = PredictOptions.of({"miller": miller, **options})
        if is_one_system(systems):
            raise InputError("predict_many got one system: give a list of them, or use predict.")
        if not np.iterable(systems):
            raise InputError(f"{systems!r} is no list: give a list of systems, or an array of fractions.")
        systems = np.asarray(systems) if hasattr(systems, "__array__") else list(systems)
        most = MAX_VALUES // self.training.values[0].size
        if not 0 < len(systems) <= most:
            raise InputError(f"{len(systems):,} targets were given: give 1 to {most:,} at a time.")
        return self.admit(systems, chosen)

    def admit(self, systems: Any, options: PredictOptions, elements: list[str] | None = None) -> list[Targets]:
        """:meth:`targets` for a list or an array of any length, whose columns may be other ``elements``."""
        if options.channel not in (None, self.training.channel) and not (self.training.is_dos and self.method.channels):
            raise InputError(f"This model has no other channel than that of its runs: leave out {options.channel}.")
        if options.limits:
            self.training.spectrum(0).descriptors(options.limits)  # refuses limits that these curves cannot have
        usual = self.elements if is_amounts(systems) else self.training.user_elements
        batches = read_targets(systems, elements or usual, self.method.elements, options)
        return [part for batch in batches for part in self.method.admit(batch)]

    def answer(self, target: Targets, estimate: Estimate | None = None) -> Any:
        """The other half of :meth:`predict`. ``estimate`` is the method's, if it has been made already."""
        found = estimate or self.method.estimate(target)
        result = self.answer_many([target], lambda _: found)[0]  # Taking a row of the Predictions builds the Dos.
        if not target.options.selection.is_everything:
            return result
        return result.replace(site_values=found.site_values, site_centre_std=found.site_centre_std)

    def answer_many(
        self, batches: Sequence[Targets], estimate: Callable[[Targets], Estimate] | None = None
    ) -> Predictions:
        """The other half of :meth:`predict_many`. The batches' ``rows`` must count from zero without gaps."""
        count = sum(map(len, batches))
        options = batches[0].options
        shape = self.training.values.shape[1:]
        elements = batches[0].elements
        fractions, values = np.empty((count, len(elements))), np.empty((count, *shape))
        extrapolated, case_index = np.empty(count, dtype=bool), np.empty(count, dtype=int)
        bars: dict[str, Any] = {}
        cases: list[Case] = []
        for batch in batches:
            for chunk in batch.chunks(_CHUNK_VALUES // values[0].size + 1):
                found = (estimate or self.method.estimate)(chunk)
                values[chunk.rows] = found.values
                for name in ERROR_BARS:
                    if (bar := getattr(found, name)) is not None:
                        bars.setdefault(name, np.empty(count))[chunk.rows] = bar
            rows = batch.rows
            fractions[rows], extrapolated[rows], case_index[rows] = batch.fractions, batch.extrapolated, len(cases)
            notes = batch.notes + found.notes + options.selection.notes
            cases.append(Case(batch.system, notes, found.facts if len(batch) == 1 else {}))
        fingerprint = self.method.training.fingerprint
        details = {
            "quantity": {"channel": options.channel} if options.channel else self.training.quantity,
            "settings": self.training.dft_settings,
            "broadening": self.settings.broadening,
            "prediction": {"method": self.settings.method, "model": fingerprint, **options.as_dict()},
        }
        arrays = fractions, values, extrapolated, case_index
        return Predictions(self.training.axis, elements, *arrays, cases, details, self.method.error_band, **bars)

    def first_stage(self, target: Targets) -> Predictions:
        """For a target that the method answers in two stages, the curves of the first."""
        if not (systems := self.method.first_stage(target)):
            raise InputError("This target takes one stage: use predict.")
        return self.predict_many(systems, extrapolate=target.options.extrapolate)

    def to_record(self) -> Record:
        """The arrays and attributes that are stored. A model needs nothing else to predict."""
        return Record("model", self.training.summary).including(
            training=self.training.to_record(),
            bands=replace(self.bands, misses={}).to_record(),
            basis=self.basis.to_record(),
            regression=self._regression,
        )

    @classmethod
    def from_record(cls, record: Record) -> "Model":
        """The inverse of :meth:`to_record`."""
        training = TrainingSet(record.part("training"))
        bands, basis = Bands.from_record(record.part("bands")), Basis.from_record(record.part("basis"))
        return cls(method_of(training, bands=bands, basis=basis, regression=record.part("regression")))

    def __repr__(self) -> str:
        return f"<Model of {self.training.title}: {self.settings.method} method, {len(self.training)} spectra>"
