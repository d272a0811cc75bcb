"""The adapter, sent by hand the tasks that FastDeploy's scheduler sends."""

import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from hpu_runner import ConfigError, ModelError, RequestError
from hpu_runner.integrations import fastdeploy as hooks
from hpu_runner.integrations.fastdeploy.requests import adopt_or_refuse, sampling_params
from hpu_runner.integrations.fastdeploy.runner import HPUModelRunner
from hpu_runner.integrations.fastdeploy.settings import runner_config
from tests.fastdeploy import stand_in
from tests.fastdeploy.stand_in import ScheduledDecodeTask, ScheduledPreemptTask, fd_config
from tests.oracle import expected
from tests.support.byte_tokenizer import END, STOP, VOCAB_SIZE
from tests.support.checkpoints_dense import write_dense
from tests.support.driving import finish, make_runner, prompt_of, request

FAILED, PREEMPTED = -3, -9
LONG, SHORT = prompt_of(45), prompt_of(6, seed=1)


@pytest.fixture(autouse=True)
def envs(monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith("fastdeploy.")]:
        monkeypatch.delitem(sys.modules, name)
    for name, module in stand_in.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HPU_RUNNER_BACKEND", "cpu")
    monkeypatch.setenv("HPU_PROFILE_LOG", "")  # and so restored after the adapter sets it
    return sys.modules["fastdeploy"].envs


class Worker:
    """FastDeploy's worker loop, and what its engine would hear, by slot."""

    def __init__(self, config, queue):
        self.queue, self.heard = queue, defaultdict(list)
        self.adapter = HPUModelRunner(
            fd_config=config, device="intel_hpu:0", device_id="0", rank=1, local_rank=0
        )
        self.adapter.load_model()
        self.adapter.update_share_input_block_num(num_gpu_blocks=64)
        self.adapter.capture_model()

    def turn(self, *tasks):
        if tasks:
            self.adapter.insert_tasks_v1(req_dicts=list(tasks), num_running_requests=4)
        if busy := self.adapter.not_need_stop():
            self.adapter.execute_model(list(tasks) or None)
        assert self.adapter.exist_prefill() == 0  # a chunk runs in the very next step
        for report in self.queue.reports():
            for slot, token in enumerate(report):
                if token != -1:
                    self.heard[slot].append(token)
        return busy

    def run(self, *tasks):
        self.turn(*tasks)
        while self.turn():
            pass
        return self.heard


@pytest.fixture
def start(checkpoint, envs):
    queue, workers = stand_in.TokenQueue(8002), []

    def start(folder=None, **changes):
        workers.append(Worker(fd_config(folder or checkpoint("llama"), **changes), queue))
        return workers[-1]

    yield start
    queue.remove()
    for worker in workers:
        worker.adapter.runner.close()


@pytest.fixture
def alone(checkpoint):
    """What the runner gives without the adapter, with the last token an end token."""
    runner = make_runner(checkpoint("llama"))

    def alone(prompt, max_tokens=12, **params):
        joining = request("a", prompt, max_tokens=max_tokens, min_tokens=1, **params)
        tokens = finish(runner, joining).tokens["a"][:-1]
        assert not {END, STOP} & set(tokens)
        return [*tokens, END]

    return alone


def prefill(slot, prompt, start=0, end=None, blocks=None, output=(), **options):
    return stand_in.Request(
        idx=slot,
        request_id=f"r{slot}",
        prompt_token_ids=prompt,
        block_tables=list(blocks or range(16 * slot, 16 * slot + 16)),
        eos_token_ids=[END, STOP],
        sampling_params=SimpleNamespace(**(stand_in.OPTIONS | options)),
        prefill_start_index=start,
        prefill_end_index=end or len(prompt) + len(output),
        output_token_ids=list(output),
    )


def test_chunks_run_beside_decoding_and_wait_for_the_scheduler(start, alone):
    worker = start()
    worker.turn(prefill(2, SHORT))
    worker.turn(prefill(0, LONG, end=32, blocks=range(4)))  # the whole budget
    assert len(worker.heard[2]) == 1
    worker.turn(prefill(0, LONG, 32, 44, blocks=range(6)))
    assert worker.run() == {2: alone(SHORT)}
    assert worker.run(prefill(0, LONG, start=44))[0] == alone(LONG)


def test_a_prefix_hit_reads_blocks_filled_in_the_same_step(start, alone):
    other = [*LONG[:16], 7, 8, 9]
    hit = prefill(0, other, start=16, blocks=[16, 17, 5, 6])
    assert start().run(hit, prefill(1, LONG[:20])) == {0: alone(other), 1: alone(LONG[:20])}


