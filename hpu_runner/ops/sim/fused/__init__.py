"""The vendor's fused ops, on NumPy arrays.

Each checks its shapes and returns a `Call`, which a dry card prices and never computes.
The arithmetic follows the vendor's graph node by node, and rounds to the input dtype between nodes.
B: rows. S: queries in a row. K: keys. H: hidden size. Nq, Nk: query and KV heads. D: head size.
P: blocks in a cache. Z: block size. N: entries in a block list.
"""
