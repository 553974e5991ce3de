"""`SetEncoder`, as a bare layer and on a branch of an observation."""

import functools

import hypothesis
import keras
import numpy as np
import scipy.special
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies
from numpy.testing import assert_allclose, assert_array_equal

import tfpolicies
from tfpolicies import networks, values
from tfpolicies._core import layers, training
from tfpolicies.specs import Spec
from tools import suite

_FEATURES = spaces.Box(-np.inf, np.inf, (5, 3))
_UNITS = {"features": _FEATURES, "valid": spaces.MultiBinary(5)}
_WAYS_TO_READ = [
    (Spec((5,), bool), lambda layer: {"preprocessors": layer}),
    (spaces.Box(0, 1, (5,)), lambda layer: {"preprocessors": keras.Sequential([layer])}),
    (spaces.Box(0, 1, (5,), np.uint8), lambda layer: {"torso": layer}),
    (spaces.MultiDiscrete([2] * 5), lambda layer: {"torso": layer}),
]


def setUpModule():
    keras.utils.set_random_seed(0)


def _sets(seed=0):
    """Six sets, of 0 to 5 entities in random slots."""
    random = np.random.default_rng(seed)
    valid = random.permuted(np.arange(5) < np.arange(6)[:, None], axis=1)
    return {"features": random.normal(2, 3, (6, 5, 3)).astype(np.float32), "valid": valid}


def _disguised(sets, padding, seed=1):
    """The same sets in another order, with other padding."""
    order = np.random.default_rng(seed).permutation(5)
    features = np.where(sets["valid"][..., None], sets["features"], np.float32(padding))
    return {"features": features[:, order], "valid": sets["valid"][:, order]}


@functools.cache
def _layer():
    layer, random = networks.SetEncoder(8, num_layers=2), np.random.default_rng(0)
    layer(_sets())
    layer.set_weights([random.normal(0, 0.3, each.shape) for each in layer.weights])
    return layer


def _reference(layer, entities):
    """One set without padding, in NumPy: its vector and its embeddings."""

    def dense(part, rows):
        return rows @ part.kernel.numpy() + (part.bias.numpy() if part.use_bias else 0)

    hidden = np.maximum(dense(layer.first, entities.astype(np.float64)), 0)
    for block in layer.blocks if len(entities) else ():
        pieces = np.split(dense(block.projection, hidden), 6, axis=1)
        heads = [
            scipy.special.softmax(query @ key.T / 2, axis=1) @ value
            for query, key, value in (pieces[0::2], pieces[1::2])
        ]
        mixed = np.maximum(dense(block.mix, np.hstack([hidden, *heads])), 0)
        hidden = hidden + dense(block.output_dense, mixed)
    count = len(entities)
    pooled = [hidden.sum(0) / max(count, 1), hidden.max(0, initial=0), [np.log1p(count)]]
    return dense(layer.last, np.concatenate(pooled)), hidden


class LayerTest(parameterized.TestCase):
    def test_it_equals_attention_over_the_unpadded_set(self):
        sets = _sets()
        pairs = zip(sets["features"], sets["valid"], strict=True)
        expected = [_reference(_layer(), features[valid])[0] for features, valid in pairs]
        assert_allclose(_layer()(sets), expected, 1e-4, 1e-4)

    @suite.long
    @hypothesis.settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @hypothesis.given(strategies.integers(0, 2**32), strategies.floats(width=32))
    def test_order_and_padding_do_not_matter(self, seed, padding):
        sets = _sets(seed)
        assert_allclose(_layer()(_disguised(sets, padding, seed)), _layer()(sets), 1e-4, 1e-4)

    @parameterized.parameters(np.nan, np.inf, 1e30)
    def test_padding_does_not_reach_the_gradients(self, padding):
        def gradients(sets):
            sets = keras.tree.map_structure(tf.constant, sets)
            with tf.GradientTape() as tape:
                tape.watch(sets["features"])
                loss = tf.reduce_sum(tf.sin(_layer()(sets)))
            return tape.gradient(loss, [sets["features"], *_layer().trainable_variables])

        disguised = _disguised(_sets(), padding)
        found, expected = gradients(disguised), gradients(_sets())
        assert_array_equal(found[0].numpy()[~disguised["valid"]], 0)
        for first, second in zip(found[1:], expected[1:], strict=True):
            assert_allclose(first, second, 1e-2, 1e-2, equal_nan=False)

    def test_it_counts_equal_entities(self):
        outputs = _layer()({**_sets(), "features": np.ones((6, 5, 3))}).numpy()
        self.assertGreater(np.abs(np.diff(outputs, axis=0)).max(axis=1).min(), 0.01)

    def test_huge_entities_and_empty_batches(self):
        sets = _sets()
        self.assertTrue(np.isfinite(_layer()({**sets, "features": sets["features"] * 1e37})).all())
        self.assertEqual(_layer()({key: each[:0] for key, each in sets.items()}).shape, (0, 8))

    @parameterized.parameters("mixed_bfloat16", "mixed_float16")
    def test_mixed_precision(self, dtype):
        layer = networks.SetEncoder(8, num_layers=2, dtype=dtype)
        layer(_sets())
        layer.set_weights(_layer().get_weights())
        output = tf.cast(layer(_disguised(_sets(), 1e30)), tf.float32)
        assert_allclose(output, _layer()(_sets()), 0.1, 0.5)


