"""Judges the host, its software and the user's data. Nothing here measures."""

from collections.abc import Iterator

from trainer.hardware.cpu import SMALLEST_SHM, Cpu
from trainer.hardware.gpu import Gpu, is_slice
from trainer.hardware.torch_builds import missing_kernels
from trainer.monitor.diagnose.finding import NOTABLE
from trainer.monitor.diagnose.host import DEDICATED_CORES
from trainer.tools.doctor.check import Check, warn_if
from trainer.tools.doctor.readings import DataReading, HostReading

MIN_CORES_PER_GPU = 4
SLOW_FILE_SECONDS = 0.01
SLOW_BYTES_PER_SECOND = 50e6
MIN_IMAGES_PER_GPU = 1000  # a second; ResNet-50 on an A100 takes more than twice that
NEW_BUILD = "Install a CUDA build of torch that suits the card and the driver (pytorch.org/get-started)."


def check_host(host: HostReading) -> Iterator[Check]:
    """The lines about torch's build, the cores and shared memory."""
    yield _check_cuda(host)
    yield from _check_gpu_support(host)
    yield _check_cores(host)
    yield _check_quota(host.cpu)
    yield _check_numa(host)
    if host.stolen is not None:
        text = f"the hypervisor took {host.stolen:.0%} of a busy core's time"
        yield warn_if(host.stolen >= NOTABLE, "steal time", text, DEDICATED_CORES)
    if host.system == "linux":  # macOS has no /dev/shm, and threadpoolctl doesn't see its BLAS.
        yield _check_shared_memory(host.shm_free)
        yield from _check_blas(host)


def check_data(data: DataReading, host: HostReading) -> Iterator[Check]:
    """Whether the storage and the cores can feed this host's GPUs."""
    bytes_per_second = data.read_bytes / (data.read_seconds or 1e-9)
    seconds_per_file = data.read_seconds / data.files
    text = (
        f"{bytes_per_second / 1e6:,.0f} MB/s and {seconds_per_file * 1e3:.3g} ms a file, over {data.files} file(s), "
        "with one reader and no cache"
    )
    # Large files take long on any disk, and small ones never reach a high rate.
    is_slow = seconds_per_file > SLOW_FILE_SECONDS and bytes_per_second < SLOW_BYTES_PER_SECOND
    cure = f"Copy {data.path} to a local disk, or raise data.workers so that reads overlap."
    yield warn_if(is_slow, "reading", text, cure)

    if data.unreadable:
        text = f"{len(data.unreadable)} of {data.files} can't be used, such as {data.unreadable[0]}"
        yield Check("warning", "images", text, "Replace or remove them. Training skips a few, and lists them.")
    if data.decoded_per_second:
        cores, _ = host.cpu.usable()
        total = data.decoded_per_second * cores
        text = f"{data.decoded_per_second:,.0f} images/s on one core, so at most {total:,.0f} on all {cores}"
        cure = "That starves a fast GPU. Use data.decode=gpu if it has a JPEG engine, data.cache=true or smaller files."
        yield warn_if(total < MIN_IMAGES_PER_GPU * len(host.gpus), "decoding", text, cure)


def _check_cuda(host: HostReading) -> Check:
    if host.gpu_problem:
        return Check("failure", "CUDA", host.gpu_problem, host.gpu_cure or NEW_BUILD)
    target = f"CUDA {host.cuda}" if host.cuda else "CPUs"
    build = f"torch {host.torch}, built for {target}"
    if not host.gpus:
        cure = "If there should be one, check nvidia-smi, CUDA_VISIBLE_DEVICES and, in a container, --gpus all."
        return Check("warning", "CUDA", f"{build}, sees no GPU, so training runs on the CPU", cure)
    text = f"{build}, sees {len(host.gpus)} GPU(s)"
    if host.driver:
        text += f" with driver {host.driver}"
    return Check("ok", "CUDA", text)


