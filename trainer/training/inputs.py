"""A recipe's data sets: what the plan needs to know about them, and their feeds."""

import dataclasses
import math
from collections.abc import Iterable, Sized
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainer.checkpoint.state import Progress
from trainer.data.batches import even_slices
from trainer.data.blocks import point_out_hidden_shards, shards_of
from trainer.data.feed import Feed
from trainer.data.order import BatchRequest, Order
from trainer.data.resident import backing_tensors, tensor_bytes
from trainer.data.sources import Collator
from trainer.data.streams import Opening, check_openings
from trainer.distributed.agreement import compare_sizes
from trainer.distributed.group import Group
from trainer.images.bad_files import BadFiles
from trainer.images.nvjpeg import hidden_engine
from trainer.images.sources import probe_kernels, probe_nvjpeg
from trainer.messages import UserError, notice
from trainer.optim import suits_fused_kernels
from trainer.plan.facts import Kind, Workload
from trainer.plan.plan import Plan
from trainer.recipe import Recipe
from trainer.recipe_hooks import overrides
from trainer.speedups.stem import is_stem
from trainer.step.model import convolution_dimensions, is_float64, is_mostly_pointwise
from trainer.training.image_inputs import ImageInput, cache_filling, look_for_images
from trainer.training.sample_weights import sample_chances


