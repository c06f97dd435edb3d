"""Repeat the experiments of Yeo et al. on the bundled data, and write the manual's page about them.

It needs no AiiDA profile. The page's text is in ``reproduction/page.md``. Its figures on public data are in
``reproduction/public_data.json``, and are measured again if ``--public-data`` names a folder with that data.
"""

import argparse
import json
import platform
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import jinja2
import numpy as np
from ase.build import bulk
from matplotlib.figure import Figure

import aiida_dospl as dospl
from aiida_dospl import datasets, plotting
from aiida_dospl.core.pca import principal_components
from aiida_dospl.model import score
from aiida_dospl.model.neighbours import COMPOSITION, training_weights
from aiida_dospl.model.scoring import sigma
from aiida_dospl.plotting import style

HERE = Path(__file__).resolve().parent
PUBLIC = HERE / "reproduction" / "public_data.json"
METHODS = ("paper", "default")
# The paper's figure, our experiment and its test system, the features if not all, and the paper's sigma in percent.
EXPERIMENTS = (
    ("2a", "cu-ni", "Cu6Ni10", "n_d", 95),
    ("S7", "cu-ni", "Cu6Ni10", None, 96),
    ("2b", "cu-fe", "Cu6Fe10_bcc", "n_d", 78),
    ("2b", "cu-fe", "Cu6Fe10_bcc", None, 95),
    ("3c", "cu-ni-pt", "Cu1Ni1Pt14", None, 96),
    ("3d", "cu-ni-pt", "Cu5Ni6Pt5", None, 96),
    ("4c", "facets", "Cu_211", None, 93),
    ("4d", "alloy-facets", "Cu3Pt_211", None, 97),
)
LEVELS, COMPONENTS, SUPERCELLS = range(90, 111), range(1, 15), (1, 2, 3)


@cache
def model_of(experiment, **settings):
    return dospl.fit(datasets.load_experiment(experiment)[0], **settings)


def similarity(experiment, test, formula=False, **settings):
    """Sigma of a test cell's prediction from its structure, or from its formula and Miller index alone."""
    reference, model = datasets.load(test), model_of(experiment, **settings)
    system = reference.material.formula if formula else reference.material
    return dospl.similarity(model.predict(system, reference.miller), reference)


def mean_error(experiment, **settings):
    """Of the paper's method, over an experiment's tests."""
    tests = datasets.experiments()[experiment][0].test
    return 1 - np.mean([similarity(experiment, test, method="paper", **settings) for test in tests])


def weights(model, test, features):
    """Each training system's weight in a prediction by the paper's method."""
    return training_weights(model.training, model.target(datasets.load(test).material), features)[0]


