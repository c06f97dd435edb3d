"""``demo``, which makes a profile of its own unless one is named."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import click

from aiida_dospl.cli import convert, emit, filled_table, lookup, open_profile, options, plotting, store
from aiida_dospl.errors import InputError
from aiida_dospl.output import check_writable

PROFILE, TEST, FORMULA, UNSEEN = "dospl-demo", "Cu6Ni10", "Cu0.375Ni0.625", "AuPd"
_SIGNATURE = "aiida-dospl demo"  # in the plot's metadata, so that an earlier demo's plot is replaced unasked


@click.command("demo")
@click.option("--output", type=options.FILE, default="demo", show_default=True, help="The folder for the results.")
@options.OVERWRITE
@options.JSON
@click.pass_context
def demo_command(ctx: click.Context, output: Path, overwrite: bool, as_json: bool) -> None:
    """Run the paper's first experiment on the bundled GPAW data.

    It predicts Cu0.375Ni0.625 from five Cu-Ni cells, scores that against its own DFT result, and plots it. Then the
    pretrained model predicts an alloy that has no run at all. Without -p, the nodes go in a new SQLite profile in
    OUTPUT/.aiida, and your AiiDA configuration is left alone.
    """
    output = output.expanduser().resolve()
    own_profile = ctx.find_root().get_parameter_source("profile") != click.core.ParameterSource.COMMANDLINE
    if own_profile and os.pathsep in str(output):
        raise InputError(f"AiiDA cannot keep a profile under {output}: give a path without {os.pathsep!r}.")
    try:
        (output / ".aiida" if own_profile else output).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {output}: {error.strerror}; give another --output.") from error
    if own_profile and ("aiida" in sys.modules or os.environ.get("AIIDA_PATH") != str(output)):
        # AiiDA fixes its configuration folder when it is imported, which verdi has already done.
        program = "from aiida_dospl.cli import script; script()"
        child = [sys.executable, "-P", "-c", program, "demo", f"--output={output}"]
        child += [flag for flag, is_set in (("--overwrite", overwrite), ("--json", as_json)) if is_set]
        sys.exit(subprocess.run(child, env=os.environ | {"AIIDA_PATH": str(output)}, check=False).returncode)
    if own_profile:
        _load_own_profile()
    open_profile()
    plot = output / f"{FORMULA}.png"
    check_writable(plot, overwrite or (plot.is_file() and _SIGNATURE.encode() in plot.read_bytes()))
    with store.sharing_work():
        results = _experiment(plot, replace=own_profile)
        (unseen,) = store.store_predictions(lookup.find_node(lookup.PRETRAINED), [UNSEEN])
    alloy = {name: unseen.base.attributes.get(name) for name in ("formula", "band_centre", "band_centre_std")}
    commands = _next_commands(output if own_profile else None, results["default"]["prediction"])
    lines = [
        f"{FORMULA}, predicted from five Cu-Ni cells and scored against the DFT of its 16-atom cell, {TEST}.",
        "The data is from GPAW (RPBE), not VASP. Sigma is 1 for a perfect match.\n",
        *filled_table(list(results.values())),
        "\nWith no DFT run, the pretrained model puts the d-band centre of the random alloy {formula} at "
        "{band_centre:.2f} +- {band_centre_std:.2f} eV.".format(**alloy),
        f"\nThe plot is {plot}\n\nPaste these next:\n",
    ]
    emit(
        results | {"pretrained": alloy | {"prediction": unseen.pk}, "plot": plot, "next": commands},
        lines + commands,
        as_json,
    )


def _load_own_profile() -> None:
    from aiida.manage.configuration import create_profile, get_config, load_profile

    config = get_config(create=True)
    if PROFILE not in config.profile_names:
        if config.profile_names:
            raise InputError(f"{config.dirpath} holds other profiles: give another --output, or name one with -p.")
        click.echo(f"Creating the profile {PROFILE} in {config.dirpath}", err=True)
        files = {"filepath": tempfile.mkdtemp(prefix=f"{PROFILE}-", dir=config.dirpath)}
        owner: dict = {"name": PROFILE, "email": "demo@localhost"}
        create_profile(config, storage_backend="core.sqlite_dos", storage_config=files, **owner)
        config.set_option("warnings.development_version", False)
        config.set_default_profile(PROFILE).store()
    load_profile(PROFILE)


def _experiment(plot: Path, replace: bool) -> dict[str, dict]:
    """Train by both methods, predict the test alloy, and score and plot it. Returns the rows of the table."""
    from aiida_dospl.workflows.train import train_model

    (_, training), (_, tests) = store.store_experiment("cu-ni", "demo-cu-ni")
    reference = next(node for node in tests if node.label == TEST)
    default, _ = train_model(training, "CuNi-demo", replace)
    paper, _ = train_model(training, "CuNi-demo-paper", replace, method="paper")
    cell, rows, curves = lookup.parent(reference, "system"), {}, []
    for name, model, system in ("default", default, FORMULA), ("paper", paper, FORMULA), ("structure", default, cell):
        (prediction,) = store.store_predictions(model, [system])
        score = store.store_score(prediction, reference)
        given = "the structure" if system is cell else "the formula"
        rows[name] = {figure: score.base.attributes.get(figure) for figure in ("method", "sigma")}
        rows[name] |= {"given": given, "model": model.pk, "prediction": prediction.pk, "score": score.pk}
        curves.append(convert.from_node(prediction))
    figure = plotting.plot_prediction(curves[0], convert.from_node(reference), others=[curves[1]])
    plotting.save_figure(figure, plot, overwrite=True, metadata={"Source": _SIGNATURE})
    return rows


def _next_commands(aiida_path: Path | None, prediction: int) -> list[str]:
    from aiida.manage import load_profile

    scripts = sysconfig.get_path("scripts")
    commands = [f"export AIIDA_PATH={shlex.quote(str(aiida_path))}"] if aiida_path else []
    if shutil.which("verdi") != shutil.which("verdi", path=scripts):
        commands.append(f'export PATH={shlex.quote(scripts)}:"$PATH"')
    verdi = "verdi" if aiida_path else f"verdi -p {shlex.quote(load_profile().name)}"
    verbs = "list", "show CuNi-demo", "predict CuNi-demo Cu0.6Ni0.4", "predict pretrained Pt", f"trace {prediction}"
    return commands + [f"{verdi} data dospl {verb}" for verb in verbs]
