"""Finding runs: the formats, the runs of whole trees of folders with their manifests, and reading them on all cores."""

import difflib
import math
import multiprocessing
import os
import re
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aiida_dospl.errors import InputError
from aiida_dospl.readers import saved
from aiida_dospl.readers.disk import COMPRESSED, Files, data_files, explained, plain_name, text_of
from aiida_dospl.readers.qe import projwfc
from aiida_dospl.readers.run import Request
from aiida_dospl.readers.tables import DELIMITERS, lines_of, split, to_number
from aiida_dospl.readers.tables.spectra import elements_name, read_elements, read_single, single_name
from aiida_dospl.readers.vasp import doscar, vaspout, vasprun
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.lattices import parse_miller

# Each column, and how people spell it, in lower case and less spaces, punctuation and units.
_COLUMNS = {
    "path": "paths?|files?|filename|filepath|folders?|directory|dir|run",
    "system": "system|formula|composition",
    "miller": "miller(index|indices)?|hkl|facet|surface",
    "fermi_energy": "fermi(energy|level)?(ev)?|ef(ermi)?(ev)?",
    "label": "label",
    "columns": "columns",
    "per": "per",
}
_QUOTED = re.compile(r'(?<![^,;\t\n])"(?:[^"]|""){0,2000}"')  # a cell, which may run over several lines
_NOTHING = ("", "-", "n/a", "none", "null", "nan")  # but not NA: that is sodium in capitals
MANIFEST = "manifest.csv"
MAX_RUNS = 100_000
_MAX_LABEL = 200
_ANSWERS = frozenset({"fermi_energy", "per"})  # given for many runs, these yield to what a run's files say
Reading = Spectrum | InputError


class Format(NamedTuple):
    """How to recognise and read one format.

    `run_name` gives what tells a file's run from others in its folder, or '' if nothing does; None for another format.
    """

    run_name: Callable[[Path], str | None]
    read: Callable[[Files, Request], Spectrum]


_TABLE = Format(single_name, read_single)
# Best first. Formats of one rank may hold the same run; a folder's lower ranks derive from its highest.
FORMATS: Sequence[Sequence[Format]] = (
    [Format(module.run_name, module.read) for module in (vasprun, vaspout, doscar, projwfc)],
    [Format(elements_name, read_elements)],
    [Format(saved.run_name, saved.read), _TABLE],
)


class Found(NamedTuple):
    """A run's files, with the function that reads them."""

    files: Files
    reader: Callable[[Files, Request], Spectrum]

    def read(self, request: Request) -> Spectrum:
        """Read the run. A refusal gives the cause, and leaves the path to the caller."""
        with explained(), np.errstate(all="ignore"):
            return self.reader(Files(self.files.main, self.files.tag, self.files.alone), request)


def _runs(paths: Sequence[Path], formats: Sequence[Format]) -> list[Found]:
    best: dict[str, tuple[Path, Format]] = {}
    for kind in formats:
        for path in paths:
            if (tag := kind.run_name(path)) is not None:
                best.setdefault(tag, (path, kind))
    return [Found(Files(path, tag, len(best) == 1), kind.read) for tag, (path, kind) in sorted(best.items())]


def runs_in(folder: Path) -> list[Found]:
    """The runs in a folder, each by its best file."""
    paths = data_files(folder)
    return next((runs for formats in FORMATS if (runs := _runs(paths, formats))), [])


def run_of(file: Path) -> Found:
    """The run of a file that the user chose, whatever its name."""
    for formats in FORMATS:
        for kind in formats:
            if (tag := kind.run_name(file)) is not None and not (kind is _TABLE and doscar.is_doscar(file)):
                tags = (other.run_name(path) for path in data_files(file.parent) for other in formats)
                return Found(Files(file, tag, all(name in (None, tag) for name in tags)), kind.read)
    if "lobster" in file.name.lower():
        raise InputError("LOBSTER's projections are not VASP's: give the DOSCAR or vasprun.xml of the run")
    reader = doscar.read if doscar.is_doscar(file) else saved.read if file.suffix == ".npz" else _TABLE.read
    return Found(Files(file, plain_name(file), not runs_in(file.parent)), reader)


def only_run(path: Path) -> Found:
    """The run that a file or a folder stands for."""
    if not path.is_dir():
        if not path.is_file():
            raise InputError("there is no such file or folder")
        return run_of(path)
    runs = runs_in(path)
    if not runs:
        raise InputError(
            "it holds no DOS: give a folder with a vasprun.xml, DOSCAR, vaspout.h5, projwfc files or a table"
        )
    if len(runs) > 1:
        names = ", ".join(run.files.main.name for run in runs[:3]) + (", ..." if len(runs) > 3 else "")
        raise InputError(f"it holds {len(runs)} runs ({names}): give the file of one")
    return runs[0]


@dataclass(frozen=True)
class Entry:
    """One row: its line, the file or folder that it is about, and its options for `read`, with perhaps a label."""

    line: int
    path: str
    options: dict[str, Any]


