"""The labels that bound a container's life, and those that keep secrets."""

import signal
import time
from datetime import datetime

import pytest

from harness import images, network, processes, settings
from harness.mounts import mounts_of
from harness.policy import labels
from harness.trees import files_holding
from harness.waiting import until

pytestmark = pytest.mark.ours

TTL = round(10 * settings.TIMEOUT_FACTOR)
IDLE_TIMEOUT = round(3 * settings.TIMEOUT_FACTOR)


def moment(text):
    """Returns a timestamp of the API as whole seconds since the epoch."""
    return datetime.strptime(f"{text[:19]}Z", "%Y-%m-%dT%H:%M:%S%z").timestamp()


@pytest.mark.parametrize(
    ("label", "complaint"),
    [
        ("tll=1m", "bulkhead.ttl"),
        ("idle_timeout=1m", "bulkhead.idle-timeout"),
        ("ttl=soon", "soon"),
        ("ttl=-1m", "bulkhead.ttl"),
        ("ttl=", "bulkhead.ttl"),
        ("idle-timeout=99999999999999999999h", "bulkhead.idle-timeout"),
        ("egress=https://example.org/", "https://example.org/"),
        ("egress=example.org:70000", "70000"),
        ("egress=192.0.2.0/33", "192.0.2.0/33"),
        ("egress=none,example.org", "none"),
        ("restart-unhealthy=perhaps", "perhaps"),
    ],
)
def test_bad_label_is_refused(api, label, complaint):
    key, value = f"bulkhead.{label}".split("=")
    reply = api.post("/containers/create", {"Image": "busybox", "Labels": {key: value}})
    assert (reply.status, complaint in reply.message) == (400, True), reply.message


def test_images_labels_do_not_count(docker, hub):
    given = {"bulkhead.ttl": "1s", "bulkhead.egress": "none", "bulkhead.nonsense": ""}
    policy = docker.create(hub(images.busybox(Labels=given))).inspect()["Policy"]
    assert (policy["Ttl"], policy["ExpiresAt"], policy["Egress"]) == (None, None, None)


@pytest.mark.slow
def test_ttl_stops_and_removes_whatever_the_state(api, docker):
    options = labels(ttl=f"{TTL}s")
    lasting = docker.create(*labels(ttl="1h"), "busybox")
    unstarted = docker.create(*options, "busybox")
    running = docker.idle(*options, "--restart=always", "-v/anonymous")
    details, volume = running.inspect(), mounts_of(running)["/anonymous"]["Name"]
    deadline = moment(details["Created"]) + TTL
    assert abs(moment(details["Policy"]["ExpiresAt"]) - deadline) <= 1
    until(lambda: docker.listed() == [lasting.id], "the containers to be removed")
    (died,) = running.events("event=die")
    assert (died["time"] >= deadline, died["Actor"]["Attributes"]["exitCode"]) == (True, "0")
    assert unstarted.events("event=destroy")
    until(lambda: api.get(f"/volumes/{volume}").status == 404, "the volume to be removed")


@pytest.mark.slow
def test_idle_timeout_waits_for_every_kind_of_use(docker, probe_image):
    """The health check runs throughout, and does not count as use of the container."""
    health = ("--health-cmd=true", "--health-interval=2s")
    options = (*labels(idle_timeout=f"{IDLE_TIMEOUT}s"), f"-p{network.PORT}", "--restart=always")
    container = network.serve(docker, probe_image, *options, *health)
    port = network.published(container)

    def use_past_the_timeout(use):
        end = time.monotonic() + IDLE_TIMEOUT + 1
        while time.monotonic() < end:
            use()
            time.sleep(1)
        assert container.state["Running"]

    container.sh(f"sleep {IDLE_TIMEOUT + 1}")
    with docker.spawn("attach", "--no-stdin", container.id):
        use_past_the_timeout(lambda: None)
    use_past_the_timeout(lambda: docker("cp", f"{container.id}:/etc/passwd", "-"))
    use_past_the_timeout(lambda: network.exchange("127.0.0.1", port, b"peer\n"))
    container.await_status("exited")
    assert container.inspect()["RestartCount"] == 0


