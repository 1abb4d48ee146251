"""The function that calls.py times. In a module of its own, every pool sends it by name."""

from functools import cache

import numpy as np


@cache
def array_of(size):
    return np.ones(size, np.uint8)


def answer(size):
    return array_of(size) if size else None
