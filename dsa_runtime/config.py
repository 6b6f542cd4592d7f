"""The public path of the config classes, which `settings/config.py` defines."""

from dsa_runtime.settings.config import KernelConfig, RuntimeConfig

__all__ = ["KernelConfig", "RuntimeConfig"]
