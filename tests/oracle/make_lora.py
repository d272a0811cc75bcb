"""Write lora.json: what PEFT makes of the adapters of tests/support/adapters.py.

python -m tests.oracle.make_lora
"""

import warnings
from pathlib import Path

import peft
import torch
import transformers

from tests.oracle.make_expected import SCRATCH, greedy_case, random_tokens, write
from tests.support.adapters import write_adapters
from tests.support.checkpoints import write_checkpoint
from tests.support.checkpoints_dense import DENSE, write_dense


def lora():
    for name in ("llama", "qwen2", "qwen3", "phi3", "gemma2", "gpt2"):
        folder = (write_dense if name in DENSE else write_checkpoint)(
            name, Path(SCRATCH.name, name)
        )
        cases = []
        for at, (adapter, files) in enumerate(
            [(None, None), *write_adapters(folder, folder).items()]
        ):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager"
            )
            if files:
                model = peft.PeftModel.from_pretrained(model, files).get_base_model()
            cases.append({"lora": adapter} | greedy_case(model, random_tokens(5 + 9 * at, at), 10))
        yield name, cases


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")  # of patterns that are there to match nothing
    with torch.no_grad():
        write(lora)
