import functools
import signal

import pytest

from hpu_runner.ops import install_simulator
from tests.support.checkpoints import write_checkpoint
from tests.support.checkpoints_pooling import POOLING_MODELS, write_pooling_checkpoint

# A plugin loads only while Paddle is imported. With it in place the default device is the
# simulated card, so these tests also show that the other back ends name their tensors' place.
install_simulator()
# A shell starts a background job with Ctrl-C ignored, and the product would leave it so.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Two fixed halves, so that a test always finds the same simulated card before it."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            of_ops = item.path.parent.name in ("conformance", "estimate", "hpu", "sim", "cpu")
            item.add_marker(pytest.mark.xdist_group("ops" if of_ops else "serving"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("llama")` is the folder of a tiny seeded checkpoint. Don't change its files."""

    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        (write_pooling_checkpoint if name in POOLING_MODELS else write_checkpoint)(name, folder)
        return folder

    return folder_of
