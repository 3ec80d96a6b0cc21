"""Real servers on loopback. PENCIL_LLAMA_SERVER and PENCIL_VLLM name the programs; without one, its tests skip."""

import os
import shutil
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx
import openai
import pytest
import torch
from tiny_text import CHAT_TEMPLATE, bpe_tokenizer, plain_model

from benchmarks.servers import llama_server, vllm_server
from pencil_hf import Engine, PencilCollator, bundled_model, enable_pencil, tokenize_traces
from pencil_hf.engine.remote.engine import RemoteEngine
from pencil_hf.experiments.problems import problems_by_size
from pencil_hf.serving.conversion import write_gguf
from pencil_hf.serving.limits import Limits
from pencil_hf.serving.model import load
from pencil_hf.serving.server import Server, bind
from pencil_hf.tasks.setting import Setting

# What the small Llama learns by heart.
REPLIES = {
    "sum": "So[CALL] 1; [CALL] 2;[SEP] 3[RETURN][SEP] é4; 5[RETURN] ✓",
    "why": "<think>a[CALL] b;[SEP] c[RETURN]</think>\n\nd; e",
    "tool": '[CALL]<f>{}</f>[SEP]Ok<f>{"name":"g","arguments":{"x":1}}</f>[RETURN]',
    "half": "So[CALL] x y",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:  # One worker trains the model and starts the servers.
        if item.path.parent.name == "serving":
            item.add_marker(pytest.mark.xdist_group("serving"))


@dataclass
class Served:
    server: Server
    model: Any
    tokenizer: Any
    client: openai.OpenAI
    http: httpx.Client


@contextmanager
def _serving(engine, tokenizer, api_key=None, **limits):
    server = Server(engine, tokenizer, "m", bind("127.0.0.1", 0, None), Limits(**limits), api_key)
    thread = threading.Thread(target=server.serve_until_stopped)
    thread.start()
    try:
        with (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key or "none", max_retries=0) as client,
            httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
        ):
            yield Served(server, engine.model, tokenizer, client, http)
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def serving():
    return _serving


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The bundled "sat", and two Llamas with a chat template: "chat" knows `REPLIES`; "wild" strews markers."""

    @cache
    def folder(name):
        if name == "sat":
            return bundled_model("sat")
        tokenizer = bpe_tokenizer()
        tokenizer.chat_template = CHAT_TEMPLATE
        sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
        model = plain_model(tokenizer, dtype=torch.float32, initializer_range=0.05 if name == "chat" else 0.3, **sizes)
        enable_pencil(model, tokenizer)
        (_train if name == "chat" else _favour_markers)(model, tokenizer)
        model.save_pretrained(path := tmp_path_factory.mktemp(name))
        return path

    return folder


def _train(model, tokenizer):
    rows = [{"prompt": [{"role": "user", "content": key}], "completion": text} for key, text in REPLIES.items()]
    half = rows.pop()  # tokenize_traces refuses a call that is never closed
    batch = PencilCollator(tokenizer, model=model)(list(tokenize_traces(rows, tokenizer)))
    text = tokenizer.apply_chat_template([*half["prompt"], {"role": "assistant", "content": half["completion"]}])
    ids = torch.tensor([text["input_ids"]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer.encode("<user>half")), -100)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        (model(**batch).loss + model(ids, labels=labels).loss).backward()
        optimizer.step()


@torch.no_grad()
def _favour_markers(model, tokenizer):
    """One channel is the same for every token, which gives the markers and two letters a bias."""
    model.model.embed_tokens.weight[:, 0] = 3
    for layer in model.model.layers:
        for projection in layer.self_attn.o_proj, layer.mlp.down_proj:
            projection.weight.mul_(0.1)[0] = 0
    favoured = tokenizer.convert_tokens_to_ids(["[CALL]", "[SEP]", "[RETURN]", "a", "b"])
    model.lm_head.weight.mul_(0.25)[favoured, 0] = torch.tensor([5, 5, 5.4, 5, 5])


@pytest.fixture(scope="session")
def models(folders):
    return cache(lambda name: load(str(folders(name))))


@pytest.fixture(scope="session")
def start_llama(models, tmp_path_factory):
    def start(name, port=0):
        if not (program := os.environ.get("PENCIL_LLAMA_SERVER") or shutil.which("llama-server")):
            pytest.skip("PENCIL_LLAMA_SERVER is not set")
        model, tokenizer = models(name)
        write_gguf(model, path := tmp_path_factory.mktemp("gguf") / "model.gguf", "f32", tokenizer)
        exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
        return llama_server(program, path, model.config.max_position_embeddings, 4, "-t", 1, *exact, port=port)

    return start


@pytest.fixture(scope="session")
def urls(folders, start_llama):
    with ExitStack() as stack:

        @cache
        def url(kind, name):
            if kind == "llama":
                return stack.enter_context(start_llama(name)).url
            if not (program := os.environ.get("PENCIL_VLLM")):
                pytest.skip("PENCIL_VLLM is not set; see make test-vllm")
            return stack.enter_context(vllm_server(program, folders(name), os.environ.get("PENCIL_VLLM_KERNELS"))).url

        yield url


@pytest.fixture(scope="session")
def servers(folders, models, urls):
    """Called with "embedded", "llama" or "vllm", and a model's name."""
    with ExitStack() as stack:

        @cache
        def server(kind, name):
            model, tokenizer = models(name)
            if kind == "embedded":
                return stack.enter_context(_serving(Engine(model), tokenizer))
            url = urls(kind, name)
            engine = stack.enter_context(RemoteEngine(*load(str(folders(name)), weights=False), url))
            return stack.enter_context(_serving(engine, tokenizer))

        yield server


@pytest.fixture(scope="session")
def sat_prompts(models):
    model, tokenizer = models("sat")
    setting = Setting.from_config(model.config)
    problems = problems_by_size(setting, None, range(4, 5), 4)[4]
    return [tokenizer.convert_tokens_to_ids(setting.prompt(problem)) for problem in problems]


@pytest.fixture(scope="session")
def generate(models):
    def run(name, prompt, **settings):
        ids = torch.tensor([prompt])
        settings |= {"attention_mask": torch.ones_like(ids), "output_trace": True, "return_dict_in_generate": True}
        return models(name)[0].generate(ids, **settings)

    return run
