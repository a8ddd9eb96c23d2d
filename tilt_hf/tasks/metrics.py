"""Defines scores as `evaluate` metrics. They are local classes, so they work offline."""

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

    Call its `compute` method with these keywords.

    Args:
        losses: The summed loss of each sentence, in nats.
        tokens: The number of predicted tokens in each sentence.

    Returns:
        The mean `loss`, the `perplexity` and the total number of `tokens`.

    Examples:
        >>> from tilt_hf import Perplexity
        >>> Perplexity().compute(losses=[2.0, 4.0], tokens=[1, 2])["loss"]
        2.0
    """

    inputs: ClassVar = {"losses": Value("float64"), "tokens": Value("int64")}

    def _compute(self, losses: list[float], tokens: list[int]) -> Json:
        return loss_metrics(losses, sum(tokens))


class AttachmentScores(_Metric):
    """Compute a parser's UAS and LAS, as an offline `evaluate` metric.

    As in the CoNLL 2018 scorer, punctuation counts and relation subtypes are ignored. Call its
    `compute` method with these keywords.

    Args:
        predictions: One dictionary for each sentence, with its `heads` and `relations`. Other keys
            are ignored.
        references: The gold parses in the same form. Each also has `punctuation`, as the rows of
            `read_conllu` do.

    Returns:
        The scores `uas` and `las`, from 0 to 1, and the counts `words` and `punctuation_words`. If
        some but not all words are punctuation, `uas_no_punct` and `las_no_punct` leave those out.

    Raises:
        ValueError: If a prediction and its reference differ in length.

    Examples:
        >>> from tilt_hf import AttachmentScores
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
        """Add sentences to those that `compute` will score.

        Args:
            predictions: The predicted parses, in the form that `compute` takes.
            references: The gold parses of the same sentences.
        """
        inputs = {"predictions": predictions, "references": references}
        for side, rows in inputs.items():
            inputs[side] = [{name: row[name] for name in self.inputs[side]} for row in rows]
        super().add_batch(**inputs)

    def _compute(self, predictions: list[Json], references: list[Json]) -> Json:
        words = []
        for predicted, gold in zip(predictions, references, strict=True):
            columns = (predicted["heads"], gold["heads"], predicted["relations"], gold["relations"])
            for *parts, is_punctuation in zip(*columns, gold["punctuation"], strict=True):
                head, gold_head, relation, gold_relation = parts
                same_relation = relation.partition(":")[0] == gold_relation.partition(":")[0]
                words.append(
                    (head == gold_head, head == gold_head and same_relation, is_punctuation)
                )
        attached, labelled, punctuation = np.array(words).T
        scores = {"uas": float(attached.mean()), "las": float(labelled.mean())}
        if punctuation.any() and not punctuation.all():
            scores["uas_no_punct"] = float(attached[~punctuation].mean())
            scores["las_no_punct"] = float(labelled[~punctuation].mean())
        return scores | {"words": len(words), "punctuation_words": int(punctuation.sum())}


class Accuracy(_Metric):
    """Compute the accuracy with its confidence interval, as an offline `evaluate` metric.

    Call its `compute` method with these keywords.

    Args:
        predictions: The predicted class id of each example.
        references: The correct class id of each example.

    Returns:
        The `accuracy`, its 95% Wilson interval as `accuracy_low` and `accuracy_high`, and the
        number of `examples`. `balanced_accuracy` is the mean recall of the classes that occur, and
        `majority_accuracy` is the accuracy of always predicting the most frequent class.

    Examples:
        >>> from tilt_hf import Accuracy
        >>> Accuracy().compute(predictions=[0, 1], references=[0, 0])["accuracy"]
        0.5
    """

    inputs: ClassVar = {"predictions": Value("int32"), "references": Value("int32")}

    def _compute(self, predictions: list[int], references: list[int]) -> Json:
        count = len(references)
        right = int(np.equal(predictions, references).sum())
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
    """Compute the accuracy, F1 and Matthews correlation, as an offline `evaluate` metric.

    These are the scores that GLUE reports. A score that is undefined, as when only one class is
    predicted, is 0 as in scikit-learn. Call its `compute` method with these keywords.

    Args:
        predictions: The predicted class id of each example.
        references: The correct class id of each example.
        pos_label: The class whose F1 is returned as `f1`. It is 1 by default. With None, `f1` is
            left out.

    Returns:
        The scores of `Accuracy`, with `f1`, `matthews_correlation` and `macro_f1`, which is the
        mean F1 of the classes that occur.

    Examples:
        >>> from tilt_hf import ClassificationScores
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

    This is an `evaluate` metric that works offline. Call its `compute` method with these keywords.

    Args:
        predictions: The predicted number for each example.
        references: The correct number for each example.

    Returns:
        The scores `spearmanr`, `pearson` and `mse`, and the number of `examples`. If the
        predictions or the references are all equal, both correlations are 0.

    Examples:
        >>> from tilt_hf import RegressionScores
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
