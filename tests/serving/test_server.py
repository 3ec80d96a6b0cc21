"""Requests, limits and faults, on the embedded engine."""

import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from benchmarks.servers import pencil_serve
from pencil_hf import Engine
from pencil_hf.cli import app

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "sum"}]}
TOOLS = [{"type": "function", "function": {"name": "g", "parameters": {"type": "object"}}}]


class Gated(Engine):
    """Makes no pass until it is opened, but frees aborted requests."""

    def __init__(self, model):
        super().__init__(model)
        self.open, self.fault = threading.Event(), None
        self.open.set()

    def step(self):
        if fault := self.fault:
            self.fault = None
            raise fault
        return super().step() if self.open.wait(0.01) else self._take_requests()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metric(http, name, **labels):
    samples = (s for family in text_string_to_metric_families(http.get("/metrics").text) for s in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and sample.labels == labels)


def content(response):
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (COMPLETIONS, b"{", 400, "not JSON"),
        (COMPLETIONS, b"[" * 100_000, 400, "not JSON"),
        (COMPLETIONS, b'{"prompt": "\xff"}', 400, "UTF-8"),
        (COMPLETIONS, b'{"prompt": "\\ud800"}', 400, "not JSON"),
        (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (COMPLETIONS, b"[]", 400, "object"),
        (COMPLETIONS, b" " * (2 << 20 | 1), 413, "2,097,152 bytes"),
        (COMPLETIONS, {}, 400, "prompt"),
        (COMPLETIONS, {"prompt": ""}, 400, "0 tokens"),
        (COMPLETIONS, {"prompt": []}, 400, "0 tokens"),
        (COMPLETIONS, {"prompt": [True]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [10**30]]}, 400, "token ids"),
        (COMPLETIONS, {"prompt": [1] * 257}, 400, "1 to 256"),
        (COMPLETIONS, {"prompt": "[RETURN]" * 9000}, 400, "markers"),
        (COMPLETIONS, {"prompt": "[RETURN]" * 100, "n": 100}, 400, "markers"),
        (COMPLETIONS, {"prompt": "[CALL][SEP][RETURN]"}, 400, "once reduced"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 100}, 400, "128 choices"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 2_000_001}, 400, "2,000,000"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "stop": ""}, 400, "stop"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 0}, 400, "'logprobs' is not supported"),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, 404, "'m' is"),
        (CHAT, {**ASK, "frequency_penalty": 1}, 400, "'frequency_penalty' is not supported"),
        (CHAT, {**ASK, "max_tokens": 1, "max_completion_tokens": 2}, 400, "differ"),
        (CHAT, {**ASK, "chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set chat_template"),
        (CHAT, {**ASK, "tools": TOOLS}, 400, "response_template"),
        (CHAT, {**ASK, "tools": TOOLS, "tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"messages": [{"content": "x"}]}, 400, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "tool_calls": 5}]}, 400, "malformed"),
        (CHAT, {"messages": [{"role": "assistant", "content": "[RETURN]" * 9000}]}, 400, "markers"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_its_cause(path, body, status, cause, servers):
    http = servers("embedded", "chat").http
    response = http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True), response.text
    assert content(http.post(CHAT, json=ASK)) == "So é4; 5 ✓"


def test_fields_that_ask_for_nothing_and_a_byte_order_mark_are_taken(servers):
    body = {**ASK, "frequency_penalty": 0.0, "logprobs": False, "tools": None, "n": 1.0, "user": "u", "temperature": 0}
    response = servers("embedded", "chat").http.post(CHAT, content=json.dumps(body).encode("utf-8-sig"))
    assert content(response) == "So é4; 5 ✓"


def test_text_is_read_as_its_ids(servers, sat_prompts):
    served = servers("embedded", "sat")
    texts = served.tokenizer.decode(sat_prompts[0]), served.tokenizer.decode(sat_prompts[0][1:])
    replies = [served.client.completions.create(model="m", prompt=each) for each in (sat_prompts[0], *texts)]
    assert len({(reply.choices[0].text, reply.usage.total_tokens) for reply in replies}) == 1
    with pytest.raises(openai.BadRequestError, match="not in its vocabulary: 'hello'"):
        served.client.completions.create(model="m", prompt="hello")
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        served.client.chat.completions.create(model="m", **ASK)


def test_a_users_markers_stay_text(servers):
    served, text = servers("embedded", "chat"), "a[CALL]b[SEP]c[RETURN]"
    reply = served.client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}], max_tokens=1)
    as_text = served.tokenizer.encode(f"<user>{text}", split_special_tokens=True)
    assert reply.usage.prompt_tokens == len(as_text) + len(served.tokenizer.encode("<|endoftext|><assistant>"))
    assert reply.usage.peak_context > reply.usage.prompt_tokens


def test_tool_calls_come_from_the_answer_alone(servers, monkeypatch):
    served = servers("embedded", "chat")
    call = {"open": "<f>", "close": "</f>", "repeats": True, "content": "json"}
    template = {"start_anchor": "<assistant>", "fields": {"tool_calls": call, "content": {"content": "text"}}}
    monkeypatch.setattr(served.tokenizer, "response_template", template, raising=False)
    ask = {"model": "m", "messages": [{"role": "user", "content": "tool"}], "tools": TOOLS}
    with served.client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in streamed.choices, served.client.chat.completions.create(**ask).choices:
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert (choice.message.content, calls, choice.finish_reason) == ("Ok", [("g", '{"x": 1}')], "tool_calls")
    assert content(served.http.post(CHAT, json={**ASK, "tools": TOOLS})) == "So é4; 5 ✓"


