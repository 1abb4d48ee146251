"""isolate's uses of torch's private API, beside its subclasses of the iterators. Importing this imports no torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType, FunctionType
from typing import Any

_DEVICES = ("cpu", "cuda")
_inference = contextlib.ExitStack()


def loaded() -> Any:
    """torch, if this process has imported it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "default_generator") and hasattr(torch, "inference_mode") else None


def generator_memory(generator: Any) -> tuple[int, int]:
    """The address and size of a CPU generator's C++ object, after its table of methods and its reference counts."""
    from isolate._native import lib  # All else here works without the helper.

    return generator._cdata + 16, lib.isolate_allocated_size(generator._cdata) - 16


def mode_reader() -> Callable[[], Any]:
    torch = loaded()
    grad, inference, dtype = torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype
    any_autocast = torch._C._is_any_autocast_enabled

    def autocast() -> Any:
        return [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES]

    return lambda: (grad(), inference(), dtype(), any_autocast() and autocast())


def set_modes(modes: Any) -> None:
    torch = loaded()
    grad, inference, dtype, autocast = modes
    _inference.close()
    if torch.is_inference_mode_enabled() != inference:
        _inference.enter_context(torch.inference_mode(inference))
    torch.set_grad_enabled(grad)
    torch.set_default_dtype(dtype)
    torch.set_autocast_cache_enabled(False)  # Only leaving an autocast block empties it, and none is ever left here.
    for at, device in enumerate(_DEVICES):
        torch.set_autocast_enabled(device, bool(autocast) and autocast[at][0])
        if autocast:
            torch.set_autocast_dtype(device, autocast[at][1])


def version_of(tensor: Any) -> int | None:
    """Counts the writes to a tensor."""
    return None if tensor.is_inference() else int(tensor._version)


def has_own_memory(tensor: Any) -> bool:
    """Whether only this tensor leads to its memory. torch cannot tell that of memory that NumPy or a file lends it."""
    if not hasattr(loaded()._C, "_storage_Use_Count"):  # Older versions have it only in their builds for CUDA.
        return False
    storage = tensor.untyped_storage()
    is_torchs = storage.resizable() and not storage.is_shared()
    return bool(is_torchs and tensor._base is None and _references_to(tensor, storage) == _references_to_new_tensor())


def _references_to(tensor: Any, storage: Any) -> tuple[int, ...]:
    return tensor._use_count(), loaded()._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _references_to_new_tensor() -> tuple[int, ...]:
    tensor = loaded().empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return _references_to(tensor, storage)


def worker_info() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data and hasattr(data, "get_worker_info") else None


def set_worker_info(number: int, count: int, seed: int, dataset: Any) -> None:
    from torch.utils.data._utils import worker

    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def take_place_in_world(size: int, rank: int) -> None:
    """In a fresh interpreter, where a dataset that shards by rank would take itself for the only one.

    The group has no backend, so it tells the rank and the size, and a collective raises.
    """
    if size > 1:
        distributed = importlib.import_module("torch.distributed")
        distributed.distributed_c10d._update_default_pg(distributed.ProcessGroup(rank, size))


def world() -> tuple[int, int]:
    """The number of ranks, and this one."""
    distributed = loaded().distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size(), distributed.get_rank()
    return 1, 0


def default_store() -> Any:
    """The key-value store that the ranks share."""
    return loaded().distributed.distributed_c10d._get_default_store()


def manual_seed(seed: int) -> None:
    """torch formats the whole stack for each kind of device whose seeding it defers: a third of a worker's start."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        loaded().manual_seed(seed)
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def numpy_seed(base_seed: int, worker: int) -> Any:
    """What the stock loader seeds NumPy with in a worker."""
    from torch.utils.data._utils.worker import _generate_state

    return _generate_state(base_seed, worker)  # type: ignore[no-untyped-call]


def collate_table() -> dict[Any, Any]:
    from torch.utils.data._utils.collate import default_collate_fn_map

    return default_collate_fn_map


def can_pin() -> bool:
    torch = loaded()
    return bool(getattr(torch, "accelerator", torch.cuda).is_available() and not torch.backends.mps.is_available())


def pinned(batch: Any, device: str | None = None) -> Any:
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch, device)  # type: ignore[no-untyped-call]


def pinning_thread_setup(device: str | None) -> Callable[[], None]:
    """What another thread must call to pin as torch's does, for the device that is current in this thread."""
    torch = loaded()
    accelerator: Any = getattr(torch, "accelerator", None)
    kind = device and torch.device(device).type
    has_one = hasattr(accelerator, "set_device_index") and accelerator.is_available()
    if has_one and kind in (None, accelerator.current_accelerator().type):
        index, select = accelerator.current_device_index(), accelerator.set_device_index
    else:  # Older versions have no accelerator, or let pin_memory_device name another kind of device.
        module = getattr(torch, kind or "cuda")
        index, select = module.current_device(), module.set_device

    def set_up() -> None:
        torch.set_num_threads(1)  # for this thread, or a copy would take every core
        getattr(torch.multiprocessing, "_set_thread_name", bool)("pt_data_pin")
        select(index)

    return set_up


