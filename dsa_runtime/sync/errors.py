"""`PeerError` and `DivergenceError`, and the translation of dsa_comm's errors into ours."""

import dsa_comm
from dsa_runtime.errors import ConfigError, DSAError, GroupError


class PeerError(GroupError):
    """One call failed on another rank, or differed between ranks. The group can go on."""


class DivergenceError(GroupError):
    """An audit found different results. `ranks` are the global ranks outside the majority."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


def translate(error: dsa_comm.CommError) -> DSAError:
    if isinstance(error, dsa_comm.DivergenceError):
        return DivergenceError(str(error), error.ranks)
    if isinstance(error, dsa_comm.PeerError):
        return PeerError(str(error))
    if isinstance(error, dsa_comm.SetupError):
        return ConfigError(str(error))
    return GroupError(str(error))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
