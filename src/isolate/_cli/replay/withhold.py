"""Keeps the code that `replay` runs again from changing the files of the run that failed.

The script should still reach its dataset, so a write goes to a scratch copy and a removal is skipped. An audit hook can
only refuse, so that is done by replacing functions, and the hook refuses what reaches a file by another way.

A file is protected unless this replay has created it or its folder. Time stamps would not do: chmod changes them, and a
file server has its own clock. What is known is kept in the scratch folder, which all the script's processes share.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable
from typing import Any

from isolate._imports import when_imported

from .. import printable

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MODE_FLAGS = {"w": os.O_TRUNC, "x": os.O_EXCL, "a": os.O_APPEND, "+": os.O_RDWR}
_MAX_COPY = 256 << 20
_MAX_TOLD = 20


class _Replacement:
    """Like a built-in function, and unlike one of Python, it does not become a method as the attribute of a class."""

    def __init__(self, owner: Any, name: str, instead: Callable[..., Any]) -> None:
        self._call = functools.partial(instead, getattr(owner, name))
        functools.update_wrapper(self, getattr(owner, name))
        self.__module__, self._name = owner.__name__, name
        setattr(owner, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


class FileGuard:
    def __init__(self, scratch: str) -> None:
        self._scratch = os.path.realpath(scratch)
        self._told: set[str] = set()

    def install(self) -> None:
        for owner in (builtins, io):
            _Replacement(owner, "open", self._open)
        _Replacement(os, "open", self._os_open)
        _Replacement(os, "truncate", self._truncate)
        _Replacement(os, "mkdir", self._mkdir)
        _Replacement(os, "symlink", self._symlink)
        for name in ("remove", "unlink", "rmdir"):
            _Replacement(os, name, self._remove)
        for name in ("rename", "replace"):
            _Replacement(os, name, self._rename)
        when_imported("torch", self._watch_torch)
        sys.addaudithook(self._audit)

    def _watch_torch(self) -> None:
        """torch.save opens its file in C++."""
        for name in ("torch", "torch.serialization"):
            _Replacement(sys.modules[name], "save", self._save)

    def _save(self, save: Any, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_if_new(_resolve(f))
        return save(obj, self._divert(f, os.O_TRUNC), *args, **kwargs)

    def _open(self, open_: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        flags = sum(flag for letter, flag in _MODE_FLAGS.items() if letter in str(mode))
        if flags and not flags & os.O_RDWR:
            flags |= os.O_WRONLY
        return open_(self._divert(file, flags), mode, *args, **kwargs)

    def _os_open(self, open_: Any, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return open_(self._divert(path, flags, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _truncate(self, truncate: Any, /, path: Any, length: int) -> Any:
        return truncate(self._divert(path, os.O_RDWR if length else os.O_RDWR | os.O_TRUNC), length)

    def _mkdir(self, mkdir: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._has("gone", _resolve(path, kwargs.get("dir_fd"), follow=False)):
            mkdir(path, *args, **kwargs)

    def _symlink(self, symlink: Any, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not self._has("gone", _resolve(dst, kwargs.get("dir_fd"), follow=False)):
            symlink(src, dst, *args, **kwargs)

    def _remove(self, remove: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        if self._is_protected(real := _resolve(path, dir_fd, follow=False)):
            self._keep(real, "removed")
        else:
            remove(path, dir_fd=dir_fd)

    def _rename(self, rename: Any, /, src: Any, dst: Any, **folders: int | None) -> None:
        source = _resolve(src, folders.get("src_dir_fd"), follow=False)
        target = _resolve(dst, folders.get("dst_dir_fd"), follow=False)
        if self._is_protected(source):
            self._keep(source, "moved")
        elif self._is_protected(target) and os.path.lexists(source):
            self._tell(f"{target} is not replaced")
            if stat.S_ISREG(os.lstat(source).st_mode):
                shutil.move(source, self._entry("copy", target))
        else:
            rename(src, dst, **folders)

    def _keep(self, path: str, verb: str) -> None:
        """The script takes the path for gone, and may make it again."""
        self._note("gone", path)
        self._tell(f"{path} is not {verb}")

    def _divert(self, file: Any, flags: int, dir_fd: int | None = None) -> Any:
        """What to open in place of the file. The script reads back what it has written."""
        path = _resolve(file, dir_fd)
        copy = self._entry("copy", path)
        if flags & os.O_EXCL:
            return copy if self._has("gone", path) and not os.path.exists(copy) else file
        if os.path.exists(copy):
            return copy
        if not (flags & _WRITES and self._has_protected_contents(path)):
            return file
        if not (flags & os.O_TRUNC or self._has("gone", path)):
            if os.path.getsize(path) > _MAX_COPY:
                return file  # The audit hook allows it only to append.
            shutil.copyfile(path, partial := f"{copy}.{os.urandom(4).hex()}")
            os.replace(partial, copy)
        else:
            self._note("copy", path)
        self._tell(f"{path} is not changed: the script writes to a scratch copy")
        return copy

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITES:
            path, flags = _resolve(arguments[0]), arguments[2]
            self._note_if_new(path)
            is_harmless = flags & os.O_EXCL or (flags & os.O_APPEND and not flags & os.O_TRUNC)
            if not is_harmless and self._has_protected_contents(path):
                self._refuse(path)
        elif event == "os.truncate" and self._has_protected_contents(path := _resolve(arguments[0])):
            self._refuse(path)
        elif event in ("os.mkdir", "os.symlink"):
            self._note_if_new(_resolve(arguments[event == "os.symlink"], arguments[2], follow=False))
        elif event in ("os.remove", "os.rename"):
            count = len(arguments) // 2  # The paths, and then the descriptor of each one's folder.
            for name, dir_fd in zip(arguments[:count], arguments[count:], strict=True):
                if self._is_protected(path := _resolve(name, dir_fd, follow=False)):
                    self._refuse(path)
            self._note_if_new(path)

    def _refuse(self, path: str) -> None:
        self._tell(f"{path} is not changed: the script gets a PermissionError")
        raise PermissionError(f"`replay` does not let the script change {path}. Name a factory instead.")

    def _has_protected_contents(self, path: str) -> bool:
        """An empty file has nothing to lose, and may be a lock, which a copy would not be."""
        if not (os.path.isfile(path) and os.path.getsize(path)):
            return False
        return self._is_protected(path) or os.stat(path).st_nlink > 1  # Its other name may be an old one.

    def _is_protected(self, path: str) -> bool:
        if not (os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)) or self._is_exempt(path):
            return False
        while path != os.sep:
            if self._has("new", path):
                return False
            path = os.path.dirname(path)
        return True

    def _is_exempt(self, path: str) -> bool:
        return not path or f"{path}/".startswith(f"{self._scratch}/") or "/__pycache__/" in path

    def _note_if_new(self, path: str) -> None:
        if not self._is_exempt(path) and not os.path.lexists(path):
            self._note("new", path)

    def _entry(self, kind: str, path: str) -> str:
        return os.path.join(self._scratch, f"{kind}-{hashlib.sha256(os.fsencode(path)).hexdigest()}")

    def _has(self, kind: str, path: str) -> bool:
        return os.path.exists(self._entry(kind, path))

    def _note(self, kind: str, path: str) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(self._entry(kind, path), os.O_CREAT | os.O_WRONLY, 0o600))

    def _tell(self, text: str) -> None:
        if text not in self._told and len(self._told) <= _MAX_TOLD:
            self._told.add(text)
            line = text if len(self._told) <= _MAX_TOLD else "further changes, which are not listed"
            with contextlib.suppress(OSError):  # sys.stderr may be the script's log by now.
                os.write(2, os.fsencode(f"Withheld: {printable(line)}.\n"))


def _resolve(file: Any, dir_fd: int | None = None, follow: bool = True) -> str:
    """The absolute path, without links in its folders. Empty for what is no path, such as a descriptor."""
    try:
        path = os.path.join("" if dir_fd is None or dir_fd < 0 else f"/proc/self/fd/{dir_fd}", os.fsdecode(file))
        folder, name = os.path.split(path)
        if follow or name in ("", ".", ".."):
            return os.path.realpath(path)
        return os.path.join(os.path.realpath(folder), name)
    except (TypeError, ValueError, OSError):
        return ""
