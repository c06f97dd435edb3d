"""The programs that ``tests.benchmarks.interfaces`` times, one per process.

A job that returns a function has done its set-up, and the time of that function alone is printed.
"""

import sys
import time
from itertools import product
from pathlib import Path


def formulas(count):
    """The corners of Cu-Ni-Pt, then random compositions."""
    import numpy as np

    rows = np.random.default_rng(count).dirichlet(np.ones(3), count - 3)
    return ["Cu", "Ni", "Pt", *("Cu{:.6f}Ni{:.6f}Pt{:.6f}".format(*row) for row in rows)]


def made_up_spectra(count):
    """Not DFT: no real set is ten times the usual size."""
    from aiida_dospl.structures.system import System
    from tests.fixtures.spectra import made_up

    systems = [System.of(formula) for formula in formulas(int(count))]
    return [made_up(s, -1.5 - s.fractions.get("Cu", 0) - 0.7 * s.fractions.get("Pt", 0)) for s in systems]


def alloy(atoms, seed=0):
    """A random fcc Cu-Ni-Pt cell of 16 times a product of small numbers of atoms."""
    import numpy as np
    from ase.build import bulk

    repeats = {16: (2, 2, 1), 32: (2, 2, 2), 160: (5, 4, 2)}[int(atoms)]
    cell = bulk("Cu", a=3.75, cubic=True) * repeats
    cell.symbols = np.random.default_rng(seed).choice(["Cu", "Ni", "Pt"], len(cell)).tolist()
    return cell


def profile():
    from aiida import load_profile, orm

    load_profile()
    return orm


def prepare():
    """The groups and structure files that the other jobs use."""
    from ase.cluster import Icosahedron

    from aiida_dospl import datasets
    from aiida_dospl.calculations.store import store_dos
    from tests.fixtures.dft import setup_replay_vasp

    orm = profile()
    orm.Group("one-run").store().add_nodes(store_dos(datasets.load("Cu8Ni8")))
    for count in 15, 150:
        orm.Group(f"made-up-{count}").store().add_nodes([store_dos(dos) for dos in made_up_spectra(count)])
    for atoms in 16, 160:
        alloy(atoms).write(f"{atoms}.vasp")
    Path("cells").mkdir()
    for seed in range(1000):
        alloy(32, seed).write(f"cells/{seed}.vasp")
    Icosahedron("Pt", 7).write("923.xyz")
    computer = orm.load_computer("localhost")
    computer.set_minimum_job_poll_interval(0)
    setup_replay_vasp(computer, label="replay")
    for interface, count in product(["engine", "verdi"], [10, 100]):
        orm.Group(f"jobs-{interface}-{count}").store().add_nodes([finished_job(n, computer) for n in range(count)])


def finished_job(number, computer):
    """What aiida-vasp leaves of a run of 32 atoms. Its made-up vasprun.xml also goes in the folder runs/NUMBER."""
    from aiida import orm
    from aiida.common.links import LinkType

    from aiida_dospl import read
    from tests.fixtures.outputs import MadeUp, write

    run = MadeUp(symbols=("Ni",) * 32, points=301, shift=number / 1000, lengths=(3.6, 3.6, 28.8))
    if not (folder := Path("runs", str(number))).exists():
        write(folder, run.files("vasprun"))
    job = orm.CalcJobNode(computer=computer, process_type="aiida.calculations:vasp.vasp")
    job.base.attributes.set_many({"process_state": "finished", "exit_status": 0})
    for link, node in ("structure", orm.StructureData(pymatgen=read(folder).system)), ("parameters", orm.Dict()):
        job.base.links.add_incoming(node.store(), LinkType.INPUT_CALC, link)
    retrieved = orm.FolderData(tree=folder.resolve())
    retrieved.base.links.add_incoming(job.store(), LinkType.CREATE, "retrieved")
    retrieved.store()
    return job


def python_adopt(count):
    from aiida_dospl import read

    return lambda: [read(f"runs/{number}") for number in range(int(count))]


def engine_adopt(count):
    from aiida_dospl.calculations.adopt import adopt_into

    jobs = list(profile().load_group(f"jobs-engine-{count}").nodes)
    return lambda: [adopt_into("adopted", job)["pk"] for job in jobs]


def python_structures(scheme, *elements):
    from aiida_dospl.model import Settings, picking

    def build():
        design = picking.design_for({"elements": elements, "scheme": scheme}, Settings(), picking.Effort())
        return [recipe.build() for recipe in picking.training_set(design, [], [], picking.Effort())]

    return build


