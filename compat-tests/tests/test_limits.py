"""Input beyond a limit is refused by name, by a daemon that has little memory and time to do it."""

import json
import struct
from dataclasses import replace

import pytest

from harness import building, images, processes, settings
from harness.client import execute

pytestmark = pytest.mark.ours
MEBIBYTE = 1 << 20


@pytest.fixture(scope="module")
def capped(module_daemon):
    """A client of a daemon whose memory and CPU time are limited with prlimit.

    No test may start a VM through it, because the runner would inherit the limits.
    """
    daemon = module_daemon()
    caps = [f"--data={512 * MEBIBYTE}", f"--cpu={round(settings.TIMEOUT * 2)}"]
    assert execute(["/usr/bin/prlimit", f"--pid={daemon.process.pid}", *caps], {}).code == 0
    return daemon.docker


def status_line(connection):
    with connection, connection.makefile("rb") as answer:
        return answer.readline().decode().strip()


def pull_error(docker, name):
    last = docker.api.post("/images/create", fromImage=name, tag="latest").lines[-1]
    return last.get("error") or last["message"]


def zeros_in_zstd(gibibytes):
    """Returns a zstd frame that never ends, of blocks that each expand to 128 KiB of zeros."""
    block = struct.pack("<I", 128 << 13 | 2)[:3] + bytes(1)
    return b"\x28\xb5\x2f\xfd\x00\x38" + block * (gibibytes << 13)


def test_endless_body_is_refused_however_it_is_cut_up(capped):
    connection = capped.api.start_request("POST", "/containers/create", b'{"Env": [{}')
    connection.sendall(b"c\r\n,{},{},{},{}\r\n" * (4 * MEBIBYTE // 12 + 1))
    with connection:
        assert b"over the limit of 4194304 bytes" in connection.recv(4096)


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("/images/create?fromSrc=-&repo=UPPER", 400),
        ("/containers/create", 400),
        ("/nowhere", 404),
    ],
)
def test_early_refusal_reaches_a_client_that_is_still_sending(capped, route, status):
    reply = capped.api.post(route, bytes(8 * MEBIBYTE))
    assert (reply.status, bool(reply.message)) == (status, True)


def test_deep_body_is_refused(capped):
    reply = capped.api.post("/containers/create", b"[" * MEBIBYTE)
    assert (reply.status, "over the limit of 100 levels" in reply.message) == (400, True)


@pytest.mark.parametrize(
    ("head", "answer"),
    [
        (f"/_ping?{'a' * 60_000} HTTP/1.1\r\nA: {'a' * 900_000}\r\n\r\n", "200 OK"),
        (f"/_ping?{'a' * 65_536} HTTP/1.1\r\n\r\n", "414 URI Too Long"),
        ("/_ping HTTP/1.1\r\n" + "A: a\r\n" * 101 + "\r\n", "431 Request Header Fields Too Large"),
        ("/_ping HTTP/1.1\r\nA: ".ljust(MEBIBYTE, "a"), "431 Request Header Fields Too Large"),
    ],
    ids=["within", "target", "count", "size"],
)
def test_head_of_a_request_is_bounded(capped, head, answer):
    connection = capped.api.connect()
    connection.sendall(f"GET {head}".encode())
    assert status_line(connection) == f"HTTP/1.1 {answer}"


def test_large_manifest_is_refused(capped, new_proxy):
    front = new_proxy(lambda exchange: exchange.respond(200, {"padding": "a" * 9 * MEBIBYTE}))
    assert "over the limit of 8388608 bytes" in pull_error(capped, f"{front.address}/large")


def test_image_of_too_many_layers_is_refused(capped, registry):
    name = registry.publish(images.Image([images.novel_layer()] * 129))
    assert "129 layers, over the limit of 128" in pull_error(capped, name)


def test_layer_that_claims_to_be_huge_is_not_fetched(capped, registry, new_proxy):
    def inflate(exchange):
        if exchange.fetches("manifests/latest"):
            manifest = json.loads(exchange.body)
            manifest["layers"][0]["size"] = 1 << 40
            exchange.respond(200, manifest)

    name = new_proxy(inflate).name_for(registry.publish(images.novel()))
    assert "over the limit of 68719476736 bytes" in pull_error(capped, name)


@pytest.mark.slow
def test_layer_that_expands_out_of_all_proportion_is_refused(capped, registry):
    layer = replace(images.novel_layer(), blob=images.Blob.of(zeros_in_zstd(100)))
    error = pull_error(capped, registry.publish(images.Image([layer])))
    assert "expands over the limit of 4294967296 bytes plus 2000 times its size" in error


def test_long_path_in_an_archive_or_a_context_is_refused(capped):
    archive = images.tar(images.file("a/" * 2048 + "b"))
    for route in ("/build", "/images/load"):
        assert b"4097 bytes is over the limit of 4096" in capped.api.post(route, archive).body


# Dockerfile lines that double the argument A until it holds a mebibyte.
DOUBLING = "ARG A=" + "a" * 1024 + "\nARG A=$A$A" * 10


@pytest.mark.parametrize(
    ("lines", "limit"),
    [
        ("#" * 4 * MEBIBYTE, "4194304 bytes"),
        ("USER a\n" * 2000, "2000 instructions"),
        ("COPY " + "<<a " * 101 + "/\n" + "a\n" * 101, "100 heredocs"),
        ("USER " + "${A:-" * 1000, "32 levels"),
        ("EXPOSE " + "1-65535 " * 100_000, "196608 ports"),
        (f"{DOUBLING}\nENV " + "B=$A " * 100_000, "4194304 bytes"),
        (f"{DOUBLING}\nARG " + " ".join(f"B{n}=$A" for n in range(1000)), "4194304 bytes"),
        (f"{DOUBLING}" + "".join(f"\nENV B{n}=$A" for n in range(1000)), "8388608 bytes"),
    ],
    ids=["size", "steps", "heredocs", "nesting", "ports", "substitutions", "arguments", "image"],
)
def test_dockerfile_is_bounded(capped, lines, limit):
    assert f"over the limit of {limit}" in building.build(capped, f"FROM scratch\n{lines}").error


def test_environment_as_large_as_a_body_can_be_is_taken(capped):
    image = building.build(capped, "FROM scratch\nCMD a").id
    container = capped.create_from(Image=image, Env=[f"{number:x}=" for number in range(300_000)])
    assert len(container.inspect()["Config"]["Env"]) > 300_000


def test_long_path_in_a_layer_is_refused(docker, registry):
    name = registry.publish(images.Image([images.layer(images.file("a/" * 2048 + "b"))]))
    assert "4097 bytes is over the limit of 4096" in pull_error(docker, name)


@pytest.mark.slow
def test_endless_log_line_is_kept_in_pieces_and_fills_no_memory(new_daemon):
    daemon, size = new_daemon(), 64 * MEBIBYTE
    script = "dd if=/dev/zero bs=1M count=64 2>/dev/null; touch /done; sleep 86400"
    container = daemon.docker.start("busybox", "sh", "-c", script)
    container.sh("until [ -e /done ]; do sleep 0.2; done")
    assert 0 < processes.mebibytes_without_guest(container.state["Pid"]) < 16
    daemon.docker("kill", container.id)
    with daemon.docker.api.open("GET", f"{container.route}/logs", stdout=1) as log:
        pieces = []
        while header := log.read(8):
            pieces.append(len(log.read(int.from_bytes(header[4:], "big"))))
    assert (sum(pieces), max(pieces) <= 80 << 10) == (size, True)
    assert processes.mebibytes(daemon.process.pid, "VmHWM") < 48
