"""Random bitmasks for the samplers' tests."""

import numpy as np


def random_bitmask(rng, rows, vocab, shares):
    """Each row allows one of these shares of the tokens, and of the bits past the vocabulary."""
    allowed = rng.random((rows, -(-vocab // 32) * 32)) < rng.choice(shares, (rows, 1))
    return np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
