"""Compares the API answers of a release with today's, by their keys or by their values.

Both comparisons go one way: today's daemon may add to an answer, but may not lose or change a part.
"""

import re
from collections.abc import Iterator
from typing import Any

from harness.api import Api, Reply

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ID = re.compile(r"[0-9a-f]{64}")
# What the host or the guest's kernel puts below these paths differs between machines.
MACHINE_DEPENDENT_PATHS = re.compile(r"\.Warnings|.*\.memory_stats\.stats")


def _kind_of(item: Any) -> str:
    """Names the kind of an event, progress line or mount, since each kind has keys of its own."""
    if not isinstance(item, dict):
        return ""
    words = " ".join(str(item[key]) for key in ("Type", "status") if key in item)
    return re.split(r"[^A-Za-z_ ]", words)[0].strip()


def key_paths(value: Any, path: str = "") -> set[str]:
    """Lists all that a JSON value holds, in lines such as `.Mounts[bind].RW: boolean`."""
    paths = {f"{path or '.'}: {JSON_TYPES[type(value)]}"}
    if MACHINE_DEPENDENT_PATHS.fullmatch(path):
        return paths
    if isinstance(value, dict):
        for key, member in value.items():
            paths |= key_paths(member, f"{path}.{ID.sub('{id}', key)}")
    elif isinstance(value, list):
        for item in value:
            paths |= key_paths(item, f"{path}[{_kind_of(item)}]")
    return paths


def assert_keys_kept(released: dict[str, list[str]], today: dict[str, list[str]]) -> None:
    """Asserts that the answer to each request still has every key path that it had."""
    lost = [
        f"{request} lost {path}"
        for request, paths in released.items()
        for path in paths
        if path not in today.get(request, [])
    ]
    if lost:
        raise AssertionError("\n".join(lost))


# The values that the last release gave otherwise than Docker does.
CORRECTED = re.compile(
    r" /images/json \[\d+\] Containers was -1"
    r"| /containers/json \[\d+\] Names was \['/plain'\]"
    r"| /containers/\S+ .*(HostConfig|bridge) Links "
)


def _changed_values(released: Any, today: Any, path: str = "") -> Iterator[str]:
    """Describes each part of `released` that `today` lacks, or has with another value."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, member in released.items():
            if key in today:
                yield from _changed_values(member, today[key], f"{path} {key}")
            else:
                yield f"{path} {key} has gone"
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, (old, new) in enumerate(zip(released, today, strict=True)):
            yield from _changed_values(old, new, f"{path} [{index}]")
    elif type(released) is not type(today) or released != today:
        yield f"{path} was {released!r}, and is {today!r}"


def assert_values_kept(released: Any, today: Any) -> None:
    """Asserts that `today` has all that `released` has, with the same values."""
    changes = [line for line in _changed_values(released, today) if not CORRECTED.match(line)]
    if changes:
        raise AssertionError("\n".join(changes))


def describe_objects(api: Api) -> dict[str, Any]:
    """Asks about each image, container, volume and network, and returns the answers by route.

    What changes with time or with the machine is left out, so that the answers stay the same for as
    long as the objects do.
    """
    answers: dict[str, Any] = {}

    def get(route: str, **query: Any) -> Reply:
        reply = api.get(route, **query)
        if reply.status != 200:
            raise AssertionError(f"GET {route}: {reply.status} {reply.body!r}")
        return reply

    def keep(route: str, **query: Any) -> Any:
        answers[route] = get(route, **query).json
        return answers[route]

    def sort(items: list[Any], key: str) -> list[Any]:
        items.sort(key=lambda item: item[key])
        return items

    for image in sort(keep("/images/json", all=1), "Id"):
        keep(f"/images/{image['Id']}/json")
        keep(f"/images/{image['Id']}/history")
    for volume in sort(keep("/volumes")["Volumes"], "Name"):
        keep(f"/volumes/{volume['Name']}")
    for network in sort(keep("/networks"), "Name"):
        keep(f"/networks/{network['Name']}")
    for summary in keep("/containers/json", all=1):
        # This is a text such as "Up 3 seconds".
        del summary["Status"]
        route = f"/containers{summary['Names'][0]}"
        keep(f"{route}/checkpoints")
        container = keep(f"{route}/json")
        # Execs are kept in the daemon's memory only.
        del container["ExecIDs"]
        if container["State"]["Running"] and "Health" in container["State"]:
            del container["State"]["Health"]["Log"]
        if container["HostConfig"]["LogConfig"]["Type"] != "none":
            log = get(f"{route}/logs", stdout=1, stderr=1, timestamps=1)
            answers[f"{route}/logs"] = log.body.decode("latin-1")

    usage = keep("/system/df")
    # The size of a container is that of its disk on the host.
    del usage["Containers"]
    sort(usage["Images"], "Id")
    sort(usage["Volumes"], "Name")
    info = get("/info").json
    answers["/info"] = {key: info[key] for key in info if re.match("ID|Images|Containers", key)}
    return answers
