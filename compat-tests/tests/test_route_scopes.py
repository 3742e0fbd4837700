"""What a container with an egress list may do through its API socket, by the kind of route."""

import pytest

from harness.mounts import ENGINE_SOCKET, client_inside, forwarder
from harness.policy import labels

pytestmark = pytest.mark.ours
REFUSED = "refused by policy (egress)"


@pytest.fixture(scope="module")
def inside(module_docker, files_image):
    options = (f"-v{ENGINE_SOCKET}:/socket", *labels(egress="none"))
    return client_inside(forwarder(module_docker, files_image, "/socket", *options)).api


def not_refused(replies):
    return {
        name: reply.status
        for name, reply in replies.items()
        if reply.status != 403 or REFUSED not in reply.message
    }


def test_no_route_reaches_a_registry_that_is_not_on_the_list(inside, registry):
    image = f"{registry.address}/library/busybox"
    replies = {
        "pull": inside.post("/images/create", fromImage=image),
        "push": inside.post(f"/images/{image}/push"),
        "inspect": inside.get(f"/distribution/{image}/json"),
        "login": inside.post("/auth", {"serveraddress": registry.address}),
        "search": inside.get("/images/search", term=image),
    }
    assert not_refused(replies) == {}


def test_container_out_of_reach_can_be_reaped_but_its_execs_not_used(docker, inside):
    other = docker.idle()
    route = other.create_exec("true")
    replies = {
        "start": inside.post(f"{route}/start", {"Detach": True}),
        "resize": inside.post(f"{route}/resize", h=24, w=80),
        "kill": inside.post(f"{route}/kill"),
        "inspect": inside.get(f"{route}/json"),
    }
    assert not_refused(replies) == {}
    assert inside.get(f"{other.route}/json").status == 200
    assert inside.post(f"{other.route}/kill").status == 204
    assert inside.post(f"{other.route}/wait").json == {"StatusCode": 137}
    assert inside.post(f"{other.route}/stop").status == 304
    assert inside.call("DELETE", other.route).status == 204
