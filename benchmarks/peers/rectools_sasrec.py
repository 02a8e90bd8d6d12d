"""RecTools' SASRec, with a sampled softmax."""

import logging
import warnings

import pandas as pd
from pytorch_lightning import seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

warnings.filterwarnings("ignore", module="rectools|pytorch_lightning")
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)


def iterate_epochs(past):
    """Train indefinitely on the time-ordered `past`. After each epoch, yield a function from users to lists."""
    seed_everything(0, verbose=False)
    timestamps = pd.to_datetime(range(len(past)), unit="s")
    dataset = Dataset.construct(past[["user_id", "item_id"]].assign(datetime=timestamps, weight=1.0))
    architecture = {"n_factors": 64, "n_blocks": 2, "n_heads": 2, "session_max_len": 25}
    model = SASRecModel(loss="sampled_softmax", n_negatives=128, lr=0.003, dropout_rate=0.3, **architecture)
    while True:
        model.fit_partial(dataset, 1, 1)
        yield lambda users: model.recommend(users, dataset, 10, filter_viewed=True, on_unsupported_targets="ignore")
