"""One function of LLVM IR under construction: its parameters, variables, loops, branches and calls.

Python's own loops unroll. `Function.range` and `Function.when` are the ones that run in the kernel.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Concatenate, ParamSpec

from narrowcast.kernels.cpu.codegen.values import I64, POINTER, Operand, Type, Value
from narrowcast.kernels.cpu.instruction_sets import InstructionSet

Settings = ParamSpec("Settings")


class Variable:
    """A value that loops and branches change. LLVM keeps it in a register."""

    def __init__(self, slot: Value, type: Type) -> None:
        self._slot, self._type = slot, type

    @property
    def value(self) -> Value:
        return self._slot.function.emit(self._type, f"load {self._type}, {self._slot}")

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.function.write(f"store {new}, {self._slot}")


class Function:
    def __init__(self, name: str, isa: InstructionSet) -> None:
        self.name, self.isa = name, isa
        self.callees: dict[str, Function] = {}
        self.result: Value | None = None
        self._parameters: list[Value] = []
        self._globals: dict[str, str] = {}
        self._stack: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()

    @property
    def source(self) -> str:
        """A module that defines this function and declares those it calls."""
        returned = "void" if self.result is None else self.result.type
        header = f'define {returned} @"{self.name}"({", ".join(map(str, self._parameters))}) nounwind {{'
        ending = "ret void" if self.result is None else f"ret {self.result}"
        return "\n".join([*self._globals.values(), header, *self._stack, *self._body, ending, "}"])

    def with_callees(self) -> Iterator["Function"]:
        """Each function after those that it calls."""
        for callee in self.callees.values():
            yield from callee.with_callees()
        yield self

    def write(self, line: str) -> None:
        self._body.append(line)

    def emit(self, type: Type, instruction: str) -> Value:
        value = self._named(type)
        self.write(f"{value.name} = {instruction}")
        return value

    def _named(self, type: Type) -> Value:
        return Value(self, type, f"%v{next(self._numbers)}")

    def parameter(self, type: Type = I64) -> Value:
        self._parameters.append(self._named(type))
        return self._parameters[-1]

    def parameters(self, count: int) -> list[Value]:
        return [self.parameter() for _ in range(count)]

    def constant(self, type: Type, numbers: float | Sequence[float]) -> Value:
        """A sequence gives one lane a number."""
        if isinstance(numbers, Sequence):
            lanes = ", ".join(f"{type.name} {type.literal(number)}" for number in numbers)
            return Value(self, type[len(numbers)], f"<{lanes}>")
        return Value(
            self, type, f"splat ({type.name} {type.literal(numbers)})" if type.lanes else type.literal(numbers)
        )

    def table(self, name: str, type: Type, numbers: Sequence[float]) -> Value:
        """The address of constants."""
        if name not in self._globals:
            self._globals[name] = f"@{name} = private constant {self.constant(type, numbers)}, align 64"
        return self.emit(I64, f"ptrtoint ptr @{name} to i64")

    def _allocate(self, what: str) -> Value:
        slot = self._named(POINTER)
        self._stack.append(f"{slot.name} = alloca {what}")
        return slot

    def buffer(self, nbytes: int) -> Value:
        """The address of memory on the stack."""
        return self.emit(I64, f"ptrtoint {self._allocate(f'[{nbytes} x i8], align 64')} to i64")

    def variable(self, first: Value) -> Variable:
        variable = Variable(self._allocate(str(first.type)), first.type)
        variable.value = first
        return variable

    def _integer(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.constant(I64, operand)

    def _call(self, name: str, returned: Type | None, arguments: Sequence[Operand]) -> Value:
        call = f'call {returned or "void"} @"{name}"({", ".join(str(self._integer(each)) for each in arguments)})'
        if returned is not None:
            return self.emit(returned, call)
        self.write(call)
        return self.constant(I64, 0)

    def call(self, callee: "Function", *arguments: Operand) -> Value:
        types = [each.type for each in callee._parameters]
        assert [self._integer(each).type for each in arguments] == types, f"wrong arguments for {callee.name}"
        returned = None if callee.result is None else callee.result.type
        self.callees[callee.name] = callee
        self._globals[callee.name] = f'declare {returned or "void"} @"{callee.name}"({", ".join(map(str, types))})'
        return self._call(callee.name, returned, arguments)

    def intrinsic(self, name: str, returned: Type | None, *arguments: Operand) -> Value:
        """LLVM's parser completes an overloaded intrinsic's name from its arguments, and declares it."""
        return self._call(f"llvm.{name}", returned, arguments)

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._labels(2)
        self.write(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.write(f"br label %{after}\n{after}:")

    def branches(self, usual: Value) -> Iterator[bool]:
        """`for is_usual in f.branches(condition)` writes both sides of an if."""
        first, second, after = self._labels(3)
        self.write(f'br {usual}, label %{first}, label %{second}, !prof !{{!"branch_weights", i32 100, i32 1}}')
        for label in (first, second):
            self.write(f"{label}:")
            yield label == first
            self.write(f"br label %{after}")
        self.write(f"{after}:")

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """`for i in f.range(...)` writes its body once, as a loop."""
        counter = self.variable(self._integer(start))
        body, after = self._labels(2)
        self.write(f"br {counter.value < stop}, label %{body}, label %{after}\n{body}:")
        index = counter.value
        yield index
        counter.value = index + step
        self.write(f"br {counter.value < stop}, label %{body}, label %{after}\n{after}:")


def routine(
    define: Callable[Concatenate[Function, Settings], None],
) -> Callable[Concatenate[InstructionSet, Settings], Function]:
    """Turn `define(f, *settings)` into `build(isa, *settings)`, which writes each function once."""

    @functools.cache
    def build(isa: InstructionSet, *settings: Hashable) -> Function:
        function = Function(" ".join([define.__name__, isa.name, *map(str, settings)]), isa)
        define(function, *settings)  # type: ignore[arg-type, call-arg]
        return function

    return build  # type: ignore[return-value]
