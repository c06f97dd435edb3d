"""The arguments and options that several commands take. Their types turn text into nodes, systems and files."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from aiida_dospl.cli import lookup, open_profile, orm
from aiida_dospl.errors import InputError
from aiida_dospl.output import check_writable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_STRUCTURE_FILE = re.compile(r"(POSCAR|CONTCAR).*|[^.].*\.(vasp|poscar|cif|xyz|extxyz)", re.IGNORECASE)
_PK_OR_UUID = re.compile(r"[0-9]+|[0-9a-f-]{8,}")
_FIELDS = ("atoms", "steps", "lattice", "millers", "layers", "sites", "vacuum", "constants", "seed")


class NodeType(click.ParamType):
    """A node by its label, pk or UUID. With ``kinds``, it must be of one of them.

    Without ``store``, the pretrained model enters the profile only with a step's result, and so with no refusal.
    """

    name = "text"

    def __init__(self, *kinds: str, store: bool = True) -> None:
        self.kinds, self.store = kinds, store

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        open_profile()
        return lookup.find_node(value, *self.kinds, store=self.store)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        with suppress(InputError), ctx:
            open_profile()
            filters = {lookup.KIND: {"in": self.kinds}} if self.kinds else {"attributes": {"has_key": "dospl_kind"}}
            labels = orm.QueryBuilder().append(orm.ArrayData, filters=filters, project="label").all(flat=True)
            labels += [lookup.PRETRAINED] if "model" in self.kinds or not self.kinds else []
            return [CompletionItem(label) for label in sorted(set(labels)) if label and label.startswith(incomplete)]
        return []


class OutputFile(click.Path):
    """A file to write, with one of these ``suffixes``. It is refused before any work is done for it."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(path_type=Path)
        self.suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> Path:
        if not str(value).lower().endswith(self.suffixes):
            raise InputError(f"{value} has an unknown format: end its name in {' or '.join(self.suffixes)}.")
        return check_writable(value, ctx.params["overwrite"])


class ReadBy(click.ParamType):
    """Makes a type of a function from text to a value. Click's own would hide the function's refusal."""

    name = "text"

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self.read(value)


@ReadBy
def existing_group(label: str) -> orm.Group:
    """A group, by its label or pk."""
    open_profile()
    return lookup.find_group(label)


def new_group(help: str, required: bool = False) -> Decorator:
    """The option ``--group``, for a group that is made if it is new."""

    def checked(label: str) -> str:
        if not label.strip() or len(label) > 255 or not label.isprintable():
            raise InputError(f"{label[:40]!r} is no label. Name the group with up to 255 printable characters.")
        return label

    return click.option("--group", type=ReadBy(checked), required=required, metavar="LABEL", help=help)


@ReadBy
def whole_numbers(text: str) -> tuple[int, ...]:
    """Such as ``1,2,3``."""
    return tuple(map(click.INT, text.replace(",", " ").split()))


