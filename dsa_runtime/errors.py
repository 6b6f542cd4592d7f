"""The errors that dsa-runtime raises. Catch `DSAError` for all of them."""


class DSAError(Exception):
    """Something was refused or failed; the message names the cause."""


class ArgumentError(DSAError, ValueError):
    """An argument of a call has a wrong type, shape, dtype, device or value."""


class ConfigError(DSAError, ValueError):
    """A setting, or a combination of settings, cannot work."""


class UnavailableError(DSAError, RuntimeError):
    """A library or device that was asked for is missing, too old or failed to load."""


class KernelError(DSAError, RuntimeError):
    """A CUDA kernel failed to compile, load or launch."""


class GroupError(DSAError, RuntimeError):
    """A rank of the group failed, stalled or disagreed."""
