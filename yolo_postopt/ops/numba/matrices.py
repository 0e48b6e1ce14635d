"""Products of narrow float32 matrices.

Numba reaches BLAS only through SciPy, and OpenBLAS' threads spin beside a forward pass. Numba also keeps a row of sums
in memory; as an LLVM vector, it stays in registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic(prefer_literal=True)
def multiply_row(typing_context: Any, out: Any, factors: Any, matrix: Any, width: Any) -> Any:
    """Set `out` to the product of `factors` with `matrix`, which is flat, and has rows of the constant `width`.

    `factors` may have any stride. `out` and `matrix` are contiguous.
    """
    if not isinstance(width, types.IntegerLiteral) or out.layout != "C" or matrix.layout != "C":
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, left, right = (
            context.make_array(array_type)(context, builder, array)
            for array_type, array in zip(signature.args[:3], arguments, strict=False)
        )
        column_count = width.literal_value
        row_type = ir.VectorType(ir.FloatType(), column_count)
        index_type = ir.IntType(32)
        zeros = row_type(None)
        broadcast_mask = ir.VectorType(index_type, column_count)(None)  # selects lane 0 for every lane
        sums = cgutils.alloca_once_value(builder, zeros)
        with cgutils.for_range(builder, builder.extract_value(left.shape, 0)) as loop:
            factor = builder.load(cgutils.get_item_pointer(context, builder, factors, left, [loop.index]))
            vector = builder.insert_element(zeros, factor, index_type(0))
            address = builder.gep(right.data, [builder.mul(loop.index, loop.index.type(column_count))])
            row = builder.load(builder.bitcast(address, row_type.as_pointer()), align=4)
            product = builder.fmul(builder.shuffle_vector(vector, vector, broadcast_mask), row, flags=["contract"])
            builder.store(builder.fadd(builder.load(sums), product, flags=["contract"]), sums)
        builder.store(builder.load(sums), builder.bitcast(target.data, row_type.as_pointer()), align=4)

    return types.void(out, factors, matrix, width), generate_code
