import pytest

from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.vendor import Vendor


@pytest.fixture(autouse=True)
def card():
    """Every test starts with no recipes and no counts."""
    return Card()


@pytest.fixture
def vendor(card):
    return Vendor(card)
