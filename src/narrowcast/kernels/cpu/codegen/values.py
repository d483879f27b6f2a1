"""Typed values whose operators write LLVM instructions. An address is a 64-bit integer that counts bytes."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Union

if TYPE_CHECKING:
    from narrowcast.kernels.cpu.codegen.function import Function

Operand = Union["Value", int, float]  # a number takes the other operand's type, in every lane


@dataclass(frozen=True)
class Type:
    name: str
    bits: int
    lanes: int = 0  # 0 for a scalar

    def __getitem__(self, lanes: int) -> "Type":
        return Type(self.name, self.bits, lanes)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.name}>" if self.lanes else self.name

    @property
    def is_float(self) -> bool:
        return not self.name.startswith("i")

    @property
    def nbytes(self) -> int:
        return self.bits * max(self.lanes, 1) // 8

    def literal(self, number: float) -> str:
        if self.is_float:  # LLVM spells every float as the bits of the equal double
            (rounded,) = struct.unpack("f", struct.pack("f", number))
            return f"0x{struct.pack('>d', rounded).hex()}"
        return str(number)


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F16, BF16, F32 = Type("half", 16), Type("bfloat", 16), Type("float", 32)
POINTER = Type("ptr", 64)


class Value:
    """Integers compare and divide as signed, and `>>` shifts zeros in. Floats compare false to NaN."""

    def __init__(self, function: "Function", type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until its kernel runs; use Function.when or Value.choose")

    def like(self, other: Operand) -> "Value":
        """`other` in this value's type: a number as a constant, and a scalar in every lane."""
        if not isinstance(other, Value):
            return self.function.constant(self.type, other)
        return other.broadcast(self.type.lanes) if self.type.lanes and not other.type.lanes else other

    def _binary(self, on_integers: str, on_floats: str, other: Operand) -> "Value":
        instruction = on_floats if self.type.is_float else on_integers
        return self.function.emit(self.type, f"{instruction} {self}, {self.like(other).name}")

    def _compare(self, on_integers: str, on_floats: str, other: Operand) -> "Value":
        test = f"fcmp {on_floats}" if self.type.is_float else f"icmp {on_integers}"
        return self.function.emit(BOOL[self.type.lanes], f"{test} {self}, {self.like(other).name}")

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("", "fdiv", other)

    def __floordiv__(self, other: Operand) -> "Value":
        """Of numbers that are not negative."""
        return self._binary("udiv", "", other)

    def __mod__(self, other: Operand) -> "Value":
        return self._binary("urem", "", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("lshr", "", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and", "", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or", "", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary("xor", "", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("slt", "olt", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare("sgt", "ogt", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare("sge", "oge", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("eq", "oeq", other)

    def differs(self, other: Operand) -> "Value":
        return self._compare("ne", "une", other)

    def is_nan(self) -> "Value":
        return self.differs(self)

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        """By this condition. Two numbers make a 64-bit integer."""
        typed = next((each for each in (if_true, if_false) if isinstance(each, Value)), self.function.constant(I64, 0))
        return self.function.emit(typed.type, f"select {self}, {typed.like(if_true)}, {typed.like(if_false)}")

    def shift_signed(self, count: int) -> "Value":
        return self._binary("ashr", "", count)

    def min(self, other: Operand) -> "Value":
        """A NaN in this value stays."""
        return (self > other).choose(other, self)

    def max(self, other: Operand) -> "Value":
        return (self < other).choose(other, self)

    def abs(self) -> "Value":
        return self.function.intrinsic("fabs", self.type, self)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        return self.function.intrinsic("fma", self.type, self, self.like(factor), self.like(addend))

    def ceil_div(self, divisor: Operand) -> "Value":
        return (self + divisor - 1) // divisor

    def round_up(self, multiple: Operand) -> "Value":
        return self.ceil_div(multiple) * multiple

    def to(self, scalar: Type) -> "Value":
        """Convert each lane. Integers widen as unsigned, and floats become integers by dropping the fraction."""
        old, new = self.type, scalar[self.type.lanes]
        if old == new:
            return self
        if old.is_float != new.is_float:
            instruction = "fptosi" if old.is_float else "sitofp"
        elif old.is_float:
            instruction = "fpext" if new.bits > old.bits else "fptrunc"
        else:
            instruction = "zext" if new.bits > old.bits else "trunc"
        return self.function.emit(new, f"{instruction} {self} to {new}")

    def extend_sign(self, scalar: Type) -> "Value":
        return self.function.emit(scalar[self.type.lanes], f"sext {self} to {scalar[self.type.lanes]}")

    def view(self, scalar: Type) -> "Value":
        """The same bits as lanes of another type."""
        new = scalar[self.type.lanes * self.type.bits // scalar.bits]
        return self.function.emit(new, f"bitcast {self} to {new}")

    def broadcast(self, lanes: int) -> "Value":
        return self.function.emit(self.type[1], f"bitcast {self} to {self.type[1]}").shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], second: Union["Value", None] = None) -> "Value":
        """Pick lanes of this vector followed by `second`, or by zeros."""
        picks = self.function.constant(I32, list(lanes))
        following = self.like(0) if second is None else second
        return self.function.emit(self.type[picks.type.lanes], f"shufflevector {self}, {following}, {picks}")

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.type.lanes, lanes)]

    def pointer(self) -> "Value":
        return self.function.emit(POINTER, f"inttoptr {self} to ptr")

    def load(self, type: Type) -> "Value":
        return self.function.emit(type, f"load {type}, {self.pointer()}, align 1")

    def store(self, value: "Value") -> None:
        self.function.write(f"store {value}, {self.pointer()}, align 1")


def concatenate(vectors: Sequence[Value]) -> Value:
    """Of 1, 2, 4, ... vectors of one type."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)
