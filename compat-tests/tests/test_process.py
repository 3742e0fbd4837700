"""What the command finds around itself: its user, environment, files and privileges."""

import time

import pytest

from harness import images

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Docker's default set, and single capabilities, as the masks that /proc/PID/status shows.
DEFAULT_CAPABILITIES = 0xA80425FB
CHOWN, NET_ADMIN, SYS_ADMIN = 1 << 0, 1 << 12, 1 << 21


def status_of_pid_one(container, field):
    return container.sh(f"grep ^{field}: /proc/1/status").split()[1:]


def environment_of_pid_one(container):
    pairs = container.sh("cat /proc/1/environ").strip("\0").split("\0")
    return dict(pair.split("=", 1) for pair in pairs)


@pytest.fixture(scope="module")
def as_alice(module_docker):
    return module_docker.idle(
        "-ualice", "--group-add=audio", "--group-add=777", "-w/new/place", "-eA=b c"
    )


@pytest.fixture(scope="module")
def tuned(module_docker):
    return module_docker.idle(
        *("--hostname=tuned", "--read-only", "--tmpfs=/scratch:size=2m", "--shm-size=8m"),
        *("--ulimit=nofile=123:456", "--sysctl=net.core.somaxconn=321"),
        *("--cap-add=NET_ADMIN", "--cap-drop=CHOWN", "--security-opt=no-new-privileges"),
    )


def test_default_environment_is_path_hostname_and_home(shared):
    wanted = {"PATH": DEFAULT_PATH, "HOSTNAME": shared.id[:12], "HOME": "/root"}
    assert environment_of_pid_one(shared) == wanted


def test_environment_has_the_given_variables_and_the_users_home(as_alice):
    environment = environment_of_pid_one(as_alice)
    assert (environment["A"], environment["HOME"]) == ("b c", "/home/alice")


def test_named_user_gets_its_own_groups_and_the_added_ones(as_alice):
    assert status_of_pid_one(as_alice, "Uid") == ["1000"] * 4
    assert set(status_of_pid_one(as_alice, "Groups")) == {"29", "50", "777", "1000"}


def test_missing_working_directory_is_created(as_alice):
    assert as_alice.sh("readlink /proc/1/cwd") == "/new/place"


def test_exec_inherits_the_user_directory_and_environment(as_alice):
    assert as_alice.sh("echo $(id -un) $PWD $A") == "alice /new/place b c"


def test_exec_overrides_the_user_directory_and_environment(as_alice):
    assert as_alice.sh("echo $(id -un) $PWD $A", "-uroot", "-w/tmp", "-eA=z") == "root /tmp z"


def test_user_and_group_may_be_names_or_numbers(shared):
    users = ("alice:audio", "1000", "4242", "4242:43")
    found = [shared.sh("echo $(id -u):$(id -g) $HOME", f"-u{user}") for user in users]
    assert found == ["1000:29 /home/alice", "1000:1000 /home/alice", "4242:0 /", "4242:43 /"]


def test_non_root_user_can_reopen_its_streams_by_path(docker):
    script = "echo out >/dev/stdout; echo err >/dev/stderr"
    result = docker.attempt("run", "-ualice", "--entrypoint=sh", "busybox", "-c", script)
    assert (result.code, result.stdout, result.stderr) == (0, b"out\n", b"err\n")


def test_non_root_user_can_listen_on_port_80_of_loopback(as_alice):
    assert "ID=1" in as_alice.sh(
        "echo ID=1 >/tmp/page; httpd -p 127.0.0.1:80 -h /tmp >/dev/null 2>&1"
        " && wget -qO- http://localhost/page"
    )


def test_every_group_may_ping(shared):
    assert shared.sh("cat /proc/sys/net/ipv4/ping_group_range").split() == ["0", "2147483647"]


def test_non_root_user_has_no_capabilities(as_alice):
    assert int(status_of_pid_one(as_alice, "CapEff")[0], 16) == 0


