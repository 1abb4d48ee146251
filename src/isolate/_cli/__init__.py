"""The commands of `python -m isolate`."""


class CannotRun(Exception):
    """A command could not do its job. The message is printed without a traceback, and the exit status is 2."""


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a library's output cannot drive the terminal or forge a line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
