"""Makes system calls on request, on the host or in a container. actors.py starts and drives it.

A request is a line of JSON, [NAME, ARGUMENT...], that names a function of this file or of `os`. The
reply has the number of the "request", and a "value" or an "errno". Only the standard library may be
imported.
"""

import ctypes
import errno
import fcntl
import json
import mmap
import os
import select
import signal
import socket
import stat
import struct
import sys
import zlib
from collections.abc import Callable
from typing import Any

AT_FDCWD = -100
AT_SYMLINK_FOLLOW = 0x400
RENAME_FLAGS = {"RENAME_NOREPLACE": 1, "RENAME_EXCHANGE": 2, "RENAME_WHITEOUT": 4}
# From linux/inotify.h, without the prefix IN_.
EVENTS = {
    "MODIFY": 0x2,
    "ATTRIB": 0x4,
    "CLOSE_WRITE": 0x8,
    "MOVED_FROM": 0x40,
    "MOVED_TO": 0x80,
    "CREATE": 0x100,
    "DELETE": 0x200,
    "DELETE_SELF": 0x400,
    "MOVE_SELF": 0x800,
}
EVENT_FLAGS = {**EVENTS, "Q_OVERFLOW": 0x4000, "IGNORED": 0x8000, "ISDIR": 0x40000000}
INOTIFY_EVENT = struct.Struct("iIII")
READ_SIZE = 1 << 20

libc = ctypes.CDLL(None, use_errno=True)
mappings: list[mmap.mmap] = []
# The path of each watch, by its inotify descriptor and watch descriptor.
watches: dict[tuple[int, int], str] = {}


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def put(path: str, text: str, flags: int = os.O_CREAT | os.O_TRUNC) -> None:
    descriptor = os.open(path, os.O_WRONLY | flags, 0o644)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def append(path: str, text: str) -> None:
    put(path, text, os.O_APPEND)


def rewrite(path: str, text: str) -> None:
    """Overwrites the start of a file, and restores its modification time."""
    before = os.stat(path)
    put(path, text, 0)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def get(path: str) -> str:
    with open(path) as file:
        return file.read()


def make(files: dict[str, str]) -> None:
    """Makes these files, and their directories. A name that ends in a slash is a directory."""
    for path, text in files.items():
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if not path.endswith("/"):
            put(path, text)


def set_time(path: str, seconds: int) -> None:
    os.utime(path, (seconds, seconds))


def set_attribute(path: str, name: str, text: str) -> None:
    os.setxattr(path, name, text.encode())


def rename2(source: str, target: str, flag: str) -> None:
    paths = (AT_FDCWD, source.encode(), AT_FDCWD, target.encode())
    checked(libc.renameat2(*paths, RENAME_FLAGS[flag]))


def link_descriptor(descriptor: int, path: str) -> None:
    source = f"/proc/self/fd/{descriptor}".encode()
    checked(libc.linkat(AT_FDCWD, source, AT_FDCWD, path.encode(), AT_SYMLINK_FOLLOW))


def status(file: str | int, field: str) -> Any:
    """Returns a field, such as st_size, of a path's lstat or a descriptor's fstat."""
    return getattr(os.fstat(file) if isinstance(file, int) else os.lstat(file), field)


def read_at(descriptor: int, offset: int = 0) -> str:
    return os.pread(descriptor, READ_SIZE, offset).decode()


def write_at(descriptor: int, text: str, offset: int = 0) -> None:
    os.pwrite(descriptor, text.encode(), offset)


def append_records(descriptor: int, writer: str, numbers: list[int], size: int) -> None:
    """Writes a line of `size` bytes for each number, each with one call."""
    for number in numbers:
        line = f"{writer} {number} ".ljust(size - 1, writer[0]) + "\n"
        if os.write(descriptor, line.encode()) != size:
            raise OSError(errno.EIO, "a short write")


def map_file(path: str, writable: bool = False) -> int:
    """Maps a whole file, shared, and returns a number for the mapping."""
    with open(path, "r+b" if writable else "rb") as file:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        mappings.append(mmap.mmap(file.fileno(), 0, access=access))
    return len(mappings) - 1


def load(mapping: int) -> str:
    return mappings[mapping][:].decode()


def store(mapping: int, text: str) -> None:
    mappings[mapping][: len(text)] = text.encode()


