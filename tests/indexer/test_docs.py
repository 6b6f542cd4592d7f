import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(("page", "result"), [("indexer", "indices"), ("replay", "selected")])
def test_the_snippet_runs(page, result, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    (snippet,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippet, names)
    assert (names[result][-1].diff() > 0).all()
