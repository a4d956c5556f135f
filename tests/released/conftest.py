import pytest

from . import recording


@pytest.fixture(autouse=True)
def one_thread():
    with recording.one_thread():
        yield


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return recording.write_inputs(tmp_path_factory.mktemp("released"))
