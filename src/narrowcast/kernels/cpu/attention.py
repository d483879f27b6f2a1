"""A few tokens' attention over a plain or packed cache, after the norms, the rotation and the cache write.

A task is one KV head of one row. Its members are the query heads that share it, for each of the row's tokens. It widens
a block of positions, as many as a vector has lanes, to float32, and keeps a running softmax for each member.
"""

import collections
import math
from array import array
from typing import Any, get_args

import torch
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.kernels.contract.step_operands import RotaryPairs
from narrowcast.kernels.cpu.blocks import MOST_ROWS, Block
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I32, I64, Value
from narrowcast.kernels.cpu.codegen.vectors import store_up_to, sum_of, unzip
from narrowcast.kernels.cpu.finish import exp
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.norm import address, as_float, float_bits, norm_operands, norm_row, type_code
from narrowcast.kernels.cpu.operands import (
    Coding,
    matrix_operands,
    read_words,
    scratch_of,
    share,
)
from narrowcast.kernels.cpu.plain import read_row, rounded, size_of, write_row
from narrowcast.kernels.reference.write_cache import positioned, write_cache

_PAIRS = get_args(RotaryPairs)
_LOWEST = -3e38  # the running maximum before any score; minus infinity would make NaNs
# These are read through a table in the operands: a type, then steps in bytes along batch, head and position.
# A packed cache comes as the address of its Operands as a matrix, and its steps count that matrix's rows.
_STRIDED = ("q", "qv", "k", "v", "keys", "values", "cos", "sin")
_ADDRESSES = (*_STRIDED, "q_norm", "k_norm", "v_norm", "sinks", "lengths", "starts", "table", "ends", "out")
_SETTINGS = (
    *("workspace", "threads", "shared_bytes", "scratch_bytes", "row_bytes"),
    *("batch", "kv_heads", "group", "capacity", "key_size", "value_size", "half", "window", "scale", "softcap"),
    *("tokens", "page_size", "q_norm_settings", "k_norm_settings", "v_norm_settings", "sinks_type", "pairs"),
    *(f"{name}_{part}" for name in _STRIDED for part in ("type", "batch", "head", "position")),
)
_Operands = collections.namedtuple("_Operands", _ADDRESSES + _SETTINGS)  # type: ignore[misc]


