"""Calls every route of the API, and notes the status, headers and key paths of each answer."""

import base64
import json
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from harness import archives, building, images, upgrade_objects
from harness.api import Reply
from harness.client import IDLE, Container
from harness.daemon import Daemon
from harness.proxy import PASSWORD, USERNAME, Exchange, Proxy
from harness.registry import Registry
from harness.upgrade_answers import key_paths

MANUAL = Path(__file__).parents[2] / "docs" / "compatibility.md"
# These say how and when an answer was sent, and are no part of the API.
TRANSPORT_HEADERS = {"content-length", "date", "transfer-encoding"}
PATH_STAT_HEADER = "X-Docker-Container-Path-Stat"
ARCHIVE_DOCUMENTS = ("index.json", "manifest.json", "oci-layout")


def served_routes() -> set[str]:
    """Reads the routes from the manual, which a unit test keeps equal to the route table."""
    section = MANUAL.read_text().partition("\n## Routes\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\|([^|]*)", section, re.MULTILINE)
    return set(re.findall(r"`([^`]+)`", "".join(first_cells)))


def _head_paths(status: int, headers: dict[str, str]) -> set[str]:
    by_name = {name.lower(): value for name, value in headers.items()}
    paths = {f"header {name}" for name in by_name.keys() - TRANSPORT_HEADERS}
    if "content-type" in by_name:
        paths.add(f"content type {by_name['content-type']}")
    return {f"status {status}", *paths}


def _body_paths(reply: Reply) -> set[str]:
    content_type = reply.headers.get("Content-Type", "")
    paths: set[str] = set()
    if PATH_STAT_HEADER in reply.headers:
        paths |= key_paths(json.loads(base64.b64decode(reply.headers[PATH_STAT_HEADER])), "stat")
    if content_type == "application/json":
        is_stream = "Transfer-Encoding" in reply.headers
        if is_stream:
            paths |= key_paths(reply.lines, "lines")
        elif reply.body:
            paths |= key_paths(reply.json)
    elif content_type == "application/x-tar":
        for name, (_, content) in images.untar(reply.body).items():
            if name in ARCHIVE_DOCUMENTS:
                paths |= key_paths(json.loads(content), name)
    elif "openmetrics" in content_type:
        samples = re.findall(r"^(\w+(?:\{.*\})?) ", reply.body.decode(), re.MULTILINE)
        paths |= {f"metric {re.sub(r'le=[^,}]*', 'le', sample)}" for sample in samples}
    return paths


class Survey:
    """A client that keeps the key paths of its answers, under `ROUTE (CASE)`."""

    def __init__(self, daemon: Daemon) -> None:
        self.docker = daemon.docker
        self.paths: dict[str, list[str]] = {}

    def call(
        self,
        route: str,
        case: str,
        body: Any = None,
        *,
        target: str = "",
        item: str = "",
        **query: Any,
    ) -> Reply:
        """Calls a route as the manual writes it, with `target` for its `{name}`."""
        method, path = route.format(name=target, item=item).split()
        reply = self.docker.api.call(method, path, body, **query)
        # A release has nothing to keep of a route that was added after it.
        if not (b"page not found" in reply.body and route in served_routes()):
            paths = _head_paths(reply.status, dict(reply.headers)) | _body_paths(reply)
            self.paths[f"{route} ({case})"] = sorted(paths)
        return reply

    def hijack(self, route: str, case: str, body: Any = None, *, target: str, **query: Any) -> None:
        """Calls a route that takes over the connection, and reads its stream to the end."""
        hijacked = self.docker.api.hijack(route.format(name=target).split()[1], body, **query)
        hijacked.read_to_end()
        self.paths[f"{route} ({case})"] = sorted(_head_paths(hijacked.status, hijacked.headers))


def _call_lists(survey: Survey, case: str) -> None:
    survey.call("GET /plugins", case)
    for path in ("/info", "/system/df", "/metrics", "/volumes", "/networks", "/networks/"):
        survey.call(f"GET {path}", case)
    survey.call("GET /images/json", case, all=1)
    survey.call("GET /containers/json", case, all=1, size=1)


def _call_prunes(survey: Survey, case: str) -> None:
    survey.call("POST /containers/prune", case)
    survey.call("POST /build/prune", case, all=1)
    survey.call("POST /images/prune", case, filters={"dangling": ["false"]})
    survey.call("POST /volumes/prune", case, filters={"all": ["true"]})
    survey.call("POST /networks/prune", case)


