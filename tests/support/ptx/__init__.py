"""An interpreter of PTX, which also finds the faults that a real GPU would let pass.

`syntax` parses a module and `assembler` turns it into threaded code: a list of records, each of
which names a native handler and its operands. A handler executes one spelling of an opcode for a
whole warp. The handlers (`arithmetic`, `collectives`, `accesses`) and the `scheduler` are written
in the vector language, and `machine` holds the memory that they work on.

The interpreter refuses any instruction or modifier that it does not know. That includes floating
point whose result the manual leaves open: `.approx`, and `add` or `mul` without `.rn`.
"""
