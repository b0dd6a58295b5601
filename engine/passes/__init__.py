"""The passes that turn a traced graph into one that a back end can run at planned addresses.

A graph is optimised, then given its recomputation, then lowered. Sharing values comes first:
later it would keep the insides of a forward op alive for a backward op that means to recompute
them, such as a dequantised weight.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from engine.graph import tape
from engine.graph.graph import Graph
from engine.graph.tensor import Node
from engine.passes.expand import expand
from engine.passes.fuse import fuse_elementwise, fuse_matmul_sums
from engine.passes.layout import insert_copies
from engine.passes.simplify import simplify

Passes: TypeAlias = Mapping[str, Callable[[Graph], Graph]]

# The first makes a copy. Every other pass ruins the graph that it is given.
OPTIMISING: Passes = {"simplify": simplify, "fuse matmul sums": fuse_matmul_sums}


def lowering(has_kernel: Callable[[Node], bool]) -> Passes:
    return {
        "expand": partial(expand, has_kernel=has_kernel),
        "fuse elementwise": fuse_elementwise,
        "insert copies": insert_copies,
    }


def stages(graph: Graph, passes: Passes) -> Iterator[tuple[str, Graph]]:
    """Each pass's name and result."""
    for name, rewrite in passes.items():
        with tape.tracing(), tape.no_grad():
            graph = rewrite(graph)
        yield name, graph


def transform(graph: Graph, passes: Passes) -> Graph:
    *_, (_, result) = stages(graph, passes)
    return result
