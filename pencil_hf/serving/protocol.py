"""The requests of OpenAI's API that the server takes. Every field either takes effect or is refused by name."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

MAX_CHOICES = 128
# Clients send these unasked, so each is taken at the value at which it asks for nothing.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "top_logprobs": 0,
}
StopString = Annotated[str, Field(min_length=1, max_length=256)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]


@dataclass
class ApiError(Exception):
    """Becomes a reply with this status, and an error in OpenAI's form."""

    status: int
    message: str
    param: str | None = None

    def to_json(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        # A user's text may hold half a surrogate pair, which UTF-8 cannot.
        message = self.message[:1000].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": None}}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool | None = None


class Generation(Strict):
    """What both kinds of request have. A setting that is left out is the model's own."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    include_reasoning: bool = False
    return_token_ids: bool = False
    user: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if not _asks_for_nothing(name, value)}
        # To JSON, 500.0 is 500.
        fields |= {name: int(value) for name, value in fields.items() if type(value) is float and value.is_integer()}
        if unknown := next((name for name in fields if name not in cls.model_fields), None):
            raise ApiError(400, f"The field {unknown!r} is not supported.", unknown)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = str(first["loc"][0]) if first["loc"] else None
            place = name if name in ("prompt", "stop") else ".".join(map(str, first["loc"]))  # not a union's member
            raise ApiError(400, f"{place or 'The request'}: {first['msg']}.", name) from None


class Completion(Generation):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_CHOICES)]
        | Annotated[list[TokenIds], Field(max_length=MAX_CHOICES)]
    )

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None  # Nothing constrains what the model writes.


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatCompletion(Generation):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = Field(default=[], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice == "auto"]

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self


def _asks_for_nothing(name: str, value: Any) -> bool:
    if name == "logprobs" and type(value) is int:  # For a completion, 0 asks for those of the chosen tokens.
        return False
    return value is None or (name in NEUTRAL and value == NEUTRAL[name])
