"""Python imports this as it starts, so it reaches the torchrun that a launcher starts too."""

import os
import sys

if sys.orig_argv[1:3] == ["-m", "torch.distributed.run"]:
    os.execv(sys.executable, [sys.executable, "-m", "tests.forking.torchrun", *sys.orig_argv[3:]])