def _call_errors(survey: Survey) -> None:
    for route in sorted(served_routes()):
        if "{name}" in route:
            survey.call(route, "no such object", target="absent", item="absent")
    survey.call("GET /nowhere", "unknown route")
    survey.call("GET /swarm", "no swarm")
    survey.call("GET /v9.0/info", "newer version")
    survey.call("POST /containers/create", "bad JSON", b"{")
    survey.call("POST /containers/create", "no such image", {"Image": "absent"})
    survey.call("POST /images/create", "no such image", fromImage="absent", tag="latest")
    survey.call("POST /images/load", "bad archive", b"not a tar")
    survey.call("POST /build", "bad Dockerfile", building.context("NONSENSE"))


def _answer_searches(exchange: Exchange) -> None:
    if exchange.path.startswith("/v1/search"):
        hit = {"name": "base", "description": "Links", "star_count": 1, "is_official": True}
        exchange.respond(200, {"results": [hit]})


def _call_registry_routes(survey: Survey, registry: Registry) -> None:
    registry.publish(upgrade_objects.base_image(), "library/base")
    for case in ("pull", "up to date"):
        survey.call("POST /images/create", case, fromImage="base", tag="latest")
    survey.call("GET /distribution/{name}/json", "image", target="base")
    login = {"username": USERNAME, "password": PASSWORD, "serveraddress": registry.address}
    survey.call("POST /auth", "accepted", login)
    with closing(Proxy(registry.address, _answer_searches)) as proxy:
        survey.call("GET /images/search", "one hit", term=f"{proxy.address}/base")
    # A new registry has none of the layers, whatever other tests have pushed.
    with closing(Registry()) as empty:
        name = f"{empty.address}/pushed"
        survey.call("POST /images/{name}/tag", "tagged", target="base", repo=name)
        for case in ("uploaded", "already there"):
            survey.call("POST /images/{name}/push", case, target=name, tag="latest")
        survey.call("DELETE /images/{name}", "untagged", target=name)


def _call_image_routes(survey: Survey) -> None:
    archive = archives.classic((images.novel(), ["loaded:1"]))
    survey.call("POST /images/load", "loaded", archive, quiet=0)
    root = images.tar(images.busybox_binary("busybox"))
    survey.call("POST /images/create", "import", root, fromSrc="-", repo="imported")
    dockerfile = re.sub("COPY.*\n", "", upgrade_objects.DOCKERFILE)
    survey.call("POST /build", "built", building.context(dockerfile), t="built")
    survey.call("POST /build", "quiet", building.context(dockerfile), q=1)
    failing = building.context('FROM imported\nRUN ["/busybox", "false"]')
    survey.call("POST /build", "failed step", failing, forcerm=1)
    for name in ("base", "built", "loaded:1"):
        survey.call("GET /images/{name}/json", name, target=name)
        survey.call("GET /images/{name}/history", name, target=name)
    survey.call("GET /images/{name}/get", "saved", target="built")
    survey.call("GET /images/get", "saved", names="base")
    survey.call("DELETE /images/{name}", "deleted", target="loaded:1")


def _create_volumes_and_networks(survey: Survey, daemon: Daemon) -> None:
    survey.call("POST /volumes/create", "plain", {"Name": "files"})
    options = {"type": "none", "o": "bind", "device": f"{daemon.home}/host"}
    device = {"Name": "device", "Labels": {"holds": "busybox"}, "DriverOpts": options}
    survey.call("POST /volumes/create", "with options", device)
    for name in ("files", "device"):
        survey.call("GET /volumes/{name}", name, target=name)
    survey.call("DELETE /volumes/{name}", "deleted", target="device")
    survey.call("POST /networks/create", "with options", upgrade_objects.NETWORK)
    survey.call("POST /networks/create", "plain", {"Name": "front"})


def _create_containers(survey: Survey, daemon: Daemon) -> None:
    """Creates `plain`, with no option, and `web`, with all that let it run as root and write."""
    create = "POST /containers/create"
    survey.call(create, "plain", {"Image": "base"}, name="plain")
    survey.call(create, "name in use", {"Image": "base"}, name="plain")
    refused = {"Image": "base", "Labels": {"bulkhead.egress": "none"}}
    survey.call(create, "refused by policy", {**refused, "HostConfig": {"Dns": ["192.0.2.1"]}})
    web = upgrade_objects.every_option(daemon)
    web |= {"Cmd": [IDLE[-1]], "User": "", "StopSignal": "SIGTERM", "Tty": True}
    web["HostConfig"]["ReadonlyRootfs"] = False
    survey.call(create, "every option", web, name="web")
    survey.call("GET /containers/{name}/json", "plain", target="plain")
    survey.call("GET /containers/{name}/json", "created", target="web")
    survey.call("GET /containers/{name}/stats", "not running", target="plain", stream=0)
    survey.call("POST /containers/{name}/rename", "renamed", target="plain", name="unused")


