"""The adapter, sent by hand the tasks that FastDeploy's scheduler sends."""

import json
import re
import sys
from collections import defaultdict
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest

from hpu_runner import ConfigError, Engine, ModelError, RequestError, SamplingParams
from hpu_runner.integrations import fastdeploy as hooks
from hpu_runner.integrations.fastdeploy import reports
from hpu_runner.integrations.fastdeploy.admission import Admission
from hpu_runner.integrations.fastdeploy.bodies import adopt_or_refuse
from hpu_runner.integrations.fastdeploy.patching import around
from hpu_runner.integrations.fastdeploy.reader import Reader
from hpu_runner.integrations.fastdeploy.runner import HPUModelRunner
from hpu_runner.integrations.fastdeploy.settings import runner_config
from tests.fastdeploy import stand_in
from tests.fastdeploy.stand_in import ScheduledDecodeTask, ScheduledPreemptTask, fd_config
from tests.oracle import expected
from tests.support.byte_tokenizer import END, STOP, VOCAB_SIZE
from tests.support.checkpoints_dense import write_dense
from tests.support.driving import finish, make_runner, prompt_of, request

FAILED, PREEMPTED = "failed", -9
LONG, SHORT = prompt_of(45), prompt_of(6, seed=1)


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith("fastdeploy.")]:
        monkeypatch.delitem(sys.modules, name)
    for name, module in stand_in.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HPU_RUNNER_BACKEND", "cpu")
    monkeypatch.setenv("HPU_PROFILE_LOG", "")  # and so restored after the adapter sets it


class Worker:
    """FastDeploy's worker loop, and what its engine would hear, by slot."""

    def __init__(self, config):
        self.heard, self.entries = defaultdict(list), defaultdict(list)
        self.adapter = HPUModelRunner(
            fd_config=config, device="intel_hpu:0", device_id="0", rank=1, local_rank=0
        )
        self.adapter._send = self.hear
        self.adapter.load_model()
        self.adapter.update_share_input_block_num(num_gpu_blocks=64)
        self.adapter.capture_model()

    def turn(self, *tasks):
        if tasks:
            self.adapter.insert_tasks_v1(req_dicts=list(tasks), num_running_requests=4)
        if busy := self.adapter.not_need_stop():
            self.adapter.execute_model(list(tasks) or None)
        assert self.adapter.exist_prefill() == 0  # a chunk runs in the very next step
        return busy

    def hear(self, report):
        assert len({entry.slot for entry in report}) == len(report)
        for entry in report:
            self.heard[entry.slot].append(FAILED if entry.error else entry.token)
            self.entries[entry.slot].append(entry)

    def run(self, *tasks):
        self.turn(*tasks)
        while self.turn():
            pass
        return self.heard


@pytest.fixture
def start(checkpoint):
    workers = []

    def start(folder=None, **changes):
        workers.append(Worker(fd_config(folder or checkpoint("llama"), **changes)))
        return workers[-1]

    yield start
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


@pytest.fixture(scope="module")
def engine(checkpoint):
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def admit(checkpoint):
    model = SimpleNamespace(model=checkpoint("llama"), vocab_size=VOCAB_SIZE)
    usual = Admission(model, None)

    def admit(generation_config=None, **options):
        fields = stand_in.OPTIONS | {"prompt_token_ids": [4]} | options
        admission = Admission(model, generation_config) if generation_config else usual
        return admission.admit(fields, lambda: fields)

    return admit


