"""Starts Redis with Testcontainers and talks to it, then holds it until stdin ends."""

import sys

from testcontainers.community.redis import RedisContainer

with RedisContainer(sys.argv[1]) as container:
    client = container.get_client(decode_responses=True)
    client.set("colour", "red")
    print(container.get_wrapped_container().id)
    print(client.get("colour"), container.exec("redis-cli get colour").output.decode().strip())
    sys.stdin.read()
