"""What inspect and the container list say. Hardly anything here needs a container to run."""

import re
import time

import pytest

from harness import images, settings

RFC_3339 = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)"
SECOND = 10**9


@pytest.fixture(scope="module")
def configured(module_docker, registry):
    """The name of an image that sets each default that a container can override."""
    name = registry.publish(
        images.busybox(
            Entrypoint=["entry"],
            Cmd=["argument"],
            Env=["KEPT=image", "CHANGED=image"],
            Labels={"kept": "image", "changed": "image"},
            ExposedPorts={"80/tcp": {}},
            User="alice",
            WorkingDir="/home",
            StopSignal="SIGUSR1",
            Healthcheck={"Test": ["CMD", "true"], "Interval": 7 * SECOND, "Retries": 4},
        )
    )
    module_docker("pull", name)
    return name


@pytest.mark.parametrize(
    ("fields", "command"),
    [
        ({"Entrypoint": None}, ["entry", "argument"]),
        ({"Cmd": ["own"]}, ["entry", "own"]),
        ({"Entrypoint": []}, ["argument"]),
        ({"Entrypoint": [""], "Cmd": ["own"]}, ["own"]),
        ({"Entrypoint": ["other"]}, ["other"]),
    ],
)
def test_entrypoint_decides_what_is_inherited(docker, configured, fields, command):
    details = docker.create_from(Image=configured, **fields).inspect()
    assert [details["Path"], *details["Args"]] == command


def test_nothing_left_to_run_is_an_error_at_create(docker, configured):
    result = docker.attempt("create", "--entrypoint=", configured)
    assert "no command specified" in result.err.lower()


def test_config_is_the_request_merged_with_the_image(docker, configured):
    options = ("-eCHANGED=own", "-lchanged=own", "--expose=81", "--health-retries=9")
    config = docker.create(*options, configured).inspect()["Config"]
    assert sorted(config["Env"]) == ["CHANGED=own", "KEPT=image"]
    assert config["Labels"] == {"kept": "image", "changed": "own", docker.label: ""}
    assert set(config["ExposedPorts"]) == {"80/tcp", "81/tcp"}
    assert [config[key] for key in ("User", "WorkingDir", "StopSignal")] == [
        "alice",
        "/home",
        "SIGUSR1",
    ]
    health = config["Healthcheck"]
    assert (health["Test"], health["Interval"], health["Retries"]) == (
        ["CMD", "true"],
        7 * SECOND,
        9,
    )


def test_inspect_gives_names_ids_and_times_in_dockers_form(docker):
    name = settings.unique()
    details = docker.create("--name", name, "busybox").inspect()
    assert (details["Name"], details["Config"]["Image"]) == (f"/{name}", "busybox")
    assert details["Image"] == docker("image", "inspect", "--format={{.Id}}", "busybox")
    assert re.fullmatch("[0-9a-f]{64}", details["Id"])
    assert re.fullmatch(RFC_3339, details["Created"])
    assert details["State"]["StartedAt"] == details["State"]["FinishedAt"] == "0001-01-01T00:00:00Z"


def test_parts_that_clients_dereference_are_never_null(docker, api):
    name = settings.unique()
    api.post("/containers/create", {"Image": "busybox"}, name=name)
    details = api.get(f"/containers/{name}/json").json
    docker("rm", name)
    for part in (details["State"], details["HostConfig"], details["NetworkSettings"]["Networks"]):
        assert isinstance(part, dict)
    assert (details["Config"]["Labels"], details["Mounts"], details["Args"]) == ({}, [], [])


def test_default_log_driver_is_reported_as_json_file(shared):
    assert shared.inspect()["HostConfig"]["LogConfig"]["Type"] == "json-file"


def test_running_container_has_a_pid_and_no_health(shared):
    state = shared.state
    assert (state["Status"], state["Running"], "Health" in state) == ("running", True, False)
    assert state["Pid"] > 0


def test_container_is_found_by_name_or_by_a_prefix_of_its_id(docker):
    name = settings.unique()
    container = docker.create("--name", name, "busybox")
    found = docker("inspect", "--format={{.Id}}", name, container.id[:12])
    assert found.split() == [container.id] * 2


