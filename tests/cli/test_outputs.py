"""No command overwrites its own input, or a file of another kind without --force."""

import shutil
from pathlib import Path

import pytest

from stretto import StrettoError
from stretto.cli import stretto as cli
from stretto.formats.model_file import open_model
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.tiny import FIXTURES


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, model_path):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_path.parent / "source", "ck")
    tiny.rewrite(model_path, tmp_path / "m.gguf", split_max_tensors=12)
    shutil.copy(model_path, "draft-Q8_0.gguf")
    shutil.copy(FIXTURES / "gate-v1.json", "gate.json")
    shutil.copy(FIXTURES / "profile-v1.json", "profile.json")
    shutil.copy(FIXTURES / "sweep-v1.json", "sweep.json")
    shutil.copy("sweep.json", "latency_vs_threads.png")
    Path("notes.txt").write_text("Notes.")
    Path("grid.toml").write_text("models = 'draft-{quant}.gguf'\nquants = 'Q8_0'")
    Path("soft").symlink_to("ck/model.safetensors")
    Path("hard").hardlink_to("ck/tokenizer.json")
    Path("alias").symlink_to("ck")


def run(line):
    cli(line.split(), standalone_mode=False)


def assert_refused(line, message):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    with pytest.raises(StrettoError, match=message):
        run(line)
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "convert ck -o ck/model.safetensors",
        "convert ck -o alias/../ck/config.json",
        "convert ck -o ck/chat_template.jinja",
        "convert ck -o soft",
        "convert ck -o hard",
        "calibrate m-00001-of-00002.gguf -f notes.txt -o m-00002-of-00002.gguf",
        "calibrate ck -f notes.txt -o notes.txt",
        "calibrate ck:F16 -f notes.txt -o soft",
        "calibrate ck -f notes.txt --moe-expert-profile profile.json -o profile.json",
        "gate m-00002-of-00002.gguf --report m-00001-of-00002.gguf",
        "gate ck -md draft-Q8_0.gguf --report draft-Q8_0.gguf",
        "gate ck --baseline gate.json --report gate.json",
        "sweep grid.toml -o grid.toml",
        "sweep grid.toml -o draft-Q8_0.gguf",
        "sweep grid.toml -o new/ours_vs_peer.png --plot new",
        "plot latency_vs_threads.png",
        "plot sweep.json --against latency_vs_threads.png",
    ],
)
def test_an_input_is_never_overwritten(line):
    assert_refused(f"{line} --force", "is an input")


def test_the_log_is_never_appended_to_an_input():
    assert_refused("serve draft-Q8_0.gguf --port 0 --log-file draft-Q8_0.gguf", "is an input")


def test_the_cached_file_of_a_model_is_an_input():
    assert_refused(f"calibrate ck -f notes.txt -o {resolve('ck')} --force", "is an input")


@pytest.mark.parametrize(
    "line",
    [
        "convert ck -o notes.txt",
        "calibrate ck -f notes.txt -o gate.json",
        "gate ck --report sweep.json",
        "gate ck --report draft-Q8_0.gguf",
        "sweep ck --fresh -o profile.json",
        "sweep ck -o new.json --plot .",
        "plot sweep.json",
    ],
)
def test_a_file_of_another_kind_needs_force(line):
    assert_refused(line, "exists and is not .* --force")


def test_a_place_that_cannot_be_written_shows_before_the_work():
    assert_refused("calibrate ck -f notes.txt -o notes.txt/profile.json", "cannot write")


def test_force_an_empty_file_and_an_earlier_result_are_overwritten():
    Path("empty").touch()
    for output, flags in (("notes.txt", "--force"), ("empty", ""), ("ck/out.gguf", "")):
        run(f"convert ck -o {output} {flags}")
        run(f"convert ck -o {output} --type F16")
        assert open_model(Path(output)).quantisation == "F16"
