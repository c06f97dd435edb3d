"""Computing a training set: ``structures`` and ``launch``, and the text of a campaign's plan and progress."""

import json
import re
import sys
import time
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from aiida_dospl.cli import emit, options, table, with_profile
from aiida_dospl.cli.options import DESIGN, assignments, complete_label, given, pop_design, read_added, split_elements
from aiida_dospl.errors import InputError
from aiida_dospl.output import format_settings

_RELAXED = {True: "relaxed", False: "not relaxed (cells are built at measured lattice constants, unless given)"}
_FOR_WIDTH = "for the slabs' lattice constant"
_STOPPED = {
    "target": "was reached",
    "budget": "was not reached within the budget of {budget} runs",
    "compositions": "was not reached, and the cells hold no other composition",
    "failures": "was not reached, as the new runs failed",
}


_SCHEME = click.option(
    "--design",
    "scheme",
    type=click.Choice(["cheapest", "paper"], case_sensitive=False),
    help="A few small cells, or a spread of large ones.  [default: cheapest; paper with --atoms, --sites or --steps]",
)


@click.command("structures")
@DESIGN
@_SCHEME
@click.option("--method", metavar="[default|paper]", help="The model that they are for; the paper's needs its design.")
@click.option("--output", type=options.FILE, metavar="DIR", help="The folder for the POSCAR files.  [default: none]")
@click.option("--full-cells", is_flag=True, help="Pure metals and intermetallics in cells as large as the alloys'.")
@options.OVERWRITE
@options.JSON
def structures_command(output: Path | None, full_cells: bool, overwrite: bool, as_json: bool, **choices: Any) -> None:
    """List the training structures of some elements with their cost, and write them as POSCAR files.

    These are the structures that `launch` starts from. No profile is needed.
    """
    from aiida_dospl.model.picking import Effort
    from aiida_dospl.structures.build import write_poscars

    cells = {"elements": split_elements(choices["elements"]), "primitive": not full_cells, **_pop_design(choices)}
    structures, plan = _outline(cells, choices["add"], given({"method": choices["method"]}), Effort())
    paths = write_poscars(structures, output, overwrite) if output else structures
    rows = [{"file": str(path)} | row for path, row in zip(paths, plan["runs"], strict=True)]
    emit(rows, _outline_table(rows, "file"), as_json)
    click.echo(_forecast(plan), err=as_json)


def _pop_design(choices: dict[str, Any]) -> dict[str, Any]:
    return pop_design(choices) | given({"scheme": choices.pop("scheme")})


def _outline(cells: Any, add: Any, training: Any, effort: Any, covered: Any = (), widths: bool = False) -> tuple:
    """A new campaign's structures by name, and as much of its plan as needs no code; with the runs for ``widths``."""
    from ase.build import sort

    from aiida_dospl.model import Settings, picking
    from aiida_dospl.structures.design import unique
    from aiida_dospl.structures.system import System

    (formulas, files), settings = read_added(add), Settings.of(training)
    design = picking.design_for(cells, settings, effort)
    recipes = picking.training_set(design, formulas, [*covered, *(System.of(cell) for _, cell in files)], effort)
    structures = {recipe.name: recipe.build() for recipe in recipes}
    for name, cell in files:
        if name in structures:
            raise InputError(f"Two structures are named {name}: rename one's file.")
        structures[name] = sort(cell.to_structure().to_ase_atoms())
    if not structures:
        raise InputError("There is nothing to build: name elements, such as Cu Ni, or systems with --add.")
    systems = {name: System.of(atoms) for name, atoms in structures.items()}
    orders = {recipe.name: effort.orders(recipe) for recipe in recipes}
    bulk = unique(cell for slab in recipes if widths for cell in design.width_cells(slab, not effort.kpoints).values())
    rows = []
    for name, system in ({recipe.name: System.of(recipe.build()) for recipe in bulk} | systems).items():
        assert system.cell
        runs = orders.get(name, 1)
        rows.append({"name": name, "formula": system.formula, "atoms": len(system.cell), "runs": runs})
        rows[-1]["core_hours"] = _rough(runs * effort.core_hours(system.cell))
    plan = {"runs": rows, "new_runs": sum(row["runs"] for row in rows), "design": design.scheme}
    plan.update(core_hours=_rough(sum(row["core_hours"] for row in rows)))
    plan.update(expected_error=picking.expected_error(design, [*covered, *systems.values()], settings))
    return structures, plan


