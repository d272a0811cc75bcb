import numpy as np
import paddle
import pytest

from hpu_runner.ops import rebuild_padding_mixed_v3_1, rebuild_padding_v3_1
from tests.support.driving import make_runner, prompt_of, request, step


def numbered(tokens):
    """Each row holds its own token's number."""
    values = np.repeat(np.arange(tokens, dtype=np.float32)[:, None], 3, axis=1)
    return paddle.to_tensor(values, place=paddle.CPUPlace())


def picked(result):
    return result.numpy()[:, 0].astype(int).tolist()


def test_mixed_step_with_padding_in_both_parts():
    result = rebuild_padding_mixed_v3_1(numbered(10), [2, 0], 2, [1], 2, [4, 0, 3])
    assert result.shape == [4, 3]
    assert picked(result)[:3] == [2, 7, 8]


def test_real_rows_come_first_when_encoder_rows_are_padded():
    result = rebuild_padding_mixed_v3_1(numbered(14), [1], 3, [0, 2], 2, [0, 2, 0])
    assert picked(result)[:3] == [1, 12, 13]
    assert result.shape[0] == 5


def test_packed_rows_start_where_told():
    result = rebuild_padding_mixed_v3_1(
        numbered(9), [2, 0], 2, [1], 1, [4, 0, 3], encoder_starts=[0, 3]
    )
    assert picked(result) == [2, 6, 8]


@pytest.mark.parametrize(("total", "tokens"), [(2, 8), (4, 16)])
def test_prefill_alone(total, tokens):
    lengths = np.array([[4], [0], [1]])  # FastDeploy keeps them as a column
    result = rebuild_padding_v3_1(numbered(tokens), np.array([2, 0]), total, lengths, True)
    assert picked(result)[:2] == [0, 7]
    assert result.shape[0] == total


@pytest.mark.parametrize("total", [3, 4])
def test_decode_alone(total):
    result = rebuild_padding_v3_1(numbered(total), [5, 1, 2], total, np.zeros(6), False)
    assert picked(result)[:3] == [0, 1, 2]
    assert result.shape[0] == total


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_the_runner_gathers_the_rows_that_these_functions_do(checkpoint, monkeypatch, backend):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    runner, gathered = make_runner(checkpoint("llama"), backend=backend, dtype="auto"), []
    gather = runner.backend.gather_rows

    def noting(hidden, output):
        gathered.append(output.rows.tolist())
        return gather(hidden, output)

    monkeypatch.setattr(runner.backend, "gather_rows", noting)
    a, b, c = (request(name, prompt_of(3 + i), [i]) for i, name in enumerate("abc"))
    for joining, scheduled in [([a], {"a": 3}), ([b, c], {"c": 5, "a": 1, "b": 4}), ([], {"b": 1})]:
        step(runner, *joining, **scheduled)
        meta, real = runner.forward_meta, len(scheduled)
        lengths = meta.seq_lens_encoder[meta.batch_ids_encoder]
        result = rebuild_padding_mixed_v3_1(
            numbered(len(runner.share_inputs["ids_remove_padding"])),
            meta.batch_ids_encoder,
            meta.total_batch_encoder,
            meta.batch_ids_decoder,
            meta.total_batch_decoder,
            meta.seq_lens_encoder,
            encoder_starts=lengths.cumsum() - lengths,
        )
        assert picked(result)[:real] == gathered.pop()[:real]


def test_too_few_starts_and_too_many_tokens_are_refused():
    with pytest.raises(ValueError, match="a start for each of 2 rows"):
        rebuild_padding_v3_1(numbered(8), [0, 1], 2, [1, 1], True, encoder_starts=[0])
    with pytest.raises(ValueError, match="4 decoder rows are as many tokens, not 8"):
        rebuild_padding_v3_1(numbered(8), [0, 1], 4, [0, 0], False)


@pytest.mark.parametrize(
    ("slots", "total", "lengths", "message"),
    [
        ([0, 1], 2, [5, 1], "do not fit"),
        ([0, 1], 2, [0, 1], "do not fit"),
        ([0, 1], 3, [1, 1], "equal rows"),
        ([0, 1], 1, [1, 1], "more real rows"),
        ([0, 2], 2, [1, 1], "outside seq_lens_encoder"),
    ],
)
def test_inconsistent_arguments_are_refused(slots, total, lengths, message):
    with pytest.raises(ValueError, match=message):
        rebuild_padding_v3_1(numbered(8), slots, total, lengths, True)
