"""Write dense.json, for tests/support/checkpoints_dense.py, as `make_expected` writes greedy.json.

python -m tests.oracle.make_dense
"""

from pathlib import Path

import torch
import transformers

from tests.oracle.make_expected import SCRATCH, greedy_case, random_tokens, write
from tests.support.checkpoints_dense import DENSE, write_dense


def dense():
    for name in DENSE:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            write_dense(name, Path(SCRATCH.name, name)),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        missing = [key for key in report["missing_keys"] if "language_model" in key]
        assert not (missing if name == "gemma3" else report["missing_keys"]), report
        yield name, [greedy_case(model, random_tokens(n, n), 20) for n in (1, 13, 150)]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        write(dense)
