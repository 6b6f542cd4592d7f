"""Programs written against release 0.1.0 keep working: today's surface contains all of its own.

The snapshot is never edited. What a later release adds goes into a snapshot of its own.
"""

import json
from pathlib import Path

import pytest
import torch

from dsa_runtime import Recording
from tests.compatibility import surface
from tests.ranks import run_ranks

SNAPSHOT = Path(__file__).with_name("release-0.1.0")


def takes_every_call(old, new):
    """Whether each call that fits the parameters `old` fits `new`, and means the same."""

    def split(parts):
        """The parameters that go by position, those by name, and those that must be given."""
        end = next((i for i, part in enumerate(parts) if part[0] == "*"), len(parts))
        named = parts[parts.index("/") :] if "/" in parts else parts
        placed = [part for part in parts[:end] if part != "/"]
        needed = {part for part in parts if part[0] not in "*/" and "=" not in part}
        return placed, [part for part in named if part not in ("*", "/")], needed

    def stands_for(before, now):
        return before in (now, now.partition("=")[0])  # it may have gained a default

    (old_placed, old_named, old_needed), (placed, named, needed) = split(old), split(new)
    takes_the_rest = any(part[0] == "*" and part[1:2].isalpha() for part in old)
    return (
        needed <= old_needed
        and (len(placed) == len(old_placed) if takes_the_rest else len(placed) >= len(old_placed))
        and all(map(stands_for, old_placed, placed))
        and all(any(stands_for(before, now) for now in named) for before in old_named)
    )


def _facts(_, part):
    return part()


@pytest.mark.parametrize("part", surface.PARTS, ids=lambda part: part.__name__)
def test_nothing_is_gone_or_changed(part):
    released = json.loads((SNAPSHOT / f"{part.__name__}.json").read_text())
    (today,) = run_ranks(1, _facts, part)  # in a process of its own, whose state it may change
    broken = [
        f"{key} was {fact}, and is {today.get(key, 'gone')}"
        for key, fact in released.items()
        if today.get(key) != fact
        and not ("()" in key and key in today and takes_every_call(fact, today[key]))
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 * e=4 c=2", True),
        ("a b=1 c=2", True),
        ("a b=2 * c=2", False),
        ("a b * c=2", False),
        ("a * b=1 c=2", False),
        ("a / b=1 * c=2", False),
        ("x b=1 * c=2", False),
        ("a d=3 b=1 * c=2", False),
        ("a b=1 * c=2 d", False),
        ("a b=1", False),
    ],
)
def test_only_optional_parameters_may_be_added(new, compatible):
    assert takes_every_call(["a", "b=1", "*", "c=2"], new.split()) == compatible


def test_a_version_1_recording_opens_whole():
    recording = Recording.load(SNAPSHOT / "recording.safetensors", tokens=6, layers=2, k=4)
    assert recording.indices.dtype == torch.int32
    assert recording.indices[1].tolist() == [[0, 1, -1, -1]] * 2
    assert recording.indices[5].tolist() == [[2, 3, 4, 5], [0, 1, 2, 3]]
    assert torch.equal(recording.indices, surface.recorded_indices())
