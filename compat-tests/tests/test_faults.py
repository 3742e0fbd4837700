"""A full disk, clients that do not read or that vanish, and machines that hang."""

import errno
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from harness import building, images, processes, settings
from harness.daemon import Daemon
from harness.waiting import until

pytestmark = pytest.mark.ours
FILLER = settings.SMALL_DISK / "filler"


def fill_disk(leaving=0):
    """Fills the small disk until only `leaving` bytes are free."""
    with FILLER.open("ab", buffering=0) as filler, pytest.raises(OSError) as stop:  # noqa: PT011, PT012
        while True:
            filler.write(bytes(1 << 20))
    assert stop.value.errno == errno.ENOSPC
    os.truncate(FILLER, FILLER.stat().st_size - leaving)


@pytest.fixture
def small_disk_daemon(registry):
    """A daemon with busybox, whose data root is on the small disk."""
    daemon = Daemon(registry.url)
    daemon.data = settings.SMALL_DISK / settings.unique()
    daemon.start()
    with closing(daemon):
        daemon.docker("pull", "busybox")
        yield daemon
        FILLER.unlink(missing_ok=True)


def test_suspension_on_a_full_disk_leaves_the_container_running(small_disk_daemon):
    container = small_disk_daemon.docker.idle()
    fill_disk(leaving=2 << 20)
    reply = small_disk_daemon.docker.api.post(f"{container.route}/suspend")
    until(lambda: shutil.disk_usage(settings.SMALL_DISK).free > 1 << 20, "the room to come back")
    assert "No space left on device" in reply.message
    assert (container.state["Suspended"], container.sh("echo runs")) == (False, "runs")
    (event,) = container.events("event=suspend_failed")
    assert event["Actor"]["Attributes"]["error"] == reply.message


def test_full_disk_is_named_and_removing_things_still_works(small_disk_daemon, hub):
    docker = small_disk_daemon.docker
    name = hub(images.busybox(images.layer(images.file("zeros", bytes(8 << 20)))))
    spare = [docker.create("busybox") for _ in range(2)]
    # The layer fits, and the disk that is built from it does not.
    fill_disk(leaving=2 << 20)
    assert "No space left on device" in docker.attempt("pull", name).err
    fill_disk()
    assert "No space left on device" in docker.attempt("pull", hub(images.novel(1 << 20))).err
    assert "No space left on device" in docker.attempt("start", spare[0].id).err
    assert "disk is full" in docker.attempt("create", "busybox").err
    docker("rm", spare[0].id)
    small_disk_daemon.stop()
    fill_disk()
    small_disk_daemon.start()
    fill_disk()
    docker("rm", spare[1].id)
    assert (docker.listed(), docker("images", "-q", name)) == ([], "")
    FILLER.unlink()
    assert docker("run", "--rm", name, "stat", "-c%s", "/zeros") == str(8 << 20)


def test_vm_boots_cold_if_the_disk_has_no_room_for_a_template(small_disk_daemon):
    container = small_disk_daemon.docker.idle()
    assert small_disk_daemon.source_of(container.id) == "cold"
    assert "too full for a template" in small_disk_daemon.log.read_text()


def actions(container):
    return [event["Action"] for event in container.events()]


def test_writes_wait_for_a_full_disk_to_have_room_and_then_go_on(small_disk_daemon):
    container = small_disk_daemon.docker.idle()
    container.sh("echo kept >/file && sync")
    fill_disk()
    # The container's reserve covers this.
    container.sh("echo small >/during && sync")
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(container.sh, "dd if=/dev/zero of=/more bs=1M count=4 conv=fsync")
        until(lambda: "disk_full" in actions(container), "the event")
        assert (container.sh("cat /file"), writing.done()) == ("kept", False)
        FILLER.unlink()
        writing.result()
    until(lambda: "disk_has_room" in actions(container), "the event")
    assert "the disk is full" in small_disk_daemon.log.read_text()
    small_disk_daemon.docker("restart", container.id)
    assert container.sh("cat /file /during; wc -c </more").split() == ["kept", "small", "4194304"]
    assert container.state["Error"] == ""


