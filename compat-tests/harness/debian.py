"""Cuts the tar of a Debian system, read from stdin, into the cached layers of an image."""

import json
import sys
import tarfile
from contextlib import ExitStack
from gzip import GzipFile
from hashlib import sha256
from pathlib import Path

from harness.images import Blob, Layer

# The first layer takes whatever no other does.
PREFIXES = ("", "./usr/share/", "./usr/lib/locale/", "./usr/lib/python3")


def split(directory: Path) -> None:
    paths = [directory / f"{number}.tar.gz" for number in range(len(PREFIXES))]
    with ExitStack() as stack:
        source = stack.enter_context(tarfile.open(fileobj=sys.stdin.buffer, mode="r|"))
        outputs = [stack.enter_context(tarfile.open(p, "w:gz", compresslevel=1)) for p in paths]
        for member in source:
            # A hard link stays with its target, which overlay stores insist on.
            name = member.linkname if member.islnk() else member.name
            number = max(n for n, prefix in enumerate(PREFIXES) if name.startswith(prefix))
            outputs[number].addfile(member, source.extractfile(member) if member.isreg() else None)
    sys.stdin.buffer.read()
    index = [[path.name, _digest(path, raw=True), _digest(path, raw=False)] for path in paths]
    (directory / "index.json").write_text(json.dumps(index))


def _digest(path: Path, *, raw: bool) -> str:
    digest = sha256()
    with path.open("rb") if raw else GzipFile(path) as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def layers(directory: Path) -> list[Layer]:
    index = json.loads((directory / "index.json").read_text())
    return [
        Layer(Blob(directory / name, digest, (directory / name).stat().st_size), diff_id)
        for name, digest, diff_id in index
    ]


if __name__ == "__main__":
    split(Path(sys.argv[1]))
