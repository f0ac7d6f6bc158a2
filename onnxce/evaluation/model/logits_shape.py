"""Working out the shape that a model's logits will have for a batch, before the loss is added."""

from collections.abc import Callable, Mapping

from onnxce.data.batch import Batch
from onnxce.loss import Shape

Sizes = tuple[int, ...]


class LogitsShape:
    """A trial run loads the whole model, so with `may_guess` later lengths are taken from the labels.

    A declaration can be stale and a guess wrong, so the caller still checks each run.
    """

    def __init__(self, declared: Shape | None, class_axis: int, may_guess: bool, is_static: bool) -> None:
        self._declared, self._class_axis, self._may_guess, self._is_static = declared, class_axis, may_guess, is_static
        self._tried: tuple[list[Sizes], Sizes] | None = None

    def forget(self) -> None:
        """The next shape is the model's own answer."""
        self._declared = self._tried = None

    def of(self, batch: Batch, sizes: Mapping[str, int], trial_run: Callable[[], Sizes]) -> Sizes:
        """`trial_run` gives the shape of one example's logits."""
        label = batch.labels
        shape = [sizes.get(size) if isinstance(size, str) else size for size in self._declared or [None]]
        if None not in shape[1:] and len(shape) > 1 and shape[0] in (None, len(label)):
            return (len(label), *(int(size or 0) for size in shape[1:]))
        example = [array.shape[1:] for array in (label, *(batch.inputs.values() if self._is_static else ()))]
        if self._tried is not None and self._tried[0] != example:
            if self._may_guess and label.ndim == len(self._tried[1]):
                axis = self._class_axis % (label.ndim + 1)
                return (*label.shape[:axis], self._tried[1][axis - 1], *label.shape[axis:])
            self._tried = None
        if self._tried is None:
            self._tried = example, trial_run()
        return (len(label), *self._tried[1])
