"""Parses a request's JSON, with limits on its nesting and an estimate of the memory it takes."""

import json
from collections import Counter
from typing import Any

import numpy as np

from dsa_runtime.protocol.refusal import ServiceError, quoted, too_large

Text = bytes | bytearray

MAX_DEPTH = 16
MAX_CONTAINERS = 1 << 20
# Above this size the parser calls back into Python for each number. That halves its speed, but
# lets other threads run; otherwise the parser would hold the GIL for seconds.
_LONG_TEXT = 1 << 20
# The most memory that parsing takes for each of these characters. A comma means a value: a Python
# number, with a place in two lists and two arrays. The others mean strings and containers.
_BYTES_FOR_EACH = {b",": 72, b'"': 64, b"[": 128, b"{": 256, b":": 160}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


def parsed_bytes(text: Text) -> int:
    """An upper bound on the memory needed to parse `text` and make arrays of its numbers."""
    # The text is decoded, and its strings are copied. A single wide character makes every
    # character of a string take four bytes, and the narrow string is made first.
    copies = 2 if text.isascii() and b"\\" not in text else 12
    return copies * len(text) + sum(
        size * text.count(mark) for mark, size in _BYTES_FOR_EACH.items()
    )


def parse_document(text: Text) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    if not text or text.isspace():
        raise ServiceError("the body is empty; send a JSON object with 'inputs' and 'parameters'")
    try:
        encoding = json.detect_encoding(text)
        decoded = text.decode(encoding)
        _check_nesting(text if encoding.startswith("utf-8") else decoded.encode())
        document = (_LONG_DECODER if len(text) > _LONG_TEXT else _DECODER).decode(decoded)
    except ValueError as error:
        hint = ""
        if text.startswith(b"\x1f\x8b"):
            hint = "; it looks compressed, so send the header Content-Encoding: gzip"
        elif b'"binary_data_size"' in text:
            hint = "; the header Inference-Header-Content-Length must give the JSON's length"
        raise ServiceError(f"the body is not valid JSON ({error}){hint}") from None
    if not isinstance(document, dict):
        raise ServiceError(f"the body must be a JSON object with 'inputs', got {quoted(document)}")
    return document


def _check_nesting(text: Text) -> None:
    containers = text.count(b"[") + text.count(b"{")
    if containers <= MAX_DEPTH:
        return
    if containers + text.count(b'"') > MAX_CONTAINERS:
        raise too_large(
            f"the JSON has over {MAX_CONTAINERS} arrays, objects and strings; "
            "send flat or binary data"
        )
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = bytes(text.translate(None, _NOT_STRUCTURE))
    outside_strings = b"".join(marks.split(b'"')[::2])
    depth = _NESTING[np.frombuffer(outside_strings, np.uint8)].cumsum().max(initial=0)
    if depth > MAX_DEPTH:
        raise ServiceError(f"the JSON is nested {depth} deep; the limit is {MAX_DEPTH}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ServiceError(f"the JSON gives {quoted(name)} twice in one object")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
_LONG_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=lambda digits: float(digits),
    parse_int=lambda digits: int(digits),
)
