"""Builds: RUN, stages, arguments, the cache, and how they fail."""

import json
import re
import shutil

import pytest

from harness import building, images, settings
from harness.building import build
from harness.images import file
from harness.waiting import until

STAGES = """\
ARG BASE=absent
FROM $BASE AS maker
ARG GREETING=unset
RUN mkdir -p /out/dir && cd /out && echo "$GREETING $HTTP_PROXY" >dir/said && chown 5:6 dir/said \\
  # Comments may come within a statement.
 && ln dir/said dir/twin && ln -s dir/said link && grep peer /etc/hosts >host && ulimit -n >limit \\
 && rm -r /home /bin/vi && mkdir /home && echo to-out && echo to-err >&2
from scratch as result
COPY --from=maker /out/dir /out/l* /out/host /
CMD ["none"]
FROM busybox
RUN false
"""
OPTIONS = [
    *("--build-arg=BASE=busybox", "--build-arg=GREETING=hello", "--build-arg=SPARE=1"),
    *("--add-host=peer:192.0.2.9", "--ulimit=nofile=123", "--label=quote=it's $5"),
]


@pytest.fixture(scope="module")
def cli(module_docker):
    """Builds STAGES with the stock CLI, from a file with a byte order mark and CRLF line ends."""
    directory = settings.user_directory()
    (directory / "Dockerfile").write_bytes(STAGES.replace("\n", "\r\n").encode("utf-8-sig"))
    module_docker.environment["DOCKER_BUILDKIT"] = "0"

    def run(*options):
        return module_docker("build", *OPTIONS, *options, str(directory), timeout_factor=5)

    return run


@pytest.fixture(scope="module")
def staged(cli):
    """The name of the image, and the output of its first build."""
    name = settings.unique("staged")
    return name, cli("--target=result", f"--tag={name}", "--build-arg=HTTP_PROXY=secret")


def step_images(output):
    """Returns the short id of the image that each step made."""
    return re.findall(r"^ ---> (\w{12})$", output, re.MULTILINE)


def test_transcript_has_dockers_lines(docker, staged):
    name, output = staged
    short = building.inspect(docker, name)["Id"][7:19]
    assert output.endswith(f"Successfully built {short}\nSuccessfully tagged {name}:latest")
    for wanted in [
        "Step 3/8 : ARG GREETING=unset\n",
        "to-out\n",
        "\x1b[91mto-err\n",
        "[SPARE] were not",
    ]:
        assert wanted in output
    for container in re.findall(r"Running in (\w+)", output):
        assert docker.api.get(f"/containers/{container}/json").status == 404


def test_later_stage_gets_only_what_it_copies_with_owners_and_links(docker, staged):
    tree = building.files(docker, staged[0])
    said, content = tree["said"]
    assert (content, said.uid, said.gid, tree["twin"][0].linkname) == (
        b"hello secret\n",
        5,
        6,
        "said",
    )
    assert (tree["link"][1], tree["limit"][1]) == (b"hello secret\n", b"123\n")
    assert (tree["host"][1].split(), "bin" in tree) == ([b"192.0.2.9", b"peer"], False)
    config = building.inspect(docker, staged[0])["Config"]
    assert (config["Cmd"], config["Labels"]) == (["none"], {"quote": "it's $5"})


def test_run_records_deletions_and_its_arguments_but_no_proxy(docker, staged):
    maker = step_images(staged[1])[2]
    tree = building.files(docker, maker)
    assert [path in tree for path in ("home", "home/alice", "bin/vi")] == [True, False, False]
    step = docker.api.get(f"/images/{maker}/history").json[0]["CreatedBy"]
    assert step.startswith("|1 GREETING=hello /bin/sh -c mkdir")
    assert [entry[:5] for entry in building.inspect(docker, maker)["Config"]["Env"]] == ["PATH="]


def test_second_build_is_the_same_image_whatever_the_proxy(docker, cli, staged):
    again = cli("--target=result", "--build-arg=HTTP_PROXY=other", "--quiet")
    assert again == building.inspect(docker, staged[0])["Id"]


def test_failed_step_gives_its_exit_code_and_leaves_its_container(docker):
    marker = settings.unique()
    dockerfile = (
        f"FROM busybox\nLABEL {docker.label}={marker}\nARG CODE\nRUN ls /sys/class/net; exit $CODE"
    )
    built = build(docker, dockerfile, forcerm=0, networkmode="none", buildargs={"CODE": "42"})
    assert "exit $CODE' returned a non-zero code: 42" in built.error
    assert built.reply.lines[-1]["errorDetail"]["code"] == 42
    assert ("lo\n" in built.output, "eth0" in built.output, len(docker.listed())) == (
        True,
        False,
        1,
    )


def test_step_that_cannot_start_fails_the_build(docker):
    assert "executable file not found" in build(docker, 'FROM busybox\nRUN ["absent"]').error


def test_client_that_leaves_ends_the_step(docker):
    dockerfile = f"FROM busybox\nLABEL {docker.label}=1\nRUN echo waiting; sleep 86400"
    with docker.api.open("POST", "/build", building.context(dockerfile), forcerm=1) as response:
        next(line for line in response if json.loads(line).get("stream") == "waiting\n")
    until(lambda: not docker.listed(), "the step's container to go")


