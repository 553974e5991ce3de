"""Observations are standardised by default, but never at the cost of what was there before."""

import copy
import pathlib
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import tfpolicies
from tfpolicies import ActorPolicy, networks, values
from tfpolicies._core import layers
from tfpolicies.networks.trunk import hold_if_trained, is_trained
from tfpolicies.policies.files import saving

_FREE = spaces.Box(-np.inf, np.inf, (2,))
_ROWS = np.float32([[3000, -1], [2000, 0], [2500, 4]])
_AS_IN_0_2 = {"normalize": False, "encodings": None}


def setUpModule():
    keras.utils.set_random_seed(0)


def _policy(space=_FREE, torso=None, **options):
    return ActorPolicy(space, _FREE, torso or networks.MLP(()), **options)


def _features(model, rows):
    rows = model._trunk._layout.map(lambda _, leaf: tf.constant(np.float32(leaf)), rows)
    return model._trunk.encoder.encode(rows)[0].numpy()


def _fed(model, rows=_ROWS):
    model.update_normalizer(rows)
    return model


def _standard(rows):
    return (rows - rows.mean(0)) / rows.std(0)


def _trained(model):
    for weight in model.trainable_variables:
        weight.assign_add(np.full(weight.shape, 0.1))
    return model


class _Thousandths(keras.Layer):
    def call(self, inputs):
        return inputs / 1000


class _Own(tfpolicies.PolicyWrapper):
    """Its config says nothing of the options of the network that it makes."""

    def __init__(self, space=_FREE, **kwargs):
        super().__init__(_policy(space), **kwargs)


class _Unscaled(keras.Layer):
    def call(self, inputs):
        return keras.ops.tanh(inputs)


def _without_biases():
    layers = keras.layers.Dense(2, use_bias=False), keras.layers.BatchNormalization()
    return keras.Sequential([keras.Input((2,)), *layers])


def _functional(function):
    inputs = keras.Input((2,))
    return keras.Model(inputs, keras.layers.Dense(2)(function(inputs)))


class StatisticsTest(parameterized.TestCase):
    @parameterized.parameters("auto", True)
    def test_they_do_nothing_until_they_are_fed(self, normalize):
        for model in (_policy(normalize=normalize), values.StateValue(_FREE, normalize=normalize)):
            assert_array_equal(_features(model, _ROWS), _ROWS)
            assert_allclose(_features(_fed(model), _ROWS), _standard(_ROWS), atol=1e-6)

    def test_they_clip_once_fed_even_if_the_rows_were_standard(self):
        policy = _fed(_policy(), [[-1, -1], [1, 1]])
        assert_allclose(_features(policy, [[0.5, 50]]), [[0.5, 10]])

    def test_an_average_of_unfed_weights_clips_nothing(self):
        policy = _policy()
        policy.set_weights([0.99999 * each for each in policy.get_weights()])
        assert_allclose(_features(policy, _ROWS), _ROWS, 1e-4)

    def test_large_mean_small_spread_and_a_constant_column(self):
        spread = np.random.default_rng(0).uniform(-0.01, 0.01, 1000)
        rows, policy = np.float32(np.c_[1e4 + spread, np.full(1000, 7)]), _policy()
        for part in np.split(rows, [1, 1, 400]):
            policy.update_normalizer(part)
        features = _features(policy, rows)
        assert_allclose(features[:, 0], _standard(np.float64(rows[:, 0])), atol=0.1)
        assert_array_equal(features[:, 1], 0)
        before = policy.get_weights()
        policy.act(rows)
        assert_equal(policy.get_weights(), before)

    def test_a_constant_sensor_that_moves_a_little_stays_small(self):
        policy = _fed(_policy(), np.tile([0.7, 3000], (50, 1)))
        assert_allclose(_features(policy, [[0.701, 3003]]), [[0.001, 0.001]], 1e-3)

    def test_tiny_and_huge_units_beside_a_wild_row(self):
        rows = np.random.default_rng(0).normal(size=(500, 2)) * [1e-7, 1e17]
        policy = _fed(_policy(), np.r_[[[1e10, 1e29]], rows])
        assert_allclose(_features(policy, rows).std(0), 1, 0.25)

    def test_bad_rows_change_nothing_and_huge_ones_do_no_harm(self):
        policy = _policy(spaces.Box(-np.inf, np.inf, (2,), np.float64))
        before = policy.get_weights()
        with self.assertRaisesRegex(ValueError, "observation: expected finite"):
            policy.update_normalizer([[1, 2], [np.nan, 0]])
        assert_equal(policy.get_weights(), before)
        policy.update_normalizer([[1e300, 1e300], [-1e300, -1e300]])
        self.assertTrue(np.isfinite(_features(policy, [[-3e38, 3e38], [0, 0]])).all())

    @parameterized.parameters({"normalize": False}, {"trainable": False}, {"encodings": "raw"})
    def test_the_user_s_choice_wins(self, **options):
        assert_array_equal(_features(_fed(_policy(**options)), _ROWS), _ROWS)

    def test_only_dense_numbers_are_magnified_even_in_a_copy(self):
        policy = ActorPolicy.from_config(_policy(magnify_sparse=False).get_config())
        rows = np.float32([[0.01, 0], [-0.02, 0], [0.03, 0.5], [0.02, 0], [-0.01, 0]])
        _fed(_fed(policy, rows[:2]), rows[2:])
        expected = (rows - rows.mean(axis=0)) / np.sqrt(rows.var(axis=0) + np.array([0, 0.8]))
        assert_allclose(_features(policy, rows), expected, rtol=1e-4)


