"""A finished aiida-vasp or aiida-quantumespresso run as a DOS node."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeGuard

import numpy as np
from aiida import orm
from aiida.common.links import LinkType
from aiida.tools.graph.graph_traversers import traverse_graph

from aiida_dospl.calculations.recording import run_step, sharing_work, step
from aiida_dospl.errors import InputError
from aiida_dospl.nodes import from_node, to_node
from aiida_dospl.nodes.lookup import exclusively, results_of
from aiida_dospl.readers.checks import BAND_PATH, NO_PROJECTIONS, refuse_path
from aiida_dospl.readers.qe import D_ORBITALS, parse_xml, projwfc_smearing
from aiida_dospl.readers.run import Request, Run
from aiida_dospl.readers.vasp import Tags, convergence_notes, vasp_channels, vasp_settings
from aiida_dospl.readers.vasp.vasprun import read_vasprun
from aiida_dospl.spectrum import Dos
from aiida_dospl.structures.cell import Cell
from aiida_dospl.structures.composition import format_formula
from aiida_dospl.structures.lattices import parse_miller

ADOPT = "aiida.calculations:dospl.adopt"
_VASP = ("aiida.calculations:vasp.vasp", "aiida.calculations:vasp.immigrant")
_PROJWFC, _PW = "aiida.calculations:quantumespresso.projwfc", "aiida.calculations:quantumespresso.pw"
_READABLE_VASP_EXITS = (0, 702, 1004)  # success; a relaxation out of steps; a node that aiida-vasp could not make
_PROJECTIONS = ("projections", "projections_up", "projections_down")
_SAME_PLACE = 0.01  # A


@step
def adopt(structure: orm.Data, parameters: orm.Dict, channel: orm.Str, **outputs: Any) -> orm.ArrayData:
    """The DOS of a finished run, which descends from that run's structure, parameters and outputs.

    Call it as ``adopt(**adopt_inputs(process))``. Outputs that would give a wrong DOS end it with exit status 300.
    """
    stated: dict[str, Any] = {name: tuple(outputs[name]) for name in ("miller", "window") if name in outputs}
    request, tags = Request(channel.value, **stated), parameters.get_dict()
    atoms = structure.get_ase()  # type: ignore[attr-defined]
    atoms.pbc = True  # as a plane-wave code sees it, whatever the structure says
    cell = Cell.of(atoms)
    if "total" in outputs:
        dos = _from_projections(outputs, request)
        moved = tags.get("CONTROL", {}).get("calculation", "scf") not in ("scf", "nscf")
    elif "retrieved" in outputs:
        with _open(outputs["retrieved"], "vasprun.xml") as handle:
            dos, moved = read_vasprun(handle, request.shell, **stated), Tags(tags).number("NSW") > 0
    elif "dos" in outputs:
        dos, moved = _from_vasp_arrays(outputs, tags, cell, request), False
    else:
        raise InputError("There are no outputs to adopt: collect the inputs with `adopt_inputs`.")
    # aiida-vasp accepts any vasprun.xml, such as one that an earlier job left in the folder.
    if difference := Cell.of(dos.material.cell).difference(cell, math.inf if moved else _SAME_PLACE):
        went_in, cure = format_formula(cell.counts), "check that the code runs in the job's own folder"
        raise InputError(f"The output is not of the {went_in} that went in, but of {difference}: {cure}.")
    return to_node(dos)


@sharing_work()
def adopt_into(group: str, process: orm.Node, dry_run: bool = False, **choices: Any) -> dict[str, Any]:
    """Put a process's DOS in a group, where it replaces one of the same run with another Miller index.

    :param choices: those of :func:`adopt_inputs`.
    :return: ``process``, ``status`` (new, known or refused) and ``notes``, which hold the cause of a refusal;
        otherwise also the DOS' ``pk``, ``label``, ``system`` and ``band_centre``.
    """
    try:
        inputs: dict[str, Any] = adopt_inputs(process, **choices)
        made = results_of(_source(inputs), ["dos"], {"attributes.channel": inputs["channel"].value})
        earlier = [old for old in reversed(made) if old.creator and old.creator.process_type == ADOPT]
        miller = inputs["miller"].get_list() if "miller" in inputs else None
        known = [old for old in earlier if miller in (None, old.base.attributes.get("miller"))]
        node = known[0] if known else adopt.compute(**inputs)
    except InputError as error:
        return {"process": process.pk, "status": "refused", "notes": [str(error)]}
    system = str(from_node(node).material)
    label = node.label or f"{process.label or system}:{process.pk}"
    if not dry_run:
        with exclusively():
            node = node if known else run_step(adopt, **inputs)  # which does not read the outputs again
            node.label, (members, _) = label, orm.Group.collection.get_or_create(group)
            members.add_nodes(node)
            members.remove_nodes([old for old in earlier if old != node])
    figures = {name: node.base.attributes.get(name) for name in ("band_centre", "notes")}
    status = "known" if known else "new"
    return {"process": process.pk, "status": status, "pk": node.pk, "label": label, "system": system, **figures}


def adopt_inputs(
    process: orm.Node, channel: str = "d", miller: Any = None, window: Sequence[float] | None = None
) -> dict[str, orm.Data]:
    """The inputs of :func:`~aiida_dospl.calculations.adopt.adopt` for a finished calculation or work chain.

    :param miller: three indices, for a slab whose own cannot be recognised.
    :param window: the energies that the DOS must cover, in eV from the Fermi level; -10 to 5 by default.
    :raises InputError: if the process failed, or ran no job with a projected DOS.
    """
    job = _dos_job(process)
    inputs = _vasp_inputs(job) if job.process_type in _VASP else _projwfc_inputs(job)
    inputs["channel"] = orm.Str(channel)
    if miller is not None:
        inputs["miller"] = orm.List(list(parse_miller(miller)))
    if window is not None:
        if not all(map(math.isfinite, window)):
            raise InputError(f"{tuple(window)} is not a window: give the lower and the upper energy in eV.")
        inputs["window"] = orm.List(list(window))
    return inputs


def _source(inputs: Mapping[str, Any]) -> orm.Data:
    """The one among the inputs of `adopt` that only the job with the DOS can have made."""
    return next(inputs[name] for name in ("total", "retrieved", "dos") if name in inputs)


def _dos_job(process: orm.Node) -> orm.CalcJobNode:
    """The VASP or projwfc.x job behind a work chain's ``dos``, or else the last one behind any of its outputs."""
    if not isinstance(process, orm.ProcessNode):
        raise InputError(f"{_name(process)} is no calculation or work chain: give the process that made it.")
    _check_finished(process)
    if _is_dos_job(process):
        return process
    jobs = list(filter(_is_dos_job, process.called_descendants))
    if not jobs:
        raise InputError(f"{_name(process)} ran neither VASP nor projwfc.x: give a process that did.")
    outputs = process.base.links.get_outgoing(link_type=LinkType.RETURN).all()
    makers = {link.link_label: job for link in outputs if (job := _maker(link.node)) in jobs}
    jobs = [makers["dos"]] if "dos" in makers else list(makers.values()) or jobs
    last = max(jobs, key=lambda job: job.ctime)
    stages = traverse_graph([last.pk or 0], links_backward=[LinkType.INPUT_CALC, LinkType.CREATE])["nodes"]
    if any(job.is_finished_ok and job.pk not in stages for job in jobs):  # no failed attempt, and no earlier stage
        pks = ", ".join(str(pk) for pk in sorted({job.pk or 0 for job in jobs}))
        raise InputError(f"{_name(process)} has several results: adopt those you want of its jobs {pks}.")
    _check_finished(last)
    return last


