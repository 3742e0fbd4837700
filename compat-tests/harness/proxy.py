"""A proxy before the test registry that records requests, and can want credentials or misbehave."""

import base64
import http.client
import json
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.settings import TIMEOUT

USERNAME, PASSWORD = "alice", "open-sesame"
BASIC = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
# The first byte of a TLS connection: the content type of a handshake record.
TLS_HANDSHAKE = b"\x16"


@dataclass
class Exchange:
    """A request and the registry's response, which a rule may change before it is sent.

    A request that writes goes to the rule first, and on to the registry only if the rule did not
    respond.
    """

    method: str
    path: str
    request_headers: dict[str, str]
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    # If set, only this many bytes of the body are sent.
    cut_after: int | None = None
    # Whether the connection stays open and silent after the body, instead of being closed.
    stalls: bool = False

    def fetches(self, digest: str) -> bool:
        """Returns whether this request downloads the blob or manifest with this digest."""
        return self.method == "GET" and self.path.endswith(digest)

    def respond(self, status: int, body: object, **headers: str) -> None:
        """Replaces the response with a JSON one. In a header's name, `_` stands for `-`."""
        self.status, self.body = status, json.dumps(body).encode()
        self.headers = {key.replace("_", "-"): value for key, value in headers.items()}
        self.headers |= {"Content-Type": "application/json", "Content-Length": str(len(self.body))}

    def refuse(self, status: int, code: str, **headers: str) -> None:
        """Replaces the response with an error in the format of the OCI distribution spec."""
        self.respond(status, {"errors": [{"code": code, "message": code.lower()}]}, **headers)


# Is called for each exchange, and may change or replace its response.
Rule = Callable[[Exchange], None]


def basic_auth(exchange: Exchange) -> None:
    """A rule that demands USERNAME and PASSWORD through basic authentication."""
    if exchange.request_headers.get("authorization") != BASIC:
        exchange.refuse(401, "UNAUTHORIZED", WWW_Authenticate='Basic realm="tests"')


def token_auth(*, anonymous: bool) -> Rule:
    """Returns a rule that demands a bearer token, which it issues at /token.

    Unless `anonymous` is set, getting one takes USERNAME and PASSWORD.
    """

    def rule(exchange: Exchange) -> None:
        given = exchange.request_headers.get("authorization")
        if not exchange.path.startswith("/token"):
            if given != "Bearer granted":
                realm = f"http://{exchange.request_headers['host']}/token"
                challenge = f'Bearer realm="{realm}",service="tests"'
                exchange.refuse(401, "UNAUTHORIZED", WWW_Authenticate=challenge)
        elif anonymous or given == BASIC:
            exchange.respond(200, {"token": "granted"})
        else:
            exchange.refuse(401, "UNAUTHORIZED")

    return rule


class Proxy(ThreadingHTTPServer):
    """Serves on loopback from the moment it is made, and keeps every request in `exchanges`."""

    def __init__(self, upstream: str, rule: Rule | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.rule = rule
        self.exchanges: list[Exchange] = []
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def name_for(self, image: str) -> str:
        """Returns the name under which this proxy serves an image of the registry."""
        return image.replace(self.upstream, self.address, 1)

    def fetches(self, digest: str) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if exchange.fetches(digest)]

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Proxy
    protocol_version = "HTTP/1.1"

    def handle(self) -> None:
        with suppress(ConnectionError):
            # Engines try TLS first. A handshake may have no newline, so the base class could wait
            # forever for the end of a request line.
            if self.connection.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
                self.connection.recv(65536)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
            else:
                super().handle()

    def _body(self) -> bytes:
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        # Each chunk is its size in hexadecimal on a line, and then the data and CRLF.
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def _forward(self, exchange: Exchange, body: bytes | None) -> None:
        headers = {k: v for k, v in exchange.request_headers.items() if k != "transfer-encoding"}
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=TIMEOUT)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            exchange.status, exchange.body = response.status, response.read()
            exchange.headers = dict(response.getheaders())

    def do_GET(self) -> None:
        headers = {key.lower(): ", ".join(self.headers.get_all(key, [])) for key in self.headers}
        exchange = Exchange(self.command, self.path, headers)
        body = None if self.command in ("GET", "HEAD") else self._body()
        if body is None:
            self._forward(exchange, None)
        self.server.exchanges.append(exchange)
        if self.server.rule:
            self.server.rule(exchange)
        # A write that the rule did not respond to still has no response.
        if not exchange.headers:
            self._forward(exchange, body)
        self.send_response_only(exchange.status)
        for key, value in {**exchange.headers, "Connection": "close"}.items():
            if key != "Transfer-Encoding":
                self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(exchange.body[: exchange.cut_after])
        if exchange.stalls:
            self.connection.recv(1)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_GET
