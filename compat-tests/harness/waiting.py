"""Waiting, with a timeout, for changes that a test can only poll or read for."""

import os
import select
import time
from collections.abc import Callable
from typing import TypeVar

from harness.settings import TIMEOUT, TIMEOUT_FACTOR

T = TypeVar("T")


def until(condition: Callable[[], T], what: str) -> T:
    """Polls `condition` and returns its first true value. `what` goes in the timeout's message."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.1 * TIMEOUT_FACTOR)
    return value


def read_until(descriptor: int, wanted: bytes, timeout_factor: float = 1) -> bytes:
    """Reads until `wanted` has arrived, and returns all that was read, which may go past it."""
    deadline = time.monotonic() + TIMEOUT * timeout_factor
    seen = b""
    while wanted not in seen:
        if not select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
            raise TimeoutError(f"waited for {wanted!r} and got {seen!r}")
        if not (chunk := os.read(descriptor, 65536)):
            raise EOFError(f"waited for {wanted!r} and got {seen!r}")
        seen += chunk
    return seen
