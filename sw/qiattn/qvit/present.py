"""A training run as a finding, a table and ROC curves."""

import numpy as np
import pandas as pd

from qiattn.runs.plots import panels
from qiattn.runs.sections import Section
from qiattn.runs.store import Run

_TITLE = "Quantum vision transformer"


def sections(run: Run) -> list[Section]:
    """From as many seeds as finished."""
    samples = run.samples()
    if samples.empty:
        return [Section(_TITLE, "No model has finished training.", None, None)]
    figure, (axes,) = panels(1, height=4.5)
    rows = []
    for name, own in samples.groupby("model", sort=False):
        validation, test = (_spread(own[column]) for column in ("validation_auc", "test_auc"))
        rows.append(
            {"model": name, "seeds": len(own), "validation AUC": validation, "test AUC": test}
        )
        curves = np.array(own["roc"].tolist())
        grid = np.linspace(0, 1, curves.shape[1])
        axes.plot(grid, curves.mean(0), label=f"{name}: {test}")
        axes.fill_between(grid, curves.min(0), curves.max(0), alpha=0.2)
    if "summed_pt_auc" in samples:
        baseline = samples.drop_duplicates("seed")["summed_pt_auc"]
        scores = {"validation AUC": "", "test AUC": _spread(baseline)}
        rows.append({"model": "summed pT", "seeds": len(baseline)} | scores)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate", aspect="equal")
    axes.set_title("Test ROC: the mean, and the seeds' range")
    axes.legend(loc="lower right")
    text = (
        f"Measured on {run.settings['jets']:,} jets, as mean ± standard deviation over seeds. "
        "The circuits are simulated exactly."
    )
    return [Section(_TITLE, text, pd.DataFrame(rows), figure)]


def _spread(values: pd.Series) -> str:
    return f"{values.mean():.4f}" + (f" ± {values.std():.4f}" if len(values) > 1 else "")