def _outline_table(rows: list[dict[str, Any]], first: str) -> list[str]:
    cells = [[row[first], row["formula"], row["atoms"], row["runs"], f"{row['core_hours']:g}"] for row in rows]
    return table(cells, [first, "formula", "atoms", "runs", "core-hours"])


def _rough(number: float) -> float:
    return float(f"{number:.2g}")


def _forecast(plan: dict[str, Any]) -> str:
    """What a plan costs and gives, in one line."""
    runs, error = plan["new_runs"], plan["expected_error"]
    gives = f", for an error (1 - sigma) on random alloys of {error / 2:.2f} to {2 * error:.2f}" if error else ""
    return f"{runs} {'run' if runs == 1 else 'runs'} of roughly {plan['core_hours']:g} core-hours in all{gives}."


def _nested(ctx: click.Context, param: click.Parameter, texts: Iterable[str]) -> dict[str, Any]:
    """``incar.nelm=300`` as ``{'incar': {'nelm': 300}}``. A value is JSON, or else text."""
    result: dict[str, Any] = {}
    for name, value in assignments(ctx, param, texts).items():
        *parents, key = name.split(".")
        branch = result
        for parent in parents:
            if not isinstance(branch := branch.setdefault(parent, {}), dict):
                raise InputError(f"{param.opts[0]} gives {parent} twice: leave one out.")
        branch[key] = value
        with suppress(ValueError):
            branch[key] = json.loads(value)
    return result


def _seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    """A wall time in seconds."""
    if text is None:
        return None
    parts = map(float, text.split(":")) if re.fullmatch(r"\d+:\d+:\d+|\d*\.?\d+", text) else ()
    if seconds := round(sum(part * unit for part, unit in zip(parts, (3600, 60, 1), strict=False))):
        return seconds
    raise InputError(f"{text!r} is no wall time: give hours, as 12 or 0.5, or HH:MM:SS.")


@click.command("launch")
@click.option("--code", help="VASP or pw.x, as LABEL@COMPUTER.")
@click.option("--label", help="The model's name.  [default: its elements]")
@click.option("--dry-run", is_flag=True, help="Show the cost; with --code, check all and show the input files.")
@DESIGN
@_SCHEME
@click.option("--start", metavar="GROUP", help="DOS that exist; their compositions are not computed again.")
@click.option("--extend", metavar="MODEL", shell_complete=complete_label("model"), help="Add runs to this model.")
@click.option("--target-error", type=float, help="Add runs until 1 - sigma in cross-validation is this low, as 0.1.")
@click.option("--budget", type=int, help="The most runs that reaching the target may take.")
@click.option("--protocol", metavar="[fast|balanced|stringent|paper]", help="The DFT settings.  [default: balanced]")
@click.option("--set", "overrides", multiple=True, metavar="NAME=VALUE", callback=_nested, help="As incar.nelm=300.")
@click.option("--relax/--no-relax", default=None, help="Relax each structure first.  [default: relax]")
@click.option("--max-concurrent", type=int, help="The most runs at once.  [default: 10; 1 without a scheduler]")
@click.option("--queue", "queue_name", help="The queue or partition of every job.")
@click.option("--account", help="The account of every job.")
@click.option("--machines", "num_machines", type=int, help="Nodes for each job.  [default: 1]")
@click.option(
    "--ranks", "num_mpiprocs_per_machine", type=int, help="MPI ranks on each node.  [default: the computer's]"
)
@click.option(
    "--walltime",
    "max_wallclock_seconds",
    metavar="HOURS|HH:MM:SS",
    callback=_seconds,
    help="For each job.  [default: 12]",
)
@click.option("--option", "job", multiple=True, metavar="NAME=VALUE", callback=_nested, help="Any other, as qos=low.")
@options.FIT_SETTINGS
@options.FOLDS
@click.option("--no-train", is_flag=True, help="Only compute, as for a reference to score against.")
@click.option("--wait", is_flag=True, help="Return when the daemon has finished the campaign.")
@click.option("--foreground", is_flag=True, help="Run in this process, without the daemon.")
@options.REPLACE
@options.JSON
@with_profile
def launch_command(dry_run: bool, wait: bool, foreground: bool, as_json: bool, **choices: Any) -> None:
    """Build structures, compute their DOS, and train a validated model.

    \b
    launch Cu Ni --dry-run
    launch Cu Ni --code vasp@cluster
    launch --extend CuNi --add Cu0.6Ni0.4
    launch --extend CuNi --target-error 0.08 --budget 4

    Runs that the profile already has are reused, so the same command again completes a campaign that failed.
    """
    from aiida.engine import submit

    from aiida_dospl.nodes.campaign import describe_campaign
    from aiida_dospl.workflows.campaign import CampaignPlan

    if dry_run and choices["code"] is None and choices["extend"] is None:
        plan = _plan_without_code(choices)
        ending = "This was a dry run without --code, so it checked no potentials, scheduler options or budget."
        return emit(plan, [*_outline_table(plan["runs"], "name"), _forecast(plan), ending], as_json)
    builder = _builder(choices)
    planned = CampaignPlan(builder).check()
    plan = _describe_plan(builder, planned, with_inputs=dry_run)
    if dry_run:
        return emit(plan, [*_plan_lines(plan), "This was a dry run: nothing was stored."], as_json)
    unfinished = [job.earlier for job in planned if job.earlier and not job.earlier.is_terminated]
    foreground = _needs_foreground(foreground, unfinished)
    click.echo("\n".join(_plan_lines(plan)), err=as_json)
    node = _run_here(builder, unfinished) if foreground else submit(builder)
    if wait and not foreground:
        click.echo(f"Waiting for campaign {node.pk}, which goes on if this is interrupted.", err=True)
        while not node.is_terminated:
            time.sleep(2)
    facts = describe_campaign(node)
    started = [f"Submitted campaign {node.pk}: follow it with `verdi data dospl show {node.pk}`."]
    emit(facts | {"plan": plan}, campaign_lines(facts) if node.is_terminated else started, as_json)
    if facts["state"] in ("failed", "killed"):
        raise click.exceptions.Exit(1)


