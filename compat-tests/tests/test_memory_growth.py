"""A VM's memory grows with what its containers need."""

import pytest

pytestmark = pytest.mark.ours
# The MiB that these VMs start with.
START = 256


def hog(mebibytes):
    """Returns a command that fills this much memory, which it gets in one allocation."""
    return f"dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1"


def total(container):
    return int(container.sh("grep MemTotal /proc/meminfo").split()[1]) >> 10


@pytest.fixture(scope="module")
def small(module_daemon):
    return module_daemon(config=f"[start]\npool-size = 1\nmemory-mib = {START}\n").docker


@pytest.mark.smoke
def test_one_allocation_larger_than_the_vm_succeeds(small):
    container = small.idle()
    assert total(container) <= START
    container.sh(hog(400))
    assert total(container) > 400


@pytest.mark.slow
def test_cached_files_do_not_grow_it(small):
    container = small.idle()
    container.sh("dd if=/dev/zero of=/file bs=1M count=400 && cat /file >/dev/null")
    assert total(container) <= START


@pytest.mark.slow
def test_update_grows_it_and_the_new_limit_holds(small):
    container = small.idle("-m64m", "--memory-swap=64m")
    small("update", "-m600m", "--memory-swap=600m", container.id)
    container.sh(hog(500))
    assert container.try_sh(hog(700)).code == 137


@pytest.mark.slow
def test_joiners_limit_is_added_to_its_owners(small):
    owner = small.idle("-m100m")
    small("run", f"--network=container:{owner.id}", "-m600m", "busybox", *hog(500).split())
    assert owner.state["Running"]


def test_stats_give_the_hosts_memory_as_the_limit(small):
    stats = small.api.get(f"{small.idle().route}/stats", stream=0, **{"one-shot": 1}).json
    assert stats["memory_stats"]["limit"] == small.api.get("/info").json["MemTotal"]


@pytest.mark.slow
def test_policy_bounds_it(new_daemon):
    config = f'[resources]\nmax-memory = "400m"\n[start]\npool-size = 0\nmemory-mib = {START}\n'
    container = new_daemon(config=config).docker.idle()
    container.sh(hog(300))
    assert container.try_sh(hog(500)).code != 0


@pytest.mark.runtimes
def test_container_with_no_limit_uses_more_than_the_usual_vm_has(docker):
    fill = "dd if=/dev/zero of=/m/file bs=1M count=5000 2>/dev/null; stat -c %s /m/file"
    options = ("--tmpfs=/m:size=6g", "busybox", "sh", "-c", fill)
    assert docker("run", *options, timeout_factor=8) == str(5000 << 20)
