"""Reads the host, its software, and how fast it reads the user's data. To be run in a child process."""

import os
import random
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import perf_counter

import threadpoolctl
import torch

from trainer.checkup.readings import DataReading, HostReading
from trainer.hardware.cpu import read_cpu
from trainer.hardware.gpu import read_gpus, why_gpus_are_unusable
from trainer.images.decode import BadImage, open_image, read_bytes, to_rgb
from trainer.images.index import find_images
from trainer.messages import UserError

DATA_SECONDS = 3.0
MOST_FILES, MOST_BYTES, CHUNK = 200, 256 << 20, 4 << 20


def read_host() -> HostReading:
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    pools = [pool for pool in pools if "numpy" in pool["filepath"]] or pools
    driver = None
    with suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    return HostReading(
        cpu=read_cpu(),
        shm_free=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        blas=[(f"{pool['internal_api']} {pool['version']}", pool["num_threads"]) for pool in pools],
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        architectures=torch.cuda.get_arch_list(),
        driver=driver,
        gpus=read_gpus(),
        gpu_problem=why_gpus_are_unusable(),
    )


def read_data(given: str) -> DataReading:
    path = Path(given).expanduser()
    if not path.exists():
        raise UserError(f"{path} doesn't exist")
    try:
        images = find_images(path)
    except UserError:
        return _read_plainly(path)
    chosen = random.sample(range(len(images)), min(len(images), MOST_FILES))
    files = size = 0
    reading = decoding = 0.0
    unreadable = []
    for name in map(images.path, chosen):
        _evict(name)
        files, start = files + 1, perf_counter()
        try:
            size += len(content := read_bytes(name))
            reading += (read_at := perf_counter()) - start
            to_rgb(open_image(content))
            decoding += perf_counter() - read_at
        except BadImage as error:
            unreadable.append(f"{name}: {error}")
        if reading + decoding > DATA_SECONDS:
            break
    return DataReading(str(path), files, size, reading, (files - len(unreadable)) / (decoding or 1), unreadable)


def _read_plainly(path: Path) -> DataReading:
    files = size = 0
    seconds = 0.0
    for name in [path] if path.is_file() else islice(filter(Path.is_file, path.rglob("*")), MOST_FILES):
        _evict(name)
        files, start = files + 1, perf_counter() - seconds
        with name.open("rb", buffering=0) as file:
            while size < MOST_BYTES and perf_counter() - start < DATA_SECONDS and (chunk := file.read(CHUNK)):
                size += len(chunk)
        seconds = perf_counter() - start
        if size >= MOST_BYTES or seconds >= DATA_SECONDS:
            break
    if not size:
        raise UserError(f"{path} holds no data")
    return DataReading(str(path), files, size, seconds)


def _evict(name: str | Path) -> None:
    """Drop the file from the page cache, which would otherwise be what is measured."""
    with suppress(OSError, AttributeError), open(name, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
