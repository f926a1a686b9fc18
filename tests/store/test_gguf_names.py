"""Which of a repository's files a name means."""

import pytest

from stretto import StrettoError
from stretto.store.gguf_names import choose_gguf


@pytest.mark.parametrize(
    ("offered", "nearest"),
    [
        ("Q8_0 Q4_K_S Q4_0 Q5_K_M", "Q4_K_S"),
        ("Q8_0 F16 Q2_K", "Q8_0"),
        ("Q3_K_M Q5_K_M", "Q5_K_M"),
        ("BF16 UD-Q4_K_XL UD-IQ1_S", "UD-Q4_K_XL"),
        ("UD-Q4_K_M Q4_K_M", "Q4_K_M"),
        ("Q4_K_R4 Q6_K", "Q4_K_R4"),
        ("F32 F16", "F16"),
    ],
)
def test_the_nearest_quantisation(offered, nearest):
    files = [f"Model-{quant}.gguf" for quant in offered.split()]
    assert choose_gguf("r", files, None) == (nearest, f"Model-{nearest}.gguf")


@pytest.mark.parametrize(
    "companion",
    [
        "eagle3-m-Q4_K_M.gguf",
        "m-Q4_K_M-MTP.gguf",
        "m-MTP.gguf",
        "m-mtp-Q4_K_M.gguf",
        "MTP/m-Q4_K_M.gguf",
        "m.DFlash.Q4_K_M.gguf",
        "m-Q4_K_M-eagle3.gguf",
        "m-draft-Q4_K_M.gguf",
        "m-assistant-Q4_K_M.gguf",
        "m-mmproj-Q4_K_M.gguf",
        "imatrix_unsloth.gguf",
        "m-f16.imatrix.gguf",
    ],
)
def test_a_companion_is_never_taken_for_the_model(companion):
    for model in ("a-long-name-of-a-model-Q8_0.gguf", "model.gguf"):
        assert choose_gguf("r", [companion, model], None)[1] == model
        with pytest.raises(StrettoError, match="has no Q4_K_M file"):
            choose_gguf("r", [companion, model], "Q4_K_M")


@pytest.mark.parametrize(
    "files",
    [
        ["M-MTP-Q4_K_M.gguf", "M-MTP-Q8_0.gguf", "mtp-M-Q4_K_M.gguf"],
        ["M-Q4_K_M-imatrix.gguf", "M-Q8_0.gguf", "M.imatrix.gguf"],
        ["dflash-M-Q4_K_M.gguf", "dflash-M-Q8_0.gguf"],  # a drafter's own repository
    ],
)
def test_a_model_may_have_a_companions_word_in_its_name(files):
    assert choose_gguf("r", files, None) == ("Q4_K_M", files[0])


def test_files_that_name_no_quantisation_are_not_guessed_between():
    with pytest.raises(StrettoError, match="one of LARGE, SMALL"):
        choose_gguf("r", ["small.gguf", "large.gguf"], None)
