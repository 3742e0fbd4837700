"""Follows a page of the manual, as a user with an empty home would.

docs/internals/development.md says what the words after a code block's language mean.
"""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from harness import settings
from harness.client import execute
from harness.compose import with_plugins
from harness.daemon import bulkhead

REPOSITORY = Path(__file__).parents[2]
SETTINGS_FILE = "~/.config/bulkhead/config.toml"
# The reader of any other page has followed one of these, and so has a daemon running.
FIRST_PAGES = ("README.md", "docs/install.md")
# Defines `prints TEXT COMMAND`. A reader waits for a server to start, and so does that.
PRELUDE = f"""
set -e
cd
prints() {{
  local end=$((SECONDS + {settings.TIMEOUT:.0f})) output
  until output=$(eval "$2") && [[ $output == *"$1"* ]]; do
    ((SECONDS < end)) || {{ echo "$2 printed '$output', and not '$1'" >&2; return 1; }}
    sleep 0.5
  done
}}
"""


@dataclass(frozen=True)
class Block:
    """A block of code, with the `KEY=VALUE` words after its language."""

    language: str
    options: dict[str, str]
    text: str


def blocks(page: str) -> list[Block]:
    found = re.findall(r"^```(\w*)(.*)\n((?s:.*?))^```", (REPOSITORY / page).read_text(), re.M)
    return [
        Block(language, dict(word.split("=") for word in words.split()), text)
        for language, words, text in found
    ]


def _with_checks(commands: str) -> str:
    def check(line: re.Match[str]) -> str:
        return f"prints {shlex.quote(line[2])} {shlex.quote(line[1])}"

    return re.sub(r"^(.*?) +# prints: (.*)$", check, commands, flags=re.MULTILINE)


class Reader:
    """A user whose settings file also names the suite's CPU engine and registry."""

    def __init__(self, mirror: str, **variables: str) -> None:
        self.home = settings.user_directory()
        self.socket = self.home / "bulkhead.sock"
        self._settings = f'engine = "{settings.ENGINE}"\nregistry-mirrors = ["{mirror}"]\n'
        path = f"{settings.BULKHEAD.parent}:{os.environ['PATH']}"
        own = {"PATH": path, "HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}
        self.environment = with_plugins(own | variables | {"DOCKER_CLI_HINTS": "false"})

    def _write(self, path: str, text: str) -> str:
        if path == SETTINGS_FILE:
            text = self._settings + text
        return f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} >{path}"

    def follow(self, page: str) -> None:
        """Runs the page's blocks in one shell, and fails at the first command that does."""
        script = [PRELUDE, self._write(SETTINGS_FILE, "")]
        if page not in FIRST_PAGES:
            script.append('eval "$(bulkhead up)"')
        for block in blocks(page):
            if "file" in block.options:
                script.append(self._write(block.options["file"], block.text))
            elif block.language == "sh" and not block.options:
                script.append(_with_checks(block.text))
        result = execute(["bash", "-xc", "\n".join(script)], self.environment, timeout_factor=8)
        if result.code != 0:
            raise AssertionError(f"{page}: {result.code}\n{result.out}\n{result.err[-3000:]}")

    def close(self) -> None:
        bulkhead("down", f"--socket={self.socket}")
