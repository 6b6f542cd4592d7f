"""`python -m dsa_launch COMMAND`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = {
    "serve": ("dsa_launch.serve", "start the server under torchrun and supervise it"),
    "check": ("dsa_launch.check.command", "check that all ranks of a TP/DP split select alike"),
    "repeat": ("dsa_launch.repeat.command", "check that a live engine always gives one answer"),
    "doctor": ("dsa_launch.doctor", "show what this machine can run, and why not the rest"),
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dsa_launch",
        usage="%(prog)s COMMAND [flags]",
        epilog="commands (each has --help):\n"
        + "\n".join(f"  {name:8}{purpose}" for name, (_, purpose) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND")
    module, _ = _COMMANDS[parser.parse_args(argv[:1]).command]
    return int(importlib.import_module(module).main(list(argv[1:])))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