def _check_gpu_support(host: HostReading) -> Iterator[Check]:
    """Whether torch and Triton can run on these cards, and whether the cards suit each other."""
    gpu_by_name = {gpu.name: gpu for gpu in host.gpus}
    cure = host.missing_kernels.cure if host.missing_kernels else NEW_BUILD
    for gpu in gpu_by_name.values():
        yield _check_architecture(gpu, host.architectures, cure)

    if host.triton_problem:
        text = f"{host.triton_problem.cause} Models aren't compiled, and images are transformed on the CPU."
        yield Check("warning", "Triton", text, host.triton_problem.cure)
    elif host.gpus:
        yield Check("ok", "Triton", "it has a C compiler and Python's headers")

    if any(is_slice(name) for name in gpu_by_name):
        text = "this is a slice of a card, so there is no data sheet to compare with, and no utilization readings"
        yield Check("ok", "MIG", text)
    if len(gpu_by_name) > 1:
        cure = "DDP runs at the slowest one's pace. Pick cards of one kind with CUDA_VISIBLE_DEVICES."
        yield Check("warning", "cards", f"of different kinds: {', '.join(sorted(gpu_by_name))}", cure)


def _check_architecture(gpu: Gpu, architectures: list[str], cure: str) -> Check:
    """compute_90 stands for PTX, which the driver has to compile, and sm_90 for machine code."""
    major, minor = gpu.capability
    usable = [name for name in architectures if not missing_kernels("", [gpu.capability], [name])]
    text = f"{gpu.name} has compute capability {major}.{minor}"
    if any(not name.startswith("compute_") for name in usable):
        return Check("ok", "architecture", f"{text}, which this build has kernels for")
    if usable:
        return Check("warning", "architecture", f"{text}, so the driver has to compile this build's kernels", NEW_BUILD)
    return Check("failure", "architecture", f"{text}, and this build is for {', '.join(architectures)}", cure)


def _check_cores(host: HostReading) -> Check:
    cores, limited_by = host.cpu.usable()
    gpus = len(host.gpus)
    text = f"{cores} usable ({limited_by})"
    if gpus:
        text += f", {cores / gpus:.3g} for each GPU"
    cure = "Ask for more (Slurm's --cpus-per-task, docker's --cpus), or feed the GPUs with data.cache=true."
    return warn_if(cores < MIN_CORES_PER_GPU * gpus, "cores", text, cure)


def _check_quota(cpu: Cpu) -> Check:
    if not cpu.quota:
        return Check("ok", "CPU quota", "none")
    cores, _ = cpu.usable()
    visible = len(cpu.allowed)
    text = f"{cpu.quota:g} cores' worth of time, with {visible} visible"
    cure = (
        f"The trainer plans for the quota. Other programs count the visible cores: give them OMP_NUM_THREADS={cores}."
    )
    return warn_if(cpu.quota < visible, "CPU quota", text, cure)


def _check_numa(host: HostReading) -> Check:
    """Whether each GPU has some of this job's cores on its own socket."""
    allowed = set(host.cpu.allowed)
    own_nodes = {node for node, cores in host.cpu.numa.items() if allowed.intersection(cores)}
    far_gpus = []
    for index, gpu in enumerate(host.gpus):
        if own_nodes and gpu.numa_node is not None and gpu.numa_node not in own_nodes:
            far_gpus.append(str(index))

    text = f"{len(host.cpu.numa) or 1} node(s)"
    if far_gpus:
        text += f"; none of this job's cores is next to GPU {', '.join(far_gpus)}"
    cure = "Take cores on that GPU's socket (Slurm's --gres-flags=enforce-binding, or taskset)."
    return warn_if(bool(far_gpus), "NUMA", text, cure)


def _check_shared_memory(free_bytes: int | None) -> Check:
    text = "missing" if free_bytes is None else f"{free_bytes / 1e9:.3g} GB free"
    cure = "Loader workers hand batches over through it. Enlarge it: docker run --shm-size=8g, or --ipc=host."
    return warn_if((free_bytes or 0) < SMALLEST_SHM, "/dev/shm", text, cure)


def _check_blas(host: HostReading) -> Iterator[Check]:
    if not host.blas:
        cure = "Install numpy's wheel, which has OpenBLAS."
        yield Check("warning", "numpy's BLAS", "no optimized one was found", cure)
    cores, _ = host.cpu.usable()
    for name, threads in host.blas:
        cure = f"That is more than the cores. The trainer limits it; for your own scripts, set OMP_NUM_THREADS={cores}."
        yield warn_if(threads > cores, "numpy's BLAS", f"{name}, {threads} thread(s)", cure)
