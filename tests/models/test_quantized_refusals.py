"""Schemes that are not implemented, and quantized checkpoints that are broken."""

import numpy as np
import pytest

from hpu_runner.errors import ModelError
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.quantization import parse_scheme
from hpu_runner.ops.groups import Ranks
from tests.support.checkpoints_quantized import FP8, SCHEMES, base_for, write_quantized

UP = "model.layers.1.mlp.up_proj"
STACK = "model.layers.1.mlp.experts.down_proj"


def changed(scheme, **settings):
    return SCHEMES[scheme][0] | settings


def with_weights(scheme, **settings):
    group = SCHEMES[scheme][0]["config_groups"]["group_0"]
    weights = group["weights"] | settings
    return changed(scheme, config_groups={"group_0": group | {"weights": weights}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not implemented; .* awq, gptq"),
        ({"quant_method": "modelopt"}, "'modelopt' is not implemented"),
        ({"quantization": "wint4"}, "'wint4' is not implemented"),
        ({"bits": 4}, "quant_method is missing"),
        ("fp8", "should be an object"),
        (changed("fp8-block", fmt="e5m2"), "fmt.*e5m2"),
        (changed("fp8-block", weight_block_size=[0, 128]), "weight_block_size"),
        (changed("awq", version="GEMV"), "(?i)version.*gemv"),
        (changed("awq", zero_point=False), "zero_point"),
        (changed("awq", modules_to_not_convert=["re:("]), "no regular expression"),
        (changed("ct-int4", ignore=[f"re:a{{{2**70}}}"]), "no regular expression"),
        (changed("gptq", bits=3), "bits.*3"),
        (changed("gptq", group_size=0), "group_size"),
        (changed("gptq", checkpoint_format="marlin"), "checkpoint_format.*marlin"),
        (changed("gptq", dynamic={"+:.*": {"bits": 8}}), "dynamic"),
        (changed("ct-int4", format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (changed("ct-int4", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (changed("ct-int4", transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (with_weights("ct-int4", num_bits=2), "num_bits.*2"),
        (with_weights("ct-int4", group_size=None), "'group' lacks its size"),
        (with_weights("ct-fp8-channel", num_bits=4), "of floats, only"),
        (changed("fastdeploy", moe_quant_type="w4a8"), "moe_quant_type.*w4a8"),
        (changed("fastdeploy", kv_cache_quant_type=None), "Hadamard"),
    ],
)
def test_another_scheme_is_refused_by_name(settings, message):
    with pytest.raises(ModelError, match=message):
        parse_scheme(settings, "config.json")


def without(name):
    return lambda tensors, _: tensors.pop(name)


def with_tensor(name, change):
    return lambda tensors, _: tensors.update({name: change(tensors[name])})


def with_value(name, value):
    def edit(tensors, _):
        tensors[name] = np.array(tensors[name])
        tensors[name].flat[-1] = value

    return edit


def write(scheme, edit, folder):
    return write_quantized(base_for(scheme, "dense"), scheme, folder, edit=edit).quantized


@pytest.mark.parametrize(
    ("scheme", "edit", "message"),
    [
        ("fp8-block", without(f"{UP}.weight_scale_inv"), f"lacks the tensor {UP}.weight_scale_inv"),
        ("awq", without(f"{UP}.qweight"), f"lacks the tensor {UP}.qweight"),
        ("gptq-actorder", without(f"{UP}.g_idx"), f"lacks the tensor {UP}.g_idx"),
        ("ct-int4-zeros", without(f"{UP}.weight_zero_point"), "lacks .*weight_zero_point"),
        ("mxfp4", without(f"{STACK}_scales"), f"lacks the tensor {STACK}_scales"),
        ("gptq", lambda _, x: x.update(group_size=16), r"scales .* \[3, \d+\], .* \[6, \d+\]"),
        ("gptq", lambda _, x: x.update(bits=8), "qweight .* has the shape"),
        ("gptq", lambda _, x: x.update(quant_method="awq"), "qweight .* has the shape"),
        ("awq", lambda _, x: x.clear(), "is quantized .* no quantization_config"),
        ("ct-int8", with_tensor(f"{UP}.weight", lambda x: x.view(FP8)), "is F8_E4M3; .* I8"),
        # Codes that were cast to floats, and whose scales nothing would apply.
        (
            "fp8-channel",
            with_tensor(f"{UP}.weight", np.float32),
            f"no place for: {UP}.weight_scale",
        ),
    ],
)
def test_headers_that_do_not_fit_the_scheme(tmp_path, scheme, edit, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint(write(scheme, edit, tmp_path))


@pytest.mark.parametrize(
    ("scheme", "name", "value", "problem"),
    [
        ("fp8-block", f"{UP}.weight", np.nan, "a weight that is NaN"),
        ("fp8-block", f"{UP}.weight", -np.nan, "a weight that is NaN"),
        ("awq", f"{UP}.scales", np.inf, "NaN or infinite"),
        ("mxfp4", f"{STACK}_scales", 255, "NaN or infinite"),
        ("fp8-tensor", f"{UP}.input_scale", -1, "negative"),
        ("gptq-actorder", f"{UP}.g_idx", 3, "a group outside 0 to 2"),
        ("gptq-actorder", f"{UP}.g_idx", -1, "a group outside 0 to 2"),
    ],
)
def test_a_value_that_cannot_be_is_refused_as_it_is_read(tmp_path, scheme, name, value, problem):
    checkpoint = Checkpoint(write(scheme, with_value(name, value), tmp_path))
    with pytest.raises(ModelError, match=f"tensor {name} in .*{problem}"):
        checkpoint.specs(Ranks(), 16).read_all()
