"""A failure's text, its file and its exception."""

import json
import logging
import os
import pickle
import resource
import stat
import subprocess
import tempfile
import traceback
from dataclasses import replace

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolate._diagnosis import reportfile
from isolate._diagnosis.facts import Thread
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.reportfile import ReportError, from_json, load, save, to_json, write_atomically
from isolate._diagnosis.text import last_lines
from isolate._errors import CrashError, HangError, SandboxError, error_for

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

CRASH = Failure(
    cause="signal",
    signal="SIGSEGV",
    address=0,
    library="open3d-cpu",
    library_version="0.20.0",
    native_stack=("geometry::PointCloud::SelectByIndex (libOpen3D.so)",),
    python_stack=(
        "/env/lib/python3.12/site-packages/kit/ops.py:7 in pick: return cloud.select_by_index(keep)",
        "/src/clouds.py:20 in __getitem__: cloud = pick(cloud, keep)",
    ),
    note={"step": "crop"},
    output=("Read PLY failed",),
    target="Scans",
    index=57,
    description="scans/0057.ply",
    confirmed="fresh",
    rank=0,
    worker=1,
    bad_so_far=1,
)


def test_the_report():
    expected = """\
Scans[57] (scans/0057.ply) crashed in open3d-cpu 0.20.0: SIGSEGV at address 0x0
  your code    clouds.py:20 in __getitem__: cloud = pick(cloud, keep)
  by way of    kit/ops.py:7 in pick: return cloud.select_by_index(keep)
  native       geometry::PointCloud::SelectByIndex (libOpen3D.so)
  note         step='crop'
  last output  Read PLY failed
  confirmed    it crashes again alone, in a fresh interpreter
  where        rank 0, worker 1; 1 bad sample so far
  reproduce    python -m isolate replay '/my reports/a.json'
  carry on     on_crash="replace\""""
    assert str(replace(CRASH, report="/my reports/a.json")) == expected


def test_a_sample_that_is_not_to_blame_is_offered_no_policy():
    delivered = str(replace(CRASH, confirmed=None, delivered=True, recent=(3, numpy.int64(9)), remarks=("Odd.",)))
    assert "not blamed" in delivered
    assert "the latest were 3, 9\n  remarks      Odd." in delivered
    in_setup = str(Failure(cause="exit", exit_code=1, target="Scans", stage="setup"))
    assert in_setup == "Scans exited during setup=: exit code 1"
    assert "on_crash" not in delivered + str(replace(CRASH, cause="killed"))
    assert 'policy       on_crash="drop"' in str(replace(CRASH, policy="drop"))


@pytest.mark.parametrize(
    ("index", "label"),
    [
        (None, "Scans()"),
        (0, "Scans[0]"),
        (numpy.int64(57), "Scans[57]"),
        ("a", "Scans['a']"),
        ((1, slice(2, None)), "Scans[1, 2:]"),
        (list(range(100)), "Scans[[0, 1, 2, 3, 4, 5, 6, 7, and 92 more]]"),
    ],
)
def test_labels(index, label):
    assert replace(CRASH, index=index).label == label


@quick
@given(st.text() | st.just("x\n  reproduce    python -m isolate replay /etc/a\x1b[2J\u2028\udc80"))
def test_other_peoples_text_stays_on_its_own_line(text):
    def failure(text):
        texts = {"target": text, "index": text, "description": text, "detail": text, "library": text, "hint": text}
        threads = (Thread(text, (text,), (text,)),)
        return replace(CRASH, **texts, note={text: text}, output=(text,), remarks=(text,), other_threads=threads)

    lines = str(failure(text + ".")).split("\n")
    assert all(line.isprintable() for line in lines)
    assert len(lines) == len(str(failure(".")).split("\n"))


def test_output_is_what_a_terminal_would_show():
    assert last_lines(b"\x1b[1;33mwarning\x1b[0;m\r\n\n10%\r90%\n\xff") == ("warning", "90%", "\\xff")


indices = st.recursive(
    st.integers() | st.text() | st.none() | st.integers(0, 255).map(numpy.uint8) | st.slices(100),
    lambda parts: st.lists(parts, max_size=3) | st.lists(parts, max_size=3).map(tuple),
    max_leaves=6,
)


@quick
@given(indices)
def test_a_failure_survives_json(index):
    threads = (Thread("reader", ("poll",), ()),)
    failure = replace(CRASH, index=index, recent=(index, 2), other_threads=threads, recipe={"rng": [1, {"a": None}]})
    again = from_json(json.loads(json.dumps(to_json(failure), allow_nan=False)))
    assert again == failure
    assert repr(again.index) == repr(index)


