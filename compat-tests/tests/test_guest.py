"""What monitors, tracing libraries and runtimes look for in a container."""

import pytest

from harness import debian, images, settings


def test_container_finds_its_id_among_its_mounts(shared):
    assert f"/containers/{shared.id}/hostname /etc/hostname " in shared.sh(
        "cat /proc/self/mountinfo"
    )


@pytest.mark.ours
def test_kernel_has_the_files_that_monitors_read(shared):
    paths = [f"/proc/self/{name}" for name in ("io", "schedstat", "numa_maps", "smaps_rollup")]
    paths += ["/proc/1/task/1/children", "/proc/pressure/cpu", "/proc/swaps", "/proc/schedstat"]
    paths += ["/sys/fs/cgroup/memory.pressure", "/sys/devices/system/node/online"]
    assert (
        shared.sh(f"for path in {' '.join(paths)}; do cat $path >/dev/null || echo $path; done")
        == ""
    )
    controllers = {line.split()[0] for line in shared.sh("cat /proc/cgroups").splitlines()}
    assert controllers >= {"cpuset", "cpu", "cpuacct", "blkio", "memory", "pids"}


@pytest.mark.runtimes
def test_jvm_sizes_itself_by_the_containers_limits(docker, registry):
    packages = debian.layers(settings.CACHE / "java-layers")
    image = registry.publish(images.Image([*packages, images.busybox_layer()]))
    script = "/usr/lib/jvm/default-java/bin/java -Xlog:gc+init -version"
    limits = ("--memory=600m", "--cpus=1")
    log = docker("run", *limits, image, "sh", "-c", script, timeout_factor=8)
    assert ("1 available" in log, "Memory: 600M" in log) == (True, True)
