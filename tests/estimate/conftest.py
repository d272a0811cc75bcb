import gc
import json

import pytest
from click.testing import CliRunner

from hpu_runner.cli.main import main
from hpu_runner.model_runner.remedies import empty_card


@pytest.fixture(autouse=True)
def leave_the_card_empty():
    import paddle  # noqa: F401

    gc.freeze()  # or each emptying of the card would scan all that earlier tests have left
    yield
    empty_card()
    gc.unfreeze()


@pytest.fixture
def llama(tmp_path):
    """`llama(**changes)` is a folder with nothing but the config.json of Llama-3.1-8B."""

    def write(**changes):
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        rest = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072}
        (tmp_path / "config.json").write_text(json.dumps(sizes | heads | rest | changes))
        return tmp_path

    return write


@pytest.fixture
def command():
    """`command("estimate", model=...)` runs in this process, with a flag for each keyword."""

    def invoke(name, *arguments, **settings):
        for key, value in settings.items():
            flag = f"--{key.replace('_', '-')}"
            arguments += () if value is None else (flag,) if value is True else (flag, value)
        return CliRunner().invoke(main, [name, *map(str, arguments)], catch_exceptions=False)

    return invoke


@pytest.fixture
def estimate(command):
    def invoke(model, **settings):
        result = command("estimate", "--json", model=model, **settings)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return invoke
