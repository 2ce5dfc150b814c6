"""A small vector language. Running Python code on its values writes LLVM's assembly text.

Python's own loops and conditions run while the text is written, and `Code.range` and `Code.when` when the kernel does.
"""

import contextlib
import dataclasses
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Union

import numpy as np

Index = Union["Value", int]
Operand = Union["Value", int, float]

_BITS = {"i1": 1, "i8": 8, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}
_REAL = ("float", "double")


class Type(NamedTuple):
    """An LLVM scalar, or a vector of `lanes` of them."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        element = f"f{_BITS[self.element]}" if self.element in _REAL else self.element
        return f"v{self.lanes}{element}" if self.lanes else element


INDEX, ADDRESS, VOID = Type("i64"), Type("ptr"), Type("void")


def _arithmetic(integer: str, real: str = "", unit: int | None = None) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        if not isinstance(other, Value) and other == unit:
            return self
        operation = f"{real} contract" if self.type.element in _REAL else integer
        return self.code.emit(self.type, f"{operation} {self}, {self.like(other).name}")

    return method


def _comparison(integer: str, real: str) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        operation = f"fcmp {real}" if self.type.element in _REAL else f"icmp {integer}"
        return self.code.emit(Type("i1", self.type.lanes), f"{operation} {self}, {self.like(other).name}")

    return method


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A 64-bit index, a number, a condition, or a vector of numbers or conditions.

    Comparisons with NaN are false. `//` and `%` are for integers that are not negative.
    """

    code: Code
    type: Type
    name: str

    __add__ = __radd__ = _arithmetic("add", "fadd", 0)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul", 1)
    __sub__, __truediv__ = _arithmetic("sub", "fsub", 0), _arithmetic("sdiv", "fdiv", 1)
    __floordiv__, __mod__ = _arithmetic("udiv", unit=1), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")
    within = _comparison("ult", "")  # 0 <= self < other

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; use Code.when or Value.pick")

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __invert__(self) -> Value:
        return self ^ -1

    def like(self, other: Operand) -> Value:
        """Give a Python number this value's type."""
        return other if isinstance(other, Value) else self.code.constant(other, self.type)

    def pick(self, chosen: Operand, otherwise: Operand) -> Value:
        """Give `chosen` where this condition holds. Two Python numbers are taken for indices."""
        typed = next((each for each in (chosen, otherwise) if isinstance(each, Value)), self.code.index(0))
        return self.code.emit(typed.type, f"select {self}, {typed.like(chosen)}, {typed.like(otherwise)}")

    def any(self) -> Value:
        """Tell whether a condition holds in any lane."""
        return self.code.call(f"llvm.vector.reduce.or.{self.type.suffix}", Type("i1"), self)

    def apply(self, intrinsic: str, *others: Value) -> Value:
        """Apply one of LLVM's elementwise functions, such as "sqrt", "fabs" or "copysign"."""
        return self.code.call(f"llvm.{intrinsic}.{self.type.suffix}", self.type, self, *others)

    def astype(self, element: str) -> Value:
        """Convert each number. Integers are signed, and a float that becomes one must fit."""
        old, new = self.type.element, self.type._replace(element=element)
        if old == element:
            return self
        wider = _BITS[element] > _BITS[old]
        casts = {
            (True, True): "fpext" if wider else "fptrunc",
            (True, False): "fptosi",
            (False, True): "sitofp",
            (False, False): "sext" if wider else "trunc",
        }
        return self.code.emit(new, f"{casts[old in _REAL, element in _REAL]} {self} to {new}")

    def view(self, element: str) -> Value:
        """Read the same bits as another type."""
        new = self.type._replace(element=element)
        return self.code.emit(new, f"bitcast {self} to {new}")

    def splat(self) -> Value:
        """Repeat a scalar in every lane."""
        return self.code.zeros(self.type.element).with_lane(0, self).shuffle([0] * self.code.lanes)

    def shuffle(self, order: Sequence[int], second: Value | None = None) -> Value:
        """Choose lanes by number. Those of `second`, which is zeros by default, follow this vector's."""
        places = self.code.integers(order)
        other = self.like(0) if second is None else second
        return self.code.emit(Type(self.type.element, len(order)), f"shufflevector {self}, {other}, {places}")

    def across_lanes(self, join: Callable[[Value, Value], Value]) -> Value:
        """Join all the lanes, in pairs, and give the result in every lane."""
        for bit in range(self.type.lanes.bit_length() - 1):
            self = join(self, self.shuffle([lane ^ (1 << bit) for lane in range(self.type.lanes)]))
        return self

    def lane(self, number: int) -> Value:
        """Take one lane out."""
        return self.code.emit(Type(self.type.element), f"extractelement {self}, i32 {number}")

    def with_lane(self, number: int, scalar: Value) -> Value:
        """Replace one lane."""
        return self.code.emit(self.type, f"insertelement {self}, {scalar}, i32 {number}")