def read_manifest(path: Path) -> list[Entry]:
    """The rows of a manifest. Columns of other names, such as remarks, are passed over."""
    with explained(path):
        lines = lines_of(_QUOTED.sub(lambda cell: " ".join(cell[0].splitlines()), text_of(path)))
        start, delimiter, names = _header(lines)
        rows = {
            number: cells
            for number, line in enumerate(lines[start:], start + 1)
            if (cells := split(line, delimiter)) and cells[0][:1] not in ("#", "`") and line != lines[start - 1]
        }
        entries: dict[str, Entry] = {}
        for number, cells in rows.items():
            with explained(f"line {number}"):
                entry = _entry(number, names, cells)
                if entries.setdefault(entry.path, entry).options != entry.options:
                    raise InputError(f"{entry.path} is also in line {entries[entry.path].line}: keep one")
        return list(entries.values())


def _column(cell: str) -> str | None:
    name = re.sub(r"\(.*\)|\[.*\]|[\W_]", "", cell[:100].lower())
    return next((column for column, pattern in _COLUMNS.items() if re.fullmatch(pattern, name)), None)


def _header(lines: list[str]) -> tuple[int, str, list[str | None]]:
    """The header's line number, its delimiter, and the column that each of its cells names."""
    for number, line in enumerate(lines[:100], 1):
        for delimiter in DELIMITERS:
            cells = split(line.lstrip("# "), delimiter)
            names = [_column(cell) for cell in cells]
            known = [name for name in names if name]
            if "path" not in known or (len(known) < 2 if delimiter == " " else len(cells) < 2):
                continue
            if len(set(known)) < len(known):
                raise InputError(f"line {number} has two columns for {max(known, key=known.count)}: keep one")
            for cell, name in zip(cells, names, strict=True):
                close = difflib.get_close_matches(cell.lower(), _COLUMNS.keys() - set(known), 1, 0.75)
                if close and not name:
                    raise InputError(f"the column {cell!r} is not known: call it {close[0]}")
            if len(known) > 1:
                return number, delimiter, names
    raise InputError(f"it has no header with the column path and any of {', '.join(list(_COLUMNS)[1:])}")


def _entry(line: int, names: list[str | None], cells: list[str]) -> Entry:
    if len(cells) > len(names):
        raise InputError("it has more cells than the header: put quotes around a value with a comma or a space")
    options: dict[str, Any] = {
        name: cell for name, cell in zip(names, cells, strict=False) if name and cell.lower() not in _NOTHING
    }
    if "path" not in options:
        raise InputError("it names no file or folder: give its path")
    if level := options.get("fermi_energy"):
        level = re.sub(r"(?i)\s*ev$", "", level)
        options["fermi_energy"] = to_number(level)
        if not math.isfinite(options["fermi_energy"]):
            raise InputError(f"{level!r} is not a Fermi energy: give a number in eV")
    if miller := options.get("miller"):
        options["miller"] = None if miller.lower() == "bulk" else parse_miller(re.sub(r"^(\d{3})[.,]0$", r"\1", miller))
    return Entry(line, options.pop("path").replace("\\", "/"), options)


@dataclass(frozen=True)
class ImportJob:
    """One run to read, or with no `found`, a folder that cannot be read, for `cause`.

    Attributes:
        label: the run's path below the root of the import.
        named: whether the user named this very file, so that it is not passed by if it is no spectrum.
        given_label: the label from the manifest, which replaces the other.
    """

    path: Path
    label: str
    request: Request
    found: Found | None = None
    cause: str = ""
    named: bool = False
    given_label: str = ""

    @property
    def origin(self) -> str:
        """What stays the same when a run is repeated, or its files are compressed."""
        return f"{self.path.parent.resolve()}/{self.found.files.tag}" if self.found else str(self.path.resolve())


def find_jobs(paths: Sequence[Path], request: Request, manifest: Path | None = None) -> list[ImportJob]:
    """The runs in and below `paths`. A manifest.csv in one of those folders is used unless another is given."""
    paths = [Path(os.path.abspath(path.expanduser())) for path in paths]  # noqa: PTH100, as links keep their names
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder.")
    folders = [path if path.is_dir() else path.parent for path in paths]
    root = Path(os.path.commonpath(folders))
    found = (
        file for folder in dict.fromkeys(folders) for file in folder.glob("[Mm]*") if file.name.lower() == MANIFEST
    )
    manifests = [manifest] if manifest else sorted(found)
    skipped = {file.resolve() for file in manifests}

    jobs: dict[str, ImportJob] = {}
    for job in (job for path in paths for job in _jobs(path, root, request)):
        if job.path.resolve() not in skipped:
            jobs.setdefault(job.origin, job)
        if len(jobs) > MAX_RUNS:
            raise InputError(f"There are more than {MAX_RUNS:,} runs: import one part of the tree at a time.")
    if not jobs:
        raise InputError(f"{root} holds no vasprun.xml, DOSCAR, vaspout.h5, projwfc files or tables: check the path.")
    shared = _ANSWERS if len(jobs) > 1 else frozenset()
    planned = [replace(job, request=replace(request, shared=shared)) for job in jobs.values()]
    for file in manifests:
        planned = _with_manifest(planned, file, list(dict.fromkeys([file.absolute().parent, root, *folders])))
    return planned


