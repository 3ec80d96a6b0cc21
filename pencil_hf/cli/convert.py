"""`pencil convert`: turns ordinary chains of thought into traces."""

import json
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from datasets import Dataset
lazy from pyarrow.parquet import read_table
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

from .options import AsJson, hide_loading_bars, printable
lazy from ..experiments.records import load_split, read_records
lazy from ..traces.converting import Saving, converted_rows
lazy from ..traces.summarizers import EndpointSummarizer, ModelSummarizer
lazy from ..traces.thoughts import Columns


def convert(
    source: Annotated[Path, typer.Argument(help="A .jsonl, .json or .parquet file, or a folder from save_to_disk.")],
    output: Annotated[Path, typer.Argument(help="A new .jsonl file.")],
    tokenizer: Annotated[str, typer.Option(help="The folder or Hub name of the model that will be trained.")],
    max_context: Annotated[
        int | None, typer.Option(min=1, help="The longest live context. By default the prompt and 1,024 tokens.")
    ] = None,
    summarizer: Annotated[
        str | None, typer.Option(help="A chat model that writes the summaries. By default a block's end is kept.")
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="The OpenAI-compatible URL that serves --summarizer. Your data is sent there.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="PENCIL_ENDPOINT_API_KEY", help="For --endpoint.")] = None,
    summary_tokens: Annotated[int | None, typer.Option(min=1, help="The room for one summary.")] = None,
    prompt_column: Annotated[str | None, typer.Option(help="By default prompt, problem or question.")] = None,
    thought_column: Annotated[str | None, typer.Option(help="By default completion, cot, solution and so on.")] = None,
    answer_column: Annotated[str | None, typer.Option(help="If the answer does not end the thought's column.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Make each text prompt a message of the user.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="Rows to summarize at once.")] = 1,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Name and leave out rows that cannot be converted.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Cut chains of thought into blocks with summaries. Run it again to resume."""
    if output.exists():
        raise ValueError(f"{output} exists already")
    if output.suffix != ".jsonl":
        raise ValueError(f"the output is JSON Lines, so its name must end in .jsonl, unlike {output}")
    if endpoint is not None and not summarizer:
        raise ValueError("--endpoint needs --summarizer, the name of the model there")
    rows = _read(source)

    skipped: list[ValueError] = []

    def skip(error: ValueError) -> None:
        skipped.append(error)
        print(printable(f"skipped: {error}"), file=sys.stderr)

    output.parent.mkdir(parents=True, exist_ok=True)
    checkpoint, unfinished = (output.with_name(f"{output.name}.{kind}") for kind in ("checkpoint", "partial"))
    converted = converted_rows(
        rows,
        AutoTokenizer.from_pretrained(tokenizer),
        max_context=max_context,
        summarize=_summarizer(summarizer, endpoint, api_key),
        summary_tokens=summary_tokens,
        columns=Columns(prompt_column, thought_column, answer_column),
        chat=chat,
        checkpoint=checkpoint,
        workers=workers,
        on_error=skip if skip_bad_rows else None,
    )
    try:
        saving = Saving(_written(converted, unfinished))
        unfinished.replace(output)
        checkpoint.unlink()
    finally:
        unfinished.unlink(missing_ok=True)
        if checkpoint.exists() and not checkpoint.stat().st_size:
            checkpoint.unlink()
    counts = {"rows": len(saving.after), "skipped": len(skipped)}
    report = {"output": str(output), **counts, "cot_context": max(saving.before), "peak_context": max(saving.after)}
    print(json.dumps(report) if as_json else f"{saving}{f' Skipped {len(skipped):,}.' if skipped else ''}")


def _read(source: Path) -> Any:
    """Whole, so that a fault in the file shows before any summary is paid for."""
    if source.suffix.lower() == ".parquet":
        return Dataset(read_table(source))
    if source.is_dir():
        return load_split(source)
    with source.open("rb") as file:
        is_array = file.read(1024).removeprefix(BOM_UTF8).lstrip().startswith(b"[")
    if is_array or source.suffix.lower() == ".json":
        try:
            value = json.loads(source.read_bytes())
        except ValueError as error:
            if "Extra data" not in str(error):  # else it is JSON Lines by another name
                raise ValueError(f"{source}: not valid JSON: {error}") from None
        else:
            return value if isinstance(value, list) else [value]
    return list(read_records(source, dict))


def _summarizer(name: str | None, endpoint: str | None, api_key: str | None) -> Any:
    if not name:
        return None
    if endpoint is not None:
        return EndpointSummarizer(endpoint, name, api_key)

    hide_loading_bars()
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
    return ModelSummarizer(model, AutoTokenizer.from_pretrained(name))


def _written(rows: Iterator[dict[str, Any]], path: Path) -> Iterator[dict[str, Any]]:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps(row, default=str) + "\n")
            yield row
