"""A transport as a contributor would add it: it sends tensors as JSON messages."""

import torch

from dsa_comm.transports.base import Transport


class PostalTransport(Transport):
    name = "postal"
    needs_cuda = False
    can_capture = False
    calls = 0
    strike = None

    def __init__(self, exchange):
        self._exchange = exchange

    @classmethod
    def why_unusable(cls, setup):
        return cls.strike

    @classmethod
    def open(cls, setup):
        return cls(setup.exchange)

    def broadcast(self, tensor, source):
        tensor.copy_(self._everyones(tensor)[source])

    def all_gather(self, gathered, part):
        gathered.copy_(self._everyones(part).flatten())

    def _everyones(self, tensor):
        PostalTransport.calls += 1
        return torch.tensor(self._exchange(tensor.tolist()), dtype=tensor.dtype)
