"""Unix sockets of the host in a container: the engine's own, and any other."""

import json
import os
import signal
import socketserver
import threading

import pytest

from harness import images, mounts, network
from harness.mounts import ENGINE_SOCKET, client_inside, forwarder, mounts_of, socket_path


class Reverser(socketserver.StreamRequestHandler):
    """Sends back its input in reverse, so it replies only after the client's half-close."""

    def handle(self):
        self.wfile.write(self.rfile.read()[::-1])


@pytest.fixture(scope="module")
def agent():
    """The path of a unix socket on the host that a Reverser serves."""
    path = mounts.tree() / "agent.sock"
    with socketserver.ThreadingUnixStreamServer(str(path), Reverser) as server:
        os.chown(path, *mounts.OWNER)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield path
        server.shutdown()


@pytest.fixture(scope="module")
def top():
    root = mounts.tree({"work/part/file": "shared", "readonly/": "", "workshop/secret": "secret"})
    (root / "work/out").symlink_to(root / "workshop")
    return root


@pytest.fixture(scope="module")
def job(module_docker, files_image, top):
    """A container that has the engine's socket and two binds, as a CI job would."""
    options = (f"-v{top}/work:/work", f"-v{top}/readonly:/readonly:ro")
    socket = f"-v{socket_path(module_docker)}:{ENGINE_SOCKET}"
    return forwarder(module_docker, files_image, ENGINE_SOCKET, socket, *options)


@pytest.fixture(scope="module")
def inside(job):
    """A client whose requests come from inside `job`."""
    return client_inside(job)


def create(client, **host_config):
    body = {"Image": "busybox", "Labels": {client.label: ""}, "HostConfig": host_config}
    return client.api.post("/containers/create", body)


def bind_options(path):
    return {"type": "none", "o": "bind", "device": str(path)}


def ways_to_bind(path):
    """Returns a HostConfig for each way in which a request can bind a path of the host."""
    driver = {"DriverConfig": {"Name": "local", "Options": bind_options(path)}}
    return [
        {"Binds": [f"{path}:/m"]},
        {"binds": [f"{path}:/m:ro"]},
        {"Mounts": [{"Type": "bind", "Source": str(path), "Target": "/m"}]},
        {"Mounts": [{"Type": "volume", "Target": "/m", "VolumeOptions": driver}]},
    ]


@pytest.mark.smoke
def test_container_has_a_bind_a_volume_and_a_socket(docker, new_volume, files_image, agent):
    source, volume = mounts.tree({"given": "by the host"}), new_volume()
    options = (f"-v{source}:/bound", f"-v{volume}:/volume", f"-v{agent}:/ssh/agent")
    container = forwarder(docker, files_image, "/ssh/agent", *options)
    container.sh("test -S /ssh/agent && cp /bound/given /volume")
    assert (new_volume.directory(volume) / "given").read_text() == "by the host"
    data = os.urandom(1 << 20)
    port = network.published(container)
    assert network.exchange("127.0.0.1", port, data, half_close=True) == data[::-1]


def test_client_in_a_container_drives_the_engine(job, inside):
    assert job.id in inside.listed()
    assert inside("run", "--rm", "-i", "busybox", "rev", stdin=b"abc\n") == "cba"
    data = os.urandom(1 << 20)
    assert inside.attempt("exec", "-i", job.id, "cat", stdin=data).stdout == data
    assert mounts_of(job)[ENGINE_SOCKET]["Type"] == "bind"


def test_stream_through_the_socket_holds_up_no_other_request(inside, module_volume):
    with inside.api.open("GET", "/events", filters={"type": ["volume"]}) as events:
        name = inside("volume", "create", f"--label={inside.label}")
        assert json.loads(events.readline())["Actor"]["ID"] == name
    assert name in module_volume.listed()


def test_sibling_may_have_what_the_container_has(inside, top):
    options = (
        f"-v{top}/work/part:/part",
        f"-v{top}/readonly:/readonly:ro",
        f"-v{top}/work/new:/new",
    )
    assert inside("run", "--rm", *options, "busybox", "cat", "/part/file") == "shared"


@pytest.mark.ours
@pytest.mark.parametrize(
    "path", [".", "workshop", "work/../workshop", "work/out", "work/out/secret"]
)
def test_other_host_paths_are_refused(inside, top, path):
    before = inside.listed()
    for request in ways_to_bind(f"{top}/{path}"):
        reply = create(inside, **request)
        assert (reply.status, str(top) in reply.message) == (403, True), request
    assert inside.listed() == before


@pytest.mark.ours
def test_refused_bind_makes_no_directory(inside, top):
    for path in ("absent", "work/out/absent", "readonly/absent"):
        assert create(inside, Binds=[f"{top}/{path}:/m"]).status == 403
        assert not (top / path).exists()


@pytest.mark.ours
def test_read_only_path_cannot_be_made_writable(inside, top):
    assert create(inside, Binds=[f"{top}/readonly:/m"]).status == 403
    volume = {"Labels": {inside.label: ""}, "DriverOpts": bind_options(top / "readonly")}
    assert inside.api.post("/volumes/create", volume).status == 403


