"""The docs' programs run, and their links and paths lead somewhere.

A `python` block that starts with `import torch` is a whole program. Other blocks are excerpts.
Mark a program as `py` if it needs something that is not here, such as a running server.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_program(program):
    """Run a snippet. It must check its own result, or leave a selection for us to check."""
    if "transformers" in program:
        pytest.importorskip("transformers")
    names = {}
    exec(program, names)
    selections = [names[name] for name in ("indices", "slots", "selected") if name in names]
    assert selections or "assert " in program
    for selection in selections:
        row = selection.flatten(0, -2)[0]
        assert len(row[row >= 0].unique()) == len(row[row >= 0]) > 0


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, id=f"{page.name}-{number}")
        for page in PAGES
        for number, program in enumerate(snippets(page, "python"))
        if program.startswith("import torch\n")
    ],
)
def test_a_whole_program_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_program(program)


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name} links to {name}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme]


@pytest.mark.parametrize("page", ["algorithm.md", "architecture.md", "contributing.md"])
def test_the_paths_that_guide_a_contributor_exist(page):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / "docs" / page).read_text())
    assert paths
    for path in paths:
        assert (ROOT / path).exists() or (ROOT / "dsa_runtime" / path).exists(), path