@dataclasses.dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. Adding an index moves it by whole elements."""

    address: Value
    element: str = "float"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        code = self.address.code
        moved = code.emit(ADDRESS, f"getelementptr {self.element}, {self.address}, {code.index(offset)}")
        return Pointer(moved, self.element)

    def of(self, element: str) -> Pointer:
        """Point at another type of element."""
        return Pointer(self.address, element)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        """Point elsewhere unless a condition holds."""
        return Pointer(condition.pick(self.address, otherwise.address), self.element)

    def scalar(self) -> Value:
        """Load one element."""
        return self._load(Type(self.element))

    def load(self, count: int | None = None) -> Value:
        """Load a vector, or only its first `count` lanes and zeros after them."""
        lanes = self.address.code.lanes
        vector = self._load(Type(self.element, count or lanes))
        return vector if count in (None, lanes) else vector.shuffle([min(n, vector.type.lanes) for n in range(lanes)])

    def load_where(self, mask: Value) -> Value:
        """Load the lanes that a mask marks, and zeros in the others, whose memory is not touched."""
        code = self.address.code
        zeros, alignment = code.zeros(self.element), code.constant(1, Type("i32"))
        return code.call(f"llvm.masked.load.{zeros.type.suffix}.p0", zeros.type, self.address, alignment, mask, zeros)

    def store(self, value: Value, count: int | None = None) -> None:
        """Store a scalar, a vector, or the first `count` lanes of one."""
        if count is not None and count < value.type.lanes:
            value = value.shuffle(range(count))
        self.address.code.line(f"store {value}, {self.address}, align 1")

    def gather(self, stride: int, count: int) -> Value:
        """Load `count` lanes that lie `stride` elements apart."""
        if stride == 1:
            return self.load(count)
        vector = self.address.code.zeros(self.element)
        for lane in range(count):
            vector = vector.with_lane(lane, (self + lane * stride).scalar())
        return vector

    def scatter(self, vector: Value, stride: int, count: int) -> None:
        """Store `count` lanes `stride` elements apart."""
        if stride == 1:
            return self.store(vector, count)
        for lane in range(count):
            (self + lane * stride).store(vector.lane(lane))

    def prefetch(self, level: int = 1) -> None:
        """Ask for this address's line in a level of the cache. It need not be valid."""
        code = self.address.code
        options = (code.constant(n, Type("i32")) for n in (0, 4 - level, 1))
        code.call("llvm.prefetch.p0", VOID, self.address, *options)

    def _load(self, kind: Type) -> Value:
        return self.address.code.emit(kind, f"load {kind}, {self.address}, align 1")


class Variable:
    """A value that changes from one round of a loop to the next."""

    def __init__(self, value: Value) -> None:
        self._type, self._slot = value.type, value.code.local(value.type)
        self.set(value)

    def get(self) -> Value:
        """Give the latest value."""
        return self._slot._load(self._type)

    def set(self, value: Value) -> None:
        """Replace the value."""
        self._slot.store(value)

    def add(self, value: Operand) -> None:
        """Add to the value."""
        self.set(self.get() + value)


