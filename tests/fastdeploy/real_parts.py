"""FastDeploy's own config, requests, scheduler and token reader, in one process with the adapter.

test_real.py runs these in a process of their own, since the patches cannot be taken off.
"""

import dataclasses
import pickle
import sys
import time
from collections import deque
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastdeploy import envs
from fastdeploy.engine import request as fd_request
from fastdeploy.engine.args_utils import EngineArgs
from fastdeploy.engine.sched import resource_manager_v1
from fastdeploy.entrypoints.openai import protocol
from fastdeploy.input.preprocess import InputPreprocessor
from fastdeploy.output.token_processor import TokenProcessor

from hpu_runner import ConfigError, Engine, SamplingParams
from hpu_runner.integrations.fastdeploy.reader import Reader
from hpu_runner.integrations.fastdeploy.reports import Entry
from hpu_runner.integrations.fastdeploy.requests import KNOWN_OPTIONS
from hpu_runner.integrations.fastdeploy.runner import HPUModelRunner
from hpu_runner.integrations.fastdeploy.settings import REFUSED
from tests.fastdeploy import stand_in
from tests.support.byte_tokenizer import END, STOP, VOCAB_SIZE
from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.driving import prompt_of

LIMITS = {"max_model_len": 160, "block_size": 16, "max_num_batched_tokens": 100}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_checkpoint("llama", tmp_path_factory.mktemp("llama")))


def configure(model, **changes):
    return EngineArgs(model=model, **LIMITS | changes).create_engine_config()


class Loop:
    """The engine's threads and the worker, taking turns. The engine hears `lag` turns late."""

    def __init__(self, config):
        self.text = InputPreprocessor(config.model_config).create_processor()
        self.scheduler = resource_manager_v1.ResourceManagerV1(8, config, 1, "mixed")
        self.results, self.tasks = [], []
        sink = SimpleNamespace(put_results=self.results.extend)
        processor = TokenProcessor(config, sink, None, None)
        processor.set_resource_manager(self.scheduler)
        self.reader, self.on_the_way = Reader(processor), deque()
        self.adapter = HPUModelRunner(config, "cpu", "0", 1, 0)
        self.adapter._send = lambda report: report and self.on_the_way[-1].append(report)
        self.adapter.load_model()
        self.adapter.update_share_input_block_num(config.cache_config.total_block_num)

    def add(self, name, prompt, **options):
        fields = {"request_id": name, "prompt_token_ids": prompt, "temperature": 0, **options}
        self.text.process_request_dict(fields, LIMITS["max_model_len"])
        request = fd_request.Request.from_dict(fields | {"prompt_token_ids_len": len(prompt)})
        for field in dataclasses.fields(request.metrics):
            if field.name.endswith("_time"):
                setattr(request.metrics, field.name, time.time())
        self.scheduler.add_request(request)
        for future in request.async_process_futures:
            future.result()

    def run(self, lag=0):
        self.on_the_way += [[]] * lag
        for _ in range(3000):
            tasks = pickle.loads(pickle.dumps(self.scheduler.schedule()[0]))
            self.tasks += tasks
            self.on_the_way.append([])
            self.adapter.insert_tasks_v1(tasks)
            if self.adapter.not_need_stop():
                self.adapter.execute_model(tasks)
            for report in self.on_the_way.popleft():
                self.reader.hear(report)
            self.scheduler.finish_execution_pool.submit(int).result()
            if not self.scheduler.requests:
                return
        raise AssertionError("the requests never ended")

    def tokens(self, name):
        results = [result for result in self.results if result.request_id == name]
        return [token for result in results for token in result.outputs.token_ids]


@pytest.fixture
def loop(model, request):
    loop = Loop(configure(model, num_gpu_blocks_override=20, **getattr(request, "param", {})))
    yield loop
    loop.adapter.runner.close()


def test_the_documented_install_names_the_versions_that_are_tested():
    listed = (Path(__file__).parents[2] / "scripts/fastdeploy-requirements.txt").read_text().split()
    for package in ("numpy", "paddleformers", "paddlepaddle", "tokenizers", "transformers"):
        assert f"{package}=={version(package)}" in listed


