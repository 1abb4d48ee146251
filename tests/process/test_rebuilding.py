"""What a fresh interpreter takes from a constructor that runs again, and what it takes from the caller."""

import pytest
from fresh_support import FRESH
from scripts import run_script

PREAMBLE = f"""
    import asyncio, ctypes, http.client, os, queue, random, socket, sqlite3, subprocess, sys, tempfile, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from isolate._state import transfer
    from isolate._state.graph import Graph
    from isolate._transport.codec import Side
{FRESH}
    def pack(data, **options):
        graph = Graph()
        graph.walk(0, data)
        side = Side(is_caller=True, forked=False, main_names=frozenset(globals()))
        return transfer.pack(side, data, "data", graph.nodes_by_root[0], {{}}, None, **options)

    def rebuilt(data):
        return transfer.unpack(pack(data, rebuilds=True).pickled, {{}}.__getitem__)
"""


def run(folder, script):
    return run_script(folder, PREAMBLE, script).stdout.splitlines()


def test_what_describes_a_handle_stays_and_all_else_is_the_callers(tmp_path):
    script = """
        class Raw:
            def __init__(self):
                self.fd, self.owner = os.open("rows", os.O_RDONLY), {"ids": (os.getpid(), threading.get_native_id())}
            def __del__(self, close=os.close):
                close(self.fd)

        class Data:
            def __init__(self, items, rng):
                self.pid, self.thread, self.raw = os.getpid(), threading.get_ident(), Raw()
                self.spool, self.unnamed = tempfile.NamedTemporaryFile("w+", dir="."), tempfile.TemporaryFile()
                self.spool_path, (self.fd, self.path) = self.spool.name, tempfile.mkstemp(dir=".")
                self.folder = tempfile.TemporaryDirectory(dir=".")
                self.db_path = os.path.join(self.folder.name, "db")
                self.db = sqlite3.connect(self.db_path)
                self.db.execute("create table rows as select 7")
                self.cat = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
                self.child = self.cat.pid
                self.server = socket.create_server(("127.0.0.1", 0))
                self.address = self.server.getsockname()
                self.client = http.client.HTTPConnection(*self.address)
                self.client.connect()
                self.pool, self.loop = ThreadPoolExecutor(1), asyncio.new_event_loop()
                self.numbers, self.fed = (number for number in range(9)), queue.Queue(1)
                threading.Thread(target=lambda to: [to.put(1) for _ in range(9)], args=[self.fed], daemon=True).start()
                self.files = [open(name, "rb") for name in ("rows", "other")]
                rng.shuffle(items)
                self.items, self.rng, self.stamp = items, rng, time.time_ns()
                self.order = random.SystemRandom().sample(range(40), 40)
                self.like_a_descriptor = 1000 if os.path.exists("built") else self.fd

            def state(self):
                return self.items, self.rng.getstate(), self.stamp, self.order, self.like_a_descriptor

            @fresh
            def __getitem__(self, index):
                self.cat.stdin.write(b"x")
                checks = dict(
                    ids=(self.pid, self.thread) == (os.getpid(), threading.get_ident()),
                    helper=self.raw.owner["ids"] == (os.getpid(), threading.get_native_id()),
                    descriptor=os.pread(self.raw.fd, 4, 0) == b"rows",
                    spool=self.spool_path == self.spool.name and os.path.samefile(self.spool.fileno(), self.spool_path),
                    mkstemp=os.path.samefile(self.fd, self.path),
                    db=self.db.execute("pragma database_list").fetchone()[2] == os.path.abspath(self.db_path),
                    folder=os.listdir(self.folder.name) == ["db"] and self.db_path.startswith(self.folder.name),
                    child=self.cat.stdout.read(1) == b"x" and os.waitpid(self.child, os.WNOHANG) == (0, 0),
                    popen=self.cat.pid == self.child,
                    port=self.address == self.server.getsockname() == (self.client.host, self.client.port),
                    pool=self.pool.submit(int).result() == self.loop.run_until_complete(asyncio.sleep(0, 0)),
                    fed=[self.fed.get(timeout=30) for _ in range(3)] == [1] * 3 and next(self.numbers) == 0,
                    moved=[file.read() for file in self.files] == [b"other", b"rows"],
                )
                return [name for name, holds in checks.items() if not holds], self.state()

        if __name__ == "__main__":
            for name in ("rows", "other"):
                print(name, end="", file=open(name, "w"))
            padding = [open("rows") for _ in range(30)]
            data = Data(list(range(20)), random.Random(1))
            os.mkdir("built")
            data.order.pop(), data.files.reverse()
            failed, state = data[0]
            print(failed, state == data.state())
    """
    assert run(tmp_path, script) == ["[] True"]


