"""Loads the sample of a report again, and narrows late damage down to the sample that did it."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
