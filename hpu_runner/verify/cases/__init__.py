"""One case or more for each op of the contract. `verify` and the conformance tests share them."""

from hpu_runner.verify.cases import attention, draft_model, layers, lora, sampler, small_ops

CASES = (
    *small_ops.CASES,
    *layers.CASES,
    *attention.CASES,
    *lora.CASES,
    *sampler.CASES,
    *draft_model.CASES,
)
