"""The choice of a format for each of a model's frozen weights, before any is loaded."""

from collections.abc import Mapping

from engine.backends.protocol import Backend
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.models.language_model import LanguageModel
from engine.models.weight_formats.int8 import Int8
from engine.models.weight_formats.packed import Packed
from engine.nn.adapters import pad_weights_for_lora
from engine.nn.embedding import table_layers
from engine.nn.grouped_linear import GroupedLinear
from engine.nn.linear import linears
from engine.ops.packed import PANEL


def choose_formats(
    model: LanguageModel, backend: Backend, stored: Mapping[str, DType], int8: bool = False
) -> None:
    """Store the frozen weights of a model, which has its adapters, as suits the device.

    `stored` has the dtypes of the weights that will be loaded just as a checkpoint holds them.
    """

    def exact_dtype(*names: str) -> DType:
        """Return the narrowest dtype that loses nothing which the model's own would keep."""
        first, *others = {stored.get(name, model.dtype) for name in names}
        is_narrower = model.dtype == dtypes.float32 and first in dtypes.HALVES and not others
        return first if is_narrower and first in backend.precisions else model.dtype

    if backend.fuses_lora:
        pad_weights_for_lora(model)
    for path, layer in linears(model):
        if layer.weight.requires_grad or not layer.is_dense:
            continue
        is_experts = isinstance(layer, GroupedLinear)
        fills_panels = not isinstance(layer, GroupedLinear) or layer.out_features % PANEL == 0
        # int8's two copies would be no smaller than the experts are, and take as long to read.
        if int8 and not (is_experts or layer.is_gate):
            layer.formats = (Int8(layer.parts, layer.in_features, backend.int8_levels),)
        elif backend.packs_weights and fills_panels:
            dtype = exact_dtype(*(f"{path}{part}.weight" for part in layer.parts))
            layer.formats = (Packed(layer.parts, layer.in_features, dtype),)
    for path, owner in table_layers(model).items() if backend.packs_weights else ():
        table = owner.table
        if owner.own_slots() and not (table.weight.requires_grad or table.ids or owner.adapter):
            table.store_as(exact_dtype(f"{path}.weight"))
