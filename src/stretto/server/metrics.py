"""The server's status in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from stretto.server.figures import FIGURES
from stretto.server.wire import Json

_FAMILIES = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily}


class _Figures(Collector):
    """The figures of one status. With several models, each has a label that names its model."""

    def __init__(self, now: Json) -> None:
        self._now = now

    def collect(self) -> Iterator[Metric]:
        each_model = self._now.get("models")
        for kind, group, name, meaning in FIGURES:
            unit = "_bytes" if group == "memory" else ""
            is_labelled = each_model is not None and name != "resident"
            metric = _FAMILIES[kind](
                f"stretto_{group}_{name}{unit}", meaning, labels=["model"] if is_labelled else []
            )
            for figures in each_model if each_model is not None and is_labelled else [self._now]:
                if figures.get(group):
                    labels = [figures["model"]] if is_labelled else []
                    metric.add_metric(labels, figures[group][name])
            if metric.samples:
                yield metric
        if each_model is not None:
            meaning = "Whether the model is in memory"
            loaded = GaugeMetricFamily("stretto_model_loaded", meaning, labels=["model"])
            for figures in each_model:
                loaded.add_metric([figures["model"]], int(figures["state"] == "loaded"))
            yield loaded


def as_metrics(now: Json) -> Response:
    """A status in Prometheus's text format."""
    return Response(generate_latest(_Figures(now)), media_type=CONTENT_TYPE_LATEST)
