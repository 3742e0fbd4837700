"""Containers that join another's network, PID or IPC namespace."""

import pytest

from harness import images, mounts, network
from harness.client import IDLE
from harness.network import PORT, address_of, ask, published, resolve
from harness.waiting import until

# The most containers in one VM.
MAX_SHARERS = 16


def joining(owner, *kinds):
    return [f"--{kind}=container:{owner.id}" for kind in kinds]


def namespace(container, kind):
    return container.sh(f"readlink /proc/self/ns/{kind}")


@pytest.fixture(scope="module")
def net(module_network):
    return module_network()


@pytest.fixture(scope="module")
def owner(module_docker, probe_image, net):
    options = ("--hostname=main", f"--network={net}", "--network-alias=shop", "--ipc=shareable")
    return network.serve(module_docker, probe_image, *options, "-p7001")


@pytest.fixture(scope="module")
def sidecar(module_docker, probe_image, owner):
    command = ("probe", "serve", "7001")
    container = module_docker.start(*joining(owner, "network"), probe_image, *command)
    container.await_log("ready")
    return container


@pytest.mark.smoke
def test_sidecar_shares_loopback_and_published_ports(owner, sidecar):
    assert ask(sidecar, "peer", "127.0.0.1", PORT) == "127.0.0.1"
    assert ask(owner, "peer", "127.0.0.1", 7001) == "127.0.0.1"
    assert ask(None, "upload", "127.0.0.1", published(owner, "7001/tcp"), 1000) == "1000"


def test_sidecar_has_the_owners_names(owner, sidecar, net):
    assert sidecar.sh("hostname") == sidecar.sh("cat /etc/hostname") == "main"
    assert resolve(sidecar, "shop") == {address_of(owner, net)}
    for name in ("hosts", "resolv.conf"):
        assert sidecar.sh(f"cat /etc/{name}") == owner.sh(f"cat /etc/{name}")


def test_sidecar_has_its_own_files_processes_and_ipc(owner, sidecar):
    owner.sh("touch /owned /dev/shm/owned")
    assert sidecar.try_sh("test -e /owned -o -e /dev/shm/owned").code == 1
    assert sidecar.sh("cat /proc/1/cmdline").split("\0")[2] == "7001"
    for kind in ("pid", "ipc", "mnt"):
        assert namespace(sidecar, kind) != namespace(owner, kind)


def test_inspect_names_the_owner_by_id_and_shows_no_network(owner, sidecar):
    details = sidecar.inspect()
    assert details["HostConfig"]["NetworkMode"] == f"container:{owner.id}"
    assert details["NetworkSettings"]["Networks"] == {}


def test_joiner_has_its_own_image_log_and_exit_code(docker, hub, owner):
    image = hub(images.busybox(images.layer(images.file("own", "own image"))))
    joiner = docker.start(*joining(owner, "network"), image, "sh", "-c", "cat /own; exit 7")
    assert (joiner.wait(), joiner.logs()) == (7, "own image")
    assert (owner.state["Status"], "own image" in owner.logs()) == ("running", False)


def test_joiner_takes_input(docker, owner):
    assert docker("run", "-i", *joining(owner, "network"), "busybox", "cat", stdin=b"in") == "in"


def test_joiners_files_are_kept_and_can_be_copied_and_compared(docker, owner, scratch):
    script = "cat /count 2>/dev/null; echo once >>/count"
    joiner = docker.start(*joining(owner, "network"), "busybox", "sh", "-c", script)
    joiner.wait()
    assert docker("start", "-a", joiner.id) == "once"
    docker("cp", f"{joiner.id}:/count", str(scratch))
    assert (scratch / "count").read_text() == "once\nonce\n"
    assert docker("diff", joiner.id) == "A /count"


def test_running_joiner_is_copied_from_committed_and_listed_alone(docker, owner, scratch):
    joiner = docker.idle(*joining(owner, "network"))
    joiner.sh("echo mine >/mine")
    docker("cp", f"{joiner.id}:/mine", str(scratch))
    assert (scratch / "mine").read_text() == "mine\n"
    assert docker("run", "--rm", docker("commit", joiner.id), "cat", "/mine") == "mine"
    assert "probe" not in docker("top", joiner.id)


