"""`bulkhead mcp`, driven by the official MCP client for Python."""

import base64
import os
from contextlib import closing

import pytest

from harness import mounts, settings
from harness.api_server import ApiServer
from harness.client import Container, Docker
from harness.daemon import bulkhead
from harness.mcp_client import ToolError, session
from harness.network import OUTSIDE
from harness.tls import Authority
from harness.waiting import until

pytestmark = pytest.mark.ours


@pytest.fixture(scope="module")
def hardened(module_daemon):
    return module_daemon(config='profile = "hardened"\n[labels]\nttl = "30m"')


@pytest.fixture(scope="module")
def model(hardened):
    with session(f"--socket={hardened.socket}", "--image=busybox", "--max-sandboxes=4") as opened:
        yield opened


@pytest.fixture
def sandbox(model):
    yield model("create")["sandbox"]
    for one in model("list")["sandboxes"]:
        model("remove", sandbox=one["sandbox"])


def test_the_tools_are_listed_and_none_takes_a_mount_a_destination_or_a_secret(model):
    arguments = {tool.name: set(tool.input_schema.get("properties", ())) for tool in model.tools()}
    verbs = ("create", "exec", "read_file", "write_file", "logs", "list", "fork", "remove")
    assert set(arguments) == {f"sandbox_{verb}" for verb in verbs}
    assert arguments["sandbox_create"] == {"image", "command"}
    with pytest.raises(ToolError, match="unknown field `egress`"):
        model("create", egress="example.com")


def test_exec_gives_its_exit_code_and_both_streams(model, sandbox):
    result = model("exec", sandbox=sandbox, command="pwd; cat >&2; exit 3", stdin="in")
    assert result == {"exit_code": 3, "timed_out": False, "stdout": "/workspace\n", "stderr": "in"}
    long = model("exec", sandbox=sandbox, command="seq 100000")["stdout"]
    assert (long[:2], long[-7:], len(long) < 34000) == ("1\n", "100000\n", True)
    assert "the output has 588895 bytes, and 32768 are shown" in long


def test_exec_is_killed_at_its_timeout(model, sandbox):
    result = model("exec", sandbox=sandbox, command="echo so far; sleep 999", timeout_seconds=3)
    assert (result["exit_code"], result["timed_out"], result["stdout"]) == (137, True, "so far\n")
    assert "timeout_seconds" in result["note"]
    assert "sleep 999" not in model("exec", sandbox=sandbox, command="ps")["stdout"]


def test_text_and_binary_files_come_back_as_they_were_written(model, sandbox):
    path, data = "-a b/$(c)'.bin", os.urandom(300_000)
    file = {"sandbox": sandbox, "path": path}
    model("write_file", **file, content=base64.b64encode(data).decode(), encoding="base64")
    first = model("read_file", **file)
    rest = model("read_file", **file, offset=first["next_offset"], length=1 << 20)
    assert b"".join(base64.b64decode(part["content"]) for part in (first, rest)) == data
    assert (first["size"], "next_offset" in rest) == (len(data), False)
    for text in ("é\r\n", ""):
        model("write_file", **file, content=text)
        assert model("read_file", **file)["content"] == text
    with pytest.raises(ToolError, match=r"Read-only.*You can write in /workspace"):
        model("write_file", sandbox=sandbox, path="/bin/new", content="x" * 10**6)
    for bad, cause in (("absent", "o such file"), ("/tmp", "is a directory")):
        with pytest.raises(ToolError, match=cause):
            model("read_file", sandbox=sandbox, path=bad)


def test_logs_have_the_main_process_and_what_is_sent_there(model, sandbox):
    model("exec", sandbox=sandbox, command="(echo behind; sleep 999) >/proc/1/fd/1 2>&1 &")
    until(lambda: model("logs", sandbox=sandbox)["stdout"] == "behind\n", "the line")
    ended = model("create", command="echo a; echo b >&2")["sandbox"]
    until(lambda: "exited" in [one["state"] for one in model("list")["sandboxes"]], "the exit")
    assert model("logs", sandbox=ended) == {"stdout": "a\n", "stderr": "b\n"}
    with pytest.raises(ToolError, match="sandbox_logs may say why"):
        model("exec", sandbox=ended, command="true")


