"""Storing the runs of a tree in a group, so that doing it again changes only what has changed."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from aiida import orm

from aiida_dospl.calculations.store import store_dos
from aiida_dospl.errors import InputError
from aiida_dospl.nodes.lookup import exclusively, query_from, request_key
from aiida_dospl.readers.discovery import ImportJob, read_all
from aiida_dospl.readers.tables import NotASpectrum
from aiida_dospl.spectrum import Spectrum
from aiida_dospl.structures.system import System

IMPORTED = "dospl_import"
"""The extra with checksums of where a run was found (``origin``), of its file, and of what was read (``content``)."""
_TURN, _PAUSE = 1.5, 0.12  # s of our writing, and the gap that lets a daemon in; it tries every 0.1 s, for 5 s
_NAMED_AS_DOS = re.compile(r"(?<![a-z])[pt]?dos(?![a-z])", re.IGNORECASE)


@dataclass
class Outcome:
    """What became of one run: ``new``, ``replaced``, ``unchanged``, ``skipped`` or ``refused``."""

    label: str
    path: str
    status: str
    cause: str | None = None
    system: str | None = None
    band_centre: float | None = None
    notes: list[str] = field(default_factory=list)
    pk: int | None = None
    replaces: list[int] = field(default_factory=list)


def import_runs(
    jobs: Sequence[ImportJob], group: str | None, dry_run: bool = False, workers: int | None = None
) -> Iterator[Outcome]:
    """Read the runs in parallel, and store each one in ``group`` as it arrives, wholly or not at all.

    A run whose files or metadata changed takes the place of its old node in the group; that node is not deleted.
    """
    members, turn = _members(group) if group else {}, time.monotonic()
    seen: dict[str, tuple[str, System]] = {}
    for job, result in zip(jobs, read_all(jobs, workers), strict=True):
        outcome = _judge(job, result, seen)
        if isinstance(result, Spectrum) and outcome.status == "new":
            try:
                _place(job, result, outcome, members, None if dry_run else group)
            except InputError as error:
                outcome = Outcome(outcome.label, outcome.path, "refused", str(error))
        if outcome.pk and time.monotonic() - turn > _TURN:
            time.sleep(_PAUSE)
            turn = time.monotonic()
        yield outcome


def _members(group: str) -> dict[int, tuple[str, dict[str, str]]]:
    """By pk, the label and the checksums of each imported node in a group."""
    query = orm.QueryBuilder().append(orm.Group, filters={"label": group, "type_string": "core"}, tag="group")
    query.append(orm.ArrayData, with_group="group", project=["id", "label", f"extras.{IMPORTED}"])
    return {pk: (label, marks) for pk, label, marks in query.all() if marks}


def _judge(job: ImportJob, result: Spectrum | InputError, seen: dict[str, tuple[str, System]]) -> Outcome:
    """``new``, unless the run is refused, or is a copy of one that this import has ``seen``."""
    label, path = job.given_label or getattr(result, "label", "") or job.label, str(job.path)
    if isinstance(result, InputError):
        wanted = job.named or job.request.columns or _NAMED_AS_DOS.search(job.path.name)
        status = "skipped" if isinstance(result, NotASpectrum) and not wanted else "refused"
        return Outcome(label, path, status, str(result))
    if result.prediction is not None:
        cause = "it is a prediction, and would be stored as DFT: predict it from its model."
        return Outcome(label, path, "refused", cause)
    system = result.material
    if result.fingerprint in seen:
        first, twin = seen[result.fingerprint]
        if (twin.composition, twin.facet) == (system.composition, system.facet):
            return Outcome(label, path, "skipped", f"it is a copy of {first}.")
        cause = f"it has the very curve of {first}, which is {twin}, not {system}: check both."
        return Outcome(label, path, "refused", cause)
    seen[result.fingerprint] = label, replace(system, cell=None)
    centre, notes = getattr(result, "band_centre", math.nan), list(result.notes)
    if job.request.fermi_energy not in (None, 0, result.settings.get("fermi_energy")):
        notes.append("It keeps the Fermi level that its files tell.")
    return Outcome(label, path, "new", None, str(system), None if math.isnan(centre) else centre, notes)


def _place(job: ImportJob, spectrum: Spectrum, outcome: Outcome, members: dict, group: str | None) -> None:
    """Find the ``members`` that are this run, and store it in their place, if it differs and there is a ``group``."""
    facts = spectrum.fingerprint, spectrum.quantity, spectrum.material, spectrum.settings, job.given_label
    checksum = spectrum.sources[0].get("sha256", spectrum.fingerprint)
    marks = {"origin": request_key(job.origin), "content": request_key(*facts), "checksum": checksum}
    for pk, (label, stored) in members.items():
        if stored["content"] == marks["content"]:
            outcome.status, outcome.pk, outcome.label = "unchanged", pk, label
            return
    # A member is an earlier state of this run if it came from the same place, or from the same file.
    outcome.replaces = [
        pk for pk, (_, stored) in members.items() if any(stored.get(key) == marks[key] for key in marks)
    ]
    for pk in outcome.replaces:
        outcome.status = "replaced"
        del members[pk]
    if group is None:
        return
    with exclusively():
        node, (target, _) = store_dos(spectrum, outcome.label), orm.Group.collection.get_or_create(group)
        node.base.extras.set(IMPORTED, marks)
        # A manifest may give a run the label that it had, and then its node is the same.
        outcome.replaces = [pk for pk in outcome.replaces if pk != node.pk]
        for old in map(orm.load_node, outcome.replaces):
            target.remove_nodes(old)
            if not query_from([old.pk]).append(orm.Group, with_node="start").count():
                old.label = f"{old.label}@replaced"  # so that the label names the new node alone
        target.add_nodes(node)
        outcome.pk = node.pk
