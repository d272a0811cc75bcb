import pytest

from hpu_runner import Engine, ModelRunner

LINES = '{"id": "a", "text": "one"}\n{"text": 2}\n{"text": "%s"}\n{"text": "two"}\n' % ("x" * 200)


@pytest.mark.parametrize(
    ("command", "model", "key", "query"),
    [("embed", "bert", "embedding", []), ("rerank", "bert-rerank", "score", ["q"])],
)
def test_a_line_for_each_text(run, checkpoint, monkeypatch, command, model, key, query):
    monkeypatch.setattr("hpu_runner.cli.text_lines._GROUP", 3)
    with Engine.from_pretrained(checkpoint(model), backend="cpu") as engine:
        one, two = (getattr(r, key) for r in getattr(engine, command)(*query, ["one", "two"]))
    arguments = [command, *(f"--query={text}" for text in query), "--input", "-"]
    done = run(*arguments, model=model, stdin=LINES)
    assert (done.rows[0], done.rows[3]) == ({"id": "a", key: one}, {"id": 3, key: two})
    assert done.rows[1] == {"id": 1, "error": "line 2: text is required, as a string"}
    assert "truncate" in done.rows[2]["error"] and done.exit_code == 1
    assert key in run(*arguments, "--truncate", model=model, stdin=LINES).rows[2]


def test_classify_writes_a_label_and_each_probability(run, cli, checkpoint):
    model, line = "distilbert-classify", '{"id": "a", "text": "one"}'
    with Engine.from_pretrained(checkpoint(model), backend="cpu") as engine:
        [one] = engine.classify(["one"])
    rows = run("classify", "--input", "-", model=model, stdin=LINES).rows
    assert rows[0] == {"id": "a", "label": one.label, "probabilities": one.probabilities}
    assert ["error" in row for row in rows] == [False, True, True, False]
    plain = cli("classify", "--model", checkpoint(model), "--input", "-", stdin=line).stdout
    assert plain.startswith(f"a\t{one.label}\tsad={one.probabilities['sad']:.6g}\tcalm=")


def test_embed_takes_a_prompt_and_normalizes(run, checkpoint):
    with Engine.from_pretrained(checkpoint("roberta"), backend="cpu") as engine:
        [one] = engine.embed(["Ask: one"], normalize=True)
    flags = ["--input", "-", "--normalize", "--prompt-name", "query"]
    assert run("embed", *flags, model="roberta", stdin=LINES).rows[0]["embedding"] == one.embedding


def test_perplexity_of_a_file_as_people_save_it(run, checkpoint):
    text = "First line.\n第二行。\n"
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu") as engine:
        result = engine.perplexity(text, window=8, stride=3)
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        done = run("perplexity", "--input", "-", "--window", 8, "--stride", 3, stdin=saved.encode())
        assert done.rows == [{"perplexity": result.perplexity, "tokens": len(text.encode()) - 2}]


@pytest.mark.parametrize(
    ("command", "stdin", "cause"),
    [("perplexity", b"caf\xe9", "UTF-8"), ("perplexity", b"", "2 tokens")],
)
def test_a_job_that_cannot_run_exits_with_2(run, command, stdin, cause):
    done = run(command, "--input", "-", stdin=stdin)
    assert (done.exit_code, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize(
    ("arguments", "model", "cause"),
    [
        ("embed --input -", "llama", "cannot embed"),
        ("rerank --input - --query a", "bert", "cannot rerank"),
        ("rerank --input - --query a", "llama", "cannot rerank"),
        ("classify --input -", "bert", "cannot classify"),
        ("generate --prompt a", "qwen3-embed", "cannot generate"),
        ("generate --prompt a", "bert", "cannot generate"),
        ("bench", "bert", "cannot generate"),
        ("perplexity --input -", "t5", "needs a causal language model"),
    ],
)
def test_the_wrong_model_is_refused_before_it_is_loaded(run, monkeypatch, arguments, model, cause):
    monkeypatch.delattr(ModelRunner, "load_model")
    done = run(*arguments.split(), model=model, stdin="")
    assert (done.exit_code, done.stdout) == (2, "") and cause in done.stderr
