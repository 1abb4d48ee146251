"""Rebuilds a dataset or function from a report's recipe, in the state that it had when it failed."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from isolate._calls.datasets import methods_to_sandbox
from isolate._calls.function import Sandboxed
from isolate._diagnosis.failure import Failure
from isolate._options import Options, read_options
from isolate._process.script import Script, import_script, is_main_guard
from isolate._state.carrying import generator_in
from isolate._state.rng_adapters import adapter_for, set_global_states
from isolate._supervise.recipe import decode, decode_states
from isolate._supervise.reproduce import WITHHELD_ARGUMENTS
from isolate._supervise.subsets import layers_of, unwrap

from .. import CannotRun
from ..factory import load_factory
from ..samples import build, declared_options, is_batcher, load_sample, processing_of
from .records import Whereabouts, difference, find_record, position_in_stream

#: How far a stream, which may be endless, is followed past the failure.
_FURTHER_ITEMS = 10_000


class Subject(NamedTuple):
    """What is replayed, and the state to start it from."""

    #: A dataset, or a plain function.
    thing: Any
    #: The name of the dataset's method that failed. None for a function.
    method: str | None
    options: Options
    #: Takes the dataset and an index.
    load: Callable[[Any, Any], Any]
    #: The args and kwargs, if the failure was in a call and not at an index.
    call: tuple[tuple[Any, ...], dict[str, Any]] | None
    #: The states of the global generators before the failed sample, and before the first of the recent samples.
    random_states: dict[str, bytes]
    first_random_states: dict[str, bytes]
    #: The states of the dataset's own generators, by attribute.
    generators: dict[str, Any]
    record: Whereabouts
    #: Of a call that gives a stream.
    max_items: int

    def rewind_generators(self) -> None:
        for name, state in self.generators.items():
            generator = generator_in(getattr(self.thing, name, None))
            if adapter := adapter_for(generator):
                with contextlib.suppress(TypeError, ValueError, RuntimeError):  # The attribute has another class now.
                    adapter.put(generator, state)


class NeedsFactory(Exception):
    """Why the report alone is not enough."""


def rebuild(failure: Failure, factory: str | None) -> Subject:
    recipe = failure.recipe
    with _reading_recipe(failure):
        if not factory:
            _enter_original_folder(recipe)
            factory = str(recipe.get("factory") or "")
            if factory.endswith(WITHHELD_ARGUMENTS):
                raise NeedsFactory(f"the arguments of {factory} were not kept, since they may hold a secret")
        _, _, states, first_states = _read_moment(failure)
        for each in (first_states, states):
            set_global_states(each)
    made = build(load_factory(factory), factory) if factory else None
    if recipe.get("batcher") and not is_batcher(made):
        raise NeedsFactory("it failed under a Batcher, whose processor a report cannot keep")
    load, options = processing_of(made) if is_batcher(made) else (load_sample, None)
    target = _matching_target(made, factory, failure) if factory else _build_from_recipe(failure)
    record = find_record(target, failure)
    if record.lost and not factory:
        raise NeedsFactory(f"when it is built again, {record.lost}")
    return subject_for(failure, target, load, options, record)


def subject_for(
    failure: Failure, target: Any, load: Callable[[Any, Any], Any], given: Options | None, record: Whereabouts
) -> Subject:
    """Puts a dataset or a Sandboxed in the report's state. `given` are the options of its loader."""
    recipe = failure.recipe
    thing = target.function if isinstance(target, Sandboxed) else unwrap(target)
    with _reading_recipe(failure):
        method, call, states, first_states = _read_moment(failure)
        own = given or declared_options(target, method or "")
        limits = {name: recipe[name] for name in ("timeout", "max_memory") if recipe.get(name)}
        options = read_options(
            {**limits, "max_calls": None, **({"start": "fresh"} if recipe.get("fresh") else {})}, own
        )
        for name, value in recipe.get("numbers", {}).items():
            getattr(thing, "__dict__", {})[name] = decode(value)
        generators = {name: decode(state) for name, state in recipe.get("generators", {}).items()}
    max_items = position_in_stream(failure) + _FURTHER_ITEMS
    return Subject(thing, method, options, load, call, states, first_states, generators, record, max_items)


def _read_moment(failure: Failure) -> tuple[str | None, Any, dict[str, bytes], dict[str, bytes]]:
    """The Subject's method, call, and two sets of states."""
    recipe = failure.recipe
    method = recipe.get("method", "__getitem__")
    method = "__iter__" if failure.stage == "iteration" and method == "__getitem__" else method
    call = None if method in ("__getitem__", "__getitems__") else _recorded_call(recipe, method)
    states = decode_states(recipe.get("random", {}))
    return method, call, states, decode_states(recipe.get("first_random", {})) or states


