"""Room for decoded images at full resolution, filled as they are first read."""

import fcntl
import mmap
import os
import tempfile

import numpy as np
import torch

from trainer.hardware.launch import once_per_node

HEADROOM = 1.2  # The size is an estimate. Images that find no room are decoded each time.
ALIGNMENT = 64


def aligned(size: int | np.ndarray) -> int | np.ndarray:
    return -(-size // ALIGNMENT) * ALIGNMENT


class HostCache:
    """One copy for all the ranks and workers of a node, in memory that goes away with them."""

    def __init__(self, key: str, images: int, estimate: int) -> None:
        table_bytes, self._capacity = 8 * (3 * images + 1), int(estimate * HEADROOM)
        self._file = _shared_file(key, table_bytes + self._capacity)
        memory = mmap.mmap(self._file, table_bytes + self._capacity)
        header = np.frombuffer(memory, np.int64, 3 * images + 1)
        self._used, self._table = header[:1], header[1:].reshape(images, 3)  # start, width, height
        self._pixels = np.frombuffer(memory, np.uint8, offset=table_bytes)

    def get(self, index: int) -> np.ndarray | None:
        if not self._table[index, 2]:
            return None
        start, width, height = self._table[index].tolist()
        return self._pixels[start : start + width * height * 3].reshape(height, width, 3)

    def put(self, index: int, pixels: np.ndarray) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            start = int(self._used[0])
            if self._table[index, 1] or start + pixels.size > self._capacity:
                return
            self._used[0] += pixels.size
            self._table[index, :2] = start, pixels.shape[1]
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
        self._pixels[start : start + pixels.size] = pixels.reshape(-1)
        self._table[index, 2] = pixels.shape[0]  # Last, since it tells readers that the image is there.


class GpuCache:
    """Pixels on the GPU. The table is shared with the workers, so that they can skip the files that it holds."""

    def __init__(self, images: int, estimate: int, device: torch.device) -> None:
        self.table = np.frombuffer(mmap.mmap(-1, 24 * images), np.int64).reshape(images, 3)  # address, width, height
        self._pixels = torch.empty(int(estimate * HEADROOM) + images * ALIGNMENT, dtype=torch.uint8, device=device)
        self._used = 0

    def reserve(self, size: int) -> int | None:
        """The address of `size` free bytes, if there is room."""
        if self._used + size > len(self._pixels):
            return None
        self._used += size
        return self._pixels.data_ptr() + self._used - size

    def write(self, address: int, pixels: torch.Tensor) -> None:
        start = address - self._pixels.data_ptr()
        self._pixels[start : start + len(pixels)].copy_(pixels, non_blocking=True)


def _shared_file(key: str, size: int) -> int:
    def create() -> tuple[int, int]:
        # A memfd isn't limited by /dev/shm, which containers keep small, and a killed job leaves nothing behind.
        if hasattr(os, "memfd_create"):
            file = os.memfd_create("image-cache")
        else:
            with tempfile.TemporaryFile() as temporary:
                file = os.dup(temporary.fileno())
        os.ftruncate(file, size)
        return os.getpid(), file

    owner, file = once_per_node(f"cache {key}", create) if hasattr(os, "memfd_create") else create()
    return file if owner == os.getpid() else os.open(f"/proc/{owner}/fd/{file}", os.O_RDWR)
