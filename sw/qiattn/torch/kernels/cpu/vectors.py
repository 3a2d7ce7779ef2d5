"""Vectors of float32 for Numba, with the arithmetic of numbers.

Numba vectorises simple loops by itself, but it cannot be told to keep a block of sums in registers,
which a fast matrix product needs. These are LLVM's own vectors. It maps them onto whatever
registers the processor has, so nothing here is particular to one instruction set.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.extending import intrinsic, models, overload, register_model

_FLOAT, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()


class _Vector(types.Type):  # type: ignore[misc]
    """``lanes`` floats, or the outcomes of comparing them."""

    def __init__(self, lanes: int, is_flags: bool = False) -> None:
        self.lanes, self.is_flags = lanes, is_flags
        super().__init__(f"{'flags' if is_flags else 'floats'}{lanes}")

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.of(ir.IntType(1) if vector.is_flags else _FLOAT))


def _vector_of(lanes: Any) -> _Vector:
    if not isinstance(lanes, types.IntegerLiteral):
        raise errors.RequireLiteralValue("the number of lanes must be a constant")
    return _Vector(lanes.literal_value)


def _repeated(builder: Any, vector: _Vector, number: Any) -> Any:
    one = builder.insert_element(vector.of(number.type)(ir.Undefined), number, _I32(0))
    return builder.shuffle_vector(one, one, vector.of(_I32)(None))


def _filled(vector: _Vector, element: Any, number: float) -> Any:
    return vector.of(element)([element(number)] * vector.lanes)


def _operation(
    result: Callable[[_Vector], Any], build: Callable[..., Any], *operands: Any
) -> tuple[Any, Callable[..., Any]]:
    """An intrinsic's signature and code. A number among the operands is repeated in every lane."""
    vector = _Vector(next(each.lanes for each in operands if isinstance(each, _Vector)))

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        widened = [
            value
            if isinstance(kind, _Vector)
            else _repeated(builder, vector, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(values, operands, strict=True)
        ]
        return build(builder, vector, *widened)

    return result(vector)(*operands), generate


def _same(vector: _Vector) -> _Vector:
    return vector


def _define(function: Any, result: Callable[[_Vector], Any], build: Callable[..., Any]) -> None:
    @intrinsic
    def apply(_context: Any, left: Any, right: Any) -> Any:
        return _operation(result, lambda builder, _, a, b: build(builder, a, b), left, right)

    # Numba compares the two signatures, annotations included, so neither can have any.
    overload(function, jit_options={"forceinline": True})(
        lambda left, right: (
            (lambda left, right: apply(left, right))
            if isinstance(left, _Vector) or isinstance(right, _Vector)
            else None
        )
    )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        # "contract" lets a product and a sum become one instruction.
        _define(
            _function, _same, lambda b, x, y, i=_instruction: getattr(b, i)(x, y, "", ["contract"])
        )
for _function, _symbol in {operator.lt: "<", operator.ge: ">="}.items():
    _define(
        _function,
        lambda vector: _Vector(vector.lanes, is_flags=True),
        lambda b, x, y, symbol=_symbol: b.fcmp_ordered(symbol, x, y),
    )


@intrinsic(prefer_literal=True)
def zeros(_context: Any, lanes: Any) -> Any:
    vector = _vector_of(lanes)
    return vector(lanes), lambda *_: vector.of(_FLOAT)(None)


def _loader(element: Any, widen: Callable[[Any, _Vector, Any], Any]) -> Any:
    def loads(_context: Any, address: Any, lanes: Any) -> Any:
        vector = _vector_of(lanes)

        def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            pointer = builder.inttoptr(values[0], vector.of(element).as_pointer())
            return widen(builder, vector, builder.load(pointer, align=2))

        return vector(types.int64, lanes), generate

    return intrinsic(prefer_literal=True)(loads)


def _from_bfloat16(builder: Any, vector: _Vector, bits: Any) -> Any:
    wide = builder.shl(builder.zext(bits, vector.of(_I32)), _filled(vector, _I32, 16))
    return builder.bitcast(wide, vector.of(_FLOAT))


def _from_float16(builder: Any, vector: _Vector, bits: Any) -> Any:
    """By moving bits, because Numba lacks the routine that LLVM would call on an old processor."""
    floats, exponent = vector.of(_FLOAT), _filled(vector, _I32, 0x0F80_0000)
    moved = builder.shl(builder.sext(bits, vector.of(_I32)), _filled(vector, _I32, 13))
    moved = builder.and_(moved, _filled(vector, _I32, ~0x7000_0000))
    finite = builder.fmul(builder.bitcast(moved, floats), _filled(vector, _FLOAT, 2.0**112))
    special = builder.bitcast(builder.or_(moved, _filled(vector, _I32, 0x7000_0000)), floats)
    is_special = builder.icmp_unsigned("==", builder.and_(moved, exponent), exponent)
    return builder.select(is_special, special, finite)


#: Each takes an address and the number of lanes.
load = _loader(_FLOAT, lambda _builder, _vector, floats: floats)
load_bfloat16, load_float16 = _loader(_I16, _from_bfloat16), _loader(_I16, _from_float16)


@intrinsic
def store(_context: Any, address: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()), align=4)

    return types.void(types.int64, vector), generate


