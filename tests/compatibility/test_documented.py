"""What the user docs of release 0.1.0 show keeps working: programs, calls, flags and variables.

Remove an entry only together with its upgrade step in CHANGELOG.md. At each release, add what its
docs newly show. A name that no user page shows does not belong here.
"""

import configparser
import inspect
import pkgutil
import re
import runpy
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import dsa_runtime as dsa
from dsa_launch.testing import Plan, assert_group
from dsa_runtime.errors import ConfigError, GroupError
from dsa_runtime.models.families.registry import describe
from dsa_runtime.training import select_packed
from tests.service.job import ROOT, TOPK, Job
from tests.test_docs import run_program, snippets

PROGRAMS = snippets(Path(__file__).with_name("programs-0.1.0.md"), "python")

_SELECTION = "tie_break keep_first keep_last row_starts page_table page_size table_rows offsets"
_CACHE = "hadamard scale_format key_format head_size"
# Each `_` is an argument passed by position, `self` included. The other words are keywords.
CALLS = {
    "dsa_runtime": {
        "select_topk": f"_ _ _ backend out {_SELECTION}",
        "available_backends": "_",
        "register_backend": "_ _ _",
        "Capabilities": "devices k exact",
        "TopKRuntime": "_ group relay_errors",
        "TopKRuntime.select": f"_ _ _ _ rows phase backend out {_SELECTION}",
        "TopKRuntime.select_context_parallel": "_ _ _ _ first_column interleave",
        "TopKRuntime.broadcast": "_ _",
        "TopKRuntime.own_rows": "_ _",
        **{f"TopKRuntime.{name}": "_" for name in ("audit", "check", "close", "describe")},
        **{f"TopKRuntime.{name}": "_" for name in ("synchronize", "watch")},
        "Indexer": "_ k grouping reuse scorer memory_budget tie_break keep_first keep_last",
        "Indexer.select": "_ _ _ _ _ k layer rows slots out phase keep_first keep_last reused "
        "slot_table slot_page_size publish within",
        "Indexer.select_context_parallel": "_ _ _ _ _ _ interleave",
        "Indexer.scores": "_ _ _ _ _",
        "Indexer.recording": "_ _",
        "Indexer.replaying": "_ _",
        "PagedKeyCache": f"pages device {_CACHE}",
        "PagedKeyCache.wrap": f"_ {_CACHE}",
        **{f"PagedKeyCache.{name}": "_ _ _" for name in ("append", "truncate", "fork", "store")},
        **{f"PagedKeyCache.{name}": "_ _" for name in ("free", "reserve", "windows", "read")},
        "Windows": "_ _ _ max_length",
        "Windows.speculative": "_ _ _",
        "Grouping": "_ _ sees_own_group",
        "Grouping.key_windows": "_ _",
        "KeyBlocks.empty": "_ count size device",
        "LayerReuse": "frequency offset pattern",
        "LayerReuse.from_config": "_",
        "IndexerFrontEnd.from_checkpoint": "_ layer device",
        "Recorder": "tokens layers k device",
        "Recorder.take": "_ partial",
        "Recorder.clear": "_",
        "Replay": "_ _",
        "Replay.seek": "_ _",
        "Recording": "_ token_ids model",
        "Recording.load": "_ tokens layers k",
        "Recording.rows": "_ _ _ _ _",
        "Recording.packed": "_",
        **{f"Recording.{name}": "_ _" for name in ("save", "compare", "check_tokens")},
        "Client": "_ api_key",
        "Client.topk": f"_ _ _ _ {_SELECTION}",
        "Client.sequence": "_ k keep_first grouping",
        "RuntimeConfig.from_environment": "tp",
        "DSATopKBackend.NATIVE.topk_func": "_ _ _ _ config",
        "DSATopKBackend.TORCH.topk_transform": "_ _ _ _ _ force_unfused_topk config",
        "DSAIndexerMetadata": "_ _ _ force_unfused_topk config",
        "DSAIndexerMetadata.topk_transform": "_ _ _",
    },
    "dsa_runtime.reference": {"reference_topk": "_ _ _"},
    "dsa_runtime.training": {
        "select_packed": "_ _ _ _ _ _ tie_break keep_first keep_last scorer memory_budget "
        "max_length",
        "masked_topk": "_ _ tie_break",
        "selected_scores": "_ _ _ _",
        "indexer_loss": "_ _ _ _ _",
    },
    "dsa_runtime.adapters.transformers": {"attach": "_ config group"},
    "dsa_runtime.adapters.megatron": {"attach": "_ scorer scale_format tie_break layers"},
    "dsa_runtime.adapters.miles": {"install": "_", "dsa_topk": "_ _", "replay_array": "_ _"},
    "dsa_runtime.adapters.recording": {"wait_for_recording": "_ _ timeout"},
    "dsa_runtime.adapters.sglang.recording": {
        "read_indexer_topk": "_ layers k token_ids ascending"
    },
    "dsa_comm": {f"Broadcaster.{n}": "_ _" for n in ("broadcast", "all_gather", "all_reduce")},
    "dsa_launch.testing": {
        "assert_split": "_ _ _ _",
        "assert_group": "_ plan",
        "Plan": "backends indexer",
        "IndexerLoad": "_ _",
    },
}
DEFAULTS = {
    **{"tp": 1, "dp": 1, "backend": "native", "sync": "broadcast", "device": "auto"},
    **{"prefill_backend": None, "decode_backend": None, "speculative_backend": None},
    **{"topk": None, "tie_break": None, "fuse_topk": True, "flashinfer_deterministic": False},
    **{"allow_drift": False, "shared_page_table": False, "transport": "auto", "timeout": 300},
    **{"check_calls": False, "audit": False, "audit_every": 0, "flashinfer_tie_break": None},
}
_PLACEMENT = "tp dp nnodes node-rank rendezvous"
_SWITCHES = "fuse-topk flashinfer-deterministic allow-drift shared-page-table check-calls audit"
FLAGS = {
    "dsa_runtime.serve": "tp tp-size dp dp-size dsa-topk-backend backend prefill-dsa-topk-backend "
    "decode-dsa-topk-backend speculative-dsa-topk-backend sync device topk tie-break "
    "flashinfer-tie-break transport timeout audit-every host port max-body-mb max-json-mb "
    "max-indices max-queued-mb client-timeout max-sequences cache-tokens sequence-timeout "
    "scale-format batch-rows graph-k graph-columns log-level "
    + " ".join(f"{name} no-{name}" for name in _SWITCHES.split()),
    "dsa_runtime.training compare": "",
    "dsa_launch serve": _PLACEMENT,
    "dsa_launch check": f"{_PLACEMENT} backend import sweep json batch context query-rows heads "
    "topk",
    "dsa_launch doctor": "",
}
METRICS = (
    "requests_total graph_replays_total errors_total request_seconds batch_size queued_requests "
    "sequences queued_bytes cache_pages broadcasts_total disagreements_total"
)
V32 = {
    **{"model_type": "deepseek_v32", "hidden_size": 16, "num_hidden_layers": 2, "q_lora_rank": 8},
    **{"index_n_heads": 4, "index_head_dim": 128, "index_topk": 4, "qk_rope_head_dim": 64},
    "rope_theta": 10000,
}


