"""The largest k, rows and columns of a selection, and the dtypes and tie-breaks it takes."""

import torch

MAX_K = 8192
MAX_ROWS = 2**31 - 1
MAX_COLUMNS = 1 << 24
SCORE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TIE_BREAKS = ("small", "large")