@contextlib.contextmanager
def _reading_recipe(failure: Failure) -> Iterator[None]:
    """A report is a file that anyone can edit, so an error from its contents becomes a refusal."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise CannotRun(f"{failure.report} is damaged: its recipe is not valid ({error})") from None


def _recorded_call(recipe: dict[str, Any], method: str | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if "call" not in recipe and method == "__iter__":
        return (), {}
    call = recipe.get("call", {"missing": "they were not kept"})
    if "missing" in call:
        raise CannotRun(f"the report does not hold the arguments of the call: {call['missing']}")
    return _decode_call(call)


def _decode_call(call: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(decode(call["args"])), {name: decode(value) for name, value in call["kwargs"].items()}


def _enter_original_folder(recipe: dict[str, Any]) -> None:
    """The recipe's paths and module names are relative to the working folder of the run that failed."""
    with contextlib.suppress(OSError):
        os.chdir(recipe.get("cwd", "."))
    sys.path[:0] = [os.getcwd(), *(entry for entry in map(str, recipe.get("path", ())) if entry not in sys.path)]


def _matching_target(made: Any, factory: str, failure: Failure) -> Any:
    """The function or dataset that the report is about, within what the factory has made."""
    made = made.dataset if is_batcher(made) else made
    if failure.recipe.get("method", "__getitem__") is None:
        if not callable(made):
            raise CannotRun(f"{factory} returned a {type(made).__name__}, and the report is of a function")
        return made
    name = failure.target.partition(".")[0]
    candidates = [part for part in layers_of(made, subclasses=True) if type(unwrap(part)).__name__ == name]
    if not candidates:
        raise CannotRun(f"{factory} returned a {type(made).__name__}, and the report is of a {name}")
    return min(candidates, key=lambda part: bool(difference(part, failure)))


def _build_from_recipe(failure: Failure) -> Any:
    recipe = failure.recipe
    with _reading_recipe(failure):
        constructor = recipe.get("constructor", {})
        if "module" not in recipe:
            raise NeedsFactory("it has no recipe")
        if "missing" in constructor:
            raise NeedsFactory(constructor["missing"])
        module, name, file = str(recipe["module"]), str(recipe["name"]), recipe["file"] and str(recipe["file"])
        args, kwargs = _decode_call(constructor) if recipe["method"] else ((), {})
        states = decode_states(constructor.get("random", {}))
    found = _import_object(module, name, file)
    if not recipe["method"]:
        if not isinstance(found, Sandboxed):
            raise NeedsFactory(f"{module}.{name} is not a function that is decorated with isolate.sandboxed")
        return found
    is_decorated = isinstance(getattr(found, str(recipe["method"]), None), Sandboxed)
    if not isinstance(found, type) or not (methods_to_sandbox(found) or is_decorated):
        raise NeedsFactory(f"{module}.{name} is not a dataset's class")
    with _reading_recipe(failure):
        set_global_states(states)
    try:
        return found(*args, **kwargs)
    except Exception as error:
        raise NeedsFactory(f"its constructor raised {type(error).__name__}: {error}") from error


def _import_object(module: str, name: str, file: str | None) -> Any:
    if "<" in name:
        raise NeedsFactory(f"{name} cannot be imported")
    try:
        namespace = _import_script(file) if module == "__main__" else _import_module(module, file)
        return functools.reduce(getattr, name.split("."), namespace)
    except NeedsFactory:
        raise
    except (Exception, SystemExit) as error:
        raise NeedsFactory(f"importing {module}.{name} raised {type(error).__name__}: {error}") from error


def _import_module(module: str, file: str | None) -> Any:
    if file:
        root = file
        for _ in range(module.count(".") + 1 + (os.path.basename(file) == "__init__.py")):
            root = os.path.dirname(root)
        if root not in sys.path:
            sys.path.insert(0, root)
    return importlib.import_module(module)


def _import_script(file: str | None) -> Any:
    statements = []
    if file:
        with open(file, "rb") as source:  # The script may have been edited since the failure.
            statements = ast.parse(source.read()).body
    if not file or not statements or not is_main_guard(statements[-1]):
        raise NeedsFactory(
            "it is defined in a notebook, or in a script that would start the whole run if it were imported "
            '(define it outside `if __name__ == "__main__":`, and do the work inside)'
        )
    sys.argv[:] = [file]
    sys.path.insert(0, os.path.dirname(file))
    import_script(Script(file))
    return sys.modules["__main__"]
