"""`docker build` with buildx: progress, errors, stages, the cache, options and outputs."""

import json
import re
import signal
import socket
import threading
from contextlib import closing

import pytest

from harness import building, images, network, settings
from harness.proxy import PASSWORD, USERNAME, basic_auth
from harness.waiting import read_until, until

APP = """\
# syntax=docker/dockerfile:1
FROM busybox AS unused
RUN false
FROM busybox AS maker
COPY a /a
RUN echo UNIQUE && cat /a /a >/twice
FROM busybox
COPY --from=maker /twice /
CMD ["cat", "/twice"]
"""
# Docker would fetch the frontend that the first line names.
PLAIN_APP = APP.partition("\n")[2]


@pytest.mark.slow
def test_build_shows_its_steps_skips_unneeded_stages_and_is_cached_by_content(project):
    project.write({"a": "one"})
    first = project.build(PLAIN_APP)
    assert project.run(first) == "oneone"
    assert "[maker 2/3] COPY a /a" in first.progress
    assert any(line.endswith(project.directory.name) for line in first.lines_of("RUN echo")[1:])
    assert ("unused" in first.progress, first.is_cached("RUN echo")) == (False, False)

    project.write({"a": "one"})
    second = project.build(None)
    assert [second.is_cached(step) for step in ("COPY a", "RUN echo", "COPY --from")] == [True] * 3
    assert project.inspect(second)["Id"] == project.inspect(first)["Id"]

    project.write({"a": "two"})
    assert project.run(project.build(None)) == "twotwo"


@pytest.mark.ours
def test_dockers_frontend_is_built_in_and_another_is_refused_by_name(project):
    project.write({"a": ""})
    project.build(
        "\ufeff" + APP.replace("\n", "\r\n"), "--build-arg=BUILDKIT_SYNTAX=docker/dockerfile"
    )
    assert "frontend example.test/x:1" in project.failure("#syntax=example.test/x:1\nFROM busybox")


def test_failure_has_the_command_its_output_and_its_lines(project):
    output = project.failure("FROM busybox\nRUN echo UNIQUE >&2 \\\n && exit 7\nRUN true\n")
    assert '&& exit 7" did not complete successfully: exit code: 7' in output
    assert re.findall(r"(\d) \| >>>", output) == ["2", "3"]
    assert re.search(rf"^[\d.]+ {project.directory.name}$", output, re.MULTILINE)


@pytest.mark.parametrize(
    ("dockerfile", "cause", "line"),
    [
        ("FROM busybox\nFETCH a", "unknown instruction: FETCH", 2),
        ("FROM busybox\n\nCOPY absent /", '"/absent": not found', 3),
        ("FROM busybox\nRUN --mount=type=secret,id=a,required true", "secret a: not found", None),
        ("FROM busybox AS a\nCOPY --from=b /x /\nFROM a AS b", "defined before", None),
    ],
)
def test_mistake_is_named(project, dockerfile, cause, line):
    output = project.failure(dockerfile)
    assert cause in output
    assert line is None or f"Dockerfile:{line}" in output


def test_independent_stages_run_side_by_side(project):
    with closing(socket.create_server((network.OUTSIDE, 0))) as server:
        server.settimeout(settings.TIMEOUT * 3)

        def answer_once_both_are_there():
            for connection in [server.accept()[0], server.accept()[0]]:
                connection.close()

        threading.Thread(target=answer_once_both_are_there, daemon=True).start()
        wait = f"nc {network.OUTSIDE} {server.getsockname()[1]} -e cat"
        stages = [f"FROM busybox AS {n}\nRUN {wait} && echo UNIQUE >/{n}\n" for n in "ab"]
        last = "FROM scratch\nCOPY --from=a /a /\nCOPY --from=b /b /"
        options = [] if settings.IS_BULKHEAD else ["--network=host"]
        assert set(project.files("".join(stages) + last, *options)) == {"a", "b"}


def test_interrupt_ends_the_build_and_leaves_nothing(project):
    project.write({"Dockerfile": "FROM busybox\nRUN echo started-$((1+1)) UNIQUE && sleep 999"})

    def steps():
        listed = project.docker.api.get("/containers/json", all=1).json
        return [one for one in listed if project.directory.name in one["Command"]]

    with project.docker.spawn("buildx", "build", str(project.directory)) as process:
        read_until(process.stderr.fileno(), b"started-2")
        for _ in range(3):
            process.send_signal(signal.SIGINT)
        assert process.wait(settings.TIMEOUT) != 0
    until(lambda: not steps(), "the step's container to be removed")


@pytest.mark.slow
def test_options_reach_the_steps_and_the_image(project):
    dockerfile = """\
ARG BASE
FROM $BASE AS parent
ARG WORD=unset
VOLUME /data
USER 5:6
WORKDIR /made/here
FROM parent AS chosen
USER root
RUN mkdir /data && echo $WORD $(hostname) $(ulimit -n) $(grep -c 'peer$' /etc/hosts) \
  $(stat -c %u:%g .) $(df -k /dev/shm | awk 'NR==2 {print $2}') $(ls /sys/class/net) >/data/said
FROM busybox
RUN false
"""
    built = project.build(
        dockerfile,
        *("--target=chosen", "--build-arg=BASE=busybox", "--build-arg=WORD=UNIQUE", "--label=a=b"),
        *("--ulimit=nofile=123", "--add-host=peer:host-gateway", "--shm-size=1m", "--network=none"),
    )
    said = project.run(built, "cat", "/data/said")
    assert said == "UNIQUE buildkitsandbox 123 1 5:6 1024 lo"
    assert project.inspect(built)["Config"]["Labels"] == {"a": "b"}


