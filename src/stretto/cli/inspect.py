"""`stretto inspect`: what a model is, and how it would run on this machine."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from stretto.base.errors import StrettoError
from stretto.base.files import human_size
from stretto.base.settings import Settings
from stretto.cli.flags import engine_flags, model_flag, one_model
from stretto.cli.sections import SectionedCommand
from stretto.config import Config

if TYPE_CHECKING:
    from stretto.formats.model_file import ModelFile
    from stretto.planning.plan import Plan


@click.command(cls=SectionedCommand)
@click.argument("model", required=False)
@model_flag
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@engine_flags
def inspect(model: str | None, named: str | None, as_json: bool, **keywords: Any) -> None:
    """Show MODEL's architecture, formats and memory plan, without loading it."""
    from stretto.compat.loading import prepare_for_loading
    from stretto.models.encoders.graphs import is_encoder
    from stretto.planning.fitting import make_plan
    from stretto.planning.siblings import with_sibling
    from stretto.store.opening import open_text_model
    from stretto.store.resolve import resolve_with_preset

    source = one_model(model, named)
    config = Config.from_keywords(keywords)
    settings = prepare_for_loading(config.settings, config.foreign)
    path, preset = resolve_with_preset(source, offline=settings.source.offline)
    file = preset.applied_to_file(open_text_model(path))
    settings = preset.applied_to_settings(settings, file)
    if is_encoder(file):
        _show_encoder(file, settings, as_json)
        return
    plan = with_sibling(make_plan(file, settings), file, settings)
    facts = _model_facts(file, plan) | _plan_facts(plan)
    rules = _rule_decisions(file, plan, settings)
    if as_json:
        click.echo(json.dumps(facts | {"rules": rules}, indent=2))
        return
    for name, value in facts.items():
        _echo(f"{name.replace('_', ' '):16} {_as_text(value)}")
    _echo("execution rules, for the first decode step of one request:")
    for name, decision in rules.items():
        why = "{source} entry {entry} ({reason})".format(**decision)
        _echo(f"  {name} = {json.dumps(decision['value'])}: {why}")


def _show_encoder(file: "ModelFile", settings: Settings, as_json: bool) -> None:
    from stretto import models
    from stretto.models.encoders.graphs import trained_length
    from stretto.planning.encoders import plan_encoder
    from stretto.planning.ledger import MemoryLedger

    plan = plan_encoder(file, settings, MemoryLedger())
    encoder = plan.encoder
    facts = {
        "path": str(file.path),
        "name": file.metadata.text("general.name", ""),
        "architecture": models.architecture(file),
        "task": "reranking" if encoder.is_reranker else "embedding",
        "pooling": encoder.pooling,
        "dimensions": encoder.width,
        "parameters": file.parameters,
        "layers": encoder.config.layers,
        "width": encoder.config.hidden_size,
        "heads": encoder.config.heads,
        "vocabulary": encoder.graph.vocabulary,
        "tokenizer": file.metadata.text("tokenizer.ggml.model", "none"),
        "quantisation": file.quantisation,
        "formats": file.bytes_by_format,
        "trained_context": trained_length(file),
        "ctx_size": plan.limits.context,
        "memory": {
            "weights": plan.footprint.weights,
            "workspace": plan.footprint.workspace,
            "total": plan.footprint.total,
            "available": plan.available,
        },
        "fits": plan.fits,
        "device": "cpu",
        "cpu_target": plan.target.name,
        "threads": plan.threads,
    }
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        _echo(f"{name.replace('_', ' '):16} {_as_text(value)}")


def _as_text(value: Any) -> str:
    """A mapping holds sizes in bytes, and a list holds names."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {human_size(size)}" for key, size in value.items())
    if isinstance(value, list):
        return ", ".join(value) or "none"
    return str(value)


def _echo(line: str) -> None:
    """Print a line. A model file's strings may hold control characters, which are escaped."""
    click.echo(line if line.isprintable() else ascii(line))


