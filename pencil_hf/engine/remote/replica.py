"""One remote server: whether it has our model's vocabulary, whether it is up, and which runs it holds."""

import asyncio
import logging
from functools import cached_property
from typing import Any

from ...core.rule import Markers
from ...extras import needs_extra
from .apis import APIS, Api

with needs_extra("serve"):
    import aiohttp
    from yarl import URL

logger = logging.getLogger(__name__)

HEALTH_INTERVAL, HEALTH_TIMEOUT, CHECK_TIMEOUT = 1.0, 15.0, 120.0
TOKENS_PER_CHECK = 4096


class Vocabulary:
    """What an engine must agree on."""

    def __init__(self, tokenizer: Any, size: int, markers: Markers) -> None:
        self.tokenizer, self.size, self.markers = tokenizer, size, markers

    @cached_property
    def pages(self) -> list[tuple[list[int], str]]:
        """The tokens that are whole, printable characters, and their text without the spaces, where engines differ."""
        ids = sorted(self.tokenizer.get_vocab().values())
        texts = self.tokenizer.batch_decode([[token] for token in ids], clean_up_tokenization_spaces=False)
        whole = [(token, text) for token, text in zip(ids, texts, strict=True) if _is_plain(text)]
        pages = (whole[start : start + TOKENS_PER_CHECK] for start in range(0, len(whole), TOKENS_PER_CHECK))
        return [([token for token, _ in page], _squeeze("".join(text for _, text in page))) for page in pages]


class Replica:
    """Lives on one event loop. Its requests raise `ConnectionError` if it fails, and `ValueError` if it refuses."""

    api: Api

    def __init__(self, url: str, vocabulary: Vocabulary, api_key: str | None) -> None:
        address = URL(url)
        if address.scheme not in ("http", "https") or not address.host or address.user or address.query:
            raise ValueError("An engine's URL is like http://127.0.0.1:8001, with no password and no query.")
        self.url, self.vocabulary = url.rstrip("/").removesuffix("/v1"), vocabulary
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.is_up = False
        self.taken: set[int] = set()  # the slots of the runs that it holds
        self._session: aiohttp.ClientSession | None = None

    async def check(self, least_context: int = 2) -> None:
        """Finds out what the server is, and raises unless it can run our model."""
        try:
            async with asyncio.timeout(CHECK_TIMEOUT):
                self.api = await self._identify(least_context)
        except LookupError, TypeError:
            raise ValueError(f"{self.url} does not answer as vLLM or llama-server does.") from None
        except TimeoutError:
            raise ConnectionError(f"{self.url} does not answer.") from None
        self.is_up = True

    async def watch(self, least_context: int) -> None:
        """Ends the requests to a server that has died without a word, and checks one that is back."""
        while True:
            await asyncio.sleep(HEALTH_INTERVAL)
            try:
                if self.is_up:
                    await asyncio.wait_for(self.fetch("/health"), HEALTH_TIMEOUT)
                else:
                    await self.check(least_context)
                    logger.warning("%s is up again.", self.url)
            except (OSError, ValueError) as error:
                self.mark_down(error)
                await self.disconnect()

    def mark_down(self, error: Exception) -> None:
        if self.is_up:
            logger.warning("%s is down: %s", self.url, str(error) or "it does not answer")
        self.is_up = False

    async def disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def fetch(self, path: str, body: Any = None) -> Any:
        try:
            return await self._fetch(path, body)
        except ConnectionError:  # A server may close a kept connection just as it is used again.
            if not self.is_up:
                raise
            return await self._fetch(path, body)

    async def _fetch(self, path: str, body: Any) -> Any:
        # A stretch may wait long in a busy engine's queue, so only `watch` keeps time.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2), timeout=aiohttp.ClientTimeout()
        )
        method, url = "GET" if body is None else "POST", self.url + path
        try:
            async with self._session.request(
                method, url, json=body, headers=self.headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    kind = ConnectionError if response.status >= 500 or response.status == 429 else ValueError
                    raise kind(f"{url} answers {response.status}: {(await response.text(errors='replace'))[:300]}")
                return await response.json(content_type=None)
        except aiohttp.ClientError as error:
            raise ConnectionError(f"Cannot reach {self.url}: {error}") from None

    async def _identify(self, least_context: int) -> Api:
        vocabulary, card = self.vocabulary, (await self.fetch("/v1/models"))["data"][0]
        api = APIS[card["owned_by"]](self.fetch, vocabulary.tokenizer)
        await api.read_limits(card)
        if api.context < least_context:
            raise ValueError(f"{self.url} has a context of {api.context:,} tokens, and {least_context:,} are needed.")
        if api.vocab_size not in (None, vocabulary.size):
            raise ValueError(f"{self.url} has another vocabulary: {api.vocab_size:,} tokens, not {vocabulary.size:,}.")
        for tokens, text in vocabulary.pages:
            if _squeeze(await api.detokenize(tokens)) != text:
                span = f"{tokens[0]:,} to {tokens[-1]:,}"
                raise ValueError(f"{self.url} has another vocabulary: it spells the tokens {span} differently.")
        if not await api.stops_at(vocabulary.markers.ret):
            raise ValueError(f"{self.url} does not stop at [RETURN]. In a GGUF file it must be a control token.")
        return api


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _is_plain(text: str) -> bool:
    return "\ufffd" not in text and _squeeze(text).isprintable()
