"""Share a query's rows among the threads of a CUDA warp, with the source that the CPU runs.

Every member of a *team* runs the whole kernel, and holds the same numbers. Only a loop over `own`
is split among them, and `summed` or `extremes` then joins what they found in it. On the CPU a team
is one thread, and all of this compiles to nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .llvm import keep_rolled

WORD = ir.IntType(64)


class Warp:
    """The instructions of a team. It is a block's first dimension, which is `SIZE` or 1."""

    SIZE = 32

    def serves(self, builder: Any) -> bool:
        return builder.module.triple.startswith("nvptx")

    def size(self, builder: Any) -> Any:
        return _ptx(builder, "{ .reg .u32 n; mov.u32 n, %ntid.x; cvt.u64.u32 $0, n; }")

    def member(self, builder: Any) -> Any:
        return _ptx(builder, "{ .reg .u32 n; mov.u32 n, %tid.x; cvt.u64.u32 $0, n; }")

    def meet(self, builder: Any) -> None:
        wait = ir.FunctionType(ir.VoidType(), [])
        builder.asm(wait, "bar.warp.sync -1;", "~{memory}", [], side_effect=True)

    def word_of(self, builder: Any, word: Any, member: Any) -> Any:
        """What that member passes as its `word`."""
        halves = " ".join(f"shfl.sync.idx.b32 {half}, {half}, n, 31, -1;" for half in "ab")
        code = f"mov.b64 {{a, b}}, $1; cvt.u32.u64 n, $2; {halves} mov.b64 $0, {{a, b}};"
        return _ptx(builder, f"{{ .reg .b32 a, b, n; {code} }}", word, member)


TEAM = Warp()


def _ptx(builder: Any, code: str, *words: Any) -> Any:
    kind = ir.FunctionType(WORD, [WORD] * len(words))
    return builder.asm(kind, code, "=l" + ",l" * len(words), words, side_effect=bool(words))


def _meet(builder: Any) -> None:
    if TEAM.serves(builder):
        with builder.if_then(_has_others(builder)):
            TEAM.meet(builder)


def _has_others(builder: Any) -> Any:
    return builder.icmp_signed(">", TEAM.size(builder), WORD(1))


@intrinsic
def meet(typing: Any) -> Any:
    """Wait until the others have read and written all that comes before."""
    return types.void(), lambda context, builder, *_: _meet(builder)


@intrinsic
def leads(typing: Any) -> Any:
    """True for one member, who does what cannot be shared."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        member = TEAM.member(builder) if TEAM.serves(builder) else WORD(0)
        return builder.icmp_signed("==", member, WORD(0))

    return types.boolean(), generate


@intrinsic
def own(typing: Any, count: Any) -> Any:
    """This member's part of `range(count)`. The team meets first."""
    kind = types.range_iter64_type  # A range would divide by its step, which a GPU does slowly.

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _meet(builder)
        first, step, length = WORD(0), WORD(1), values[0]
        if TEAM.serves(builder):
            keep_rolled(builder)
            first, step = TEAM.member(builder), TEAM.size(builder)
            bits = builder.select(_has_others(builder), WORD(TEAM.SIZE.bit_length() - 1), WORD(0))
            length = builder.ashr(
                builder.add(length, builder.sub(step, builder.add(first, WORD(1)))), bits
            )
        part = context.make_helper(builder, kind)
        part.iter, part.count = (cgutils.alloca_once_value(builder, v) for v in (first, length))
        part.stop, part.step = values[0], step
        return part._getvalue()

    return kind(types.int64), generate


@intrinsic
def summed(typing: Any, parts: Any) -> Any:
    """Each number of a tuple, summed over the members. The team meets first."""
    return parts(parts), _joining([_sum] * len(parts))


@intrinsic
def extremes(typing: Any, pair: Any) -> Any:
    """As `summed`: the least of their first numbers, and the greatest of their second."""
    return pair(pair), _joining([_extreme("<"), _extreme(">")])


def _sum(builder: Any, a: Any, b: Any) -> Any:
    return builder.add(a, b) if a.type == WORD else builder.fadd(a, b)


def _extreme(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, b, a), b, a)


def _joining(joins: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not TEAM.serves(builder):
            return values[0]

        def of(member: Any, number: Any) -> Any:
            word = TEAM.word_of(builder, builder.bitcast(number, WORD), member)
            return builder.bitcast(word, number.type)

        result = cgutils.alloca_once_value(builder, values[0])
        with builder.if_then(_has_others(builder)):
            TEAM.meet(builder)
            numbers = cgutils.unpack_tuple(builder, values[0])
            for bit in range(TEAM.SIZE.bit_length() - 1):
                other = builder.xor(TEAM.member(builder), WORD(1 << bit))
                pairs = zip(joins, numbers, strict=True)
                numbers = [join(builder, number, of(other, number)) for join, number in pairs]
            # All take one member's bits, or rounding could send them down different branches.
            numbers = [of(WORD(0), number) for number in numbers]
            builder.store(context.make_tuple(builder, signature.return_type, numbers), result)
        return builder.load(result)

    return generate
