"""Forks of a running container."""

import signal

import pytest

from harness import mounts, network
from harness.network import PORT, address_of, ask, free_port, published
from harness.policy import audit, labels
from harness.trees import files_below
from harness.vm_routes import attempt, fork, suspend
from harness.waiting import read_until, until

pytestmark = pytest.mark.ours
# Runs each line of its input, so that a test can ask the very process that was forked.
SHELL = ("busybox", "sh", "-c", "echo ready; exec sh 2>&1")


def start_shell(docker, *options):
    container = docker.start("-i", *options, *SHELL)
    container.await_log("ready")
    return container


def tell(container, line):
    """Has a container of SHELL run `line`, and returns the output."""
    attached = container.docker.api.hijack(f"{container.route}/attach", stream=1, stdin=1)
    marks = container.logs().count("<end>")
    with attached.socket as stdin:
        stdin.sendall(f"echo '<start>'; {line}; echo '<end>'\n".encode())
        container.await_log("<end>", marks + 1)
    return container.logs().rpartition("<start>")[2].partition("<end>")[0].strip()


def mebibytes_on_disk(directory):
    """Returns the room that the files below a directory take, with hard links counted once."""
    files = {status.st_ino: status for status in files_below(directory).values()}
    return sum(status.st_blocks for status in files.values()) >> 11


@pytest.mark.smoke
def test_forks_have_the_parents_memory_and_files_and_then_their_own(docker):
    parent = start_shell(docker)
    tell(parent, "word=remembered; echo parent >/file")
    first, second = fork(parent, 2)
    assert tell(first, "echo $word; cat /file; word=changed; echo first >/file").split() == [
        *("remembered", "parent")
    ]
    for other in (second, parent):
        assert tell(other, "echo $word; cat /file").split() == ["remembered", "parent"]
    assert "ready" not in first.logs()


def test_each_has_its_own_name_address_port_and_entropy(docker, probe_image, new_network):
    net, port = new_network(), free_port()
    options = (f"--network={net}", "--network-alias=db", "--hostname=first", f"-p{port}:{PORT}")
    parent = network.serve(docker, probe_image, *options)
    family = [parent, *fork(parent, 2)]
    for describe in (
        lambda one: one.inspect()["Name"],
        lambda one: one.sh("head -c16 /dev/urandom | md5sum"),
        published,
    ):
        assert len(set(map(describe, family))) == 3
    for one in family[1:]:
        assert one.sh("hostname; cat /etc/hostname").split() == [one.id[:12]] * 2
        assert f"/containers/{one.id}/hostname" in one.sh("cat /proc/self/mountinfo")
        assert ask(None, "upload", "127.0.0.1", published(one), 1000) == "1000"
        assert ask(one, "peer", address_of(parent, net), PORT) == address_of(one, net)
    assert network.resolve(family[1], "db") == {address_of(parent, net)}


@pytest.mark.slow
def test_disk_is_shared_and_outlasts_the_parent_and_the_daemon(new_daemon):
    daemon = new_daemon()
    docker = daemon.docker
    parent = docker.idle()
    digest = parent.sh("for i in $(seq 25); do cat /bin/busybox; done >/big; sync; md5sum /big")
    before = mebibytes_on_disk(daemon.data / "containers")
    forks = [*fork(parent, 2), *fork(parent)]
    assert mebibytes_on_disk(daemon.data / "containers") < before + 15
    forks[0].sh("echo own >/own")
    docker("rm", "-f", parent.id)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    docker("restart", forks[0].id)
    assert forks[0].sh("md5sum /big; cat /own") == f"{digest}\nown"
    assert (daemon.data / "format").read_text() == "2\n"
    assert len(audit(daemon, "create")) == 4


def test_parent_and_a_forks_fork_keep_every_write(docker):
    parent = docker.idle()
    parent.sh("echo first >/log")
    (child,) = fork(parent)
    for container, word in ((parent, "parent"), (child, "child")):
        container.sh(f"echo {word} >>/log")
    (grandchild,) = fork(child)
    grandchild.sh("echo grandchild >>/log")
    for container, last in ((parent, ["parent"]), (grandchild, ["child", "grandchild"])):
        docker("restart", container.id)
        assert container.sh("cat /log").split() == ["first", *last]


@pytest.mark.slow
def test_fork_is_checkpointed_committed_and_joined_like_any_other(docker):
    parent = start_shell(docker)
    tell(parent, "echo parent >/log")
    (child,) = fork(parent)
    tell(child, "echo child >>/log")
    assert docker("run", "--rm", docker("commit", child.id), "cat", "/log") == "parent\nchild"
    docker("checkpoint", "create", child.id, "one")
    docker("start", "--checkpoint=one", child.id)
    assert tell(child, "echo restored >>/log; cat /log").split() == ["parent", "child", "restored"]
    joiner = docker("run", f"--network=container:{child.id}", "busybox", "hostname")
    docker("restart", "-t0", child.id)
    assert (joiner, child.sh("wc -l </log")) == (child.id[:12], "3")


