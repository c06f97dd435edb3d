"""Naming and finding nodes: by label, by their links, and by the request that they answer.

A model's label names one model. The model that loses it stays, as ``LABEL@1``.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from typing import Any

from aiida import orm
from aiida.common.escaping import escape_for_sql_like
from aiida.manage import get_manager
from sqlalchemy import text

from aiida_dospl.errors import InputError
from aiida_dospl.structures.composition import same_fractions
from aiida_dospl.structures.system import System

SPECTRA = ("dos", "spectrum")
"""The kinds that were computed or measured, and so can be trained on."""
KIND = "attributes.dospl_kind"
REQUEST = "dospl_request"
"""The extra that holds the :func:`request_key` of a result."""
SYSTEM = "dospl_system"
"""The extra of a prediction that is labelled by its structure's file, by which ``MODEL:SYSTEM`` names it too."""
PRETRAINED = "pretrained"  # as in the model's settings, which `list` and `trace` do not import
_PK, _UUID_START = re.compile(r"[0-9]{1,9}"), re.compile(r"[0-9a-f]{4,8}|[0-9a-f]{8}-[0-9a-f-]{0,27}")
_MOST_LISTED = 8  # nodes of an ambiguous name
MAX_LABEL = 150
_MAX_RESULT_LABEL = 235  # of AiiDA's 255, which leaves room for :N and @N
_PATIENCE = 60_000  # ms that a writer waits for another in SQLite, which has one at a time


def kind_of(node: orm.Node) -> str | None:
    """The node's ``dospl_kind``; None for a node that is not ours."""
    return node.base.attributes.get("dospl_kind", None)


def type_of(node: orm.Node) -> str:
    """What a message says that a node is: its kind, or else its class."""
    return kind_of(node) or type(node).__name__


def attributes_of(node: orm.Node) -> dict[str, Any]:
    """The node's attributes, less the shapes that ArrayData adds."""
    return {key: value for key, value in node.base.attributes.all.items() if not key.startswith("array|")}


def name_of(node: orm.Node) -> str:
    """How a message names a node."""
    number = f"pk {node.pk}" if node.is_stored else "unstored"
    return f"{node.label} ({number})" if node.label else f"Node {number}"


def check_kind(node: orm.Node, *kinds: str) -> None:
    """Refuse a node of another kind than ``kinds``, or, with none given, a node that is not ours."""
    if not isinstance(node, orm.Node):
        raise InputError(f"A {type(node).__name__} is not a node: load one, or convert it with to_node.")
    kind = kind_of(node)
    if not isinstance(node, orm.ArrayData) or kind is None or (kinds and kind not in kinds):
        wanted = " or ".join(kinds) or "node of aiida-dospl"
        raise InputError(f"{name_of(node)} is a {type_of(node)}: give a {wanted}; `list` shows them.")


def among(pks: Iterable[int | None]) -> dict[str, Any]:
    """The filter for these nodes, of which there may be none."""
    return {"id": {"in": list(pks) or [-1]}}


def query_from(pks: Iterable[int | None], *columns: str) -> orm.QueryBuilder:
    """A query that starts at these nodes, under the tag ``start``, and returns these of their columns."""
    return orm.QueryBuilder().append(orm.Node, filters=among(pks), project=list(columns), tag="start")


def find_node(identifier: str | int, *kinds: str, store: bool = True) -> Any:
    """The node with this exact label, or else this pk or start of a UUID. With ``kinds``, it must be one of them.

    A label of the wrong kind, such as that of a spectrum from the file ``12.csv``, does not hide the pk 12.
    ``pretrained`` is the bundled model; without ``store``, it stays unstored until a step takes it.
    """
    if (text := str(identifier)) == PRETRAINED and (not kinds or "model" in kinds):
        from aiida_dospl.nodes.pretrained import pretrained_node

        return pretrained_node(store)
    searches: list[dict[str, Any]] = [{"id": int(text)}] if _PK.fullmatch(text) else []
    if text and not isinstance(identifier, int):
        ours = [{"label": text, "attributes": {"has_key": "dospl_kind"}}, *searches]
        searches = [search | {KIND: {"in": kinds}} for search in ours if kinds] + ours + [{"label": text}]
        model, _, system = text.partition(":")
        searches.append({"label": {"like": f"{escape_for_sql_like(model)}:%"}, f"extras.{SYSTEM}": system})
    if _UUID_START.fullmatch(text):
        searches.append({"uuid": {"like": f"{text}%"}})
    for filters in searches:
        found = orm.Node.collection.find(filters, order_by=[{"ctime": "desc"}], limit=_MOST_LISTED + 1)
        if len(found) > 1:
            listed = ", ".join(_told_apart(node) if row < _MOST_LISTED else "..." for row, node in enumerate(found))
            raise InputError(f"{text!r} names several nodes: give one of the pks {listed}.")
        if found:
            if kinds:
                check_kind(found[0], *kinds)
            return found[0]
    raise InputError(f"No node has the label, pk or UUID {text!r}: `list` shows those that there are.")


