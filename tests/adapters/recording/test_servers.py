"""The engines' HTTP servers: each response names its recording, however the request ends."""

import contextlib
import http.client
import json
import time

import pytest
import torch

from dsa_runtime.adapters.recording import wait_for_recording
from tests.adapters.recording.exact_model import LIKELIEST, VOCABULARY, expected, prompt
from tests.adapters.recording.launching import DRAFTS, SECONDS, launched
from tests.service.job import free_port

pytestmark = [pytest.mark.timeout(SECONDS + 60), pytest.mark.xdist_group("engine servers")]
_DEVICES = "cpu", pytest.param("cuda", marks=pytest.mark.gpu)


def words(tokens):
    return " ".join(f"<{token}>" for token in tokens)


def continued(tokens, count):
    for _ in range(count):
        tokens = [*tokens, expected(tokens)[1][-1]]
    return tokens


def write_tokenizer(folder):
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {words([token]): token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words([0])))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": words([1])}
    config["chat_template"] = "{% for each in messages %}{{ each.content }}{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


class Server:
    def __init__(self, engine, port, folder):
        self.engine, self.port, self.folder = engine, port, folder

    @contextlib.contextmanager
    def open(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, text, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def is_ready(self):
        with contextlib.suppress(ConnectionError), self.open("/health") as response:
            return response.status == 200

    def post(self, path, **body):
        with self.open(f"/v1/{path}", {"model": "exact", "temperature": 0} | body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def completion_id(self, response):
        return response["id"] + ("-0" if self.engine == "vllm" else "")

    def check(self, name, tokens):
        """Returns how many tokens the recording has past those that the answer needs."""
        recording = wait_for_recording(self.folder, name)
        recorded = recording.token_ids.tolist()
        assert recorded[: len(tokens) - 1] == tokens[:-1]
        assert torch.equal(recording.indices, expected(recorded)[0])
        return len(recorded) - (len(tokens) - 1)


@pytest.fixture(scope="module", params=_DEVICES)
def hardware(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.fixture(scope="module", params=DRAFTS)
def server(request, hardware, tmp_path_factory):
    engine, folder = request.param, tmp_path_factory.mktemp("server")
    server = Server(engine, free_port(), folder / "recordings")
    write_tokenizer(folder / "model")
    settings = {"port": server.port, "skip_tokenizer_init": False, **DRAFTS[engine]}
    with launched(folder, hardware, engine, "serve", settings) as process:
        while not server.is_ready():
            assert process.poll() is None
            time.sleep(1)
        yield server


def test_a_completion(server):
    response = server.post("completions", prompt=prompt(0, 150), max_tokens=6)
    tokens = continued(prompt(0, 150), 6)
    assert response["choices"][0]["text"].strip() == words(tokens[150:])
    assert server.check(server.completion_id(response), tokens) == 0


def test_a_chat(server):
    messages = [{"role": "user", "content": words(prompt(1, 40))}]
    response = server.post("chat/completions", messages=messages, max_tokens=5)
    assert server.check(response["id"], continued(prompt(1, 40), 5)) == 0


def test_several_prompts_and_samples(server):
    prompts = [prompt(2, 70), prompt(3, 30)]
    if server.engine == "vllm":  # several samples may not be greedy; the model leaves no choice
        name = server.post("completions", prompt=prompts, n=2, temperature=1, max_tokens=3)["id"]
        names = [f"{sample}_{name}-{number}" for number in (0, 1) for sample in (0, 1)]
    else:
        sampling = {"n": 2, "max_new_tokens": 3, "temperature": 0}
        body = {"input_ids": prompts, "sampling_params": sampling}
        with server.open("/generate", body) as response:
            names = [each["meta_info"]["id"] for each in json.load(response)]
    for number, name in enumerate(names):
        assert server.check(name, continued(prompts[number // 2], 3)) == 0


@pytest.mark.parametrize("stop", ["token", "string"])
def test_a_stop_among_accepted_drafts(server, stop):
    answers = (continued(prompt(seed, 30), 4) for seed in range(100))
    tokens = next(each for each in answers if each[30] != each[31] == each[32] == LIKELIEST)
    rule = {"stop_token_ids": [LIKELIEST]} if stop == "token" else {"stop": [words([LIKELIEST])]}
    response = server.post("completions", prompt=tokens[:30], max_tokens=40, **rule)
    assert response["choices"][0]["finish_reason"] == "stop"
    extra = server.check(server.completion_id(response), tokens[:32])
    # vLLM finds a string outside its scheduler, which has gone on meanwhile.
    assert extra == 0 or (server.engine, stop) == ("vllm", "string")


def test_a_client_that_hangs_up_leaves_a_recording_of_what_it_got(server):
    body = {"model": "exact", "prompt": prompt(4, 30), "max_tokens": 400, "temperature": 0}
    with server.open("/v1/completions", body | {"stream": True}) as response:
        events = (json.loads(line[5:]) for line in response if line.startswith(b"data:"))
        received = [next(events) for _ in range(3)]
    count = "".join(each["choices"][0]["text"] for each in received).count(">")
    extra = server.check(server.completion_id(received[0]), continued(prompt(4, 30), count))
    assert count + extra < 400
