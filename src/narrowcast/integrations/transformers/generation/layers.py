"""The decoder layers of the best-known families, with the small steps between matmuls fused.

A layer is replaced only if it is made of exactly the classes whose forward is restated here. Projections that are
anything else, such as a LoRA adapter, are called as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, float32, nn

from narrowcast.integrations.transformers.generation.attention import current_pass
from narrowcast.integrations.transformers.generation.shadow import own_class, shallow_copy
from narrowcast.integrations.transformers.generation.trial import Attended
from narrowcast.models.experts import QuantizedExperts, is_silu
from narrowcast.models.fusing import FusedParent
from narrowcast.ops.plain_linear import plain_linear
from narrowcast.ops.step import Norm, Rotary, Routing, add_rms_norm, combine, gated, route

_NORM_STYLES = (
    dict.fromkeys(("Llama", "Mistral", "Ministral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"), "llama")
    | dict.fromkeys(("Gemma", "Gemma2", "Gemma3"), "gemma")
    | {"GptOss": "gpt_oss"}
)

# The experts' rows with the routing that will combine them, or a finished output with None.
FeedForward = Callable[[Tensor], tuple[Tensor, Routing | None]]


def fuse_decoder_layers(shadow: nn.Module, calls: list[Attended]) -> bool:
    """Changes the shadow in place. Returns whether it had layers that we know."""
    by_module = {call.module: call for call in calls}
    base: Any
    for base in shadow.modules():
        family = type(base).__name__.removesuffix("Model").removesuffix("Text")
        if family in _NORM_STYLES and hasattr(base, "layers") and _is_known(base, family, by_module):
            _replace_layers(base, family, by_module)
            return True
    return False


def _is(module: Any, name: str) -> bool:
    """Whether it is transformers' class of that name, with its own forward."""
    if not isinstance(module, nn.Module) or type(module).__name__ != name:
        return False
    forward = own_class(module).forward
    return bool(forward.__module__.startswith("transformers.")) and not module._forward_pre_hooks


def _is_known(base: Any, family: str, calls: dict[Any, Attended]) -> bool:
    layers = list(base.layers)
    if not all(_is(each, f"{family}DecoderLayer") and _is(each.self_attn, f"{family}Attention") for each in layers):
        return False
    parents = [base, *layers, *(layer.self_attn for layer in layers)]
    norms = [child for parent in parents for name, child in parent.named_children() if name.endswith("norm")]
    return all(layer.self_attn in calls for layer in layers) and all(_is(each, f"{family}RMSNorm") for each in norms)


def _replace_layers(base: Any, family: str, calls: dict[Any, Attended]) -> None:
    following = _norm(base, "norm", family)
    base.norm = shallow_copy(base.norm)
    base.norm.forward = functools.partial(_normed, following)
    for layer in reversed(base.layers):
        fused = layer.forward = FusedLayer(layer, family, calls[layer.self_attn], following)
        following = fused.attention_norm


def _norm(parent: Any, name: str, family: str) -> Any:
    if (module := getattr(parent, name, None)) is None:
        return None
    style: Any = _NORM_STYLES[family]
    return Norm(module.weight, module.eps if style == "gemma" else module.variance_epsilon, style)


def _normed(norm: Norm, hidden: Tensor) -> Tensor:
    ready: tuple[Tensor, Norm, Tensor] | None = current_pass.get().normed
    if ready is not None and ready[0] is hidden and ready[1] is norm:
        return ready[2]
    return add_rms_norm(hidden, None, norm)[0]


