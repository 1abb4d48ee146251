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

# A dataset that calls one of these really does disturb its other threads.
_GLOBAL_ONLY = {"seed", "setstate", "getstate", "set_state", "get_state"}
_TORCH_DRAWS = {
    *("rand", "randn", "randint", "randperm", "multinomial", "bernoulli", "normal", "poisson"),
    *("rand_like", "randn_like", "randint_like", "uniform_", "normal_", "random_", "bernoulli_", "exponential_"),
}

_seed = 0
_own = threading.local()


def seed_globals(seed: int) -> None:
    global _seed
    _seed = seed = seed % 2**32
    random.seed(seed)
    np.random.seed(seed)
    if generator := _torch_generator():
        generator.manual_seed(seed)
    if seed_opencv := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        seed_opencv(seed % 2**31)


def global_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    generator = _torch_generator()
    torch_state = generator.get_state().numpy().tobytes() if generator else None
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


class SeedTorchOnImport(importlib.abc.MetaPathFinder):
    """For a factory that imports torch itself. Importing it beforehand would change which OpenMP gets used."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or getattr(_own, "finding", False):
            return None
        _own.finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _own.finding = False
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
    """The same numbers from generators of the calling thread's own, since threads would reseed each other's.

    It redirects `random.x()`, `numpy.random.x()` and torch's usual functions. Whether that reaches every draw of a
    dataset has to be tried.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        _redirect_functions()

    def __getitem__(self, index: int) -> Any:
        seed = index % 2**32
        _own.generators = {"random": random.Random(seed), "numpy": np.random.RandomState(seed)}
        try:
            with _torch_mode()(seed) if _torch_generator() else contextlib.nullcontext():
                return self.dataset[index]
        finally:
            _own.generators = None


@functools.cache
def _redirect_functions() -> None:
    for family, module, kind in (("random", random, random.Random), ("numpy", np.random, np.random.RandomState)):
        for name in set(module.__all__) - _GLOBAL_ONLY:
            if hasattr(kind, name):
                setattr(module, name, _redirected(family, name, getattr(module, name)))


def _redirected(family: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        generators = getattr(_own, "generators", None)
        return (getattr(generators[family], name) if generators else function)(*args, **kwargs)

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
            if getattr(function, "__name__", "") in _TORCH_DRAWS and kwargs.get("generator") is None:
                kwargs = {**kwargs, "generator": self.generator}
            return function(*args, **kwargs)

    return OwnGenerator
