"""The pretrained model in the graph: four nodes, each with a UUID that is the same in every profile.

The library's structures, settings and spectra are stacked in one node. It and the fit's settings are the inputs of one
calculation, which stands for the fit that was run before the release, and whose result is the model.
"""

import hashlib
import logging
import uuid
from functools import cache
from typing import Any

import aiida
from aiida import orm
from aiida.common.links import LinkType

from aiida_dospl import __version__
from aiida_dospl.model.model import PRETRAINED_FILE
from aiida_dospl.nodes import to_node
from aiida_dospl.nodes.lookup import PRETRAINED, exclusively, supersede
from aiida_dospl.record import Record

_LOG = logging.getLogger(__name__)


@cache
def pretrained_uuid(part: str = "model") -> str:
    """From the bundled file's checksum, so that a release with another pretrained model gets other nodes."""
    checksum = hashlib.sha256(PRETRAINED_FILE.read_bytes()).hexdigest()
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"aiida-dospl/pretrained/{checksum}/{part}"))


def pretrained_node(store: bool = True) -> orm.ArrayData:
    """The model's node, which is stored when it is first asked for; without ``store``, it may come unstored."""
    if found := _stored():
        return found
    record = Record.load(PRETRAINED_FILE)
    model = _fixed(to_node(record), "model", PRETRAINED)
    if not store:
        return model
    step = _fixed(orm.CalcFunctionNode(process_type="aiida_dospl.fit"), "fit", "fit")
    step.description = "Stands for library/train.py, which made the bundled model before its release."
    step.base.attributes.set_many({"process_label": "fit", "process_state": "finished", "exit_status": 0})
    step.base.attributes.set("version", {"core": aiida.__version__, "plugin": __version__})
    inputs = {
        "digitized": _fixed(to_node(record.part("training")), "library", f"{PRETRAINED}:library"),
        "settings": _fixed(orm.Dict(record.attributes["settings"]), "settings"),
    }
    with exclusively():
        if found := _stored():  # by another command, meanwhile
            return found
        for old in supersede(PRETRAINED):
            _LOG.warning("%s now names this version's bundled model; the earlier one is %s.", PRETRAINED, old.label)
        for link, node in inputs.items():
            step.base.links.add_incoming(node.store(), LinkType.INPUT_CALC, link)
        model.base.links.add_incoming(step.store(), LinkType.CREATE, "result")
        model.store()
        step.seal()
    return model


def _stored() -> Any:
    return orm.ArrayData.collection.query({"uuid": pretrained_uuid()}).first(flat=True)


def _fixed(node: Any, part: str, label: str = "") -> Any:
    """AiiDA has no public way to choose a new node's UUID."""
    node.backend_entity.bare_model.uuid, node.label = pretrained_uuid(part), label
    return node