@pytest.mark.ours
def test_other_sockets_are_refused(inside, agent):
    assert create(inside, Binds=[f"{agent}:/agent"]).status == 403


@pytest.mark.ours
def test_volume_cannot_stand_for_another_host_path(inside, module_volume, top):
    def make(path):
        body = {"Labels": {inside.label: ""}, "DriverOpts": bind_options(top / path)}
        return inside.api.post("/volumes/create", body).status

    assert (make("work/part"), make("workshop")) == (201, 403)
    operators = module_volume("-otype=none", "-oo=bind", f"-odevice={top}/workshop")
    assert create(inside, Binds=[f"{operators}:/m"]).status == 403


@pytest.mark.ours
def test_another_containers_binds_cannot_be_borrowed(docker, inside, job, top):
    other = docker.create(f"-v{top}/workshop:/workshop", "busybox")
    assert create(inside, VolumesFrom=[other.id]).status == 403
    assert create(inside, VolumesFrom=[job.id]).status == 201


@pytest.mark.ours
def test_container_with_other_paths_can_be_removed_but_not_entered(docker, inside, top):
    other = docker.create(f"-v{top}/workshop:/workshop", "busybox")
    call = inside.api.call
    refusals = {
        "start": call("POST", f"{other.route}/start"),
        "restart": call("POST", f"{other.route}/restart"),
        "exec": call("POST", f"{other.route}/exec", {"Cmd": ["true"]}),
        "attach": inside.api.hijack(f"{other.route}/attach", logs=1, stdout=1),
        "logs": call("GET", f"{other.route}/logs", stdout=1),
        "stat": call("HEAD", f"{other.route}/archive", path="/workshop/secret"),
        "copy out": call("GET", f"{other.route}/archive", path="/workshop/secret"),
        "copy in": call("PUT", f"{other.route}/archive", images.tar(), path="/workshop"),
        "export": call("GET", f"{other.route}/export"),
        "commit": call("POST", "/commit", container=other.id),
    }
    assert {name: one.status for name, one in refusals.items() if one.status != 403} == {}
    assert other.id in inside("ps", "-aq", "--no-trunc")
    assert inside("inspect", "--format={{.State.Status}}", other.id) == "created"
    inside("rm", "--force", other.id)
    assert not other.exists()


@pytest.mark.ours
def test_path_that_becomes_a_link_after_the_create_is_refused(inside, job, top):
    job.sh("mkdir /work/later")
    sibling = inside.create(f"-v{top}/work/later:/m", "busybox", "cat", "/m/secret")
    job.sh(f"rmdir /work/later; ln -s {top}/workshop /work/later")
    result = inside.attempt("start", "--attach", sibling.id)
    assert (result.code, result.out) == (1, "")


@pytest.mark.ours
def test_sibling_with_the_socket_is_scoped_too(inside, files_image, top):
    """The sibling binds the socket by Docker's usual path, and does not run as root."""
    options = (f"-v{ENGINE_SOCKET}:/docker.sock", f"-v{top}/work/part:/part", "--user=alice")
    nested = client_inside(forwarder(inside, files_image, "/docker.sock", *options))
    assert create(nested, Binds=[f"{top}/work/part:/m"]).status == 201
    assert create(nested, Binds=[f"{top}/work:/m"]).status == 403


@pytest.mark.ours
def test_link_to_the_socket_gives_the_scoped_relay_too(new_daemon, files_image, top):
    """The relay also works again after the daemon restarts, with the same scope."""
    daemon, alias = new_daemon(), mounts.tree() / "alias"
    alias.symlink_to(daemon.socket)
    daemon.docker("pull", "busybox")
    options = (f"-v{alias}:/socket", f"-v{top}/work:/work")
    inside = client_inside(forwarder(daemon.docker, files_image, "/socket", *options))
    assert create(inside, Binds=[f"{top}:/m"]).status == 403
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert create(inside, Binds=[f"{top}:/m"]).status == 403
    assert create(inside, Binds=[f"{top}/work:/m"]).status == 201


@pytest.mark.slow
@pytest.mark.ours
def test_full_relay_allows_any_path(new_daemon, files_image, top):
    docker = new_daemon(config='socket-relay = "full"').docker
    docker("pull", "busybox")
    inside = client_inside(forwarder(docker, files_image, "/socket", f"-v{ENGINE_SOCKET}:/socket"))
    assert create(inside, Binds=[f"{top}:/m"]).status == 201


@pytest.mark.ours
def test_relay_can_be_turned_off(new_daemon, agent):
    daemon = new_daemon(config='socket-relay = "off"')
    daemon.docker("pull", "busybox")
    for path in (ENGINE_SOCKET, daemon.socket):
        reply = create(daemon.docker, Binds=[f"{path}:/socket"])
        assert (reply.status, "socket-relay" in reply.message) == (403, True)
    assert create(daemon.docker, Binds=[f"{agent}:/socket"]).status == 201
