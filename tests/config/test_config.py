"""Flags, variables and their spellings."""

import argparse
import ast
import dataclasses
import re
from pathlib import Path

import pytest
import torch

from dsa_runtime import (
    DSATopKBackend,
    RuntimeConfig,
    TopKRuntime,
    TopkTransformMethod,
    select_topk,
)
from dsa_runtime.config import plugin
from dsa_runtime.config import settings as config
from dsa_runtime.config.flags import FLAGS, add_runtime_arguments, runtime_config
from dsa_runtime.errors import ConfigError
from dsa_runtime.topk.registry import backend_classes
from tests.selection_checks import ints

ROOT = Path(__file__).parents[2]
BROADCAST, FUSE, DETERMINISTIC, TIE_BREAK = config.VARIABLES


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in config.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    config.process_config.cache_clear()
    yield
    config.process_config.cache_clear()


def parse(flags="", **defaults):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_runtime_arguments(parser, **defaults)
    return runtime_config(parser.parse_args(flags.split()), backend_classes())


def test_no_flags_give_the_defaults():
    assert parse() == RuntimeConfig()
    assert parse(timeout=5.0).timeout == 5
    assert parse("--timeout 7", timeout=5.0).timeout == 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse().sync = "sharded"


def test_every_setting_has_a_flag():
    assert {each.name for each in dataclasses.fields(RuntimeConfig)} == {*FLAGS, "kernels"}


def test_names_match_in_any_case_with_either_separator():
    found = parse(
        "--dsa-topk-backend SGL_Kernel --speculative-dsa-topk-backend Torch --sync SHARDED "
        "--transport Process_Group --device CUDA:1 --tie-break None --tp-size 4"
    )
    assert found == RuntimeConfig(
        4, 1, "sgl-kernel", "sharded", "cuda:1", False, "process-group", speculative_backend="torch"
    )
    names = [found.backend_for(phase) for phase in (None, *config.PHASES)]
    assert names == ["sgl-kernel", "sgl-kernel", "sgl-kernel", "torch"]


def test_enums_and_devices_stand_for_their_names():
    found = RuntimeConfig(backend=DSATopKBackend.SGL_KERNEL, device=torch.device("cuda", 1))
    assert found == RuntimeConfig(backend="sgl-kernel", device="cuda:1")
    best_first = select_topk(torch.arange(3.0)[None], None, 2, backend=DSATopKBackend.TORCH)
    assert best_first.tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("words", "meaning"),
    [(["true", "1", "Yes", "y", " ON\r"], True), (["FALSE", "0", "no", "N", "off"], False)],
)
def test_booleans(monkeypatch, words, meaning):
    for word in words:
        for name in (BROADCAST, FUSE, DETERMINISTIC, "DSA_RUNTIME_PLUGIN"):
            monkeypatch.setenv(name, word)
        found = parse()
        assert found.fuse_topk is found.flashinfer_deterministic is meaning
        assert plugin.plugin_switched_on() is meaning
        assert found.sync == ("broadcast" if meaning else "replicated")


@pytest.mark.parametrize(("text", "meaning"), [("None", None), ("SMALL", "small"), ("large",) * 2])
def test_flashinfers_tie_break(monkeypatch, text, meaning):
    monkeypatch.setenv(TIE_BREAK, text)
    assert parse().flashinfer_tie_break == meaning


def test_empty_is_unset(monkeypatch):
    for name in (*config.VARIABLES, "DSA_RUNTIME_PLUGIN", "DSA_RUNTIME_API_KEY"):
        monkeypatch.setenv(name, "")
    assert parse() == RuntimeConfig.from_environment() == RuntimeConfig()
    assert not plugin.plugin_switched_on()
    assert config.read_api_key() is None


def test_a_flag_wins(monkeypatch):
    for name, text in {BROADCAST: "0", FUSE: "0", DETERMINISTIC: "1", TIE_BREAK: "large"}.items():
        monkeypatch.setenv(name, text)
    flags = "--sync broadcast --fuse-topk --no-flashinfer-deterministic --flashinfer-tie-break none"
    assert parse(flags) == RuntimeConfig()
    assert parse().allow_drift
    assert not parse("--sync replicated").allow_drift


def test_misspelt_variables_are_reported_with_the_other_mistakes(monkeypatch):
    monkeypatch.setenv(FUSE, "flase")
    monkeypatch.setenv(TIE_BREAK, "1")
    with pytest.raises(ConfigError, match="3 problems") as error:
        parse("--sync shraded")
    for expected in (f"{FUSE} must be", "did you mean 'false'", TIE_BREAK, "mean 'sharded'"):
        assert expected in str(error.value)
    with pytest.raises(ConfigError, match="2 problems"):
        RuntimeConfig.from_environment()


