"""The flags, the progress lines and the table of `python -m dsa_launch repeat`."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence

from dsa_comm import SetupError
from dsa_comm.numbers import positive_seconds
from dsa_launch.repeat.cases import RepeatCases, Result, request_count
from dsa_launch.repeat.server import CompletionServer, ServerError
from dsa_launch.text import format_table, token_count
from dsa_runtime.config.settings import read_api_key
from dsa_runtime.errors import ConfigError

_HEADINGS = ("prompt", "case", "result", "log-probabilities from", "tokens from", "note")
_MAX_PROMPTS = 16


def main(argv: list[str]) -> int:
    parser = _parser()
    flags, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would print the values too, and one may be the API key
        names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        parser.error(f"unknown flag {names[0]}" if names else "expected one URL, and then flags")
    lengths = set(flags.prompt_tokens)
    try:
        if len(lengths) > _MAX_PROMPTS:
            raise SetupError(
                f"--prompt-tokens takes up to {_MAX_PROMPTS} lengths, got {len(lengths)}"
            )
        key = read_api_key(flags.api_key) or ""
        timeout = positive_seconds("--timeout", flags.timeout)
        server = CompletionServer(flags.url, key, timeout, flags.load + 1)
    except (SetupError, ConfigError) as error:
        parser.error(str(error))
    results: list[Result] = []
    try:
        model = flags.model or server.only_model()
        _progress(
            f"sending {request_count(len(lengths), flags.load)} requests for {server.quote(model)} "
            f"to {server.url}, at most {flags.load + 1} at a time"
        )
        cases = RepeatCases(server, model, flags.max_tokens, flags.seed)
        for result in cases.results(list(lengths), flags.load):
            results.append(result)
            _progress(f"{_word(result)}  {result.prompt_tokens:,} tokens, {result.case}")
    except (ServerError, KeyboardInterrupt) as error:
        if results:
            print(_table(results))
        _progress(f"the check did not finish: {str(error) or 'it was interrupted'}")
        return 2 if isinstance(error, ServerError) else 128 + signal.SIGINT
    differing = sum(not result.same for result in results)
    summary = "FAILED" if differing else "PASSED"
    print(f"{_table(results)}\n\n{summary}: {differing} of {len(results)} answers differ")
    return int(differing > 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dsa_launch repeat",
        description="Ask a running SGLang or vLLM server for one greedy completion: alone, after a "
        "prefix hit, resumed midway and under load. Exits 0 if the tokens and log-probabilities "
        "are always the same, 1 if they differ, and 2 if the check could not be made.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("url", metavar="URL", help="the server's OpenAI-compatible API, such as localhost:8000")
    add("--model", help="the served model's name (the only one that the server lists)")
    add("--api-key", help="safer in DSA_RUNTIME_API_KEY, where other users cannot see it")
    add(
        "--prompt-tokens",
        nargs="+",
        type=_count(2, 1 << 20),
        default=[200, 6000],
        metavar="N",
        help="a prompt for each length; attention is sparse only past the model's k (200 6000)",
    )
    add("--max-tokens", type=_count(2, 4096), default=32, help="tokens in each answer (32)")
    add("--load", type=_count(1, 256), default=16, help="most other requests at one time (16)")
    add("--seed", type=int, default=0, help="chooses the prompts and the load (0)")
    add("--timeout", type=float, default=600.0, help="seconds to wait for an answer (600)")
    return parser


def _count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not least <= (number := token_count(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, got {number}")
        return number

    return parse


def _table(results: Sequence[Result]) -> str:
    rows: list[Sequence[str]] = [_HEADINGS]
    for each in results:
        places = each.logprobs_differ_at, each.ids_differ_at
        firsts = ("-" if place is None else f"token {place}" for place in places)
        rows.append((f"{each.prompt_tokens:,}", each.case, _word(each), *firsts, each.note))
    return format_table(rows)


def _word(result: Result) -> str:
    return "same" if result.same else "DIFFERS"


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
