"""What `sandboxed` makes of a function or a method."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from isolate._calls.bound_call import BoundCall
from isolate._calls.datasets import DATASET_METHODS, is_dataset, is_like, selects_many
from isolate._calls.derived import is_view
from isolate._calls.fetch_loop import call_from, waiting
from isolate._calls.replacement import Replacements
from isolate._calls.state_methods import forward_state_methods
from isolate._calls.streams import Stream
from isolate._options import Options, check_for_stream, is_off
from isolate._process import collector, exceptions, openmp, server
from isolate._state.rng_adapters import save_states
from isolate._state.snapshot import rngs_of
from isolate._state.targets import Target, by_address, register_instances, target_for
from isolate._state.walk import declare_wrapper
from isolate._supervise import call_handler
from isolate._supervise.bad_samples import Bad
from isolate._supervise.on_crash import OnCrash, in_one_call, not_a_list
from isolate._supervise.recovery import Split
from isolate._supervise.run_log import run_log
from isolate._supervise.thread_slots import this_thread
from isolate._transport.classes import is_importable
from isolate._transport.codec import Encoder

_METHOD_NAMES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_inline_only: list[Options] | None = None


class Sandboxed:
    """Calls `function` in a sandbox. A method's instance is not sent: the sandbox has it, and is told of changes."""

    #: Whether it is a proxy's or a loader's, so that the dataset's own methods still run in the caller.
    is_of_proxy = False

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
        self._target = target_for(self)
        self._target.kinds.add(options.kind)
        self._target.give_name()
        self._token = self._target.token

    @property
    def streams(self) -> bool:
        return self._is_generator or self.name == "__iter__"

    def __set_name__(self, owner: type, name: str) -> None:
        self.is_method = True
        if name in _METHOD_NAMES:
            self.name = name
        self._check(named=True)
        register_instances(owner, self)

    def prepare_class(self, kind: type) -> None:
        """For the class of an instance, which may be a subclass with a state_dict() of its own."""
        if self.name in DATASET_METHODS and not self.is_of_proxy:
            forward_state_methods(kind)

    def is_selection(self, result: Any, dataset: Any, index: Any = None, *rest: Any) -> bool:
        """In the sandbox: whether the call has only selected a dataset, which the caller can then do for itself."""
        may_run_again = self.options.retries and not self.options.python
        if not (self.name == "__getitem__" and may_run_again and selects_many(index) and is_dataset(result, dataset)):
            return False
        # Any other may have been decoded, which must happen once, and here.
        return is_view(result, dataset) or (is_like(result, dataset) and not _pickles(result))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (ahead := waiting.results) and ahead[0] is sys._getframe().f_back and (results := ahead[1]):
            made, index, _ = results[-1]
            if made.identities == (id(self), id(args[0])) and index is args[1]:
                return results.pop()[2]
        if (server.current and self._runs_inline()) or is_off():
            return self.function(*args, **kwargs)
        instance = owner = None
        if self.is_method and args:
            instance, args = args[0], args[1:]
            owner = by_address.get(id(instance)) or target_for(instance)
        call = this_thread.calls.get((self._token, owner.token) if owner else (self._token,))
        if call is None:
            if owner:  # Under another decorator, or assigned later, it has not seen the instance being made.
                self.prepare_class(type(instance))
            if self.streams:
                return self._stream(owner, args, kwargs)
            call = self._bind(owner)
        if self.name == "__getitems__" and len(args) == 1:
            return self._load_batch(call, instance, args[0])
        if self.name == "__getitem__" and len(args) == 1 and not kwargs:
            result = call_from(sys._getframe().f_back, call, args[0])
        else:
            result = call.call(args, kwargs)
        if type(result) is not Bad:
            return result
        replacements = Replacements(instance, call.history)
        return replacements.resolve(self._on_crash(call, replacements), result.failure)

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

    def _runs_inline(self) -> bool:
        """In a sandbox. A function with `catch=` keeps a sandbox of its own, or a stream could not go on after it."""
        keeps_sandbox = self.options.catch and self.name not in DATASET_METHODS and self is not call_handler.running
        return not keeps_sandbox and is_covered(self.options)

    def bound_to(self, dataset: Any) -> BoundCall | None:
        """This thread's BoundCall, if this is a `__getitem__` that has been called on that dataset."""
        owner = by_address.get(id(dataset)) if self.name == "__getitem__" else None
        return owner and this_thread.calls.get((self._token, owner.token))  # type: ignore[return-value]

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
        if self.streams:
            check_for_stream(self.options, f"{self.name} is a stream, which")
        if self.name not in ("__getitem__", "__getitems__") and (named or self.name != "<lambda>"):
            if policy == "replace":
                raise ValueError(
                    f'on_crash="replace" takes another index of a dataset, so it needs __getitem__, not {self.name}. '
                    "Pass a function instead: on_crash=lambda failure: ..."
                )
            if self.options.avoid:
                raise ValueError(f"avoid= lists indices of a dataset, so it needs __getitem__, not {self.name}")

    def _targets_with(self, owner: Target | None) -> list[Target]:
        self._check(named=True)  # A lambda that no class has taken for its __getitem__ is known only now.
        (owner or self._target).kinds.add(self.options.kind)
        return [self._target, owner] if owner else [self._target]

    def _bind(self, owner: Target | None) -> BoundCall:
        """This thread's BoundCall for the function, or for the method of that dataset."""
        calls = this_thread.calls
        if call := calls.get((self._token, owner.token) if owner else (self._token,)):
            return call  # type: ignore[no-any-return]
        if len(calls) % 64 == 63:
            for tokens in [tokens for tokens, old in list(calls.items()) if old.is_orphaned]:
                del calls[tokens]
        new = BoundCall(self.options, self._targets_with(owner))
        calls[new.tokens] = new
        return new

    def _stream(self, owner: Target | None, args: Any, kwargs: Any) -> Iterator[Any]:
        # What a plain __iter__ does, such as a shuffle, happens when it is called.
        return Stream(self.options, self._targets_with(owner), args, kwargs).iterator(is_lazy=self._is_generator)

    def _on_crash(self, call: BoundCall, replacements: Replacements) -> OnCrash:
        return OnCrash(
            self.options.on_crash,
            load=lambda index, position: call.call((index,), {}),
            known=call.bad_samples.known,
            candidates=replacements.of_same_split,
            bad_samples=lambda index: call.bad_samples,
            last_resort=replacements.of_any_split,
        )

    @functools.cached_property
    def _one_at_a_time(self) -> Sandboxed:
        function = self.function
        return Sandboxed(lambda dataset, index: function(dataset, [index]), self.options, "__getitem__")

    def _load_batch(self, call: BoundCall, dataset: Any, indices: Any) -> Any:
        """A batch is loaded in one call. If that fails, each sample is loaded alone, to find the one to blame."""
        lost, may_repeat = None, len(indices) != 1 and self.options.retries
        is_clean = may_repeat and not any(map(call.bad_samples.known, indices))
        if self.options.catch:  # Once it exists, the first fork serves it too.
            target_for(self._one_at_a_time)
        if is_clean and type(lost := call.call_batch(indices)) is not Split:
            return lost
        single = self._one_at_a_time._bind(target_for(dataset))
        on_crash = self._on_crash(single, Replacements(dataset, single.history))
        rewind = save_states(rngs_of(dataset)) if may_repeat else None
        chosen = list(on_crash.each(indices))
        if lost and on_crash.leaves_unexplained(lost.attempt, single.start_method.is_fresh):
            call.bad_samples.record_transient(lost.case, lost.attempt)
        batches = [one.value for one in chosen if not one.is_substitute]
        if len(chosen) == len(batches) == 1:
            return batches[0]
        # After an error that has passed, the batch must be what one call gives, which may draw once for all samples.
        has_passed = lost and lost.attempt.is_caught and not on_crash.met
        if not has_passed and all(type(batch) is list and len(batch) == 1 for batch in batches):
            return [one.value if one.is_substitute else one.value[0] for one in chosen]
        # It returns a finished batch, which only it knows how to put together.
        if rewind is None:
            raise not_a_list("retries=0 loads each sample alone", batches[0])
        rewind()
        return in_one_call(chosen, lambda good: call.call_passed_batch(good, {}))


def _pickles(result: Any) -> bool:
    assert server.current
    return exceptions.pickles(result, Encoder(server.current.channel.side))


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


def is_covered(options: Options) -> bool:
    """Whether this process is a sandbox that makes a further one with these options needless."""
    return server.current is not None and (_inline_only is None or options in _inline_only)


def keep_sandboxes_except_for(covered: list[Options]) -> None:
    """In a loader's worker, a call runs inline only if the loader has taken on its options."""
    global _inline_only
    _inline_only = covered


declare_wrapper(Sandboxed, "function")
