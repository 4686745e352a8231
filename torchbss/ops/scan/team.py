"""LLVM code by which several threads share one stream, each taking a part of its bins.

For a round of sums over bins, they post their terms on a board and meet. Each then adds up the
whole rows itself, so the result does not depend on their number.
"""

from ..cpu.simd import LANES

BUFFERS = "state", "input", "output", "scratch", "board"  # Each thread has its own scratch space.
# What `frame` takes after its buffers: its own bins, a counter for the team, and the team's size.
SHARE = "i64 %first_bin, i64 %end_bin, ptr %gate, i64 %parts"
MEET = "call void @meet(ptr %gate, i64 %parts)"
SPINS = 1000  # looks at the counter, after which a thread lets others have its core

ROUTINES = """
define internal void @meet(ptr %gate, i64 %parts) noinline {{
  %alone = icmp eq i64 %parts, 1
  br i1 %alone, label %done, label %arrive
arrive:
  %ticket = atomicrmw add ptr %gate, i64 1 acq_rel
  %place = urem i64 %ticket, %parts
  %round = sub i64 %ticket, %place
  %full = add i64 %round, %parts
  br label %look
look:
  %spins = phi i32 [0, %arrive], [%more, %wait], [0, %yield]
  %count = load atomic i64, ptr %gate acquire, align 8
  %all = icmp uge i64 %count, %full
  br i1 %all, label %done, label %wait
wait:
  %more = add i32 %spins, 1
  %patient = icmp slt i32 %more, {spins}
  br i1 %patient, label %look, label %yield
yield:
  call i32 @torchbss_sched_yield()
  br label %look
done:
  ret void
}}
define internal <{lanes} x float> @pool(ptr %row, i32 %bins) noinline {{
  br label %add
add:
  %f = phi i32 [0, %0], [%next, %add]
  %sum = phi {wide} [zeroinitializer, %0], [%new, %add]
  %inside = call <{width} x i1> @llvm.get.active.lane.mask(i32 %f, i32 %bins)
  %at = getelementptr float, ptr %row, i32 %f
  %x = call {wide} @llvm.masked.load(ptr %at, i32 4, <{width} x i1> %inside, {wide} zeroinitializer)
  %new = fadd {wide} %sum, %x
  %next = add i32 %f, {width}
  %more = icmp slt i32 %next, %bins
  br i1 %more, label %add, label %done
done:
  %total = call reassoc float @llvm.vector.reduce.fadd(float 0.0, {wide} %new)
  %one = insertelement <1 x float> poison, float %total, i32 0
  %all = shufflevector <1 x float> %one, <1 x float> poison, <{lanes} x i32> zeroinitializer
  ret <{lanes} x float> %all
}}
declare i32 @torchbss_sched_yield()
declare i32 @torchbss_omp_get_num_threads()
""".format(spins=SPINS, lanes=LANES, width=4 * LANES, wide=f"<{4 * LANES} x float>")
