"""Scores as `evaluate` metrics. They are local classes, so they work offline."""

import math
from collections.abc import Iterable
from typing import ClassVar

import evaluate
import numpy as np
from datasets import Features, List, Value
from scipy.stats import binomtest, pearsonr, spearmanr

from tilt_hf.storage import Json
from tilt_hf.tasks.likelihood import loss_metrics


class _Metric(evaluate.Metric):
    inputs: ClassVar[Json]

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(self.__doc__, "", Features(self.inputs))


class Perplexity(_Metric):
    """Compute the perplexity exp(total loss / total targets), as an offline `evaluate` metric.

    Its `compute` takes `losses`, with each sentence's summed loss in nats, and `tokens`, with each
    one's number of targets. It returns the mean `loss`, the `perplexity` and the total `tokens`.

    Examples:
        >>> Perplexity().compute(losses=[2.0, 4.0], tokens=[1, 2])["loss"]
        2.0
    """

    inputs: ClassVar = {"losses": Value("float64"), "tokens": Value("int64")}

    def _compute(self, losses: list[float], tokens: list[int]) -> Json:
        return loss_metrics(losses, sum(tokens))


class AttachmentScores(_Metric):
    """Compute UAS and LAS as the CoNLL 2018 scorer does: with punctuation, without subtypes.

    This is an `evaluate` metric that works offline. Its `compute` takes `predictions` and
    `references`, each with one dictionary for a sentence. A prediction has `heads` and `relations`.
    A reference also has `punctuation`, as the rows of `read_conllu` do. Other keys are ignored.

    `compute` returns `uas` and `las` as shares of `words`, and `punctuation_words`. It also returns
    `uas_no_punct` and `las_no_punct`, which leave punctuation out, unless the references mark no
    word or every word as punctuation. It raises a `ValueError` if a prediction and its reference
    differ in length.

    Examples:
        >>> gold = {"heads": [2, 0], "relations": ["nsubj", "root"], "punctuation": [False, False]}
        >>> parse = {"heads": [2, 0], "relations": ["obj", "root"]}
        >>> AttachmentScores().compute(predictions=[parse], references=[gold])["las"]
        0.5
    """

    _parse: ClassVar = {"heads": List(Value("int32")), "relations": List(Value("string"))}
    inputs: ClassVar = {
        "predictions": _parse,
        "references": _parse | {"punctuation": List(Value("bool"))},
    }

    def add_batch(self, *, predictions: Iterable[Json], references: Iterable[Json]) -> None:
        """Add sentences to those that `compute` will score."""
        given = {"predictions": predictions, "references": references}
        for side, rows in given.items():
            given[side] = [{name: row[name] for name in self.inputs[side]} for row in rows]
        super().add_batch(**given)

    def _compute(self, predictions: list[Json], references: list[Json]) -> Json:
        words = []
        for ours, gold in zip(predictions, references, strict=True):
            columns = (ours["heads"], gold["heads"], ours["relations"], gold["relations"])
            for *parts, is_punctuation in zip(*columns, gold["punctuation"], strict=True):
                head, gold_head, relation, gold_relation = parts
                named = relation.partition(":")[0] == gold_relation.partition(":")[0]
                words.append((head == gold_head, head == gold_head and named, is_punctuation))
        attached, labelled, punctuation = np.array(words).T
        scores = {"uas": float(attached.mean()), "las": float(labelled.mean())}
        if punctuation.any() and not punctuation.all():
            scores["uas_no_punct"] = float(attached[~punctuation].mean())
            scores["las_no_punct"] = float(labelled[~punctuation].mean())
        return scores | {"words": len(words), "punctuation_words": int(punctuation.sum())}


class Accuracy(_Metric):
    """Compute the accuracy with its confidence interval, as an offline `evaluate` metric.

    Its `compute` takes `predictions` and `references`, which are class ids. It returns `accuracy`,
    Wilson's 95% interval as `accuracy_low` and `accuracy_high`, and the number of `examples`.
    `balanced_accuracy` is the mean recall of the classes that occur, and `majority_accuracy` is
    the accuracy of always giving the most frequent of them.

    Examples:
        >>> Accuracy().compute(predictions=[0, 1], references=[0, 0])["accuracy"]
        0.5
    """

    inputs: ClassVar = {"predictions": Value("int32"), "references": Value("int32")}

    def _compute(self, predictions: list[int], references: list[int]) -> Json:
        count, right = len(references), int(np.equal(predictions, references).sum())
        low, high = binomtest(right, count).proportion_ci(method="wilson")
        sizes = np.bincount(references)
        hits = np.bincount(references, np.equal(predictions, references))
        return {
            "accuracy": right / count,
            "accuracy_low": float(low),
            "accuracy_high": float(high),
            "balanced_accuracy": float(np.mean(hits[sizes > 0] / sizes[sizes > 0])),
            "majority_accuracy": float(sizes.max() / count),
            "examples": count,
        }


class ClassificationScores(Accuracy):
    """Compute what `Accuracy` does, with F1 and the Matthews correlation, as GLUE reports them.

    This is an `evaluate` metric that works offline. Its `compute` takes `predictions` and
    `references`, which are class ids. `macro_f1` is the mean F1 of the classes that occur.
    `f1` is that of the class `pos_label`, which is 1 by default, and is left out if that is None.
    A score that is undefined, as when only one class is predicted, is 0 as in scikit-learn.

    Examples:
        >>> ClassificationScores().compute(predictions=[1, 1, 0], references=[1, 0, 0])["f1"]
        0.6666666666666666
    """

    def _compute(
        self, predictions: list[int], references: list[int], pos_label: int | None = 1
    ) -> Json:
        classes = 1 + max(*predictions, *references, pos_label or 0)
        predicted, actual = (
            np.bincount(ids, minlength=classes) for ids in (predictions, references)
        )
        hits = np.bincount(references, np.equal(predictions, references), classes)
        f1 = 2 * hits / np.maximum(1, predicted + actual)
        count = float(len(references))
        covariance = count * hits.sum() - predicted @ actual
        spread = math.sqrt((count**2 - predicted @ predicted) * (count**2 - actual @ actual))
        scores = {} if pos_label is None else {"f1": float(f1[pos_label])}
        scores["macro_f1"] = float(f1[predicted + actual > 0].mean())
        scores["matthews_correlation"] = float(covariance / spread) if spread else 0.0
        return super()._compute(predictions, references) | scores


class RegressionScores(_Metric):
    """Compute Spearman's and Pearson's correlations and the mean squared error, as for STS-B.

    This is an `evaluate` metric that works offline. Its `compute` takes `predictions` and
    `references`, which are numbers. It returns `spearmanr`, `pearson`, `mse` and the number of
    `examples`. If either side is constant, both correlations are 0.

    Examples:
        >>> RegressionScores().compute(predictions=[1.0, 2.0], references=[1.0, 4.0])["mse"]
        2.0
    """

    inputs: ClassVar = {"predictions": Value("float64"), "references": Value("float64")}

    def _compute(self, predictions: list[float], references: list[float]) -> Json:
        is_constant = min(len(set(predictions)), len(set(references))) < 2
        scores = {
            name: 0.0 if is_constant else float(correlation(predictions, references).statistic)
            for name, correlation in (("spearmanr", spearmanr), ("pearson", pearsonr))
        }
        error = float(np.mean(np.subtract(predictions, references) ** 2))
        return scores | {"mse": error, "examples": len(references)}
