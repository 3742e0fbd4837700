"""A real distribution, several hundred megabytes in several layers."""

import pytest

from harness import debian, images, processes, settings

TIMEOUT_FACTOR = 8


@pytest.fixture(scope="module")
def pulled(module_docker, registry):
    layers = debian.layers(settings.CACHE / "debian-layers")
    name = registry.publish(images.Image(layers))
    module_docker("pull", name, timeout_factor=TIMEOUT_FACTOR)
    return name


def test_python_runs_from_a_multi_layer_debian_image(docker, pulled):
    script = "import decimal, json; print(json.dumps([int(decimal.Decimal(6) * 7)]))"
    assert docker("run", "--rm", pulled, "python3", "-c", script) == "[42]"
    assert int(docker("image", "inspect", "--format={{.Size}}", pulled)) > 100 << 20


@pytest.mark.slow
@pytest.mark.ours
def test_daemon_stays_under_100_mebibytes_throughout_the_pull(new_daemon, pulled):
    # The shared daemon's peak would be that of whichever tests it has served before.
    daemon = new_daemon()
    daemon.docker("pull", pulled, timeout_factor=TIMEOUT_FACTOR)
    assert 0 < processes.mebibytes(daemon.process.pid, "VmHWM") < 100
