"""What COPY, ADD and WORKDIR put into an image.

The file steps of a build share a VM, so most tests look at the result of a single build.
"""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import building, images, settings
from harness.building import BuildResult, build
from harness.images import MTIME, directory, file, hard_link, symlink, tar
from harness.network import OUTSIDE

ARCHIVE = gzip.compress(tar(file("inner/packed", "packed", uid=7, gid=8)))
SERVED = {
    "/files/note.txt": b"fetched",
    "/bundle.tgz": ARCHIVE,
    "/Dockerfile": b"FROM busybox\nLABEL remote=text",
    "/context.tgz": gzip.compress(building.context("FROM busybox\nLABEL remote=tar")),
}
CONTEXT = [
    file("one.txt", "one", mode=0o640, uid=123, gid=456),
    file("two.txt", "two"),
    file("with space", "spaced"),
    directory("tree", 0o700),
    directory("tree/empty", 0o750),
    file("tree/deep/run", "run", mode=0o755),
    symlink("tree/link", "deep/run"),
    hard_link("tree/twin", "tree/deep/run"),
    symlink("alias", "/tree/../two.txt"),
    file("bundle.tgz", ARCHIVE),
    file("plain.gz", gzip.compress(b"not a tar")),
    file(".dockerignore", "Dockerfile\n.dockerignore\n"),
]
DOCKERFILE = """
FROM busybox
COPY one.txt /renamed
COPY one.txt /tmp
COPY *.txt alias /several/
COPY ["with space", "/var/run/through a link"]
COPY tree /home/alice/
COPY --chown=alice:staff tree /home/owned/deeper
COPY --chown=77 two.txt /numeric
VOLUME /volume
WORKDIR /volume/work
ARG NAME=two
COPY $NAME.txt .
COPY . ../all
ADD bundle.tgz plain.gz /added/
ADD {url}/files/note.txt {url}/bundle.tgz /fetched/
ADD {url}/moved /fetched/redirected
"""


