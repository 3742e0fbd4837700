"""A daemon for each tenant, started as the template unit says. It needs root, to be two users."""

import configparser
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from harness import settings
from harness.client import IDLE
from harness.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.ours]
UNITS = Path(__file__).parents[2] / "scripts/packaging/system"


def unit_text(name):
    return (UNITS / name).read_text().replace("@PREFIX@", str(settings.BULKHEAD.parents[1]))


def as_tenant(uid, *command):
    user = {"user": uid, "group": uid, "extra_groups": [], "cwd": "/"}
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, **user)


@contextmanager
def tenant(root, uid, registry):
    """Does what systemd does for bulkhead@UID, with /etc, /run and /var/lib below `root`."""
    text = unit_text("bulkhead@.service").replace("%i", str(uid))
    for directory in ("/etc", "/run", "/var/lib"):
        text = text.replace(f"{directory}/bulkhead/", f"{root}{directory}/bulkhead/")
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(text)
    service = parser["Service"]
    for kind, parent in (("Runtime", "run"), ("State", "var/lib")):
        path = root / parent / service[f"{kind}Directory"]
        path.mkdir(int(service[f"{kind}DirectoryMode"], 8), parents=True)
        os.chown(path, uid, uid)
    config = root / f"etc/bulkhead/{uid}.toml"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(f'engine = "{settings.ENGINE}"\nregistry-mirrors = ["{registry.url}"]')
    environment = dict([service["Environment"].split("=")], PATH=os.environ["PATH"])
    user = {"user": int(service["User"]), "group": uid, "extra_groups": [], "cwd": "/"}
    socket = root / f"run/bulkhead/{uid}/bulkhead.sock"
    with subprocess.Popen(service["ExecStart"].split(), env=environment, **user):
        try:
            until(socket.exists, "the tenant's daemon")
            yield f"--host=unix://{socket}"
        finally:
            as_tenant(uid, settings.BULKHEAD, "down", f"--socket={socket}")


def test_two_tenants_cannot_see_each_other(registry):
    root = settings.user_directory()
    root.chmod(0o755)
    first, second = 64001, 64002
    with ExitStack() as stack:
        hosts = {uid: stack.enter_context(tenant(root, uid, registry)) for uid in (first, second)}

        def docker(uid, *arguments):
            result = as_tenant(uid, "docker", hosts[uid], *arguments)
            assert result.returncode == 0, result.stderr
            return result.stdout.strip()

        secret = ("-eKEY=value", "--label=bulkhead.secret-env=KEY")
        docker(first, "run", "-d", "--name=own", "-vown:/data", *secret, "busybox", *IDLE)
        assert [docker(second, kind, "ls", "-q") for kind in ("container", "image", "volume")] == [
            ""
        ] * 3
        assert "permission denied" in as_tenant(second, "docker", hosts[first], "ps").stderr
        runner = docker(first, "inspect", "--format={{.State.Pid}}", "own")
        state = f"{root}/var/lib/bulkhead/{first}"
        for path in (state, f"/proc/{runner}/fd"):
            assert "Permission denied" in as_tenant(second, "ls", path).stderr
        bound = as_tenant(
            second, "docker", hosts[second], "run", f"-v{state}/data:/x", "busybox", "ls", "/x"
        )
        assert (bound.returncode != 0, "ermission denied" in bound.stderr) == (True, True), bound

        # Each daemon has a network of its own with the same addresses, so two are made to differ.
        for _ in range(2):
            other = docker(first, "run", "-d", "busybox", *IDLE)
        address = docker(first, "inspect", "--format={{.NetworkSettings.IPAddress}}", other)
        docker(first, "exec", "own", "ping", "-c1", address)
        ping = as_tenant(
            second, "docker", hosts[second], "run", "busybox", "ping", "-c1", "-W2", address
        )
        assert "100% packet loss" in ping.stdout


def test_systemd_accepts_the_units(scratch):
    for unit in UNITS.iterdir():
        (scratch / unit.name).write_text(unit_text(unit.name).replace("=nomad agent", "=/bin/true"))
    command = ["systemd-analyze", "verify", "--man=no", scratch / "bulkhead-nomad.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