def test_a_constructor_neither_empties_a_file_nor_picks_another(tmp_path):
    script = """
        class Log:
            def __init__(self, mode):
                self.file = open("log", mode)

        @fresh
        class Data:
            def __init__(self, mode):
                self.logs = {"a": Log(mode)}
            def __getitem__(self, index):
                return self.logs["a"].file.mode

        @fresh
        class Choosy:
            def __init__(self):
                self.file = open(random.__file__ if os.path.exists("changed") else os.__file__, "rb")
            def __getitem__(self, index):
                return self.file.name

        if __name__ == "__main__":
            for mode in ("w+b", "r+b"):
                data = Data(mode)
                os.write(data.logs["a"].file.fileno(), b"precious")
                print(refusal(data), open("log").read())
            data = Choosy()
            os.mkdir("changed")
            print(refusal(data))
    """
    emptying, updating, choosy = run(tmp_path, script)
    assert "would empty the file log, which Data.logs['a'].file writes to" in emptying
    assert emptying.endswith("precious")
    assert updating == "rb+ precious"
    assert "chose another file for Choosy.file" in choosy


def test_a_dataset_that_pickles_is_built_again_on_request(tmp_path):
    script = """
        class Dropping:
            def __init__(self):
                self.db, self.scale = sqlite3.connect(":memory:"), 1
            def __getstate__(self):
                return {**vars(self), "db": None}

        @fresh
        class Data:
            def __init__(self, unused=None):
                print("built", end=" ")
                self.helper = Dropping()
            def __getitem__(self, index):
                return self.helper

        @fresh
        class Inner:
            def __init__(self):
                print("inner", end=" ")
                self.db = sqlite3.connect(":memory:")
            def __getitem__(self, index): ...

        @fresh
        class Outer:
            def __init__(self):
                self.parts = [Inner()]
            def __getitem__(self, index): ...

        @fresh
        class Mapped:
            def __init__(self):
                self.rows = np.memmap("rows", "u1", "w+", shape=2)
            def __getitem__(self, index): ...

        mapped = Mapped()
        mapped.rows[:] = 7
        assert rebuilt(mapped).rows.tolist() == mapped.rows.tolist() == [7, 7]
        data = Data()
        data.helper.scale = 2
        helper = rebuilt(data).helper
        print(pack(data).could_rebuild, pack(data, rebuilds=True).could_rebuild, type(helper.db).__name__, helper.scale)
        print(rebuilt(Data(number for number in ())).helper.db)
        print(type(rebuilt(Outer()).parts[0].db).__name__)
    """
    assert run(tmp_path, script) == ["built built True False Connection 2", "built None", "inner inner Connection"]


