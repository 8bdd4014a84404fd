"""Batched JPEG decoding with the nvJPEG library that torchvision ships.

torchvision's own wrapper fixes two flags that matter. Beside a training step on an H200, 256 photos take 22 ms
with NO_PIPELINE and 52 ms without; and only with INTERPOLATE_CHROMA are the pixels the same as libjpeg's.
"""

import ctypes
import functools
import importlib.util
from ctypes import byref, c_void_p

import numpy as np
import psutil
import torch
import torchvision.io  # noqa: F401  (loads the library)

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


class Decoder:
    """For the current device, and one thread at a time. Its calls release the GIL."""

    def __init__(self) -> None:
        self._handle, self._state, self._batch = c_void_p(), c_void_p(), 0
        try:
            _call("nvjpegCreateEx", _HARDWARE, None, None, _NO_PIPELINE | _INTERPOLATE_CHROMA, byref(self._handle))
            self.has_engine = True
        except DecodeError:
            _call("nvjpegCreateEx", _GPU_HYBRID, None, None, _INTERPOLATE_CHROMA, byref(self._handle))
            self.has_engine = False
        _call("nvjpegJpegStateCreate", self._handle, byref(self._state))

    def decode(self, sources: np.ndarray, lengths: np.ndarray, targets: np.ndarray, widths: np.ndarray) -> None:
        """Decode from host addresses to packed RGB at device addresses, and wait for the current stream."""
        stream = torch.cuda.current_stream()
        images = np.zeros((len(sources), 8), np.int64)  # nvjpegImage_t: four planes, then four pitches
        images[:, 0], images[:, 4] = targets, widths * 3
        arrays = [np.ascontiguousarray(array, np.int64) for array in (sources, lengths, images)]
        # The JPEG engine works outside the stream's order, and the targets may have just been in use on it.
        _wait_for(stream)
        try:
            if len(sources) != self._batch:
                _call("nvjpegDecodeBatchedInitialize", self._handle, self._state, len(sources), 1, _INTERLEAVED_RGB)
                self._batch = len(sources)
            pointers = [c_void_p(array.ctypes.data) for array in arrays]
            _call("nvjpegDecodeBatched", self._handle, self._state, *pointers, c_void_p(stream.cuda_stream))
        except DecodeError:
            self._batch = 0  # A failed batch must be initialized again.
            raise
        finally:
            _wait_for(stream)

    def close(self) -> None:
        _call("nvjpegJpegStateDestroy", self._state)
        _call("nvjpegDestroy", self._handle)


def _wait_for(stream: torch.cuda.Stream) -> None:
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


def probe() -> tuple[bool, str | None]:
    """Whether the current device has a JPEG engine, and what prevents GPU decoding altogether, if anything does."""
    if importlib.util.find_spec("triton") is None:
        return False, "Triton isn't installed"
    try:
        decoder = Decoder()
    except (DecodeError, OSError, AttributeError) as error:
        return False, str(error)
    decoder.close()
    return decoder.has_engine, None
