import multiprocessing

import pytest

# Python 3.14's default is forkserver, which takes no local class. Tests of it ask for it by name.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True, scope="session")
def _reports_stay_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
