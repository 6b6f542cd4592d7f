"""The real torchrun, for `-m MODULE`, except that its ranks begin with their imports done.

Each is still torchrun's child, in a session of its own, and exits as an interpreter does. They are
forked before torchrun has threads or sockets, and wait until it would have started them.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

import psutil


class Rank(psutil.Process):
    """As much of `Popen` as torchrun uses."""

    def wait(self, timeout=None):
        try:
            return int(super().wait(timeout))
        except psutil.TimeoutExpired:
            raise subprocess.TimeoutExpired(str(self.pid), timeout) from None

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)


def be_a_rank(pipe):
    try:
        (_, _, _, module, *sys.argv[1:]), environment = pipe.recv()  # python -u -m MODULE
    except EOFError:  # there was no restart
        os._exit(0)
    os.setsid()
    os.environ.update(environment)
    # Other processes see only the environment that torchrun began with.
    Path("/proc/self/comm").write_text(os.environ["RANK"])
    sys.stdout.reconfigure(line_buffering=True)
    pipe.send("started")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def main():
    gc.disable()  # imports leave little garbage, and looking for it is a tenth of their time
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    flags = run.parse_args(sys.argv[1:])
    importlib.import_module(flags.training_script)
    del sys.modules[flags.training_script]  # the ranks run it as __main__
    gc.freeze()
    gc.enable()

    waiting = []
    for _ in range(int(flags.nproc_per_node) * (1 + flags.max_restarts)):
        ours, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            for pipe in (ours, *(pipe for _, pipe in waiting)):
                pipe.close()
            return be_a_rank(theirs)
        theirs.close()
        waiting.append((pid, ours))

    def start(_, command, environment):
        pid, pipe = waiting.pop(0)
        pipe.send((command, environment))
        pipe.recv()
        return Rank(pid)

    SubprocessHandler._popen = start
    run.main()


if __name__ == "__main__":
    main()
