"""Batched JPEG decoding with the nvJPEG library that torchvision ships.

torchvision's own wrapper fixes two flags that matter. Beside a training step on an H200, 256 photos take 22 ms
with NO_PIPELINE and 52 ms without; and only with INTERPOLATE_CHROMA are the pixels the same as libjpeg's.
"""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import numpy as np
import psutil
import torch
import torchvision.io  # noqa: F401  (loads the library)

LANES = 2
_GPU_HYBRID, _HARDWARE = 2, 3
_NO_PIPELINE, _INTERPOLATE_CHROMA = 1, 1 << 5
_INTERLEAVED_RGB = 5


class DecodeError(Exception):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    paths = [region.path for region in psutil.Process().memory_maps() if "libnvjpeg." in region.path]
    if not paths:
        raise DecodeError("this torchvision build has no nvJPEG")
    return ctypes.CDLL(paths[0])


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise DecodeError(f"{function} failed with status {status}")


def wait_for_stream(device: torch.device) -> None:
    """Sleeps until the device's current stream has done what it was given."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True)).synchronize()


class _Handle:
    """nvJPEG's state on the current device, for one thread at a time. Its calls release the GIL."""

    def __init__(self, backend: int) -> None:
        self._handle, self._state = c_void_p(), c_void_p()
        self._batch = 0
        flags = _INTERPOLATE_CHROMA | (_NO_PIPELINE if backend == _HARDWARE else 0)
        _call("nvjpegCreateEx", backend, None, None, flags, byref(self._handle))
        _call("nvjpegJpegStateCreate", self._handle, byref(self._state))

    def decode(self, files: np.ndarray) -> None:
        """A row of `files` is a file's address, its length, the address for its pixels, and its width."""
        images = np.zeros((len(files), 8), np.int64)  # nvjpegImage_t: four planes, then four pitches
        images[:, 0] = files[:, 2]
        images[:, 4] = files[:, 3] * 3
        arrays = [np.ascontiguousarray(files[:, 0]), np.ascontiguousarray(files[:, 1]), images]
        if len(files) != self._batch:
            _call("nvjpegDecodeBatchedInitialize", self._handle, self._state, len(files), 1, _INTERLEAVED_RGB)
        self._batch = 0  # A failed batch must be initialized again.
        pointers = [c_void_p(array.ctypes.data) for array in arrays]
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _call("nvjpegDecodeBatched", self._handle, self._state, *pointers, stream)
        self._batch = len(files)

    def close(self) -> None:
        _call("nvjpegJpegStateDestroy", self._state)
        _call("nvjpegDestroy", self._handle)


class _Lane:
    """A stream with a handle for each subsampling. A handle that gets several is three times slower."""

    def __init__(self, device: torch.device, backend: int) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._backend = backend
        self._handles: dict[int, _Handle] = {}

    def decode(self, files: np.ndarray, subsamplings: np.ndarray, rows: np.ndarray) -> dict[int, DecodeError]:
        refused: dict[int, DecodeError] = {}
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            wait_for_stream(self._stream.device)  # It gives a new thread the CUDA context, which nvJPEG assumes.
            for subsampling in np.unique(subsamplings[rows]).tolist():
                if subsampling not in self._handles:
                    self._handles[subsampling] = _Handle(self._backend)
                refused |= self._sift(self._handles[subsampling], files, rows[subsamplings[rows] == subsampling])
            wait_for_stream(self._stream.device)
        return refused

    def _sift(self, handle: _Handle, files: np.ndarray, rows: np.ndarray) -> dict[int, DecodeError]:
        """One file fails the whole call, so a failed call is halved until that file is alone."""
        try:
            handle.decode(files[rows])
            return {}
        except DecodeError as error:
            wait_for_stream(self._stream.device)
            if len(rows) == 1:
                return {int(rows[0]): error}
        half = len(rows) // 2
        return self._sift(handle, files, rows[:half]) | self._sift(handle, files, rows[half:])


class Decoder:
    """Shares each batch among a few threads. One alone leaves the JPEG engine idle while it copies and waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        backend = _HARDWARE if has_engine() else _GPU_HYBRID
        self._lanes = [_Lane(device, backend) for _ in range(LANES if backend == _HARDWARE else 1)]
        self._threads = ThreadPoolExecutor(len(self._lanes), "nvjpeg")

    def decode(
        self,
        sources: np.ndarray,
        lengths: np.ndarray,
        targets: np.ndarray,
        widths: np.ndarray,
        subsamplings: np.ndarray,
    ) -> dict[int, DecodeError]:
        """Decode from host addresses to packed RGB at device addresses. Returns the files that it refuses, by row."""
        files = np.column_stack([sources, lengths, targets, widths])
        largest_first = np.argsort(-lengths)  # The small ones then run beside them, and none is left to wait for.
        # The JPEG engine works outside the stream's order, and the targets may have just been in use on it.
        wait_for_stream(self._device)
        jobs = [
            self._threads.submit(lane.decode, files, subsamplings, largest_first[number :: len(self._lanes)])
            for number, lane in enumerate(self._lanes)
        ]
        return {row: error for job in jobs for row, error in job.result().items()}


@functools.cache
def has_engine() -> bool:
    """Whether the current device has a JPEG engine. Raises DecodeError if nvJPEG can't be used at all."""
    try:
        _Handle(_HARDWARE).close()
    except DecodeError:
        _Handle(_GPU_HYBRID).close()
        return False
    return True
