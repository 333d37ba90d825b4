"""A least-recently-used cache for results that are keyed by an image's pixels."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from PIL.Image import Image

Value = TypeVar("Value")


def compute_pixel_key(view: Image) -> tuple[tuple[int, int], str]:
    return view.size, hashlib.sha256(view.tobytes()).hexdigest()


class LruCache(Generic[Value]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = compute()
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        self._values.move_to_end(key)
        return self._values[key]

    def clear(self) -> None:
        self._values.clear()