class FusedLayer:
    """A decoder layer's forward. Its last kernel also applies the norm that follows the layer."""

    def __init__(self, layer: Any, family: str, call: Attended, following: Norm) -> None:
        attention = layer.self_attn
        self.index, self.head_size, self.following = call.layer, attention.head_dim, following
        self.options = call.options | {name: _norm(attention, name, family) for name in ("q_norm", "k_norm")}
        self.projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        self.joined = attention.multiply if _is_joined(attention, self.projections) else None
        self.kv_heads, self.o_proj = call.keys.shape[1], attention.o_proj
        self.feed_forward = _feed_forward(layer.mlp, family)
        self.attention_norm = _norm(layer, "input_layernorm", family)
        self.after_attention, self.mlp_norm = None, _norm(layer, "post_attention_layernorm", family)
        self.after_mlp = _norm(layer, "post_feedforward_layernorm", family)
        if self.after_mlp is not None:  # Gemma 2 and 3 have a norm on each side of each block
            self.after_attention, self.mlp_norm = self.mlp_norm, _norm(layer, "pre_feedforward_layernorm", family)

    def __call__(self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        this_pass, half = current_pass.get(), self.head_size // 2
        q, k, v = self._project(_normed(self.attention_norm, hidden))
        cos, sin = position_embeddings
        rotary = Rotary(cos[..., :half], sin[..., :half])
        y = this_pass.batch.layers[self.index].attend(q, k, v, rotary=rotary, **self.options)
        x, hidden = add_rms_norm(self.o_proj(y.flatten(2)), hidden, self.mlp_norm, first=self.after_attention)
        y, routing = self.feed_forward(x)
        x, hidden = add_rms_norm(y, hidden, self.following, first=self.after_mlp, routing=routing)
        this_pass.normed = (hidden, self.following, x)
        return hidden

    def _project(self, x: Tensor) -> Any:
        by_head = (*x.shape[:2], -1, self.head_size)
        if self.joined is None:
            return [projection(x).view(by_head).transpose(1, 2) for projection in self.projections]
        heads = self.joined(x).view(by_head).transpose(1, 2)
        return heads.split_with_sizes((heads.shape[1] - 2 * self.kv_heads, self.kv_heads, self.kv_heads), 1)


def _is_joined(parent: Any, projections: tuple[Any, ...]) -> bool:
    is_whole = isinstance(parent, FusedParent) and tuple(parent.members) == projections and parent.is_joined()
    return is_whole and not any(each._forward_pre_hooks for each in projections)


def _feed_forward(mlp: Any, family: str) -> FeedForward:
    if family == "GptOss":
        if _is(mlp, "GptOssMLP") and _has_plain_routing(mlp.router, mlp.experts, family):
            return functools.partial(_experts, mlp.router, mlp.experts, {})
        return lambda x: (mlp(x)[0], None)
    if _is(mlp, f"{family}SparseMoeBlock") and _has_plain_routing(mlp.gate, mlp.experts, family):
        options = {"weights_dtype": float32} if family == "Mixtral" else {"normalize": mlp.gate.norm_topk_prob}
        routed = functools.partial(_experts, mlp.gate, mlp.experts, options)
        return functools.partial(_with_shared_expert, mlp, routed) if family == "Qwen2Moe" else routed
    if _is(mlp, f"{family}MLP") and _is_joined(mlp, (mlp.gate_proj, mlp.up_proj)):
        multiply, down = mlp.multiply, mlp.down_proj
        if is_silu(mlp.act_fn):
            return lambda x: (down(multiply(x, "silu_mul")), None)
        if _is(mlp.act_fn, "GELUTanh"):
            return lambda x: (down(gated(multiply(x), "gelu_tanh")), None)
    return lambda x: (mlp(x), None)


def _has_plain_routing(router: Any, experts: Any, family: str) -> bool:
    if not (_is(router, f"{family}TopKRouter") and _is(experts, f"{family}Experts")):
        return False
    is_known = isinstance(experts, QuantizedExperts) and (family == "GptOss" or experts.gate_is_silu)
    return is_known and type(router.weight) is nn.Parameter


def _experts(router: Any, experts: Any, options: dict[str, Any], x: Tensor) -> tuple[Tensor, Routing]:
    x = x.flatten(0, 1)
    routing = route(x, plain_linear(x, router.weight, router._parameters.get("bias")), router.top_k, **options)
    groups = (routing.experts, routing.offsets)
    if experts.gate_is_silu:
        rows = experts._project("gate_up_proj", routing.rows, *groups, "silu_mul")
    else:
        rows = gated(experts._project("gate_up_proj", routing.rows, *groups), "clamped", experts.alpha, experts.limit)
    return experts._project("down_proj", rows, *groups), routing


def _with_shared_expert(mlp: Any, routed: Any, x: Tensor) -> tuple[Tensor, None]:
    return combine(*routed(x)).view_as(x) + mlp.shared_expert_gate(x).sigmoid() * mlp.shared_expert(x), None
