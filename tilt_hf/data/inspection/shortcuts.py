"""What a classifier scores when it sees only a surface feature of the input."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from tilt_hf.data.files.labelled import Labelled
from tilt_hf.errors import import_extra

_SYMBOLS = 200  # the commonest; all others count as one
_FEATURES: dict[str, Callable[[list[str]], dict[str, Any]]] = {
    "length": lambda symbols: {"length": len(symbols)},
    "bag of symbols": Counter,
    "first symbol": lambda symbols: dict.fromkeys(symbols[:1], 1),
    "last symbol": lambda symbols: dict.fromkeys(symbols[-1:], 1),
}


def shortcut_scores(train: list[Labelled], test: list[Labelled]) -> dict[str, float]:
    """Test accuracy of the majority class, and of a random forest on each feature."""
    import_extra("sklearn", "nilm", "The audit")
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.feature_extraction import DictVectorizer

    labels, answers = [row.label for row in train], [row.label for row in test]
    counts = Counter(labels)
    scores = {
        "majority class": answers.count(max(sorted(counts), key=counts.__getitem__)) / len(test)
    }
    common = Counter(symbol for row in train for symbol in row.input.split()).most_common(_SYMBOLS)
    known = {symbol: symbol for symbol, _ in common}
    inputs = [
        [known.get(symbol, "rare symbol") for symbol in row.input.split()] for row in train + test
    ]
    for name, feature in _FEATURES.items():
        table = DictVectorizer(sparse=False).fit_transform(feature(row) | {"": 0} for row in inputs)
        forest = RandomForestClassifier(30, random_state=0).fit(table[: len(train)], labels)
        scores[name] = float(forest.score(table[len(train) :], answers))
    return scores
