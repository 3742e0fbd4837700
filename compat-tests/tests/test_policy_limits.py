"""The operator's limits: what each allows and refuses, and where a refusal can be seen."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from pathlib import Path
from urllib.request import urlopen

import pytest

from harness import images, mounts, network, processes, settings
from harness.client import IDLE
from harness.daemon import bulkhead
from harness.mounts import ENGINE_SOCKET, client_inside, forwarder
from harness.network import ELSEWHERE, OUTSIDE
from harness.policy import audit, labels, limit_in, metrics, refusal

pytestmark = pytest.mark.ours

MIB = 1 << 20
METRICS_PORT = network.free_port()
SETTINGS = """
allowed-images = ["busybox", "team/*", "small:1*", "{files_image}"]
allowed-binds = ["{top}/open", "{top}/tools:ro"]
metrics-address = "127.0.0.1:{port}"

[labels]
ttl = "1h"
idle-timeout = "30m"
egress = ["*.example.org:443", "{address}"]
secret-env = ["TOKEN"]
restart-unhealthy = true

[resources]
default-cpus = 0.5
max-cpus = 1
default-memory = "128m"
max-memory = "256MiB"
default-disk = "64m"
max-disk = "1g"

[resources.images."small:*"]
default-memory = "32m"
max-memory = "64m"
"""


@pytest.fixture(scope="module")
def top():
    root = mounts.tree({"open/part/": "", "tools/": "", "opened/": ""})
    (root / "open/out").symlink_to(root / "opened")
    return root


@pytest.fixture(scope="module")
def governed(module_daemon, registry, files_image, top):
    """A daemon that has SETTINGS."""
    for name, tag in (("team/a/b", "latest"), ("library/small", "1.2"), ("library/small", "2")):
        registry.publish(images.busybox(Labels={"name": f"{name}:{tag}"}), name, tag)
    values = {"top": top, "files_image": files_image, "port": METRICS_PORT, "address": OUTSIDE}
    daemon = module_daemon(config=SETTINGS.format(**values))
    daemon.docker("pull", "busybox")
    return daemon


@pytest.fixture(scope="module")
def client(governed):
    return governed.docker


@pytest.fixture(scope="module")
def plain(client):
    """A container that sets no limit of its own, and has one secret variable."""
    return client.idle("-eTOKEN=hidden")


@pytest.fixture(scope="module")
def job(client, files_image):
    """A container with the engine's socket, whose labels are tighter than the daemon's defaults."""
    tighter = labels(ttl="20m", egress="www.example.org:443")
    return forwarder(client, files_image, "/socket", f"-v{ENGINE_SOCKET}:/socket", *tighter)


def build(docker, dockerfile, *options):
    return docker.attempt("build", "--force-rm", *options, "-", stdin=dockerfile.encode())


def test_defaults_apply_and_inspect_shows_them(plain):
    details = plain.inspect()
    policy = details["Policy"]
    assert (details["HostConfig"]["Memory"], details["HostConfig"]["NanoCpus"]) == (128 * MIB, 5e8)
    assert (policy["MaxCpus"], policy["MaxMemory"], policy["Disk"]) == (1, 256 * MIB, 64 * MIB)
    assert (policy["Profile"], policy["RestartUnhealthy"]) == ("default", True)
    assert (policy["Egress"], policy["SecretEnv"]) == (["*.example.org:443", OUTSIDE], ["TOKEN"])
    assert all(policy[key] for key in ("Ttl", "ExpiresAt", "IdleTimeout"))
    assert (plain.sh("echo $TOKEN"), "hidden" in str(details)) == ("hidden", False)


def test_machine_and_disk_are_no_larger_than_the_limits(plain):
    cpus, limit, total = plain.sh(
        "nproc; cat /sys/fs/cgroup/memory.max; awk '/MemTotal/ {print $2}' /proc/meminfo"
    ).split()
    assert (int(cpus), int(limit)) == (1, 128 * MIB)
    assert 256 < int(total) / 1024 <= 256 + 256 + 8
    assert "No space left" in plain.try_sh("fallocate -l 65M /big; rm /big").err
    plain.sh("fallocate -l 32M /big && rm /big")


@pytest.mark.parametrize(
    ("limit", "within", "beyond"),
    [
        ("max-cpus", "--cpus=1", "--cpus=1.01"),
        ("max-cpus", "--cpu-quota=100000", "--cpu-quota=101000"),
        ("max-memory", "-m256m", "-m257m"),
        ("max-disk", "--storage-opt=size=1g", "--storage-opt=size=1025m"),
        ("ttl", *labels(ttl="60m"), *labels(ttl="1h1s")),
        ("idle-timeout", *labels(idle_timeout="30m"), *labels(idle_timeout="31m")),
        ("egress", *labels(egress="a.example.org:443"), *labels(egress="a.example.org")),
        ("egress", *labels(egress="*.a.example.org:443"), *labels(egress="example.org:443")),
        ("egress", *labels(egress=f"{OUTSIDE}:80"), *labels(egress="192.0.2.0/24")),
        ("egress", *labels(egress="none"), *labels(egress=f"{OUTSIDE},{ELSEWHERE}")),
        (
            "restart-unhealthy",
            *labels(restart_unhealthy="true"),
            *labels(restart_unhealthy="false"),
        ),
        ("allowed-binds", "-v{top}/open/part:/m", "-v{top}/opened:/m"),
        ("allowed-binds", "-v{top}/open:/m", "-v{top}/open/out:/m"),
        ("allowed-binds", "-v{top}/open/new:/m", "-v{top}/open/../absent:/m"),
        ("allowed-binds", "-v{top}/tools:/m:ro", "-v{top}/tools:/m"),
    ],
)
def test_request_is_taken_up_to_a_limit(governed, client, top, limit, within, beyond):
    before = client.listed(), governed.runners()
    assert refusal(client, "run", beyond.format(top=top), "busybox", "true") == limit
    assert (client.listed(), governed.runners()) == before
    assert not (top / "absent").exists()
    client("rm", client("create", within.format(top=top), "busybox"))


def test_volume_cannot_stand_for_a_path_that_may_not_be_bound(client, top):
    command = ("volume", "create", "-otype=none", "-oo=bind")
    within, beyond = (client(*command, f"-odevice={top}/{path}") for path in ("open", "opened"))
    assert refusal(client, "create", f"-v{beyond}:/m", "busybox") == "allowed-binds"
    client.create(f"-v{within}:/m:nocopy", "busybox")


def test_secret_names_add_to_the_operators(client):
    container = client.create(*labels(secret_env="KEY"), "busybox")
    assert sorted(container.inspect()["Policy"]["SecretEnv"]) == ["KEY", "TOKEN"]


def test_update_is_bounded_too(client):
    container = client.create("busybox")
    assert refusal(client, "update", "--cpus=2", container.id) == "max-cpus"
    assert refusal(client, "update", "-m257m", "--memory-swap=-1", container.id) == "max-memory"
    client("update", "--cpus=1", "-m256m", "--memory-swap=-1", container.id)


def test_image_has_limits_of_its_own_under_any_name(client):
    small = client.create("small:1.2").inspect()
    assert (small["HostConfig"]["Memory"], small["Policy"]["MaxCpus"]) == (32 * MIB, 1)
    client.create("-m64m", "small:1.2")
    for name in ("small:1.2", small["Image"]):
        assert refusal(client, "create", "-m65m", name) == "max-memory"


def test_only_allowed_names_are_pulled(client, registry):
    for name in ("team/a/b", "docker.io/library/small:1.2"):
        client("pull", name)
    for name in ("small:2", "teams/a", f"{registry.address}/library/busybox"):
        assert refusal(client, "pull", name) == "allowed-images"
    assert refusal(client, "run", "small:2", "true") == "allowed-images"


def test_only_allowed_names_are_loaded_or_imported(client):
    client("tag", "busybox", "alias")
    allowed, other = (client.attempt("save", name).stdout for name in ("busybox", "alias"))
    client("rmi", "alias")
    assert client("load", stdin=allowed) == "Loaded image: busybox:latest"
    assert refusal(client, "load", stdin=other) == "allowed-images"
    archive = images.tar(images.file("file"))
    for name in (["alias"], []):
        assert refusal(client, "import", "-", *name, stdin=archive) == "allowed-images"
    assert client("images", "--quiet", "alias") == ""
    client("import", "-", "team/imported", stdin=archive)


def test_build_starts_from_allowed_images_and_runs_under_the_limits(client):
    for dockerfile in (
        "FROM scratch\nLABEL a=b",
        "FROM small:2",
        "FROM busybox\nCOPY --from=small:2 /etc/passwd /",
    ):
        assert limit_in(build(client, dockerfile)) == "allowed-images"
    assert limit_in(build(client, "FROM busybox\nRUN true", "-m257m")) == "max-memory"
    with network.host_server(OUTSIDE) as listed, network.host_server(ELSEWHERE) as unlisted:
        fetch = f"FROM busybox\nADD http://{ELSEWHERE}:{unlisted.port}/file /"
        assert limit_in(build(client, fetch)) == "egress"
        script = (
            f"test $(cat /sys/fs/cgroup/memory.max) = {128 * MIB}"
            f" && echo peer | nc {OUTSIDE} {listed.port}"
            f" && ! echo peer | nc -w3 {ELSEWHERE} {unlisted.port}"
        )
        built = build(client, f"FROM busybox\nRUN {script}", "--tag=built")
    assert built.code == 0, built
    client.create("built")


def test_what_is_made_through_the_socket_has_its_makers_policy(job):
    inside, makers = client_inside(job), job.inspect()["Policy"]
    policy = inside.create("busybox").inspect()["Policy"]
    assert (policy["Egress"], policy["ExpiresAt"]) == (makers["Egress"], makers["ExpiresAt"])
    inside.create(*labels(egress="none", ttl="10m"), "busybox")
    for limit, option in (
        ("egress", *labels(egress=OUTSIDE)),
        ("ttl", *labels(ttl="30m")),
        ("max-memory", "-m257m"),
    ):
        assert refusal(inside, "create", option, "busybox") == limit
    assert refusal(inside, "pull", "team/a/b") == "egress"
    with network.host_server(OUTSIDE) as server:
        built = build(inside, f"FROM busybox\nRUN ! echo peer | nc -w3 {OUTSIDE} {server.port}")
    assert built.code == 0, built


def test_socket_gives_no_way_into_a_freer_container_or_its_secrets(client, job, plain):
    inside = client_inside(job)
    assert refusal(inside, "exec", plain.id, "true") in ("egress", "secret-env")
    narrow = (*labels(egress="none"), "-eTOKEN=hidden", "busybox")
    theirs, its_own = client.create(*narrow), inside.create(*narrow)
    assert refusal(inside, "logs", theirs.id) == "secret-env"
    assert inside("logs", its_own.id) == ""


def test_info_and_status_name_the_limits(governed, client, plain):
    status = bulkhead("status", "--socket", str(governed.socket))
    assert status.code == 0, status.err
    keys = (
        "allowed-images",
        "allowed-binds",
        "ttl",
        "egress",
        "max-cpus",
        "max-memory",
        "max-disk",
    )
    for text in (client("info"), status.out):
        assert [key for key in keys if key not in text] == []
        assert re.search("qemu|kvm", text, re.IGNORECASE)
        assert "pool" in text.lower()


def test_metrics_count_starts_memory_and_refusals(client, plain):
    before = metrics(client.api.get("/metrics").body)
    assert refusal(client, "create", "--cpus=2", "busybox") == "max-cpus"
    address = f"http://127.0.0.1:{METRICS_PORT}"
    with urlopen(f"{address}/metrics", timeout=settings.TIMEOUT) as response:
        after = metrics(response.read())
    refusals = 'bulkhead_refusals_total{limit="max-cpus"}'
    assert after[refusals] == before.get(refusals, 0) + 1
    assert after['bulkhead_containers{state="running"}'] == len(client.listed("status=running"))
    assert after['bulkhead_pool_claims_total{result="miss"}'] >= 1
    phases = [name for name in after if name.startswith("bulkhead_start_phase_seconds_sum{phase=")]
    assert (len(phases) > 1, sum(after[name] for name in phases) > 0) == (True, True)
    for name in ("container_memory", "host_available_memory"):
        assert 10 * MIB < after[f"bulkhead_{name}_bytes"] < processes.host_memory()
    with pytest.raises(OSError, match="404"):
        urlopen(f"{address}/containers/json", timeout=settings.TIMEOUT)


def test_audit_log_says_who_did_what(governed, client, plain, job):
    created = client.create("--name=audited", "busybox")
    line = audit(governed, "create")[-1]
    assert (line["container"], line["name"], line["image"]) == (created.id, "audited", "busybox")
    assert (line["who"]["uid"], line["who"]["program"]) == (mounts.OWNER[0], "docker")
    assert datetime.fromisoformat(line["time"][:19]).year > 2000
    client("exec", "-ualice", plain.id, "echo", "two\nlines")
    line = audit(governed, "exec")[-1]
    assert (line["container"], line["user"]) == (plain.id, "alice")
    assert line["command"] == ["echo", "two\nlines"]
    result = client_inside(job).attempt("create", "--cpus=2", "busybox")
    line = audit(governed, "refusal")[-1]
    assert (line["who"], line["limit"]) == ({"container": job.id}, "max-cpus")
    assert ("/containers/create" in line["request"], line["message"] in result.err) == (True, True)
    assert "hidden" not in (governed.data / "audit.log").read_text()


@pytest.mark.slow
def test_admission_bounds_running_containers_boots_and_memory(new_daemon):
    reserve = int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]) >> 11
    limits = f'max-running = 3\nconcurrent-boots = 1\nmin-free-memory = "{reserve}m"'
    daemon = new_daemon(config=f"[admission]\n{limits}")
    docker = daemon.docker
    assert refusal(docker, "run", f"-m{reserve * 3 // 2}m", "busybox", "true") == "min-free-memory"
    containers = [docker.create("-m64m", "busybox", *IDLE) for _ in range(4)]
    booting = set()
    with ThreadPoolExecutor() as pool:
        starts = [pool.submit(refusal, docker, "start", one.id) for one in containers]
        while not all(start.done() for start in starts):
            booting.add(len(daemon.runners()) - len(docker.api.get("/containers/json").json))
            wait(starts, timeout=0.2)
    outcomes = [start.result() for start in starts]
    assert sorted(outcomes) == ["exit 0", "exit 0", "exit 0", "max-running"]
    # A boot frees its slot a moment before its container is listed, so two can be counted at once.
    # Without the limit, it would be three.
    assert max(booting) in (1, 2)
    waiting = containers.pop(outcomes.index("max-running"))
    docker("pause", containers[0].id)
    assert refusal(docker, "start", waiting.id) == "max-running"
    docker("stop", containers[1].id)
    docker("start", waiting.id)


@pytest.mark.slow
def test_hardened_profile_and_a_list_that_came_later(new_daemon, hub):
    daemon = new_daemon()
    docker, earlier = daemon.docker, hub(images.busybox(Labels={"earlier": ""}))
    named = hub(images.busybox(User="alice"))
    docker("pull", earlier)
    daemon.stop()
    stricter = f'profile = "hardened"\nallowed-images = ["busybox", "{named}"]\n'
    daemon.config.write_text(stricter + daemon.config.read_text())
    daemon.start()
    assert refusal(docker, "create", earlier) == "allowed-images"
    assert refusal(docker, "tag", earlier, "busybox:disguised") == "allowed-images"
    docker("tag", earlier, "harmless")

    container = docker.idle()
    assert container.inspect()["Policy"]["Profile"] == "hardened"
    assert container.sh("id -u; id -g; touch /tmp/file /run/file").split() == ["65534", "65534"]
    assert "Read-only file system" in container.try_sh("touch /file", "-uroot").err
    assert container.sh("grep NoNewPrivs /proc/1/status").split() == ["NoNewPrivs:", "1"]
    for user, arguments in (("alice", [named]), ("7", ["-u7", "busybox"])):
        assert docker.create(*arguments).inspect()["Config"]["User"] == user
    for limit, arguments in (
        ("profile", ("create", "--privileged", "busybox")),
        ("profile", ("exec", "--privileged", container.id, "true")),
        ("profile", ("create", "--security-opt=no-new-privileges=false", "busybox")),
        ("socket-relay", ("create", f"-v{ENGINE_SOCKET}:/socket", "busybox")),
    ):
        assert refusal(docker, *arguments) == limit
    built = build(docker, "FROM busybox\nRUN touch /made-by-root")
    assert built.code == 0, built


@pytest.mark.parametrize(
    ("text", "complaints"),
    [
        ('profil = "hardened"', ["line 1", "mean profile?"]),
        ('[resources]\nmax-memroy = "1g"', ["line 2", "mean max-memory?"]),
        ('[resources.images."a"]\nmax-cpu = 1', ["line 2", "mean max-cpus?"]),
        ("[admision]", ["mean admission?"]),
        ('profile = "soft"', ["soft", "hardened"]),
        ('[labels]\nttl = "soon"', ["line 2", "soon"]),
        ('[labels]\negress = ["a b"]', ["egress", "a b"]),
        ('[resources]\nmax-memory = "lots"', ["line 2", "lots"]),
        ('[resources]\ndefault-memory = "2g"\nmax-memory = "1g"', ["default-memory"]),
        ("[admission]\nconcurrent-boots = 0", ["line 2"]),
        ('allowed-binds = ["relative"]', ["relative"]),
    ],
)
def test_bad_setting_stops_the_daemon(scratch, text, complaints):
    (scratch / "config.toml").write_text(text)
    result = bulkhead("serve", "--config", str(scratch / "config.toml"))
    assert result.code != 0
    assert [part for part in complaints if part not in result.err] == [], result.err
