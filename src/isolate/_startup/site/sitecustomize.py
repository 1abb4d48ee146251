"""`python -m isolate run` puts this folder on PYTHONPATH, so every Python that the job starts runs this file first.

That may be any Python, so the syntax here suits old versions too.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


def _load(name, *path):
    # type: (str, str) -> object
    """Imports a file of this copy of isolate, which sys.path may not lead to."""
    import importlib.util

    spec = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, *path))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _warn():
    # type: () -> None
    if sys.stderr:
        sys.stderr.write(
            "isolate: " + sys.executable + " is not the Python that `isolate run` was started with, so its loaders "
            "are not protected. Install isolate-native there, and use its `-m isolate run`.\n"
        )


def _start():
    # type: () -> None
    wanted = os.environ.get("ISOLATE_RUN", "").rpartition("\n")[0]
    words = getattr(sys, "orig_argv", [])  # empty before Python 3.10, and in a program that embeds Python
    if not wanted or (words and words[-1].endswith("/isolate/_process/boot.py")):  # A fresh sandbox sets itself up.
        return
    if words and wanted == sys.version + os.path.realpath(sys.prefix):
        if "isolate" not in sys.modules:
            _load("isolate", "__init__.py")
        from isolate._startup import hook

        hook.start()
    elif os.environ.get("ISOLATE") != "off" and sys.hexversion >= 0x03070000:  # _imports.py needs 3.7.
        _load("_isolate_imports", "_imports.py").when_imported("torch", _warn)  # type: ignore[attr-defined]


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
sys.path_importer_cache.pop(_FOLDER, None)
try:
    _start()
except Exception as _error:
    sys.stderr.write("isolate: the start-up hook has failed, so protection may be missing: " + repr(_error) + "\n")
# The sitecustomize that this one hides takes its place. If there is none, site.py expects the ImportError.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
