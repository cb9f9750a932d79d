"""Array types and views that several stages share."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow as pa

Floats = NDArray[np.float64]


def text_buffers(texts: "pa.Array") -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes of large strings, not copied, and the offsets [texts + 1] into them."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds.copy()
