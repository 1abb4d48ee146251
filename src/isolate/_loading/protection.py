"""Decides how one of torch's loaders is protected: on the engine, through its dataset, or not at all."""

from __future__ import annotations

import dataclasses
import multiprocessing.process
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils import data

from isolate import _torch_internals
from isolate._calls.datasets import is_in_memory, is_sandboxed, methods_to_sandbox
from isolate._calls.function import is_covered
from isolate._calls.proxy import proxy_for
from isolate._loading import engine
from isolate._loading.decorated import avoid_layers, decorator_options
from isolate._loading.iterators import LoaderIterator
from isolate._loading.loader_state import name_of, say_once, say_unprotected, state_of
from isolate._loading.rebuilt import options_carried_by
from isolate._loading.torch_hooks import installed_options
from isolate._options import Options, for_stream, is_off
from isolate._process import server
from isolate._state.targets import target_for
from isolate._supervise.run_log import run_log
from isolate._supervise.subsets import unwrap

#: These options say how to report or retry a failure. Any other asks for a sandbox.
_NO_POLICY = ("retries", "max_failures", "describe", "report_dir")
#: By id(), the loaders whose dataset has been replaced with a sandboxed one.
_with_proxy: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def iterator_for(loader: Any, stock: Callable[[], Any]) -> Any:
    """In the place of torch's `_get_iterator()`, which is `stock`."""
    if not _is_wanted(loader):
        return stock()
    state = state_of(loader)
    state.has_asked_torch = True
    _restore_dataset(loader)
    options, is_stock = _options_for(loader), options_carried_by(loader) is None
    starts_anew = options.start == "auto" and _wants_new_interpreters(loader, is_stock)
    on_engine = dataclasses.replace(options, start="fresh") if starts_anew else options
    if not is_stock:
        # Inside a sandbox, a stream runs inline, as a decorated one does.
        is_inline = _torch_internals.is_iterable(loader) and not loader.num_workers and is_covered(options)
        return stock() if is_inline else engine.make_iterator(loader, on_engine, is_stock)
    if state.needs_trainer or _stays_in_trainer(loader, options):
        return stock()
    if starts_anew and state.can_transfer is None:
        state.can_transfer = engine.can_transfer(loader)
    if not _worker_class(loader).__module__.startswith("multiprocessing.") or _torch_internals.has_replaced_loading():
        reason = "has other workers than torch's own"
    elif starts_anew and not state.can_transfer:
        reason = "holds what only multiprocessing can send to a new interpreter, such as a Queue"
    else:
        return engine.make_iterator(loader, on_engine, is_stock)
    say_once("dataset only", name_of(loader), f"{reason}, so only its dataset is sandboxed.")
    _sandbox_dataset(loader, options)
    return after_own_iterator(loader, stock())


def before_own_iterator(loader: Any) -> None:
    """A subclass's own `__iter__` or `_get_iterator` is about to run. If that asks torch after all, this is undone."""
    if not _is_wanted(loader) or state_of(loader).has_asked_torch:
        return
    _restore_dataset(loader)
    if not methods_to_sandbox(type(unwrap(vars(loader).get("dataset")))):
        reason = "it has its own iterator, and no dataset to sandbox. Any of torch's loaders inside it are protected."
        say_unprotected(name_of(loader), reason)
        return
    options = _options_for(loader)
    if options_carried_by(loader) or not _stays_in_trainer(loader, options):
        _sandbox_dataset(loader, options)


def after_own_iterator(loader: Any, iterator: Any) -> Any:
    """One of torch's kind has taken the dataset that it needs. Any other may read the loader's at any time."""
    if isinstance(iterator, _torch_internals.iterator_classes()[0]):
        _restore_dataset(loader)
    return iterator


def name_if_unprotected(loader: Any, iterator: Any) -> None:
    """For an iterator that begins a pass, as those with workers do."""
    if isinstance(iterator, LoaderIterator) or not _is_wanted(loader):
        return
    dataset = _torch_internals.dataset_of(iterator)
    if is_in_memory(dataset) and not _torch_internals.is_torchs(getattr(loader, "collate_fn", None)):
        say_unprotected(name_of(loader), "its work is in collate_fn, which runs in workers that are not isolate's.")
    elif not (is_sandboxed(dataset) or is_in_memory(dataset)):
        reason = "it has started torch's workers itself, or has persistent workers from before isolate.install()."
        say_unprotected(name_of(loader), f"{reason} isolate.sandboxed(dataset) protects the samples under any loader.")


