"""`stretto inspect`: what a model is, and how it would run here."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from stretto.base.files import human_size
from stretto.cli.flags import engine_flags, model_flag, one_model

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@engine_flags
def inspect(model: str | None, named: str | None, as_json: bool, **keywords: Any) -> None:
    """Show MODEL's architecture, formats and memory plan, without loading it."""
    facts = _facts(one_model(model, named), keywords)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    rules = facts.pop("rules")
    for name, value in facts.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key} {human_size(size)}" for key, size in value.items())
        elif isinstance(value, list):
            value = ", ".join(value) or "none"
        line = f"{name.replace('_', ' '):16} {value}"
        click.echo(line if line.isprintable() else ascii(line))
    click.echo("rules, for one row at the start of an answer:")
    for name, it in rules.items():
        why = "{source} entry {entry} ({reason})".format(**it)
        line = f"  {name} = {json.dumps(it['value'])}: {why}"
        click.echo(line if line.isprintable() else ascii(line))


def _experts(plan: "Plan") -> dict[str, int]:
    counts = {
        "experts": plan.experts,
        "experts_used": plan.experts_used,
        "experts_held": plan.slots,
    }
    return counts if plan.experts else {}


def _facts(model: str, keywords: dict[str, Any]) -> dict[str, Any]:
    from stretto import models
    from stretto.compat.loading import prepare_for_loading
    from stretto.compat.rules import DEFAULTS, Rules
    from stretto.compat.submit_rules import RuleFile, RulePolicy
    from stretto.config import Config
    from stretto.formats.model_file import open_model
    from stretto.planning.fitting import make_plan
    from stretto.runtime.programs import model_facts
    from stretto.store.resolve import resolve

    given = Config.from_keywords(keywords)
    settings = prepare_for_loading(given.settings, given.foreign)
    file = open_model(resolve(model, offline=settings.source.offline))
    plan, meta = make_plan(file, settings), file.metadata
    rules = settings.gpu.rules.rules if isinstance(settings.gpu.rules, RuleFile) else Rules({})
    policy = RulePolicy(rules, model_facts(file, plan, plan.gpu or plan.devices.cpu), settings.gpu)
    config = models.read_config(file, plan.limits.context)
    return {
        "path": str(file.path),
        "name": meta.text("general.name", ""),
        "architecture": models.architecture(file),
        "parameters": file.parameters,
        "layers": config.layers,
        "width": config.hidden_size,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "vocabulary": plan.graph.vocabulary,
        "tokenizer": meta.text("tokenizer.ggml.model", "none"),
        "chat_template": "tokenizer.chat_template" in meta,
        "quantisation": file.quantisation,
        "formats": file.bytes_by_format,
        "trained_context": models.trained_context(file),
        "ctx_size": plan.limits.context,
        "kv_bits_per_value": round(plan.cache_bits, 3),
        **_experts(plan),
        "drafter": plan.draft.network.kind.spec_type if plan.draft else "none",
        "lazy_tables": sorted(table.name for table in plan.residency.lazy),
        "memory": {
            name: getattr(plan.footprint, name)
            for name in ("weights", "cache", "workspace", "total")
        }
        | {"available": plan.available},
        "fits": plan.fits,
        "device": plan.device,
        **(
            {
                "gpu": str(plan.gpu),
                "gpu_layers": plan.gpu_layers,
                "gpu_memory": {"total": plan.on_gpu.total, "available": plan.gpu.memory},
            }
            if plan.gpu
            else {}
        ),
        **(
            {
                "shards": [
                    f"{s.name}: {human_size(plan.sizes[s].total)}" for s in plan.devices.shards
                ]
            }
            if plan.devices.shards
            else {}
        ),
        "cpu_target": plan.target.name,
        "threads": plan.threads,
        "rules": {
            name: asdict(policy.decide(name))
            | {"source": str(settings.gpu.rules) if name in policy.rules.replaced else "default"}
            for name in DEFAULTS
        },
    }
