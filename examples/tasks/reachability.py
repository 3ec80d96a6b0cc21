"""Whether one node of a directed graph leads to another, by depth-first search. The size is the number of nodes."""

from string import ascii_lowercase

import pencil_hf as pencil

SIZES = range(3, 9)


@pencil.traced(call=lambda graph, node, goal, seen: f" @{node}", answer=lambda found: f" {' '.join(found)}")
def search(graph, node, goal, seen):
    """A call that fails hands back the nodes that it visited, so that they outlive it."""
    pencil.think(f" {node}:{''.join(f' {other}' for other in graph[node])} ;")
    visited = [node]
    for other in graph[node]:
        status = "goal" if other == goal else "old" if other in seen + visited else "new"
        pencil.think(f" try {other} {status}")
        if status == "goal" or (status == "new" and "yes" in (found := search(graph, other, goal, seen + visited))):
            return ["yes"]
        visited += [name[1:] for name in found[:-1]] if status == "new" else []
    return [*(f"@{name}" for name in visited), "no"]


def example(rng, size):
    nodes = rng.sample(ascii_lowercase, size)
    wanted = rng.choice(["yes", "no"])
    while True:
        graph = {node: rng.sample([other for other in nodes if other != node], rng.choice([1, 2, 2])) for node in nodes}
        start, goal = rng.sample(nodes, 2)
        with pencil.Trace() as trace, trace.call() as call:
            call.answer(f" {(answer := search(graph, start, goal, [])[-1])}")
        if answer == wanted:
            edges = " ".join(f"{node}: {' '.join(others)} ;" for node, others in graph.items())
            return {"prompt": f"{edges} from {start} to {goal}", "completion": str(trace)}