def test_the_stand_in_has_only_real_fields(model):
    config = configure(model)
    for part, values in stand_in.CONFIG.items():
        for key, value in values.items():
            real = getattr(getattr(config, part), key)
            assert value is None or isinstance(real, type(value)), key
    assert {name: getattr(envs, name) for name in stand_in.ENVS} == stand_in.ENVS
    request = fd_request.Request.from_dict({"request_id": "a"})
    assert {field.name for field in dataclasses.fields(stand_in.Request)} <= set(vars(request))
    assert set(stand_in.OPTIONS) <= set(vars(request.sampling_params))
    assert set(stand_in.HTTP_FIELDS) <= set(protocol.ChatCompletionRequest.model_fields)
    assert set(vars(request.sampling_params)) == KNOWN_OPTIONS
    attrgetter(*REFUSED)(config)  # a misspelt one would never be refused
    for task in (stand_in.ScheduledDecodeTask, stand_in.ScheduledPreemptTask):
        real = getattr(resource_manager_v1, task.__name__)
        assert list(task.__annotations__) == list(real.__annotations__)
        assert task.task_type.value == real.task_type.value


NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}}


@pytest.mark.parametrize(
    ("lag", "loop"), [(0, {}), (3, {}), (20, {}), (3, NGRAM)], indirect=["loop"]
)
def test_tokens_are_the_standalone_engines_however_late_they_are_heard(model, loop, lag):
    # The first two leave 10 tokens of the budget, on which the stock scheduler hangs.
    prompts = [prompt_of(90), prompt_of(50, 1), *(prompt_of(n, n % 2) for n in range(33, 110, 13))]
    for index, prompt in enumerate(prompts):
        loop.add(str(index), prompt, max_tokens=50, min_tokens=50)
    loop.run(lag)

    params = SamplingParams(max_tokens=49, min_tokens=49)
    for index, alone in enumerate(Engine.from_pretrained(model).generate(prompts, params)):
        assert loop.tokens(str(index)) == [*alone.token_ids, END]
    prefills = [task for task in loop.tasks if task.task_type.name == "PREFILL"]
    assert any(task.prefill_end_index < task.need_prefill_tokens for task in prefills)
    assert any(task.num_cached_tokens for task in prefills)
    assert any(task.output_token_ids for task in prefills)  # resumed
    runner = loop.adapter.runner
    assert bool(runner.stats().get("accepted_tokens")) == bool(runner.config.speculative_method)


def test_a_preempted_request_waits_for_its_last_token(loop):
    loop.add("a", [5])
    scheduler, reader = loop.scheduler, loop.reader
    [request], _ = scheduler.schedule()
    scheduler._trigger_preempt(request, 999, [], [])

    def hear(slot, token):
        reader.hear([Entry(slot, token)])
        return len(scheduler.waiting)

    # The first two were sent before the runner knew.
    assert [hear(1, 8), hear(0, 7), hear(0, -9)] == [0, 0, 1]
    assert request.output_token_ids == [7]


def test_token_zero_and_a_failure_arrive(loop):
    loop.add("zero", [5], max_tokens=4, logits_processors_args={"logit_bias": {"0": 100}})
    loop.add("none", [5], bad_words_token_ids=list(range(VOCAB_SIZE)))
    loop.run()
    assert loop.tokens("zero") == [0, 0, 0, END]
    [failure] = [result for result in loop.results if result.request_id == "none"]
    assert failure.error_code == 500 and "no token to pick" in failure.error_msg
    assert loop.text.eos_token_ids == [END, STOP]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"speculative_config": {"method": "mtp"}}, "speculative decoding"),
        ({"quantization": {"quantization": "w4afp8"}}, "--quantization"),
        ({"enable_early_stop": True}, "--enable-early-stop"),
        ({"swap_space": 1}, "--swap-space"),
    ],
)
def test_settings_are_refused_before_any_worker_starts(model, changes, why):
    with pytest.raises(ConfigError, match=why):
        configure(model, **changes)


def test_a_version_that_lacks_a_needed_setting_is_refused(model):
    config = configure(model)
    del config.parallel_config.use_ep
    with pytest.raises(ConfigError, match="not supported: it has no setting use_ep"):
        config.postprocess()


def test_the_checkpoints_temperature_of_zero_is_greedy(tmp_path):
    write_json(write_checkpoint("llama", tmp_path) / "generation_config.json", {"temperature": 0.0})
    text = InputPreprocessor(configure(str(tmp_path)).model_config).create_processor()
    request = text.process_request_dict({"request_id": "a", "prompt_token_ids": [5]}, 160)
    assert request["top_k"] == 1


def test_an_offline_request_keeps_its_constraint_and_spares_the_callers_options(loop):
    request = fd_request.Request.from_dict({"request_id": "a", "prompt": "b", "guided_regex": "c"})
    shared = request.sampling_params
    shared.temperature = 0
    loop.text.process_request(request, 160)
    assert (request.get("top_k"), request.guided_regex) == (1, None)
    assert request.get("logits_processors_args")
    assert (shared.top_k, shared.temperature, shared.logits_processors_args) == (0, 0, None)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short"]))
