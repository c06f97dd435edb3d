"""One read keeps every channel of its files, and leaves out one that would be wrong."""

import numpy as np
import pytest

from aiida_dospl import InputError, read
from aiida_dospl.model import export_csv
from aiida_dospl.readers import saved
from tests.fixtures.outputs import SHARES, MadeUp, rows, write

RUN = MadeUp()
every_code = pytest.mark.parametrize("kind", ["vasprun", "vaspout", "doscar", "projwfc"])


def assert_close(found, right):
    np.testing.assert_allclose(found, right, atol=5e-4)


@every_code
@pytest.mark.parametrize("spins", [1, 2])
def test_every_channel_is_kept_by_site(tmp_path, kind, spins):
    run = MadeUp(spins=spins)
    dos = read(write(tmp_path, run.files(kind)))
    shells = "s" if kind == "projwfc" else "sp"
    right = {shell: run.sites(shell) for shell in shells} | {name: run.sites() * part for name, part in SHARES.items()}
    right["total"] = 1.1 * sum(run.sites(shell) for shell in f"{shells}d").mean(axis=0, keepdims=True)
    assert (dos.channel, dos.channels.keys(), dos.notes) == ("d", right.keys(), [])
    for name, curves in right.items():
        assert dos.channels[name].dtype == np.float32
        assert_close(dos.channels[name], curves)
    for name, share in ("t2g", 7 / 15), ("EG", 8 / 15), ("d_z^2", 3 / 15), ("x2-y2", 5 / 15):
        assert_close(read(tmp_path, name).site_values, share * run.sites())
    assert_close(read(tmp_path, "total").of_channel("d").site_values, run.sites())


@pytest.mark.parametrize(("kind", "run"), [("doscar", MadeUp(orbitals=3)), ("projwfc", MadeUp(spins=4))])
def test_orbitals_that_are_not_resolved(tmp_path, kind, run):
    assert not read(write(tmp_path, run.files(kind))).channels.keys() & SHARES.keys()
    with pytest.raises(InputError, match="does not resolve the d orbitals"):
        read(tmp_path, "t2g")


@every_code
@pytest.mark.parametrize("channel", ["d", "s", "total", "dxy"])
def test_all_channels_follow_the_d_states_majority_spin(tmp_path, kind, channel):
    class Opposed(MadeUp):
        def sites(self, shell="d"):
            return super().sites(shell)[:, ::-1] if shell == "d" else super().sites(shell) * [[1], [0.5]]

    found = read(write(tmp_path, Opposed().files(kind)), channel).all_channels
    assert_close(found["d"], RUN.sites())
    assert_close(found["dxy"], RUN.sites() / 15)
    assert_close(found["s"], Opposed().sites("s")[:, ::-1])


@every_code
def test_bands_that_end_above_the_d_band_give_only_the_d_states(tmp_path, kind):
    class FewBands(MadeUp):
        def sites(self, shell="d"):
            return super().sites(shell) * (self.energies < 3)

    dos = read(write(tmp_path, FewBands().files(kind)))
    assert dos.channels.keys() == SHARES.keys()
    assert "total): its states end" in dos.notes[0]
    for channel in "s", "total":
        with pytest.raises(InputError, match=r"states end \d.\d eV above the Fermi level.*NBANDS"):
            read(tmp_path, channel)
    assert {"s", "total"} <= read(tmp_path, window=(-10, 2)).channels.keys()


def test_a_relaxation_s_scaled_total_is_not_kept(tmp_path):
    run = MadeUp(tags={"NSW": 5, "IBRION": 2})
    assert read(write(tmp_path, run.files("doscar"))).channels.keys() == {"s", "p", *SHARES}


@pytest.mark.parametrize("name", ["vasprun.xml", "saved.npz"])
def test_orbitals_are_not_kept_for_a_structure_with_other_axes(tmp_path, name):
    dos = read(write(tmp_path, RUN.files("vasprun")))
    dos.save(tmp_path / "saved.npz")
    atoms = dos.system.to_ase_atoms()
    assert "dz2" in read(tmp_path / name, system=atoms).channels
    atoms.rotate(45, "x", rotate_cell=True)
    assert read(tmp_path / name, system=atoms).channels.keys() == {"s", "p", "total"}
    with pytest.raises(InputError, match="other axes"):
        read(tmp_path / name, "dz2", system=atoms)


