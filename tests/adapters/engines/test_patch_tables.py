"""The tables of patches, beside the installed engines, and the tools that read them."""

import importlib.util
from pathlib import Path

import pytest

from dsa_launch import doctor
from dsa_runtime.adapters.engines.patches import release_of
from dsa_runtime.adapters.survey import FEATURES, survey
from tests.adapters.engines.installed import skip_without
from tests.adapters.engines.release_changes import changes, source_of

NEEDS = {"Ray": "ray", "recording": "watchfiles"}  # the latter comes with the engines' servers
FUNCTION = "def sparse_attn_indexer(k):\n    return {}\n\n\ndef other():\n    return {}\n"


@pytest.mark.parametrize("engine", FEATURES)
def test_every_feature_fits_the_releases_that_it_names(installed, engine):
    skip_without(engine)
    folder = Path(importlib.util.find_spec(engine).origin).parents[1]
    tested = [each for each in FEATURES[engine] if release_of(engine) in each.tested]
    assert tested, "add this release to the table once the other tests pass"
    found = survey(engine)
    for feature in tested:
        assert all(source_of(folder, patch.target) for patch in feature.patches), feature.name
        if importlib.util.find_spec(NEEDS.get(feature.name, engine)):
            assert found[feature.name] == "fits, and is tested on this release"


def test_doctor_says_what_would_be_covered(installed, monkeypatch, capsys):
    skip_without("vllm")
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer

    monkeypatch.setattr(doctor, "installed_engines", lambda: ["vllm"])
    monkeypatch.setattr("dsa_runtime.adapters.survey.release_of", lambda _: "99.0")
    monkeypatch.setattr(qsa_indexer, "_topk", lambda scores: None)
    doctor.main([])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "the scorer fits, but is not tested on this release: a start-up trial decides" in lines
    assert any(line.startswith("Qwen's top-k does not fit, so vLLM scores and") for line in lines)


@pytest.mark.parametrize(("values", "changed"), [((1, 2), False), ((2, 1), True)])
def test_only_changes_to_what_we_touch_are_listed(tmp_path, values, changed):
    for name, own in {"old": (1, 1), "new": values}.items():
        (layers := tmp_path / name / "vllm/model_executor/layers").mkdir(parents=True)
        (layers / "sparse_attn_indexer.py").write_text(FUNCTION.format(*own))
    found = dict(changes("vllm", tmp_path / "old", tmp_path / "new"))
    assert [title.partition(":")[2] for title in found] == [
        "sparse_attn_indexer (the scorer)"
    ] * changed
    assert all("-    return 1\n+    return 2" in each for each in found.values())
