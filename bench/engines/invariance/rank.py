"""One rank of an engine, as `start` runs it. SGLang's own processes import this module too."""

import importlib
import json
import os
import sys
from pathlib import Path

from bench.engines.invariance.cases import Setup, findings

_name, _model, _folder, _setup, _settings = sys.argv[1:]
_module, _asked = (
    importlib.import_module(f"bench.engines.invariance.{_name}_engine"),
    Setup(*json.loads(_setup)),
)
_module.prepare_process(_asked, Path(_folder))


def main() -> None:
    """Rank 0 appends each finding to a file as a line of JSON, and `null` after the last."""
    engine = _module.Engine(_model, _asked, Path(_folder), json.loads(_settings))
    with Path(_folder, f"findings-{os.environ.get('RANK', 0)}").open("a", buffering=1) as file:
        for finding in findings(engine, _asked):
            print(json.dumps(finding), file=file)
        print("null", file=file)


if __name__ == "__main__":
    main()
