"""Finding, fetching and converting a model's projector."""

import shutil

import pytest
from click.testing import CliRunner

from stretto import LLM
from stretto.base.settings import PictureSettings
from stretto.cli.convert import convert
from stretto.cli.manage import pull
from stretto.planning.towers import choose_tower
from stretto.store.opening import open_text_model
from stretto.store.projectors import projectors_for
from stretto.store.resolve import resolve, resolve_with_preset
from tests.support import ollama, pictures, tiny
from tests.support.pictures import TOWERS

SOURCE = TOWERS / "smolvlm"
MODEL = SOURCE / "peer" / "model.gguf"
PROJECTOR = SOURCE / "peer" / "mmproj.gguf"


def tower_of(name):
    """The name of the projector that a model gets, and any notice."""
    path, preset = resolve_with_preset(name)
    tower, notice = choose_tower(preset.applied_to_file(open_text_model(path)), PictureSettings())
    return tower and tower.file.path.name, notice


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a-Q4_0 a-Q8_0 mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-F16 mmproj-BF16 mmproj-F32"),
        ("a-Q4_0 b-Q4_0 mmproj-model-f16", ""),
        ("a-Q4_0 b-Q4_0 mmproj-b-f16 a.mmproj-Q8_0 mmproj-a-f16", "mmproj-a-f16 a.mmproj-Q8_0"),
        ("a-it-Q4_0 a-Q4_0 mmproj-a-F16 mmproj-a-it-Q8_0", "mmproj-a-it-Q8_0 mmproj-a-F16"),
        ("o_r_a-Q4_0 o_s_b-Q4_0 o_s_mmproj-model-f16 o_r_mmproj-model-f16", "o_r_mmproj-model-f16"),
        ("a-Q4_0 b-Q4_0 mmproj-a-Q4_0", "mmproj-a-Q4_0"),
    ],
)
def test_the_first_file_gets_only_projectors_that_can_be_its_own(files, expected):
    names = [f"{stem}.gguf" for stem in files.split()]
    assert projectors_for(names[0], names) == [f"{stem}.gguf" for stem in expected.split()]


def test_a_projector_beside_the_file_is_used_if_it_fits(tmp_path, model_path):
    (tmp_path / "Q8_0").mkdir()
    model = shutil.copy(MODEL, tmp_path / "Q8_0" / "a-Q8_0.gguf")
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"damaged")
    name, notice = tower_of(model)
    assert name is None
    assert "takes no pictures" in notice
    shutil.copy(PROJECTOR, tmp_path / "mmproj-F32.gguf")
    assert tower_of(model) == ("mmproj-F32.gguf", "")
    shutil.copy(model_path, model)
    assert tower_of(model)[0] is None


def test_the_projector_of_an_ollama_manifest_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    ollama.add_model(tmp_path, "seeing/latest", MODEL, projector=PROJECTOR.read_bytes())
    ollama.add_model(tmp_path, "blind/latest", MODEL)
    assert tower_of("seeing")[0].startswith("sha256-")
    assert tower_of("blind") == (None, "")


def test_pull_fetches_the_projector_of_a_gguf_repository(hub):
    files = {"A-Q4_K_M.gguf": MODEL.read_bytes(), "mmproj-A-Q8_0.gguf": b"not the best"}
    hub.repos["some/Seeing"] = files | {"mmproj-A-f16.gguf": PROJECTOR.read_bytes()}
    assert tower_of("some/Seeing") == ("mmproj-A-f16.gguf", "")
    assert len(hub.transfers) == 2

    resolve("some/Seeing").with_name("mmproj-A-f16.gguf").unlink()
    assert tower_of("some/Seeing") == (None, "")
    assert CliRunner().invoke(pull, ["some/Seeing"]).exit_code == 0
    assert tower_of("some/Seeing") == ("mmproj-A-f16.gguf", "")


def test_a_projector_of_an_unknown_kind_is_not_kept(hub, tmp_path, caplog):
    other = tiny.rewrite(PROJECTOR, tmp_path / "other.gguf", {"clip.projector_type": "pixtral"})
    hub.repos["some/Other"] = {"A.gguf": MODEL.read_bytes(), "mmproj.gguf": other.read_bytes()}
    assert tower_of("some/Other") == (None, "")
    assert "will take no pictures" in caplog.text


def test_pull_converts_the_tower_of_a_checkpoint(hub):
    files = (path for path in SOURCE.iterdir() if path.suffix in (".json", ".safetensors"))
    hub.repos["some/Seeing"] = {path.name: path.read_bytes() for path in files}
    with LLM("some/Seeing:BF16", threads=1) as llm:
        pictures.check_answer("smolvlm", pictures.ask(llm))

    resolve("some/Seeing:BF16").with_name("mmproj-model.gguf").unlink()
    assert CliRunner().invoke(pull, ["some/Seeing:BF16"]).exit_code == 0
    assert tower_of("some/Seeing:BF16") == ("mmproj-model.gguf", "")


def test_convert_writes_the_tower_beside_the_model_but_over_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setattr("stretto.cli.convert._exit_cleanly_on_signals", lambda: None)

    def converted(name):
        output = tmp_path / name
        assert CliRunner().invoke(convert, [str(SOURCE), "-o", str(output)]).exit_code == 0
        return output

    shutil.copy(PROJECTOR, tmp_path / "mmproj-a.gguf")
    converted("a.gguf")
    assert (tmp_path / "mmproj-a.gguf").read_bytes() == PROJECTOR.read_bytes()
    assert tower_of(converted("b.gguf")) == ("mmproj-b.gguf", "")
