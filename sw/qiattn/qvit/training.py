"""Training and scoring the classifier, and its checkpoints."""

import copy
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import torch
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor

from qiattn.errors import InputError, first_line
from qiattn.files import replacing
from qiattn.qvit.jets import Jets, Split
from qiattn.qvit.model import Architecture, JetClassifier

FORMAT, VERSION = "qiattn-qvit", 1
BATCH, LEARNING_RATE = 32, 5e-4
#: The false-positive rates at which ROC curves are kept.
ROC_GRID = np.linspace(0, 1, 201)

_DAMAGE = (EOFError, LookupError, RuntimeError, TypeError, ValueError, pickle.PickleError)


class Checkpoint(NamedTuple):
    """A model, with the seed and the fingerprint of the jets that it was trained on."""

    model: JetClassifier
    seed: int
    jets: str

    def save(self, path: Path) -> None:
        """Tensors and plain values only."""
        stored = {"format": FORMAT, "version": VERSION, "seed": self.seed, "jets": self.jets}
        shape = attrs.asdict(self.model.architecture)
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save(stored | {"architecture": shape, "state": self.model.state_dict()}, file)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """No code in the file is run."""
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            if (found := (stored["format"], stored["version"])) != (FORMAT, VERSION):
                raise ValueError(f"it is {found[0]} {found[1]}, and this reads {FORMAT} {VERSION}")
            model = JetClassifier(Architecture(**stored["architecture"]))
            model.load_state_dict(stored["state"])
            return cls(model.eval(), stored["seed"], stored["jets"])
        except _DAMAGE as error:
            # torch's own advice would be to let the file run code.
            is_foreign = isinstance(error, EOFError | pickle.PickleError)
            reason = "it is damaged, or another kind of file" if is_foreign else first_line(error)
            raise InputError(f"{path} is not a checkpoint of qiattn qvit: {reason}") from error


def step(
    model: JetClassifier, optimiser: torch.optim.Optimizer, inputs: tuple[Tensor, Tensor], y: Tensor
) -> None:
    """Learn from one batch."""
    optimiser.zero_grad()
    loss = torch.nn.functional.binary_cross_entropy_with_logits(model(*inputs), y)
    loss.backward()
    optimiser.step()


def new_optimiser(model: JetClassifier, rate: float = LEARNING_RATE) -> torch.optim.Optimizer:
    """The paper's."""
    return torch.optim.Adam(model.parameters(), rate, fused=True)


def train(
    jets: Jets,
    architecture: Architecture,
    seed: int,
    epochs: int,
    path: Path,
    on_epoch: Callable[[float], object] = float,
    *,
    rate: float = LEARNING_RATE,
    batch_size: int = BATCH,
) -> JetClassifier:
    """The model of the epoch with the best validation AUC, which ``path`` holds all along."""
    split, rng = jets.split(seed), np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = best = JetClassifier(architecture)
        model.fit_scales(jets.channel_totals[split.training], jets.features[split.training])
        optimiser, best_auc = new_optimiser(model, rate), -1.0
        for _ in range(epochs):
            model.train()
            for batch in _batches(rng.permutation(split.training), batch_size):
                step(model, optimiser, jets.inputs(batch, rng), jets.labels[batch])
            if (auc := score(model, jets, split.validation)[0]) > best_auc:
                best, best_auc = copy.deepcopy(model), auc
                Checkpoint(best, seed, jets.fingerprint).save(path)
            on_epoch(auc)
    return best


@torch.no_grad()
def score(model: JetClassifier, jets: Jets, indices: np.ndarray) -> tuple[float, list[float]]:
    """The AUC on these jets, and the true-positive rate at each point of ``ROC_GRID``."""
    labels = jets.labels[indices]
    if labels.min() == labels.max():
        raise InputError(f"every jet has label {labels[0]:g}, so there is no AUC")
    model.eval()
    odds = torch.cat([model(*jets.inputs(batch)) for batch in _batches(indices)])
    if not odds.isfinite().all():
        raise InputError("the model's outputs are not finite: try a lower --learning-rate")
    false_rate, true_rate, _ = roc_curve(labels, odds)
    return float(roc_auc_score(labels, odds)), np.interp(ROC_GRID, false_rate, true_rate).tolist()


def summed_pt_auc(jets: Jets, split: Split) -> float:
    """The test AUC of the jet's pT alone. The training jets say which label has the higher."""
    training, test = (
        float(roc_auc_score(jets.labels[part], jets.features[part, 0]))
        for part in (split.training, split.test)
    )
    return test if training >= 0.5 else 1 - test


def _batches(indices: np.ndarray, size: int = BATCH) -> list[np.ndarray]:
    return np.split(indices, range(size, len(indices), size))
