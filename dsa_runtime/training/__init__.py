"""Recording selections during a rollout, and replaying them in training."""
