"""The version, which setup.cfg reads and a group's ranks compare at start-up."""

__version__ = "0.2.0"