def test_what_may_not_fit_is_named(tmp_path):
    script = """
        DB = None

        @fresh
        class Data:
            def __init__(self):
                self.reader, self.position, self.size, self.cache = iter(os.scandir()), 0, 5, {}
                self.spool = tempfile.TemporaryFile(buffering=0)
            def __getitem__(self, index):
                return DB

        data = Data()
        print(pack(data).losses)
        data.position, DB, data.cache["db"] = 5, sqlite3.connect(":memory:"), sqlite3.connect(":memory:")
        data.spool.write(b"late")
        print(*sorted(pack(data).losses), sep="\\n")
    """
    untouched, variable, changed, late, written = run(tmp_path, script)
    assert untouched == "set()"
    assert variable.startswith("__main__.DB does not pickle")
    assert "makes Data.reader, Data.spool anew" in changed
    assert changed.endswith("changes to Data.position, Data.cache, Data.spool")
    assert "Data.cache['db']" in late
    assert written.endswith("after Data was built may be missing")


NATIVE = """
    import cffi
    LIBM = LAZY = None

    class Pair(ctypes.Structure):
        _fields_ = [("quotient", ctypes.c_int), ("remainder", ctypes.c_int)]

    class Data:
        def __init__(self):
            self.unused, self.python = {"libc": ctypes.CDLL("libc.so.6", use_errno=True)}, ctypes.PyDLL(None)
            libm = ctypes.CDLL("libm.so.6")
            self.frexp = libm.frexp
            self.frexp.argtypes, self.frexp.restype = [ctypes.c_double, ctypes.POINTER(ctypes.c_int)], ctypes.c_double
            self.labs = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long)(("labs", ctypes.CDLL("libc.so.6")))
            self.libc = libc = ctypes.CDLL("libc.so.6")
            libc.div.restype, libc.strlen.argtypes = Pair, [np.ctypeslib.ndpointer("u1")]
            self.closure = lambda number: libc.div(number, 4).remainder
            self.ffi = cffi.FFI()
            self.ffi.cdef("int atoi(const char *);")
            self.other = self.ffi.dlopen("libc.so.6")
        def __len__(self):
            return 1
        def __getitem__(self, index):
            global LAZY
            if LAZY is None:
                LAZY = ctypes.CDLL("libc.so.6")
                LAZY.srand48(5)
            self.unused["libc"].close(-1)
            return (
                ctypes.get_errno(), self.python.Py_IsInitialized(), self.frexp(8, ctypes.c_int()), self.labs(-2**40),
                self.closure(7), self.libc.strlen(np.array([1, 1, 0], "u1")), LIBM.sqrt(ctypes.c_double(4)),
                self.other.atoi(self.ffi.new("char[]", b"12")), LAZY.lrand48(),
            )

    class Seeded:
        def __init__(self):
            self.libc = ctypes.CDLL("libc.so.6")
            self.libc.srand(9)
        @fresh
        def __getitem__(self, index):
            return self.libc.rand()

    def main(by_value=False):
        global LIBM, LAZY
        LIBM = ctypes.CDLL("libm.so.6")
        LIBM.sqrt.restype = ctypes.c_double
        data = Data()
        print(data[0])
        LAZY = None if by_value else LAZY  # A function that goes by value takes all its globals along.
        print(fresh(data)[0])
        seeded = Seeded()
        print(seeded[0] == seeded.libc.rand())
        data.callback = ctypes.CFUNCTYPE(None)(print)
        print(refusal(isolate.sandboxed(data, start="fresh", retries=0)))
"""


@pytest.mark.parametrize("ending", ["if __name__ == '__main__':\n    main()", "main(True)"], ids=["imported", "sent"])
def test_native_libraries_are_loaded_again(ending, tmp_path):
    plain, sandboxed, seeded, refused = run_script(tmp_path, PREAMBLE, NATIVE, ending).stdout.splitlines()
    assert sandboxed == plain
    assert seeded == "True"
    assert "Data.callback" in refused


MOVING = """
    def move_to(name):
        os.makedirs(folder := os.path.join(os.path.dirname(__file__), name), exist_ok=True)
        os.chdir(folder)
        os.environ["SPLIT"] = name

    def whereabouts():
        return os.path.basename(os.getcwd()) + "," + os.environ["SPLIT"]

    def set_up(data):
        data.when_set_up = whereabouts()

    class Plain:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")
            self.db.execute("create table rows as select ?", [whereabouts()])
        def __getitem__(self, index):
            return os.getpid(), *self.db.execute("select * from rows").fetchone(), whereabouts()
"""


