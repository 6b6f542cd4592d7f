"""Recording inside an engine, whichever it is.

A row's selection belongs to the cache slot that the same row fills, and is kept under that slot.
So a finished request's slots name its recording, however they came about: by chunked prefill, by
drafts, by computing it again after preemption, or from another request's prefix.

    engine_recorder.py   the calls that an engine's hooks make; none waits for the GPU
    ring.py              host memory into which the GPU packs each step's rows
    outbox.py            the thread that tells the keeper of each step, once the GPU has run it
    keeper.py            a process of its own, which keeps the rows by slot and writes the files
    assembly.py          from a request's rows to its `Recording`, or to why there is none
    folder.py            the files and their names
"""

from dsa_runtime.adapters.recording.folder import wait_for_recording

__all__ = ["wait_for_recording"]
