"""In a real Jupyter kernel, with cells redefined and interrupted."""

import json
import sys
import textwrap

import psutil
import pytest
from processes import PATIENCE, is_gone, wait_until
from scripts import variables

pytest.importorskip("ipykernel")
jupyter_client = pytest.importorskip("jupyter_client")

DATASET = """
    class Point:
        pass

    class Scans:
        @isolate.sandboxed(start="{start}")
        def __getitem__(self, index):
            if index == "crash":
                faults.library().segfault()
            if index == "hang":
                print(os.getpid())
                faults.library(hold_gil=True).spin()
            return Point(), helper(index) + {offset}

    scans = Scans()
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    def run(self, code, on_output=None):
        """What the cell showed, by stream, and its error if it had one."""
        shown = {"stdout": "", "stderr": "", "error": ""}

        def show(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] += content["text"]
                if on_output and content["text"].endswith("\n"):
                    on_output()
            elif message["msg_type"] == "error":
                shown["error"] = f"{content['ename']}: {content['evalue']}"

        self._client.execute_interactive(textwrap.dedent(code), output_hook=show, timeout=PATIENCE, stop_on_error=False)
        return shown

    def prints(self, code):
        shown = self.run(code)
        assert not shown["error"], shown
        return shown["stdout"].strip()


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    (spec := tmp_path / "kernels" / "ours").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "ours", "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = jupyter_client.KernelManager(kernel_name="ours")
    manager.start_kernel(cwd=str(tmp_path), env=variables())
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        notebook = Notebook(manager, client)
        notebook.prints("import logging, os, warnings, faults, isolate\ndef helper(index): return index")
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_cells_are_redefined_crash_and_are_interrupted(notebook, start):
    show = "point, value = scans[1]; print(type(point) is Point, value)"
    notebook.prints(DATASET.format(start=start, offset=10))
    assert notebook.prints(show) == "True 11"
    notebook.prints(DATASET.format(start=start, offset=20))
    assert notebook.prints(show) == "True 21"
    notebook.prints("def helper(index): return 100 * index")
    assert notebook.prints(show) == "True 120"

    error = notebook.run("scans['crash']")["error"]
    assert error.startswith("CrashError") and "faults.library().segfault()" in error

    shown = notebook.run("scans['hang']", on_output=notebook.manager.interrupt_kernel)
    assert shown["error"].startswith("KeyboardInterrupt") and not psutil.pid_exists(int(shown["stdout"]))
    assert notebook.prints(show) == "True 120"


def test_output_goes_to_the_cell_that_called_and_an_idle_sandbox_outlives_an_interrupt(notebook):
    notebook.prints("""
        @isolate.sandboxed
        def talk(word):
            print(word)
            os.write(1, b"native\\n")
            warnings.warn(f"{word} warning")
            logging.getLogger("scans").warning("%s record", word)
            return os.getpid()
    """)
    for word in ("first", "second"):
        shown = notebook.run(f"{word} = talk('{word}')")
        assert shown["stdout"] == f"{word}\nnative\n"
        assert shown["stderr"].count(f"UserWarning: {word} warning") == shown["stderr"].count(f"{word} record") == 1
        waiting = "import time\nprint()\nwhile True: time.sleep(0.01)"
        assert notebook.run(waiting, on_output=notebook.manager.interrupt_kernel)["error"]
    first, second = map(int, notebook.prints("print(first, second)").split())
    assert first == second
    notebook.manager.restart_kernel(now=True)
    wait_until(lambda: is_gone(first))


def test_running_a_cell_again_and_again_leaves_few_sandboxes(notebook):
    for offset in range(12):
        assert notebook.prints(DATASET.format(start="fork", offset=offset) + "    print(scans[0][1])") == str(offset)
    assert int(notebook.prints("import gc, psutil; gc.collect(); print(len(psutil.Process().children()))")) == 1
