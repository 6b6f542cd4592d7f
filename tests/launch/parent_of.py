"""Stands in for torchrun, without its import of torch: runs a command in a session of its own."""

import subprocess
import sys

if __name__ == "__main__":
    sys.exit(subprocess.call(sys.argv[1:], start_new_session=True))
