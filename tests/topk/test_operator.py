"""`select_topk` as a torch operator."""

import pytest
import torch

from dsa_runtime import select_topk
from dsa_runtime.reference import reference_topk
from tests.selection_checks import ints, noise


def test_opcheck(device):
    scores, lengths = noise(3, 500).to(device), ints(500, 20, 0).to(device)
    table = torch.arange(24, dtype=torch.int32, device=device).view(3, 8)
    out = torch.zeros(3, 32, dtype=torch.int32, device=device)
    operators = torch.ops.dsa_runtime
    reports = [
        torch.library.opcheck(operators.select_topk.default, (scores, None, 32)),
        torch.library.opcheck(
            operators.select_topk_into.default,
            (out, scores, lengths, 32, None, "large", "native", 1, 2, table),
        ),
    ]
    assert all(set(report.values()) == {"SUCCESS"} for report in reports)


@pytest.mark.parametrize("with_out", [False, True])
def test_compiles_as_one_graph(device, with_out):
    def step(scores, lengths, out):
        return select_topk(scores * 2, lengths, 32, out=out, offsets=lengths, keep_last=2)

    # Inductor's CPU code needs a C++ compiler and half a minute; tracing is the same without it.
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for rows, cols in ((3, 500), (5, 9000)):  # the second call makes the shapes symbolic
        scores, lengths = noise(rows, cols), torch.arange(rows, dtype=torch.int32) * 100
        out = torch.zeros(rows, 32, dtype=torch.int32, device=device) if with_out else None
        result = compiled(scores.to(device).requires_grad_(), lengths.to(device), out)
        expected = reference_topk(scores, lengths, 32, offsets=lengths, keep_last=2)
        assert torch.equal(result.cpu(), expected)
        assert out is None or torch.equal(out.cpu(), expected)
