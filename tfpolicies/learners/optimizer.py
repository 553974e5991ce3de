"""A Keras optimizer, bound to its variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tfpolicies._core import configs, training
from tfpolicies._core.layers import tf_variables
from tfpolicies.learners import replicas
from tfpolicies.learners.settings import Settings

_LOWEST_RATE = 0.01  # As a share of the first.
_Schedule = keras.optimizers.schedules.LearningRateSchedule
OptimizerLike: TypeAlias = "keras.Optimizer | keras.optimizers.schedules.LearningRateSchedule"


class Optimizer:
    """Minimises losses over a fixed list of variables. `Learner.make_optimizer` makes one.

    It is built at once, so that a checkpoint can be restored into it before its first step.
    It applies the variables' Keras regularisers and constraints. Under a `tf.distribute`
    strategy, the replicas' gradients are summed.

    Args:
        optimizer: A Keras optimizer that has not been built.
        variables: Keras 3 variables or `tf.Variable`s. One that is listed twice is trained once.

    Attributes:
        keras_optimizer: The Keras optimizer.
    """

    def __init__(
        self, optimizer: keras.Optimizer, variables: Sequence[keras.Variable | tf.Variable]
    ) -> None:
        self.keras_optimizer = optimizer
        self._trained = list(dict(zip(map(id, tf_variables(variables)), variables)).values())
        optimizer.build(self._trained)

    @property
    def variables(self) -> list[keras.Variable]:
        """The step count and the moments. The learning rate is a setting, and is left out."""
        rate = self.keras_optimizer.learning_rate
        state = [each for each in self.keras_optimizer.variables if each is not rate]
        # Checkpoints hold Adam's count, then all its means, then all its squares.
        return sorted(state, key=lambda each: each.name.endswith("velocity"))

    def minimize(
        self, tape: tf.GradientTape, loss: tf.Tensor, max_norm: float | None = None
    ) -> None:
        """Takes one step down a scalar loss that `tape` recorded: `gradients`, then `apply`."""
        self.apply(self.gradients(tape, loss), max_norm)

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor) -> list[tf.Tensor]:
        """For each variable, the gradient of the loss plus the regularisers.

        Raises:
            ValueError: It uses none of them, so that nothing would be trained.
        """
        variables = tf_variables(self._trained)
        found = tape.gradient(loss, variables)
        if variables and all(gradient is None for gradient in found):
            raise ValueError(
                "loss: it has no gradient for any of the optimizer's variables. Compute it inside "
                "the tape, and from the model that this optimizer was made for."
            )
        with tf.GradientTape() as penalty_tape:
            penalty = training.weight_penalty(self._trained)
        gradients = [
            tf.zeros(each.shape, each.dtype) if gradient is None else tf.convert_to_tensor(gradient)
            for each, gradient in zip(variables, found, strict=True)
        ]
        if penalty is None:
            return gradients
        extra = penalty_tape.gradient(penalty, variables, unconnected_gradients="zero")
        return [own + more / replicas.count() for own, more in zip(gradients, extra, strict=True)]

    def apply(self, gradients: Sequence[tf.Tensor], max_norm: float | None = None) -> None:
        """Takes one step, after limiting the norm of all gradients together to `max_norm`."""
        if not self._trained:
            return
        if max_norm is not None:
            # The limit is on the replicas' sum. Keras sums again, so each passes on its part.
            summed = replicas.total(list(gradients))
            norm = tf.linalg.global_norm([tf.cast(each, tf.float32) for each in summed])
            # One wild row can overflow the norm, which would make every gradient NaN.
            norm = tf.minimum(norm, tf.float32.max)
            gradients, _ = tf.clip_by_global_norm(summed, max_norm, norm)
            if (count := replicas.count()) > 1:
                gradients = [each / count for each in gradients]
        # A no-op, unless the optimizer expects scaled gradients, as for mixed precision.
        scaled = list(map(self.keras_optimizer.scale_loss, gradients))
        # Keras passes all gradients through one IdentityN. Grappler drops the edges from reads to
        # writes that this seems to imply, and then splits it, so a read could see the new value.
        with tf.control_dependencies([tf.group(scaled)]):
            self.keras_optimizer.apply(scaled, self._trained)


class OptimizerFactory:
    """Makes a learner's optimizers from its `optimizer` argument.

    Args:
        given: That argument.
        settings: The settings that the user passed with it.
    """

    def __init__(self, given: OptimizerLike | None, settings: Mapping[str, object]) -> None:
        if not (given is None or isinstance(given, (keras.Optimizer, _Schedule))):
            raise TypeError(
                "optimizer: expected a Keras 3 optimizer or schedule (from `import keras`), "
                f"got {type(given).__module__}.{type(given).__name__}."
            )
        for name in ("learning_rate", "decay_steps"):
            if given is not None and settings.get(name) is not None:
                raise ValueError(f"{name}: the optimizer has its own learning rate; set it there.")
        self._given = given
        self._attributes = {} if getattr(given, "built", True) else dict(vars(given))
        # A variable, so that the rate can change without a new trace.
        self._rate, self._last_rate = tf.Variable(0.0, trainable=False), 0.0

    def make(self, variables: Sequence[keras.Variable | tf.Variable], epsilon: float) -> Optimizer:
        """See `Learner.make_optimizer`."""
        given = self._given
        if given is None or isinstance(given, _Schedule):
            rate = self._rate.read_value if given is None else given
            return Optimizer(keras.optimizers.Adam(rate, epsilon=epsilon), variables)
        if given.built:
            given = _copy(given)
            # The config lacks what was set after the constructor, as by exclude_from_weight_decay.
            for name in self._attributes.keys() - vars(given).keys():
                setattr(given, name, self._attributes[name])
        return Optimizer(given, variables)

    def set_rate(self, settings: Settings, steps: int, share: float = 1.0) -> None:
        """Gives the default optimizers this share of the learning rate for after so many steps."""
        done = steps / settings.decay_steps if settings.decay_steps else 0.0
        rate = share * settings.learning_rate * max(1.0 - done, _LOWEST_RATE)
        if rate != self._last_rate:
            self._rate.assign(rate)
            self._last_rate = rate


def _copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An unbuilt optimizer with the same config. The user's own schedule needs no registering."""
    held = [each for each in vars(optimizer).values() if isinstance(each, _Schedule)]
    try:
        with keras.saving.custom_object_scope({type(each).__name__: type(each) for each in held}):
            return type(optimizer).from_config(optimizer.get_config())
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "optimizer: this learner needs a second one, and it cannot be rebuilt from its config. "
            f"Give its schedule a get_config. The cause: {configs.reason(error)}"
        ) from error
