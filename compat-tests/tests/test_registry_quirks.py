"""Registries that redirect, count pulls, are slow to answer, or let tokens expire."""

import json
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from harness import images, proxy, settings


def log_in(docker, front):
    configuration = Path(docker.environment["HOME"], ".docker/config.json")
    configuration.parent.mkdir()
    configuration.write_text(json.dumps({"auths": {front.address: {"auth": proxy.BASIC[6:]}}}))


def redirecting(digest, storage):
    """Returns a rule that wants a password, and sends the download of one blob to `storage`."""

    def rule(exchange):
        if exchange.fetches(digest):
            exchange.respond(307, {}, Location=storage.url + exchange.path)
        proxy.basic_auth(exchange)

    return rule


def credentials_sent_to(server):
    return {one.request_headers.get("authorization") for one in server.exchanges}


@pytest.mark.ours
def test_storage_host_that_redirects_to_itself_gets_no_credentials(docker, registry, new_proxy):
    image = images.novel()
    digest = image.layers[0].blob.digest

    def once_more(exchange):
        if exchange.fetches(digest):
            exchange.respond(302, {}, Location=f"{exchange.path}?signed")

    storage = new_proxy(once_more)
    front = new_proxy(redirecting(digest, storage))
    log_in(docker, front)
    docker("pull", front.name_for(registry.publish(image)))
    assert (len(storage.exchanges), credentials_sent_to(storage)) == (2, {None})


@pytest.mark.ours
def test_challenge_after_a_redirect_is_answered_anonymously(docker, registry, new_proxy):
    image = images.novel()
    storage = new_proxy(proxy.token_auth(anonymous=True))
    front = new_proxy(redirecting(image.layers[0].blob.digest, storage))
    log_in(docker, front)
    docker("pull", front.name_for(registry.publish(image)))
    assert credentials_sent_to(storage) == {None, "Bearer granted"}


@pytest.mark.ours
def test_expired_signed_url_is_asked_for_anew(docker, registry, new_proxy):
    image = images.novel()

    def refuse_first(exchange):
        if len(storage.exchanges) == 1:
            exchange.refuse(401, "EXPIRED")

    storage = new_proxy(refuse_first)
    front = new_proxy(redirecting(image.layers[0].blob.digest, storage))
    log_in(docker, front)
    docker("pull", front.name_for(registry.publish(image)))
    assert [one.status for one in storage.exchanges] == [401, 200]


def test_pull_fetches_a_manifest_only_if_the_tag_has_moved(docker, registry, new_proxy):
    front, path = new_proxy(), settings.unique()
    name = front.name_for(registry.publish(images.novel(), path))

    def manifests_fetched():
        front.exchanges.clear()
        docker("pull", name)
        return sum(one.method == "GET" and "/manifests/" in one.path for one in front.exchanges)

    assert [manifests_fetched(), manifests_fetched()] == [1, 0]
    newer = images.novel()
    registry.publish(newer, path)
    assert (manifests_fetched(), docker("inspect", "--format={{.Id}}", name)) == (1, newer.id)


@pytest.mark.slow
def test_cache_may_be_silent_while_it_fetches_a_layer(docker, registry, new_proxy):
    image = images.novel()
    digest = image.layers[0].blob.digest
    front = new_proxy(lambda one: one.fetches(digest) and threading.Event().wait(33))
    docker("pull", front.name_for(registry.publish(image)))
    assert len(front.fetches(digest)) == 1


def test_index_may_have_only_a_later_level_of_amd64(docker, registry):
    image = replace(images.novel(), variant="v2")
    name = registry.publish_index(image)
    docker("pull", name)
    assert docker("inspect", "--format={{.Id}}", name) == image.id


@pytest.mark.ours
def test_upload_goes_in_parts_if_a_token_does_not_last_for_all_of_it(docker, registry, new_proxy):
    tokens = proxy.token_auth(anonymous=True)

    def expire_during_long_requests(exchange):
        if int(exchange.request_headers.get("content-length", 0)) > 16 << 20:
            exchange.request_headers.pop("authorization", None)
        tokens(exchange)

    source = registry.publish(images.novel(17 << 20))
    docker("pull", source)
    front = new_proxy(expire_during_long_requests)
    target = f"{front.address}/{settings.unique()}"
    docker("tag", source, target)
    # Without its first name, the layer cannot be mounted from there.
    docker("rmi", source)
    docker("push", target)
    assert [one.status for one in front.exchanges if one.method == "PATCH"] == [202, 202]
