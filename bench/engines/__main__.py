"""`python -m bench.engines ENGINE`: a whole engine, stock, with the plug-in, and recording."""

import argparse
import contextlib
import importlib.util
import itertools
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from bench.collectives.table import Row, print_table
from bench.engines.protocol import MOST_SEQUENCES, Setup
from bench.engines.tiny_model import prompt, write_model
from bench.engines.whole import ENGINES, WholeEngine, whole_engine

_EQUAL_TOKENS, _EQUAL_REQUESTS, _NEW_TOKENS, _SPARE_TOKENS = 12000, 5, 129, 1024


class Contest:
    """Engines that have started, of which one works at a time."""

    def __init__(self, engines: Mapping[str, WholeEngine]) -> None:
        self._engines = engines

    def rows(self, tokens: int, sequences: int, rounds: int) -> Iterator[Row]:
        prompts = [prompt(1 + number, tokens) for number in range(sequences)]
        yield self._row("start, s", lambda engine, _: engine.wait_until_ready())
        yield self._row("first request, ms", self._first_request)
        yield self._row(f"answers to {_EQUAL_REQUESTS} equal requests", self._equal_requests)
        yield self._row("prefill, ms", lambda e, n: self._prefill(e, prompts[n]), len(prompts))
        for count, times in ((1, 4 * rounds), (sequences, rounds)):
            batch = prompts[:count]
            yield self._row(f"decode {count}, us", lambda e, _, b=batch: self._decode(e, b), times)
        yield self._row("steps that we scored", self._steps)

    def _row(
        self, title: str, measure: Callable[[WholeEngine, int], float | str], rounds: int = 1
    ) -> Row:
        """The median of the rounds, each of which takes the engines in the opposite order."""
        found: dict[str, list[float | str]] = {name: [] for name in self._engines}
        for number in range(rounds):
            for name in list(found)[:: 1 if number % 2 else -1]:
                found[name].append(measure(self._engines[name], number))
        print(title, found, file=sys.stderr, flush=True)
        return {"": title} | {name: statistics.median_low(each) for name, each in found.items()}

    def _first_request(self, engine: WholeEngine, _: int) -> float:
        engine.generate([prompt(0, _EQUAL_TOKENS)], 4)
        return engine.seconds * 1e3

    def _equal_requests(self, engine: WholeEngine, _: int) -> str:
        answers = []
        for _ in range(_EQUAL_REQUESTS):
            engine.forget_prefixes()
            answers += engine.generate([prompt(0, _EQUAL_TOKENS)], 48, logprobs=True)
        engine.forget_prefixes()
        texts, logprobs = (
            {(*each.tokens,) for each in answers},
            {(*each.logprobs,) for each in answers},
        )
        return f"{len(texts)} texts, {len(logprobs)} sets of log-probabilities"

    def _prefill(self, engine: WholeEngine, tokens: list[int]) -> float:
        engine.generate([tokens], 1)
        return engine.seconds * 1e3

    def _decode(self, engine: WholeEngine, prompts: Sequence[list[int]]) -> float:
        """The prefix cache has the prompts. The time is between ticks, so they do not count."""
        records = engine is self._engines.get("recording")
        answers = engine.generate(prompts, _NEW_TOKENS, record=records)
        if records and any(each.recorded != _NEW_TOKENS for each in answers):
            raise SystemExit("a recording lacks some of its request's steps")
        if any(each.cached < len(prompts[0]) - _SPARE_TOKENS for each in answers):
            raise SystemExit("the engine has dropped a prompt from its cache")
        ticks = [pair for each in answers for pair in itertools.pairwise(each.ticks)]
        steps = [
            (stop - start) / (last - first)
            for (first, start), (last, stop) in ticks
            if last > first
        ]
        return statistics.median(steps) * 1e6

    def _steps(self, engine: WholeEngine, _: int) -> str:
        steps = engine.counted("steps")
        ours = steps["scored"] and not (steps["selected"] or steps["engine"])
        if bool(steps) if engine is self._engines["stock"] else not ours:
            raise SystemExit(f"the plug-in counted {dict(steps)}, so these are not its figures")
        return f"{steps['scored']:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--tokens", type=int, default=131072, help="in a prompt")
    parser.add_argument(
        "--sequences",
        type=int,
        choices=range(2, MOST_SEQUENCES + 1),
        default=MOST_SEQUENCES,
        metavar=f"2..{MOST_SEQUENCES}",
        help="how many prompts are prefilled, and then decoded together",
    )
    parser.add_argument("--rounds", type=int, default=3, help="of decoding all the sequences")
    parser.add_argument("--no-recording", action="store_true")
    parser.add_argument("--logs", type=Path, default=Path("bench-results"), help="the engines'")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or importlib.util.find_spec(arguments.engine) is None:
        parser.error(f"this benchmark needs a CUDA device, and {arguments.engine} with its kernels")
    if min(arguments.tokens, arguments.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    context = max(arguments.tokens, _EQUAL_TOKENS) + _SPARE_TOKENS
    setup = Setup(context, (MOST_SEQUENCES + 1) * context, chunk=8192)
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_model(folder / "model")
        ours = {"DSA_RUNTIME_PLUGIN": "strict"}
        cold = {"DSA_RUNTIME_CACHE_DIR": str(folder / "empty")}
        contenders = {"stock": {}, "plug-in": ours | cold}
        if not arguments.no_recording:
            contenders["recording"] = ours | {"DSA_RUNTIME_RECORD": "1"}
        engines = {}
        for name, variables in contenders.items():
            log = stack.enter_context(
                (arguments.logs / f"{arguments.engine}-{name}.log").open("wb")
            )
            starting = whole_engine(arguments.engine, model, setup, variables, output=log)
            engines[name] = stack.enter_context(starting)
        contest = Contest(engines)
        rows = list(contest.rows(arguments.tokens, arguments.sequences, arguments.rounds))
    gpu = torch.cuda.get_device_name()
    print_table(f"{arguments.engine} on {gpu}, prompts of {arguments.tokens} tokens", rows)


if __name__ == "__main__":
    main()
