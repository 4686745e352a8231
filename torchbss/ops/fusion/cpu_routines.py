"""The LLVM functions that the CPU's stages call, for each type of number."""

import ctypes
import math
import re
import struct

import torch

TYPES = {torch.bool: "i1", torch.long: "i64", torch.float32: "float", torch.double: "double"}
IN_MEMORY = TYPES | {torch.bool: "i8"}
# By the kind of reduction and whether the numbers are real: of two vectors, and across one's lanes.
REDUCTIONS = {
    ("sum", False): ("add {0}, {1.name}", "call TYPE @llvm.vector.reduce.add({})"),
    ("sum", True): (
        "fadd contract {0}, {1.name}",
        "call reassoc TYPE @llvm.vector.reduce.fadd(TYPE 0.0, {})",
    ),
    ("max", False): ("call TYPE @llvm.smax({}, {})", "call TYPE @llvm.vector.reduce.smax({})"),
    ("max", True): (
        "call TYPE @llvm.maximum({}, {})",
        "call TYPE @llvm.vector.reduce.fmaximum({})",
    ),
}

# Entries first, first + step, ... of a row. Lanes past either end repeat that end.
READ = """
define internal {V} @read.{T}.{n}(
  ptr %row, i64 %stride, i64 %first, i64 %step, i64 %size
) alwaysinline {{
  %gap = mul i64 %stride, %step
  %reach = mul i64 %step, {n}
  %end = add i64 %first, %reach
  %adjacent = icmp eq i64 %gap, 1
  %started = icmp sge i64 %first, 0
  %room = icmp sle i64 %end, %size
  %inside = and i1 %started, %room
  %easy = and i1 %adjacent, %inside
  br i1 %easy, label %whole, label %apart
whole:
  %at = getelementptr {T}, ptr %row, i64 %first
  %all = load {V}, ptr %at, align 1
  ret {V} %all
apart:
  %each = call {V} @gather.{T}.{n}(
    ptr %row, i64 %stride, i64 %first, i64 %step, i64 %size, i1 %inside
  )
  ret {V} %each
}}
define internal {V} @gather.{T}.{n}(
  ptr %row, i64 %stride, i64 %first, i64 %step, i64 %size, i1 %inside
) noinline {{
  %gap = mul i64 %stride, %step
  %skip = mul i64 %stride, %first
  %at0 = getelementptr {T}, ptr %row, i64 %skip
  %last = sub i64 %size, 1
  %index0 = add i64 %first, 0
  br i1 %inside, label %even, label %edge
even:
  %two = icmp eq i64 %gap, 2
  br i1 %two, label %pairs, label %any
pairs:
  %low = load {V}, ptr %at0, align 1
  %later = getelementptr {T}, ptr %at0, i64 {last}
  %high = load {V}, ptr %later, align 1
  %both = shufflevector {V} %low, {V} %high, <{n} x i32> <{alternate}>
  ret {V} %both
any:
  %x0 = freeze {V} poison
  {strided}
  ret {V} %x{n}
edge:
  %y0 = freeze {V} poison
  {clamped}
  ret {V} %y{n}
}}
"""
STRIDED = """
  %a{k} = load {T}, ptr %at{k}
  %x{next} = insertelement {V} %x{k}, {T} %a{k}, i32 {k}
  %at{next} = getelementptr {T}, ptr %at{k}, i64 %gap"""
CLAMPED = """
  %least{k} = call i64 @llvm.smax(i64 %index{k}, i64 0)
  %most{k} = call i64 @llvm.smin(i64 %least{k}, i64 %last)
  %offset{k} = mul i64 %most{k}, %stride
  %place{k} = getelementptr {T}, ptr %row, i64 %offset{k}
  %b{k} = load {T}, ptr %place{k}
  %y{next} = insertelement {V} %y{k}, {T} %b{k}, i32 {k}
  %index{next} = add i64 %index{k}, %step"""

