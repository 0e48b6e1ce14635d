"""Running tasks on a Ray cluster."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from yolo_postopt.utils.errors import PostoptError

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_MAX_RETRIES = 5


def _connect(address: str) -> Any:
    """Connect this process to the cluster at `address`, and return the `ray` module."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise PostoptError("ray= needs Ray: install this package with its extra, as in pip install '.[ray]'") from None
    try:
        ray.init(address, ignore_reinit_error=True, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise PostoptError(f"cannot reach ray={address}: {error}") from None
    return ray


class RayCluster:
    """A connection to the cluster at `address`."""

    def __init__(self, address: str) -> None:
        self._ray = _connect(address)

    @property
    def has_gpu(self) -> bool:
        return bool(self._ray.cluster_resources().get("GPU"))

    def map_unordered(
        self, function: Callable[[Any, Any], _Result], shared: object, items: Mapping[_Key, Any], *, uses_gpu: bool
    ) -> Iterator[tuple[_Key, _Result]]:
        """Yield each item's key and `function(shared, item)` as they finish. `shared` is sent only once."""
        ray = self._ray
        task = ray.remote(max_retries=_MAX_RETRIES, num_gpus=int(uses_gpu))(function)
        shared_handle = ray.put(shared)
        pending = {task.remote(shared_handle, item): key for key, item in items.items()}
        while pending:
            (finished,), _ = ray.wait(list(pending))
            yield pending.pop(finished), ray.get(finished)
