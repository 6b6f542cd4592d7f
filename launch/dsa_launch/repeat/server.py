"""Greedy completions from an OpenAI-compatible server, with token ids and log-probabilities.

The requests use three fields that SGLang and vLLM both add to OpenAI's: `return_token_ids`,
`ignore_eos` and `cache_salt`.
"""

import json
import math
import re
import time
from typing import Any, NamedTuple

import urllib3

from dsa_comm import SetupError
from dsa_runtime.config.spelling import with_scheme

_MAX_RESPONSE_BYTES = 1 << 26
_CONNECT_SECONDS = 10.0
_QUOTED_CHARACTERS = 400
# A confident token's log-probability rounds to 0 whatever the logits. The runner-up's does not.
_TOP_LOGPROBS = 2


class ServerError(Exception):
    """The server gave no usable answer. The message never holds the API key."""


class Token(NamedTuple):
    id: int
    logprobs: tuple[float, ...]
    """The token's own log-probability, then those of the likeliest tokens, in descending order."""


class Completion(NamedTuple):
    prompt: list[int]
    tokens: list[Token]
    cached_tokens: int | None
    """How much of the prompt came from the prefix cache, if the server says."""
    sent: float
    received: float


class CompletionServer:
    """Talks to one host and port. It follows no redirect, uses no proxy and never retries."""

    def __init__(self, url: str, api_key: str, timeout: float, connections: int) -> None:
        address = _parse_url(url)
        self._path = re.sub(r"(/v1(/chat)?(/completions|/models)?)?/*$", "", address.path or "")
        self._origin = f"{address.scheme}://{address.netloc}"
        self.url = f"{self._origin}{self._path}/v1"
        self._api_key, self._timeout = api_key, timeout
        self._pool = urllib3.connection_from_url(
            self._origin,
            maxsize=connections,
            retries=False,
            timeout=urllib3.Timeout(connect=min(timeout, _CONNECT_SECONDS), read=timeout),
            # A kept connection that the server closes as we reuse it would need a retry.
            headers={"Connection": "close", "Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        )

    def only_model(self) -> str:
        """The name of the server's base model. LoRA adapters are listed with a parent."""
        listing = self._request("GET", "models")
        try:
            names = [str(each["id"]) for each in listing["data"] if not each.get("parent")]
        except (AttributeError, LookupError, TypeError):
            names = []
        if len(names) != 1:
            found = self.quote(", ".join(names)) if names else "no model"
            raise ServerError(f"{self.url}/models lists {found}; name one with --model")
        return names[0]

    def complete(self, model: str, prompt: str | list[int], count: int, salt: str) -> Completion:
        """Generate exactly `count` tokens. Only requests with the same `salt` share a prefix."""
        request = {"model": model, "prompt": prompt, "max_tokens": count, "ignore_eos": True}
        request |= {"logprobs": _TOP_LOGPROBS, "return_token_ids": True, "cache_salt": salt}
        # A model's own defaults might penalise generated tokens, but not those of a resumed prompt.
        request |= {"temperature": 0, "frequency_penalty": 0, "presence_penalty": 0}
        sent = time.monotonic()
        response = self._request("POST", "completions", request)
        try:
            choice = response["choices"][0]
            ids = prompt if isinstance(prompt, list) else list(map(int, choice["prompt_token_ids"]))
            tokens = _read_tokens(choice)
            usage = (response.get("usage") or {}).get("prompt_tokens_details") or {}
            cached = None if usage.get("cached_tokens") is None else int(usage["cached_tokens"])
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ServerError(
                f"{self.url}/completions did not return each token's id and finite "
                f"log-probabilities ({type(error).__name__}: {self.quote(str(error))}). "
                "The server must support return_token_ids and logprobs, as SGLang and vLLM do"
            ) from None
        if len(tokens) != count or not ids:
            raise ServerError(
                f"asked for {count} tokens, the server generated {len(tokens)} after a prompt of "
                f"{len(ids)}, with finish_reason {self.quote(str(choice.get('finish_reason')))}. "
                "If the model's context is too short, lower --prompt-tokens or --max-tokens"
            )
        return Completion(ids, tokens, cached, sent, time.monotonic())

    def quote(self, text: str) -> str:
        """The server's text, fit to print: short, on one line, and without the API key."""
        for spelling in (self._api_key, json.dumps(self._api_key)[1:-1]):
            text = text.replace(spelling, "***") if spelling else text
        return repr(text[:_QUOTED_CHARACTERS])

    def _request(self, method: str, route: str, body: object = None) -> Any:
        where, data = f"{self.url}/{route}", None if body is None else json.dumps(body)
        try:
            with self._pool.urlopen(
                method, f"{self._path}/v1/{route}", data, redirect=False, preload_content=False
            ) as response:
                status, raw = response.status, response.read(_MAX_RESPONSE_BYTES)
        except urllib3.exceptions.ReadTimeoutError:
            raise ServerError(
                f"{where} did not answer within {self._timeout:g} s; raise --timeout"
            ) from None
        except urllib3.exceptions.HTTPError as error:
            raise ServerError(f"no answer from {where}: {self.quote(str(error))}") from None
        text = raw.decode(errors="replace")
        if status in (401, 403):
            problem = "refused the API key" if self._api_key else "needs an API key"
            raise ServerError(f"{where} {problem} ({status}); set DSA_RUNTIME_API_KEY or --api-key")
        if 300 <= status < 400:
            target = self.quote(response.headers.get("Location", ""))
            raise ServerError(f"{where} redirects to {target}; if you trust that URL, pass it")
        if status != 200:
            raise ServerError(f"{where} answered {status}: {self.quote(text)}")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ServerError(f"{where} did not answer in JSON: {self.quote(text)}") from None


def _parse_url(text: str) -> urllib3.util.Url:
    """The error leaves the text out, since a URL may hold a password."""
    try:
        url = urllib3.util.parse_url(with_scheme(text))
    except urllib3.exceptions.LocationParseError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
        raise SetupError(
            "URL must look like http://HOST:PORT or https://HOST/PATH, with no password or query. "
            "Give an API key in DSA_RUNTIME_API_KEY or --api-key"
        )
    return url


def _read_tokens(choice: Any) -> list[Token]:
    tokens = []
    columns = [choice["logprobs"][name] for name in ("token_logprobs", "top_logprobs")]
    for token_id, own, top in zip(choice["token_ids"], *columns, strict=True):
        logprobs = float(own), *sorted(map(float, top.values()), reverse=True)
        if any(map(math.isnan, logprobs)):
            raise ValueError("a log-probability is NaN")
        tokens.append(Token(int(token_id), logprobs))
    return tokens
