"""A damaged model file is planned or refused, and never crashes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stretto import StrettoError
from stretto.base.settings import Settings
from stretto.formats.header import read_header
from stretto.formats.model_file import open_model
from stretto.planning.fitting import make_plan
from stretto.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.fuzzing import tries


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@tries(120)
@given(st.sampled_from(sorted(tiny.FIXTURES.glob("*/peer.gguf"))), st.data())
def test_a_damaged_file_of_any_family_is_planned_or_refused(scratch, source, data):
    """A byte is changed where it means something: in the type or the value that follows a name."""
    content, header = bytearray(source.read_bytes()), read_header(source)
    names = st.sampled_from(list(header.values)) | st.sampled_from([e.name for e in header.entries])
    byte = st.sampled_from([0, 1, 2, 3, 5, 6, 8, 9, 12, 32, 127, 128, 255])
    for name, skip, value in data.draw(st.lists(st.tuples(names, st.integers(0, 27), byte))):
        content[source.read_bytes().index(name.encode()) + len(name) + skip] = value
    kept = data.draw(st.sampled_from([None] * 5 + [-40]) | st.integers(0, header.size))
    (path := scratch / "damaged.gguf").write_bytes(content[:kept])
    try:
        file = open_model(path)
        make_plan(file, Settings(device="cpu", ctx_size=64))
        Tokenizer(file.metadata).encode("Hi there")
    except StrettoError as error:
        assert str(error).isprintable()
    else:
        assert kept is None
