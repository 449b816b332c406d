"""The manual names what exists, and leaves nothing public out."""

import re

import pytest
from typer.main import get_command

import clinfer
from clinfer.client import OptionKeywords
from clinfer_server.cli import app
from tests.docs.pages import FENCE, PAGES, ROOT, name_of
from tools.draw_chart import CHART, PANELS, gains


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """Each link inside the repository, as a path and an anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_every_page_is_in_a_table_of_contents():
    listed = {path for index in PAGES if index.name == "README.md" for path, _ in links(index)}
    assert set(PAGES) - listed <= {ROOT / "README.md"}


def test_the_command_line_page_has_every_command_and_option():
    page, group = ROOT / "docs/command-line.md", get_command(app)
    flags = {option.opts[0] for command in (group, *group.commands.values()) for option in command.params}
    assert [flag for flag in flags if flag.startswith("--") and flag not in page.read_text()] == []
    assert set(re.findall(r"--[a-z][a-z-]+", prose(page))) <= flags
    assert [name for name in group.commands if f"`{name}" not in page.read_text()] == []


@pytest.mark.parametrize(
    ("kind", "page"),
    [(kind, "python") for kind in (clinfer.Client, clinfer.Network, clinfer.Binding)]
    + [(clinfer.Graph, "graph-builder")],
)
def test_every_public_method_is_described(kind, page):
    words = set(re.findall(r"\w+", (ROOT / f"docs/{page}.md").read_text()))
    assert {name for name in vars(kind) if not name.startswith("_")} <= words


def test_every_option_of_a_load_is_described():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in OptionKeywords.__annotations__ if f"`{name}=" not in page] == []


def test_the_readmes_figures_are_those_of_the_pages_that_it_links_to():
    section = prose(ROOT / "README.md").split("## Speed")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if re.search(r"\d\.\d", line)]
    assert lines
    for line in lines:
        page = ROOT / re.search(r"\((docs/.+?\.md)", line)[1]
        assert [figure for figure in re.findall(r"\d+\.\d+x?", line) if figure not in page.read_text()] == []


def test_the_chart_is_fresh():
    """If it is not, run `make chart`."""
    drawn = re.findall(r">(\d+\.\d\d)<", CHART.read_text())
    assert sorted(map(float, drawn)) == sorted(g for panel in PANELS.values() for g in gains(*panel).values())
