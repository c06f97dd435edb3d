"""What an archive with AiiDA's default options carries, and what it must not."""

import json
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from aiida import orm
from aiida.tools.archive import create_archive, import_archive
from aiida.tools.archive.abstract import get_format

from aiida_dospl.calculations.store import store_predictions
from aiida_dospl.calculations.verify import verify
from aiida_dospl.nodes import from_node
from aiida_dospl.nodes.evidence import gather, private_data
from aiida_dospl.nodes.queries import find, rows_of
from aiida_dospl.nodes.trace import trace
from tests.fixtures.dft import LICENSED
from tests.fixtures.evidence import store_cu_ni, store_made_up, train_on_replays
from tests.fixtures.spectra import made_up

ROOT = Path(__file__).parents[2]
WITHOUT_THE_PLUGIN = """
import json, sys
sys.modules["aiida_dospl"] = None  # any import of it now fails
from aiida import load_profile, orm
from aiida.tools.archive import import_archive
load_profile()
import_archive("prediction.aiida")
for node in orm.QueryBuilder().append(orm.ArrayData).all(flat=True):
    assert type(node) is orm.ArrayData and len(dict(node.get_iterarrays())) == len(node.get_arraynames())
node = orm.load_node(label="made-up:Cu0.75Ni0.25")
print(json.dumps([node.base.attributes.get("band_centre"), node.get_array("values").tolist()]))
"""


def everything_in(path):
    """The bytes of the database and of every file."""
    with zipfile.ZipFile(path) as archive:
        return b"\n".join(archive.read(name) for name in archive.namelist())


@pytest.mark.slow
def test_a_predictions_archive_gives_the_same_numbers_in_an_empty_profile(aiida_profile_clean, cu6ni10, tmp_path):
    model = store_cu_ni(points=25)
    (prediction,) = store_predictions(model, [cu6ni10.system])
    uuids, expected = (model.uuid, prediction.uuid), from_node(model).predict("Cu0.6Ni0.4").values
    create_archive([prediction], tmp_path / "prediction.aiida")
    aiida_profile_clean.reset_storage()
    assert not orm.QueryBuilder().append(orm.Node).count()
    import_archive(tmp_path / "prediction.aiida")
    model, prediction = map(orm.load_node, uuids)
    assert np.array_equal(from_node(store_predictions(model, ["Cu0.6Ni0.4"])[0]).values, expected)
    assert verify(prediction)["verified"]
    traced = trace(prediction)
    assert len(traced["training"]) == 5
    assert [row["kind"] for row in rows_of(find())][:7] == ["dos"] * 5 + ["model", "validation"]  # pks are reshuffled
    assert traced["model"]["sigma"] > 0.5


@pytest.mark.slow
def test_an_archive_is_read_without_the_plugin(aiida_profile_clean, shell):
    (prediction,) = store_predictions(store_made_up("Cu", "CuNi", "Ni"), ["Cu3Ni"])
    create_archive([prediction], shell.folder / "prediction.aiida")
    centre, values = json.loads(shell.run(sys.executable, "-c", WITHOUT_THE_PLUGIN).splitlines()[-1])
    assert centre == pytest.approx(from_node(prediction).band_centre)
    assert np.array_equal(values, prediction.get_array("values"))


@pytest.mark.slow
def test_our_nodes_hold_no_absolute_path(commands, tmp_path):
    from ase.build import bulk

    from aiida_dospl.model import export_csv

    for formula in "Cu", "CuNi", "Ni":
        (tmp_path / "runs" / formula).mkdir(parents=True)
        export_csv(made_up(formula), tmp_path / "runs" / formula / "dos.csv")
    bulk("Cu").write(cell := tmp_path / "cell.vasp")
    for line in (
        f"import {tmp_path / 'runs'} --group runs",
        "train runs --label M --method paper",
        f"predict M {cell}",
        f"predict M {cell} CuNi --export {tmp_path / 'two.csv'}",
        f"screen M {cell} --target -2 --predict 1",
    ):
        commands.text(line)
    gathered = commands.json("gather M")
    assert gathered["private"]["paths"] == []
    create_archive([orm.load_group("M-evidence")], tmp_path / "evidence.aiida")
    with get_format().open(tmp_path / "evidence.aiida", "r") as archive:
        assert archive.querybuilder().append(orm.Node).count() == gathered["nodes"]
    content = everything_in(tmp_path / "evidence.aiida")
    assert b"dos.csv" in content
    for path in tmp_path, ROOT, sys.prefix:
        assert str(path).encode() not in content
        assert str(path).encode("utf-32-le") not in content  # as numpy stores text


@pytest.mark.slow
def test_evidence_from_replayed_vasp(aiida_profile_clean, vasp_code, tmp_path):
    model, runs = train_on_replays(vasp_code)
    (prediction,) = store_predictions(model, ["Cu3Ni"], extrapolate=True)
    jobs = [next(node for node in run.called_descendants if isinstance(node, orm.CalcJobNode)) for run in runs]
    traced = trace(prediction)
    assert [run["calculation"]["pk"] for run in traced["training"]] == [job.pk for job in jobs]
    assert traced["training"][0]["calculation"]["code"] == vasp_code.label
    assert {"aiida-vasp", "aiida-dospl", "aiida-core"} <= set(traced["versions"])
    assert set(traced["dft_settings"]["potentials"]) == {"Cu", "Ni"}
    for bad in jobs[0], runs[0]:
        assert [row["kind"] for row in trace(bad)["dependents"]] == ["dos", "model", "validation", "prediction"]

    group, _, private = gather(model, "paper")
    assert private["host names"] == [vasp_code.computer.hostname]
    assert private["accounts"][0] == "grant-42"
    assert {str(vasp_code.filepath_executable), jobs[0].get_remote_workdir()} <= set(private["paths"])
    assert LICENSED.encode() in jobs[0].inputs.potential.Cu.get_content()
    for name, start in ("group.aiida", group), ("prediction.aiida", prediction):
        create_archive([start], tmp_path / name)
        content = everything_in(tmp_path / name)
        assert re.search(rb"PAW_PBE Cu", content)
        assert LICENSED.encode() not in content


def test_what_a_scheduler_recorded_is_listed(aiida_profile_clean):
    job = orm.CalcJobNode()
    job.set_detailed_job_info({"stdout": "Account|Cluster|NodeList|User|\nchem7|hawk|n[01-02]|jdoe|\n", "retval": 0})
    job.base.attributes.set("last_job_info", {"job_owner": "jdoe", "allocated_machines": [{"name": "n01"}]})
    job.set_options({"queue_name": "long", "environment_variables": {"TOKEN": "abc"}})
    private = private_data([job.store().pk])
    assert private["accounts"] == ["chem7", "jdoe"]
    assert private["host names"] == ["hawk", "n01", "n[01-02]"]
    assert (private["queues"], private["job script lines"]) == (["long"], ["TOKEN=abc"])