def test_a_constructor_runs_again_in_its_own_folder_and_with_its_own_variables(tmp_path):
    script = """
        @fresh
        class Data(Plain):
            pass

        @isolate.sandboxed(start="fresh", env={"SPLIT": "given"})
        class Given(Plain):
            pass

        if __name__ == "__main__":
            move_to("a")
            plain, first, given = Plain(), Data(), Given()
            move_to("b")
            second = Data()
            move_to("c")
            print(*plain[0][1:], *first[0][1:])
            move_to("d")
            print(*second[0][1:], *Data()[0][1:], first[0][0] == second[0][0])
            print(*given[0][1:])
    """
    assert run_script(tmp_path, PREAMBLE, MOVING, script).stdout.splitlines() == [
        "a,a c,c a,a c,c",
        "b,b d,d d,d d,d True",
        "a,given d,given",
    ]


@pytest.mark.parametrize(
    ("options", "in_constructor", "afterwards", "expected"),
    [
        pytest.param("env={'SPLIT': 'b'}", "", "move_to('b')", "a,b b,b", id="env= equals the later value"),
        pytest.param("", "move_to(str(os.getpid()))", "", "a,a own,own", id="the constructor moves"),
        pytest.param("", "move_to('b')", "move_to('c')", "a,a c,c", id="both move"),
        pytest.param("", "move_to('b')", "move_to('a')", "a,a a,a", id="the caller moves back"),
        pytest.param("", "", "os.rename('../a', '../b'); os.mkdir('../a')", "b,a b,a", id="its name is taken"),
        pytest.param("", "", "move_to('b'); os.rmdir('../a')", "b,a b,b", id="the folder is gone"),
        pytest.param(
            "setup=lambda: move_to('s')", "", "move_to('b'); (x := Data())[0]", "a,a s,s", id="setup= has moved"
        ),
    ],
)
def test_whose_folder_and_variables_a_constructor_has_and_leaves(
    tmp_path, options, in_constructor, afterwards, expected
):
    script = f"""
        os.environ["SPLIT"] = "top of the script"

        @isolate.sandboxed(start="fresh", {options})
        class Data(Plain):
            def __init__(self):
                super().__init__()
                {in_constructor}

        if __name__ == "__main__":
            move_to("a")
            data = Data()
            {afterwards}
            sandbox, *seen = data[0]
            print(" ".join(seen).replace(str(sandbox), "own"))
    """
    assert run_script(tmp_path, PREAMBLE, MOVING, script).stdout == expected + "\n"


def test_datasets_can_be_built_while_a_thread_changes_the_variables(tmp_path):
    script = """
        @fresh
        class Data(Plain):
            def __init__(self):
                pass

        def change():
            while True:
                os.environ["FLAG"] = "1"
                del os.environ["FLAG"]

        sys.setswitchinterval(1e-5)
        threading.Thread(target=change, daemon=True).start()
        print(len([Data() for _ in range(300)]))
    """
    assert run_script(tmp_path, PREAMBLE, MOVING, script).stdout == "300\n"


@pytest.mark.parametrize("start", ["fresh", "fork"])
def test_setup_has_the_present_folder_and_variables_in_a_sandbox_that_is_running(tmp_path, start):
    script = f"""
        class Data:
            @isolate.sandboxed(start={start!r}, setup=set_up)
            def __getitem__(self, index):
                return os.getpid(), self.when_set_up

        if __name__ == "__main__":
            first, second = Data(), Data()
            move_to("a")
            sandbox, before = first[0]
            move_to("b")
            print(before, second[0][1], second[0][0] == sandbox)
    """
    assert run_script(tmp_path, PREAMBLE, MOVING, script).stdout == "a,a b,b True\n"