def test_joiner_that_exhausts_its_memory_dies_alone(docker, owner):
    hog = "sleep 1; dd if=/dev/zero of=/dev/null bs=200M count=1"
    limits = ("-m32m", "--memory-swap=32m")
    joiner = docker.start(*joining(owner, "network"), *limits, "busybox", "sh", "-c", hog)
    assert (joiner.wait(), joiner.state["OOMKilled"]) == (137, True)
    assert (owner.state["Running"], owner.state["OOMKilled"]) == (True, False)


def test_joiner_has_its_own_health_and_restart_policy(docker, owner):
    script = "[ -e /ran ] || { touch /ran; exit 1; }; exec sleep 86400"
    options = ("--restart=on-failure", "--health-cmd=test -e /ran", "--health-interval=1s")
    joiner = docker.start(*joining(owner, "network"), *options, "busybox", "sh", "-c", script)
    until(lambda: joiner.inspect()["RestartCount"] == 1, "a restart")
    joiner.await_health("healthy")
    assert "Health" not in owner.state


def test_pid_joiner_sees_and_signals_the_owner_and_ends_with_it(docker):
    owner = docker.idle()
    joiner = docker.idle(*joining(owner, "pid"))
    assert namespace(joiner, "pid") == namespace(owner, "pid")
    assert namespace(joiner, "net") != namespace(owner, "net")
    # On dockerd, an exec whose PID namespace ends under it may never return.
    docker.start(*joining(owner, "pid"), "busybox", "sh", "-c", "sleep 1; kill 1")
    assert (owner.wait(), joiner.wait()) == (0, 137)


def test_pid_joiner_that_ends_leaves_no_process_behind(docker, owner):
    docker("run", *joining(owner, "pid"), "busybox", "sh", "-c", "sleep 4242 >/dev/null 2>&1 &")
    until(lambda: "sleep 4242" not in owner.sh("ps"), "the joiner's child to end")


def test_pid_joiner_has_a_network_of_its_own(docker, probe_image, owner, net):
    joiner = network.serve(
        docker, probe_image, *joining(owner, "pid"), f"--network={net}", "-p7000"
    )
    assert ask(owner, "peer", address_of(joiner, net), PORT) == address_of(owner, net)
    assert ask(joiner, "peer", address_of(owner, net), PORT) == address_of(joiner, net)
    assert ask(None, "upload", "127.0.0.1", published(joiner), 1000) == "1000"


def test_ipc_joiner_shares_the_namespace_and_dev_shm(docker, owner):
    joiner = docker.idle(*joining(owner, "ipc"))
    joiner.sh("echo both >/dev/shm/file")
    assert owner.sh("cat /dev/shm/file") == "both"
    assert namespace(joiner, "ipc") == namespace(owner, "ipc")


def test_ipc_of_an_owner_that_does_not_share_it_is_refused(docker, shared):
    result = docker.attempt("run", *joining(shared, "ipc"), "busybox", "true")
    assert (result.code != 0, "non-shareable IPC" in result.err) == (True, True)


@pytest.mark.smoke
def test_sockets_and_mappings_in_a_volume_work_between_them(docker, files_image, new_volume):
    volume = f"-v{new_volume()}:/v"
    owner = docker.start(volume, files_image, "fileprobe", "listen", "/v/socket")
    owner.await_log("ready")
    owner.sh("echo before >/v/file")
    options = (volume, *joining(owner, "network"), files_image, "fileprobe")
    assert docker("run", *options, "dial", "/v/socket") == "hello"
    reader = docker.start(*options, "await", "/v/file", "after")
    reader.await_log("mapped")
    owner.sh("fileprobe map /v/file after")
    assert reader.wait() == 0


def test_joiner_has_mounts_that_the_owner_lacks(docker, owner, new_volume):
    source, volume = mounts.tree({"given": "by the host"}), new_volume()
    options = (f"-v{source}:/bound:ro", f"-v{volume}:/volume", "--tmpfs=/scratch")
    joiner = docker.idle(*joining(owner, "network"), *options)
    joiner.sh("cp /bound/given /scratch && cp /scratch/given /volume")
    assert (new_volume.directory(volume) / "given").read_text() == "by the host"
    (source / "given").write_text("changed")
    assert joiner.sh("cat /bound/given") == "changed"
    assert joiner.try_sh("touch /bound/new").code != 0
    assert owner.try_sh("test -e /bound -o -e /volume").code == 1


