"""Makes other people's text safe to put in a log or on a command line."""

from __future__ import annotations

import os
import re
import signal

from isolate._standard import shlex

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_OUTPUT_LINES = 20
_OUTPUT_BYTES = 16384


def plain(text: str, limit: int = 300) -> str:
    """One printable line. Control characters are escaped, and the middle of a long text is cut out."""
    if len(text) > limit:
        text = f"{text[: limit * 2 // 3]} ... {text[-(limit // 3 - 5) :]}"
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def safe_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its __str__ failed>"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def quote_path(path: str) -> str:
    """One shell word, on one line, that no command takes for an option."""
    if path.startswith("-"):
        path = f"./{path}"
    if path.isprintable():
        return shlex.quote(path)
    raw = os.fsencode(path)
    return (
        "$'" + "".join(chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in raw) + "'"
    )


def unquote_path(word: str) -> str:
    """Undoes `quote_path`. Raises ValueError for anything that is not one word."""
    if word.startswith("$'"):
        escaped = word[2:-1].encode("ascii")
        return os.fsdecode(re.sub(rb"\\x([0-9a-f]{2})", lambda match: bytes([int(match[1], 16)]), escaped))
    (path,) = shlex.split(word)
    return path


def last_lines(output: bytes) -> tuple[str, ...]:
    """The last lines that a terminal would show: no colours, and only the final state of a progress bar."""
    text = _COLOUR.sub("", bytes(output[-_OUTPUT_BYTES:]).decode(errors="backslashreplace"))
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return tuple(line[:1000] for line in lines if line)[-_OUTPUT_LINES:]