def _model_facts(file: "ModelFile", plan: "Plan") -> dict[str, Any]:
    """What the file holds."""
    from stretto import models

    config = models.read_config(file, plan.limits.context)
    return {
        "path": str(file.path),
        "name": file.metadata.text("general.name", ""),
        "architecture": models.architecture(file),
        "parameters": file.parameters,
        "layers": config.layers,
        "width": config.hidden_size,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "vocabulary": plan.graph.vocabulary,
        "tokenizer": file.metadata.text("tokenizer.ggml.model", "none"),
        "chat_template": "tokenizer.chat_template" in file.metadata,
        **_chat_facts(file),
        "quantisation": file.quantisation,
        "formats": file.bytes_by_format,
        "trained_context": models.trained_context(file),
    }


def _chat_facts(file: "ModelFile") -> dict[str, str]:
    """The forms in which the model writes its tool calls and its reasoning."""
    from stretto.text.chat_format import ChatFormat
    from stretto.text.template import ChatTemplate
    from stretto.text.vocabulary import Vocabulary

    try:
        template = ChatTemplate(Vocabulary(file.metadata))
        if not template.source:
            return {"tool_calls": "none", "reasoning": "none"}
        chat = ChatFormat(template)
        origin = "the template's own" if chat.has_own_form else "generic"
        example = " ".join(chat.form.example().split())
        markers = f"{chat.markers.opening} ... {chat.markers.closing}"
        return {
            "tool_calls": f"{origin} ({chat.form.syntax}): {example}",
            "reasoning": markers if chat.reasons else "none",
        }
    except StrettoError as error:  # The other facts are still worth showing.
        return {"tool_calls": f"unknown: {error}", "reasoning": "unknown"}


def _plan_facts(plan: "Plan") -> dict[str, Any]:
    """How the model would be placed, and the memory that it would take."""
    facts: dict[str, Any] = {
        "ctx_size": plan.limits.context,
        "kv_bits_per_value": round(plan.cache_bits, 3),
    }
    if plan.experts:
        facts["experts"] = plan.experts
        facts["experts_used"] = plan.experts_used
        facts["experts_held"] = plan.slots
    facts["drafter"] = plan.draft.network.kind.spec_type if plan.draft else "none"
    facts["lazy_tables"] = sorted(table.name for table in plan.residency.lazy)
    facts["memory"] = {
        "weights": plan.footprint.weights,
        "cache": plan.footprint.cache,
        "workspace": plan.footprint.workspace,
        "total": plan.footprint.total,
        "available": plan.available,
    }
    facts["fits"] = plan.fits
    facts["device"] = plan.device
    if plan.gpu:
        facts["gpu"] = str(plan.gpu)
        facts["gpu_layers"] = plan.gpu_layers
        facts["gpu_memory"] = {"total": plan.on_gpu.total, "available": plan.gpu.memory}
    if plan.devices.shards:
        facts["shards"] = [
            f"{shard.name}: {human_size(plan.sizes[shard].total)}" for shard in plan.devices.shards
        ]
    facts["cpu_target"] = plan.target.name
    facts["threads"] = plan.threads
    return facts


def _rule_decisions(file: "ModelFile", plan: "Plan", settings: Settings) -> dict[str, Any]:
    """For each execution rule: its value, the entry that matched, why, and whose rule it is."""
    from stretto.compat.rules import DEFAULTS, Rules
    from stretto.compat.submit_rules import RuleFile, RulePolicy
    from stretto.runtime.programs import model_facts

    rule_file = settings.gpu.rules
    rules = rule_file.rules if isinstance(rule_file, RuleFile) else Rules({})
    policy = RulePolicy(rules, model_facts(file, plan, plan.gpu or plan.devices.cpu), settings.gpu)
    decisions = {}
    for name in DEFAULTS:
        source = str(rule_file) if name in rules.replaced else "default"
        decisions[name] = asdict(policy.decide(name)) | {"source": source}
    return decisions
