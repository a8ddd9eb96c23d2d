"""A study's results as a DataFrame, and a figure of your own.

    python examples/study_results.py results/structure/gains

It reads any study's folder, finished or not, and needs no data and no weights.
"""

import sys

from matplotlib.figure import Figure

from tilt_hf import Study

runs = Study.open(sys.argv[1]).results()  # a row for each transfer, with its metrics as columns
runs = runs.dropna(subset="test_perplexity")
means = runs.pivot_table("test_perplexity", index="source", columns="target")
print(means.round(1).to_string())

order = means.iloc[:, 0].sort_values(ascending=False).index
figure = Figure(figsize=(6.5, 1.5 + 0.22 * len(order)), layout="constrained")
axes = figure.subplots()
for target, target_runs in runs.groupby("target"):
    axes.scatter(
        target_runs["test_perplexity"], order.get_indexer(target_runs["source"]), s=12, label=target
    )
axes.set_yticks(range(len(order)), order)
axes.set_xlabel("test perplexity, with a dot for each run")
figure.legend(loc="outside upper center", ncols=2)
figure.savefig("perplexities.png", dpi=150)
print("The figure is perplexities.png")
