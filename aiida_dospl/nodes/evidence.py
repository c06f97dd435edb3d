"""A model's evidence as a group to archive, and what else such an archive would publish."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

from aiida import orm
from aiida.manage import get_manager
from aiida.tools.graph.graph_traversers import get_nodes_export

from aiida_dospl.errors import InputError
from aiida_dospl.nodes import lookup
from aiida_dospl.nodes.lookup import KIND, SPECTRA, among, check_kind, evidence_label, name_of, query_from, results_of
from aiida_dospl.nodes.queries import RESULTS

MARK = "dospl_evidence"
"""The extra of a group that :func:`gather` made."""
PRIVATE = {
    "e-mail addresses": ["email"],
    "names": ["full_name", "institution"],
    "host names": ["hostname", "allocated_machines", "Cluster", "NodeList"],
    "accounts": ["account", "job_owner", "Account", "User"],
    "queues": ["queue_name", "qos", "Partition"],
    "paths": ["remote_path", "remote_workdir", "filepath_executable", "workdir"],
    "job script lines": ["prepend_text", "append_text", "custom_scheduler_commands", "environment_variables"],
    "comments": ["user_comment"],
}
"""The kinds of private data, each with the keys under which AiiDA and Slurm's ``sacct`` record it."""
_KIND_BY_KEY = {key: kind for kind, keys in PRIVATE.items() for key in keys}
_CURE = "`import` that run from its folder, and train or score with that instead."
_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})*\.[A-Za-z]{2,}")
_PATH = re.compile(r"/(?<![\w.:/)\]}<>~^*!-]/)[\w.@+{}-]+(?:/[\w.@+{}-]+)+")  # the slash first, for speed
_PIECE, _OVERLAP = 2**22, 2**12  # bytes; the second is longer than anything that is searched for
_MAX_DEPTH = 8  # of archives within archives
_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma, b"]\0\0": lzma}
_UNREADABLE = (b"\x1f\x9d", b"(\xb5/\xfd", b'\x04"M\x18', b"7z\xbc\xaf", b"Rar!", b"LZIP")  # .Z, zstd, lz4, ...
# An OUTCAR quotes a POTCAR's header, but neither its tables nor its last line.
_HEADER = (b"PSCTR", b"VRHFIN", b"TITEL", b"PAW_")
_TABLES = (b"local part", b"Non local Part", b"PAW radial sets", b"pseudo wavefunction", b"ae wavefunction")
_TABLE = [re.compile(heading + rb"[ \r]*\n[ \r\n]*-?[\d.]+\s") for heading in _TABLES]
_END = re.compile(rb"\n *End of Dataset")


def gather(model: orm.Node, label: str | None = None) -> tuple[orm.Group, set[int], dict[str, list[str]]]:
    """Add a model, its training spectra, its results and their references to a new group, or to one made here.

    :return: the group, the pks of all that ``verdi archive create`` takes with it, and their :func:`private_data`.
    """
    check_kind(model, "model")
    label = label or evidence_label(model)
    group = orm.QueryBuilder().append(orm.Group, filters={"label": label}).first(flat=True)
    if group and not group.base.extras.get(MARK, False):
        raise InputError(f"The group {label} exists and holds other things: give another --group.")
    models = lookup.with_renewals(model)
    references = query_from(version.pk for version in models)
    references.append(orm.CalcFunctionNode, with_incoming="start", edge_filters={"label": {"!==": "prior"}}, tag="step")
    references.append(orm.ArrayData, with_outgoing="step", filters={KIND: {"in": SPECTRA}})
    results = [result for version in models for result in results_of(version, RESULTS)]
    members = {*models, *lookup.training_spectra(model), *results, *references.all(flat=True)}
    archived = get_nodes_export([node.pk or 0 for node in chain(members, group.nodes if group else ())])["nodes"]
    private = private_data(archived)
    if not group:
        group = orm.Group(label, description=f"The evidence for the model {name_of(model)}")
        group.base.extras.set(MARK, True)
    group.store().add_nodes(list(members))
    return group, archived, private


def private_data(pks: Collection[int]) -> dict[str, list[str]]:
    """What these nodes, their users, computers, logs and comments say about people and machines, by :data:`PRIVATE`.

    Text files, such as job scripts and the output of DFT, are searched for e-mail addresses and paths. A POTCAR is
    refused: aiida-vasp keeps them out of the graph, but a user may have had one retrieved or stored.
    """
    found, files = set(_in_json(_people_and_machines(pks))), dict[str, tuple[int, str]]()
    columns = "id", "repository_metadata", "label", "description", "attributes", "extras"
    for pk, folder, *fields in query_from(pks, *columns).all():
        _refuse_potcar(pk, "text in its attributes or extras", json.dumps(fields).encode())
        found.update(_in_json(fields))
        files |= {key: (pk, path) for path, key in _keys(folder)}  # so that equal files are read once
    repository = get_manager().get_profile_storage().get_repository()
    for key, (pk, path) in files.items():
        has_header = False
        for piece in _content(repository, key, pk, path):
            has_header = _refuse_potcar(pk, path, piece, has_header)
            if b"\0" not in piece and piece[:256].isascii():
                found.update(_in_text(piece.decode(errors="replace")))
    lines = sorted({(kind, " ".join(text.split())) for kind, text in found})
    return {kind: [line for its_kind, line in lines if its_kind == kind and line] for kind in PRIVATE}


