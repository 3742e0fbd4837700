"""Measures TCP for scripts/bench-network, on Bulkhead and on plain QEMU.

Both guests run probe.c, and the host times it.
"""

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

# Makes the probe count bytes without checking them, which would measure the emulated CPU.
UNCHECKED = {"PROBE_UNCHECKED": "1"}
INIT = f"""#!/busybox sh
/busybox ip address add 10.0.2.15/24 dev eth0
/busybox ip link set eth0 up
/busybox ip route add default via 10.0.2.2
PROBE_UNCHECKED=1 exec /probe serve {PORT}
"""
# The one path that plain QEMU has no equivalent of.
BETWEEN_CONTAINERS = "container to container"
# How many short connections count as much work as a mebibyte.
CONNECTIONS_PER_MEBIBYTE = 4


@contextmanager
def plain_qemu(options: list[str]) -> Iterator[int]:
    """Boots a guest on QEMU's user-mode network, and yields the host port of its probe."""
    port = network.free_port()
    nic = ("-device", "virtio-net-device,netdev=net")
    backend = ("-netdev", f"user,id=net,hostfwd=tcp:127.0.0.1:{port}-:{PORT}")
    with plain_guest.booted([*options, *backend, *nic], INIT, network.probe_program()):
        yield port


def measure_rate(port: int, mebibytes: int, verb: str, *onward: object) -> float:
    """Runs one client of probe.c, and returns its rate in MiB or connections a second."""
    units = mebibytes * CONNECTIONS_PER_MEBIBYTE if verb == "short" else mebibytes
    size = str(units if verb == "short" else units << 20)
    command = [network.probe_program(), verb, "127.0.0.1", port, size, *onward]
    start = time.monotonic()
    result = execute([str(word) for word in command], UNCHECKED, timeout_factor=10)
    seconds = time.monotonic() - start
    if result.out != size:
        sys.exit(f"bench-network: {verb} got to {result.out!r} of {size}. {result.err}")
    return units / seconds


def compare(
    bulkhead_port: int, qemu_port: int, host: int, neighbour: str, rounds: int, size: int
) -> None:
    """Measures each path in turns, and prints the rounds and their medians.

    `host` is the port of a probe on the host, and `neighbour` the address of a second container.
    """
    requests: dict[str, tuple[str, tuple[object, ...]]] = {
        "host to guest, published port": ("upload", ()),
        "guest to host, published port": ("download", ()),
        "guest to host, outbound": ("order", (OUTSIDE, host)),
        BETWEEN_CONTAINERS: ("order", (neighbour, PORT)),
        "short connections a second": ("short", ()),
    }
    ports = {
        name: [bulkhead_port] if name == BETWEEN_CONTAINERS else [bulkhead_port, qemu_port]
        for name in requests
    }
    turns = [
        (name, port, verb, onward)
        for name, (verb, onward) in requests.items()
        for port in ports[name]
    ]
    # A warm-up, because the emulator translates code the first time that it runs it.
    for _, port, verb, onward in turns:
        measure_rate(port, 8, verb, *onward)
    rates = defaultdict(list)
    for number in range(1, rounds + 1):
        for name, port, verb, onward in turns:
            rates[name, port].append(measure_rate(port, size, verb, *onward))
        figures = (
            "/".join(f"{rates[name, port][-1]:.0f}" for port in ports[name]) for name in requests
        )
        print(f"round {number}, Bulkhead/QEMU:", ", ".join(figures))

    print(f"{'median MiB/s':32}{'Bulkhead':>10}{'QEMU':>10}{'ratio':>8}")
    for name in requests:
        on_bulkhead = median(rates[name, bulkhead_port])
        line = f"{name:32}{on_bulkhead:10.1f}"
        if name != BETWEEN_CONTAINERS:
            on_qemu = median(rates[name, qemu_port])
            line += f"{on_qemu:10.1f}{on_bulkhead / on_qemu:8.2f}"
        print(line)


def main(rounds: int, size: int, engine: str) -> None:
    with ExitStack() as stack:
        registry = stack.enter_context(closing(Registry()))
        image = registry.publish(network.probe_image())
        daemon = Daemon(registry.url, engine=engine)
        daemon.start()
        stack.enter_context(closing(daemon))
        container, neighbour = (
            network.serve(daemon.docker, image, "-ePROBE_UNCHECKED=1", f"-p{PORT}")
            for _ in range(2)
        )
        options = plain_guest.machine_options(container)
        qemu_port = stack.enter_context(plain_qemu(options))
        host = stack.enter_context(network.host_server(**UNCHECKED))
        print(f"One TCP stream of {size} MiB, with {plain_guest.size(options)} in each guest")
        bulkhead_port = network.published(container)
        compare(bulkhead_port, qemu_port, host.port, network.address_of(neighbour), rounds, size)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