# The lanes that lie inside a row.
WRITE = """
define internal void @write.{T}.{n}(
  {V} %x, ptr %row, i64 %stride, i64 %first, i64 %size
) alwaysinline {{
  %left = sub i64 %size, %first
  %skip = mul i64 %first, %stride
  %at = getelementptr {T}, ptr %row, i64 %skip
  %adjacent = icmp eq i64 %stride, 1
  %room = icmp sge i64 %left, {n}
  %easy = and i1 %adjacent, %room
  br i1 %easy, label %whole, label %apart
whole:
  store {V} %x, ptr %at, align 1
  ret void
apart:
  call void @scatter.{T}.{n}({V} %x, ptr %at, i64 %stride, i64 %left)
  ret void
}}
define internal void @scatter.{T}.{n}({V} %x, ptr %at0, i64 %stride, i64 %left) noinline {{
  {scattered}
  br label %done
done:
  ret void
}}
"""
WRITE_COMPLEX = """
define internal void @write_complex.{T}.{n}(
  {V} %re, {V} %im, ptr %row, i64 %stride, i64 %first, i64 %size
) alwaysinline {{
  %left = sub i64 %size, %first
  %skip = mul i64 %first, %stride
  %at = getelementptr {T}, ptr %row, i64 %skip
  %adjacent = icmp eq i64 %stride, 2
  %room = icmp sge i64 %left, {n}
  %easy = and i1 %adjacent, %room
  br i1 %easy, label %whole, label %apart
whole:
  %pairs = shufflevector {V} %re, {V} %im, <{twice} x i32> <{interleaved}>
  store <{twice} x {T}> %pairs, ptr %at, align 1
  ret void
apart:
  %next = getelementptr {T}, ptr %at, i64 1
  call void @scatter.{T}.{n}({V} %re, ptr %at, i64 %stride, i64 %left)
  call void @scatter.{T}.{n}({V} %im, ptr %next, i64 %stride, i64 %left)
  ret void
}}
"""
SCATTERED = """
  %a{k} = extractelement {V} %x, i32 {k}
  store {T} %a{k}, ptr %at{k}
  %at{next} = getelementptr {T}, ptr %at{k}, i64 %stride
  %more{k} = icmp sgt i64 %left, {next}
  br i1 %more{k}, label %lane{next}, label %done
lane{next}:"""

# The value with `rank` others under it, a bit at a time. As a signed whole number, a real one keeps
# its order once the other bits of a negative one are flipped. The row is padded.
RANKED = """
define internal {T} @ranked.{T}.{n}(ptr %row, i64 %size, i64 %rank) noinline {{
start:
  br label %guess
guess:
  %found = phi {I} [{least}, %start], [%better, %judge]
  %bit = phi {I} [{least}, %start], [%lower, %judge]
  %key = add {I} %found, %bit
  %bound = call {T} @unkey.{T}.{n}({I} %key)
  %bound.1 = insertelement {V} poison, {T} %bound, i32 0
  %bounds = shufflevector {V} %bound.1, {V} poison, <{n} x i32> zeroinitializer
  %size.1 = trunc i64 %size to i32
  br label %count
count:
  %i = phi i32 [0, %guess], [%next, %count]
  %counts = phi <{n} x i32> [zeroinitializer, %guess], [%counted, %count]
  %at = getelementptr {T}, ptr %row, i32 %i
  %x = load {V}, ptr %at, align 1
  %under = fcmp olt {V} %x, %bounds
  %inside = call <{n} x i1> @llvm.get.active.lane.mask(i32 %i, i32 %size.1)
  %both = and <{n} x i1> %under, %inside
  %minus = sext <{n} x i1> %both to <{n} x i32>
  %counted = sub <{n} x i32> %counts, %minus
  %next = add i32 %i, {n}
  %more = icmp slt i32 %next, %size.1
  br i1 %more, label %count, label %judge
judge:
  %total = call i32 @llvm.vector.reduce.add(<{n} x i32> %counted)
  %total.1 = zext i32 %total to i64
  %few = icmp sle i64 %total.1, %rank
  %number = icmp sle {I} %key, {infinity}
  %keep = and i1 %few, %number
  %better = select i1 %keep, {I} %key, {I} %found
  %lower = lshr {I} %bit, 1
  %again = icmp ne {I} %lower, 0
  br i1 %again, label %guess, label %done
done:
  %value = call {T} @unkey.{T}.{n}({I} %better)
  ret {T} %value
}}
define internal {T} @unkey.{T}.{n}({I} %key) alwaysinline {{
  %sign = ashr {I} %key, {top}
  %flips = lshr {I} %sign, 1
  %bits = xor {I} %key, %flips
  %value = bitcast {I} %bits to {T}
  ret {T} %value
}}
"""

