"""The engines' HTTP servers: a response holds or names its recording, however the request ends."""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime import Recording, RecordingError
from dsa_runtime.adapters.recording import read_recording, wait_for_recording
from tests.adapters.recording.exact_model import LIKELIEST, VOCABULARY, expected, prompt
from tests.adapters.recording.launching import DRAFTS, SECONDS, launched
from tests.adapters.recording.test_whole_engines import attended_in_transformers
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

    def asking(self, start):
        return {
            "vllm_xargs" if self.engine == "vllm" else "custom_params": {
                "dsa_recording_start": start
            }
        }

    def generate(self, tokens, count, start, **more):
        """Over the engine's route for token ids. Returns the whole sequence, and the response."""
        ask = {"dsa_recording_start": start}
        if self.engine == "vllm":
            sampling = {"temperature": 0, "max_tokens": count, "extra_args": ask, **more}
            path, body = "/inference/v1/generate", {"token_ids": tokens}
        else:
            sampling = {"temperature": 0, "max_new_tokens": count, "custom_params": ask}
            path, body = "/generate", {"input_ids": tokens, **more}
        with self.open(path, body | {"sampling_params": sampling}) as response:
            assert response.status == 200, response.read()
            answer = json.load(response)
        new = answer["choices"][0]["token_ids"] if self.engine == "vllm" else answer["output_ids"]
        return tokens + new, answer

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


@contextlib.contextmanager
def serving(engine, hardware, folder, settings, ranks=1, files=True):
    server = Server(engine, free_port(), folder / "recordings")
    write_tokenizer(folder / "model")
    settings = {
        "http_port" if ranks > 1 else "port": server.port,
        "skip_tokenizer_init": False,
        **settings,
    }
    with launched(folder, hardware, engine, "serve", settings, ranks, files) as process:
        while not server.is_ready():
            assert process.poll() is None
            time.sleep(1)
        yield server


@pytest.fixture(scope="module", params=DRAFTS)
def server(request, hardware, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(request.param, hardware, folder, DRAFTS[request.param]) as server:
        yield server


def check_response(response, tokens, start):
    recording = read_recording(response)
    assert (recording.start, recording.token_ids.tolist()) == (start, tokens[start:-1])
    assert torch.equal(recording.indices, expected(tokens[:-1])[0][start:])


def check_two_turns(server, seed):
    tokens, response = server.generate(prompt(seed, 140), 6, 0)
    first = read_recording(response)
    logprobs = {"logprobs": 0} if server.engine == "vllm" else {}  # vLLM then renders its own JSON
    tokens, response = server.generate(tokens + prompt(seed + 1, 20), 5, first.stop, **logprobs)
    second = read_recording(response)
    assert (second.start, second.stop) == (145, 170)
    joined = Recording.join([first, second])
    selections, following = expected(tokens[:-1])
    # The text depends on every selection, so the engine's attention had these.
    assert tokens[140:146] + tokens[166:] == following[139:145] + following[165:]
    assert torch.equal(attended_in_transformers(joined, tokens), selections)


def test_two_turns_in_responses_join_and_replay(server):
    check_two_turns(server, 20)


@pytest.mark.parametrize(
    ("engine", "settings", "ranks"),
    [
        pytest.param("sglang", {}, 2, id="sglang-tp2"),
        pytest.param("sglang", {"attn_dp_size": 2}, 2, id="sglang-dp2"),
        pytest.param("vllm", {"tensor_parallel_size": 2}, 1, id="vllm-tp2"),
        pytest.param("vllm", {}, 2, id="vllm-two-nodes"),
    ],
)
def test_two_turns_on_two_ranks_with_no_folder(engine, settings, ranks, hardware, tmp_path):
    if hardware == "cuda" and ranks == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, since only the ranks of different nodes can share one")
    with serving(engine, hardware, tmp_path, settings, ranks, files=False) as server:
        check_two_turns(server, 20)
        server.generate(prompt(5, 9), 1, None)  # so that the DP ranks swap their turns
        check_two_turns(server, 22)
    assert not server.folder.exists()


def test_each_choice_has_its_own_recording(server):
    prompts, sampling = (
        [prompt(30, 70), prompt(31, 30)],
        {"n": 2, "temperature": int(server.engine == "vllm"), "max_tokens": 3},
    )
    response = server.post("completions", prompt=prompts, **sampling, **server.asking(20))
    assert len(response["choices"]) == 4
    for number, choice in enumerate(response["choices"]):
        check_response(choice, continued(prompts[number // 2], 3), 20)
    messages = [{"role": "user", "content": words(prompts[1])}]
    response = server.post("chat/completions", messages=messages, max_tokens=3, **server.asking(-1))
    check_response(response, continued(prompts[1], 3), 29)


def test_a_request_gets_nothing_unless_it_asks_and_else_a_recording_or_the_reason(server):
    with ThreadPoolExecutor() as pool:  # in one batch
        silent, asking = pool.map(
            lambda start: server.generate(prompt(32, 20), 8, start), (None, 0)
        )
    assert "dsa_r" not in json.dumps(silent[1])
    assert "ticket" not in json.dumps(asking[1])
    check_response(asking[1], asking[0], 0)
    with pytest.raises(RecordingError, match=r"prompt's length, 20, .* got 21"):
        read_recording(server.generate(prompt(32, 20), 2, 21)[1])
    body = {"model": "exact", "prompt": prompt(32, 20), "stream": True, **server.asking(0)}
    with server.open("/v1/completions", body) as response:
        assert (response.status, b"does not work with stream" in response.read()) == (400, True)


def test_an_id_used_again_gives_the_later_request(server):
    name = {"vllm": "request_id", "sglang": "rid"}[server.engine]
    for seed in range(40, 44):
        response = server.post("completions", prompt=prompt(seed, 20), max_tokens=1, **{name: "7"})
        assert server.check(server.completion_id(response), continued(prompt(seed, 20), 1)) == 0


def test_sglangs_stream_ends_with_the_recording(server):
    if server.engine != "sglang":
        pytest.skip("vLLM does not stream recordings over HTTP")
    sampling = {"temperature": 0, "max_new_tokens": 6, **server.asking(3)}
    body = {"input_ids": prompt(33, 20), "sampling_params": sampling, "stream": True}
    with server.open("/generate", body) as response:
        *earlier, last = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    assert "dsa_r" not in json.dumps(earlier)
    check_response(last, continued(prompt(33, 20), 6), 3)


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
    response = server.post(
        "completions", prompt=tokens[:30], max_tokens=40, **rule, **server.asking(0)
    )
    check_response(response, tokens[:32], 0)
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
