from hpu_runner import Engine, SamplingParams


def test_a_repetition_penalty_leaves_the_source_text_alone():
    """The expected text is transformers'."""
    source = (
        "translate English to German: Anna and Peter live in Hamburg, and Peter works in Berlin."
    )
    with Engine.from_pretrained("google-t5/t5-small", backend="cpu") as engine:
        (result,) = engine.generate([source], SamplingParams(repetition_penalty=2, max_tokens=40))
    assert result.text == "Anna und Peter leben in Hamburg, Peter arbeitet in Berlin."
