"""The errors that dsa_comm raises. Catch `CommError` for all of them."""


class CommError(RuntimeError):
    """A rank died or stalled, or a transport failed. Raised as itself, the group is lost."""


class SetupError(CommError, ValueError):
    """The sizes, group, transport or tensor that was given cannot work."""


class PeerError(CommError):
    """One call failed on another rank, or differed between ranks. The group can go on."""


class DivergenceError(CommError):
    """An audit found different results. `ranks` are the global ranks outside the majority."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks
