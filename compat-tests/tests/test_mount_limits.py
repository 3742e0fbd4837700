"""At the host's limits a mount may be slower, but stays right, and the log says so once."""

import os
import signal
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from harness import actors, mounts
from harness.daemon import Daemon

pytestmark = pytest.mark.ours
DIRECTORIES = [f"d{number}" for number in range(8)]
# Each runs before the daemon, in its user and mount namespaces, and leaves a directory "source".
UNWATCHABLE = {
    "no marks left": "mkdir source; echo 3 >/proc/sys/user/max_fanotify_marks",
    "no groups left": "mkdir source; echo 0 >/proc/sys/user/max_fanotify_groups",
    "ramfs": "mkdir source; mount -nt ramfs ramfs source",
}


def log_lines(daemon, container, text):
    log = (daemon.data / "containers" / container.id / "runner.log").read_text()
    return [line for line in log.splitlines() if text in line]


@contextmanager
def daemon_under(registry, *wrapper):
    """Yields a daemon that is started through a wrapper command."""
    daemon = Daemon(registry.url)
    daemon.program = [*wrapper, *daemon.program]
    daemon.start()
    with closing(daemon):
        yield daemon


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_full_event_queue_loses_no_change_and_tells_watchers(docker, daemon, watchers_image):
    limit = int(Path("/proc/sys/fs/fanotify/max_queued_events").read_text())
    source = mounts.tree({"busy/0": "", "watched/file": "v0", "watched/doomed": ""})
    paths = ["watched", "watched/file", "watched/doomed", "watched/new", "busy", "busy/0"]
    with (
        actors.on_host() as host,
        actors.in_container(docker, watchers_image, f"-v{source}:/bind", "-w/bind") as guest,
    ):
        host.chdir(source)
        # The flood is not in the watched directory, where it would fill the guest's own queue.
        inotify = guest.new_inotify()
        guest.watch(inotify, "watched")
        changes = [("unlink", "watched/doomed"), ("put", "watched/new", "new")]
        for number, change in enumerate(changes):
            guest.observe(paths)
            with stopped(mounts.file_server(daemon, guest.container)):
                # Each event has another name, so that the host's kernel cannot merge them.
                names = range(number * (limit + 1), (number + 1) * (limit + 1))
                host.batch(*(("rename", f"busy/{name}", f"busy/{name + 1}") for name in names))
                host.batch(change, ("rewrite", "watched/file", f"n{number}"))
            assert guest.observe(paths) == host.observe(paths)
            assert ["Q_OVERFLOW .", 0] in guest.events_until(inotify, "Q_OVERFLOW")
        host.mkdir("watched/later")
        assert ["CREATE,ISDIR watched/later", 0] in guest.events_until(inotify, "later")
        assert len(log_lines(daemon, guest.container, "too many changes")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("setup", UNWATCHABLE)
def test_what_cannot_be_watched_still_shows_every_change(registry, scratch, setup):
    # The limits are those of a new user namespace. A second one restores the user's identity.
    identity = "--map-user={} --map-group={}".format(*mounts.OWNER)
    script = f'cd "$0"; {UNWATCHABLE[setup]}; cd /; exec unshare {identity} "$@"'
    wrapper = ("unshare", "--map-root-user", "--mount", "sh", "-ec", script, str(scratch))
    with daemon_under(registry, *wrapper) as daemon, actors.on_host() as host:
        host.chdir(f"/proc/{daemon.process.pid}/root{scratch}/source")
        host.make({f"{name}/{file}": "v0\n" for name in DIRECTORIES for file in ("file", "old")})
        container = daemon.docker.idle(f"-v{scratch}/source:/bind", "-w/bind")
        survey = "for d in *; do echo $(cat $d/file $d/old $d/new 2>/dev/null) $d/*; done"
        seen = container.sh(survey).splitlines()
        assert seen == [f"v0 v0 {name}/file {name}/old" for name in DIRECTORIES]
        for name in DIRECTORIES:
            host.rewrite(f"{name}/file", "v1")
            host.rename(f"{name}/old", f"{name}/new")
        seen = container.sh(survey).splitlines()
        assert seen == [f"v1 v0 {name}/file {name}/new" for name in DIRECTORIES]
        assert len(log_lines(daemon, container, "cannot watch")) == 1


@pytest.mark.slow
def test_tree_may_have_more_files_and_directories_than_the_server_has_descriptors(registry):
    limit, count = 1024, 1100
    source = mounts.tree({f"{number}/file": "old\n" for number in range(count)})
    with daemon_under(registry, "prlimit", f"--nofile={limit}") as daemon:
        container = daemon.docker.idle(f"-v{source}:/bind", "-w/bind")
        assert container.sh("cat */file").split() == ["old"] * count
        for number in range(0, count, 100):
            (source / f"{number}/file").write_text("new\n")
        assert container.sh("cat */file | grep -c new") == str(count // 100)
        container.sh("rm -r *")
        assert list(source.iterdir()) == []
