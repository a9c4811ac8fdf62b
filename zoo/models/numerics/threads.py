"""The thread pools of the numerical libraries, such as BLAS and OpenMP."""

import sys
from functools import lru_cache

from threadpoolctl import ThreadpoolController


def thread_pools() -> ThreadpoolController:
    """Finding the pools takes longer than a small fit, so it is repeated only after an import, which may add one."""
    return _pools_after(len(sys.modules))


@lru_cache(maxsize=1)
def _pools_after(n_imported_modules: int) -> ThreadpoolController:
    return ThreadpoolController()
