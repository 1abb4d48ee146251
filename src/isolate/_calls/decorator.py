"""The public functions of subprocess mode."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from isolate._calls.function import Sandboxed
from isolate._calls.proxy import proxy_for, subclass_of
from isolate._options import Options, SharedOptions, read_options
from isolate._process import server
from isolate._state import targets
from isolate._state.attributes import Attributes
from isolate._state.parts import attributes_of
from isolate._state.tables import MAX_TABLE
from isolate._state.walk import node_classes_for
from isolate._supervise.avoid_list import IGNORE_LISTS
from isolate._supervise.avoided import layers_for
from isolate._supervise.budget import check_share
from isolate._supervise.fingerprint import family_name
from isolate._supervise.known_samples import KnownSamples, describes_parts, open_remembered
from isolate._supervise.run_log import run_log
from isolate._supervise.subsets import unwrap

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
_NOTHING: Any = object()


@overload
def sandboxed(target: T, /, *, timeout: float | None = None, **options: Unpack[SharedOptions]) -> T: ...
@overload
def sandboxed(*, timeout: float | None = None, **options: Unpack[SharedOptions]) -> Callable[[T], T]: ...
def sandboxed(target: Any = _NOTHING, /, **options: Any) -> Any:
    """Runs a function, a method, or the samples of a dataset, class or iterable, in a subprocess.

    on_crash: "raise", "replace", or a function `failure -> sample`. It covers crashes, exits and hangs.
    catch: exception types that make a sample bad, as a crash does.
    timeout: seconds for one call, not counting start-up, compilation or waits for a core.
    retries: further tries of one sample; 0 runs a call at most once.
    max_failures: the distinct bad samples of a dataset that are passed over before it stops. A number below 1 is a
        share of the dataset, and None is no limit.
    describe: `(dataset, index) -> text`, for reports.
    start: "auto", "fork" or "fresh".
    setup: `()` or `(dataset)`, run first in each sandbox.
    env, python: the sandbox's environment variables, and another environment's interpreter.
    max_memory, max_calls: when a leaking sandbox is renewed.
    report_dir: where reports are kept.
    avoid: samples that go straight to `on_crash`: indices, a mask, `failures()`, or a file of indices, from `scan`, of
        `remember=` or of a report.
    remember: a file of bad samples, which is read at the start and added to as the run goes.
    """
    checked = read_options(options)
    if target is _NOTHING:
        return lambda later: _apply(later, checked)
    return _apply(target, checked)


def _apply(target: Any, options: Options) -> Any:
    """Wraps the target. It refuses at once the options that do not fit, and reads the file of `remember=`."""
    made = _wrap(target, options)
    function, original = made.__func__ if type(made) in (staticmethod, classmethod) else made, unwrap(made)
    if type(function) is Sandboxed:
        name, is_indexed = function.name, function.name in ("__getitem__", "__getitems__", "<lambda>")
        if not (function.is_method or name == "<lambda>"):
            check_share(options, None, name)
    else:
        kind = made if isinstance(made, type) else type(original)
        name, is_indexed = kind.__name__, hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")
    if options.remember and not is_indexed:
        raise ValueError(f"remember= keeps the bad indices of a dataset, so it needs __getitem__, and {name} has none")
    if original is not made:
        check_share(options, original, name)
        if options.avoid:
            layers_for(options.avoid, original, options.describe, is_strict=True)
        KnownSamples(targets.target_for(original), options, describes_parts(options, original)).recall()
    elif options.remember and not os.environ.get(IGNORE_LISTS):
        open_remembered(options.remember)
    return made


def _wrap(target: Any, options: Options) -> Any:
    target = unwrap(target)
    if isinstance(target, Sandboxed):
        return Sandboxed(target.function, options, target.name)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(Sandboxed(target.__func__, options))
    if isinstance(target, property):
        raise TypeError("put @isolate.sandboxed below @property, on the function itself")
    if isinstance(target, type):
        return subclass_of(target, options)
    if inspect.isgenerator(target) or inspect.iscoroutine(target) or inspect.isasyncgen(target):
        raise TypeError(f"{target!r} is already running in this process. Sandbox the function that made it.")
    if isinstance(target, str | bytes):
        raise TypeError(f"isolate.sandboxed takes no library's name, such as {target!r}. Did you mean isolate.locked?")
    if inspect.isroutine(target) or (callable(target) and (hasattr(target, "__name__") or hasattr(target, "func"))):
        return Sandboxed(target, options)
    return proxy_for(target, options)


def note(**facts: Any) -> None:
    """Leaves facts, such as a file's name, for the report if this sample crashes. Outside a sandbox it does nothing."""
    if server.current:
        server.current.box.set_note(facts)


def refresh(dataset: Any) -> None:
    """Gives the dataset new sandboxes, which see every change to it, and has its bad samples tried again."""
    pending, seen = [dataset], set()
    for thing in map(unwrap, pending):
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if target := targets.by_address.get(id(thing)):
            run_log().learn("refreshed", target.shared_name)
            run_log().forget_verdicts(family_name(type(thing)))
            target.renew_sandboxes()
        pending += _possible_parts(thing)


def _possible_parts(thing: Any) -> list[Any]:
    """Where Subset, ConcatDataset and other wrappers may keep their datasets."""
    if inspect.ismethod(thing):
        return [thing.__self__]
    if isinstance(thing, dict | list | tuple):
        parts = list(thing.values() if isinstance(thing, dict) else thing)
        is_of_records = len(parts) > MAX_TABLE and not hasattr(parts[0], "__dict__")
        return [] if is_of_records else parts
    return list(attributes_of(thing).values()) if Attributes in node_classes_for(thing) else []
