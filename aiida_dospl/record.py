"""The stored form of every object: arrays and JSON attributes, shared by ``.npz`` files and AiiDA nodes."""

import json
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.output import PathLike, writing

FORMAT = 2
"""The version of the stored form. Older ones are read, and newer ones refused."""
MAX_FILE_BYTES = 2**31
_HEADER = "dospl_attributes"
_BROKEN_ZIP = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, MemoryError, OSError, RuntimeError)
_BROKEN_CONTENT = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Record:
    """An object as plain data. ``kind`` says which object: ``dos``, ``model``, ``prediction`` and so on."""

    kind: str
    attributes: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def header(self) -> dict[str, Any]:
        """The attributes as they are stored, with the kind and the format version."""
        return {**self.attributes, "dospl_kind": self.kind, "dospl_format": FORMAT}

    @classmethod
    def from_header(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], name: str) -> "Record":
        """The inverse of :attr:`header`; ``name`` says in a refusal where the data came from."""
        attributes = dict(header)
        kind, version = attributes.pop("dospl_kind", None), attributes.pop("dospl_format", None)
        if not isinstance(kind, str) or not isinstance(version, int):
            raise InputError(f"{name} was not written by aiida-dospl: give one of its spectra or models.")
        if version > FORMAT:
            raise InputError(f"{name} has format {version}, and this aiida-dospl reads up to {FORMAT}: upgrade it.")
        return cls(kind, attributes, dict(arrays))

    def marked(self, **attributes: Any) -> "Record":
        """This record with further attributes."""
        return Record(self.kind, self.attributes | attributes, self.arrays)

    def including(self, **parts: "Record") -> "Record":
        """This record with others inside. The part named ``x`` becomes the attribute ``x`` and the arrays ``x__*``."""
        attributes = {name: {**part.attributes, "kind": part.kind} for name, part in parts.items()}
        arrays = {f"{name}__{key}": array for name, part in parts.items() for key, array in part.arrays.items()}
        return Record(self.kind, self.attributes | attributes, self.arrays | arrays)

    def part(self, name: str) -> "Record":
        """A record that :meth:`including` put inside this one."""
        attributes, prefix = dict(self.attributes[name]), f"{name}__"
        arrays = {key.removeprefix(prefix): array for key, array in self.arrays.items() if key.startswith(prefix)}
        return Record(attributes.pop("kind"), attributes, arrays)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write an ``.npz`` file that plain numpy opens; the attributes are JSON in ``dospl_attributes``."""
        entries: dict[str, Any] = {_HEADER: np.array(json.dumps(self.header, allow_nan=False)), **self.arrays}
        with writing(path, overwrite) as partial, partial.open("wb") as handle:
            np.savez_compressed(handle, **entries)

    @classmethod
    def load(cls, path: PathLike) -> "Record":
        """Read what :meth:`save` wrote."""
        with refusing_damage(str(path)), Path(path).open("rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            assert file.zip
            if sum(entry.file_size for entry in file.zip.infolist()) > MAX_FILE_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_FILE_BYTES >> 30} GiB: give a smaller file.")
            header = json.loads(str(file[_HEADER])) if _HEADER in file else {}
            return cls.from_header(header, {key: file[key] for key in file if key != _HEADER}, str(path))


@contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    """Turn the many ways in which a truncated or foreign file fails to load into one refusal."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {name}: {error.strerror}; check the path.") from error
    except (*_BROKEN_ZIP, *_BROKEN_CONTENT) as error:
        raise InputError(f"{name} is truncated, damaged or not from aiida-dospl: save or copy it again.") from error
