"""The gated delta rule and Mamba 2 on any GPU.

A thread block keeps some values' share of one head's state in registers, and goes through one row's tokens: one at a
time, or for a prompt a chunk at a time, which makes the work matrix products (Yang et al., "Gated Delta Networks").
"""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs import recurrent
from narrowcast.kernels.portable import short_conv
from narrowcast.kernels.portable.heads import rounded
from narrowcast.kernels.portable.overlap import let_next_kernel_start, prefetch, wait_for_previous_kernel
from narrowcast.kernels.portable.short_conv import tokens_of
from narrowcast.targets import Target

_L2_EPS = tl.constexpr(recurrent.L2_EPS)

choose_tile = short_conv.choose_tile


def plan(call: recurrent.RecurrenceCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    variant, decay = call.variant, call.decay
    tensors = (call.x, call.dt, call.beta, call.skip, decay.a_log, decay.bias, call.states, call.out, *call.slots[:4])
    strides = (call.dt.stride(0), 0 if call.beta is None else call.beta.stride(0))
    sizes = (variant.heads, variant.key_heads, variant.key_size, variant.value_size)
    tiling = (max(16, triton.next_power_of_2(variant.key_size)), tile.n, tile.m.bit_length() - 1)
    args = (*tensors, *strides, float(decay.least), float(decay.most), *variant.starts, *sizes, *tiling)
    options = {"OVERLAPS": target.overlaps_launches, "num_warps": tile.warps, "num_stages": tile.stages}
    blocks = len(call.slots.ends) * variant.heads * ceil_div(variant.value_size, tile.n)
    return [Launch(recurrence, blocks, args, options | overlap_options(target))]


@triton.jit
def recurrence(
    x: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    skip: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    counts: tl.tensor,
    old_slots: tl.tensor,
    new_slots: tl.tensor,
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    Q_START: tl.constexpr,
    K_START: tl.constexpr,
    V_START: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    VALUES: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    IS_DELTA: tl.constexpr = beta is not None
    CHUNK: tl.constexpr = 1 << LOG_CHUNK
    TILES: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    STATE: tl.constexpr = KEY_SIZE * VALUE_SIZE
    dtype: tl.constexpr = out.dtype.element_ty
    tile, head, row = tl.program_id(0) % TILES, tl.program_id(0) // TILES % HEADS, tl.program_id(0) // (TILES * HEADS)
    begin, span, count = tokens_of(row, ends, counts)
    old, new = tl.load(old_slots + row), tl.load(new_slots + row)
    prefetch(states + (old * HEADS + head) * STATE + tile * (STATE // TILES), (old != 0) * (STATE // TILES), OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)

    key, value = tl.arange(0, PADDED_KEY), tile * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < KEY_SIZE, value < VALUE_SIZE
    if IS_DELTA:
        in_state = head * STATE + key[:, None] * VALUE_SIZE + value[None, :]
    else:
        in_state = head * STATE + key[:, None] + value[None, :] * KEY_SIZE
    is_state = is_key[:, None] & is_value[None, :]
    state = tl.load(states + old * (HEADS * STATE) + in_state, is_state & (old != 0), 0.0)
    rate, bias = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    in_keys, in_values = head // (HEADS // KEY_HEADS) * KEY_SIZE + key, head * VALUE_SIZE + value

    for start in range(0, span, CHUNK):
        # A single token's vectors have one dimension, and a chunk's have a row for each token.
        at = start if CHUNK == 1 else start + tl.arange(0, CHUNK)[:, None]
        token, is_real = begin + at, at < count
        q = tl.load(x + token * CHANNELS + Q_START + in_keys, is_real & is_key, 0.0)
        k = tl.load(x + token * CHANNELS + K_START + in_keys, is_real & is_key, 0.0)
        v = tl.load(x + token * CHANNELS + V_START + in_values, is_real & is_value, 0.0).to(tl.float32)
        step = tl.load(dt + token * dt_stride + head, is_real, 0.0).to(tl.float32) + bias
        if IS_DELTA:
            step = _softplus(step)
            gain = rounded(tl.sigmoid(tl.load(beta + token * beta_stride + head, is_real, 0.0).to(tl.float32)), dtype)
        else:
            step = rounded(_softplus(rounded(step, dtype)), dtype)
            limited = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
            step = tl.where((count > 1) | (old == 0), limited, step)
            gain = step
        log_decay = tl.where(is_real, rate * step, 0.0)
        if CHUNK == 1:
            state, y = _token(state, q, k, v, log_decay, gain, IS_DELTA)
        else:
            state, y = _chunk(state, q, k, v, log_decay, gain, IS_DELTA, LOG_CHUNK)
        if IS_DELTA:
            y *= KEY_SIZE**-0.5
        else:
            y += tl.load(skip + head).to(tl.float32) * v
        tl.store(out + token * (HEADS * VALUE_SIZE) + in_values, y, (at < span) & is_value)
    tl.store(states + new * (HEADS * STATE) + in_state, state, is_state & (count > 0))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def _token(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    gain: tl.tensor,
    IS_DELTA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    q, k = q.to(tl.float32), k.to(tl.float32)
    state *= tl.exp(log_decay)
    if IS_DELTA:
        q *= tl.rsqrt(tl.sum(q * q) + _L2_EPS)
        k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)
        v -= tl.sum(k[:, None] * state, 0)
    state += k[:, None] * (gain * v)[None, :]
    return state, tl.sum(q[:, None] * state, 0)


@triton.jit
def _product(narrow: tl.tensor, wide: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    """In bf16, which takes half the registers of TF32. fp16 lacks a state's range."""
    dtype: tl.constexpr = tl.bfloat16 if narrow.dtype == tl.bfloat16 else tl.float32
    return tl.dot(narrow.to(dtype), wide.to(dtype), sums)


@triton.jit
def _chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    gain: tl.tensor,
    IS_DELTA: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """q and k enter the products as they are, which is exact, and their norms scale the results."""
    later, earlier = tl.arange(0, 1 << LOG_CHUNK)[:, None], tl.arange(0, 1 << LOG_CHUNK)[None, :]
    # Triton 3.6 cannot compile a cumsum of one column.
    so_far, in_all = tl.sum(tl.where(later >= earlier, tl.trans(log_decay), 0.0), 1, keep_dims=True), tl.sum(log_decay)
    decays = tl.exp(tl.where(later >= earlier, so_far - tl.trans(so_far), -float("inf")))
    wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
    updates = gain * v
    if IS_DELTA:
        k_factor = tl.rsqrt(tl.sum(wide_k * wide_k, 1, keep_dims=True) + _L2_EPS)
        gain *= k_factor * k_factor
        # Each update takes off what the state and the chunk's earlier updates already give for its key.
        updates = updates * k_factor - gain * tl.exp(so_far) * _product(k, state)
        overlaps = gain * decays * tl.dot(k, tl.trans(k))
        # The inverse of 1 + their lower triangle, for blocks on the diagonal that double in size.
        inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlaps, 0.0))
        for level in range(1, LOG_CHUNK):
            corners = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corners), inverse)
        updates = tl.dot(inverse, updates)
    y = tl.dot(decays * tl.dot(q, tl.trans(k)), updates, tl.exp(so_far) * _product(q, state))
    if IS_DELTA:
        y *= tl.rsqrt(tl.sum(wide_q * wide_q, 1, keep_dims=True) + _L2_EPS)
    return _product(tl.trans(k), updates * tl.exp(in_all - so_far), state * tl.exp(in_all)), y