def _plan_without_code(choices: dict[str, Any]) -> dict[str, Any]:
    """The structures and their cost, at VASP's settings unless some are Quantum ESPRESSO's own."""
    from aiida.plugins import WorkflowFactory

    from aiida_dospl.model import Settings
    from aiida_dospl.model.picking import Effort
    from aiida_dospl.nodes import from_node
    from aiida_dospl.nodes.lookup import find_group, group_spectra

    overrides, start = choices["overrides"], choices["start"]
    code = "qe" if overrides.keys() & {"density_cutoff", "parameters"} else "vasp"
    engine: Any = WorkflowFactory(f"dospl.dos.{code}")
    effort = Effort.of(engine.get_settings(choices["protocol"] or "balanced", overrides, choices["relax"]))
    covered = [from_node(node).material for node in group_spectra(find_group(start))] if start else []
    training = given({name: choices.get(name) for name in Settings.model_fields})
    cells = {"elements": split_elements(choices["elements"]), **_pop_design(choices)}
    return _outline(cells, choices["add"], training, effort, covered, widths=effort.relax)[1]


def _builder(choices: dict[str, Any]) -> Any:
    """The campaign's builder. Options are taken out of ``choices`` in turn; those that remain are for training."""
    from aiida_dospl.nodes import structure_node
    from aiida_dospl.nodes.lookup import find_group, find_node, group_spectra
    from aiida_dospl.workflows.campaign import CampaignWorkChain

    def take(*names: str) -> dict[str, Any]:
        return given({name: choices.pop(name) for name in names})

    elements = split_elements(choices.pop("elements"))
    start = choices.pop("start")
    extend = choices.pop("extend")
    formulas, cells = read_added(choices.pop("add"))
    structures = [structure_node(cell) for _, cell in cells]
    for structure, (name, _) in zip(structures, cells, strict=True):
        structure.label = name
    job = choices.pop("job") | take("queue_name", "account", "max_wallclock_seconds")
    if sizes := take("num_machines", "num_mpiprocs_per_machine"):
        if not isinstance(job.get("resources", {}), dict):
            raise InputError("--option resources must name its parts: write it as resources.num_machines=2.")
        job["resources"] = job.get("resources", {}) | sizes
    ports = take("target_error", "budget", "max_concurrent")
    ports.update(should_train=not choices.pop("no_train"), replace=choices.pop("replace"))
    request = take("code", "label", "protocol") | {"overrides": choices.pop("overrides") | take("relax")}
    request.update(add=[*formulas, *structures], options=job, design=_pop_design(choices), training=given(choices))
    if extend is not None:
        if elements or start:
            raise InputError("--extend takes the model's elements and spectra: name new systems with --add.")
        if not (request["add"] or request["training"] or ports.keys() & {"target_error", "budget"}):
            raise InputError("--extend has nothing to add: give --add SYSTEM, or --target-error and --budget.")
        builder = CampaignWorkChain.get_builder_from_model(find_node(extend, "model"), **request)  # type: ignore[arg-type]
    elif "code" not in request:
        raise InputError("No code was named: give --code, one of those that `verdi code list` shows.")
    else:
        spectra = [] if start is None else group_spectra(find_group(start))
        builder = CampaignWorkChain.get_builder_from_protocol(elements=elements, start=spectra, **request)
    builder.update(ports, replace=ports["replace"] or builder["replace"].value)
    return builder


