"""The docs' self-contained snippets run, and their links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "indices"),
        ("docs/selection.md", "slots"),
        ("docs/indexer.md", "indices"),
        ("docs/pooled-keys.md", "indices"),
        ("docs/replay.md", "selected"),
    ],
)
def test_the_snippet_runs(page, result, tmp_path, monkeypatch):
    (snippet,) = snippets(page, "python")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippet, names)
    valid = names[result].flatten(0, -2)[0]
    valid = valid[valid >= 0]
    assert len(valid.unique()) == len(valid) > 0


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name} links to {name}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize("page", ["algorithm.md", "architecture.md", "contributing.md"])
def test_the_paths_that_guide_a_contributor_exist(page):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / "docs" / page).read_text())
    assert paths
    for path in paths:
        assert (ROOT / path).exists() or (ROOT / "dsa_runtime" / path).exists(), path
