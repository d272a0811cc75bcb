"""Write harness.json: what lm-evaluation-harness gets from its own transformers model.

python -m tests.oracle.make_harness
"""

from pathlib import Path

from tests.oracle.make_expected import SCRATCH, write
from tests.support.checkpoints import write_checkpoint
from tests.support.harness_tasks import responses


def harness():
    model = write_checkpoint("llama", Path(SCRATCH.name, "llama"))
    for name, flags in {"plain": [], "chat": ["--apply_chat_template"]}.items():
        folder = Path(SCRATCH.name, name)
        folder.mkdir()
        yield name, [responses(folder, "hf", f"pretrained={model}", *flags)]


if __name__ == "__main__":
    write(harness)
