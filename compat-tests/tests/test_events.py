"""The event stream."""

import json
import time

import pytest

from harness import settings


@pytest.fixture(scope="module")
def history(module_docker):
    """A container that was created, run and removed, with its name and its events."""
    name = settings.unique()
    container = module_docker.start("--name", name, "-lcolour=red", "busybox", "sh", "-c", "exit 3")
    container.wait()
    module_docker("rm", name)
    return container, name, container.events()


def test_since_replays_a_containers_life_in_order_and_until_ends_the_stream(history):
    _, _, events = history
    assert [event["Action"] for event in events] == ["create", "start", "die", "destroy"]


def test_events_carry_the_name_image_and_labels(history):
    container, name, events = history
    for event in events:
        assert (event["Type"], event["Actor"]["ID"]) == ("container", container.id)
        assert event["time"] == event["timeNano"] // 10**9
        wanted = {"name": name, "image": "busybox", "colour": "red"}
        assert wanted.items() <= event["Actor"]["Attributes"].items()


def test_die_carries_the_exit_code_as_a_string(history):
    (die,) = history[0].events("event=die")
    assert die["Actor"]["Attributes"]["exitCode"] == "3"


def test_container_events_keep_their_older_fields(docker, api):
    container = docker.create("busybox")
    filters = {"container": [container.id]}
    (event,) = api.get("/v1.45/events", since=1, until=f"{time.time():.6f}", filters=filters).lines
    assert (event["status"], event["id"], event["from"]) == ("create", container.id, "busybox")


def test_label_and_type_filters_apply_to_events(history):
    container, _, events = history
    assert container.events("label=colour=red", "type=container") == events
    assert container.events("label=colour=blue") == container.events("type=image") == []


def test_inspect_already_agrees_with_a_live_event(docker, api):
    container = docker.create("busybox", "true")
    filters = {"label": [docker.label], "event": ["die", "destroy"]}
    with api.open("GET", "/events", filters=filters) as stream:
        docker("start", container.id)
        assert json.loads(stream.readline())["Action"] == "die"
        assert container.state["Status"] == "exited"
        with docker.spawn("rm", container.id):
            assert json.loads(stream.readline())["Action"] == "destroy"
            assert not container.exists()


def test_operations_on_a_running_container_are_announced(docker):
    container = docker.idle()
    docker("pause", container.id)
    docker("unpause", container.id)
    docker("rename", container.id, settings.unique())
    docker("update", "--restart=on-failure", container.id)
    container.sh("true")
    docker("stop", container.id)
    actions = {event["Action"].split(":")[0] for event in container.events()}
    assert actions >= {"pause", "unpause", "rename", "update", "kill", "stop"}
    assert actions >= {"exec_create", "exec_start", "exec_die"}
