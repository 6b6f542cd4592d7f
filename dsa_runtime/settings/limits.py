"""What a selection may be asked for, by a call or by a setting."""

import torch

MAX_K = 8192
MAX_ROWS = 2**31 - 1
MAX_COLUMNS = 1 << 24
SCORE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TIE_BREAKS = ("small", "large")
