"""The server, with 64 GiB of address space: `python -m tests.service.small_memory`."""

import resource
import sys

from dsa_runtime import serve

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
    sys.exit(serve.main())