class Handler(BaseHTTPRequestHandler):
    """Serves SERVED, and redirects /moved."""

    def do_GET(self):
        body = SERVED.get(self.path, b"")
        self.send_response(302 if self.path == "/moved" else 200 if body else 404)
        self.send_header("Location", "/files/note.txt")
        self.send_header("Last-Modified", self.date_time_string(MTIME))
        self.send_header("Content-Type", "application/gzip" if "tgz" in self.path else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{OUTSIDE}:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def tree(module_docker, url):
    """The files of the image that DOCKERFILE builds."""
    return building.files(
        module_docker, build(module_docker, DOCKERFILE.format(url=url), *CONTEXT).id
    )


def facts(tree, path):
    """Returns a file's mode, uid, gid and content."""
    info, content = tree[path]
    return info.mode, info.uid, info.gid, content


def within(tree, path):
    """Returns the relative paths of all that is below a directory."""
    return sorted(name.removeprefix(f"{path}/") for name in tree if name.startswith(f"{path}/"))


def test_file_keeps_its_mode_and_time_and_becomes_roots(tree):
    assert (facts(tree, "renamed"), tree["renamed"][0].mtime) == ((0o640, 0, 0, b"one"), MTIME)


def test_existing_directory_takes_the_file_and_keeps_its_own_mode_and_owner(tree):
    assert (facts(tree, "tmp"), within(tree, "tmp")) == ((0o1777, 0, 0, b""), ["one.txt"])
    assert facts(tree, "home/alice") == (0o755, 1000, 1000, b"")


def test_wildcards_match_and_a_named_link_is_followed(tree):
    assert within(tree, "several") == ["alias", "one.txt", "two.txt"]
    assert tree["several/alias"][1] == b"two"


def test_destination_is_reached_through_the_images_links(tree):
    assert (tree["run/through a link"][1], tree["var/run"][0].issym()) == (b"spaced", True)


def test_directory_gives_its_contents_with_their_links(tree):
    assert within(tree, "home/alice") == ["deep", "deep/run", "empty", "link", "twin"]
    assert tree["home/alice/empty"][0].mode == 0o750
    assert tree["home/alice/link"][0].linkname == "deep/run"
    assert tree["home/alice/twin"][0].linkname == "home/alice/deep/run"


def test_chown_takes_the_images_names_and_covers_new_directories_only(tree):
    paths = ["home", "home/owned/deeper", "home/owned/deeper/deep/run", "numeric"]
    assert [facts(tree, path)[1:3] for path in paths] == [(0, 0), (1000, 50), (1000, 50), (77, 77)]


def test_relative_destination_starts_at_the_working_directory_even_in_a_volume(tree):
    assert within(tree, "volume/work") == ["two.txt"]


def test_ignored_dockerfile_is_not_copied(tree):
    assert {"Dockerfile", ".dockerignore", "one.txt"} & {*within(tree, "volume/all")} == {"one.txt"}


def test_add_unpacks_only_local_tars(tree):
    assert within(tree, "added") == ["inner", "inner/packed", "plain.gz"]
    assert facts(tree, "added/inner/packed") == (0o644, 7, 8, b"packed")
    assert (tree["fetched/bundle.tgz"][1], tree["volume/all/bundle.tgz"][1]) == (ARCHIVE, ARCHIVE)


def test_download_is_private_and_has_the_servers_time(tree):
    assert facts(tree, "fetched/note.txt") == (0o600, 0, 0, b"fetched")
    assert (tree["fetched/note.txt"][0].mtime, tree["fetched/redirected"][1]) == (MTIME, b"fetched")


@pytest.mark.usefixtures("tree")
def test_cache_goes_by_content_and_not_by_time(docker, url):
    touched = [file("one.txt", "one", mode=0o640, uid=123, gid=456, mtime=5), *CONTEXT[1:]]
    assert all(build(docker, DOCKERFILE.format(url=url), *touched).cached)
    two_steps = "FROM busybox\nCOPY one.txt /renamed\nCOPY one.txt /tmp"
    assert build(docker, two_steps, file("one.txt", "new", mode=0o640)).cached == [False, False]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("COPY absent /", "absent: file does not exist"),
        ("COPY *.absent /", "no source files were specified"),
        ("COPY ../outside /", "forbidden path outside the build context"),
        ("COPY *.txt /file", "the destination must be a directory and end with a /"),
        ("COPY {url}/files/note.txt /", "source can't be a URL for COPY"),
        ("ADD {url}/absent /", "404"),
    ],
)
def test_bad_source_is_named(docker, url, step, cause):
    assert cause in build(docker, f"FROM busybox\n{step.format(url=url)}", *CONTEXT).error


@pytest.mark.parametrize(("path", "label"), [("Dockerfile", "text"), ("context.tgz", "tar")])
def test_remote_context_is_a_tar_or_a_dockerfile(docker, url, path, label):
    built = BuildResult(docker.api.post("/build", remote=f"{url}/{path}"))
    assert building.inspect(docker, built.id)["Config"]["Labels"] == {"remote": label}


@pytest.mark.ours
def test_download_is_checked_and_never_from_the_hosts_loopback(docker, url):
    wrong = images.digest_of(b"other")
    checked = build(docker, f"FROM busybox\nADD --checksum={wrong} {url}/files/note.txt /")
    assert f"has {images.digest_of(b'fetched')}, not {wrong} (Dockerfile line 2)" in checked.error
    local = url.replace(OUTSIDE, "localhost")
    assert "is a loopback" in build(docker, f"FROM busybox\nADD {local}/files/note.txt /").error


@pytest.mark.ours
def test_heredocs_and_chmod_work_without_buildkit(docker):
    dockerfile = f"""
FROM busybox
ARG WHO={settings.unique()}
COPY --chmod=750 --chown=alice <<expanded <<-'literal' /notes/
"${{WHO%%-*}}"
expanded
\t$WHO
\tliteral
USER alice
RUN <<END
#!/bin/awk -f
BEGIN {{ system("cat /notes/*; stat -c '%a %U' /notes/literal") }}
END
"""
    built = build(docker, dockerfile.replace("\n", "\r\n"))
    assert '"test"\n$WHO\n750 alice\n' in built.output
    # The script itself was all that the last step's container had written.
    assert docker.api.get(f"/images/{built.id}/history").json[0]["Size"] == 0
