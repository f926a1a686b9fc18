"""The generators of WGSL for each op.

Conventions that hold in every kernel:

- `t` is the thread's index in its workgroup, `group` is the workgroup's place in the grid, and
  `THREADS` is the size of the workgroup.
- Every index is an i32. A name that ends in `_at` is an index into a buffer. WebGPU keeps each
  access within its buffer.
- A quad is four consecutive values, which fill one `vec4`.
- In a template, `$name` is filled in by Python, and a line behind `each(N)` is unrolled
  (see templates.py).
"""
