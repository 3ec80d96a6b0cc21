"""examples/tasks/reachability.py as a textbook has it: the calls share a set of visited nodes, and write no steps."""

import pencil_hf as pencil
from examples.tasks import reachability

SIZES = reachability.SIZES


@pencil.traced(call=lambda graph, node, goal, seen: f" {node}")
def search(graph, node, goal, seen):
    seen.add(node)
    return node == goal or any(other not in seen and search(graph, other, goal, seen) for other in graph[node])


def example(rng, size):
    prompt = reachability.example(rng, size)["prompt"]
    *edges, (_, start, _, goal) = (part.split() for part in prompt.split(";"))
    with pencil.Trace() as trace:
        search({node[0]: others for node, *others in edges}, start, goal, set())
    return {"prompt": prompt, "completion": str(trace)}
