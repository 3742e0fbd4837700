"""What the user of a hardened container can write to."""

import io
import subprocess
import zipfile

import pytest

from harness import images, mounts

pytestmark = pytest.mark.ours
READ_ONLY = "Read-only file system"


@pytest.fixture(scope="module")
def docker(module_daemon):
    return module_daemon(config='profile = "hardened"\n[resources]\nmax-disk = "128m"').docker


@pytest.mark.slow
def test_home_and_working_directory_are_the_users_and_outlast_a_restart(docker):
    container = docker.idle("-w/work/project")
    assert container.sh("echo $HOME; stat -c %u . ~").split() == ["/home/sandbox", "65534", "65534"]
    for directory in (".", "~", "/tmp"):
        script = f"printf '#!/bin/sh\\necho ran' >{directory}/s && chmod +x {directory}/s"
        assert container.sh(f"{script} && {directory}/s") == "ran"
    for path in ("/file", "/work/file", "/home/file", "/bin/sh"):
        assert READ_ONLY in container.try_sh(f"touch {path}", "-uroot").err
    assert "No space left" in container.try_sh("dd if=/dev/zero of=$HOME/big bs=1M count=200").err
    container.sh("rm ~/big")
    docker("restart", container.id)
    assert container.sh("./s; ~/s").split() == ["ran", "ran"]


def test_files_are_copied_both_ways_whether_or_not_it_runs(docker, scratch):
    container = docker.create("-w/work", "busybox", "sh", "-c", "echo b >>d/f; cp d/f ~; sleep 999")
    source = mounts.tree({"d/f": "a\n"}) / "d"
    docker("cp", str(source), f"{container.id}:/work")
    assert "read-only" in docker.attempt("cp", str(source), f"{container.id}:/tmp").err
    docker("start", container.id)
    for directory in ("/tmp", "/home/sandbox"):
        docker("cp", str(source), f"{container.id}:{directory}")
        container.sh(f"echo c >>{directory}/d/f")
    container.sh("ln -s /bin out")
    for directory in ("/", "/bin", "/work/out/"):
        assert "read-only" in docker.attempt("cp", str(source), f"{container.id}:{directory}").err
    docker("cp", f"{container.id}:/tmp/d/f", f"{scratch}/tmp")
    docker("kill", container.id)
    docker("cp", f"{container.id}:/home/sandbox/f", f"{scratch}/home")
    assert [(scratch / name).read_text() for name in ("tmp", "home")] == ["a\nc\n", "a\nb\n"]


def test_what_the_image_has_stays_read_only(docker, hub):
    own = {"uid": 7, "gid": 7}
    layer = images.layer(
        images.file("etc/passwd", "app:x:7:7::/users/app:/bin/sh\n"),
        images.directory("users/app", **own),
        images.file("users/app/.profile", "kept", **own),
        images.directory("app", **own),
    )
    container = docker.idle(image=hub(images.busybox(layer, User="app", WorkingDir="/app")))
    assert container.sh("echo $HOME; touch ~/new; cat ~/.profile").split() == ["/users/app", "kept"]
    for script in ("echo >~/.profile", "touch /app/new"):
        assert READ_ONLY in container.try_sh(script).err
    assert container.try_sh("rm ~/.profile").code != 0


@pytest.mark.parametrize(
    "options", ["-w/home/sandbox/a/b", "-w/tmp/a", "-eHOME=/a -w/a", "-v/a -w/b"]
)
def test_other_places_for_the_two_work_too(docker, options):
    assert (
        docker("run", "--rm", *options.split(), "busybox", "sh", "-c", "touch a ~/b; ls a") == "a"
    )


def native_wheel(directory):
    """Writes a wheel whose package loads a shared library of its own."""
    compiler = ["gcc", "-shared", "-nostdlib", "-x", "c", "-o", directory / "native.so", "-"]
    subprocess.run(compiler, input=b"int answer(void) { return 42; }", check=True)
    info, library = "native-1.dist-info", "ctypes.CDLL(__path__[0] + '/native.so')"
    files = {
        "native/native.so": (directory / "native.so").read_bytes(),
        "native/__init__.py": f"import ctypes\nprint({library}.answer())",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: native\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n",
        f"{info}/RECORD": "",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    path = directory / "native-1-py3-none-linux_x86_64.whl"
    path.write_bytes(buffer.getvalue())
    return path


@pytest.mark.slow
def test_pip_installs_a_wheel_with_native_code_for_the_user(docker, agent_image, scratch):
    docker("pull", agent_image, timeout_factor=8)
    container = docker.idle("-w/work", "-ePIP_BREAK_SYSTEM_PACKAGES=1", image=agent_image)
    docker("cp", str(native_wheel(scratch)), f"{container.id}:/work")
    container.sh("pip install --user --no-index --disable-pip-version-check *.whl")
    assert container.sh("python3 -c 'import native'") == "42"