def _is_dos_job(process: orm.ProcessNode) -> TypeGuard[orm.CalcJobNode]:
    return isinstance(process, orm.CalcJobNode) and process.process_type in (*_VASP, _PROJWFC)


def _maker(output: Any) -> Any:
    """The job that made an output, or whose outputs were adopted as this one."""
    maker = output.creator
    return _source(maker.inputs).creator if maker is not None and maker.process_type == ADOPT else maker


def _name(node: orm.Node) -> str:
    return f"{getattr(node, 'process_label', None) or type(node).__name__}<{node.pk}>"


def _check_finished(process: orm.ProcessNode) -> None:
    if not process.is_terminated:
        raise InputError(f"{_name(process)} has not finished: adopt it when it has.")
    if process.exit_status not in (_READABLE_VASP_EXITS if process.process_type in _VASP else (0,)):
        outcome = (process.exit_message or f"exit status {process.exit_status}") if process.is_finished else "stopped"
        raise InputError(f"{_name(process)} failed ({outcome.rstrip('.')}): adopt a run that succeeded.")


def _vasp_inputs(job: orm.CalcJobNode) -> dict[str, orm.Data]:
    """The vasprun.xml comes first, as aiida-vasp drops its orbital names, and cannot parse all of its forms."""
    given, made = _links(job)
    inputs = {"structure": given["structure"], "parameters": given["parameters"]}
    if "retrieved" in made and "vasprun.xml" in made["retrieved"].base.repository.list_object_names():
        return inputs | {"retrieved": made["retrieved"]}
    if "dos" not in made:
        cure = "rerun with LORBIT = 11, and without `ALWAYS_STORE: False` in its settings"
        raise InputError(f"{_name(job)} kept neither vasprun.xml nor a `dos`: {cure}.")
    inputs |= {name: made[name] for name in ("dos", "misc", "structure") if name in made}
    potentials = {f"potential_{kind}": potential for kind, potential in given["potential"].items()}
    return inputs | potentials | {"kpoints": given["kpoints"]}


