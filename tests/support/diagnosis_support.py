"""The least of a sandbox that the diagnosis tests need: an armed process whose output is kept."""

import contextlib
import os
import resource
import signal
import sys
import time
import traceback

from isolate._diagnosis.blackbox import BlackBox
from isolate._diagnosis.examine import examine_exit, examine_stuck
from isolate._diagnosis.failure import Failure
from isolate._files import nameless_file

FRESH_PREAMBLE = """\
import sys, faults
from isolate._diagnosis.blackbox import BlackBox
box = BlackBox(int(sys.argv[1]))
box.arm()
"""


class Victim:
    """Runs `work(box)` in a fork."""

    def __init__(self, work, arm=True):
        self.box, self._output, self._alive = BlackBox(), nameless_file("output"), True
        self.pid = os.fork()
        if self.pid == 0:
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(self._output, 1)
                os.dup2(self._output, 2)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                if arm:
                    self.box.arm()
                self.box.progress[0] = 1
                work(self.box)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._alive:
            os.kill(self.pid, signal.SIGKILL)
            self.wait()
        self.box.close()
        os.close(self._output)

    def output(self):
        return os.pread(self._output, 1 << 20, 0)

    def wait(self):
        self._alive = False
        return os.waitpid(self.pid, 0)[1]

    def wait_until(self, condition):
        while not condition():
            assert not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), self.output()
            time.sleep(0.002)

    def wait_until_spinning(self, step=1):
        """Waits for `progress[0]` to reach `step`, then for more CPU time than getting into the loop can take."""
        self.wait_until(lambda: self.box.progress[0] == step)
        start = self._ticks()
        self.wait_until(lambda: self._ticks() >= start + 4)

    def examine_exit(self):
        return examine_exit(self.box, self.wait(), self.output())

    def examine_stuck(self, cause="timeout"):
        return examine_stuck(self.box, self.pid, cause, None, self.output())

    def _ticks(self):
        with open(f"/proc/{self.pid}/stat") as file:
            return int(file.read().rpartition(")")[2].split()[11])


def death_of(work, arm=True):
    with Victim(work, arm) as victim:
        return victim.examine_exit()


@contextlib.contextmanager
def fresh_victim(folder, code, name="script.py"):
    """Runs `code` in a new interpreter that has armed `box` and imported `faults`."""
    script = folder / name
    script.write_text(FRESH_PREAMBLE + code)

    def start(box):
        os.set_inheritable(box.fd, True)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        os.execve(sys.executable, [sys.executable, str(script), str(box.fd)], environment)

    with Victim(start, arm=False) as victim:
        yield victim


def fresh_death_of(folder, code, name="script.py"):
    with fresh_victim(folder, code, name) as victim:
        return victim.examine_exit()


def report_of(incident):
    return str(Failure(**vars(incident), target="Scans", index=57))