def test_list_has_its_own_shape(docker, api):
    name = settings.unique()
    docker.create("--name", name, "busybox", "echo", "hi")
    (entry,) = api.get("/containers/json", all=1, filters={"name": [name]}).json
    assert (entry["Names"], entry["State"], entry["Ports"]) == ([f"/{name}"], "created", [])
    assert (entry["Image"], entry["Command"], entry["Status"]) == ("busybox", "echo hi", "Created")
    assert isinstance(entry["Created"], int)
    assert abs(entry["Created"] - time.time()) < 10 * settings.TIMEOUT


def test_list_gives_exposed_ports_as_integers(docker, api):
    container = docker.start("--expose=80", "busybox", "sleep", "999")
    (entry,) = api.get("/containers/json", filters={"id": [container.id]}).json
    assert entry["Ports"] == [{"PrivatePort": 80, "Type": "tcp"}]


def test_ps_shows_running_containers_only(docker, shared):
    created = docker.create("busybox")
    rows = dict(
        row.split(" ", 1) for row in docker("ps", "--format={{.ID}} {{.Status}}").splitlines()
    )
    assert rows[shared.id[:12]].startswith("Up ")
    assert created.id[:12] not in rows


def test_limit_lists_the_newest_first_even_if_stopped(docker):
    _, second, third = (docker.create("busybox").id for _ in range(3))
    found = docker("ps", "-q", "--no-trunc", "-n2", f"--filter=label={docker.label}")
    assert found.split() == [third, second]


def test_label_filters_must_all_match(docker):
    both = docker.create("-la=1", "-lb=2", "busybox").id
    one = docker.create("-la=1", "busybox").id
    assert docker.listed("label=a") == [one, both]
    assert docker.listed("label=a=1", "label=b") == [both]
    assert docker.listed("label=a=2") == []


def test_name_filter_is_an_unanchored_expression_with_or_without_the_slash(docker):
    name = settings.unique("needle")
    wanted = docker.create("--name", name, "busybox").id
    docker.create("busybox")
    for pattern in ("ee.le-", f"^{name}$", f"^/{name}$"):
        assert docker.listed(f"name={pattern}") == [wanted], pattern


def test_id_filter_takes_a_prefix(docker):
    wanted, _ = docker.create("busybox").id, docker.create("busybox")
    assert docker.listed(f"id={wanted[:10]}") == [wanted]


def test_before_and_since_filters_follow_creation_order(docker):
    first, second, third = (docker.create("busybox").id for _ in range(3))
    assert (docker.listed(f"before={second}"), docker.listed(f"since={second}")) == (
        [first],
        [third],
    )


def test_ancestor_filter_selects_by_image(docker, configured):
    wanted, _ = docker.create(configured).id, docker.create("busybox")
    assert docker.listed(f"ancestor={configured}") == [wanted]


def test_status_and_exited_filters_select_by_outcome(docker):
    created, exited = docker.create("busybox"), docker.start("busybox", "sh", "-c", "exit 4")
    exited.wait()
    assert docker.listed("status=created") == [created.id]
    assert docker.listed("status=exited") == docker.listed("exited=4") == [exited.id]
    assert docker.listed("exited=5") == []


def test_image_list_honours_label_filters_in_both_forms(docker, api, registry):
    name = registry.publish(images.busybox(Labels={docker.label: "v"}))
    docker("pull", name)
    for form in ([docker.label], {f"{docker.label}=v": True}):
        found = api.get("/images/json", filters={"label": form}).json
        assert [image["RepoTags"] for image in found] == [[f"{name}:latest"]]


def test_system_df_counts_images_and_containers(docker, api, shared):
    usage = api.get("/system/df").json
    assert shared.id in [container["Id"] for container in usage["Containers"]]
    (image,) = (one for one in usage["Images"] if one["Id"] == shared.inspect()["Image"])
    assert (image["Size"] > 0, image["Containers"] > 0) == (True, True)
    assert "Images" in docker("system", "df")
