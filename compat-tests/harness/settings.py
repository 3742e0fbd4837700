"""What `run` was asked for, which it passes on in the environment."""

import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

ENGINE = os.environ.get("COMPAT_ENGINE", "auto")
DOCKER_HOST = os.environ.get("COMPAT_DOCKER_HOST", "")
UNPRIVILEGED = bool(os.environ.get("COMPAT_UNPRIVILEGED"))
WORK = Path(os.environ.get("COMPAT_WORK", ""))
BULKHEAD = WORK / "bin" / "bulkhead"
# The last release's binary. It exists only when `run` was given --released.
RELEASED = WORK / "released" / "bulkhead"
SMALL_DISK = WORK / "small"
IS_BULKHEAD = not DOCKER_HOST and ENGINE != "dockerd"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bulkhead"
TIMEOUT_FACTOR = float(os.environ.get("BULKHEAD_TEST_TIMEOUT_FACTOR") or 1)
TIMEOUT = 60 * TIMEOUT_FACTOR
NOBODY = 65534


def as_user() -> dict[str, Any]:
    """Arguments for subprocess that make a program run as the engine's user."""
    if not UNPRIVILEGED:
        return {"cwd": "/"}
    kvm = Path("/dev/kvm")
    groups = [kvm.stat().st_gid] if kvm.exists() and kvm.stat().st_gid else []
    return {"cwd": "/", "user": NOBODY, "group": NOBODY, "extra_groups": groups}


def user_directory() -> Path:
    """A new directory that the engine's user owns. It is removed when the run ends."""
    path = Path(tempfile.mkdtemp(dir=WORK, prefix=""))
    if UNPRIVILEGED:
        os.chown(path, NOBODY, NOBODY)
    return path


def unique(prefix: str = "test") -> str:
    return f"{prefix}-{uuid.uuid4().hex[:10]}"
