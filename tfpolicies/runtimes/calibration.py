"""Plays typical observations through a LiteRT file, to see its tensors' ranges and its actions."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from tfpolicies.runtimes import lowering
from tfpolicies.runtimes.frozen import FrozenStep
from tfpolicies.runtimes.interface import GREEDY, Arrays
from tfpolicies.specs import Nest


class Calibration:
    """The user's observations, as batches. With a state, each row of a batch plays a stretch."""

    def __init__(self, step: FrozenStep, observations: Nest, batch_size: int) -> None:
        self.interface, self._start = step.interface, step.example(GREEDY, batch_size)
        part = step.in_spaces.observation
        try:
            leaves, batch = part.arrays(observations)
        except (TypeError, ValueError) as error:
            raise type(error)(f"quantize: expected a batch of observations; {error}") from None
        count = int(np.prod(batch))
        if not batch or count < batch_size:
            raise ValueError(
                f"quantize: expected a batch of at least {batch_size} observations, got the batch "
                f"shape {batch}."
            )
        rows = {
            name: leaf.reshape(count, *part.rows[name].shape)
            for name, leaf in part.by_name(leaves).items()
        }
        step.require_valid(rows)
        turns = np.arange(count - count % batch_size).reshape(batch_size, -1).T
        self._batches = [{name: leaf[turn] for name, leaf in rows.items()} for turn in turns]

    def ranges(self, model: bytes, tensors: Collection[int]) -> dict[int, tuple[float, float]]:
        """The lowest and the highest number that each tensor holds, with 0 between them."""
        interpreter = lowering.interpreter_for(model, keep_tensors=True)
        found = dict.fromkeys(tensors, (0.0, 0.0))

        def look() -> None:
            for tensor, (low, high) in found.items():
                values = interpreter.get_tensor(tensor)
                if not np.isfinite(values).all():
                    raise ValueError(
                        "quantize: a layer gives NaN or infinity on these observations."
                    )
                found[tensor] = min(low, float(values.min())), max(high, float(values.max()))

        self._play(interpreter, look)
        return found

    def drift(self, exact: bytes, rounded: bytes) -> dict[str, dict[str, float]]:
        """How far each action tensor of one file is from the other's."""
        plays = [self._play(lowering.interpreter_for(model)) for model in (exact, rounded)]
        found = {}
        for name, spec in self.interface.action.tensor_specs.items():
            before, after = (np.array([each[name] for each in play], float) for play in plays)
            gaps = np.abs(after - before)
            if spec.is_continuous:
                found[name] = {"mean": float(gaps.mean()), "max": float(gaps.max())}
            else:
                found[name] = {"changed": float((gaps > 0).mean())}
        return found

    def _play(
        self, interpreter: lowering.Interpreter, after_each: Callable[[], None] = lambda: None
    ) -> list[Arrays]:
        """The outputs for each batch, going on from the file's own state."""
        run, memory, replies = lowering.runner(interpreter, GREEDY), self._start, []
        for batch in self._batches:
            replies.append(run({**memory, **batch}))
            after_each()
            if self.interface.has_state:
                memory = {**replies[-1], "first": np.zeros_like(memory["first"])}
        return replies
