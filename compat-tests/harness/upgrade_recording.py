"""Saves a data root as text in `compat-tests/released/`, and restores it for another daemon.

In all that is saved, the home directory of the daemon that made it is replaced by a placeholder.
"""

import base64
import json
import os
import re
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

from harness import mounts
from harness.daemon import Daemon

DIRECTORY = Path(__file__).parents[1] / "released"
HOME_PLACEHOLDER = "${DAEMON_HOME}"
DATABASE = "records/bulkhead.db"
# The disks of images and containers are too large to keep, and the daemon makes missing ones anew.
SAVED_PATHS = re.compile(r"format|(blobs|volumes)(/.*)?|containers(/\w+(/(journal|log|secrets))?)?")


def _write_text(name: str, text: str, daemon: Daemon) -> None:
    (DIRECTORY / name).write_text(text.replace(str(daemon.home), HOME_PLACEHOLDER))


def _read_text(name: str, daemon: Daemon) -> str:
    return (DIRECTORY / name).read_text().replace(HOME_PLACEHOLDER, str(daemon.home))


def write(name: str, entries: dict[str, Any], daemon: Daemon) -> None:
    """Writes a JSON object with one entry on each line."""
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    _write_text(name, "{\n" + ",\n".join(lines) + "\n}\n", daemon)


def read(name: str, daemon: Daemon) -> Any:
    return json.loads(_read_text(name, daemon))


def save_data_root(daemon: Daemon) -> None:
    """Saves the database as SQL and the other files as JSON. The daemon must have stopped."""
    with closing(sqlite3.connect(daemon.data / DATABASE)) as database:
        _write_text("database.sql", "\n".join(database.iterdump()) + "\n", daemon)
    files: dict[str, Any] = {}
    names_by_inode: dict[int, str] = {}
    for path in sorted(daemon.data.rglob("*")):
        name = str(path.relative_to(daemon.data))
        if not SAVED_PATHS.fullmatch(name):
            continue
        status = path.stat()
        first_name = names_by_inode.setdefault(status.st_ino, name)
        if first_name != name:
            files[name] = {"hard link to": first_name}
            continue
        attributes = [key for key in os.listxattr(path) if key.startswith("user.")]
        files[name] = {
            "mode": f"{status.st_mode & 0o7777:o}",
            "attributes": {key: os.getxattr(path, key).decode() for key in attributes},
        }
        if path.is_file():
            files[name]["zlib"] = base64.b64encode(zlib.compress(path.read_bytes())).decode()
    write("files.json", files, daemon)


def restore_data_root(daemon: Daemon) -> None:
    """Gives the saved data root to a daemon that has never been started."""
    (daemon.data / DATABASE).parent.mkdir(parents=True)
    with closing(sqlite3.connect(daemon.data / DATABASE)) as database:
        database.executescript(_read_text("database.sql", daemon))
    for name, saved in read("files.json", daemon).items():
        path = daemon.data / name
        if "hard link to" in saved:
            path.hardlink_to(daemon.data / saved["hard link to"])
            continue
        if "zlib" in saved:
            path.write_bytes(zlib.decompress(base64.b64decode(saved["zlib"])))
        else:
            path.mkdir()
        for key, value in saved["attributes"].items():
            os.setxattr(path, key, value.encode())
        path.chmod(int(saved["mode"], 8))
    mounts.chown_to_engine_user(daemon.data)
