"""One request's runs, from the engine to a reply in OpenAI's form, whole or streamed."""

import asyncio
import json
import logging
import random
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from ..core.sequence import Sequence
from .model import ServedModel
from .protocol import ApiError, ChatCompletion, Completion
from .reply import Delta, Reply
from .tools import split_tool_calls
from .worker import Job, Worker

logger = logging.getLogger(__name__)

# Seconds between a stream's chunks. All streams wake together, and so interrupt the engine's thread once.
STREAM_INTERVAL = 0.05
# Proxies close a connection that is silent for long, as it is while the model thinks.
KEEP_ALIVE = 10.0


class Exchange:
    """Whoever calls `start` must call `close`, which frees the places of unfinished runs."""

    def __init__(self, request: Completion | ChatCompletion, served: ServedModel, worker: Worker) -> None:
        self.request, self.served, self.worker = request, served, worker
        self.plan = served.plan(request)
        self.is_chat = isinstance(request, ChatCompletion)
        self.tools = request.offered_tools if isinstance(request, ChatCompletion) else []
        # Most requests need only the finished sequence, and then no token is handled twice.
        self.is_watched = bool(
            request.stream or self.plan.stop or request.include_reasoning or request.return_token_ids
        )
        self.id, self.created = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}", int(time.time())
        self.jobs: list[Job] = []
        self.replies: dict[int, Reply] = {}
        self._answers = [""] * len(self.plan.prompts)

    def start(self) -> None:
        loop, seed = asyncio.get_running_loop(), self.request.seed
        seed = random.SystemRandom().getrandbits(62) if seed is None else seed
        try:
            for index, prompt in enumerate(self.plan.prompts):
                own_seed = seed + (index % self.request.n << 64)
                self.jobs.append(self.worker.submit(prompt, self.plan.params, own_seed, self.is_watched, loop))
        except (ValueError, NotImplementedError) as error:
            raise ApiError(400, str(error)) from None

    def close(self) -> None:
        for job in self.jobs:
            self.worker.abort(job)

    async def whole(self) -> dict[str, Any]:
        async for _ in self._progress():
            pass
        choices = [self._choice(index, self._take(index)) for index in range(len(self.jobs))]
        return self._envelope(choices, usage=self._usage())

    async def stream(self) -> AsyncIterator[str]:
        """Server-sent events."""
        if self.is_chat:
            opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield "".join(_event(self._envelope([{"index": index, **opening}])) for index in range(len(self.jobs)))
        sent = time.monotonic()
        try:
            async for indices in self._progress():
                events = "".join(map(self._chunk, indices))
                if events or time.monotonic() > sent + KEEP_ALIVE:
                    yield events or ": thinking\n\n"
                    sent = time.monotonic()
        except ApiError as error:
            yield _event(error.to_json())
            return
        if self.request.stream_options.include_usage:
            yield _event(self._envelope([], usage=self._usage()))
        yield "data: [DONE]\n\n"

    async def _progress(self) -> AsyncIterator[list[int]]:
        """Brings the replies up to date, and yields the indices of those that may have changed."""
        running = dict(enumerate(self.jobs))
        while running:
            waits = [job.finished for job in running.values()]
            timeout = -time.monotonic() % STREAM_INTERVAL if self.is_watched else None
            await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            changed = [index for index, job in running.items() if job.tokens or job.finished.done()]
            for index in changed:
                if self._update(index, running[index]).finish_reason:
                    self.worker.abort(running.pop(index))
            yield changed

    def _update(self, index: int, job: Job) -> Reply:
        reason, run = job.finished.result() if job.finished.done() else None, job.sequence
        if reason in ("error", "abort"):
            logger.error("%s failed: %s", self.id, run.error or reason)
            if isinstance(run.error, ConnectionError):
                raise ApiError(503, "The engine cannot be reached.")
            raise ApiError(500, "The engine failed on this request. The server's log has the cause.")
        if index not in self.replies:
            prompt, tokenizer = self.plan.prompts[index], self.served.tokenizer
            run = Sequence(prompt, run.markers, run.params) if self.is_watched else run
            self.replies[index] = Reply(
                run, prompt, tokenizer, self.plan.stop, self.is_chat, self.request.include_reasoning
            )
        reply = self.replies[index]
        reply.follow(job.take_tokens())
        if reason:
            reply.finish(reason)
        return reply

    def _take(self, index: int) -> Delta:
        """With tools, the content waits until the answer is whole, because any part of it may be a call."""
        reply = self.replies[index]
        delta = reply.take()
        if self.tools:
            self._answers[index] += delta.content
            delta.content = self._answers[index] if reply.finish_reason else ""
            if reply.finish_reason == "stop":
                delta.content, delta.tool_calls = split_tool_calls(self.served.tokenizer, delta.content, self.tools)
        return delta

    def _chunk(self, index: int) -> str:
        delta, is_last = self._take(index), self.replies[index].finish_reason
        if is_last or delta.content or delta.reasoning or self.request.return_token_ids:
            return _event(self._envelope([self._choice(index, delta)]))
        return ""

    def _choice(self, index: int, delta: Delta) -> dict[str, Any]:
        reply = self.replies[index]
        # vLLM and OpenRouter use the one name, DeepSeek and llama.cpp the other.
        more = {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning, "tool_calls": delta.tool_calls}
        more = {name: value for name, value in more.items() if value}
        choice: dict[str, Any] = {"index": index, "logprobs": None}
        if not self.is_chat:
            choice |= {"text": delta.content, **more}
        elif self.request.stream:
            choice["delta"] = {"content": delta.content, **more}
        else:
            choice["message"] = {"role": "assistant", "content": delta.content, **more}
        if self.request.return_token_ids:
            choice["token_ids"] = delta.token_ids
        finish_reason = "tool_calls" if delta.tool_calls else reply.finish_reason
        return choice | {"finish_reason": finish_reason, "stop_reason": reply.stop_reason}

    def _usage(self) -> dict[str, int]:
        runs = [reply.run for reply in self.replies.values()]
        generated = sum(run.generated_tokens for run in runs)
        return {
            "prompt_tokens": self.plan.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self.plan.prompt_tokens + generated,
            "reductions": sum(run.reductions for run in runs),
            "peak_context": max(run.peak_context for run in runs),
        }

    def _envelope(self, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        chat = "chat.completion.chunk" if self.request.stream else "chat.completion"
        head = {"id": self.id, "object": chat if self.is_chat else "text_completion", "created": self.created}
        return {**head, "model": self.served.name, "choices": choices, **more}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
