"""`python -m isolate check`, on datasets that really race, crash and deadlock."""

import ctypes.util
import json
import re
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from marks import needs
from scripts import run_command
from toy_modules import lockable_system, toy_variables

# One check starts a dozen interpreters that import torch.
pytestmark = [needs("torch"), pytest.mark.timeout(600)]


def check(name, *words):
    done = run_command(None, "check", f"check_datasets:{name}", "--seconds", 4, "--json", *words)
    assert done.stdout, done.stderr
    (result,) = json.loads(done.stdout)["environments"]
    result["rows"] = {(row["way"], row["cure"]): row for row in result["rows"]}
    return done.returncode, result


def outcomes(result, cure=None):
    return {way: row["outcome"] for (way, used), row in result["rows"].items() if used == cure}


def why(result, way):
    return result["rows"][way, None]["why"]


def test_a_sound_dataset_with_random_augmentation_raises_no_alarm():
    status, result = check("Augmented", "--no-cures")
    assert (status, result["verdict"], result["line"], result["remarks"]) == (0, "sound", None, [])
    ways = ["serial", "serial again", "threads", "fork, before use", "fork, after use"]
    assert outcomes(result) == dict.fromkeys(ways, "right") | {"spawn": "not run"}
    assert "does not pickle" in result["rows"]["spawn", None]["cause"]
    assert result["rows"]["threads", None]["samples_per_second"] > 0


def test_a_silent_race_is_cured_by_the_lock():
    done = run_command(None, "check", "check_datasets:Racy", "--seconds", 4, "--way", "threads")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert ["threads", "none", "wrong", "data"] in [row[:4] for row in rows]
    for cure in (["threads", "lock"], ["threads", "sandbox"], ["fork,", "after", "use", "isolate.DataLoader"]):
        assert [*cure, "right"] in [row[: len(cure) + 1] for row in rows]
    assert '@isolate.locked("racy")  # on Racy.__getitem__' in done.stdout
    assert "which points to a race between the threads." in " ".join(done.stdout.split())


def test_the_lock_is_named_after_the_library_that_crashed():
    status, result = check("CrashesInThreads", "--way", "threads")
    assert (status, result["line"]) == (1, '@isolate.locked("faults")  # on CrashesInThreads.__getitem__')
    assert result["rows"]["threads", None]["library"] == "libfaults.so"


RACES_IN_A_MODULE = """
import ctypes, os, time
import by_hand

class Wrong:
    def __len__(self): return 24
    def __getitem__(self, index): return by_hand.race(index)

class Crashes(Wrong):
    def __getitem__(self, index): return index if by_hand.race(index) == index else by_hand.crash(0)

class Sequence(Wrong):
    def __getitem__(self, index):
        self.position = index
        return by_hand.race(0) + self.position
"""


@lockable_system
@pytest.mark.parametrize(
    ("name", "outcome", "line"),
    [
        ("Crashes", "right", 'isolate.lock_module("by_hand")  # or: run --lock by_hand'),
        ("Wrong", "right", 'isolate.lock_module("by_hand")  # or: run --lock by_hand'),
        ("Sequence", "wrong data", '@isolate.locked("sequence")  # on Sequence.__getitem__'),
    ],
)
def test_lock_module_is_recommended_where_it_is_enough(tmp_path, name, outcome, line):
    (tmp_path / "data.py").write_text(RACES_IN_A_MODULE)
    words = ["check", f"data.py:{name}", "--seconds", 4, "--json", "--way", "threads"]
    (result,) = json.loads(run_command(tmp_path, *words, env=toy_variables("by_hand")).stdout)["environments"]
    assert [row["outcome"] for row in result["rows"] if row["cure"] == "lock_module"] == [outcome]
    assert (result["line"], result["modules"]) == (line, ["by_hand"])


