"""A policy that acts through a latent: options, and the information bottleneck."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import tensorflow as tf
import tree

from tfpolicies import distributions, heads
from tfpolicies._core import layout
from tfpolicies._core.calls import no_autograph
from tfpolicies._core.layers import Cache, register
from tfpolicies._core.layout import Layout
from tfpolicies._core.legality.masks import DEFAULT_KEY
from tfpolicies._core.rows import Rows, select_rows
from tfpolicies._system import checks, migrations
from tfpolicies.distributions import Distribution
from tfpolicies.networks import Prior
from tfpolicies.policies.policy import Policy, record_info, require_policy
from tfpolicies.specs import Nest, Path, Seed, Spec, TensorLike
from tfpolicies.step import Step

Mode = Literal["sample", "mean", "prior", "given"]

_T = TypeVar("_T")


@register
class LatentPolicy(Policy):
    """An encoder draws a latent, holds it, and a decoder acts on it.

    `log_prob` is `log p(action | observation, latent)`, plus `log q(latent | observation)`
    on the steps that draw the latent: a joint density, not the action's marginal. Scoring
    takes the latent from `info`. Without `info`, a distribution is that of the held or the greedy
    latent, and refuses to score.

    `info` holds the `latent`, whether it was just `drawn`, `latent_log_prob`,
    `action_log_prob`, and the differentiable `kl` to the prior (zero while it is held).
    One temperature applies to both parts; a nest of them only to the decoder.

    Args:
        encoder: A policy whose action is the latent. Freeze it with `trainable = False`.
        decoder: A policy that observes `{"observation": ..., "latent": ...}`.
        hold: For how many steps a latent is kept. `first` restarts the row's timer. An encoder
            that holds a latent or a chunk of its own should hold it for a multiple of this.
        prior: `None` for N(0, I), or for the uniform if the latent is discrete or Beta; or
            a `networks.Prior`, to whose mean the encoder adds a residual.
        mode: Where a new latent comes from: a `"sample"` of the posterior, its `"mean"`
            (the greedy latent), a sample of the `"prior"`, or `"given"` in an observation
            like the decoder's. A given latent is not drawn, so `log_prob` has no part for it.
        **kwargs: For `keras.Layer`.
    """

    _adds_options_to = ("act",)  # With their defaults, it still runs nothing but `pure_step`.

    def __init__(
        self,
        encoder: Policy,
        decoder: Policy,
        hold: int = 1,
        prior: Prior | None = None,
        *,
        mode: Mode = "sample",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _check_parts(encoder, decoder, prior, mode)
        self.encoder, self.decoder, self.prior = encoder, decoder, prior
        self.hold, self.mode = checks.integer(hold, "hold"), mode
        if self._draws_latent:
            _require_draws_counted(encoder, self.hold)
        if prior is not None:
            prior.set_up(encoder.observation_spec, encoder.action_spec.size)
        if mode == "prior":
            _require_prior_to_sample(encoder.traits().example)
        latent = tree.map_structure(lambda spec: Spec(spec.shape, spec.dtype), encoder.action_spec)
        self._modes = Cache()
        self.set_specs(
            decoder.observation_spec if mode == "given" else encoder.observation_spec,
            decoder.action_spec,
            state_space={
                "encoder": encoder.state_spec,
                "decoder": decoder.state_spec,
                "latent": latent,
                "steps_left": Spec((), np.int32),
            },
            info_space={
                **dict.fromkeys(("latent_log_prob", "action_log_prob", "kl"), Spec()),
                "latent": encoder.action_spec,
                "drawn": Spec((), bool),
                "encoder": encoder.info_spec,
                "decoder": decoder.info_spec,
            },
            base_noise=np.concatenate([encoder.base_noise, decoder.base_noise]),
        )

    def with_mode(self, mode: Mode) -> LatentPolicy:
        """The same weights and state, acting in another mode; it can be compiled or exported."""
        if mode == self.mode:
            return self
        parts = self.encoder, self.decoder, self.hold, self.prior
        return self._modes.get(mode, lambda: LatentPolicy(*parts, mode=mode))

    @no_autograph
    def act(
        self,
        observations: Nest,
        state: Nest = None,
        *,
        first: TensorLike | None = None,
        seed: Seed = None,
        temperature: Nest = 1.0,
        deterministic: TensorLike = False,
        mode: Mode | None = None,
        latent: Nest = None,
    ) -> Step:
        """As `Policy.act`; `mode`, or a `latent` to use, overrides the policy's own mode."""
        options = first, seed, temperature, deterministic, mode, latent
        return self._act(Step._fields, observations, state, *options)

    def latent_distribution(
        self, observations: Nest, state: Nest = None, **options: Any
    ) -> Distribution:
        """The distribution that a new latent would be drawn from."""
        return self.distribution(observations, state, **options).posterior

    @property
    def mask_paths(self) -> dict[Path, Path | None]:
        on_latent = {("observation", *path): None for path in self.encoder.mask_paths}
        return self._from_decoder({**on_latent, **self.decoder.mask_paths})

    @property
    def bounds_paths(self) -> dict[Path, Path]:
        return self._from_decoder(self.decoder.bounds_paths)

    @property
    def parent_paths(self) -> dict[Path, tuple[Path, ...]]:
        return self.decoder.parent_paths

    @property
    def needs_info(self) -> bool:
        return self._draws_latent or self.decoder.needs_info

    @property
    def _draws_latent(self) -> bool:
        return self.mode in ("sample", "prior") and self.encoder.noise_size > 0

    def check_likelihood_ratios(self) -> None:
        if self.trainable and self.mode != "sample" and self.encoder.trainable_variables:
            raise ValueError(
                "the encoder is trained on its own samples: expected mode='sample' or a frozen "
                f"encoder, got mode={self.mode!r}."
            )
        super().check_likelihood_ratios()

    def update_normalizer(self, observations: Nest) -> None:
        observed = observations["observation"] if self.mode == "given" else observations
        self.encoder.update_normalizer(observed)
        if self.prior is not None:
            self.prior.trunk.encoder.update(observed)
        no_latent = tree.map_structure(lambda _: None, self.encoder.action_spec)
        self.decoder.update_normalizer({"observation": observed, "latent": no_latent})

    def pure_step(self, rows: Rows, noise: tf.Tensor | None) -> Step:
        size = self.encoder.noise_size
        encoder_noise = noise[:, :size] if noise is not None and self._draws_latent else None
        decoder_noise = None if noise is None or noise.shape[1] == size else noise[:, size:]

        encoder_rows = self._encoder_rows(rows)
        source, prior, _ = self._latent_distributions(encoder_rows)
        proposal = self.encoder.pure_step(encoder_rows, encoder_noise)
        if self.prior is not None or self.mode == "prior":
            draw = source.draw(encoder_noise)
            info = {**proposal.info, **record_info(draw.record)}
            proposal = proposal._replace(action=draw.value, log_prob=draw.log_prob, info=info)
        (latent, drawn), own = self._hold(rows, proposal.action)
        step = self.decoder.pure_step(self._decoder_rows(rows, latent), decoder_noise)

        latent_log_prob = tf.where(drawn, proposal.log_prob, 0.0)
        kl = 0.0 if prior is None else source.kl_divergence(prior)
        info = {
            "latent": latent,
            "drawn": drawn,
            "latent_log_prob": latent_log_prob,
            "action_log_prob": step.log_prob,
            "kl": tf.where(drawn, kl, 0.0),
            "encoder": proposal.info,
            "decoder": step.info,
        }
        state = {"encoder": proposal.state, "decoder": step.state, **own}
        return Step(step.action, step.log_prob + latent_log_prob, state, info)

    def pure_distribution(self, rows: Rows) -> tuple[Distribution, Nest]:
        source, prior, encoder_state = self._latent_distributions(self._encoder_rows(rows))
        if rows.info:
            # A stored latent is data: no gradient may flow back through it.
            latent = tree.map_structure(tf.stop_gradient, rows.info["latent"])
            drawn = rows.info["drawn"]
            _, own = self._hold(rows, latent)
        else:
            (latent, drawn), own = self._hold(rows, source.draw(None).value)
        action, decoder_state = self.decoder.pure_distribution(self._decoder_rows(rows, latent))
        state = {"encoder": encoder_state, "decoder": decoder_state, **own}
        parts = action, source, prior, latent, drawn
        return distributions.WithLatent(*parts, is_guess=self.needs_info and not rows.info), state

    def _has_latent(self) -> bool:
        return True

    def _act(
        self,
        fields: Sequence[str],
        observations: Nest,
        state: Nest,
        first: TensorLike | None = None,
        seed: Seed = None,
        temperature: Nest = 1.0,
        deterministic: TensorLike = False,
        mode: Mode | None = None,
        latent: Nest = None,
    ) -> Step:
        if latent is not None:
            if mode not in (None, "given"):
                raise ValueError(f"Expected either a latent or mode={mode!r}, got both.")
            mode, observations = "given", {"observation": observations, "latent": latent}
        options = first, seed, temperature, deterministic
        return Policy._act(self.with_mode(mode or self.mode), fields, observations, state, *options)

    def _latent_distributions(self, rows: Rows) -> tuple[Distribution, Distribution | None, Nest]:
        """What this mode draws latents from, the prior, and the encoder's next state."""
        posterior, state = self.encoder.pure_distribution(rows)
        if self.prior is None:
            prior = posterior.standard()
        else:
            prior = posterior.copy(loc=self.prior.mean(rows.observation))
            posterior = posterior.copy(loc=prior.loc + posterior.loc)
        if self.mode != "prior" or prior is None:
            return posterior, prior, state
        record = (rows.info or {}).get("unsquashed")
        return prior if record is None else prior.with_record(record), prior, state

    def _hold(self, rows: Rows, proposal: Nest) -> tuple[tuple[Nest, tf.Tensor], Nest]:
        """Each row's latent and whether it is newly drawn; and the latent and timer after."""
        if self.mode != "given":
            return hold_for(self.hold, rows, proposal, "latent")
        (latent, due), own = hold_for(
            self.hold, rows, rows.observation["latent"], "latent", always=True
        )
        return (latent, tf.zeros_like(due)), own

    def _encoder_rows(self, rows: Rows) -> Rows:
        return rows._replace(
            observation=self._observed(rows),
            state=rows.state["encoder"],
            temperature=rows.temperature if tf.is_tensor(rows.temperature) else None,
            info=rows.info and rows.info["encoder"],
        )

    def _decoder_rows(self, rows: Rows, latent: Nest) -> Rows:
        observation = Layout(self.decoder.observation_spec, "observation").map(
            lambda spec, leaf: tf.cast(leaf, layout.working_dtype(spec)),
            {"observation": self._observed(rows), "latent": latent},
        )
        info = rows.info and rows.info["decoder"]
        return rows._replace(observation=observation, state=rows.state["decoder"], info=info)

    def _from_decoder(self, by_path: dict[Path, _T]) -> dict[Path, _T]:
        """The decoder's paths start with "observation", as the policy's own do in one mode only."""
        start = 0 if self.mode == "given" else 1
        return {path[start:]: each for path, each in by_path.items() if path[0] == "observation"}

    def _observed(self, rows: Rows) -> Nest:
        return rows.observation["observation"] if self.mode == "given" else rows.observation


