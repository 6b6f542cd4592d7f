"""The check that `make api` makes of the public docstrings can fail."""

import pytest

pytest.importorskip("pdoc")
from docs import build_api

LIBRARY = '''"""A library."""


class Cache:
    """See `Cache.append`, `Cache.size`, `Cache.evict` and `dsa_comm.Topology.gone`.

    Args:
        pages, device: how many, and where.
            Note: a continuation line is no argument.
        layout: was removed.
    """

    def __init__(self, pages, device):
        self.size = pages

    def append(self):
        """See `dsa_comm.Topology`."""

    def free(self): ...

    def _private(self): ...

    @property
    def full(self): ...


def unlisted(): ...
'''


def test_missing_docstrings_and_broken_references_fail_the_build(tmp_path, monkeypatch, capsys):
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(build_api, "PUBLIC", {"library": ("Cache",)})
    assert build_api.main(tmp_path / "api") == 1
    assert set(capsys.readouterr().out.splitlines()[:-1]) == {
        "library.Cache refers to Cache.evict, which does not exist",
        "library.Cache refers to dsa_comm.Topology.gone, which does not exist",
        "library.Cache describes the argument layout, which it does not take",
        "library.Cache.free has no docstring",
        "library.Cache.full has no docstring",
    }
    page = (tmp_path / "api/library.html").read_text()
    assert "Cache.append" in page
    assert "unlisted" not in page
