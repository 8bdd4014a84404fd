"""The training process's half of the GPU path: it decodes what the workers left as JPEG, and runs the edits."""

import time

import numpy as np
import torch

from trainer.data.batches import Batch, Part, to_device
from trainer.data.buffers import SharedBuffers
from trainer.images.augment.render import render
from trainer.images.bad_files import BadFiles
from trainer.images.cache import GpuCache, HostCache
from trainer.images.cpu_source import ImageFormat
from trainer.images.decode import BadImage, open_image, plain_rgb
from trainer.images.image_set import ImageSet
from trainer.images.nvjpeg import Decoder, wait_for_stream
from trainer.images.packing import Chunk, Packed, Packer, Sent
from trainer.messages import notice


class GpuImageSource:
    """Without a `decoder`, workers decode every file."""

    def __init__(
        self,
        images: ImageSet,
        seed: int,
        form: ImageFormat,
        bad: BadFiles,
        decoder: Decoder | None,
        cache: GpuCache | HostCache | None,
        buffers: SharedBuffers,
    ) -> None:
        self.load = Packer(images, seed, decoder is not None, cache, buffers)
        self.decode_seconds = 0.0
        self._images = images
        self._form = form
        self._bad = bad
        self._decoder = decoder
        self._cache = cache if isinstance(cache, GpuCache) else None
        self._buffers = buffers

    def finish(self, loaded: Packed) -> Batch:
        images = self._form.empty(len(loaded.labels), self._images.output.channels, *(loaded.size or (0, 0)))
        damaged: dict[int, str] = {}
        with self._buffers.reading(loaded.buffer) as content:
            uploaded = self._allocate(loaded.upload_bytes)
            uploaded.copy_(content[: loaded.upload_bytes], non_blocking=True)
            wait_for_stream(self._form.device)  # The worker gets its buffer back at the end of this block.
            first = 0
            for chunk in loaded.chunks:
                target = images[first : first + len(chunk.originals)]
                damaged |= self._finish_chunk(chunk, content[loaded.upload_bytes :], uploaded, target)
                first += len(chunk.originals)

        problems = {self._images.path(index): reason for index, reason in damaged.items()}
        self._bad.count(len(loaded.labels), loaded.problems | problems)
        if loaded.size is None:
            return []
        labels = to_device(torch.from_numpy(loaded.labels), self._form.device, False)
        if not damaged:
            return [Part([images, labels], len(labels))]
        indices = np.concatenate([chunk.originals["index"] for chunk in loaded.chunks])
        sound = np.flatnonzero(~np.isin(indices, list(damaged)))
        if not len(sound):
            return []
        rows = torch.from_numpy(np.resize(sound, len(labels)) if loaded.training else sound)
        return [self._form.part(images[rows], labels[rows])]

    def _finish_chunk(
        self, chunk: Chunk, jpegs: torch.Tensor, uploaded: torch.Tensor, target: torch.Tensor
    ) -> dict[int, str]:
        """Returns {index: reason} for the files that turn out to be damaged."""
        originals = chunk.originals
        scratch = self._allocate(chunk.decoded_bytes + (chunk.tables.scratch_bytes if chunk.tables else 0))
        is_jpeg = originals["sent"] == Sent.JPEG
        addresses = np.where(
            is_jpeg, scratch.data_ptr() + originals["decode_at"], uploaded.data_ptr() + originals["start"]
        )
        damaged = self._decode(originals[is_jpeg], jpegs, scratch) if is_jpeg.any() else {}

        if self._cache:
            for row, original in enumerate(originals):
                index, sent, start, _, width, height, orientation, _, decode_at = original.tolist()
                if sent == Sent.NOTHING:
                    addresses[row] = self._cache.address_of(index)
                elif index not in damaged:
                    pixels = scratch[decode_at:] if sent == Sent.JPEG else uploaded[start:]
                    self._cache.put(index, pixels[: 3 * width * height], width, height, orientation)
        if chunk.tables:
            render(chunk.tables, addresses, uploaded, scratch[chunk.decoded_bytes :], target)
        return damaged

    def _decode(self, files: np.ndarray, jpegs: torch.Tensor, scratch: torch.Tensor) -> dict[int, str]:
        assert self._decoder
        started = time.perf_counter()
        refused = self._decoder.decode(files, jpegs.data_ptr(), scratch.data_ptr())
        self.decode_seconds += time.perf_counter() - started

        damaged = {}
        for row, error in refused.items():
            notice(f"The GPU decoder refused a file ({error}). Such files are decoded on the CPU.", every_rank=True)
            index, _, start, length, *_, decode_at = files[row].tolist()
            try:
                image = open_image(jpegs[start : start + length].numpy().tobytes(), as_viewed=False)
                pixels = torch.tensor(plain_rgb(image)).flatten()
                scratch[decode_at : decode_at + len(pixels)] = to_device(pixels, scratch.device, False)
            except BadImage as problem:
                damaged[index] = str(problem)
        return damaged

    def _allocate(self, size: int) -> torch.Tensor:
        """From a power of two, so that the allocator reuses a few blocks instead of growing with each new size."""
        return torch.empty(1 << size.bit_length(), dtype=torch.uint8, device=self._form.device)[:size]