def prefill(slot, prompt, start=0, end=None, blocks=None, output=(), **options):
    return stand_in.Request(
        idx=slot,
        request_id=f"r{slot}",
        prompt_token_ids=prompt,
        block_tables=list(blocks or range(16 * slot, 16 * slot + 16)),
        eos_token_ids=[END, STOP],
        sampling_params=stand_in.sampling_params(**options),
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
        ([5], {"of_a_later_version": 0.5}, "does not know the option of_a_later_version"),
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
    assert why in worker.entries[0][0].error
    assert why in caplog.text


def test_an_option_of_a_later_version_passes_while_it_is_off(start, alone):
    assert start().run(prefill(0, SHORT, of_a_later_version=0))[0] == alone(SHORT)


def test_a_later_versions_abort_is_answered_and_a_task_of_no_known_type_fails_alone(start, alone):
    kinds, worker = Enum("RequestType", ["ABORT", "NEW"]), start()
    worker.turn(*(prefill(slot, SHORT) for slot in range(3)))
    heard = worker.run(*(ScheduledPreemptTask(i, f"r{i}", kind) for i, kind in enumerate(kinds)))
    first = alone(SHORT)[0]
    assert heard == {0: [first, PREEMPTED], 1: [first, FAILED], 2: alone(SHORT)}


def test_ignore_eos_runs_to_the_length_and_allowed_tokens_hold(start):
    options = {"logit_bias": {STOP: 100.0}, "allowed_token_ids": [STOP, 9], "ignore_eos": True}
    assert start().run(prefill(0, SHORT, logits_processors_args=options))[0] == [9] * 11 + [END]


def test_seeded_choices_differ_and_are_the_standalone_engines(start, engine):
    options = {"n": 3, "seed": 7, "temperature": 1.0, "top_p": 1.0, "min_tokens": 11}
    tasks = [prefill(slot, SHORT, **options) for slot in range(3)]
    for number, task in enumerate(tasks, 3):  # as for the second prompt of a completion
        task.request_id = f"cmpl-my_id_{number}"
    heard = [tokens[:-1] for tokens in start().run(*tasks).values()]
    [result] = engine.generate([SHORT], SamplingParams(**options, max_tokens=11))
    assert heard == [choice.token_ids for choice in result.choices]
    assert len({tuple(tokens) for tokens in heard}) == 3


@pytest.mark.parametrize(
    ("given", "default", "top_k"), [(0, 1.0, 1), (None, 0.0, 1), (0.8, 0.0, 0), (None, 0.8, 0)]
)
def test_temperature_zero_is_greedy_whoever_sets_it(admit, given, default, top_k):
    assert admit(SimpleNamespace(temperature=default), temperature=given)["top_k"] == top_k


def test_logprobs_span_chunks_and_the_prompts_come_once(start, engine):
    worker, options = start(), {"logprobs": 2, "prompt_logprobs": 1, "max_tokens": 8}
    worker.turn(prefill(0, LONG, end=20, **options))
    worker.run(prefill(0, LONG, start=20, blocks=range(6), **options))
    *output, _ = worker.run(ScheduledPreemptTask(0, "r0"))[0]
    worker.turn(prefill(0, LONG, end=30, output=output, **options))
    worker.run(prefill(0, LONG, start=30, output=output, **options))
    first, *others, end = [entry for entry in worker.entries[0] if entry.token != PREEMPTED]

    [alone] = engine.generate([LONG], SamplingParams(**options | {"max_tokens": 7}))
    assert [values[0] for _, values, _ in first.prompt_logprobs] == alone.prompt_logprobs
    assert [ids[0] for ids, _, _ in first.prompt_logprobs] == LONG[1:]
    rows = [entry.logprobs for entry in (first, *others)]
    assert [dict(zip(ids[1:], x[1:], strict=True)) for ids, x, _ in rows] == alone.top_logprobs
    assert not any(entry.prompt_logprobs for entry in others)
    assert end.logprobs is None  # it was not sampled


def guided(admit, **fields):
    admitted = admit(**fields)
    assert not any(admitted[name] for name in fields)
    return {"logits_processors_args": admitted["logits_processors_args"], "max_tokens": 40}


SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False


@pytest.mark.parametrize(
    ("theirs", "ours", "pattern"),
    [
        ({"guided_regex": "[a-f]{6}"}, {"regex": "[a-f]{6}"}, "[a-f]{6}"),
        ({"guided_choice": ["north", "south"]}, {"choice": ["north", "south"]}, "north|south"),
        ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}, '{"a": ?(true|false)}'),
    ],
)
def test_a_constraint_holds_through_a_preemption(start, admit, engine, theirs, ours, pattern):
    worker, options = start(method="ngram"), guided(admit, **theirs)
    worker.run(prefill(0, SHORT, blocks=[0], **options), prefill(1, SHORT))
    *output, _ = worker.run(ScheduledPreemptTask(0, "r0")).pop(0)
    *rest, end = worker.run(prefill(0, SHORT, output=output, **options))[0]
    assert (len(output), end) == (3, END)
    assert re.fullmatch(pattern, engine.tokenizer.decode(output + rest))
    assert output + rest == engine.generate([SHORT], SamplingParams(**ours))[0].token_ids


def test_reasoning_ends_at_its_limit_and_a_grammar_begins_there(start, admit, alone, engine):
    think_end, options = 200, guided(admit, guided_regex="yes") | {"reasoning_max_tokens": 4}
    heard = start(think_end_id=think_end, reasoning_parser="qwen3").run(
        prefill(0, SHORT, **options), prefill(1, SHORT, reasoning_max_tokens=4)
    )
    thought = [*alone(SHORT)[:4], think_end]
    assert heard[0] == [*thought, *engine.tokenizer.encode("yes", add_special_tokens=False), END]
    assert heard[1] == thought + alone(SHORT + thought, 7)
    assert start().run(prefill(0, SHORT, reasoning_max_tokens=4))[0] == alone(SHORT)


