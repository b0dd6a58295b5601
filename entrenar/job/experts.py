"""What a recipe's `lora` section means for a mixture of experts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from engine.errors import InputError
from engine.models.config import ModelConfig
from engine.models.language_model import LanguageModel
from engine.nn.adapters import adapted_layers, last_names, linear_layers, saved_weights
from engine.nn.grouped_linear import grouped_linears
from engine.nn.layer import Layer
from engine.nn.linear import linears
from engine.nn.lora import LoraConfig, first_ending

EXPERTS_PATTERN = r"experts\.\w+"
# The names that checkpoints and other tools' recipes have for an expert's layers.
GATE_AND_UP = (("gate_proj", "up_proj"), ("w1", "w3"))
DOWN = "w2"
EXPERT_TARGETS = {DOWN, *sum(GATE_AND_UP, ())}


def with_expert_targets(targets: Sequence[str], model: Layer) -> tuple[str, ...]:
    """Let the names of an MLP's layers select the experts' too, as they do in PEFT."""
    if not grouped_linears(model):
        return tuple(targets)
    added = ["experts.down_proj"] * (DOWN in targets)
    for gate, up in GATE_AND_UP:
        if (gate in targets) != (up in targets):
            raise InputError(f"{gate} and {up} are one layer in the experts; name both or neither")
        added += ["experts.gate_up_proj"] * (gate in targets)
    absent = EXPERT_TARGETS - {*last_names(linear_layers(model))}
    return (*(x for x in targets if x not in absent), *added)


def with_expert_rank(settings: LoraConfig, model: Layer, config: ModelConfig) -> LoraConfig:
    """Divide the rank among the experts that a token is routed to, and keep the scale.

    At the whole rank, the optimizer's state would rival the experts' own weights in NF4. A pattern
    that the settings have comes first, and so holds for the experts that it matches.
    """
    adapted = adapted_layers(model, settings) & grouped_linears(model).keys()
    divisible = {x for x in adapted if first_ending(settings.rank_pattern, x) is None}
    if not (divisible and config.moe):
        return settings
    divided = replace(settings, rank=max(settings.rank // config.moe.top_k, 1), alpha=1)
    alpha = settings.scale_of("") / divided.scale_of("")
    # Experts that have a rank of their own keep the alpha that PEFT would give them.
    alphas = dict(settings.alpha_pattern)
    for pattern in settings.rank_pattern:
        unmatched = (x for x in adapted if first_ending(alphas, x) is None)
        if any(first_ending([pattern], x) is not None for x in unmatched):
            alphas[pattern] = settings.alpha
    if any(first_ending(alphas, x) is None for x in divisible):
        alphas[EXPERTS_PATTERN] = alpha
    ranks = {**settings.rank_pattern, EXPERTS_PATTERN: divided.rank}
    return replace(settings, rank_pattern=ranks, alpha_pattern=alphas)


def describe_experts(model: LanguageModel, lora: LoraConfig | None) -> str:
    """Return a line that says which parts of the mixtures are trained, and how."""
    moe = model.config.moe
    assert moe is not None

    def state(layers: Iterable[str]) -> str:
        if not (own := [x for x in layers if x in adapted or f"{x}.weight" in whole]):
            return "frozen"
        ranks = sorted({lora.rank_of(x) for x in own if lora and x in adapted})
        return f"adapted at rank {' and '.join(map(str, ranks))}" if ranks else "trained"

    adapted = adapted_layers(model, lora) if lora else set()
    whole = set(saved_weights(model, lora) if lora else model.slots())
    routers = [path + part for path, x in linears(model) if x.is_router for part in x.parts]
    parts = f"experts {state(grouped_linears(model))}, routers {state(routers)}"
    balancing = f"router_aux_loss_coef {model.config.router_aux_loss_coef:g}"
    return f"{moe.top_k} of {moe.num_experts} experts for each token; {parts}; {balancing}"
