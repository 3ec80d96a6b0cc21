import bz2
import contextlib
import gzip
import json
import lzma
import unicodedata

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st

from pencil_hf.experiments.records import read_problems, read_records, trace_of
from pencil_hf.tasks import TASKS, task_of_file, task_of_text
from pencil_hf.tasks.files import MAX_FILE_BYTES
from pencil_hf.tasks.formulas.formula import Formula

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
PUZZLE = {
    "categories": {"name": ["Zoë", "René"], "age": [30, 40]},
    "clues": [["at", "Zoë", 2], ["same", "René", 40]],
}
CLEAN = {
    "f.cnf": "c café\np cnf 3 2\n1 -3 0\n2 3 0\n",
    "f.qdimacs": "p cnf 3 2\na 1 0\ne 3 0\n1 -3 0\n2 3 0\n",
    "f.json": json.dumps(PUZZLE, indent=1, ensure_ascii=False) + "\n",
}
HABITS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no final newline": str.rstrip,
    "capitals": str.upper,
}


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return task_of_file(tmp_path / name).read(tmp_path / name)


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name, habit):
    saved = read(tmp_path, name.upper(), HABITS[habit](CLEAN[name]))
    expected = {
        "f.cnf": ((1, -3), (2, 3)),
        "f.qdimacs": ((1, -3), (2, 3)),
        "f.json": (("at", 0, 37), ("same", 1, 7)),
    }
    assert saved.clauses == expected[name] if isinstance(saved, Formula) else saved.clues == expected[name]


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".XZ", lzma), (".bz2", bz2)])
def test_a_compressed_file_reads_as_the_plain_one_under_the_same_limit(tmp_path, suffix, library):
    for name, text in CLEAN.items():
        assert read(tmp_path, name + suffix, packed := library.compress(text.encode())) == read(tmp_path, name, text)
        for damaged in (packed[:-5], text, packed[:20] + bytes(20) + packed[40:]):
            with pytest.raises(ValueError, match=f"not a whole {suffix.lower()} file"):
                read(tmp_path, name + suffix, damaged)
    with pytest.raises(ValueError, match="too large"):
        read(tmp_path, "f.cnf" + suffix, library.compress(b"c" * (MAX_FILE_BYTES + 1)))


def test_text_without_a_name_is_known_by_what_it_holds():
    assert [task_of_text("\n" + text).name for text in CLEAN.values()] == ["sat", "qbf", "puzzle"]
    assert task_of_text(CLEAN["f.cnf"], preferred="qbf").name == "qbf"


def test_clues_may_spell_a_name_in_another_way(tmp_path):
    clues = [["AT", unicodedata.normalize("NFD", "zoë "), "2"], ["same", "RENÉ", "40"]]
    assert read(tmp_path, "a.json", json.dumps({**PUZZLE, "clues": clues})) == read(tmp_path, "b.json", CLEAN["f.json"])


def test_free_variables_are_outermost_existentials(tmp_path):
    assert read(tmp_path, "f.qdimacs", CLEAN["f.qdimacs"]).closed_prefix() == (("e", 2), ("a", 1), ("e", 3))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("f.cnf", "", "line 1: no header"),
        ("f.cnf", "1 2 0\n", "line 1: expected the header"),
        ("f.cnf", "p cnf 2 2\n1 0\n2\n", "line 3: .*lacks its 0.*cut short"),
        ("f.cnf", "p cnf 2 3\n1 0\n2 0\n", "promises 3 clauses but 2 follow.*cut short"),
        ("f.cnf", "p cnf 2 1\n1 2 0\n0\n", "line 3: .*empty clause or a stray"),
        ("f.cnf", "p cnf 2 2\n1 2 0\n0\n-1 0\n", "line 3: .*empty clause or a stray"),
        ("f.cnf", b"\xef\xbb\xbfp cnf 1 0\nc \xe9\n", "line 2: not UTF-8"),
        ("f.cnf", "p cnf 2 1\n1 x 0\n", "line 2: expected an integer.*'x'"),
        ("f.cnf", "p cnf 2 1 1 2 0\n", "line 1: expected the header"),
        ("f.cnf", "p cnf 1 1\n1 0\n%\n-1 0\n", "line 4: .*after the %"),
        ("f.cnf", "p cnf 1 1\n1 0\np cnf 1 1\n-1 0\n", "line 3: a second header"),
        ("f.cnf", "p cnf 2 1\na 1 0\n1 0\n", "line 2: .*QDIMACS"),
        ("f.cnf", "p cnf 1 1\n1 0\n".encode("utf-16"), "line 1: not UTF-8"),
        ("f.cnf", gzip.compress(b"p cnf 1 1\n1 0\n", mtime=0), "unpack it if it is compressed"),
        ("f.cnf", "c" * (MAX_FILE_BYTES + 1), "too large"),
        ("f.qdimacs", "p cnf 2 1\na 1 0\ne 1 0\n1 0\n", "line 3: variable 1 is quantified twice"),
        ("f.qdimacs", "p cnf 2 1\n1 0\ne 1 0\n", "line 3: a quantifier after"),
        ("f.txt", "", "should end in .cnf"),
        ("f.json", CLEAN["f.json"][:40], r"line \d: not valid JSON"),
        ("f.json", "[" * 100_000, "nested too deeply"),
        ("f.json", '{"categories": {"a": ["x"], "a": ["y"]}, "clues": []}', "'a' stands twice"),
        ("f.json", '{"categories": {"a": ["x"]}, "clues": [["at", "x", 1]], "Clues": []}', "'clues' stands twice"),
        ("f.json", '{"categories": {"a": ["x"], "b": ["x"]}, "clues": [["at", "x", 1]]}', "clue 1: .*several"),
        ("f.json", '{"categories": {"a": ["x"]}, "clues": [["at", "x", 0]]}', "clue 1: there is no house 0"),
        ("f.json", '{"categories": {"a": [1, 2, 3, 4, 5, 6, 7]}, "clues": []}', "too large: 7 houses"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, name, text)


