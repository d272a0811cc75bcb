"""One of two data-parallel ranks, driving its own runner. Prints what it saw."""

import json
import sys

from hpu_runner import ModelRunner, RunnerConfig
from tests.support.driving import SMALL, finish, request

folder, prompts, rank, rendezvous = json.loads(sys.argv[1])
config = RunnerConfig(model=folder, **SMALL, data_parallel_size=2, enable_expert_parallel=True)
runner = ModelRunner.from_config(config, rank=rank, rendezvous=rendezvous)
seen = {"idle": runner.execute_model() is None, "tokens": []}

# Each phase lasts until neither rank has work: (rank 0's new tokens, rank 1's).
for counts in [(8, 0), (2, 8), (0, 3)]:
    mine = [request("a", prompts[rank], max_tokens=counts[rank])] if counts[rank] else []
    seen["tokens"].append(finish(runner, *mine).tokens.get("a", []))

# Rank 1 shuts down while rank 0 still has a request.
if rank == 0:
    seen["tokens"].append(finish(runner, request("a", prompts[0])).tokens["a"])
runner.close()
print(json.dumps(seen))
