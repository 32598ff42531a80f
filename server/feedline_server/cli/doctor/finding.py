"""One line of the doctor's report."""

from typing import Literal

import msgspec

Status = Literal["ok", "note", "problem"]


class Finding(msgspec.Struct):
    topic: str
    status: Status
    detail: str
    fix: str | None = msgspec.field(default=None, name="cure")


def has_problem(findings: list[Finding]) -> bool:
    return any(finding.status == "problem" for finding in findings)