def complete_label(*kinds: str) -> Any:
    """The shell's completion for an option that names a node, and keeps its text."""
    return NodeType(*kinds).shell_complete


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator, in this order."""
    return lambda command: functools.reduce(lambda function, add: add(function), reversed(decorators), command)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user gave; the defaults stand once, in the model's settings."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


FILE = click.Path(path_type=Path)
PLOT_FILE, EXPORT_FILE = OutputFile(".png", ".svg", ".pdf"), OutputFile(".csv", ".npz")
_SITES = ReadBy(lambda text: whole_numbers(text) if text.strip()[:1].isdigit() else text)
INTERVAL: dict[str, Any] = {"type": float, "nargs": 2, "metavar": "LOW HIGH"}

JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
OVERWRITE = click.option("--overwrite", is_flag=True, is_eager=True, help="Replace an output file that exists.")
DRY_RUN = click.option("--dry-run", is_flag=True, help="Read and check everything, and store nothing.")
REPLACE = click.option("--replace", is_flag=True, help="Take a label that is in use; the old model stays as LABEL@1.")
WAIVE = click.option("--waive", multiple=True, metavar="SETTING", help="A DFT setting that may differ; one at a time.")
MILLER = click.option("--miller", metavar="HKL", help="The surface, as 211 or '-2 1 1'.")
FOLDS = click.option("--folds", type=int, help="The most refits in cross-validation.  [default: 5]")

SITE_TABLES = together(
    click.option("--site-table", type=OutputFile(".csv", ".xyz", ".extxyz"), help="Write each atom's figures."),
    click.option("--adsorption-sites", type=OutputFile(".csv"), help="Write those of top, bridge and hollow sites."),
)

FIT_SETTINGS = together(
    click.option("--method", metavar="[default|paper]", help="The default model, or the paper's image PCA."),
    click.option("--window", **INTERVAL, help="The energies, in eV.  [default: -10 5]"),
    click.option("--points", type=int, help="Equal bins over the window.  [default: 100]"),
    click.option("--broadening", type=float, help="A Gaussian's standard deviation, in eV.  [default: 0]"),
    click.option("--components", type=int, help="Principal components.  [default: all; paper: 3]"),
    click.option("--levels", type=int, help="Paper: the image's height in pixels.  [default: 100]"),
    click.option("--features", metavar="NAMES", help="Paper: any of n_d,cn,f_mix.  [default: all that are known]"),
    WAIVE,
)
"""The fields of ``Settings``; pass them through :func:`given`."""

PREDICT_OPTIONS = together(
    click.option("--lattice", metavar="[fcc|bcc|hcp]", help="A formula's lattice.  [default: the nearest run's]"),
    click.option("--channel", metavar="NAME", help="s, p, d, total, t2g, eg, or a d orbital such as dz2."),
    click.option("--element", metavar="SYMBOL", help="The DOS of this element's atoms alone."),
    click.option("--sites", metavar="[surface|I,J]", type=_SITES, help="The surface's atoms, or atoms from 0 up."),
    click.option("--limits", **INTERVAL, help="Of the band centre.  [default: the window]"),
    click.option("--rescale", is_flag=True, help="Scale a structure to the volume that its composition implies."),
    click.option("--strained", is_flag=True, help="Keep a structure's own volume, which is the default."),
    click.option("--bare", is_flag=True, help="Leave out a slab's or particle's adsorbates: all of its non-metals."),
    click.option("--extrapolate", is_flag=True, help="Answer outside what the model was trained on."),
)
"""The fields of ``PredictOptions`` but ``miller``; pass them through :func:`given`."""


def assignments(ctx: click.Context, param: click.Parameter, texts: Iterable[str]) -> dict[str, str]:
    """The callback of an option that is repeated as ``NAME=VALUE``."""
    for text in texts:
        if "=" not in text:
            raise InputError(f"{param.opts[0]} {text} has no value: write it as {param.metavar}.")
    return {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in texts)}


def _constants(ctx: click.Context, param: click.Parameter, texts: Iterable[str]) -> dict[str, float] | None:
    pairs = assignments(ctx, param, texts).items()
    return {element: click.FLOAT.convert(value, param, ctx) for element, value in pairs} or None


DESIGN = together(
    click.argument("elements", nargs=-1, metavar="[ELEMENT]..."),
    click.option(
        "--add",
        multiple=True,
        metavar="SYSTEM",
        help="A formula (Cu0.6Ni0.4, CuFe:bcc, Ni3Pt:L12), a structure file, or a folder of them.",
    ),
    click.option("--atoms", type=int, help="In a bulk alloy's cell.  [paper's design: 32; 16 without fcc]"),
    click.option("--steps", type=int, help="All compositions in steps of 1/STEPS.  [paper's design: 4]"),
    click.option(
        "--lattice",
        type=click.Choice(["fcc", "bcc", "hcp"], case_sensitive=False),
        help="For all structures.  [default: each of the metals' own]",
    ),
    click.option("--miller", "millers", multiple=True, metavar="HKL", help="Slabs of this surface, not bulk cells."),
    click.option("--layers", type=int, help="A slab's thickness, in close-packed planes.  [default: 4]"),
    click.option("--sites", type=int, help="Atoms in each plane of an alloy slab.  [paper's design: 4]"),
    click.option("--vacuum", type=float, help="Between slabs, in angstrom.  [default: 15]"),
    click.option(
        "--lattice-constant",
        "constants",
        multiple=True,
        metavar="ELEMENT=A",
        callback=_constants,
        help="In angstrom, on the metal's own lattice.  [default: as measured]",
    ),
    click.option("--seed", type=int, help="For the arrangement of random alloys.  [default: 0]"),
)

_FRACTION: dict[str, Any] = {"multiple": True, "metavar": "ELEMENT=FRACTION", "callback": assignments}
_AT_LEAST = "The lowest atomic fraction of an element, as Ni=0.2 or Ni=20%; one at a time."
FRACTION_LIMITS = together(
    click.option("--at-least", **_FRACTION, help=_AT_LEAST),
    click.option("--at-most", **_FRACTION, help="The highest atomic fraction of an element."),
)


def pop_design(options: dict[str, Any]) -> dict[str, Any]:
    """Take the fields of ``Design`` out of a command's options, and return those that were given."""
    return given({name: options.pop(name) for name in _FIELDS})