class Inputs:
    """Holds the training and validation sets, and chooses for each the way that its batches reach the device."""

    def __init__(self, recipe: Recipe, group: Group, device: torch.device) -> None:
        self.bad_files: dict[str, str] = {}  # unreadable images with the reason, which the feeds add to
        self._recipe = recipe
        self._group = group
        self._device = device
        train = _checked(recipe.dataset("train"), "train")
        self.val = _checked(recipe.dataset("val"), "val")
        if train is None:
            raise UserError('The recipe\'s dataset("train") returned None. Return a torch Dataset.')
        self.train = train
        point_out_hidden_shards(train)
        if isinstance(self.val, Sized) and not len(self.val):
            notice("The validation set is empty, so there is no validation.")
            self.val = None

    # Looked at only when the plan needs them, since the recipe's model() may still set a transform.
    @cached_property
    def _train_images(self) -> ImageInput:
        return self._look_for_images(self.train, "training")

    @cached_property
    def _val_images(self) -> ImageInput:
        return self._look_for_images(self.val, "validation")

    @property
    def kind(self) -> Kind:
        return self._kind(self.train, self._train_images)

    @property
    def ranks_take_turns(self) -> bool:
        """Whether the ranks share out each validation batch. Otherwise each reads one stretch of the samples."""
        return self.val is not None and self._kind(self.val, self._val_images) == "stream"

    @property
    def shards_signature(self) -> str | None:
        """What the order of a sharded training set depends on, besides the seed and the batch."""
        shards = shards_of(self.train)
        return None if shards is None else shards.signature()

    @property
    def kept_on_cpu(self) -> str | None:
        """What in the training set keeps its images off the GPU path, such as an unknown transform."""
        return self._train_images.kept_on_cpu

    def workload(self, model: nn.Module) -> Workload:
        """Measure the data, the model and the card's decoder for the plan. The ranks compare sizes here."""
        kind = self.kind
        on_gpu = self._device.type == "cuda"
        may_use_gpu = self._train_images.for_gpu is not None and self._recipe.config.data.decode != "cpu"
        engine, problem = probe_nvjpeg() if may_use_gpu else (False, None)
        size = self._train_images.decoded_bytes() + self._val_images.decoded_bytes()
        size += tensor_bytes(self.train) + tensor_bytes(self.val)
        # A sharded stream's length may be that of the whole or of a shard.
        samples = len(self.train) if isinstance(self.train, Sized) and kind != "shards" else None
        compare_sizes(samples, "training", self._group, may_be_shard=kind == "stream")  # The plan depends on it.
        free = torch.cuda.mem_get_info(self._device)[0] if on_gpu else 0
        return Workload(
            kind,
            samples,
            size,
            convolutions=convolution_dimensions(model),
            float64_model=is_float64(model),
            jpeg_engine=engine,
            hidden_engine=hidden_engine() if may_use_gpu and not engine else None,
            gpu_decode_problem=problem,
            free_gpu_memory=free,
            mostly_pointwise=is_mostly_pointwise(model),
            has_stem=any(map(is_stem, model.modules())),
            kernel_problem=probe_kernels(self._device) if may_use_gpu else None,
            kept_on_cpu=self.kept_on_cpu,
            our_folder=self._train_images.ours is not None,
            sharded_images=self._train_images.is_sharded or self._val_images.is_sharded,
            suits_fused_optimizer=suits_fused_kernels(model),
        )

    def training_feed(self, plan: Plan, progress: Progress) -> Feed:
        """The batches from `progress` to the end of the run. A trial's feed has no end."""
        chances = self._group.broadcast(sample_chances(self._recipe, self.train))  # All ranks draw by rank 0's.
        order = dataclasses.replace(self._order(plan.batching.batch_size.value), chances=chances)
        limits = plan.limits
        if not limits.by_clock:
            order = dataclasses.replace(
                order,
                first_epoch=progress.epoch,
                first_position=progress.position,
                epochs=limits.epochs,
                steps=limits.steps and max(0, limits.steps - progress.step),
            )
        filling = cache_filling(self.train, plan, progress.step)
        return self._feed(self.train, self._train_images, order, plan, filling)

    def validation_feed(self, plan: Plan, passes: int | None) -> Feed | None:
        """The batches of `passes` validations, each as large as a rank's share of a training batch."""
        if self.val is None:
            return None
        share = even_slices(plan.batching.batch_size.value, self._group.size)[0].stop
        order = dataclasses.replace(self._order(share), training=False, epochs=passes)
        return self._feed(self.val, self._val_images, order, plan)

    def _look_for_images(self, dataset: Dataset[Any] | None, split: str) -> ImageInput:
        images = look_for_images(dataset, overrides(self._recipe, "collate"), self._device.type == "cuda")
        if images.kept_on_cpu and self._recipe.config.data.decode != "cpu":
            notice(
                f"The {split} images stay on the CPU because of {images.kept_on_cpu}, which can't run on the GPU. "
                "Workers then decode and transform them, which takes several times the CPU."
            )
        return images

    def _order(self, batch_size: int) -> Order:
        return Order(self._recipe.config.seed, batch_size, self._group.rank, self._group.size)

    def _feed(
        self,
        dataset: Dataset[Any],
        images: ImageInput,
        order: Order,
        plan: Plan,
        filling: Iterable[BatchRequest] | None = None,
    ) -> Feed:
        kind = self._kind(dataset, images)
        # Only the recipe knows how to cut what its own collate made, so each part is collated separately.
        parts = plan.batching.accumulate.value * max(1, len(plan.placement.devices))
        own_collate = overrides(self._recipe, "collate")
        collator = Collator(
            self._recipe.collate,
            parts if own_collate else 1,
            self._device,
            plan.speed.precision.value == "fp64",
            own_collate,
        )
        if kind != "images":
            may_end_unevenly = order.training and isinstance(dataset, IterableDataset) and self._group.size > 1
            agree = self._all_ranks_have_batch if may_end_unevenly else None
            return Feed(dataset, kind, collator, order, plan, None, check_opening=self._check_opening, agree=agree)
        assert isinstance(dataset, Sized)
        bad = BadFiles(len(dataset), self._recipe.config.data.max_bad_share, order.training, self.bad_files)
        source = images.source(order, plan, self._device, bad)
        return Feed(dataset, kind, collator, order, plan, source, filling)

    def _all_ranks_have_batch(self, has_batch: bool) -> bool:
        return not self._group.any(not has_batch)

    def _check_opening(self, opening: Opening) -> None:
        check_openings(self._group.gather(opening), self._recipe.config.data.stream)

    def _kind(self, dataset: Dataset[Any], images: ImageInput) -> Kind:
        if isinstance(dataset, IterableDataset):
            return "shards" if self._recipe.config.data.stream == "sharded" else "stream"
        if overrides(self._recipe, "collate"):
            return "samples"
        if images.ours is not None or images.for_gpu is not None:
            return "images"
        return "tensors" if backing_tensors(dataset) else "samples"


def validations_left(plan: Plan, progress: Progress) -> int | None:
    """The most validations that can still follow, so that workers read no further ahead. None if not known."""
    total = plan.batching.total_steps
    per_epoch = plan.batching.steps_per_epoch
    if total is None or per_epoch is None:
        return None
    every = plan.limits.validate_every_steps
    if every:  # A resume may begin with the validation of its own step.
        return max(1, math.ceil(total / every) - max(0, progress.step - 1) // every)
    every = plan.limits.validate_every
    epochs = math.ceil(total / per_epoch)
    return max(1, math.ceil(epochs / every) - progress.epoch // every)


def _checked(dataset: Any, split: str) -> Dataset[Any] | None:
    if isinstance(dataset, DataLoader):
        raise UserError(
            f'The recipe\'s dataset("{split}") returned a DataLoader. Return its Dataset: the trainer batches it.'
        )
    is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if dataset is None or is_map_style or isinstance(dataset, IterableDataset):
        return dataset
    raise UserError(
        f'The recipe\'s dataset("{split}") returned a {type(dataset).__name__}. '
        "Return an object with __len__ and __getitem__, or an IterableDataset."
    )