@pytest.mark.slow
def test_container_that_waits_for_room_can_be_stopped_and_keeps_what_it_had_synced(
    small_disk_daemon,
):
    docker = small_disk_daemon.docker
    script = "trap 'exit 7' TERM; while :; do seq 1000; sleep 0.2; done"
    health = ("--health-cmd=seq 500", "--health-interval=100ms")
    container = docker.start(*health, "busybox", "sh", "-c", script)
    container.sh("echo kept >/file && sync")
    fill_disk()
    docker("exec", "-d", container.id, "sh", "-c", "head -c 4m /dev/zero >/more; sync")
    until(lambda: "disk_full" in actions(container), "the event")
    docker("stop", "-t1", container.id)
    until(lambda: "could not be saved" in container.state["Error"], "the loss to be reported")
    FILLER.unlink()
    docker("start", container.id)
    assert container.sh("echo again >>/file && sync && cat /file") == "kept\nagain"


def test_last_writes_that_could_not_be_saved_show_in_the_state_and_the_log(small_disk_daemon):
    docker = small_disk_daemon.docker
    script = "trap 'head -c 4m /dev/zero >/result; exit 0' USR1; echo ready; sleep 999 & wait"
    container = docker.start("busybox", "sh", "-c", script)
    container.await_log("ready")
    fill_disk()
    docker("kill", "-sUSR1", container.id)
    assert container.wait() == 0
    until(lambda: "disk is full" in container.state["Error"], "the loss to be reported")
    assert "last writes could not be saved" in small_disk_daemon.log.read_text()


def test_copy_to_a_stopped_container_on_a_full_disk_fails_and_breaks_nothing(small_disk_daemon):
    docker = small_disk_daemon.docker
    container = docker.create("busybox", "sh", "-c", "echo well >/file && sync && cat /file")
    fill_disk(leaving=2 << 20)
    large = images.tar(images.file("large", bytes(8 << 20)))
    assert "disk is full" in docker.attempt("cp", "-", f"{container.id}:/", stdin=large).err
    FILLER.unlink()
    assert docker("start", "-a", container.id) == "well"


@pytest.fixture
def own(new_daemon):
    """A daemon with busybox, for this test alone."""
    started = new_daemon()
    started.docker("pull", "busybox")
    return started


def descriptors(daemon):
    return len(processes.open_files(daemon.process.pid))


def test_clients_that_never_read_fill_no_memory_and_hold_up_no_stop(own):
    docker, api = own.docker, own.docker.api
    # The first container makes a template, for which the daemon keeps a descriptor.
    docker("run", "--rm", "busybox", "true")
    until(lambda: not own.runners(), "the builder and that container to end")
    before = descriptors(own)
    flood = ("cat", "/dev/zero")
    container = docker.create("--init", "busybox", *flood)
    with ExitStack() as non_readers:
        non_readers.enter_context(api.start_request("GET", "/events"))
        non_readers.enter_context(
            api.hijack(f"{container.route}/attach", stream=1, stdout=1).socket
        )
        docker("start", container.id)
        non_readers.enter_context(api.hijack(f"{container.create_exec(*flood)}/start", {}).socket)
        non_readers.enter_context(
            api.start_request("GET", f"{container.route}/logs", follow=1, stdout=1)
        )
        non_readers.enter_context(api.start_request("GET", "/images/busybox/get"))
        written = "cat /proc/[0-9]*/io | grep wchar | sort -k2n | tail -n 2"
        until(lambda: container.sh(written) == container.sh(written), "both floods to be held up")
        assert processes.mebibytes(own.process.pid, "VmHWM") < 64
        docker("stop", container.id)
        docker("rm", container.id)
    until(lambda: descriptors(own) <= before, "the connections to be closed")


