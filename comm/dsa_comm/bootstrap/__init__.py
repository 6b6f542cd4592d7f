"""Start-up: joining a torchrun job, finding a group's ranks, and exchanging settings with them."""
