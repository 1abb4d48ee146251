"""`lock_module` reaches every caller of a library, and says so when it cannot."""

import os
import shutil
import subprocess
import sysconfig

import pytest
from c_libraries import build_library
from marks import both_starts, needs
from scripts import ROOT, run_code, run_command, run_script
from toy_modules import IN_PYTHON, SUFFIX, build, folder, library_path, lockable_system, run_with_toy, toy_variables

import isolate

pytestmark = lockable_system

FRAMEWORKS = ["with_cython", "with_pybind11", "with_nanobind"]
CALLS = [
    *((module, "module.race") for module in ["by_hand", "without_plt", *FRAMEWORKS, *IN_PYTHON]),
    *(("by_hand", f"module.{name}") for name in ["indirect", "race_by_pointer", "race_in_own_thread"]),
    *(
        (module, call)
        for module in FRAMEWORKS[1:]
        for call in ["module.overloaded", "module.Toy().race", "module.Toy().virtual_race", "module.through_interface"]
    ),
    ("with_ctypes", "Callback(('toy_race', toy))"),
    ("with_ctypes", "ctypes.cast(toy.toy_race, Callback)"),
]
BEFORE_AND_AFTER = """
    module = __import__(sys.argv[1])
    earlier = eval(sys.argv[2])
    assert wrong_answers(earlier), "the control"
    assert isolate.lock_module(module) == [PATH]
    overlaps.value = 0
    print(wrong_answers(earlier), wrong_answers(eval(sys.argv[2])), overlaps.value)
"""


@pytest.mark.parametrize(("module", "call"), CALLS)
def test_a_race_ends_also_through_a_reference_taken_earlier(module, call):
    done = run_with_toy(BEFORE_AND_AFTER, module, call, modules=[module])
    assert done.stdout == "0 0 0\n"
    assert "isolate" not in done.stderr


@pytest.mark.parametrize("module", ["with_pybind11", "with_ctypes"])
def test_references_are_found_after_gc_freeze(module):
    code = BEFORE_AND_AFTER.replace("    assert isolate", "    gc.freeze(); assert isolate")
    assert run_with_toy(code, module, "module.race", modules=[module]).stdout == "0 0 0\n"


@pytest.mark.parametrize("module", FRAMEWORKS)
def test_destructors_wait_their_turn(module):
    code = """
        module = __import__(sys.argv[1])
        def overlaps_of_a_destructor():
            overlaps.value, doomed = 0, module.Toy()
            sleeper = enter(toy.toy_sleep, 300)
            del doomed
            sleeper.result()
            return overlaps.value
        wait_until(overlaps_of_a_destructor)
        isolate.lock_module(module)
        print(overlaps_of_a_destructor())
    """
    assert run_with_toy(code, module, modules=[module]).stdout == "0\n"


def test_modules_on_one_library_share_its_lock_whenever_they_are_loaded():
    code = """
        import by_hand, second, with_ctypes
        assert isolate.lock_module("by_hand") == isolate.lock_module("second") == isolate.lock_module("by_hand")
        import with_cffi, without_plt
        races = [by_hand.race, second.race, with_ctypes.race, with_cffi.race, without_plt.race, toy.toy_indirect]
        print(wrong_answers(lambda value: races[value % 6](value)), overlaps.value)
    """
    modules = ["by_hand", "second", "with_ctypes", "with_cffi", "without_plt"]
    assert run_with_toy(code, modules=modules).stdout == "0 0\n"


def test_imports_that_are_bound_at_their_first_call():
    code = """
        sys.setdlopenflags(os.RTLD_LAZY)
        assert isolate.lock_module("lazy") == [PATH]
        print(wrong_answers(sys.modules["lazy"].race))
    """
    assert run_with_toy(code, modules=["lazy"]).stdout == "0\n"


OTHER = "#include <unistd.h>\nvolatile int busy; int other(int ms) { busy++; usleep(ms * 1000); return busy--; }"


