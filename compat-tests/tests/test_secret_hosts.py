"""Secrets that stay outside the VM, with real clients against servers of the tests' own."""

import base64
import hashlib
import json
import signal
from contextlib import closing

import pytest

from harness import settings, vm_routes
from harness.api_server import ApiServer
from harness.git_server import GitServer
from harness.network import OUTSIDE
from harness.policy import audit, labels, refusal
from harness.tls import Authority
from harness.trees import files_holding
from harness.waiting import read_until, until

pytestmark = pytest.mark.ours

SECRET = "sk-test/0123456789+abcdefghijklmnopqrstuvwxyz"
SHORT = "tiny-key"
NAMES = ("api.test", "a.wild.test", "other.test")
HOSTS = [f"--add-host={name}:{OUTSIDE}" for name in NAMES]
OPTIONS = [
    *HOSTS,
    f"-eTOKEN={SECRET}",
    f"-eSHORT={SHORT}",
    *labels(secret_hosts=f"TOKEN@api.test, SHORT@*.wild.test, SHORT@{OUTSIDE}"),
]
CURL = 'curl -sS -H "Authorization: $TOKEN"'


@pytest.fixture(scope="module")
def authority():
    return Authority()


@pytest.fixture(scope="module")
def context(authority):
    return authority.server_context(*(f"DNS:{name}" for name in NAMES), f"IP:{OUTSIDE}")


@pytest.fixture
def server(context):
    with closing(ApiServer(context)) as started:
        yield started


@pytest.fixture(scope="module")
def own(module_daemon, authority, agent_image):
    """A hardened daemon whose host trusts the tests' authority."""
    daemon = module_daemon(config='profile = "hardened"')
    daemon.stop()
    daemon.environment["SSL_CERT_FILE"] = str(authority.certificate)
    daemon.start()
    daemon.docker("pull", agent_image, timeout_factor=8)
    return daemon


@pytest.fixture(scope="module")
def agent(own, agent_image):
    return own.docker.idle(*OPTIONS, image=agent_image)


@pytest.fixture(scope="module")
def placeholder(agent):
    return agent.sh("echo $TOKEN")


def url(server, path="/", host="api.test"):
    return f"https://{host}:{server.server_port}{path}"


CLIENTS = {
    "curl": f"{CURL} $URL",
    "requests": """python3 -c 'import os, requests; env = os.environ
print(requests.get(env["URL"], headers={"Authorization": env["TOKEN"]}).text)'""",
    "httpx": """python3 -c 'import os, httpx; env = os.environ
print(httpx.get(env["URL"], headers={"Authorization": env["TOKEN"]}, timeout=60).text)'""",
    "node": """node -e 'const {URL, TOKEN} = process.env
require("https").get(URL, {headers: {Authorization: TOKEN}}, got => got.pipe(process.stdout))'""",
}


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_server_gets_the_secret_and_the_client_the_placeholder(agent, placeholder, server, client):
    assert agent.sh(CLIENTS[client], f"-eURL={url(server)}") == placeholder != SECRET
    assert server.keys_at("/") == [SECRET]


def test_exec_can_bring_neither_the_value_nor_a_new_one_into_the_vm(agent, placeholder):
    assert (
        agent.sh("echo $TOKEN $COPY", f"-eTOKEN={SECRET}", f"-eCOPY={SECRET}").split()
        == [placeholder] * 2
    )
    assert refusal(agent.docker, "exec", "-eTOKEN=rotated", agent.id, "true") == "secret-hosts"


def test_git_clones_with_the_secret_as_its_password(agent, context):
    credentials = base64.b64encode(f"bot:{SECRET}".encode()).decode()
    with closing(GitServer(f"Basic {credentials}", context)) as git:
        git.commit({"file": "private"})
        address = f"https://bot:$TOKEN@api.test:{git.server_port}/project.git"
        assert agent.sh(f"cd && git clone -q {address} && cat project/file") == "private"


