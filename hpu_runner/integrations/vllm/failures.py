"""Why a request failed, on its way from the engine's process to the client.

vLLM's server answers any failed request with a bare "Internal server error", which clients retry.
So the reason travels as the output's `stop_reason`, and is raised where the server reads outputs.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import Final

import torch
from vllm.exceptions import GenerationError, GracefulHTTPError, VLLMValidationError
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import Request

# A reason starts with one of these.
REFUSED: Final = "refused: "  # the request is at fault, and would be again
FAILED: Final = "failed: "


def failure(request: Request) -> EngineCoreOutput:
    """The last output of a request that the scheduler has ended with a reason."""
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        # Without a vector, vLLM takes the output for text, and its server stops on an assertion.
        pooling_output=torch.tensor([torch.nan]) if request.pooling_params else None,
        finish_reason=FinishReason.ERROR,
        stop_reason=request.stop_reason,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )


def error_of(reason: str, *, pooling: bool = False) -> Exception:
    """The exception that vLLM's server turns into the reason's status and text."""
    error: Exception
    if reason.startswith(REFUSED):
        error = VLLMValidationError(reason.removeprefix(REFUSED))
    elif pooling:
        error = GracefulHTTPError(reason.removeprefix(FAILED), HTTPStatus.INTERNAL_SERVER_ERROR)
    else:
        error = GenerationError(reason.removeprefix(FAILED))
    return error
