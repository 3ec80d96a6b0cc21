"""The benchmark's contenders do the same work, and its checks can fail. Nothing here looks at a time."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
from generation.naive import naive_trace, next_logits, pencil_model, random_trace
from tiny import MARKERS
from typer.testing import CliRunner

from benchmarks.__main__ import app
from benchmarks.speed import cells, exactness, generation, loops, timing, training, workloads
from benchmarks.speed.report import Result, summary, table
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import Bench, Job
from pencil_hf import enable_pencil, small_gpt2
from pencil_hf.core.rule import replay
from pencil_hf.engine.proposer import VotingProposer
from pencil_hf.tasks.setting import Setting

PROMPTS = [[5, 6, 7], [8], [9, 4, 4, 10], [11, 12], [13, 5]]
SMALL_NEOX = {"hidden_act": "relu", "use_parallel_residual": False, "rotary_pct": 0.5}


@pytest.fixture(autouse=True)
def tiny_sizes(monkeypatch):
    config_class, sizes = workloads.SHAPES["0.8M"]
    monkeypatch.setitem(workloads.SHAPES, "0.8M", (config_class, {**sizes, "n_layer": 1, "n_embd": 32, "n_head": 2}))
    monkeypatch.setitem(generation.SAMPLING, "0.8M", generation.Sampling(2, 8, 64, 32))
    monkeypatch.setattr(timing, "REPEATS", 1)


def scripted_job(model, **settings):
    rng = Random(0)
    return Job(model.config, PROMPTS, [random_trace(rng, 20 + 9 * row) for row in range(len(PROMPTS))], **settings)


def test_loops_write_a_models_own_tokens():
    model = pencil_model()
    job = Job(model.config, PROMPTS, [naive_trace(model, prompt, 30) for prompt in PROMPTS], at_once=2, forced=False)
    assert loops.write_with_pencil(model, job, budget=30) == job.traces
    wrong = replace(job, traces=[[15 - job.traces[0][0], *job.traces[0][1:]], *job.traces[1:]])
    for loop in (loops.uncached_loop, loops.cropping_loop):
        assert loops.time_loop(loop, model, job).same == (5, 5)
        assert loops.time_loop(loop, model, wrong).same == (4, 5)


@pytest.mark.parametrize("loop", [loops.uncached_loop, loops.cropping_loop])
def test_forced_loops_compute_each_reduced_context(loop, monkeypatch):
    model, seen = pencil_model(), []
    job, choose = scripted_job(model), Job.choose

    def note(job, row, best, logits):
        seen.append((list(row.context), logits))
        return choose(job, row, best, logits)

    monkeypatch.setattr(Job, "choose", note)
    row = job.rows()[-1]
    loop(model, job, row)
    assert row.trace == job.traces[-1] and row.reductions > 2
    for context, logits in seen:
        torch.testing.assert_close(logits, next_logits(model, context))


def test_forced_tokens_are_kept_from_the_drafter(monkeypatch):
    """Two runs whose traces part at some token must draft alike until then."""
    model, propose = pencil_model(), VotingProposer.propose

    def drafts_before(fork, trace):
        drafts = []

        def note(proposer, sequence):
            proposed = propose(proposer, sequence)
            drafts.extend([proposed] * (sequence.generated_tokens <= fork))
            return proposed

        monkeypatch.setattr(VotingProposer, "propose", note)
        assert loops.write_with_pencil(model, Job(model.config, PROMPTS[:1], [trace]), len(trace)) == [trace]
        return drafts

    start = [8, 9, 10, 11] * 8
    drafts = drafts_before(len(start), start + start)
    assert any(drafts) and drafts == drafts_before(len(start), start + [12, 13] * 16)


def test_stretches_are_spread_and_start_from_the_live_context():
    job = scripted_job(pencil_model())
    sample, points = job.sample(4, length=5), [(row, at) for row in range(5) for at in range(len(job.traces[row]))]
    for part, (prompt, trace) in enumerate(zip(sample.prompts, sample.traces, strict=True)):
        row, at = points[int((part + 0.5) / 4 * job.tokens)]
        assert (prompt, trace) == (
            replay(PROMPTS[row], job.traces[row][:at], MARKERS).context,
            job.traces[row][at:][:5],
        )

    counting = replace(job, prompts=[[4]] * 4, traces=[list(range(100, 190))] * 4)
    assert [trace[0] for trace in counting.one_stretch_each(10).traces] == [110, 130, 150, 170]


@pytest.mark.parametrize(("unified", "draft"), [(False, 0), (True, 0), (False, 4)])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gpt2", {}),
        ("gpt2", {"activation_function": "relu", "tie_word_embeddings": False}),
        ("llama", {}),
        ("gpt_neox", {}),
        ("gpt_neox", SMALL_NEOX),
    ],
)
def test_llama_cpp_computes_each_reduced_context(family, overrides, unified, draft, tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    from benchmarks.speed import llama

    model, seen = pencil_model(family, dtype=torch.float32, **overrides), []
    job, choose = scripted_job(model, at_once=5), Job.choose

    def note(job, row, best, logits):
        seen.append((list(row.context), torch.tensor(logits)))
        return choose(job, row, best, logits)

    monkeypatch.setattr(Job, "choose", note)
    settings = llama.Settings(weights="f32", keys="f32", unified_cache=unified, sequences=3, draft=draft, ngram=2)
    with llama.decoder(model, tmp_path, settings, job) as decoder:
        assert decoder.write(job) == job.traces
    # llama.cpp looks GELU up in a table of 16-bit numbers.
    tolerance = 1e-2 if family != "llama" and not overrides else 2e-4
    for context, logits in seen:
        torch.testing.assert_close(logits, next_logits(model, context), atol=tolerance, rtol=0)


def test_the_tuner_finds_settings_far_from_its_start(monkeypatch, tmp_path):
    pytest.importorskip("llama_cpp")
    from benchmarks.speed import llama

    def seconds(trial, opened):
        settings = opened.settings
        return abs(settings.draft - 16) + abs(settings.ngram - 24) + settings.sequences + (settings.keys != "bf16")

    monkeypatch.setattr(llama.Trial, "seconds", seconds)
    model = pencil_model(dtype=torch.float32)
    best, search = llama.tune(model, tmp_path, scripted_job(model, at_once=5), 80, float("inf"))
    assert (best.draft, best.ngram, best.sequences, best.keys, search["is_tuned"]) == (16, 24, 1, "bf16", True)
    assert not llama.tune(model, tmp_path, scripted_job(model, at_once=5), 80, 0)[1]["is_tuned"]


def test_a_trials_drafts_know_the_past_and_not_the_stretch():
    pytest.importorskip("llama_cpp")
    from benchmarks.speed import llama

    trial = llama.Trial(Job(pencil_model().config, [[4]], [list(range(100, 140))]), 16)
    assert trial.stretches.traces == [list(range(120, 136))]
    assert set(trial._table(llama.Settings(), [0]).values()) == set(range(100, 120))


def test_each_kind_of_cell_fills_its_line():
    bench = Bench(tuning_seconds=0)
    written = generation.GenerationCell("a", "0.8M", "qbf", 3, at_once=2, problems=2, stretch=20).run(bench)
    assert written.passed and written.tokens == 40
    assert {"ours", "uncached", "stock"} <= set(written.timings)
    missed = generation.MissCell("b", "0.8M", at_once=2, tokens=4, rounds=1).run(bench)
    trained = training.TrainingCell("c", "0.8M", "qbf", 3, steps=1, problems=2).run(bench)
    assert trained.tokens < trained.timings["ours"].settings["inputs"] < trained.timings["stock"].settings["inputs"]
    scaled = training.ScalingCell("d", "0.8M", tokens=20, size=3).run(bench)
    assert scaled.figures["memory_ratio"] > 1, "both lengths fit one window, so memory has to grow"
    routes = [
        training.RouteCell("e", reductions, rows=2, length=60, rounds=1).run(bench) for reductions in (True, False)
    ]
    warm = generation.GenerationCell("f", generation.TRAINED, "sat", 3, at_once=1, problems=1, warm=1)
    ablated = generation.AblationCell("g", warm).run(bench)
    assert len(ablated.timings) == 6 and ablated.tokens > 0
    results = [written, missed, trained, scaled, *routes, ablated]
    assert table(Result.from_json(result.to_json()) for result in results) == table(results)


def test_the_training_check_can_fail(monkeypatch):
    check = exactness.TrainingCheck("check", torch.float64, tolerance=1e-6)
    assert check.run(Bench()).passed
    monkeypatch.setattr(exactness, "windows", lambda job: training.windows(job)[:1])
    assert not check.run(Bench()).passed


def test_the_generation_check_needs_reductions(tmp_path):
    setting = Setting("sat")
    tokenizer = setting.new_tokenizer()
    torch.manual_seed(0)
    model = small_gpt2(tokenizer, layers=1, width=32, heads=2)
    model.config.pencil_task = setting.to_config()
    enable_pencil(model, tokenizer)
    model.save_pretrained(tmp_path)
    result = exactness.GenerationCheck("check", budget=2).run(Bench(trained=tmp_path))
    assert result.notes == ["3 of 3 traces equal the uncached loop's, over 0 reductions"] and not result.passed


def test_the_table_gives_our_rate_over_each_contenders():
    timings = {
        "ours": Timing(3000, {}),
        "stock": Timing(200, {}),
        "llama.cpp": Timing(2000, {}),
        "no drafts": Timing(1000, {}),
    }
    line = table([Result("cell", "work", 1, timings)]).splitlines()[-1]
    assert "200 (15.0x)" in line and "2,000 (1.50x)" in line and "no drafts: 1,000 (3.00x)" in line


def test_several_runs_give_medians_and_hide_no_failure():
    rates = [(300, 100), (100, 200), (250, 125)]
    runs = [Result("cell", "", 1, {"ours": Timing(a, {}), "stock": Timing(b, {})}) for a, b in rates]
    assert "125 (2.00x, 0.5 to 3)" in table([summary(runs)])
    assert not summary([*runs, Result("cell", "", 0, passed=False)]).passed


def test_cells_are_chosen_by_whole_parts_of_their_names():
    assert [cell.name for cell in cells.select(["miss/*/1"])] == [
        f"miss/{shape}/1" for shape in ("bundled", "10.6M", "10.6M-OPT", "135M")
    ]
    with pytest.raises(ValueError, match="no cell matches 'gen'"):
        cells.select(["gen"])


def test_the_command_saves_each_cell_and_overwrites_nothing(tmp_path):
    out = tmp_path / "speed.jsonl"
    # The first cell fails, as this folder holds no model.
    arguments = ["exact/generation", "exact/*/float64", "--model", str(tmp_path), "--out", str(out), "--json"]
    result = CliRunner().invoke(app, arguments)
    saved = out.read_text()
    assert result.exit_code == 1 and result.stdout == saved
    assert [json.loads(line)["passed"] for line in saved.splitlines()] == [False, True]
    assert "File exists" in CliRunner().invoke(app, arguments).output and out.read_text() == saved
    assert CliRunner().invoke(app, ["--show", str(out)]).stdout.count("FAILED") == 1
