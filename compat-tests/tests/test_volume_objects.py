"""Volumes as objects of the API, and what create makes of a request's mounts."""

import json
import re
from datetime import datetime, timezone
from pathlib import Path

import pytest

from harness import mounts, settings
from harness.mounts import mounts_of


def exists(api, name):
    return api.get(f"/volumes/{name}").status == 200


def volume(target="/m", **fields):
    """Returns a HostConfig with one mount, which is a volume unless `fields` say otherwise."""
    return {"Mounts": [{"Type": "volume", "Target": target, **fields}]}


def test_new_volume_is_described_and_empty(api, docker, new_volume):
    name = new_volume("--label=colour=red")
    (details,) = json.loads(docker("volume", "inspect", name))
    assert (details["Name"], details["Driver"], details["Scope"]) == (name, "local", "local")
    assert details["Labels"] == {docker.label: "", "colour": "red"}
    assert not details["Options"]
    created = datetime.strptime(details["CreatedAt"], "%Y-%m-%dT%H:%M:%S%z")
    assert abs(datetime.now(timezone.utc) - created).total_seconds() < 3600
    assert details["Mountpoint"].endswith(f"/volumes/{name}/_data")
    assert list(Path(details["Mountpoint"]).iterdir()) == []
    assert details in api.get("/volumes").json["Volumes"]


def test_creating_a_volume_again_changes_nothing(api, docker, new_volume):
    name = new_volume()
    reply = api.post("/volumes/create", {"Name": name, "Labels": {"late": ""}})
    assert (reply.status, reply.json["Labels"]) == (201, {docker.label: ""})


def test_volume_without_a_name_gets_one(api, docker, new_volume):
    reply = api.post("/volumes/create", {"Labels": {docker.label: ""}, "DriverOpts": None})
    assert re.fullmatch("[0-9a-f]{64}", reply.json["Name"])
    assert "com.docker.volume.anonymous" in reply.json["Labels"]


@pytest.mark.parametrize("name", ["x", "../up", "a/b", "-dash", ".hidden", "two words"])
def test_bad_name_is_refused(api, name):
    reply = api.post("/volumes/create", {"Name": name})
    assert reply.status == 400
    assert name in reply.message or "too short" in reply.message


def test_missing_volume_is_not_found(api):
    for method in ("GET", "DELETE"):
        reply = api.call(method, "/volumes/absent")
        assert (reply.status, "no such volume" in reply.message) == (404, True)
    assert api.call("DELETE", "/volumes/absent", force=1).status == 204


def test_filters_narrow_the_list(api, docker, new_volume):
    red, blue = new_volume("--label=colour=red"), new_volume("--label=colour=blue", "--label=big")
    docker.create(f"--mount=src={red},dst=/m,volume-nocopy", "busybox")
    assert new_volume.listed() == new_volume.listed("driver=local") == {red, blue}
    assert new_volume.listed("label=colour=red") == new_volume.listed("dangling=false") == {red}
    assert new_volume.listed("label=colour", "label=big") == {blue}
    assert new_volume.listed("dangling=true") == new_volume.listed(f"name={blue[3:]}") == {blue}
    assert new_volume.listed(f"name=^{red}$", f"name={blue}") == {red, blue}
    assert new_volume.listed("driver=other") == set()
    assert api.get("/volumes", filters={"label": ["absent"]}).json["Volumes"] == []
    assert api.get("/volumes", filters={"colour": ["red"]}).status == 400


def test_volume_stays_while_any_container_has_it(api, docker, new_volume):
    name = new_volume()
    users = [docker.create(f"-v{name}:/m:nocopy", "busybox") for _ in range(2)]
    docker.create("busybox")
    for wanted in (name, "/m"):
        assert set(docker.listed(f"volume={wanted}")) == {user.id for user in users}
    directory = new_volume.directory(name)
    for user in users:
        reply = api.call("DELETE", f"/volumes/{name}", force=1)
        assert reply.status == 409
        assert "volume is in use" in reply.message
        assert user.id in reply.message
        docker("rm", "--volumes", user.id)
    assert docker("volume", "rm", name) == name
    assert not exists(api, name)
    assert not directory.exists()


def test_prune_takes_named_volumes_only_when_asked(api, docker, new_volume):
    anonymous = docker("volume", "create", f"--label={docker.label}")
    named, kept, used = new_volume(), new_volume("--label=keep"), new_volume()
    docker.create(f"-v{used}:/m:nocopy", "busybox")
    (new_volume.directory(named) / "file").write_bytes(bytes(5000))
    mine = {"label": [docker.label]}
    assert api.post("/volumes/prune", filters=mine).json["VolumesDeleted"] == [anonymous]
    pruned = api.post("/volumes/prune", filters={**mine, "all": ["true"], "label!": ["keep"]}).json
    assert pruned == {"VolumesDeleted": [named], "SpaceReclaimed": 5000}
    assert api.post("/v1.41/volumes/prune", filters=mine).json["VolumesDeleted"] == [kept]
    assert new_volume.listed() == {used}


