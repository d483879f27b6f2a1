"""Drafters that read a model's hidden states: a checkpoint's own head for multi-token prediction, and DFlash."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel, cache_utils

from narrowcast.checkpoints.dialects import load_tensors
from narrowcast.engine.heads import Reader
from narrowcast.engine.model import Batch, Output
from narrowcast.engine.sequence import Sequence
from narrowcast.errors import ArgumentError
from narrowcast.integrations.transformers.generation import OrdinaryPath
from narrowcast.integrations.transformers.generation.attention import CACHE_ARGUMENT, CausalLM
from narrowcast.integrations.transformers.generation.plan import BEFORE_THE_HEAD, Plan, make_plan
from narrowcast.tensor import QTensor
from narrowcast.weights.quantize_model import quantize_model

# A head's tensors in a checkpoint, with {} for the model's number of layers: the prefix of its one decoder layer, the
# norms of the embedding and of the hidden state, the projection of both, and the last norm.
_LAYOUTS = (
    ("mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),  # Qwen
    tuple(
        f"model.layers.{{}}.{name}" for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm")
    ),  # DeepSeek, GLM
)
_SHARED = ("embed_tokens.", "shared_head.head.")  # copies of the model's own


def plan_of_head(model: CausalLM) -> Plan:
    """The head is a model of the same kind with one layer, whose embeddings are made of a token and a hidden state."""
    config = model.config.get_text_config()
    carried = vars(model).get("carried_tensors")
    tensors = carried.tensors if carried else load_tensors(model.name_or_path) if model.name_or_path else {}
    for layout in _LAYOUTS:
        prefix, *names = (each.format(config.num_hidden_layers) for each in layout)
        if all(f"{name}.weight" in tensors for name in names):
            break
    else:
        if getattr(config, "num_mtp_layers", None) and model.name_or_path:
            raise OrdinaryPath("its checkpoint has no head for multi-token prediction in Qwen's or DeepSeek's layout")
        raise ArgumentError(f"{type(model).__name__} cannot draft for itself: its checkpoint has no such head")
    *joining, norm = (_dense(tensors[f"{name}.weight"], model) for name in names)
    not_its_own = (*names, *(prefix + name for name in _SHARED))
    layer = {
        name: each for name, each in tensors.items() if name.startswith(prefix) and not name.startswith(not_its_own)
    }
    weights = {f"model.layers.0.{name.removeprefix(prefix)}": _dense(each, model) for name, each in layer.items()}
    head = _one_layer(model, weights | {"model.norm.weight": norm})
    join = _Join(model.get_input_embeddings(), head.model.norm, *(each.to(model.device) for each in joining))
    plan = make_plan(head, None, taps=(BEFORE_THE_HEAD,))
    inner = plan.model.forward

    def forward(batch: Batch) -> Output:
        return inner(batch._replace(vectors=join(batch.tokens, batch.vectors)))

    return plan._replace(model=dataclasses.replace(plan.model, forward=forward))


def _dense(tensor: Tensor, model: CausalLM) -> Tensor:
    if isinstance(tensor, QTensor):
        return tensor.dequantize(model.dtype)
    return tensor.to(model.dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor


def _one_layer(model: CausalLM, weights: dict[str, Tensor]) -> Any:
    """In the model's own format. Its rounding can only change which drafts are accepted."""
    config = copy.deepcopy(model.config.get_text_config())
    vars(config).pop("quantization_config", None)
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(config, name, None):
            setattr(config, name, ["full_attention" if name == "layer_types" else kinds[-1]])
    config.update({"num_hidden_layers": 1, "vocab_size": 1, "pad_token_id": None, "tie_word_embeddings": True})
    config.update({"first_k_dense_replace": 0, "bos_token_id": None, "eos_token_id": None})
    weights["model.embed_tokens.weight"] = torch.zeros(1, config.hidden_size, dtype=model.dtype)
    kind: Any = AutoModelForCausalLM._model_mapping[type(config)]
    head, report = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=model.dtype, output_loading_info=True, use_kernels=False
    )
    if lacking := report["missing_keys"]:
        raise ArgumentError(f"the head for multi-token prediction lacks {min(lacking).removeprefix('model.layers.0.')}")
    if format := next(
        (each.format for each in model.get_decoder().layers.parameters() if isinstance(each, QTensor)), None
    ):
        quantize_model(head, format, progress=lambda *_: None)
    head.to(model.device).set_output_embeddings(model.get_output_embeddings())
    return head