def test_drafts_change_no_token_and_stop_at_blocks_lengths_and_stops(start, alone):
    options = {"allowed_token_ids": [8, 9], "logit_bias": {8: 0.5}}
    worker, tokens = start(method="ngram", num_speculative_tokens=5), alone(SHORT, 60, **options)
    options = {"logits_processors_args": options, "max_tokens": 60, "logprobs": 0}
    heard = worker.run(
        prefill(0, SHORT, blocks=range(4), **options),
        prefill(1, SHORT, stop_token_ids=[tokens[:40]], **options),
    )
    assert heard == {0: tokens[: 33 - len(SHORT)], 1: [*tokens[:40], END]}
    assert worker.run(ScheduledDecodeTask(0, "r0", list(range(12))))[0] == tokens
    assert [entry.logprobs[0] for entry in worker.entries[0][:-1]] == [[t] for t in tokens[:-1]]
    assert worker.adapter.runner.stats()["accepted_tokens"] > 20


def test_reports_cross_the_socket_from_the_first_rank_and_leave_no_file(monkeypatch):
    monkeypatch.setattr(reports, "_FOLDER", Path())
    first, second = (fd_config("m", tensor_parallel_rank=i).parallel_config for i in range(2))
    heard, sender = iter(reports.Receiver(first)), reports.Sender(first)
    reports.Sender(second).send([reports.Entry(1, 1)])
    report = [reports.Entry(3, 0, logprobs=[[0], [-float("inf")], 1]), reports.Entry(0, 2, "a\nb")]
    sender.send(report)
    del sender
    assert list(heard) == [report]
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"structural_tag": "{}"}, "structural tags"),
        ({"guided_regex": "("}, "cannot be compiled"),
        ({"guided_json": "{"}, "not JSON"),
        ({"guided_json_object": True, "guided_regex": "a"}, "cannot be combined"),
        ({"logits_processors_args": {"translated_grammar": "{}"}}, "translated_grammar"),
        ({"logprobs": True, "temp_scaled_logprobs": True}, "raw log-probabilities"),
        ({"best_of": 2}, "best_of"),
        ({"logits_processors_args": {"thinking_budget": 1}}, "thinking_budget"),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, "only text, not 'image_url'"),
        ({"stop_token_ids": [[VOCAB_SIZE]]}, "in stop_token_ids is outside"),
        ({"prompt_token_ids": [4, -1]}, "token -1 in the prompt"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_unsupported_options_are_refused_by_name(admit, options, why):
    with pytest.raises(RequestError, match=why):
        admit(**options)


def parse(body):
    """As FastDeploy's server does: the fields that it lacks are gone."""
    fields = {name: body.get(name, value) for name, value in stand_in.HTTP_FIELDS.items()}
    adopt_or_refuse(body, parsed := SimpleNamespace(**fields))
    return parsed


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ({"lora_path": "mine"}, "ignore 'lora_path'"),
        ({"use_beam_search": True}, "ignore 'use_beam_search'"),
        ({"tool_choice": "required"}, "ignore 'tool_choice'"),
        ({"response_format": SimpleNamespace(type="structural_tag")}, "structural tags"),
        ({"tool_choice": {"type": "function"}}, "ignore 'tool_choice'"),
        ({"logit_bias": {"5": 1000}}, "less than or equal to 100"),
        ({"logit_bias": {"5": 1}, "logits_processors_args": {"logit_bias": {}}}, "not both"),
    ],
)
def test_a_field_whose_loss_would_change_the_answer_is_refused(body, why):
    with pytest.raises(RequestError, match=why):
        parse(body)


def test_fields_that_change_no_answer_pass():
    benchmarks = {"max_model_len": 32768, "kv_cache_ratio": 0.75, "do_sample": True}
    clients = {"parallel_tool_calls": False, "service_tier": "auto", "prompt_cache_key": "a"}
    idle = {"skip_special_tokens": False, "tool_choice": "auto", "lora_path": None, "functions": []}
    assert vars(parse(benchmarks | clients | idle)) == stand_in.HTTP_FIELDS


