"""Describes the C helper to cffi. Each header holds only what cffi can parse: declarations and integer macros."""

from pathlib import Path

from cffi import FFI

HEADERS = sorted(Path("native").glob("*.h"))
SOURCES = sorted(Path("native").glob("*.c"))
# cffi may define this twice: as 1 on the command line, and for free-threaded Python as empty in the source too.
NO_LIMITED_API = ["-U_CFFI_NO_LIMITED_API", "-D_CFFI_NO_LIMITED_API="]

builder = FFI()
for header in HEADERS:
    builder.cdef(header.read_text())
builder.set_source(
    "isolate._helper",
    "#include <stddef.h>\n#include <stdint.h>\n" + "".join(f'#include "{header.name}"\n' for header in HEADERS),
    sources=[str(source) for source in SOURCES],
    depends=[str(header) for header in HEADERS],
    include_dirs=["native"],
    libraries=["dl", "pthread"],
    # Built for one version of Python, as isolate._speedups has to be, so that the two files have the same suffix.
    py_limited_api=False,
    define_macros=[("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", *NO_LIMITED_API],
)
