"""Writing mixes of K formats from checkpoints and GGUF files, with and without calibration."""

import math
import os
import shutil
import signal
import struct
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

from stretto import StrettoError
from stretto.backends.cpu.program import CpuProgram
from stretto.bench.sweep.grid import Grid, prepare_models
from stretto.calibration.writing import write_calibrated
from stretto.cli import convert as command
from stretto.formats.model_file import open_model
from stretto.formats.weights import FORMATS
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target
from stretto.models import build_graph
from stretto.quantisers.mixes import Traits, formats_for
from stretto.store import library
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import from_checkpoint, write
from stretto.store.convert_gguf import from_gguf
from stretto.store.projectors import projectors_beside
from stretto.store.resolve import resolve
from stretto.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.adapters import write_adapter
from tests.support.faults import after, posix
from tests.support.hub import pull
from tests.support.ollama import add_model
from tests.support.programs import limits_for, span
from tests.support.tiers import slow_except

TEXT = " ".join(f"the {word} in {n}" for n in range(90) for word in ("ear", "hall", "nether"))
UP = "blk.1.ffn_up.weight"
DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """An F16 file beside its checkpoint. Its down projections have an odd width."""
    return tiny.write_model(tmp_path_factory.mktemp("floats"), "F16", hidden_size=256)


