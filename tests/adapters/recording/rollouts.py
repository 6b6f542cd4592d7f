"""What every whole engine is asked to generate."""

import json
import os
import sys
from pathlib import Path

from dsa_runtime.adapters.recording import read_recording, wait_for_recording
from tests.adapters.recording.exact_model import prompt

ASKING = {"dsa_recording_start": 5}


def described(response):
    """The recording in a response of an engine's Python API, as JSON."""
    if os.environ.get("RANK", "0") != "0":  # vLLM's other ranks generate too, but do not record
        return None
    recording = read_recording(response)
    return {"start": recording.start, "indices": recording.indices.tolist()}


def run(engine, serve):
    """The command's arguments are `generate` or `serve`, a model's folder, and settings as JSON.

    Args:
        engine: a context manager of that folder and those settings. It gives a function from
            `{id: (prompt, new tokens)}` and a number of samples to `{id: answer}`.
        serve: a function of the same, which runs the engine's HTTP server.
    """
    action, model, settings = sys.argv[1:]
    if action == "serve":
        serve(model, **json.loads(settings))
        return
    with engine(model, **json.loads(settings)) as generate:
        first = prompt(0, 280)
        answers = generate({"in chunks": (first, 44)})
        turn = answers["in chunks"]["tokens"] + prompt(1, 20)
        samples = {f"../sample/{n}": (first[: 140 + 50 * n] + prompt(2 + n, 9), 5) for n in (0, 1)}
        answers |= generate({"next turn": (turn, 3), "short": (prompt(5, 7), 12), **samples})
        answers |= generate({f"twin {n}": (prompt(6, 70), 4 + n) for n in (0, 1)})
        answers |= generate({f"crowded {n}": (prompt(7 + n, 120), 16) for n in range(4)})
        answers |= generate({"group": (prompt(12, 70), 3)}, samples=2)
        answers |= generate({"last": (prompt(13, 30), 1)})
        answers |= generate({"last": (prompt(11, 40), 1)})  # an id that is used again
        Path(model).with_name(f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(answers))
        last = wait_for_recording(Path(model).with_name("recordings"), "last")  # the engine idles
        assert last.shape[0] == 40 or os.environ.get("RANK", "0") != "0"