class Code:
    """One function, as it is written. Its vectors have `lanes` lanes."""

    def __init__(self, name: str, lanes: int, *parameters: Type, result: Type = VOID) -> None:
        self.name, self.lanes, self.result = name, lanes, result
        self.arguments = [Value(self, kind, f"%a{place}") for place, kind in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        """Write an instruction that has no result."""
        self._lines.append(text)

    def emit(self, kind: Type, text: str) -> Value:
        """Write an instruction, and give its result."""
        self.line(f"{(name := f'%v{next(self._numbers)}')} = {text}")
        return Value(self, kind, name)

    def call(self, function: str | Value, result: Type, *arguments: Value) -> Value:
        """Call a function by its address, or one from outside by its name."""
        if isinstance(function, str):
            self.declarations[function] = f"declare {result} @{function}({', '.join(str(a.type) for a in arguments)})"
            function = Value(self, ADDRESS, f"@{function}")
        text = f"call {result} {function.name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, text)
        self.line(text)
        return Value(self, VOID, "")

    def local(self, kind: Type, count: int = 1) -> Pointer:
        """Reserve a little memory on the stack."""
        self._locals.append(f"{(name := f'%v{next(self._numbers)}')} = alloca {kind}, i32 {count}, align 64")
        return Pointer(Value(self, ADDRESS, name), kind.element)

    def constant(self, number: float, kind: Type) -> Value:
        """Give a number, or a vector of copies of it."""
        text = str(int(number)) if kind.element not in _REAL else ""
        if kind.element in _REAL:
            rounded = float(np.float32(number)) if kind.element == "float" else number
            text = f"0x{struct.pack('>d', rounded).hex()}"
        return Value(self, kind, f"splat ({kind.element} {text})" if kind.lanes else text)

    def index(self, number: Index) -> Value:
        """Give a 64-bit integer."""
        return number if isinstance(number, Value) else self.constant(number, INDEX)

    def zeros(self, element: str = "float") -> Value:
        """Give a vector of zeros."""
        return self.constant(0, Type(element, self.lanes))

    def integers(self, numbers: Iterable[int]) -> Value:
        """Give a vector of 32-bit constants."""
        entries = [f"i32 {number}" for number in numbers]
        return Value(self, Type("i32", len(entries)), f"<{', '.join(entries)}>")

    def lanes_within(self, first: Index, size: Index) -> Value:
        """Mark the lanes `n` for which `0 <= first + n < size`."""
        numbers = self.integers(range(self.lanes))
        low, high = (self.index(least(most(end - first, 0), self.lanes)).astype("i32").splat() for end in (0, size))
        return (numbers >= low) & (numbers < high)

    def lookup(self, table: Sequence[int], place: Index) -> Index:
        """Read a constant table of integers, by arithmetic if its steps are even."""
        if isinstance(place, int) or len(set(table)) == 1:
            return table[place if isinstance(place, int) else 0]
        if len(set(np.diff(table))) == 1:
            return place * (table[1] - table[0]) + table[0]
        name, entries = f"@{self.name}.table{next(self._numbers)}", ", ".join(f"i64 {entry}" for entry in table)
        self.declarations[name] = f"{name} = private constant [{len(table)} x i64] [{entries}]"
        return (Pointer(Value(self, ADDRESS, name), "i64") + place).scalar()

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run a block only if a condition holds."""
        inside, after = (f"b{next(self._numbers)}" for _ in range(2))
        self.line(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.line(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def repeating(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Run a block for as long as a condition holds before it."""
        self.line(f"br label %{(top := f'b{next(self._numbers)}')}\n{top}:")
        with self.when(condition()):
            yield
            self._end_block(f"br label %{top}")

    def range(self, start: Index, stop: Index | None = None, *, unroll: int = 1) -> Iterator[Index]:
        """Loop like Python's `range`. A known number of rounds, up to `unroll`, is written out."""
        start, stop = (0, start) if stop is None else (start, stop)
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= unroll:
            yield from range(start, stop)
            return
        counter = Variable(self.index(start))
        with self.repeating(lambda: counter.get() < stop):
            yield counter.get()
            counter.add(1)

    def give(self, value: Value | None = None) -> None:
        """Return from the function."""
        self._end_block(f"ret {'void' if value is None else value}")

    def _end_block(self, text: str) -> None:
        self.line(f"{text}\nb{next(self._numbers)}:")

    def text(self) -> str:
        """Give the function's definition. Every path through it must have returned."""
        head = f"define {self.result} @{self.name}({', '.join(map(str, self.arguments))}) nounwind #0 {{"
        return "\n".join([head, *self._locals, *self._lines, "unreachable", "}"])


def module(*functions: Code) -> str:
    """Join functions and what they declare."""
    declared = {name: text for code in functions for name, text in code.declarations.items()}
    # Without this, LLVM halves 512-bit vectors on most CPUs that have them.
    attributes = 'attributes #0 = { "min-legal-vector-width"="512" }'
    return "\n".join([*declared.values(), *(code.text() for code in functions), attributes])


def least(a: Index, b: Index) -> Index:
    """Give the smaller of two indices."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _less(a, b).pick(a, b)


def most(a: Index, b: Index) -> Index:
    """Give the larger of two indices."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _less(a, b).pick(b, a)


def _less(a: Index, b: Index) -> Value:
    flag = a < b
    assert isinstance(flag, Value)
    return flag


def unravel(index: Index, *sizes: int) -> list[Index]:
    """Split an index into one for each axis of an array with these sizes."""
    digits: list[Index] = []
    for size in reversed(sizes[1:]):
        digits.append(index % size if size > 1 else 0)
        index //= size
    return [index if sizes[0] > 1 else 0, *reversed(digits)]