def _call_exec_routes(survey: Survey) -> None:
    def create(case: str, *command: str, **options: Any) -> str:
        body = {"Cmd": command, "AttachStdout": True, **options}
        return str(survey.call("POST /containers/{name}/exec", case, body, target="web").json["Id"])

    plain = create("plain", "sh", "-c", "echo new >/added")
    survey.call("GET /exec/{name}/json", "created", target=plain)
    survey.hijack("POST /exec/{name}/start", "attached", {}, target=plain)
    survey.call("GET /exec/{name}/json", "exited", target=plain)
    terminal = create("terminal", "sleep", "86400", Tty=True)
    survey.call("POST /exec/{name}/start", "detached", {"Detach": True}, target=terminal)
    survey.call("POST /exec/{name}/resize", "resized", target=terminal, h=30, w=90)
    survey.call("GET /exec/{name}/json", "running", target=terminal)
    survey.call("POST /exec/{name}/kill", "running", target=terminal, signal="WINCH")


def _call_running_container_routes(survey: Survey) -> None:
    def call(route: str, case: str = "running", body: Any = None, **query: Any) -> None:
        method, action = route.split()
        survey.call(f"{method} /containers/{{name}}/{action}", case, body, target="web", **query)

    call("POST start", "started")
    call("POST start", "already running")
    web = Container(survey.docker, "web")
    web.await_log("ready")
    web.await_health("healthy")
    _call_exec_routes(survey)
    survey.call("POST /networks/{name}/connect", "connected", {"Container": "web"}, target="bridge")
    for name in ("back", "bridge", "none"):
        survey.call("GET /networks/{name}", name, target=name)
    call("GET json", size=1)
    call("GET top")
    call("GET stats", stream=0)
    call("GET logs", stdout=1)
    call("GET changes")
    call("GET export")
    call("HEAD archive", path="/added")
    call("GET archive", path="/added")
    call("PUT archive", body=images.tar(images.file("copied")), path="/")
    call("GET checkpoints")
    call("POST resize", h=30, w=90)
    call("POST update", body={"PidsLimit": 32})
    for case, upgrade in (("upgraded", True), ("not upgraded", False)):
        attach = "POST /containers/{name}/attach"
        survey.hijack(attach, case, target="web", upgrade=upgrade, logs=1, stdout=1)
    survey.call("POST /commit", "committed", container="web", repo="committed")
    _call_lists(survey, "with objects")
    survey.call("DELETE /containers/{name}", "running", target="web")
    disconnect = "POST /networks/{name}/disconnect"
    survey.call(disconnect, "disconnected", {"Container": "web"}, target="bridge")
    call("POST policy", body={"Ttl": "30m"})
    call("POST suspend")
    call("POST resume")
    forked = survey.call("POST /containers/{name}/fork", "running", target="web")
    for fork in forked.json.get("Ids", []):
        survey.docker("rm", "-f", fork)
    call("POST pause")
    call("POST unpause")
    call("POST kill", signal="WINCH")
    call("POST restart", t=0)
    call("POST stop", t=0)
    call("POST stop", "already stopped")
    call("POST wait", "exited")
    call("GET json", "exited")


def call_every_route(daemon: Daemon, registry: Registry) -> dict[str, list[str]]:
    """Returns the key paths of all answers, by request.

    The daemon comes from `upgrade_objects.new_daemon` and has no objects. None is left afterwards.
    """
    survey = Survey(daemon)
    for route in ("GET /_ping", "HEAD /_ping", "GET /version"):
        survey.call(route, "answered")
    _call_lists(survey, "empty")
    _call_prunes(survey, "empty")
    _call_errors(survey)
    _call_registry_routes(survey, registry)
    _call_image_routes(survey)
    _create_volumes_and_networks(survey, daemon)
    _create_containers(survey, daemon)
    _call_running_container_routes(survey)
    survey.call("DELETE /containers/{name}", "deleted", target="web")
    survey.call("DELETE /networks/{name}", "deleted", target="front")
    _call_prunes(survey, "with objects")
    now = daemon.docker.api.get("/info").json["SystemTime"]
    survey.call("GET /events", "replayed", since=1, until=now)
    return survey.paths
