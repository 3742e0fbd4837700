"""Health checks."""

import pytest

from harness import images
from harness.waiting import until

SHORT_INTERVAL = "--health-interval=300ms"


@pytest.fixture(scope="module")
def checked_image(module_docker, registry):
    """The name of an image with a health check that passes."""
    check = {"Test": ["CMD", "echo", "fine"], "Interval": 300_000_000}
    name = registry.publish(images.busybox(Healthcheck=check))
    module_docker("pull", name)
    return name


@pytest.fixture(scope="module")
def healthy(module_docker, checked_image):
    container = module_docker.idle(image=checked_image)
    container.await_health("healthy")
    return container


def test_status_is_starting_as_soon_as_start_returns(docker):
    container = docker.start("--health-cmd=true", "--health-interval=1h", "busybox", "sleep", "999")
    assert container.state["Health"]["Status"] == "starting"


def test_images_check_runs_and_its_log_keeps_five_probes(healthy):
    first = healthy.state["Health"]["Log"][0]
    log = until(lambda: first not in (now := healthy.state["Health"]["Log"]) and now, "more probes")
    assert [(probe["ExitCode"], probe["Output"]) for probe in log] == [(0, "fine\n")] * 5


def test_health_shows_in_the_list_and_its_filter(module_docker, healthy):
    assert "(healthy)" in module_docker("ps", f"--filter=id={healthy.id}")
    assert module_docker.listed("health=healthy") == [healthy.id]
    assert module_docker.listed("health=unhealthy") == []


def test_none_disables_the_images_check(docker, checked_image):
    assert "Health" not in docker.idle("--no-healthcheck", image=checked_image).state


def test_status_follows_the_probe_and_each_change_is_announced(docker):
    container = docker.idle("--health-cmd=test -e /well", SHORT_INTERVAL, "--health-retries=2")
    container.await_health("unhealthy")
    assert container.state["Health"]["FailingStreak"] >= 2
    container.sh("touch /well")
    container.await_health("healthy")
    assert container.state["Health"]["FailingStreak"] == 0
    actions = [event["Action"] for event in container.events("event=health_status")]
    assert actions == ["health_status: unhealthy", "health_status: healthy"]


def test_probe_that_overruns_its_timeout_fails(docker):
    options = (
        "--health-cmd=sleep 999",
        SHORT_INTERVAL,
        "--health-timeout=500ms",
        "--health-retries=1",
    )
    container = docker.idle(*options)
    container.await_health("unhealthy")
    probe = container.state["Health"]["Log"][0]
    assert (probe["ExitCode"], "exceeded timeout" in probe["Output"]) == (-1, True)


def test_start_period_probes_at_its_own_interval_and_forgives_failures(docker):
    container = docker.idle(
        *("--health-cmd=false", "--health-interval=1h", "--health-retries=1"),
        *("--health-start-period=1h", "--health-start-interval=300ms"),
    )
    until(lambda: len(container.state["Health"]["Log"] or []) >= 3, "three probes")
    health = container.state["Health"]
    assert (health["Status"], health["FailingStreak"]) == ("starting", 0)
