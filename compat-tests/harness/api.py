"""The Engine API over a bare socket, for what no client shows."""

import http.client
import json
import socket
import struct
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

from harness.settings import TIMEOUT


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def message(self) -> str:
        return str(self.json["message"])

    @property
    def lines(self) -> list[Any]:
        return [json.loads(line) for line in self.body.splitlines() if line.strip()]


@dataclass(frozen=True)
class Hijack:
    status: int
    headers: dict[str, str]
    socket: socket.socket

    def send_and_half_close(self, data: bytes) -> None:
        self.socket.sendall(data)
        self.socket.shutdown(socket.SHUT_WR)

    def read_to_end(self) -> bytes:
        with self.socket, self.socket.makefile("rb") as stream:
            return stream.read()


def demultiplex(data: bytes) -> tuple[bytes, bytes]:
    """Splits Docker's frames into stdout and stderr, and rejects anything else."""
    streams = {1: b"", 2: b""}
    while data:
        stream, padding, length = struct.unpack(">B3sI", data[:8])
        if stream not in streams or padding != bytes(3) or len(data) < 8 + length:
            raise ValueError(f"not a frame: {data[:40]!r}")
        streams[stream] += data[8 : 8 + length]
        data = data[8 + length :]
    return streams[1], streams[2]


def _encode(body: Any) -> bytes:
    if body is None:
        return b""
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def _target(path: str, query: dict[str, Any]) -> str:
    pairs = {key: json.dumps(v) if isinstance(v, dict) else v for key, v in query.items()}
    return f"{path}?{urlencode(pairs)}" if pairs else path


class Api:
    """Keyword arguments become the query. A body is sent as JSON unless it is bytes."""

    def __init__(self, host: str) -> None:
        self._url = urlsplit(host)

    def connect(self) -> socket.socket:
        if self._url.scheme != "unix":
            return socket.create_connection((self._url.hostname, self._url.port or 2375), TIMEOUT)
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(TIMEOUT)
        try:
            connection.connect(self._url.path)
        except OSError:
            connection.close()
            raise
        return connection

    def open(
        self,
        method: str,
        route: str,
        body: Any = None,
        headers: dict[str, str] | None = None,
        **query: Any,
    ) -> http.client.HTTPResponse:
        """Returns as soon as the response's headers are in."""
        connection = http.client.HTTPConnection("engine")
        connection.sock = self.connect()
        sent = {"Content-Type": "application/json", **(headers or {})}
        connection.request(method, _target(route, query), _encode(body) or None, sent)
        return connection.getresponse()

    def call(self, method: str, route: str, body: Any = None, **options: Any) -> Reply:
        with self.open(method, route, body, **options) as response:
            return Reply(response.status, response.headers, response.read())

    def get(self, route: str, **options: Any) -> Reply:
        return self.call("GET", route, **options)

    def post(self, route: str, body: Any = None, **options: Any) -> Reply:
        return self.call("POST", route, body, **options)

    def start_request(
        self, method: str, route: str, body: bytes = b"", **query: Any
    ) -> socket.socket:
        """Sends a request, or with `body` the first chunk of one, and reads nothing."""
        head = f"{method} {_target(route, query)} HTTP/1.1\r\nHost: engine\r\n"
        chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b" % (len(body), body)
        connection = self.connect()
        connection.sendall(head.encode() + (chunked if body else b"") + b"\r\n")
        return connection

    def answers(self) -> bool:
        try:
            return self.get("/_ping").status == 200
        except OSError:
            return False

    def hijack(
        self,
        route: str,
        body: Any = None,
        *,
        upgrade: bool = True,
        chunked: bool = False,
        **query: Any,
    ) -> Hijack:
        """With `chunked`, declares a chunked body and never ends it."""
        payload = _encode(body)
        lines = [
            f"POST {_target(route, query)} HTTP/1.1",
            "Host: engine",
            "Content-Type: application/json",
            "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(payload)}",
            *(["Connection: Upgrade", "Upgrade: tcp"] if upgrade else []),
        ]
        connection = self.connect()
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + payload)
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := connection.recv(1)):
                raise EOFError(f"the response ended at {head!r}")
            head += byte
        status, *fields = head.decode().strip().split("\r\n")
        pairs = (field.split(":", 1) for field in fields)
        return Hijack(int(status.split()[1]), {k.lower(): v.strip() for k, v in pairs}, connection)
