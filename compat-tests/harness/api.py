"""A client of the Engine API over a bare socket, for details that the docker CLI hides."""

import http.client
import json
import socket
import struct
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

from harness.settings import TIMEOUT

# Docker's port for the API without TLS.
DEFAULT_PORT = 2375
# Each frame of a multiplexed stream starts with the stream's number, three zeros and the length.
FRAME_HEADER = struct.Struct(">B3sI")
STDOUT, STDERR = 1, 2


@dataclass(frozen=True)
class Reply:
    """A complete HTTP response."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def message(self) -> str:
        """The text of an error response."""
        return str(self.json["message"])

    @property
    def lines(self) -> list[Any]:
        """The objects of a streamed response, which has one on each line."""
        return [json.loads(line) for line in self.body.splitlines() if line.strip()]


@dataclass(frozen=True)
class Hijack:
    """A connection that has left HTTP for a raw stream, as attach and exec do.

    The names in `headers` are in lower case.
    """

    status: int
    headers: dict[str, str]
    socket: socket.socket

    def send_and_half_close(self, data: bytes) -> None:
        self.socket.sendall(data)
        self.socket.shutdown(socket.SHUT_WR)

    def read_to_end(self) -> bytes:
        """Returns all that the engine sends, and closes the connection."""
        with self.socket, self.socket.makefile("rb") as stream:
            return stream.read()


def demultiplex(data: bytes) -> tuple[bytes, bytes]:
    """Splits a multiplexed stream into stdout and stderr, and rejects any malformed frame."""
    streams = {STDOUT: b"", STDERR: b""}
    while data:
        stream, padding, length = FRAME_HEADER.unpack_from(data)
        end = FRAME_HEADER.size + length
        if stream not in streams or padding != bytes(3) or len(data) < end:
            raise ValueError(f"not a frame: {data[:40]!r}")
        streams[stream] += data[FRAME_HEADER.size : end]
        data = data[end:]
    return streams[STDOUT], streams[STDERR]


def _encode_body(body: Any) -> bytes:
    if body is None:
        return b""
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def _request_target(path: str, query: dict[str, Any]) -> str:
    """Returns the path with its query. A dict, such as `filters`, is encoded as JSON."""
    pairs = {key: json.dumps(v) if isinstance(v, dict) else v for key, v in query.items()}
    return f"{path}?{urlencode(pairs)}" if pairs else path


class Api:
    """Sends each request on a new connection to the engine at `host`.

    Keyword arguments become the query. A body is sent as JSON unless it is bytes.
    """

    def __init__(self, host: str) -> None:
        self._url = urlsplit(host)

    def connect(self) -> socket.socket:
        if self._url.scheme != "unix":
            address = (self._url.hostname, self._url.port or DEFAULT_PORT)
            return socket.create_connection(address, TIMEOUT)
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
        """Sends a request, and returns as soon as the response's headers have arrived."""
        connection = http.client.HTTPConnection("engine")
        connection.sock = self.connect()
        all_headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request(
            method, _request_target(route, query), _encode_body(body) or None, all_headers
        )
        return connection.getresponse()

    def call(self, method: str, route: str, body: Any = None, **options: Any) -> Reply:
        """Sends a request and reads the whole response."""
        with self.open(method, route, body, **options) as response:
            return Reply(response.status, response.headers, response.read())

    def get(self, route: str, **options: Any) -> Reply:
        return self.call("GET", route, **options)

    def post(self, route: str, body: Any = None, **options: Any) -> Reply:
        return self.call("POST", route, body, **options)

    def start_request(
        self, method: str, route: str, body: bytes = b"", **query: Any
    ) -> socket.socket:
        """Sends a request and returns the connection, without reading the response.

        With `body`, the request is left unfinished in the middle of a chunked body.
        """
        head = f"{method} {_request_target(route, query)} HTTP/1.1\r\nHost: engine\r\n"
        chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b" % (len(body), body)
        connection = self.connect()
        connection.sendall(head.encode() + (chunked if body else b"") + b"\r\n")
        return connection

    def answers(self) -> bool:
        """Returns whether the engine responds to /_ping."""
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
        """Posts a request, reads the response's headers, and returns the raw stream after them.

        With `chunked`, the request declares a chunked body and never ends it.
        """
        payload = _encode_body(body)
        lines = [
            f"POST {_request_target(route, query)} HTTP/1.1",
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
