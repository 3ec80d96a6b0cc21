"""The PENCIL section of a model card: a usage snippet and evaluation results. The rest of a card is left alone."""

import html
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load, metadata_save

CARD = "README.md"
START, END = "<!-- pencil:start -->", "<!-- pencil:end -->"
SECTION = re.compile(rf"^{START}$.*?^{END}$", re.MULTILINE | re.DOTALL)
REPO_LINE = re.compile(r"^repo = .*$", re.MULTILINE)
TAGS = ("pencil", "custom_generate")
SOURCE = {"name": "pencil-hf", "url": "https://arxiv.org/abs/2503.14337"}

USAGE = """\
## Usage

This model uses [PENCIL](https://arxiv.org/abs/2503.14337): it erases each finished thought as it generates, so it can
think for longer than its context. It needs `torch` and `transformers>=5.17`; the rule is in `custom_generate/`.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

{repo_line}
tokenizer = AutoTokenizer.from_pretrained(repo)
model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True)

prompt = {prompt!r}
inputs = {encode}
output = model.generate(**inputs, return_dict_in_generate=True)
if output.finished[0]:
    print(tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
else:
    print("Stopped by", output.stop_reasons[0], "in mid-thought:", tokenizer.decode(output.contexts[0]))
print(output.generated_tokens[0], "tokens generated in a context of", output.peak_context[0])
```"""
ENCODE_TEXT = 'tokenizer(prompt, return_tensors="pt")'
ENCODE_CHAT = 'tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")'


@dataclass
class Description:
    """What a card says of a model.

    Attributes:
        prompt: The prompt of the usage snippet: text, or a list of chat messages.
        summary: Markdown that opens the section.
        results: For each test set, its metrics: `{"3-SAT, 10 variables": {"accuracy": 0.97}}`.
    """

    prompt: str | list[dict[str, str]]
    summary: str = ""
    results: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # NumPy and torch scalars become plain numbers, which YAML can hold.
        self.results = {
            str(name): {str(metric): value if type(value) is int else float(value) for metric, value in metrics.items()}
            for name, metrics in self.results.items()
        }


def write_model_card(
    folder: str | Path, description: Description, repo_id: str | None = None, *, replace: bool = True
) -> None:
    """Writes the PENCIL section of `folder/README.md`, and the results into its metadata.

    Args:
        repo_id: What the snippet loads. By default the folder that the card is in.
        replace: Whether a section that is already there is replaced, or only pointed at `repo_id`.
    """
    path = Path(folder) / CARD
    title = (repo_id or Path(folder).resolve().name).rpartition("/")[2]
    text = path.read_text(encoding="utf-8-sig") if path.exists() else f"# {_as_text(title)}\n"
    repo_line = f"repo = {repo_id!r}" if repo_id else "repo = '.'  # the folder of this file"
    old = SECTION.search(text)
    keep = old is not None and not replace
    if old is None:
        heading = re.search(r"^## ", text, re.MULTILINE)
        at = heading.start() if heading else len(text)
        text = f"{text[:at].rstrip()}\n\n{_section(description, repo_line)}\n\n{text[at:]}".rstrip() + "\n"
    else:
        section = REPO_LINE.sub(lambda _: repo_line, old[0]) if keep else _section(description, repo_line)
        text = text[: old.start()] + section + text[old.end() :]
    path.write_text(text, encoding="utf-8")

    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", **(metadata_load(path) or {})}
    tags = metadata.get("tags") or []
    metadata["tags"] = list(dict.fromkeys([*([tags] if isinstance(tags, str) else tags), *TAGS]))
    if not keep:
        _index_results(metadata, title, description.results)
    metadata_save(path, metadata)


def _section(description: Description, repo_line: str) -> str:
    encode = ENCODE_TEXT if isinstance(description.prompt, str) else ENCODE_CHAT
    usage = USAGE.format(repo_line=repo_line, prompt=description.prompt, encode=encode)
    return "\n\n".join(filter(None, [START, description.summary.strip(), usage, _table(description.results), END]))


def _table(results: Mapping[str, Mapping[str, float]]) -> str:
    if not results:
        return ""
    metrics = list(dict.fromkeys(metric for row in results.values() for metric in row))
    rows = [["Test set", *map(_as_text, metrics)], ["---", *["---:"] * len(metrics)]]
    for name, row in results.items():
        rows.append([_as_text(name), *(f"{round(row[metric], 4):,}" if metric in row else "" for metric in metrics)])
    return "## Evaluation\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _as_text(text: str) -> str:
    """Keeps Markdown and HTML in `text` from being read as such."""
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def _identifier(name: str) -> str:
    """The Hub takes only ASCII here. A checksum keeps apart the names that would lose their differences."""
    plain = re.sub(r"\W+", "-", name.lower(), flags=re.ASCII).strip("-")
    return plain if plain and name.isascii() else f"{plain}-{zlib.crc32(name.encode()):08x}".lstrip("-")


def _index_results(metadata: dict[str, Any], title: str, results: Mapping[str, Mapping[str, float]]) -> None:
    """Replaces the results that came from this module in the Hub's `model-index`, and keeps any others."""
    if not results and not metadata.get("model-index"):
        return
    metadata["model-index"] = metadata.get("model-index") or [{"name": title}]
    entry = metadata["model-index"][0]
    entry["results"] = [result for result in entry.get("results") or [] if result.get("source") != SOURCE]
    entry["results"] += [
        {
            "task": {"type": "text-generation"},
            "dataset": {"name": name, "type": _identifier(name)},
            "metrics": [{"type": metric, "value": value} for metric, value in metrics.items()],
            "source": dict(SOURCE),
        }
        for name, metrics in results.items()
    ]
