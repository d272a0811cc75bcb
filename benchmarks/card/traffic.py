"""Synthetic users. Each sends its next request when its last is answered.

All requests are written before any is served, so both runners get the same. Every user asks for
the same number of tokens in all, so no long tail of a few users decides the result.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

TUNING_SEED, HELD_OUT_SEED = 0, 1000  # the first of each; never tune on the held-out ones
TOKENS_A_USER = 800
SYSTEM_PROMPT = 200
# (median, sigma, most) of log-normal lengths, in tokens
MESSAGE, PASTED, ANSWER = (60, 1.1, 2000), (2500, 0.9, 12000), (150, 0.8, TOKENS_A_USER)
DOCUMENT = (10000, 0.5, 24000)


class Workload(NamedTuple):
    users: int
    turns: int  # the mean in a conversation
    pasting: float = 0  # the share of messages that are a long text of the user's own
    documents: int = 0  # shared by all users; a conversation starts with one of them
    sampled: bool = False  # with a temperature and top-p, and not greedily
    # Ours, as it was best on the tuning seed. A chat's next turn finds more in smaller blocks.
    block_size: int = 64


WORKLOADS = {
    "Chat, 8 users": Workload(8, turns=4),
    "Chat, 24 users": Workload(24, turns=4, pasting=0.05),
    "Chat, 24 users, sampled": Workload(24, turns=4, pasting=0.05, sampled=True),
    "Chat, 100 users": Workload(100, turns=4, pasting=0.05),
    "Documents, 24 users": Workload(24, turns=2, documents=12, block_size=128),
}


class Turn(NamedTuple):
    user: int
    prompt: list[int]
    answer: int  # tokens


def write_turns(workload, seed):
    """Each user's turns, in order. An answer is all zeros, as a dry card samples it."""
    rng = np.random.default_rng([seed, workload.users, workload.documents])

    def length(median, sigma, most):
        return min(1 + int(median * rng.lognormal(0, sigma)), most)

    def words(count):
        return rng.integers(10, 100000, count).tolist()

    system = words(SYSTEM_PROMPT)
    openings = [system + words(length(*DOCUMENT)) for _ in range(workload.documents)] or [system]

    def turns_of(user):
        left, history = TOKENS_A_USER, None
        while left:
            if history is None:
                history = openings[rng.integers(len(openings))]
                longest = len(history) + 6000
            prompt = history + words(
                length(*PASTED if rng.random() < workload.pasting else MESSAGE)
            )
            answer = min(length(*ANSWER), left)
            yield Turn(user, prompt, answer)
            left, history = left - answer, prompt + [0] * answer
            if rng.random() < 1 / workload.turns or len(history) > longest:
                history = None

    return [list(turns_of(user)) for user in range(workload.users)]


class Users:
    """The turns as they become ready. At the start, one more user arrives before each step."""

    def __init__(self, turns):
        self._turns = [deque(each) for each in turns]
        self._absent, self._answered = deque(range(len(turns))), []
        self.unsent = sum(map(len, turns))

    def answered(self, turn):
        self._answered.append(turn.user)

    def ready(self):
        """Ask once before each step."""
        users, self._answered = self._answered, []
        if self._absent:
            users.append(self._absent.popleft())
        ready = [self._turns[user].popleft() for user in users if self._turns[user]]
        self.unsent -= len(ready)
        return ready
