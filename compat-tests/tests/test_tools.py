"""The tools around Docker, unchanged, each at its users' job."""

import getpass
import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.request import Request, urlopen

import pytest

from harness import debian, images, mounts, network, settings
from harness.buildx import Project
from harness.client import Docker, execute
from harness.compose import with_plugins
from harness.mounts import ENGINE_SOCKET
from harness.programs import prepared
from harness.waiting import read_until, until

pytestmark = pytest.mark.tools
SOURCES = Path(__file__).parent.parent / "clients"
WEB_SERVER = "mkdir /www; echo $0 >/www/index.html; exec httpd -f -p 8080 -h /www"


def run(docker, *command, **variables):
    """Runs a tool that must succeed, with a CLI that has its plugins, and returns its output."""
    environment = with_plugins(docker.environment) | variables
    result = execute([str(word) for word in command], environment, timeout_factor=8)
    assert result.code == 0, f"{result.out}\n{result.err}"
    return result.out


def workstation(*layers, **config):
    packages = debian.layers(settings.CACHE / "workstation-layers")
    return images.Image([*packages, images.busybox_layer(), *layers], config)


@pytest.fixture(scope="module")
def workstation_image(registry):
    """An image with bash and git, and the user alice."""
    return registry.publish(workstation(Cmd=["bash"]))


def git(place, *arguments):
    command = ["git", "-c", "safe.directory=*", "-c", "user.name=a", "-c", "user.email=a@a.test"]
    user = {**settings.as_user(), "cwd": place, "env": {"PATH": os.environ["PATH"]}}
    return subprocess.check_output([*command, *arguments], text=True, **user).strip()


def checkout(files):
    """Makes a Git repository of the files. A dictionary is written as JSON, which is YAML too."""
    texts = {name: json.dumps(one) if isinstance(one, dict) else one for name, one in files.items()}
    place = mounts.tree(texts)
    for arguments in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(place, *arguments)
    return place


def test_act_runs_a_workflow(docker, hub, workstation_image):
    port = network.free_port()
    service = hub(images.busybox(Cmd=["sh", "-c", WEB_SERVER, "served"]))
    steps = [
        {"uses": "actions/checkout@v4"},
        {"id": "first", "run": "echo word=$(cat word) >>$GITHUB_OUTPUT; echo made >made"},
        {"run": f"until wget -O got http://localhost:{port}/; do sleep 1; done; cat got"},
        {"uses": "./action", "with": {"word": "${{ steps.first.outputs.word }}"}},
        {"uses": "docker://busybox", "with": {"args": "cp from-action from-image"}},
        {"run": "echo result: $(cat got from-image)"},
    ]
    services = {"web": {"image": service, "ports": [f"{port}:8080"]}}
    job = {"runs-on": "ubuntu-latest", "services": services, "steps": steps}
    runs = {"using": "docker", "image": "Dockerfile", "args": ["${{ inputs.word }}"]}
    entrypoint = json.dumps(["sh", "-c", "echo $0 $(cat made) >from-action"])
    place = checkout(
        {
            "word": "checked-out",
            ".github/workflows/ci.yml": {"on": "push", "jobs": {"test": job}},
            "action/action.yml": {"name": "own", "inputs": {"word": {}}, "runs": runs},
            "action/Dockerfile": f"FROM busybox\nENTRYPOINT {entrypoint}",
        }
    )
    options = (f"--directory={place}", f"--platform=ubuntu-latest={workstation_image}")
    # act would look for the host's address by its route out.
    options += (
        f"--cache-server-addr={network.OUTSIDE}",
        f"--artifact-server-addr={network.OUTSIDE}",
    )
    output = run(docker, prepared("act"), *options, ACT_DISABLE_VERSION_CHECK="1")
    assert "| result: served checked-out made" in output


def dev_container_files(kind, image):
    config = {"remoteUser": "alice", "postCreateCommand": "id -un >created-by"}
    if kind == "image":
        return {".devcontainer/devcontainer.json": {**config, "image": image}}
    if kind == "Dockerfile":
        return {
            ".devcontainer/devcontainer.json": {**config, "build": {"dockerfile": "Dockerfile"}},
            ".devcontainer/Dockerfile": f"FROM {image}\nRUN echo {kind} >/origin",
        }
    if kind == "feature":
        features = {"./own": {"word": kind}}
        options = {"word": {"type": "string", "default": ""}}
        return {
            ".devcontainer/devcontainer.json": {**config, "image": image, "features": features},
            ".devcontainer/own/devcontainer-feature.json": {
                "id": "own",
                "version": "1.0.0",
                "options": options,
            },
            ".devcontainer/own/install.sh": "#!/bin/sh\necho $WORD >/origin\n",
        }
    app = {
        "image": image,
        "command": "sleep 9999",
        "volumes": ["..:/work"],
        "network_mode": "service:db",
    }
    database = {"image": "busybox", "command": ["sh", "-c", WEB_SERVER.replace("$0", kind)]}
    config |= {"dockerComposeFile": "compose.yaml", "service": "app", "workspaceFolder": "/work"}
    return {
        ".devcontainer/devcontainer.json": config,
        ".devcontainer/compose.yaml": {"services": {"app": app, "db": database}},
    }


