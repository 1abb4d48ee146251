import sys

from setuptools import setup

if sys.platform == "linux":
    setup(cffi_modules=["native/build.py:builder"])
else:
    # The helper is Linux-only. Elsewhere the locks work without it, and the sandbox says what it needs.
    setup()
