"""Heat maps of what each head did."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qiattn.files import write_picture
from qiattn.quality.evaluate import Evaluation


def save_heat_maps(evaluation: Evaluation, title: str, path: Path) -> None:
    """Draw the rows amplified, the probability moved and any share fetched, by layer and head."""
    maps = {"Rows amplified": evaluation.amplified, "Probability moved, mean": evaluation.moved}
    if evaluation.fetched:
        maps["Tokens fetched, by key/value head"] = evaluation.fetched
    figure = Figure(figsize=(5 * len(maps), 5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, layers) in zip(figure.subplots(1, len(maps)), maps.items(), strict=True):
        values = np.array(list(itertools.zip_longest(*layers, fillvalue=np.nan))).T
        image = axes.imshow(values, aspect="auto", vmin=0, vmax=np.nanmax(values) or 1)
        figure.colorbar(image, format=PercentFormatter(1))
        axes.set(title=name, xlabel="head", ylabel="layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    write_picture(path, figure)
