"""Numba's cache on disk, with any damaged or unwritable file treated as a miss."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core import caching, serialize


class _VerifiedCacheFile(caching.IndexDataCacheFile):
    """Each entry has a checksum, since damaged machine code would run, and its key, since two writers can collide."""

    def _load_index(self) -> dict[Any, str]:
        try:
            return dict(super()._load_index())
        except Exception:  # a damaged pickle can raise any type
            return {}

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps((key, data))
        super().save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, content = super().load(key)
            if checksum == zlib.crc32(content):
                stored_key, data = pickle.loads(content)
                return data if stored_key == key else None
        return None


class KernelCache(caching.FunctionCache):
    """The cache of one function. The constructor raises `RuntimeError` if Numba finds no directory for it."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)
