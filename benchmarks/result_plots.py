"""Draws the measurements of `results.py` into docs/images/."""

from pathlib import Path

from matplotlib.figure import Figure

IMAGES = Path(__file__).parents[1] / "docs" / "images"
NAMES = {"sat": "SAT", "qbf": "QBF", "puzzle": "Puzzle", "pencil": "PENCIL", "cot": "CoT", "answer": "Answer only"}


def _panels(count: int) -> list:
    axes = Figure(figsize=(4.2 * max(count, 1.4), 3.4), layout="constrained").subplots(1, count, squeeze=False)[0]
    for panel in axes:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    return list(axes)


def _save(panels: list, name: str) -> None:
    handles, labels = panels[0].get_legend_handles_labels()
    panels[0].figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    panels[0].figure.savefig(IMAGES / f"{name}.png", dpi=110)


def accuracy_by_mode(results: dict) -> None:
    panels = _panels(len(results))
    for panel, (task, modes) in zip(panels, results.items(), strict=True):
        for mode, run in modes.items():
            sizes = [cell["size"] for cell in run["scores"]]
            panel.plot(sizes, [100 * cell["accuracy"] for cell in run["scores"]], "o-", label=NAMES[mode])
            panel.fill_between(
                sizes, *([100 * c["interval"][end] for c in run["scores"]] for end in (0, 1)), alpha=0.12
            )
        panel.set(title=NAMES[task], xlabel="variables", ylabel="accuracy, %", ylim=(0, 102))
    _save(panels, "modes")


def convergence(histories: dict) -> None:
    [panel] = panels = _panels(1)
    for task, entries in reversed(histories.items()):  # SAT last, as QBF's history begins with it
        panel.plot([e["tokens"] / 1e6 for e in entries], [e["loss"] for e in entries], ".-", label=NAMES[task])
    panel.set(xlabel="million training tokens", ylabel="loss on unseen problems", yscale="log")
    _save(panels, "convergence")


def learning_curves(histories: dict) -> None:
    [panel] = panels = _panels(1)
    for task, entries in histories.items():
        millions = [entry["tokens"] / 1e6 for entry in entries]
        panel.plot(millions, [100 * entry["wrong_tokens"] for entry in entries], ".-", label=NAMES[task])
    panel.set(xlabel="training tokens, millions", ylabel="wrong next tokens, %")
    panel.set_yscale("symlog", linthresh=0.01)  # which has room for none
    panel.set_ylim(bottom=0)
    _save(panels, "paper_traces")


def lengths(results: dict) -> None:
    panels = _panels(len(results))
    for panel, (task, styles) in zip(panels, results.items(), strict=True):
        for colour, (style, rows) in enumerate(styles.items()):
            sizes = [row["size"] for row in rows]
            for rule, line in (("without", "--"), ("with", "-")):
                panel.plot(sizes, [row[rule] for row in rows], f"C{colour}o{line}", label=f"{style}, {rule} the rule")
        panel.set(title=NAMES[task], xlabel="size", xticks=sizes, ylabel="longest sequence", yscale="log")
    _save(panels, "lengths")


def size_against_context(results: list) -> None:
    [panel] = panels = _panels(1)
    for model in results:
        percent = [100 * share for share in model["accuracy"].values()]
        panel.plot(list(model["accuracy"]), percent, "o-", label=f"{model['parameters'] / 1e6:.2f}M parameters")
    panel.set(xlabel="context, tokens", ylabel="3x3 and 4x4 grids right, %", ylim=(-2, 102))
    _save(panels, "sweep")
