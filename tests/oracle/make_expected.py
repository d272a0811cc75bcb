"""Write the expected values with transformers, in float32, a request at a time.

Needs torch and transformers, and nothing of hpu_runner. From the repository's root:

    python -m tests.oracle.make_expected [TOPIC ...]

A name with a slash is a model on the hub; the others are tests/support/checkpoints.py's. An
encoder-decoder's `prompt` is its source text alone, without the decoder's start token.
"""

import copy
import functools
import itertools
import json
import math
import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.t5.modeling_t5 import T5Attention

from tests.support.byte_tokenizer import END, START, VOCAB_SIZE
from tests.support.checkpoints import MODELS, write_checkpoint

SCRATCH = tempfile.TemporaryDirectory()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The lighthouse keeper climbed the stairs at dusk, as she had every evening for eleven years. "
    "She trimmed the wick, wiped the salt from the glass, and wrote the weather in her book. "
    "That night the wind turned to the north, and a ship that she did not know came round the"
)
T5_PROMPTS = ["translate English to German: The house is wonderful.", f"summarize: {STORY} point."]
REAL_PROMPTS = {
    SMOLLM2: ["Once upon a time", STORY],
    "distilbert/distilgpt2": ["Once upon a time", STORY],
    "openai-community/gpt2": ["Once upon a time", STORY],
    "google-t5/t5-small": T5_PROMPTS,
    "google/flan-t5-small": T5_PROMPTS,
}
QUERY = "How many people live in Berlin?"
PASSAGES = ["Berlin has about 3.7 million inhabitants.", "Ein Café in 北京.", STORY]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@functools.lru_cache(maxsize=1)
def load(name):
    where = name if "/" in name else write_checkpoint(name, Path(SCRATCH.name, name))
    architecture = transformers.AutoConfig.from_pretrained(where).architectures[0]
    model, report = getattr(transformers, architecture).from_pretrained(
        where,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    return model.eval()


def tokenize(name, *texts):
    return transformers.AutoTokenizer.from_pretrained(name)(*texts)


def random_tokens(count, seed):
    generator = random.Random(seed)
    return [4 + int(generator.random() * (VOCAB_SIZE - 4)) for _ in range(count)]


def rounded(values):
    return [round(value, 5) for value in values.tolist()]


def score(model, tokens):
    """The log-probability of each token after the first."""
    ids = torch.tensor([tokens])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def generate(model, prompt, **options):
    """The new tokens, and the rest of what `generate` returns."""
    ids = torch.tensor([prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        use_cache=False,  # its cache fails on a T5 with more decoder than encoder layers
        return_dict_in_generate=True,
        **options,
    )
    return out.sequences[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist(), out


def routing_margins(model, tokens):
    """At each position, the least relative lead of a chosen expert over one that was not."""
    top_k = model.config.num_experts_per_tok
    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    all_logits = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    leads = []
    for router, logits in zip(routers, all_logits, strict=True):
        scores = getattr(router, "moe_statics", lambda scores: scores)(logits.softmax(-1))
        last_in, first_out = scores.topk(top_k + 1).values.T[-2:]
        leads.append((last_in - first_out) / last_in)
    return [round(lead, 3) for lead in torch.stack(leads).amin(0).tolist()]


def greedy_case(model, prompt, count):
    """Runs past any end token. `margins` is each token's lead over the runner-up."""
    tokens, out = generate(model, prompt, max_new_tokens=count, eos_token_id=-1, output_logits=True)
    best = torch.cat(out.logits).log_softmax(-1).topk(2).values
    case = {
        "prompt": prompt,
        "tokens": tokens,
        "logprobs": rounded(best[:, 0]),
        "margins": [round(margin, 3) for margin in (best[:, 0] - best[:, 1]).tolist()],
    }
    if not model.config.is_encoder_decoder and len(prompt) < 20:
        case["prompt_logprobs"] = rounded(score(model, prompt))
    if model.config.model_type.endswith("moe"):
        case["routing_margins"] = routing_margins(model, prompt + tokens[:-1])[-count:]
    return case


def greedy():
    for name in MODELS:
        if not name.startswith("bert"):
            yield name, [greedy_case(load(name), random_tokens(n, n), 20) for n in (1, 13, 150)]
    for name, texts in REAL_PROMPTS.items():
        prompts = [tokenize(name, text).input_ids for text in texts]
        yield name, [greedy_case(load(name), prompt, 12) for prompt in prompts]


def pooling_case(name, prompt, token_types):
    out = load(name)(torch.tensor([prompt]), token_type_ids=torch.tensor([token_types]))
    if "logits" in out:
        pooled = out.logits[0]
    elif name == "bert-cls":
        pooled = out.last_hidden_state[0, 0]
    else:
        pooled = torch.nn.functional.normalize(out.last_hidden_state[0].mean(0), dim=0)
    case = {"prompt": prompt, "token_types": token_types, "pooled": rounded(pooled)}
    if name == "bert-cls":
        case["last_state"] = rounded(out.last_hidden_state[0, -1])
    return case


def pooling():
    for name in ("bert", "bert-cls", "bert-rerank"):
        cases = []
        for length in (2, 13, 150):
            second = length // 3 if name == "bert-rerank" else 0
            prompt = [START, *random_tokens(length - 2, length), END]
            cases.append(pooling_case(name, prompt, [0] * (length - second) + [1] * second))
        yield name, cases
    for name, query in ((EMBEDDER, {}), (RERANKER, {"query": QUERY})):
        cases = []
        for text in PASSAGES:
            ids = tokenize(name, *query.values(), text)
            case = pooling_case(name, ids.input_ids, ids.token_type_ids)
            cases.append({**query, "text": text, **case})
        yield name, cases


def beam_case(model, prompt, num_beams, length_penalty):
    settings = {"num_beams": num_beams, "length_penalty": length_penalty}
    tokens, out = generate(
        model, prompt, max_new_tokens=16, early_stopping=False, output_scores=True, **settings
    )
    best = rounded(out.sequences_scores)[0]
    return {"prompt": prompt, **settings, "max_tokens": 16, "tokens": tokens, "score": best}


def beams():
    """Per model, a prompt picked blindly, and the first two on which an end token matters."""
    settings = [(2, 1.0), (3, -0.5), (4, 0.0), (4, 1.0), (4, 2.0), (7, 0.6)]
    for name in ("llama", "gpt2", "t5"):
        model, prompts = load(name), [random_tokens(19, 0)]
        for seed in itertools.count(1):
            prompt = random_tokens(3 + seed % 9, seed)
            short = beam_case(model, prompt, 4, 0.0)["tokens"]
            if 2 < len(short) < 16 and short != beam_case(model, prompt, 4, 2.0)["tokens"]:
                prompts.append(prompt)
            if len(prompts) == 3:
                break
        yield name, [beam_case(model, prompt, *each) for prompt in prompts for each in settings]


def perplexity_case(model, tokens, window, stride):
    """Each token after the first is scored once, in the first window that has it."""
    logprobs = {}
    for start in range(0, len(tokens) - 1, stride):
        for offset, value in enumerate(score(model, tokens[start : start + window]).tolist()):
            logprobs.setdefault(start + offset + 1, value)
    value = math.exp(-sum(logprobs.values()) / len(logprobs))
    settings = {"window": window, "stride": stride}
    return {"prompt": tokens, **settings, "scored": len(logprobs), "perplexity": round(value, 4)}


def perplexity():
    windows = [(256, 128), (32, 16), (24, 23)]
    for name in ("llama", "gpt2"):
        yield name, [perplexity_case(load(name), random_tokens(101, 7), *each) for each in windows]
    for name in (SMOLLM2, "distilbert/distilgpt2"):
        case = perplexity_case(load(name), tokenize(name, STORY).input_ids, 32, 16)
        yield name, [{"text": STORY, **case}]


def positions():
    """Position encodings at real models' sizes, and with options that no tiny checkpoint has."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 32.0}
    cases = []
    for scaling in (
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "llama3", **llama3, "original_max_position_embeddings": 8192},
        yarn,
        {**yarn, "factor": None},
        {**yarn, "attention_factor": 1.3, "truncate": False},
        {**yarn, "beta_fast": 16.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 0.707},
        {"rope_type": "yarn", "factor": 2.0},
    ):
        settings = {
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rope_parameters": {"rope_theta": 500000.0, **scaling},
        }
        rotary = LlamaRotaryEmbedding(transformers.LlamaConfig(**copy.deepcopy(settings)))
        cos, sin = (table[0, 0, :32] for table in rotary(torch.zeros(1), torch.tensor([[8191]])))
        cases.append({"config": settings, "at": 8191, "cos": rounded(cos), "sin": rounded(sin)})
    yield "rotary", cases

    offsets = torch.arange(-128, 129)
    buckets = T5Attention._relative_position_bucket
    yield (
        "t5",
        [
            {"both_ways": both, "buckets": buckets(offsets, both, 32, 128).tolist()}
            for both in (True, False)
        ],
    )


def write(topic):
    """A case to a line, which keeps the files short and their changes readable."""
    models = []
    for name, cases in topic():
        lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
        models.append(f'"{name}":[\n{lines}\n]')
    path = Path(__file__).with_name(f"{topic.__name__}.json")
    path.write_text("{\n" + ",\n".join(models) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        for topic in (greedy, pooling, beams, perplexity, positions):
            if topic.__name__ in sys.argv[1:] or not sys.argv[1:]:
                write(topic)