def restore_datasets() -> None:
    for loader in list(_with_proxy.values()):
        _restore_dataset(loader)


def _is_wanted(loader: Any) -> bool:
    is_outermost = not (server.current or _torch_internals.worker_info())
    return not is_off() and bool(options_carried_by(loader) or (is_outermost and installed_options() is not None))


def _options_for(loader: Any) -> Options:
    """What the program has set for this loader or dataset comes first, and then what install() was given."""
    dataset = loader.dataset
    own = options_carried_by(loader) or decorator_options(dataset) or Options()
    unset = {name: value for name, value in (installed_options() or {}).items() if _is_default(own, name)}
    options = dataclasses.replace(own, **unset)
    if isinstance(dataset, data.IterableDataset):  # It has no index by which to pass a sample over.
        return for_stream(options)
    if unset.get("avoid") and not _takes_list(loader, options):
        return dataclasses.replace(options, avoid=None)
    return options


def _is_default(options: Options, name: str) -> bool:
    return bool(getattr(options, name) == getattr(Options, name))


def _takes_list(loader: Any, options: Options) -> bool:
    """install() has one `avoid=` list, and a program has several datasets."""
    assert options.avoid
    try:
        avoid_layers(loader.dataset, dataclasses.replace(options, remember=None))
    except ValueError as refusal:
        reason = str(refusal).removesuffix(" Scan this dataset.")
        say_once("avoid", name_of(loader), f"does not take avoid=, since {reason}")
        return False
    name, topic = target_for(unwrap(loader.dataset)).give_name(), ("avoided in", id(options.avoid))
    if options.avoid.is_plain and run_log().learn(*topic, name) and len(run_log().values_of(*topic)) > 1:
        message = "passes over the indices in avoid=, as another loader has. A list from `scan` applies to one dataset."
        say_once("avoid", name_of(loader), message)
    return True


def _worker_class(loader: Any) -> type:
    context = getattr(loader, "multiprocessing_context", None)
    return getattr(context, "Process", multiprocessing.Process)


def _wants_new_interpreters(loader: Any, is_stock: bool) -> bool:
    if not loader.num_workers or loader.multiprocessing_context:
        return bool(loader.num_workers and loader.multiprocessing_context.get_start_method() != "fork")
    chosen, default = multiprocessing.get_start_method(allow_none=True), multiprocessing.get_all_start_methods()[0]
    return is_stock and chosen not in (None, "fork", default)


def _stays_in_trainer(loader: Any, options: Options) -> bool:
    """A loader without worker processes does, unless an option asks for more."""
    workers = getattr(loader, "num_workers", 0)
    if workers and issubclass(_worker_class(loader), multiprocessing.process.BaseProcess):
        return False
    if not all(_is_default(options, one.name) for one in dataclasses.fields(options) if one.name not in _NO_POLICY):
        return False
    if not is_sandboxed(loader.dataset):
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        way = "sample_timeout= (--timeout)" if is_iterable else "on_crash= (--on-crash)"
        reason = "its workers are threads" if workers else "it has no workers"
        say_unprotected(name_of(loader), f"{reason}, so it loads in this process. {way} moves it into a sandbox.")
    return True


def _sandbox_dataset(loader: Any, options: Options) -> None:
    dataset = loader.dataset
    if is_in_memory(dataset) or (is_sandboxed(dataset) and options == decorator_options(dataset)):
        return
    if options.on_crash == "drop":
        options = dataclasses.replace(options, on_crash="replace")
        say_once("drop", name_of(loader), "cannot drop a bad sample, and replaces it, unless it uses torch's iterator.")
    if options.avoid and options.avoid.is_plain and avoid_layers(dataset, options) != [0]:
        options = dataclasses.replace(options, avoid=None)
        say_once("avoid", name_of(loader), "applies avoid= to a part of its dataset only if it uses torch's iterator.")
    state = state_of(loader)
    if not (state.proxy and state.proxy[0] is dataset and state.proxy[1]._isolate_options == options):
        state.proxy = dataset, proxy_for(unwrap(dataset), options)
    _replace(loader, *state.proxy)
    _with_proxy[id(loader)] = loader


def _restore_dataset(loader: Any) -> None:
    if _with_proxy.pop(id(loader), None) is not None and (pair := state_of(loader).proxy):
        _replace(loader, *reversed(pair))


def _replace(loader: Any, old: Any, new: Any) -> None:
    vars(loader).update({name: new for name, value in vars(loader).items() if value is old})
