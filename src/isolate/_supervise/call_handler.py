"""What runs in the sandbox of a decorated function."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from isolate import _torch_internals
from isolate._options import takes_dataset
from isolate._process import server
from isolate._state import transfer
from isolate._state.applier import StateApplier
from isolate._state.graph import Graph
from isolate._state.pickling import TransferUnpickler
from isolate._state.rng_adapters import preserving_global_states
from isolate._transport.channel import Unreadable

CALL, PREPARE, OPEN, SEND, THROW, CLOSE = range(6)


class CallHandler(StateApplier):
    """A request is (action, tokens, args, kwargs, updates). The tokens name the function, then any dataset."""

    def __init__(self, graph: Graph, roots: dict[int, Any], inherited_files: list[Any]) -> None:
        super().__init__(graph, roots, lambda blob: TransferUnpickler(blob, self._find).load())
        assert server.current
        self._server = server.current
        self._server.inherited_files += inherited_files
        self._tokens: tuple[int, ...] = ()
        self._stream: Any = None
        self._set_up: set[int | None] = set()

    def answer(self, request: Any) -> Any:
        action, tokens, args, kwargs, updates = request
        self._tokens = ()
        for name, *arguments in updates:
            self._apply_update(name, arguments, action)
        if action == PREPARE:
            return self._prepare(tokens, *args)
        self._tokens = tokens
        server, roots = self._server, self.roots
        server.box.clear_note()
        if action > OPEN:
            return self._step(action, *args)
        server.calls += 1
        function = roots[tokens[0]].function
        given = (roots[tokens[1]], *args) if len(tokens) == 2 else args
        if action == OPEN:
            self._stream = iter(function(*given, **kwargs))
            return None
        if not kwargs and (not args or (len(args) == 1 and type(args[0]) is int)):
            return function(*given)
        with _tensors_unchanged([*args, *kwargs.values()]):
            return function(*given, **kwargs)

    def changes(self) -> Any:
        return self.report(self._tokens)

    def adopt(self, token: int, blob: bytes) -> None:
        self.roots[token] = transfer.unpack(blob, self._find)

    def _apply_update(self, name: str, arguments: list[Any], action: int) -> None:
        try:
            getattr(self, name)(*arguments)
        except Exception as error:
            if action == PREPARE:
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
        if setup and (key := tokens[-1] if takes_dataset(setup) else None) not in self._set_up:
            with preserving_global_states():
                setup(*[dataset] * (key is not None))
            self._set_up.add(key)
            self.disown_changes()
        self._server.start_counting_memory()

    def _step(self, action: int, value: Any = None) -> tuple[bool, Any]:
        """Returns (True, the next item), or (False, what the generator returned)."""
        stream = self._stream
        try:
            if action == SEND:
                return True, next(stream) if value is None else stream.send(value)
            if action == THROW and hasattr(stream, "throw"):
                return True, stream.throw(value)
        except StopIteration as end:
            self._stream = None
            return False, end.value
        self._stream = None
        getattr(stream, "close", bool)()
        if action == THROW:
            raise value
        return False, None


def fresh_handler(with_torch: bool) -> CallHandler:
    if with_torch and importlib.util.find_spec("torch"):
        importlib.import_module("torch")
    return CallHandler(Graph(), {}, [])


@contextlib.contextmanager
def _tensors_unchanged(arguments: list[Any]) -> Iterator[None]:
    """Arrays arrive read-only. Tensors cannot be, so a write to one is found afterwards."""
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    tensors = [
        (argument, _torch_internals.version_of(argument)) for argument in arguments if isinstance(argument, kind)
    ]
    yield
    if any(_torch_internals.version_of(tensor) != version for tensor, version in tensors):
        raise ValueError(
            "a tensor argument was changed in place, but the sandbox has only a copy of it and the caller would not "
            "see the change. Work on tensor.clone(), and return the result."
        )
