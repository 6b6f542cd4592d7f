"""Serve top-k over HTTP: `torchrun --nproc-per-node 4 -m dsa_runtime.serve --tp 4 --dp 2`."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence

from dsa_comm import CommError
from dsa_comm.bootstrap.job import keep_on_loopback
from dsa_comm.bootstrap.parent import end_with_torchrun
from dsa_runtime.config.flags import add_runtime_arguments, runtime_config
from dsa_runtime.config.settings import read_api_key
from dsa_runtime.errors import DSAError
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.config import add_service_arguments, service_config
from dsa_runtime.service.failures import exhausted_memory
from dsa_runtime.service.lifetime import exit_now
from dsa_runtime.service.server import run_rank
from dsa_runtime.topk.registry import backend_classes

# Shorter than the library's default: an operator wants a frozen job restarted soon.
_TIMEOUT_SECONDS = 60.0

_log = logging.getLogger("dsa_runtime.serve")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dsa_runtime.serve", description=__doc__, allow_abbrev=False)
    add_runtime_arguments(parser, timeout=_TIMEOUT_SECONDS)
    add_service_arguments(parser)
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error"),
        default="info",
        help="least severe message to print (default: %(default)s)",
    )
    return parser


def _start_logging(level: str, rank: int | None) -> None:
    who = "" if rank is None else f" rank {rank}"
    logging.basicConfig(
        format=f"%(asctime)s{who} %(levelname)s %(message)s", level=level.upper(), force=True
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run this rank of the service. Returns the exit status."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it serves, a rank has nothing to finish
    end_with_torchrun("dsa_runtime.serve")
    flags = _parser().parse_args(arguments)
    _start_logging(flags.log_level, None)
    try:
        service = service_config(flags, read_api_key())
        keep_on_loopback()  # the ports of gloo and NCCL have no authentication
        runtime = TopKRuntime(runtime_config(flags, backend_classes()), relay_errors=False)
    except (DSAError, CommError) as error:
        _log.error("%s", error)
        return 1
    _start_logging(flags.log_level, runtime.rank)
    try:
        status = run_rank(runtime, service)
    except Exception as error:
        if where := exhausted_memory(error, runtime.device):
            remedy = "lower --cache-tokens, --graph-columns or --batch-rows"
            _log.error("out of memory on %s; %s. %s", where, remedy, error)
        else:
            _log.error("%s; stopping", error, exc_info=not isinstance(error, DSAError | CommError))
        exit_now(1)
    runtime.close()
    return status


if __name__ == "__main__":
    sys.exit(main())
