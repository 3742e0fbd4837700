"""Creating, finding and removing networks. Nothing here starts a container."""

import ipaddress
import json

import pytest

from harness import network, settings


def names(docker, *filters):
    options = [f"--filter={one}" for one in filters]
    return set(docker("network", "ls", "--format={{.Name}}", *options).split())


def test_three_networks_exist_from_the_start_and_stay(docker, api):
    assert names(docker, "type=builtin") == {"bridge", "host", "none"}
    for name, driver in (("bridge", "bridge"), ("host", "host"), ("none", "null")):
        assert api.get(f"/networks/{name}").json["Driver"] == driver
        assert api.call("DELETE", f"/networks/{name}").status == 403


def test_default_bridge_has_a_gateway_in_its_subnet(api):
    (config,) = api.get("/networks/bridge").json["IPAM"]["Config"]
    assert ipaddress.ip_address(config["Gateway"]) in ipaddress.ip_network(config["Subnet"])


def test_inspect_finds_a_network_by_name_id_or_prefix(api, new_network):
    prefix = network.free_prefix()
    name = new_network(f"--subnet={prefix}.0/24", f"--gateway={prefix}.9", "--internal")
    details = api.get(f"/networks/{name}").json
    wanted = {"Name": name, "Driver": "bridge", "Scope": "local", "Internal": True}
    assert {**wanted, "Containers": {}}.items() <= details.items()
    assert details["IPAM"]["Config"] == [{"Subnet": f"{prefix}.0/24", "Gateway": f"{prefix}.9"}]
    for reference in (details["Id"], details["Id"][:12]):
        assert api.get(f"/networks/{reference}").json["Name"] == name


def test_networks_get_subnets_of_their_own(api, new_network):
    found = [api.get(f"/networks/{name}").json for name in ("bridge", new_network(), new_network())]
    assert len({one["IPAM"]["Config"][0]["Subnet"] for one in found}) == 3


def test_list_takes_filters(docker, api, new_network):
    red, plain = new_network("--label=colour=red"), new_network()
    mine = f"label={docker.label}"
    assert names(docker, mine, "driver=bridge", "type=custom") == {red, plain}
    assert names(docker, mine, "label=colour=red") == {red}
    assert names(docker, f"name={plain[2:]}") == {plain}
    assert names(docker, f"id={api.get(f'/networks/{red}').json['Id'][:12]}") == {red}
    assert api.get("/networks", filters={"colour": ["red"]}).status == 400


def test_taken_name_and_overlapping_subnet_are_refused(docker, api, new_network):
    prefix = network.free_prefix()
    name = new_network(f"--subnet={prefix}.0/24")
    reply = api.post("/networks/create", {"Name": name})
    assert (reply.status, "already exists" in reply.message) == (409, True)
    result = docker.attempt("network", "create", f"--subnet={prefix}.128/25", settings.unique())
    assert "overlaps" in result.err


def test_removed_network_is_not_found(docker, api, new_network):
    name = new_network()
    assert api.call("DELETE", f"/networks/{name}").status == 204
    for method in ("GET", "DELETE"):
        reply = api.call(method, f"/networks/{name}")
        assert (reply.status, reply.message) == (404, f"network {name} not found")
    assert "not found" in docker.attempt("run", f"--network={name}", "busybox").err


def test_prune_takes_what_its_filter_names(docker, api, new_network):
    doomed, kept = new_network(f"--label={docker.label}.doomed"), new_network()
    reply = api.post("/networks/prune", filters={"label": [f"{docker.label}.doomed"]})
    assert reply.json["NetworksDeleted"] == [doomed]
    assert names(docker, f"label={docker.label}") == {kept}


def test_creation_and_removal_are_events(docker, api, new_network):
    name = new_network()
    docker("network", "rm", name)
    span = ("--since=1", f"--until={api.get('/info').json['SystemTime']}")
    lines = docker("events", *span, "--format=json", f"--filter=network={name}").splitlines()
    events = [json.loads(line) for line in lines]
    assert [(one["Type"], one["Action"]) for one in events] == [
        ("network", "create"),
        ("network", "destroy"),
    ]
    assert events[0]["Actor"]["Attributes"] == {"name": name, "type": "bridge"}


@pytest.mark.parametrize("mode", ["", "default", "bridge"])
def test_default_mode_means_the_bridge(docker, mode):
    container = docker.create_from(HostConfig={"NetworkMode": mode})
    assert list(network.endpoints(container)) == ["bridge"]


@pytest.mark.ours
def test_unsupported_kind_of_network_is_refused_by_name(docker):
    result = docker.attempt("network", "create", "-dmacvlan", settings.unique())
    assert (result.code, "macvlan" in result.err) == (1, True)
