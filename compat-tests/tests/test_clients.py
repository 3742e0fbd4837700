"""Whole workflows through compose, Testcontainers, dockerode and bollard, and a CI runner's job.

They share a module so that one worker pulls the image of the tools.
"""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import debian, images, mounts, network, settings
from harness.client import Container
from harness.mounts import ENGINE_SOCKET, mounts_of
from harness.waiting import until

SOURCES = Path(__file__).parent.parent / "clients"
PREPARED = settings.CACHE / "clients"
REDIS = ["redis-server", "--protected-mode", "no"]
# A short form of the official image's entrypoint.
POSTGRES = """set -e
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
if [ ! -s "$PGDATA/PG_VERSION" ]; then
  initdb --no-locale --no-sync --auth=trust "$PGDATA"
  echo 'host all all all trust' >>"$PGDATA/pg_hba.conf"
fi
exec postgres -c 'listen_addresses=*' -c unix_socket_directories=/tmp -c jit=off
"""
# Replaces Debian's psql and pg_isready, which are Perl scripts that choose among versions.
CLIENT = '#!/bin/sh\nexec /usr/lib/postgresql/*/bin/"${0##*/}" "$@"\n'
MAKEFILE = """
build/greet: greet.in
\tmkdir -p build
\tsed "s/@VERSION@/$$(git describe --tags)/" $< >$@
\tchmod +x $@
"""


def publish_tools(registry, *layers, **config):
    """Publishes an image of the Debian tools and busybox, with more layers and this config."""
    packages = debian.layers(settings.CACHE / "tools-layers")
    return registry.publish(images.Image([*packages, images.busybox_layer(), *layers], config))


@pytest.fixture(scope="module")
def tools_image(module_docker, registry):
    """PostgreSQL, Redis, git, make, curl and jq, pulled with a timeout that suits their size."""
    name = publish_tools(registry)
    module_docker("pull", name, timeout_factor=8)
    return name


@pytest.fixture(scope="module")
def postgres_image(registry, tools_image):
    own = images.layer(
        images.directory("data", 0o700, uid=1000, gid=1000),
        images.file("start", POSTGRES),
        *(images.file(f"usr/bin/{name}", CLIENT, mode=0o755) for name in ("psql", "pg_isready")),
    )
    config = {"User": "alice", "Volumes": {"/data": {}}, "StopSignal": "SIGINT"}
    environment = ["PGDATA=/data", "PGDATABASE=postgres", "TZ=UTC"]
    return publish_tools(registry, own, Cmd=["sh", "/start"], Env=environment, **config)


@pytest.mark.slow
def test_compose_keeps_postgres_data_across_down_and_up(compose, postgres_image):
    # pg_isready is slow under emulation, so it is not run until initdb has finished.
    check = "test -S /tmp/.s.PGSQL.5432 && pg_isready -h127.0.0.1"
    health = {"test": check, "interval": "5s", "retries": 200}
    visit = "create table if not exists visits (); insert into visits default values"
    count = "select 'visits: ' || count(*) from visits"
    app = f'psql -qAt -c "{visit}" -c "{count}" && exec sleep 86400'
    project = compose(
        services={
            "db": {"image": postgres_image, "volumes": ["data:/data"], "healthcheck": health},
            "app": {
                "image": postgres_image,
                "command": ["sh", "-c", app],
                "init": True,
                "environment": {"PGHOST": "db"},
                "depends_on": {"db": {"condition": "service_healthy"}},
                "volumes": ["./queries:/queries:ro"],
                "secrets": ["token"],
                "configs": ["motto"],
            },
        },
        volumes={"data": {}},
        secrets={"token": {"file": "./token"}},
        configs={"motto": {"content": "inline"}},
    )
    (project.directory / "token").write_text("from a file, ")
    (project.directory / "queries").mkdir()
    (project.directory / "queries/add.sql").write_text("insert into visits default values")

    project("up", "--wait")
    database = project.container("db")
    assert database.state["Health"]["Status"] == "healthy"
    assert database.sh("stat -c '%U %a' /data /data/PG_VERSION") == "alice 700\nalice 600"
    until(lambda: "visits: 1" in project("logs", "app"), "the app's first visit")
    assert "ready to accept connections" in project("logs", "db")
    assert (
        project("exec", "-T", "app", "cat", "/run/secrets/token", "/motto") == "from a file, inline"
    )
    assert project("run", "--rm", "-T", "app", "psql", "-f", "/queries/add.sql") == "INSERT 0 1"
    assert project("exec", "-T", "db", "psql", "-h/tmp", "-At", stdin=count.encode()) == "visits: 2"
    assert project.attempt("exec", "-T", "db", "sh", "-c", "exit 9").code == 9

    volume = f"/volumes/{mounts_of(database)['/data']['Name']}"
    project("down")
    assert not database.exists()
    project("up", "--wait")
    until(lambda: "visits: 3" in project("logs", "app"), "the app to find the earlier visits")
    assert "database system was shut down" in project("logs", "db")
    project("down", "--volumes")
    assert project.docker.api.get(volume).status == 404


