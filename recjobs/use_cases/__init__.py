"""One module for each output table. The publisher, the quality gate, erasure and rollback iterate over `USE_CASES`."""

from recjobs.use_cases.audiences import Audiences
from recjobs.use_cases.base import UseCase
from recjobs.use_cases.bought_together import BoughtTogether
from recjobs.use_cases.buy_again import BuyAgain
from recjobs.use_cases.item_users import ItemUsers
from recjobs.use_cases.neighbors import ItemNeighbors, UserNeighbors
from recjobs.use_cases.popular_by_segment import PopularBySegment
from recjobs.use_cases.popular_items import PopularItems
from recjobs.use_cases.recommendations import Recommendations
from recjobs.use_cases.similar_items import SimilarItems
from recjobs.use_cases.trained import TrainedUseCase
from recjobs.use_cases.vectors import ItemVectors, UserInterests

RECOMMENDATIONS = Recommendations()
"""The commit to its table publishes. The other tables are derived: they follow that commit, and can be rebuilt."""

USE_CASES: list[UseCase] = [
    RECOMMENDATIONS,
    BoughtTogether(),
    Audiences(),
    BuyAgain(),
    PopularBySegment(),
    UserInterests(),
    SimilarItems(),
    ItemVectors(),
    PopularItems(),
    ItemUsers(),
    ItemNeighbors(),
    UserNeighbors(),
]


def get_trained_use_cases() -> dict[str, TrainedUseCase]:
    return {case.table.name: case for case in USE_CASES if isinstance(case, TrainedUseCase)}
