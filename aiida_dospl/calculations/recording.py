"""How every calcfunction of ours enters the graph.

A work chain calls one as usual; if it refuses its inputs, it ends with exit status 300, the cause, and no outputs.
A command calls it through :func:`compute_and_store`, which stores nothing until the result is there.
"""

import functools
import inspect
import json
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import wrapt
from aiida import orm
from aiida.common.hashing import make_hash
from aiida.common.links import LinkType, validate_link_label
from aiida.engine import ExitCode, FunctionProcess, Process, calcfunction
from aiida.manage.caching import get_use_cache
from aiida.orm.utils.links import LinkTriple

from aiida_dospl import __version__
from aiida_dospl.errors import InputError
from aiida_dospl.nodes.lookup import (
    SPECTRA,
    earlier_results,
    exclusively,
    kind_of,
    remember,
    request_key,
    structure_name,
)
from aiida_dospl.nodes.pretrained import pretrained_node, pretrained_uuid

REFUSED = 300
T = TypeVar("T")
_DONE: ContextVar[dict[Any, Any]] = ContextVar("done")
_NAME: ContextVar[Callable[[orm.Data], None] | None] = ContextVar("name", default=None)


@contextmanager
def sharing_work() -> Iterator[None]:
    """Inside this block, a function marked with :func:`once` runs once for the same nodes, whoever calls it."""
    token = _DONE.set(_DONE.get({}))
    try:
        yield
    finally:
        _DONE.reset(token)


def once(function: Callable[..., T]) -> Callable[..., T]:
    """Mark a function of nodes whose result is kept until the end of :func:`sharing_work`."""

    @functools.wraps(function)
    @sharing_work()
    def remembering(*args: Any, **kwargs: Any) -> T:
        arguments = inspect.getcallargs(function, *args, **kwargs)
        done, key = _DONE.get(), (function, json.dumps(arguments, default=lambda node: node.uuid, sort_keys=True))
        if key not in done:
            done[key] = function(*args, **kwargs)
        return done[key]

    return remembering


def step(function: Callable[..., Any]) -> Any:
    """A calcfunction in which an InputError becomes an exit code. ``step.compute`` is the plain function."""
    decorated: Any = calcfunction(_refusing(function))
    decorated.process_class.__bases__ = (_Step,)  # calcfunction takes no base class
    decorated.compute = once(function)
    return decorated


def run_step(step: Any, /, **inputs: Any) -> Any:
    """A calcfunction's result; its exit code, if it has one, is raised as an InputError."""
    result, node = step.run_get_node(**inputs)
    if node.exit_status:
        raise InputError(node.exit_message)
    return result


def step_key(step: Any, inputs: dict[str, Any]) -> str:
    """The request for a step's result, by this version. A new stack of targets counts by its content."""
    stacks = inputs.keys() & {"targets", "candidates"}
    inputs = inputs | {link: inputs[link].base.caching.get_objects_to_hash() for link in stacks}
    return request_key(step.__name__, inputs, __version__)


def result_of(step: Any, inputs: dict[str, Any], label: Callable[[], str] = str, key: str = "") -> orm.ArrayData:
    """What a step gave for this request before, or else its new result."""
    key = key or step_key(step, inputs)
    return next(iter(earlier_results(key)), None) or compute_and_store(step, inputs, label, key)


@sharing_work()
def compute_and_store(step: Any, inputs: dict[str, Any], label: Callable[[], str], key: str) -> orm.ArrayData:
    """Compute a step first and store it afterwards, so that a refusal leaves no node. Returns its ``result``.

    That gets its ``label`` and ``key`` in the transaction that stores it, so that no interruption leaves it without.
    """

    def name(result: orm.Data) -> None:
        result.label = label()
        remember(result, key)

    step.compute(**(inputs := step.process_class.add_implied_inputs(inputs)))
    token = _NAME.set(name)
    try:
        outputs = run_step(step, **inputs)  # whose body gives what has just been computed
    finally:
        _NAME.reset(token)
    return outputs["result"] if isinstance(outputs, dict) else outputs


@wrapt.decorator  # unlike functools.wraps, it lets AiiDA find and store the wrapped function's own source file
def _refusing(function: Callable[..., Any], instance: None, args: Any, kwargs: Any) -> Any:
    """The body of a step. Left alone, AiiDA would act on Ctrl-C only at its end, which may take minutes."""
    process: Any = Process.current()
    in_daemon = process.runner.is_daemon_runner
    own_handler = None if in_daemon else signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return once(function)(*args, **kwargs)
    except InputError as error:
        return ExitCode(REFUSED, str(error), invalidates_cache=True)
    except KeyboardInterrupt:
        process.kill(msg_text="Interrupted.")
    finally:
        if own_handler is not None:
            signal.signal(signal.SIGINT, own_handler)


class _Step(FunctionProcess):
    """Links the inputs that the given ones imply, and takes content from AiiDA's cache, but no names."""

    add_implied_inputs: Any = dict
    """From the given inputs to all of them; a second call adds nothing. The end of ``steps.py`` sets it."""
    is_shared = False
    """Whether later requests reuse its result. It then has no caller, which an archive of theirs would take along."""
    _is_named = False

    @classmethod
    @sharing_work()
    def create_inputs(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = super().create_inputs(*args, **kwargs)
        if inputs.get("metadata", {}).get("store_provenance", True):
            with suppress(InputError):  # The step itself will refuse, with an exit code.
                inputs = cls.add_implied_inputs(inputs)
        waiting = [link for link, node in inputs.items() if getattr(node, "uuid", None) == pretrained_uuid()]
        return inputs | {link: pretrained_node() for link in waiting}

    def get_parent_calc(self) -> Any:
        return None if self.is_shared else super().get_parent_calc()

    def _setup_inputs(self) -> None:
        """AiiDA would search the graph for a cycle at each link, though a new node has no descendants to form one."""
        inputs = {link: node for link, node in self._flat_inputs().items() if node is not None}
        names: dict[str, str] = {}
        for link, node in inputs.items():
            validate_link_label(link)
            self.node.base.links.incoming_cache.append(LinkTriple(node, LinkType.INPUT_CALC, link))
            if not isinstance(node, orm.StructureData):
                names |= {link: node.label} if kind_of(node) in (*SPECTRA, "prediction") else {}
            elif link not in self.spec().inputs and not inputs.keys() & {"targets", "candidates"}:
                names[link] = structure_name(node)
        if names:  # Results quote these, and the cache compares attributes, but no labels.
            self.node.base.attributes.set("input_names", make_hash(names))

    def on_create(self) -> None:
        super().on_create()
        if self.node.base.caching.is_created_from_cache:
            self.node.label, self.node.description = (self.metadata.get(key, "") for key in ("label", "description"))
            for copy in self.outputs.values():
                copy.label = copy.description = ""
                copy.base.extras.delete_many([key for key in copy.base.extras.all if not key.startswith("_aiida")])

    def transition_to(self, *args: Any, **kwargs: Any) -> None:
        """Outputs are stored as the process ends or, from the cache, as it is created."""
        name = _NAME.get()
        may_store = self.outputs if self._state else get_use_cache(identifier=self.build_process_type())
        with exclusively() if name and may_store else nullcontext():
            super().transition_to(*args, **kwargs)
            if name and (result := self.outputs.get("result")) and result.is_stored and not self._is_named:
                name(result)
                self._is_named = True
