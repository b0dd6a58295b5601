"""The model that a run trains: its initial weights, and the files that it is saved as."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from engine.backends.protocol import Backend
from engine.data.chat.template_edits import default_system
from engine.data.labels import Labels
from engine.errors import InputError
from engine.formats import peft, weights
from engine.formats.lineage import Lineage
from engine.formats.model_card import Base
from engine.formats.sentence_transformers import PROJECTIONS, SentenceConfig
from engine.formats.tokenizer import TokenizerFolder
from engine.formats.weights import Weights, joined, reoriented, selected
from engine.graph.dtypes import DType
from engine.models.config import HEAD, NO_DROPOUT, ModelConfig
from engine.models.families import family_of, hf_config_of
from engine.models.fingerprint import fingerprint
from engine.models.frozen import FrozenModel, Quantization
from engine.models.language_model import LanguageModel
from engine.models.loading import in_nf4, load_model, meta_model, weights_in_nf4
from engine.models.patched_weights import PatchedWeights, Rows, frozen_embeddings, resized_config
from engine.models.pretrained import PretrainedModel
from engine.models.saving import model_writer, write_labelled_base
from engine.models.weight_formats.choosing import choose_formats
from engine.nn import adapters
from engine.nn.layer import ParamSlice
from engine.nn.linear import in_head
from engine.nn.lora import TOKEN_ROWS, LoraConfig


@dataclass(frozen=True)
class ModelSetup:
    """The base model, adapter and tokenizer to train, with any new tokens and any new head."""

    start: PretrainedModel  # with the adapter that is continued, if any
    requested_lora: LoraConfig | None  # None: every weight is trained
    tokenizer: TokenizerFolder
    new_tokens: Mapping[int, Sequence[int]]  # each with the ids of its former pieces
    quantize: Quantization
    labels: Labels | None = None  # for a head that predicts them
    known_to_head: Collection[int] = ()  # new tokens whose rows of lm_head were trained, and stay
    sentence: SentenceConfig | None = None  # for a model that embeds
    dropout: bool = False  # whether the base model's own is applied
    router_aux_loss_coef: float = 0.0

    @cached_property
    def vocab_size(self) -> int:
        return max(self.start.config.vocab_size, max(self.new_tokens, default=0) + 1)

    @cached_property
    def lora(self) -> LoraConfig | None:
        """The adapter's config, which also trains a new head's pooler, and new tokens' rows."""
        if (lora := self.requested_lora) is None:
            return None
        config = replace(self.start.config, labels=self.labels, sentence=self.sentence)
        if config.encoder and self.labels and not self.start.config.labels:
            pooler = config.hf_name("pooler_dense").removesuffix(".dense")
            lora = lora if in_head(pooler) else replace(lora, saved=(*lora.saved, pooler))
        if not self.new_tokens:
            return lora
        saved = adapters.saved_weights(meta_model(config), lora)
        ids = tuple(sorted({*self.new_tokens, *range(config.vocab_size, self.vocab_size)}))
        tables = [x for x in (config.embeddings, HEAD) if x not in saved]
        tables = tables if config.has_own_head else [x for x in tables if x != HEAD]
        token_rows = {x.removesuffix(".weight"): ids for x in tables}
        return replace(lora, token_rows=token_rows)

    @cached_property
    def config(self) -> ModelConfig:
        config = replace(self.start.base_config, labels=self.labels, sentence=self.sentence)
        dropout = config.dropout if self.dropout else NO_DROPOUT
        config = replace(config, vocab_size=self.vocab_size, dropout=dropout)
        config = replace(config, router_aux_loss_coef=self.router_aux_loss_coef)
        if self.lora is None:
            return replace(config, saved_in_mxfp4=False)
        config = resized_config(config, self.lora, self.vocab_size)
        saved = adapters.saved_weights(model := meta_model(config), self.lora)
        if config.saved_in_nf4 and (lost := weights_in_nf4(model) & set(saved)):
            raise InputError(f"{min(lost)} is saved in NF4, so it cannot be trained whole")
        return in_nf4(config) if self.quantize == "nf4" else config

    def require_room_for_tokens(self) -> None:
        if (table := self.start.config.per_layer_embeddings) and table.vocab_size < self.vocab_size:
            advice = "use tokens that the tokenizer has and the model does not use, as <unused0>"
            raise InputError(f"this model's per-layer embeddings have no row to spare; {advice}")

    def attach(self, model: LanguageModel) -> dict[str, ParamSlice]:
        return adapters.attach(model, self.lora) if self.lora else adapters.train_all(model)

    def choose_formats(self, model: LanguageModel, backend: Backend) -> None:
        """Give the frozen weights of a model that `attach` has changed their formats."""
        choose_formats(model, backend, self._stored_dtypes(), int8=self.quantize == "int8")

    def load_start(self, backend: Backend, dtype: DType) -> LanguageModel:
        """Load the model as it is before step 1, for inference."""
        weights, stored = self.base_weights(), self._stored_dtypes()
        return load_model(self.config, weights, self.start.adapter, backend, dtype, stored)

    def same_weights(self, other: FrozenModel) -> set[str]:
        """Return the names of the weights that another model would load just as this one does."""
        source = other.source
        has_same_base = isinstance(source, PretrainedModel) and source.base == self.start.base
        if self.lora is None or not has_same_base or other.quantize != self.quantize:
            return set()
        return self._stored_dtypes().keys() & source.stored_dtypes().keys()

    def _stored_dtypes(self) -> dict[str, DType]:
        changed = (self.config.embeddings, HEAD) if self.new_tokens else ()
        return {name: x for name, x in self.start.stored_dtypes().items() if name not in changed}

    def base_weights(self) -> Weights:
        """Return the base's weights. A new token's row is the mean of its former pieces' rows."""
        base = PatchedWeights(self.start.base_weights(), self.config, {}, {})
        rows = {}
        for table in base.origins:
            kept = self.known_to_head if table == HEAD else ()
            if tokens := [token for token in self.new_tokens if token not in kept]:
                former = (self.new_tokens[token] for token in tokens)
                pieces = [[base.rows(table, x, x + 1)[0] for x in ids] for ids in former]
                means = [np.array(x, np.float32).mean(axis=0) for x in pieces]
                rows[table] = Rows(np.array(tokens), np.array(means))
        return PatchedWeights(base, self.config, rows, {})

    def initial_weights(
        self, model: LanguageModel, slots: Mapping[str, ParamSlice], base: Weights, seed: int
    ) -> Weights:
        """Return the initial values of the trainable weights, once the frozen ones are loaded."""
        if self.start.adapter:
            return reoriented(joined(base, self.start.adapter.tensors), slots)
        fresh = adapters.initial_factors(model, slots, seed)
        for table, ids in self.lora.token_rows.items() if self.lora else ():
            rows = [base.rows(f"{table}.weight", token, token + 1) for token in ids]
            fresh[table + TOKEN_ROWS] = np.concatenate(rows)
        return joined(reoriented(base, slots), weights.InMemory(fresh))

    def origin(self, stop_ids: Sequence[int], task: str) -> Base:
        """Describe the base for `save`. Call it as a run starts, since the base may change."""
        files, config, family = self.start.base, self.config, family_of(self.start.base)
        is_resized = config.vocab_size != self.start.base_config.vocab_size
        is_text_part = str(hf_config_of(files).get("model_type")).endswith("_text")
        return Base(
            files,
            fingerprint(files, self.start.base_config),
            self.tokenizer,
            self.quantize,
            config.transposed,
            config.vocab_size if is_resized else None,
            stop_ids,
            task,
            self.labels.as_config() if self.labels else {},
            default_system(self.tokenizer.template),
            config.is_multimodal,
            None if family.has_classifier else f"{family.prefix}PreTrainedModel",
            f"{family.prefix}TextConfig" if is_text_part else None,
            config.sentence,
            config.base_prefix,
            config.hidden_size,
            config.pad_token_id if config.encoder else self.tokenizer.pad_id,
        )

    def save(
        self,
        folder: Path,
        values: Weights,
        slots: Mapping[str, ParamSlice],
        base: Base,
        bases: Path | None = None,
    ) -> None:
        """Save the adapter or the model in float32, as 16 bits would round much training away.

        If an adapter changes its base's labels, it names a base with those, written in `bases`.
        """
        values, config, settings = reoriented(values, slots), self.config, self.lora
        if settings is None:
            if buffers := sorted(meta_model(config).buffers()):
                start = self.start.base_weights()
                kept = {name: start.read(name).astype(np.float32) for name in buffers}
                values = joined(values, weights.InMemory(kept))
            like = base.files, self.tokenizer, Lineage.merged([self.start.lineage])
            with model_writer(folder, values.infos, config, *like) as write:
                for name in values.infos:
                    write(name, weights.finite(name, values.chunks(name)))
            return
        if earlier := self.start.adapter:
            values = joined(values, selected(earlier.tensors, frozen_embeddings(earlier, config)))
        model = meta_model(config)
        if projections := [name for name in model.slots() if name.startswith(PROJECTIONS)]:
            values = joined(selected(self.start.base_weights(), projections), values)
        saved = adapters.saved_modules(model, settings)
        outermost = tuple(x for x in saved if not x.startswith(tuple(f"{y}." for y in saved)))
        # By a short name, PEFT would find them in other towers too, in BERT's pooler or in experts.
        if config.is_multimodal or config.encoder or config.sentence or config.moe:
            targets = tuple(sorted(adapters.adapted_layers(model, settings)))
            settings = replace(settings, targets=targets, saved=outermost)
        elif outermost != saved:  # PEFT cannot wrap both a module and a part of it
            settings = replace(settings, saved=outermost)
        labelled_base = None
        if bases and config.labels and config.labels != self.start.base_config.labels:
            labelled_base = write_labelled_base(bases, base, config)
        peft.write_adapter(folder, settings, values, base, labelled_base)