class BranchTest(parameterized.TestCase):
    def test_the_trunk_gives_the_entities(self):
        critic = values.StateValue({"a": (_UNITS,)}, preprocessors={"a/0": _layer()})
        self.assertEqual(critic._trunk.entity_shapes, {("a", 0): (5, 8)})
        sets = _disguised(_sets(), 1e30)
        entities = critic._trunk.embed({"a": (sets,)})[0]["a", 0]
        assert_array_equal(entities.valid, sets["valid"])
        for features, valid, found in zip(*sets.values(), entities[0].numpy(), strict=True):
            assert_allclose(found[valid], _reference(_layer(), features[valid])[1], 1e-4, 1e-4)
            assert_array_equal(found[~valid], 0)

    @parameterized.parameters(_WAYS_TO_READ if suite.IS_LONG else _WAYS_TO_READ[1:2])
    def test_slots_share_the_statistics_of_valid_entities(self, valid, options):
        space, layer = {"features": _FEATURES, "valid": valid}, networks.SetEncoder(8)
        critic = values.StateValue(space, **{"torso": networks.MLP((4,)), **options(layer)})
        untouched = layers.clone(critic)
        sets = _sets()
        critic.update_normalizer({key: each[0] for key, each in sets.items()})  # No entity.
        critic.update_normalizer(_disguised(sets, 1e30))
        entities = sets["features"][sets["valid"]]
        standard = (sets["features"] - entities.mean(0)) / entities.std(0)
        expected = untouched({**sets, "features": standard})
        assert_allclose(critic(_disguised(sets, -3e38, seed=2)), expected, 1e-4, 1e-5)

    def test_valid_may_be_the_action_mask(self):
        policy = tfpolicies.ActorPolicy(
            {"units": _UNITS},
            spaces.Discrete(5),
            mask_key="units/valid",
            preprocessors={"units": networks.SetEncoder(4)},
        )
        sets = {key: each[1] for key, each in _sets().items()}
        self.assertEqual(policy.actions({"units": sets}), sets["valid"].argmax())

    def test_a_subclass_is_called_and_a_regularizer_applies(self):
        class Silent(networks.SetEncoder):
            def call(self, inputs):
                return 0 * super().call(inputs)

        assert_array_equal(values.StateValue(_UNITS, preprocessors=Silent(4))(_sets()), 0)
        layer = networks.SetEncoder(4, activity_regularizer="l2")
        critic = values.StateValue(_UNITS, preprocessors=layer)
        with training.training_pass(critic) as losses:
            critic(_sets())
        self.assertLen(losses, 1)

    @parameterized.parameters(
        (_FEATURES, "asks for the inputs .* one array"),
        ({"features": _FEATURES, "mask": _UNITS["valid"]}, r"nothing is named \['valid'\]"),
        ({**_UNITS, "age": _FEATURES}, r"would not see \['age'\]"),
        ({**_UNITS, "valid": spaces.MultiBinary(4)}, r"SetEncoder: expected .*\(1, 4\)"),
    )
    def test_other_branches_are_refused(self, units, message):
        with self.assertRaisesRegex(ValueError, message):
            values.StateValue({"units": units}, preprocessors={"units": networks.SetEncoder(4)})

    def test_heads_must_divide_the_size(self):
        with self.assertRaisesRegex(ValueError, "multiple of num_heads=2"):
            networks.SetEncoder(5)


if __name__ == "__main__":
    absltest.main()
