"""The measuring half of scripts/bench-network. Both guests run probe.c, and the host times it."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import median

from harness import network, plain_guest
from harness.client import execute
from harness.daemon import Daemon
from harness.network import OUTSIDE, PORT
from harness.registry import Registry

UNCHECKED = {"PROBE_UNCHECKED": "1"}
INIT = f"""#!/busybox sh
/busybox ip address add 10.0.2.15/24 dev eth0
/busybox ip link set eth0 up
/busybox ip route add default via 10.0.2.2
PROBE_UNCHECKED=1 exec /probe serve {PORT}
"""
BETWEEN = "container to container"


@contextmanager
def plain_qemu(options: list[str]) -> Iterator[int]:
    """Yields the host port that leads to the guest's probe."""
    port = network.free_port()
    card = ("-device", "virtio-net-device,netdev=net")
    backend = ("-netdev", f"user,id=net,hostfwd=tcp:127.0.0.1:{port}-:{PORT}")
    with plain_guest.booted([*options, *backend, *card], INIT, network.probe_program()):
        yield port


def rate(port: int, mebibytes: int, verb: str, *onward: object) -> float:
    size = str(mebibytes << 20)
    command = [network.probe_program(), verb, "127.0.0.1", port, size, *onward]
    start = time.monotonic()
    result = execute([str(word) for word in command], UNCHECKED, timeout_factor=10)
    seconds = time.monotonic() - start
    if result.out != size:
        sys.exit(f"bench-network: {verb} moved {result.out!r} of {size} bytes. {result.err}")
    return mebibytes / seconds


def compare(ours: int, theirs: int, host: int, neighbour: str, rounds: int, size: int) -> None:
    requests: dict[str, tuple[str, tuple[object, ...]]] = {
        "host to guest, published port": ("upload", ()),
        "guest to host, published port": ("download", ()),
        "guest to host, outbound": ("order", (OUTSIDE, host)),
        BETWEEN: ("order", (neighbour, PORT)),
    }
    turns = [
        (name, port, verb, onward)
        for name, (verb, onward) in requests.items()
        for port in ([ours] if name == BETWEEN else [ours, theirs])
    ]
    # The emulator translates code when it first meets it.
    for _, port, verb, onward in turns:
        rate(port, 8, verb, *onward)
    rates = defaultdict(list)
    for number in range(1, rounds + 1):
        for name, port, verb, onward in turns:
            rates[name, port].append(rate(port, size, verb, *onward))
        figures = (
            "/".join(f"{rates[t[:2]][-1]:.0f}" for t in turns if t[0] == n) for n in requests
        )
        print(f"round {number}, Bulkhead/QEMU:", ", ".join(figures))

    print(f"{'median MiB/s':32}{'Bulkhead':>10}{'QEMU':>10}{'ratio':>8}")
    for name in requests:
        first = median(rates[name, ours])
        line = f"{name:32}{first:10.1f}"
        if name != BETWEEN:
            second = median(rates[name, theirs])
            line += f"{second:10.1f}{first / second:8.2f}"
        print(line)


def main(rounds: int, size: int) -> None:
    with ExitStack() as stack:
        registry = stack.enter_context(closing(Registry()))
        image = registry.publish(network.probe_image())
        daemon = Daemon(registry.url)
        daemon.start()
        stack.enter_context(closing(daemon))
        container, neighbour = (
            network.serve(daemon.docker, image, "-ePROBE_UNCHECKED=1", f"-p{PORT}")
            for _ in range(2)
        )
        options = plain_guest.machine_options(container)
        theirs = stack.enter_context(plain_qemu(options))
        host = stack.enter_context(network.host_server(**UNCHECKED))
        print(f"One TCP stream of {size} MiB, with {plain_guest.size(options)} in each guest")
        ours = network.published(container)
        compare(ours, theirs, host.port, network.address_of(neighbour), rounds, size)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