def baseline_error(experiment, features=COMPOSITION, broadening=0.0):
    """Of a plain image PCA, whose pixel boundaries lie half a level from ours: it rounds down, to a pixel's middle."""
    model, errors = model_of(experiment, method="paper", broadening=broadening), []
    for test in datasets.experiments()[experiment][0].test:
        curves = []
        for spin in model.training.values.swapaxes(0, 1):
            height = max(3, 1.001 * spin.max()) / 100
            pca = principal_components((spin[..., None] // height == np.arange(100)).reshape(len(spin), -1) * 1.0, 3)
            image = (pca.mean + weights(model, test, features) @ pca.coefficients @ pca.vectors).reshape(-1, 100)
            curves.append([np.average(np.arange(0.5, 100) * height, weights=column) for column in image.clip(0)])
        errors.append(1 - sigma(np.array(curves), datasets.load(test).on_grid(model.training.edges, broadening).values))
    return np.mean(errors)


def cu_fe():
    """What the features make of the test cell and its two neighbours."""
    model, test = model_of("cu-fe", method="paper"), "Cu6Fe10_bcc"
    shares = zip(weights(model, test, ["n_d"]), weights(model, test, model.settings.features), strict=True)
    rows = zip(model.training.spectra, shares, strict=True)
    return {"test": datasets.load(test), "neighbours": [(dos, *own) for dos, own in rows if any(own)]}


def cu_ni_pt():
    """How the error at 0.2 eV of broadening depends on the image's height in pixels and on the components."""
    model = model_of("cu-ni-pt", method="paper", broadening=0.2)
    return {
        "levels": [mean_error("cu-ni-pt", broadening=0.2, levels=levels) for levels in LEVELS],
        "components": [mean_error("cu-ni-pt", broadening=0.2, components=count) for count in COMPONENTS],
        "shares": model.basis.shares[0],
        "features": model.settings.features,
    }


def seconds(action, arguments):
    """The median CPU time of an action on each of the arguments, which differ so that no cache answers."""
    times = []
    for argument in arguments:
        start = time.process_time()
        action(argument)
        times.append(time.process_time() - start)
    return float(np.median(times))


def random_cells(repeats):
    """Three fcc cells of about 37.5% Cu in Ni."""
    cells = [bulk("Ni", a=a, cubic=True).repeat(repeats) for a in (3.60, 3.605, 3.61)]
    for seed, atoms in enumerate(cells):
        atoms.symbols[np.random.default_rng(seed).permutation(len(atoms))[: 3 * len(atoms) // 8]] = "Cu"
    return cells


def timings(method):
    """Training on Cu-Ni, and predicting a formula and cells of each size, with their neighbour search."""
    predict = model_of("cu-ni", method=method).predict
    return {
        "fit": seconds(lambda training: dospl.fit(training, method=method), datasets.load_experiment("cu-ni")[:1]),
        "formula": seconds(predict, ["Cu3Ni5", "Cu3Ni5.1", "Cu3Ni5.2", "Cu3Ni5.3", "Cu3Ni5.4"]),
        "cells": {len(cells[0]): seconds(predict, cells) for cells in map(random_cells, SUPERCELLS)},
    }


def new_figure(width, height, rows=1, columns=1, **options):
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options).ravel()


def draw_curves():
    figure, axes = new_figure(10, 11, 3, 2)
    shown = [row for row in EXPERIMENTS if row[3] is None]
    for ax, (_, experiment, test, _, _) in zip(axes, shown, strict=True):
        reference = datasets.load(test)
        paper, default = (model_of(experiment, method=method).predict(reference.material) for method in METHODS)
        plotting.plot_prediction(default, reference, [paper], ax=ax)
    return figure


def draw_ternary():
    figure, axes = new_figure(10.6, 4.8, 1, 2)
    for ax, method in zip(axes, METHODS, strict=True):
        model, tests = model_of("cu-ni-pt", method=method), datasets.load_experiment("cu-ni-pt")[1]
        plotting.plot_ternary(dospl.validate(model), [score(model.predict(t.material), t, model) for t in tests], ax)
        style.title(ax, style.METHODS[method].capitalize())
    return figure


def draw_pixels(errors):
    figure, axes = new_figure(8, 2.9, 1, 2, sharey=True)
    for ax, values, name, default in (axes[0], LEVELS, "levels", 100), (axes[1], COMPONENTS, "components", 3):
        ax.plot(values, 100 * np.array(errors[name]), marker="o", markersize=4, **style.line(0))
        ax.axvline(default, label="the paper's choice", **style.line(2))
        ax.set(xlabel=name, xticks=values[:: len(values) // 5])
    axes[0].set(ylabel=f"error, 1 {style.MINUS} {style.SIGMA} (%)", ylim=(0, None))
    axes[1].legend(frameon=False, fontsize="small")
    return figure


def draw_scan():
    training, model = datasets.load_experiment("cu-ni")[0], model_of("cu-ni", method="paper")
    return plotting.plot_scan(dospl.scan(training, model, components=[1, 2, 3], grids=[25, 50, 100, 200, 400]))


def draw_times(times):
    figure, (ax,) = new_figure(5.8, 4.3)
    runs = [(len(datasets.load(name).material.cell), run["core_seconds"]) for name, run in datasets.runs().items()]
    ax.plot(*zip(*runs, strict=True), "x", color="black", label="our DFT (GPAW), cells and slabs")
    ax.plot(32, 2 * 16 * 3600, "D", color=style.GREY, label="the paper's DFT (VASP)")
    ax.axhline(60, color=style.GREY, linestyle="dotted", label="the paper's minute")
    for index, method in enumerate(METHODS[::-1]):
        cells, look = times[method]["cells"], style.line(index) | {"marker": style.MARKERS[index]}
        ax.plot(list(cells), list(cells.values()), label=f"ours, {style.METHODS[method]}", **look)
    ax.set(xscale="log", yscale="log", xlabel="atoms in the cell", ylabel="time on one core (s)")
    style.legend(ax)
    return figure


def draw_binaries(rows):
    figure, (ax,) = new_figure(8, 3.4)
    ax.axhspan(91, 98, color=style.PALE, label="the paper's range, on its own data")
    for index, method in enumerate(METHODS[::-1]):
        look = {"color": style.COLOURS[index], "fillstyle": ("full", "none")[index], "label": style.METHODS[method]}
        ax.plot([row["binary"] for row in rows], [100 * row[method] for row in rows], style.MARKERS[index], **look)
    ax.set(ylabel=f"mean similarity {style.SIGMA} (%)", ylim=(None, 100))
    ax.tick_params(axis="x", labelsize="small")
    style.legend(ax, columns=3)
    return figure


def processor():
    """The processor's name, where Linux gives it."""
    lines = path.read_text().splitlines() if (path := Path("/proc/cpuinfo")).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", help="gets topics/ and images/")
    parser.add_argument("--public-data", type=Path, help="the folder that tests/benchmarks/public_data.py takes")
    options = parser.parse_args()
    if options.public_data:
        benchmark = HERE.parent / "tests" / "benchmarks" / "public_data.py"
        subprocess.run([sys.executable, benchmark, options.public_data, "--json", PUBLIC], check=True)
    public, times, pixels = json.loads(PUBLIC.read_text()), {method: timings(method) for method in METHODS}, cu_ni_pt()
    figures = {
        "curves": draw_curves(),
        "ternary": draw_ternary(),
        "pixels": draw_pixels(pixels),
        "scan": draw_scan(),
        "times": draw_times(times),
        "binaries": draw_binaries(public["binaries"]),
    }
    for folder in "images", "topics":
        (options.docs / folder).mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        plotting.save_figure(figure, options.docs / "images" / f"reproduction-{name}.png", overwrite=True, dpi=90)

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {
        "percent": "{:.1%}".format,
        "time": lambda t: f"{1000 * t:.2g} ms" if t < 0.09 else f"{t:.2g} s",
    }
    functions = {f.__name__: f for f in (similarity, mean_error, baseline_error, model_of, cu_fe, processor)}
    values = {"experiments": EXPERIMENTS, "times": times, "pixels": pixels, "runs": datasets.runs()}
    twins = [datasets.load(name) for name in ("Cu6Ni10", "Cu6Ni10_b")]
    template = environment.from_string((HERE / "reproduction" / "page.md").read_text(encoding="utf-8"))
    page = options.docs / "topics" / "reproduction.md"
    page.write_text(template.render(twins=dospl.similarity(*twins), **functions, **values, **public), encoding="utf-8")
    print(f"The page is {page}")


if __name__ == "__main__":
    main()
