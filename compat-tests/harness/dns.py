"""A name server that knows a few names, over UDP and TCP."""

import fcntl
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness import settings

A, AAAA = 1, 28
NO_SUCH_NAME = 3
TRUNCATED = 0x200
DATAGRAM_LIMIT = 512


def query(name: str, kind: int = A) -> bytes:
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack(">6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack(">BHH", 0, kind, 1)


def framed(message: bytes) -> bytes:
    return struct.pack(">H", len(message)) + message


def _answer(request: bytes, names: dict[str, list[str]], limit: int, asked: set[str]) -> bytes:
    labels, end = [], 12
    while length := request[end]:
        labels.append(request[end + 1 : end + 1 + length].decode().lower())
        end += 1 + length
    name, question = ".".join(labels), request[12 : end + 5]
    (kind,) = struct.unpack_from(">H", request, end + 1)
    asked.add(name)
    records = []
    for address in names.get(name, []):
        if kind == (AAAA if ":" in address else A):
            data = socket.inet_pton(socket.AF_INET6 if kind == AAAA else socket.AF_INET, address)
            records.append(struct.pack(">3HIH", 0xC00C, kind, 1, 0, len(data)) + data)
    flags = 0x8180 | (0 if name in names else NO_SUCH_NAME)
    if 12 + len(question) + sum(map(len, records)) > limit:
        flags, records = flags | TRUNCATED, []
    header = request[:2] + struct.pack(">5H", flags, 1, len(records), 0, 0)
    return header + question + b"".join(records)


class _StreamServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


@contextmanager
def serving(address: str, names: dict[str, list[str]]) -> Iterator[set[str]]:
    """Yields the names asked for. Port 53 is one to a namespace, so workers take turns."""
    asked: set[str] = set()

    class Datagram(socketserver.DatagramRequestHandler):
        def handle(self) -> None:
            self.wfile.write(_answer(self.rfile.read(), names, DATAGRAM_LIMIT, asked))

    class Stream(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            while length := int.from_bytes(self.rfile.read(2), "big"):
                self.wfile.write(framed(_answer(self.rfile.read(length), names, 0xFFFF, asked)))

    with ExitStack() as stack:
        fcntl.flock(
            stack.enter_context((settings.WORK / f"dns-{address}").open("w")), fcntl.LOCK_EX
        )
        at = (address, 53)
        for server in (socketserver.UDPServer(at, Datagram), _StreamServer(at, Stream)):
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
        yield asked
