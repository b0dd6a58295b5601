"""The dropout that a base model was trained with."""

from engine.graph.tensor import Tensor
from engine.nn.layer import Layer
from engine.ops.noise import keyed_dropout

FIRST_SITE = 1 << 20  # the sites below it are LoRA's


class Dropout(Layer):
    """Dropout whose mask follows from each row's key. Without keys, as in inference, it is off."""

    def __init__(self, probability: float):
        self.probability, self.site = probability, FIRST_SITE

    def __call__(self, x: Tensor, keys: Tensor | None) -> Tensor:
        if not self.probability or keys is None:
            return x
        return keyed_dropout(x, keys, self.probability, self.site)


def number_sites(model: Layer) -> None:
    """Give each dropout of a model a site of its own, so that their masks are independent."""
    dropouts = (module for _, module in model.modules() if isinstance(module, Dropout))
    for site, dropout in enumerate(dropouts, FIRST_SITE):
        dropout.site = site
