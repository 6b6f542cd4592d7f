"""Recording the selections of an inference engine's requests, in SGLang and vLLM alike.

A token's selection is kept under the KV-cache slot that the token fills. A finished request's slots
therefore name its recording, whether they were filled by chunked prefill, by accepted drafts, by
recomputation after preemption, or by another request with the same prefix.

    requests.py          what an arriving request wants: a file, a recording in its response, both
    engine_recorder.py   the calls that an engine's hooks make in each step; none waits for the GPU
    ring.py              a ring buffer in host memory, into which the GPU packs each step's rows
    writer_client.py     starts the writer process, and tells it of each step that the GPU has run
    writer.py            the writer process, which keeps the rows by slot until a request ends
    assembly.py          checks a request's rows, and makes its `Recording`
    folder.py            the files in `DSA_RUNTIME_RECORD_DIR`
    delivery.py          how the engine's front end fetches a recording from the writer process
    responses.py         the fields of a request and of its response
"""

from dsa_runtime.adapters.recording.folder import wait_for_recording
from dsa_runtime.adapters.recording.responses import read_recording

__all__ = ["read_recording", "wait_for_recording"]