def test_forks_start_from_one_state_and_count_against_the_limit(model, sandbox):
    model("write_file", sandbox=sandbox, path="state", content="shared")
    forks = [one["sandbox"] for one in model("fork", sandbox=sandbox, count=2)["sandboxes"]]
    model("write_file", sandbox=forks[0], path="state", content="own")
    found = [model("read_file", sandbox=one, path="state")["content"] for one in (sandbox, *forks)]
    assert found == ["shared", "own", "shared"]
    with pytest.raises(ToolError, match=r"room for 1 more\. Remove some with sandbox_remove"):
        model("fork", sandbox=sandbox, count=2)


def test_model_reaches_only_its_own_sandboxes_and_allowed_images(
    hardened, model, sandbox, registry
):
    other = hardened.docker.idle("--label=bulkhead-mcp", "--name=other")
    calls = {"exec": {"command": "true"}, "read_file": {"path": "a"}, "logs": {}, "fork": {}}
    calls |= {"write_file": {"path": "a", "content": ""}, "remove": {}}
    for name in ("other", other.id, other.id[:12], f"{sandbox}/../other"):
        for verb, arguments in calls.items():
            with pytest.raises(ToolError, match="There is no sandbox"):
                model(verb, sandbox=name, **arguments)
    assert [one["sandbox"] for one in model("list")["sandboxes"]] == [sandbox]
    with pytest.raises(ToolError, match="is not allowed"):
        model("create", image=f"{registry.address}/library/busybox")
    hardened.docker("commit", other.id, "private")
    with pytest.raises(ToolError, match="did not come from Docker Hub"):
        model("create", image="private")
    with pytest.raises(ToolError, match="could not be pulled"):
        model("create", image="absent")


def test_by_default_a_sandbox_has_no_way_out_a_ttl_and_suspends(hardened, model, sandbox):
    policy = Container(hardened.docker, sandbox).inspect()["Policy"]
    assert (policy["Egress"], policy["Ttl"], policy["SuspendAfter"]) == ([], "30m", "1m")
    hardened.docker("rm", "-f", sandbox)
    with pytest.raises(ToolError, match="make a new one with sandbox_create"):
        model("exec", sandbox=sandbox, command="true")


@pytest.mark.slow
def test_it_starts_a_daemon_and_gives_sandboxes_what_its_flags_say(agent_image, scratch):
    authority, shared = Authority(), mounts.tree({"note": "from the host"})
    config = scratch / "config.toml"
    config.write_text(f'engine = "{settings.ENGINE}"\n[start]\npool-size = 0')
    socket = f"--socket={scratch}/api.sock"
    flags = (socket, f"--config={config}", f"--image={agent_image}", "--suspend-after=1s")
    flags += (f"--bind={shared}:/data:ro", f"--secret=KEY@{OUTSIDE}")
    environment = {"KEY": "the-true-key", "SSL_CERT_FILE": str(authority.certificate)}
    try:
        with (
            closing(ApiServer(authority.server_context(f"IP:{OUTSIDE}"))) as server,
            session(*flags, **environment) as model,
        ):
            sandbox = model("create")["sandbox"]
            until(lambda: model("list")["sandboxes"][0]["state"] == "suspended", "the suspension")
            fetch = f'curl -sS -H "Authorization: $KEY" https://{OUTSIDE}:{server.server_port}'
            result = model("exec", sandbox=sandbox, command=f"cat /data/note; {fetch}; >/data/new")
            assert result["stdout"].startswith("from the hostplaceholder"), result
            assert (server.keys_at("/"), "Read-only" in result["stderr"]) == (
                ["the-true-key"],
                True,
            )
        docker = Docker(f"unix://{scratch}/api.sock")
        until(lambda: not docker("ps", "-aq"), "the sandbox to go with its session")
    finally:
        bulkhead("down", socket)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--secret=KEY@a.test", "KEY, which is not set"), ("--bind=/tmp", "is not HOST_PATH:PATH")],
)
def test_bad_flag_is_reported_before_anything_starts(scratch, flag, cause):
    result = bulkhead("mcp", f"--socket={scratch}/api.sock", flag)
    assert (result.code, cause in result.err, list(scratch.iterdir())) == (1, True, [])
