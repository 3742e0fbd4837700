"""Processes that run short or hang, and commands that could take a VM from one another."""

import os
import resource
import select
import signal
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager

import pytest

from harness import network, settings
from harness.daemon import Daemon
from harness.vm_routes import suspend
from harness.waiting import read_until, until

pytestmark = pytest.mark.ours


@contextmanager
def exhausted(pid, limit):
    """Lowers a process's soft `limit`, nofile or nproc, so that it gets no further one of those."""

    def prlimit(*arguments):
        command = ["prlimit", f"--pid={pid}", *arguments]
        return subprocess.check_output(command, text=True, **settings.as_user()).strip()

    before = prlimit(f"--{limit}", "--output=SOFT", "--noheadings")
    used = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
    lowest_free = min(set(range(max(used) + 2)) - used)
    prlimit(f"--{limit}={lowest_free if limit == 'nofile' else 1}:")
    try:
        yield
    finally:
        prlimit(f"--{limit}={before}:")


# Root has no limit on threads.
LIMITS = ["nofile", *(["nproc"] if settings.UNPRIVILEGED or os.geteuid() else [])]
CAUSES = {"nofile": "Too many open files", "nproc": "cannot take a request now"}


@pytest.mark.slow
@pytest.mark.parametrize("limit", LIMITS)
def test_exhausted_runner_goes_on_and_its_link_is_made_later(new_daemon, probe_image, limit):
    daemon = new_daemon()
    short = network.serve(daemon.docker, probe_image)
    with exhausted(short.state["Pid"], limit):
        assert CAUSES[limit] in daemon.docker.attempt("pause", short.id).err
        peer = network.serve(daemon.docker, probe_image)
    until(lambda: network.reaches(peer, network.address_of(short)), "the link to be made")
    assert short.sh("echo alive") == "alive"


def test_runner_that_wakes_with_no_descriptor_left_thaws_the_workload_later(
    new_daemon, probe_image
):
    daemon = new_daemon()
    container = network.serve(daemon.docker, probe_image, f"-p127.0.0.1::{network.PORT}")
    log = daemon.data / "containers" / container.id / "runner.log"
    with socket.create_connection(("127.0.0.1", network.published(container))) as connection:
        connection.sendall(b"echo\nbefore\n")
        read_until(connection.fileno(), b"before")
        suspend(container)
        with exhausted(container.state["Pid"], "nofile"):
            connection.sendall(b"after\n")
            until(lambda: CAUSES["nofile"] in log.read_text(), "the wake to run short")
        read_until(connection.fileno(), b"after")


@pytest.mark.slow
def test_flood_of_connections_leaves_descriptors_for_requests(registry, probe_image):
    daemon = Daemon(registry.url)
    daemon.program = ["prlimit", "--nofile=512", *daemon.program]
    daemon.start()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with closing(daemon), ExitStack() as clients:
        container = network.serve(daemon.docker, probe_image, f"-p127.0.0.1::{network.PORT}")
        daemon.docker("kill", "--signal=STOP", container.id)
        address = ("127.0.0.1", network.published(container))
        for _ in range(700):
            clients.enter_context(socket.create_connection(address))
        log = daemon.data / "containers" / container.id / "runner.log"
        until(lambda: "Too many open files" in log.read_text(), "the gateway to run short")
        assert container.sh("echo alive") == "alive"


@pytest.mark.slow
def test_stop_ends_a_runner_that_hangs_between_restarts(docker):
    container = docker.start("--restart=always", "busybox", "sh", "-c", "sleep 0.5; exit 1")
    runner = until(lambda: container.state["Pid"], "the runner")

    def is_backing_off():
        details = container.inspect()
        return details["RestartCount"] >= 5 and details["State"]["Restarting"]

    until(is_backing_off, "a long back-off")
    os.kill(runner, signal.SIGSTOP)
    docker("stop", "-t0", container.id)
    assert container.state["Status"] == "exited"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["update --restart=always", "network disconnect bridge", "rm"])
def test_export_of_a_stopped_container_outlasts_other_commands(docker, api, command):
    container = docker.start("busybox", "dd", "if=/dev/zero", "of=/big", "bs=1M", "count=30")
    container.wait()
    with api.open("GET", f"{container.route}/export") as export:
        size = len(export.read(1 << 20))
        docker(*command.split(), container.id)
        assert size + len(export.read()) > 30 << 20


def test_start_after_an_update_gets_a_vm_of_the_new_size(docker):
    container = docker.create("busybox", "grep", "MemTotal", "/proc/meminfo")
    docker("diff", container.id)
    docker("update", "--memory=5g", "--memory-swap=-1", container.id)
    assert int(docker("start", "--attach", container.id).split()[1]) > 5 << 20


@pytest.mark.smoke
def test_hundreds_of_waiters_for_a_lock_leave_the_mount_usable(docker, files_image):
    container = docker.idle("-v/v", image=files_image)
    assert container.sh("fileprobe crowd /v/lock 300 /v/other") == "usable"


def test_large_bodies_wait_for_room_and_small_ones_do_not(new_daemon):
    api = new_daemon().docker.api
    head = (
        b"POST /auth HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 4194304\r\n\r\n"
    )
    with ExitStack() as stack:
        *holders, waiter = (stack.enter_context(api.connect()) for _ in range(33))
        # The daemon asks for a body once it has room for it.
        for holder in holders:
            holder.sendall(head)
            assert b"100 Continue" in holder.recv(99)
        waiter.sendall(head)
        assert api.post("/volumes/create", {}).status == 201
        assert select.select([waiter], [], [], 0.2)[0] == []
        holders[0].close()
        assert b"100 Continue" in waiter.recv(99)
