"""Records the files of this directory from the last release: `scripts/test-upgrade --record`.

It is written as tests because only pytest runs in the suite's namespaces. They are collected only
when this file is named.
"""

from contextlib import closing

import pytest

from harness import processes, settings, upgrade_objects, upgrade_recording
from harness.upgrade_answers import describe_objects
from harness.upgrade_routes import call_every_route
from harness.waiting import until

pytestmark = pytest.mark.upgrade


def stop_daemon_before_an_exit(daemon):
    """Leaves a container's exit in its journal alone, where the next daemon has to find it."""
    script = "echo ready; until [ -e /host/end ]; do sleep 0.2; done; echo last words; exit 9"
    container = daemon.docker.start(
        *("--name=unattended", "-p80", "--health-cmd=true", "--health-interval=1s"),
        *(f"-v{upgrade_objects.busybox_bind(daemon)}", "base", "sh", "-c", script),
    )
    container.await_health("healthy")
    runner = container.state["Pid"]
    daemon.stop()
    (daemon.home / "host" / "end").touch()
    until(lambda: not processes.alive(runner), "the container to end")


def test_record_the_data_root_and_its_answers(registry):
    writer = upgrade_objects.new_daemon(settings.RELEASED, registry)
    writer.start()
    with closing(writer):
        upgrade_objects.create_objects(writer, registry)
        stop_daemon_before_an_exit(writer)
        upgrade_recording.save_data_root(writer)

    # The answers come from the restored copy, as they will for today's daemon.
    reader = upgrade_objects.new_daemon(settings.RELEASED, registry)
    upgrade_recording.restore_data_root(reader)
    reader.start()
    with closing(reader):
        answers = describe_objects(reader.docker.api)
        assert answers["/containers/unattended/json"]["State"]["ExitCode"] == 9
        upgrade_recording.write("answers.json", answers, reader)


def test_record_the_keys_of_every_route(registry):
    daemon = upgrade_objects.new_daemon(settings.RELEASED, registry)
    daemon.start()
    with closing(daemon):
        upgrade_recording.write("keys.json", call_every_route(daemon, registry), daemon)
