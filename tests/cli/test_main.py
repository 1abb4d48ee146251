"""The frame that all commands share."""

import pytest
from scripts import run_code, run_python

from isolate._cli import CannotRun, printable
from isolate._cli.factory import parse_factory
from isolate._cli.main import main


def load(text, folder):
    code = "import sys; from isolate._cli.factory import load_factory; print(load_factory(sys.argv[1])())"
    return run_code(code, text, cwd=folder, status=None)


@pytest.mark.parametrize("text", ["data", "data:", ":make", "data:1x", "a/b:make", "missing.py:make", "a..b:make"])
def test_a_malformed_factory_is_refused(text):
    with pytest.raises(CannotRun):
        parse_factory(text)


def test_a_file_in_a_package_may_use_relative_imports(tmp_path):
    (package := tmp_path / "deep" / "project").mkdir(parents=True)
    (package / "__init__.py").write_text("SIZE = 7")
    (package / "data.py").write_text("from . import SIZE\ndef make(): return SIZE")
    assert load("deep/project/data.py:make", tmp_path).stdout == "7\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def other(): ...", "has no 'make'. It defines other."),
        ("make = [1]", "cannot be called"),
        ("raise SystemExit(0)", '`if __name__ == "__main__":`'),
        ("\n1 / 0", "data.py:2)"),
    ],
)
def test_a_factory_that_cannot_be_loaded_gets_a_reason(tmp_path, source, words):
    (tmp_path / "data.py").write_text(source)
    assert words in load("data.py:make", tmp_path).stderr


def test_control_characters_are_escaped():
    assert printable("é\x1b[2J\nx") == "é\\x1b[2J\\nx"


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["check"],
        ["check", "a:b", "--seconds", "nan"],
        ["check", "a:b", "--threads", "1"],
        ["doctor", "--timeout", "0"],
    ],
)
def test_bad_usage_exits_with_2(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 2
    assert "error:" in capsys.readouterr().err


def test_a_mistyped_flag_gets_the_commands_usage_and_the_nearest_flag(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--on_crash", "replace", "x.py"])
    errors = capsys.readouterr().err
    assert errors.startswith("usage: python -m isolate run") and "Did you mean --on-crash?" in errors


@pytest.mark.parametrize("name", ["doctor", "check"])
def test_the_commands_own_process_imports_nothing_that_it_examines(name):
    code = f"import sys, isolate._cli.{name}.command; print({{'torch', 'numpy', 'threadpoolctl'}} & set(sys.modules))"
    assert run_code(code).stdout == "set()\n"


FACTORIES = """
def make(root, split="all", sizes=()):
    sizes += [0]
    return root, split, sizes
"""


def test_a_factory_takes_literal_arguments(tmp_path):
    (tmp_path / "a:b.py").write_text(FACTORIES)
    text = """a:b.py:make("s3://x:y(z)", sizes=[-1, 2.5], split='a b')"""
    assert load(text, tmp_path).stdout == "('s3://x:y(z)', 'a b', [-1, 2.5, 0])\n"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("", "needs arguments: missing a required argument: 'root'. It is make(root, split='all', sizes=())"),
        ("('a', splat=1)", "unexpected keyword argument 'splat'"),
        ("(/data/scans)", "is not a list of arguments"),
        ("('a', split=train)", "the argument train is no literal"),
        ("(open('ran', 'w'))", "is no literal"),
        ("('a')(1)", "is not a list of arguments"),
        ("(**{'root': 1})", "must be spelled out"),
    ],
)
def test_bad_arguments_of_a_factory_get_a_reason(tmp_path, call, words):
    (tmp_path / "data.py").write_text(FACTORIES)
    assert words in load(f"data.py:make{call}", tmp_path).stderr
    assert not (tmp_path / "ran").exists()


def test_the_console_script_finds_modules_of_the_working_folder(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "isolate").write_text("from isolate._cli.main import console_script as f; exit(f())")
    (tmp_path / "data.py").write_text("def make(size): return list(range(size))")
    assert "0 of 3 samples are bad" in run_python(tmp_path, "bin/isolate", "scan", "data:make(3)", status=0).stdout