def test_root_has_dockers_default_capabilities(shared):
    assert int(status_of_pid_one(shared, "CapEff")[0], 16) == DEFAULT_CAPABILITIES


def test_capabilities_can_be_added_and_dropped(tuned):
    wanted = (DEFAULT_CAPABILITIES | NET_ADMIN) & ~CHOWN
    assert int(status_of_pid_one(tuned, "CapEff")[0], 16) == wanted


def test_no_new_privileges_is_set_only_on_request(shared, tuned):
    assert [status_of_pid_one(one, "NoNewPrivs") for one in (shared, tuned)] == [["0"], ["1"]]


def test_kernel_settings_are_read_only_by_default(shared):
    assert "Read-only file system" in shared.try_sh("echo 1 >/proc/sys/net/core/somaxconn").err


def test_hostname_is_set_and_written_to_etc(tuned):
    assert tuned.sh("hostname; cat /etc/hostname").split() == ["tuned", "tuned"]


def test_read_only_root_refuses_writes(tuned):
    assert "Read-only file system" in tuned.try_sh("touch /file").err


def test_tmpfs_is_writable_up_to_its_size(tuned):
    result = tuned.try_sh("head -c 3000000 /dev/zero >/scratch/file; wc -c </scratch/file")
    assert result.out == str(2 << 20)


def test_shm_size_defaults_to_64_mebibytes_and_can_be_set(shared, tuned):
    script = "echo $(($(stat -fc '%b * %S' /dev/shm) >> 20))"
    assert (shared.sh(script), tuned.sh(script)) == ("64", "8")


def test_ulimit_applies_to_the_command_and_to_execs(tuned):
    assert tuned.sh("grep 'open files' /proc/1/limits").split()[3:5] == ["123", "456"]
    assert tuned.sh("ulimit -n") == "123"


def test_sysctl_is_applied(tuned):
    assert tuned.sh("cat /proc/sys/net/core/somaxconn") == "321"


def test_usual_devices_exist(shared):
    wanted = {"null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "fd", "stdin"}
    assert wanted <= set(shared.sh("ls /dev").split())


@pytest.mark.smoke
def test_clock_agrees_with_the_hosts(shared):
    before = time.time()
    inside = int(shared.sh("date +%s"))
    assert before - 3 <= inside <= time.time() + 3


def test_image_with_no_shell_or_etc_runs_as_a_numeric_user(docker, registry):
    lone_program = images.layer(images.busybox_binary("opt/cat"))
    name = registry.publish(images.Image([lone_program], {"Env": ["PATH=/opt"], "User": "7:8"}))
    supplied = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/mtab", "/.dockerenv")
    output = docker("run", "-hbare", name, "cat", *supplied, "/proc/self/status")
    for text in ("localhost", "bare\n", "proc /proc proc", "Uid:\t7\t", "Gid:\t8\t"):
        assert text in output


def test_supplied_files_replace_symlinks_of_the_image(docker, registry):
    links = (
        images.symlink(f"etc/{name}", "/absent/x") for name in ("hosts", "hostname", "resolv.conf")
    )
    name = registry.publish(images.busybox(images.layer(*links)))
    output = docker(
        "run", "-hlinked", name, "cat", "/etc/resolv.conf", "/etc/hosts", "/etc/hostname"
    )
    assert ("localhost" in output, output.endswith("linked")) == (True, True)


@pytest.mark.ours
def test_privileged_means_the_whole_guest_and_nothing_of_the_host(docker, scratch):
    container = docker.idle("--privileged")
    assert int(status_of_pid_one(container, "CapEff")[0], 16) & SYS_ADMIN
    assert container.sh("mount -t tmpfs none /tmp && ls /dev/vda") == "/dev/vda"
    assert container.try_sh(f"ls -d {scratch} /proc/*/root{scratch}").out == ""