def test_two_libraries_run_side_by_side_until_one_module_has_both(tmp_path):
    code = """
        import by_hand, types
        other = ctypes.CDLL(sys.argv[1])
        isolate.lock_module(by_hand), isolate.lock_module(other)
        reader, writer = os.pipe()
        holder = enter(toy.toy_read, reader)
        assert other.other(0) == 1
        both = types.ModuleType("both")
        both.libraries = {"toy": toy, "other": other}
        merging = in_thread(isolate.lock_module, both)
        os.write(writer, b"x")
        assert len(merging.result()) == 2
        sleeper = enter(toy.toy_sleep, 200)
        other.other(0)
        print(inside.value, wrong_answers(by_hand.race))
    """
    assert run_with_toy(code, build_library(tmp_path, "other", OTHER)).stdout == "0 0\n"


def test_exempt_functions_stay_parallel_and_the_latest_call_counts():
    code = """
        import by_hand, second
        isolate.lock_module(by_hand, exempt="toy_ra?e")
        assert wrong_answers(by_hand.race) and not wrong_answers(by_hand.indirect)
        isolate.lock_module(by_hand)
        assert not wrong_answers(by_hand.race)
        isolate.lock_module(by_hand, exempt=["toy_race"])
        assert wrong_answers(by_hand.race)
        isolate.lock_module(second)  # It does not exempt the function.
        assert not wrong_answers(by_hand.race)
        isolate.lock_module(second, exempt=["toy_race", "race"])
    """
    said = run_with_toy(code, modules=["by_hand", "second"]).stderr
    assert "RuntimeWarning: exempt: no function of libtoy.so matches 'race'. " in said


def test_a_package_is_followed_when_it_imports_more(tmp_path):
    build("by_hand")
    (tmp_path / "package").mkdir()
    for name in ("by_hand" + SUFFIX, "libtoy.so"):
        shutil.copy(folder() / name, tmp_path / "package")
    other = build_library(tmp_path, "other", OTHER)
    (tmp_path / "package/__init__.py").write_text(f"import ctypes; other = ctypes.CDLL({other!r})")
    code = """
        import isolate, lock_support, os
        print(*map(os.path.basename, isolate.lock_module("package")))
        from package import by_hand
        print(lock_support.wrong_answers(by_hand.race), type(by_hand.__spec__.loader).__name__)
    """
    assert run_script(tmp_path, code).stdout == "libother.so\n0 ExtensionFileLoader\n"


@pytest.mark.parametrize(
    ("what", "reason"),
    [
        ("'static'", "linked statically"),
        ("'sys'", "linked statically into this Python"),
        ("'wrapper'", "no extension of its own, and holds no library from ctypes or cffi. Name the module or "
         "submodule that does, such as by_hand"),
        ("ctypes.CDLL('libc.so.6')", "a runtime such as libc"),
    ],
)  # fmt: skip
def test_what_it_cannot_reach_is_refused(what, reason):
    code = """
        import by_hand, types
        sys.modules["wrapper"] = types.ModuleType("wrapper")
        sys.modules["wrapper"].race = by_hand.race
        isolate.lock_module(eval(sys.argv[1]))
    """
    said = run_with_toy(code, what, modules=["by_hand", "static"], status=1).stderr.splitlines()[-1]
    assert said.startswith("RuntimeError: lock_module cannot lock ")
    assert reason in said
    assert said.endswith("under isolate.locked(...), or in isolate.sandboxed.")


@needs("PIL")
def test_a_package_that_has_loaded_nothing_yet_names_its_extensions():
    assert "such as PIL._" in run_code("import isolate; isolate.lock_module('PIL')", status=1).stderr


def test_an_extension_that_dwarfs_its_libraries_gets_a_warning(tmp_path):
    build()
    source = """
        #include <Python.h>
        int toy_race(int);
        __asm__(".text; .fill 5 << 20");
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "large"};
        PyObject *PyInit_large(void) { return toy_race(0), PyModuleDef_Init(&definition); }
    """
    words = [f"-I{sysconfig.get_path('include')}", "-xnone", library_path()]
    os.rename(build_library(tmp_path, "large", source, *words), tmp_path / "large.so")
    said = run_script(tmp_path, "import isolate; isolate.lock_module('large')").stderr
    assert "RuntimeWarning: large is not fully locked: large.so has 5 MB of code" in said


