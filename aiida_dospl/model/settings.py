"""What a user can choose, with its defaults and limits."""

import difflib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from aiida_dospl.errors import InputError
from aiida_dospl.spectrum import Selection, parse_channel
from aiida_dospl.structures.composition import element_symbol
from aiida_dospl.structures.lattices import Miller, miller_numbers, parse_miller

PRETRAINED = "pretrained"
"""The name of the bundled model."""


def _increasing(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] >= interval[1]:
        raise ValueError("it is reversed or empty; give the lower end first")
    return interval


def _names(value: Any) -> Any:
    """Names in any order and letter case, as a list or separated by commas."""
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    return sorted({str(name).lower() for name in names}) if isinstance(names, list | tuple | set) else names


Interval = Annotated[tuple[float, float], AfterValidator(_increasing)]
Names = BeforeValidator(_names)
Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def suggestion(name: str, choices: Collection[str]) -> str:
    """The cure for a misspelt name."""
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"use {close[0]}" if close else f"choose from {', '.join(choices)}"


class Choices(BaseModel):
    """A set of options, which pydantic checks. Make one with :meth:`of`, which refuses a wrong option in one line."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    _noun: ClassVar[str] = "setting"

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Check ``values``, and fill in the defaults."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as errors:
            error = errors.errors()[0]
        if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
            raise cause
        name, reason = str(next(iter(error["loc"]), "")), error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            raise InputError(f"{name!r} is not a {cls._noun}: {suggestion(name, list(cls.model_fields))}.")
        if name and name not in values:
            raise InputError(f"The {cls._noun} {name} is missing: give it.")
        if isinstance(error["input"], dict) and error["type"] == "value_error":  # a rule on several values together
            raise InputError(f"{reason}.")
        reason = reason.replace("Input should", "it must")
        raise InputError(f"{name} = {values[name]!r} is not allowed: {reason[0].lower()}{reason[1:]}.")

    def as_dict(self) -> dict[str, Any]:
        """Every option, defaults included, as JSON."""
        return self.model_dump(mode="json")


class Settings(Choices):
    """The settings of :func:`aiida_dospl.fit`. A model holds them with every None replaced by the value used."""

    method: Annotated[Literal["default", "paper"], Lower] = "default"
    """The default model, or the image PCA of Yeo et al."""
    window: Interval | None = None
    """-10 to 5 eV for a DOS; for other spectra, the range that all of them cover."""
    points: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """Equal bins over the window: 100 for a DOS; for other spectra, as many as they have points there."""
    broadening: Annotated[float, Field(ge=0)] = 0.0
    """The standard deviation of a Gaussian that is applied before binning."""
    components: Annotated[int, Field(ge=1)] | None = None
    """Principal components: all for the default method, and up to 3 for the paper's."""
    levels: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """The paper's method only: the height of the image, 100 pixels."""
    features: Annotated[tuple[Literal["n_d", "cn", "f_mix"], ...], Names, Field(min_length=1)] | None = None
    """The paper's method only: all three, or ``n_d`` alone if a training system has no structure."""
    prior: str | None = PRETRAINED
    """The model that the fit starts from: ``pretrained``, None, or the fingerprint of the Model that ``fit`` was given.
    It is None for the paper's method, and wherever the band model does not apply."""
    waive: Annotated[tuple[str, ...], Names] = ()
    """DFT settings that may differ between the training runs."""


class PredictOptions(Choices):
    """The options of :meth:`aiida_dospl.Model.predict`."""

    miller: Annotated[Miller, BeforeValidator(parse_miller)] | None = None
    """The surface; recognised from a slab."""
    lattice: Annotated[Literal["fcc", "bcc", "hcp"], Lower] | None = None
    """A formula's lattice; by default its usual one, or that of the nearest run where the runs have others."""
    channel: Annotated[str, AfterValidator(parse_channel)] | None = None
    """``s``, ``p``, ``d``, ``total``, ``t2g``, ``eg`` or a d orbital such as ``dz2``; that of the runs by default."""
    extrapolate: bool = False
    """Answer, and mark as extrapolated, what is refused because the model has seen nothing like it."""
    element: Annotated[str, AfterValidator(element_symbol)] | None = None
    """The DOS of this element's atoms alone."""
    sites: Annotated[Literal["all", "surface"], Lower] | tuple[int, ...] = "all"
    """All atoms, those of the surface, or those with these indices, counted from zero."""
    rescale: bool = False
    """Scale a structure to the volume that its composition implies, instead of predicting it as given."""
    bare: bool = False
    """Predict a slab or particle without its adsorbates, which are all its non-metals."""
    strained: bool = False
    """The opposite of ``rescale``, where that is not given."""
    limits: Interval | None = None
    """The energies that the band centre and the other descriptors cover; the window by default."""

    @property
    def selection(self) -> Selection:
        """``element`` and ``sites`` together."""
        return Selection(self.element, self.sites)

    @model_validator(mode="before")
    @classmethod
    def _hexagonal(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Four Miller indices mean hcp."""
        is_hexagonal = not values.get("lattice") and len(miller_numbers(values.get("miller", ()))) == 4
        return values | {"lattice": "hcp"} if is_hexagonal else values

    @model_validator(mode="before")
    @classmethod
    def _one_volume(cls, values: dict[str, Any]) -> dict[str, Any]:
        """``strained=False`` asks for rescaling, as it did in the options that version 0.1.0 stored."""
        if values.get("rescale") and values.get("strained"):
            raise InputError("rescale changes a structure's volume, and strained keeps it: leave one out.")
        return {"rescale": not values["strained"]} | values if "strained" in values else values


class ValidateOptions(Choices):
    """The options of :func:`aiida_dospl.validate`."""

    folds: Annotated[int, Field(ge=2, le=1000)] = 5
    """The most times that the model is fitted again."""


class ScanOptions(ValidateOptions):
    """The options of :func:`aiida_dospl.scan`."""

    components: Annotated[tuple[int, ...], Field(max_length=50)] = ()
    """The numbers of components to try."""
    grids: Annotated[tuple[int, ...], Field(max_length=50)] = ()
    """The numbers of bins to try; the paper's image gets as many levels."""
