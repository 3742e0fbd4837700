"""Runs a real registry on loopback, and pushes the tests' images to it."""

import json
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from harness import settings
from harness.images import Blob, Image, digest_of
from harness.waiting import until

# The media type of each kind of document, in Docker's format and in OCI's.
DOCKER_TYPES = {
    "index": "application/vnd.docker.distribution.manifest.list.v2+json",
    "manifest": "application/vnd.docker.distribution.manifest.v2+json",
    "config": "application/vnd.docker.container.image.v1+json",
    "layer": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}
OCI_TYPES = {
    "index": "application/vnd.oci.image.index.v1+json",
    "manifest": "application/vnd.oci.image.manifest.v1+json",
    "config": "application/vnd.oci.image.config.v1+json",
    "layer": "application/vnd.oci.image.layer.v1.tar+gzip",
}


class Registry:
    """A docker-registry process, which is listening once the constructor returns."""

    def __init__(self, address: str = "127.0.0.1") -> None:
        home = settings.user_directory()
        configuration = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(home / "storage")}},
            "http": {"addr": f"{address}:0"},
        }
        (home / "config.yml").write_text(json.dumps(configuration))
        log = home / "log"
        with log.open("wb") as output:
            command = ["docker-registry", "serve", str(home / "config.yml")]
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        pattern = re.compile(r"listening on ([\d.]+:\d+)")
        self.address: str = until(lambda: pattern.findall(log.read_text()), "the registry")[0]
        self.url = f"http://{self.address}"

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def publish(self, image: Image, name: str = "", tag: str = "latest") -> str:
        """Pushes an image, by default under a new name, and returns the full name without a tag."""
        name = name or settings.unique("suite/image")
        self.put_image(image, name, tag)
        return f"{self.address}/{name}"

    def publish_index(self, *images: Image) -> str:
        """Pushes a multi-platform index of the images, and returns its full name without a tag."""
        name = settings.unique("suite/index")
        manifests = [
            {
                **self.put_image(image, name, f"part{number}"),
                "platform": {
                    "os": image.os,
                    "architecture": image.architecture,
                    "variant": image.variant,
                },
            }
            for number, image in enumerate(images)
        ]
        types = OCI_TYPES if images[0].oci else DOCKER_TYPES
        self._put_manifest(name, "latest", types["index"], manifests=manifests)
        return f"{self.address}/{name}"

    def put_image(self, image: Image, name: str, tag: str) -> dict[str, Any]:
        """Pushes an image, and returns the descriptor of its manifest."""
        types = OCI_TYPES if image.oci else DOCKER_TYPES
        config = self._put_blob(name, image.configuration, types["config"])
        layers = [self._put_blob(name, layer.blob, types["layer"]) for layer in image.layers]
        return self._put_manifest(name, tag, types["manifest"], config=config, layers=layers)

    def _put_manifest(self, name: str, tag: str, media_type: str, **fields: Any) -> dict[str, Any]:
        body = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        _send("PUT", f"{self.url}/v2/{name}/manifests/{tag}", body, {"Content-Type": media_type})
        return {"mediaType": media_type, "digest": digest_of(body), "size": len(body)}

    def _put_blob(self, name: str, blob: Blob, media_type: str) -> dict[str, Any]:
        location = _send("POST", f"{self.url}/v2/{name}/blobs/uploads/", b"", {})
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
        with ExitStack() as stack:
            content = blob.content
            body = stack.enter_context(content.open("rb")) if isinstance(content, Path) else content
            _send("PUT", f"{location}&digest={blob.digest}", body, headers)
        return {"mediaType": media_type, "digest": blob.digest, "size": blob.size}


def _send(method: str, url: str, body: Any, headers: dict[str, str]) -> str:
    """Sends a request that must succeed, and returns the response's Location header."""
    with urlopen(Request(url, body, headers, method=method), timeout=settings.TIMEOUT) as response:
        return str(response.headers["Location"])