@pytest.mark.parametrize(
    ("kind", "origin"),
    [
        ("image", "echo image"),
        ("Dockerfile", "cat /origin"),
        ("feature", "cat /origin"),
        ("compose", "wget -qO- localhost:8080"),
    ],
)
def test_dev_container_user_edits_and_commits(docker, workstation_image, kind, origin):
    place, temporary = (
        checkout(dev_container_files(kind, workstation_image)),
        settings.user_directory(),
    )
    if mounts.OWNER[0] == 0:
        # The CLI gives the container's user the host user's id, unless that is root.
        subprocess.run(["chown", "-R", "1000:1000", place], check=True)
    # With a fresh copy of this file, the CLI does not go to fetch it.
    user = "nobody" if settings.UNPRIVILEGED else getpass.getuser()
    manifest = temporary / f"devcontainercli-{user}/control-manifest.json"
    manifest.parent.mkdir()
    manifest.write_text('{"disallowedFeatures": [], "featureAdvisories": []}')
    mounts.chown_to_engine_user(temporary)
    program = prepared("node-tools") / "node_modules/@devcontainers/cli/devcontainer.js"

    def devcontainer(verb, *arguments):
        command = ("node", program, verb, f"--workspace-folder={place}", *arguments)
        return run(docker, *command, TMPDIR=str(temporary))

    started = json.loads(devcontainer("up").splitlines()[-1])
    try:
        commit = "git add . && git -c user.name=alice -c user.email=a@a.test commit -qm Edit"
        devcontainer("exec", "bash", "-c", f"{origin} >origin && {commit}")
        assert git(place, "show", "HEAD:origin", "HEAD:created-by").split() == [kind, "alice"]
        assert git(place, "status", "--porcelain") == ""
    finally:
        project = f"--filter=label=com.docker.compose.project={started.get('composeProjectName')}"
        docker(
            "rm",
            "-f",
            *{started["containerId"], *docker("ps", "-q", "--no-trunc", project).split()},
        )


def test_testcontainers_for_node(docker, registry):
    serve = 'echo "$0" >/reap; echo Started!; exec nc -ll -p 8080 -e sh /reap'
    packages = debian.layers(settings.CACHE / "tools-layers")
    command = ["sh", "-c", serve, (SOURCES / "reaper.sh").read_text()]
    reaper = registry.publish(images.Image([*packages, images.busybox_layer()], {"Cmd": command}))
    place = mounts.tree(
        {
            "Dockerfile": 'FROM busybox\nRUN mkdir /www\nCMD ["httpd", "-fp8080", "-h/www"]',
            "main.js": (SOURCES / "node-tools/testcontainers.js").read_text(),
        }
    )
    variables = {"RYUK_CONTAINER_IMAGE": reaper, "TMPDIR": str(settings.user_directory())}
    # Where the suite itself runs in a container, the library would dial the bridge's gateway.
    variables["TESTCONTAINERS_HOST_OVERRIDE"] = "127.0.0.1"
    variables["NODE_PATH"] = f"{prepared('node-tools')}/node_modules"
    try:
        output = run(docker, "node", place / "main.js", place, **variables)
    finally:
        docker.attempt(
            "rm", "-f", *docker("ps", "-aq", "--filter=label=org.testcontainers").split()
        )
    assert output.splitlines() == ["host: copied", "peer: copied 0"]


def test_skopeo_copies_images_in_and_out(docker, registry):
    image, name = (
        images.busybox(images.layer(images.file(settings.unique()))),
        f"{settings.unique()}:copy",
    )
    source, target = registry.publish(image), f"{registry.address}/{settings.unique()}"
    copy = (
        prepared("skopeo"),
        "--insecure-policy",
        "copy",
        "--src-tls-verify=false",
        "--dest-tls-verify=false",
    )
    copy += (f"--src-daemon-host={docker.host}", f"--dest-daemon-host={docker.host}")
    environment = {"XDG_RUNTIME_DIR": str(settings.user_directory())}
    run(docker, *copy, f"docker://{source}", f"docker-daemon:{name}", **environment)
    assert docker("inspect", "--format={{.Id}}", name) == image.id
    run(docker, *copy, f"docker-daemon:{name}", f"docker://{target}", **environment)
    docker("rmi", name)
    docker("pull", target)
    assert docker("run", "--rm", target, "echo", "whole") == "whole"
    assert docker("inspect", "--format={{.Id}}", target) == image.id


def test_dive_finds_the_waste_in_an_image(project, scratch):
    built = project.build("FROM busybox\nRUN head -c 1000000 /dev/zero >/waste\nRUN rm /waste")
    run(project.docker, prepared("dive"), f"--json={scratch}/report", built.tag)
    report = json.loads((scratch / "report").read_text())
    assert len(report["layer"]) == 3
    assert (report["image"]["fileReference"][0]["file"], report["image"]["inefficientBytes"]) == (
        "/waste",
        10**6,
    )


