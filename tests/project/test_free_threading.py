"""Without the GIL. Python turns it back on for any extension module that does not say that it can do without."""

import sysconfig

import pytest
from marks import both_starts
from sandbox_support import run

pytestmark = pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free-threaded Python")


@both_starts
def test_the_gil_stays_off_on_both_sides(tmp_path, start):
    code = """
        print(isolate.sandboxed(sys._is_gil_enabled, start=sys.argv[1])(), sys._is_gil_enabled())
    """
    assert run(tmp_path, code, start) == ("False False\n", "")


def test_threads_get_their_own_samples_while_the_dataset_changes_and_some_crash(tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor

        class Scans:
            def __init__(self):
                self.offsets = {}

            @isolate.sandboxed(on_crash=lambda failure: None)
            def __getitem__(self, index):
                if index % 500 == 499:
                    faults.library().segfault()
                return np.full(20_000 if index % 2 else 3, self.offsets[index % 8] + index), np.random.random()

        def load(thread):
            kept = []
            for index in range(thread, 2000, 8):
                scans.offsets[thread] = 10_000 * index
                kept.append((index, scans[index]))
            return kept

        scans = Scans()
        samples = dict(pair for kept in ThreadPoolExecutor(8).map(load, range(8)) for pair in kept)
        good = {index: sample for index, sample in samples.items() if sample is not None}
        assert all((array == 10_001 * index).all() for index, (array, _) in good.items())
        print(sorted(samples.keys() - good), len({draw for _, draw in good.values()}), sys._is_gil_enabled())
    """
    assert run(tmp_path, code)[0] == "[499, 999, 1499, 1999] 1996 False\n"