@pytest.mark.slow
def test_unhealthy_process_is_restarted_under_its_policy(docker):
    """The container is healthy from its second run on, and exits with 0 when it is stopped."""
    check = (
        "--health-cmd=test $(wc -l </runs) -gt 1",
        "--health-interval=1s",
        "--health-retries=2",
    )
    script = "trap 'exit 0' TERM; echo >>/runs; sleep 86400 & wait"
    restarted, stopped, left = (
        docker.start(
            *check, *labels(restart_unhealthy=wanted), policy, "busybox", "sh", "-c", script
        )
        for wanted, policy in (
            ("true", "--restart=on-failure"),
            ("true", "--restart=no"),
            ("false", "--restart=on-failure"),
        )
    )
    restarted.await_health("healthy")
    assert restarted.inspect()["RestartCount"] == 1
    stopped.await_status("exited")
    until(lambda: left.state["Health"]["FailingStreak"] > 3, "more failed probes")
    assert (left.state["Running"], left.inspect()["RestartCount"]) == (True, 0)


@pytest.fixture(scope="module")
def own(module_daemon):
    """A daemon with busybox, for this module alone."""
    daemon = module_daemon()
    daemon.docker("pull", "busybox")
    return daemon


@pytest.mark.slow
def test_ttl_holds_while_the_daemon_is_down(own):
    lasting = own.docker.create(*labels(ttl="1h"), "busybox")
    container = own.docker.idle(*labels(ttl=f"{TTL}s"), "--restart=always")
    pid = container.state["Pid"]
    own.stop(signal.SIGKILL)
    assert processes.alive(pid)
    until(lambda: not processes.alive(pid), "the runner to stop the container")
    own.start()
    until(lambda: not container.exists(), "the next daemon to remove it")
    assert lasting.exists()


@pytest.mark.slow
def test_secret_reaches_the_process_and_nothing_else(own):
    docker, secret, plain = own.docker, settings.unique("secret"), settings.unique("plain")
    name = settings.unique()
    options = (*labels(secret_env="TOKEN,UNSET"), f"-eTOKEN={secret}", f"-ePLAIN={plain}")
    health = ('--health-cmd=test -n "$TOKEN"', "--health-interval=1s")
    container = docker.idle(*options, *health, f"--name={name}")
    container.await_health("healthy")
    both = "echo $TOKEN; tr '\\0' '\\n' </proc/1/environ | sed -n s/^TOKEN=//p"
    assert container.sh(both).split() == [secret, secret]

    own.stop(signal.SIGKILL)
    own.start()
    assert container.sh("echo $TOKEN") == secret
    docker("restart", container.id)
    assert container.sh(both).split() == [secret, secret]
    assert container.inspect()["Policy"]["SecretEnv"] == ["TOKEN", "UNSET"]

    image = docker("commit", container.id)
    shown = {
        "inspect": docker("inspect", container.id),
        "list": docker("ps", "--no-trunc", "--format=json"),
        "events": str(container.events()),
        "image": docker("inspect", image) + docker("history", "--no-trunc", image),
        "link": docker("run", "--rm", f"--link={name}:linked", "busybox", "env"),
        "log": own.log.read_text(),
    }
    assert [place for place, text in shown.items() if secret in text] == []
    assert all(plain in shown[place] for place in ("inspect", "image"))

    docker("stop", container.id)
    assert files_holding(own.data, plain.encode())
    assert files_holding(own.data, secret.encode()) == []

    key = own.home / ".local/state/bulkhead/secret.key"
    assert key.stat().st_mode & 0o777 == 0o600
    own.stop()
    key.unlink()
    own.start()
    failed = docker.attempt("start", container.id)
    assert (failed.code, "secret" in failed.err) == (1, True), failed.err