@lockable_system
def test_the_submodule_is_named_if_its_package_does_not_import_it(tmp_path):
    environment = toy_variables()
    (tmp_path / "racy").mkdir()
    (tmp_path / "racy/__init__.py").touch()
    (tmp_path / "racy/core.py").write_text(f"import ctypes; race = ctypes.CDLL({environment['TOY']!r}).toy_race")
    (tmp_path / "data.py").write_text(RACES_IN_A_MODULE.replace("import by_hand", "import racy.core as by_hand"))
    done = run_command(tmp_path, "check", "data.py:Wrong", "--seconds", 4, "--way", "threads", env=environment)
    assert 'isolate.lock_module("racy.core")  # or: run --lock racy.core' in done.stdout


def test_a_shared_file_offset_is_cured_by_the_sandbox():
    status, result = check("SharedOffset", "--way", "fork")
    assert (status, result["line"]) == (1, "dataset = isolate.sandboxed(dataset)")
    assert outcomes(result)["fork, before use"] == "wrong data"
    assert outcomes(result, "sandbox") == {"fork, before use": "right", "fork, after use": "right"}
    assert re.match(r"Samples move the offset of the file \S+check_datasets.py\. ", why(result, "fork, before use"))


@pytest.mark.parametrize(
    ("name", "what"),
    [("KeptAlive", r"the connection to 127.0.0.1 port \d+"), ("Piped", r"a pipe .* from the child process cat")],
)
def test_a_shared_connection_is_named(name, what):
    _, result = check(name, "--no-cures", "--way", "fork")
    assert re.match(rf"Samples read from {what}\. It was opened before the fork", why(result, "fork, before use"))


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GNU OpenMP")
def test_a_pool_that_the_fork_lost_is_named():
    _, result = check("OpenMP", "--no-cures", "--way", "fork")
    assert why(result, "fork, before use") is None
    assert "The threads of GNU OpenMP were lost in the fork: the parent had 1," in why(result, "fork, after use")


@pytest.mark.parametrize(
    ("name", "words"),
    [("LockedAtFork", "for a lock. .* The parent had these"), ("JoinsLockedThread", "own threads, .* not its holder")],
)
def test_a_lock_that_was_held_at_the_fork_is_traced_to_a_lost_thread(name, words):
    _, result = check(name, "--no-cures", "--way", "fork")
    assert re.search(f'{words}: "holder" at check_datasets.py:', why(result, "fork, before use"))


def test_a_refusal_in_another_thread_is_not_called_a_race():
    done = run_command(None, "check", "check_datasets:ThreadBound", "--seconds", 1, "--no-cures", "--way", "threads")
    assert "refuses to work outside the thread that built the dataset." in " ".join(done.stdout.split())
    assert "python -m isolate scan check_datasets:ThreadBound" in done.stdout


def test_a_cure_gets_the_time_to_get_over_a_stall():
    options = ["--way", "fork", "--timeout", 1, "--workers", 1, "--samples", 2]
    _, result = check("PooledWithDeadline", *options)
    assert re.match(r'The worker waits with a deadline\. .*: "decoder_0"\.', why(result, "fork, after use"))
    assert result["cure"] == "sandbox"


def test_a_pool_that_neither_forks_nor_pickles_needs_the_decorator():
    # The pool is lost in each worker alike, and each worker's fresh sandbox takes seconds to import torch.
    status, result = check("Pooled", "--way", "fork", "--workers", 1)
    assert (status, result["line"]) == (1, "@isolate.sandboxed  # on Pooled.__getitem__")
    assert outcomes(result)["fork, before use"] == "right"
    assert result["rows"]["fork, after use", None]["cause"].startswith("deadlock at check_datasets.py:")
    assert outcomes(result, "sandbox")["fork, after use"] == "hung"
    assert outcomes(result, "loader + decorator") == {"fork, after use": "right"}


def test_a_workers_crash_names_the_library_and_the_line():
    done = run_command(None, "check", "check_datasets:CrashesInFork", "--seconds", 1, "--no-cures", "--way", "fork")
    assert done.returncode == 1
    assert "a worker got SIGSEGV in libfaults.so at check_datasets.py:" in " ".join(done.stdout.split())


