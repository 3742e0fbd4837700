"""A DNS server with a fixed table of names, over UDP and TCP, to stand in for the host's."""

import fcntl
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness import settings

# The names and numbers are those of RFC 1035 and, for AAAA, RFC 3596.
A, AAAA = 1, 28
CLASS_IN = 1
FLAG_QR, FLAG_TC, FLAG_RD, FLAG_RA = 0x8000, 0x200, 0x100, 0x80
RCODE_NXDOMAIN = 3
HEADER_SIZE = 12
# A compression pointer to the name in the question, which follows the header.
QUESTION_NAME = 0xC000 | HEADER_SIZE
MAX_UDP_SIZE, MAX_TCP_SIZE = 512, 0xFFFF
PORT = 53
QUERY_ID = 7


def query(name: str, kind: int = A) -> bytes:
    """Returns a recursive query for the records of one type."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    header = struct.pack(">6H", QUERY_ID, FLAG_RD, 1, 0, 0, 0)
    return header + labels + struct.pack(">BHH", 0, kind, CLASS_IN)


def framed(message: bytes) -> bytes:
    """Returns the message after its length, as TCP carries it."""
    return struct.pack(">H", len(message)) + message


def _respond(request: bytes, names: dict[str, list[str]], limit: int, asked: set[str]) -> bytes:
    """Returns the response to a query, truncated if it exceeds `limit`, and records the name."""
    labels = []
    end = HEADER_SIZE
    while length := request[end]:
        labels.append(request[end + 1 : end + 1 + length].decode().lower())
        end += 1 + length
    name = ".".join(labels)
    # After the labels come a zero byte, QTYPE and QCLASS.
    question = request[HEADER_SIZE : end + 5]
    (kind,) = struct.unpack_from(">H", request, end + 1)
    asked.add(name)
    records = []
    for address in names.get(name, []):
        if kind == (AAAA if ":" in address else A):
            data = socket.inet_pton(socket.AF_INET6 if kind == AAAA else socket.AF_INET, address)
            ttl = 0
            fields = struct.pack(">3HIH", QUESTION_NAME, kind, CLASS_IN, ttl, len(data))
            records.append(fields + data)
    flags = FLAG_QR | FLAG_RD | FLAG_RA | (0 if name in names else RCODE_NXDOMAIN)
    if HEADER_SIZE + len(question) + sum(map(len, records)) > limit:
        flags |= FLAG_TC
        records = []
    header = request[:2] + struct.pack(">5H", flags, 1, len(records), 0, 0)
    return header + question + b"".join(records)


class _StreamServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


@contextmanager
def serving(address: str, names: dict[str, list[str]]) -> Iterator[set[str]]:
    """Serves the addresses in `names`, and yields the set of names that have been asked for.

    The pytest workers share a network namespace, so a file lock makes them take turns at port 53.
    """
    asked: set[str] = set()

    class Datagram(socketserver.DatagramRequestHandler):
        def handle(self) -> None:
            self.wfile.write(_respond(self.rfile.read(), names, MAX_UDP_SIZE, asked))

    class Stream(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            while length := int.from_bytes(self.rfile.read(2), "big"):
                response = _respond(self.rfile.read(length), names, MAX_TCP_SIZE, asked)
                self.wfile.write(framed(response))

    with ExitStack() as stack:
        lock_file = stack.enter_context((settings.WORK / f"dns-{address}").open("w"))
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        endpoint = (address, PORT)
        for server in (socketserver.UDPServer(endpoint, Datagram), _StreamServer(endpoint, Stream)):
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
        yield asked
