"""Triton 3.9's interpreter, with a fault mended, with PTX, and without the work that it repeats."""

from dataclasses import replace

import ptx
import triton.language as tl
from triton.runtime import interpreter

BUILDER, SEMANTIC = interpreter.interpreter_builder, interpreter.interpreter_semantic
COMPUTED_AS_THEY_ARE = {"fp32", "fp64", "int32", "int64"}


def patch():
    BUILDER.create_inline_asm = ptx.run
    _keep_booleans()
    _patch_once_a_launch()
    _remember_types()
    # It works out every overflow, and outside its debug mode then ignores the result.
    BUILDER.options = replace(BUILDER.options, sanitize_overflow=False)


def _keep_booleans():
    """It broadcasts a scalar condition as integers, and then rejects them as a mask."""
    splat = BUILDER.create_splat

    def keeping_booleans(kind, scalar):
        block = splat(kind, scalar)
        block.data = block.data != 0 if scalar.data.dtype == bool else block.data
        return block

    BUILDER.create_splat = keeping_booleans


def _patch_once_a_launch():
    """It patches the language anew for every inner call."""
    scope, patched = interpreter._LangPatchScope, {}
    patch_language, restore = interpreter._patch_lang, scope.restore

    def once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    interpreter._patch_lang = once
    scope.restore = lambda self: (patched.clear(), restore(self))


def _remember_types():
    """It derives the same few types anew for every operation."""
    fields, blocks, arrays = {}, {}, {}
    init, promoted = tl.tensor.__init__, SEMANTIC.binary_op_type_checking_impl
    numpy_type, block_type = interpreter._get_np_dtype, tl.block_type

    def new_tensor(self, handle, kind):
        if kind.name not in fields:
            init(self, handle, kind)
            fields[kind.name] = vars(self).copy()
        vars(self).update(fields[kind.name], handle=handle)

    def operands(a, b, *others, **keywords):
        alike = type(a) is type(b) is tl.tensor and a.type.name == b.type.name
        if alike and a.dtype.name in COMPUTED_AS_THEY_ARE:
            return a, b
        return promoted(a, b, *others, **keywords)

    def block_of(element, shape):
        if (key := (element.name, *shape)) not in blocks:
            blocks[key] = block_type(element, shape)
        return blocks[key]

    def array_type(kind):
        if kind.name not in arrays:
            arrays[kind.name] = numpy_type(kind)
        return arrays[kind.name]

    tl.tensor.__init__, SEMANTIC.binary_op_type_checking_impl = new_tensor, operands
    interpreter._get_np_dtype, BUILDER.get_block_ty = array_type, block_of
    block_type.with_element_ty = lambda self, element: block_of(element, self.shape)
