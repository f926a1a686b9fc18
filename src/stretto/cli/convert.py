"""`stretto convert`: writing a model as a GGUF file of some type."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stretto.base.errors import InputError
from stretto.base.files import human_size, read_text
from stretto.base.lora import AdapterChoice, AdapterSettings, split_commas
from stretto.base.outputs import GGUF, check_output
from stretto.cli.flags import EXISTING_FILE, offline_flag
from stretto.cli.outputs import force_flag

if TYPE_CHECKING:
    from stretto.store.checkpoint import Checkpoint
    from stretto.store.conversion import Conversion
    from stretto.store.ollama_store import Manifest

log = logging.getLogger(__name__)

_MAX_THREADS = 1024


@click.command()
@click.argument("source")
@click.option(
    "-o",
    "--outfile",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The GGUF file to write.",
)
@click.option(
    "--type",
    "--outtype",
    metavar="TYPE",
    help="The type of the weights: Q8_0 (default), Q6_K, Q5_K_M, Q4_K_M, Q4_K_S, Q4_0, IQ4_XS, "
    "Q3_K_M, Q2_K, F16, BF16 or F32.",
)
@click.option(
    "--calibration",
    type=EXISTING_FILE,
    metavar="TEXT",
    help="Run the model on this text file, and round the weights so that its outputs change least.",
)
@click.option(
    "--chunks",
    type=click.IntRange(1),
    metavar="N",
    help="Calibrate on at most N chunks of 512 tokens, from all over the text (default: 64).",
)
@click.option(
    "--imatrix",
    type=EXISTING_FILE,
    help="Weigh the columns by this importance matrix of llama-imatrix.",
)
@click.option(
    "--lora",
    multiple=True,
    metavar="PATH",
    help="Merge this LoRA adapter, a PEFT folder or a GGUF file, into the weights. It may be "
    "repeated.",
)
@click.option(
    "--lora-scaled", multiple=True, metavar="PATH:SCALE", help="Merge this adapter at a scale."
)
@click.option(
    "--base",
    metavar="MODEL",
    help="If SOURCE is a PEFT adapter, the model that it is for. The default is in its config.",
)
@click.option(
    "-t",
    "--threads",
    type=click.IntRange(1, _MAX_THREADS),
    metavar="N",
    help="CPU threads. The default is one for each physical core.",
)
@force_flag
@offline_flag
def convert(
    source: str,
    outfile: Path,
    type: str | None,
    calibration: Path | None,
    chunks: int | None,
    imatrix: Path | None,
    lora: tuple[str, ...],
    lora_scaled: tuple[str, ...],
    base: str | None,
    threads: int | None,
    force: bool,
    offline: bool | None,
) -> None:
    """Convert and quantise SOURCE: a GGUF file, or a folder or owner/repo with safetensors.

    SOURCE may also be a PEFT adapter, which becomes a GGUF adapter of the type F16 or F32.
    """
    from stretto.calibration.text import DEFAULT_CHUNKS
    from stretto.calibration.writing import write_calibrated
    from stretto.quantisers.imatrix import read_imatrix
    from stretto.store.adapters import peft_folder
    from stretto.store.convert import write
    from stretto.store.convert_adapters import merged
    from stretto.store.resolve import parse

    given = {"lora": split_commas(lora), "lora_scaled": split_commas(lora_scaled)}
    adapters = AdapterSettings().changed(given).choices
    if folder := _adapter_folder(source):
        if adapters or calibration or chunks or imatrix:
            raise InputError(f"{source} is an adapter, which is neither merged into nor calibrated")
        _convert_adapter(folder, base, outfile, type, force=force, offline=bool(offline))
        return
    if base:
        raise InputError(f"--base is for converting a PEFT adapter, and {source} is none", "base")
    manifest = _ollamas_manifest(source)
    if manifest:  # Its adapters are part of the model that its name means, and its tag is no type.
        adapters = (*(AdapterChoice(str(path)) for path in manifest.adapters), *adapters)
    type = _chosen_type(None if manifest else parse(source)[1], type)
    _check_weighing(type, calibration, chunks, imatrix)
    gguf_file = _gguf_file(source, manifest)
    inputs = [*_files_of(source, gguf_file), *filter(None, (calibration, imatrix))]
    for path in (Path(each.path) for each in adapters):
        inputs += [path, *(peft_folder(path) or path).glob("adapter_*")]
    check_output(outfile, GGUF, inputs, force=force)
    text = read_text(calibration) if calibration else ""
    _exit_cleanly_on_signals()
    write_tower = partial(_write_tower, outfile=outfile, type=type, force=force)
    with _opened(source, gguf_file, write_tower, offline=bool(offline)) as original:
        conversion = merged(original, adapters)
        if calibration:
            chunks = chunks or DEFAULT_CHUNKS
            write_calibrated(conversion, outfile, type, text, chunks=chunks, threads=threads)
        else:
            importance = read_imatrix(imatrix, conversion.shapes) if imatrix else None
            write(conversion, outfile, type, threads=threads, importance=importance)
    log.info("wrote %s (%s)", outfile, human_size(outfile.stat().st_size))


def _adapter_folder(source: str) -> Path | None:
    """The PEFT folder that SOURCE is. A folder that also has a whole model means that model."""
    from stretto.store.adapters import peft_folder

    path = Path(source).expanduser()
    folder = peft_folder(path)
    return None if folder and any(path.glob("model*.safetensors")) else folder


def _convert_adapter(
    folder: Path, base: str | None, outfile: Path, type: str | None, *, force: bool, offline: bool
) -> None:
    from stretto.store.convert_adapters import (
        ADAPTER_TYPES,
        open_for_base,
        stated_base,
        write_adapter,
    )

    type = (type or "F16").upper()
    if type not in ADAPTER_TYPES:
        raise InputError(f"an adapter converts to F16 or F32, not to {type}", "type")
    model = base or stated_base(folder)
    inputs = list(folder.glob("adapter_*"))
    if model:
        inputs += _files_of(model, _gguf_file(model, _ollamas_manifest(model)))
    check_output(outfile, GGUF, inputs, force=force)
    _exit_cleanly_on_signals()
    write_adapter(open_for_base(folder, base, offline=offline), outfile, type)
    log.info("wrote %s (%s)", outfile, human_size(outfile.stat().st_size))


def _ollamas_manifest(source: str) -> "Manifest | None":
    from stretto.store.resolve import find_foreign

    foreign = find_foreign(source)
    return foreign.ollama.read() if foreign and foreign.ollama else None


def _chosen_type(quant: str | None, type: str | None) -> str:
    from stretto.store.convert import DEFAULT_TYPE, check_type

    chosen = check_type(type or quant or DEFAULT_TYPE)
    if quant and quant != chosen:
        raise InputError(f":{quant} and --type {chosen} disagree; give only one of them")
    return chosen


def _check_weighing(
    type: str, calibration: Path | None, chunks: int | None, imatrix: Path | None
) -> None:
    from stretto.quantisers.mixes import FLOAT_TYPES

    if calibration and imatrix:
        raise InputError("--calibration measures all that --imatrix holds; give only one of them")
    if chunks and not calibration:
        raise InputError("--chunks needs --calibration", "chunks")
    if (calibration or imatrix) and type in FLOAT_TYPES:
        flag = "--calibration" if calibration else "--imatrix"
        raise InputError(f"{flag} has no effect on {type}; choose a quantised --type", "type")


def _gguf_file(source: str, manifest: "Manifest | None") -> Path | None:
    """The GGUF file that SOURCE is, if it is one."""
    from stretto.store.resolve import parse

    path = manifest.model if manifest else Path(parse(source)[0])
    return path if path.is_absolute() and path.is_file() else None


def _files_of(source: str, gguf_file: Path | None) -> list[Path]:
    from stretto.store.resolve import local_files

    files = local_files(source)
    if gguf_file:
        return files
    # A GGUF file beside the checkpoint is no part of it: it may be an earlier conversion.
    return [path for path in files if path.suffix.lower() != ".gguf"]


@contextmanager
def _opened(
    source: str,
    gguf_file: Path | None,
    write_tower: Callable[["Checkpoint"], None],
    *,
    offline: bool,
) -> Iterator["Conversion"]:
    """A checkpoint's vision tower is written when the block has written its text model."""
    from stretto.store.convert import from_checkpoint
    from stretto.store.convert_gguf import from_gguf
    from stretto.store.resolve import open_checkpoint, parse

    if gguf_file:
        yield from_gguf(gguf_file, source)
        return
    with open_checkpoint(parse(source)[0], offline=offline) as checkpoint:
        yield from_checkpoint(checkpoint)
        write_tower(checkpoint)


def _write_tower(checkpoint: "Checkpoint", outfile: Path, type: str, force: bool) -> None:
    """The user did not name the projector's file, so only an earlier conversion is replaced."""
    from stretto.store.convert_tower import convert_tower, has_tower, is_converted_tower

    path = outfile.with_name(f"mmproj-{outfile.name.removesuffix('.gguf')}.gguf")
    if not has_tower(checkpoint):
        return
    if path.exists() and not (force or is_converted_tower(path)):
        log.warning("the vision tower is not written, since %s exists; add --force", path)
    elif convert_tower(checkpoint, path, type):
        log.info("wrote the vision tower to %s (%s)", path, human_size(path.stat().st_size))


def _exit_cleanly_on_signals() -> None:
    """Unwind as Ctrl-C does, which deletes the unfinished file. Under nohup, SIGHUP stays off."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
