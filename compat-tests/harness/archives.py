"""Archives for `docker load`, in the forms that other tools write."""

import json
from pathlib import Path
from typing import Any

from harness import images
from harness.images import Blob, Entry, Image
from harness.registry import OCI_TYPES


def _blob_entry(name: str, blob: Blob) -> Entry:
    content = blob.content
    return images.file(name, content.read_bytes() if isinstance(content, Path) else content)


def classic(*named: tuple[Image, list[str]], chained: bool = False) -> bytes:
    """Returns an archive of images and their names, as `docker save` wrote before Docker 25.

    A layer that occurs again is a link to its first copy. With `chained`, each image is the parent
    of the next.
    """
    entries: list[Entry] = []
    manifest: list[dict[str, Any]] = []
    first_paths: dict[str, str] = {}
    for number, (image, names) in enumerate(named):
        paths = [f"{number}-{position}/layer.tar" for position in range(len(image.layers))]
        for path, layer in zip(paths, image.layers, strict=True):
            first = first_paths.setdefault(layer.diff_id, path)
            entries.append(images.directory(path.removesuffix("/layer.tar")))
            link = images.symlink(path, f"../{first}")
            entries.append(_blob_entry(path, layer.blob) if first == path else link)
        entries.append(_blob_entry(f"{number}.json", image.configuration))
        parent = {"Parent": named[number - 1][0].id} if chained and number else {}
        manifest.append({"Config": f"{number}.json", "RepoTags": names, "Layers": paths, **parent})
    return images.tar(*entries, images.file("manifest.json", json.dumps(manifest)))


class Layout:
    """Builds an OCI image layout, without the manifest.json that Docker adds to one."""

    def __init__(self) -> None:
        self._blobs: dict[str, Blob] = {}

    def _add_blob(self, blob: Blob, kind: str) -> dict[str, Any]:
        self._blobs[blob.digest] = blob
        return {"mediaType": OCI_TYPES[kind], "digest": blob.digest, "size": blob.size}

    def _add_document(self, kind: str, **fields: Any) -> dict[str, Any]:
        document = {"schemaVersion": 2, "mediaType": OCI_TYPES[kind], **fields}
        return self._add_blob(Blob.of(json.dumps(document).encode()), kind)

    def image(self, image: Image) -> dict[str, Any]:
        """Adds an image, and returns the descriptor of its manifest."""
        config = self._add_blob(image.configuration, "config")
        layers = [self._add_blob(layer.blob, "layer") for layer in image.layers]
        platform = {"os": image.os, "architecture": image.architecture}
        return {
            **self._add_document("manifest", config=config, layers=layers),
            "platform": platform,
        }

    def index(self, *manifests: dict[str, Any]) -> dict[str, Any]:
        """Adds an index of these manifests, and returns its descriptor."""
        return self._add_document("index", manifests=manifests)

    def pack(self, named: dict[str, dict[str, Any]]) -> bytes:
        """Returns the layout as a tar, whose index.json lists each descriptor under its name."""
        manifests = [
            {**descriptor, "annotations": {"io.containerd.image.name": name}}
            for name, descriptor in named.items()
        ]
        return images.tar(
            images.file("oci-layout", json.dumps({"imageLayoutVersion": "1.0.0"})),
            images.file("index.json", json.dumps({"schemaVersion": 2, "manifests": manifests})),
            *(
                _blob_entry(f"blobs/sha256/{digest[len('sha256:') :]}", blob)
                for digest, blob in self._blobs.items()
            ),
        )
