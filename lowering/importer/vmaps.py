"""Export records `vmap` as calls that switch batching on and off. Tracing the nodes between them leaves plain ops."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from ... import torch_api
from ...ir.errors import StepwellError
from ...ir.op import source_at
from .locations import location_of
from .mistyped import right_types
from .nodes import distinct_example_of
from .quiet import quietly, summary
from .stand_ins import STAND_INS

_NESTING = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}


@dataclass(frozen=True)
class Vmap:
    """The nodes of an outermost one."""

    nodes: dict[Node, None]

    @property
    def sources(self) -> list[Node]:
        """The nodes outside whose values it takes."""
        inputs = (source for node in self.nodes for source in node.all_input_nodes)
        return [source for source in dict.fromkeys(inputs) if source not in self.nodes and source.op != "get_attr"]

    @property
    def results(self) -> list[Node]:
        return [node for node in self.nodes if any(user not in self.nodes for user in node.users)]

    def trace(self, owner: GraphModule) -> GraphModule:
        """A graph from the values of the sources to those of the results."""
        sources, interpreter = self.sources, _WithStandIns(owner)

        def run(*values: Any) -> list[Any]:
            interpreter.env = dict(zip(sources, values))
            held = (source for node in self.nodes for source in node.all_input_nodes if source.op == "get_attr")
            for node in (*held, *self.nodes):
                interpreter.env[node] = interpreter.run_node(node)
            return [interpreter.env[node] for node in self.results]

        try:
            with quietly(), torch.no_grad(), right_types(), torch_api.undoing_transforms(), preserve_node_meta():
                return make_fx(run, tracing_mode="symbolic")(*map(distinct_example_of, sources))
        except Exception as error:  # a file may hold any calls
            where = source_at(location_of(next(iter(self.nodes)).meta.get("stack_trace")))
            raise StepwellError(f"PyTorch cannot trace through the program's vmap: {summary(error)}", where) from error


class _WithStandIns(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(STAND_INS.get(target) or target, args, kwargs)


def with_vmaps_grouped(nodes: Iterable[Node]) -> Iterator[Node | Vmap]:
    inside: dict[Node, None] = {}
    depth = 0
    for node in nodes:
        step = torch_api.vmap_step(node.target)
        depth += _NESTING.get(step or "", 0)
        if node.op == "get_attr" or not (depth or inside or step):
            yield node
        elif step != "lazy_load_decompositions" or inside:
            inside[node] = None
            if depth <= 0:
                yield Vmap(inside)
                inside = {}
    if inside:
        raise StepwellError("the program starts a vmap and never ends it")
