"""The schedule that never cuts a row, and the cases with which whole engines are tested."""

import contextlib

import pytest
import torch

from bench.engines.invariance.cases import MOST_OTHERS, NEW_TOKENS, Answer, Setup, findings
from dsa_runtime.adapters.engines.invariance import uncut_schedule


@pytest.mark.parametrize("parts", [1, 3, 66, 132])
@pytest.mark.parametrize("batch", [1, 2, 65, 132, 133, 4096])
def test_each_row_is_given_whole_to_one_part(batch, parts):
    schedule, splits = uncut_schedule(batch, parts, 2048, torch.device("cpu"))
    assert (schedule.dtype, splits.dtype, len(schedule)) == (torch.int32, torch.int32, parts)
    working = [part for part in schedule.tolist() if part[0] < batch]
    rows = [range(first, last + 1) for first, last, *_ in working]
    assert [row for own in rows for row in own] == [*range(batch)]
    assert all(0 < len(own) <= -(-batch // parts) for own in rows)
    assert all(part[2:] == [0, 32, 0, 0, 0, 0] for part in working)
    assert splits.tolist() == [*range(batch + 1)]


class Engine:
    """Its last log-probability is off in the one situation that `fault` names."""

    def __init__(self, fault):
        self.fault, self.cached, self.eager, self.crowds = fault, 0, False, []

    def answer(self, tokens, others=(), preempt=False):
        cached, self.cached = self.cached, 64
        self.crowds += [others] * bool(others)
        situations = {
            "in a crowd": others,
            "after a prefix hit": cached,
            "pre-empted": preempt,
            "without graphs": self.eager,
        }
        return Answer([5] * NEW_TOKENS, self.logprobs(situations.get(self.fault)), cached, preempt)

    def score(self, tokens):
        return self.logprobs(self.fault == "scored by a prefill")

    def logprobs(self, off):
        return [-1.0] * (NEW_TOKENS - 1) + [-1.0 - 1e-7 * bool(off)]

    def forget_prefixes(self):
        self.cached = 0

    def prefill_paths(self):
        return ["sparse", "dense" if self.fault == "prefills attend sparsely" else "sparse"]

    @contextlib.contextmanager
    def eagerly(self, undone=""):
        self.eager = True
        yield


@pytest.mark.parametrize(
    "fault",
    [
        *(None, "in a crowd", "after a prefix hit", "pre-empted", "without graphs"),
        *("scored by a prefill", "prefills attend sparsely"),
    ],
)
def test_each_case_notices_its_own_fault_and_no_other(fault):
    found = list(findings(engine := Engine(fault), Setup("v3.2", "bf16")))
    assert {each.case for each in found if each.differing} == {fault} - {None}
    sizes = sorted(map(len, engine.crowds))
    assert (len(sizes), sizes[0], sizes[-1]) == (20, 1, MOST_OTHERS)
