"""Requests that Docker refuses, the forms of its answers, and the API's additions since 1.45."""

import io
import json
import tarfile

import pytest

from harness import building, images, network, settings
from harness.api import demultiplex
from harness.waiting import until

ARM = {"os": "linux", "architecture": "arm64"}
AMD = {"os": "linux", "architecture": "amd64"}


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"Healthcheck": {"Interval": 5}}, "Interval in Healthcheck cannot be less than 1ms"),
        ({"Healthcheck": {"Test": ["NONE"], "Timeout": -1}}, "Timeout in Healthcheck"),
        ({"Healthcheck": {"Retries": -1}}, "Retries in Healthcheck cannot be negative"),
        ({"HostConfig": {"Links": ["absent:a"]}}, "could not get container for absent"),
        ({"HostConfig": {"Annotations": {"": "a"}}}, "invalid Annotations"),
        ({"HostConfig": {"LogConfig": {"Config": {"mode": "a"}}}}, "mode not supported"),
        ({"HostConfig": {"LogConfig": {"Config": {"max-buffer-size": "1m"}}}}, "non-blocking"),
    ],
)
def test_create_refuses_what_docker_refuses(api, body, text):
    reply = api.post("/containers/create", {"Image": "busybox", **body})
    assert (reply.status, text in reply.message) == (400, True)


def test_platform_and_name_must_make_sense(api):
    replies = [
        api.post("/containers/create", {"Image": "busybox"}, platform="nope"),
        api.post("/images/create", fromImage="busybox", platform="linux/a*"),
        api.post("/images/busybox/tag", repo="sha256"),
    ]
    assert [reply.status for reply in replies] == [400] * 3
    assert "reserved name" in api.post("/images/create", fromImage="scratch").message


def test_second_start_of_an_exec_is_an_error_in_the_stream(api, shared):
    route = shared.create_exec("true")
    api.hijack(f"{route}/start", {}).read_to_end()
    second = api.hijack(f"{route}/start", {}, upgrade=False)
    assert (second.status, b"has already run" in demultiplex(second.read_to_end())[0]) == (
        200,
        True,
    )
    assert api.post(f"{route}/start", {"Detach": True}).status == 409


def test_exec_ends_although_its_client_hangs_up_at_once(api, shared):
    routes = [shared.create_exec("true") for _ in range(30)]
    for number, route in enumerate(routes):
        with api.start_request("POST", f"{route}/start"):
            sum(range(number * 1000))
    until(lambda: not any(api.get(f"{one}/json").json["Running"] for one in routes), "the execs")


def test_script_with_a_missing_interpreter_exits_with_1(shared):
    shared.sh("printf '#!/absent\\n' >/tmp/orphan; chmod +x /tmp/orphan")
    result = shared.docker.attempt("exec", shared.id, "/tmp/orphan")
    assert (result.code, result.err) == (1, "exec /tmp/orphan: no such file or directory")


def test_there_are_no_plugins_and_some_security_options(api):
    assert api.get("/plugins").json == []
    assert api.get("/info").json["SecurityOptions"]


def test_log_options_give_each_line_its_details(docker):
    options = {"tag": "{{.Name}}/{{ .ImageName }}", "labels": "tier", "env-regex": "^A"}
    options |= {"mode": "non-blocking", "max-buffer-size": "1m"}
    options |= {"compress": "true", "max-size": "1m", "max-file": "2"}
    flags = [f"--log-opt={key}={value}" for key, value in options.items()]
    name = settings.unique()
    docker("run", f"--name={name}", *flags, "-ltier=a b", "-eAB=1", "busybox", "echo", "line")
    assert docker("logs", "--details", name) == f"AB=1,tag={name}%2Fbusybox,tier=a+b line"


def test_link_shows_in_inspect_and_among_the_targets_names(docker, api):
    target, name = settings.unique(), settings.unique()
    linked = docker.create(f"--name={target}", "busybox")
    linker = docker.create(f"--name={name}", f"--link={target}:db", "-w/a//b/../c/", "busybox")
    details = linker.inspect()
    assert details["HostConfig"]["Links"] == [f"/{target}:/{name}/db"]
    assert details["Config"]["WorkingDir"] == "/a/c"
    (listed,) = api.get("/containers/json", all=1, filters={"id": [linked.id]}).json
    assert sorted(listed["Names"]) == sorted([f"/{target}", f"/{name}/db"])


def test_archives_have_dockers_names_and_errors(docker, api):
    container = docker.create("busybox")
    for path, first in (("/", "/.dockerenv"), ("/etc/..", "/.dockerenv"), ("/.", "./.dockerenv")):
        body = api.get(f"{container.route}/archive", path=path).body
        with tarfile.open(fileobj=io.BytesIO(body)) as archive:
            assert archive.getnames()[1] == first
    short = container.id[:9]
    message = api.get(f"/containers/{short}/archive", path="/absent").message
    assert message == f"Could not find the file /absent in container {short}"


