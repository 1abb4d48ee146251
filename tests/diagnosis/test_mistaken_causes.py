"""A failure is not put down to something that has no part in it."""

import threading

import faults
import pytest

import isolate


def test_a_timeout_is_not_put_down_to_a_thread_that_died_in_an_earlier_call():
    @isolate.sandboxed(timeout=2)
    def load(spins):
        if spins:
            faults.library().spin()
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()

    load(False)
    with pytest.raises(isolate.HangError):
        load(True)


def test_a_lambda_can_be_replaced_only_as_a_datasets_getitem():
    class Numbers:
        __getitem__ = isolate.sandboxed(lambda self, index: index, on_crash="replace")

    assert Numbers()[3] == 3
    with pytest.raises(ValueError, match="needs __getitem__"):
        isolate.sandboxed(lambda index: index, on_crash="replace")(3)
