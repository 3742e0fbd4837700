"""Fills a data root with objects of every kind, for another version of the daemon to open.

Their images are only a few kilobytes, so that the data root can be recorded in the repository. They
have links to a busybox that is not in them: each container binds it from the host.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from harness import archives, building, images, mounts
from harness.client import Container, Docker
from harness.daemon import Daemon
from harness.registry import Registry

SECRET = "open-sesame"
SECOND = 10**9
MIB = 1 << 20

DOCKERFILE = """
FROM base
ARG VERSION=1
ENV VERSION=$VERSION
LABEL stage=built
COPY --chown=1000:50 note /note
EXPOSE 8080
VOLUME /cache
HEALTHCHECK --interval=5s --retries=2 CMD true
ONBUILD LABEL child=true
STOPSIGNAL SIGINT
SHELL ["/bin/sh", "-ec"]
ENTRYPOINT ["cat"]
"""

FILL_VOLUME = """
cd /files
mkdir private; chown 1000:50 private; chmod 2750 private
echo kept >file; chown 1000:29 file; chmod 4754 file
ln file hard; ln -s file soft; chown -h 7:8 soft; mkfifo -m 640 pipe
"""
LIST_VOLUME = "cd /files; stat -c '%n %A %u:%g' *; stat -c %h hard; readlink soft; cat soft"
VOLUME_LISTING = [
    "file -rwsr-xr-- 1000:29",
    "hard -rwsr-xr-- 1000:29",
    "pipe prw-r----- 0:0",
    "private drwxr-s--- 1000:50",
    "soft lrwxrwxrwx 7:8",
    "2",
    "file",
    "kept",
]
# The container called "options" runs this, and so shows whether its options took effect.
SHOW_OPTIONS = f"""
echo $TOKEN $COLOUR $(hostname) $(id -u) $PWD $(ulimit -n) $(cat /sys/fs/cgroup/memory.max)
{LIST_VOLUME}
"""
OPTIONS_SHOWN = [f"{SECRET} blue box 1000 /tmp 512 {256 * MIB}", *VOLUME_LISTING]

NETWORK = {
    "Name": "back",
    "Attachable": True,
    "Labels": {"tier": "back"},
    "Options": {"note": "kept"},
    "IPAM": {
        "Config": [
            {
                "Subnet": "10.99.0.0/24",
                "Gateway": "10.99.0.254",
                "IPRange": "10.99.0.0/25",
                "AuxiliaryAddresses": {"printer": "10.99.0.5"},
            }
        ]
    },
}


def new_daemon(program: Path, registry: Registry, start_settings: str = "") -> Daemon:
    """Returns a daemon that has not been started, with what its objects need in its home.

    That is the directory `host`, which has busybox, and a key for secrets. The key is always the
    same, so that recorded secrets open.
    """
    daemon = Daemon(registry.url, config=start_settings)
    daemon.program = [str(program)]
    # The label shows in the keys of answers, so it must not be random.
    daemon.docker.label = "upgrade"
    key = daemon.home / "secret.key"
    key.write_bytes(bytes(range(32)))
    daemon.config.write_text(f'secret-key-file = "{key}"\n{daemon.config.read_text()}')
    (daemon.home / "host").mkdir()
    shutil.copy("/bin/busybox", daemon.home / "host")
    mounts.chown_to_engine_user(daemon.home)
    return daemon


def switch_to(program: Path, daemon: Daemon) -> None:
    """Stops the daemon, and starts `program` on the same data root and socket."""
    daemon.stop()
    daemon.program = [str(program)]
    daemon.start()


def busybox_bind(daemon: Daemon) -> str:
    return f"{daemon.home}/host:/host:ro"


def base_image() -> images.Image:
    applets = "cat chmod chown hostname id ln mkdir mkfifo readlink rm sh sleep stat true"
    layer = images.layer(
        images.directory("bin"),
        *(images.symlink(f"bin/{applet}", "/host/busybox") for applet in applets.split()),
        images.directory("etc"),
        images.file("etc/passwd", images.PASSWD),
        images.file("etc/group", images.GROUP),
        images.file("etc/motd", "welcome\n"),
        images.directory("tmp", 0o1777),
    )
    history = [{"created": "2020-09-13T12:26:40Z", "created_by": "tar", "comment": "links"}]
    return images.Image([layer], {"Cmd": ["sh"], "Labels": {"stage": "base"}}, history=history)


def build(docker: Docker) -> building.BuildResult:
    return building.build(docker, DOCKERFILE, images.file("note", "copied\n"), t="built")


def every_option(daemon: Daemon) -> dict[str, Any]:
    """Returns a create request with all the options that go together.

    It needs the image `base`, the network `back` and the volume `files`.
    """
    mount_objects = [
        {
            "Type": "bind",
            "Source": f"{daemon.home}/host",
            "Target": "/bound",
            "ReadOnly": True,
            "Consistency": "cached",
            "BindOptions": {"Propagation": "rslave", "CreateMountpoint": True},
        },
        {
            "Type": "volume",
            "Target": "/anonymous",
            "VolumeOptions": {"NoCopy": True, "Labels": {"made": "by a mount"}},
        },
        {
            "Type": "tmpfs",
            "Target": "/memory",
            "TmpfsOptions": {"SizeBytes": MIB, "Mode": 0o700, "Options": [["exec"]]},
        },
    ]
    host_config = {
        "Annotations": {"note": "kept"},
        "Binds": [busybox_bind(daemon), "files:/files:nocopy", f"{daemon.socket}:/docker.sock"],
        "CapAdd": ["NET_ADMIN"],
        "CapDrop": ["MKNOD"],
        "ConsoleSize": [30, 100],
        "ContainerIDFile": "/id",
        "CpuPeriod": 100_000,
        "CpuQuota": 100_000,
        "CpuShares": 512,
        "CpusetCpus": str(min(os.sched_getaffinity(0))),
        "DnsOptions": ["ndots:2"],
        "DnsSearch": ["example.test"],
        "ExtraHosts": ["printer:10.99.0.5"],
        "GroupAdd": ["audio"],
        "Init": True,
        "IpcMode": "shareable",
        "Isolation": "default",
        "LogConfig": {"Type": "local", "Config": {"max-size": "1m", "max-file": "2"}},
        "MaskedPaths": ["/proc/kcore"],
        "Memory": 256 * MIB,
        "MemoryReservation": 128 * MIB,
        "MemorySwap": 512 * MIB,
        "Mounts": mount_objects,
        "NetworkMode": "back",
        "OomScoreAdj": 100,
        "PidsLimit": 64,
        "PortBindings": {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": ""}]},
        "ReadonlyPaths": ["/proc/sys"],
        "ReadonlyRootfs": True,
        "RestartPolicy": {"Name": "on-failure", "MaximumRetryCount": 3},
        "SecurityOpt": ["no-new-privileges"],
        "ShmSize": 32 * MIB,
        "StorageOpt": {"size": "1g"},
        "Sysctls": {"net.ipv4.ip_forward": "1"},
        "Tmpfs": {"/scratch": "size=1m"},
        "Ulimits": [{"Name": "nofile", "Soft": 512, "Hard": 1024}],
        "UsernsMode": "host",
        "VolumeDriver": "local",
    }
    endpoint = {
        "Aliases": ["alias"],
        "DriverOpts": {"note": "kept"},
        "IPAMConfig": {"IPv4Address": "10.99.0.200"},
        "Links": ["plain:other"],
        "MacAddress": "02:00:00:00:00:07",
    }
    return {
        "Image": "base",
        "Entrypoint": ["sh", "-c"],
        "Cmd": [SHOW_OPTIONS],
        "Env": ["COLOUR=blue", f"TOKEN={SECRET}"],
        "ExposedPorts": {"80/tcp": {}, "53/udp": {}},
        "Hostname": "box",
        "Domainname": "example.test",
        "Healthcheck": {
            "Test": ["CMD", "true"],
            "Interval": 60 * SECOND,
            "Timeout": 50 * SECOND,
            "StartPeriod": 40 * SECOND,
            "StartInterval": SECOND,
            "Retries": 4,
        },
        "Labels": {
            daemon.docker.label: "",
            "bulkhead.egress": "example.test,*.example.test:443,192.0.2.0/24",
            "bulkhead.idle-timeout": "1h",
            "bulkhead.restart-unhealthy": "true",
            "bulkhead.secret-env": "TOKEN",
            # The recorded container must not expire.
            "bulkhead.ttl": "800000h",
        },
        "OnBuild": ["LABEL child=true"],
        "Shell": ["/bin/sh", "-ec"],
        "StopSignal": "SIGUSR1",
        "StopTimeout": 20,
        "User": "alice:staff",
        "WorkingDir": "/tmp",
        "HostConfig": host_config,
        "NetworkingConfig": {"EndpointsConfig": {"back": endpoint}},
    }


def _post(docker: Docker, route: str, body: Any, **query: Any) -> None:
    reply = docker.api.post(route, body, **query)
    if reply.status != 201:
        raise AssertionError(f"POST {route}: {reply.status} {reply.body!r}")


def _create_images(docker: Docker, registry: Registry) -> None:
    registry.publish(base_image(), "library/base")
    docker("pull", "base")
    docker("tag", "base", "example.test/team/base:tagged")
    loaded = images.Image(base_image().layers, {"Cmd": ["loaded"]})
    docker("load", stdin=archives.classic((loaded, ["loaded:1"])))
    assert build(docker).id


def _create_containers(daemon: Daemon) -> None:
    docker = daemon.docker
    docker.create("--name=plain", "base")
    _post(docker, "/containers/create", every_option(daemon), name="options")

    script = f"{FILL_VOLUME}\necho new >/added; rm /etc/motd; echo out; echo err >&2; exit 7"
    volumes = (f"-v{busybox_bind(daemon)}", "-vfiles:/files:nocopy")
    finished = docker.start("--name=finished", *volumes, "base", "sh", "-c", script)
    assert finished.wait() == 7, finished.logs()
    docker("commit", "--author=Alice", "--message=saved", "finished", "committed")

    # These have the options that conflict with those of `every_option`.
    docker.create(
        *("--name=interactive", "-it", "--rm", "--privileged", "--cpus=0.5", "--log-driver=none"),
        *("--network=none", "--volumes-from=finished:ro", "committed"),
    )
    docker.create(
        *("--name=linked", "--link=plain:other", "--dns=192.0.2.1", "-P", "--restart=always"),
        "--mount=type=volume,source=files,target=/part,volume-subpath=private,volume-nocopy",
        *("-vdevice:/device:nocopy", "loaded:1"),
    )
    docker("network", "connect", "--alias=inside", "inner", "linked")


def create_objects(daemon: Daemon, registry: Registry) -> None:
    """Makes images, a build cache, volumes, networks, and containers that are not running."""
    docker = daemon.docker
    _create_images(docker, registry)
    docker("volume", "create", "--label=holds=files", "files")
    device = ("-otype=none", "-oo=bind", f"-odevice={daemon.home}/device")
    (daemon.home / "device").mkdir()
    docker("volume", "create", *device, "device")
    _post(docker, "/networks/create", NETWORK)
    docker("network", "create", "--internal", "inner")
    _create_containers(daemon)


def run_options_container(docker: Docker) -> list[str]:
    """Starts the container that has every option, and returns its output: see `OPTIONS_SHOWN`."""
    docker("start", "options")
    container = Container(docker, "options")
    container.wait()
    return container.logs().splitlines()