def _links(job: orm.CalcJobNode) -> tuple[dict[str, Any], dict[str, Any]]:
    """A job's inputs and outputs. ``job.inputs`` would make a query for each name, which takes longer than reading."""
    given = job.base.links.get_incoming(link_type=LinkType.INPUT_CALC)
    return given.nested(), job.base.links.get_outgoing(link_type=LinkType.CREATE).nested()


def _projwfc_inputs(job: orm.CalcJobNode) -> dict[str, orm.Data]:
    """projwfc.x gives the curves; the pw.x run that it read gives the Fermi level, structure and settings."""
    pw: Any = job
    while pw is not None and pw.process_type != _PW:
        pw = pw.inputs.parent_folder.creator if "parent_folder" in pw.inputs else None
    if pw is None:
        raise InputError(f"The pw.x run behind {_name(job)} is not in this profile: `import` its folder instead.")
    _check_finished(pw)
    (given, made), (pw_given, pw_made) = _links(job), _links(pw)
    projections = {name: made[name] for name in _PROJECTIONS if name in made}
    if not projections:
        raise InputError(f"{_name(job)} has no projections on atoms: rerun it without `tdosinboxes`.")
    inputs = {name: pw_given[name] for name in ("structure", "parameters")}
    if "parameters" in given:
        inputs["projwfc_parameters"] = given["parameters"]
    return inputs | projections | {"retrieved": pw_made["retrieved"], "total": made["Dos"]}


def _open(retrieved: orm.FolderData, name: str) -> Any:
    if name not in retrieved.list_object_names():
        raise InputError(f"{name} was not retrieved: `import` the run's folder instead.")
    return retrieved.open(name, "rb")


