"""The manual: its examples run, and its reference is whole.

Unit tests of the daemon check the reference for routes, settings and labels.
"""

import json
import re
from contextlib import closing

import pytest

from harness import debian, dns, images, manual, mcp_client, settings
from harness.api_server import ApiServer
from harness.daemon import bulkhead
from harness.manual import REPOSITORY, Reader
from harness.network import OUTSIDE
from harness.policy import metrics
from harness.tls import Authority

pytestmark = pytest.mark.ours
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
TASKS = ("install", "develop", "ci", "agents", "cluster", "remote", "troubleshooting")
TASK_PAGES = ["README.md", *(f"docs/{task}.md" for task in TASKS)]


def text_of(name):
    return (REPOSITORY / f"docs/{name}.md").read_text()


def publish(registry, layers, name, tag):
    packages = debian.layers(settings.CACHE / f"{layers}-layers")
    registry.publish(images.Image([*packages, images.busybox_layer()]), f"library/{name}", tag)


@pytest.mark.parametrize("page", [page for page in TASK_PAGES if "agents" not in page])
def test_page_can_be_followed(registry, page):
    if "develop" in page:
        publish(registry, "watchers", "node", "22")
    with closing(Reader(registry.url)) as reader:
        reader.follow(page)


def test_page_leads_to_an_agent_whose_code_uses_a_key_that_it_cannot_read(registry):
    publish(registry, "agent", "python", "3-slim")
    authority = Authority()
    with (
        closing(Reader(registry.url, SSL_CERT_FILE=str(authority.certificate))) as reader,
        dns.serving("127.0.0.1", {"api.example.com": [OUTSIDE]}),
        closing(ApiServer(authority.server_context("DNS:api.example.com"), 443)) as server,
    ):
        reader.follow("docs/agents.md")
        (entry,) = json.loads((reader.home / "mcp.json").read_text())["mcpServers"].values()
        with mcp_client.session(*entry["args"][1:], **reader.environment, **entry["env"]) as model:
            sandbox = model("create")["sandbox"]
            code = (reader.home / "call.py").read_text()
            model("write_file", sandbox=sandbox, path="call.py", content=code)
            result = model("exec", sandbox=sandbox, command="python3 call.py && env")
        assert (result["exit_code"], "my-real-key" in result["stdout"]) == (0, False)
        assert server.keys_at("/") == ["Bearer my-real-key"] * 2


def test_commands_that_are_left_to_another_target_name_one():
    targets = {"nothing", *re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text(), re.M)}
    named = {block.options.get("tested-by") for page in TASK_PAGES for block in manual.blocks(page)}
    assert named - targets == {None}


def test_reference_has_every_command_and_flag():
    commands = set(re.findall(r"^  ([a-z][\w-]+)  ", bulkhead("--help").out, re.M)) - {"help"}
    assert "up" in commands
    reference = text_of("commands")
    for command in commands:
        assert f"`bulkhead {command}" in reference
        for flag in re.findall(r"^ +(?:-\w, )?(--[\w-]+)", bulkhead(command, "-h").out, re.M):
            assert flag == "--help" or re.search(f"`{flag}[ `]", reference), f"{command} {flag}"


def test_reference_has_every_metric(api):
    names = {name.partition("{")[0] for name in metrics(api.get("/metrics").body)}
    names = {re.sub("_(bucket|sum|count)$", "", name) for name in names}
    assert names
    assert names - set(re.findall(r"`(bulkhead_\w+)", text_of("api"))) == set()


def test_troubleshooting_quotes_real_messages():
    folders = (REPOSITORY / crate / "src" for crate in ("engine-api", "vmm"))
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.rs"))
    messages = text_of("troubleshooting").partition("## A container misbehaves")[0]
    quoted = re.findall("`([^`]+)`", "".join(re.findall(r"^\|([^|]*)", messages, re.M)))
    assert quoted
    assert [message for message in quoted if message not in source] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {"", *(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert anchor in anchors(target), f"{path}#{anchor}"
