"""Chunks of rows that follow the lengths on the device, for batches that may outgrow a scratch."""
