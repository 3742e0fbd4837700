"""The options of this run, which `run` passes on in the environment.

Throughout the harness, "the engine's user" is the user that the daemon and the docker CLI run as:
NOBODY with --unprivileged, and otherwise the caller.
"""

import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

# Bulkhead's CPU engine (auto, qemu or kvm), or "dockerd" when Docker itself is tested.
ENGINE = os.environ.get("COMPAT_ENGINE", "auto")
# The address of an engine that is already running, or empty if the suite starts its own.
DOCKER_HOST = os.environ.get("COMPAT_DOCKER_HOST", "")
# Whether the suite runs as root, and the daemon and the docker CLI as NOBODY.
UNPRIVILEGED = bool(os.environ.get("COMPAT_UNPRIVILEGED"))
# The temporary directory of the whole run.
WORK = Path(os.environ.get("COMPAT_WORK", ""))
# The binary under test. Its guest kernel is beside it.
BULKHEAD = WORK / "bin" / "bulkhead"
# The last release's binary. It exists only when `run` was given --released.
RELEASED = WORK / "released" / "bulkhead"
# A small tmpfs, for tests that fill the disk.
SMALL_DISK = WORK / "small"
# A ramfs, which has neither attributes nor a way to punch holes.
PLAIN_DISK = WORK / "plain"
IS_BULKHEAD = not DOCKER_HOST and ENGINE != "dockerd"
# Where `prepare` keeps the clients and the layers of the Debian images.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bulkhead"
# Multiplies every timeout, for slow machines.
TIMEOUT_FACTOR = float(os.environ.get("BULKHEAD_TEST_TIMEOUT_FACTOR") or 1)
# The seconds to wait for any one thing. A `timeout_factor` argument multiplies this further.
TIMEOUT = 60 * TIMEOUT_FACTOR
# The uid and gid of the user "nobody".
NOBODY = 65534


def as_user() -> dict[str, Any]:
    """Returns arguments for subprocess that make a program run as the engine's user."""
    if not UNPRIVILEGED:
        return {"cwd": "/"}
    kvm = Path("/dev/kvm")
    groups = [kvm.stat().st_gid] if kvm.exists() and kvm.stat().st_gid else []
    return {"cwd": "/", "user": NOBODY, "group": NOBODY, "extra_groups": groups}


def user_directory() -> Path:
    """Makes a directory that the engine's user owns. It is removed when the run ends."""
    path = Path(tempfile.mkdtemp(dir=WORK, prefix=""))
    if UNPRIVILEGED:
        os.chown(path, NOBODY, NOBODY)
    return path


def unique(prefix: str = "test") -> str:
    """Returns a name that no other test uses."""
    return f"{prefix}-{uuid.uuid4().hex[:10]}"
