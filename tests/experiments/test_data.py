import os
import signal
from dataclasses import replace
from multiprocessing import active_children

import pytest
from datasets import Dataset, load_from_disk

from pencil_hf import tokenize_traces
from pencil_hf.experiments.data import Examples, write_examples
from pencil_hf.experiments.records import read_problems
from pencil_hf.tasks.setting import Setting

EXAMPLES = Examples(Setting("puzzle", "paper"), range(3, 5), varied=0.5)


def test_workers_and_interruptions_do_not_change_the_file(tmp_path):
    whole, torn = tmp_path / "whole.jsonl", tmp_path / "torn.jsonl"
    write_examples(EXAMPLES, 20, whole, workers=2)
    torn.write_bytes(cut := whole.read_bytes()[: whole.stat().st_size // 2])
    with pytest.raises(ValueError, match="already exists"):
        write_examples(EXAMPLES, 20, torn)
    with pytest.raises(ValueError, match="other settings"):
        write_examples(replace(EXAMPLES, seed=1), 20, torn, resume=True)
    assert torn.read_bytes() == cut
    write_examples(EXAMPLES, 20, torn, resume=True)
    assert torn.read_bytes() == whole.read_bytes()


def test_a_folder_tokenizes_to_the_ids_that_solving_uses(tmp_path):
    setting = EXAMPLES.setting
    write_examples(EXAMPLES, 4, tmp_path / "set")
    assert [path.name for path in tmp_path.iterdir()] == ["set"]
    tokenizer = setting.new_tokenizer()
    rows = tokenize_traces(load_from_disk(tmp_path / "set"), tokenizer, window=100_000)
    for row, problem in zip(rows, read_problems(tmp_path / "set", setting.problems), strict=True):
        assert tokenizer.convert_ids_to_tokens(row["input_ids"]) == setting.prompt(problem) + setting.completion(
            problem
        )


def test_a_size_that_the_task_lacks_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="3 to 6 houses"):
        write_examples(replace(EXAMPLES, sizes=range(6, 8), varied=0), 4, tmp_path / "set.jsonl")
    with pytest.raises(ValueError, match="3 to 6 houses"):
        write_examples(replace(EXAMPLES, sizes=range(2, 4), varied=0.99), 4, tmp_path / "set.jsonl")
    assert not any(tmp_path.iterdir())


def test_other_settings_are_noticed_even_if_the_last_line_agrees(tmp_path):
    other = replace(EXAMPLES, sizes=range(3, 4))
    assert other.line(2) == EXAMPLES.line(2)
    write_examples(EXAMPLES, 3, tmp_path / "set.jsonl")
    with pytest.raises(ValueError, match="other settings"):
        write_examples(other, 4, tmp_path / "set.jsonl", resume=True)


def test_a_folder_interrupted_while_saving_resumes(tmp_path, monkeypatch):
    def interrupted(self, path, save=Dataset.save_to_disk):
        save(self.select([0]), path)
        raise KeyboardInterrupt

    folder = tmp_path / "set[1]"  # which is no pattern
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Dataset, "save_to_disk", interrupted)
        write_examples(EXAMPLES, 3, folder)
    write_examples(EXAMPLES, 3, folder, resume=True)
    assert len(read_problems(folder, EXAMPLES.setting.problems)) == 3


def test_a_killed_worker_is_an_error_and_the_run_resumes(tmp_path):
    def kill_a_worker(done):
        if done == 1:
            os.kill(next(child.pid for child in active_children() if child not in others), signal.SIGKILL)

    examples, others = Examples(Setting("sat"), range(3, 4)), active_children()
    with pytest.raises(ChildProcessError, match="--resume"):
        write_examples(examples, 100_000, file := tmp_path / "set.jsonl", on_progress=kill_a_worker)
    count = len(file.read_bytes().splitlines()) + 2
    write_examples(examples, count, file, resume=True)
    assert file.read_bytes().splitlines(keepends=True) == examples.lines(range(count))
