import pytest

from example_runs import NAMES, make_run


@pytest.fixture
def awkward(tmp_path):
    return make_run(tmp_path, [dict.fromkeys(NAMES, 50), dict.fromkeys(NAMES, 40)], "<i>")
