"""A stock dockerd in a privileged container, and the rest of what NET_ADMIN gives."""

import pytest

from harness import debian, images, network, settings
from harness.network import OUTSIDE, PORT, ask, published

pytestmark = pytest.mark.runtimes
# dockerd and its CLI are large programs, and slow under emulation.
SLOW = 3
# Debian's package makes these links as it is configured, which an extracted one never is.
LINKS = images.layer(
    *(images.symlink(f"usr/sbin/{name}", "xtables-nft-multi") for name in ("iptables", "ip6tables"))
)


@pytest.fixture(scope="module")
def image(registry):
    packages = debian.layers(settings.CACHE / "docker-layers")
    tools = [network.probe_image().layers[-1], LINKS]
    return registry.publish(images.Image([images.busybox_layer(), *packages, *tools]))


@pytest.fixture(scope="module")
def outer(module_docker, module_volume, image):
    """A container whose dockerd has the image `inner`."""
    # Under cgroup v2 a group that hands out controllers must hold no process, so the official
    # image moves its own into a child group too.
    script = """
        cd /sys/fs/cgroup
        if [ -e cgroup.controllers ]; then
            mkdir init && echo $$ >init/cgroup.procs
            for name in $(cat cgroup.controllers); do echo +$name >cgroup.subtree_control; done
        fi
        exec dockerd 2>&1
    """
    options = ("--privileged", f"-v{module_volume()}:/var/lib/docker", f"-p{PORT}")
    module_docker("pull", image, timeout_factor=SLOW)
    container = module_docker.start(*options, image, "sh", "-c", script)
    container.await_log("API listen on")
    sh(container, "tar c /bin/busybox /bin/sh /bin/probe | docker import - inner")
    return container


def sh(container, script):
    return container.docker("exec", container.id, "sh", "-ec", script, timeout_factor=SLOW)


def test_dockerd_has_overlay2_and_every_limit(outer):
    shown = "{{.Driver}} {{.MemoryLimit}} {{.CPUCfsQuota}} {{.PidsLimit}} {{.IPv4Forwarding}}"
    assert sh(outer, f"docker info -f '{shown}'") == "overlay2 true true true true"


def test_inner_container_changes_and_removes_its_images_files(outer):
    change = "busybox mkdir /d; echo new >/d/f; busybox chown 5:6 /d/f; busybox rm /bin/probe"
    sh(outer, f"docker run --name changed inner sh -ec '{change}'; docker commit changed next")
    look = "busybox cat /d/f; busybox stat -c %u:%g /d/f; busybox ls /bin"
    assert sh(outer, f"docker run --rm next sh -c '{look}'").split() == [
        *("new", "5:6", "busybox", "sh")
    ]


def test_inner_port_is_published_all_the_way(outer):
    sh(outer, f"docker run -d --name web -p{PORT}:{PORT} inner probe serve {PORT}")
    sh(outer, "until docker logs web | grep -q ready; do sleep 0.2; done")
    assert ask(None, "upload", "127.0.0.1", published(outer), 1 << 20) == str(1 << 20)


def test_inner_containers_find_each_other_by_name(outer):
    sh(outer, "docker network create own")
    sh(outer, f"docker run -d --network own --name db inner probe serve {PORT}")
    assert "1 packets received" in sh(outer, "docker run --network own inner busybox ping -c1 db")


@pytest.mark.ours
def test_inner_container_reaches_the_outside(outer, outside):
    command = f"probe download {OUTSIDE} {outside.port} 1000000"
    assert sh(outer, f"docker run --rm inner {command}") == "1000000"


def test_inner_memory_limit_holds(outer):
    hog = "busybox dd if=/dev/zero of=/dev/null bs=100M count=1"
    assert sh(outer, f"docker run -m32m --memory-swap=32m inner {hog} || echo $?") == "137"


@pytest.mark.ours
def test_kernel_has_all_that_mobys_check_calls_necessary(outer):
    report = sh(outer, "NO_COLOR=1 bash /usr/share/docker.io/contrib/check-config.sh || true")
    necessary = report.partition("Generally Necessary:")[2].partition("Optional Features:")[0]
    assert necessary.count("enabled") > 20
    assert [line for line in necessary.splitlines() if "missing" in line] == []


@pytest.mark.ours
@pytest.mark.parametrize(
    "script",
    [
        "nft add table inet t; nft add chain inet t c '{ type filter hook input priority 0; }'",
        "iptables-legacy -t nat -A POSTROUTING -o eth0 -j MASQUERADE",
        "iptables -A OUTPUT -m owner --uid-owner 5 -m conntrack --ctstate NEW -j REJECT",
        "ip6tables -t mangle -A OUTPUT -m mark --mark 1 -j CONNMARK --save-mark",
        "ip rule add fwmark 1 table 7; ip -6 rule add fwmark 1 table 7",
        "tc qdisc add dev eth0 root netem delay 1ms",
        "for kind in bridge dummy veth; do ip link add type $kind; done",
        "ip link add type vxlan id 1 dstport 4789; ip link add link eth0 type macvlan",
    ],
)
def test_net_admin_is_enough_for(docker, image, script):
    assert docker.attempt("run", "--cap-add=NET_ADMIN", image, "bash", "-ec", script).err == ""


@pytest.mark.ours
def test_wireguard_carries_traffic_between_containers(docker, image):
    ends = [docker.idle("--cap-add=NET_ADMIN", image=image) for _ in range(2)]
    keys = [end.sh("wg genkey | tee /key | wg pubkey") for end in ends]
    for own, other in ((0, 1), (1, 0)):
        peer = f"peer {keys[other]} endpoint {network.address_of(ends[other])}:51820"
        ends[own].sh(f"""
            /bin/ip link add wg0 type wireguard
            wg set wg0 listen-port 51820 private-key /key {peer} allowed-ips 203.0.113.0/24
            /bin/ip address add 203.0.113.{own + 1}/24 dev wg0; /bin/ip link set wg0 up
        """)
    assert "1 packets received" in ends[0].sh("ping -c1 203.0.113.2")
