"""Tar entries, layers and images for the tests, made in memory."""

import gzip
import io
import json
import os
import subprocess
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

# The modification time of every entry, so that equal content gives equal digests.
MTIME = 1_600_000_000
PASSWD = "root:x:0:0::/root:/bin/sh\nalice:x:1000:1000::/home/alice:/bin/sh\n"
GROUP = "root:x:0:\nalice:x:1000:\nstaff:x:50:alice\naudio:x:29:\n"

# A member of a tar: its header and its content.
Entry = tuple[tarfile.TarInfo, bytes]


def digest_of(data: bytes) -> str:
    return f"sha256:{sha256(data).hexdigest()}"


@dataclass(frozen=True)
class Blob:
    """Content as a registry stores it. A large blob stays in a file."""

    content: bytes | Path
    digest: str
    size: int

    @classmethod
    def of(cls, data: bytes) -> "Blob":
        return cls(data, digest_of(data), len(data))


@dataclass(frozen=True)
class Layer:
    """A layer's blob, and the digest of its uncompressed tar."""

    blob: Blob
    diff_id: str

    @classmethod
    def of(cls, archive: bytes, compress: Callable[[bytes], bytes] | None = None) -> "Layer":
        """Makes a layer from a tar. The default compression is gzip, and `bytes` gives none."""
        packed = compress(archive) if compress else gzip.compress(archive, 1, mtime=0)
        return cls(Blob.of(packed), digest_of(archive))


@dataclass(frozen=True)
class Image:
    """An image's layers, lowest first, and the fields of its configuration."""

    layers: list[Layer]
    config: dict[str, Any] = field(default_factory=dict)
    architecture: str = "amd64"
    os: str = "linux"
    # Whether it is published with OCI's media types instead of Docker's.
    oci: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)
    # The CPU's variant, which only an index names.
    variant: str = ""

    @property
    def configuration(self) -> Blob:
        """The image's configuration document, whose digest is the image's id."""
        document = {
            "architecture": self.architecture,
            "os": self.os,
            "created": "2020-09-13T12:26:40Z",
            "config": self.config,
            "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in self.layers]},
            **({"history": self.history} if self.history else {}),
        }
        return Blob.of(json.dumps(document).encode())

    @property
    def id(self) -> str:
        return self.configuration.digest


def file(name: str, content: str | bytes = b"", **attributes: Any) -> Entry:
    """Returns a regular file, unless `attributes` (those of TarInfo) say otherwise."""
    data = content.encode() if isinstance(content, str) else content
    info = tarfile.TarInfo(name)
    for key, value in {"size": len(data), "mtime": MTIME, **attributes}.items():
        setattr(info, key, value)
    return info, data


def directory(name: str, mode: int = 0o755, **attributes: Any) -> Entry:
    return file(name, type=tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name: str, target: str) -> Entry:
    return file(name, type=tarfile.SYMTYPE, linkname=target, mode=0o777)


def hard_link(name: str, target: str) -> Entry:
    return file(name, type=tarfile.LNKTYPE, linkname=target)


def tar(*entries: Entry, **options: Any) -> bytes:
    """Returns a tar of the entries. `options` go to tarfile.open."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def untar(data: bytes) -> dict[str, Entry]:
    """Returns a tar's entries by path."""
    entries = {}
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for info in archive:
            stream = archive.extractfile(info) if info.isreg() else None
            entries[info.name.removeprefix("./")] = (info, stream.read() if stream else b"")
    return entries


def layer(*entries: Entry) -> Layer:
    return Layer.of(tar(*entries))


def busybox_binary(name: str) -> Entry:
    """Returns the host's static busybox as an entry with this name."""
    return file(name, Path("/bin/busybox").read_bytes(), mode=0o755)


@cache
def busybox_layer() -> Layer:
    """Returns a small root file system: busybox's programs, and the users root and alice."""
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    return layer(
        directory("bin"),
        busybox_binary("bin/busybox"),
        *(symlink(f"bin/{applet}", "busybox") for applet in applets if applet != "busybox"),
        directory("etc"),
        file("etc/passwd", PASSWD),
        file("etc/group", GROUP),
        directory("home"),
        directory("home/alice", uid=1000, gid=1000),
        directory("root", 0o700),
        directory("run"),
        directory("tmp", 0o1777),
        directory("var"),
        symlink("var/run", "/run"),
    )


def busybox(*extra_layers: Layer, oci: bool = False, **config: Any) -> Image:
    """Returns a busybox image, with more layers on top and these fields in its config."""
    return Image([busybox_layer(), *extra_layers], {"Cmd": ["sh"], **config}, oci=oci)


def novel_layer(size: int = 16) -> Layer:
    """Returns a layer of random bytes, which no engine has seen and which does not compress."""
    return layer(file("novel", os.urandom(size)))


def random_layer(prefix: str, count: int, size: int) -> Layer:
    """Returns an uncompressed layer of random files, with a hundred in each directory."""
    names = (f"{prefix}/{number // 100}/{number}" for number in range(count))
    return Layer.of(tar(*(file(name, os.urandom(size)) for name in names)), bytes)


def novel(size: int = 16, **config: Any) -> Image:
    """Returns an image of one `novel_layer`, which can be pulled but not run."""
    return Image([novel_layer(size)], config)
