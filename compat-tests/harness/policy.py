"""Helpers for the policy tests: refusals, labels, metrics and the audit log."""

import json
import re
from typing import Any

from harness.client import Docker, Result
from harness.daemon import Daemon


def limit_in(result: Result) -> str:
    """Returns the key of the limit that refused a command, or else "exit CODE" and its stderr."""
    keys = re.findall(r"refused by policy \(([a-z-]+)\): \S", result.out + result.err)
    if keys and result.code:
        return str(keys[0])
    return f"exit {result.code} {result.err}".strip()


def refusal(docker: Docker, *arguments: str, stdin: bytes = b"") -> str:
    """Runs a docker command, and returns `limit_in` its result."""
    return limit_in(docker.attempt(*arguments, stdin=stdin))


def labels(**values: object) -> list[str]:
    """Returns options that set Bulkhead's labels: `idle_timeout` sets bulkhead.idle-timeout."""
    return [f"--label=bulkhead.{key.replace('_', '-')}={value}" for key, value in values.items()]


def metrics(text: bytes) -> dict[str, float]:
    """Parses Prometheus's text format. Each key is a metric's name with its labels."""
    lines = (line for line in text.decode().splitlines() if line and not line.startswith("#"))
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


def audit(daemon: Daemon, action: str) -> list[Any]:
    """Returns the audit log's records of one action."""
    lines = map(json.loads, (daemon.data / "audit.log").read_text().splitlines())
    return [line for line in lines if line["action"] == action]
