"""What ranks say to each other when they meet: short JSON messages, which anyone may have sent."""

from __future__ import annotations

import hmac
import socket
import struct
from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

Terms = Mapping[str, str]  # what all ranks must have in common, by the name that a user knows

_MAGIC = b"hpurank2"
_HEADER = struct.Struct("<8sH")  # the magic, and the length of the JSON


class StrangerError(ConnectionError):
    """The other end of a connection is not one of the expected ranks."""


class Address(BaseModel):
    """A rank's process, and where it listens for the ranks above it."""

    pid: int
    host: str = Field(max_length=255)
    port: int = Field(ge=0, lt=2**16)


class Greeting(BaseModel):
    """A caller's first message."""

    rank: int
    size: int
    address: Address
    key: str
    terms: dict[str, str]

    def objection_to(self, caller: Greeting) -> str | None:
        """Why the two cannot work together. One who lacks the key learns nothing else."""
        if not hmac.compare_digest(caller.key.encode(), self.key.encode()):
            return "this rendezvous admits only the ranks that it started"
        if caller.size != self.size:
            return f"it came as one of {caller.size} ranks, and there are {self.size}"
        differences = [
            f"its {name} is {caller.terms.get(name)!r:.80}, and rank {self.rank}'s is {value!r}"
            for name, value in self.terms.items()
            if caller.terms.get(name) != value
        ]
        return "; ".join(differences) or None


class Answer(BaseModel):
    """Rank 0's reply: the addresses of the ranks below the caller, or why it is refused."""

    lower_ranks: list[Address] = []
    refusal: str | None = None


_Message = TypeVar("_Message", Greeting, Answer)


def send(link: socket.socket, message: Greeting | Answer) -> None:
    content = message.model_dump_json().encode()
    link.sendall(_HEADER.pack(_MAGIC, len(content)) + content)


def receive(link: socket.socket, kind: type[_Message]) -> _Message | None:
    """A message, if a whole one has arrived. Never waits."""
    try:
        arrived = link.recv(_HEADER.size + 2**16, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    if not arrived:
        raise ConnectionResetError("it has ended")
    if not _MAGIC.startswith(arrived[: len(_MAGIC)]):
        link.recv(len(arrived))  # or closing would reset the link, and lose the refusal
        raise StrangerError("it is no rank of this release of hpu-runner")
    if len(arrived) < _HEADER.size:
        return None
    if len(arrived) < (end := _HEADER.size + _HEADER.unpack_from(arrived)[1]):
        return None
    try:
        return kind.model_validate_json(link.recv(end)[_HEADER.size :])
    except ValidationError:
        raise StrangerError("its message cannot be read") from None