def _told_apart(node: orm.Node) -> str:
    group = query_from([node.pk]).append(orm.Group, with_node="start", project="label").first(flat=True)
    origin = f"group {group}" if group else f"{node.ctime:%Y-%m-%d %H:%M}"
    return f"{node.pk} ({type_of(node)}, {origin})"


def find_group(label: str) -> orm.Group:
    """The group with this label, or else this pk."""
    find = orm.Group.collection.find
    if found := find({"label": label}) or (_PK.fullmatch(label) and find({"id": int(label)})):
        return found[0]
    raise InputError(f"No group has the label {label!r}: `verdi group list` shows those that there are.")


def group_spectra(group: orm.Group, exclude: Iterable[str] = ()) -> list[orm.ArrayData]:
    """A group's members, all of which must be spectra, less those that ``exclude`` names."""
    members = oldest_first(group.nodes)
    excluded = {node.pk for name in exclude for node in _members_named(name, members, group)}
    members = [node for node in members if node.pk not in excluded]
    for node in members:
        if kind_of(node) not in SPECTRA:
            cure = "leave it out with --exclude, or `adopt` it if it is a calculation"
            raise InputError(f"The group {group.label} holds {name_of(node)}, a {type_of(node)} and no DOS: {cure}.")
    return members


def _members_named(name: str, members: list[orm.ArrayData], group: orm.Group) -> list[orm.ArrayData]:
    """By exact label, or else by pk or UUID, or else by composition."""
    by_label = [node for node in members if node.label == name]
    by_id = [node for node in members if str(node.pk) == name or (len(name) > 3 and node.uuid.startswith(name))]
    found = by_label or by_id
    if not found:
        with suppress(InputError):
            wanted = System.of(name).fractions
            found = [node for node in members if same_fractions(node.base.attributes.get("fractions", {}), wanted)]
    if not found:
        raise InputError(f"No member of {group.label} has the label, pk or composition {name!r}: correct --exclude.")
    return found


def oldest_first(nodes: Iterable[Any]) -> list[Any]:
    """By time, as importing an archive gives new pks in no order."""
    return sorted(nodes, key=lambda node: (node.ctime, node.pk))


def optional_parent(node: orm.Node, label: str) -> Any:
    """The input with this link label of the calculation that made ``node``; None if it was made in another way."""
    creator = getattr(node, "creator", None)
    return creator.inputs[label] if creator and label in creator.inputs else None


def parent(node: orm.Node, label: str) -> Any:
    """The same, where the input must be there."""
    if (found := optional_parent(node, label)) is not None:
        return found
    raise InputError(f"{name_of(node)} has no {label} in its provenance: make it with the commands or calcfunctions.")


def first_version(model: orm.Node) -> Any:
    """The model itself or, if ``renew`` made it, the one that was trained by an earlier version."""
    return first_version(earlier) if (earlier := optional_parent(model, "model")) else model


def with_renewals(model: orm.Node) -> list[Any]:
    """A model, and those that ``renew`` made of it. Their results all count as that model's."""
    return [model, *(each for made in results_of(model, ["model"], link="model") for each in with_renewals(made))]


def training_spectra(model: orm.Node) -> list[orm.ArrayData]:
    """The spectra that a model was trained on. The pretrained model has none, as its library is one node."""
    step = parent(first_version(model), "digitized").creator
    links = step.base.links.get_incoming(orm.ArrayData) if step else ()
    return oldest_first(link.node for link in links if link.link_label != "prior")


def prior_of(model: orm.Node) -> Any:
    """The model that this one started from, or None."""
    if earlier := optional_parent(model, "model"):
        return optional_parent(model, "prior") or prior_of(earlier)
    return optional_parent(optional_parent(model, "digitized"), "prior")


def names_in(stack: orm.Node) -> list[str]:
    """What the user called the systems in a stack of predictions; empty if they have no names."""
    targets = optional_parent(stack, "targets")
    return targets.base.attributes.get("names", []) if targets else []


def results_of(node: orm.Node, kinds: Iterable[str], filters: dict | None = None, link: str = "") -> list[Any]:
    """The nodes of ``kinds`` that a calculation made directly from ``node``, by any or this ``link``; oldest first."""
    query, edge = query_from([node.pk]), {"label": link} if link else None
    query.append(orm.CalcFunctionNode, with_incoming="start", edge_filters=edge, tag="step")
    query.append(orm.ArrayData, with_incoming="step", filters={KIND: {"in": list(kinds)}, **(filters or {})})
    return oldest_first(query.all(flat=True))


def validation_of(model: orm.Node) -> orm.ArrayData | None:
    """A model's latest cross-validation."""
    return next(reversed(results_of(model, ["validation"])), None)


def request_key(*parts: Any) -> str:
    """A checksum of what is asked, from JSON, systems and nodes, under which :func:`remember` files the result.

    A Dict, List or Str counts by its value. Any other node counts by its UUID, as an equal one needs a link of its own.
    """

    def as_json(part: System | orm.Node) -> Any:
        if isinstance(part, System):
            return [part.composition, part.shape, part.miller, part.lattice, part.cell and part.cell.fingerprint]
        return part.base.attributes.all if isinstance(part, orm.Dict | orm.List | orm.Str) else part.uuid

    return hashlib.sha256(json.dumps(parts, default=as_json, sort_keys=True).encode()).hexdigest()[:32]


