"""Today's daemon takes over a data root, and running containers, from a released one.

`scripts/test-upgrade` builds the release and runs these. A test that ends a container has one of
its own, so the tests may run in any order.
"""

from contextlib import closing
from types import SimpleNamespace

import pytest

from harness import building, images, mounts, network, processes, settings, upgrade_objects
from harness.upgrade_answers import assert_keys_kept, assert_values_kept, describe_objects
from harness.upgrade_objects import SECRET, new_daemon, switch_to
from harness.upgrade_routes import Survey, call_every_route
from harness.waiting import read_until, until

pytestmark = [pytest.mark.ours, pytest.mark.upgrade]
DOCKERFILE_WITH_RUN = "FROM busybox\nARG WORD=built\nRUN echo $WORD >/word"
SERVE = "echo served >/tmp/index.html; httpd -h /tmp; echo ready; sleep 86400 & wait"
EXIT_ON_SIGNAL = "trap 'exit 3' USR1; echo ready; sleep 86400 & wait"
# The count is only in the shell's memory, so it goes on only if that memory was restored.
COUNT_INPUT = "n=0; echo ready; while read line; do echo $line $((n += 1)); done"


def start_containers(daemon, files_image):
    """Starts the containers whose runners are to outlive the release's daemon."""
    docker = daemon.docker
    server = docker.start(
        *("--name=server", "-p80", "--network=back", "--network-alias=web"),
        *("-vfiles:/files:nocopy", f"-v{daemon.home}/host:/host"),
        *("--health-cmd=test ! -e /sick", "--health-interval=3s", "--health-retries=1"),
        *("--label=bulkhead.secret-env=TOKEN", f"-eTOKEN={SECRET}", "busybox", "sh", "-c", SERVE),
    )
    relay = f"-v{daemon.socket}:{mounts.ENGINE_SOCKET}"
    containers = SimpleNamespace(
        server=server,
        peer=mounts.forwarder(docker, files_image, mounts.ENGINE_SOCKET, relay, "--network=back"),
        terminal=docker.start("-it", "busybox", "sh", "-c", "echo ready; exec sh"),
        reader=docker.start("-i", "busybox", "sh", "-c", COUNT_INPUT),
        crashing=docker.start("--restart=on-failure", "busybox", "sh", "-c", EXIT_ON_SIGNAL),
        paused=docker.idle(),
        to_stop=docker.idle(),
        to_restart=docker.idle(),
        to_remove=docker.idle("--label=bulkhead.egress=none"),
    )
    for container in (containers.terminal, containers.reader, containers.crashing):
        container.await_log("ready")
    server.await_health("healthy")
    docker("pause", containers.paused.id)
    return containers


@pytest.fixture(scope="module")
def upgrade(registry, files_image):
    """Today's daemon, which has taken over, with the answers from just before and after that."""
    # The runners come from the warm pool, as they do by default.
    daemon = new_daemon(settings.RELEASED, registry, "[start]\npool-size = 1")
    daemon.start()
    with closing(daemon):
        upgrade_objects.create_objects(daemon, registry)
        built = building.build(daemon.docker, DOCKERFILE_WITH_RUN, t="with-run")
        containers = start_containers(daemon, files_image)
        before = describe_objects(daemon.docker.api)
        switch_to(settings.BULKHEAD, daemon)
        after = describe_objects(daemon.docker.api)
        yield SimpleNamespace(
            docker=daemon.docker,
            home=daemon.home,
            built=built,
            containers=containers,
            before=before,
            after=after,
        )


@pytest.fixture
def docker(upgrade):
    return upgrade.docker


@pytest.fixture
def old(upgrade):
    """The containers that the release started."""
    return upgrade.containers


def fetch(client, host):
    return client.sh(f"wget -qO- http://{host}/")


def send_line(container, line):
    """Writes a line to a container that runs `COUNT_INPUT`, and waits for it to be logged."""
    attached = container.docker.api.hijack(f"{container.route}/attach", stream=1, stdin=1)
    with attached.socket as stdin:
        stdin.sendall(f"{line}\n".encode())
        container.await_log(line)


def test_every_object_gives_the_same_answers(upgrade):
    assert_values_kept(upgrade.before, upgrade.after)


def test_no_answer_of_any_route_has_lost_a_key(registry):
    keys = []
    for program in (settings.RELEASED, settings.BULKHEAD):
        daemon = new_daemon(program, registry)
        daemon.start()
        with closing(daemon):
            keys.append(call_every_route(daemon, registry))
    assert_keys_kept(*keys)


def test_release_reads_what_today_writes_in_the_same_format(registry):
    daemon = new_daemon(settings.BULKHEAD, registry)
    daemon.start()
    with closing(daemon):
        upgrade_objects.create_objects(daemon, registry)
        today = describe_objects(daemon.docker.api)
        switch_to(settings.RELEASED, daemon)
        assert_values_kept(describe_objects(daemon.docker.api), today)


