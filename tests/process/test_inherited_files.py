"""Files that are open for reading and writing when a sandbox is forked."""

import pytest
from marks import needs
from scripts import run_script

PRELUDE = """
    import os, sqlite3, sys, tempfile, threading
    import numpy as np
    import isolate
    from ways import load, protected
"""
loader = pytest.param("loader", marks=needs("torch"))
EIGHT = f"{list(range(8))}\n"


@pytest.mark.parametrize("way", ["plain", "forks", "threads", loader])
def test_a_spool_that_is_only_read_gets_its_own_offset(way, tmp_path):
    script = """
        class Data:
            def __init__(self):
                self.file, self.lock = tempfile.TemporaryFile(buffering=0), threading.Lock()
                self.file.write(bytes(range(100)))
            def __getitem__(self, index):
                with self.lock:
                    self.file.seek(index)
                    return self.file.read(1)[0]

        data = protected(Data)()
        load(data, 1)
        print(data.file.tell())
        if sys.argv[1] != "plain":
            print(load(data, 8))
    """
    done = run_script(tmp_path, PRELUDE, script, words=[way])
    assert done.stdout == ("1\n" if way == "plain" else f"100\n{EIGHT}")
    assert "fork" not in done.stderr


@pytest.mark.parametrize("way", ["alone", "forks", loader])
def test_no_line_of_a_log_is_lost_in_any_mode(way, tmp_path):
    script = """
        class Data:
            def __init__(self):
                self.logs = [open(mode, mode) for mode in ("w", "a", "w+", "a+")]
                self.raw, self.path = tempfile.mkstemp()
            def __getitem__(self, index):
                for log in self.logs:
                    print(index, file=log, flush=True)
                os.lseek(self.raw, 0, os.SEEK_END)
                os.write(self.raw, b"%d\\n" % index)

        data = protected(Data)()
        load(data, 8)
        os.environ["ISOLATE"] = "off"
        data[8]
        for path in (*(log.name for log in data.logs), data.path):
            print(sorted(map(int, open(path))) == list(range(9)))
        os.unlink(data.path)
    """
    done = run_script(tmp_path, PRELUDE, script, words=[way])
    assert (done.stdout, done.stderr) == ("True\n" * 5, "")


def test_a_sample_that_writes_elsewhere_is_not_blamed_for_a_line_of_the_trainers(tmp_path):
    script = """
        class Data:
            def __init__(self): self.log = open("log", "w+", buffering=1)
            def __getitem__(self, index):
                with open("began", "w") as began:
                    began.write("the sample has begun")
                while not os.path.getsize("log"): pass
                return index

        def write_during_the_call():
            while not os.path.exists("began"): pass
            print("loss", file=data.log)

        data = protected(Data)()
        threading.Thread(target=write_during_the_call).start()
        print(data[0])
    """
    done = run_script(tmp_path, PRELUDE, script, words=["alone"])
    assert (done.stdout, done.stderr) == ("0\n", "")


SCRATCH = {
    "read back": "file.write(bytes([index])); file.seek(0); value = file.read()[0]; file.seek(0); file.truncate()",
    "read by name": "file.seek(0); file.write(bytes([index])); file.flush(); value = open(file.name, 'rb').read()[0]",
    "written by name": "open(file.name, 'wb').write(bytes([index])); value = open(file.name, 'rb').read()[0]",
    "cache": "end = file.seek(0, 2); file.write(bytes([index])); file.flush(); "
    "value = os.pread(file.fileno(), 1, end)[0]",
    "native code": "np.uint8([index]).tofile(file); file.seek(-1, 1); value = int(np.fromfile(file, 'u1', 1)[0])",
}


@pytest.mark.parametrize("use", SCRATCH)
def test_a_scratch_file_is_not_shared(use, tmp_path):
    script = f"""
        class Data:
            def __init__(self): self.file = tempfile.NamedTemporaryFile(dir=".")
            def __getitem__(self, index):
                file = self.file
                {SCRATCH[use]}
                return value, file.name

        if __name__ == "__main__":
            values, names = zip(*load(protected(Data)(), 8))
            print(list(values))
            print(len(set(names)))
    """
    done = run_script(tmp_path, PRELUDE, script, words=["forks"])
    assert done.stdout == f"{EIGHT}2\n"
    assert done.stderr.count("would share the file") == 1
    assert not list(tmp_path.glob("tmp*"))


def test_the_trainer_sees_what_its_own_calls_write_in_place(tmp_path):
    script = """
        class Data:
            def __init__(self): self.file = tempfile.TemporaryFile(buffering=0)
            def __getitem__(self, index):
                self.file.seek(7 - index)
                self.file.write(bytes([7 - index]))

        data = protected(Data)()
        load(data, 8)
        print(list(os.pread(data.file.fileno(), 100, 0)))
    """
    done = run_script(tmp_path, PRELUDE, script, words=["alone"])
    assert done.stdout == EIGHT
    assert done.stderr.count("That sandbox now has it") == 1


def test_a_database_and_a_spool_that_the_trainer_extends_stay_in_the_fork(tmp_path):
    script = """
        class Data:
            def __init__(self):
                self.file, self.base = tempfile.TemporaryFile(buffering=0), sqlite3.connect("a.db")
                self.base.execute("create table seen (number)")
            def __getitem__(self, index):
                with self.base:
                    self.base.execute("insert into seen values (?)", [index])
                self.file.seek(index)
                return self.file.read(1)[0]

        data = protected(Data)()
        print([data.file.write(bytes([index])) and data[index] for index in range(8)])
        print([number for (number,) in data.base.execute("select * from seen")])
    """
    done = run_script(tmp_path, PRELUDE, script, words=["alone"])
    assert (done.stdout, done.stderr) == (EIGHT * 2, "")
