"""One of two launched data-parallel ranks, driving its own runner. Saves what it saw."""

import json
import os
import sys
from pathlib import Path

from tests.support.driving import finish, make_runner, request

folder, prompts = sys.argv[1], json.loads(sys.argv[2])
rank = int(os.environ["PADDLE_TRAINER_ID"])
runner = make_runner(folder, data_parallel_size=2, enable_expert_parallel=True)
seen = {"idle": runner.execute_model() is None, "tokens": []}

# Each phase lasts until neither rank has work: (rank 0's new tokens, rank 1's).
for counts in [(8, 0), (2, 8), (0, 3)]:
    mine = [request("a", prompts[rank], max_tokens=counts[rank])] if counts[rank] else []
    seen["tokens"].append(finish(runner, *mine).tokens.get("a", []))

# Rank 1 shuts down while rank 0 still has a request.
if rank == 0:
    seen["tokens"].append(finish(runner, request("a", prompts[0])).tokens["a"])
runner.close()
Path(sys.argv[3], f"{rank}.json").write_text(json.dumps(seen))
