"""For trainers: selecting as a rollout does, and the indexer's loss, on plain tensors."""

from dsa_runtime.training.gradients import indexer_loss, selected_scores
from dsa_runtime.training.masked_logits import masked_topk
from dsa_runtime.training.packed_sequences import select_packed

__all__ = ["indexer_loss", "masked_topk", "select_packed", "selected_scores"]
