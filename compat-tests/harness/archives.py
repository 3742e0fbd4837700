"""Archives for `docker load`, in the forms that other tools write."""

import json
from pathlib import Path
from typing import Any

from harness import images
from harness.images import Blob, Entry, Image
from harness.registry import OCI_TYPES


def _file(name: str, blob: Blob) -> Entry:
    content = blob.content
    return images.file(name, content.read_bytes() if isinstance(content, Path) else content)


def classic(*named: tuple[Image, list[str]], chained: bool = False) -> bytes:
    """As Docker wrote before 25. With `chained`, each image is the parent of the next."""
    entries: list[Entry] = []
    listings: list[dict[str, Any]] = []
    stored: dict[str, str] = {}
    for number, (image, names) in enumerate(named):
        paths = [f"{number}-{place}/layer.tar" for place in range(len(image.layers))]
        for path, layer in zip(paths, image.layers, strict=True):
            first = stored.setdefault(layer.diff_id, path)
            entries.append(images.directory(path.removesuffix("/layer.tar")))
            link = images.symlink(path, f"../{first}")
            entries.append(_file(path, layer.blob) if first == path else link)
        entries.append(_file(f"{number}.json", image.configuration))
        parent = {"Parent": named[number - 1][0].id} if chained and number else {}
        listings.append({"Config": f"{number}.json", "RepoTags": names, "Layers": paths, **parent})
    return images.tar(*entries, images.file("manifest.json", json.dumps(listings)))


class Layout:
    """An OCI image layout, with no manifest.json."""

    def __init__(self) -> None:
        self._blobs: dict[str, Blob] = {}

    def _add(self, blob: Blob, kind: str) -> dict[str, Any]:
        self._blobs[blob.digest] = blob
        return {"mediaType": OCI_TYPES[kind], "digest": blob.digest, "size": blob.size}

    def _document(self, kind: str, **fields: Any) -> dict[str, Any]:
        document = {"schemaVersion": 2, "mediaType": OCI_TYPES[kind], **fields}
        return self._add(Blob.of(json.dumps(document).encode()), kind)

    def image(self, image: Image) -> dict[str, Any]:
        config = self._add(image.configuration, "config")
        layers = [self._add(layer.blob, "layer") for layer in image.layers]
        platform = {"os": image.os, "architecture": image.architecture}
        return {**self._document("manifest", config=config, layers=layers), "platform": platform}

    def index(self, *manifests: dict[str, Any]) -> dict[str, Any]:
        return self._document("index", manifests=manifests)

    def pack(self, named: dict[str, dict[str, Any]]) -> bytes:
        manifests = [
            {**descriptor, "annotations": {"io.containerd.image.name": name}}
            for name, descriptor in named.items()
        ]
        return images.tar(
            images.file("oci-layout", json.dumps({"imageLayoutVersion": "1.0.0"})),
            images.file("index.json", json.dumps({"schemaVersion": 2, "manifests": manifests})),
            *(_file(f"blobs/sha256/{digest[7:]}", blob) for digest, blob in self._blobs.items()),
        )