def _people_and_machines(pks: Collection[int]) -> list[Any]:
    """The users, computers, comments and logs of these nodes, as JSON with the keys of :data:`PRIVATE`."""

    def joined(entity: Any, *columns: str) -> orm.QueryBuilder:
        return query_from(pks).append(entity, with_node="start", project=list(columns), tag="joined")

    users = joined(orm.User).distinct().all(flat=True)
    users += joined(orm.Comment).append(orm.User, with_comment="joined").all(flat=True)
    computers = orm.Computer.collection.find(among(joined(orm.Computer, "id").distinct().all(flat=True)))
    return [
        [{"email": u.email, "full_name": f"{u.first_name} {u.last_name}", "institution": u.institution} for u in users],
        [[{"hostname": computer.hostname}, computer.description, computer.metadata] for computer in computers],
        {"user_comment": joined(orm.Comment, "content").all(flat=True)},
        joined(orm.Log, "message", "metadata").all(),
    ]


def _in_text(text: str) -> Iterator[tuple[str, str]]:
    """Private data that is known by its looks, as pairs of a kind and a text."""
    yield from (("paths", path) for path in _PATH.findall(text))
    words = [word for word in text.split() if "@" in word] if "@" in text else []
    yield from (("e-mail addresses", address) for word in words for address in _ADDRESS.findall(word))


def _in_json(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The same in JSON, where it is also known by its key."""
    if isinstance(value, dict):
        if key == "detailed_job_info":  # from Slurm, the table of sacct
            yield from _in_json(list(csv.DictReader(str(value.get("stdout")).splitlines(), delimiter="|")))
        for name, item in value.items():
            if key == "environment_variables":
                yield from _in_json(f"{name}={item}", key)
            else:
                yield from _in_json(item, key if key == "allocated_machines" else name)
    elif isinstance(value, list):
        yield from (pair for item in value if not isinstance(item, int | float) for pair in _in_json(item, key))
    elif isinstance(value, str):
        if kind := _KIND_BY_KEY.get(key):
            yield kind, value
        if kind != "paths":
            yield from _in_text(value)


def _refuse_potcar(pk: int, name: str, piece: bytes, has_header: bool = False) -> bool:
    """Refuse a potential of VASP's, even a part of one, in any Unicode encoding. Returns whether a header was seen."""
    text = piece.replace(b"\0", b"")
    if name != "source_file":  # JSON escapes the ends of lines. So does a calcfunction that only mentions them.
        text = text.replace(rb"\r", b"").replace(rb"\n", b"\n")
    has_header = has_header or any(word in text for word in _HEADER)
    if (has_header and b"End of Dataset" in text and _END.search(text)) or any(t.search(text) for t in _TABLE):
        raise InputError(f"Node {pk} holds {name}, with potentials that VASP's licence forbids to publish: {_CURE}")
    return has_header


def _content(repository: Any, key: str, pk: int, path: str) -> Iterator[bytes]:
    try:
        with repository.open(key) as stream:
            yield from _pieces(stream)
    except Exception as error:  # Each format has its own.
        raise InputError(f"Node {pk} holds {path}, which cannot be searched for POTCARs ({error}): {_CURE}") from error


def _keys(folder: Mapping[str, Any], start: str = "") -> Iterator[tuple[str, str]]:
    """The path and repository key of each file in a node's ``repository_metadata``."""
    for name, entry in folder.get("o", {}).items():
        yield from [(start + name, entry["k"])] if "k" in entry else _keys(entry, f"{start}{name}/")


def _pieces(stream: Any, depth: int = 0) -> Iterator[bytes]:
    """A file in overlapping pieces, and then the same of all that is packed in it."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it has archives within archives more than {_MAX_DEPTH} deep")
    head = piece = stream.read(_PIECE)
    yield piece
    while more := stream.read(_PIECE):
        yield (piece := piece[-_OVERLAP:] + more)
    for member in _members(stream, head):
        yield from _pieces(member, depth + 1)


def _members(stream: Any, head: bytes) -> Iterator[Any]:
    """The files in an archive, or the texts in an HDF5 file. The format is known by the first bytes."""
    if head.startswith(_UNREADABLE):
        raise ValueError("its compression is none of gzip, bzip2, xz and zip")
    if head[257:262] == b"ustar":
        stream.seek(0)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            yield from (tar.extractfile(entry) for entry in tar if entry.isfile())
    elif module := next((module for start, module in _COMPRESSED.items() if head.startswith(start)), None):
        stream.seek(0)
        yield module.open(stream)
    elif head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            yield from map(archive.open, archive.infolist())
    elif head.startswith(b"\x89HDF"):
        import h5py

        with h5py.File(stream) as file:
            file.visit((names := list[str]()).append)
            for item in map(file.get, names):
                if isinstance(item, h5py.Dataset) and item.dtype.kind in "SO" and item.size:
                    yield io.BytesIO(b"\n".join(text for text in item[...].flat if isinstance(text, bytes)))
