"""The bulkhead binary's subcommands, and its choice of CPU engine."""

import re
import socket
import stat
from functools import partial

import pytest

from harness import processes, settings
from harness.client import Docker
from harness.daemon import bulkhead
from harness.waiting import until

pytestmark = pytest.mark.ours
ENGINE = f"--engine={settings.ENGINE}"


@pytest.fixture
def at_home(scratch):
    """Runs subcommands with their default paths under `scratch`."""
    run = partial(bulkhead, XDG_RUNTIME_DIR=str(scratch), XDG_DATA_HOME=f"{scratch}/share")
    yield run
    run("down")


def driver_status(docker):
    return dict(docker.api.get("/info").json["DriverStatus"])


def test_up_prints_the_export_line_and_how_to_stop(at_home, scratch):
    result = at_home("up", ENGINE)
    lines = [f"export DOCKER_HOST=unix://{scratch}/bulkhead.sock"]
    assert (result.code, result.out.splitlines()) == (0, lines)
    assert "down" in result.err
    assert Docker(f"unix://{scratch}/bulkhead.sock").api.answers()


def test_default_paths_follow_xdg_and_the_socket_is_the_owners_alone(at_home, scratch):
    at_home("up", ENGINE)
    assert stat.S_IMODE((scratch / "bulkhead.sock").stat().st_mode) == 0o600
    assert (scratch / "share/bulkhead").is_dir()


def test_second_up_changes_nothing(at_home):
    first, second = at_home("up", ENGINE), at_home("up", ENGINE)
    assert (second.code, second.out) == (0, first.out)


def test_up_offers_a_context_and_makes_it_on_request(at_home, scratch):
    docker = Docker("")
    del docker.environment["DOCKER_HOST"]
    assert "up --context" in at_home("up", ENGINE).err
    for _ in ("created", "updated"):
        assert at_home("up", "--context", ENGINE, HOME=docker.environment["HOME"]).code == 0
        assert docker("info", "--format={{.DockerRootDir}}") == f"{scratch}/share/bulkhead"
        at_home("down")


def test_service_manager_hears_when_the_socket_listens(at_home, scratch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(scratch / "notify"))
        manager.settimeout(settings.TIMEOUT)
        (scratch / "notify").chmod(0o777)
        at_home("up", ENGINE, NOTIFY_SOCKET=str(scratch / "notify"))
        assert manager.recv(100).split() == [b"READY=1"]


@pytest.mark.slow
def test_down_stops_containers_unless_told_to_keep_them(at_home, scratch, registry):
    docker = Docker(f"unix://{scratch}/bulkhead.sock")
    at_home("up", ENGINE, f"--registry-mirror={registry.url}")
    runner = docker.idle().state["Pid"]
    assert at_home("down", "--keep-containers").code == 0
    assert (docker.api.answers(), processes.alive(runner)) == (False, True)
    at_home("up", ENGINE)
    assert at_home("down").code == 0
    assert not docker.api.answers()
    until(lambda: not processes.alive(runner), "the runner to end")


def test_second_daemon_on_a_data_root_is_refused(daemon):
    result = bulkhead("serve", ENGINE, f"--data-root={daemon.data}")
    assert (result.code != 0, "another daemon is using the data root" in result.err) == (True, True)
    assert daemon.docker.api.answers()


def test_doctor_finds_nothing_missing_on_a_working_host():
    result = bulkhead("doctor", ENGINE)
    assert (result.code, "MISSING" in result.out, "Landlock" in result.out) == (0, False, True)


def test_doctor_names_a_missing_kernel():
    result = bulkhead("doctor", ENGINE, BULKHEAD_KERNEL="/absent")
    missing = [line for line in result.out.splitlines() if line.startswith("MISSING")]
    assert (result.code, ["kernel" in line.lower() for line in missing]) == (1, [True])


@pytest.mark.smoke
def test_info_says_which_engine_runs_and_why(docker):
    status = driver_status(docker)
    wanted = {"qemu", "kvm"} if settings.ENGINE == "auto" else {settings.ENGINE}
    assert status["CPU engine"] in wanted
    assert status["Chosen because"]
    assert status["Landlock"] in ("available", "missing")


def test_emulation_alone_comes_with_its_warning_once(docker, daemon):
    expected = int(driver_status(docker)["CPU engine"] == "qemu")
    warnings = " ".join(docker.api.get("/info").json["Warnings"] or [])
    for text in ("ten times slower", "security boundary"):
        assert (warnings.count(text), daemon.log.read_text().count(text)) == (expected, expected)


