"""The released interface. A name may be added here; none may go, or change its arguments."""

import dataclasses
import inspect
import subprocess
import sys

import click
import pytest

import hpu_runner
from hpu_runner.cli.main import main

# Positional order counts, so fields are in order. After `*`, keywords only; `=` marks a default.
FIELDS = {
    "Request": "request_id prompt_token_ids sampling_params= block_tables= * output_token_ids= "
    "num_computed_tokens= token_type_ids=",
    "ModelForwardBatch": "* finished_request_ids= new_requests= new_block_ids= block_copies= "
    "num_scheduled_tokens=",
    "ModelRunnerOutput": "req_ids sampled_token_ids finish_reasons= errors= logprobs= "
    "prompt_logprobs= pooled=",
    "TokenLogprobs": "token_id logprob rank top",
    "Result": "* token_ids text finish_reason logprobs= top_logprobs= prompt_logprobs= "
    "prompt_top_logprobs= error=",
    "Delta": "index token_ids text result=",
    "Embedding": "embedding error=",
    "Score": "score error=",
    "Perplexity": "perplexity tokens",
}
KEYS = {
    "RunnerConfig": "model backend dtype quantization max_model_len max_num_seqs "
    "max_num_batched_tokens block_size num_blocks enable_prefix_caching enable_overlap "
    "tensor_parallel_size data_parallel_size enable_expert_parallel threads device_id "
    "bucket_plan strict_shapes",
    "SamplingParams": "max_tokens min_tokens temperature top_p top_k min_p seed "
    "repetition_penalty presence_penalty frequency_penalty stop stop_token_ids "
    "stop_token_sequences bad_words bad_words_token_ids logit_bias allowed_token_ids ignore_eos "
    "logprobs prompt_logprobs num_beams length_penalty",
}
PROPERTY = None
MEMBERS = {
    "Engine": {
        "__init__": "config",
        "from_pretrained": "model **settings",
        "generate": "prompts params=",
        "stream": "prompts params= * partial=",
        "embed": "texts * truncate=",
        "rerank": "query texts * truncate=",
        "perplexity": "text * window= stride= progress=",
        **dict.fromkeys(["stats", "close"], ""),
        **dict.fromkeys(["config", "device_seconds"], PROPERTY),
    },
    "ModelRunner": {
        "__init__": "config * apply_stop_rules= rank= rendezvous=",
        "from_config": "config * apply_stop_rules= rank= rendezvous=",
        "allocate_cache": "num_blocks=",
        "check_request": "request",
        "execute_model": "model_forward_batch=",
        "submit": "model_forward_batch=",
        **dict.fromkeys(["load_model", "cache_budget", "warm_up", "not_need_stop"], ""),
        **dict.fromkeys(["stats", "close"], ""),
        **dict.fromkeys(["block_bytes", "device_seconds"], PROPERTY),
        **dict.fromkeys(["forward_meta", "share_inputs"], PROPERTY),
    },
    "PendingStep": {"result": ""},
}
ERRORS = {
    "RunnerError": Exception,
    "ConfigError": ValueError,
    "ModelError": ValueError,
    "RequestError": ValueError,
    "DeviceError": RuntimeError,
}
FUNCTIONS = {
    "ops": {
        "install_simulator": "",
        "rebuild_padding_v3_1": "output batch_ids total_batch seq_lens_encoder is_prompt "
        "* encoder_starts=",
        "rebuild_padding_mixed_v3_1": "output batch_ids_encoder total_batch_encoder "
        "batch_ids_decoder total_batch_decoder seq_lens_encoder * encoder_starts=",
    },
    "profiling": {"report": "*logs"},
}
# A name of `KEYS` stands for a flag for each of its keys. Arguments are in capitals.
COMMANDS = {
    "generate": "RunnerConfig SamplingParams --chat --config --input --json --prompt --stats",
    "bench": "RunnerConfig SamplingParams --batch --chat --config --json --new-tokens "
    "--prompt-len --repeat --request-rate --workload",
    "perplexity": "RunnerConfig --config --input --json --stride --window",
    "embed": "RunnerConfig --config --input --json --truncate",
    "rerank": "RunnerConfig --config --input --json --query --truncate",
    "profile compare": "--json --threshold A B",
    "profile plan": "--budget --json --save LOGS",
    "profile report": "--html --json LOGS",
    "buckets": "RunnerConfig --config --json --save",
    "verify": "RunnerConfig --config --json",
}


def spelled(function):
    words = []
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + name + ("" if each.default is each.empty else "="))
    return " ".join(word for word in words if word != "self")


def test_the_package_exports_these_and_no_more():
    assert hpu_runner.__all__ == sorted([*FIELDS, *KEYS, *MEMBERS, *ERRORS, "ForwardMeta"])


@pytest.mark.parametrize("name", FIELDS)
def test_fields(name):
    record = getattr(hpu_runner, name)
    assert dataclasses.is_dataclass(record)
    assert spelled(record) == FIELDS[name]


@pytest.mark.parametrize("name", KEYS)
def test_keys(name):
    settings = getattr(hpu_runner, name)
    assert set(settings.model_fields) == set(KEYS[name].split())
    assert spelled(settings.replace) == "**changes"


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    found = {
        member: PROPERTY if isinstance(value, property) else spelled(value)
        for member, value in inspect.getmembers(getattr(hpu_runner, name))
        if not member.startswith("_") or member in MEMBERS[name]
    }
    assert found == MEMBERS[name]


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    assert {hpu_runner.RunnerError, ERRORS[name]} <= set(getattr(hpu_runner, name).__mro__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    module = getattr(hpu_runner, name)
    assert {each: spelled(getattr(module, each)) for each in module.__all__} == FUNCTIONS[name]


def test_what_a_runner_shows(checkpoint):
    config = hpu_runner.RunnerConfig(model=checkpoint("llama"), backend="cpu")
    runner = hpu_runner.ModelRunner.from_config(config)
    shown = [
        (runner, "config model_folder model_info"),
        (runner.model_info, "architecture job vocab_size max_positions eos_token_ids"),
        (runner.model_info, "decoder_start_token_id"),
        (runner.forward_meta, "total_batch_encoder total_batch_decoder seq_lens_encoder"),
        (runner.forward_meta, "batch_ids_encoder batch_ids_decoder"),
    ]
    for holder, names in shown:
        assert set(names.split()) <= set(dir(holder))
    assert " ".join(runner.share_inputs) == (
        "ids_remove_padding block_list_encoder block_indices_encoder "
        "block_list_decoder block_indices_decoder"
    )


def flags_by_command(group, path=()):
    found, context = {}, click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            found |= flags_by_command(command, (*path, name))
        else:
            found[" ".join((*path, name))] = {
                flag if flag.startswith("-") else flag.upper()
                for parameter in command.params
                for flag in parameter.opts
            }
    return found


def test_commands_and_flags():
    def expanded(word):
        keys = KEYS.get(word, "").replace("_", "-").split()
        return [f"--{key}" for key in keys] or [word]

    assert flags_by_command(main) == {
        name: {flag for word in words.split() for flag in expanded(word)}
        for name, words in COMMANDS.items()
    }


def test_no_public_name_imports_paddle():
    script = (
        "import sys; from hpu_runner import *; from hpu_runner.ops import *; "
        "from hpu_runner.profiling import *; sys.exit('paddle' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