def test_build_cache_has_every_step(upgrade, docker):
    assert set(upgrade_objects.build(docker).cached) == {True}
    again = building.build(docker, DOCKERFILE_WITH_RUN)
    assert (again.id, again.cached) == (upgrade.built.id, [True, True])
    assert docker("run", "--rm", "with-run", "cat", "/word") == "built"


def test_committed_image_runs_and_can_be_built_on_saved_and_pushed(upgrade, docker, registry):
    child = building.build(docker, "FROM committed\nCOPY more /more", images.file("more", "more"))
    bind = f"-v{upgrade.home}/host:/host"
    assert docker("run", "--rm", bind, child.id, "cat", "/added", "/more") == "new\nmore"
    assert "manifest.json" in images.untar(docker.api.get("/images/committed/get").body)
    docker("tag", "committed", f"{registry.address}/committed")
    assert "digest: sha256:" in docker("push", f"{registry.address}/committed")


def test_created_container_starts_with_its_options_secret_and_volume(docker):
    assert upgrade_objects.run_options_container(docker) == upgrade_objects.OPTIONS_SHOWN


def test_stopped_container_has_its_changed_files(docker):
    assert {"A /added", "D /etc/motd"} <= set(docker("diff", "finished").splitlines())
    archive = docker.api.get("/containers/finished/archive", path="/added").body
    assert images.untar(archive)["added"][1] == b"new\n"


def test_exec_gets_input_the_secret_and_its_exit_code(docker, old):
    script = "cat; echo $TOKEN >&2; exit 5"
    result = docker.attempt("exec", "-i", old.server.id, "sh", "-c", script, stdin=b"typed")
    assert (result.code, result.out, result.err) == (5, "typed", SECRET)


def test_exec_gets_a_terminal_of_its_size(docker, old):
    with docker.terminal("exec", "-it", old.server.id, "stty", "size", size=(31, 97)) as terminal:
        terminal.expect(b"31 97")
        assert terminal.wait() == 0


def test_volume_and_bind_are_still_served(upgrade, old):
    assert old.server.sh(upgrade_objects.LIST_VOLUME).splitlines() == upgrade_objects.VOLUME_LISTING
    old.server.sh("echo written >/host/file")
    assert (upgrade.home / "host" / "file").read_text() == "written\n"


def test_what_a_released_runner_is_too_old_for_says_to_restart_it(docker, old):
    docker("network", "create", "--ipv6", "six")
    for command in (
        ("run", "--rm", f"--network=container:{old.server.id}", "busybox", "true"),
        ("network", "connect", "six", old.server.id),
    ):
        assert "restart" in docker.attempt(*command).err
    assert fetch(old.peer, "web") == "served"


def test_released_kernel_still_runs_containers(registry):
    daemon = new_daemon(settings.BULKHEAD, registry)
    daemon.environment["BULKHEAD_KERNEL"] = f"{settings.RELEASED}-vmlinux"
    daemon.start()
    with closing(daemon):
        docker = daemon.docker
        owner = docker.idle(f"-v{daemon.home}/host:/host", "-m64m")
        assert owner.sh("ls /host") == "busybox"
        assert "kernel" in docker.attempt("run", "--network=host", "busybox", "true").err


def test_terminal_is_resized_attached_to_and_ended(docker, old):
    assert docker.api.post(f"{old.terminal.route}/resize", h=33, w=99).status == 200
    attached = docker.api.hijack(f"{old.terminal.route}/attach", stream=1, stdin=1, stdout=1)
    with attached.socket as terminal:
        terminal.sendall(b"stty size; exit 4\n")
        read_until(terminal.fileno(), b"33 99")
    assert old.terminal.wait() == 4


def test_input_arrives_and_the_log_is_followed(docker, old):
    with docker.spawn("logs", "--follow", old.reader.id) as follower:
        send_line(old.reader, "heard")
        assert read_until(follower.stdout.fileno(), b"heard 1\n") == b"ready\nheard 1\n"


def test_files_are_copied_both_ways_listed_exported_and_committed(docker, old):
    docker("cp", "-", f"{old.server.id}:/root", stdin=images.tar(images.file("copied", "content")))
    archive = docker.attempt("cp", f"{old.server.id}:/root/copied", "-").stdout
    assert images.untar(archive)["copied"][1] == b"content"
    assert "A /root/copied" in docker("diff", old.server.id).splitlines()
    assert "root/copied" in images.untar(docker.api.get(f"{old.server.route}/export").body)
    image = docker("commit", old.server.id)
    assert docker("run", "--rm", image, "cat", "/root/copied") == "content"


def test_top_and_stats_describe_the_workload(docker, old):
    assert "httpd -h /tmp" in docker("top", old.server.id)
    stats = docker.api.get(f"{old.server.route}/stats", stream=0).json
    assert stats["pids_stats"]["current"] >= 3
    assert stats["memory_stats"]["usage"] > 0
    assert stats["cpu_stats"]["cpu_usage"]["total_usage"] > 0


