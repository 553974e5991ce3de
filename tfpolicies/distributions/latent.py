"""The distribution of a latent policy's actions, given its latent."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_probability as tfp

from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    ParameterFunction,
    require_same_kind,
    set_untracked,
)
from tfpolicies.specs import Nest

NEEDS_INFO = (
    "info: the log-prob of a latent policy's action depends on the latent that was drawn. Store "
    "the step's info, and pass it as info=."
)


class WithLatent(Distribution):
    """Actions given a fixed latent, scored jointly with it on the steps that drew it.

    `log_prob(a) = action.log_prob(a) + drawn * posterior.log_prob(latent)`. Entropy and KL
    add the latent's part in the same way. Use `action` for the conditional alone.

    Args:
        action: The decoder's distribution, given the latent.
        posterior: The distribution that the latent is drawn from.
        prior: The prior over the latent; `None` if the latent is not random.
        latent: The latent that `action` is conditioned on.
        drawn: Whether each row drew its latent in this step; bool, with the batch shape.
        is_guess: Whether `latent` only stands in for the one that was drawn. Then `log_prob`
            raises, since it would be that of another step.
        name: The distribution's name.
    """

    latent: Nest

    def __init__(
        self,
        action: Distribution,
        posterior: Distribution,
        prior: Distribution | None,
        latent: Nest,
        drawn: tf.Tensor,
        *,
        is_guess: bool = False,
        name: str | None = None,
    ) -> None:
        self.action, self.posterior, self.prior, self.drawn = action, posterior, prior, drawn
        self.noise_size, self.is_guess = action.noise_size, is_guess
        set_untracked(self, latent=latent, record_spec=action.record_spec)
        parameters = dict(
            action=action, posterior=posterior, prior=prior, latent=latent, drawn=drawn,
            is_guess=is_guess, name=name,
        )  # fmt: skip
        reparameterized = action.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED
        super().__init__(action.spec, parameters, reparameterized)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: object = None) -> dict[str, Any]:
        return {"drawn": tfp.util.ParameterProperties()}

    @property
    def base_noise(self) -> npt.NDArray[np.bool_]:
        return self.action.base_noise

    def leaves(self) -> list[Distribution]:
        return self.action.leaves()

    def given(self, value: Nest) -> Distribution:
        return self.copy(action=self.action.given(value))

    def latent_log_prob(self) -> tf.Tensor:
        """`log q(latent)` on the steps that drew it, zero on the others."""
        return self._if_drawn(self.posterior.score(self.latent))

    def prior_kl(self) -> tf.Tensor:
        """`KL(posterior, prior)` on the steps that drew the latent, zero on the others.

        A decoder that has a latent of its own adds its KL.
        """
        inner = self.action.prior_kl() if isinstance(self.action, WithLatent) else 0.0
        if self.prior is None:
            return tf.zeros_like(self.drawn, tf.float32) + inner
        return self._if_drawn(self.posterior.kl_divergence(self.prior)) + inner

    def log_prob(self, value: Nest, name: str | None = None) -> tf.Tensor:
        if self.is_guess:
            raise ValueError(NEEDS_INFO)
        return super().log_prob(value, name)

    def draw(self, noise: tf.Tensor | None) -> Draw:
        draw = self.action.draw(noise)
        return draw._replace(log_prob=draw.log_prob + self.latent_log_prob())

    def score(self, value: Nest) -> tf.Tensor:
        return self.action.score(value) + self.latent_log_prob()

    def with_record(self, record: Nest) -> Distribution:
        return self.copy(action=self.action.with_record(record))

    def diagnostics(self) -> dict[str, tf.Tensor]:
        latent = {f"latent/{name}": value for name, value in self.posterior.diagnostics().items()}
        return {**self.action.diagnostics(), **latent, "latent/kl": self.prior_kl()}

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        require_same_kind(self, *others)

        def part(name: str) -> Distribution:
            first, *rest = (getattr(each, name) for each in (self, *others))
            return first.map_parameters(function, *rest)

        latent = self.posterior._layout.map(
            lambda spec, *leaves: function(len(spec.shape), *leaves),
            *(each.latent for each in (self, *others)),
        )
        drawn = function(0, *(each.drawn for each in (self, *others)))
        prior = None if self.prior is None else part("prior")
        return WithLatent(
            part("action"), part("posterior"), prior, latent, drawn,
            is_guess=any(each.is_guess for each in (self, *others)),
            name=self.parameters.get("name"),
        )  # fmt: skip

    def _entropy(self) -> tf.Tensor:
        return self.action.entropy() + self._if_drawn(self.posterior.entropy())

    def _mean(self) -> Nest:
        return self.action.mean()

    def _variance(self) -> Nest:
        return self.action.variance()

    def _if_drawn(self, values: tf.Tensor) -> tf.Tensor:
        return tf.where(self.drawn, values, 0.0)


@tfp.distributions.RegisterKL(WithLatent, WithLatent)
def _kl(p: WithLatent, q: WithLatent, name: str | None = None) -> tf.Tensor:
    return p.action.kl_divergence(q.action) + p._if_drawn(p.posterior.kl_divergence(q.posterior))
