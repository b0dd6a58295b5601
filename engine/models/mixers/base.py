"""The interface of token mixers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig
from engine.models.inputs import Context
from engine.models.parts import linear_flops
from engine.nn.layer import Layer


class TokenMixer(Layer, ABC):
    """The first sublayer of a layer. Nothing in it may pass from one sequence to another.

    In decoding, `ModelInputs.cache` has a tensor for each of its `kv_dims` and `state_sizes`, which
    it must assign to.
    """

    module_name: ClassVar[str]  # in a checkpoint
    kv_dims: Sequence[int] = ()  # of what it caches for each token
    state_sizes: Sequence[int] = ()  # of what it caches for each sequence
    flops_per_pair = 0  # of a token and an earlier one

    @abstractmethod
    def __init__(self, model: ModelConfig, config: Any, dtype: DType): ...

    @abstractmethod
    def __call__(self, x: Tensor, context: Context) -> Tensor: ...

    @staticmethod
    def can_share_prefixes(config: Any) -> bool:
        """Whether it follows the prefix tree. Any other would train wrongly, and raise no error."""
        return False

    @property
    def flops_per_token(self) -> int:
        return linear_flops(self)

    def prefix(self, attribute: str) -> str:
        return f"{self.module_name}."
