"""Write moe.json, for tests/support/checkpoints_moe.py, as `make_expected` writes greedy.json.

python -m tests.oracle.make_moe
"""

from pathlib import Path

import torch
import transformers

from tests.oracle.make_expected import SCRATCH, generate, random_tokens, rounded, score, write
from tests.support.checkpoints_moe import MOE, write_moe


def case(model, prompt, count):
    tokens, _ = generate(model, prompt, max_new_tokens=count, eos_token_id=-1)
    logprobs = rounded(score(model, prompt + tokens))
    result = {"prompt": prompt, "tokens": tokens, "logprobs": logprobs[-count:]}
    return result | ({"prompt_logprobs": logprobs[:-count]} if len(prompt) < 20 else {})


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    return model


def moe():
    for name in MOE:
        model = load(write_moe(name, Path(SCRATCH.name, name)))
        yield name, [case(model, random_tokens(n, n), 16) for n in (1, 13, 150)]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        write(moe)
