"""Running tasks on a Ray cluster."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from yolo_postopt.utils.errors import PostoptError

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_MAX_RETRIES = 5


@dataclass(frozen=True)
class RayCluster:
    """A connection to a cluster, through the module `ray`."""

    ray: Any

    @classmethod
    def connect(cls, address: str) -> Self:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise PostoptError(
                "ray= needs Ray: install this package with its extra, as in pip install '.[ray]'"
            ) from None
        try:
            ray.init(address, ignore_reinit_error=True, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise PostoptError(f"cannot reach ray={address}: {error}") from None
        return cls(ray)

    @property
    def has_gpu(self) -> bool:
        return bool(self.ray.cluster_resources().get("GPU"))

    def map_unordered(
        self, function: Callable[[Any, Any], _Result], shared: object, items: Mapping[_Key, Any], *, uses_gpu: bool
    ) -> Iterator[tuple[_Key, _Result]]:
        """Yield each item's key and `function(shared, item)` as they finish. `shared` is sent only once."""
        ray = self.ray
        task = ray.remote(max_retries=_MAX_RETRIES, num_gpus=int(uses_gpu))(function)
        shared_handle = ray.put(shared)
        pending = {task.remote(shared_handle, item): key for key, item in items.items()}
        while pending:
            (finished,), _ = ray.wait(list(pending))
            yield pending.pop(finished), ray.get(finished)
