"""Jobs whose ranks are forked, so that torch is imported once a job and not once a rank."""

import os
import sys


def forking_path():
    """What to put first on PYTHONPATH for torchrun to fork its ranks, where that is safe."""
    import torch  # torchrun.py imports it with the garbage collector off

    safe = sys.platform == "linux" and not torch.cuda.is_available()
    return [os.path.dirname(__file__)] if safe else []