@intrinsic
def masked_bits(_context: Any, words: Any, mask: Any) -> Any:
    """Each lane's bits are taken as an integer, and those in ``mask`` become a float."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        integers = builder.bitcast(values[0], words.of(_I32))
        kept = builder.and_(integers, _repeated(builder, words, values[1]))
        return builder.sitofp(kept, words.of(_FLOAT))

    return words(words, types.int32), generate


@intrinsic
def bits_of(_context: Any, flags: Any) -> Any:
    """The flags as an integer, with the first lane in its lowest bit."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(flags.lanes)), _I64)

    return types.int64(flags), generate


@intrinsic(prefer_literal=True)
def flags_of(_context: Any, bits: Any, lanes: Any) -> Any:
    """The opposite of :func:`bits_of`."""
    vector = _Vector(_vector_of(lanes).lanes, is_flags=True)

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        low = builder.trunc(values[0], ir.IntType(vector.lanes))
        return builder.bitcast(low, vector.of(ir.IntType(1)))

    return vector(types.int64, lanes), generate


@intrinsic
def select(_context: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """``chosen if condition else otherwise``, for numbers too."""
    if isinstance(condition, _Vector):
        return _operation(
            _same, lambda b, _, *given: b.select(*given), condition, chosen, otherwise
        )
    signature = types.float32(types.boolean, types.float32, types.float32)
    return signature, lambda _context, builder, _signature, values: builder.select(*values)


@intrinsic
def power_of_two(_context: Any, holder: Any) -> Any:
    """Two to the power of the integer in the low bits of a float, or of each of a vector's."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        def constant(number: int) -> Any:
            return _filled(holder, _I32, number) if isinstance(holder, _Vector) else _I32(number)

        biased = builder.add(builder.bitcast(values[0], constant(0).type), constant(127))
        return builder.bitcast(builder.shl(biased, constant(23)), values[0].type)

    return holder(holder), generate


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def maximum(_context: Any, left: Any, right: Any) -> Any:
    """Lane by lane. If either is NaN, it gives ``right``."""
    return _operation(_same, lambda builder, _, a, b: _larger(builder, a, b), left, right)


def _shuffled(builder: Any, left: Any, right: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _folder(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def folds(_context: Any, vector: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            value, lanes = values[0], vector.lanes
            while (lanes := lanes // 2) > 0:
                halves = (
                    _shuffled(builder, value, value, range(at, at + lanes)) for at in (0, lanes)
                )
                value = combine(builder, *halves)
            return builder.extract_element(value, _I32(0))

        return types.float32(vector), generate

    return intrinsic(folds)


#: Over a vector's lanes.
total, largest = _folder(lambda builder, a, b: builder.fadd(a, b)), _folder(_larger)


@intrinsic
def four_totals(_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The :func:`total` of each. Two halved vectors make one, so this takes far fewer steps."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def halved(left: Any, right: Any, run: int) -> Any:
            """Each run of lanes becomes one half as long."""
            lanes = range(left.type.count * (1 if left is right else 2))
            halves = (
                [i for i in lanes if (i % run >= run // 2) == upper] for upper in (False, True)
            )
            return builder.fadd(*(_shuffled(builder, left, right, half) for half in halves))

        pairs = [halved(values[at], values[at + 1], a.lanes) for at in (0, 2)]
        runs, run = halved(pairs[0], pairs[1], a.lanes // 2), a.lanes // 4
        while run > 1:
            runs, run = halved(runs, runs, run), run // 2
        totals = [builder.extract_element(runs, _I32(i)) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(types.float32, 4)(a, b, c, d), generate


@intrinsic
def prefetch(_context: Any, address: Any) -> Any:
    """Start reading the cache line at this address. Any address is harmless."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(values[0], _BYTES), _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64), generate


@intrinsic
def lowest_set_bit(_context: Any, bits: Any) -> Any:
    """Its position, in an integer that is not 0."""
    true = cgutils.true_bit
    return numba.int64(numba.int64), lambda _c, builder, _s, values: builder.cttz(values[0], true)


@intrinsic
def count_bits(_context: Any, bits: Any) -> Any:
    return numba.int64(numba.int64), lambda _c, builder, _s, values: builder.ctpop(values[0])
