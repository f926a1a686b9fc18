"""Our copies of GGUF's constants, against the `gguf` package."""

import gguf
from gguf import quants

from stretto.formats import constants


def test_the_constants_are_those_of_the_gguf_package():
    theirs = {int(kind): kind.name for kind in gguf.GGMLQuantizationType}
    assert theirs.items() <= constants.TYPE_NAMES.items()
    assert dict(constants.TokenType.__members__) == dict(gguf.TokenType.__members__)
    assert dict(constants.PoolingType.__members__) == dict(gguf.PoolingType.__members__)
    assert quants.IQ4_NL.kvalues == constants.IQ4_LEVELS
    assert quants.MXFP4.kvalues == constants.FP4_LEVELS
    for name, magnitudes in constants.GRID_MAGNITUDES.items():
        assert getattr(quants, name).grid_map == magnitudes