def test_disk_usage_counts_bytes_and_users(api, docker, new_volume):
    name = new_volume()
    docker.create(f"-v{name}:/m:nocopy", "busybox")
    (new_volume.directory(name) / "file").write_bytes(bytes(5000))
    usage = {v["Name"]: v["UsageData"] for v in api.get("/system/df").json["Volumes"]}
    assert usage[name] == {"RefCount": 1, "Size": 5000}


def test_anonymous_volumes_go_with_their_container_only_when_asked(api, docker):
    first, second = (docker.create("--mount=dst=/m,volume-nocopy", "busybox") for _ in range(2))
    left, taken = (mounts_of(container)["/m"]["Name"] for container in (first, second))
    docker("rm", first.id)
    docker("rm", "--volumes", second.id)
    assert (exists(api, left), exists(api, taken)) == (True, False)
    docker("volume", "rm", left)


def test_inspect_and_the_list_describe_each_mount(api, docker, new_volume):
    name, source = settings.unique("volume"), mounts.tree()
    container = docker.create(
        f"--mount=src={name},dst=/volume,readonly,volume-nocopy,volume-label={docker.label}",
        f"-v{source}:/short/:ro",
        f"--mount=type=bind,src={source},dst=/long",
        "--mount=type=tmpfs,dst=/memory",
        "busybox",
    )
    assert new_volume.listed() == {name}
    fields = ("Type", "Name", "Source", "Driver", "RW", "Propagation")
    wanted = {
        "/volume": ["volume", name, str(new_volume.directory(name)), "local", False, ""],
        "/short": ["bind", None, str(source), None, False, "rprivate"],
        "/long": ["bind", None, str(source), None, True, "rprivate"],
        "/memory": ["tmpfs", None, "", None, True, ""],
    }
    found = mounts_of(container)
    assert {target: [one.get(key) for key in fields] for target, one in found.items()} == wanted
    assert found["/short"]["Mode"] == "ro"
    configured = container.inspect()["HostConfig"]
    assert configured["Binds"] == [f"{source}:/short/:ro"]
    assert [one["Target"] for one in configured["Mounts"]] == ["/volume", "/long", "/memory"]
    (listed,) = api.get("/containers/json", all=1, filters={"id": [container.id]}).json
    assert {one["Destination"] for one in listed["Mounts"]} == set(wanted)


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        ({"Binds": ["name:relative"]}, "mount path must be absolute"),
        ({"Binds": ["name:/"]}, "destination can't be '/'"),
        ({"Binds": ["name:/m:ro,rw"]}, "invalid mode"),
        ({"Binds": ["name:/m:fast"]}, "invalid mode"),
        ({"Binds": ["name:/m:ro:more"]}, "invalid volume specification"),
        ({"Binds": ["first:/m", "second:/m/"]}, "Duplicate mount point"),
        ({"Binds": ["name:/m"], **volume()}, "Duplicate mount point"),
        (volume(""), "Target must not be empty"),
        (volume(Type="floppy"), "mount type unknown"),
        (volume(Type="bind"), "Source must not be empty"),
        (volume(Type="bind", Source="relative"), "mount path must be absolute"),
        (volume(Type="bind", Source=f"{settings.WORK}/absent"), "bind source path does not exist"),
        (volume(BindOptions={}), "BindOptions must not be specified"),
        (volume(Source="name", VolumeOptions={"Subpath": "../up"}), "subpath must be a relative"),
        (volume(Source="name", VolumeOptions={"Subpath": "/top"}), "subpath must be a relative"),
        (volume(VolumeOptions={"Subpath": "part"}), "must not set Subpath"),
        ({"VolumesFrom": ["absent"]}, "No such container"),
    ],
)
def test_bad_mount_is_refused_at_create(api, docker, request_, complaint):
    body = {"Image": "busybox", "Labels": {docker.label: ""}, "HostConfig": request_}
    reply = api.post("/containers/create", body)
    # dockerd 26 answers 500 to some, and the CLI would pull the image after a 404.
    assert reply.status in ({400} if settings.IS_BULKHEAD else {400, 500})
    assert complaint in reply.message
    assert docker.listed() == []


@pytest.mark.ours
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--driver=cloud"], "cloud"),
        (["-otype=nfs", "-odevice=:/export"], "nfs"),
        (["-otype=tmpfs"], "device"),
        (["-ocolour=red"], "colour"),
    ],
)
def test_volume_that_cannot_be_served_is_refused(docker, new_volume, options, complaint):
    result = docker.attempt("volume", "create", f"--label={docker.label}", *options)
    assert (result.code, complaint in result.err) == (1, True), result.err
    assert new_volume.listed() == set()


@pytest.mark.ours
def test_shared_propagation_is_refused(docker):
    source = mounts.tree()
    long = f"--mount=type=bind,src={source},dst=/m,bind-propagation=shared"
    for option in (f"-v{source}:/m:rshared", long):
        result = docker.attempt("create", option, "busybox")
        assert (result.code != 0, "shared" in result.err) == (True, True), result.err