def test_kvm_is_used_or_refused_with_the_cause_but_never_replaced(at_home, scratch):
    result = at_home("up", "--engine=kvm")
    if not processes.host_has_hardware_virtualization():
        assert (result.code != 0, "neither vmx nor svm" in result.err) == (True, True)
    elif result.code != 0:
        assert "/dev/kvm" in result.err
    else:
        assert driver_status(Docker(f"unix://{scratch}/bulkhead.sock"))["CPU engine"] == "kvm"


def test_up_fails_beside_a_daemon_with_other_settings(at_home, scratch):
    config = scratch / "config.toml"
    config.write_text("[start]\npool-size = 0\ntemplates = false\n")
    at_home("up", ENGINE, f"--config={config}")
    config.write_text("# The same.\r\n[start]\r\ntemplates=false\r\npool-size=0\r\n")
    assert [at_home("up", *flags).code for flags in ([], [ENGINE, f"--config={config}"])] == [0, 0]
    for text, flag, complaint in (
        ('profile = "hardened"', f"--config={config}", "profile is default, and not hardened"),
        ("[start]\npool-size = 1", f"--config={config}", f"not those of {config}"),
        ("", "--registry-mirror=https://a.example", "registry-mirrors"),
        ("", "--insecure-registry=10.0.0.0/8", "insecure-registries"),
        ("", "--log-level=debug", "Log level is info"),
        ("", f"--data-root={scratch}/other", "data-root"),
    ):
        config.write_text(text)
        result = at_home("up", flag)
        assert (result.code, result.out, complaint in result.err) == (1, "", True), result.err


def test_every_flag_of_serve_has_a_key_and_wins_over_it(at_home, scratch):
    values = {
        "socket": f"{scratch}/own.sock",
        "data-root": f"{scratch}/own",
        "engine": settings.ENGINE,
        "registry-mirrors": ["https://a.example"],
        "insecure-registries": ["b.example"],
        "log-level": "warn",
    }
    flags = set(re.findall(r"^ +--([a-z-]+)", bulkhead("serve", "--help").out, re.MULTILINE))
    keys = {key.replace("ries", "ry").removesuffix("s") for key in values}
    # test_remote.py starts its daemon with these as keys.
    assert flags - {"config"} == keys | {"listen", "tlscacert", "tlscert", "tlskey"}
    config = scratch / "config.toml"
    config.write_text("".join(f"{key} = {value!r}\n" for key, value in values.items()))
    at_home("up", f"--config={config}", "--log-level=error")
    docker = Docker(f"unix://{values['socket']}")
    info = docker.api.get("/info").json
    assert at_home("down", f"--config={config}").code == 0
    assert not docker.api.answers()
    assert (info["DockerRootDir"], dict(info["DriverStatus"])["Log level"]) == (
        f"{scratch}/own",
        "error",
    )
    assert info["RegistryConfig"]["Mirrors"] == ["https://a.example/"]
    assert not info["RegistryConfig"]["IndexConfigs"]["b.example"]["Secure"]


def test_commands_heed_docker_host_only_if_it_names_a_bulkhead(new_daemon, scratch):
    daemon = new_daemon()
    assert str(daemon.data) in bulkhead("status", DOCKER_HOST=daemon.host).out
    assert "bulkhead.sock" in bulkhead("status", DOCKER_HOST=f"unix://{scratch}/absent").err
    assert bulkhead("down", DOCKER_HOST=daemon.host).code == 0
    assert not daemon.docker.api.answers()


@pytest.mark.parametrize(("start", "subject"), [(b"#!/bin/sh\n", "kernel"), (b"\x7fELF", "a VM")])
def test_doctor_finds_a_kernel_that_is_none(scratch, start, subject):
    (scratch / "kernel").write_bytes(start + bytes(9999))
    result = bulkhead("doctor", ENGINE, BULKHEAD_KERNEL=f"{scratch}/kernel")
    (missing,) = (line for line in result.out.splitlines() if line.startswith("MISSING"))
    assert (result.code, subject in missing) == (1, True)


def test_doctor_and_the_daemon_try_the_data_roots_file_system(at_home):
    root = settings.PLAIN_DISK
    doctor, up = (
        at_home(command, ENGINE, f"--data-root={root}/data") for command in ("doctor", "up")
    )
    assert (doctor.code, up.code) == (1, 0)
    for text in ("cannot keep holes", "no user attributes"):
        assert (text in doctor.out, text in up.err) == (True, True)