def test_update_reaches_the_control_group(docker, old):
    docker("update", "--pids-limit=77", "--memory=200m", "--memory-swap=200m", old.server.id)
    limits = old.server.sh("cd /sys/fs/cgroup; cat pids.max memory.max")
    assert limits.split() == ["77", str(200 << 20)]


def test_health_check_goes_on(old):
    old.server.sh("touch /sick")
    old.server.await_health("unhealthy")
    old.server.sh("rm /sick")
    old.server.await_health("healthy")


def test_restart_policy_holds_and_can_be_changed(docker, old):
    old.crashing.try_sh("kill -USR1 1")
    old.crashing.await_log("ready", count=2)
    until(lambda: old.crashing.inspect()["RestartCount"] == 1, "the restart to be counted")
    docker("update", "--restart=no", old.crashing.id)
    docker("kill", "--signal=USR1", old.crashing.id)
    assert old.crashing.wait() == 3


def test_published_port_and_peers_are_still_reached(old):
    port = network.published(old.server, "80/tcp")
    assert network.exchange("127.0.0.1", port, b"GET / HTTP/1.0\r\n\r\n").endswith(b"served\n")
    assert fetch(old.peer, "web") == "served"


def test_relayed_socket_leads_to_the_new_daemon(old):
    assert old.peer.id in mounts.client_inside(old.peer)("ps", "-q", "--no-trunc").split()


def test_new_container_and_old_ones_reach_each_other(docker, old):
    new = docker.start("--name=new", "--network=back", "busybox", "sh", "-c", SERVE)
    new.await_log("ready")
    assert (fetch(new, "web"), fetch(old.peer, "new")) == ("served", "served")


def test_rename_reaches_the_peers(docker, old):
    docker("rename", old.server.id, "renamed")
    assert fetch(old.peer, "renamed") == "served"


def test_network_is_connected_and_disconnected(docker, old):
    docker("network", "connect", "back", old.reader.id)
    assert fetch(old.reader, "web") == "served"
    docker("network", "disconnect", "back", old.reader.id)
    assert "10.99.0." not in old.reader.sh("ip address")


def test_paused_container_is_unpaused_paused_and_killed(docker, old):
    docker("unpause", old.paused.id)
    assert old.paused.sh("echo awake") == "awake"
    docker("pause", old.paused.id)
    assert old.paused.state["Status"] == "paused"
    docker("kill", old.paused.id)
    assert old.paused.wait() == 137


def test_stop_is_graceful(docker, old):
    docker("stop", old.to_stop.id)
    assert (old.to_stop.state["Status"], old.to_stop.state["ExitCode"]) == ("exited", 0)


def test_restart_gives_a_new_runner_the_old_disk_and_log(docker, old):
    runner = old.to_restart.state["Pid"]
    old.to_restart.sh("echo kept >/file")
    docker("restart", old.to_restart.id)
    old.to_restart.await_log("ready", count=2)
    assert old.to_restart.sh("cat /file") == "kept"
    assert old.to_restart.state["Pid"] != runner


def test_refusal_is_reported_and_removal_ends_the_runner(docker, old):
    assert network.resolve(old.to_remove, "example.test") == set()
    until(lambda: old.to_remove.events("event=egress_refused"), "the refusal's event")
    runner = old.to_remove.state["Pid"]
    docker("rm", "--force", old.to_remove.id)
    until(lambda: not processes.alive(runner), "the runner to end")
    assert not old.to_remove.exists()


def take_checkpoint(survey, container, name):
    """Saves a container and stops it, through a survey that notes the answers."""
    route = "/containers/{name}/checkpoints"
    request = {"CheckpointID": name, "Exit": True}
    assert survey.call(f"POST {route}", "created", request, target=container.id).status == 201
    survey.call(f"GET {route}", "listed", target=container.id)


@pytest.mark.kvm
def test_old_checkpoint_is_restored_and_an_old_runner_is_checkpointed(registry):
    daemon = new_daemon(settings.RELEASED, registry)
    daemon.start()
    with closing(daemon):
        docker = daemon.docker
        released, today = Survey(daemon), Survey(daemon)
        remove = "DELETE /containers/{name}/checkpoints/{item}"
        container = docker.start("-i", "busybox", "sh", "-c", COUNT_INPUT)
        send_line(container, "first")
        take_checkpoint(released, container, "by-release")
        docker("start", "--checkpoint=by-release", container.id)
        send_line(container, "second")
        docker("checkpoint", "create", "--leave-running", container.id, "spare")
        released.call(remove, "deleted", target=container.id, item="spare")

        switch_to(settings.BULKHEAD, daemon)
        take_checkpoint(today, container, "of-old-runner")
        docker("start", "--checkpoint=of-old-runner", container.id)
        send_line(container, "third")
        docker("kill", container.id)
        docker("start", "--checkpoint=by-release", container.id)
        send_line(container, "again")
        today.call(remove, "deleted", target=container.id, item="by-release")

        counted = ["ready", "first 1", "second 2", "third 3", "again 2"]
        assert container.logs().splitlines() == counted
        assert container.sh("echo here") == "here"
        assert_keys_kept(released.paths, today.paths)
