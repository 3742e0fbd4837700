"""The daemon's log: choosing its level, and what each level shows."""

import re
from functools import partial

import pytest

from harness import settings
from harness.client import Docker
from harness.daemon import bulkhead

pytestmark = pytest.mark.ours


class BackgroundDaemon:
    """A daemon that `bulkhead up` starts, with its default paths under `home`."""

    def __init__(self, home):
        self.bulkhead = partial(bulkhead, XDG_RUNTIME_DIR=str(home), XDG_DATA_HOME=str(home))
        self.docker = Docker(f"unix://{home}/bulkhead.sock")
        self.docker.environment["DOCKER_BUILDKIT"] = "0"
        self._config = home / "config.toml"
        self._config.write_text("[start]\npool-size = 0\ntemplates = false\n")
        self._log = home / "bulkhead/daemon.log"

    def up(self, *flags, **environment):
        own = (f"--engine={settings.ENGINE}", f"--config={self._config}")
        result = self.bulkhead("up", *own, *flags, **environment)
        assert result.code == 0, result.err

    def stop_and_read_log(self):
        """Once the daemon has ended, no line can still be on its way."""
        assert self.bulkhead("down").code == 0
        return self._log.read_text()


@pytest.fixture
def background(scratch):
    daemon = BackgroundDaemon(scratch)
    yield daemon
    daemon.bulkhead("down")


def levels_in(log):
    return set(re.findall(r"^\S+ +([A-Z]+) ", log, re.MULTILINE))


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        (["--log-level=debug"], {}),
        ([], {"BULKHEAD_LOG": "DEBUG"}),
        (["--log-level", "Debug"], {"BULKHEAD_LOG": "error"}),
    ],
    ids=["flag", "variable", "flag-over-variable"],
)
def test_debug_shows_each_request_with_its_status_and_time(background, flags, environment):
    background.up(*flags, **environment)
    background.docker("ps")
    assert background.docker.attempt("container", "inspect", "absent").code == 1
    log = background.stop_and_read_log()
    assert re.search(r"DEBUG GET /v[\d.]+/containers/json 200 [\d.]+ms", log)
    assert re.search(r"DEBUG GET /v[\d.]+/containers/absent/json 404 [\d.]+ms", log)


@pytest.mark.parametrize("flags", [[], ["--log-level=info"]], ids=["default", "flag"])
def test_info_shows_no_request(background, flags):
    background.up(*flags)
    background.docker("ps")
    log = background.stop_and_read_log()
    assert "INFO listening on" in log
    assert "/containers/json" not in log
    assert "DEBUG" not in levels_in(log)


def test_warn_leaves_out_info(background):
    background.up("--log-level=warn")
    assert levels_in(background.stop_and_read_log()) <= {"WARN", "ERROR"}


def test_error_leaves_the_log_of_a_healthy_daemon_empty(background):
    background.up("--log-level=error")
    background.docker("ps")
    assert background.stop_and_read_log() == ""


@pytest.mark.parametrize("verb", ["serve", "up"])
def test_unknown_level_is_refused_with_the_choices(background, verb):
    by_flag = background.bulkhead(verb, "--log-level=loud")
    by_variable = background.bulkhead(verb, BULKHEAD_LOG="loud")
    for result in (by_flag, by_variable):
        assert result.code == 2
        assert "'loud'" in result.err
        assert "error, warn, info, debug" in result.err


def test_debug_shows_no_build_argument_and_no_line_of_a_library(background, registry, scratch):
    value = settings.unique("hidden")
    context = scratch / "context"
    context.mkdir()
    dockerfile = f'FROM busybox\nARG TOKEN\nRUN test "${{#TOKEN}}" = {len(value)}\n'
    (context / "Dockerfile").write_text(dockerfile)
    background.up("--log-level=debug", f"--registry-mirror={registry.url}")
    # The build leaves its container, and with that the runner's log.
    options = ("--rm=false", f"--build-arg=TOKEN={value}")
    background.docker("build", *options, str(context), timeout_factor=5)

    log = background.stop_and_read_log()
    assert re.search(r"DEBUG POST /v[\d.]+/build 200 ", log)
    assert value not in log
    (runner_log,) = scratch.glob("bulkhead/containers/*/runner.log")
    assert value not in runner_log.read_text()
    # While busybox is pulled, the HTTP and registry libraries would log where they connect.
    assert registry.address not in log
