"""Prometheus series for the fleet and for one worker, and the server that offers them."""

from stepfleet.worker.metrics.process import WorkerMetrics
from stepfleet.worker.metrics.server import MetricsServer

__all__ = ["MetricsServer", "WorkerMetrics"]
