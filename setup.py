import sys
from glob import glob

from setuptools import Extension, setup

if sys.platform == "linux":
    speedups = Extension(
        "isolate._speedups",
        sources=sorted(glob("native/*/*.c")),
        depends=sorted(glob("native/*/*.h")),
        extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-fno-plt"],
    )
    setup(cffi_modules=["native/build.py:builder"], ext_modules=[speedups])
else:
    # Both modules are Linux-only. Elsewhere the locks work without them, and the sandbox says what it needs.
    setup()