def hold_for(
    steps: int,
    rows: Rows,
    proposal: Nest,
    key: str,
    advance: Callable[[tf.Tensor], tf.Tensor] = lambda leaf: leaf,
    *,
    always: bool = False,
) -> tuple[tuple[Nest, tf.Tensor], Nest]:
    """Takes a row's proposal when its `steps_left` have run out, and keeps it for so many steps.

    Args:
        steps: For how long.
        rows: Their state has `steps_left`, and what is held.
        proposal: Tensors `[N, ...]`.
        key: The name of what is held.
        advance: What each later step does to a leaf that is held.
        always: Whether every proposal is taken at once.

    Returns:
        What each row holds, and whether that is new; and those two entries of the next state.
    """

    def tick(proposal: Nest, state: Nest) -> tuple[tuple[Nest, tf.Tensor], Nest]:
        due = state["steps_left"] <= 0
        due = tf.ones_like(due) if always or steps == 1 else due
        held = select_rows(due, proposal, tree.map_structure(advance, state[key]))
        return (held, due), {key: held, "steps_left": tf.where(due, steps, state["steps_left"]) - 1}

    return rows.scan(tick, proposal, {name: rows.state[name] for name in (key, "steps_left")})


def _check_parts(encoder: Policy, decoder: Policy, prior: Prior | None, mode: Mode) -> None:
    require_policy(encoder, "encoder")
    require_policy(decoder, "decoder")
    if mode not in get_args(Mode):
        raise ValueError(f"mode: expected one of {get_args(Mode)}, got {mode!r}.")
    offered = {"observation": encoder.observation_spec, "latent": encoder.action_spec}
    observed = Layout(decoder.observation_spec, "observation")
    try:
        pairs = zip(observed.specs, observed.flatten(offered), observed.names, strict=True)
    except (TypeError, ValueError):
        raise ValueError(
            f"decoder: expected it to observe {offered}, got {observed.nest}."
        ) from None
    for seen, sent, name in pairs:
        if not _fits(seen, sent):
            raise ValueError(f"decoder: expected {name} to be the encoder's {sent}, got {seen}.")
    if _masked_by_default(encoder) and _masked_by_default(decoder):
        raise ValueError(
            f"encoder: it takes the decoder's {DEFAULT_KEY!r} for a mask on the latent. Give it "
            f"mask_key=None, or mask_key={(DEFAULT_KEY,)} if the mask is meant for both."
        )
    if encoder.bounds_paths:
        raise ValueError("encoder: a held latent would outlive its bounds; drop its bounds_key.")
    if prior is None:
        return
    if not isinstance(prior, Prior):
        raise TypeError(f"prior: expected None or a networks.Prior, got {type(prior).__name__}.")
    head = getattr(encoder, "head", None)
    if not isinstance(head, heads.Gaussian) or head.scale == "predicted":
        raise ValueError(
            "prior: it shares the encoder's scale, which therefore must not depend on the "
            "observation. Expected an ActorPolicy with head=heads.Gaussian(scale='global') "
            "or scale='fixed' as the encoder."
        )


