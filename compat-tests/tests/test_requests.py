"""The handshake, and how requests are read and refused."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import images, settings


def version_of(text):
    return tuple(map(int, text.split(".")))


@pytest.mark.parametrize(("method", "body"), [("GET", b"OK"), ("HEAD", b"")])
def test_ping_names_the_api_version_and_system(api, method, body):
    reply = api.call(method, "/_ping")
    assert (reply.status, reply.body, reply.headers["Ostype"]) == (200, body, "linux")
    assert reply.headers["Api-Version"] == api.get("/version").json["ApiVersion"]


def test_cli_negotiates_a_version_that_current_clients_accept(docker):
    assert version_of(docker("version", "--format={{.Server.APIVersion}}")) >= (1, 44)


@pytest.mark.ours
def test_only_the_implemented_versions_are_advertised(api):
    version = api.get("/version").json
    assert (version["MinAPIVersion"], version["ApiVersion"]) == ("1.24", "1.51")


def test_routes_work_with_any_supported_prefix_or_none(api):
    for prefix in ("", "/v1.24", "/v1.32", "/v1.45"):
        assert api.get(f"{prefix}/containers/json").status == 200, prefix


def test_version_out_of_range_is_refused(api):
    for prefix, text in (("/v1.11", "too old"), ("/v1.99", "too new")):
        reply = api.get(f"{prefix}/containers/json")
        assert (reply.status, text in reply.body.decode()) == (400, True)


def test_info_describes_a_linux_host(docker, api):
    info = api.get("/info").json
    assert (info["OSType"], info["Architecture"]) == ("linux", "x86_64")
    assert info["MemTotal"] > 0
    assert "Docker Desktop" not in info["OperatingSystem"]
    assert f"Server Version: {info['ServerVersion']}" in docker("info")


def test_unknown_route_is_a_json_error(api):
    reply = api.get("/v1.45/nowhere")
    assert (reply.status, reply.message) == (404, "page not found")


def test_unknown_container_is_named_so_on_every_route(api):
    routes = [("GET", "json"), ("GET", "top"), ("POST", "start"), ("POST", "stop")]
    for method, route in [*routes, ("POST", "kill"), ("POST", "wait"), ("GET", "logs?stdout=1")]:
        reply = api.call(method, f"/containers/absent/{route}")
        assert (reply.status, "No such container" in reply.message) == (404, True), route


def test_malformed_json_is_refused(api):
    assert api.post("/containers/create", b'{"Image": ').status == 400


def test_only_five_spellings_of_a_boolean_are_false(docker, api):
    docker.create("busybox")
    values = ("", "0", "no", "False", "NONE", "1", "True", "yes", "anything")
    filters = {"label": [docker.label]}
    counts = [len(api.get("/containers/json", all=v, filters=filters).json) for v in values]
    assert counts == [0] * 5 + [1] * 4


def test_filters_come_as_lists_or_as_maps(docker, api):
    wanted = docker.create("-l", f"{docker.label}.k=v", "busybox")
    docker.create("busybox")
    for form in ([f"{docker.label}.k=v"], {f"{docker.label}.k=v": True}):
        found = api.get("/containers/json", all=1, filters={"label": form}).json
        assert [one["Id"] for one in found] == [wanted.id]


def test_empty_filters_filter_nothing(api, shared):
    assert shared.id in [one["Id"] for one in api.get("/containers/json", filters="").json]
    assert api.get("/images/json", filters="").json


def test_unknown_filter_is_refused_rather_than_ignored(api):
    for route in ("/containers/json", "/images/json"):
        assert api.get(route, filters={"colour": ["red"]}).status == 400, route


def test_keys_match_in_any_case_and_unknown_keys_are_ignored(docker):
    container = docker.create_from(cmd=["a"], ENV=["A=b"], hostconfig={"shmSIZE": 4096}, Novel=1)
    details = container.inspect()
    assert (details["Config"]["Cmd"], details["HostConfig"]["ShmSize"]) == (["a"], 4096)
    assert "A=b" in details["Config"]["Env"]


def test_null_and_zero_values_count_as_unset(docker, api):
    host_config = {
        **{"Binds": [], "PortBindings": {}, "Devices": None, "PidMode": "", "CpuShares": 0},
        **{"Dns": [], "Memory": None, "RestartPolicy": None, "OomKillDisable": False},
    }
    body = {"Image": "busybox", "Labels": {docker.label: ""}, "Env": None, "Tty": None}
    reply = api.post("/containers/create", {**body, "User": None, "HostConfig": host_config})
    assert (reply.status, reply.json["Warnings"]) == (201, [])


def test_command_given_as_a_string_is_one_argument(docker):
    details = docker.create_from(Entrypoint="a b", Cmd="c d").inspect()
    assert (details["Path"], details["Args"]) == ("a b", ["c d"])


def test_starting_a_running_container_is_not_modified_even_with_a_tiny_body(api, shared):
    for body in (None, b"{}", b"null"):
        assert api.post(f"{shared.route}/start", body).status == 304


def test_stopping_a_stopped_container_is_not_modified_even_with_options_as_a_body(docker, api):
    assert api.post(f"{docker.create('busybox').route}/stop", {"t": 1}, t=1).status == 304


def test_killing_a_stopped_container_is_a_conflict(docker, api):
    reply = api.post(f"{docker.create('busybox').route}/kill")
    assert (reply.status, "is not running" in reply.message) == (409, True)


def test_create_never_pulls(api, hub):
    reply = api.post("/containers/create", {"Image": hub(images.busybox())})
    assert (reply.status, "No such image" in reply.message) == (404, True)


def test_exactly_one_of_concurrent_creates_gets_the_name(docker, api):
    name, body = settings.unique(), {"Image": "busybox", "Labels": {docker.label: ""}}
    with ThreadPoolExecutor(6) as pool:
        replies = list(
            pool.map(lambda _: api.post("/containers/create", body, name=name), range(6))
        )
    assert sorted(reply.status for reply in replies) == [201] + [409] * 5
    for reply in replies:
        assert reply.status == 201 or re.search(
            "The container name .* is already in use by", reply.message
        )


def test_swarm_routes_say_that_this_node_is_in_none(docker, api):
    replies = [api.post("/swarm/leave", force=1), *map(api.get, ("/swarm", "/services", "/nodes"))]
    assert [reply.status for reply in replies] == [503] * 4
    assert "no such object" in docker.attempt("inspect", settings.unique()).err.lower()


def test_name_that_looks_like_a_path_is_refused(docker):
    assert "Invalid container name" in docker.attempt("create", "--name=../x", "busybox").err


@pytest.mark.ours
@pytest.mark.parametrize(
    ("option", "field"),
    [
        ("--gpus=all", "DeviceRequests"),
        ("--cpu-rt-runtime=1000", "CpuRealtimeRuntime"),
        ("--runtime=other", "Runtime"),
    ],
)
def test_unsupported_option_is_refused_by_name(docker, option, field):
    result = docker.attempt("create", option, "busybox")
    assert (result.code != 0, field in result.err, docker.listed()) == (True, True, [])


@pytest.mark.ours
@pytest.mark.parametrize(
    "option",
    [
        {"CpuShares": 512},
        {"OomKillDisable": True},
        {"BlkioDeviceReadBps": [{"Path": "/dev/null", "Rate": 1024}]},
    ],
)
def test_harmless_unsupported_option_gives_a_warning(docker, api, option):
    body = {"Image": "busybox", "Labels": {docker.label: ""}, "HostConfig": option}
    reply = api.post("/containers/create", body)
    assert (reply.status, bool(reply.json["Warnings"])) == (201, True)
