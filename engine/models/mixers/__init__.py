"""Token mixers: the sublayers through which a token sees the others."""

from engine.models.config import AttentionConfig, DeltaNetConfig, MixerConfig, ShortConvConfig
from engine.models.mixers.attention import Attention
from engine.models.mixers.base import TokenMixer
from engine.models.mixers.gated_delta_net import GatedDeltaNet
from engine.models.mixers.short_conv import ShortConv

MIXERS: dict[type[MixerConfig], type[TokenMixer]] = {
    AttentionConfig: Attention,
    ShortConvConfig: ShortConv,
    DeltaNetConfig: GatedDeltaNet,
}
