# mypy: disable-error-code="no-untyped-def,assignment,var-annotated,annotation-unchecked"
"""How the GPU's programs are declared, and how they read and write rows.

Memory is passed as plain 64-bit addresses, so one compilation serves every d and alignment.
`table` holds the addresses of the rows and, where rows are mixed, their weights after.
"""

import inspect

import triton
import triton.language as tl


def program(function):
    """Compile for the constants alone, never for the value of an argument."""
    arguments = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=arguments)


@triton.jit
def pointer(address, KIND: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(KIND))


@triton.jit
def block_of(index, BLOCK: tl.constexpr):
    return index.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def read(table, entry, columns, mask, KIND: tl.constexpr):
    """Columns of the row that an entry of the table names, in float32 or wider."""
    row = pointer(tl.load(pointer(table, tl.int64) + entry), KIND)
    values = tl.load(row + columns, mask != 0, 0.0)  # Triton 3.9's interpreter widens some masks
    return values if tl.float64 == KIND else values.to(tl.float32)


@triton.jit
def write(address, columns, values, mask, KIND: tl.constexpr):
    if tl.float64 != KIND:
        values = values.to(tl.float32)
    tl.store(pointer(address, KIND) + columns, values.to(KIND), mask=mask)