# LLVM would call the C library for each lane. eˣ = 2ᵏ eʳ, with k the whole number nearest to
# x / log 2. Adding 1.5 · 2²³ leaves it in the last bits. 2ᵏ is two factors, since it may not exist.
EXP = """
define internal {V} @exp.{T}.{n}({V} %given) alwaysinline {{
  %low = fcmp olt {V} %given, <-110>
  %raised = select <{n} x i1> %low, {V} <-110>, {V} %given
  %high = fcmp ogt {V} %raised, <90>
  %x = select <{n} x i1> %high, {V} <90>, {V} %raised
  %shifted = call {V} @llvm.fmuladd({V} %x, {V} <1.4426950409>, {V} <12582912>)
  %k = fsub {V} %shifted, <12582912>
  %rough = call {V} @llvm.fmuladd({V} %k, {V} <-0.693359375>, {V} %x)
  %r = call {V} @llvm.fmuladd({V} %k, {V} <0.00021219444005>, {V} %rough)
  {series}
  %bits = bitcast {V} %shifted to {W}
  %power = sub {W} %bits, splat (i32 1262485250)
  %half = lshr {W} %power, splat (i32 1)
  %rest = sub {W} %power, %half
  %half.1 = shl {W} %half, splat (i32 23)
  %rest.1 = shl {W} %rest, splat (i32 23)
  %first = bitcast {W} %half.1 to {V}
  %second = bitcast {W} %rest.1 to {V}
  %partly = fmul {V} %term0, %first
  %y = fmul {V} %partly, %second
  ret {V} %y
}}
"""
# x = 2ᵏ m with m between √½ and √2, and log m = 2 artanh((m − 1) / (m + 1)).
LOG = """
define internal {V} @log.{T}.{n}({V} %given) alwaysinline {{
  %small = fcmp olt {V} %given, <1e-30>
  %raised = fmul {V} %given, <16777216>
  %x = select <{n} x i1> %small, {V} %raised, {V} %given
  %bits = bitcast {V} %x to {W}
  %above = sub {W} %bits, splat (i32 1060439283)
  %power = ashr {W} %above, splat (i32 23)
  %power.1 = shl {W} %power, splat (i32 23)
  %bits.1 = sub {W} %bits, %power.1
  %m = bitcast {W} %bits.1 to {V}
  %less = fsub {V} %m, <1>
  %more = fadd {V} %m, <1>
  %s = fdiv {V} %less, %more
  %r = fmul {V} %s, %s
  {series}
  %k.1 = sitofp {W} %power to {V}
  %excess = select <{n} x i1> %small, {V} <24>, {V} <0>
  %k = fsub {V} %k.1, %excess
  %near = fmul {V} %s, %term0
  %usual = call {V} @llvm.fmuladd({V} %k, {V} <0.69314718056>, {V} %near)
  %finite = fcmp olt {V} %given, <inf>
  %or.large = select <{n} x i1> %finite, {V} %usual, {V} %given
  %zero = fcmp oeq {V} %given, <0>
  %or.zero = select <{n} x i1> %zero, {V} <-inf>, {V} %or.large
  %negative = fcmp olt {V} %given, <0>
  %y = select <{n} x i1> %negative, {V} <nan>, {V} %or.zero
  ret {V} %y
}}
"""
SERIES = {  # in r
    "exp": (EXP, [1 / math.factorial(k) for k in range(8)]),
    "log": (LOG, [2 / (2 * k + 1) for k in range(5)]),
}


def define(routines: set[tuple[str, str, int]]) -> str:
    """The text of each @name.type.lanes, and of what it calls."""
    called = {("write", type, lanes) for name, type, lanes in routines if name == "write_complex"}
    return "".join(_text(*routine) for routine in sorted(routines | called))


def _text(name: str, type: str, lanes: int) -> str:
    fields = {"T": type, "V": (vector := f"<{lanes} x {type}>"), "n": lanes, "last": lanes - 1}
    if name == "ranked":
        top, infinity = (31, 0x7F8 << 20) if type == "float" else (63, 0x7FF << 52)
        return RANKED.format(**fields, I=f"i{top + 1}", top=top, least=-1 << top, infinity=infinity)
    if name in SERIES:
        (text, (*factors, last)), lines = SERIES[name], []
        so_far = f"<{last}>"
        for k, factor in reversed([*enumerate(factors)]):
            terms = ", ".join(f"{vector} {x}" for x in (so_far, "%r", f"<{factor}>"))
            lines.append(f"{(so_far := f'%term{k}')} = call {vector} @llvm.fmuladd({terms})")
        text = text.format(**fields, W=f"<{lanes} x i32>", series="\n".join(lines))
        # A number in angle brackets is that number in every lane.
        return re.sub(r"<(\S+)>", lambda n: f"splat ({type} {constant(float(n[1]), type)})", text)
    each = {
        key: "".join(text.format(**fields, k=k, next=k + 1) for k in range(lanes))
        for key, text in (("strided", STRIDED), ("clamped", CLAMPED), ("scattered", SCATTERED))
    }
    alternate = ", ".join(f"i32 {2 * k + (2 * k >= lanes)}" for k in range(lanes))
    interleaved = ", ".join(f"i32 {k // 2 + k % 2 * lanes}" for k in range(2 * lanes))
    text = {"read": READ, "write": WRITE, "write_complex": WRITE_COMPLEX}[name]
    return text.format(
        **fields, **each, alternate=alternate, interleaved=interleaved, twice=2 * lanes
    )


def constant(value: float, type: str) -> str:
    """As LLVM writes it. For whole numbers, minus infinity stands for the least."""
    if type in ("float", "double"):
        rounded = ctypes.c_float(value).value if type == "float" else value
        return f"0x{struct.pack('>d', rounded).hex()}"
    return str(bool(value)).lower() if type == "i1" else str(int(max(value, -(2**63))))
