"""The default model on the splits of ``../shared/bench``: ``python default_model.py [TASK ...] [--accuracy]``.

It prints the CPU seconds to fit each task's first split, without validation, and to predict its test structures.
``--accuracy`` prints the errors and error bars on all splits instead, and ``--channels`` those of Fe-Ni by channel.
``--pretrained`` gives the errors of the pretrained model alone on the same tests, which are of other codes.
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from time import process_time

SHARED = Path(__file__).resolve().parents[3] / "shared"
TASKS = ("cu-ni", "ordered-to-random", "alloy-facets", "fe-ni-vasp", "slabs-by-structure")


def load_splits():
    sys.path.insert(0, str(SHARED / "bench"))
    return import_module("accuracy").load_tasks(SHARED / "data")


def as_samples(package, cases):
    return [package.Dos(c.energies, c.values, c.system(), miller=c.miller, site_values=c.site_values) for c in cases]


def times(tasks):
    import aiida_dospl as dospl

    splits = load_splits()
    for task in [tasks[0], *tasks]:  # The first turn has the imports.
        training, tests = (as_samples(dospl, cases) for cases in splits[task][0])
        start = process_time()
        model = dospl.fit(training)
        fitted = process_time()
        model.predict_many([dos.material for dos in tests])
        print(f"{task:20}fit {fitted - start:.2f} s, predict {len(tests)} in {process_time() - fitted:.2f} s")


def accuracy(tasks, pretrained):
    """Means over a task's test systems: the errors in %, the coverage, and band centres' misses and bars in eV."""
    import numpy as np

    import aiida_dospl as dospl

    print(f"{'task':20}{'error':>8}{'coverage':>10}{'centre':>8}{'its bar':>9}{'in 95%':>8}")
    for task, splits in load_splits().items():
        if tasks and task not in tasks:
            continue
        rows = []
        for training, tests in splits:
            model = dospl.pretrained() if pretrained else dospl.fit(as_samples(dospl, training))
            for true in (dos.on_grid(model.training.edges) for dos in as_samples(dospl, tests)):
                new = model.predict(true.material)
                inside = (abs(new.values - true.values) <= 1.96 * new.std)[true.values > 0.1].mean()
                miss, bar = abs(new.band_centre - true.band_centre), new.band_centre_std
                rows.append((1 - dospl.similarity(new, true), inside, miss, bar, miss <= 1.96 * bar))
        print("{:20}{:8.2%}{:10.0%}{:8.3f}{:9.3f}{:8.0%}".format(task, *np.mean(rows, axis=0)), flush=True)


def channels():
    """The Fe-Ni split in each channel, from one import and one model."""
    import numpy as np

    import aiida_dospl as dospl

    training, tests = (
        [dospl.read(folder) for folder in sorted((SHARED / "data/feni-vasp/bulk").glob(pattern))]
        for pattern in ("x0.[27]5_*", "x0.50_*")
    )
    model, names = dospl.fit(training), ("t2g", "eg", "d", "total", "s", "p")
    sigmas = [[dospl.similarity(model.predict(t.system, channel=n), t.of_channel(n)) for n in names] for t in tests]
    print(*(f"{name} {1 - sigma:.1%}" for name, sigma in zip(names, np.mean(sigmas, axis=0), strict=True)), sep=", ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--accuracy", action="store_true")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--channels", action="store_true")
    options = parser.parse_args()
    if not (SHARED / "bench").is_dir():
        print("Skipped: needs ../shared.")
    elif options.channels:
        channels()
    elif options.accuracy or options.pretrained:
        accuracy(options.tasks, options.pretrained)
    else:
        times(options.tasks or TASKS)


if __name__ == "__main__":
    main()