def engine_launch(how, *elements):
    """A ``dry`` run, or else a whole campaign on replayed output. Its cutoff keeps verdi from reusing these runs."""
    from aiida.engine import run

    from aiida_dospl.workflows.campaign import CampaignPlan, CampaignWorkChain

    def launch():
        choices = {"overrides": {"relax": False, "cutoff": 500}, "label": f"engine-{len(elements)}"}
        builder = CampaignWorkChain.get_builder_from_protocol("replay", elements, **choices)
        return CampaignPlan(builder).check() if how == "dry" else run(builder)["model"]

    profile()
    return launch


def python_train(size, method):
    import aiida_dospl as dospl
    from aiida_dospl import datasets

    if size == "one-run":
        samples = [datasets.load("Cu8Ni8")]
    else:
        samples = made_up_spectra(size) if size.isdigit() else datasets.load_experiment(size)[0]
    fit, validate = dospl.fit, dospl.validate  # which imports them
    return lambda: validate(fit(samples, method=method))


def engine_train(size, method):
    from aiida.engine import run

    from aiida_dospl.workflows.train import TrainWorkChain

    profile()
    group = f"made-up-{size}" if size.isdigit() else size
    return lambda: run(TrainWorkChain.get_builder_from_spectra(group, method=method))


def _python_model():
    import aiida_dospl as dospl

    return dospl.load("model.npz")


def python_predict(atoms):
    model, cell = _python_model(), alloy(atoms)
    return lambda: model.predict(cell)


def python_pretrained(system, channel):
    """A structure file with its table of sites, or a formula."""
    from aiida_dospl import pretrained
    from aiida_dospl.readers import read_structure

    if not Path(system).exists():
        return lambda: pretrained().predict(system, channel=channel)
    return lambda: pretrained().predict(read_structure(system), channel=channel).site_table()


def export_table():
    """The tables in the profile as one file, for the jobs that have no profile."""
    from aiida_dospl.nodes import from_node
    from aiida_dospl.nodes.lookup import results_of

    model = _python_model()
    for table in results_of(profile().load_node(label="model"), ["table"]):
        model.method.use_table(from_node(table))
    batches = model.targets(formulas(10000))
    model.method.table(model.method.table_systems(batches)).save("table.npz")


def _with_table():
    import aiida_dospl as dospl

    model = _python_model()
    model.method.use_table(dospl.load("table.npz"))
    return model


def engine_predict(atoms):
    from aiida_dospl.calculations.store import store_predictions

    model, cell = profile().load_node(label="model"), alloy(atoms, seed=1)
    return lambda: store_predictions(model, [cell])


def python_stack(count):
    model, systems = _with_table(), formulas(int(count))
    return lambda: model.predict_many(systems)


def engine_stack(count):
    from aiida_dospl.calculations.store import store_stack

    model, systems = profile().load_node(label="model"), formulas(int(count))
    return lambda: store_stack(model, systems)


def python_screen(step, first=False):
    import aiida_dospl as dospl

    model = _python_model() if first else _with_table()
    return lambda: dospl.screen(model, target=-2.0, step=float(step))


def engine_screen(step):
    from aiida_dospl.calculations.steps import screen

    orm = profile()
    return lambda: screen(model=orm.load_node(label="model"), options=orm.Dict({"target": -2.0, "step": float(step)}))


def _empty():
    from aiida import orm
    from aiida.engine import calcfunction

    @calcfunction
    def empty(**inputs):
        return orm.Int(0)

    return empty


def bare_calcfunction():
    """The yardstick of ``predict``."""
    profile()
    _empty()()


def bare_train(method):
    """The yardstick of ``train``: the same work in Python, and empty calcfunctions with the same links."""
    python_train("cu-ni-pt", method)()
    orm, empty = profile(), _empty()
    digitized = empty(settings=orm.Dict(), **{f"n{node.pk}": node for node in orm.load_group("cu-ni-pt").nodes})
    bands = empty(digitized=digitized)
    basis = empty(digitized=digitized, bands=bands)
    empty(model=empty(digitized=digitized, bands=bands, basis=basis), options=orm.Dict())


def one_node_each(count):
    """The yardstick of a stacked ``predict``: a StructureData and a calcfunction for each file."""
    import ase.io

    from aiida_dospl.calculations import steps

    orm = profile()
    model = orm.load_node(label="paper")
    paths = [f"cells/{seed}.vasp" for seed in range(int(count))]
    options = orm.Dict({"extrapolate": True})
    return lambda: [steps.predict(model, orm.StructureData(ase=ase.io.read(path)), options).pk for path in paths]


if __name__ == "__main__":
    if timed := globals()[sys.argv[1]](*sys.argv[2:]):
        start = time.perf_counter()
        timed()
        print(time.perf_counter() - start)
