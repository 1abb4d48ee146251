"""Fixes the random numbers of each sample, so that its value does not depend on who loads it, or when."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.util
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

# A dataset that calls one of these really does disturb its other threads, and the check must not hide that.
_NOT_REDIRECTED = {"seed", "setstate", "getstate", "set_state", "get_state"}
_TORCH_RANDOM_FUNCTIONS = {
    *("rand", "randn", "randint", "randperm", "multinomial", "bernoulli", "normal", "poisson"),
    *("rand_like", "randn_like", "randint_like", "uniform_", "normal_", "random_", "bernoulli_", "exponential_"),
}

_seed = 0
_thread_local = threading.local()


def seed_globals(seed: int) -> None:
    global _seed
    _seed = seed = seed % 2**32
    random.seed(seed)
    np.random.seed(seed)
    if generator := _torch_generator():
        generator.manual_seed(seed)
    if seed_opencv := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        seed_opencv(seed % 2**31)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


class SeedTorchOnImport(importlib.abc.MetaPathFinder):
    """Seeds torch when the user's code imports it. Importing torch any earlier would change which OpenMP is used."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or getattr(_thread_local, "finding", False):
            return None
        _thread_local.finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _thread_local.finding = False
        if spec:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                if module.__name__ == "torch":
                    module.default_generator.manual_seed(_seed)

            spec.loader.exec_module = execute_and_seed
        return spec


class Seeded:
    """The dataset, with the global generators seeded from the index before each sample."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        seed_globals(index)
        return self.dataset[index]


class ThreadSeeded(Seeded):
    """Gives each sample the same numbers as Seeded, from per-thread generators, which other threads cannot reseed.

    It redirects `random.x()`, `numpy.random.x()` and torch's usual functions. A dataset may draw in other ways too, so
    check_thread_seeding() tests this class on the dataset first.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        _redirect_functions()

    def __getitem__(self, index: int) -> Any:
        seed = index % 2**32
        _thread_local.generators = {"random": random.Random(seed), "numpy": np.random.RandomState(seed)}
        try:
            with _torch_mode()(seed) if _torch_generator() else contextlib.nullcontext():
                return self.dataset[index]
        finally:
            _thread_local.generators = None


@functools.cache
def _redirect_functions() -> None:
    for library, module, kind in (("random", random, random.Random), ("numpy", np.random, np.random.RandomState)):
        for name in set(module.__all__) - _NOT_REDIRECTED:
            if hasattr(kind, name):
                setattr(module, name, _redirected(library, name, getattr(module, name)))


def _redirected(library: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        generators = getattr(_thread_local, "generators", None)
        return (getattr(generators[library], name) if generators else function)(*args, **kwargs)

    return draw


@functools.cache
def _torch_mode() -> Any:
    torch = sys.modules["torch"]

    class OwnGenerator(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __init__(self, seed: int) -> None:
            super().__init__()
            self.generator = torch.Generator().manual_seed(seed)

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if getattr(function, "__name__", "") in _TORCH_RANDOM_FUNCTIONS and kwargs.get("generator") is None:
                kwargs = {**kwargs, "generator": self.generator}
            return function(*args, **kwargs)

    return OwnGenerator
