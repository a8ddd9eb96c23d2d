"""Scores as `evaluate` metrics. They are local classes, so they work offline."""

import math
from typing import Any

import datasets
import evaluate


class Perplexity(evaluate.Metric):
    """exp(total loss / total targets), from each sentence's summed loss and number of targets."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="losses: summed loss of each sentence, in nats. tokens: its targets.",
            features=datasets.Features(
                {"losses": datasets.Value("float64"), "tokens": datasets.Value("int64")}
            ),
        )

    def _compute(self, losses: list[float], tokens: list[int]) -> dict[str, Any]:
        total = sum(tokens)
        loss = math.fsum(losses) / total
        return {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            "tokens": total,
        }
