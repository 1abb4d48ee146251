"""Fresh interpreters, as users' scripts meet them. None of these imports torch, which keeps them quick."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from fresh_support import FRESH
from scripts import run_script, variables

PREAMBLE = f"""
    import dataclasses, mmap, multiprocessing, os, random, sqlite3, sys, threading, warnings
    import numpy as np
{FRESH}"""


def run(folder, script):
    return run_script(folder, PREAMBLE, script).stdout.splitlines()


def test_a_dataset_with_handles_is_built_again_with_its_changes(tmp_path):
    script = """
        class Reader:
            __slots__ = "connection", "scale"
            def __init__(self):
                self.connection, self.scale = sqlite3.connect(":memory:"), 1

        class Data:
            def __init__(self, base):
                self.connection = sqlite3.connect(":memory:")
                self.connection.execute(f"create table rows as select {base + random.randrange(1000)}")
                self.readers, self.epoch, self.spare = {"a": Reader()}, 0, 1
            def __getitem__(self, index):
                row = self.connection.execute("select * from rows").fetchone()
                return row, self.epoch, self.readers["a"].scale, hasattr(self, "spare"), random.random()

        if __name__ == "__main__":
            for kind in (Data, fresh(Data)):
                random.seed(0)
                data = kind(5)
                data.epoch, data.readers["a"].scale = 3, 4
                del data.spare
                first = data[0]
                data.epoch, data.readers["a"].scale = 5, 6
                print(first, data[0])
    """
    plain, sandboxed = run(tmp_path, script)
    assert sandboxed == plain


def test_what_cannot_be_built_again_is_refused_by_name(tmp_path):
    script = """
        class Data:
            def __init__(self, make):
                self.thing = make if isinstance(make, sqlite3.Connection | None) else make()
            def __getitem__(self, index):
                return type(self.thing).__name__

        def connect():
            return sqlite3.connect(":memory:")

        def reconnect(dataset):
            dataset.thing = connect()

        if __name__ == "__main__":
            print(refusal(fresh(Data(connect))))
            print(refusal(fresh(Data)(connect())))
            late = fresh(Data)(None)
            late.thing = connect()
            print(refusal(late))
            logged = fresh(Data)(lambda: open("log", "w"))
            print("precious", file=logged.thing, flush=True)
            print(refusal(logged))
            for make in (multiprocessing.get_context("fork").Lock, multiprocessing.Queue, lambda: mmap.mmap(-1, 8)):
                print(refusal(fresh(Data)(make)))
            print(isolate.sandboxed(Data(connect), start="fresh", setup=reconnect)[0])
    """
    *refusals, cured = run(tmp_path, script)
    assert len(refusals) == 7
    for refusal in refusals:
        assert "thing" in refusal and "setup=" in refusal
    assert (tmp_path / "log").read_text() == "precious\n"
    assert cured == "Connection"


def test_shared_memory_stays_shared(tmp_path):
    script = """
        from multiprocessing.shared_memory import SharedMemory

        class Data:
            @fresh
            def __getitem__(self, index):
                for value in (self.forked, self.spawned):
                    with value.get_lock():
                        value.value += 1
                self.mapped[1] += 1
                self.view[0] += 1
                self.block.buf[0] += 1
                self.managed["calls"] += 1
                return self.spawned.get_lock().acquire(False), os.path.basename(self.mapped.filename)

        if __name__ == "__main__":
            data, manager = Data(), multiprocessing.Manager()
            data.forked, data.spawned = (multiprocessing.get_context(way).Value("i") for way in ("fork", "spawn"))
            data.mapped = np.memmap("rows", "i4", "w+", shape=4)
            data.view = np.frombuffer(multiprocessing.RawArray("d", 4))[2:]
            data.block, data.managed = SharedMemory(create=True, size=8), manager.dict(calls=0)
            with warnings.catch_warnings(record=True) as caught:
                print(*data[0], data.spawned.get_lock().acquire(False), *["not its lock" in str(w) for w in caught])
            print(data.forked.value, data.mapped[1], data.view[0], data.block.buf[0], data.managed["calls"])
            isolate.refresh(data)
            data.spawned = multiprocessing.get_context("spawn").Value("i")
            data[0]
            data.block.unlink()
    """
    assert run(tmp_path, script) == ["True rows False True", "1 1 1.0 1 1"]


BY_VALUE = """
    print("started", file=open("starts", "a"))
    SCALE = 2

    @dataclasses.dataclass
    class Sample:
        value: int

    class Data:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")
        @fresh
        def __getitem__(self, index):
            return Sample(index * SCALE)

    def main():
        global SCALE
        data = Data()
        first = data[1]
        SCALE = 3
        print(first == Sample(2), data[1] == Sample(3))
