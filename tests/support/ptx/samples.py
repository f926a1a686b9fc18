"""Writing small kernels in PTX by hand."""

_FRAME = """
.version 7.0
.target sm_80
.address_size 64
.visible .entry kernel(.param .u64 first, .param .u64 second)
{{
    .reg .pred %p<9>;
    .reg .b16 %h<9>;
    .reg .b32 %r<32>, %thread, %block;
    .reg .b64 %d<9>, %x, %y, %s, %xs, %ys, %ss, %step;
    .shared .align 16 .b8 tile[2048];
    ld.param.u64 %xs, [first];
    ld.param.u64 %ys, [second];
    mov.u64 %ss, tile;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mul.wide.u32 %step, %thread, {stride};
    add.s64 %x, %xs, %step;
    add.s64 %y, %ys, %step;
    add.s64 %s, %ss, %step;
    {body}
    ret;
}}
"""


def kernel(body, stride=4):
    """A kernel of two arrays, which start at %xs and %ys, and a shared tile at %ss.

    %x, %y and %s point to the thread's own `stride` bytes of each.
    """
    return _FRAME.format(body=body, stride=stride)