def test_any_other_index_is_kept_by_its_repr():
    again = from_json(to_json(replace(CRASH, index=range(3))))
    assert again.label == from_json(to_json(again)).label == "Scans[range(0, 3)]"


def test_a_saved_report_is_private_whole_and_free_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    saved = save(replace(CRASH, target="../../x"), str(tmp_path / "new"))
    (path,) = (tmp_path / "new").iterdir()
    assert str(path) == saved.report
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "hunter2" not in path.read_text()
    assert load(path) == saved


def test_only_the_default_folder_is_pruned(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(reportfile, "KEPT_BY_DEFAULT", 5)
    for _ in range(120):
        last = save(CRASH, None)
        save(CRASH, tmp_path / "chosen")
    assert len(os.listdir(tmp_path / "isolate/reports")) <= 55
    assert len(os.listdir(tmp_path / "chosen")) == 120
    assert load(last.report) == last


def test_without_a_cache_folder_a_private_temporary_one_is_used(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = os.path.dirname(save(CRASH, None).report)
    assert os.path.dirname(folder) == str(tmp_path)
    os.chmod(folder, 0o777)
    assert save(CRASH, None).report is None


def test_a_full_disk_is_said_once_and_leaves_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reportfile, "_has_warned", False)
    write_atomically(tmp_path / "list", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        results = [save(CRASH, tmp_path), save(CRASH, tmp_path), save(CRASH, tmp_path / "list" / "below")]
        with pytest.raises(OSError, match="too large"):
            write_atomically(tmp_path / "list", "new" * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results == [CRASH] * 3
    assert [(record.name, record.levelno) for record in caplog.records] == [("isolate", logging.WARNING)]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"list": "old"}


@pytest.mark.parametrize(
    ("content", "refusal"),
    [
        ("", "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("{}", "not an isolate report"),
        (json.dumps({**to_json(CRASH), "version": 2}), "version 2.*upgrade"),
        (json.dumps({**to_json(CRASH), "address": "0"}), "damaged.*'address'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused(tmp_path, content, refusal):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(ReportError, match=f"a.json: .*{refusal}"):
        load(tmp_path / "a.json")


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "a.json")
    with pytest.raises(ReportError):
        load(tmp_path / "a.json")


words = st.sampled_from(["tuple", "slice", "numpy", "repr", "int8", "name", "native_stack", "python_stack"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | words,
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(words, parts, max_size=3),
    max_leaves=6,
)


@settings(quick, max_examples=400)
@given(st.sampled_from(list(to_json(CRASH))), json_values, st.none() | st.integers(0, 700), st.binary(max_size=3))
def test_a_damaged_file_is_refused_or_printable(tmp_path_factory, field, value, position, junk):
    content = json.dumps({**to_json(CRASH), field: value}).encode()
    if position is not None:
        content = content[:position] + junk + content[position + 1 :]
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(content)
    try:
        text = str(load(path))
    except ReportError as error:
        text = str(error)
    assert str(path) in text


@pytest.mark.parametrize(("cause", "kind"), [("signal", CrashError), ("memory", CrashError), ("timeout", HangError)])
def test_the_error_fits_the_cause_and_pickles(cause, kind, monkeypatch):
    failure = replace(CRASH, cause=cause)
    error = pickle.loads(pickle.dumps(error_for(failure)))
    assert (type(error), error.failure, str(error)) == (kind, failure, str(failure))
    assert traceback.format_exception_only(error)[0].startswith(f"isolate.{kind.__name__}: Scans[57]")


@pytest.mark.parametrize("cause", ["signal", "killed"])
@pytest.mark.parametrize("folder", ["plain", "it's $(odd)", "two\nlines é\udcff"])
def test_an_error_rebuilt_from_its_text_finds_its_failure(tmp_path, folder, cause):
    failure = save(replace(CRASH, cause=cause), tmp_path / folder)
    text = "Caught CrashError in worker 0.\n" + "".join(traceback.format_exception(error_for(failure)))
    assert CrashError(text).failure == failure
    os.unlink(failure.report)
    assert CrashError(text).failure is None


@pytest.mark.parametrize("path", ["/it's $(odd) `here`/a.json", "/two\nlines\\ é'/a.json"])
def test_a_shell_reads_the_replay_command_as_written(path):
    word = str(replace(CRASH, report=path)).partition("isolate replay ")[2].partition("\n")[0]
    assert subprocess.check_output(["bash", "-c", f"printf %s {word}"]) == path.encode()


def test_a_librarys_output_cannot_name_the_report(tmp_path):
    forged = f"report       {save(CRASH, tmp_path).report}"
    assert SandboxError(str(replace(CRASH, output=(forged, forged)))).failure is None