def _needs_foreground(foreground: bool, unfinished: list[Any]) -> bool:
    """Whether the campaign runs in this process, as it must in a profile that has no daemon."""
    from aiida.engine.daemon.client import get_daemon_client
    from aiida.manage import get_manager

    from aiida_dospl.workflows.campaign.plan import RESUME

    has_broker = get_manager().load_profile().process_control_backend is not None
    has_daemon = has_broker and get_daemon_client().is_daemon_running
    if has_broker and not has_daemon and not foreground:
        raise InputError("The daemon is not running: start it with `verdi daemon start`, or give --foreground.")
    for run in unfinished:
        if _is_orphan(run) == has_daemon:  # The daemon has no task for an orphan, and only it may go on with any other.
            raise InputError(f"Process {run.pk} is computing {run.label}: wait for it. {RESUME}")
    return foreground or not has_broker


def _is_orphan(run: Any) -> bool:
    """Whether an unfinished run has outlived its campaign, as after Ctrl-C in the foreground."""
    return run.caller is not None and run.caller.is_terminated


def _run_here(builder: Any, unfinished: list[Any]) -> Any:
    """Run a campaign to its end and, beside it, any orphans from their checkpoints."""
    from aiida.manage import get_manager
    from plumpy.persistence import LoadSaveContext

    # The SSH transport asks the manager for its runner, and a new one would wait for the daemon's broker.
    get_manager().reset_runner()
    runner: Any = get_manager().get_runner(communicator=None)
    tasks = []  # The event loop holds its tasks only weakly.
    for node in {node for run in filter(_is_orphan, unfinished) for node in (run, *run.called_descendants)}:
        if not node.is_terminated and node.checkpoint:
            process = runner.persister.load_checkpoint(node.pk).unbundle(LoadSaveContext(runner=runner))
            tasks.append(runner.loop.create_task(process.step_until_terminated()))
    try:
        with redirect_stdout(sys.stderr):  # where verdi prints the reports
            return runner.run_get_node(builder).node
    except KeyboardInterrupt:
        click.echo("Jobs that have started go on, and the same command takes them up again.", err=True)
        raise
    finally:
        get_manager().reset_runner()


def _describe_plan(campaign: Any, planned: list[Any], with_inputs: bool) -> dict[str, Any]:
    """What a campaign's builder is about to do, as JSON; ``with_inputs`` adds the input files of each new run."""
    from aiida_dospl.model import Settings
    from aiida_dospl.model.picking import Effort, expected_error
    from aiida_dospl.nodes import from_node
    from aiida_dospl.structures.cell import Cell
    from aiida_dospl.structures.design import Design
    from aiida_dospl.structures.system import System

    runs, potentials, effort = [], {}, Effort.of(campaign.settings.get_dict())
    for run, builder, earlier in planned:
        summary = builder.process_class.summary(builder)
        potentials.update(summary["potentials"])
        facts = {"name": run.name, "for_width": run.for_width, "kpoints": summary["kpoints"], "spin": summary["spin"]}
        facts.update(formula=System.of(builder.structure.get_formula()).formula, atoms=len(builder.structure.sites))
        facts.update(action="run" if earlier is None else "reuse" if earlier.is_finished_ok else "wait for")
        facts.update({"inputs": builder.process_class.preview(builder)} if with_inputs and not earlier else {})
        hours = 0.0 if earlier else _rough(effort.core_hours(Cell.of(builder.structure)))
        runs.append(facts | {"pk": earlier and earlier.pk, "core_hours": hours})
    plan = {name: campaign.settings[name] for name in ("functional", "cutoff", "family", "relax")}
    for name in "label", "max_concurrent", "should_train", "target_error", "budget":
        plan[name] = campaign[name].value if name in campaign else None
    plan.update(code=campaign.code.full_label, potentials=dict(sorted(potentials.items())), runs=runs)
    plan.update(options=campaign.options.get_dict(), existing_spectra=len(campaign.spectra))
    systems = [System.of(job.builder.structure) for job in planned if not (job.run.for_width or job.run.opposed)]
    systems += [from_node(node).material for node in campaign.spectra.values()]
    design, fit = Design(**campaign.design.get_dict()), Settings.of(campaign.train.settings.get_dict())
    plan.update(design=design.scheme, core_hours=_rough(sum(run["core_hours"] for run in runs)))
    plan.update(expected_error=expected_error(design, systems, fit) if plan["should_train"] else None)
    return plan | {"new_runs": sum(run["action"] == "run" for run in runs)}


