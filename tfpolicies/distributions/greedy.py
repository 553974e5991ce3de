"""A choice that is certain."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfpolicies._core import choices
from tfpolicies.distributions.categorical import Categorical
from tfpolicies.specs import Spec


class Greedy(Categorical):
    """All mass on one choice for each element. Its `mask` still says which others were legal."""

    @classmethod
    def of(cls, value: tf.Tensor, spec: Spec, legal: tf.Tensor | None) -> Greedy:
        """For values `[..., *spec.shape]`."""
        places = np.arange(choices.exists(spec).shape[-1], dtype=np.int64)
        is_chosen = tf.equal(choices.indices(value, spec)[..., None], places)
        return cls(tf.where(is_chosen, 0.0, -np.inf), mask=legal, spec=spec)

    def standard(self) -> Categorical:
        return Categorical(tf.zeros_like(self.logits), mask=self.mask, spec=self.spec)
