"""`lock_module` on real libraries. The control of each program fails without it."""

import pytest
from marks import needs
from scripts import SUPPORT, run_code, run_python
from toy_modules import lockable_system

pytestmark = lockable_system

every_race = pytest.mark.parametrize(
    "race",
    [
        pytest.param("netcdf", marks=needs("netCDF4")),
        pytest.param("netcdf_destructors", marks=needs("netCDF4")),
        pytest.param("beside_xarray", marks=needs("netCDF4", "xarray")),
        pytest.param("fftw_planner", marks=needs("pyfftw")),
        pytest.param("pdfium", marks=needs("pypdfium2")),
    ],
)


@every_race
def test_control_it_goes_wrong(tmp_path, race):
    done = run_python(tmp_path, SUPPORT / "library_races.py", race)
    assert done.returncode < 0 or "in is_right" in done.stderr or done.stderr.endswith("wrong\n")


@every_race
def test_it_is_right_under_the_lock(tmp_path, race):
    done = run_python(tmp_path, SUPPORT / "library_races.py", race, "--lock", status=0)
    assert (done.stdout, done.stderr) == ("right\n", "")


@needs("PIL")
def test_libjpeg_leaves_by_longjmp_when_a_file_is_damaged():
    code = """
        import io, isolate, numpy, PIL.Image
        from concurrent.futures import ThreadPoolExecutor

        file = io.BytesIO()
        PIL.Image.fromarray(numpy.random.default_rng(0).integers(0, 255, (64, 64, 3), "u1")).save(file, "jpeg")
        good = file.getvalue()
        table = good.index(b"\\xff\\xc4") + 5
        damaged = good[:table] + b"\\xff" * 16 + good[table + 16 :]

        def decode(index):
            try:
                return PIL.Image.open(io.BytesIO(damaged if index % 2 else good)).tobytes()
            except OSError:
                return None

        expected = decode(0), decode(1)
        assert any("libjpeg" in path for path in isolate.lock_module("PIL"))
        print(expected[1], tuple(ThreadPoolExecutor(4).map(decode, range(200))) == expected * 100)
    """
    done = run_code(code)
    assert (done.stdout, done.stderr) == ("None True\n", "")


@needs("soundfile", "pypdfium2")
def test_libraries_behind_cffi_ctypes_and_a_large_package_are_found():
    code = """
        import isolate, os
        for name in "soundfile", "pypdfium2", "numpy":
            print(*map(os.path.basename, isolate.lock_module(name)))
    """
    sound, pdf, blas = run_code(code).stdout.splitlines()
    assert (sound[:10], pdf, "blas" in blas) == ("libsndfile", "libpdfium.so", True)


@needs("pyfftw")
@pytest.mark.parametrize("order", ["[module, planner]", "[planner, module]"])
def test_fftws_transforms_are_exempt_and_the_planner_lock_works_beside_it(order):
    code = f"""
        import ctypes, isolate, numpy, pyfftw, threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        from lock_support import in_thread

        warnings.simplefilter("error")
        module, planner = lambda: isolate.lock_module("pyfftw"), isolate.lock_fftw_planner
        assert all(lock() for lock in {order})
        plan = pyfftw.builders.fft(numpy.ones(64, complex))
        fftw = ctypes.CDLL(next(path for path in module() if "libfftw3-" in path or "libfftw3." in path))
        inside, leave = threading.Event(), threading.Event()
        writer = ctypes.CFUNCTYPE(None)(lambda: (inside.set(), leave.wait()) and None)
        holder = in_thread(fftw.fftw_export_wisdom, writer, None)
        inside.wait()
        plan.execute()
        leave.set()
        holder.result()
        sums = ThreadPoolExecutor(4).map(lambda size: pyfftw.builders.fft(numpy.ones(size, complex))()[0], range(2, 40))
        print(numpy.allclose(list(sums), range(2, 40)))
    """
    done = run_code(code)
    assert (done.stdout, done.stderr) == ("True\n", "")
