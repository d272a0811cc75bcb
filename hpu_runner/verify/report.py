"""What `verify` found, as text for a person and as JSON."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1
Status = Literal["passed", "failed", "not checked"]
_MARKS: dict[Status, str] = {"passed": "ok", "failed": "FAILED", "not checked": "--"}


@dataclass(frozen=True)
class Check:
    """One line of the report."""

    name: str
    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)  # those that the detail quotes


def judged(name: str, passed: bool, detail: str, **figures: float) -> Check:
    return Check(name, "passed" if passed else "failed", detail, figures)


def crashed(name: str, error: Exception) -> Check:
    return Check(name, "failed", f"{type(error).__name__}: {' '.join(str(error).split())}")


@dataclass(frozen=True)
class Report:
    """The checks of one run, by section, and what they ran on."""

    setup: dict[str, Any]
    versions: dict[str, str]
    ops: list[Check]
    model: list[Check]
    device: list[Check]
    unproven: list[str]

    @property
    def passed(self) -> bool:
        return not self._counts()["failed"]

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.ops + self.model + self.device)

        def lines(checks: list[Check]) -> list[str]:
            return [f"{_MARKS[c.status]:6} {c.name:{width}}  {c.detail}" for c in checks]

        sections = {
            "Setup": [f"{name}: {value}" for name, value in self.setup.items()],
            "Versions": [f"{name}: {value}" for name, value in self.versions.items()],
            "Ops, against the reference back end": lines(self.ops),
            "Model, against the reference back end": lines(self.model),
            "Device, after warmup": lines(self.device),
            "Unproven: neither the vendor's source nor its tests show that": self.unproven,
        }
        parts = ["\n  ".join([title, *body]) for title, body in sections.items() if body]
        counts = self._counts()
        total = ", ".join(f"{counts[status]} {status}" for status in _MARKS)
        return "\n\n".join([*parts, total])

    def _counts(self) -> Counter[Status]:
        return Counter(check.status for check in self.ops + self.model + self.device)
