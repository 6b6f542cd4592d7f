"""Our stand-ins for the CUDA kernels of SGLang's pooling models, beside those kernels."""

import pytest
import torch

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang import patches, trials
from dsa_runtime.adapters.sglang.pooled import PooledTopk
from tests.selection_checks import ints, seeded
from tests.topk.backend_checks import assert_same_sets, tie_free

pytestmark = pytest.mark.gpu
K, WIDTH, KERNELS, LAYERS = 512, 4096, "sglang.kernels.ops.attention", "sglang.srt.layers.attention"


class Problem:
    def __init__(self):
        self.scores = tie_free(4, WIDTH).cuda()
        self.lengths, self.starts = ints(4000, 9, K + 1, 2000).cuda(), ints(0, 8, 64, 100).cuda()
        self.out, self.raw = torch.full((2, 4, K), 7, dtype=torch.int32, device="cuda")

    def table(self, columns):
        return torch.randperm(4 * columns, generator=seeded(1)).view(4, columns).int().cuda()

    def paged(self, kernel):
        kernel(self.scores, self.lengths, self.table(WIDTH // 64), self.out, 64, self.raw)
        return self.out, self.raw

    def planned(self, kernel):
        plan = find(f"{KERNELS}.dsv4.topk:plan_topk_v2")(self.lengths)
        kernel(self.scores, self.lengths, self.table(WIDTH // 64), self.out, 64, plan, self.raw)
        return self.out, self.raw

    def ragged(self, kernel):
        windows = {"out_offsets": 1000 * self.starts, "row_starts": self.starts}
        kernel(self.scores, self.lengths, out_indices=self.out, **windows)
        return [self.out]

    def within_blocks(self, kernel):
        distinct = (self.scores.argsort() + 0x3000).short().view(torch.bfloat16)
        kernel(distinct, self.lengths, self.table(WIDTH // 8), self.out, 8)
        return [self.out]

    def groups_and_tail(self, kernel):
        given = self.scores, self.lengths, 4, 4 * K
        tokens = {"seq_lens": 4 * self.lengths + ints(0, 1, 2, 3).cuda(), "out_rows": 6}
        mappings = {}, {"page_table": self.table(4 * WIDTH)}
        mappings += ({"topk_offsets": 1000 * self.starts, "row_starts": self.starts},)
        return [kernel(*given, **tokens, **mapping) for mapping in mappings]

    def between(self, kernel):
        return [kernel(self.scores, self.starts, self.starts + self.lengths, K)]

    def in_windows(self, kernel):
        return [kernel(self.scores, self.lengths, K, starts) for starts in (None, self.starts)]


V4, V41 = patches.V4_TOPK, patches.V41_TOPK
CASES = {
    f"{KERNELS}.dsv4.topk:topk_transform_paged": (V4, Problem.paged),
    f"{KERNELS}.dsv4.topk:topk_transform_paged_v2": (V4, Problem.planned),
    f"{KERNELS}.dsv4.topk:topk_transform_ragged_v2": (V41, Problem.ragged),
    f"{KERNELS}.dsv4.topk:topk_transform_bf16_small": (V41, Problem.within_blocks),
    f"{LAYERS}.dsa.kpool_fp8_index:topk_from_pooled_history_logits": (
        patches.GLM_TOPK,
        Problem.groups_and_tail,
    ),
    f"{LAYERS}.qsa.kernel:qsa_fast_topk": (patches.QWEN_TOPK, Problem.between),
    f"{KERNELS}.fast_topk:fast_topk": (patches.QWEN_TOPK, Problem.in_windows),
}


@pytest.mark.parametrize("target", CASES, ids=lambda target: target.partition(":")[2])
def test_we_select_the_same_sets(load_sglang_plugins, target):
    feature, call = CASES[target]
    theirs = call(Problem(), stock := find(target))
    plugin = load_sglang_plugins()
    assert plugin.apply(feature, PooledTopk(plugin.indexers, None)) is None
    assert find(target) is not stock
    for found, expected in zip(call(Problem(), find(target)), theirs, strict=True):
        assert_same_sets(found, expected)


@pytest.mark.parametrize(
    ("feature", "trial"),
    [
        (V4, trials.v4_topk),
        (patches.GLM_TOPK, trials.glm_topk),
        (patches.QWEN_TOPK, trials.qwen_topk),
    ],
    ids=["v4", "glm", "qwen"],
)
def test_the_start_up_trials_pass(load_sglang_plugins, feature, trial):
    plugin = load_sglang_plugins()
    plugin.apply(feature, PooledTopk(plugin.indexers, None))
    assert plugin.verifier.trial(lambda: trial(torch.device("cuda", 0))) is None
