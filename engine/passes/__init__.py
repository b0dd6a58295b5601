"""The passes that turn a traced graph into one that a back end can run at planned addresses."""

from collections.abc import Callable

from engine.graph import tape
from engine.graph.graph import Graph
from engine.graph.tensor import Node
from engine.passes.expand import expand
from engine.passes.fuse import fuse_elementwise, fuse_matmul_sums
from engine.passes.layout import insert_copies
from engine.passes.simplify import simplify


def lower(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    # Sharing comes before expansion: afterwards it would keep the insides of a forward op alive
    # for a backward op that means to recompute them.
    with tape.tracing(), tape.no_grad():
        graph = simplify(graph)
        graph = expand(graph, has_kernel)
        graph = fuse_matmul_sums(graph)
        graph = fuse_elementwise(graph)
        return insert_copies(graph)
