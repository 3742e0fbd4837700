"""Where a BuildKit build's files come from: the client's folders, its stdin, images and Git."""

import base64
import os
import random
from contextlib import closing

import pytest

from harness import building, images, settings
from harness.git_server import GitServer

TREE = {name: name for name in ("a/x/1.txt", "a/x/2.md", "a/y/3.txt", "b/4.txt", "5.md")}


@pytest.fixture
def git():
    with closing(GitServer()) as server:
        yield server


def test_only_named_files_are_sent_and_only_once(project):
    project.write({name: random.randbytes(10**6) for name in ("named", "other")})
    assert 10**6 <= project.build("FROM scratch\nCOPY named /").transferred < 2 * 10**6
    assert project.build(None).transferred < 10**4
    project.write({"named": "x" * 10**6})
    assert project.files(None) == {"named": "x" * 10**6}


def test_dockerignore_holds_as_users_save_it_and_the_dockerfiles_own_wins(project):
    rules = "\ufeff# comment\r\n\r\n /**/*.md \r\n!a/x/*.md\r\nä ö\r\n./b/\r\n*ocker*\r\n"
    project.write({**TREE, "ä ö": "", ".dockerignore": rules})
    assert set(project.files("FROM scratch\nCOPY . /")) == {"a/x/1.txt", "a/x/2.md", "a/y/3.txt"}
    project.write({"Dockerfile.dockerignore": "*\n!b"})
    assert set(project.files(None)) == {"b/4.txt"}


@pytest.mark.ours
@pytest.mark.parametrize("rules", ["a\nb\n".encode("utf-16"), b"a\rb\r"], ids=["UTF-16", "CR"])
def test_dockerignore_that_would_exclude_nothing_is_refused(project, rules):
    project.write({".dockerignore": rules})
    assert "save it as UTF-8" in project.failure("FROM scratch\nCOPY . /")


def test_links_wildcards_and_modes_arrive(project):
    project.write({"real/tool": "text", "ü ber": ""})
    (project.directory / "real/tool").chmod(0o4755)
    (project.directory / "alias").symlink_to("real")
    os.link(project.directory / "real/tool", project.directory / "real/twin")
    dockerfile = 'FROM scratch\nCOPY ["alias", "ü*", "absent*", "/to/"]\nCOPY nothing* /\nCMD a'
    tree = building.files(project.docker, project.build(dockerfile).tag)
    assert {name for name in tree if name.startswith("to/")} == {"to/tool", "to/twin", "to/ü ber"}
    assert tree["to/tool"][0].mode & 0o7777 == 0o4755


def test_directory_goes_where_the_images_links_lead_and_leaves_its_parents_alone(project):
    project.write({"tree/file": "new", "tree/sub/deep": "deep"})
    os.link(project.directory / "tree/file", project.directory / "tree/twin")
    (project.directory / "tree/link").symlink_to("file")
    dockerfile = """\
FROM busybox
RUN mkdir -p /real/sub && chmod 1770 /real && chown 7 /real && ln -s real /alias \\
  && echo old >/real/file && touch /real/sub/kept
COPY --chown=alice --chmod=751 tree /alias
"""
    listing = "cd /real && stat -c '%n %U %a' . file link sub/* && cat twin && ls -A"
    assert project.run(project.build(dockerfile), "sh", "-c", listing).splitlines() == [
        *(". UNKNOWN 1770", "file alice 751", "link alice 777"),
        *("sub/deep alice 751", "sub/kept root 644", "newfile", "link", "sub", "twin"),
    ]


# Docker 26 has these flags only in a frontend that it would have to fetch.
@pytest.mark.ours
@pytest.mark.parametrize("source", ["", "--from=all"])
def test_parents_and_exclude_select_files(project, source):
    project.write(TREE)
    dockerfile = f"""\
FROM scratch AS all
COPY . /
FROM scratch
COPY {source} --parents **/*.txt 5.md /parents/
COPY {source} --parents --exclude=**/*.md a/./x /pivot/
COPY {source} --exclude=**/*.txt --exclude=y a /exclude/
"""
    assert set(project.files(dockerfile)) == {
        *("parents/a/x/1.txt", "parents/a/y/3.txt", "parents/b/4.txt", "parents/5.md"),
        *("pivot/x/1.txt", "exclude/x/2.md"),
    }


def test_named_contexts_stand_in_for_stages_and_images(project, scratch, hub):
    (scratch / "kept").write_text("folder")
    (scratch / "ignored").write_text("")
    (scratch / ".dockerignore").write_text("ignored\n.dockerignore")
    image = hub(images.busybox(images.layer(images.file("marker", "image"))))
    dockerfile = """\
FROM busybox AS replaced
RUN false
FROM folder
COPY --from=replaced /marker /
COPY --from=folder kept /again
"""
    contexts = (
        f"--build-context=folder={scratch}",
        f"--build-context=replaced=docker-image://{image}",
    )
    wanted = {"kept": "folder", "again": "folder", "marker": "image"}
    assert project.files(dockerfile, *contexts) == wanted


def test_context_or_dockerfile_comes_on_stdin(project):
    archive = building.context("FROM scratch\nCOPY a /", images.file("a", "in the tar"))
    assert project.files(None, context="-", stdin=archive) == {"a": "in the tar"}
    project.write({"b": "in the folder"})
    assert project.files(None, "-f-", stdin=b"FROM scratch\nCOPY b /") == {"b": "in the folder"}


@pytest.mark.slow
def test_git_repository_is_a_context_at_a_ref_and_a_directory(project, git):
    git.commit({"app/Dockerfile": "FROM scratch\nCOPY a /", "app/a": "tagged"})
    git.git("tag", "v1")
    git.commit({"Dockerfile": "FROM scratch\nCOPY . /", "app/a": "latest"})
    assert project.files(None, context=f"{git.url}#v1:app") == {"a": "tagged"}
    assert set(project.files(None, context=git.url)) == {"Dockerfile", "app/Dockerfile", "app/a"}
    assert "absent" in project.failure(None, context=f"{git.url}#absent")


@pytest.mark.slow
def test_add_clones_a_commit_and_is_cached(project, git):
    commit = git.commit({"a": "first"})
    git.commit({"a": "second"})
    dockerfile = f"FROM busybox\nADD --keep-git-dir=true {git.url}#{commit} /src\nRUN cp /src/a /"
    built = project.build(dockerfile)
    assert project.run(built, "cat", "/a", "/src/.git/HEAD") == f"first{commit}"
    assert project.build(None).is_cached("RUN cp")


def test_git_gets_the_clients_token(project):
    token = settings.unique()
    pair = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    with closing(GitServer(f"Basic {pair}")) as git:
        git.commit({"Dockerfile": "FROM scratch\nCOPY a /", "a": "private"})
        assert "could not read Username" in project.failure(None, context=git.url)
        project.docker.environment["TOKEN"] = token
        secret = "--secret=id=GIT_AUTH_TOKEN,env=TOKEN"
        assert project.files(None, secret, context=git.url) == {"a": "private"}