def test_a_seed_repeats_a_sample_and_choices_differ(servers):
    def sample(**settings):
        body = {"prompt": "a", "temperature": 50, "max_tokens": 40, "n": 4, "return_token_ids": True, **settings}
        return [tuple(each["token_ids"]) for each in http.post(COMPLETIONS, json=body).json()["choices"]]

    http = servers("embedded", "wild").http
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert len({*sample(seed=1), *sample(), *sample()}) == 12
    assert len(set(sample(n=128, max_tokens=1, seed=0))) > 50  # transformers' default top-k is not applied


def test_models_health_and_metrics(serving, models):
    model, tokenizer = models("chat")
    with serving(Engine(model), tokenizer) as served:
        assert [each.id for each in served.client.models.list()] == [served.client.models.retrieve("m").id] == ["m"]
        assert served.http.get("/health").status_code == 200
        usage = served.http.post(CHAT, json=ASK).json()["usage"]
        served.http.post(CHAT, json={})
        assert metric(served.http, "pencil_generated_tokens_total") == usage["completion_tokens"]
        assert metric(served.http, "pencil_reductions_total") == usage["reductions"] == 2
        assert [metric(served.http, "pencil_requests_total", status=status) for status in ("200", "400")] == [1, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(stream, serving, models):
    model, tokenizer = models("chat")
    with serving(engine := Gated(model), tokenizer, max_queue=2) as served, ThreadPoolExecutor() as pool:
        engine.open.clear()
        staying = pool.submit(served.http.post, CHAT, json=ASK)
        leaving = HTTPConnection(served.http.base_url.host, served.http.base_url.port)
        leaving.request("POST", CHAT, json.dumps({**ASK, "stream": stream}))
        until(lambda: metric(served.http, "pencil_runs") == 2)
        refused = served.http.post(CHAT, json=ASK)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        leaving.close()
        until(lambda: metric(served.http, "pencil_runs") == 1)
        assert metric(served.http, "pencil_requests_total", status="499") == 1
        engine.open.set()
        assert content(served.http.post(CHAT, json=ASK)) == content(staying.result()) == "So é4; 5 ✓"


def test_a_body_in_pieces_is_limited_in_length_and_time(serving, models):
    model, tokenizer = models("chat")
    with serving(Engine(model), tokenizer, max_body_bytes=100, body_seconds=0.5) as served:
        assert served.http.post(CHAT, content=iter([b" " * 60] * 2)).status_code == 413
        slow = HTTPConnection(served.http.base_url.host, served.http.base_url.port)
        slow.request("POST", CHAT, "{", {"Content-Length": "50"})
        assert slow.getresponse().status == 408
        slow.close()


def test_the_server_outlives_a_failed_step(serving, models):
    model, tokenizer = models("chat")
    with serving(engine := Gated(model), tokenizer) as served:
        for stream in False, True:
            until(lambda: not engine.has_unfinished_requests())
            engine.fault = MemoryError("/private/path")
            with pytest.raises(openai.APIError, match="The engine failed") as caught:
                list(served.client.chat.completions.create(model="m", stream=stream, **ASK))
            assert "private" not in str(caught.value)
        assert content(served.http.post(CHAT, json=ASK)) == "So é4; 5 ✓"


def test_an_api_key_guards_all_but_health(serving, models):
    model, tokenizer = models("chat")
    with serving(Engine(model), tokenizer, api_key="secret") as served:
        assert served.client.chat.completions.create(model="m", **ASK).choices[0].message.content
        for headers in {}, {"Authorization": "Bearer secre"}:
            statuses = [served.http.get(path, headers=headers).status_code for path in ("/v1/models", "/metrics")]
            assert [*statuses, served.http.post(CHAT, json=ASK, headers=headers).status_code] == [401] * 3
        assert served.http.get("/health").status_code == 200


@pytest.mark.parametrize("headers", [{"Origin": "https://page.invalid"}, {"Origin": "null"}, {"Host": "page.invalid"}])
def test_without_a_key_other_sites_pages_are_refused(headers, servers):
    assert servers("embedded", "chat").http.post(CHAT, json=ASK, headers=headers).status_code == 403


@pytest.mark.parametrize("options", [["--host", "0.0.0.0"], ["--host", ""], ["--host", "::", "--api-key", ""]])
def test_another_address_needs_a_key(options, monkeypatch):
    monkeypatch.delenv("PENCIL_API_KEY", raising=False)
    monkeypatch.setattr("pencil_hf.serving.server.bind", lambda *_: pytest.fail("it came as far as binding"))
    result = CliRunner().invoke(app, ["serve", "sat", *options])
    assert result.exit_code == 1 and "key" in result.output


def test_sigterm_lets_running_requests_finish(sat_prompts):
    with pencil_serve("sat", "--max-num-seqs", 1) as server:
        body = {"prompt": sat_prompts, "n": 16, "stream": True}
        with httpx.stream("POST", server.url + COMPLETIONS, json=body, timeout=120, trust_env=False) as response:
            server.process.send_signal(signal.SIGTERM)
            text = response.read().decode()
        assert text.count('"finish_reason": "stop"') == 64 and text.endswith("data: [DONE]\n\n")
        assert server.process.wait(60) == 0


def test_the_manuals_first_request_is_answered(servers):
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    path, body = re.search(r"^curl 127.0.0.1:8000(\S+) --json '(.*)'$", manual, re.MULTILINE).groups()
    (choice,) = servers("embedded", "sat").http.post(path, content=body).json()["choices"]
    assert choice["finish_reason"] == "stop" and {"x1=F", "x2=T"} <= set(choice["text"].split())
