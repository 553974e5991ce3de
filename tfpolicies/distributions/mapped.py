"""What an adapted `TransformedDistribution` needs beyond its base: a bijector, narrower bounds."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.bijectors.snapshot import Snapshot
from tfpolicies.distributions.bounded import Bounded, Points
from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    ParameterFunction,
    require_same_kind,
)
from tfpolicies.distributions.through_bijector import ThroughBijector
from tfpolicies.distributions.weighted import Weighted
from tfpolicies.specs import Array, Spec

tfd = tfp.distributions


class Mapped(ThroughBijector, Weighted):
    """`bounds(bijector(factor * x))`, where `x` is the point that `base` draws before its bounds.

    Args:
        base: It has the whole batch shape, and the same spec.
        bijector: A map of all vectors onto themselves, or `None`.
        factor: `[D]`; powers of two, which scale a point without rounding it.
        spec: A spec of `D` numbers.
        record: See `with_record`.
    """

    def __init__(
        self,
        base: Bounded,
        bijector: Snapshot | None,
        factor: Array,
        spec: Spec,
        record: tf.Tensor | None = None,
    ) -> None:
        self.base, self._factor = base, factor
        self._log_factor = float(np.log(np.abs(factor))[base.bounds.free].sum())
        self.noise_size = base.noise_size
        parameters = dict(base=base, bijector=bijector, factor=factor, spec=spec, record=record)
        super().__init__(
            tf.TensorSpec([spec.size], base.bounds.dtype),
            parameters,
            base.reparameterization_type == tfd.FULLY_REPARAMETERIZED,
        )
        self._use(bijector)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        return {"record": tfp.util.ParameterProperties(event_ndims=2)}

    @property
    def name(self) -> str:
        return self.base.name

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return self.base.base_noise

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        mapped = super().map_parameters(function, *others)
        for other in others:
            same = (other._snapshot is None) == (self._snapshot is None)
            if not (same and np.array_equal(other._factor, self._factor)):
                raise ValueError("Expected distributions with the same bijectors.")
        base = self.base.map_parameters(function, *(other.base for other in others))
        if self._snapshot is None:
            return mapped.copy(base=base)
        bijector = self._snapshot.map_parameters(function, *(other._snapshot for other in others))
        return mapped.copy(base=base, bijector=bijector)

    def _draw_source(self, noise: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return self._scaled(*self.base._draw_unbounded(noise))

    def _score_source(self, anchor: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        log_density = self.base._score_unbounded(anchor / self._factor, offset / self._factor)
        return log_density - self._log_factor

    def _points(self, batch_rank: int, sign: float) -> Points:
        *source, weights = self.base._points(batch_rank, sign)
        return Points(*self._through(*self._scaled(*source)), weights)

    def _scaled(
        self, anchor: tf.Tensor, offset: tf.Tensor, log_density: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return anchor * self._factor, offset * self._factor, log_density - self._log_factor

    def _batch_shape(self) -> tf.TensorShape:
        return self.base.batch_shape

    def _batch_shape_tensor(self) -> tf.Tensor:
        return self.base.batch_shape_tensor()


class Narrowed(Distribution):
    """`base`, as a distribution over a wider `spec`, of which it fills only a part."""

    def __init__(self, base: Distribution, spec: Spec) -> None:
        self.base, self.noise_size, self.record_spec = base, base.noise_size, base.record_spec
        reparameterized = base.reparameterization_type == tfd.FULLY_REPARAMETERIZED
        super().__init__(spec, {"base": base, "spec": spec}, reparameterized)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        return {"base": tfp.util.BatchedComponentProperties()}

    @property
    def name(self) -> str:
        return self.base.name

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return self.base.base_noise

    def draw(self, noise: tf.Tensor | None) -> Draw:
        return self.base.draw(noise)

    def score(self, value: tf.Tensor) -> tf.Tensor:
        return self.base.score(value)

    def with_record(self, record: tf.Tensor) -> Distribution:
        return self.copy(base=self.base.with_record(record))

    def standard(self) -> Distribution:
        return self.copy(base=self.base.standard())

    def diagnostics(self) -> dict[str, tf.Tensor]:
        return self.base.diagnostics()

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        require_same_kind(self, *others)
        return self.copy(base=self.base.map_parameters(function, *(each.base for each in others)))

    def _counting(self, elements: tf.Tensor) -> Distribution:
        return self.copy(base=self.base._counting(elements))

    def _entropy(self) -> tf.Tensor:
        return self.base.entropy()

    def _mean(self) -> tf.Tensor:
        return self.base.mean()

    def _variance(self) -> tf.Tensor:
        return self.base.variance()


@tfd.RegisterKL(Narrowed, Narrowed)
def _kl(p: Narrowed, q: Narrowed, name: str | None = None) -> tf.Tensor:
    return p.base.kl_divergence(q.base)
