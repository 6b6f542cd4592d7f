import itertools
import re

import pytest
import torch.distributed as dist

from dsa_runtime import RuntimeConfig, TopKRuntime
from dsa_runtime.config.rules import check_config, violations
from dsa_runtime.errors import ConfigError
from dsa_runtime.topk.registry import backend_classes
from tests.ranks import run_ranks

BROKEN = [
    ({"sync": "Replicated", "backend": "SGL_kernel"}, "is not deterministic.*'broadcast'"),
    ({"sync": "replicated", "decode_backend": "flashinfer"}, "decode_backend.*deterministic"),
    ({"backend": "flashinfer", "device": "cpu"}, "only on CUDA.*use 'native'"),
    ({"speculative_backend": "sgl-kernel", "device": "CPU"}, "speculative_backend.*only on CUDA"),
    ({"backend": "sgl-kernel", "topk": 512}, "only a k of 2048, got 512"),
    ({"prefill_backend": "flashinfer", "topk": 4096}, "only a k of 1 to 2048, got 4096"),
    ({"backend": "torch", "tie_break": "small"}, "cannot honour tie_break='small'"),
    ({"backend": "sgl-kernel", "tie_break": "LARGE"}, "cannot honour tie_break='large'"),
    (
        {"backend": "flashinfer", "tie_break": "small", "flashinfer_tie_break": "large"},
        "contradicts",
    ),
    ({"dp": 3}, "dp=3 does not divide"),
    ({"tp": 3}, "world size of 4 does not fit"),
    ({"transport": "cupy", "device": "cpu"}, "needs CUDA"),
    ({"backend": "flashinfre"}, "did you mean 'flashinfer'"),
    ({"decode_backend": "sglkernel"}, "decode_backend.*did you mean 'sgl-kernel'"),
    ({"backend": None}, "backend must be one of"),
    ({"sync": "auto", "backend": "sgl-kernel"}, "sync is 'auto', but.*deterministic"),
    ({"sync": "replicate"}, "did you mean 'replicated'"),
    ({"tie_break": "smallest"}, "did you mean 'small'"),
    ({"device": "cdua"}, "did you mean 'cuda'"),
    ({"device": "cuda:-1"}, "device must be"),
    ({"dp": 0}, "dp must be an int of at least 1"),
    ({"tp": "4"}, "tp must be an int"),
    ({"topk": 0, "backend": "sgl-kernel"}, "topk must be an int from 1 to 8192"),
    ({"audit_every": -1}, "audit_every must be"),
    ({"timeout": float("nan")}, "timeout must be"),
    ({"audit": "false"}, "audit must be True or False"),
]
UNRELATED = {
    "fuse_topk": (True, False),
    "shared_page_table": (True, False),
    "check_calls": (True, False),
    "dp": (1, 2, 4),
    "sync": ("broadcast", "sharded"),
}


def problems_with(**settings):
    return violations(
        RuntimeConfig(**{"tp": 4, "device": "cuda", **settings}), backend_classes(), 4
    )


@pytest.mark.parametrize(("settings", "message"), BROKEN)
def test_a_rule_fires_alone_whatever_else_is_set(settings, message):
    for values in itertools.product(*UNRELATED.values()):
        (problem,) = problems_with(**dict(zip(UNRELATED, values, strict=True)) | settings)
        assert re.search(message, problem)


@pytest.mark.parametrize(
    "settings",
    [
        {"sync": "replicated", "tie_break": "large", "topk": 8192},
        {"sync": "replicated", "backend": "torch", "device": "cpu"},
        {"sync": "replicated", "backend": "flashinfer", "flashinfer_deterministic": True},
        {"backend": "flashinfer", "tie_break": "large", "flashinfer_tie_break": "large"},
        {"backend": "sgl-kernel", "topk": 2048, "sync": "sharded", "dp": 2},
        {"tp": 2, "dp": 2, "transport": "cupy"},
    ],
)
def test_sound_settings_pass(settings):
    assert problems_with(**settings) == []


def test_every_violation_is_reported_before_a_group_forms(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    config = RuntimeConfig(4, 3, "sgl-kernel", "replicated", "cpu", topk=5, tie_break="small")
    with pytest.raises(ConfigError, match="5 problems"):
        TopKRuntime(config)
    assert not dist.is_initialized()


def test_sglangs_switch_for_the_broadcast_only_warns(monkeypatch, caplog):
    monkeypatch.setenv("SGLANG_DSA_TOPK_BROADCAST", "false")
    check_config(RuntimeConfig.from_environment(device="cuda"), backend_classes())
    assert not caplog.text
    check_config(
        RuntimeConfig.from_environment(backend="sgl-kernel", device="cuda"), backend_classes()
    )
    assert "ranks may attend to different tokens" in caplog.text


def test_a_flashinfer_setting_without_flashinfer_warns(caplog):
    check_config(RuntimeConfig(flashinfer_tie_break="large"), backend_classes())
    assert "flashinfer_tie_break has no effect" in caplog.text


def start_with_odd_settings(rank):
    odd = {1: {"backend": "torch"}, 2: {"sync": "sharded"}}.get(rank, {})
    with pytest.raises(ConfigError) as error:
        TopKRuntime(RuntimeConfig(tp=3, device="cpu", **odd))
    return str(error.value)


def test_ranks_with_different_settings_are_refused():
    for message in run_ranks(3, start_with_odd_settings):
        assert "same backend, but it is 'native' on ranks 0, 2; 'torch' on rank 1" in message
        assert "same sync, but it is 'broadcast' on ranks 0, 1; 'sharded' on rank 2" in message
