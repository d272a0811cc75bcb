"""The harness's own program, which has to find our model by itself."""

import pytest

from tests.oracle import expected
from tests.support.harness_tasks import responses


@pytest.mark.parametrize(
    ("name", "flags"), [("plain", ["--trust_remote_code"]), ("chat", ["--apply_chat_template"])]
)
def test_every_request_gets_what_its_transformers_model_gives(checkpoint, tmp_path, name, flags):
    ours = responses(tmp_path, "hpu-runner", f"model={checkpoint('llama')},backend=cpu", *flags)
    [theirs] = expected("harness")[name]

    def numbers(found):
        return [*(float(logprob) for logprob, _ in found["choice"]), *map(float, found["rolling"])]

    assert numbers(ours) == pytest.approx(numbers(theirs), rel=1e-5)
    assert [greedy for _, greedy in ours["choice"]] == [greedy for _, greedy in theirs["choice"]]
    assert ours["generation"] == theirs["generation"]
