"""The frozen config, its flags and variables, and the checks that run on it at start-up."""

from dsa_runtime.config.settings import KernelConfig, RuntimeConfig

__all__ = ["KernelConfig", "RuntimeConfig"]