def test_settings_reach_the_image_and_triggers_its_children(docker):
    name = settings.unique("parent")
    dockerfile = """
FROM busybox
MAINTAINER the tests
ENV PORT=80 WHO="a b"
EXPOSE $PORT 53/udp
USER alice:staff
STOPSIGNAL SIGINT
SHELL ["/bin/sh", "-ec"]
ENTRYPOINT exec top
HEALTHCHECK --interval=2s CMD ["true"]
ONBUILD ENV GREETED=$WHO
"""
    parent = building.inspect(docker, build(docker, dockerfile, t=name).id)
    wanted = {
        "ExposedPorts": {"80/tcp": {}, "53/udp": {}},
        "User": "alice:staff",
        "StopSignal": "SIGINT",
        "Entrypoint": ["/bin/sh", "-ec", "exec top"],
        "Cmd": None,
        "Healthcheck": {"Test": ["CMD", "true"], "Interval": 2 * 10**9},
        "OnBuild": ["ENV GREETED=$WHO"],
    }
    assert {key: parent["Config"][key] for key in wanted} == wanted
    assert (parent["Author"], len(parent["RootFS"]["Layers"])) == ("the tests", 1)
    child = building.inspect(docker, build(docker, f"FROM {name}").id)["Config"]
    assert (child["Env"][-1], child["OnBuild"] or None) == ("GREETED=a b", None)


def test_cache_ends_at_the_first_change_and_can_be_turned_off(docker):
    dockerfile = f"FROM busybox\nLABEL a={settings.unique()}\nARG B\nENV B=$B\nLABEL c=d"
    first = build(docker, dockerfile, buildargs={"B": "1"})
    assert build(docker, dockerfile, buildargs={"B": "2"}).cached == [True, True, False, False]
    assert build(docker, dockerfile, buildargs={"B": "1"}).id == first.id
    assert not any(build(docker, dockerfile, buildargs={"B": "1"}, nocache=1).cached)


def test_base_is_pulled_if_missing_and_again_only_on_request(docker, registry):
    name = settings.unique("suite/base")
    dockerfile = f"FROM {registry.publish(images.busybox(Labels={'age': 'old'}), name)}"

    def age(**query):
        return building.inspect(docker, build(docker, dockerfile, **query).id)["Config"]["Labels"][
            "age"
        ]

    assert age() == "old"
    registry.publish(images.busybox(Labels={"age": "new"}), name)
    assert (age(), age(pull=1)) == ("old", "new")


@pytest.mark.parametrize(
    ("dockerfile", "query", "cause"),
    [
        ("FROM busybox\n\nENV A=1 \\\n B=2\nFETCH x", {}, "line 5: unknown instruction: FETCH"),
        ("FROM busybox\nCOPY --owner=1 a b", {}, "line 2: unknown flag: owner"),
        ("FROM busybox\nRUN --mount=type=cache,target=/a true", {}, "requires BuildKit"),
        ("FROM busybox", {"dockerfile": "Other"}, "Cannot locate specified Dockerfile: Other"),
        ("FROM busybox", {"target": "absent"}, "absent"),
        ("FROM busybox", {"t": "UPPER"}, "lowercase"),
        ("FROM busybox", {"buildargs": "[1"}, "error reading"),
        ("FROM busybox", {"squash": 1}, "squash"),
        ("FROM scratch", {}, "No image was generated"),
        ("FROM $UNSET", {}, "should not be blank"),
    ],
)
def test_bad_build_names_its_cause(docker, dockerfile, query, cause):
    assert cause in build(docker, dockerfile, **query).error


def test_compose_builds_a_service_and_starts_it(compose):
    project = compose(services={"app": {"build": {"context": ".", "args": {"WORD": "composed"}}}})
    (project.directory / "Dockerfile").write_text(
        "FROM busybox\nARG WORD\nRUN echo $WORD >/word\nCMD cat /word"
    )
    assert "| composed" in project("up", "--build", "--exit-code-from=app")


@pytest.mark.slow
@pytest.mark.ours
def test_cache_needs_no_vm_travels_in_an_archive_and_can_be_pruned(new_daemon):
    daemon = new_daemon()
    docker = daemon.docker
    dockerfile = "FROM scratch\nCOPY a b /\nFROM scratch\nCOPY --from=0 /a /\nLABEL l=m"
    first = build(docker, dockerfile, file("a", "1"), file("b", "1"), t="result")
    unrelated = build(docker, dockerfile, file("a", "1"), file("b", "2"))
    assert (unrelated.cached, unrelated.id) == ([False, True, True], first.id)

    # No VM can start without a root disk, so one would show as a new file in roots.
    daemon.stop()
    shutil.rmtree(daemon.data / "roots")
    daemon.start()
    assert build(docker, dockerfile, file("a", "1"), file("b", "2")).id == first.id
    assert not daemon.files("roots")

    pruned = docker.api.post("/build/prune").json
    assert (len(pruned["CachesDeleted"]), pruned["SpaceReclaimed"] > 0) == (2, True)
    assert (docker("images", "-q"), len(daemon.files("blobs"))) == (first.id[7:19], 1)

    archive = docker.api.get("/images/result/get").body
    docker("rmi", "result")
    docker("load", stdin=archive)
    alike = "FROM scratch\nCOPY a /\nLABEL l=other"
    assert build(docker, alike, file("a", "1"), cachefrom='["result"]').cached == [True, False]
