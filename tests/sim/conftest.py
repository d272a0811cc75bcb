import gc

import paddle
import pytest

from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.vendor import Vendor


@pytest.fixture(autouse=True)
def card():
    """Every test starts with no recipes and no counts."""
    yield Card()
    if Card.in_use.dry:  # leave later tests a card that computes, and has room
        Card()
        gc.collect()
        paddle.device.empty_cache()


@pytest.fixture
def vendor(card):
    return Vendor(card)