class RawUnitsTest(parameterized.TestCase):
    @parameterized.parameters(
        lambda: keras.Sequential([keras.layers.Rescaling(1e-3), keras.layers.Dense(2)]),
        lambda: networks.Recurrent(2, before=keras.layers.Normalization(mean=2e3, variance=1e6)),
        lambda: networks.MLP((2,), trainable=False),
        lambda: _trained(_functional(keras.layers.Identity())),
        lambda: _trained(_without_biases()),
        lambda: _functional(lambda inputs: inputs / 1000),
        _Thousandths,
    )
    def test_a_torso_that_may_expect_them_gets_them(self, torso):
        assert_array_equal(_features(_fed(_policy(torso=torso())), _ROWS), _ROWS)
        told = _fed(_policy(torso=torso(), normalize=True))
        assert_allclose(_features(told, _ROWS), _standard(_ROWS), atol=1e-6)

    def test_plain_keras_layers_get_standard_numbers(self):
        torso = _functional(lambda inputs: keras.ops.concatenate([inputs, inputs[:, :1]], -1))
        assert_allclose(_features(_fed(_policy(torso=torso)), _ROWS), _standard(_ROWS), atol=1e-6)

    def test_a_preprocessor_keeps_only_its_own_leaf_raw(self):
        rows = {"a": _ROWS, "b": _ROWS}
        policy = _fed(_policy({"a": _FREE, "b": _FREE}, preprocessors={"a": _Thousandths()}), rows)
        assert_allclose(_features(policy, rows), np.c_[_ROWS / 1000, _standard(_ROWS)], atol=1e-6)

    @parameterized.parameters(
        (lambda: _policy(torso=_Unscaled()),),
        (lambda: _policy(torso=networks.Recurrent(4, before=_Unscaled())),),
        (lambda: values.ActionValue(_FREE, _FREE, _Unscaled()),),
    )
    def test_large_numbers_that_own_code_does_not_scale_are_refused(self, make):
        model = _fed(make(), np.float32([[1, 2], [3, 4], [1e9, 0]]))
        with self.assertRaisesRegex(ValueError, "near 2.5e.03.*normalize=True"):
            _fed(model)
        assert_array_equal(_features(_fed(_trained(model)), _ROWS), _ROWS)

    def test_a_new_frozen_batch_normalization_is_not_pretrained(self):
        torso = keras.layers.BatchNormalization(trainable=False)
        assert_allclose(_features(_fed(_policy(torso=torso)), _ROWS), _standard(_ROWS), atol=1e-6)

    def test_a_trained_torso_brings_its_statistics_along(self):
        torso = _trained(_fed(_policy(torso=networks.MLP((3,))))).torso
        longer = keras.Sequential([torso, keras.layers.Dense(2)])
        for model in (_policy(torso=torso), values.StateValue(_FREE, longer)):
            assert_allclose(_features(model, _ROWS), _standard(_ROWS), atol=1e-6)
        assert_array_equal(_features(_policy(torso=torso, normalize=False), _ROWS), _ROWS)
        with self.assertRaisesRegex(ValueError, "statistics do not fit"):
            _policy([spaces.Box(0, 1, (1,))] * 2, torso)