def test_clients_that_vanish_halfway_leave_nothing(own):
    api, container = own.docker.api, own.docker.idle()
    before, blobs = descriptors(own), own.files("blobs")
    half = building.context("FROM busybox", images.file("large", os.urandom(4 << 20)))[: 2 << 20]
    for method, route, query in [
        ("POST", "/images/load", {}),
        ("POST", "/images/create", {"fromSrc": "-"}),
        ("POST", "/build", {}),
        ("PUT", f"{container.route}/archive", {"path": "/tmp"}),
    ]:
        api.start_request(method, route, half, **query).close()
    for route in ("/images/busybox/get", f"{container.route}/export", f"{container.route}/stats"):
        with api.open("GET", route) as answer:
            answer.read(100)
    until(lambda: descriptors(own) <= before and not own.files("partial"), "all to be given up")
    assert (own.files("blobs"), container.sh("echo well")) == (blobs, "well")


@pytest.mark.slow
def test_hung_machines_hold_up_nothing_else_and_can_be_ended(own):
    docker = own.docker
    stopped, removed = docker.idle("--restart=always"), docker.idle()
    families = [processes.family(one.state["Pid"]) for one in (stopped, removed)]
    # Stop only the first container's last process, so on QEMU its runner still runs. Stop all of
    # the second's.
    for pid in (families[0][-1], *families[1]):
        os.kill(pid, signal.SIGSTOP)
    try:
        with ExitStack() as stack, ThreadPoolExecutor() as pool:
            for container in (stopped, removed):
                # The pause waits for the hung guest, and later commands queue behind the pause.
                stack.enter_context(docker.api.start_request("POST", f"{container.route}/pause"))
            assert (len(docker.listed("status=running")), stopped.logs()) == (2, "ready")
            stop = pool.submit(docker, "stop", "-t0", stopped.id)
            removal = pool.submit(docker, "rm", "-f", removed.id)
            assert docker("run", "--rm", "busybox", "echo", "well") == "well"
            assert (stop.result(), removal.result()) == (stopped.id, removed.id)
        assert (stopped.state["Status"], stopped.state["ExitCode"]) == ("exited", 137)
        until(lambda: not own.runners(), "the machines to end")
    finally:
        for pid in filter(processes.alive, (pid for family in families for pid in family)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def test_forced_removal_ends_a_run_as_killed_and_not_as_lost(own):
    container = own.docker.idle()
    own.docker("rm", "-f", container.id)
    (death,) = container.events("event=die")
    assert death["Actor"]["Attributes"]["exitCode"] == "137"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["stop", "kill"])
def test_stop_holds_though_the_runner_dies_before_it_hears_of_it(own, command):
    container = own.docker.idle("--restart=unless-stopped")
    runner = container.state["Pid"]
    os.kill(runner, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(own.docker, command, container.id)
        try:
            until(lambda: container.events("event=kill"), "the signal to be sent")
        finally:
            os.kill(runner, signal.SIGKILL)
        assert ending.result() == container.id
    assert container.state["Status"] == "exited"
    own.stop()
    own.start()
    assert (container.state["Status"], own.runners()) == ("exited", [])


def test_step_of_a_build_goes_with_its_daemon_and_a_failed_one_is_kept(own):
    assert "non-zero code" in building.build(own.docker, "FROM busybox\nRUN false", forcerm=0).error
    failed = own.docker("ps", "-aq")
    with own.docker.api.open("POST", "/build", building.context("FROM busybox\nRUN sleep 999")):
        until(lambda: own.docker("ps", "-q"), "the step to run")
        own.stop(signal.SIGKILL)
    own.start()
    assert (own.docker("ps", "-aq"), len(failed)) == (failed, 12)
    until(
        lambda: processes.with_open_files_in(own.data) == [own.process.pid],
        "the step's runner to end",
    )
