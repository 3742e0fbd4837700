"""What BuildKit builds may do and keep: policy, the scoped socket, and the cache's size."""

import json
from contextlib import closing

import pytest

from harness import images, network
from harness.buildx import Project
from harness.git_server import GitServer
from harness.mounts import ENGINE_SOCKET, client_inside, forwarder
from harness.policy import audit, labels, limit_in, refusal
from harness.waiting import read_until, until

MEGABYTE = "head -c 1000000 /dev/urandom"


def cache(docker):
    """Returns the type of each entry of the build cache that is not small."""
    entries = docker.api.get("/system/df", type="build-cache").json["BuildCache"] or []
    return sorted(entry["Type"] for entry in entries if entry["Size"] >= 10**6)


@pytest.mark.slow
def test_cache_is_listed_and_pruned_apart_from_the_images(new_daemon):
    project = Project(new_daemon().docker)
    docker = project.docker
    docker("pull", "busybox")
    dockerfile = f"""\
FROM busybox AS maker
RUN --mount=type=cache,target=/cache {MEGABYTE} | tee /cache/a >/a
FROM busybox
RUN --mount=from=maker,source=/a,target=/a wc -c </a >/count
"""
    built = project.build(dockerfile)
    assert "linux/amd64" in docker("buildx", "ls")
    assert len(docker("images", "--quiet").split()) == 2
    docker("image", "prune", "--force")
    assert {"exec.cachemount", "regular"} <= set(cache(docker))
    assert "Type:" in docker("buildx", "du", "--verbose", "--filter=type=exec.cachemount")
    docker("builder", "prune", "--force", "--filter=until=1h")
    docker("builder", "prune", "--force", "--filter=type=exec.cachemount")
    assert set(cache(docker)) == {"regular"}
    docker("builder", "prune", "--force", "--all")
    assert (cache(docker), project.run(built, "cat", "/count")) == ([], "1000000")
    assert not project.build(None).is_cached("RUN --mount=type=cache")


@pytest.mark.slow
@pytest.mark.ours
def test_cache_stays_under_its_limit_and_outlives_the_daemon(new_daemon):
    daemon = new_daemon(config='[build]\ncache-size = "2500k"')
    project = Project(daemon.docker)

    def is_cached(number):
        dockerfile = f"FROM busybox\nRUN {MEGABYTE} >/{number}"
        result = project.attempt(dockerfile, "--output=type=cacheonly")
        assert result.code == 0, result.err
        return "CACHED" in result.err

    assert [is_cached(number) for number in (1, 2, 1, 3)] == [False, False, True, False]
    until(lambda: len(cache(daemon.docker)) == 2, "the oldest step to be pruned")
    daemon.stop()
    daemon.start()
    assert [is_cached(number) for number in (1, 3, 2)] == [True, True, False]


@pytest.mark.ours
def test_operators_policy_holds_for_every_source_and_step(new_daemon, registry):
    config = 'allowed-images = ["busybox"]\nallowed-binds = []\n[labels]\negress = ["none"]'
    daemon = new_daemon(config=config)
    project = Project(daemon.docker)
    other = registry.publish(images.novel())
    for dockerfile, *options in [
        (f"FROM {other}",),
        ("FROM scratch\nLABEL a=b",),
        (f"FROM busybox\nRUN --mount=from={other},target=/a true",),
        ("FROM busybox", f"--build-context=busybox=docker-image://{other}"),
    ]:
        assert limit_in(project.attempt(dockerfile, *options)) == "allowed-images"
    assert [line["request"] for line in audit(daemon, "refusal")] == ["POST /grpc"] * 4
    with network.host_server() as server, closing(GitServer()) as git:
        git.commit({"a": ""})
        fetch = f"FROM busybox\nADD http://{network.OUTSIDE}:{server.port}/a /"
        assert limit_in(project.attempt(fetch)) == "egress"
        assert "unable to access" in project.failure(f"FROM busybox\nADD {git.url} /")
        built = project.build(
            f"FROM busybox\nRUN ! nc -w3 {network.OUTSIDE} {server.port} && touch /a"
        )
    assert project.run(built, "ls", "/a") == "/a"


@pytest.mark.ours
def test_build_through_a_containers_socket_has_that_containers_policy(
    docker, files_image, registry
):
    options = (f"-v{ENGINE_SOCKET}:/socket", *labels(egress="none"))
    project = Project(client_inside(forwarder(docker, files_image, "/socket", *options)))
    assert limit_in(project.attempt(f"FROM {registry.publish(images.novel())}")) == "egress"
    with network.host_server() as server:
        project.build(f"FROM busybox\nRUN ! nc -w3 {network.OUTSIDE} {server.port} # UNIQUE")


@pytest.mark.ours
def test_container_cannot_enter_a_step_that_has_secrets(project, docker, files_image):
    inside = client_inside(forwarder(docker, files_image, "/socket", f"-v{ENGINE_SOCKET}:/socket"))
    project.docker.environment["TOKEN"] = "hidden"
    step = "RUN --mount=type=secret,id=a echo started-$((1+1)) UNIQUE && sleep 999"
    project.write({"Dockerfile": f"FROM busybox\n{step}"})
    with project.docker.spawn(
        "build", "--secret=id=a,env=TOKEN", str(project.directory)
    ) as process:
        read_until(process.stderr.fileno(), b"started-2")
        listed = map(json.loads, docker("ps", "--no-trunc", "--format=json").splitlines())
        (container,) = (one["ID"] for one in listed if project.directory.name in one["Command"])
        assert refusal(inside, "exec", container, "cat", "/run/secrets/a") == "secret-env"
        process.terminate()


@pytest.mark.parametrize("route", ["/grpc", "/session"])
def test_route_needs_an_upgrade(api, route):
    assert api.post(route).status in (400, 500)
