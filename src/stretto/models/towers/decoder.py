"""What a tower changes in its decoder's ops. For a prompt without pictures, no bit changes."""

from dataclasses import replace

from stretto.graph.attention import Attention, Rope, Rotations
from stretto.graph.ops import Op
from stretto.graph.pictures import IsText, MropeOffsets, PictureEmbed
from stretto.graph.program import rewritten
from stretto.models.config import Config
from stretto.models.towers.tower import Tower


def with_pictures(logits: Op, config: Config, tower: Tower) -> Op:
    """The decoder's logits, built anew so that a picture's embeddings can take tokens' places."""
    bidirectional = tower.bidirectional_layers(config)
    size = config.hidden_size
    layer = 0  # Ops are visited in the order in which they were built, so layer after layer.

    def layer_input(x: Op) -> Op:
        if layer > len(tower.deepstack_layers):
            return x
        x = replace(x, enters_layer=None)
        if layer == 0:
            x *= IsText()
        x += PictureEmbed(layer * size, size)
        x.mark_layer_input(layer)
        return x

    def changed(op: Op) -> Op:
        nonlocal layer
        if op.enters_layer is not None:
            layer = op.enters_layer
            return layer_input(op)
        if isinstance(op, Attention) and bidirectional[layer]:
            return replace(op, sees_whole_pictures=True)
        if isinstance(op, Rotations):
            axes = tower.mrope_axes(config, len(op.frequencies))
            if axes is not None:  # Rotating the cosines and sines adds the angles.
                return Rope(op, MropeOffsets(op.frequencies, axes), op.width, interleaved=False)
        return op

    return rewritten(logits, changed)
