"""What `sandboxed` makes of a dataset, an iterable or a class that its user cannot edit."""

from __future__ import annotations

import copy
import copyreg
import functools
import inspect
import sys
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

from isolate._calls.datasets import map_datasets, methods_to_sandbox, selects_many
from isolate._calls.derived import options_for_derived
from isolate._calls.fetch_loop import passes_index_on
from isolate._calls.function import Sandboxed
from isolate._calls.state_methods import call_state_method
from isolate._options import Options, for_stream
from isolate._state.origins import method_of
from isolate._state.targets import let_go_of_unused, target_for
from isolate._state.walk import declare_wrapper
from isolate._supervise.recorder import STATE_METHODS
from isolate._supervise.subsets import parts_of
from isolate._transport.classes import is_importable

#: Such a function returns no dataset, and callers ask what kind it is.
_RESUMABLE = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_OPERATORS = [
    *(f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or") for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
]


def _options_for(name: str, names: list[str], options: Options) -> Options:
    """`on_crash` is meant for indexing, where a dataset can also be iterated."""
    if name == "__iter__" and len(names) > 1:
        return for_stream(options)
    return options


class Proxy:
    """Passes everything on to the original, and runs the methods that give out samples in a sandbox.

    The datasets that its methods, properties and slices give are sandboxed too.
    """

    __slots__ = ("__weakref__", "__wrapped__", "_isolate_methods", "_isolate_options")
    __wrapped__: Any
    _isolate_methods: dict[str, Sandboxed]
    _isolate_options: Options
    #: Each class of proxy has its own, by the function's id(), so that two looks at one method give equal objects.
    _isolate_deriving: dict[int, _Deriving]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # isinstance() asks this, after the real type
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        original = self.__wrapped__
        value = getattr(original, name)
        if name in STATE_METHODS and callable(value):
            return functools.wraps(value)(functools.partial(call_state_method, original, name, value))
        if type(value) is types.MethodType and value.__self__ is original:
            function, known = value.__func__, self._isolate_deriving
            if any(is_kind(function) for is_kind in _RESUMABLE):
                return value
            if function is not method_of(type(original), name):  # It may be made anew for each look.
                return types.MethodType(_Deriving(function), self)
            return types.MethodType(
                known.get(id(function)) or known.setdefault(id(function), _Deriving(function)), self
            )
        if (
            type(value) is functools.partial and value.args and value.args[0] is original
        ):  # as a data pipe's methods are
            method = functools.partial(_Deriving(value.func), self, *value.args[1:], **value.keywords)
            vars(method).update(vars(value))
            return method
        return _derived(self, value, keeps_stored=True) if type(method_of(type(original), name)) is property else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:  # The globals are gone at shutdown.
        if not is_finalizing():
            object.__setattr__(self, "__wrapped__", None)
            let_go_of_unused()

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return f"sandboxed({self.__wrapped__!r})"

    def __copy__(self) -> Any:
        return proxy_for(copy.copy(self.__wrapped__), self._isolate_options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return proxy_for(copy.deepcopy(self.__wrapped__, memo), self._isolate_options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return proxy_for, (self.__wrapped__, self._isolate_options)


class _Deriving:
    """A method of the original, as its proxy has it. It runs in the caller, on the original."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        original = proxy.__wrapped__
        kind, result = type(original), self.function(original, *args, **kwargs)
        if type(original) is not kind:  # It has gained a __len__, say.
            names = tuple(proxy._isolate_methods)
            vars(object)["__class__"].__set__(proxy, _proxy_class(type(original), names))  # type: ignore[arg-type]
        # A copy of the original's own list would lose what the caller adds to it.
        return _derived(proxy, result, keeps_stored=isinstance(result, list | dict))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Deriving, (self.function,)


def _derived(proxy: Proxy, result: Any, keeps_stored: bool = False) -> Any:
    """What the original has given, with each dataset in it sandboxed. `keeps_stored` spares the original's parts."""
    parent, options = proxy.__wrapped__, proxy._isolate_options
    if result is parent:
        return proxy

    def is_kept(thing: Any) -> bool:
        return keeps_stored and any(thing is part for part in getattr(parent, "__dict__", {}).values())

    def sandboxed(dataset: Any) -> Any:
        if dataset is parent:
            return proxy
        return dataset if is_kept(dataset) else proxy_for(dataset, options_for_derived(dataset, parent, options))

    # What a collate function or a model gives is not loaded from it.
    is_of_dataset = "__call__" not in proxy._isolate_methods
    return map_datasets(sandboxed, result, parent) if is_of_dataset and not is_kept(result) else result


def proxy_for(original: Any, options: Options) -> Any:
    kind: Any = type(original)
    names = methods_to_sandbox(kind)
    if not names:
        raise TypeError(
            f"isolate.sandboxed takes a function, a dataset, an iterable or a class of those, not {kind.__name__} "
            f"{original!r:.60}. Its options go by name, as in @isolate.sandboxed(timeout=10)."
        )
    proxy: Any = object.__new__(_proxy_class(kind, tuple(names)))
    methods = {name: Sandboxed(_FORWARDERS[name], _options_for(name, names, options), name) for name in names}
    for method in methods.values():
        method.is_of_proxy = True
    for name, value in {"__wrapped__": original, "_isolate_methods": methods, "_isolate_options": options}.items():
        object.__setattr__(proxy, name, value)
    target = target_for(original)
    target.kinds.add(options.kind)
    if not _is_being_unpickled():
        for named in (target, *map(target_for, parts_of(original))):
            named.give_name()
    return proxy


def _is_being_unpickled() -> bool:
    return bool(getattr(sys.modules["multiprocessing"].current_process(), "_inheriting", False))


def _get_one(self: Any, index: Any) -> Any:
    return self[index]


def _get_many(self: Any, indices: Any) -> Any:
    return self.__getitems__(indices)


def _iterate(self: Any) -> Any:
    return iter(self)


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self(*args, **kwargs)


_FORWARDERS: dict[str, Any] = {
    "__getitem__": _get_one,
    "__getitems__": _get_many,
    "__iter__": _iterate,
    "__call__": _call,
}


@passes_index_on
def _get_item(self: Proxy, index: Any) -> Any:
    result = self._isolate_methods["__getitem__"](self.__wrapped__, index)
    return _derived(self, result) if type(index) is not int and selects_many(index) else result


@functools.lru_cache(maxsize=256)
def _proxy_class(kind: type, names: tuple[str, ...]) -> type:
    """Python looks special methods up on the class, so the proxy's class has just those that the original's has."""

    def sandboxed(name: str) -> Any:
        return lambda self, /, *args, **kwargs: self._isolate_methods[name](self.__wrapped__, *args, **kwargs)

    def passed_on(name: str) -> Any:
        return lambda self, /, *args, **kwargs: getattr(self.__wrapped__, name)(*args, **kwargs)

    def operator(method: Any) -> Any:
        if getattr(method, "__module__", None) == "torch.utils.data.dataset":  # Its result must hold the proxy.
            return method
        return lambda self, other: _derived(self, method(self.__wrapped__, other))

    plain = ("__len__", "__bool__", "__contains__", "__setitem__", "__delitem__", "__call__", "__enter__", "__exit__")
    body: dict[str, Any] = {name: passed_on(name) for name in plain if method_of(kind, name)}
    body.update({name: _get_item if name == "__getitem__" else sandboxed(name) for name in names})
    body.update({name: operator(method) for name in _OPERATORS if (method := _own_method(kind, name))})
    body.update({name: passed_on(name) for name in ("__hash__", "__str__", "__init__") if _own_method(kind, name)})
    body.setdefault("__hash__", object.__hash__)
    body["__new__"] = lambda cls, /, *args, **kwargs: kind(*args, **kwargs)  # for `type(dataset)(...)`
    if method_of(kind, "__enter__"):
        body["__enter__"] = lambda self: self if (value := self.__wrapped__.__enter__()) is self.__wrapped__ else value
    return type(kind.__name__, (Proxy,), {**body, "__slots__": (), "_isolate_deriving": {}})


def _own_method(kind: type, name: str) -> Any:
    return None if (method := method_of(kind, name)) is vars(object).get(name) else method


_subclasses: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def subclass_of(base: type, options: Options, key: str | None = None) -> type:
    """`key` names the class in pickles, so that instances which are loaded together share it."""
    if key and (existing := _subclasses.get(key)):
        return existing
    names = methods_to_sandbox(base)
    if not names:
        raise TypeError(
            f"{base.__name__} has no __getitem__, __iter__ or __call__ to sandbox. Decorate the method that you mean."
        )
    key = key or uuid.uuid4().hex
    made: list[type] = []

    def inherited(name: str) -> Sandboxed:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(made[0], self), name)(*args, **kwargs)

        method.__wrapped__ = method_of(base, name)  # type: ignore[attr-defined]
        return Sandboxed(method, _options_for(name, names, options), name)

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        reduction = super(made[0], self).__reduce_ex__(protocol)  # type: ignore[arg-type]
        kind = type(self)
        if kind is not made[0] or is_importable(kind, frozenset(kind.__qualname__.split(".")[:1])):
            return reduction
        # The class's name leads to the original, so the pickle says how to make the subclass again.
        make, arguments, *rest = reduction
        if make is kind:
            return _make_instance, (base, options, key, None, arguments), *rest
        if make in (copyreg.__newobj__, copyreg.__newobj_ex__, copyreg._reconstructor):  # type: ignore[attr-defined]
            return _make_instance, (base, options, key, make, arguments[1:]), *rest
        return reduction

    body = {name: inherited(name) for name in names}
    facts = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    made.append(type(base)(base.__name__, (base,), {**body, **facts, "__reduce_ex__": __reduce_ex__}))
    _subclasses[key] = made[0]
    return made[0]


def _make_instance(base: type, options: Options, key: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    kind = subclass_of(base, options, key)
    return make(kind, *arguments) if make else kind(*arguments)


declare_wrapper(Proxy, "__wrapped__")
declare_wrapper(_Deriving, "function")
