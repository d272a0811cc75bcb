import pytest

from tests.support.driving import make_runner


@pytest.fixture
def runner(checkpoint):
    return make_runner(checkpoint("llama"))
