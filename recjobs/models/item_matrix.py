"""The base of models that learn one sparse item-to-item matrix."""

from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from recjobs.data.catalog import Catalog
from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels.ragged_tensor import RaggedTensor
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.models.base import SparseModel
from recjobs.models.item_knn import build_history_matrix

_BUFFER_TYPES = {"row_offsets": torch.int64, "columns": torch.int32, "values": torch.float32}


class ItemMatrixModel(SparseModel):
    """An item's score is the weighted sum of its entries in the rows of the history's items."""

    history_decay: ClassVar[float]
    """The weight of a user's n-th newest item is divided by n to this power."""
    row_offsets: Tensor
    columns: Tensor
    values: Tensor
    _matrix: SparseMatrix | None = None

    def __init__(self, options: Any, catalog: Catalog) -> None:
        super().__init__(options, catalog)
        self.set_matrix(csr_array((len(catalog), len(catalog))))

    def set_matrix(self, matrix: csr_array) -> None:
        """`matrix` may lack the rows and columns of the catalog's last items."""
        offsets = np.pad(matrix.indptr, (0, len(self.catalog) - matrix.shape[0]), "edge")
        for (name, dtype), array in zip(_BUFFER_TYPES.items(), (offsets, matrix.indices, matrix.data), strict=True):
            setattr(self, name, nn.Buffer(self.to_tensor(array).to(dtype)))
        self._max_length = int(np.diff(offsets).max(initial=0))

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """The buffers' sizes depend on the data, so they are set first."""
        offsets, columns, values = (state_dict[name].numpy(force=True) for name in _BUFFER_TYPES)
        self.set_matrix(csr_array((values, columns, offsets), (len(offsets) - 1,) * 2))
        return super().load_state_dict(state_dict | {"row_offsets": self.row_offsets}, strict, assign)

    def compute_factors(self, users: HistoryTensors) -> tuple[SparseMatrix, SparseMatrix]:
        if self._matrix is None or self._matrix.values is not self.values:  # it caches a sorted copy on a GPU
            columns = RaggedTensor(self.row_offsets, self.columns, self._max_length)
            self._matrix = SparseMatrix(columns, self.values, len(self.catalog))
        return build_history_matrix(users, len(self.catalog), self.history_decay), self._matrix
