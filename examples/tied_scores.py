"""With tied scores and a kernel that does not repeat, ranks attend to different tokens.

    torchrun --nproc-per-node 4 -m examples.tied_scores --tp 4 [--kernel sgl-kernel]

Every rank has the same scores. They come out of a ReLU, so most are zero, and the k-th best lies
in that plateau. Any choice among the zeros is a correct top-k.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from dsa_runtime import DSAError, RuntimeConfig, TopKRuntime, select_topk

ROWS, CONTEXT, K = 4, 32_768, 2048


def simulated_race(scores: Tensor) -> Tensor:
    """Imitates a GPU kernel in which a tie goes to whichever thread comes first."""
    arrival = torch.randperm(CONTEXT, device=scores.device)
    return arrival[scores[:, arrival].topk(K).indices].int()


def report(runtime: TopKRuntime, label: str, select: Callable[[], Tensor]) -> None:
    """Select twice, and print how many of the leader's first tokens another selection lacks."""
    first, second = (runtime.group.all_gather(select()) for _ in range(2))

    def lacking(other: Tensor) -> int:
        return max(int((~torch.isin(a, b)).sum()) for a, b in zip(first[0], other, strict=True))

    across_ranks, across_runs = max(map(lacking, first)), lacking(second[0])
    if runtime.is_leader:
        print(
            f"{label}: {across_ranks} of {K} tokens differ between ranks, "
            f"{across_runs} between runs",
            flush=True,
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--kernel", help="a GPU backend to use instead of the simulated race")
    given = parser.parse_args(argv)
    try:
        config = RuntimeConfig(tp=given.tp, sync="replicated", device=given.device)
        with TopKRuntime(config) as runtime:
            noise = torch.randn(ROWS, CONTEXT, generator=torch.Generator().manual_seed(0))
            scores = (noise - 2).relu().to(runtime.device)
            torch.manual_seed(runtime.rank)  # each rank's threads race in their own way
            name, kernel = "simulated race", partial(simulated_race, scores)
            if given.kernel:
                name = given.kernel
                kernel = partial(select_topk, scores, None, K, backend=given.kernel)
            report(runtime, f"{name} on each rank", kernel)
            report(runtime, f"{name}, then broadcast", lambda: runtime.broadcast(kernel()))
            report(runtime, "native on each rank", lambda: runtime.select(scores, None, K))
    except DSAError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