def test_traefik_routes_to_labelled_containers_as_they_come_and_go(docker, registry, new_network):
    program = images.file("bin/traefik", prepared("traefik").read_bytes(), mode=0o755)
    image = registry.publish(workstation(images.layer(program), Entrypoint=["traefik"]))
    docker("pull", image, timeout_factor=8)
    net, socket = f"--network={new_network()}", f"-v{mounts.socket_path(docker)}:{ENGINE_SOCKET}:ro"
    flags = ("--providers.docker", "--entrypoints.web.address=:80")
    flags += ("--global.checknewversion=false", "--global.sendanonymoususage=false")

    def serve(name):
        rule = f"--label=traefik.http.routers.{name}.rule=Host(`{name}.test`)"
        return docker.start(net, rule, "--expose=8080", "busybox", "sh", "-c", WEB_SERVER, name)

    # Traefik lists the containers and only then asks for events, so none may start in between.
    first = serve("first")
    port = network.published(docker.start(net, socket, "-p80", image, *flags), "80/tcp")

    def answer(name):
        request = Request(f"http://127.0.0.1:{port}/", headers={"Host": f"{name}.test"})
        try:
            with urlopen(request, timeout=settings.TIMEOUT) as response:
                return response.read().decode().strip()
        except (URLError, ConnectionError) as error:
            return getattr(error, "code", None)

    until(lambda: answer("first") == "first", "the first route")
    serve("second")
    until(lambda: answer("second") == "second", "the second route")
    docker("rm", "-f", first.id)
    until(lambda: answer("first") == 404, "the route to go")
    assert answer("second") == "second"


def save_by_rename(path, text):
    """Saves a file as editors do."""
    path.with_suffix(".tmp").write_text(text)
    path.with_suffix(".tmp").rename(path)


def test_compose_watch_syncs_restarts_and_rebuilds(compose):
    watch = [
        {"path": "./src", "action": "sync", "target": "/app/src"},
        {"path": "./conf", "action": "sync+restart", "target": "/app/conf"},
        {"path": "./deps", "action": "rebuild"},
    ]
    project = compose(services={"app": {"build": ".", "init": True, "develop": {"watch": watch}}})
    top = project.directory
    for name in ("src/kept", "src/folder/gone", "conf/setting", "deps/list", "deps/gone"):
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).write_text("old")
    (top / "Dockerfile").write_text(
        "FROM busybox\nCOPY . /app\nRUN cat /app/deps/* >/built\n"
        "CMD cp /app/conf/setting /read; exec sleep 999"
    )

    def await_output(script, wanted):
        until(
            lambda: project.attempt("exec", "app", "sh", "-c", script).out == wanted,
            f"{script} to give {wanted}",
        )

    project("up", "--build", "--detach")
    first = project.container("app")
    with project.watching():
        save_by_rename(top / "src/kept", "new")
        await_output("cat /app/src/kept", "new")
        (top / "src/folder/gone").unlink()
        (top / "src/folder").rmdir()
        await_output("ls /app/src", "kept")
        save_by_rename(top / "conf/setting", "new")
        await_output("cat /read", "new")
        assert project.container("app") == first
        save_by_rename(top / "deps/list", "new")
        await_output("cat /built", "oldnew")
        (top / "deps/gone").unlink()
        await_output("cat /built", "new")
    assert not first.exists()


@contextmanager
def ssh_server(docker):
    """Yields a CLI that reaches the engine through a real sshd, as the suite's own user."""
    home, port = settings.user_directory(), network.free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qN", "", "-ted25519", "-f", home / key], check=True)
    options = [f"HostKey={home}/host", f"AuthorizedKeysFile={home}/user.pub", "StrictModes=no"]
    options += [f"ListenAddress=127.0.0.1:{port}", "PidFile=none", "UsePAM=no"]
    options += [f"SetEnv=DOCKER_HOST={docker.host} PATH={os.environ['PATH']}"]
    (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    # ssh finds its settings by the user's entry in /etc/passwd, and not by HOME.
    own = f"-F/dev/null -i{home}/user -oUserKnownHostsFile={home}/known"
    (home / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh {own} "$@"\n')
    (home / "ssh").chmod(0o755)
    os.chown(home / "user", *mounts.OWNER)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    command = ["/usr/sbin/sshd", "-De", "-f/dev/null", *(f"-o{option}" for option in options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            read_until(server.stderr.fileno(), b"Server listening")
            remote = Docker(docker.host)
            remote.label = docker.label
            remote.environment["DOCKER_HOST"] = f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
            remote.environment["PATH"] = f"{home}:{os.environ['PATH']}"
            yield remote
        finally:
            server.kill()


def test_docker_host_over_ssh(docker):
    with ssh_server(docker) as remote:
        assert remote("run", "--rm", "-i", "busybox", "wc", "-c", stdin=bytes(10**6)) == "1000000"
        assert remote.idle().sh("echo inside") == "inside"
        project = Project(remote)
        project.write({"file": "sent"})
        built = project.build("FROM busybox\nCOPY file /\nRUN cp /file /made")
        assert project.run(built, "cat", "/made") == "sent"
