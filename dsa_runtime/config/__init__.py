"""The frozen config, its flags and variables, and the rules that it must satisfy at start-up."""

from dsa_runtime.config.settings import KernelConfig, RuntimeConfig

__all__ = ["KernelConfig", "RuntimeConfig"]
