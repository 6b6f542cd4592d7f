"""The errors that dsa_comm raises. Catch `CommError` for all of them."""


class CommError(RuntimeError):
    """A rank died or stalled, or a transport failed. Only the subclasses leave the group usable."""


class SetupError(CommError, ValueError):
    """A size, process group, transport or tensor that the caller passed cannot work."""


class PeerError(CommError):
    """One call failed on another rank, or differed between ranks. The group stays usable."""


class DivergenceError(CommError):
    """An audit found different results. `ranks` are the global ranks outside the majority."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks
