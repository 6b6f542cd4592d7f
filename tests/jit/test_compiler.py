"""Every kernel compiles without a GPU, and the cache survives what users' machines do to it."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime import DSAError
from dsa_runtime.config import KernelConfig
from dsa_runtime.jit import compiler
from dsa_runtime.jit.compiler import build_cubin
from dsa_runtime.jit.libraries import import_nvrtc
from dsa_runtime.kernels.elias_fano.launcher import DECODE_ROWS, ENCODE_ROWS, RowCode
from dsa_runtime.kernels.mapping.launcher import MAP_POSITIONS, mapping_defines
from dsa_runtime.kernels.topk.plan import SELECT_TOPK, VARIANTS, Form
from tests.jit.nvrtc import ELF, needs_nvrtc

FORMS = [Form(torch.float32, False), Form(torch.bfloat16, True), Form(torch.float16, False)]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "value.cuh").write_text("constexpr int kValue = VALUE;")
    path = tmp_path / "tiny.cu"
    path.write_text('#include "value.cuh"\nextern "C" __global__ void f(int* p) { *p = kValue; }')
    return path


def build(source, cache, value=1):
    return build_cubin(source, "sm_90", {"VALUE": value}, cache)


@needs_nvrtc
@pytest.mark.parametrize(("turn", "arch"), [(0, "sm_80"), (1, "sm_90"), (2, "sm_100")])
def test_selection_kernels_compile(turn, arch, tmp_path):
    """Each variant for each architecture; the forms take turns, so that each pair occurs."""
    hopper = arch != "sm_80"
    coded = RowCode(8191, 15).defines | mapping_defines(True)
    jobs = [(MAP_POSITIONS, mapping_defines(True)), (ENCODE_ROWS, coded), (DECODE_ROWS, coded)]
    jobs += [
        (SELECT_TOPK, variant.defines(FORMS[(turn + number) % len(FORMS)], hopper))
        for number, variant in enumerate(VARIANTS)
        if hopper or not variant.role  # two launches need clusters
    ]

    def compile_one(job):
        return job[0].compile(arch, {**job[1], "DSA_HOPPER": hopper}, tmp_path)

    with ThreadPoolExecutor(2) as pool:
        assert all(cubin.startswith(ELF) for cubin in pool.map(compile_one, jobs))


SECOND_THREAD = """
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from dsa_runtime.jit.compiler import build_cubin

source, cache = map(Path, sys.argv[1:])
pool, others = ThreadPoolExecutor(), []

def overtake(event, arguments):
    if event == "ctypes.dlopen" and "nvrtc-builtins" in str(arguments[0]) and not others:
        others.append(pool.submit(build_cubin, source, "sm_90", {"VALUE": 2}, cache))
        wait(others, 0.5)

sys.addaudithook(overtake)
build_cubin(source, "sm_90", {"VALUE": 1}, cache)
print(len([other.result() for other in others]))
"""


@needs_nvrtc
def test_a_thread_may_compile_while_another_is_loading_nvrtc(source, tmp_path):
    code = f"import sys; sys.path = {sys.path!r}{SECOND_THREAD}"
    overtaken = subprocess.check_output([sys.executable, "-c", code, source, tmp_path / "cache"])
    if not int(overtaken):
        pytest.skip("this NVRTC loads its builtins itself")
    assert len(list((tmp_path / "cache").iterdir())) == 2


@needs_nvrtc
def test_a_cached_kernel_is_not_compiled_again(source, tmp_path, monkeypatch):
    cubin = build(source, tmp_path / "cache")
    monkeypatch.delattr(compiler, "_compile")
    assert build(source, tmp_path / "cache") == cubin


@needs_nvrtc
def test_flags_and_headers_are_part_of_the_key(source, tmp_path):
    cubins = {build(source, tmp_path / "cache"), build(source, tmp_path / "cache", value=2)}
    (tmp_path / "value.cuh").write_text("constexpr int kValue = VALUE + 5;")
    assert len(cubins | {build(source, tmp_path / "cache")}) == 3


@needs_nvrtc
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-99], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_entry_is_replaced(source, tmp_path, damage, caplog):
    cubin = build(source, tmp_path / "cache")
    (entry,) = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert build(source, tmp_path / "cache") == cubin
    assert entry.read_bytes() == whole
    assert "damaged" in caplog.text


@needs_nvrtc
def test_a_home_that_cannot_be_written(source, caplog):
    cache = source / ".cache"  # below a file, which stops root too
    assert build(source, cache).startswith(ELF)
    assert "DSA_RUNTIME_CACHE_DIR" in caplog.text


def build_when_all_are_ready(source, cache, ready, results):
    ready.wait()
    results.put(build(source, cache))


@needs_nvrtc
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_eight_ranks_start_at_once(source, tmp_path):
    import_nvrtc()
    context = multiprocessing.get_context("fork")
    arguments = (source, tmp_path / "cache", context.Barrier(8), context.Queue())
    ranks = [context.Process(target=build_when_all_are_ready, args=arguments) for _ in range(8)]
    for rank in ranks:
        rank.start()
    cubins = {arguments[-1].get(timeout=60) for _ in ranks}
    for rank in ranks:
        rank.join()
    (entry,) = (tmp_path / "cache").iterdir()
    assert len(cubins) == 1
    assert entry.read_bytes().endswith(cubins.pop())


@needs_nvrtc
def test_a_compile_error_shows_the_log(source, tmp_path):
    source.write_text("__global__ void f() { no_such_name(); }")
    with pytest.raises(DSAError, match="no_such_name"):
        build(source, tmp_path / "cache")


@needs_nvrtc
def test_compiling_needs_no_cupy(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    import_nvrtc.cache_clear()
    assert build(source, tmp_path / "cache").startswith(ELF)


@pytest.mark.parametrize(
    ("torch_cuda", "command"),
    [("12.4", r"'cuda-bindings==12\.\*'$"), (None, "'cuda-bindings==13.*'nvidia-cuda-nvrtc")],
)
def test_missing_cuda_bindings_gives_the_install_command(monkeypatch, torch_cuda, command):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    with pytest.raises(DSAError, match=f"pip install {command}"):
        import_nvrtc.__wrapped__()


@needs_nvrtc
def test_the_key_covers_what_is_included_from_anywhere(tmp_path):
    for name in ("kernel", "common/deep"):
        (tmp_path / name).mkdir(parents=True)
    source, value = tmp_path / "kernel/tiny.cu", tmp_path / "common/deep/value.inc"
    source.write_text('#include "../common/a.cuh"\n__global__ void f(int* p) { *p = kValue; }')
    (tmp_path / "common/a.cuh").write_text('  #  include "deep/value.inc"  // a comment')
    cubins = set()
    for number in (1, 2):
        value.write_text(f"constexpr int kValue = {number};")
        cubins.add(build(source, tmp_path / "cache"))
    assert len(cubins) == 2
    source.write_text("#include VALUE")
    with pytest.raises(DSAError, match="the cache needs a file's name"):
        build(source, tmp_path / "cache")


@needs_nvrtc
def test_a_gpu_that_nvrtc_does_not_know_gets_its_family_or_a_message(monkeypatch):
    monkeypatch.setattr(import_nvrtc(), "nvrtcGetSupportedArchs", lambda: (0, [90, 100, 101, 120]))
    found = [compiler.target_for(*gpu) for gpu in ((9, 0), (10, 0), (10, 3), (12, 1))]
    assert found == ["sm_90", "sm_100", "sm_101", "sm_120"]
    with pytest.raises(DSAError, match=r"NVRTC .* cannot compile for this GPU, which is sm_110"):
        compiler.target_for(11, 0)


@needs_nvrtc
@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: f"~/{path.name}"])
def test_the_cache_folder_may_be_any_kind_of_path(source, tmp_path, monkeypatch, spell):
    monkeypatch.setenv("HOME", str(tmp_path))
    cubin = build(source, KernelConfig(cache_dir=spell(tmp_path / "cache")).cache_dir)
    (entry,) = (tmp_path / "cache").iterdir()
    assert entry.read_bytes().endswith(cubin)
