"""What runs in the sandbox of a decorated function."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from isolate import _torch_internals
from isolate._diagnosis.origin import origin_of
from isolate._options import takes_dataset
from isolate._process import flushing, server, spinning
from isolate._state import transfer
from isolate._state.applier import StateApplier
from isolate._state.graph import Graph
from isolate._state.pickling import TransferUnpickler
from isolate._state.rng_adapters import preserving_global_states
from isolate._supervise.catcher import Catcher
from isolate._supervise.naming import call_label, name_batch, name_call, name_sample
from isolate._supervise.recorder import STATE_METHODS, NotResumed, Recorder, Replay, has_method
from isolate._supervise.rewind import hiding_resume, set_by_resume
from isolate._transport.codec import Unreadable

# The actions after OPEN need the sandbox that the stream is open in. STATE and STREAM_STATE call a state method.
# SERIES stands for one CALL after another. Its arguments are the indices, and if they differ, the tokens of each.
CALL, SERIES, PREPARE, STATE, OPEN, SEND, THROW, CLOSE, STREAM_STATE = range(9)
#: A keyword of OPEN that has the stream recorded. Its value is a Replay, or None.
RECORDED = "isolate replay"
#: A keyword of CALL for a batch whose samples will be tried alone if it raises what `catch=` names, so it has no retry.
ONCE = "isolate once"

#: In a sandbox, the Sandboxed of the latest call.
running: Any = None


class Selection:
    """Sent in place of a dataset that a slice has given, which may be large, hold handles or refer to its parent."""


class CallHandler(StateApplier):
    """A request is (action, tokens, args, kwargs, updates). The tokens name the function, then any dataset."""

    def __init__(self, graph: Graph, roots: dict[int, Any], inherited_files: list[Any]) -> None:
        super().__init__(graph, roots, lambda blob: TransferUnpickler(blob, self._find).load())
        assert server.current
        self._server = server.current
        self._server.inherited_files += flushing.drop_buffers(inherited_files)
        spinning.stop_among_workers()
        self._tokens: tuple[int, ...] = ()
        self._stream: Any = None
        self._recorder: Recorder | None = None
        self._set_up: set[int | None] = set()
        self._catchers: dict[tuple[int, ...], Catcher] = {}
        #: Of a recorded stream: the arguments that it was opened with, and the number of items that it has given.
        self._stream_args: tuple[Any, ...] = ()
        self._items_given = 0
        self._has_plain_indices = False

    def answer(self, request: Any) -> Any:
        action, tokens, args, kwargs, updates = request
        self._tokens = ()
        for name, *arguments in updates:
            self._apply_update(name, arguments, action)
        if action == PREPARE:
            return self._prepare(tokens, *args) if tokens else None
        server, roots = self._server, self.roots
        if action == SERIES:
            indices, each = args
            server.following += reversed(list(zip(each or itertools.repeat(tokens), indices, strict=False)))
            self._has_plain_indices = {*map(type, indices)} == {int}
            return self.answer_next()
        self._tokens = tokens
        server.box.clear_note()
        server.gives_sample = action not in (STATE, STREAM_STATE)
        if not server.gives_sample:
            return self._call_state_method(*args)
        if action > OPEN:
            return self._step(action, *args)
        server.calls += 1
        global running
        function = (running := roots[tokens[0]]).function
        given = (roots[tokens[1]], *args) if len(tokens) == 2 else args
        if action == OPEN:
            is_recorded, replay = RECORDED in kwargs, kwargs.pop(RECORDED, None)
            self._stream_args, self._items_given = args, replay.first + len(replay.digests) if replay else 0
            return self._open(lambda: iter(function(*given, **kwargs)), is_recorded, replay)
        if not kwargs and (not args or (len(args) == 1 and type(args[0]) is int)):
            return self._call(function, given)
        may_retry = not kwargs.pop(ONCE, False)
        with _TensorsUnchanged([*args, *kwargs.values()]):
            result = self._call(functools.partial(function, **kwargs), given, may_retry)
        if len(tokens) == 2 and roots[tokens[0]].is_selection(result, *given):
            self._tokens = ()  # The caller makes the same changes, so they are not reported.
            return Selection
        return result

    def answer_next(self) -> Any:
        """Goes on with a series."""
        following = self._server.following
        try:
            return self._server.run_following(self._plan_for)
        except Exception as error:
            self._tokens, index = following[-1]
            self._name(error, self.roots[self._tokens[1]], index)
            raise
        finally:
            self._tokens = following.pop()[0]

    def changes(self) -> Any:
        return hiding_resume(lambda: self.report(self._tokens)) if set_by_resume else self.report(self._tokens)

    def adopt(self, token: int, blob: bytes) -> None:
        self.roots[token] = transfer.unpack(blob, self._find)

    def _plan_for(self, tokens: tuple[int, ...]) -> tuple[Any, ...]:
        """As `struct plan` in native/speedups/series.c."""
        global running
        server, running = self._server, self.roots[tokens[0]]
        server.gives_sample = True
        function = running.function
        if running.options.catch or server.is_limited or not self._has_plain_indices:
            function = lambda _, index: self.answer((CALL, tokens, (index,), {}, ()))  # noqa: E731
        probes, due_at = ((), 0.0) if server.is_limited or set_by_resume else self.unchanged_while(tokens)
        return function, self.roots[tokens[1]], probes, due_at

    def _call(self, function: Callable[..., Any], given: tuple[Any, ...], may_retry: bool = True) -> Any:
        tokens = self._tokens
        options = self.roots[tokens[0]].options
        if options.catch:
            if tokens not in self._catchers:
                self._catchers[tokens] = Catcher(options, tuple(self.roots[token] for token in tokens))
            return self._catchers[tokens].run(function, self._name, *given, may_retry=may_retry)
        try:
            return function(*given)
        except Exception as error:
            self._name(error, *given)
            raise

    def _name(self, error: Exception, *given: Any) -> None:
        sandboxed, origin = self.roots[self._tokens[0]], origin_of(error)
        if origin.sample or origin.is_exempt:  # A loader's batch has said it already.
            return
        dataset, args = (given[0], given[1:]) if len(self._tokens) == 2 else (None, given)
        describe, is_indexed = sandboxed.options.describe, dataset is not None and bool(args)
        if is_indexed and sandboxed.name in ("__getitem__", "__getitems__") and type(args[0]) is list:
            name_batch(error, dataset, args[0], describe)
        elif is_indexed and sandboxed.name == "__getitem__":
            name_sample(error, dataset, args[0], describe)
        else:
            name_call(error, dataset, sandboxed.name, args, describe)
            origin.may_be_end = sandboxed.name == "getitem" and isinstance(error, IndexError)

    def _name_stream(self, error: Exception) -> None:
        sandboxed, *owner = (self.roots[token] for token in self._tokens)
        dataset = owner[0] if owner else None
        given = f", after {self._items_given} item{'s' * (self._items_given != 1)}"
        origin_of(error).sample = call_label(dataset, sandboxed.name, self._stream_args) + given

    def _apply_update(self, name: str, arguments: list[Any], action: int) -> None:
        if name == "update_graph":  # The caller has added or removed objects, which may be generators.
            self._catchers.clear()
        try:
            getattr(self, name)(*arguments)
        except Exception as error:
            if action == PREPARE and not (name == "apply" and self._server.calls):
                raise
            raise Unreadable(f"{type(error).__name__}: {error}") from error  # The caller starts a new sandbox.

    def _find(self, reference: tuple[bool, int]) -> Any:
        is_root, number = reference
        return self.roots[number] if is_root else self.graph.nodes[number].subject

    def _prepare(self, tokens: tuple[int, ...], worker: tuple[int, int, int] | None) -> None:
        setup = self.roots[tokens[0]].options.setup
        dataset = self.roots[tokens[1]] if len(tokens) == 2 else None
        if worker and _torch_internals.loaded() and not _torch_internals.worker_info():
            _torch_internals.set_worker_info(*worker, dataset)
            spinning.stop_among_workers()
        if setup and (key := tokens[-1] if takes_dataset(setup) else None) not in self._set_up:
            with preserving_global_states():
                setup(*[dataset] * (key is not None))
            self._set_up.add(key)
            self.disown_changes()
        self._server.start_counting_memory()

    def _open(self, begin: Callable[[], Any], is_recorded: bool, replay: Replay | None) -> Any:
        self._stream = self._recorder = None
        try:
            if not is_recorded:
                self._stream = begin()
                return None
            return self._open_recorded(begin, replay)
        except NotResumed:
            self._tokens = ()  # What the failed replay has changed is not reported.
            raise

    def _open_recorded(self, begin: Callable[[], Any], replay: Replay | None) -> Any:
        """Returns the iterator's state methods, whether the dataset has loaded a state, and the records."""
        sandboxed, *owner = roots = [self.roots[token] for token in self._tokens]
        is_dataset = sandboxed.name == "__iter__"
        recorder = Recorder(owner[0] if owner else None, 1, tuple(roots), is_dataset, bool(sandboxed.options.retries))
        recorder.open(begin, lambda: next(recorder.iterator), replay)
        self._stream, self._recorder = recorder.iterator, recorder
        methods = [name for name in STATE_METHODS if has_method(self._stream, name)]
        return methods, recorder.has_loaded, recorder.take_records()

    def _call_state_method(self, name: str, arguments: bytes, of_iterator: bool = False) -> Any:
        args, kwargs = pickle.loads(arguments)
        result = getattr(self._stream if of_iterator else self.roots[self._tokens[1]], name)(*args, **kwargs)
        return result if name == "state_dict" else None

    def _step(self, action: int, value: Any = None) -> tuple[Any, ...]:
        """Returns (True, the next item) or (False, what the generator returned), and then any records."""
        recorder = self._recorder
        try:
            more, item = self._advance(action, value)
        except Exception as error:
            if recorder and action == SEND:
                self._name_stream(error)
            raise
        self._items_given += more
        if not (more or any(has_method(self._stream, name) for name in STATE_METHODS)):
            self._stream = self._recorder = None
        return (more, item, recorder.take_records()) if recorder else (more, item)

    def _advance(self, action: int, value: Any) -> tuple[bool, Any]:
        stream = self._stream
        try:
            if action == SEND and value is None:
                return True, self._recorder.run(stream.__next__) if self._recorder else next(stream)
            if action == SEND:
                return True, stream.send(value)
            if action == THROW and hasattr(stream, "throw"):
                return True, stream.throw(value)
        except StopIteration as end:
            return False, end.value
        getattr(stream, "close", bool)()
        if action == THROW:
            raise value
        return False, None


def fresh_handler(world: tuple[int, int] | None) -> CallHandler:
    """`world` is the caller's number of ranks and its own rank, or None if it has not imported torch."""
    if world and importlib.util.find_spec("torch"):
        importlib.import_module("torch")
        _torch_internals.take_place_in_world(*world)
    return CallHandler(Graph(), {}, [])


class _TensorsUnchanged:
    """Arrays arrive read-only. Tensors cannot be, so a write to one is found afterwards.

    It is a class because `contextmanager` assigns to an exception that passes, which a frozen dataclass refuses.
    """

    def __init__(self, arguments: list[Any]) -> None:
        kind = getattr(sys.modules.get("torch"), "Tensor", ())
        self._tensors = [(one, _torch_internals.version_of(one)) for one in arguments if isinstance(one, kind)]

    def __enter__(self) -> None:
        pass

    def __exit__(self, raised: object, *_: object) -> None:
        if raised is None and any(_torch_internals.version_of(tensor) != version for tensor, version in self._tensors):
            raise ValueError(
                "a tensor argument was changed in place, but the sandbox has only a copy of it and the caller would "
                "not see the change. Work on tensor.clone(), and return the result."
            )
