"""A web server that stands in for an API with a key. It notes each request, and echoes its key."""

import base64
import hashlib
import ssl
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from harness import network, settings

# From RFC 6455.
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


@dataclass(frozen=True)
class Seen:
    """One request. Those of one connection have the same `client_port`."""

    path: str
    authorization: str
    client_port: int


class ApiServer(ThreadingHTTPServer):
    """Serves at `network.OUTSIDE`, with TLS if it has a `context`."""

    def __init__(self, context: ssl.SSLContext | None, port: int = 0) -> None:
        super().__init__((network.OUTSIDE, port), _Handler)
        if context:
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.seen: list[Seen] = []
        # /events sends its second event once this is set.
        self.go_on = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def keys_at(self, path: str) -> list[str]:
        """Returns the Authorization header of each request for `path`."""
        return [one.authorization for one in self.seen if one.path == path]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients that refuse the certificate are part of the tests."""

    def close(self) -> None:
        self.go_on.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: ApiServer
    protocol_version = "HTTP/1.1"

    def _note(self) -> str:
        key = self.headers.get("Authorization", "")
        self.server.seen.append(Seen(self.path, key, self.client_address[1]))
        return key

    def _head(self, status: int, headers: dict[str, object], reason: str | None = None) -> None:
        self.send_response(status, reason)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _chunks(self, *pieces: str) -> None:
        for piece in pieces:
            self.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())
            # This makes each piece likely to be read by itself.
            time.sleep(0.05)

    def do_GET(self) -> None:
        key = self._note()
        path, _, query = self.path.partition("?")
        if path == "/redirect":
            self._head(302, {"Location": query, "Content-Length": 0})
        elif path == "/split":
            self._head(200, {"Transfer-Encoding": "chunked"})
            self._chunks(key[:-9], key[-9:-3], key[-3:], "")
        elif path == "/until-close":
            self._head(200, {"Connection": "close"})
            self.wfile.write(key.encode())
        elif path == "/events":
            self._head(200, {"Transfer-Encoding": "chunked", "Content-Type": "text/event-stream"})
            self._chunks("data: first\n\n")
            self.server.go_on.wait(settings.TIMEOUT * 2)
            self._chunks("data: second\n\n", "")
        elif path == "/websocket":
            self._echo_one_message()
        else:
            self._head(200, {"X-Echo": key, "Content-Length": len(key)}, f"OK {key}")
            self.wfile.write(key.encode())

    def do_PUT(self) -> None:
        self._note()
        digest = hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest()
        self._head(200, {"Content-Length": len(digest)})
        self.wfile.write(digest.encode())

    def _echo_one_message(self) -> None:
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        accept = base64.b64encode(proof.digest()).decode()
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        self._head(101, {**upgrade, "Sec-WebSocket-Accept": accept})
        kind, length, *mask = self.rfile.read(6)
        masked = self.rfile.read(length & 0x7F)
        text = bytes(byte ^ mask[index % 4] for index, byte in enumerate(masked))
        self.wfile.write(bytes([kind, len(text)]) + text)
        self.close_connection = True

    def log_message(self, format: str, *args: object) -> None:
        pass
