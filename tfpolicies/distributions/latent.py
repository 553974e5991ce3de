"""The distribution of a latent policy's actions, given its latent."""

from __future__ import annotations

import tensorflow as tf
import tensorflow_probability as tfp
import tree

from tfpolicies.distributions.distribution import (
    Distribution,
    Draw,
    ParameterFunction,
    declare,
    set_untracked,
)
from tfpolicies.distributions.wrappers import Wrapper
from tfpolicies.specs import Nest

NEEDS_INFO = (
    "info: the log-prob of this policy's action depends on the latent or the chunk that was drawn. "
    "Store the step's info, and pass it as info=."
)


def _latent_ranks(distribution: WithLatent) -> Nest:
    return tree.map_structure(lambda spec: len(spec.shape), distribution.posterior.spec)


class WithLatent(Wrapper):
    """Actions given a fixed latent, scored jointly with it on the steps that drew it.

    `log_prob(a) = action.log_prob(a) + drawn * posterior.log_prob(latent)`. Entropy and KL
    add the latent's part in the same way. Use `action` for the conditional alone.

    Args:
        action: The decoder's distribution, given the latent.
        posterior: The distribution that the latent is drawn from.
        prior: The prior over the latent; `None` if it has none.
        latent: The latent that `action` is conditioned on.
        drawn: Whether each row drew its latent in this step; bool, with the batch shape.
        is_guess: Whether `latent` only stands in for the one that was drawn. Then `log_prob`
            raises, since it would be that of another step.
        name: The distribution's name.
    """

    _parameter_properties = declare(latent=_latent_ranks, drawn=0, prior=0, action=0, posterior=0)
    _base_argument = "action"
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
        self.is_guess = is_guess
        set_untracked(self, latent=latent)
        given = dict(posterior=posterior, prior=prior, latent=latent, drawn=drawn)
        super().__init__(action, dict(given, is_guess=is_guess, name=name))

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

    def diagnostics(self) -> dict[str, tf.Tensor]:
        latent = {f"latent/{name}": value for name, value in self.posterior.diagnostics().items()}
        return {**self.action.diagnostics(), **latent, "latent/kl": self.prior_kl()}

    def map_parameters(self, function: ParameterFunction, *others: Distribution) -> Distribution:
        mapped = super().map_parameters(function, *others)
        return mapped.copy(is_guess=True) if any(each.is_guess for each in others) else mapped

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
