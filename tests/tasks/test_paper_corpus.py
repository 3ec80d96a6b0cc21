"""The paper's own records, and real files."""

import csv
import json

import pytest

from pencil_hf.core.rule import replay
from pencil_hf.experiments.records import read_problems, read_records, trace_of
from pencil_hf.tasks import TASKS, task_of_file
from pencil_hf.tasks.formulas.formula import Formula
from pencil_hf.tasks.setting import Setting
from pencil_hf.tasks.vocabulary import END, END_OF_PROMPT, START, WORD, WORD_MARKERS


def records(corpus, name):
    return [json.loads(line) for line in (corpus / "paper" / f"{name}.jsonl").read_text().splitlines()]


def formula_in(prompt):
    prefix, _, matrix = prompt.removesuffix(END_OF_PROMPT).replace("¬ ", "-").rpartition(":")
    clauses = [map(int, part.split(")")[0].split("∨")) for part in matrix.split("(")[1:]]
    words = prefix.split()
    return Formula.of(
        clauses, (({"∀": "a", "∃": "e"}[q], int(v)) for q, v in zip(words[::2], words[1::2], strict=True))
    )


@pytest.mark.parametrize("task", TASKS)
def test_the_rule_reproduces_each_record(corpus, task):
    traces = read_records(corpus / "paper" / f"{task}_traces.jsonl", trace_of)
    for record, trace in zip(records(corpus, f"{task}_traces"), traces, strict=True):
        prompt, completion = [START, *WORD.findall(trace["prompt"])], [*WORD.findall(trace["completion"]), END]
        run = replay(prompt, completion, WORD_MARKERS)
        assert len(prompt) + len(completion) == record["tokens"]
        assert (run.reductions, run.peak_context) == (record["reductions"], record["peak_context"])
        assert run.context[len(prompt) : -1] == WORD.findall(record["survives"])


@pytest.mark.parametrize("task", ["sat", "qbf"])
def test_the_paper_style_reproduces_each_trace(corpus, task):
    setting = Setting(task, "paper")
    for trace in read_records(corpus / "paper" / f"{task}_traces.jsonl", trace_of):
        formula = formula_in(trace["prompt"])
        assert setting.prompt(formula)[1:] == trace["prompt"].split()
        assert setting.completion(formula)[:-1] == trace["completion"].split()


@pytest.mark.parametrize("name", TASKS)
def test_the_exact_check_agrees_with_each_published_answer(corpus, name):
    task = TASKS[name]
    problems = read_problems(corpus / "paper" / f"{name}_problems.jsonl", task)
    for problem, record in zip(problems, records(corpus, f"{name}_problems"), strict=True):
        answer = record["solution" if name == "puzzle" else "answer"]
        assert task.is_right(problem, answer)
        assert not task.is_right(problem, not answer)


def test_each_real_formula_is_read_rightly_or_refused_with_its_cause(corpus):
    with (corpus / "SOURCES.tsv").open() as sources:
        rows = [row for row in csv.DictReader(sources, delimiter="\t") if row["file"].startswith(("cnf", "qdimacs"))]
    assert len(rows) > 40
    for row in rows:
        path = corpus / row["file"]
        if row["expected"] == "REFUSED":
            with pytest.raises(ValueError, match="line .* cut short"):
                task_of_file(path).read(path)
        elif (formula := task_of_file(path).read(path)).size <= 20:
            assert formula.value() == (row["expected"] in ("SAT", "TRUE")), row["file"]
