"""`stretto gpu` on the interpreted GPU, and `--emit-ptx` without one."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from stretto import LLM
from stretto.backends.cuda import driver, limits
from stretto.backends.cuda.lowering.graph import has_kernel
from stretto.backends.gpu import checks
from stretto.bench import gpu_report
from stretto.bench.random_llama import LLAMA_2_7B, MINIATURE, random_llama
from stretto.cli.gpu import gpu
from stretto.formats.weights import FORMATS
from tests.support.commands import gpu_command, stretto
from tests.support.cuda.driver import Card
from tests.support.cuda.installing import installed
from tests.support.cuda.programs import CUDA
from tests.support.cuda.toolkit import ptxas
from tests.support.numerics import NATIVE


@pytest.fixture
def check(monkeypatch):
    """The command on a card that it knows to be slow, and with short timings."""
    device_for = type(CUDA).device_for
    monkeypatch.setattr(
        type(CUDA), "device_for", lambda *card: replace(device_for(*card), is_emulated=True)
    )
    for name in ("_ROUNDS", "_RUNS_PER_TIMING", "_TIMINGS"):
        monkeypatch.setattr(limits, name, 1)
    monkeypatch.setattr(gpu_report, "_TIMED_RUNS", 1)
    monkeypatch.setattr("stretto.bench.profile._MIN_SECONDS", 0)
    monkeypatch.setattr("stretto.backends.gpu.diagnostics.timed_bytes", lambda device: 1 << 17)

    def run(cases):
        with installed(check_races=False):
            return gpu_command(
                monkeypatch, "--device", "cuda", "--json", cases=cases, formats="q4_0"
            )

    return run


def test_it_checks_and_times_without_a_model(check):
    result = check(["norms"])
    assert result.exit_code == 0, result.exception
    report = json.loads(result.stdout)
    verdicts = {name: row["is_right"] for name, row in (report["formats"] | report["ops"]).items()}
    assert verdicts == {"Q4_0": True, "norms": True, "same bits in any batch": True}
    model = report["random_model"]
    assert model["layers"] == MINIATURE.layers
    assert min(report["copy_gbs"], report["int8_gops"], model["prefill_share"]) > 0
    bytes_per_second = model["decode_share"] * report["copy_gbs"] * 1e9
    assert 0.8 * model["bytes"] < bytes_per_second / model["tg2"] < model["bytes"]


def test_a_kernel_that_computes_wrongly_fails_the_command(check, monkeypatch):
    """As a driver's compiler might, it breaks only the kernel for prefill."""
    compile_ptx = driver.compile_ptx

    def miscompile(kernel, target):
        ptx = compile_ptx(kernel, target)
        return replace(ptx, text=ptx.text.replace(".s32.s8.s8.s32", ".s32.s8.u8.s32"))

    monkeypatch.setattr(driver, "compile_ptx", miscompile)
    assert "differs from the CPU on Q4_0, same bits in any batch;" in str(check([]).exception)


def test_the_random_model_has_the_size_of_llama_2_7b(tmp_path):
    assert random_llama(tmp_path, LLAMA_2_7B).parameters == 6_738_415_616


def test_every_check_can_run_on_cuda(tmp_path):
    assert all(has_kernel(op) for case in checks.op_cases(tmp_path) for op in case.graph.ops)


def test_emitted_ptx_is_what_the_model_runs(model_path, tmp_path):
    folder = tmp_path / "new" / "ptx"
    stretto("gpu", model_path, "--emit-ptx", folder, "--arch", "sm_75")
    texts = {path.read_text() for path in folder.glob("*.ptx")}
    assert ptxas(min(texts), 75).cubin
    with installed(Card(capability=(7, 5))) as fake, LLM(model_path, device="cuda") as llm:
        llm.generate(list(range(3, 50)), max_tokens=2)
    assert fake.modules
    assert set(fake.modules) <= texts


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--emit-ptx", "ptx", "--arch", "sm_70"], "from sm_75 on"),
        (["--emit-ptx", "ptx", "--device", "gpu"], "use --device cuda"),
        (["--emit-ptx", "ptx", "--json"], "checks nothing"),
        (["--arch", "sm_90"], "needs --emit-ptx"),
    ],
)
def test_flags_that_contradict_each_other(arguments, complaint):
    assert complaint in CliRunner().invoke(gpu, arguments).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [(7, 5), (8, 0)], ids=str)
def test_every_check_passes(capability, tmp_path):
    formats = (checks.format_case(tmp_path, format) for format in FORMATS.values())
    with installed(Card(capability=capability)):
        (device,) = CUDA.devices()
        cases = [*checks.op_cases(tmp_path), *formats]
        errors = [(case, checks.error_of(case, device, NATIVE)) for case in cases]
    assert not {case.name: error for case, error in errors if error > case.tolerance}
