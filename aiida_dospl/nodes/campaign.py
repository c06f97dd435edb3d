"""A campaign's ledger of DFT runs, its progress, and the campaign behind a model."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from aiida import orm

from aiida_dospl.errors import InputError
from aiida_dospl.nodes.lookup import among, name_of, training_spectra

_CAMPAIGN = {"process_type": "aiida.workflows:dospl.campaign"}
_LEDGER = "dospl_campaign"  # the extra of a campaign's node that holds its ledger


@dataclass
class CampaignRun:
    """One structure of a campaign: built from ``recipe``, or else the campaign's input ``structures.<name>``."""

    name: str
    target: str  # its composition and surface
    recipe: dict[str, Any] | None = None
    uuid: str | None = None  # of the work chain that computes it, once there is one
    reused: bool = False  # whether another caller started that work chain
    for_width: bool = False  # It only gives slabs their lattice constant: it is not trained on, nor in the budget.
    opposed: bool = False  # whether Cr and Mn start antiparallel to their neighbours

    @property
    def process(self) -> Any:
        """The work chain's node; None before it starts, or after it was deleted."""
        return self.uuid and orm.QueryBuilder().append(orm.ProcessNode, filters={"uuid": self.uuid}).first(flat=True)

    @property
    def energy(self) -> float:
        """Of a finished run, in eV per atom."""
        outputs = self.process.outputs
        return outputs.energy.value / len(outputs.structure.sites)


@dataclass
class Ledger:
    """What a campaign has planned and started. It is saved as each run starts, so a crash starts nothing twice."""

    runs: list[CampaignRun] = field(default_factory=list)
    request: str = ""  # a checksum of what was asked for
    stopped: str | None = None  # why no more runs were added
    group: str | None = None  # the label of the group of its spectra

    @classmethod
    def of(cls, campaign: orm.Node) -> "Ledger":
        """The ledger on a campaign's node; an empty one before its first step."""
        stored = campaign.base.extras.get(_LEDGER, {})
        return cls(**stored | {"runs": [CampaignRun(**run) for run in stored.get("runs", [])]})

    def save(self, campaign: orm.Node) -> None:
        """Write it to the campaign's node."""
        campaign.base.extras.set(_LEDGER, asdict(self))

    def states(self) -> list[str]:
        """For each run ``waiting``, ``running``, ``finished`` or ``failed``."""
        found, columns = {}, ["uuid", "attributes.process_state", "attributes.exit_status"]
        if uuids := [run.uuid for run in self.runs if run.uuid]:
            query = orm.QueryBuilder().append(orm.ProcessNode, filters={"uuid": {"in": uuids}}, project=columns)
            for uuid, state, status in query.all():
                has_ended = state in ("finished", "excepted", "killed")
                found[uuid] = "finished" if status == 0 else "failed" if has_ended else "running"
        return [found.get(run.uuid, "waiting") for run in self.runs]

    def in_state(self, wanted: str) -> list[CampaignRun]:
        """The runs that are in this state now."""
        return [run for run, state in zip(self.runs, self.states(), strict=True) if state == wanted]

    def kept(self) -> list[CampaignRun]:
        """The finished runs to train on: of a composition's lattices and magnetic orders, the lowest in energy."""
        rivals: dict[str, list[CampaignRun]] = {}
        for run in (run for run in self.in_state("finished") if not run.for_width):
            is_bulk = run.recipe and not run.recipe["slab"]
            rivals.setdefault(run.target if is_bulk else repr(run.recipe or run.name), []).append(run)
        return [min(runs, key=lambda run: run.energy) for runs in rivals.values()]


def cause_of_failure(process: orm.ProcessNode) -> str:
    """One line on why a process did not finish well."""
    exception = (process.exception or "").strip().rpartition("\n")[2]
    return "It was killed." if process.is_killed else " ".join((process.exit_message or exception).split())


def error_of(validation: orm.Node) -> float | None:
    """One minus the cross-validated sigma, which is the end members' if there are no others; None if it is unknown."""
    sigmas = validation.base.attributes.get_many(["sigma", "end_member_sigma"])
    return next((1 - sigma for sigma in sigmas if sigma is not None), None)


def is_campaign(node: orm.Node) -> bool:
    """Whether this is the node of a ``dospl.campaign``."""
    return node.process_type == _CAMPAIGN["process_type"]


def campaigns_labelled(label: str) -> list[orm.WorkChainNode]:
    """The campaigns whose model was to get this label, which is their only input of type Str."""
    query = orm.QueryBuilder().append(orm.Str, filters={"attributes.value": label}, tag="label")
    return query.append(orm.WorkChainNode, with_incoming="label", filters=_CAMPAIGN).all(flat=True)


def campaign_of(model: orm.Node) -> Any:
    """The latest campaign that returned a model, or else some of its spectra; None if there is none."""
    for results in [model], training_spectra(model):
        query = orm.QueryBuilder().append(orm.Data, filters=among(node.pk for node in results), tag="result")
        if campaigns := query.append(orm.WorkChainNode, with_outgoing="result", filters=_CAMPAIGN).all(flat=True):
            return max(campaigns, key=lambda campaign: campaign.ctime)
    return None


def design_of(model: orm.Node) -> dict[str, Any] | None:
    """The fields of the ``Design`` by which a model's structures were built; None if no campaign built them."""
    return campaign.inputs.design.get_dict() if (campaign := campaign_of(model)) else None


def describe_campaign(node: Any) -> dict[str, Any]:
    """A campaign's progress, as JSON.

    ``state`` is running, finished, failed or killed. ``runs`` has each run's ``name``, ``state``, ``pk``, ``reused``,
    ``for_width``, and once it ends ``dos`` (a pk), ``energy`` (eV per atom) and ``kept``, or the ``cause`` of its
    failure. ``errors`` is one minus the cross-validated sigma after each training.
    """
    if not is_campaign(node):
        raise InputError(f"{name_of(node)} is no campaign: `verdi process list -a` shows those that there are.")
    ledger, inputs, runs = Ledger.of(node), node.inputs, []
    kept, states = ledger.kept(), ledger.states()
    for run, state in zip(ledger.runs, states, strict=True):
        process, facts = run.process, {"name": run.name, "state": state, "reused": run.reused}
        facts.update(pk=process and process.pk, for_width=run.for_width)
        if state == "finished":
            facts.update(dos=process.outputs.dos.pk, energy=run.energy, kept=run in kept)
        runs.append(facts | ({"cause": cause_of_failure(process)} if state == "failed" else {}))
    returned = [each.outputs for each in (*sorted(node.called, key=lambda child: child.ctime), node)]
    validations = dict.fromkeys(outputs.validation for outputs in returned if "validation" in outputs)
    ended = "finished" if node.is_finished_ok else "killed" if node.is_killed else "failed"
    state, model = ended if node.is_terminated else "running", getattr(node.outputs, "model", None)
    facts = {"kind": "campaign", "pk": node.pk, "uuid": node.uuid, "label": inputs.label.value, "state": state}
    facts.update(cause=cause_of_failure(node) if state == "failed" else None, code=inputs.code.full_label)
    facts.update(counts=dict(Counter(states)), runs=runs, errors=list(map(error_of, validations)))
    facts.update({name: inputs[name].value if name in inputs else None for name in ("target_error", "budget")})
    facts.update(stopped=ledger.stopped, group=ledger.group)
    return facts | {"model": model and model.pk, "model_label": model and model.label}