@pytest.fixture
def convert(monkeypatch, tmp_path):
    """Runs the command in this process, and returns the file that it wrote."""
    monkeypatch.setattr(command, "_exit_cleanly_on_signals", lambda: None)

    def run(source, *flags, name="out.gguf"):
        arguments = [source, "-o", tmp_path / name, *flags]
        done = CliRunner().invoke(command.convert, map(str, arguments), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return tmp_path / name

    return run


def values(path, name):
    return open_model(path).tensors[name].values()


def relative_error(actual, expected):
    return ((actual - expected) ** 2).sum() / (expected**2).sum()


def logits(path, tokens):
    graph = build_graph(open_model(path), len(tokens))
    limits = limits_for(graph, len(tokens))
    with closing(CpuProgram(graph, limits, choose_target("native"), ThreadPool(1))) as program:
        return program.run([span(limits, tokens)])["logits"].copy()


@pytest.mark.parametrize(
    ("type", "expected"),
    [
        ("Q2_K", "Q2_K Q5_K Q3_K Q3_K Q4_K Q4_K Q3_K Q3_K Q4_0"),
        ("Q3_K_M", "Q3_K Q6_K Q3_K Q4_K Q5_K Q4_K Q5_K Q4_K Q4_0"),
        ("Q4_K_S", "Q4_K Q6_K Q4_K Q4_K Q5_K Q4_K Q5_K Q4_K Q5_0"),
        ("Q4_K_M", "Q4_K Q6_K Q4_K Q4_K Q5_K Q5_K Q5_K Q5_K Q5_0"),
        ("Q5_K_M", "Q5_K Q6_K Q5_K Q5_K Q6_K Q5_K Q6_K Q5_K Q5_1"),
        ("Q6_K", "Q6_K Q6_K Q6_K Q6_K Q6_K Q6_K Q6_K Q6_K Q8_0"),
        ("IQ4_XS", "IQ4_XS Q6_K IQ4_XS IQ4_XS Q5_K Q5_K Q5_K IQ4_XS IQ4_NL"),
    ],
)
def test_a_mix_gives_sensitive_matrices_more_bits(type, expected):
    roles = ("attn_q", "attn_output", "attn_v", "ffn_down")
    shapes = {f"blk.{layer}.{role}.weight": (8, 256) for layer in range(32) for role in roles}
    shapes |= {"token_embd.weight": (8, 256), "output.weight": (8, 256), UP: (8, 96)}
    shapes |= {"blk.0.ffn_gate.weight": (8, 72), "blk.0.ffn_gate_inp.weight": (8, 256)}
    found = formats_for(type, shapes, Traits(layers=32, heads_per_kv_head=4))
    names = "token_embd output blk.0.attn_q blk.0.attn_output blk.0.attn_v blk.5.attn_v"
    names += " blk.0.ffn_down blk.5.ffn_down blk.1.ffn_up blk.0.ffn_gate blk.0.ffn_gate_inp"
    assert [found[f"{name}.weight"] for name in names.split()] == [*expected.split(), "F16", "F32"]


def llama_shapes(layers, width, hidden, vocabulary, experts=()):
    suffix = "_exps" if experts else ""
    layer = {f"attn_{role}": (width, width) for role in ("q", "k", "v", "output")}
    layer |= {f"ffn_{role}{suffix}": (*experts, hidden, width) for role in ("gate", "up")}
    layer[f"ffn_down{suffix}"] = (*experts, width, hidden)
    shapes = {f"blk.{n}.{role}.weight": layer[role] for n in range(layers) for role in layer}
    return shapes | {"token_embd.weight": (vocabulary, width)}


def test_q2_k_moves_bits_from_the_output_layer_to_the_outer_up_projections():
    found = formats_for("Q2_K", llama_shapes(24, 2048, 8192, 49152), Traits(layers=24))
    assert found["token_embd.weight"] == "Q5_K"
    raised = [n for n in range(24) if found[f"blk.{n}.ffn_up.weight"] == "Q3_K"]
    assert raised == [0, 1, 2, 3, 21, 22, 23]


@pytest.mark.parametrize("type", ["Q2_K", "Q4_K_M"])
@pytest.mark.parametrize(
    "sizes",
    [
        (24, 2048, 8192, 49152),
        (22, 2048, 5632, 32000),
        (24, 896, 4864, 151936),
        (28, 1024, 3072, 151936),
        (48, 2048, 768, 151936, (128,)),
        (27, 2048, 1408, 102400, (64,)),
    ],
)
def test_trading_bits_keeps_the_size_of_a_type(type, sizes, monkeypatch):
    shapes = llama_shapes(*sizes)

    def size():
        names = formats_for(type, shapes, Traits(layers=sizes[0]))
        formats = {name: FORMATS[each] for name, each in names.items()}
        return sum(math.prod(shapes[name]) // f.length * f.size for name, f in formats.items())

    traded = size()
    monkeypatch.setattr("stretto.quantisers.mixes._TRADES", {})
    assert 0.99 * size() < traded <= size()


def test_a_file_of_the_same_type_keeps_its_own_mix(floats, convert, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stretto.quantisers.mixes._TRADES", {})
        foreign = convert(floats, "--type", "Q4_K_M", name="foreign.gguf")
    assert foreign.read_bytes() != convert(floats, "--type", "Q4_K_M").read_bytes()
    assert foreign.read_bytes() == convert(foreign, "--type", "Q4_K_M").read_bytes()


def test_calibrating_an_edit_leaves_the_other_blocks_alone(floats, convert, tmp_path, caplog):
    source = convert(floats, "--type", "Q4_K_M")
    path = tmp_path / "edited.gguf"
    conversion = from_gguf(source).edited(UP, lambda first, rows: 2 * rows)
    write_calibrated(conversion, path, "Q4_K_M", TEXT, chunks=1)
    assert "15 of the 16 quantised tensors" in caplog.text
    assert relative_error(values(path, UP), 2 * values(source, UP)) < 0.01
    for name in open_model(source).tensors.keys() - {UP}:
        assert np.array_equal(values(path, name), values(source, name)), name


def test_a_gguf_source_keeps_its_keys_and_gives_the_same_file_on_any_threads(floats, convert):
    path = convert(floats, "--type", "q4_k_m", "-t", 3)
    assert path.read_bytes() == convert(f"{floats}:Q4_K_M", "-t", 1, name="b.gguf").read_bytes()
    old, new = (
        {
            key: (field.types, field.contents())
            for key, field in gguf.GGUFReader(each).fields.items()
        }
        for each in (floats, path)
    )
    assert {key for key in old | new if old[key] != new[key]} == {"general.file_type"}
    file = open_model(path)
    assert file.quantisation == "Q4_K_M"
    assert set(file.bytes_by_format) == {"Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q8_0", "F32"}
    for name, tensor in file.tensors.items():
        assert relative_error(tensor.values(), values(floats, name)) < 0.006


def test_a_checkpoint_and_a_split_file_quantise_as_the_whole_file_does(floats, convert, tmp_path):
    whole = convert(floats, "--type", "Q2_K")
    tiny.rewrite(floats, tmp_path / "m.gguf", split_max_tensors=9)
    joined = convert(next(tmp_path.glob("m-00002*")), "--type", "Q2_K", name="joined.gguf")
    assert joined.read_bytes() == whole.read_bytes()
    direct = convert(floats.parent / "source", "--type", "Q2_K", name="direct.gguf")
    for name in open_model(whole).tensors:
        errors = [relative_error(values(p, name), values(floats, name)) for p in (whole, direct)]
        assert errors[1] == pytest.approx(errors[0], rel=0.03)


def test_a_name_with_a_quant_makes_one_copy_of_a_float_file(floats, tmp_path):
    path = tmp_path / "Tiny-F16.gguf"
    path.write_bytes(floats.read_bytes())
    (tmp_path / "mmproj-Tiny-F16.gguf").write_bytes(b"a projector")
    copy = resolve(f"{path}:Q4_K_M")
    assert [each.read_bytes() for each in projectors_beside(copy)] == [b"a projector"]
    stamp = copy.stat().st_mtime_ns
    assert resolve(f"{path}:F16") == path
    assert resolve(f"{tmp_path}:Q4_K_M").read_bytes() == copy.read_bytes()
    models = prepare_models(Grid(models=[str(path)], quants=["Q4_K_M", "Q2_K"]))
    assert [open_model(Path(model.path)).quantisation for model in models] == ["Q4_K_M", "Q2_K"]
    assert (models[0].path, copy.stat().st_mtime_ns) == (str(copy), stamp)
    os.utime(path, (1, 1))
    assert resolve(f"{path}:Q4_K_M").stat().st_mtime_ns != stamp
    library.remove(str(path), None)
    assert path.exists() and not copy.exists()


def test_a_copy_follows_the_projector_of_its_original(floats, tmp_path):
    path = tmp_path / "Tiny-F16.gguf"
    path.write_bytes(floats.read_bytes())
    assert not projectors_beside(resolve(f"{path}:Q8_0"))
    projector = tmp_path / "mmproj-Tiny-F16.gguf"
    for contents in (b"a projector", b"a newer projector"):
        projector.unlink(missing_ok=True)
        projector.write_bytes(contents)
        (copied,) = projectors_beside(resolve(f"{path}:Q8_0"))
        assert copied.read_bytes() == contents


def test_a_repository_that_lacks_a_quant_gives_it_from_its_float_file(floats, hub):
    hub.repos["some/Floats-GGUF"] = {"Tiny-F16.gguf": floats.read_bytes()}
    for quant in ("Q4_K_M", "Q2_K"):
        assert open_model(pull(f"some/Floats-GGUF:{quant}")).quantisation == quant
    assert [name for name, _ in hub.transfers] == ["Tiny-F16.gguf"]


def test_requantising_says_what_it_costs(floats, convert, caplog):
    four_bits = convert(floats, "--type", "Q4_0", name="q4.gguf")
    assert "already" not in caplog.text
    twice = convert(four_bits, "--type", "Q2_K", name="twice.gguf")
    assert "q4.gguf is already quantised, as Q4_0" in caplog.text
    assert "% more squared error" in caplog.text
    assert relative_error(values(twice, UP), values(floats, UP)) < 0.1
    convert(four_bits, "--type", "Q6_K")
    assert "no more accurate" in caplog.text


@pytest.mark.parametrize(
    ("value", "type", "calibrates", "message"),
    [
        (np.nan, "Q4_K_M", False, "NaN weights"),
        (np.nan, "F32", False, "NaN weights"),
        (np.nan, "Q4_K_M", True, "NaN weights"),
        (-np.inf, "Q8_0", False, "infinite weights"),
        (1e6, "F16", False, "a weight of 1e\\+06"),
    ],
)
def test_a_bad_weight_names_its_tensor(value, type, calibrates, message, floats, convert, tmp_path):
    weights = values(floats, UP)
    weights[50, 3] = value
    source = tiny.rewrite(floats, tmp_path / "bad.gguf", tensors={UP: (weights, None)})
    (text := tmp_path / "text").write_text(TEXT)
    with pytest.raises(StrettoError, match=f"bad.gguf: the tensor {UP} has {message}"):
        convert(source, "--type", type, *(["--calibration", text] if calibrates else []))
    assert set(tmp_path.iterdir()) == {source, text}


def write_imatrix(path, sums, *, is_gguf=True):
    if is_gguf:
        writer = gguf.GGUFWriter(path, "")
        for name, each in sums.items():
            writer.add_tensor(f"{name}.in_sum2", np.atleast_2d(each))
            writer.add_tensor(f"{name}.counts", np.ones((len(np.atleast_2d(each)), 1), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
    entries = (
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, each.size) + each.tobytes()
        for name, each in sums.items()
    )
    path.write_bytes(struct.pack("<i", len(sums)) + b"".join(entries))
    return path


def test_both_forms_of_an_imatrix_spare_its_heavy_columns(floats, convert, tmp_path, caplog):
    sums = np.ones(256, np.float32)
    sums[::16] = 1000
    plain = convert(floats, "--type", "Q2_K")
    new, old = (
        convert(floats, "--type", "Q2_K", "--imatrix", imatrix, name=f"{imatrix.name}.gguf")
        for imatrix in (
            write_imatrix(tmp_path / "new", {UP: sums}),
            write_imatrix(tmp_path / "old", {UP: sums}, is_gguf=False),
        )
    )
    assert new.read_bytes() == old.read_bytes()
    assert "quantised without it: 13 in all" in caplog.text
    heavy = [
        relative_error(values(p, UP)[:, ::16], values(floats, UP)[:, ::16]) for p in (new, plain)
    ]
    assert heavy[0] < 0.2 * heavy[1]


def test_weighing_is_not_silently_lost_on_tensors_that_are_copied(
    floats, convert, tmp_path, caplog
):
    source = convert(floats, "--type", "Q4_0", name="q4.gguf")
    (text := tmp_path / "text").write_text(TEXT)
    imatrix = write_imatrix(tmp_path / "imatrix", {UP: np.ones(256, np.float32)})
    for flags in (("--calibration", text), ("--imatrix", imatrix)):
        with pytest.raises(StrettoError, match=r"q4\.gguf is Q4_0 already"):
            convert(source, "--type", "Q4_0", *flags)
    assert set(tmp_path.iterdir()) == {source, text, imatrix}
    convert(source, "--type", "Q8_0", "--imatrix", imatrix)
    assert "2 of the 16 quantised tensors" in caplog.text


def test_each_expert_has_its_own_importance(convert, tmp_path):
    source = tiny.FIXTURES / "qwen3moe"
    name = "blk.0.ffn_up_exps.weight"
    exact = values(convert(source, "--type", "F32"), name)
    experts, _, columns = exact.shape
    sums = 1 + 1e4 * np.eye(experts, columns, dtype=np.float32)
    imatrix = write_imatrix(tmp_path / "imatrix", {name: sums})
    error = values(convert(source, "--type", "Q4_0", "--imatrix", imatrix), name) - exact
    by_column = (error**2).mean(axis=1)
    assert (by_column.diagonal() < 0.5 * by_column.mean()).all()


@pytest.mark.parametrize(
    ("sums", "message"),
    [
        ({UP: np.ones(128)}, f"128 columns for {UP}, and this model has 256"),
        ({"blk.7.ffn_up.weight": np.ones(256)}, "another model: this one has no tensor 'blk.7"),
        ({UP: np.full(256, np.nan)}, "non-finite"),
        (None, "no importance matrix"),
    ],
)
def test_a_wrong_imatrix_is_refused(sums, message, floats, convert, tmp_path):
    path = floats
    if sums:
        path = write_imatrix(tmp_path / "imatrix", {k: v.astype("f4") for k, v in sums.items()})
    with pytest.raises(StrettoError, match=message):
        convert(floats, "--type", "Q4_K_M", "--imatrix", path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--type Q4_K_M --calibration text --imatrix text", "only one"),
        ("--type F16 --calibration text", "no effect on F16"),
        ("--type Q4_K_M --chunks 2", "needs --calibration"),
        ("--type Q4_K_M --calibration empty", "has 0 tokens"),
        ("--type Q4_K_M --imatrix text", "no importance matrix"),
        ("--type IQ1_S", "converts to Q8_0, .*not to IQ1_S"),
        ("--type Q4_K_M --calibration text --force -o text", "is an input"),
        ("--type Q4_K_M --force -o link.gguf", "is an input"),
    ],
)
def test_flags_that_cannot_be_obeyed(flags, message, floats, convert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)
    Path("empty").touch()
    Path("link.gguf").hardlink_to(floats)
    with pytest.raises(StrettoError, match=message):
        convert(floats, *flags.split())
    assert len(list(tmp_path.iterdir())) == 3


def test_a_model_with_an_adapter_left_in_its_folder_converts_as_a_model(floats, convert, tmp_path):
    folder = tmp_path / "both"
    write_adapter(folder, floats.parent / "source")
    shutil.copytree(floats.parent / "source", folder, dirs_exist_ok=True)
    assert UP in open_model(convert(folder)).tensors
    assert f"{UP}.lora_a" in open_model(convert(folder / "adapter_config.json")).tensors


def test_an_adapter_never_replaces_the_model_that_its_config_names(floats, convert, tmp_path):
    model = convert(floats)
    write_adapter(tmp_path / "a", floats.parent / "source", base_model_name_or_path=str(model))
    with pytest.raises(StrettoError, match="is an input"):
        convert(tmp_path / "a", name=model.name)


def test_the_adapter_of_an_ollama_model_is_merged(floats, convert, tmp_path, monkeypatch):
    write_adapter(tmp_path / "a", floats.parent / "source")
    adapter = convert(tmp_path / "a", name="adapter.gguf")
    add_model(tmp_path, "tuned/latest", floats, adapter=adapter.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    expected = convert(floats, "--lora", adapter, name="expected.gguf")
    assert convert("tuned").read_bytes() == expected.read_bytes()


def test_an_edit_sees_every_row_before_it_is_quantised(floats, tmp_path, monkeypatch):
    monkeypatch.setattr("stretto.store.conversion.ROWS_PER_GUESS", 16)
    monkeypatch.setattr("stretto.store.conversion._VALUES_PER_PIECE", 1)

    def scaled(first, rows):
        return rows * np.arange(first, first + len(rows), dtype=np.float32)[:, None] / 96

    conversion = from_gguf(floats).edited(UP, scaled)
    assert len(conversion.outputs[UP].pieces) > 1
    write(conversion, tmp_path / "plain.gguf", "Q6_K")
    write_calibrated(conversion, tmp_path / "calibrated.gguf", "Q6_K", TEXT, chunks=1)
    for path in tmp_path.iterdir():
        assert relative_error(values(path, UP), scaled(0, values(floats, UP))) < 0.002


FAMILIES = ["qwen3moe", "qwen35", "gemma4", "deepseek2", "gpt2", "nemotron-h-moe", "gemma3n"]


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen3moe"))
def test_calibration_brings_the_logits_closer(family, tmp_path):
    conversion = from_checkpoint(Checkpoint.in_folder(tiny.FIXTURES / family))
    paths = [tmp_path / f"{name}.gguf" for name in ("exact", "searched", "calibrated")]
    write(conversion, paths[0], "F16")
    write(conversion, paths[1], "Q4_0", importance={})
    write_calibrated(conversion, paths[2], "Q4_0", TEXT)
    assert set(tmp_path.iterdir()) == set(paths)
    tokens = Tokenizer(conversion.keys).encode_prompt(TEXT)
    passages = [tokens[start : start + 64] for start in range(0, 2400, 300)]
    exact, searched, calibrated = (
        np.vstack([logits(path, passage) for passage in passages]) for path in paths
    )
    assert relative_error(calibrated, exact) < 0.8 * relative_error(searched, exact)


@posix
def test_a_terminated_calibration_leaves_nothing(floats, tmp_path):
    terminate = (
        "import os, stretto.calibration.writing as w\n"
        f"w._Calibration.run = lambda *_: os.kill(os.getpid(), {signal.SIGTERM.value})"
    )
    (text := tmp_path / "text").write_text(TEXT)
    flags = ("-o", tmp_path / "new/folders/out.gguf", "--calibration", text)
    assert after(terminate, "convert", floats.parent / "source", *flags).returncode == 143
    assert list(tmp_path.iterdir()) == [text]