def split_elements(arguments: Iterable[str]) -> list[str]:
    """``Cu Ni``, ``Cu,Ni`` and ``Cu-Ni`` alike."""
    return " ".join(arguments).replace(",", " ").replace("-", " ").split()


def read_added(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, Any]]]:
    """The formulas among the values of ``--add``, and the name and Cell of each structure file."""
    paths = [text for text in arguments if _is_path(text, "is no file or folder")]
    return [text for text in arguments if text not in paths], [pair for text in paths for pair in _cells(Path(text))]


def _read_systems(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> list[tuple[str, Any]]:
    """The callback that gives a name and a system for each formula, structure file and StructureData's pk or UUID.

    Files are named by their path below the folder that they share, so that no node holds an absolute path.
    """
    from aiida_dospl.structures.composition import parse_formula

    paths = {text: Path(text).resolve() for text in texts if _is_path(text, "is not a file")}
    for text in [text for text, path in paths.items() if os.sep not in text and path.is_dir()]:
        with suppress(InputError):  # A formula stays one beside a folder of its name, as runs are often named so.
            parse_formula(text)
            del paths[text]
    root = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    named = []
    for text in texts:
        if (path := paths.get(text)) is None:
            named.append(_structure_node(text) if _PK_OR_UUID.fullmatch(text) else (text, text))
            continue
        for name, cell in _cells(Path(text)):
            if not path.is_dir() or len(paths) > 1:  # Within a single folder, its own names tell them apart.
                name = (path / name if path.is_dir() and name != path.name else path).relative_to(root).as_posix()
            named.append((name, cell))
    return named


def _is_path(text: str, problem: str) -> bool:
    """Whether a file or folder has this name. One that is missing is refused, not taken for a formula."""
    if os.path.exists(text):  # noqa: PTH110, as Path.exists raises on a name that is too long
        return True
    if os.sep in text or _STRUCTURE_FILE.fullmatch(text) or re.search(r"\.[a-z]+$", text):
        raise InputError(f"{text} {problem}: give a structure file, or a formula such as Cu0.375Ni0.625.")
    return False


def _cells(path: Path) -> list[tuple[str, Any]]:
    """The name and Cell of a file or a calculation's folder, or of each of those in any other folder."""
    from aiida_dospl.readers.disk import explained, plain_name
    from aiida_dospl.readers.structure import read_structure, structure_file_in

    def is_structure(entry: Path) -> bool:
        return bool(structure_file_in(entry) if entry.is_dir() else _STRUCTURE_FILE.fullmatch(plain_name(entry)))

    def name(entry: Path) -> str:
        file = Path(plain_name(entry))
        return entry.name if entry.is_dir() else entry.parent.name if file.name in ("POSCAR", "CONTCAR") else file.stem

    with explained(path):
        found = sorted(filter(is_structure, path.iterdir())) if path.is_dir() and not is_structure(path) else [path]
    if not found:
        raise InputError(f"{path} holds no POSCAR, .vasp, .cif or .xyz file: give a folder that does.")
    return [(name(entry.resolve()), read_structure(entry)) for entry in found]


def _structure_node(text: str) -> tuple[str, orm.StructureData]:
    from aiida_dospl.nodes.lookup import structure_name

    open_profile()
    node = lookup.find_node(int(text) if len(text) < 8 else text)
    if not isinstance(node, orm.StructureData):
        raise InputError(f"{lookup.name_of(node)} is a {lookup.type_of(node)}: give a StructureData.")
    return structure_name(node), node


SYSTEMS: dict[str, Any] = {"type": click.Path(readable=False), "callback": _read_systems}
"""Makes an argument a list of pairs of a name and a system."""
