"""What a file has buffered is written once, and the caller never waits for a reader or a lock to see to that."""

import bz2
import codecs
import gc
import gzip
import io
import lzma
import tempfile
from pathlib import Path

import pytest
from marks import both_starts, needs
from sandbox_support import run

import isolate

STDIO = """
        import ctypes, fcntl, select
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = libc.fopen.restype = ctypes.c_void_p

        def wait_until_held(stream):
            while not libc.ftrylockfile(stream):
                libc.funlockfile(stream)
                time.sleep(0.001)

        def full_pipe():
            reader, writer = os.pipe()
            os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
            return reader, writer

        def rest_of(reader):
            return os.read(reader, 1 << 20).lstrip(b"\\0") if select.select([reader], [], [], 0)[0] else b""
"""


@pytest.mark.parametrize(
    "work",
    [
        "isolate.sandboxed(abs)(-1)",
        pytest.param("len(list(isolate.DataLoader([0], num_workers=1)))", marks=needs("torch")),
    ],
    ids=["call", "loader"],
)
def test_a_thread_that_waits_for_input_holds_up_no_fork(tmp_path, work):
    code = f"""
        os.dup2(os.pipe()[0], 0)
        threading.Thread(target=libc.getchar, daemon=True).start()
        wait_until_held(ctypes.c_void_p.in_dll(libc, "stdin"))
        print({work}, flush=True)
        control = threading.Thread(target=libc.fflush, args=[None], daemon=True)
        control.start()
        control.join(0.2)
        print(control.is_alive(), flush=True)
        os._exit(0)
    """
    assert run(tmp_path, STDIO + code) == ("1\nTrue\n", "")


def test_c_streams_are_written_once_whether_free_held_or_behind_a_full_pipe(tmp_path):
    code = """
        reader, writer = full_pipe()
        free, held = (ctypes.c_void_p(libc.fopen(name, b"w")) for name in (b"free", b"held"))
        piped = ctypes.c_void_p(libc.fdopen(writer, b"w"))
        for stream in (free, held, piped):
            libc.fputs(b"caller ", stream)
        done = threading.Event()
        holder = threading.Thread(target=lambda: (libc.flockfile(held), done.wait(), libc.funlockfile(held)))
        holder.start()
        wait_until_held(held)
        write = isolate.sandboxed(lambda: libc.fputs(b"sandbox ", free), start="fork")
        write()
        rest_of(reader)
        del write
        done.set()
        holder.join()
        libc.fflush(None)
        print(open("free").read(), open("held").read(), rest_of(reader).decode(), sep="|")
    """
    assert run(tmp_path, STDIO + code) == ("caller sandbox |caller |caller \n", "")


@pytest.mark.parametrize("mode", ["w", "wb"])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_datasets_file_on_a_full_pipe_holds_up_no_fork_and_is_written_once(tmp_path, mode, is_held):
    code = f"""
        from isolate._diagnosis import procfs

        class Data:
            def __getitem__(self, text):
                return text and self.file.write(text)

        reader, writer = full_pipe()
        data, spell = Data(), str if {mode == "w"} else str.encode
        data.file = open(writer, {mode!r})
        data.file.write(spell("caller "))
        flusher = threading.Thread(target=data.file.flush)
        if {is_held}:
            flusher.start()
            while not (call := procfs.system_call(os.getpid(), flusher.native_id)) or writer not in call.arguments[:1]:
                time.sleep(0.001)
        safe, file = isolate.sandboxed(data, start="fork"), data.file
        safe[None]
        seen = rest_of(reader)
        flusher.join() if {is_held} else file.flush()
        safe[spell("sandbox")]
        del safe, data
        print((seen + rest_of(reader)).decode())
    """
    assert run(tmp_path, STDIO + code)[0] == "caller sandbox\n"


class Subclass(io.BufferedWriter):
    pass


def text_in_gzip_in_bz2(path):
    return gzip.open(bz2.open(open(path, "w+b"), "wb"), "wt")


#: How each file is opened, and how its bytes are unpacked.
OPENED = {
    "w+b": (lambda path: open(path, "w+b"), bytes),  # noqa: SIM115
    "a+b": (lambda path: open(path, "a+b"), bytes),  # noqa: SIM115
    "subclass": (lambda path: Subclass(io.FileIO(path, "w")), bytes),
    "codec": (lambda path: codecs.getwriter("ascii")(open(path, "w+b")), bytes),  # noqa: SIM115
    "tempfile": (lambda path: tempfile.NamedTemporaryFile(dir=path.parent, delete=False), bytes),  # noqa: SIM115
    "gzip": (lambda path: gzip.open(path, "wb"), gzip.decompress),  # noqa: SIM115
    "gzip on a tempfile": (
        lambda path: gzip.open(tempfile.NamedTemporaryFile(dir=path.parent, delete=False), "wb"),  # noqa: SIM115
        gzip.decompress,
    ),
    "text in lzma": (lambda path: lzma.open(path, "wt"), lzma.decompress),  # noqa: SIM115
    "text in gzip in bz2": (text_in_gzip_in_bz2, lambda packed: gzip.decompress(bz2.decompress(packed))),
}


def write_to(file):
    try:
        file.write("x")
    except TypeError:
        file.write(b"x")


class Opens:
    def __getitem__(self, folder):
        self.files = [opener(Path(folder, name, "file")) for name, (opener, _) in OPENED.items()]
        for file in self.files:
            write_to(file)


@both_starts
def test_a_sandbox_that_leaves_completes_the_files_that_it_opened(tmp_path, start):
    def contents():
        return {name: next((tmp_path / name).iterdir()).read_bytes() for name in OPENED}

    for name in OPENED:
        (tmp_path / name).mkdir()
    # With the usual options, it would share a fresh interpreter that an earlier test may still keep alive.
    data = isolate.sandboxed(Opens(), start=start, max_calls=1234)
    data[tmp_path]
    assert not any(contents().values())
    del data
    gc.collect()
    assert {name: OPENED[name][1](packed) for name, packed in contents().items()} == dict.fromkeys(OPENED, b"x")


class Holds:
    def __init__(self, file):
        self.file = file

    def __getitem__(self, index):
        write_to(self.file)


@pytest.mark.filterwarnings("ignore:isolate")
@pytest.mark.parametrize("kind", ["named", "spooled", "codec", "subclass"])
def test_a_file_inside_a_wrapper_is_flushed_on_both_sides_of_the_fork(tmp_path, kind):
    with {
        "named": lambda: tempfile.NamedTemporaryFile("a+b"),
        "spooled": lambda: tempfile.SpooledTemporaryFile(1, "a+"),
        "codec": lambda: codecs.getwriter("ascii")(tempfile.NamedTemporaryFile("a+b")),
        "subclass": lambda: Subclass(io.FileIO(tmp_path / "file", "a")),
    }[kind]() as file:
        for _ in range(3):
            write_to(file)
        data = isolate.sandboxed(Holds(file), start="fork")
        data[0]
        del data
        gc.collect()
        file.flush()
        assert Path(f"/proc/self/fd/{file.fileno()}").read_text() == "xxxx"


def test_a_spooled_file_stays_in_memory():
    with tempfile.SpooledTemporaryFile(100) as file:
        isolate.sandboxed(Holds(file), start="fork")[0]
        assert file.name is None
