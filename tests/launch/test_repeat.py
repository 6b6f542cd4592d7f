"""`python -m dsa_launch repeat`, against small local servers that each have one known flaw."""

import contextlib
import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from dsa_launch.__main__ import main
from tests.service.job import free_port

KEY = 'sk-se"cret'
SMALL = ("--prompt-tokens", "40", "--max-tokens", "8", "--load", "4")


class Engine(ThreadingHTTPServer):
    """Each token and its log-probabilities follow from the tokens before it.

    `flaw(request, choice)` may edit an answer. `reply(handler)` may replace the response.
    """

    request_queue_size = 64

    def __init__(self, flaw=None, reply=None, models=({"id": "m"}, {"id": "lora", "parent": "m"})):
        super().__init__(("127.0.0.1", 0), Handler)
        self.flaw, self.reply, self.models = flaw, reply, models
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.heads, self.lock = [], [], threading.Lock()

    def tokenize(self, text):
        return list(text.encode())

    def complete(self, body):
        prompt = body["prompt"]
        prompt = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        with self.lock:
            hit = any(each["cache_salt"] == body["cache_salt"] for each in self.requests)
            self.requests.append(body)
        ids, logprobs = [], []
        for _ in range(body["max_tokens"]):
            state = zlib.crc32(bytes(prompt + ids))
            ids.append(state % 256)
            logprobs.append(-state / 2**32)
        top = [{"a": each, "b": each - 1} for each in logprobs]
        choice = {"token_ids": ids, "prompt_token_ids": prompt, "finish_reason": "length"}
        choice["logprobs"] = {"token_logprobs": logprobs, "top_logprobs": top}
        if self.flaw and not isinstance(body["prompt"], str):
            self.flaw(SimpleNamespace(prompt=prompt, hit=hit, number=len(self.requests)), choice)
        usage = {"prompt_tokens_details": {"cached_tokens": 32 * hit}}
        return {"choices": [choice], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(lambda: {"data": self.server.models})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.respond(lambda: self.server.complete(body))

    def respond(self, answer):
        self.server.heads.append((self.path, self.headers["Authorization"]))
        reply = self.server.reply
        status, headers, text = reply(self) if reply else (200, {}, json.dumps(answer()))
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(text.encode()), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_): ...


@pytest.fixture
def start(monkeypatch):
    monkeypatch.delenv("DSA_RUNTIME_API_KEY", raising=False)
    with contextlib.ExitStack() as cleanup:

        def start(**options):
            engine = cleanup.enter_context(Engine(**options))
            threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
            cleanup.callback(engine.shutdown)
            return engine

        yield start


