"""What the tests of the policy ask again and again."""

import json
import re
from typing import Any

from harness.client import Docker, Result
from harness.daemon import Daemon


def limit_in(result: Result) -> str:
    """The key of the limit that refused a command, or else what came of the command."""
    keys = re.findall(r"refused by policy \(([a-z-]+)\): \S", result.out + result.err)
    return str(keys[0]) if keys and result.code else f"exit {result.code} {result.err}".strip()


def refusal(docker: Docker, *arguments: str, stdin: bytes = b"") -> str:
    return limit_in(docker.attempt(*arguments, stdin=stdin))


def labels(**values: object) -> list[str]:
    return [f"--label=bulkhead.{key.replace('_', '-')}={value}" for key, value in values.items()]


def metrics(text: bytes) -> dict[str, float]:
    lines = (line for line in text.decode().splitlines() if line and not line.startswith("#"))
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


def audit(daemon: Daemon, action: str) -> list[Any]:
    lines = map(json.loads, (daemon.data / "audit.log").read_text().splitlines())
    return [line for line in lines if line["action"] == action]