class _Task:
    """Writes the code of one task. Its scratch memory is in rows of `row_bytes`."""

    def __init__(self, f: Function, given: Any, scratch: Value, index: Value) -> None:
        self.f, self.given, self.vector = f, given, F32[f.isa.lanes]
        self.row, self.head = index // given.kv_heads, index % given.kv_heads
        self.first_token = self.entry(given.ends, self.row - 1, 0, self.row > 0)
        self.tokens = self.entry(given.ends, self.row, given.tokens) - self.first_token
        self.length = self.entry(given.lengths, self.row, 0).min(given.capacity)
        self.members, member_bytes = self.tokens * given.group, given.row_bytes * given.group * given.tokens
        self.block = Block(scratch, given.row_bytes)  # a row for each position
        self.queries = self.block.row(MOST_ROWS)  # and these have one for each member
        self.value_queries = self.queries + member_bytes
        self.sums = self.value_queries + member_bytes
        self.softmax = self.sums + member_bytes  # the maximum, the weights' sums, a block's scores or weights

    def entry(self, table: Value, index: Value, otherwise: Value | int, exists: Value | None = None) -> Value:
        """Of an int32 tensor, which the call may lack."""
        found = self.f.variable(index.like(otherwise))
        with self.f.when(table.differs(0) if exists is None else table.differs(0) & exists):
            found.value = (table + index * 4).load(I32).extend_sign(I64)
        return found.value

    def of(self, rows: Value, index: Value | int) -> Value:
        row_bytes: Value = self.given.row_bytes
        return rows + row_bytes * index

    def new(self, name: str, head: Value | int, token: Value) -> tuple[Value, Value]:
        return self.place(name, self.row, head, self.first_token + token)

    def cached(self, name: str, position: Value) -> tuple[Value, Value]:
        """A cache without pages counts as one page for each row."""
        given = self.given
        index = (self.row * given.capacity + position) // given.page_size
        return self.place(name, self.entry(given.table, index, self.row), self.head, position % given.page_size)

    def place(self, name: str, row: Value, head: Value | int, position: Value) -> tuple[Value, Value]:
        """A head's address and its type."""
        start, type, *steps = (
            getattr(self.given, name + part) for part in ("", "_type", "_batch", "_head", "_position")
        )
        return start + steps[0] * row + steps[1] * head + steps[2] * position, type

    def read(self, target: Value, place: tuple[Value, Value], size: Value) -> None:
        self.f.call(read_row(self.f.isa), target, *place, size, size)

    def read_normed(self, target: Value, name: str, head: Value, token: Value, size: Value) -> None:
        type, *norm = (getattr(self.given, name + part) for part in ("_type", "_norm", "_norm_settings"))
        self.read(target, self.new(name, head, token), size)
        self.f.call(norm_row(self.f.isa), target, self.block.row(1), size, type, *norm)

    def read_positioned(self, target: Value, name: str, head: Value, token: Value) -> None:
        """A query or a key, normed and rotated."""
        f, given, vector, half = self.f, self.given, self.vector, self.given.half * 4
        old, cos, sin, type = *(self.block.row(at) for at in (1, 2, 3)), getattr(given, f"{name}_type")
        self.read_normed(target, name, head, token, given.key_size)
        self.read(cos, self.new("cos", 0, token), given.half)
        self.read(sin, self.new("sin", 0, token), given.half)
        for at in f.range(0, half * 2, vector.nbytes):
            (old + at).store((target + at).load(vector))
        for at in f.range(0, half, vector.nbytes):
            halves = ((old + at).load(vector), (old + half + at).load(vector))
            neighbours = unzip((old + at * 2).load(vector), (old + at * 2 + vector.nbytes).load(vector))
            first, second = map(given.pairs.equals(_PAIRS.index("halves")).choose, halves, neighbours)
            c, s, wide = (cos + at).load(vector), (sin + at).load(vector), given.cos_type
            first, second = (
                rounded(rounded(first * c, wide) - rounded(second * s, wide), type),
                rounded(rounded(second * c, wide) + rounded(first * s, wide), type),
            )
            for zips in f.branches(given.pairs.equals(_PAIRS.index("neighbours"))):
                if zips:
                    lanes = [lane // 2 + lane % 2 * f.isa.lanes for lane in range(2 * f.isa.lanes)]
                    for start in (0, f.isa.lanes):
                        place, zipped = at * 2 + 4 * start, first.shuffle(lanes[start:][: f.isa.lanes], second)
                        store_up_to(target + place, zipped, half * 2 - place)
                else:
                    store_up_to(target + at, first, half - at)
                    store_up_to(target + half + at, second, half - at)

    def write_new_token(self, token: Value) -> None:
        f, given, position = self.f, self.given, self.length - self.tokens + token
        self.read_positioned(self.block.start, "k", self.head, token)
        f.call(write_row(f.isa), *self.cached("keys", position), self.block.start, given.key_size)
        self.read_normed(self.block.start, "v", self.head, token, given.value_size)
        f.call(write_row(f.isa), *self.cached("values", position), self.block.start, given.value_size)

    def begin(self, member: Value) -> None:
        """A sink is a score with no value."""
        f, given, head = self.f, self.given, self.head * self.given.group + member % self.given.group
        self.read_positioned(self.of(self.queries, member), "q", head, member // given.group)
        with f.when(given.qv.differs(0)):
            self.read(
                self.of(self.value_queries, member), self.new("qv", head, member // given.group), given.value_size
            )
        f.call(read_row(f.isa), self.of(self.sums, member), given.q, given.q_type, 0, given.value_size)
        state, has_sink = self.of(self.softmax, member), given.sinks.differs(0)
        sink = given.sinks + head * size_of(given.sinks_type)
        f.call(read_row(f.isa), state, sink, given.sinks_type, has_sink.choose(1, 0), 1)
        state.store(has_sink.choose(state.load(F32).max(_LOWEST), _LOWEST))
        first_lane = f.constant(F32, [1] + [0] * (f.isa.lanes - 1))
        (state + 64).store(has_sink.choose(first_lane, 0))

    def widen(self, name: str, first: Value, end: Value, size: Value, coding: Coding | None) -> None:
        """Positions past the end become zeros, unread."""
        matrix, (start, type) = getattr(self.given, name), self.cached(name, first)
        if coding is None:
            self.block.read(start, getattr(self.given, f"{name}_position"), type, end - first, size)
        else:
            self.block.widen(coding, matrix, start - matrix, end - first, size)

    def score(self, member: Value) -> None:
        """While the block holds keys."""
        (self.of(self.softmax, member) + 128).store(
            self.block.products(self.of(self.queries, member), self.given.key_size)
        )

    def weigh(self, member: Value, first: Value, end: Value) -> None:
        """From the block's scores to its weights. The factor for all that came before goes after the maximum."""
        f, given, vector, state = self.f, self.given, self.vector, self.of(self.softmax, member)
        scores = f.variable((state + 128).load(vector))
        with f.when(given.qv.differs(0)):
            scores.value += self.block.products(self.of(self.value_queries, member), given.value_size)
        scores.value *= as_float(given.scale)
        with f.when(given.softcap.differs(0)):
            cap, one = as_float(given.softcap), f.constant(vector, 1)
            scores.value = (one - one * 2 / (exp(scores.value * 2 / cap) + 1)) * cap  # tanh
        lanes, own = f.constant(I32, range(f.isa.lanes)), self.length - self.tokens + member // given.group - first
        is_used = (lanes < (own + 1).min(end - first).to(I32)) & (lanes > (own - given.window).max(-1).to(I32))
        masked, before = is_used.choose(scores.value, -math.inf), state.load(F32)
        largest = before.max(f.intrinsic("vector.reduce.fmax", F32, masked))
        weights, factor = exp(masked - largest), exp((before - largest).broadcast(f.isa.lanes))
        state.store(largest)
        (state + 64).store((state + 64).load(vector).fma(factor, weights))
        (state + 128).store(weights)
        (state + 192).store(factor)

    def add_values(self, member: Value) -> None:
        state = self.of(self.softmax, member)
        self.block.add_to(
            self.of(self.sums, member), (state + 192).load(self.vector), state + 128, self.given.value_size
        )

    def finish(self, member: Value) -> None:
        f, given, vector, sums = self.f, self.given, self.vector, self.of(self.sums, member)
        total = sum_of((self.of(self.softmax, member) + 64).load(vector))
        for at in f.range(0, given.value_size * 4, vector.nbytes):
            (sums + at).store((sums + at).load(vector) / total.equals(0).choose(1, total))
        token = given.ends.differs(0).choose(self.first_token, self.row * given.tokens) + member // given.group
        head = (token * given.kv_heads + self.head) * given.group + member % given.group
        target = given.out + head * given.value_size * size_of(given.q_type)
        f.call(write_row(f.isa), target, given.q_type, sums, given.value_size)


@routine
def attend(f: Function, key_coding: Coding | None, value_coding: Coding | None) -> None:
    """A plain cache has no coding. Only plain caches take the new tokens here."""
    begin, end, arguments = f.parameters(3)
    given = read_words(_Operands, arguments)
    for index in f.range(*share(begin, end, given.threads, given.batch * given.kv_heads)):
        task = _Task(f, given, scratch_of(given, begin), index)
        earlier, lanes = task.length - task.tokens, f.isa.lanes
        start = (earlier + 1 - given.window).max(0).max(task.entry(given.starts, task.row, 0))
        with f.when(given.k.differs(0)):
            for token in f.range((task.tokens - task.length).max(0), task.tokens):
                task.write_new_token(token)
        for member in f.range(0, task.members):
            task.begin(member)
        with f.when((start < task.length) & (task.tokens > 0)):
            for block in f.range(start // lanes * lanes, task.length, lanes):  # so that none spans two pages
                first, last = block.max(start), (block + lanes).min(task.length)
                task.widen("keys", first, last, given.key_size, key_coding)
                for member in f.range(0, task.members):
                    task.score(member)
                task.widen("values", first, last, given.value_size, value_coding)
                for member in f.range(0, task.members):
                    task.weigh(member, first, last)
                    task.add_values(member)
        for member in f.range(0, task.members):
            task.finish(member)


def kernels(call: AttentionCall, isa: InstructionSet) -> list[Function]:
    codings = (Coding.of(each.format) if isinstance(each, Parts) else None for each in (call.keys, call.values))
    return [attend(isa, *codings)]


def _strided(tensor: Tensor | Parts | None, held: list[object]) -> list[int]:
    """Its address, then its row of the table. What has to be copied goes into `held`, to outlive the launch."""
    if tensor is None:
        return [0] * 5
    if isinstance(tensor, Parts):
        matrix, (_, heads, capacity, _) = tensor.as_matrix().map(Tensor.contiguous), tensor.shape
        operands = array("q", matrix_operands(matrix))
        held += matrix, operands
        return [operands.buffer_info()[0], 0, heads * capacity, capacity * (heads > 1), 1]
    if tensor.stride(-1) != 1:
        held.append(tensor := tensor.contiguous())
    pairs = zip(tensor.shape[:3], tensor.stride()[:3], strict=True)
    return [address(tensor), type_code(tensor), *(0 if size == 1 else step * tensor.itemsize for size, step in pairs)]


def run(call: AttentionCall, isa: InstructionSet, tile: Tile | None) -> None:
    q, new, caches = call.q, call.new, (call.keys, call.values)
    if (write := call.write) and not all(isinstance(each, Tensor) and each.stride(-1) == 1 for each in caches):
        write_cache(write)
        q, new = positioned(q, write.new.q_norm, write.new.rotary), None
    k, v, rotary, *norms = new or (None,) * 6
    held: list[object] = []
    tables_by_head = (None, None) if rotary is None else [each.unsqueeze(1) for each in rotary[:2]]
    strided = [_strided(each, held) for each in (q, call.qv, k, v, *caches, *tables_by_head)]
    weights, settings = zip(*map(norm_operands, norms), strict=True)
    tables = (None, None) if call.paging is None else call.paging[:2]
    vectors = [each if each is None else each.contiguous() for each in (call.sinks, call.lengths, call.starts, *tables)]
    (_, kv_heads, page_size, key_size), value_size = call.keys.shape, call.values.shape[3]
    batch, capacity = len(call.lengths), call.capacity
    if call.qv is not None and kv_heads == 1:  # so that each thread has a task, all of which write the same
        kv_heads = math.gcd(q.shape[1], 1 << (torch.get_num_threads() // batch).bit_length() >> 1 or 1)
    group = q.shape[1] // kv_heads
    row_bytes = 64 * max(max(key_size, value_size) // MOST_ROWS + 2, 4)  # a vector to spare, and the softmax's four
    words = (
        *(each[0] for each in strided),
        *map(address, (*weights, *vectors, call.out)),
        *(0, 0, 0, row_bytes * (MOST_ROWS + 4 * group * call.rows), row_bytes),
        *(batch, kv_heads, group, capacity, key_size, value_size, 0 if rotary is None else rotary.cos.shape[2]),
        *(call.window or capacity, float_bits(call.scale), float_bits(call.softcap or 0)),
        *(call.rows, page_size, *settings, type_code(call.sinks), 0 if rotary is None else _PAIRS.index(rotary.pairs)),
        *(word for each in strided for word in each[1:]),
    )
    launch(kernels(call, isa), _Operands._make(words), batch * kv_heads)