def describe(path: str, times: bool) -> Any:
    """Returns what a path is and holds, or the name of the error that looking it up gives."""
    try:
        found = os.lstat(path)
        description: dict[str, Any] = {"mode": stat.filemode(found.st_mode)}
        if stat.S_ISLNK(found.st_mode):
            return {**description, "target": os.readlink(path)}
        if times:
            description["mtime"] = found.st_mtime_ns
        if stat.S_ISREG(found.st_mode):
            text = get(path)
            content = text if len(text) < 40 else zlib.crc32(text.encode())
            description.update(size=found.st_size, links=found.st_nlink, content=content)
            if "user.colour" in os.listxattr(path):
                description["colour"] = os.getxattr(path, "user.colour").decode()
        return description
    except OSError as error:
        return errno.errorcode[error.errno or 0]


def observe(paths: list[str], times: bool = True) -> dict[str, Any]:
    """Describes each path, and then lists those that are directories.

    The listings come last because they can refresh what a guest has cached of their entries.
    """
    seen = {path: describe(path, times) for path in paths}
    for path, description in seen.items():
        if isinstance(description, dict) and description["mode"].startswith("d"):
            description["entries"] = sorted(os.listdir(path))
    return seen


def lock(descriptor: int, kind: str, operation: int = fcntl.LOCK_EX) -> None:
    {"flock": fcntl.flock, "fcntl": fcntl.lockf}[kind](descriptor, operation)


def await_signal() -> None:
    signal.sigwait({signal.SIGUSR1})


def listen(port: int) -> int:
    return socket.create_server(("", port)).detach()


def accept(listener: int) -> int:
    return checked(libc.accept(listener, None, None))


def bind_udp(port: int) -> int:
    receiver = socket.socket(type=socket.SOCK_DGRAM)
    receiver.bind(("", port))
    return receiver.detach()


def connect(address: str, port: int, protocol: str = "tcp") -> int:
    sender = socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)
    sender.connect((address, port))
    return sender.detach()


def send_byte(descriptor: int) -> None:
    os.write(descriptor, b"!")


def await_byte(descriptor: int) -> None:
    os.read(descriptor, 1)


def new_inotify() -> int:
    return checked(libc.inotify_init())


def watch(inotify: int, path: str) -> None:
    number = checked(libc.inotify_add_watch(inotify, path.encode(), sum(EVENTS.values())))
    watches[inotify, number] = path


def events_until(inotify: int, last: str) -> list[tuple[str, int]]:
    """Reads events, as "FLAGS PATH" and the cookie, until one contains `last`."""
    events: list[tuple[str, int]] = []
    while not any(last in text for text, _ in events):
        # Input ends the wait, so that a test that has given up leaves the actor usable.
        if inotify not in select.select([inotify, sys.stdin], [], [])[0]:
            break
        data = os.read(inotify, READ_SIZE)
        while data:
            number, mask, cookie, length = INOTIFY_EVENT.unpack_from(data)
            name = data[INOTIFY_EVENT.size :][:length].rstrip(b"\0").decode()
            data = data[INOTIFY_EVENT.size + length :]
            flags = ",".join(flag for flag, bit in EVENT_FLAGS.items() if mask & bit)
            path = os.path.normpath(os.path.join(watches.get((inotify, number), ""), name))
            events.append((f"{flags} {path}", cookie))
    return events


def batch(*requests: list[Any]) -> list[Any]:
    """Performs the requests with no input between them."""
    return [perform(*request) for request in requests]


def after(cause: list[Any], request: list[Any]) -> Any:
    """Replies at once, and again with the result of `request` once `cause` has returned."""
    reply(value=None)
    perform(*cause)
    return perform(*request)


def follow(request: list[Any]) -> None:
    """Repeats a request until input arrives, and replies with each result that is new."""
    last = None
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        if (result := perform(*request)) != last:
            reply(value=(last := result))


def perform(name: str, *arguments: Any) -> Any:
    function: Callable[..., Any] = globals().get(name) or getattr(os, name)
    return function(*arguments)


def reply(**fields: Any) -> None:
    print(json.dumps({"request": request_number, **fields}), flush=True)


if __name__ == "__main__":
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for request_number, line in enumerate(sys.stdin, 1):  # noqa: B007 - reply reads it.
        try:
            reply(value=perform(*json.loads(line)))
        except OSError as failure:
            reply(errno=failure.errno)
