"""Time every feature through Python, AiiDA's engine and verdi, at the usual size and at ten times that.

Usage: python -m tests.benchmarks.interfaces [overhead] [scaling] [campaigns] [commands] [lookups] [--runs TREE]

Each figure is from a fresh process, in a throwaway SQLite profile, with one thread. Python and the engine are timed
after their imports, but for those that a feature makes as it runs; verdi is timed whole. Memory is the process's peak.
With a TREE of VASP runs, `import` is timed too.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.jobs import formulas

ROOT = Path(__file__).parents[2]
VERDI = [str(Path(sys.executable).with_name("verdi"))]


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.3g} s, {self.megabytes:.0f} MB"


def measure(command, inner=False):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=errors).pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        assert not status, errors.read()
        return Cost(float(output.read()) if inner else seconds, usage.ru_maxrss / 1024)


def job(line, inner=True):
    return measure([sys.executable, "-m", "tests.benchmarks.jobs", *line.split()], inner)


def verdi(line):
    return measure([*VERDI, *line.split()])


def dospl(line):
    return verdi(f"data dospl {line}")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ratio(name, ours, theirs, repeats):
    """The least time of each, taken in turns."""
    mine, other = (
        min(times) for times in zip(*((ours(n).seconds, theirs().seconds) for n in range(repeats)), strict=True)
    )
    row(name, f"{mine:.2f} s", f"{other:.2f} s", f"{mine / other:.2f}")


def overhead():
    row("Job", "Ours", "Yardstick", "Ratio")
    ratio("--help", lambda _: dospl("--help"), lambda: verdi("data core.array --help"), 7)
    for model in "model", "paper":
        ratio(
            f"predict, {model}",
            lambda n, m=model: dospl(f"predict {m} Cu{n + 200}Ni200Pt170"),
            lambda: job("bare_calcfunction", False),
            5,
        )
    for method, repeats in ("paper", 3), ("default", 1):
        ratio(
            f"train, {method}",
            lambda n, m=method: dospl(f"train cu-ni-pt --method {m} --label {m}-{n}"),
            lambda m=method: job(f"bare_train {m}", False),
            repeats,
        )
    stacked = dospl("predict paper --extrapolate " + " ".join(f"cells/{seed}.vasp" for seed in range(1000)))
    single = 10 * job("one_node_each 100").seconds
    row(
        "1,000 files, against 10 x 100 nodes",
        f"{stacked.seconds:.2f} s",
        f"{single:.0f} s",
        f"{single / stacked.seconds:.0f} x faster",
    )


def scaling():
    row("Feature", "Size", "Python", "Engine", "verdi")
    for method, size in [*product(["paper", "default"], [15, 150]), ("default", "one-run"), ("default", "cu-ni")]:
        group = size if isinstance(size, str) else f"made-up-{size}"
        whole = dospl(f"train {group} --method {method} --label {method}-of-{size}")
        row(f"train, {method}", size, job(f"python_train {size} {method}"), job(f"engine_train {size} {method}"), whole)
    for atoms in 16, 160:
        row(
            "predict, atoms",
            atoms,
            job(f"python_predict {atoms}"),
            job(f"engine_predict {atoms}"),
            dospl(f"predict model {atoms}.vasp"),
        )
    for system, channel in ("cells/0.vasp", "d"), ("cells/1.vasp", "dz2"), ("923.xyz", "d"), ("Cu3Pd", "total"):
        sites = "--site-table sites.csv --overwrite" if "." in system else ""
        whole = dospl(f"predict pretrained {system} --channel {channel} {sites}")
        row(f"pretrained, {channel}", system, job(f"python_pretrained {system} {channel}"), "", whole)
    whole = dospl("screen model --target -2.1 --step 0.05")
    row("first screen, which fills the table", 231, job("python_screen 0.05 first"), "", whole)
    job("export_table", False)
    for count in 1000, 10000:
        whole = dospl("predict model " + " ".join(formulas(count)))
        row("predict, formulas", count, job(f"python_stack {count}"), job(f"engine_stack {count}"), whole)
    for count, step in (10011, 1 / 140), (100128, 1 / 446):
        row(
            "screen",
            count,
            job(f"python_screen {step}"),
            job(f"engine_screen {step}"),
            dospl(f"screen model --target -2 --step {step}"),
        )


def campaigns():
    row("Feature", "Size", "Python", "Engine", "verdi")
    for count in 10, 100:
        whole = dospl(f"adopt --from-group jobs-verdi-{count} --group adopted")
        row("adopt, jobs", count, job(f"python_adopt {count}"), job(f"engine_adopt {count}"), whole)
    for elements in "Cu Ni", "Ag Au Cu Pd Pt":
        count, launch = len(elements.split()), f"launch {elements} --code replay --no-relax"
        for scheme in "cheapest", "paper":
            whole = dospl(f"structures {elements} --design {scheme}")
            row(f"structures, {scheme}", count, job(f"python_structures {scheme} {elements}"), "", whole)
        row("launch --dry-run", count, "", job(f"engine_launch dry {elements}"), dospl(f"{launch} --dry-run"))
        row("launch, replayed", count, "", job(f"engine_launch run {elements}"), dospl(f"{launch} --foreground"))


def commands():
    row("Command", "15 training spectra", "150")
    for size in 15, 150:
        dospl(f"train made-up-{size} --label m{size}")
        dospl(f"predict m{size} Cu")
    for line in (
        "score m{}:Cu Cu5Ni6Pt5",
        "validate m{} --folds 4",
        "show m{}",
        "trace m{}:Cu",
        "export m{0} m{0}.npz",
        "plot m{0} -o m{0}.png",
        "verify m{}:Cu",
        "report m{0} -o m{0}.html",
        "gather m{0} --group paper{0}",
    ):
        row(line.split()[0], *(dospl(line.format(size)) for size in (15, 150)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["overhead", "scaling", "campaigns", "commands", "lookups"])
    parser.add_argument("--runs", type=lambda path: Path(path).resolve(), metavar="TREE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(AIIDA_PATH=folder, PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        os.chdir(folder)
        compileall.compile_dir(ROOT / "aiida_dospl", quiet=1)  # as installing it does
        verdi("presto --no-broker")
        verdi("config set runner.poll.interval 1")
        job("prepare", False)
        for line in "example cu-ni", "example cu-ni-pt", "train cu-ni-pt --label model", "export model model.npz":
            dospl(line)
        dospl("train cu-ni-pt --label paper --method paper")
        for part in overhead, scaling, campaigns, commands:
            if part.__name__ in options.parts:
                part()
        if "lookups" in options.parts:
            subprocess.run([sys.executable, "-m", "tests.benchmarks.evidence"], check=True)
        if options.runs:
            subprocess.run([sys.executable, "-m", "tests.benchmarks.readers", options.runs], check=True)


if __name__ == "__main__":
    main()
