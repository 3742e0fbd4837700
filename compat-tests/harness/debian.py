"""The layers of the Debian test images: `prepare` writes them to the cache, and tests read them."""

import json
import sys
import tarfile
from contextlib import ExitStack
from gzip import GzipFile
from hashlib import sha256
from io import BufferedIOBase
from pathlib import Path

from harness import settings
from harness.images import Blob, Layer

# There is one layer for each prefix. A file goes to the last layer whose prefix it has.
PREFIXES = ("", "./usr/share/", "./usr/lib/locale/", "./usr/lib/python3")


def split(directory: Path) -> None:
    """Splits the tar of a Debian system, read from stdin, into gzipped layers in `directory`.

    index.json lists each layer's file name, digest and diff id.
    """
    paths = [directory / f"{number}.tar.gz" for number in range(len(PREFIXES))]
    with ExitStack() as stack:
        source = stack.enter_context(tarfile.open(fileobj=sys.stdin.buffer, mode="r|"))
        outputs = [stack.enter_context(tarfile.open(p, "w:gz", compresslevel=1)) for p in paths]
        for member in source:
            # A hard link goes in the layer of its target, as dockerd's overlay store requires.
            name = member.linkname if member.islnk() else member.name
            number = max(n for n, prefix in enumerate(PREFIXES) if name.startswith(prefix))
            outputs[number].addfile(member, source.extractfile(member) if member.isreg() else None)
    # Read the padding after the archive, or its writer would fail on a closed pipe.
    sys.stdin.buffer.read()
    index = [[path.name, _digest(path.open("rb")), _digest(GzipFile(path))] for path in paths]
    (directory / "index.json").write_text(json.dumps(index))


def _digest(stream: BufferedIOBase) -> str:
    """Returns the digest of a stream, and closes the stream."""
    digest = sha256()
    with stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def layers(directory: Path) -> list[Layer]:
    """Returns the layers that `split` wrote to `directory`."""
    index = json.loads((directory / "index.json").read_text())
    return [
        Layer(Blob(directory / name, digest, (directory / name).stat().st_size), diff_id)
        for name, digest, diff_id in index
    ]


def python_layer(image: str) -> Path:
    """Returns the gzipped tar of an image's /usr/lib/python3*."""
    return settings.CACHE / f"{image}-layers" / f"{len(PREFIXES) - 1}.tar.gz"


if __name__ == "__main__":
    split(Path(sys.argv[1]))