def _jobs(path: Path, root: Path, request: Request) -> Iterator[ImportJob]:
    if not path.is_dir():
        with explained(path):
            found = run_of(path)
        yield ImportJob(path, _label(found.files, root), request, found, named=True)
        return
    seen: set[Path] = set()
    pending = [path]
    while pending:
        folder = pending.pop()
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        try:
            with explained():
                below = [child for child in folder.iterdir() if not child.name.startswith(".") and child.is_dir()]
                pending += sorted(below, reverse=True)
                runs = runs_in(folder)
                if not runs and Files(folder / "OUTCAR").beside("OUTCAR"):
                    raise InputError("it has an OUTCAR, but no vasprun.xml, DOSCAR or vaspout.h5: copy one of them")
        except InputError as error:
            yield ImportJob(folder, _label(Files(folder / "OUTCAR"), root), request, cause=str(error))
        else:
            yield from (ImportJob(found.files.main, _label(found.files, root), request, found) for found in runs)


def _label(files: Files, root: Path) -> str:
    """The folder's path below the root; the file's, where that is needed to tell runs apart."""
    folder = files.main.parent.relative_to(root)
    if files.tag and not (files.alone and folder.parts):
        name = plain_name(files.main)
        folder /= name if "DOSCAR" in name.upper() else files.name
    return _printable(folder.as_posix() if folder.parts else root.name)


def _printable(label: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in label)[-_MAX_LABEL:]


def _with_manifest(jobs: list[ImportJob], manifest: Path, bases: list[Path]) -> list[ImportJob]:
    """A row holds for a file, or for all in and below a folder; a row for less overrides one for more."""
    entries: dict[Path, Entry] = {}
    places, labels = {_plain(job.path) for job in jobs}, {job.label: _plain(job.path) for job in jobs}
    for entry in read_manifest(manifest):
        with explained(f"{manifest}: line {entry.line}"):
            if entries.setdefault(_target(entry.path, bases, places, labels), entry).options != entry.options:
                raise InputError(f"an earlier line says otherwise about {entry.path}: keep one")

    covered = Counter(place for job in jobs for path in [_plain(job.path)] for place in (*path.parents, path))

    def amended(job: ImportJob) -> ImportJob:
        path, shared = _plain(job.path), job.request.shared
        options: dict[str, Any] = {}
        for place in (place for place in (*reversed(path.parents), path) if place in entries):
            options |= entries[place].options
            answers = _ANSWERS.intersection(entries[place].options)
            shared = shared | answers if covered[place] > 1 else shared - answers
        label = _printable(options.pop("label", job.given_label)[:_MAX_LABEL])
        with explained(f"{manifest}: {job.label}"):
            request = replace(job.request, **options, shared=shared)
        return replace(job, request=request, given_label=label, named=job.named or path in entries)

    return [amended(job) for job in jobs]


def _plain(path: Path) -> Path:
    return path.resolve() if path.is_dir() else path.parent.resolve() / plain_name(path)


def _target(text: str, bases: list[Path], places: Collection[Path], labels: dict[str, Path]) -> Path:
    """The folder that a row names, or the file that is read of its run, which is most often among `places`."""
    for path in (base / text for base in bases):
        if path.is_dir() or _plain(path) in places:
            return _plain(path)
        if any(path.with_name(path.name + suffix).is_file() for suffix in ("", *COMPRESSED)):
            tag = run_of(path).files.tag
            return _plain(next((run.files.main for run in runs_in(path.parent) if run.files.tag == tag), path))
    if text in labels:
        return labels[text]
    raise InputError(f"there is no {text!r} beside the manifest or in the tree: correct or remove the line")


def attempt(job: ImportJob) -> Reading:
    """A run's spectrum, or its refusal."""
    try:
        return job.found.read(job.request) if job.found else InputError(job.cause)
    except InputError as error:
        return type(error)(str(error))
    except MemoryError:
        return InputError("there is not enough memory to read it: use fewer --jobs.")


def read_all(jobs: Sequence[ImportJob], workers: int | None = None) -> Iterator[Reading]:
    """The result of each job, in order. Workers run only a little ahead, so memory does not grow with the tree."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(workers or cores, len(jobs))
    if workers < 2:
        yield from map(attempt, jobs)
        return
    pool = ProcessPoolExecutor(workers, initializer=_start_worker)
    ahead: deque[Future[Reading]] = deque()
    try:
        for job in jobs:
            ahead.append(pool.submit(attempt, job))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    except BrokenExecutor:
        raise InputError("A process that read files was killed, as for lack of memory: use fewer --jobs.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
