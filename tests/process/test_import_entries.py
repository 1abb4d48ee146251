"""One library's calls of a function are redirected, however the library was linked."""

import pytest
from c_libraries import build_library
from sandbox_support import run

SOURCE = """
#include <unistd.h>
static int calls;
int ask(void) { return ++calls ? getppid() : 0; }
"""


@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-Wl,-z,now,-z,norelro", "-fno-plt"])
def test_a_call_is_redirected_and_the_pages_keep_their_protection(tmp_path, flags):
    code = """
        import ctypes
        from isolate._native import _ffi, lib
        from sandbox_support import mappings

        def protections():
            return [row[:3] for row in mappings() if row[4] == sys.argv[1]]

        library, before = ctypes.CDLL(sys.argv[1]), protections()
        assert library.ask() == os.getppid() and before
        link_map = _ffi.cast("void *", library._handle)
        assert not lib.isolate_import_entry(link_map, b"getuid")
        getpid = _ffi.cast("void *", ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value)
        assert lib.isolate_redirect_import(lib.isolate_import_entry(link_map, b"getppid"), getpid) == 0
        print(library.ask() == os.getpid() != os.getppid(), protections() == before)
    """
    assert run(tmp_path, code, build_library(tmp_path, "asks", SOURCE, flags))[0] == "True True\n"