def iterator_classes() -> tuple[Any, Any, Any]:
    """The base of a DataLoader's iterators, the one without workers, and the one with them."""
    from torch.utils.data import dataloader

    return (
        dataloader._BaseDataLoaderIter,
        dataloader._SingleProcessDataLoaderIter,
        dataloader._MultiProcessingDataLoaderIter,
    )


def is_profiling() -> bool:
    return bool(sys.modules["torch.autograd.profiler"]._is_profiler_enabled)


def is_torchs(function: Any) -> bool:
    """By its code, since a wrapper copies the names."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.")


def has_replaced_loading() -> bool:
    """Whether the program has put its own code in the place of a part of torch's loader that the engine leaves out."""
    from torch.utils.data import _DatasetKind
    from torch.utils.data._utils import fetch, worker

    _, single, multi = iterator_classes()
    fetchers = fetch._MapDatasetFetcher.fetch, fetch._IterableDatasetFetcher.fetch, _DatasetKind.create_fetcher
    methods = [one for kind in (single, multi) for one in vars(kind).values() if type(one) is FunctionType]
    return not all(map(is_torchs, [*fetchers, *methods, single.__init__, multi.__init__, worker._worker_loop]))


def is_iterable(loader: Any) -> bool:
    from torch.utils.data import _DatasetKind

    return bool(loader._dataset_kind == _DatasetKind.Iterable)


def is_batched(loader: Any) -> bool:
    return bool(loader._auto_collation)


def index_sampler(loader: Any) -> Any:
    """Its batch sampler, or without batches its sampler."""
    return loader._index_sampler


def population_of(sampler: Any, is_batched: bool = True) -> Sequence[Any] | None:
    """All that one of torch's own samplers may draw. Without batches, a BatchSampler's list is itself an index."""
    data = sys.modules["torch.utils.data"]
    if is_batched and type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices  # type: ignore[no-any-return]
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    return range(len(sampler.dataset)) if type(sampler) is data.DistributedSampler else None


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def fetcher_for(iterator: Any) -> Any:
    """What loads an iterator's batches in this process."""
    from torch.utils.data import _DatasetKind

    settings = iterator._auto_collation, iterator._collate_fn, iterator._drop_last
    return _DatasetKind.create_fetcher(iterator._dataset_kind, iterator._dataset, *settings)  # type: ignore[no-untyped-call]


def name_as_worker() -> None:
    """What `top` and `ps` show."""
    getattr(loaded().multiprocessing, "_set_thread_name", bool)("pt_data_worker")


def sampler_being_served(frame: FrameType, dataset: Any) -> Any:
    """If the frame is of the stock iterator over that dataset, its batch sampler. A forked worker has the frame too."""
    is_torchs_frame = frame.f_globals.get("__name__") == "torch.utils.data.dataloader"
    iterator = frame.f_locals.get("self") if is_torchs_frame else None
    return getattr(iterator, "_index_sampler", None) if dataset_of(iterator) is dataset else None


def fetch_loop() -> tuple[Any, list[Any]] | None:
    """The method that loads a batch, and those through which Subset and ConcatDataset pass its indices on.

    None if the program has replaced any of them.
    """
    data, fetch = sys.modules["torch.utils.data"], sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher.fetch
    methods = [data.Subset.__getitem__, data.Subset.__getitems__, data.ConcatDataset.__getitem__]
    return (fetch, methods) if all(map(is_torchs, [fetch, *methods])) else None


def batch_being_fetched(frame: FrameType) -> tuple[Any, Any] | None:
    """If the frame is the stock loader's, the dataset and the batch of indices that it is loading.

    A batch that a look would use up is given as empty.
    """
    if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
        variables = frame.f_locals
        fetcher, indices = variables.get("self"), variables.get("possibly_batched_index")
        if fetcher and fetcher.auto_collation and indices is not None:
            return fetcher.dataset, indices if hasattr(indices, "__len__") and not hasattr(indices, "__next__") else []
    return None
