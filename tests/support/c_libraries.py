"""Builds small C libraries for a test."""

import subprocess


def build_library(folder, name, source, *flags):
    """Returns the path, as a string."""
    path = folder / f"lib{name}.so"
    command = ["cc", "-shared", "-fPIC", "-pthread", "-x", "c", "-", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)