@pytest.mark.slow
def test_no_echo_has_the_secret(agent, placeholder, server):
    whole = agent.sh(f"{CURL} -i {url(server)}")
    assert (whole.count(placeholder), SECRET in whole) == (3, False)
    for path in ("/split", "/until-close"):
        assert agent.sh(f"{CURL} {url(server, path)}") == placeholder
    basic = base64.b64encode(f"me:{placeholder}".encode()).decode()
    assert agent.sh(f"curl -sS -u me:$TOKEN {url(server, '/basic')}") == f"Basic {basic}"
    assert server.keys_at("/basic") == [
        f"Basic {base64.b64encode(b'me:' + SECRET.encode()).decode()}"
    ]


@pytest.mark.parametrize("host", ["a.wild.test", OUTSIDE])
def test_each_host_gets_only_its_own_secret(agent, placeholder, server, host):
    sent = agent.sh("echo $SHORT $TOKEN")
    assert agent.sh(f'curl -sS -H "Authorization: $SHORT $TOKEN" {url(server, host=host)}') == sent
    assert server.keys_at("/") == [f"{SHORT} {placeholder}"]


def test_other_connections_are_not_touched(agent, placeholder, server, outside):
    other = url(server, "/other", "other.test")
    assert "issuer: CN=test authority" in agent.sh(f"{CURL} -v {other} 2>&1")
    agent.sh(f"{CURL} --location-trusted {url(server, f'/redirect?{other}')}")
    assert server.keys_at("/other") == [placeholder] * 2
    with closing(ApiServer(None)) as plain:
        agent.sh(f"{CURL} http://api.test:{plain.server_port}/")
        assert plain.keys_at("/") == [placeholder]
    assert OUTSIDE in agent.sh(f"echo peer | nc {OUTSIDE} {outside.port}")


def test_secret_goes_to_no_server_or_site_but_its_own(agent, server, authority):
    status = f"{CURL} -o /dev/null -w %{{http_code}}"
    assert agent.sh(f"{status} -H Host:other.test {url(server)}") == "421"
    assert agent.sh(f"{status} --request-target https://other.test/ {url(server)}") == "421"
    assert server.seen == []
    for context in (Authority().server_context("DNS:api.test"), authority.server_context("DNS:x")):
        with closing(ApiServer(context)) as impostor:
            assert "invalid peer certificate" in agent.sh(f"{CURL} {url(impostor)}")
            assert impostor.seen == []


def test_events_are_passed_on_as_they_come(agent, server):
    command = ("exec", agent.id, "sh", "-c", f"{CURL} -N {url(server, '/events')}")
    with agent.docker.spawn(*command) as process:
        read_until(process.stdout.fileno(), b"data: first\n\n")
        server.go_on.set()
        read_until(process.stdout.fileno(), b"data: second\n\n")
        assert process.wait(settings.TIMEOUT) == 0


def test_large_upload_and_later_requests_share_a_connection(agent, server):
    size = 24 << 20
    upload = f'-T big {url(server, "/big")} --next -sS -H "Authorization: $TOKEN" {url(server)}'
    answer = agent.sh(f"cd && head -c {size} /dev/zero >big && {CURL} {upload} && rm big")
    assert answer.startswith(hashlib.sha256(bytes(size)).hexdigest())
    assert [one.authorization for one in server.seen] == [SECRET] * 2
    assert len({one.client_port for one in server.seen}) == 1


def test_websocket_is_opened_with_the_secret(agent, server):
    script = """import os, sys, websocket
socket = websocket.create_connection(sys.argv[1], header={"Authorization": os.environ["TOKEN"]})
socket.send("hello")
print(socket.recv())"""
    address = url(server, "/websocket").replace("https", "wss")
    assert agent.docker("exec", agent.id, "python3", "-c", script, address) == "hello"
    assert server.keys_at("/websocket") == [SECRET]