def test_a_table_of_functions_gets_a_warning_when_it_is_held_or_returned(tmp_path):
    table = "static int one() { return 1; } static int two() { return 2; } int (*const api[])() = {one, two};"
    library = build_library(tmp_path, "table", table + "const void *get_api(void) { return api; }")
    source = """
        #include <Python.h>
        const void *get_api(void), *kept;
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "user"};
        PyObject *PyInit_user(void) { return kept = get_api(), PyModuleDef_Init(&definition); }
    """
    words = [f"-I{sysconfig.get_path('include')}", "-xnone", library]
    os.rename(build_library(tmp_path, "user", source, *words), tmp_path / "user.so")
    code = f"import ctypes, isolate; isolate.lock_module('user'); [ctypes.CDLL({library!r}).get_api() for _ in 'ab']"
    said = run_script(tmp_path, code).stderr
    assert "user is not fully locked: user.so has a table of libtable.so's functions" in said
    assert said.count("isolate: get_api() has returned a table of functions. Calls through it are NOT locked") == 1


@pytest.mark.parametrize("layout", ["separate-code", "noseparate-code", "noseparate-code,--no-eh-frame-hdr"])
def test_strings_are_not_taken_for_functions(tmp_path, layout):
    """With noseparate-code, which is usual on Arm, they share a segment. These follow a virtual table."""
    sources = {
        "table.cpp": "namespace { struct Hidden { virtual void one() {} virtual void two() {} }; }"
        "void *make() { return new Hidden; }",
        "names.cpp": 'static const char *const names[] = {"cat", "dog"};extern "C" const void *get() { return names; }',
        "user.cpp": """#include <Python.h>
            void *make();
            static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "user"};
            PyMODINIT_FUNC PyInit_user() { return make(), PyModuleDef_Init(&definition); }""",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    compiler = [*os.environ.get("CXX", "c++").split(), "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*compiler, f"-Wl,-z,{layout}", "table.cpp", "names.cpp", "-olibnames.so"], cwd=tmp_path, check=True)
    subprocess.run([*compiler, "user.cpp", tmp_path / "libnames.so", "-ouser.so"], cwd=tmp_path, check=True)
    code = """
        import ctypes, isolate, warnings
        warnings.filterwarnings("ignore", "The global interpreter lock")
        library = ctypes.CDLL(*isolate.lock_module("user"))
        library.get.restype = ctypes.POINTER(ctypes.c_char_p)
        print(library.get()[:2])
    """
    done = run_script(tmp_path, code)
    assert (done.stdout, done.stderr) == ("[b'cat', b'dog']\n", "")


def test_odd_objects_and_busy_threads_are_left_alone():
    code = """
        import with_ctypes
        nameless = eval("type('Nameless', (), {})", {})
        with_ctypes.odd = {"class": nameless, "object": nameless()}
        with_ctypes.Alias, with_ctypes.Nameless = dict, nameless
        def slowly():
            for number in range(11):
                yield time.sleep(0.002)
        stop = threading.Event()
        builder = in_thread(lambda: [tuple(slowly()) for _ in iter(stop.is_set, True)])
        sys.setswitchinterval(1e-5)
        for _ in range(20):
            isolate.lock_module(with_ctypes)
        stop.set()
        print(builder.exception(), wrong_answers(with_ctypes.race))
    """
    assert run_with_toy(code, modules=["with_ctypes"]).stdout == "None 0\n"


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a module, its name, or a library from ctypes or cffi, not int"):
        isolate.lock_module(3)
    with pytest.raises(ValueError, match="the name of a module as it is imported"):
        isolate.lock_module("/usr/lib/libnetcdf.so")
    with pytest.raises(ModuleNotFoundError):
        isolate.lock_module("no_such_module")
    with pytest.raises(TypeError, match="exempt takes names or patterns"):
        isolate.lock_module("sqlite3", exempt=[len])


def test_another_processor_is_refused(tmp_path):
    """The module is built as it is where there is no trampoline."""
    root = shutil.copytree(isolate.__path__[0], tmp_path / "isolate", ignore=shutil.ignore_patterns("_speedups*"))
    sources = sorted((ROOT / "native").glob("*/*.c"))
    include = sysconfig.get_path("include")
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-DNO_TRAMPOLINE", f"-I{include}"]
    subprocess.run(["cc", *flags, *sources, "-o", root / f"_speedups{SUFFIX}"], check=True)
    code = "import isolate, os; assert isolate.sandboxed(os.getpid)() != os.getpid(); isolate.lock_module('sqlite3')"
    said = run_script(tmp_path, code, status=1).stderr.splitlines()[-1]
    assert said.startswith("NotImplementedError: lock_module cannot lock sqlite3: it needs glibc on x86-64 or 64-bit")
    assert said.endswith("under isolate.locked(...), or in isolate.sandboxed.")


SAMPLE_WITH_THREADS = """
    import ctypes, os, sys, isolate, lock_support
    import with_ctypes

    class Races:
        def __init__(self):
            self.race = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(("toy_race", with_ctypes.library))

        def __call__(self):
            return lock_support.wrong_answers(self.race)

    if __name__ == "__main__":
        isolate.lock_module(with_ctypes)
        print(isolate.sandboxed(Races(), start=sys.argv[1])())
"""


@both_starts
def test_a_sandbox_has_the_lock_too(tmp_path, start):
    assert run_script(tmp_path, SAMPLE_WITH_THREADS, words=[start], env=toy_variables("with_ctypes")).stdout == "0\n"


def test_a_crash_is_still_blamed_on_the_library():
    code = """
        import by_hand
        isolate.lock_module(by_hand)
        try:
            isolate.sandboxed(by_hand.crash, retries=0)(0)
        except isolate.CrashError as error:
            print(error.failure.library, *error.failure.native_stack)
    """
    said = run_with_toy(code).stdout
    assert said.startswith("libtoy.so toy_crash")
    assert "by_hand" in said  # The stack goes on beyond the trampoline.


UNEDITED = """
import multiprocessing, lock_support

def count():
    import by_hand
    return lock_support.wrong_answers(by_hand.race)

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(count(), pool.apply(count))
"""


def test_run_locks_it_in_each_process_of_an_unedited_script(tmp_path):
    (tmp_path / "train.py").write_text(UNEDITED)
    environment = toy_variables("by_hand", "second")
    assert "0" not in run_command(tmp_path, "run", "train.py", env=environment, status=0).stdout.split()
    done = run_command(tmp_path, "run", "--lock", "second", "--lock", "by_hand", "train.py", env=environment, status=0)
    assert done.stdout == "0 0\n"
    assert "isolate: --lock by_hand: one thread at a time will enter libtoy.so\n" in done.stderr


@needs("torch")
def test_run_with_a_lock_still_protects_the_loaders(tmp_path):
    (tmp_path / "train.py").write_text(
        "import by_hand, torch; print(type(iter(torch.utils.data.DataLoader([1], num_workers=1))).__module__)"
    )
    done = run_command(tmp_path, "run", "--lock", "by_hand", "train.py", env=toy_variables("by_hand"), status=0)
    assert done.stdout.startswith("isolate.")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("static", "is linked statically"),
        ("no_such_module", "importing it raised ModuleNotFoundError"),
        ("netcdf-python", "it is not the name of a module"),
        ("train", "that is the script"),
    ],
)
def test_run_does_not_start_what_it_cannot_lock(tmp_path, name, reason):
    (tmp_path / "train.py").write_text("print('started')")
    done = run_command(tmp_path, "run", "--lock", name, "train.py", env=toy_variables("static"), status=2)
    assert (done.stdout, reason in done.stderr) == ("", True)
