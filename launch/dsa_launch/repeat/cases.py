"""Asks for one completion in several situations, and compares each answer with the first."""

import random
import time
import uuid
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from dsa_launch.repeat.server import Completion, CompletionServer, Token

# The server turns this into token ids, and the prompts are drawn from those. We therefore need no
# tokenizer, and still know each prompt's exact length.
_SAMPLE_TEXT = (
    "On the 14th of March the ferry left the harbour at dawn, carrying 230 passengers, a piano and "
    "two crates of lemons. Halfway across, the engineer noticed that one gauge had stopped moving. "
    "She wrote down the time, checked every valve twice, and asked the captain whether anyone had "
    "seen such a thing before. Nobody had, so they slowed to five knots and read the manual aloud."
)
# Half of a load is sent up to this long before our request: soon enough to be still running.
_LEAD_SECONDS = 0.05


class Result(NamedTuple):
    """How one case's answer compares with the answer that the prompt first got alone."""

    prompt_tokens: int
    case: str
    logprobs_differ_at: int | None
    ids_differ_at: int | None
    note: str

    @property
    def same(self) -> bool:
        return self.logprobs_differ_at is None and self.ids_differ_at is None


def load_sizes(most: int) -> list[int]:
    """How many other requests run beside ours, in each case under load."""
    return sorted({most, max(most // 4, 1), 1})


def request_count(prompts: int, most_others: int) -> int:
    """How many completions a whole run asks for."""
    return 1 + prompts * (4 + sum(1 + others for others in load_sizes(most_others)))


class RepeatCases:
    """The constructor sends one short request, to learn some of the model's token ids."""

    def __init__(self, server: CompletionServer, model: str, max_tokens: int, seed: int) -> None:
        self._server, self._model, self._max_tokens = server, model, max_tokens
        self._random = random.Random(seed)
        sample = server.complete(model, _SAMPLE_TEXT, 1, _new_salt())
        self._first_id = sample.prompt[0]  # many models start every prompt with a special token
        # SGLang refuses a prompt of only zeros as empty.
        self._ids = list(filter(None, [*sample.prompt[1:], sample.tokens[0].id])) or [1]

    def results(self, lengths: Sequence[int], most_others: int) -> Iterator[Result]:
        """The longest prompt goes first, so that a server which refuses it does so at once."""
        for length in sorted(lengths, reverse=True):
            yield from self._results_for(self._prompt(length), most_others, max(lengths))

    def _results_for(self, prompt: list[int], most_others: int, longest: int) -> Iterator[Result]:
        salt, count = _new_salt(), self._max_tokens
        first = self._complete(prompt, count, salt)

        def compare(case: str, answer: Completion, note: str = "", start: int = 0) -> Result:
            if answer.cached_tokens:
                note = ", ".join(filter(None, [note, f"{answer.cached_tokens} tokens cached"]))
            logprobs, ids = _first_differences(first.tokens, answer.tokens, start)
            return Result(len(prompt), case, logprobs, ids, note)

        hit = self._complete(prompt, count, salt)
        note = {None: "the server does not say if it hit", 0: "the cache was not hit"}
        yield compare("after a prefix hit", hit, note.get(hit.cached_tokens, ""))
        alone = self._complete(prompt, count)
        yield compare("alone again", alone)
        start = count // 2
        resumed = self._complete(prompt + [each.id for each in first.tokens[:start]], count - start)
        yield compare(f"resumed at token {start}", resumed, start=start)
        for size in load_sizes(most_others):
            answer, others = self._under_load(prompt, size, longest, alone.received - alone.sent)
            beside = sum(
                each.sent < answer.received and answer.sent < each.received for each in others
            )
            yield compare(f"under a load of {size}", answer, f"{beside} overlapped it")

    def _under_load(
        self, prompt: list[int], size: int, longest: int, seconds_alone: float
    ) -> tuple[Completion, list[Completion]]:
        """Our answer, and those of `size` others, which arrive in turn before and during ours."""
        draw, count = self._random, self._max_tokens
        lead = min(seconds_alone / 4, _LEAD_SECONDS)
        requests = [(lead, prompt, count)]
        for number in range(size):
            delay = draw.uniform(lead, seconds_alone) if number % 2 else draw.uniform(0, lead)
            other = self._prompt(draw.randint(2, longest))
            requests.append((delay, other, draw.randint(count // 2, count)))

        def send(delay: float, tokens: list[int], new_tokens: int) -> Completion:
            time.sleep(delay)
            return self._complete(tokens, new_tokens)

        with ThreadPool(len(requests)) as pool:  # unlike an executor's, its threads end on Ctrl-C
            ours, *others = pool.starmap(send, requests, chunksize=1)
        return ours, others

    def _prompt(self, length: int) -> list[int]:
        return [self._first_id, *self._random.choices(self._ids, k=length - 1)]

    def _complete(self, prompt: list[int], count: int, salt: str = "") -> Completion:
        """Without a `salt`, the request cannot hit the prefix cache."""
        return self._server.complete(self._model, prompt, count, salt or _new_salt())


def _new_salt() -> str:
    return uuid.uuid4().hex


def _first_differences(
    expected: list[Token], found: list[Token], start: int
) -> tuple[int | None, int | None]:
    """Where the log-probabilities, and the ids, of `found` first differ from `expected[start:]`."""
    pairs = list(enumerate(zip(expected[start:], found, strict=True), start))
    return (
        next((index for index, (one, other) in pairs if one.logprobs != other.logprobs), None),
        next((index for index, (one, other) in pairs if one.id != other.id), None),
    )
