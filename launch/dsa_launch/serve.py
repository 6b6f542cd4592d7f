"""`python -m dsa_launch serve`: runs the server under torchrun, and cleans up after it."""

import argparse
import shlex
import sys

from dsa_comm import SetupError
from dsa_launch import torchrun
from dsa_launch.supervisor import supervise

# The ranks get as long to stop as torchrun itself would give them after SIGTERM.
_GRACE_SECONDS = 30.0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dsa_launch serve",
        description="Start dsa_runtime.serve under torchrun, and leave no process behind.",
        epilog="Every other flag goes to the server: see python -m dsa_runtime.serve --help.",
        allow_abbrev=False,
    )
    torchrun.add_arguments(parser)
    parser.add_argument(
        "--max-restarts", type=int, default=0, help="restart the ranks this often after a failure"
    )
    arguments, server_flags = parser.parse_known_args(argv)
    if arguments.max_restarts < 0:
        parser.error(f"--max-restarts must be 0 or more, got {arguments.max_restarts}")
    try:
        split = torchrun.topology_for(arguments.tp, arguments.dp, arguments.replicas)
        program = ["-m", "dsa_runtime.serve", "--tp", str(split.tp), "--dp", str(split.dp)]
        if arguments.max_restarts:
            program = ["--max-restarts", str(arguments.max_restarts), *program]
        launch = torchrun.node_commands(arguments, split.world_size, program + server_flags)
    except SetupError as error:
        parser.error(str(error))
    line = shlex.join(launch.torchrun)
    print(line, file=sys.stdout if arguments.dry_run else sys.stderr, flush=True)
    if arguments.dry_run:
        return 0
    return supervise(launch, _GRACE_SECONDS).status
