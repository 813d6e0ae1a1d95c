"""The settings of glibc's allocator."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """Keep up to 512 MiB of freed memory. Returning it at each step costs up to a third of the time in page faults."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**29)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
