"""Code for a block: as many rows of float32 as a vector has lanes, which attention and `head_linear` multiply by."""

import operator
from typing import NamedTuple

from narrowcast.kernels.cpu.codegen.values import F32, Value
from narrowcast.kernels.cpu.codegen.vectors import reduce_each
from narrowcast.kernels.cpu.operands import Coding, read_operands, row_scale
from narrowcast.kernels.cpu.plain import read_row
from narrowcast.kernels.cpu.widen import widen

MOST_ROWS = 16


class Block(NamedTuple):
    start: Value
    row_bytes: Value

    def row(self, index: Value | int) -> Value:
        return self.start + self.row_bytes * index

    def read(self, source: Value, step: Value, type: Value, used: Value, size: Value, first: Value | int = 0) -> None:
        """Plain rows, `step` bytes apart. Those past `used` become zeros, unread."""
        f = source.function
        for lane in f.range(first, f.isa.lanes):
            f.call(read_row(f.isa), self.row(lane), source + step * lane, type, (lane < used).choose(size, 0), size)

    def widen(self, coding: Coding, matrix: Value, top: Value, used: Value, size: Value) -> None:
        """Likewise from a packed matrix, given as its Operands."""
        f = matrix.function
        factors, unused = f.buffer(4 * f.isa.lanes), matrix.like(0)
        for lane in f.range(0, used):
            (factors + lane * 4).store(row_scale(read_operands(matrix), top + lane))
        f.call(widen(f.isa, coding, False), self.start, self.row_bytes, matrix, top, used, 0, size, factors)
        self.read(matrix, unused, unused, used, size, first=used)

    def products(self, other: Value, size: Value) -> Value:
        """Of each row with another, in a lane each."""
        f, vector = other.function, F32[other.function.isa.lanes]
        dots = [f.variable(f.constant(vector, 0)) for _ in range(f.isa.lanes)]
        for at in f.range(0, size * 4, vector.nbytes):
            values = (other + at).load(vector)
            for lane, dot in enumerate(dots):
                dot.value = (self.row(lane) + at).load(vector).fma(values, dot.value)
        return reduce_each([dot.value for dot in dots], operator.add)

    def add_to(self, sums: Value, factor: Value | int, weights: Value, size: Value) -> None:
        """sums = sums * factor + the rows, each times its weight. `sums` and `weights` are addresses."""
        f, vector = sums.function, F32[sums.function.isa.lanes]
        loaded = [(weights + 4 * lane).load(F32) for lane in range(f.isa.lanes)]
        for at in f.range(0, size * 4, vector.nbytes):
            chains = [(sums + at).load(vector) * factor, f.constant(vector, 0)]
            for lane, weight in enumerate(loaded):
                chains[lane % 2] = (self.row(lane) + at).load(vector).fma(weight, chains[lane % 2])
            (sums + at).store(chains[0] + chains[1])