@pytest.mark.smoke
def test_mounts_stay_shared_and_their_files_open(docker, new_volume):
    source, volume = mounts.tree({"work/file": "old", "log": ""}), new_volume()
    parent = start_shell(docker, f"-v{source}:/m", f"-v{volume}:/v")
    assert tell(parent, "cd /m/work; exec 3>>/m/log; cat file") == "old"
    (child,) = fork(parent)
    (source / "work/file").write_text("new")
    for container, word in ((child, "child"), (parent, "parent")):
        assert tell(container, f"echo {word} >&3; echo {word} >>/v/log; cat file") == "new"
    for log in (source / "log", new_volume.directory(volume) / "log"):
        assert log.read_text() == "child\nparent\n"


def test_watchers_and_sockets_work_in_a_fork(docker, files_image):
    source = mounts.tree({"deep/": ""})
    engine = f"-v{mounts.socket_path(docker)}:{mounts.ENGINE_SOCKET}"
    parent = mounts.forwarder(docker, files_image, mounts.ENGINE_SOCKET, engine, f"-v{source}:/m")
    parent.sh("ls /m/deep")
    (child,) = fork(parent)
    assert mounts.client_inside(child).api.get("/_ping").body == b"OK"
    (source / "deep/new").touch()
    assert child.sh("ls /m/deep") == "new"


def test_checkpoint_with_a_bind_finds_its_files_again_and_one_that_has_gone_is_stale(docker):
    source = mounts.tree({"kept": "kept\n", "gone": "gone\n", "replaced": "old\n"})
    container = start_shell(docker, f"-v{source}:/m")
    tell(container, "exec 3<>/m/kept 4<>/m/gone 5<>/m/replaced")
    docker("checkpoint", "create", container.id, "one")
    for name in ("gone", "replaced"):
        (source / name).unlink()
    (source / "replaced").write_text("new\n")
    docker("start", "--checkpoint=one", container.id)
    assert tell(container, "cat <&3; cat /m/replaced").split() == ["kept", "new"]
    for descriptor in (4, 5):
        assert "Stale file handle" in tell(container, f"cat <&{descriptor}")


def test_wait_for_a_lock_goes_on_in_parent_and_fork(docker, files_image):
    bind = f"-v{mounts.tree()}:/m"
    holder = docker.idle(bind, image=files_image)
    with mounts.lock_holder(holder, "flock", "/m/lock") as holding:
        read_until(holding.stdout.fileno(), b"locked")
        script = "fileprobe hold flock /m/lock; exec sleep 86400"
        parent = docker.start(bind, files_image, "sh", "-c", script)
        parent.await_log("waiting")
        (child,) = fork(parent)
        assert "locked" not in parent.logs() + child.logs()
    for container in (parent, child):
        container.await_log("locked")


def test_suspended_parent_is_forked_and_its_fork_suspended(docker):
    parent = start_shell(docker)
    tell(parent, "word=remembered")
    suspend(parent)
    (child,) = fork(parent)
    suspend(child)
    assert tell(child, "echo $word") == "remembered"


def test_forks_have_the_parents_policy(docker, probe_image, outside):
    policy = labels(egress="none", ttl="1h", secret_env="TOKEN")
    parent = docker.idle(*policy, "-eTOKEN=hidden", "-m100m", image=probe_image)
    (child,) = fork(parent)
    assert child.inspect()["Policy"] == parent.inspect()["Policy"]
    assert not network.reaches(child, network.OUTSIDE, outside.port)
    assert (child.sh("echo $TOKEN"), "hidden" in str(child.inspect())) == ("hidden", False)


@pytest.mark.slow
def test_forks_count_against_the_limits_and_all_start_or_none(new_daemon):
    docker = new_daemon(config="[admission]\nmax-running = 3").docker
    parent = docker.idle()
    assert "max-running" in attempt("fork", parent, "--count=3").err
    assert docker.listed() == [parent.id]
    assert len(fork(parent, 2)) == 2


def test_fork_that_cannot_start_takes_the_others_with_it(docker, new_network):
    # The subnet has addresses for the gateway and five containers.
    parent = docker.idle(f"--network={new_network(f'--subnet={network.free_prefix()}.0/29')}")
    assert attempt("fork", parent, "--count=5").code == 1
    assert (docker.listed(), parent.sh("echo runs")) == ([parent.id], "runs")


@pytest.mark.slow
def test_forks_of_a_request_that_the_daemon_did_not_live_to_answer_are_removed(new_daemon):
    daemon = new_daemon()
    docker = daemon.docker
    parent = docker.idle()
    with docker.api.connect() as connection:
        connection.sendall(f"POST {parent.route}/fork?count=8 HTTP/1.0\r\n\r\n".encode())
        until(lambda: len(docker.listed()) > 1, "the first fork")
        daemon.stop(signal.SIGKILL)
    daemon.start()
    assert (docker.listed(), parent.sh("echo runs")) == ([parent.id], "runs")


@pytest.mark.parametrize("count", ["0", "257", "many"])
def test_count_must_be_a_number_within_the_limit(api, shared, count):
    reply = api.post(f"{shared.route}/fork", count=count)
    assert (reply.status, "count" in reply.message) == (400, True)


def test_what_cannot_be_forked_says_why(docker):
    paused, stopped = docker.idle(), docker.create("busybox")
    docker("pause", paused.id)
    for container, reason in (
        (paused, "paused"),
        (stopped, "not running"),
        (docker.idle("--network=host"), "host's network"),
    ):
        assert reason in attempt("fork", container).err