def _plan_lines(plan: dict[str, Any]) -> list[str]:
    """The plan as text. Any input files come first, so that the summary stays on the screen."""
    lines, rows = [], []
    for run in plan["runs"]:
        for name, text in run.get("inputs", {}).items():
            lines += [f"==> {run['name']}/{name} <==", text.rstrip(), ""]
        action = f"{run['action']} {run['pk'] or ''}".strip() + (f", {_FOR_WIDTH}" if run["for_width"] else "")
        mesh = "x".join(map(str, run["kpoints"]))
        rows.append([run["name"], run["formula"], run["atoms"], mesh, run["spin"], f"{run['core_hours']:g}", action])
    lines += table(rows, ["structure", "composition", "atoms", "k-points", "spin", "core-hours", ""]) if rows else []
    runs = f"{plan['new_runs']} new, {len(rows) - plan['new_runs']} reused, {plan['max_concurrent']} at a time"
    if plan["budget"]:
        runs += f"; then more, up to {plan['budget']} in all or an error of {plan['target_error']:g}"
    at_hand = f", also from {plan['existing_spectra']} spectra at hand" if plan["existing_spectra"] else ""
    summary = {
        "code": plan["code"],
        "functional": f"{plan['functional']}, cutoff {plan['cutoff']:g} eV, {_RELAXED[plan['relax']]}",
        "potentials": f"{plan['family']}: {', '.join(plan['potentials'].values())}".rstrip(": "),
        "scheduler": format_settings(plan["options"]),
        "runs": runs,
        "model": plan["label"] + at_hand if plan["should_train"] else "none",
    }
    return [*lines, *table(summary.items()), _forecast(plan)]


def campaign_lines(facts: dict[str, Any]) -> list[str]:
    """``describe_campaign`` as text."""
    counts = ", ".join(f"{count} {state}" for state, count in facts["counts"].items()) or "none yet"
    lines = [f"Campaign {facts['pk']} for {facts['label']} on {facts['code']}: {facts['state']}. Runs: {counts}."]
    rows = []
    for run in facts["runs"]:
        use = _FOR_WIDTH if run["for_width"] else "higher in energy: not used" if run.get("kept") is False else None
        note = "; ".join(filter(None, ["reused" if run["reused"] else None, use, run.get("cause")]))
        rows.append([run["name"], run["state"], run["pk"], run.get("dos"), run.get("energy"), note])
    lines += table(rows, ["structure", "state", "run", "DOS", "eV/atom", ""]) if rows else []
    if errors := [f"{error:.3f}" if error is not None else "unknown" for error in facts["errors"]]:
        lines.append(f"Cross-validated error, 1 - sigma: {', then '.join(errors)}")
    if facts["stopped"]:
        lines.append(f"The target error of {facts['target_error']:g} {_STOPPED[facts['stopped']].format(**facts)}.")
    if facts["group"]:
        lines.append(f"The spectra are in the group {facts['group']}.")
    if facts["model"]:
        lines.append(f"The model is {facts['model_label']} (pk {facts['model']}).")
    if facts["state"] != "running" and (facts["state"] != "finished" or "failed" in facts["counts"]):
        lines += [*filter(None, [facts["cause"]]), "The same `launch` again repeats only what did not finish."]
    return lines
