"""A tiny ERNIE 4.5 in Paddle's layout, with what FastDeploy's own ERNIE code asks of one."""

from tests.support.byte_tokenizer import VOCAB_SIZE
from tests.support.checkpoints import write_json
from tests.support.ernie_paddle import ADDED, CORPUS, write_paddle, write_sentencepiece

ERNIE = {"max_position_embeddings": 131072}


def write_ernie_tokenizer(folder):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    write_sentencepiece(folder, CORPUS, vocab_size=VOCAB_SIZE - len(ADDED), byte_fallback=False)
    write_json(folder / "generation_config.json", {"eos_token_id": 2})


def write_ernie(folder):
    write_ernie_tokenizer(write_paddle("ernie4_5_moe", folder, **ERNIE))
    return folder
