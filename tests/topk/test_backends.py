"""The torch backend, a user's own, and libraries that cannot be used."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dsa_launch import doctor
from dsa_runtime import (
    Capabilities,
    DSAError,
    RuntimeConfig,
    TopKRuntime,
    available_backends,
    register_backend,
    select_topk,
)
from dsa_runtime.errors import ConfigError, UnavailableError
from dsa_runtime.reference import reference_topk
from dsa_runtime.topk import registry
from tests.ranks import run_ranks
from tests.selection_checks import ints, noise, seeded
from tests.topk.backend_checks import assert_same_sets, mappings, on, problem

LIBRARIES = [
    ("flashinfer", "flashinfer", "flashinfer-python"),
    ("sgl-kernel", "sgl_kernel", "sglang-kernel"),
]


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))
    registry.backends_of.cache_clear()


def by_sorting(scores, lengths, k, row_starts, tie_break=None):
    return reference_topk(scores, lengths, k, row_starts, tie_break).long()


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("name", ["torch", "My_Sort"])
def test_the_references_set_with_every_option(name, starts):
    register_backend("my-sort", by_sorting)
    scores, lengths, row_starts = problem(50, starts)
    before = scores.clone()
    for options in ({}, *mappings(*scores.shape).values()):
        for first, last in ((0, 0), (3, 20), (0, 50)):
            call = {**options, "row_starts": row_starts, "keep_first": first, "keep_last": last}
            found = select_topk(scores, lengths, 50, backend=name, **call)
            assert_same_sets(found, reference_topk(scores, lengths, 50, **call))
    assert torch.equal(scores.view(torch.int32), before.view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_torch_keeps_its_own_order_and_ties(dtype, device):
    scores = noise(5, 3000).round().to(device, dtype)
    scores[0, 10:], scores[1, ::7] = -torch.inf, torch.nan
    found = select_topk(scores, None, 200, backend="torch")
    assert torch.equal(found.long(), scores.topk(200).indices)


@pytest.mark.parametrize("k", [1, 7, 30, 100])
def test_torch_stays_inside_windows_that_hold_minus_infinity(k, device):
    generator = seeded(k)
    scores = noise(200, 80)
    scores[
        torch.rand(200, 80, generator=generator) < torch.linspace(0, 1, 200)[:, None]
    ] = -torch.inf
    starts, lengths = torch.randint(41, (2, 200), generator=generator)
    call = on(device, {"scores": scores, "lengths": lengths, "row_starts": starts})
    found = select_topk(k=k, backend="torch", **call).cpu()
    for row, start, length, positions in zip(scores, starts, lengths, found, strict=True):
        count = min(k, int(length))
        taken = positions[:count].tolist()
        assert len(set(taken) & set(range(length))) == count
        assert positions[count:].eq(-1).all()
        window = row[start : start + length]
        assert torch.equal(window[taken], window.topk(count).values)


def test_torch_with_nothing_to_select():
    assert select_topk(torch.empty(2, 0), None, 2, backend="torch").tolist() == [[-1, -1]] * 2
    assert select_topk(torch.empty(0, 5), None, 2, backend="torch").shape == (0, 2)


def test_calls_and_configs_are_held_to_the_declaration():
    able = Capabilities(dtypes=(torch.float32,), k=range(2, 4), tie_breaks=("large",))
    register_backend("mine", by_sorting, able)
    register_backend("gpu-only", by_sorting, Capabilities(devices=("cuda",)))
    ones = torch.ones(1, 4)
    assert select_topk(ones, None, 2, tie_break="large", backend="mine").tolist() == [[2, 3]]
    for call, message in [
        ({"k": 4}, "'mine' takes only a k of 2 to 3, got 4"),
        ({"scores": ones.half()}, "only float32 scores, got torch.float16"),
        ({"tie_break": "small"}, "cannot honour tie_break='small'"),
        ({"tie_break": "small", "backend": "torch"}, "'torch' cannot honour"),
        ({"backend": "gpu-only"}, "only on CUDA, but the device is cpu"),
        ({"backend": "mien"}, "did you mean 'mine'"),
        ({"backend": ["mine"]}, "backend must be one of"),
    ]:
        with pytest.raises(DSAError, match=message):
            select_topk(**{"scores": ones, "lengths": None, "k": 2, "backend": "mine", **call})
    with pytest.raises(ConfigError, match="'mine' is not deterministic"):
        TopKRuntime(RuntimeConfig(backend="mine", sync="replicated", device="cpu"))
    assert available_backends("cpu")["mine"] is None
    assert "only on CUDA" in available_backends("cpu")["gpu-only"]


def test_bad_registrations_are_refused():
    for arguments, message in [
        (("Native", by_sorting), "already registered"),
        (("", by_sorting), "name must be"),
        (("mine", None), "select must be a function"),
        (("mine", by_sorting, {"exact": True}), "must be a Capabilities"),
        (("mine", by_sorting, Capabilities(k=2048)), "k must be a range"),
        (("mine", by_sorting, Capabilities(k=(512, 2048))), "k must be a range"),
        (("mine", by_sorting, Capabilities(k=range(2048))), "k must be a range"),
        (("mine", by_sorting, Capabilities(devices="cuda")), "devices must be a tuple"),
        (("mine", by_sorting, Capabilities(dtypes=())), "dtypes must be a tuple"),
        (("mine", by_sorting, Capabilities(tie_breaks=("first",))), "tie_breaks must be"),
        (("mine", by_sorting, Capabilities(fused=True)), "never fused"),
    ]:
        with pytest.raises(DSAError, match=message):
            register_backend(*arguments)
    register_backend("one-row", lambda scores, lengths, k, starts: ints(*range(k)))
    with pytest.raises(DSAError, match=r"must return int32 or int64 \[3, 2\], got .* \[2\]"):
        select_topk(noise(3, 4), None, 2, backend="one-row")
    register_backend("no-window", lambda scores, lengths, k, starts: scores.topk(k).indices)
    with pytest.raises(DSAError, match="returned 8 for row 0, whose window has 3 positions"):
        select_topk(torch.arange(9.0)[None], ints(3), 2, backend="no-window")


def test_the_device_to_try_is_spelt_like_a_setting():
    assert available_backends("CPU") == available_backends(torch.device("cpu"))
    assert available_backends("cuda:99")["torch"] is not None
    with pytest.raises(DSAError, match="did you mean 'cuda'"):
        available_backends("cdua")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "is not installed"),
        ("__version__ = '0.2.9+cu124'", r"0.2.9\+cu124 is too old"),
        ("__version__ = '9.0'", "9.0 lacks "),
        ("raise OSError('undefined symbol: x')", "fails to load .OSError: undefined symbol: x"),
        ("import its_own_dependency", "fails to load .*its_own_dependency"),
    ],
)
@pytest.mark.parametrize(("name", "module", "package"), LIBRARIES)
def test_an_unusable_library_gives_its_cause_and_the_install_command(
    name, module, package, source, cause, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    if source is not None:
        del sys.modules[module]
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    message = f"{module} {cause}.*pip install -U '{package}>="
    with pytest.raises(UnavailableError, match=message) as error:
        select_topk(noise(1, 4), None, 2048, backend=name)
    assert str(error.value) in available_backends("cpu")[name]
    with pytest.raises(ConfigError, match=message):
        TopKRuntime(RuntimeConfig(decode_backend=name, device="cpu"))


def start_without_a_library_on_rank_1(rank):
    kind = registry.backend_class("flashinfer")
    kind.capabilities = Capabilities()  # lets start-up get as far as the import on a CPU
    sys.modules["flashinfer"] = None
    if rank == 0:
        kind.__init__ = registry.Backend.__init__
    with pytest.raises(UnavailableError) as error:
        TopKRuntime(RuntimeConfig(tp=2, backend="flashinfer", device="cpu"))
    return str(error.value)


def test_a_library_that_one_rank_lacks_stops_them_all():
    leader, follower = run_ranks(2, start_without_a_library_on_rank_1)
    assert follower.startswith("flashinfer is not installed")
    assert leader == f"rank 1 could not start: {follower}"


def test_importing_and_inert_plugins_load_no_optional_library(tmp_path):
    for name in ("flashinfer", "sgl_kernel", "cupy", "sglang", "vllm", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"import os; print('{name} was loaded'); os._exit(1)")
    program = (
        "import torch, dsa_runtime; dsa_runtime.select_topk(torch.ones(1, 2), None, 1)\n"
        "from dsa_runtime.adapters import transformers\n"
        "from dsa_runtime.adapters.sglang import plugin as sglang_plugin\n"
        "from dsa_runtime.adapters.vllm import plugin as vllm_plugin\n"
        "sglang_plugin.register(); vllm_plugin.register()"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {
        **os.environ,
        "PYTHONPATH": path,
        "DSA_RUNTIME_PLUGIN": "",
        "PYTHONUNBUFFERED": "1",
    }
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_doctor_gives_a_reason_for_whatever_is_unusable(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sgl_kernel", None)
    assert doctor.main([]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"native usable", "torch usable", "process-group (gloo) usable"} <= set(lines)
    assert any(line.startswith(f"torch {torch.__version__}") for line in lines)
    assert any(line.startswith("sgl-kernel not usable") and "pip install" in line for line in lines)
    for variable in ("DSA_RUNTIME_PLUGIN", "SGLANG_DSA_FUSE_TOPK"):
        monkeypatch.setenv(variable, "ye")
        assert doctor.main([]) == 1
        assert re.search(f"{variable}.*did you mean 'yes'", capsys.readouterr().out)


def test_the_docs_table_is_the_declaration():
    page = (Path(__file__).parents[2] / "docs/backends.md").read_text()
    tuned = RuntimeConfig(flashinfer_deterministic=True, flashinfer_tie_break="small")
    for name in ("native", "torch", "flashinfer", "sgl-kernel"):
        kind = registry.backend_class(name)
        able, best = kind.capabilities, kind.capabilities_with(tuned)
        cells = [f"`{name}`", ", ".join(able.devices), able.describe_dtypes(), able.describe_k()]
        cells.append(", ".join(able.tie_breaks) or "none")
        for promise in ("fused", "exact", "repeats", "batch_invariant"):
            can = "if set" if getattr(best, promise) else "no"
            cells.append("yes" if getattr(able, promise) else can)
        assert f"| {' | '.join(cells)} |" in page
