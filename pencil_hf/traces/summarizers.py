"""Models that write summaries for `convert_cot`."""

from threading import Lock
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..core.markers import escape
from ..extras import needs_extra

REQUEST = """Below are a problem and a part of your work on it. The work is about to be erased, and you will go on \
from your summary alone. Write that summary in at most {words} words. Keep every result, value and decision that is \
still needed, and say what you were about to do. Add nothing new, and do not go on solving.

Problem:
{problem}

Work:
{work}

Summary:"""


def _request(problem: str, work: str, max_tokens: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": REQUEST.format(problem=problem, work=work, words=max(max_tokens // 3, 1))}]


def _cut_short(max_tokens: int) -> ValueError:
    return ValueError(f"the summarizer had not finished after {max_tokens:,} tokens")


class ModelSummarizer:
    """Summaries by a local chat model, greedily. Pass it to `convert_cot` as `summarize`."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.name = model.name_or_path
        self._lock = Lock()

    def __call__(self, problem: str, work: str, max_tokens: int) -> str:
        request = _request(escape(problem, self.tokenizer), escape(work, self.tokenizer), max_tokens)
        with self._lock:
            inputs = self.tokenizer.apply_chat_template(
                request, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
            ).to(self.model.device)
            # Somewhat too long a summary can still be used, after a shorter block.
            output = self.model.generate(**inputs, do_sample=False, max_new_tokens=(most := 2 * max_tokens))
            if len(new := output[0, inputs["input_ids"].shape[1] :]) >= most:
                raise _cut_short(most)
            return self.tokenizer.decode(new, skip_special_tokens=True).rpartition("</think>")[2]


class EndpointSummarizer:
    """Summaries by an OpenAI-compatible chat endpoint. Pass it to `convert_cot` as `summarize`. Needs `openai`.

    Args:
        url: The API's base, which usually ends in `/v1`. Your problems and thoughts are sent there.
        model: The model's name at that endpoint.
        api_key: None is taken from the environment.
        settings: More fields for each request, such as `temperature`.
    """

    def __init__(self, url: str, model: str, api_key: str | None = None, **settings: Any) -> None:
        with needs_extra("summaries"):
            import openai
        if not url or not url.startswith(("http://", "https://")):
            raise ValueError(f"The endpoint must be a URL that starts with http:// or https://, not {url!r}.")
        self.url, self.model, self.settings = url, model, settings
        self.name = f"{model} {settings}"
        self._failure = openai.OpenAIError
        # Left out, these would be read from OPENAI_* variables, which are not meant for this endpoint.
        self._client = openai.OpenAI(
            base_url=url, api_key=api_key or "none", organization="", project="", max_retries=4
        )

    def __call__(self, problem: str, work: str, max_tokens: int) -> str:
        messages: Any = _request(problem, work, max_tokens)
        try:
            # With no limit of its own, because a reasoning model's thought would count against it.
            response = self._client.chat.completions.create(model=self.model, messages=messages, **self.settings)
        except self._failure as error:
            raise ConnectionError(f"{self.url}: {error}") from None
        if not getattr(response, "choices", None):
            raise ConnectionError(f"{self.url} did not answer with a chat completion")
        if response.choices[0].finish_reason == "length":
            raise ValueError("the endpoint cut its summary short")
        return (response.choices[0].message.content or "").rpartition("</think>")[2]