def test_compose_hands_anonymous_volumes_to_a_recreated_container(compose, hub):
    script = "echo $$WORD >>/state/words; cat /state/words"
    image = hub(images.busybox(Volumes={"/state": {}}))
    service = {"image": image, "command": ["sh", "-c", script], "environment": ["WORD"]}
    project = compose(services={"app": service})
    for word in ("first", "second"):
        project.environment["WORD"] = word
        project("up", "--detach")
        container = project.container("app")
        assert container.wait() == 0
    assert container.logs().split() == ["first", "second"]


@pytest.mark.slow
def test_testcontainers_starts_redis_and_the_reaper_removes_it(docker, registry, tools_image):
    serve = 'echo "$0" >/reap; echo Started!; exec nc -ll -p 8080 -e sh /reap'
    script = (SOURCES / "reaper.sh").read_text()
    environment = {
        **docker.environment,
        "RYUK_CONTAINER_IMAGE": publish_tools(registry, Cmd=["sh", "-c", serve, script]),
        # Where the suite itself runs in a container, the library would dial the bridge's gateway.
        "TESTCONTAINERS_CONNECTION_MODE": "docker_host",
        "TC_MAX_TRIES": str(round(120 * settings.TIMEOUT_FACTOR)),
    }
    bystander = docker.create("--label=org.testcontainers.session-id=another", "busybox")
    command = [
        sys.executable,
        "-u",
        SOURCES / "redis_container.py",
        publish_tools(registry, Cmd=REDIS),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as session:
        try:
            redis = Container(docker, session.stdout.readline().strip())
            assert session.stdout.readline() == "red red\n"
            identity = redis.inspect()["Config"]["Labels"]["org.testcontainers.session-id"]
        finally:
            # A session that dies removes nothing itself.
            session.kill()

    reaper = Container(docker, f"testcontainers-ryuk-{identity}")
    try:
        assert mounts_of(reaper)[ENGINE_SOCKET]["Source"] == mounts.socket_path(docker)
        # The library does not wait for its reaper to listen, so its own filter may have been lost.
        address = ("127.0.0.1", network.published(reaper, "8080/tcp"))
        with socket.create_connection(address, settings.TIMEOUT) as connection:
            connection.sendall(f"label=org.testcontainers.session-id={identity}\r\n".encode())
            assert connection.recv(16) == b"ACK\n"
        until(lambda: not redis.exists(), "the reaper to remove Redis")
        assert bystander.exists()
    finally:
        docker("rm", "--force", reaper.id, redis.id)


@pytest.mark.slow
def test_ci_job_builds_a_checkout_in_steps(docker, new_network, tools_image):
    """Makes the calls that GitHub's runner makes for a job with a container and a service."""
    sources = {"origin/Makefile": MAKEFILE, "origin/greet.in": "#!/bin/sh\necho hello @VERSION@\n"}
    top = mounts.tree({**sources, "work/temp/home/": "", "work/project/": ""})
    work = top / "work"

    def git(*arguments, place):
        identity = ("-c", "user.name=ci", "-c", "user.email=ci@example.org")
        user = {**settings.as_user(), "cwd": place, "env": docker.environment}
        return subprocess.check_output(["git", *identity, *arguments], text=True, **user).strip()

    for arguments in (
        ["init", "-qb", "main"],
        ["add", "."],
        ["commit", "-qm", "Start"],
        ["tag", "v1"],
    ):
        git(*arguments, place=top / "origin")

    net = f"--network={new_network()}"
    health = ("--health-cmd=redis-cli ping", "--health-interval=1s", "--health-retries=100")
    service = docker.start(net, "--network-alias=cache", *health, tools_image, *REDIS)
    job = docker.start(
        *(net, "-w/__w/project", "-eHOME=/github/home", "--entrypoint=tail"),
        *(f"-v{work}:/__w", f"-v{work}/temp:/__w/temp", f"-v{work}/temp/home:/github/home"),
        *(f"-v{top}/origin:/origin:ro", f"-v{mounts.socket_path(docker)}:{ENGINE_SOCKET}"),
        *(tools_image, "-f", "/dev/null"),
    )
    service.await_health("healthy")

    def step(script, **inputs):
        """Passes the script in a file, and returns the outputs that it appended to another."""
        (work / "temp/step.sh").write_text(script)
        (work / "temp/output").write_text("")
        mounts.chown_to_engine_user(work / "temp")
        variables = {"GITHUB_OUTPUT": "/__w/temp/output", **inputs}
        options = [f"-e{name}={value}" for name, value in variables.items()]
        docker("exec", "-i", *options, job.id, "sh", "-e", "/__w/temp/step.sh")
        return dict(line.split("=", 1) for line in (work / "temp/output").read_text().splitlines())

    checkout = step("git clone -q /origin .; echo head=$(git rev-parse HEAD) >>$GITHUB_OUTPUT")
    assert checkout["head"] == git("rev-parse", "HEAD", place=top / "origin")
    assert git("status", "--porcelain", place=work / "project") == ""

    build = "make; make --question; echo said=$(build/greet) >>$GITHUB_OUTPUT"
    assert step(build) == {"said": "hello v1"}
    (work / "project/greet.in").write_text("#!/bin/sh\necho goodbye @VERSION@\n")
    built = step(build)
    assert built == {"said": "goodbye v1"}
    assert subprocess.check_output(work / "project/build/greet") == b"goodbye v1\n"

    step("git config --global user.name ci; git config --global user.email ci@example.org")
    assert "ci@example.org" in (work / "temp/home/.gitconfig").read_text()
    step('git commit -qam "$MESSAGE"; git gc -q', MESSAGE="Say goodbye")
    git("fsck", place=work / "project")
    assert git("log", "-1", "--format=%s", place=work / "project") == "Say goodbye"

    engine = f"curl -s --unix-socket {ENGINE_SOCKET} http://localhost"
    last = f"""redis-cli -h cache set said "$SAID"
        echo state=$({engine}{service.route}/json | jq -r .State.Status) >>$GITHUB_OUTPUT"""
    assert step(last, SAID=built["said"]) == {"state": "running"}
    assert service.sh("redis-cli get said") == "goodbye v1"

    docker("rm", "--force", job.id, service.id)
    subprocess.run(["rm", "-r", work], check=True, **settings.as_user())


def report(command, docker, image):
    """Runs a program of clients/, checks the steps that all of them have, and returns the rest."""
    environment = {**docker.environment, "NODE_PATH": f"{PREPARED}/dockerode/node_modules"}
    timeout = settings.TIMEOUT * 3
    output = subprocess.check_output([*command, image], env=environment, text=True, timeout=timeout)
    steps = dict(line.split(": ", 1) for line in output.splitlines())
    assert steps.pop("pull") == f"Status: Downloaded newer image for {image}"
    assert steps.pop("exec") == r'"depyt\n" "warned\n" 5'
    assert steps.pop("attach") == r'"started\nTYPED\n" "ended\n"'
    assert steps.pop("wait") == "3"
    return steps


@pytest.fixture
def unpulled(registry):
    """The name of a new image that the engine does not have yet."""
    return registry.publish(images.busybox(Labels={settings.unique(): ""})) + ":latest"


def test_dockerode_pulls_runs_attaches_and_execs(docker, unpulled):
    assert report(["node", SOURCES / "dockerode/main.js"], docker, unpulled) == {
        "run": r'"ran\r\n" 7'
    }


def test_bollard_pulls_runs_attaches_and_execs(docker, unpulled):
    assert report([PREPARED / "bollard"], docker, unpulled) == {}