def test_an_endless_loop_in_a_worker_is_timed_out():
    status, result = check("SpinsInFork", "--no-cures", "--way", "fork", "--timeout", 1, "--samples", 2)
    row = result["rows"]["fork, after use", None]
    assert (status, row["outcome"]) == (1, "hung")
    assert "still computing" in row["cause"]
    assert row["why"].startswith("The worker spins in libfaults.so.")
    assert "were lost" not in row["why"]


@pytest.mark.parametrize("name", ["AugmentedAndRacy", "UnseededAndRacy"])
def test_randomness_does_not_hide_a_race(name):
    status, result = check(name, "--no-cures", "--way", "threads")
    assert (status, outcomes(result)["threads"]) == (1, "wrong data")


def test_draws_that_cannot_be_kept_apart_are_said_to_be_unchecked():
    status, result = check("Reseeding", "--no-cures", "--way", "threads")
    assert status == 0
    assert "were not compared" in result["remarks"][0]


@pytest.mark.parametrize(("name", "cause"), [("Unseeded", "in a new process"), ("OwnGenerator", "loaded again")])
def test_a_dataset_that_differs_from_itself_is_not_called_a_race(name, cause):
    status, result = check(name, "--no-cures", "--way", "threads")
    assert (status, result["verdict"]) == (2, "unrepeatable")
    assert outcomes(result) == {"serial": "right", "serial again": "differs from itself", "threads": "right"}
    assert cause in result["rows"]["serial again", None]["cause"]


def test_a_bad_sample_is_not_blamed_on_threads_or_workers():
    done = run_command(None, "check", "check_datasets:BadSample")
    assert done.returncode == 1
    assert "on sample 5" in " ".join(done.stdout.split())
    assert "python -m isolate scan check_datasets:BadSample" in done.stdout


def test_an_iterable_is_read_by_one_worker():
    status, result = check("Lines", "--no-cures", "--way", "threads", "--way", "spawn")
    assert (status, result["samples"], result["length"]) == (0, 30, None)
    assert outcomes(result) == {"serial": "right", "serial again": "right", "threads": "not run", "spawn": "right"}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Raising", "raises ValueError: no such \\x1b[2J file at check_datasets.py:"),
        ("Raising", "List the bad samples with: python -m isolate scan check_datasets:Raising"),
        ("needs_arguments", "the factory needs arguments"),
        ("needs_arguments(1, 2, 3)", "the factory does not take these arguments"),
        ("no_dataset", "the factory returned a"),
        ("empty", "the dataset is empty"),
        ("absent", "has no 'absent'"),
    ],
)
def test_what_cannot_be_checked_exits_with_2(name, reason):
    done = run_command(None, "check", f"check_datasets:{name}")
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr


def environment_with(folder, version, source):
    """One that sees our packages, and a version of its own of the package `reader`."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (site / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (site / "reader.py").write_text(source)
    (site / f"reader-{version}.dist-info").mkdir()
    (site / f"reader-{version}.dist-info" / "METADATA").write_text(f"Name: reader\nVersion: {version}\n")
    return folder


def test_environments_are_shown_side_by_side_with_the_versions_that_differ(tmp_path):
    old = environment_with(tmp_path / "old", "1.0", "from check_datasets import Racy as Data")
    new = environment_with(tmp_path / "new", "2.0", "from check_datasets import Sound as Data")
    broken = environment_with(tmp_path / "broken", "3.0", "raise OSError('no codec')")
    options = ["--python", broken, "--seconds", 2, "--way", "threads", "--no-cures"]
    done = run_command(None, "check", "reader:Data", "--python", old, "--python", new, *options)
    assert done.returncode == 1
    (threads,) = (line for line in done.stdout.splitlines() if line.split()[:2] == ["threads", "none"])
    assert threads.index("wrong data") < threads.index("right")
    assert "Packages that differ old new broken reader 1.0 2.0 3.0 old:" in " ".join(done.stdout.split())
    assert "importing reader raised OSError: no codec" in done.stdout


def test_an_environment_without_torch_is_refused_before_anything_runs(tmp_path):
    venv.create(tmp_path, symlinks=True)
    done = run_command(None, "check", "check_datasets:Sound", "--python", sys.executable, "--python", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "lacks numpy and torch" in done.stderr
