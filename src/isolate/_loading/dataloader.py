"""torch's DataLoader, with workers that are sandboxes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils import data

from isolate._loading import engine, protection
from isolate._loading.decorated import avoid_layers, decorator_options
from isolate._loading.rebuilt import unnoted_by_lightning, with_options, without_options
from isolate._loading.resume import lightning
from isolate._loading.resume.checkpoints import for_pickle
from isolate._loading.resume.for_dataloader import DataLoaderCheckpoints
from isolate._options import LOADER_OPTIONS, check_for_stream, read_options

T_co = TypeVar("T_co", covariant=True)

#: An option that is left at this takes its value from the dataset's decorator, or else has its usual default.
_INHERITED: Any = ...


class DataLoader(data.DataLoader[T_co]):
    """Takes all the arguments of torch's DataLoader and gives the same batches, but outlives its workers.

    The further options are those of `isolate.sandboxed`. `timeout` keeps torch's meaning, and `sample_timeout` is the
    time for one sample. `on_crash` may also be "drop".
    """

    # Lightning rebuilds a loader from the names in this signature, by position too, so they are spelled out.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        on_crash: Any = _INHERITED,
        sample_timeout: float | None = _INHERITED,
        retries: int = _INHERITED,
        max_failures: float | None = _INHERITED,
        describe: Callable[[Any, Any], object] | None = _INHERITED,
        start: str = _INHERITED,
        setup: Callable[..., object] | None = _INHERITED,
        env: dict[str, str | None] | None = _INHERITED,
        python: str | os.PathLike[str] | None = _INHERITED,
        max_memory: int | str | None = _INHERITED,
        max_calls: int | None = _INHERITED,
        report_dir: str | os.PathLike[str] | None = _INHERITED,
        avoid: str | os.PathLike[str] | Iterable[Any] | None = _INHERITED,
        catch: type[Exception] | tuple[type[Exception], ...] = _INHERITED,
        remember: str | os.PathLike[str] | None = _INHERITED,
        **kwargs: Any,
    ) -> None:
        avoid = list(avoid) if isinstance(avoid, Iterator) else avoid  # A rebuilt loader reads it again.
        given = {name: value for name, value in locals().items() if name in LOADER_OPTIONS}
        sampling = (batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last)
        timeout = without_options(timeout)
        with unnoted_by_lightning(self):
            super().__init__(dataset, *sampling, timeout, worker_init_fn, multiprocessing_context, generator, **kwargs)
        own = {name: value for name, value in given.items() if value is not _INHERITED}
        options = read_options(own, decorator_options(dataset), may_drop=True, names=LOADER_OPTIONS)
        for name, value in given.items():  # `env` and `avoid` are read into another form than they are given in.
            vars(self)[name] = value if name in ("env", "avoid") else getattr(options, LOADER_OPTIONS[name])
        if isinstance(dataset, data.IterableDataset):
            check_for_stream(options, "an IterableDataset")
        avoid_layers(self.dataset, options)  # It refuses the list of another dataset.
        engine.declare(self.dataset)
        self._isolate_options = options
        self.timeout = timeout
        DataLoaderCheckpoints.of(self)  # It notes the dataset and the sampler as they are built.

    def __setattr__(self, name: str, value: Any) -> None:
        if options := vars(self).get("_isolate_options"):
            if name in LOADER_OPTIONS:
                raise ValueError(f"{name} cannot be set once the loader is built. Pass {name}= to a new one.")
            value = with_options(value, options) if name == "timeout" else value
        super().__setattr__(name, value)

    def __iter__(self) -> Any:
        return DataLoaderCheckpoints.of(self).iterator_of(self, super().__iter__)

    def __len__(self) -> int:
        lightning.fill_in_missing_states()
        return super().__len__()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, as plain values."""
        return DataLoaderCheckpoints.of(self).state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next pass go on from there. Raises ValueError for the state of a loader that was built otherwise."""
        DataLoaderCheckpoints.of(self).load_state_dict(self, state)

    def stats(self) -> dict[str, float]:
        """Counts since the loader was built: samples, batches, bad_samples, restarts and wait_seconds."""
        return DataLoaderCheckpoints.of(self).counts()

    def _get_iterator(self) -> Any:
        return protection.iterator_for(self, super()._get_iterator)

    def __getstate__(self) -> dict[str, Any]:
        return {**for_pickle(self), "_iterator": None, "timeout": without_options(self.timeout)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, timeout=with_options(state["timeout"], state["_isolate_options"]))