def test_saved_layers_and_configuration_have_the_images_time(docker, api, hub):
    image = images.novel()
    name = hub(image)
    docker("pull", name)
    saved = images.untar(api.get(f"/images/{name}/get").body)
    paths = [f"blobs/sha256/{digest[7:]}" for digest in (image.id, image.layers[0].diff_id)]
    assert [saved[path][0].mtime for path in (*paths, "manifest.json")] == [1600000000] * 2 + [0]


@pytest.mark.ours
def test_image_routes_take_a_platform(docker, api, registry):
    name = registry.publish(images.novel())
    docker("pull", name)
    archive = api.get(f"/images/{name}/get", platform=AMD).body
    for platform, status in ((ARM, 404), (AMD, 200)):
        replies = [
            *(
                api.get(f"/images/{name}/{to}", platform=platform)
                for to in ("json", "history", "get")
            ),
            api.call("DELETE", f"/images/{name}", platforms=platform),
        ]
        assert [reply.status for reply in replies] == [status] * 4
    assert "linux/arm64" in api.post("/images/load", archive, platform=ARM).lines[-1]["error"]
    assert "Loaded image" in api.post("/images/load", archive, platform=AMD).lines[-1]["stream"]
    assert b"does not match" in api.post(f"/images/{name}/push", platform=ARM).body


@pytest.mark.ours
def test_images_containers_are_counted_from_1_51_on(docker, api, hub):
    name = hub(images.busybox(Labels={"a": settings.unique()}))
    docker.create(name)
    counts = [
        api.get(f"/v{version}/images/json", filters={"reference": [name]}).json[0]["Containers"]
        for version in ("1.50", "1.51")
    ]
    assert counts == [-1, 1]


@pytest.mark.ours
def test_network_with_the_highest_priority_has_the_default_route(docker, new_network):
    first, second = new_network(), new_network()
    endpoints = {first: {}, second: {"GwPriority": 5}}
    container = docker.create_from(
        Cmd=["sleep", "600"],
        HostConfig={"NetworkMode": first},
        NetworkingConfig={"EndpointsConfig": endpoints},
    )
    docker("start", container.id)
    preferred = network.endpoints(container)[second]
    assert preferred["GwPriority"] == 5
    assert f"default via {preferred['Gateway']} " in container.sh("ip route")


@pytest.mark.ours
def test_newer_options_that_cannot_work_are_refused_by_name(api):
    mounts = [{"Type": "image", "Source": "busybox", "Target": "/a"}]
    sysctls = {"bridge": {"DriverOpts": {"com.docker.network.endpoint.sysctls": "a=1"}}}
    tag = {"LogConfig": {"Config": {"tag": "{{.Name | upper}}"}}}
    for route, body, text in (
        ("containers", {"HostConfig": {"Mounts": mounts}}, "type image"),
        ("containers", {"NetworkingConfig": {"EndpointsConfig": sysctls}}, "endpoint.sysctls"),
        ("containers", {"HostConfig": tag}, "{{.Name | upper}}"),
        ("networks", {"Name": "a", "EnableIPv4": False}, "EnableIPv4"),
    ):
        reply = api.post(f"/{route}/create", {"Image": "busybox", **body})
        assert (reply.status, text in reply.message) == (400, True)


@pytest.mark.ours
def test_build_has_an_event_for_its_image(docker, api):
    built = building.build(docker, f"FROM busybox\nLABEL a={settings.unique()}")
    now = api.get("/info").json["SystemTime"]
    filters = ("--filter=type=image", "--filter=event=create")
    events = docker("events", "--since=1", f"--until={now}", "--format=json", *filters)
    assert built.id in [json.loads(line)["Actor"]["ID"] for line in events.splitlines()]


def test_disk_usage_can_be_asked_for_one_type(api):
    usage = api.get("/system/df", type="image").json
    assert (bool(usage["Images"]), usage["Containers"], usage["Volumes"]) == (True, None, None)
    assert api.get("/system/df", type="nope").status == 400


def test_paused_container_is_named_as_the_client_named_it(docker, api):
    container = docker.idle("--pids-limit=-1")
    assert container.inspect()["HostConfig"]["PidsLimit"] is None
    docker("pause", container.id)
    short = container.id[:9]
    for reply in (
        api.post(f"/containers/{short}/exec", {"Cmd": ["true"]}),
        api.post(f"/containers/{short}/attach", stream=1, stdout=1),
    ):
        assert (reply.status, f" {short} is paused".encode() in reply.body) == (409, True)
