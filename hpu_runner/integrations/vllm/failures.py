"""Why a request failed, on its way from the engine's process to the client.

vLLM's server answers any failed request with a bare "Internal server error", which clients retry.
So the reason travels as the output's `stop_reason`, and is raised where the server reads outputs.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, Final

from vllm.exceptions import GenerationError, VLLMValidationError

# A reason starts with one of these.
REFUSED: Final = "refused: "  # the request is at fault, and would be again
FAILED: Final = "failed: "


@functools.cache
def raise_failures_in_the_server() -> None:
    """vLLM has no hook for this. Its offline `LLM` is left alone: there a batch would be lost."""
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    @functools.wraps(generate)
    async def generate_or_raise(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(generate(*args, **kwargs)) as results:
            async for result in results:
                for output in result.outputs:
                    if output.finish_reason == "error" and output.stop_reason:
                        raise _error(output.stop_reason)
                yield result

    AsyncLLM.generate = generate_or_raise


def _error(reason: str) -> Exception:
    kind = VLLMValidationError if reason.startswith(REFUSED) else GenerationError
    error: Exception = kind(reason.removeprefix(REFUSED).removeprefix(FAILED))
    return error
