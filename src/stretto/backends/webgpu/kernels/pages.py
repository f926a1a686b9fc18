"""How the KV cache lies on the device, and how a shader reads it.

Each layer has one buffer of 32-bit words for each kind of page that it keeps. Within a page, each
head has its keys and then its values. As f16, keys lie as [pair of channels][position] and values
as [position][pair of channels], so that no two rows write to one word. Quantised pages have the
same layout as on the CPU (layout/pages.py).
"""

from dataclasses import dataclass

from stretto.backends.gpu.arrays import Stored
from stretto.backends.layout.pages import KVPanel, PageLayout
from stretto.backends.webgpu.kernels.functions import table_look_up
from stretto.backends.webgpu.kernels.templates import ceil_div, each, wgsl
from stretto.backends.webgpu.shader import Shader
from stretto.formats.blocks import EACH_BYTE
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.step import PAGE

SCALE_WORDS = PAGE // 2  # that hold one f16 scale for each position of a page
_ALIGNMENT_WORDS = 16  # A quantised panel is padded to 64 bytes.


def pairs_in(panel: KVPanel) -> int:
    """The words that one position takes as f16. Its channels are padded to whole quads."""
    return 2 * ceil_div(panel.size, 4)


def words_in(panel: KVPanel) -> int:
    """The words that one head's keys or values take in a page."""
    if panel.format.is_float:
        return pairs_in(panel) * PAGE
    return ceil_div(panel.bytes, 4 * _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS


def scales_offset(panel: KVPanel) -> int:
    """The word of a quantised panel at which its codes end and its scales begin."""
    return panel.runs * panel.format.bits * PAGE


def means_offset(panel: KVPanel) -> int:
    """The word of a quantised panel at which its scales end and the channels' means begin."""
    return scales_offset(panel) + SCALE_WORDS * panel.groups


# An entry that has left its window is negative. It is read as page 0, and then masked.
_PAGE_ADDRESS = """
fn ${name}_at(span: i32, entry: i32, head: i32) -> i32 {
    return (max(word(word(span + SPAN_SIZE + $kind) + entry), 0) * $heads + head) * $head_words;
}
"""
_READERS = """
fn ${name}_key(panel_at: i32, position: i32, quad: i32) -> vec4f { $read_key }
fn ${name}_value(head_at: i32, quad: i32, channel: i32) -> vec4f { $read_value }
"""
# The means are signed bytes behind one f16 scale, so each quad of them straddles two words.
_ADD_MEANS = """
    let means = ($array[panel_at + $offset + quad] >> 16u)
        | ($array[panel_at + $offset + quad + 1] << 16u);
    let mean_scale = unpack2x16float($array[panel_at + $offset]).x / 128.0;
    return scaled + signed_bytes(bytes_of(means)) * mean_scale;
"""


@dataclass(frozen=True)
class Pages:
    """One layer's pages of one kind."""

    layout: PageLayout
    kind: CacheKind
    array: Stored

    @staticmethod
    def head_words(layout: PageLayout) -> int:
        """The words that one head takes in a page. A latent cache (MLA) has no separate values."""
        if layout.is_latent:
            return words_in(layout.keys)
        return words_in(layout.keys) + words_in(layout.values)

    def bind(self, shader: Shader, name: str, *, writes: bool = False) -> str:
        """Define `NAME_at(span, entry, head)`, a head's first word, and return the array's name."""
        shader.add(
            _PAGE_ADDRESS,
            name=name,
            kind=shader.builder.table_kinds.index(self.kind),
            heads=self.layout.heads,
            head_words=self.head_words(self.layout),
        )
        return shader.bind(self.array, "u32", writes=writes)

    def define_readers(self, shader: Shader, name: str) -> None:
        """Bind the pages, and define two functions that take a result of `NAME_at`.

        `NAME_key(at, position, quad)` gives four channels of one position's key.
        `NAME_value(at, quad, channel)` gives one channel of four positions' values.
        """
        array = self.bind(shader, name)
        keys = self.layout.keys
        values = self.layout.values
        if self.layout.is_latent:  # The value is the key's last channels.
            components = each(f"{name}_key(head_at, 4 * quad + @, i / 4)[i % 4],", 4)
            read_value = f"let i = channel + {keys.size - values.size}; return vec4f({components});"
        else:
            read_value = f"let panel_at = head_at + {words_in(keys)}; {_read_value(array, values)}"
        shader.add(_READERS, name=name, read_key=_read_key(array, keys), read_value=read_value)


def _decode_levels(array: str, panel: KVPanel, run: str, quad: str, lane: str) -> str:
    """Statements that define `levels`: four rows of a lane, as fractions of their scale."""
    format = panel.format
    statements = ["var joined = 0u;"]
    fields = []  # For each part of a code, highest first: the word that has it, and its width.
    for index, width in enumerate(format.fields):
        earlier_bits = sum(format.fields[:index])
        word_index = f"{run} * {format.bits} + {earlier_bits} + {quad} * {width} / 8"
        fields.append((f"{array}[panel_at + ({word_index}) * PAGE + {lane}]", width))
    if format.is_trellis:  # This is `formats.caches.subset`, for a whole run at once.
        branches, _ = fields.pop()
        statements.append(f"let branches = {branches};")
        fields += [("(branches ^ (branches << 2u))", 1), ("(branches << 1u)", 1)]
    for word, width in fields:
        mask = (2**width - 1) * EACH_BYTE
        bits = f"(({word} >> u32({quad} * {width} % 8)) & {mask}u)"
        statements.append(f"joined = (joined << {width}u) | {bits};")
    levels = table_look_up(format.levels) if format.levels else "signed_bytes(codes)"
    statements.append("let codes = bytes_of(joined);")
    statements.append(f"let levels = {levels} / 128.0;")
    return "\n".join(statements)


def _read_key(array: str, panel: KVPanel) -> str:
    if panel.format.is_float:
        pairs = each(f"unpack2x16float({array}[panel_at + (2 * quad + @) * PAGE + position]),", 2)
        return f"return vec4f({pairs});"
    scales_at = f"panel_at + {scales_offset(panel)} + quad / 8 % {panel.groups} * {SCALE_WORDS}"
    scale = f"unpack2x16float({array}[{scales_at} + position / 2])[position % 2]"
    text = _decode_levels(array, panel, run="quad / 8", quad="quad % 8", lane="position")
    text += f"let scaled = levels * {scale};"
    if panel.has_means:
        return text + wgsl(_ADD_MEANS, array=array, offset=means_offset(panel))
    return text + "return scaled;"


def _read_value(array: str, panel: KVPanel) -> str:
    if panel.format.is_float:
        word = f"{array}[panel_at + (4 * quad + @) * {pairs_in(panel)} + channel / 2]"
        components = each(f"unpack2x16float({word})[channel % 2],", 4)
        return f"return vec4f({components});"
    scales_at = f"panel_at + {scales_offset(panel)} + channel / 32 % {panel.groups} * {SCALE_WORDS}"
    scales = each(f"unpack2x16float({array}[{scales_at} + 2 * quad + @]),", 2)
    text = _decode_levels(array, panel, run="channel / 32", quad="quad", lane="channel % 32")
    return f"{text} return levels * vec4f({scales});"