def missing(thing, names):
    """The names, dotted ones too, that `thing` lacks."""

    def lacks(name):
        try:
            attrgetter(name)(thing)
        except AttributeError:
            return True
        return False

    return list(filter(lacks, names.split()))


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_released_program_still_selects(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_program(program)


@pytest.mark.parametrize("module", CALLS)
def test_the_documented_calls_fit_todays_signatures(module):
    broken = []
    for name, call in CALLS[module].items():
        words = call.split()
        keywords = {word: None for word in words if word != "_"}
        try:
            function = pkgutil.resolve_name(f"{module}:{name}")
            inspect.signature(function).bind(*[None] * words.count("_"), **keywords)
        except (AttributeError, TypeError) as error:
            broken.append(f"{name}({call}): {error}")
    assert not broken


def test_the_documented_attributes_exist():
    with dsa.TopKRuntime(dsa.RuntimeConfig(device="cpu")) as runtime:
        assert not missing(runtime, "device rank topology group")
        assert not missing(dsa.Indexer(runtime), "kept")
    assert not missing(dsa.PagedKeyCache(1, "cpu"), "sequences free_pages")
    assert not missing(dsa.KeyBlocks.empty(1, count=1, size=8, device="cpu"), "blocks")
    ours, theirs = (dsa.Recording(torch.tensor([[[0]], [[n]]], dtype=torch.int32)) for n in (0, 1))
    assert not missing(ours, "indices shape nbytes token_ids model")
    assert not missing(ours.compare(theirs), "token layer overlap")
    assert not missing(dsa.DivergenceError("differ"), "ranks")
    assert not missing(dsa.ServiceError("refused"), "status retry_after")
    assert not missing(dsa, "DSATopKBackend.SGL_KERNEL TopkTransformMethod.PAGED")
    assert not missing(torch.ops.dsa_runtime, "select_topk select_topk_into")
    assert not missing(
        describe(V32),
        "heads head_size k tokens_per_key tokens_per_key_by_layer keys_seen grouping keep_first "
        "keep_last expansion by_head reuse unindexed source key_source block_rule",
    )


def test_the_documented_errors_are_caught_as_documented():
    for error in (dsa.CacheFullError, dsa.RecordingError, dsa.ServiceError, ConfigError):
        assert issubclass(error, dsa.DSAError)
    for error in (dsa.PeerError, dsa.DivergenceError):
        assert issubclass(error, GroupError)
        assert issubclass(error, dsa.DSAError)


def test_the_documented_loop_of_a_front_end_runs():
    front = dsa.IndexerFrontEnd(V32).requires_grad_(False)
    for parameter in front.parameters():
        parameter.fill_(0.5)
    dtype = next(front.parameters()).dtype
    hidden, q_lora = torch.ones(3, 16, dtype=dtype), torch.ones(3, 8, dtype=dtype)
    with dsa.TopKRuntime(dsa.RuntimeConfig(device="cpu")) as runtime:
        indexer = front.new_indexer(runtime)
        cache = front.new_cache(pages=1, hadamard=True, scale_format="ue8m0")
        queries, keys, weights = front(hidden, q_lora, torch.arange(3))
        indices = indexer.select(queries, weights, cache, cache.append("request", keys), layer=1)
    assert indices[-1].tolist() == [0, 1, 2, -1]
    assert (front.description.k, len(front.pool(keys))) == (4, 3)
    starts, ends = torch.zeros(3, dtype=torch.int32), torch.arange(1, 4)
    options = {"hadamard": True, "scale_format": "ue8m0"}
    assert torch.equal(select_packed(queries, keys, weights, starts, ends, 4, **options), indices)


def test_the_configs_fields_keep_their_defaults():
    config = dsa.RuntimeConfig()
    assert {name: getattr(config, name) for name in DEFAULTS} == DEFAULTS
    assert dsa.RuntimeConfig(**DEFAULTS) == config


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_its_documented_flags(command, monkeypatch, capsys):
    module, *words = command.split()
    monkeypatch.setattr(sys, "argv", [module, *words, "--help"])
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the server would take over Ctrl-C
    monkeypatch.delitem(sys.modules, module if "serve" in module else f"{module}.__main__", False)
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module(module, run_name="__main__")
    offered = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    assert not {"help", *FLAGS[command].split()} - offered


@pytest.mark.parametrize(
    ("variable", "values", "field", "meaning"),
    [
        ("SGLANG_DSA_TOPK_BROADCAST", "true 1 yes y on", "sync", "broadcast"),
        ("SGLANG_DSA_TOPK_BROADCAST", "false 0 no n off", "sync", "replicated"),
        ("SGLANG_DSA_TOPK_BROADCAST", "false", "allow_drift", True),
        ("SGLANG_DSA_FUSE_TOPK", "false", "fuse_topk", False),
        ("SGLANG_DSA_TOPK_FLASHINFER_DETERMINISTIC", "true", "flashinfer_deterministic", True),
        ("SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK", "large", "flashinfer_tie_break", "large"),
        ("DSA_RUNTIME_CACHE_DIR", "/folder", "kernels.cache_dir", Path("/folder")),
        ("XDG_CACHE_HOME", "/folder", "kernels.cache_dir", Path("/folder/dsa-runtime")),
    ],
)
def test_a_variable_keeps_its_meaning(variable, values, field, meaning, monkeypatch):
    monkeypatch.delenv("DSA_RUNTIME_CACHE_DIR", raising=False)
    for value in values.split():
        monkeypatch.setenv(variable, value)
        assert attrgetter(field)(dsa.RuntimeConfig.from_environment()) == meaning


@pytest.mark.parametrize(
    ("engine", "group"), [("sglang", "sglang.srt.plugins"), ("vllm", "vllm.general_plugins")]
)
def test_the_variables_switch_a_plug_in_on(engine, group, monkeypatch, tmp_path):
    """The engine is hidden, so a plug-in that accepts its settings fails as it attaches."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    name, target = setup["options.entry_points"][group].replace(" ", "").strip().split("=")
    assert name == "dsa_runtime"  # users list this in SGLANG_PLUGINS and VLLM_PLUGINS
    register = pkgutil.resolve_name(target)
    for module in [engine, *(each for each in sys.modules if each.startswith(f"{engine}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "0")
    register()
    monkeypatch.setenv("DSA_RUNTIME_RECORD_DIR", str(tmp_path))
    for variable, values in {
        "DSA_RUNTIME_PLUGIN": "1 strict",
        "DSA_RUNTIME_SCORER": "native engine",
        "DSA_RUNTIME_SYNC": "replicated sharded broadcast",
    }.items():
        monkeypatch.setenv(variable, "misspelt")
        with pytest.raises((SystemExit, dsa.DSAError), match=f"{variable}.*misspelt"):
            register()
        for value in values.split():
            monkeypatch.setenv(variable, value)
            with pytest.raises((SystemExit, dsa.DSAError), match=f"cannot attach to {engine}"):
                register()


def test_the_extras_keep_their_names():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert {"cuda12", "cuda13", "deep-gemm"} <= set(setup["options.extras_require"])


def test_the_checkers_report_keeps_its_fields():
    plan = Plan(backends=("native",), syncs=("broadcast",), cols=64, k=8, repeats=1)
    report = assert_group(SimpleNamespace(world_size=1), dsa.RuntimeConfig(device="cpu"), plan)
    document = report.as_json()
    assert (document["version"], document["passed"]) == (1, True)
    assert document.keys() >= {"hardware", "cases", "fastest_syncs"}
    fields = "split backend sync transport execution status microseconds detail"
    assert document["cases"][0].keys() >= set(fields.split())


def test_the_server_keeps_its_routes_metrics_and_client_calls():
    key = {"Authorization": "Bearer secret"}
    reads = ["/v2", "/v2/models/stats", "/metrics"]
    for model in ("topk", "indexer", "topk/versions/1"):
        reads += [f"/v2/models/{model}{end}" for end in ("", "/config", "/stats", "/ready")]
    with Job(None, "--cache-tokens 4096", env={"DSA_RUNTIME_API_KEY": "secret"}) as job:
        with dsa.Client(job.wait_ready().url, api_key="secret") as client:
            assert client.topk(torch.tensor([[1.0, 3, 2]]), None, 2).tolist() == [[1, 2]]
            with client.sequence(k=2, keep_first=1) as sequence:
                sequence.append(torch.ones(3, 128), tokens=3)
                sequence.truncate(sequence.length() - 2)
                step = torch.ones(1, 128), torch.ones(1, 16, 128), torch.ones(1, 16)
                assert sequence.step(*step).tolist() == [[0, 1]]
        assert not [path for path in reads if job.request(path, None, key).status != 200]
        assert job.request("/v2/repository/index", {}, key).status == 200
        assert [job.request(f"/v2/health/{end}").status for end in ("live", "ready")] == [200] * 2
        assert job.request(TOPK, {}).status == 401
        metrics = job.request("/metrics", None, key).body.decode()
    assert not [name for name in METRICS.split() if f"# TYPE dsa_{name} " not in metrics]
