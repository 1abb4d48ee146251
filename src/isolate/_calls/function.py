"""What `sandboxed` makes of a function or a method."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from isolate._calls.bound_call import BoundCall
from isolate._calls.replacement import stand_ins
from isolate._calls.streams import Stream
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process import collector, openmp, server
from isolate._state import targets
from isolate._state.rng_adapters import global_states, set_global_states
from isolate._state.targets import by_address, target_for
from isolate._state.walk import declare_holder
from isolate._supervise.bad_samples import Bad
from isolate._supervise.recovery import LostBatch
from isolate._supervise.run_log import run_log
from isolate._supervise.thread_slots import here
from isolate._transport.classes import is_importable

_METHOD_NAMES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_inline_only: list[Options] | None = None


class Sandboxed:
    """Calls `function` in a sandbox. For a method, the instance is not sent: the sandbox has it, and it is watched."""

    def __init__(self, function: Callable[..., Any], options: Options, name: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.options = options
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.__qualname__: str = getattr(function, "__qualname__", self.name)
        is_bound = isinstance(function, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType)
        self.is_method = not is_bound and (
            self.name in _METHOD_NAMES[:-1] or _first_parameter(function) in ("self", "cls")
        )
        if is_bound and self.name in ("__getitem__", "__getitems__"):  # There is no dataset to take other indices of.
            self.name = self.name.strip("_")
        self._is_generator = inspect.isgeneratorfunction(inspect.unwrap(function))
        self._check()
        declare()
        self._resident = target_for(self)
        self._resident.kinds.add(options.kind)
        self._resident.lineage = f"{os.getpid()}.{self._resident.token}"
        self._token = self._resident.token

    @property
    def streams(self) -> bool:
        return self._is_generator or self.name == "__iter__"

    def __set_name__(self, owner: type, name: str) -> None:
        self.is_method = True
        if name in _METHOD_NAMES:
            self.name = name
        self._check(named=True)
        targets.register_instances(owner, self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (server.current and (_inline_only is None or self.options in _inline_only)) or is_off():
            return self.function(*args, **kwargs)
        if self.is_method and args:
            instance, args = args[0], args[1:]
            owner = by_address.get(id(instance)) or target_for(instance)
            route = here.routes.get((self._token, owner.token))
        else:
            owner, route = None, here.routes.get((self._token,))
        if route is None:
            self._check(named=True)  # A lambda that no class has taken for its __getitem__ is known only now.
            involved = [self._resident, owner] if owner else [self._resident]
            involved[-1].kinds.add(self.options.kind)
            if self.streams:
                return self._stream(involved, args, kwargs)
            route = _new_route(self.options, involved)
        if self.name == "__getitems__" and len(args) == 1:
            return self._many(route, instance, args[0])
        try:
            return route.call(args, kwargs)
        except Bad as bad:
            failure = bad.failure
        return route.go_on(failure, lambda: stand_ins(instance, failure.index, list(route.history), unwrap))

    def __reduce__(self) -> Any:
        if is_importable(self):
            return self.__qualname__
        is_named = is_importable(self, frozenset(self.__qualname__.split(".")[:1]))
        function = self._by_name if is_named and inspect.isfunction(self.function) else self.function
        return Sandboxed, (function, self.options, self.name), {"is_method": self.is_method}

    def __repr__(self) -> str:
        return f"<sandboxed {self.function!r}>"

    @functools.cached_property
    def _by_name(self) -> Any:
        """A copy of the function that pickle can look up in __main__, where the name now leads to this object."""
        function: Any = self.function
        copy = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        functools.update_wrapper(copy, function)
        vars(copy).pop("__wrapped__")
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__qualname__ = f"{self.__qualname__}._by_name"
        return copy

    def _check(self, named: bool = False) -> None:
        function = inspect.unwrap(self.function)
        if any(
            test(one)
            for test in (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
            for one in (function, type(function).__call__)
        ):
            raise TypeError(
                f"{self.name} is a coroutine function, and its event loop cannot follow it into a sandbox. "
                "Sandbox the plain function that it calls, and await that with asyncio.to_thread()."
            )
        if self.name in ("__init__", "__new__", "__del__", "__setitem__", "__setattr__"):
            raise TypeError(f"{self.name} cannot be sandboxed: what it sets would stay in the sandbox. Use setup=.")
        policy = self.options.on_crash
        if self.streams and policy != "raise":
            raise ValueError(f'{self.name} is a stream, which cannot go on after a crash, so on_crash must be "raise"')
        if self.name not in ("__getitem__", "__getitems__") and (named or self.name != "<lambda>"):
            if policy == "replace":
                raise ValueError(
                    f'on_crash="replace" takes another index of a dataset, so it needs __getitem__, not {self.name}. '
                    "Pass a function instead: on_crash=lambda failure: ..."
                )
            if self.options.avoid:
                raise ValueError(f"avoid= lists indices of a dataset, so it needs __getitem__, not {self.name}")

    def _stream(self, involved: list[targets.Target], args: Any, kwargs: Any) -> Generator[Any, Any, Any]:
        stream = Stream(self.options, involved, args, kwargs)
        if not self._is_generator:  # What a plain __iter__ does, such as a shuffle, happens when it is called.
            stream.open()
        return stream.items()

    def _many(self, route: BoundCall, dataset: Any, indices: Any) -> Any:
        """A batch is loaded in one call. If that fails, each sample is loaded alone, to find the one to blame."""
        goes_on = self.options.on_crash != "raise"
        lost = NotImplemented
        may_repeat = len(indices) != 1 and self.options.retries
        timeout = self.options.timeout and self.options.timeout * len(indices)
        if may_repeat and not any(route.judge.known_bad(index, goes_on) for index in indices):
            lost = samples = route.try_once((indices,), timeout)
            if samples is not NotImplemented and not isinstance(samples, LostBatch):
                return samples
        single = vars(self).get("_single") or vars(self).setdefault("_single", _one_at_a_time(self))
        states = global_states() if may_repeat else None
        found = [single(dataset, index) for index in indices]
        if isinstance(lost, LostBatch):
            lost.tell_unless_explained()
        alone = [one for one in found if isinstance(one, _Alone)]
        if len(found) == len(alone) == 1:
            return alone[0].batch
        if all(type(one.batch) is list and len(one.batch) == 1 for one in alone):
            return [one.batch[0] if isinstance(one, _Alone) else one for one in found]
        # It returns a finished batch, which only it knows how to put together.
        if states is None or len(alone) < len(found):
            reason = "retries=0 loads each sample alone" if states is None else "on_crash= has returned a sample"
            raise SandboxError(
                f"{reason}, but __getitems__ returns {type(alone[0].batch).__name__}, not a list with one sample for "
                'each index. on_crash="replace" with retries=1 works with any result.'
            )
        set_global_states(states)
        return route.insist(([one.key for one in alone],), timeout)


class _Alone(NamedTuple):
    """What __getitems__ returned for one index."""

    key: Any
    batch: Any


def _one_at_a_time(many: Sandboxed) -> Sandboxed:
    function = many.function
    return Sandboxed(lambda dataset, index: _Alone(index, function(dataset, [index])), many.options, "__getitem__")


def _new_route(options: Options, involved: list[targets.Target]) -> BoundCall:
    routes = here.routes
    if len(routes) % 64 == 63:
        for tokens, old in list(routes.items()):
            if any(target.get() is None for target in old.residents):
                del routes[tokens]
    route = BoundCall(options, involved)
    routes[route.tokens] = route
    return route


def _first_parameter(function: Callable[..., Any]) -> str | None:
    try:
        return next(iter(inspect.signature(function).parameters), None)
    except (TypeError, ValueError):
        return None


def declare() -> None:
    """What must be in place before any worker is started."""
    openmp.pause_before_forks()
    collector.freeze_in_children()
    run_log()


def keep_sandboxes_except_for(covered: list[Options]) -> None:
    """In a loader's worker, a call runs inline only if the loader has taken on its options."""
    global _inline_only
    _inline_only = covered


def is_off() -> bool:
    return os.environ._data.get(b"ISOLATE") == b"off"  # type: ignore[attr-defined, no-any-return]  # .get() takes 1 µs


def unwrap(thing: Any) -> Any:
    """The object that `sandboxed(thing)` was called on."""
    return thing.__wrapped__ if hasattr(type(thing), "_isolate_methods") else thing


declare_holder(Sandboxed, "function")
