"""What a rank makes of `nnodes`, and what it must share with the others. tests/vllm runs them."""

import shutil

import pytest

from hpu_runner import ConfigError, Engine, ModelRunner, RunnerConfig
from hpu_runner.model_runner.sizing import backend_options
from hpu_runner.models.files.tensor_files import read_headers
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.rendezvous import Rendezvous


def test_a_rank_takes_its_card_and_its_share_by_its_place_in_the_machine():
    config = RunnerConfig(
        model="m", dtype="bfloat16", max_model_len=8, block_size=8, tensor_parallel_size=6
    ).replace(nnodes=2, device_id=4)
    options = [backend_options(config, rank) for rank in range(6)]
    assert [each.device_id for each in options] == [4, 5, 6, 4, 5, 6]
    assert {each.local_ranks for each in options} == {3}


@pytest.mark.parametrize(
    ("tensor", "data", "spans"), [(16, 1, (2, 1, 2)), (8, 2, (1, 2, 2)), (4, 4, (1, 2, 2))]
)
def test_each_group_knows_how_many_machines_it_spans(tensor, data, spans):
    ranks = Ranks.laid_out(9, tensor, data, True, nodes=2)
    assert (ranks.tensor.nodes, ranks.data.nodes, ranks.world.nodes) == spans


def test_nodes_that_cannot_be_served_are_refused(checkpoint):
    with pytest.raises(ConfigError, match="nnodes is 2, and must divide the 3 ranks"):
        RunnerConfig(model="m", tensor_parallel_size=3, nnodes=2)
    config = RunnerConfig(model=checkpoint("llama"), tensor_parallel_size=2, nnodes=2)
    for start in (ModelRunner, Engine):
        with pytest.raises(ConfigError, match="vllm serve --nnodes"):
            start(config)


def test_the_terms_go_by_what_changes_the_result(checkpoint, tmp_path):
    class Listening(Rendezvous):
        def connect(self, layout, backend, terms):
            self.terms = terms()
            return layout

    def terms(model, **settings):
        config = RunnerConfig(model=model, backend="cpu", tensor_parallel_size=2, **settings)
        ModelRunner(config, rank=0, rendezvous=(meeting := Listening(None))).close()
        return meeting.terms.items()

    first, copy = terms(checkpoint("llama")), shutil.copytree(checkpoint("llama"), tmp_path / "m")
    assert terms(copy, threads=1, device_id=3, num_blocks=9) == first
    assert dict(terms(copy, max_num_seqs=3) - first) == {"max_num_seqs": "3"}

    stored = read_headers(copy)["model.layers.1.self_attn.v_proj.weight"]
    with stored.path.open("r+b") as file:
        file.seek(stored.offset)
        file.write(b"tuned")
    assert dict(terms(copy) - first).keys() == {"model"}
