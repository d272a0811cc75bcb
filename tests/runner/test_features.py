"""How features plug into the step."""

import multiprocessing

import pytest

from hpu_runner import ModelForwardBatch
from hpu_runner.model_runner import runner as runner_module
from hpu_runner.model_runner.feature import Feature
from hpu_runner.model_runner.features import FEATURES
from hpu_runner.model_runner.features.sampling import SAMPLED
from tests.support.driving import finish, make_runner, prompt_of, request, tokens_of


class Chosen(Feature):
    """Forces `token` on the requests whose id starts with "chosen"."""

    token, steps = 0, 0

    def join(self, slot, request):
        return request.request_id.startswith("chosen")

    def add_sampling(self, prepared):
        self.steps += 1
        for output, _ in prepared.outputs.get(SAMPLED, ()):
            output.sampling.forced = output.rows * 0 + self.token


@pytest.fixture
def plugged(checkpoint, monkeypatch):
    def make(**settings):
        monkeypatch.setattr(runner_module, "FEATURES", (*FEATURES, Chosen))
        runner = make_runner(checkpoint("llama"), **settings)
        return runner, runner._ready().requests.features[-1]

    return make


def test_a_feature_is_called_only_while_a_request_uses_it(plugged):
    runner, feature = plugged()
    finish(runner, request("plain", prompt_of(3)))
    assert feature.steps == 0
    finish(runner, request("chosen", [5], [20], max_tokens=3), request("plain", prompt_of(3)))
    assert feature.steps == 3


@pytest.mark.parametrize("backend", ["cpu", "reference", "sim"])
def test_sampling_settings_can_come_after_the_model_is_launched(plugged, backend, monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    runner, feature = plugged(backend=backend, dtype="bfloat16")
    executor = runner._ready()
    batch = ModelForwardBatch(
        new_requests=[request("chosen", prompt_of(3))], num_scheduled_tokens={"chosen": 3}
    )
    launched = executor.forward(batch, late_sampling=True)
    assert list(launched.states) == ["forward"] and feature.steps == 0
    feature.token = 77
    assert tokens_of(executor.sample(launched).result()) == {"chosen": [77]}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_processes_draw_their_own_seeds(checkpoint):
    runner, fork = make_runner(checkpoint("llama"), threads=1), multiprocessing.get_context("fork")
    answers = fork.SimpleQueue()

    def answer():
        answers.put(finish(runner, request("a", [5], temperature=50)).tokens["a"])

    children = [fork.Process(target=answer) for _ in range(2)]
    for child in children:
        child.start()
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    assert answers.get() != answers.get()