def table(**columns):
    names = [f"{name}_{spin}" for name in columns for spin in ("up", "down")]
    return f"E-Ef {' '.join(names)}\n" + rows(np.vstack([RUN.energies, *columns.values()]).T)


def test_a_table_keeps_its_columns(tmp_path):
    s, d = (RUN.sites(shell).mean(axis=0) for shell in "sd")
    columns = {"s": s, "total": 1.1 * (s + d)} | {name: d * share for name, share in SHARES.items()}
    write(tmp_path, {"dos.dat": table(**{name: 4 * curves for name, curves in columns.items()})})
    dos = read(tmp_path, system="CuNi3", per="cell")
    assert dos.channels.keys() == columns.keys()
    for name, curves in columns.items():
        assert_close(dos.channels[name], [curves])
    assert_close(read(tmp_path, "eg", "CuNi3", per="cell").values, d * 8 / 15)
    write(tmp_path, {"dos.dat": table(t2g=0.7 * d, eg=0.3 * d)})
    assert_close(read(tmp_path, system="Ni").of_channel("t2g").values, 0.7 * d)


def test_a_column_of_unknown_scale_is_left_out(tmp_path):
    s, d = (RUN.sites(shell).mean(axis=0) for shell in "sd")
    text = table(d=d, total=2 * (s + d)).replace("d_up d_down", "d_up/atom d_down/atom")
    assert not read(write(tmp_path, {"dos.dat": text}), system="CuNi").channels
    text = text.replace("total_up total_down", "total_up/cell total_down/cell")
    assert_close(read(write(tmp_path, {"dos.dat": text}), system="CuNi").channels["total"], [s + d])


def test_tables_by_element_keep_their_columns_and_the_total(tmp_path):
    s, d = RUN.sites("s"), RUN.sites()
    files = {"Cu_dos.dat": table(s=s[0], d=d[0]), "Ni_dos.dat": table(s=s[1:].sum(axis=0), d=d[1:].sum(axis=0))}
    dos = read(write(tmp_path, files | {"total_dos.dat": table(total=(s + d).sum(axis=0))}), system="CuNi3")
    assert_close(dos.channels["s"][0], s.mean(axis=0))
    assert_close(dos.channels["total"][0], (s + d).mean(axis=0))


def test_an_export_gives_any_channel_back_and_a_large_one_their_means(tmp_path, monkeypatch):
    dos = read(write(tmp_path, RUN.files("vasprun")))
    export_csv(dos, tmp_path / "a.csv")
    assert_close(read(tmp_path / "a.csv", "t2g").site_values, RUN.sites() * 7 / 15)
    monkeypatch.setattr(saved, "_MAX_VALUES", 1000)
    export_csv(dos, tmp_path / "b.csv")
    assert_close(read(tmp_path / "b.csv", "s").values, RUN.sites("s").mean(axis=0))


@pytest.mark.parametrize("name", ["vasprun.xml.gz", "DOSCAR.gz"])
def test_real_channels_equal_pymatgen_s(shared, name):
    from pymatgen.electronic_structure.core import Orbital, Spin
    from pymatgen.io.vasp import Vasprun

    folder = shared / "data/feni-vasp/bulk/x0.25_sqs16"
    theirs = Vasprun(folder / "vasprun.xml.gz", parse_potcar_file=False, parse_eigen=False)
    dos, spins = read(folder / name), (Spin.up, Spin.down)
    names = {"s": ["s"], "p": ["px", "py", "pz"], "dx2-y2": [Orbital(8).name], "t2g": ["dxy", "dyz", "dxz"]}
    for channel, orbitals in (names | {name: [name] for name in ("dxy", "dyz", "dz2", "dxz")}).items():
        right = [[sum(site[Orbital[o]][spin] for o in orbitals) for spin in spins] for site in theirs.pdos]
        np.testing.assert_allclose(dos.of_channel(channel).site_values, right, atol=1e-3)
    total = [theirs.tdos.densities[spin] / 16 for spin in spins]
    np.testing.assert_allclose(dos.of_channel("total").values, total, atol=2e-3)


def test_the_orbitals_of_projwfc_have_the_symmetry_of_cubic_nickel(shared):
    found = read(shared / "files/qe-ni-spin").channels
    for one, other in ("dxy", "dyz"), ("dxy", "dxz"), ("dz2", "dx2-y2"):
        np.testing.assert_allclose(found[one], found[other], atol=0.01)
    assert abs(found["dxy"] - found["dz2"]).max() > 0.1
