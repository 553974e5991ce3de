"""The pointer head, through policies that read sets."""

import keras
import numpy as np
from absl.testing import absltest
from gymnasium import spaces

from tfpolicies import ActorPolicy, heads, networks

_SET = spaces.Dict(features=spaces.Box(-np.inf, np.inf, (5, 3)), valid=spaces.MultiBinary(5))
_FEATURES = np.random.default_rng(0).normal(size=(5, 3))


def setUpModule():
    keras.utils.set_random_seed(0)


def _policy(observation, action, head, **options):
    sets = {key: networks.SetEncoder(8) for key, part in observation.items() if part is _SET}
    policy = ActorPolicy(
        observation, action, networks.MLP((8,), "tanh"), head, preprocessors=sets, **options
    )
    random = np.random.default_rng(0)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.2, weight.shape))
    return policy


def _units(valid):
    return {"features": _FEATURES, "valid": np.array(valid)}


class PointerTest(absltest.TestCase):
    def test_the_whole_action_follows_the_entities_order_and_ignores_padding(self):
        action = {"unit": spaces.Discrete(5), "force": spaces.Box(0, 9, (1,))}
        observation = {"units": _SET, "limits": {"force": spaces.Box(0, 9, (5, 2, 1))}}
        policy = _policy(
            observation, action, {"unit": heads.Pointer()}, depends_on={"force": ["unit"]},
            bounds_key="limits",
        )  # fmt: skip
        valid, limits = np.array([1, 0, 1, 1, 0]), np.stack([np.arange(5), np.full(5, 9)], 1)

        def scores(order, features):
            units = {"features": features[order], "valid": valid[order]}
            given = {"units": units, "limits": {"force": limits[order, :, None]}}
            return policy.distribution(given).log_prob({"unit": np.arange(5), "force": [[6.0]] * 5})

        plain, order = scores(np.arange(5), _FEATURES).numpy(), np.array([3, 1, 4, 0, 2])
        np.testing.assert_array_equal(np.isfinite(plain), valid)
        self.assertGreater(np.ptp(plain[valid == 1]), 0.01)
        garbage = np.where(valid[:, None], _FEATURES, 1e30)
        np.testing.assert_allclose(scores(order, garbage), plain[order], 1e-4)

    def test_extra_choices_serve_an_empty_set(self):
        policy = _policy({"units": _SET}, spaces.Discrete(7, start=1), heads.Pointer("units"))
        probs = policy.distribution({"units": _units([0] * 5)}).prob(np.arange(1, 8)).numpy()
        np.testing.assert_array_equal(probs[:5], 0)
        np.testing.assert_allclose(probs.sum(), 1, 1e-6)
        self.assertNotAlmostEqual(probs[5], probs[6], 3)

    def test_without_them_an_empty_set_is_an_error(self):
        policy = _policy({"units": _SET}, spaces.Discrete(5), heads.Pointer())
        with self.assertRaisesRegex(ValueError, "observation/units/valid: a row allows no action"):
            policy.act({"units": _units([0] * 5)})

    def test_a_second_pointer_with_a_table_never_picks_the_same_entity(self):
        action = {"source": spaces.Discrete(5), "sink": spaces.Discrete(5)}
        observation = {"units": _SET, "action_mask": {"sink": spaces.MultiBinary([5, 5])}}
        policy = _policy(observation, action, heads.Pointer(), depends_on={"sink": ["source"]})
        given = {"units": _units([0, 1, 0, 1, 1]), "action_mask": {"sink": 1 - np.eye(5)}}
        source, sink = np.indices((5, 5))
        probs = policy.distribution(given).prob({"source": source, "sink": sink}).numpy()
        valid = given["units"]["valid"]
        np.testing.assert_array_equal(probs > 0, np.outer(valid, valid) * (source != sink))
        np.testing.assert_allclose(probs.sum(), 1, 1e-5)

    def test_refusals(self):
        two = {"ours": _SET, "theirs": _SET}
        with self.assertRaisesRegex(ValueError, r"SetEncoder; the policy has \['ours', 'theirs'\]"):
            _policy(two, spaces.Discrete(5), heads.Pointer())
        with self.assertRaisesRegex(ValueError, "SetEncoder; the policy has none"):
            ActorPolicy(_SET, spaces.Discrete(5), head=heads.Pointer())
        for action in (spaces.Discrete(4), spaces.Box(0, 1, (1,))):
            with self.assertRaisesRegex(ValueError, "a choice for each of the 5 slots of 'ours'"):
                _policy(two, action, heads.Pointer("ours"))


if __name__ == "__main__":
    absltest.main()
