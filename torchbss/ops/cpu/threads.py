"""Run a Numba function over many tasks on torch's own OpenMP threads."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_INT, _INDEX, _POINTER = cgutils.int32_t, cgutils.intp_t, cgutils.voidptr_t


def _openmp(builder: ir.IRBuilder, name: str, result: ir.Type, *inputs: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in inputs])
    function = cgutils.get_or_insert_function(builder.module, kind, f"torchbss_{name}")
    return builder.call(function, inputs)


def _define(module: ir.Module, *inputs: ir.Type) -> ir.IRBuilder:
    name = module.get_unique_name("worker")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), inputs), name)
    function.linkage = "internal"
    return ir.IRBuilder(function.append_basic_block())


@intrinsic
def parallel_for(typer: Any, threads: Any, tasks: Any, task: Any, arguments: Any) -> Any:
    """Call task(index, *arguments) for every index below `tasks`.

    A thread gets the same share in every call, so its part of the data stays in its own cache.
    """
    call = task.get_call_type(typer, (types.intp, *arguments), {})

    def define_share(context: Any, module: ir.Module, job_type: ir.Type) -> ir.Function:
        """share(job, rank, size) runs the tasks of one thread among `size`."""
        compiled = task.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        builder = _define(module, job_type.as_pointer(), _INDEX, _INDEX)
        job, rank, size = builder.function.args
        _, total, shared = cgutils.unpack_tuple(builder, builder.load(job), 3)
        ranks = rank, builder.add(rank, _INDEX(1))
        first, end = (builder.sdiv(builder.mul(total, k), size) for k in ranks)
        with cgutils.for_range(builder, end, start=first) as loop:
            values = [loop.index, *cgutils.unpack_tuple(builder, shared, len(arguments))]
            status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, call, values)
            with builder.if_then(status.is_error):
                builder.store(cgutils.true_bit, cgutils.gep_inbounds(builder, job, 0, 0))
        builder.ret_void()
        return builder.function

    def define_member(share: ir.Function) -> ir.Function:
        """member(job) is what OpenMP starts on each thread."""
        builder = _define(share.module, share.args[0].type)
        names = "omp_get_thread_num", "omp_get_num_threads"
        place = [builder.sext(_openmp(builder, name, _INT), _INDEX) for name in names]
        builder.call(share, [*builder.function.args, *place])
        builder.ret_void()
        return builder.function

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, values: Sequence[ir.Value]) -> Any:
        threads, tasks, _, shared = values
        fields = cgutils.make_anonymous_struct(builder, [cgutils.false_bit, tasks, shared])
        job = cgutils.alloca_once_value(builder, fields)  # (failed, tasks, arguments)
        share = define_share(context, builder.module, fields.type)
        several = [builder.icmp_signed(">", n, _INDEX(1)) for n in (threads, tasks)]
        with builder.if_else(builder.and_(*several)) as (together, alone):
            with together:
                work = [builder.bitcast(p, _POINTER) for p in (define_member(share), job)]
                size = builder.trunc(threads, _INT)
                _openmp(builder, "GOMP_parallel", ir.VoidType(), *work, size, _INT(0))
            with alone:
                builder.call(share, [job, _INDEX(0), _INDEX(1)])
        with builder.if_then(builder.load(cgutils.gep_inbounds(builder, job, 0, 0))):
            # Allocating scratch space is the only thing in a task that can fail.
            context.call_conv.return_user_exc(builder, MemoryError, ("out of memory",))
        return context.get_dummy_value()

    return types.void(types.intp, types.intp, task, arguments), codegen
