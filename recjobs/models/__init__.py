"""The models, which map histories to scores. Training, ranking and storage are in other packages."""

from recjobs.models.als import Als
from recjobs.models.attrec import AttRec
from recjobs.models.base import Model
from recjobs.models.cmn import Cmn
from recjobs.models.covisitation import Covisitation
from recjobs.models.ease import Ease
from recjobs.models.item_knn import ItemKnn
from recjobs.models.mind import Mind
from recjobs.models.rbm import Rbm
from recjobs.models.sasrec import SasRec
from recjobs.models.trending import Trending
from recjobs.models.user_knn import UserKnn

MODELS: dict[str, type[Model]] = {
    "mind": Mind,
    "attrec": AttRec,
    "cmn": Cmn,
    "rbm": Rbm,
    "sasrec": SasRec,
    "als": Als,
    "item_knn": ItemKnn,
    "user_knn": UserKnn,
    "trending": Trending,
    "ease": Ease,
    "covisitation": Covisitation,
}
