import os

from tests.vllm.servers import QUIET

# Before vLLM is imported. The in-process engines have no server and no second process.
os.environ.update(QUIET, HPU_RUNNER_BACKEND="cpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
# So that a long bad word reaches the runner, whose refusal is tested with one.
os.environ["VLLM_MAX_BAD_WORDS_TOTAL_TOKENS"] = "100000"