@pytest.mark.slow
def test_cache_outlives_the_image_and_a_changed_label_but_not_no_cache(project):
    dockerfile = """\
FROM busybox AS first
RUN echo first UNIQUE >/a
FROM busybox AS second
LABEL version={}
RUN echo second UNIQUE >/b
COPY --from=first /a /
"""

    def cached(*options, version=1):
        built = project.build(dockerfile.format(version), *options)
        project.docker("rmi", built.tag)
        return [built.is_cached(f"RUN echo {stage}") for stage in ("first", "second")]

    assert cached() == [False, False]
    assert cached(version=2) == [True, True]
    assert cached("--no-cache-filter=second") == [True, False]
    assert cached("--no-cache") == [False, False]


@pytest.mark.ours
def test_both_builders_share_one_cache(project):
    dockerfile = f"FROM busybox\nRUN echo {settings.unique()} >/a"
    assert building.build(project.docker, dockerfile).cached == [False]
    assert project.build(f"{dockerfile}\nRUN touch /b").is_cached("RUN echo")
    assert building.build(project.docker, f"{dockerfile}\nRUN touch /b").cached == [True, True]


def test_id_is_in_the_quiet_output_the_iidfile_and_the_metadata(project, scratch):
    files = (f"--iidfile={scratch}/id", f"--metadata-file={scratch}/metadata")
    name = settings.unique()
    result = project.attempt("FROM busybox\nLABEL a=UNIQUE", "--quiet", f"-t{name}", *files)
    image = building.inspect(project.docker, name)["Id"]
    metadata = json.loads((scratch / "metadata").read_text())
    assert (result.out, (scratch / "id").read_text()) == (image, image)
    assert metadata["containerimage.config.digest"] == image
    assert metadata["image.name"].removesuffix(":latest") == f"docker.io/library/{name}"


# Docker 26 does this only with containerd's image store.
@pytest.mark.ours
def test_source_date_epoch_dates_an_image_and_exported_files(project):
    built = project.build("FROM busybox\nLABEL a=UNIQUE", "--build-arg=SOURCE_DATE_EPOCH=86400")
    assert project.inspect(built)["Created"] == "1970-01-02T00:00:00Z"
    options = ("--build-arg=SOURCE_DATE_EPOCH=86400", "--output=-")
    tree = images.untar(project.attempt("FROM scratch\nCOPY Dockerfile /", *options).stdout)
    assert tree["Dockerfile"][0].mtime == 86400


def test_files_go_to_a_folder_and_to_a_tar(project, scratch):
    dockerfile = """\
FROM busybox AS maker
RUN mkdir -p /out/d && cd /out && seq 100000 >d/big && ln d/big twin && ln -s d/big link \
  && touch d.empty && chmod 750 d/big
FROM scratch
COPY --from=maker /out /
"""
    outputs = (f"-otype=local,dest={scratch}/out", f"-otype=tar,dest={scratch}/out.tar")
    result = project.attempt(dockerfile, *outputs)
    assert result.code == 0, result.err
    numbers = "".join(f"{number}\n" for number in range(1, 100001))
    out = scratch / "out"
    assert [(out / name).read_text() for name in ("twin", "d.empty")] == [numbers, ""]
    assert (str((out / "link").readlink()), (out / "d/big").stat().st_mode) == ("d/big", 0o100750)
    tree = images.untar((scratch / "out.tar").read_bytes())
    assert (set(tree), tree["d/big"][1]) == (
        {"d", "d/big", "d.empty", "link", "twin"},
        numbers.encode(),
    )


def test_clients_credentials_pull_a_base_and_push_the_result(project, registry, new_proxy):
    address = new_proxy(basic_auth).address
    base = registry.publish(images.novel()).replace(registry.address, address)
    dockerfile = f"FROM {base}\nLABEL a=b"
    project.failure(dockerfile)
    project.docker("login", f"-u{USERNAME}", "--password-stdin", address, stdin=PASSWORD.encode())
    result = project.attempt(dockerfile, "--push", f"--tag={base}:pushed")
    assert result.code == 0, result.err
    project.docker("rmi", f"{base}:pushed")
    project.docker("pull", f"{base}:pushed")


@pytest.mark.slow
def test_inline_cache_serves_another_daemon(project, registry, new_daemon):
    name = f"{registry.address}/{settings.unique()}"
    project.write({"a": "UNIQUE"})
    dockerfile = "FROM busybox\nCOPY a /\nRUN cp /a /b"
    result = project.attempt(dockerfile, "--push", f"--tag={name}", "--cache-to=type=inline")
    assert result.code == 0, result.err
    other = new_daemon()
    project.docker.environment["DOCKER_HOST"] = other.host
    built = project.build(None, f"--cache-from={name}-absent", f"--cache-from={name}")
    assert built.is_cached("RUN cp")
    assert other.docker("images", "--quiet", name) == ""
    assert other.docker("run", "--rm", built.tag, "cat", "/b") == project.directory.name


@pytest.mark.ours
@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("--check", "--check"),
        ("--call=outline", "outline"),
        ("--cgroup-parent=a", "--cgroup-parent"),
        ("--cache-from=type=other,name=a", "type=other"),
        ("--output=type=image,compression=zstd", "compression"),
        ("--output=type=oci,dest=-", "OCI"),
        ("--platform=linux/amd64,linux/arm64", "Multi-platform"),
        ("--sbom=true", "Attestation"),
    ],
)
def test_what_we_cannot_do_is_refused_by_name(project, option, name):
    assert name in project.failure("FROM busybox\nRUN : UNIQUE", option).rpartition("ERROR")[2]