@QUICK
@given(
    st.lists(st.lists(st.integers(-99, 99).filter(bool), max_size=5), max_size=6), st.sampled_from([" ", "\n", "\t"])
)
def test_any_formula_reads_back_and_no_cut_of_it_reads_as_another(clauses, gap):
    text = f"p cnf 99 {len(clauses)}\n" + "\n".join(gap.join(map(str, [*clause, 0])) for clause in clauses)
    assert TASKS["sat"].parse(text) == Formula.of(clauses)
    for end in range(len(text.rstrip())):
        with pytest.raises(ValueError, match="line"):
            TASKS["sat"].parse(text[:end])


@QUICK
@given(st.sampled_from(list(CLEAN)), st.integers(0, 150), st.integers(0, 4), st.text('01-ace%p"[]{},:\n é', max_size=4))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(name, start, length, noise):
    task = TASKS[{"f.cnf": "sat", "f.qdimacs": "qbf", "f.json": "puzzle"}[name]]
    with contextlib.suppress(ValueError):
        problem = task.parse(CLEAN[name][:start] + noise + CLEAN[name][start + length :])
        assert task.styles["stepwise"].trace(problem, 10_000)[-1] == "[RETURN]"


def test_json_lines_as_people_save_them(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_bytes('\ufeff{"text": "é <|endofprompt|> b"}\r\n\r\n{"prompt": "c", "completion": "d"}'.encode())
    expected = [{"prompt": "é <|endofprompt|>", "completion": "b"}, {"prompt": "c", "completion": "d"}]
    assert list(read_records(path, trace_of)) == expected


@pytest.mark.parametrize(
    "line",
    ['{"clauses": [[1', "[]", "{}", '{"problem": "3"}', "[" * 100_000]
    + [f'{{"clauses": {clauses}}}' for clauses in ("[[0]]", "3", '""', "[{}]")],
    ids=lambda line: line[:20],
)
def test_a_bad_line_is_named(tmp_path, line):
    (path := tmp_path / "problems.jsonl").write_text('{"clauses": [[1]]}\n' + line)
    with pytest.raises(ValueError, match="problems.jsonl, line 2: "):
        read_problems(path, TASKS["sat"])


def test_a_bad_folder_is_named(tmp_path):
    DatasetDict(train=Dataset.from_list([{"question": "?"}])).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="several splits.*train"):
        list(read_records(tmp_path, trace_of))
    with pytest.raises(ValueError, match="train, row 0: no field 'prompt'"):
        list(read_records(tmp_path / "train", trace_of))


def test_half_a_character_is_named(tmp_path):
    (path := tmp_path / "data.jsonl").write_text('{"prompt": "\\ud800", "completion": "b"}')
    with pytest.raises(ValueError, match="line 1: .*surrogates"):
        list(read_records(path, trace_of))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[{"prompt": "a", "completion": "b"}]', "one object on each line"),
        (b'{\n  "prompt": "a",\n  "completion": "b"\n}', "one object on each line"),
        (gzip.compress(b'{"prompt": "a", "completion": "b"}', mtime=0), "unpack it if it is compressed"),
    ],
)
def test_rows_that_are_not_json_lines_are_refused_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        list(read_records(path, trace_of))
