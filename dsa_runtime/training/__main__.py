"""`python -m dsa_runtime.training compare A B`: where two recordings differ, and by how much.

As with `diff`, the exit status is 0 if they are equal, 1 if they differ, and 2 after an error.
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence

from dsa_runtime.errors import DSAError
from dsa_runtime.recordings.recording import UNKNOWN_TOKEN, Recording


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m dsa_runtime.training", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    compare = commands.add_parser("compare", help="show where two recordings differ")
    compare.add_argument("files", nargs=2, metavar="RECORDING")
    try:
        ours, theirs = map(Recording.load, parser.parse_args(argv).files)
        difference = ours.compare(theirs)
    except DSAError as error:
        print(error, file=sys.stderr)
        return 2
    for note in _notes(ours, theirs):
        print(note)
    if difference is None:
        print("the selections are equal: {} tokens, {} layers, k={}".format(*ours.shape))
        return 0
    print(f"first difference: token {difference.token}, layer {difference.layer}")
    print("layer  overlap")
    for layer, share in enumerate(difference.overlap.tolist()):
        print(f"{layer:5}  {math.floor(share * 1e6) / 1e6:.6f}")  # so that 1 means all
    return 1


def _notes(ours: Recording, theirs: Recording) -> Iterator[str]:
    """What would explain a difference before the selection itself is blamed."""
    if ours.shape[0] != theirs.shape[0]:
        yield f"the recordings have {ours.shape[0]} and {theirs.shape[0]} tokens"
    if ours.token_ids is not None and theirs.token_ids is not None:
        pairs = zip(ours.token_ids.tolist(), theirs.token_ids.tolist(), strict=False)
        for token, (one, other) in enumerate(pairs):
            if one != other and UNKNOWN_TOKEN not in (one, other):
                yield f"the sequences differ from token {token} on: ids {one} and {other}"
                return


if __name__ == "__main__":
    sys.exit(main())
