"""What the Triton kernel of a scan calls for its sums across the warps of a stream."""

from typing import TypeAlias

import triton
import triton.language as tl

Tensor: TypeAlias = tl.tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def enrol(board: Tensor, POOLS: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """This warp's stream, its part of the bins, and the stream's share of the board.

    Work is dealt in the order in which warps start. Those that are waited for are then running, or
    next in line, so that a batch larger than the card cannot deadlock.
    """
    ticket = tl.atomic_add(board, 1)
    b = ticket // PARTS
    return b, (ticket % PARTS).to(tl.int32), board + 1 + b * 2 * POOLS * PARTS


@triton.jit
def pool(
    terms: tl.tuple, inside: Tensor, board: Tensor, part: Tensor, t: Tensor,
    FIRST: tl.constexpr, POOLS: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sums of `terms` over all the bins of a stream: the frame's sums from FIRST on.

    A share is posted in one word with its frame's number, so it needs no fence. Even and odd frames
    use separate places, since a warp can be one frame ahead of another.
    """
    sums = ()
    for k in tl.static_range(len(terms)):
        sums += (tl.sum(tl.where(inside, terms[k], 0.0), 0),)
    if PARTS > 1:
        board += (t % 2 * POOLS + FIRST) * PARTS
        stamp = (t + 1).to(tl.int64) << 32
        for k in tl.static_range(len(terms)):
            word = stamp | sums[k].to(tl.uint32, bitcast=True).to(tl.int64)
            place = (board + k * PARTS + part).to(tl.int64)
            tl.inline_asm_elementwise(  # It must have a result, even if it sets none.
                "st.relaxed.gpu.global.b64 [$1], $2;", "=f,l,l", (place, word), tl.float32, False, 1
            )
        posted, waiting = _read(board, stamp, len(terms), PARTS)
        while waiting:
            posted, waiting = _read(board, stamp, len(terms), PARTS)
        sums = ()
        for k in tl.static_range(len(terms)):
            sums += (tl.sum(posted[k], 0),)
    return sums


@triton.jit
def _read(board: Tensor, stamp: Tensor, COUNT: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """Every warp's shares, and whether some are missing, on which all 32 lanes must agree."""
    part = tl.arange(0, max(triton.next_power_of_2(PARTS), 32))
    shares, missing = (), part < 0
    for k in tl.static_range(COUNT):
        places = board + k * PARTS + tl.minimum(part, PARTS - 1)
        words = tl.inline_asm_elementwise(
            "ld.relaxed.gpu.global.b64 $0, [$1];", "=l,l", (places,), tl.int64, False, 1
        )
        shares += (tl.where(part < PARTS, words.to(tl.int32).to(tl.float32, bitcast=True), 0.0),)
        missing |= words < stamp
    return shares, tl.max(missing.to(tl.int32), 0) > 0