def remember(node: orm.Node, key: str) -> None:
    """Mark a result, or a run, as the answer to a request."""
    node.base.extras.set(REQUEST, key)


def earlier_results(key: str, **filters: Any) -> list[Any]:
    """The nodes that :func:`remember` marked with this key, oldest first. ``filters`` are on columns, as ``label``."""
    return oldest_first(orm.ArrayData.collection.find({f"extras.{REQUEST}": key, **filters}))


@contextmanager
def exclusively() -> Iterator[None]:
    """A short transaction for which all others of its kind wait, so that a label that is seen to be free stays so."""
    storage = get_manager().get_profile_storage()
    if storage.in_transaction:  # AiiDA would commit the outer one with the inner
        yield
        return
    with storage.transaction() as session:
        if session.bind.dialect.name == "sqlite":
            session.execute(text(f"PRAGMA busy_timeout = {_PATIENCE}"))
        session.execute(text("UPDATE db_dbsetting SET key = key WHERE key = 'repository|uuid'"))  # locks, and no more
        session.expire_all()
        yield


def _models_labelled(label: str) -> list[Any]:
    return orm.ArrayData.collection.find({KIND: "model", "label": label})


def is_superseded(label: str) -> bool:
    """Whether a model with this label was replaced."""
    return bool(re.fullmatch(r".*@[0-9]+(:renewed(:[0-9]+)?)*", label))


def check_label(label: str, replace: bool = False) -> None:
    """Refuse a label that a new model cannot take."""
    if not label.strip() or len(label) > MAX_LABEL or not label.isprintable() or label.isdigit():
        raise InputError(f"{label[:40]!r} is no label: give up to {MAX_LABEL} printable characters, not digits alone.")
    if is_superseded(label):
        raise InputError(f"{label!r} looks like the label of a replaced model: give one that does not end in @N.")
    if label == PRETRAINED:
        raise InputError(f"{PRETRAINED} names the bundled model: give another --label.")
    if not replace and (holders := _models_labelled(label)):
        cure = "give another, or --replace to take it"
        raise InputError(f"The label {label} belongs to another model (pk {holders[0].pk}): {cure}.")


@exclusively()
def assign_label(model: orm.Node, label: str, replace: bool = False) -> None:
    """Label a model that has no label. With ``replace``, the holder is superseded."""
    if not model.label:
        check_label(label, replace)
        supersede(label)
        model.label = label


def supersede(label: str) -> list[orm.ArrayData]:
    """Free a label: the model that has it, its results and its group become ``LABEL@N``. Returns such models."""
    for holder in (holders := _models_labelled(label)):
        groups = query_from([holder.pk]).append(orm.Group, with_node="start", filters={"label": evidence_label(holder)})
        holder.label = next(f"{label}@{n}" for n in count(1) if not _models_labelled(f"{label}@{n}"))
        named = {"label": {"like": f"{escape_for_sql_like(label)}:%"}}
        for model in with_renewals(holder):
            for result in results_of(model, ["model", "prediction", "predictions", "score", "screen"], named, "model"):
                result.label = holder.label + result.label.removeprefix(label)
        if (group := groups.first(flat=True)) and not orm.Group.collection.count({"label": evidence_label(holder)}):
            group.label = evidence_label(holder)
    return holders


def evidence_label(model: orm.Node) -> str:
    """The label of the group that ``gather`` fills by default."""
    return f"{model.label or model.pk}-evidence"


def result_label(source: orm.Node, what: str, numbered: bool = False) -> str:
    """A label that no node has for something made from ``source``, such as ``CuNi:Cu6Ni10``, then ``CuNi:Cu6Ni10:2``.

    If ``numbered``, it ends in ``-1``, then ``-2``.
    """
    stem = f"{source.label or source.pk}:{what}"[:_MAX_RESULT_LABEL]
    alike = {"label": {"like": f"{escape_for_sql_like(stem)}%"}}
    taken = set(orm.QueryBuilder().append(orm.ArrayData, filters=alike, project="label").all(flat=True))
    labels = (f"{stem}-{n}" for n in count(1)) if numbered else chain([stem], (f"{stem}:{n}" for n in count(2)))
    return next(label for label in labels if label not in taken)


def structure_name(structure: orm.StructureData) -> str:
    """What a table of results calls a structure. Unlike a pk, it holds in any profile."""
    return structure.label or f"{structure.get_formula()} {structure.uuid[:8]}"


def model_key(fingerprint: str, spectra: Iterable[orm.Node]) -> str:
    """The request for a model: the ``fingerprint`` of its checked runs, settings and prior, and these very nodes."""
    return request_key(fingerprint, sorted(node.uuid for node in spectra))


def same_model(fingerprint: str, spectra: Iterable[orm.Node], label: str) -> orm.ArrayData | None:
    """The model that answered this request, under this label or, after an interruption, under none."""
    found = earlier_results(model_key(fingerprint, spectra), label={"in": [label, ""]})
    return min(found, key=lambda model: not model.label, default=None)
