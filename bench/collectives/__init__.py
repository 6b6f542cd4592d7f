"""What agreement across ranks costs. docs/benchmarks.md has the commands and the figures."""
