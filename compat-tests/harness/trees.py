"""Lists directories that the engine may be changing meanwhile."""

import os
from contextlib import suppress
from pathlib import Path


def files_below(directory: Path) -> dict[Path, os.stat_result]:
    """Returns all that is below `directory` but folders. What vanishes meanwhile is left out."""
    found = {}
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                found[Path(folder, name)] = os.lstat(Path(folder, name))
    return found


def holds(path: Path, wanted: bytes) -> bool:
    """Returns whether a file holds these bytes. The holes of a sparse file are skipped."""
    if not path.is_file():
        return False
    # Seeking past the last data raises an error, as does a file that has vanished.
    with suppress(OSError), path.open("rb", buffering=0) as file:
        while True:
            start = file.seek(file.tell(), os.SEEK_DATA)
            end = file.seek(start, os.SEEK_HOLE)
            if wanted in os.pread(file.fileno(), end - start, start):
                return True
    return False


def files_holding(directory: Path, wanted: bytes) -> list[Path]:
    return [path for path in files_below(directory) if holds(path, wanted)]