def test_a_model_with_windows_is_served_from_one_table(start, tmp_path_factory):
    folder = write_dense("gemma2", tmp_path_factory.mktemp("gemma2"))
    case = expected("dense")["gemma2"][1]  # its 13 + 11 tokens outgrow the window of 19
    assert start(folder).run(prefill(0, case["prompt"]))[0][:11] == case["tokens"][:11]


def test_decoding_pauses_until_blocks_come(start, alone):
    worker = start()
    assert worker.run(prefill(0, SHORT, blocks=[9]))[0] == alone(SHORT)[:3]
    assert worker.run(ScheduledDecodeTask(0, "r0", [9, 0, 4]))[0] == alone(SHORT)


def test_preemption_is_answered_once_and_a_seeded_request_resumes(start, alone):
    worker, options = start(), {"temperature": 0.9, "top_p": 0.8, "repetition_penalty": 1.3}
    worker.run(prefill(1, SHORT, blocks=[0], **options))
    *output, answer = worker.run(ScheduledPreemptTask(1, "r1")).pop(1)
    assert (len(output), answer) == (3, PREEMPTED)
    resumed = worker.run(prefill(1, SHORT, output=output, **options))[1]
    assert output + resumed == alone(SHORT, seed=7, **options)


def test_late_tasks_for_an_ended_request_are_ignored(start):
    worker = start()
    worker.run(prefill(0, SHORT, max_tokens=1))
    late = ScheduledDecodeTask(0, "r0", [1, 2, 3]), ScheduledPreemptTask(0, "r0")
    assert worker.run(*late) == {0: [END]}


def test_a_request_ends_at_max_model_len(start, alone):
    assert start(max_model_len=16).run(prefill(0, SHORT, max_tokens=99))[0] == alone(SHORT, 10)


def test_a_padded_stop_sequence_is_given_and_then_ended(start, alone):
    expected = alone(SHORT)
    stops = [[*expected[3:5], -1], [9, 9, 9]]
    heard = start().run(
        prefill(0, SHORT, stop_token_ids=stops),
        prefill(1, SHORT, stop_token_ids=stops, min_tokens=6),
    )
    assert heard == {0: [*expected[:5], END], 1: expected}


def test_token_zero_bad_words_and_the_models_own_end(start, alone):
    def favour(token):
        return {"logits_processors_args": {"logit_bias": {token: 100.0}}}

    first = alone(SHORT)[0]
    heard = start().run(
        prefill(0, SHORT, max_tokens=4, **favour(0)),
        prefill(1, SHORT, bad_words_token_ids=[first]),
        prefill(2, SHORT, **favour(STOP)),
    )
    assert heard[0] == [0, 0, 0, END]
    assert heard[1] == alone(SHORT, bad_words_token_ids=[[first]])
    assert heard[2] == [first, STOP]  # min_tokens is 1


@pytest.mark.parametrize(
    ("tail", "options", "why"),
    [
        ([VOCAB_SIZE], {}, "outside the vocabulary"),
        ([5], {"guided_regex": "a+"}, "structured output"),
        ([5], {"bad_words_token_ids": list(range(VOCAB_SIZE))}, "no token to pick"),
    ],
)
def test_a_bad_request_fails_alone_and_still_fills_its_cached_blocks(
    start, alone, caplog, tail, options, why
):
    worker, bad = start(), [*LONG[:20], *tail]
    worker.turn(prefill(0, bad, end=10, **options), prefill(1, SHORT))
    worker.turn(prefill(0, bad, start=10, **options))
    heard = worker.run(prefill(2, LONG, start=16, blocks=[0, 1, *range(32, 40)]))
    assert heard == {0: [FAILED], 1: alone(SHORT), 2: alone(LONG)}
    assert why in caplog.text


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"guided_json": {}}, "structured output"),
        ({"guided_json_object": True}, "structured output"),
        ({"logprobs": 0}, "log-probabilities"),
        ({"best_of": 2}, "best_of"),
        ({"reasoning_max_tokens": 5}, "reasoning"),
        ({"logits_processors_args": {"thinking_budget": 1}}, "thinking_budget"),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, "only text, not 'image_url'"),
        ({"stop_token_ids": [[VOCAB_SIZE]]}, "in stop_token_ids is outside"),
        ({"prompt_token_ids": [4, -1]}, "token -1 in the prompt"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_unsupported_options_are_refused_by_name(options, why):
    plain = stand_in.OPTIONS | {"prompt_token_ids": [4], "logprobs": False}
    assert sampling_params(plain, VOCAB_SIZE).temperature == 0
    with pytest.raises(RequestError, match=why):
        sampling_params(plain | options, VOCAB_SIZE)


def parse(body):
    """As FastDeploy's server does: the fields that it lacks are gone."""
    fields = {name: body.get(name, value) for name, value in stand_in.HTTP_FIELDS.items()}
    adopt_or_refuse(body, parsed := SimpleNamespace(**fields))
    return parsed


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ({"lora_path": "mine"}, "the field 'lora_path'"),
        ({"ignore_eos": True}, "the field 'ignore_eos'"),
        ({"tool_choice": "required"}, "the field 'tool_choice'"),
        ({"add_special_tokens": False}, "the field 'add_special_tokens'"),
        ({"response_format": SimpleNamespace(type="structural_tag")}, "structured output"),
        ({"guided_regex": "a+"}, "structured output"),
        ({"logit_bias": {"5": 1000}}, "less than or equal to 100"),
        ({"logit_bias": {"5": 1}, "logits_processors_args": {"logit_bias": {}}}, "not both"),
    ],
)
def test_no_field_of_an_http_body_is_ignored(body, why):
    with pytest.raises(RequestError, match=why):
        parse(body)


