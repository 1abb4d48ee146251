"""`locked_library` and `lock_fftw_planner`. Real FFTW runs in a process of its own, since it crashes unprotected."""

import ctypes
import ctypes.util
import importlib.util
import subprocess
import textwrap
from pathlib import Path

import cffi
import faults
import pytest
from lock_support import fresh_name, held_elsewhere, in_thread, until_in, wrong_answers
from processes import PATIENCE
from scripts import run_code

import isolate

PRELUDE = """
import ctypes, os, resource, signal, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import cffi, numpy as np, isolate

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path = sys.argv[1]
ffi = cffi.FFI()
ffi.cdef('''
    void *fftw_plan_dft_1d(int, uintptr_t, uintptr_t, int, unsigned);
    void fftw_execute(void *);
    void fftw_destroy_plan(void *);
''')

def through_cffi():
    return ffi.dlopen(path)

def through_ctypes():
    return ctypes.CDLL(path)

def declare(fftw):
    if hasattr(fftw, "_handle"):
        fftw.fftw_plan_dft_1d.restype = pointer = ctypes.c_void_p
        fftw.fftw_plan_dft_1d.argtypes = [ctypes.c_int, pointer, pointer, ctypes.c_int, ctypes.c_uint]
        fftw.fftw_execute.argtypes = fftw.fftw_destroy_plan.argtypes = [pointer]
    return fftw

def is_right(index):
    signal = np.random.default_rng(index).normal(size=200 + index % 40).astype(complex)
    spectrum = np.empty_like(signal)
    plan = fftw.fftw_plan_dft_1d(len(signal), signal.ctypes.data, spectrum.ctypes.data, -1, 64)
    fftw.fftw_execute(plan)
    fftw.fftw_destroy_plan(plan)
    return np.allclose(spectrum, np.fft.fft(signal))

def all_right(count):
    with ThreadPoolExecutor(4) as pool:
        return all(pool.map(is_right, range(count)))

def until_wrong():
    signal.alarm(20)  # damage can also end in a hang
    while all_right(1000):
        pass
    os.abort()
"""


@pytest.fixture
def system():
    return ctypes.util.find_library("fftw3") or pytest.skip("needs libfftw3")


@pytest.fixture
def bundled():
    if not (pyfftw := importlib.util.find_spec("pyfftw")):
        pytest.skip("needs pyFFTW")
    copies = Path(pyfftw.origin).parent.parent.glob("py[fF]*.libs/libfftw3-*")
    return next(copies, None) or pytest.skip("this pyFFTW bundles no FFTW")


@pytest.fixture(params=["system", "bundled"])
def copy(request):
    return request.getfixturevalue(request.param)


def run_fftw(code, path, **options):
    return run_code(PRELUDE + textwrap.dedent(code), path, **options)


def test_control_planning_from_threads_goes_wrong(copy):
    done = run_fftw("fftw = declare(through_cffi()); until_wrong()", copy, status=None)
    assert done.returncode < 0, done.stderr


@pytest.mark.parametrize("binding", ["cffi", "ctypes"])
def test_locked_library_cures_it(copy, binding):
    code = f"fftw = declare(isolate.locked_library(through_{binding}(), 'fftw')); print(all_right(2000))"
    assert run_fftw(code, copy).stdout == "True\n"


def test_the_planner_lock_cures_it(copy):
    code = """
        warnings.simplefilter('error')
        fftw = declare(through_cffi())
        assert isolate.lock_fftw_planner() == isolate.lock_fftw_planner()
        print(all_right(4000))
    """
    assert run_fftw(code, copy).stdout == "True\n"


def test_the_planner_lock_covers_every_copy_and_precision(system, bundled):
    code = """
        import pyfftw
        through_ctypes()
        print(*sorted(os.path.basename(path).split(".")[0].split("-")[0] for path in isolate.lock_fftw_planner()))

        def is_right(index):
            signal = np.random.default_rng(index).normal(size=200 + index % 40).astype("FDG"[index % 3])
            plan = pyfftw.builders.fft(signal, planner_effort="FFTW_ESTIMATE", threads=1)
            return np.allclose(plan(), np.fft.fft(signal), atol=1e-3)

        # Neither waits for the other, though pyFFTW destroys its plans with the GIL in hand.
        with isolate.locked("fftw"):
            print(all_right(1500))
    """
    assert run_fftw(code, system).stdout == "libfftw3 libfftw3 libfftw3f libfftw3l\nTrue\n"


def test_children_can_plan_though_other_threads_were_planning(copy):
    code = """
        fftw = declare(through_ctypes())
        isolate.lock_fftw_planner()
        stop = threading.Event()

        def plan():
            while not stop.is_set():
                data = np.zeros(4620, complex)
                fftw.fftw_destroy_plan(fftw.fftw_plan_dft_1d(len(data), data.ctypes.data, data.ctypes.data, -1, 64))

        is_right(0)
        with ThreadPoolExecutor(2) as pool:
            pool.submit(plan), pool.submit(plan)
            for index in range(20):
                if not (pid := os.fork()):
                    signal.alarm(20)
                    os._exit(not is_right(index))
                print(os.waitpid(pid, 0)[1], end="")
            stop.set()
    """
    assert run_fftw(code, copy).stdout == "0" * 20


