"""Today's daemon against what was recorded from the last release, in `compat-tests/released/`.

This is the quick form of test_upgrade.py: it needs no released binary, and has no old runners.
"""

from contextlib import closing
from types import SimpleNamespace

import pytest

from harness import settings, upgrade_objects, upgrade_recording
from harness.upgrade_answers import assert_keys_kept, assert_values_kept, describe_objects
from harness.upgrade_routes import call_every_route, served_routes

pytestmark = pytest.mark.ours
# These have no JSON to compare. The tests with buildx call them.
GRPC_ROUTES = {"POST /grpc", "POST /session"}
# These succeed only on KVM, where test_upgrade.py compares their answers.
KVM_ROUTES = {
    "POST /containers/{name}/checkpoints",
    "DELETE /containers/{name}/checkpoints/{item}",
}


@pytest.fixture
def reopened(registry):
    """Today's daemon on the recorded data root."""
    daemon = upgrade_objects.new_daemon(settings.BULKHEAD, registry)
    upgrade_recording.restore_data_root(daemon)
    daemon.start()
    with closing(daemon):
        yield daemon


@pytest.fixture(scope="module")
def keys(registry):
    """The key paths of every route's answers, as recorded and as they are today."""
    daemon = upgrade_objects.new_daemon(settings.BULKHEAD, registry)
    daemon.start()
    with closing(daemon):
        today = call_every_route(daemon, registry)
    return SimpleNamespace(released=upgrade_recording.read("keys.json", daemon), today=today)


def assert_recorded_answers(daemon):
    recorded = upgrade_recording.read("answers.json", daemon)
    assert_values_kept(recorded, describe_objects(daemon.docker.api))


def test_recorded_objects_give_the_recorded_answers(reopened):
    assert_recorded_answers(reopened)


def test_records_lose_nothing_when_they_are_written_again(reopened):
    for name in reopened.docker("ps", "-a", "--format={{.Names}}").split():
        reopened.docker("rename", name, "renamed")
        reopened.docker("rename", "renamed", name)
    reopened.stop()
    reopened.start()
    assert_recorded_answers(reopened)


def test_recorded_build_cache_has_every_step(reopened):
    image_id = reopened.docker("inspect", "--format={{.Id}}", "built")
    built = upgrade_objects.build(reopened.docker)
    assert (built.id, set(built.cached)) == (image_id, {True})


def test_recorded_container_starts_with_its_options_secret_and_volume(reopened):
    assert upgrade_objects.run_options_container(reopened.docker) == upgrade_objects.OPTIONS_SHOWN


def test_no_answer_has_lost_a_key(keys):
    assert_keys_kept(keys.released, keys.today)


def test_every_route_is_called_with_success(keys):
    succeeded = {
        request.partition(" (")[0]
        for request, paths in keys.today.items()
        if any(path.startswith(("status 1", "status 2")) for path in paths)
    }
    assert succeeded == served_routes() - KVM_ROUTES - GRPC_ROUTES
