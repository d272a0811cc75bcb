import functools

import pytest

from tests.support.adapters import write_adapters
from tests.support.checkpoints_dense import DENSE, write_dense


@pytest.fixture(scope="session")
def adapted(checkpoint, tmp_path_factory):
    """`adapted("llama")` is a tiny checkpoint's folder, and its adapters' folders by name."""

    @functools.cache
    def folders(name):
        scratch = tmp_path_factory.mktemp("adapted")
        model = write_dense(name, scratch / name) if name in DENSE else checkpoint(name)
        return model, write_adapters(model, scratch)

    return folders
