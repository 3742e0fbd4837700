"""Pulls from registries that want credentials, fail or lie."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from harness import images, proxy, settings
from harness.trees import files_below
from harness.waiting import until


def pull(api, name):
    return api.post("/images/create", fromImage=name, tag="latest")


def has_image(api, name):
    return api.get(f"/images/{name}/json").status == 200


def once(digest, fault):
    """Returns a proxy rule that applies `fault` to the first download of this digest only."""
    remaining = [fault]

    def rule(exchange):
        if remaining and exchange.fetches(digest):
            remaining.pop()(exchange)

    return rule


@pytest.mark.parametrize(
    "rule", [proxy.basic_auth, proxy.token_auth(anonymous=False)], ids=["basic", "token"]
)
def test_private_image_needs_the_right_credentials(docker, registry, new_proxy, rule):
    front = new_proxy(rule)
    name = front.name_for(registry.publish(images.novel()))
    configuration = Path(docker.environment["HOME"], ".docker/config.json")
    configuration.parent.mkdir()
    outcomes = []
    for auth in ("", "YWxpY2U6d3Jvbmc=", proxy.BASIC.split()[1]):
        configuration.write_text(json.dumps({"auths": {front.address: {"auth": auth}}}))
        outcomes.append(docker.attempt("pull", name).code)
    assert outcomes == [1, 1, 0]


def test_anonymous_token_is_fetched_for_the_repository(docker, registry, new_proxy):
    front = new_proxy(proxy.token_auth(anonymous=True))
    path = settings.unique()
    docker("pull", front.name_for(registry.publish(images.novel(), path)))
    request = next(one.path for one in front.exchanges if one.path.startswith("/token"))
    assert f"repository:{path}:pull" in request.replace("%3A", ":")


def test_blob_is_followed_through_a_redirect(docker, api, registry, new_proxy):
    image = images.novel()
    digest = image.layers[0].blob.digest
    store = new_proxy()
    front = new_proxy(once(digest, lambda one: one.respond(307, {}, Location=store.url + one.path)))
    docker("pull", front.name_for(registry.publish(image)))
    assert len(store.fetches(digest)) == 1


def test_blob_is_asked_for_again_after_a_server_error(docker, registry, new_proxy):
    image = images.novel()
    digest = image.layers[0].blob.digest
    front = new_proxy(once(digest, lambda exchange: exchange.refuse(503, "UNAVAILABLE")))
    docker("pull", front.name_for(registry.publish(image)))
    assert [exchange.status for exchange in front.fetches(digest)] == [503, 200]


def test_broken_download_resumes_where_it_stopped(docker, registry, new_proxy):
    image = images.novel(2 << 20)
    digest = image.layers[0].blob.digest
    front = new_proxy(once(digest, lambda exchange: setattr(exchange, "cut_after", 1 << 20)))
    docker("pull", front.name_for(registry.publish(image)))
    resumed = front.fetches(digest)[-1]
    assert resumed.status == 206
    assert len(resumed.body) < image.layers[0].blob.size


def stall(exchange):
    """Sends the first mebibyte of a response, and then nothing."""
    exchange.cut_after, exchange.stalls = 1 << 20, True


@pytest.mark.slow
@pytest.mark.ours
def test_stalled_download_is_resumed_and_holds_up_no_other_pull(api, docker, registry, new_proxy):
    image = images.novel(2 << 20)
    digest = image.layers[0].blob.digest
    front = new_proxy(once(digest, stall))
    name = front.name_for(registry.publish(image))
    with api.open("POST", "/images/create", fromImage=name, tag="latest") as pulling:
        until(lambda: front.fetches(digest), "the download to begin")
        docker("pull", registry.publish(images.novel()))
        assert b"Downloaded newer image" in pulling.read()
    assert [exchange.status for exchange in front.fetches(digest)] == [200, 206]


@pytest.mark.ours
def test_client_that_gives_up_on_a_stalled_pull_leaves_nothing(new_daemon, registry, new_proxy):
    daemon, image = new_daemon(), images.novel(2 << 20)
    name = new_proxy(once(image.layers[0].blob.digest, stall)).name_for(registry.publish(image))
    with daemon.docker.api.start_request("POST", "/images/create", fromImage=name, tag="latest"):
        until(lambda: daemon.files("partial"), "the download to begin")
    until(lambda: not daemon.files("partial"), "the partial file to go")
    assert "Downloaded newer image" in daemon.docker("pull", name)


@pytest.mark.slow
@pytest.mark.ours
def test_download_that_never_gets_further_fails_the_pull(api, registry, new_proxy):
    image = images.novel()

    def cut(exchange):
        if exchange.fetches(image.layers[0].blob.digest):
            exchange.cut_after = 0

    name = new_proxy(cut).name_for(registry.publish(image))
    assert ("download layer" in pull(api, name).lines[-1]["error"], has_image(api, name)) == (
        True,
        False,
    )


def test_short_rate_limit_is_waited_out(docker, registry, new_proxy):
    image = images.novel()
    digest = image.layers[0].blob.digest
    front = new_proxy(once(digest, lambda one: one.refuse(429, "TOOMANYREQUESTS", Retry_After="1")))
    docker("pull", front.name_for(registry.publish(image)))
    assert [exchange.status for exchange in front.fetches(digest)] == [429, 200]


@pytest.mark.ours
def test_long_rate_limit_fails_the_pull_without_another_try(docker, registry, new_proxy):
    front = new_proxy(lambda one: one.refuse(429, "TOOMANYREQUESTS", Retry_After="3600"))
    assert "toomanyrequests" in docker.attempt("pull", f"{front.address}/limited").err
    assert len(front.fetches("manifests/latest")) == 1


def test_corrupt_blob_fails_in_the_streams_last_line_and_is_not_kept(api, registry, new_proxy):
    image = images.novel(4096)

    def corrupt(exchange):
        if exchange.fetches(image.layers[0].blob.digest):
            exchange.body = exchange.body[:-100] + bytes(100)

    front = new_proxy(corrupt)
    name = front.name_for(registry.publish(image))
    reply = pull(api, name)
    last = reply.lines[-1]
    assert (reply.status, last["error"]) == (200, last["errorDetail"]["message"])
    assert ("verification failed" in last["error"], has_image(api, name)) == (True, False)
    front.rule = None
    assert "Downloaded newer image" in pull(api, name).lines[-1]["status"]


def test_manifest_that_does_not_match_its_digest_is_refused(docker, registry, new_proxy):
    path = settings.unique()
    digest = registry.put_image(images.novel(), path, "latest")["digest"]

    def tamper(exchange):
        if exchange.fetches(digest):
            exchange.body = exchange.body.replace(b'": 2,', b'" :2,')

    result = docker.attempt("pull", f"{new_proxy(tamper).address}/{path}@{digest}")
    assert (result.code, "verification failed" in result.err) == (1, True)


def test_wrong_diff_id_is_refused(docker, api, registry):
    layer = replace(images.novel_layer(), diff_id=images.digest_of(b"something else"))
    name = registry.publish(images.Image([layer]))
    wording = "diff id" if settings.IS_BULKHEAD else "don't match"
    assert wording in docker.attempt("pull", name).err
    assert not has_image(api, name)


def test_cached_image_runs_without_asking_the_registry(docker, registry, new_proxy):
    front = new_proxy()
    name = front.name_for(registry.publish(images.busybox(Cmd=["echo", "cached"])))
    docker("pull", name)
    front.exchanges.clear()
    assert (docker("run", name), front.exchanges) == ("cached", [])


@pytest.mark.slow
@pytest.mark.ours
@pytest.mark.parametrize("status", [404, 500])
def test_pull_falls_back_from_a_failing_mirror(registry, hub, new_daemon, new_proxy, status):
    failing = new_proxy(lambda exchange: exchange.refuse(status, "UNKNOWN"))
    docker = new_daemon(failing.url, registry.url).docker
    assert "Downloaded newer image" in docker("pull", hub(images.novel()))
    assert failing.exchanges


@pytest.mark.ours
def test_layer_is_unpacked_while_it_is_still_being_downloaded(new_daemon, registry, new_proxy):
    daemon, image = new_daemon(), images.novel(16 << 20)

    def stall_late(exchange):
        if exchange.fetches(image.layers[0].blob.digest):
            exchange.cut_after, exchange.stalls = 12 << 20, True

    def large_partial_files():
        partial = daemon.data / "partial"
        found = files_below(partial).items()
        return [path for path, one in found if path.parent == partial and one.st_size > 6 << 20]

    with daemon.docker.spawn("pull", new_proxy(stall_late).name_for(registry.publish(image))):
        until(lambda: len(large_partial_files()) == 2, "both the download and its disk to grow")
