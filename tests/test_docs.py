"""The manual's links lead somewhere, and the flags and source files that it names exist."""

import re
from pathlib import Path

import click
import pytest

from stretto.cli import stretto
from stretto.compat.flags.rows import Alias
from stretto.compat.flags.table import ROWS

COMMANDS = {name: stretto.get_command(None, name) for name in stretto.list_commands(None)}
ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The table of other servers' flags is generated from the code, and has a test of its own.
WRITTEN_PAGES = [page for page in PAGES if page.name != "migrating.md"]

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
# A command line of another program. It ends where the next command or a code span does.
OTHER_COMMAND = re.compile(
    r"\b(ray start|ruff|pip|pytest|claude|codex|opencode|systemctl|journalctl) [^\n`|&]*"
    r"|python benchmarks/[^\n`|&]*"
    r"|--model local-completions"
)


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def linked_from(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", CODE_BLOCK.sub("", read(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def flags_of(command):
    parameters = command.get_params(click.Context(command))
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    if command.name == "serve":  # It also translates other servers' spellings.
        flags |= {flag for flag, row in ROWS.items() if isinstance(row, Alias)}
    return flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for target, anchor in linked_from(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {target for target, _ in linked_from(readme)}
    assert {page.resolve() for page in PAGES if page != readme} <= linked


@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: page.name)
def test_every_flag_exists(page):
    text = OTHER_COMMAND.sub("", read(page).replace("\\\n", " "))
    known = flags_of(stretto).union(*map(flags_of, COMMANDS.values()))
    assert set(FLAG.findall(text)) - known == set()
    for name, arguments in re.findall(r"\bstretto ([a-z]+) ([^\n`#|&]*)", text):
        if name != "import":
            assert set(FLAG.findall(arguments)) - flags_of(COMMANDS[name]) == set(), name


@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: page.name)
def test_every_source_file_exists(page):
    for path in re.findall(r"`(?:python )?(\w+/[\w/]+\.py)\b", read(page)):
        assert (ROOT / path).exists() or (ROOT / "src/stretto" / path).exists(), path
