"""The first code of a fresh sandbox, run by path. It may be another environment's interpreter, of any version."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import sys


class FolderFinder:
    """Finds packages in the caller's environment."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name in self.folders:
            return importlib.machinery.PathFinder.find_spec(name, [self.folders[name]])
        return None


def main() -> None:
    facts = json.loads(sys.argv[1])
    version = ".".join(map(str, sys.version_info[:2])) + sys.abiflags
    if version != facts["version"]:
        sys.exit("it is Python " + version + ", and needs to be " + facts["version"] + " as the caller is")
    if importlib.util.find_spec("numpy") is None:
        sys.exit("it has no numpy. Install numpy there")
    # isolate is always the caller's, so that both ends speak one protocol.
    # Its small dependencies are the caller's only if this environment lacks them.
    sys.meta_path.insert(0, FolderFinder({"isolate": facts["folders"].pop("isolate")}))
    sys.meta_path.append(FolderFinder(facts["folders"]))
    from isolate._process.spawn import serve_fresh

    serve_fresh(facts["plan"])


if __name__ == "__main__":
    main()
