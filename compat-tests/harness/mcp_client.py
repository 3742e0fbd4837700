"""The official MCP client, connected to `bulkhead mcp`, for tests that are not asynchronous."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.types import TextContent, Tool

from harness import settings


class ToolError(Exception):
    """What a model is told of a call that has failed."""


@dataclass(frozen=True)
class Model:
    """Calls tools as a model would."""

    portal: BlockingPortal
    client: Client

    def tools(self) -> list[Tool]:
        return self.portal.call(self.client.list_tools).tools

    def __call__(self, verb: str, **arguments: object) -> Any:
        """Calls sandbox_VERB, and returns its structured result or else its text."""
        try:
            result = self.portal.call(partial(self.client.call_tool, f"sandbox_{verb}", arguments))
        except MCPError as error:
            raise ToolError(str(error)) from error
        text = "".join(part.text for part in result.content if isinstance(part, TextContent))
        if result.is_error:
            raise ToolError(text)
        return result.structured_content or text


@contextmanager
def session(*flags: str, **environment: str) -> Iterator[Model]:
    """Runs `bulkhead mcp` as the engine's user, with every default path in a new directory."""
    home = str(settings.user_directory())
    command = [str(settings.BULKHEAD), "mcp", *flags]
    if settings.UNPRIVILEGED:
        groups = ",".join(map(str, [settings.NOBODY, *settings.as_user()["extra_groups"]]))
        identity = (f"--reuid={settings.NOBODY}", f"--regid={settings.NOBODY}")
        command = ["setpriv", *identity, f"--groups={groups}", *command]
    defaults = {"PATH": os.environ["PATH"], "HOME": home, "XDG_RUNTIME_DIR": home}
    server = StdioServerParameters(
        command=command[0], args=command[1:], env=defaults | environment, cwd="/"
    )
    with start_blocking_portal() as portal:
        client = Client(stdio_client(server, errlog=sys.stderr))
        with portal.wrap_async_context_manager(client):
            yield Model(portal, client)
