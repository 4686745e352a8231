"""The LLVM functions that the CPU's stages call, for each type of number."""

import ctypes
import struct

import torch

from ..cpu.simd import LANES

TYPES = {torch.bool: "i1", torch.long: "i64", torch.float32: "float", torch.double: "double"}
IN_MEMORY = TYPES | {torch.bool: "i8"}
# Over the lanes of a vector, by the kind of reduction and whether the numbers are real.
REDUCTIONS = {
    ("sum", False): "call {0} @llvm.vector.reduce.add(",
    ("sum", True): "call reassoc {0} @llvm.vector.reduce.fadd({0} 0.0,",
    ("max", False): "call {0} @llvm.vector.reduce.smax(",
    ("max", True): "call {0} @llvm.vector.reduce.fmaximum(",
}

# Entries first, first + step, ... of a row. Lanes past either end repeat that end.
READ = """
define internal {V} @read.{T}(ptr %row, i64 %stride, i64 %first, i64 %step, i64 %size) alwaysinline {{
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
  %each = call {V} @gather.{T}(ptr %row, i64 %stride, i64 %first, i64 %step, i64 %size, i1 %inside)
  ret {V} %each
}}
define internal {V} @gather.{T}(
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
define internal void @write.{T}({V} %x, ptr %row, i64 %stride, i64 %first, i64 %size) alwaysinline {{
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
  call void @scatter.{T}({V} %x, ptr %at, i64 %stride, i64 %left)
  ret void
}}
define internal void @scatter.{T}({V} %x, ptr %at0, i64 %stride, i64 %left) noinline {{
  {scattered}
  br label %done
done:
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
define internal {T} @ranked.{T}(ptr %row, i64 %size, i64 %rank) noinline {{
start:
  br label %guess
guess:
  %found = phi {I} [{least}, %start], [%better, %judge]
  %bit = phi {I} [{least}, %start], [%lower, %judge]
  %key = add {I} %found, %bit
  %bound = call {T} @unkey.{T}({I} %key)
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
  %value = call {T} @unkey.{T}({I} %better)
  ret {T} %value
}}
define internal {T} @unkey.{T}({I} %key) alwaysinline {{
  %sign = ashr {I} %key, {top}
  %flips = lshr {I} %sign, 1
  %bits = xor {I} %key, %flips
  %value = bitcast {I} %bits to {T}
  ret {T} %value
}}
"""


def define(name: str, type: str) -> str:
    """The text of @name.type."""
    fields = {"T": type, "V": f"<{LANES} x {type}>", "n": LANES, "last": LANES - 1}
    if name == "ranked":
        top, infinity = (31, 0x7F8 << 20) if type == "float" else (63, 0x7FF << 52)
        return RANKED.format(**fields, I=f"i{top + 1}", top=top, least=-1 << top, infinity=infinity)
    lanes = {
        key: "".join(text.format(**fields, k=k, next=k + 1) for k in range(LANES))
        for key, text in (("strided", STRIDED), ("clamped", CLAMPED), ("scattered", SCATTERED))
    }
    alternate = ", ".join(f"i32 {2 * k + (2 * k >= LANES)}" for k in range(LANES))
    return (READ if name == "read" else WRITE).format(**fields, **lanes, alternate=alternate)


def constant(value: float, type: str) -> str:
    """As LLVM writes it. For whole numbers, minus infinity stands for the least."""
    if type in ("float", "double"):
        rounded = ctypes.c_float(value).value if type == "float" else value
        return f"0x{struct.pack('>d', rounded).hex()}"
    return str(bool(value)).lower() if type == "i1" else str(int(max(value, -(2**63))))
