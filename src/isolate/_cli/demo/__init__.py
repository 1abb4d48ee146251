"""Shows real faults, each without isolate and then with it."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