@pytest.mark.parametrize(
    ("body", "field", "value"),
    [
        ({"logit_bias": {"5": 1}}, "logits_processors_args", {"logit_bias": {"5": 1}}),
        ({"ignore_eos": True}, "logits_processors_args", {"ignore_eos": True}),
        ({"do_sample": False, "temperature": 0.6}, "temperature", 0),
        ({"tool_choice": "none", "tools": [{}]}, "tools", None),
        ({"logprobs": True}, "top_logprobs", 0),
    ],
)
def test_fields_that_fastdeploy_drops_are_said_in_its_own(body, field, value):
    assert getattr(parse(body), field) == value


FP8 = "tensor_wise_fp8"
MIXED = {"quantization": "mix_quant", "dense_quant_type": FP8, "moe_quant_type": FP8}
FP8_CACHE = {"kv_cache_quant_type": "float8_e4m3"}


@pytest.mark.parametrize(
    ("backend", "changes", "wanted"),
    [
        ("cpu", {"quantization": "wint8"}, ("int8", "auto", None)),
        ("cpu", {"quantization_config": {"quant_method": "awq"}}, (None, "auto", None)),
        ("cpu", {"quantization_config": MIXED | FP8_CACHE}, (None, "auto", None)),
        ("sim", {"quantization_config": MIXED | FP8_CACHE}, (None, "fp8", None)),
        ("sim", {"quantization": {"quantization": FP8}}, ("fp8", "auto", "model_measurement.txt")),
        ("sim", {"quantization": MIXED | FP8_CACHE | {"calibration": "a"}}, ("fp8", "fp8", "a")),
    ],
)
def test_quantization_is_passed_on(monkeypatch, backend, changes, wanted):
    monkeypatch.setenv("HPU_RUNNER_BACKEND", backend)
    Path("model_measurement.txt").touch()
    config = runner_config(fd_config("model", **changes))
    assert (config.quantization, config.kv_cache_dtype, config.calibration) == wanted


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"method": "mtp"}, "speculative decoding by mtp"),
        ({"enable_mm": True}, "images"),
        ({"logprobs_mode": "processed_logits"}, "--logprobs-mode"),
        ({"quantization": {"quantization": "w4afp8"}}, "--quantization"),
        ({"quantization": MIXED | {"moe_quant_type": "wint4"}}, "for all layers"),
        ({"logits_processors": ["mine:Processor"]}, "--logits-processors"),
        ({"splitwise_role": "prefill", "swap_space": 2}, "--swap-space, or --splitwise-role"),
    ],
)
def test_unsupported_settings_are_refused_by_name(changes, why):
    with pytest.raises(ConfigError, match=why):
        runner_config(fd_config("model", **changes))


def test_a_version_without_a_refused_feature_is_served():
    config = fd_config("model")
    del config.routing_replay_config, config.model_config.enable_entropy
    assert runner_config(config) == runner_config(fd_config("model"))


def test_a_version_that_waits_for_a_preemptions_answer_is_left_to_do_so(monkeypatch):
    monkeypatch.setattr(reports, "_FOLDER", Path())
    monkeypatch.setitem(sys.modules, "fastdeploy.config", SimpleNamespace(PREEMPTED_TOKEN_ID=-9))
    heard = []
    processor = SimpleNamespace(  # with neither `_reschedule_preempt_task` nor a scheduler to patch
        cfg=fd_config("model"),
        postprocess=lambda batch_result, mtype=3: None,
        _process_batch_output=lambda: heard.extend(processor.output_tokens.numpy()[:, 0]),
    )
    Reader(processor).hear([reports.Entry(2, PREEMPTED), reports.Entry(0, 0)])
    assert heard == [1, 3, 0, -1, PREEMPTED]


def test_a_patch_checks_the_arguments_that_it_names():
    def patch(method, function):
        around(owner := SimpleNamespace(run=method), "run")(function)
        return owner.run

    assert patch(lambda a, new=1: a + new, lambda stock, a, *more: 2 * stock(a, *more))(3, 2) == 10
    for method in (lambda: 0, lambda b: 0, lambda a, new: 0):
        with pytest.raises(ConfigError, match=r"its run takes \(.*\), not \(a\)"):
            patch(method, lambda stock, a: 0)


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
    adapter = start(max_model_len=100).adapter
    assert adapter.available_memory() // adapter.cal_theortical_kvcache() == 4 * (13 + 2)


def test_the_simulated_card_serves_while_fastdeploy_keeps_to_the_cpu(start, monkeypatch):
    monkeypatch.setenv("HPU_RUNNER_BACKEND", "sim")
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    only = {"logits_processors_args": {"allowed_token_ids": [9]}, "max_tokens": 3}
    with paddle.device.device_guard("cpu"):
        assert start().run(prefill(0, SHORT, **only))[0] == [9, 9, END]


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
