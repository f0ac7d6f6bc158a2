"""Data that is ready to be read: numbered examples or windows, in sources that are cut into shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from onnxce.data.assets import Assets
from onnxce.data.batch import Batch
from onnxce.data.spec import DataSpec
from onnxce.data.table import OpenTables
from onnxce.errors import blaming
from onnxce.files import Snapshot

# Reads some examples in batches of a given size. One that comes from a file can be pickled for a worker.
Part = Callable[[int, OpenTables], Iterator[Batch]]


class Source(NamedTuple):
    """A file, a folder or some arrays. `part(start, stop)` gives a range of its examples."""

    name: str
    length: int
    part: Callable[[int, int], Part]
    snapshot: Snapshot
    is_folder: bool = False
    images: Sequence[str] = ()
    documents: int = 0  # If its rows are scored alone, each in any number of windows.


class Shard(NamedTuple):
    """The `number`-th run of consecutive `examples`, of the `file`-th source. Errors in it are put down to `name`."""

    number: int
    file: int
    name: str
    examples: range
    part: Part

    def batches(self, size: int, tables: OpenTables) -> Iterator[Batch]:
        start = self.examples.start
        with blaming(self.name):
            for batch in self.part(size, tables):
                yield replace(batch, start=start)
                start += len(batch)


@dataclass
class Dataset:
    """An iterable can be read only once, so its items are a `stream` of shards. Its one source is its first item."""

    spec: DataSpec
    sources: Sequence[Source]
    assets: Assets
    tables: OpenTables = field(default_factory=OpenTables)
    stream: Iterator[Shard] | None = None

    @property
    def length(self) -> int | None:
        """The number of examples, if it is known."""
        return sum(source.length for source in self.sources) if self.stream is None else None

    def shards(self, size: int, skipped: int = 0) -> Iterator[Shard]:
        if self.stream is not None:
            yield from self.stream
            return
        starts = ((file, start) for file, source in enumerate(self.sources) for start in range(0, source.length, size))
        for number, (file, start) in enumerate(islice(starts, skipped, None), skipped):
            source = self.sources[file]
            examples = range(start, min(start + size, source.length))
            yield Shard(number, file, source.name, examples, source.part(start, examples.stop))

    def batch(self, start: int, size: int) -> Batch | None:
        """The one from this example on, counted over all the sources. It ends with its source.

        A stream loses the shards before that example.
        """
        for source in self.sources:
            if start < source.length:
                with blaming(source.name):
                    return next(source.part(start, min(start + size, source.length))(size, self.tables))
            start -= source.length
        start += sum(source.length for source in self.sources)
        for shard in (shard for shard in self.stream or () if start in shard.examples):
            self.stream = chain([shard], self.stream or ())
            whole, first = next(shard.batches(len(shard.examples), self.tables)), start - shard.examples.start
            return whole.take(range(first, min(first + size, len(whole))))
        return None