@pytest.fixture
def repeat(capsys):
    """Runs the command. `differing` has, for each case that differs, its two first tokens."""

    def run(*words):
        try:
            status = main(["repeat", *words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert "cret" not in out + err
        rows = [re.split(r"  +", line) for line in out.splitlines() if "DIFFERS" in line]
        differing = {row[1]: tuple(row[3:5]) for row in rows}
        return SimpleNamespace(status=status, out=out, err=err, differing=differing)

    return run


def test_a_deterministic_server_passes_under_the_announced_load(start, repeat):
    engine = start()
    run = repeat(engine.url)
    assert (run.status, run.out.splitlines()[-1]) == (0, "PASSED: 0 of 12 answers differ")
    assert f"sending {len(engine.requests)} requests for 'm'" in run.err
    assert "at most 17 at a time" in run.err
    assert "same  6,000 tokens, under a load of 16" in run.err
    assert run.out.count("32 tokens cached") == 2  # only the prefix-hit cases share a salt
    assert max(len(each["prompt"]) for each in engine.requests) == 6016  # the resumed one
    assert {(each["temperature"], each["model"]) for each in engine.requests} == {(0, "m")}


def test_no_prompt_is_all_zeros_though_the_first_token_is(start, repeat):
    """DeepSeek's first token has the id 0, and SGLang takes a prompt of zeros for an empty one."""
    engine = start()
    engine.tokenize = lambda text: [0] * 9
    assert repeat(engine.url, *SMALL, "--prompt-tokens", "2").status == 0
    assert all(any(each["prompt"]) for each in engine.requests)


def _nudge(choice, index):
    choice["logprobs"]["token_logprobs"][index] -= 1e-9


def _other_token(choice, index):
    choice["token_ids"][index] += 1


def _other_runner_up(choice, index):
    choice["logprobs"]["top_logprobs"][index]["b"] -= 1e-6


@pytest.mark.parametrize(
    ("when", "change", "differing"),
    [
        (lambda r: r.hit, _nudge, {"after a prefix hit": ("token 1", "-")}),
        (lambda r: r.hit, _other_token, {"after a prefix hit": ("-", "token 1")}),
        (lambda r: r.hit, _other_runner_up, {"after a prefix hit": ("token 1", "-")}),
        (lambda r: r.number == 4, _nudge, {"alone again": ("token 1", "-")}),
        (lambda r: len(r.prompt) == 44, _nudge, {"resumed at token 4": ("token 5", "-")}),
    ],
)
def test_a_difference_is_reported_in_its_case_at_its_token(when, change, differing, start, repeat):
    engine = start(flaw=lambda request, choice: when(request) and change(choice, 1))
    run = repeat(engine.url, *SMALL)
    assert (run.status, run.differing) == (1, differing)
    assert run.out.splitlines()[-1] == "FAILED: 1 of 5 answers differ"


def test_an_answer_that_depends_on_its_batch_is_reported(start, repeat):
    """The server holds each request of a load until all have come, so they must be concurrent."""
    pair, five = threading.Barrier(2), threading.Barrier(5)

    def flaw(request, choice):
        if request.number > 5:
            (pair if request.number <= 7 else five).wait(60)
            _nudge(choice, 0 if request.number <= 7 else 3)

    run = repeat(start(flaw=flaw).url, *SMALL)
    assert run.status == 1
    assert run.differing == {
        "under a load of 1": ("token 0", "-"),
        "under a load of 4": ("token 3", "-"),
    }
    assert "4 overlapped it" in run.out


@pytest.mark.parametrize(
    ("form", "prefix"),
    [
        *((f"http://{{}}{end}", "") for end in ("/", "/v1", "/v1/", "/v1/chat/completions")),
        (" {} ", ""),
        ("HTTP://{}/team/v1/completions", "/team"),
    ],
)
def test_a_url_is_read_as_people_write_it(form, prefix, start, repeat):
    engine = start()
    assert repeat(form.format(f"127.0.0.1:{engine.server_port}"), *SMALL).status == 0
    assert set(engine.heads) == {(f"{prefix}/v1/{end}", None) for end in ("models", "completions")}


def test_the_key_goes_to_the_url_and_to_no_proxy_or_redirect(start, repeat, monkeypatch):
    elsewhere, engine = start(), start()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, elsewhere.url)
    monkeypatch.setenv("DSA_RUNTIME_API_KEY", f"{KEY}\n")
    assert repeat(engine.url, *SMALL).status == 0
    assert {key for _, key in engine.heads} == {f"Bearer {KEY}"}
    moved = start(reply=lambda handler: (307, {"Location": elsewhere.url + handler.path}, ""))
    for flags in ((), ("--model", "m")):
        run = repeat(moved.url, *flags)
        assert (run.status, f"redirects to '{elsewhere.url}/v1/" in run.err) == (2, True)
    assert not elsewhere.heads


def _echo(status):
    return lambda handler: (status, {}, json.dumps({"got": handler.headers["Authorization"]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reply": _echo(401)}, "refused the API key (401)"),
        ({"reply": _echo(500)}, """answered 500: '{"got": "Bearer ***"}'"""),
        ({"reply": _echo(200)}, "lists no model"),
        ({"reply": lambda _: (200, {}, "<html>\x1b[2J")}, r"not answer in JSON: '<html>\x1b[2J'"),
        ({"models": [{"id": "a"}, {"id": "b"}]}, "lists 'a, b'; name one with --model"),
        ({"flaw": lambda _, c: c.pop("token_ids")}, "must support return_token_ids"),
        ({"flaw": lambda _, c: c.update(logprobs=None)}, "must support return_token_ids"),
        ({"flaw": lambda _, c: c["token_ids"].pop()}, "must support return_token_ids"),
        ({"flaw": lambda _, c: c["logprobs"].update(token_logprobs=[None] * 8)}, "NoneType"),
        ({"flaw": lambda _, c: c["logprobs"].update(token_logprobs=["nan"] * 8)}, "is NaN"),
        (
            {
                "flaw": lambda _, c: [
                    each.pop() for each in (c["token_ids"], *c["logprobs"].values())
                ]
            },
            "asked for 8 tokens, the server generated 7",
        ),
    ],
)
def test_an_unusable_answer_is_no_pass(options, message, start, repeat):
    run = repeat(start(**options).url, *SMALL, "--api-key", KEY)
    assert (run.status, "PASSED" in run.out) == (2, False)
    assert message in run.err


def test_a_failure_midway_keeps_the_cases_so_far(start, repeat):
    engine = start(flaw=lambda request, choice: request.number > 5 and choice.clear())
    run = repeat(engine.url, *SMALL)
    assert (run.status, "resumed at token 4" in run.out, "PASSED" in run.out) == (2, True, False)


def test_a_server_that_is_absent_or_silent_is_named(start, repeat):
    url = f"http://127.0.0.1:{free_port()}"
    run = repeat(url)
    assert (run.status, f"no answer from {url}/v1/models" in run.err) == (2, True)
    over = threading.Event()
    run = repeat(start(reply=lambda _: (over.wait(60) * 200, {}, "")).url, "--timeout", "0.05")
    over.set()
    assert (run.status, "did not answer within 0.05 s" in run.err) == (2, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ftp://HOST", "URL must look like"),
        ("http://user:secret@HOST", "no password or query"),
        ("HOST/v1?key=secret", "no password or query"),
        ("HOST:secret", "URL must look like"),
        ("HOST --api_key secret", "unknown flag --api_key"),
        ("--apikey=secret HOST", "unknown flag --apikey"),
        ("HOST secret", "expected one URL"),
        ("HOST --api-key secret\x7f", "api_key"),
        ("HOST --load 100000", "must be from 1 to 256"),
        ("HOST --max-tokens 1", "must be from 2 to 4096"),
        ("HOST --prompt-tokens 2M", "must be from 2 to 1048576"),
        (f"HOST --prompt-tokens {' '.join(map(str, range(2, 19)))}", "16 lengths, got 17"),
        ("HOST --timeout nan", "--timeout must be a positive"),
    ],
)
def test_a_wrong_line_sends_nothing(words, message, start, repeat):
    engine = start()
    run = repeat(*words.replace("HOST", f"127.0.0.1:{engine.server_port}").split())
    assert (run.status, engine.heads) == (2, [])
    assert message in run.err