def test_the_environment_is_read_once(monkeypatch):
    def transform():
        return DSATopKBackend.NATIVE.topk_transform(
            torch.ones(1, 1), ints(1), 1, TopkTransformMethod.RAGGED, None, None, ints(7)
        ).item()

    monkeypatch.setenv(FUSE, "false")
    assert transform() == 0
    monkeypatch.setenv(FUSE, "true")
    assert transform() == 0
    config.process_config.cache_clear()
    assert transform() == 7


def test_two_runtimes_keep_their_own_settings(monkeypatch):
    scores = torch.tensor([[1.0, 1.0, 1.0, 2.0]])
    small = TopKRuntime(RuntimeConfig(device="cpu", prefill_backend="torch"))
    large = TopKRuntime(RuntimeConfig(device="cpu", tie_break="large"))
    monkeypatch.setenv(FUSE, "nonsense")
    with small, large:
        for _ in range(2):
            assert small.select(scores, None, 2, phase="decode").tolist() == [[0, 3]]
            assert large.select(scores, None, 2, phase="prefill").tolist() == [[2, 3]]
            assert small.select(scores, None, 2, phase="prefill")[0, 0] == 3  # torch: best first


def sources():
    for package in ("dsa_runtime", "comm", "launch"):
        for path in (ROOT / package).rglob("*.py"):
            yield path.relative_to(ROOT).as_posix(), ast.parse(path.read_text())


def test_only_config_reads_settings_from_the_environment():
    """torchrun's variables are not settings, and launchers only hand theirs to a child."""
    readers = {"environ", "environb", "getenv", "getenvb", "expandvars"}
    starting_children = "launch/", "dsa_runtime/adapters/recording/writer_client.py"
    for name, tree in sources():
        nodes = list(ast.walk(tree))
        passed_on = {id(v) for n in nodes if isinstance(n, ast.Dict) for v in n.values}
        reads = [
            node
            for node in nodes
            if (getattr(node, "attr", None) or getattr(node, "name", None)) in readers
            and not (name.startswith(starting_children) and id(node) in passed_on)
        ]
        if name == "comm/dsa_comm/bootstrap/job.py":
            assert not re.search("DSA_|SGLANG_", ast.unparse(tree))
        else:
            assert bool(reads) == (str(ROOT / name) in (config.__file__, plugin.__file__)), name


def test_no_module_keeps_a_setting_in_a_global():
    """Only the entry points that are given no config may ask for the process's."""
    users = set()
    for name, tree in sources():
        assert not any(isinstance(node, ast.Global) for node in ast.walk(tree)), name
        for statement in tree.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                assert not re.search(r"[cC]onfig\(|from_environment", ast.unparse(statement)), name
        if any(getattr(node, "id", None) == "process_config" for node in ast.walk(tree)):
            users.add(name)
    assert users == {"dsa_runtime/topk/registry.py", "dsa_runtime/adapters/sglang/topk.py"}


def test_the_plug_ins_select_with_their_own_settings():
    """`select_topk` reads the process's settings unless it is given a backend, as there."""
    callers = {
        name
        for name, tree in sources()
        if re.match("dsa_runtime/adapters/(engines|sglang|vllm)/", name)
        and any(getattr(node, "id", None) == "select_topk" for node in ast.walk(tree))
    }
    assert callers == {"dsa_runtime/adapters/engines/indexers.py"}


def test_the_docs_list_every_flag_and_variable():
    page = (ROOT / "docs/configuration.md").read_text()
    flags = [flag for names, _, _ in FLAGS.values() for flag in names.split()]
    readers = "".join(Path(module.__file__).read_text() for module in (config, plugin))
    variables = re.findall(r'"([A-Z]+_[A-Z_]+)"', readers)
    assert [name for name in (*flags, *FLAGS, *variables) if f"`{name}`" not in page] == []


def test_the_plug_ins_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "on")
    for name in ("SCORER", "SYNC", "RECORD_DIR"):
        monkeypatch.setenv(f"DSA_RUNTIME_{name}", " ")
    assert plugin.PluginConfig.from_environment() == plugin.PluginConfig()
    given = {"PLUGIN": " Strict", "SCORER": "ENGINE\r", "SYNC": "Sharded", "RECORD_DIR": "~/a b"}
    for name, text in given.items():
        monkeypatch.setenv(f"DSA_RUNTIME_{name}", text)
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = plugin.PluginConfig(True, "engine", "sharded", tmp_path / "a b")
    assert plugin.PluginConfig.from_environment() == expected
    assert plugin.plugin_switched_on()


def test_the_plug_ins_mistakes_show_together_and_only_once_they_are_on(monkeypatch):
    monkeypatch.setenv("DSA_RUNTIME_SCORER", "nativ")
    monkeypatch.setenv("DSA_RUNTIME_SYNC", "shard")
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "0")
    assert plugin.PluginConfig.from_environment() is None
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "stict")
    with pytest.raises(ConfigError, match=r"(?s)mean 'strict'.*mean 'native'.*mean 'sharded'"):
        plugin.PluginConfig.from_environment()
