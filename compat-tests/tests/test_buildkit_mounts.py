"""`RUN --mount` of each type."""

import subprocess

import pytest

from harness import building, settings
from harness.buildx import Project
from harness.trees import files_holding
from harness.waiting import read_until

# Asks the SSH agent for its keys, and prints how many it has.
COUNT_KEYS = """\
import os, socket
agent = socket.socket(socket.AF_UNIX)
agent.connect(os.environ["SSH_AUTH_SOCK"])
agent.sendall(b"\\0\\0\\0\\1\\x0b")
print("keys:", agent.recv(9, socket.MSG_WAITALL)[-1])
"""


def added_paths(project, built, base="busybox"):
    return set(building.files(project.docker, built.tag)) - set(
        building.files(project.docker, base)
    )


@pytest.mark.smoke
def test_cache_is_kept_by_its_id_even_from_a_failed_step_and_is_in_no_layer(project):
    mount = "--mount=type=cache,id=UNIQUE,uid=5,gid=6,mode=0750,target="
    project.failure(f"FROM busybox\nUSER 5\nRUN {mount}/first echo kept >/first/a && false")
    built = project.build(
        f"FROM busybox\nRUN {mount}/deep/second {mount}/twin,ro "
        "cd /deep/second && echo $(ls -A) $(cat /twin/a) $(stat -c %u:%g:%a .) >/said"
    )
    assert project.run(built, "cat", "/said") == "a kept 5:6:750"
    assert added_paths(project, built) - {"deep"} == {"said"}


@pytest.mark.slow
def test_cache_is_kept_when_another_mount_of_its_step_fails(project):
    cache = "--mount=type=cache,target=/UNIQUE"
    start = f"FROM busybox AS a\nRUN {cache} echo >>/UNIQUE/lines && ln -s loop /loop\n"
    project.failure(f"{start}RUN {cache} --mount=type=tmpfs,target=/loop/tmp true")
    count = f"RUN {cache} wc -l </UNIQUE/lines >/count\nFROM scratch\nCOPY --from=a /count /"
    assert project.files(start + count) == {"count": "1\n"}


@pytest.mark.slow
def test_no_cache_empties_a_cache_mount(project):
    dockerfile = "FROM busybox AS a\nRUN --mount=type=cache,target=/UNIQUE echo >>/UNIQUE/lines\n"
    dockerfile += "RUN --mount=type=cache,target=/UNIQUE wc -l </UNIQUE/lines >/count\n"
    dockerfile += "FROM scratch\nCOPY --from=a /count /"
    assert project.files(dockerfile) == {"count": "1\n"}
    assert project.files(dockerfile.replace("echo", "echo a")) == {"count": "2\n"}
    assert project.files(dockerfile, "--no-cache") == {"count": "1\n"}


@pytest.mark.slow
@pytest.mark.parametrize("sharing", ["shared", "locked", "private"])
def test_stages_side_by_side_can_have_one_cache(project, sharing):
    mount = f"--mount=type=cache,target=/UNIQUE,sharing={sharing}"
    stages = "".join(f"FROM busybox AS {n}\nRUN {mount} touch /UNIQUE/{n} /{n}\n" for n in "ab")
    last = f"FROM a AS both\nCOPY --from=b /b /\nRUN {mount} ls /UNIQUE >/list\n"
    listed = project.files(f"{stages}{last}FROM scratch\nCOPY --from=both /list /")["list"].split()
    # A private cache that is in use is not waited for, so each stage may have had its own.
    assert listed == ["a", "b"] or (sharing == "private" and len(listed) == 1)


@pytest.mark.slow
def test_bind_has_files_of_the_context_or_a_stage_and_decides_the_cache(project):
    project.write({"src/a": "UNIQUE", "one": "1", "other": ""})
    dockerfile = """\
FROM busybox AS tools
RUN mkdir /tools && echo tool >/tools/b && chown 5 /tools/b
FROM busybox
WORKDIR /work
RUN --mount=source=src,target=src --mount=type=bind,source=one,target=/one,rw \
    --mount=from=tools,source=/tools,target=/tools --mount=type=tmpfs,target=/memory,size=1m \
  ! touch src/new && echo 2 >>/one && size=$(df -k /memory | awk 'NR==2 {print $2}') \
  && echo $(cat src/a) $(cat /one) $(stat -c %u /tools/b) $size >said
"""
    built = project.build(dockerfile)
    assert project.run(built, "cat", "said") == f"{project.directory.name} 12 5 1024"
    assert added_paths(project, built) == {"work", "work/said"}
    assert (project.directory / "one").read_text() == "1"
    project.write({"other": "changed"})
    assert project.build(None).is_cached("RUN --mount")
    project.write({"src/b": ""})
    assert not project.build(None).is_cached("RUN --mount")


def test_program_in_a_mount_runs_on_an_empty_stage(project):
    step = 'RUN --mount=from=busybox,source=/bin,target=/bin ["/bin/touch", "/UNIQUE"]'
    assert project.files(f"FROM scratch\n{step}") == {project.directory.name: ""}


def test_secret_is_a_file_for_one_step_and_no_part_of_its_cache_key(project, scratch):
    dockerfile = """\
FROM busybox
RUN --mount=type=secret,id=a --mount=type=secret,id=a,target=/b,uid=5,mode=0440 \
  --mount=type=secret,id=absent \
  echo UNIQUE $(ls /run/secrets) $(rev /run/secrets/a) $(stat -c %u:%a /run/secrets/a /b) >/said
"""
    (scratch / "a").write_text("one\n")
    built = project.build(dockerfile, f"--secret=id=a,src={scratch}/a")
    assert project.run(built, "cat", "/said").split()[1:] == ["a", "eno", "0:400", "5:440"]
    assert added_paths(project, built) - {"run"} == {"said"}
    (scratch / "a").write_text("two\n")
    assert project.build(None, f"--secret=id=a,src={scratch}/a").is_cached("RUN")


@pytest.mark.slow
@pytest.mark.ours
def test_secret_is_in_no_file_of_the_host_even_while_its_step_runs(new_daemon):
    daemon = new_daemon()
    project = Project(daemon.docker)
    secret = project.docker.environment["TOKEN"] = settings.unique("secret")
    mounts = "--mount=type=secret,id=a --mount=type=secret,id=a,env=VALUE"
    script = 'test "$VALUE" = "$(cat /run/secrets/a)" && sync && echo length-${#VALUE} && sleep 999'
    project.write({"Dockerfile": f"FROM busybox\nRUN {mounts} {script}"})
    arguments = ("build", "--secret=id=a,env=TOKEN", str(project.directory))
    with project.docker.spawn(*arguments) as process:
        read_until(process.stderr.fileno(), f"length-{len(secret)}".encode(), 3)
        step = daemon.docker("ps", "--quiet")
        assert secret not in daemon.docker("inspect", step)
        assert files_holding(daemon.home, secret.encode()) == []


def test_step_reaches_the_clients_ssh_agent(project, scratch, watchers_image):
    key = subprocess.check_output(["openssl", "genpkey", "-algorithm", "ed25519"])
    (scratch / "key").write_bytes(key)
    project.write({"count.py": COUNT_KEYS})
    mounts = "--mount=type=ssh,required --mount=type=ssh,id=absent --mount=target=/src"
    dockerfile = f"FROM {watchers_image}\nRUN {mounts} python3 /src/count.py # UNIQUE"
    assert "unset ssh forward key default" in project.failure(dockerfile)
    assert "keys: 1" in project.build(dockerfile, f"--ssh=default={scratch}/key").progress
