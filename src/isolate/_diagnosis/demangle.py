"""Makes C++ and Rust symbols readable, with the C++ runtime's own demangler.

This process calls the runtime only if it is loaded already, since loading it could pick an older copy than a later
import needs. Otherwise this file runs as a script in a short-lived process.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys

_RUNTIME = "libstdc++.so.6"
_NOISE = re.compile(r"\(anonymous namespace\)::|\[abi:\w+\]| \[clone [^\]]*\]|::h[0-9a-f]{16}$")
_TOKEN = re.compile(r"\boperator(?:\(\)|[<>=-]+| \w+)|.")


def demangle(symbols: list[str]) -> list[str]:
    """Qualified names, without arguments or return types. A symbol that cannot be read stays as it is."""
    mangled = [symbol for symbol in symbols if symbol.startswith("_Z") and symbol.isascii() and symbol.isprintable()]
    readable = {}
    if mangled:
        with contextlib.suppress(OSError, ImportError, ValueError):
            try:
                signatures = _signatures(mangled, os.RTLD_NOLOAD)
            except OSError:
                signatures = _signatures_from_child(mangled)
            readable = dict(zip(mangled, map(_bare_name, signatures), strict=True))
    return [readable.get(symbol, symbol) for symbol in symbols]


def _signatures(symbols: list[str], mode: int) -> list[str]:
    import ctypes

    function = ctypes.CDLL(_RUNTIME, mode)["__cxa_demangle"]
    function.restype, function.argtypes = ctypes.c_void_p, [ctypes.c_char_p, *[ctypes.c_void_p] * 3]
    free = ctypes.CDLL(None)["free"]
    free.restype, free.argtypes = None, [ctypes.c_void_p]
    signatures = []
    for symbol in symbols:
        text = function(symbol.encode(), None, None, None)
        signatures.append(ctypes.string_at(text).decode(errors="replace") if text else symbol)
        free(text)
    return signatures


def _signatures_from_child(symbols: list[str]) -> list[str]:
    import subprocess

    command = [sys.executable, "-I", "-S", __file__, *symbols]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5
        ).stdout.splitlines()
    except subprocess.SubprocessError:
        return symbols


def _bare_name(signature: str) -> str:
    depth, kept = 0, []
    for token in _TOKEN.findall(_NOISE.sub("", signature)):
        if token in ("<", "("):
            depth += 1
        elif token in (">", ")"):
            depth -= 1
        elif depth == 0:
            kept.append("\0" if token == " " else token)
    # What is left is "result name const", and a lambda's name may run on after its function's "const".
    words = re.sub(r"\0(?:const|volatile|&&?)(?![\w])", "", "".join(kept)).split("\0")
    return words[-1] or signature


if __name__ == "__main__":
    print("\n".join(_signatures(sys.argv[1:], os.RTLD_LOCAL)))