@pytest.mark.slow
def test_uses_are_reported_within_a_limit(own, agent_image, server):
    container = own.docker.idle(*OPTIONS, image=agent_image)
    container.sh(f"{CURL} '{url(server, '/v1/chat?private=[1-200]')}' >/dev/null")
    events = until(lambda: container.events("event=secret_use"), "the events")
    wanted = {"secret": "TOKEN", "host": "api.test", "method": "GET", "path": "/v1/chat"}
    assert wanted.items() <= events[0]["Actor"]["Attributes"].items()
    early = [one for one in events if one["timeNano"] < events[0]["timeNano"] + 9e9]
    assert len(early) <= 50 < len(server.seen)
    lines = [one for one in audit(own, "secret_use") if one["who"] == {"container": container.id}]
    assert wanted.items() <= lines[0].items()


def test_secret_is_nowhere_in_the_guest_or_the_daemons_files(own, agent, placeholder, server):
    agent.sh(f"cd && {CURL} -i {url(server)} >echo && env >env", f"-eTOKEN={SECRET}")
    own.docker("checkpoint", "create", "--leave-running", agent.id, "dump")
    dump = own.data / "containers" / agent.id / "checkpoints"
    assert files_holding(dump, placeholder.encode())
    assert files_holding(own.home, SECRET.encode()) == []
    assert files_holding(dump, b"-----BEGIN PRIVATE KEY-----\nMIGH") == []
    assert SECRET not in json.dumps([agent.inspect(), agent.events()])
    assert agent.inspect()["Policy"]["SecretHosts"]["TOKEN"] == ["api.test"]


@pytest.mark.slow
def test_it_goes_on_without_the_daemon_after_a_restart_and_in_a_fork(own, agent_image, server):
    loop = f"while :; do {CURL} {url(server, '/loop')}; sleep 0.3; done"
    container = own.docker.start(*OPTIONS, "--stop-timeout=0", agent_image, "sh", "-c", loop)
    until(lambda: server.seen, "the first request")
    own.stop(signal.SIGKILL)
    count = len(server.seen)
    until(lambda: len(server.seen) > count + 1, "requests while the daemon is down")
    own.start()
    own.docker("restart", container.id)
    (fork,) = vm_routes.fork(container)
    fork.sh(f"{CURL} {url(server, '/fork')}")
    own.docker("rm", "-f", container.id, fork.id)
    assert {one.authorization for one in server.seen} == {SECRET}


def test_each_container_has_its_own_authority_and_keeps_its_egress_list(
    own, agent, agent_image, server
):
    closed = own.docker.idle(*OPTIONS, *labels(egress="none"), image=agent_image)
    assert closed.try_sh(f"{CURL} {url(server)}").code == 7
    assert closed.sh("cat $NODE_EXTRA_CA_CERTS") != agent.sh("cat $NODE_EXTRA_CA_CERTS")


def test_what_cannot_be_kept_is_refused_or_warned_of(own, agent):
    docker, label = own.docker, labels(secret_hosts="TOKEN@api.test")
    assert refusal(docker, "create", f"--network=container:{agent.id}", "busybox") == "secret-hosts"
    assert "line break" in refusal(docker, "create", "-eTOKEN=a\nb", *label, "busybox")
    assert "names TOKEN, which has no value" in docker.attempt("create", *label, "busybox").err
    slip = docker.attempt("create", *labels(secret_hosts=SHORT), "busybox")
    assert ("is not VARIABLE@HOST" in slip.err, SHORT in slip.err) == (True, False)


@pytest.mark.slow
def test_operators_default_holds_for_a_privileged_guest(new_daemon, authority, server, agent_image):
    daemon = new_daemon(config='[labels]\nsecret-hosts = ["TOKEN@api.test"]')
    daemon.stop()
    daemon.environment["SSL_CERT_FILE"] = str(authority.certificate)
    daemon.start()
    docker, wider = daemon.docker, labels(secret_hosts="TOKEN@other.test")
    assert refusal(docker, "create", *wider, "busybox") == "secret-hosts"
    container = docker.idle("--privileged", f"-eTOKEN={SECRET}", *HOSTS, image=agent_image)
    echo = container.sh(f"{CURL} {url(server)}")
    assert (echo.startswith("placeholder"), server.keys_at("/")) == (True, [SECRET])
    docker("checkpoint", "create", container.id, "dump")
    assert files_holding(daemon.data, echo.encode())
    assert files_holding(daemon.home, SECRET.encode()) == []
