"""The guest's wall clock, beside the host's times on the files of a mount."""

from itertools import pairwise
from typing import NamedTuple

import pytest

from harness import images, mounts, programs
from harness.api import demultiplex
from harness.waiting import until

SECOND = 1_000_000
# So many samples take longer than the 15 s between two corrections of the clock.
SAMPLES_PER_CORRECTION = 160


class Sample(NamedTuple):
    """A line of `clockprobe watch`."""

    age: int
    low: int
    high: int


@pytest.fixture(scope="module")
def image(registry):
    return registry.publish(images.busybox(programs.layer("clockprobe")))


def watch(docker, image, *options):
    """Starts a container that keeps writing to a bind. Its shell exits on SIGUSR1."""
    script = "trap 'exit 1' USR1; clockprobe watch /bind/file & wait"
    container = docker.start(f"-v{mounts.tree()}:/bind", *options, image, "sh", "-c", script)
    await_more(container, 1)
    return container


def samples(container):
    log = container.docker.api.get(f"{container.route}/logs", stdout=1).body
    return [Sample(*map(int, line.split())) for line in demultiplex(log)[0].splitlines()]


def await_more(container, count):
    wanted = len(samples(container)) + count
    until(lambda: len(samples(container)) >= wanted, "more samples")


def steps_back(seen):
    """Returns the microseconds of each step back that the clock took."""
    return [early.low - late.high for early, late in pairwise(seen) if late.high < early.low]


@pytest.mark.slow
def test_no_file_is_dated_in_the_future_and_the_clock_never_goes_back(docker, image):
    container = watch(docker, image, "--restart=on-failure")
    await_more(container, SAMPLES_PER_CORRECTION)
    docker("pause", container.id)
    docker("unpause", container.id)
    await_more(container, 10)
    container.try_sh("kill -USR1 1")
    until(lambda: container.inspect()["RestartCount"] == 1, "the restart")
    await_more(container, SAMPLES_PER_CORRECTION)
    seen = samples(container)
    assert [sample.age for sample in seen if sample.age < 0] == []
    assert steps_back(seen) == []


@pytest.mark.ours
@pytest.mark.smoke
def test_clock_that_falls_behind_during_a_pause_is_ahead_again_after_it(docker, image):
    container = docker.idle(f"-v{mounts.tree()}:/bind", "--cap-add=SYS_TIME", image=image)
    container.sh("clockprobe step -30")
    docker("pause", container.id)
    docker("unpause", container.id)
    age = int(container.sh("clockprobe watch /bind/file | head -n1").split()[0])
    assert 0 <= age < 10 * SECOND


@pytest.mark.slow
@pytest.mark.ours
def test_clock_that_is_a_little_ahead_is_slewed_back(docker, image):
    container = watch(docker, image, "--cap-add=SYS_TIME")
    container.sh("clockprobe step 1")
    docker("pause", container.id)
    docker("unpause", container.id)

    def has_lost_time():
        # No file is younger than the clock's lead, which was over a second after the step.
        return any(SECOND // 2 < sample.age < SECOND for sample in samples(container)[-10:])

    until(has_lost_time, "the clock to lose its lead")
    await_more(container, 20)
    assert samples(container)[-1].age > SECOND // 2
    assert steps_back(samples(container)) == []


@pytest.mark.slow
@pytest.mark.ours
def test_clock_that_is_far_ahead_is_stepped_back_to_the_hosts(docker, image):
    container = watch(docker, image, "--cap-add=SYS_TIME")
    container.sh("clockprobe step 3600")
    until(lambda: steps_back(samples(container)), "the clock to be stepped back")
    await_more(container, 2)
    assert 0 <= samples(container)[-1].age < 10 * SECOND
