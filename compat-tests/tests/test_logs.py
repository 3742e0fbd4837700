"""Reading, following and rotating logs."""

import re

import pytest

from harness.api import demultiplex
from harness.waiting import read_until


@pytest.fixture(scope="module")
def finished(module_docker):
    script = "echo one; sleep 0.5; echo two; sleep 0.5; echo err >&2; sleep 0.5; echo three"
    container = module_docker.start("busybox", "sh", "-c", script)
    container.wait()
    return container


def time_of(container, word):
    """Returns the timestamp of the log line that starts with `word`."""
    return re.search(rf"(\S+) {word}", container.logs("--timestamps"))[1]


def test_logs_keep_the_streams_apart(docker, finished):
    result = docker.attempt("logs", finished.id)
    assert (result.stdout, result.stderr) == (b"one\ntwo\nthree\n", b"err\n")


def test_logs_give_only_the_streams_asked_for(api, finished):
    assert demultiplex(api.get(f"{finished.route}/logs", stderr=1).body) == (b"", b"err\n")


def test_tail_takes_a_number_or_all(finished):
    tails = [finished.logs(f"--tail={tail}") for tail in ("0", "1", "99", "all")]
    assert tails == ["", "three", "one\ntwo\nthree", "one\ntwo\nthree"]


def test_timestamps_have_nine_digits_of_fraction(finished):
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z", time_of(finished, "one"))


def test_since_and_until_cut_at_a_fraction_of_a_second(finished):
    moment = time_of(finished, "two")
    assert finished.logs(f"--since={moment}") == "two\nthree"
    assert finished.logs(f"--until={moment}") == "one\ntwo"


def test_following_a_stopped_container_ends(finished):
    assert finished.logs("--follow") == "one\ntwo\nthree"


def test_follow_sends_headers_before_any_output(api, shared):
    with api.open("GET", f"{shared.route}/logs", follow=1, stderr=1, tail=0) as response:
        assert response.status == 200


def test_follow_replays_then_continues_without_a_gap_until_the_exit(docker):
    script = "echo 0; until [ -e /go ]; do sleep 0.1; done; seq 3000"
    container = docker.start("busybox", "sh", "-c", script)
    container.await_log("0")
    with docker.spawn("logs", "-f", container.id) as follower:
        history = read_until(follower.stdout.fileno(), b"0\n")
        container.try_sh("touch /go")
        lines = (history + follower.stdout.read()).split()
        assert (lines, follower.wait()) == ([b"%d" % n for n in range(3001)], 0)


def test_logs_are_complete_once_wait_returns(docker, api):
    container = docker.start("busybox", "sh", "-c", "seq 20000; printf unfinished")
    api.post(f"{container.route}/wait")
    assert container.logs().split() == [*map(str, range(1, 20001)), "unfinished"]


def test_rotation_keeps_the_newest_lines_within_the_bound(docker):
    options = ("--log-opt=max-size=64k", "--log-opt=max-file=2")
    container = docker.start(*options, "busybox", "seq", "100000", "160000")
    container.wait()
    log = container.logs()
    numbers = [int(line) for line in log.split()[1:]]
    assert 0 < len(log) <= 128 << 10
    assert numbers == list(range(numbers[0], 160001))


def test_none_driver_keeps_no_log_but_still_attaches(docker):
    container = docker.create("--log-driver=none", "busybox", "echo", "out")
    assert docker("start", "-a", container.id) == "out"
    assert "does not support reading" in docker.attempt("logs", container.id).err


@pytest.mark.slow
@pytest.mark.ours
def test_log_is_bounded_by_default(docker):
    script = "dd if=/dev/zero bs=1M count=110 2>/dev/null; echo; echo last"
    container = docker.start("busybox", "sh", "-c", script)
    container.wait()
    log = docker.attempt("logs", container.id).stdout
    assert 80 << 20 < len(log) <= 100 << 20
    assert log[-6:] == b"\nlast\n"
