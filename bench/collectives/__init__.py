"""What agreement across ranks costs. docs/distributed.md has the commands and the figures."""
