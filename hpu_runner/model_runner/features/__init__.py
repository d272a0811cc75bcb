"""What requests can ask of a step. To add a feature, write its module and list it here."""

from hpu_runner.model_runner.feature import Feature
from hpu_runner.model_runner.features.lora import Lora
from hpu_runner.model_runner.features.pooling import Pooling
from hpu_runner.model_runner.features.prompt_logprobs import PromptLogprobs
from hpu_runner.model_runner.features.sampling import Sampling
from hpu_runner.model_runner.features.source_text import SourceText
from hpu_runner.model_runner.features.stops import Stops
from hpu_runner.model_runner.features.token_types import TokenTypes
from hpu_runner.model_runner.features.wide_logprobs import WideLogprobs

# Each hook is called in this order.
FEATURES: tuple[type[Feature], ...] = (
    WideLogprobs,
    Sampling,
    Stops,
    PromptLogprobs,
    Pooling,
    TokenTypes,
    SourceText,
    Lora,
)
