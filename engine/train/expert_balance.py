"""The load balancing loss of a mixture of experts, and the load that each step puts on them.

The loss is transformers': the number of experts, times the sum over them of the share of tokens
that choose one and its mean probability, with all layers pooled. It is taken for each sequence and
then averaged, so that it does not depend on how a batch is packed or divided among ranks.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from engine.data.batching.layout import padded
from engine.data.batching.packing import Pack
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.inputs import RouterOutput
from engine.models.language_model import LanguageModel
from engine.models.moe import MoE
from engine.ops.elementwise import clamp
from engine.ops.views import concatenate
from engine.train.objectives.base import Totals

AUX_LOSS = "aux_loss"


class ExpertBalance:
    """The part of a step that sums each expert's tokens, and computes the load balancing loss."""

    # 1 for the tokens of each sequence, including any shared prefix; and each sequence's weight.
    operand_specs = (Spec(("seqs", "tokens"), dtypes.float32), Spec(("seqs",), dtypes.float32))

    def __init__(self, model: LanguageModel):
        sparse = [x.config for _, x in model.modules() if isinstance(x, MoE)]
        self.coefficient = model.config.router_aux_loss_coef
        self.num_experts = sparse[0].num_experts
        self.load = Tensor((len(sparse), self.num_experts), dtypes.float32)  # of the step so far

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        members = np.zeros((pack.num_seqs, len(pack.tokens[0])), np.float32)
        lengths = [len(x) for example in pack.examples for x in example.sequences]
        members[np.repeat(np.arange(len(lengths)), lengths), pack.token_rows] = 1
        counts = np.array([len(example.sequences) for example in pack.examples])
        return [members, padded(1 / (totals.examples * counts.repeat(counts)), pack.num_seqs)]

    def loss(self, routers: Sequence[RouterOutput], operands: Sequence[Tensor]) -> Tensor:
        """In a trace, add a pack's tokens to `load`, and return its part of the unweighted loss."""
        members, weights = operands
        counts = [members @ router.mask for router in routers]
        self.load.assign(self.load + concatenate([x.sum(0, keepdim=True) for x in counts]))
        probabilities = members @ reduce(add, (router.probabilities for router in routers))
        rows = len(routers) * clamp(members.sum(1), min=1)
        by_sequence = (reduce(add, counts) * probabilities).sum(1) / (rows * rows)
        return self.num_experts * (by_sequence * weights).sum()


def load_scores(load: HostArray) -> dict[str, float]:
    """Summarize the tokens that each expert of each layer got in a step.

    `expert_load` is the busiest expert's count over the mean count, averaged over the layers.
    """
    if not load.any():  # the step computed nothing
        return {}
    busiest = load.max(axis=1) / load.mean(axis=1)
    return {"expert_load": float(busiest.mean()), "idle_experts": float((load == 0).mean())}
