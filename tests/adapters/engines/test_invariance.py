"""The cases with which whole engines are tested in their deterministic modes."""

import contextlib

import pytest

from bench.engines.invariance.cases import (
    AS_IN_DECODE,
    MOST_OTHERS,
    NEW_TOKENS,
    Answer,
    Setup,
    findings,
)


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
        return [
            AS_IN_DECODE,
            "dense" if self.fault == "prefills attend as in decode" else AS_IN_DECODE,
        ]

    @contextlib.contextmanager
    def eagerly(self, undone=""):
        self.eager = True
        yield


@pytest.mark.parametrize(
    "fault",
    [
        *(None, "in a crowd", "after a prefix hit", "pre-empted", "without graphs"),
        *("scored by a prefill", "prefills attend as in decode"),
    ],
)
def test_each_case_notices_its_own_fault_and_no_other(fault):
    found = list(findings(engine := Engine(fault), Setup("v3.2", "bf16")))
    assert {each.case for each in found if each.differing} == {fault} - {None}
    sizes = sorted(map(len, engine.crowds))
    assert (len(sizes), sizes[0], sizes[-1]) == (20, 1, MOST_OTHERS)
