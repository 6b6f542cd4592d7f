"""`python -m dsa_runtime.training compare A B`: where two recordings differ, and by how much.

As with `diff`, the exit status is 0 if they are equal, 1 if they differ, and 2 after an error.
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence

from dsa_runtime.errors import DSAError
from dsa_runtime.recordings.file_format import UNKNOWN_TOKEN
from dsa_runtime.recordings.joining import model_difference
from dsa_runtime.recordings.recording import Recording


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m dsa_runtime.training", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    compare = commands.add_parser("compare", help="show where two recordings differ")
    compare.add_argument("files", nargs=2, metavar="RECORDING")
    try:
        ours, theirs = map(Recording.load, parser.parse_args(argv).files)
        difference = ours.compare(theirs)
        notes = list(_notes(ours, theirs))
    except Exception as error:  # Python's own exit status, 1, would mean "they differ"
        print(error if isinstance(error, DSAError) else repr(error), file=sys.stderr)
        return 2
    for note in notes:
        print(note)
    if difference is None:
        shape = min(ours.shape, theirs.shape)
        print("the selections are equal: {} tokens, {} layers, k={}".format(*shape))
        return 0
    print(f"first difference: token {difference.token}, layer {difference.layer}")
    print("layer  overlap")
    for layer, share in enumerate(difference.overlap.tolist()):
        print(f"{layer:5}  {math.floor(share * 1e6) / 1e6:.6f}")  # rounded down: 1 means all
    return 1


def _notes(ours: Recording, theirs: Recording) -> Iterator[str]:
    """What would explain a difference before the selection itself is blamed."""
    if ours.start != theirs.start:
        yield f"the recordings start at tokens {ours.start} and {theirs.start}"
    if ours.shape[0] != theirs.shape[0]:
        yield f"the recordings have {ours.shape[0]} and {theirs.shape[0]} tokens"
    if difference := model_difference(ours.model, theirs.model):
        yield f"the recordings are of different models: {difference}"
    if ours.token_ids is not None and theirs.token_ids is not None:
        first = max(ours.start, theirs.start)
        ids = ours.token_ids[first - ours.start :], theirs.token_ids[first - theirs.start :]
        pairs = zip(ids[0].tolist(), ids[1].tolist(), strict=False)
        for token, (one, other) in enumerate(pairs, first):
            if one != other and UNKNOWN_TOKEN not in (one, other):
                yield f"the sequences differ from token {token} on: ids {one} and {other}"
                return


if __name__ == "__main__":
    sys.exit(main())
