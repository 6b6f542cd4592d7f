"""Steps of the `indexer` model as plain JSON requests, and their right answers."""

from tests.service.job import INDEXER
from tests.service.tokens import Tokens

K = 8
TOKENS = Tokens(40)
START, END = {"sequence_start": True}, {"sequence_end": True}


def post_step(job, name, request_id, first=0, end=0, tokens=TOKENS, **parameters):
    named = zip(("keys", "queries", "weights"), tokens.step(first, end), strict=True)
    inputs = [{"name": each, "data": values.tolist()} for each, values in named if end > first]
    parameters = {"sequence_id": name, "k": K, **parameters}
    return job.request(INDEXER, {"id": request_id, "inputs": inputs, "parameters": parameters})


def right(first, end):
    return TOKENS.expected(first, end, K).flatten().tolist()