def _require_draws_counted(part: Policy, hold: int) -> None:
    """The encoder's log-prob counts only when a latent is due, so no other draw may matter."""
    if not part.needs_info:
        return
    own = part.hold if isinstance(part, LatentPolicy) else getattr(part, "play", 1)
    is_remembered = isinstance(part, LatentPolicy) and part.decoder.has_memory
    if own % hold and (hold % own or is_remembered):
        message = (
            f"encoder: a {type(part).__name__} in it draws every {own} steps, and log_prob would "
            f"miss the draws between two latents. Make that a multiple of hold={hold}."
        )
        migrations.refuse_if_new(ValueError(message))
    for inner in part.sub_policies:
        _require_draws_counted(inner, hold)


def _require_prior_to_sample(posterior: Distribution) -> None:
    """The prior stands in for the posterior, so it must fit the same noise and the same `info`."""
    prior = posterior.standard()
    if prior is None:
        kind = f"a {posterior.name}" if posterior.noise_size else "deterministic"
        raise ValueError(f"mode: the encoder is {kind}, so it has no prior to sample.")
    if (prior.noise_size, prior.record_spec) != (posterior.noise_size, posterior.record_spec):
        raise ValueError(
            f"mode: the prior of a {posterior.name} encoder cannot be sampled in its place. Draw "
            "from latent_distribution(...).standard(), and pass that to act as the latent."
        )


def _masked_by_default(policy: Policy) -> bool:
    has_mask = any(DEFAULT_KEY in path for path in policy.mask_paths)
    return has_mask and getattr(policy, "mask_key", None) == DEFAULT_KEY


def _fits(seen: Spec, sent: Nest) -> bool:
    if isinstance(sent, Spec) and seen.is_continuous and sent.is_continuous:
        return seen.shape == sent.shape
    return bool(seen == sent)
