"""torch-rechub's MIND. It accepts a temperature but never applies it, so the loss here does."""

import numpy as np
import pandas as pd
import torch
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.matching import MIND

from benchmarks.peers import to_list_rows

WINDOW, NEGATIVES, TEMPERATURE = 20, 128, 0.1


def iterate_epochs(past):
    """Train indefinitely on the time-ordered `past`. After each epoch, yield a function from users to lists."""
    torch.manual_seed(0)
    codes, items = pd.factorize(past.item_id)
    histories, size = past.assign(code=codes + 1).groupby("user_id").code.agg(list), len(items) + 1
    windows = torch.tensor([_pad_window(sequence[:stop]) for sequence in histories for stop in range(1, len(sequence))])
    labels = torch.tensor([item for sequence in histories for item in sequence[1:]])

    def share_table(name):
        return [SequenceFeature(name, size, 64, pooling="concat", shared_with="item")]

    user_features, item_features = [SparseFeature("user", 1, 8)], [SparseFeature("item", size, 64)]
    model = MIND(user_features, share_table("history"), item_features, share_table("negatives"), WINDOW)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)

    @torch.no_grad()
    def recommend(users):
        model.eval().mode, top_items = "item", []
        table = model({"item": torch.arange(size)})
        model.mode = "user"
        for batch in np.array_split(users, 1 + len(users) // 500):
            history = torch.tensor([_pad_window(sequence) for sequence in histories[batch]])
            scores = (model({"user": torch.zeros(len(batch), dtype=int), "history": history}) @ table.T).amax(1)
            for row, sequence in zip(scores, histories[batch], strict=True):
                row[[0, *sequence]] = -torch.inf
            top_items.append(scores.topk(10).indices)
        return to_list_rows(users, items.to_numpy()[torch.cat(top_items) - 1])

    while True:
        model.train().mode = None
        for batch in torch.randperm(len(labels)).split(512):
            zeros, negatives = torch.zeros_like(batch), torch.randint(1, size, (len(batch), NEGATIVES))
            cosines = model({"user": zeros, "history": windows[batch], "item": labels[batch], "negatives": negatives})
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(cosines / TEMPERATURE, zeros).backward()
            optimizer.step()
        yield recommend


def _pad_window(items):
    return items[-WINDOW:] + [0] * (WINDOW - len(items))
