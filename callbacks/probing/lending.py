"""Copy-on-write for a large model's weights: a trial shares their memory, and saves it only just before a write."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage, nn

from ..trainer.internals import WriteWatch

LEAST_LENT_BYTES = 2**25  # copying a smaller model takes less time than watching each operation


def parameter_bytes(root: nn.Module) -> int:
    return sum(each.nbytes for each in root.parameters() if _is_plain(each))


def _is_plain(tensor: Any) -> TypeGuard[Tensor]:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


class Lender(WriteWatch):
    """An undo log for the memory of some tensors. It sees the writes that are made within `with`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lent: dict[int, UntypedStorage] = {}
        self._saved: dict[int, UntypedStorage] = {}

    def lends(self, tensor: object) -> bool:
        """Watch `tensor` from now on, unless it is of a kind that cannot be watched."""
        if not _is_plain(tensor):
            return False
        self._lent[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return True

    def before_write(self, tensor: Tensor) -> None:
        address = tensor.untyped_storage().data_ptr() if _is_plain(tensor) else None
        if address is not None and address in self._lent and address not in self._saved:
            self._saved[address] = self._lent[address].clone()

    def undo(self) -> None:
        while self._saved:
            address, saved = self._saved.popitem()
            self._lent[address].copy_(saved)