class _Join(nn.Module):
    def __init__(
        self, embedding: nn.Module, like: nn.Module, token_norm: Tensor, state_norm: Tensor, weight: Tensor
    ) -> None:
        super().__init__()
        self.embedding, self.weight = embedding, weight
        self.token_norm, self.state_norm = copy.deepcopy(like), copy.deepcopy(like)
        self.token_norm.load_state_dict({"weight": token_norm})
        self.state_norm.load_state_dict({"weight": state_norm})

    def forward(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        return F.linear(torch.cat([self.token_norm(self.embedding(tokens)), self.state_norm(hidden)], -1), self.weight)


def dflash_taps(model: CausalLM, drafter: PreTrainedModel) -> tuple[int, ...]:
    """The layers whose outputs it reads."""
    own = model.config.get_text_config()
    theirs: Any = getattr(drafter, "config", None)
    if not all(hasattr(theirs, name) for name in ("target_layer_ids", "block_size", "mask_token_id")):
        raise ArgumentError(
            f"speculation_type='dflash' needs a DFlash model as the assistant, not {type(drafter).__name__}"
        )
    for is_wrong, cause in (
        (theirs.hidden_size != own.hidden_size, f"takes hidden states of {theirs.hidden_size}, not {own.hidden_size}"),
        (max(theirs.target_layer_ids) >= own.num_hidden_layers, f"reads layer {max(theirs.target_layer_ids)}"),
        (theirs.mask_token_id >= own.vocab_size, f"needs token {theirs.mask_token_id}"),
    ):
        if is_wrong:
            raise ArgumentError(f"this DFlash model was not made for this {type(model).__name__}: it {cause}")
    return tuple(theirs.target_layer_ids)


class DFlash(Reader):
    """It fills in a whole block of masked tokens in one pass of its own forward, a sequence at a time."""

    cost = 0.0  # the same for any length

    def __init__(self, model: Any, drafter: PreTrainedModel) -> None:
        super().__init__(drafter.config.block_size - 1)
        self.name: Hashable = id(drafter)
        self._embedding, self._head, self._drafter = (
            model.get_input_embeddings(),
            model.get_output_embeddings(),
            drafter,
        )
        self._caches: dict[Sequence, cache_utils.DFlashCache] = {}

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {each: self._head(self._block(each)[1 : 1 + length]).argmax(-1) for each, length in lengths.items()}
        return {each: draft.tolist() for each, draft in drafts.items()}

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._caches.pop(sequence, None)

    def _block(self, sequence: Sequence) -> Tensor:
        config, rows, end = self._drafter.config, self.rows[sequence], len(sequence.tokens) - 1
        if sequence not in self._caches:
            self._caches[sequence] = cache_utils.DFlashCache(config=config)
            self._caches[sequence].activate_past_recording()
        cache, context = self._caches[sequence], rows.read(rows.start, end)[None]
        cache.set_previous_accepted_tokens(context.shape[1])
        ids = torch.tensor(
            [[sequence.tokens[-1]] + [config.mask_token_id] * (config.block_size - 1)], device=context.device
        )
        # It was trained on embeddings without the norm that some models give them.
        masked = (
            F.embedding(ids, self._embedding.weight) if hasattr(self._embedding, "embed_norm") else self._embedding(ids)
        )
        positions = torch.arange(rows.start, end + config.block_size)[None] + sequence.position_shift
        inputs = {"noise_embeds": masked, "context_hidden_states": context, "position_ids": positions}
        inputs = {name: each.to(self._drafter.device) for name, each in inputs.items()}
        hidden: Tensor = self._drafter(**inputs, **{CACHE_ARGUMENT: cache}).last_hidden_state[0]
        cache.crop(-config.block_size)
        rows.drop_before(end)
        return hidden.to(context)
