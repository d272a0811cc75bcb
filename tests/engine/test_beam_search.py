import pytest

from hpu_runner import SamplingParams
from tests.oracle import expected
from tests.support.byte_tokenizer import END, STOP

ROOMY = {}
TIGHT = {"block_size": 4, "num_blocks": 63, "max_num_batched_tokens": 40, "max_num_seqs": 64}


def params_of(case):
    keys = ("num_beams", "length_penalty", "max_tokens")
    return SamplingParams(**{key: case[key] for key in keys}, logprobs=0)


@pytest.mark.parametrize(
    "settings",
    [ROOMY, TIGHT, TIGHT | {"enable_overlap": True, "enable_prefix_caching": False}],
    ids=["roomy", "tight", "overlapped"],
)
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_beams_equal_transformers_beside_an_ordinary_request(engine_for, name, settings):
    cases, engine = expected("beams")[name], engine_for(name, **settings)
    greedy = expected("greedy")[name][1]
    ordinary, *results = engine.generate(
        [case["prompt"] for case in (greedy, *cases)],
        [SamplingParams(max_tokens=20, ignore_eos=True), *map(params_of, cases)],
    )
    assert ordinary.token_ids == greedy["tokens"]
    for case, result in zip(cases, results, strict=True):
        assert result.token_ids == case["tokens"]
        score = sum(result.logprobs) / len(result.logprobs) ** case["length_penalty"]
        assert score == pytest.approx(case["score"], rel=1e-3)
        ended = case["tokens"][-1] in ((END, STOP) if name == "llama" else (END,))
        assert result.finish_reason == ("stop" if ended else "length")
    assert (engine.stats()["preemptions"] > 0) == (settings is not ROOMY)


def test_beams_share_the_prompts_blocks_and_run_it_once(engine_for):
    # 10 blocks for the prompt, and one for each beam: copies of the prompt would take 44.
    engine = engine_for("llama", block_size=8, num_blocks=14)
    params = SamplingParams(num_beams=4, max_tokens=6, ignore_eos=True)
    [result] = engine.generate([list(range(83))], params)
    assert len(result.token_ids) == 6
    assert engine.stats()["scheduled_tokens"] == 83 + 5 * 4


def test_min_tokens_holds_off_the_end(engine_for):
    case = min(expected("beams")["llama"], key=lambda case: len(case["tokens"]))
    params = params_of(case).replace(min_tokens=len(case["tokens"]))
    [result] = engine_for("llama").generate([case["prompt"]], params)
    assert len(result.token_ids) > len(case["tokens"])
    assert not {END, STOP} & set(result.token_ids[:-1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": 0.5}, "cannot be combined with temperature"),
        ({"stop": "x"}, "cannot be combined with stop"),
        ({"num_beams": 5}, "exceeds max_num_seqs"),
        ({"max_tokens": 200}, "need 26 KV blocks"),
        ({"stop_token_ids": range(100)}, "the limit is 64"),
    ],
)
def test_what_beam_search_cannot_do_is_refused(engine_for, options, cause):
    params = SamplingParams(**{"num_beams": 2, "max_tokens": 4, **options})
    [result] = engine_for("llama", max_num_seqs=4, num_blocks=8).generate(["a"], params)
    assert cause in result.error
