"""What a release has promised: its signatures, its flags, and the pickles that it wrote."""

import argparse
import dataclasses
import inspect
import io
import json
import pickle
import sys
from pathlib import Path

import pytest
import stored_objects

import isolate
import isolate.locks
from isolate._cli.main import COMMANDS, command_module
from isolate._released import MOVED

FORMATS = Path(__file__).parents[1] / "formats"
INTERFACE = json.loads((FORMATS / "interface-1.json").read_text())


def parameters_of(thing):
    parameters = inspect.signature(thing).parameters.values()
    return [[one.name, one.kind.name, "" if one.default is one.empty else repr(one.default)[:14]] for one in parameters]


def flags_of(command):
    parser = argparse.ArgumentParser()
    command_module(command).add_arguments(parser)
    return {  # Older versions of argparse mark a positional "*" as required, though it may be left out.
        name: [type(action).__name__, action.nargs, action.required or (action.nargs == "*" and name[0] != "-")]
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_released_signature_only_gains_optional_keywords(name):
    then, now = INTERFACE["signatures"][name], parameters_of(getattr(isolate, name))
    assert [one for one in now if one in then] == then
    assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in (one for one in now if one not in then))


def test_a_failure_keeps_its_fields():
    assert set(INTERFACE["failure"]) <= {field.name for field in dataclasses.fields(isolate.Failure)}


def test_the_errors_keep_their_bases():
    assert isolate.CrashError.__mro__[1:3] == isolate.HangError.__mro__[1:3] == (isolate.SandboxError, RuntimeError)
    assert issubclass(isolate.locks.LockLostInFork, RuntimeError)


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_a_released_command_keeps_its_flags(command):
    assert command in COMMANDS
    assert INTERFACE["commands"][command].items() <= flags_of(command).items()


@pytest.mark.parametrize("name", stored_objects.OBJECTS)
def test_a_released_pickle_loads_and_works_as_a_new_object_does(name, tmp_path, monkeypatch):
    if name.endswith("by-value") and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds the bytecode of Python 3.11")
    monkeypatch.chdir(tmp_path)
    make, observe = stored_objects.OBJECTS[name]
    released = pickle.loads((FORMATS / "pickles-1" / f"{name}.pickle").read_bytes())
    assert observe(released) == observe(make()) == observe(pickle.loads(stored_objects.dumps(name)))


@pytest.mark.parametrize(("name", "given"), [("batcher", {}), ("batcher-with-lock", {"lock": "stored"})])
def test_a_batcher_that_was_pickled_on_another_system_loads(name, given):
    released = pickle.loads((FORMATS / "pickles-1" / f"{name}-elsewhere.pickle").read_bytes())
    assert stored_objects.rows(released) == stored_objects.rows(stored_objects.batcher(**given))


def test_new_pickles_name_only_what_the_table_of_moved_names_leads_to(tmp_path, monkeypatch):
    """So a later move fails this test until the table has the name that today's pickles hold."""
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("isolate._"):
                named.add(f"{module.removeprefix('isolate.')}:{name}")
            return super().find_class(module, name)

    monkeypatch.chdir(tmp_path)
    for name in stored_objects.OBJECTS:
        Listing(io.BytesIO(stored_objects.dumps(name))).load()
    assert named == set(MOVED.values()) - {"_state.attributes:_Trap"}  # Only older pickles hold that.
