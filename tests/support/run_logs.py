"""Makes isolate forget what it has learned: bad samples, crash sites, and the warnings already given."""

import fcntl
import os

from isolate._files import nameless_file
from isolate._supervise import run_log


def start_new_run():
    log = run_log.run_log()
    # The file is replaced and not emptied, because other processes may still have it open.
    empty = nameless_file(run_log._LABEL)
    fcntl.fcntl(empty, fcntl.F_SETFL, os.O_APPEND)
    os.dup2(empty, log.descriptor, inheritable=False)
    os.close(empty)
    log.__init__(log.descriptor)