def test_openais_logit_bias_is_adopted_and_fields_that_ask_for_nothing_pass():
    idle = {"tool_choice": "auto", "ignore_eos": False, "lora_path": None, "functions": []}
    parsed = parse(idle | {"logit_bias": {"5": 1}})
    assert parsed.logits_processors_args == {"logit_bias": {"5": 1}}


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"method": "ngram"}, "speculative decoding"),
        ({"enable_mm": True}, "images"),
        ({"guided_decoding_backend": "xgrammar"}, "structured output"),
        ({"quantization": {"quantization": "wint4"}}, "--quantization"),
        ({"logits_processors": ["mine:Processor"]}, "--logits-processors"),
        ({"splitwise_role": "prefill", "swap_space": 2}, "--swap-space, or --splitwise-role"),
        ({"data_parallel_size": 2, "use_ep": True}, "FD_USE_GET_SAVE_OUTPUT_V1"),
        ({"max_model_len": 100}, "multiple of --block-size"),
    ],
)
def test_unsupported_settings_are_refused_by_name(changes, why):
    with pytest.raises(ConfigError, match=why):
        runner_config(fd_config("model", **changes))


def test_the_old_scheduler_is_refused(envs):
    envs.ENABLE_V1_KVCACHE_SCHEDULER = 0
    with pytest.raises(ConfigError, match="old scheduler"):
        runner_config(fd_config("model"))


def test_the_back_end_must_be_named(monkeypatch):
    monkeypatch.setenv("HPU_RUNNER_BACKEND", "auto")
    with pytest.raises(ConfigError, match="must name a back end"):
        runner_config(fd_config("model"))


def test_a_model_that_reads_its_prompt_whole_is_refused(checkpoint):
    with pytest.raises(ModelError, match="must read whole"):
        HPUModelRunner(fd_config(checkpoint("t5")), "cpu", "0", 1, 0)


def test_ranks_and_cards_are_mapped(monkeypatch):
    monkeypatch.setenv("HPU_RUNNER_BACKEND", "hpu")
    two = {"tensor_parallel_size": 2, "use_ep": True}
    config = runner_config(fd_config("model", **two, device_ids="4,5"))
    assert (config.tensor_parallel_size, config.enable_expert_parallel) == (2, True)
    assert (config.backend, config.device_id) == ("hpu", 4)
    with pytest.raises(ConfigError, match="consecutive"):
        runner_config(fd_config("model", **two, device_ids="0,2"))


def test_the_cache_is_sized_for_a_full_batch(start):
    adapter = start().adapter
    assert adapter.available_memory() // adapter.cal_theortical_kvcache() == 4 * (128 // 8 + 2)


def test_the_profile_log_is_in_fastdeploys_folder(start, monkeypatch):
    monkeypatch.delenv("HPU_PROFILE_LOG")
    worker = start()
    worker.run(prefill(0, SHORT, max_tokens=3))
    worker.adapter.runner.close()
    assert Path("log/hpu_model_runner_profile.log").read_text().count("Sampler execution") == 3


def test_the_hooks_do_nothing_unless_asked(monkeypatch):
    monkeypatch.delenv("HPU_RUNNER_BACKEND")
    hooks.on_import()  # either would raise: the stand-in has nothing to patch
    hooks.on_configure()


@pytest.mark.parametrize("hook", [hooks.on_import, hooks.on_configure])
def test_another_version_gets_a_clear_message(hook):
    with pytest.raises(ConfigError, match=r"version of FastDeploy is not supported: it has no \w"):
        hook()