def _from_vasp_arrays(inputs: Mapping[str, Any], tags: dict[str, Any], cell: Cell, request: Request) -> Dos:
    """aiida-vasp's ``dos`` has absolute energies, no orbital names, and a spin axis only if there are two."""
    node, misc = inputs["dos"], inputs["misc"]
    if Tags(tags).noncollinear:
        raise InputError("aiida-vasp misreads a non-collinear DOS: rerun, keeping vasprun.xml, or `import` the folder.")
    if Tags(tags).number("NUPDOWN", -1) >= 0:
        raise InputError("NUPDOWN may give each spin its own Fermi energy: rerun, keeping vasprun.xml, or without it.")
    if "pdos" not in node.get_arraynames():
        raise InputError(NO_PROJECTIONS)
    energies, orbitals = node.get_array("energy"), node.get_array("pdos")
    if orbitals.shape[-3] != len(cell):
        raise InputError(f"The DOS is of {orbitals.shape[-3]} atoms, not of the {len(cell)} that went in.")
    orbitals = orbitals.reshape(-1, *orbitals.shape[-3:]).swapaxes(0, 1)
    try:
        mesh = inputs["kpoints"].get_kpoints_mesh()[0]
    except AttributeError:
        mesh, points = None, inputs["kpoints"].get_kpoints()
        weighted = "weights" in inputs["kpoints"].get_arraynames()
        refuse_path(points, inputs["kpoints"].get_array("weights") if weighted else np.ones(len(points)))
    potentials = {node.element: node.title for name, node in inputs.items() if name.startswith("potential_")}
    titles = [potentials[element] for element, _ in groupby(cell.symbols)]
    ionic_steps, electronic_steps = misc["run_status"]["last_iteration_index"]
    return Run(
        energies=energies,
        fermi_energy=misc["fermi_level"],
        sites=vasp_channels(np.moveaxis(orbitals, -1, 0)),
        atoms=cell,
        total=np.atleast_2d(node.get_array("tdos")),
        settings=vasp_settings(tags, titles, kpoints=mesh, version=misc.get("version")),
        notes=convergence_notes(Tags(tags), electronic_steps, ionic_steps),
    ).to_dos(request)


def _from_projections(inputs: Mapping[str, Any], request: Request) -> Dos:
    with _open(inputs["retrieved"], "data-file-schema.xml") as handle:
        pw = parse_xml(handle.read())
    if pw.fault or pw.calculation == "bands":
        raise InputError(pw.fault or BAND_PATH)
    energies, total = inputs["total"].get_x()[1], [curve for _, curve, _ in inputs["total"].get_y()]
    if energies.ndim > 1:
        raise InputError("The DOS is resolved by k-point, as for a band structure: rerun without `kresolveddos`.")
    assert pw.cell is not None
    spins = [inputs[name] for name in _PROJECTIONS if name in inputs]
    namelists = inputs["projwfc_parameters"].get_dict() if "projwfc_parameters" in inputs else {}
    return Run(
        energies=energies,
        fermi_energy=pw.fermi_energy,
        sites=_site_curves(spins, pw.cell, len(energies)),
        atoms=pw.cell,
        total=np.array(total),
        settings=pw.settings | projwfc_smearing(namelists.get("PROJWFC", {})),
    ).to_dos(request)


def _site_curves(spins: list[Any], cell: Cell, points: int) -> dict[str, np.ndarray]:
    """By channel, the DOS as (atoms, spins, points). An orbital knows its position, but not its site."""
    channels: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(cell), len(spins), points)))
    for spin, projections in enumerate(spins):
        for index, orbital in enumerate(projections.base.attributes.get("orbital_dicts")):
            distances = cell.distances_to(np.linalg.solve(cell.lattice.T, orbital["position"]))
            if distances.min() > _SAME_PLACE:
                raise InputError("The projections are of another structure than the pw.x run: rerun projwfc.x.")
            names = ["spdf"[orbital["angular_momentum"]]]
            curve = projections.get_array(f"pdos_array_{index}")
            if names == ["d"] and orbital["_orbital_type"].endswith("realhydrogen"):  # as only a collinear run has
                names.append(D_ORBITALS[orbital["magnetic_number"]])
            for name in names:
                channels[name][distances.argmin(), spin] += curve
    return dict(channels)
