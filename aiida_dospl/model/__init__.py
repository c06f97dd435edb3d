"""The pipeline's steps, for the Python interface and the calcfunctions alike; and their results from and to files."""

from collections.abc import Callable, Sequence
from typing import Any

from aiida_dospl.errors import InputError
from aiida_dospl.model.method import Bands, Basis
from aiida_dospl.model.model import Model, fit, pretrained
from aiida_dospl.model.predictions import Predictions
from aiida_dospl.model.scoring import Score, score, similarity
from aiida_dospl.model.screening import Screen, ScreenOptions, screen
from aiida_dospl.model.settings import PredictOptions, ScanOptions, Settings, ValidateOptions
from aiida_dospl.model.training import TrainingSet
from aiida_dospl.model.validation import Scan, Validation, scan, validate
from aiida_dospl.output import PathLike, write_table, writing
from aiida_dospl.record import Record, refusing_damage
from aiida_dospl.spectrum import Spectrum, spectrum_from_record

__all__ = [
    "Model",
    "PredictOptions",
    "Predictions",
    "Scan",
    "ScanOptions",
    "Score",
    "Screen",
    "ScreenOptions",
    "Settings",
    "ValidateOptions",
    "Validation",
    "fit",
    "load",
    "pretrained",
    "scan",
    "score",
    "screen",
    "similarity",
    "validate",
]
KINDS: dict[str, Callable[[Record], Any]] = {
    "dos": spectrum_from_record,
    "spectrum": spectrum_from_record,
    "digitized": TrainingSet,
    "bands": Bands.from_record,
    "basis": Basis.from_record,
    "model": Model.from_record,
    "prediction": spectrum_from_record,
    "predictions": Predictions.from_record,
    "score": Score.from_record,
    "validation": Validation.from_record,
    "scan": Scan.from_record,
    "screen": Screen.from_record,
    "table": lambda record: record,
}


def from_record(record: Record, name: str) -> Any:
    """The object that a record holds; ``name`` says in a refusal where it came from."""
    if record.kind not in KINDS:
        raise InputError(f"{name} is of the kind {record.kind!r}: give one of {', '.join(KINDS)}.")
    with refusing_damage(name):
        return KINDS[record.kind](record)


def load(path: PathLike) -> Any:
    """Read a model, a spectrum or anything else that ``save`` or ``export`` wrote as ``.npz``."""
    return from_record(Record.load(path), str(path))


def export_csv(result: Any, path: PathLike, overwrite: bool = False, names: Sequence[str] = ()) -> None:
    """Write a spectrum, a stack of predictions with their ``names``, or any other result that has a ``table``."""
    if isinstance(result, Spectrum):
        from aiida_dospl.readers import write_csv

        with writing(path, overwrite) as partial, partial.open("w", encoding="utf-8", newline="") as handle:
            write_csv(result, handle)
    elif hasattr(result, "table"):
        write_table(path, result.table(names) if names else result.table(), overwrite)
    else:
        raise InputError(f"A {type(result).__name__} is not a table, so it cannot go to {path}: export it as .npz.")
