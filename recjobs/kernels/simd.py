"""The SIMD microkernel of the CPU top-k search: it filters a panel of items against a few users' score thresholds.

Scores are integer dot products that are accumulated and compared in registers, and never stored. Quantized vectors are
packed into 32-bit words, and one instruction multiplies a user's word by the corresponding word of `LANES` items:

- with AVX-512 VNNI, a word is four 8-bit values and the instruction is `vpdpbusd`;
- otherwise a word is two int16 values and LLVM selects the instruction (`vpmaddwd` on x86).
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_VNNI = "+avx512vnni" in _CPU_FEATURES.split(",")

# The PANEL_ROWS x PANEL_ITEMS accumulators must fit in registers: 24 of AVX-512's 32, or 8 of AVX2's 16.
LANES, PANEL_ROWS, PANEL_ITEMS = (16, 6, 64) if HAS_VNNI else (8, 4, 16)
ITEM_DTYPE, USER_DTYPE = (np.uint8, np.int8) if HAS_VNNI else (np.int16, np.int16)

_WORD = ir.IntType(32)
_MASK = ir.IntType(64)
_VECTOR = ir.VectorType(_WORD, LANES)


def _emit_shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(_VECTOR, list(lanes)))


def _emit_broadcast(builder: Any, array: Any, index: Any) -> Any:
    word = builder.load(builder.gep(array, [index]))
    return _emit_shuffle(builder, builder.insert_element(_VECTOR(None), word, _WORD(0)), [0] * LANES)


def _emit_multiply_add(builder: Any, sums: Any, items: Any, user: Any) -> Any:
    if HAS_VNNI:
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        instruction = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512.vpdpbusd.512")
        return builder.call(instruction, [sums, items, user])
    int16s, int32s = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_WORD, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(words, int16s), int32s) for words in (items, user)))
    even, odd = (_emit_shuffle(builder, products, range(start, 2 * LANES, 2)) for start in (0, 1))
    return builder.add(sums, builder.add(even, odd))


@intrinsic
def filter_panel(_: Any, items: Any, panel: Any, users: Any, row: Any, thresholds: Any, masks: Any) -> Any:
    """Set bit `i` of `masks[r]` if `items[panel, :, i] @ users[row + r] >= thresholds[r]`. Return whether any is set.

    All arrays are contiguous: `items` is int32 [panels, words, PANEL_ITEMS], `users` is int32 [rows, words],
    `thresholds` is int32 [PANEL_ROWS] and `masks` is uint64 [PANEL_ROWS].
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        items, users, thresholds, masks = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 2, 4, 5)
        )
        panel, row, word_count = arguments[1], arguments[3], builder.extract_value(users.shape, 1)
        intp, columns = word_count.type, range(PANEL_ITEMS // LANES)
        sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in columns] for _ in range(PANEL_ROWS)]

        with cgutils.for_range(builder, word_count) as loop:
            item_offset = builder.mul(builder.add(builder.mul(panel, word_count), loop.index), intp(PANEL_ITEMS))
            pointer = builder.bitcast(builder.gep(items.data, [item_offset]), _VECTOR.as_pointer())
            item_words = [builder.load(builder.gep(pointer, [intp(c)]), align=4) for c in columns]
            for r in range(PANEL_ROWS):
                user_offset = builder.add(builder.mul(builder.add(row, intp(r)), word_count), loop.index)
                user_word = _emit_broadcast(builder, users.data, user_offset)
                for total, words in zip(sums[r], item_words, strict=True):
                    builder.store(_emit_multiply_add(builder, builder.load(total), words, user_word), total)

        union = _MASK(0)
        for r in range(PANEL_ROWS):
            threshold, mask = _emit_broadcast(builder, thresholds.data, intp(r)), _MASK(0)
            for c, total in enumerate(sums[r]):
                bits = builder.bitcast(builder.icmp_signed(">=", builder.load(total), threshold), ir.IntType(LANES))
                mask = builder.or_(mask, builder.shl(builder.zext(bits, _MASK), _MASK(c * LANES)))
            builder.store(mask, builder.gep(masks.data, [intp(r)]))
            union = builder.or_(union, mask)
        return builder.icmp_unsigned("!=", union, _MASK(0))

    return types.boolean(items, types.intp, users, types.intp, thresholds, masks), generate_code


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.true_bit)
