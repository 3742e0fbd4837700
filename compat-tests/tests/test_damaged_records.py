"""Records that cannot be decoded, and anonymous volumes that a killed daemon leaves behind."""

import sqlite3
from contextlib import closing

import pytest

from harness import images
from harness.mounts import chown_to_engine_user

pytestmark = pytest.mark.ours


def edit_database(daemon, statement, *values):
    """Stops the daemon, runs a statement on its database, and returns the rows."""
    daemon.stop()
    with closing(sqlite3.connect(daemon.data / "records/bulkhead.db")) as database, database:
        rows = database.execute(statement, values).fetchall()
    chown_to_engine_user(daemon.data / "records")
    daemon.start()
    return rows


def damage(daemon, table, key="%"):
    """Appends a byte that is neither JSON nor UTF-8 to the records whose keys are like `key`."""
    edit_database(daemon, f"UPDATE {table} SET record = record || x'ff' WHERE key LIKE ?", key)


def mend(daemon):
    daemon.stop()
    for path in daemon.files("records/damaged"):
        path.write_bytes(path.read_bytes()[:-1])
    daemon.start()


def warnings(daemon):
    return " ".join(daemon.docker.api.get("/info").json["Warnings"])


@pytest.mark.slow
def test_damaged_container_is_named_and_keeps_its_files_until_it_is_mended(new_daemon, hub):
    daemon = new_daemon()
    docker = daemon.docker
    image = hub(images.busybox(images.novel_layer()))
    script = "cat /file /v/file; echo own >/file; echo volume >/v/file"
    damaged = docker.start("-v/v", image, "sh", "-c", script)
    damaged.wait()
    sound = docker.create("busybox")
    docker("rmi", "--force", image)

    damage(daemon, "containers", damaged.id)
    assert docker.listed() == [sound.id]
    assert damaged.id in daemon.log.read_text()
    for kind in ("volume", "image"):
        assert damaged.id in docker.attempt(kind, "prune", "--force").err
    # A second start must spare the files too, although the database no longer has the record.
    daemon.stop()
    daemon.start()
    assert f"records/damaged/containers/{damaged.id}" in warnings(daemon)

    mend(daemon)
    assert docker("start", "--attach", damaged.id).split() == ["own", "volume"]
    assert "damaged" not in warnings(daemon)


@pytest.mark.slow
def test_daemon_serves_with_every_kind_of_record_damaged(new_daemon):
    daemon = new_daemon()
    docker = daemon.docker
    docker("run", "--rm", "-vkept:/v", "busybox", "sh", "-c", "echo kept >/v/file")
    docker("network", "create", "own")
    blobs = daemon.files("blobs")
    tables = ("layers", "images", "image_references", "volumes", "networks", "settings")
    for table in tables:
        damage(daemon, table)
    assert [table for table in tables if f"of {table} is damaged" not in warnings(daemon)] == []
    assert daemon.files("blobs") == blobs
    assert docker("run", "--rm", "-vkept:/v", "busybox", "cat", "/v/file") == "kept"


def test_anonymous_volume_is_marked_only_while_it_has_no_container(new_daemon):
    daemon = new_daemon()
    docker = daemon.docker
    kept, removed = (docker.create("--mount=dst=/v,volume-nocopy", "busybox") for _ in range(2))
    (volume,) = (mount["Name"] for mount in kept.inspect()["Mounts"])
    docker("rm", kept.id)
    docker("rm", "--volumes", removed.id)
    assert edit_database(daemon, "SELECT * FROM orphan_volumes") == []
    assert docker("volume", "ls", "--quiet") == volume
    # This is what a daemon leaves if it is killed between a container's removal and its volume's.
    edit_database(daemon, "INSERT INTO orphan_volumes VALUES (?, ?)", volume, f'"{volume}"')
    assert docker("volume", "ls", "--quiet") == ""