def test_shared_volume_outlasts_the_container_that_mounted_it_first(docker, new_volume):
    name = new_volume()
    owner = docker.idle(f"-v{name}:/v")
    joiner = docker.idle(f"-v{name}:/w", *joining(owner, "network"))
    owner.sh("echo first >/v/file")
    docker("rm", "-f", owner.id)
    joiner.sh("echo second >>/w/file")
    assert (new_volume.directory(name) / "file").read_text() == "first\nsecond\n"


def test_pausing_one_leaves_the_other_running(docker):
    owner = docker.idle()
    joiner = docker.idle(*joining(owner, "network"))
    for paused, other in ((owner, joiner), (joiner, owner)):
        docker("pause", paused.id)
        assert (other.sh("echo runs"), other.state["Status"]) == ("runs", "running")
        docker("unpause", paused.id)


def test_joiner_outlives_its_owner_with_only_loopback(docker, probe_image):
    owner = docker.idle()
    joiner = network.serve(docker, probe_image, *joining(owner, "network"))
    docker("stop", owner.id)
    until(lambda: joiner.sh("ip -o link | grep -c eth0 || true") == "0", "the interface to go")
    assert ask(joiner, "peer", "127.0.0.1", PORT) == "127.0.0.1"
    docker("rm", owner.id)
    docker("stop", joiner.id)
    assert owner.id in docker.attempt("start", joiner.id).err


def test_restarted_owner_has_a_new_namespace_which_a_restarted_joiner_joins(docker, probe_image):
    owner = network.serve(docker, probe_image)
    joiner = docker.idle(*joining(owner, "network"), image=probe_image)
    owner.sh("echo kept >/file")
    docker("restart", owner.id)
    owner.await_log("ready", 2)
    assert owner.sh("cat /file") == "kept"
    assert network.probe(joiner, "peer", "127.0.0.1", PORT).code != 0
    docker("restart", joiner.id)
    assert ask(joiner, "peer", "127.0.0.1", PORT) == "127.0.0.1"


def test_joiner_of_a_joiner_is_on_the_first_owners_network(docker, probe_image, sidecar):
    command = ("probe", "peer", "127.0.0.1", str(PORT))
    assert docker("run", *joining(sidecar, "network"), probe_image, *command) == "127.0.0.1"


@pytest.mark.parametrize("kind", ["network", "pid", "ipc"])
def test_owner_must_be_running(docker, kind):
    owner = docker.create("--ipc=shareable", "busybox")
    result = docker.attempt("run", *joining(owner, kind), "busybox", "true")
    assert (result.code != 0, "running" in result.err) == (True, True)


@pytest.mark.parametrize(
    "option", ["--hostname=a", "--dns=192.0.2.1", "--add-host=a:192.0.2.1", "-p80", "--expose=80"]
)
def test_option_for_a_network_of_its_own_conflicts(docker, owner, option):
    result = docker.attempt("create", *joining(owner, "network"), option, "busybox")
    assert "conflicting options" in result.err


def test_sidecar_cannot_be_connected_to_a_network(docker, sidecar):
    result = docker.attempt("network", "connect", "bridge", sidecar.id)
    assert "cannot be connected to any other network" in result.err


def test_compose_service_joins_another(compose, probe_image):
    dial = f"until probe peer 127.0.0.1 {PORT}; do sleep 0.2; done"
    joins = {"network_mode": "service:vpn", "pid": "service:vpn"}
    app = {"image": probe_image, "command": ["sh", "-c", dial], **joins}
    project = compose(services={"vpn": {"image": probe_image}, "app": app})
    project("up", "--detach")
    assert (project.container("app").wait(), project.container("app").logs()) == (0, "127.0.0.1")


@pytest.mark.slow
@pytest.mark.ours
def test_vm_holds_sixteen_and_then_says_so(docker):
    owner = docker.idle()
    options = (*joining(owner, "network"), "busybox", *IDLE)
    joiners = [docker.start(*options) for _ in range(MAX_SHARERS - 1)]
    assert {joiner.state["Pid"] for joiner in joiners} == {owner.state["Pid"]}
    assert str(MAX_SHARERS) in docker.attempt("run", "-d", *options).err
    docker("rm", "-f", joiners[3].id)
    assert docker.start(*options).sh("echo runs") == joiners[-1].sh("echo runs") == "runs"


@pytest.mark.ours
def test_owners_in_two_vms_are_refused(docker, owner, shared):
    options = (*joining(owner, "network"), *joining(shared, "pid"))
    assert "another VM" in docker.attempt("run", *options, "busybox", "true").err
