"""A feed whose first batch can be looked at early, and still arrives in its turn."""

from collections.abc import Callable, Iterator

from trainer.data.batches import Batch
from trainer.data.feed import Feed
from trainer.data.order import save_cpu_generators


class Lookahead:
    """Wraps the validation feed, so that the early validation can borrow a batch without changing any result."""

    def __init__(self, feed: Feed) -> None:
        self.batches_read = 0  # in the latest pass
        self._feed = feed
        self._begun: Iterator[Batch] | None = None
        self._first: Batch | None = None
        self._restore_random: Callable[[], None] = lambda: None

    def peek(self) -> Batch | None:
        """The first batch of the next pass, or None if this rank has none. It must not be changed."""
        if self._begun is None:
            self._begun = iter(self._feed)
            self._first = next(self._begun, None)
            self._restore_random = save_cpu_generators()
        return self._first

    def __iter__(self) -> Iterator[Batch]:
        self.batches_read = 0
        for batch in self._one_pass():
            self.batches_read += 1
            yield batch

    def _one_pass(self) -> Iterator[Batch]:
        begun = self._begun
        self._begun = None
        if begun is None:
            yield from self._feed
        elif self._first is not None:
            self._restore_random()  # Without workers, loading a batch seeds what the metrics then draw.
            yield self._first
            self._first = None
            yield from begun
