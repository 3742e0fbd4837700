"""How layers become a root file system."""

import bz2
import gzip
import hashlib
import lzma
import os
import struct
import tarfile

import pytest
import zstandard

from harness import images
from harness.images import Layer, directory, file, hard_link, layer, symlink, tar

LONG_NAME = "long/" + "n" * 200
# A security.capability value that makes CAP_DAC_OVERRIDE and CAP_FOWNER permitted and effective.
# Their bits make the byte 0x0A, a newline, which a parser of PAX records could stop at.
VFS_CAP_REVISION_2, VFS_CAP_FLAGS_EFFECTIVE = 0x02000000, 1
CAPABILITY = struct.pack("<5I", VFS_CAP_REVISION_2 | VFS_CAP_FLAGS_EFFECTIVE, 0x0A, 0, 0, 0)


def in_two_parts(compress):
    """Returns a compressor that writes two concatenated streams, as parallel compressors do."""
    return lambda data: compress(data[:700]) + compress(data[700:])


def lower_layer():
    return layer(
        *(file(name) for name in ("gone", "gone-tree/inner/file", "opaque/old", "merged/old")),
        file("was-directory/inner"),
        file("was-file"),
        symlink("was-link", "merged"),
        file("rewritten", "old"),
    )


def upper_layer():
    capability = {"SCHILY.xattr.security.capability": CAPABILITY.decode()}
    return layer(
        file(".wh.gone"),
        file(".wh.gone-tree"),
        directory("opaque"),
        file("opaque/before"),
        file("opaque/.wh..wh..opq"),
        file("opaque/later"),
        directory("merged", 0o750),
        file("merged/new"),
        file("was-directory"),
        directory("was-file"),
        directory("was-link"),
        file("rewritten", "new"),
        file("orphan/deep/file"),
        file("original", "linked"),
        hard_link("twin", "original"),
        file("setuid", mode=0o6755, uid=70000, gid=34, uname="root", mtime=1234567890),
        directory("dated", mtime=1234567890),
        file("dated/child"),
        file("device", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        file("fifo", type=tarfile.FIFOTYPE),
        file(
            "capable/grep", images.busybox_binary("")[1], mode=0o755, uid=5, pax_headers=capability
        ),
        file(LONG_NAME, "pax"),
    )


def odd_layers():
    """Returns valid but unusual layers: every compression, padding, empty and repeated ones."""

    def marker(name, **options):
        return tar(file(f"odd/{name}", name), **options)

    repeated = layer(file("repeated", "first"))
    return [
        Layer.of(marker("plain", pax_headers={"comment": "global"}) + bytes(30000), bytes),
        Layer.of(marker("gzip")[:1024], in_two_parts(lambda data: gzip.compress(data, mtime=0))),
        Layer.of(marker("zstd"), in_two_parts(zstandard.compress)),
        Layer.of(marker("xz"), lzma.compress),
        Layer.of(marker("bzip2"), bz2.compress),
        Layer.of(b""),
        repeated,
        Layer.of(
            tar(
                file("repeated", "second"),
                file(f"gnu/{LONG_NAME}", "gnu"),
                format=tarfile.GNU_FORMAT,
            )
        ),
        repeated,
        layer(file("odd/empty-value", "empty-value", pax_headers={"uname": "", "comment": ""})),
    ]


@pytest.fixture(scope="module")
def merged(module_docker, registry):
    """A container whose image has `upper_layer` over `lower_layer`."""
    return module_docker.idle(image=registry.publish(images.busybox(lower_layer(), upper_layer())))


@pytest.fixture(scope="module")
def odd(module_docker, registry):
    """A container whose image has the `odd_layers`."""
    return module_docker.idle(image=registry.publish(images.busybox(*odd_layers())))


def test_whiteout_deletes_a_lower_file_or_tree_and_is_itself_unseen(merged):
    assert [name for name in merged.sh("ls -A /").split() if "gone" in name] == []


def test_opaque_marker_hides_only_lower_content_wherever_it_comes(merged):
    assert merged.sh("ls -A /opaque").split() == ["before", "later"]


def test_directory_over_directory_merges_and_takes_the_upper_mode(merged):
    assert merged.sh("ls /merged; stat -c %a /merged").split() == ["new", "old", "750"]


def test_any_other_pairing_replaces(merged):
    kinds = merged.sh("stat -c %F /was-directory /was-file /was-link; cat /rewritten")
    assert kinds.splitlines() == ["regular empty file", "directory", "directory", "new"]


def test_parents_without_an_entry_are_made(merged):
    assert merged.sh("stat -c %a /orphan /orphan/deep").split() == ["755", "755"]


def test_hard_links_share_an_inode(merged):
    original, twin = merged.sh("stat -c '%i %h' /original /twin").splitlines()
    assert (original, twin.split()[1]) == (twin, "2")


def test_numeric_owner_setuid_bits_and_times_are_kept(merged):
    assert merged.sh("stat -c '%u %g %a %Y' /setuid") == "70000 34 6755 1234567890"
    assert merged.sh("stat -c %Y /dated") == "1234567890"


def test_device_nodes_and_fifos_are_kept(merged):
    found = merged.sh("stat -c '%F %t:%T' /device /fifo").splitlines()
    assert found == ["character special file 1:3", "fifo 0:0"]


def test_file_capabilities_are_kept(merged):
    assert merged.sh("/capable/grep CapEff /proc/self/status", "-ualice").endswith("00a")


def test_long_names_are_read_in_both_formats(merged, odd):
    assert (merged.sh(f"cat /{LONG_NAME}"), odd.sh(f"cat /gnu/{LONG_NAME}")) == ("pax", "gnu")


def test_compression_is_told_from_the_bytes_and_odd_archives_are_read_whole(odd):
    wanted = ["bzip2", "empty-value", "gzip", "plain", "xz", "zstd"]
    assert odd.sh("for file in /odd/*; do cat $file; echo; done").split() == wanted


def test_repeated_layer_is_applied_again(odd):
    assert odd.sh("cat /repeated") == "first"


@pytest.mark.ours
def test_links_reach_into_lower_layers(docker, registry):
    lower = layer(file("target", "lower "), directory("usr/lib"), symlink("lib", "/usr/lib"))
    upper = layer(hard_link("twin", "target"), file("lib/through", "upper"))
    name = registry.publish(images.busybox(lower, upper))
    assert docker("run", name, "cat", "/twin", "/usr/lib/through") == "lower upper"


def test_large_files_arrive_whole_wherever_they_lie_in_the_layer(docker, registry):
    # The builder takes a layer 2 MiB at a time, and writes whole blocks of large files directly.
    sizes = (1, (96 << 10) - 1, 96 << 10, (1 << 20) + 511, (2 << 20) - 4096, 777, (5 << 20) + 4097)
    files = {f"large/{number}": os.urandom(size) for number, size in enumerate(sizes)}
    layer = images.layer(*(images.file(name, data) for name, data in files.items()))
    sums = docker("run", "--rm", registry.publish(images.busybox(layer)), "sha256sum", *files)
    assert sums.split()[::2] == [hashlib.sha256(data).hexdigest() for data in files.values()]
