"""A job whose first life ends badly, after it has filled torchrun's store."""

import os

import torch

from dsa_runtime import RuntimeConfig, TopKRuntime

if __name__ == "__main__":
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    transport = "cupy" if torch.cuda.is_available() else "auto"
    with TopKRuntime(RuntimeConfig(tp=2, transport=transport, timeout=20)) as runtime:
        value = torch.tensor([10 * attempt + runtime.rank], device=runtime.device)
        print(f"attempt {attempt} received {runtime.broadcast(value).item()}", flush=True)
        if attempt == 0:
            os._exit(1)