def build(folder, name, source):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name], input=source.encode(), check=True)
    return folder / name


@pytest.fixture
def hooks(tmp_path):
    """Real planning cannot be stopped half way on demand. This library has FFTW's hooks and nothing else."""
    source = """
        const char fftw_version[] = "fftw-3.3.10";
        static void (*enter)(void), (*leave)(void);
        void fftw_set_planner_hooks(void (*before)(void), void (*after)(void)) { enter = before, leave = after; }
        void start_planning(void) { enter(); }
        void stop_planning(void) { leave(); }
    """
    return build(tmp_path, "libplanner.so", source)


def test_destroying_a_plan_waits_for_the_planner_and_executing_does_not(copy, hooks):
    code = f"""
        fftw, planner, data = declare(through_ctypes()), ctypes.CDLL({str(hooks)!r}), np.zeros(200, complex)
        isolate.lock_fftw_planner()
        plan = fftw.fftw_plan_dft_1d(len(data), data.ctypes.data, data.ctypes.data, -1, 64)
        planner.start_planning()
        ThreadPoolExecutor().submit(fftw.fftw_execute, plan).result()
        destroyer = threading.Thread(target=fftw.fftw_destroy_plan, args=[plan])
        destroyer.start()
        destroyer.join(0.1)
        print(destroyer.is_alive())
        planner.stop_planning()
    """
    assert run_fftw(code, copy).stdout == "True\n"


def test_a_planner_that_stays_busy_is_lost_in_the_child(hooks):
    code = """
        import ctypes, os, resource, sys, threading, isolate
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        library, inside = ctypes.CDLL(sys.argv[1]), threading.Event()
        isolate.lock_fftw_planner()
        stay = lambda: (library.start_planning(), inside.set(), threading.Event().wait())
        threading.Thread(target=stay, daemon=True).start()
        inside.wait()
        if not os.fork():
            try:
                isolate.lock_fftw_planner()
            except isolate.locks.LockLostInFork as error:
                print(error, flush=True)
            library.start_planning()
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = run_code(code, hooks)
    assert done.stdout.endswith("\n-6\n")
    assert all("was held by another thread during the fork" in text for text in (done.stdout, done.stderr))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("int unrelated;", "RuntimeError: no copy of FFTW is loaded"),
        ('const char fftw_version[] = "fftw-3.3.4";', "has no planner hooks"),
        (
            'const char fftw_version[] = "fftw-3.3.5"; void fftw_set_planner_hooks() {}',
            "RuntimeWarning: FFTW's planner is not fully locked",
        ),
    ],
    ids=["absent", "too old", "destroy unreachable"],
)
def test_the_planner_lock_says_what_it_cannot_cover(tmp_path, source, words):
    code = "import ctypes, sys, isolate; ctypes.CDLL(sys.argv[1]); isolate.lock_fftw_planner()"
    assert words in run_code(code, build(tmp_path, "libother.so", source), status=None).stderr


def test_transforms_do_not_wait_but_the_rest_does(copy):
    handle = ctypes.CDLL(str(copy))
    fftw = isolate.locked_library(handle, "fftw")
    assert fftw.fftw_execute is handle.fftw_execute and fftw.fftw_execute_dft_r2c is handle.fftw_execute_dft_r2c
    with held_elsewhere(isolate.locked("fftw")):
        call = in_thread(fftw.fftw_alignment_of, None)
        until_in(call.thread, "_block")
    assert call.result(PATIENCE) == 0


def through_cffi():
    ffi = cffi.FFI()
    ffi.cdef("int race(int); extern int opterr;\n#define LIMIT 7")
    return ffi.dlopen(faults.library_path())


@pytest.mark.parametrize("load", [through_cffi, faults.library])
def test_exempt_names_the_functions_that_run_unlocked(load):
    assert wrong_answers(isolate.locked_library(load(), fresh_name()).race) == 0
    assert wrong_answers(isolate.locked_library(load(), fresh_name(), exempt=["rac"]).race) == 0
    assert wrong_answers(isolate.locked_library(load(), fresh_name(), exempt="ra*").race) > 0


def test_constants_and_variables_pass_through():
    handle = through_cffi()
    library, before = isolate.locked_library(handle, fresh_name()), handle.opterr
    try:
        library.opterr = 5
        assert (library.LIMIT, library.opterr, handle.opterr) == (7, 5, 5)
    finally:
        handle.opterr = before
    assert "race" in dir(library) and not hasattr(library, "missing")


def test_ctypes_lookup_by_item_is_locked_too():
    assert wrong_answers(isolate.locked_library(faults.library(), fresh_name())["race"]) == 0


@pytest.mark.parametrize(
    ("handle", "name", "exempt", "words"),
    [
        ("libfftw3.so", "fftw", None, "loaded library first"),
        (cffi.FFI(), "fftw", None, "ffi.dlopen"),
        (object(), 3, None, "name of the lock second"),
        (object(), "fftw", [len], "names or patterns"),
    ],
)
def test_refusals(handle, name, exempt, words):
    with pytest.raises(TypeError, match=words):
        isolate.locked_library(handle, name, exempt=exempt)
