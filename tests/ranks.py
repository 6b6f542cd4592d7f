"""Runs a function on several ranks, in torchrun's environment.

The ranks are forked from a server that has torch loaded, so a job starts in a fraction of a
second. Unlike torchrun, nothing stops the others when one dies: they have to notice.
"""

import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "pytest", "dsa_runtime", "dsa_launch.testing"])


def run_ranks(size, function, *arguments, lost=(), seconds=120):
    """Return `function(rank, *arguments)` of each rank. Ranks in `lost` need not return."""
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path))):
        forkserver.ensure_running()  # it preloads from its own path, which is not pytest's
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipes, processes = {}, []
    try:
        for rank in range(size):
            receiver, sender = _context.Pipe(duplex=False)
            details = (rank, size, store.port, sender, seconds, function, arguments)
            processes.append(_context.Process(target=_rank_main, args=details))
            processes[-1].start()
            sender.close()
            if rank not in lost:
                pipes[receiver] = rank
        results = _collect(pipes, size, time.monotonic() + seconds)
        for rank in set(range(size)) - set(lost):
            processes[rank].join(30)
            assert processes[rank].exitcode == 0, f"rank {rank}: exit {processes[rank].exitcode}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def _collect(pipes, size, deadline):
    results = [None] * size
    while pipes:
        ready = wait(list(pipes), max(0, deadline - time.monotonic()))
        if not ready:
            pytest.fail(f"ranks {sorted(pipes.values())} hang", pytrace=False)
        for pipe in ready:
            rank = pipes.pop(pipe)
            try:
                returned, results[rank] = pipe.recv()
            except EOFError:
                pytest.fail(f"rank {rank} crashed", pytrace=False)
            if not returned:
                pytest.fail(f"rank {rank} raised:\n{results[rank]}", pytrace=False)
    return results


def _rank_main(rank, size, port, pipe, seconds, function, arguments):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds - 1)
    torch.set_num_threads(1)
    try:
        pipe.send((True, function(rank, *arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
