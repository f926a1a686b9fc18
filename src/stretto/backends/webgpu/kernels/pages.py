"""How keys and values lie on the device, and how a shader reads them.

Each layer has a buffer for each of its windows. As f16, keys are [pair of channels][position] and
values [position][pair of channels], so no two rows write to one word. Packed panels are the CPU's.
"""

from dataclasses import dataclass

from stretto.backends.gpu.arrays import Stored
from stretto.backends.layout.pages import KVPanel, PageLayout
from stretto.backends.webgpu.kernels.functions import table_look_up
from stretto.backends.webgpu.shader import Shader, each, groups, wgsl
from stretto.formats.blocks import EACH_BYTE
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.step import PAGE


def pairs_in(panel: KVPanel) -> int:
    return 2 * groups(panel.size, 4)


def words_in(panel: KVPanel) -> int:
    return pairs_in(panel) * PAGE if panel.format.is_float else groups(panel.bytes, 64) * 16


def code_words(panel: KVPanel) -> int:
    return panel.runs * panel.format.bits * PAGE


@dataclass(frozen=True)
class Pages:
    layout: PageLayout
    kind: CacheKind
    array: Stored

    @staticmethod
    def head_words(layout: PageLayout) -> int:
        return words_in(layout.keys) + words_in(layout.values) * (not layout.is_latent)

    @property
    def page_bytes(self) -> int:
        return 4 * self.layout.heads * self.head_words(self.layout)

    def bind(self, shader: Shader, name: str, *, writes: bool = False) -> str:
        """Defines `name_at(span, entry, head)`, the first word of a head's page."""
        shader.add(
            """fn ${name}_at(span: i32, entry: i32, head: i32) -> i32 {
    return (max(word(word(span + OF_SIZE + $window) + entry), 0) * $heads + head) * $words;
}
""",
            name=name,
            window=shader.builder.kinds.index(self.kind),
            heads=self.layout.heads,
            words=self.head_words(self.layout),
        )
        return shader.bind(self.array, "u32", writes=writes)

    def read(self, shader: Shader, name: str) -> None:
        """Also `name_key(at, position, quad)` and `name_value(at, quad, channel)`: four of each."""
        array, layout = self.bind(shader, name), self.layout
        keys, values = layout.keys, layout.values
        if layout.is_latent:
            value = f"let i = channel + {keys.size - values.size};"
            value += f"return vec4f({each(f'{name}_key(at, 4 * quad + @, i / 4)[i % 4],', 4)});"
        else:
            value = f"let first = at + {words_in(keys)}; {_values(array, values)}"
        shader.add(_READERS, name=name, key=_keys(array, keys), value=value)


_READERS = """
fn ${name}_key(first: i32, position: i32, quad: i32) -> vec4f { $key }
fn ${name}_value(at: i32, quad: i32, channel: i32) -> vec4f { $value }
"""


def _levels(array: str, panel: KVPanel, run: str, quad: str, lane: str) -> str:
    """Statements that end in `levels`, as a share of the scale."""
    format, text, fields = panel.format, "var joined = 0u;", []
    for number, width in enumerate(format.fields):
        place = f"{run} * {format.bits} + {sum(format.fields[:number])} + {quad} * {width} / 8"
        fields.append((f"{array}[first + ({place}) * 32 + {lane}]", width))
    if format.is_trellis:
        text += f"let branches = {fields.pop()[0]};"
        fields += [("(branches ^ (branches << 2u))", 1), ("(branches << 1u)", 1)]
    for word, width in fields:
        mask = (2**width - 1) * EACH_BYTE
        text += (
            f"joined = (joined << {width}u) | (({word} >> u32({quad} * {width} % 8)) & {mask}u);"
        )
    levels = table_look_up(format.levels) if format.levels else "signed_bytes(codes)"
    return f"{text} let codes = bytes_of(joined); let levels = {levels} / 128.0;"


def _keys(array: str, panel: KVPanel) -> str:
    if panel.format.is_float:
        pairs = each(f"unpack2x16float({array}[first + (2 * quad + @) * 32 + position]),", 2)
        return f"return vec4f({pairs});"
    scales = f"first + {code_words(panel)} + quad / 8 % {panel.groups} * 16"
    text = _levels(array, panel, "quad / 8", "quad % 8", "position")
    text += (
        f"let scaled = levels * unpack2x16float({array}[{scales} + position / 2])[position % 2];"
    )
    return (
        text + wgsl(_MEANS, array=array, at=code_words(panel) + 16 * panel.groups)
        if panel.has_means
        else text + "return scaled;"
    )


_MEANS = """
    let means = ($array[first + $at + quad] >> 16u) | ($array[first + $at + quad + 1] << 16u);
    let step = unpack2x16float($array[first + $at]).x / 128.0;
    return scaled + signed_bytes(bytes_of(means)) * step;
"""


def _values(array: str, panel: KVPanel) -> str:
    if panel.format.is_float:
        word = f"{array}[first + (4 * quad + @) * {pairs_in(panel)} + channel / 2]"
        return f"return vec4f({each(f'unpack2x16float({word})[channel % 2],', 4)});"
    scales = f"first + {code_words(panel)} + channel / 32 % {panel.groups} * 16 + 2 * quad"
    text = _levels(array, panel, "channel / 32", "quad", "channel % 32")
    return f"{text} return levels * vec4f({each(f'unpack2x16float({array}[{scales} + @]),', 2)});"
