"""The commands, as ``verdi data dospl`` and as the script ``aiida-dospl``: their profile, output and errors.

Nothing heavy is imported before a command runs, not even AiiDA.
"""

import errno
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from aiida_dospl import __version__
from aiida_dospl.errors import InputError

COMMANDS = {
    "data": ("import", "adopt", "example", "export"),
    "learn": ("train", "validate", "predict", "score"),
    "screen": ("screen",),
    "launch": ("structures", "launch"),
    "provenance": ("list", "show", "trace", "gather", "verify"),
    "plot": ("plot", "report"),
    "demo": ("demo",),
}
"""Each module of this package with its commands. It defines the command NAME as ``NAME_command``."""
_CANNOT_WRITE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO), "free some space, or write elsewhere"),
    **dict.fromkeys((errno.EPIPE, errno.EBADF), "send it to a file, or to a program that reads it all"),
}
_OF_SQLITE = {
    "database is locked": "Another program keeps this SQLite profile locked: run the command again.",
    "database or disk is full": "The disk of this profile is full: free some space, and run the command again.",
}
_HELP = """Predict the density of states of metal alloys, surfaces and particles.

Start with `demo`, or with no DFT at all: `predict pretrained Cu3Pd`. With your own runs: `import`, `train`, `predict`.
Nodes are named by label, pk or UUID."""
_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 120}


class LazyModule:
    """Stands for a module, which is imported when a command first uses it, so that ``--help`` stays quick."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    from aiida import orm

    from aiida_dospl import nodes as convert
    from aiida_dospl import plotting
    from aiida_dospl.calculations import store
    from aiida_dospl.cli import describe
    from aiida_dospl.nodes import lookup
else:
    orm, plotting = LazyModule("aiida.orm"), LazyModule("aiida_dospl.plotting")
    store, describe = LazyModule("aiida_dospl.calculations.store"), LazyModule("aiida_dospl.cli.describe")
    convert, lookup = LazyModule("aiida_dospl.nodes"), LazyModule("aiida_dospl.nodes.lookup")


class Commands(click.Group):
    """Loads a command when it is named. A refusal ends it with one line and exit status 1."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for names in COMMANDS.values() for name in names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = next((module for module, names in COMMANDS.items() if cmd_name in names), None)
        return getattr(import_module(f"aiida_dospl.cli.{module}"), f"{cmd_name}_command") if module else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _reporting():  # --help and --version print here
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting():
            return super().invoke(ctx)


@contextmanager
def _reporting() -> Iterator[None]:
    """Send progress to standard error, and turn a refusal or a failure to write into click's one line."""
    logger, handler = logging.getLogger("aiida_dospl"), logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except InputError as error:
        raise click.ClickException(" ".join(str(error).splitlines())) from error
    except Exception as error:
        if isinstance(error, OSError) and (cure := _CANNOT_WRITE.get(error.errno or 0)):
            with suppress(OSError):  # Python would try the rest again as it exits, and complain.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            what = error.filename or "the output"
            raise click.ClickException(f"Cannot write {what}: {error.strerror}; {cure}.") from error
        if type(error).__name__ == "KilledError":  # what Ctrl-C becomes inside an AiiDA process
            raise click.Abort from error
        if message := next((line for cause, line in _OF_SQLITE.items() if cause in str(error)), None):
            raise click.ClickException(message) from error
        raise
    finally:
        logger.removeHandler(handler)


def open_profile() -> None:
    """Load the profile that was named, or the one that verdi loaded, or the default one."""
    from aiida.common.exceptions import ConfigurationError, StorageMigrationError, UnreachableStorage
    from aiida.manage import get_config, get_manager

    name, manager = click.get_current_context().find_root().params.get("profile"), get_manager()
    if not manager.get_profile() or name:
        config = get_config(create=True)
        if (name or config.default_profile_name) not in config.profile_names:
            problem = f"AiiDA has no profile {name!r}" if name else "AiiDA has no default profile"
            others = f", or name one of {', '.join(config.profile_names)} with -p" if config.profile_names else ""
            raise InputError(f"{problem}: create one with `verdi presto`{others}.")
        manager.load_profile(name)
    try:
        manager.get_profile_storage()
    except (ConfigurationError, StorageMigrationError, UnreachableStorage) as error:
        raise InputError(f"The profile's storage does not open ({str(error).strip()}): see `verdi status`.") from error


@contextmanager
def _in_profile() -> Iterator[None]:
    open_profile()
    yield


with_profile = _in_profile()
"""Decorates a command that needs a profile. One that takes a node or a group has it already."""


def complete_profile(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    """The profiles, for the shell's completion."""
    return [name for name in import_module("aiida.manage").get_config(True).profile_names if name.startswith(start)]


def emit(result: Any, lines: Iterable[str], as_json: bool) -> None:
    """Print ``result`` as JSON, or ``lines`` as text."""
    click.echo(json.dumps(result, indent=1, default=str) if as_json else "\n".join(lines))


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), digits: int = 3) -> list[str]:
    """Aligned columns. None is shown as a dash, and text that looks like a number stays as it is."""
    from tabulate import tabulate

    cells = [[f"{cell:.{digits}f}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    style = "simple" if headers else "plain"
    return tabulate(cells, headers, style, missingval="-", disable_numparse=True).splitlines()


def filled_table(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A table of rows whose keys are the headers, less the columns that none of them fills."""
    headers = [name for name in rows[0] if any(row[name] not in (None, "") for row in rows)]
    return table(([row[name] for name in headers] for row in rows), headers)


def fields(*rows: tuple[str, Any]) -> list[str]:
    """Indented pairs of a name and a value, less those whose value is empty."""
    return [f"  {line}" for line in table(row for row in rows if row[1])]


def cut(lines: list[str], total: int, most: int | None, cure: str = "") -> list[str]:
    """The ``lines`` on the first ``most`` of ``total`` things, and a line for the rest."""
    return [*lines, f"... and {total - most:,} more{cure}."] if most and total > most else lines


dospl = Commands("dospl", help=_HELP, context_settings=_CONTEXT)
"""The group that verdi mounts; verdi itself takes ``-p``."""


@click.group("aiida-dospl", cls=Commands, help=_HELP, context_settings=_CONTEXT)
@click.option("-p", "--profile", shell_complete=complete_profile, help="The AiiDA profile, if not the default one.")
@click.version_option(__version__)
def script(profile: str | None) -> None:
    """The same commands on their own."""