"""


@pytest.mark.parametrize(
    "ending",
    ["main()", "if __name__ == '__main__':\n    pass\nmain()", "main()\nif __name__ == '__main__':\n    pass"],
    ids=["no guard", "after the guard", "before the guard"],
)
def test_an_unguarded_script_never_runs_twice(ending, tmp_path):
    assert run_script(tmp_path, PREAMBLE, BY_VALUE, ending).stdout == "True True\n"
    assert (tmp_path / "starts").read_text() == "started\n"


def test_a_class_from_a_notebook(tmp_path):
    pytest.importorskip("IPython")
    cells = [textwrap.dedent(PREAMBLE), textwrap.dedent(BY_VALUE), "main()"] * 2
    script = f"""
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in {cells!r}:
            shell.run_cell(cell).raise_error()
    """
    assert run_script(tmp_path, script, env=variables(IPYTHONDIR=tmp_path)).stdout == "True True\n" * 2


def test_a_guarded_script_gets_what_its_main_part_has_set(tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "late.py").write_text("VALUE = 5")
    script = """
        import logging
        LEVEL = 0

        class Data:
            gain = 1
            @fresh
            def __getitem__(self, index):
                import late
                try:
                    warnings.warn("old", FutureWarning)
                except FutureWarning:
                    return LEVEL, self.gain, late.VALUE, os.listdir(), os.environ["SPLIT"], logging.root.level

        if __name__ == "__main__":
            LEVEL, Data.gain, os.environ["SPLIT"] = 2, 3, "test"
            sys.path.append(os.path.abspath("extra"))
            os.mkdir("empty"), os.chdir("empty")
            warnings.simplefilter("error", FutureWarning)
            logging.root.setLevel(5)
            print(*Data()[0])
    """
    assert run(tmp_path, script) == ["2 3 5 [] test 5"]


def test_env_and_setup_touch_only_the_sandbox(tmp_path):
    script = """
        def count():
            os.environ["SETUPS"] = os.environ.get("SETUPS", "") + "x"
            random.random()

        def look():
            at_start = b"MODE=safe" in open("/proc/self/environ", "rb").read()
            return at_start, os.environ.get("MODE"), os.environ.get("HOME"), os.environ["SETUPS"], random.random()

        if __name__ == "__main__":
            os.environ["HOME"] = "home"
            for start in ("auto", "fork"):
                safe = isolate.sandboxed(look, env={"MODE": "safe", "HOME": None}, setup=count, start=start)
                random.seed(0)
                first = safe()
                print(*safe()[:-1], first[-1] == random.Random(0).random())
            print(os.environ.get("MODE"), os.environ.get("SETUPS"))
    """
    assert run(tmp_path, script) == ["True safe None x True", "False safe None x True", "None None"]


def test_another_environment_serves_or_is_refused_with_the_reason(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "pinned"], check=True)
    (packages,) = (tmp_path / "pinned").glob("lib/*/site-packages")
    (packages / "decoder.py").write_text("VERSION = 19")
    numpy = os.path.dirname(np.__file__)
    script = f"""
        class Data:
            def __getitem__(self, index):
                import decoder
                return decoder.VERSION

        print(refusal(isolate.sandboxed(Data(), python="pinned")))
        print(refusal(isolate.sandboxed(Data(), python="false")))
        for ending in ("", ".libs"):
            os.symlink({json.dumps(numpy)} + ending, {json.dumps(str(packages / "numpy"))} + ending)
        print(isolate.sandboxed(Data(), python="pinned")[0], "decoder" in sys.modules)
    """
    no_numpy, no_python, served = run(tmp_path, script)
    assert "cannot serve as a sandbox: it has no numpy" in no_numpy
    assert "false cannot serve as a sandbox" in no_python
    assert served == "19 False"