class _WithFiles(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def reloaded(self, model):
        tfpolicies.save(model, self.folder / "model.keras")
        return tfpolicies.load(self.folder / "model.keras", {"_Own": _Own})


class TrainedTest(_WithFiles):
    def test_copies_know_whether_it_was_trained(self):
        policy = tfpolicies.SmoothedPolicy(_fed(_policy()))
        for wanted in (False, True):
            copies = policy, layers.clone(policy), self.reloaded(policy), copy.deepcopy(policy)
            self.assertEqual(list(map(is_trained, copies)), [wanted] * 4)
            _trained(policy)
        self.assertFalse(is_trained(layers.clone(policy, reinitialize=True)))

    def test_only_a_trained_network_without_statistics_is_held(self):
        decoder = _trained(_policy({"observation": _FREE, "latent": _FREE}))
        policy, fed = tfpolicies.LatentPolicy(_policy(), decoder), _trained(_fed(_policy()))
        for each in (policy, fed):
            hold_if_trained(each)
        policy = _fed(self.reloaded(policy))
        for standardizing in (policy.encoder, fed):
            assert_allclose(_features(standardizing, _ROWS), _standard(_ROWS), atol=1e-6)
        seen = _features(policy.decoder, {"observation": _ROWS, "latent": _ROWS})
        assert_array_equal(seen, np.c_[_ROWS, _ROWS])

    def test_a_late_first_feed_changes_only_a_policy_that_asked_for_statistics(self):
        assert_array_equal(_features(_fed(_trained(_policy())), _ROWS), _ROWS)
        asked = _fed(_trained(_policy(torso=networks.MLP((2,)), normalize=True)))
        assert_allclose(_features(asked, _ROWS), _standard(_ROWS), atol=1e-6)

    @parameterized.parameters(("auto", "bias"), (True, "bias"), (True, "kernel"))
    def test_a_head_that_is_set_by_hand_is_no_training(self, normalize, name):
        policy = _policy(torso=networks.MLP((2,)), normalize=normalize)
        weight = getattr(policy.head.dense, name)
        weight.assign(weight + 1)
        hold_if_trained(policy)
        assert_allclose(_features(_fed(policy), _ROWS), _standard(_ROWS), atol=1e-6)


class EarlierReleasesTest(_WithFiles):
    def stored_by_0_2(self, model, *lacking):
        """The model from a file with no notes, and without these arguments."""
        for name in lacking:
            del layers.saved_arguments(model)[name]
        plain = keras.Layer.save_own_variables
        with mock.patch.object(layers.NotedLayer, "save_own_variables", plain):
            return self.reloaded(model)

    def test_a_checkpoint_or_a_list_of_weights_fits_the_same_line(self):
        def make(**options):
            space = {"codes": spaces.Box(0, 255, (2,), np.uint8), "x": _FREE}
            torso = keras.Sequential([keras.layers.Dropout(0.1), keras.layers.Dense(3)])
            return tfpolicies.SmoothedPolicy(_policy(space, torso, **options))

        old, restored, given = _trained(make(**_AS_IN_0_2)), make(), make()
        path = tf.train.Checkpoint(policy=old).save(str(self.folder / "checkpoint"))
        tf.train.Checkpoint(policy=restored).restore(path)
        hold_if_trained(restored)
        rows = {"codes": [[0, 9], [3, 1], [5, 5]], "x": _ROWS}
        _fed(given, rows).set_weights(old.get_weights())
        for new in (restored, given):
            assert_equal(_fed(new, rows).get_weights()[:4], old.get_weights())
            assert_array_equal(new.actions(rows, seed=0), old.actions(rows, seed=0))

    def test_a_config_keeps_the_defaults_of_its_time(self):
        space = {"eye": spaces.Box(0, 255, (8, 8)), "x": _FREE}
        old = values.StateValue(space, networks.MLP(()), **_AS_IN_0_2)
        loaded = self.reloaded(self.stored_by_0_2(old, "normalize", "encodings"))
        assert_equal(loaded.get_weights(), old.get_weights())
        self.assertTrue(is_trained(loaded))

        old = _policy(space, normalize=False, encodings={(): "dtype", "x": "raw"})
        del layers.saved_arguments(old)["encodings"][()]
        assert_equal(self.stored_by_0_2(old).get_weights(), old.get_weights())

    @parameterized.parameters((_FREE,), (spaces.Box(0, 255, (8, 8)),))
    def test_a_network_that_a_user_s_constructor_makes(self, space):
        make, rows = _policy, 255 * np.random.default_rng(0).random((3, *space.shape), "float32")
        with mock.patch(f"{__name__}._policy", lambda space: make(space, **_AS_IN_0_2)):
            old = _trained(_Own(space))
        with mock.patch.object(saving, "FORMAT_VERSION", 1):
            tfpolicies.save(old, self.folder / "own.keras")
        loaded = tfpolicies.load(self.folder / "own.keras", {"_Own": _Own})
        for each in (loaded, layers.clone(loaded), self.reloaded(loaded)):
            assert_array_equal(_fed(each, rows).actions(rows, seed=0), old.actions(rows, seed=0))

    @parameterized.parameters((False, 1e6), (True, 10))
    def test_a_file_clips_as_it_did(self, normalize, limit):
        loaded = self.stored_by_0_2(_policy(normalize=normalize))
        for each in (loaded, layers.clone(loaded), self.reloaded(loaded)):
            assert_array_equal(_features(each, [[5, 9e6]]), [[5, limit]])

    def test_statistics_of_tiny_numbers_go_on_without_a_jump(self):
        rows, policy = np.float32([[-1e-5, -1], [1e-5, 1]]), _policy(normalize=True)
        (normalizer,) = policy._trunk.encoder.normalizers().values()
        normalizer.adopt(2, np.zeros(2), np.float64(rows).var(0), epsilon=1e-8)
        before = _features(policy, rows)
        assert_allclose(_features(_fed(_fed(policy, rows), rows), rows), before, 1e-5)


if __name__ == "__main__":
    absltest.main()
