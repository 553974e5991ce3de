"""A mask holds or is refused, and a stored policy reads it as it did."""

import itertools

import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

from tfpolicies import ActorPolicy, UniformPolicy, networks, values
from tfpolicies._core.legality import masks
from tfpolicies.specs import Spec
from tools import suite

_FLAGS = spaces.MultiBinary(3)
_THREE_VALUED = spaces.Box(0, 2, (3,), np.int8)
_WRAPPED = Spec((3,), np.int8, 0, 3, "binary")
_EVERY_ACTION = np.array(list(itertools.product((0, 1), repeat=3)))
_DEEP = {"agent": {"x": spaces.Box(-1, 1, (2,)), "action_mask": spaces.MultiBinary(4)}}


def _legal(policy, mask):
    scores = policy.distribution({"action_mask": mask}).log_prob(_EVERY_ACTION)
    return {"".join(map(str, action)) for action in _EVERY_ACTION[np.isfinite(scores)]}


class MasksTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())

    @parameterized.parameters(
        [_THREE_VALUED], [spaces.Box(0, 2, (3,))], [spaces.MultiDiscrete([3] * 3)]
    )
    def test_a_mask_of_three_values_allows_what_gymnasium_draws(self, declared):
        policy, space = UniformPolicy({"action_mask": declared}, _FLAGS), spaces.MultiBinary(3)
        space.seed(0)
        for mask in np.int8([[1, 0, 1], [1, 1, 1], [0, 0, 0], [1, 0, 2], [2, 2, 1]]):
            drawn = {"".join(map(str, space.sample(mask))) for _ in range(100)}
            self.assertEqual(_legal(policy, mask), drawn)

    @parameterized.parameters(
        (_FLAGS, [1, 0, 0], {"000", "100"}),
        (spaces.Box(0, 9, (3,)), [3, 0, 0], {"000", "100"}),
        (_WRAPPED, [1, 0, 0], {"000", "100"}),
        (_WRAPPED, [1, 0, 2], {"100", "101"}),
        (_WRAPPED, [3, 0, 3], {"101"}),
        (spaces.MultiBinary([3, 2]), [[0, 1], [1, 0], [1, 1]], {"100", "101"}),
        (spaces.MultiBinary(6), [0, 1, 1, 0, 1, 1], {"100", "101"}),  # As in sb3-contrib.
    )
    def test_other_masks_of_flags(self, space, mask, wanted):
        self.assertEqual(_legal(UniformPolicy({"action_mask": space}, _FLAGS), mask), wanted)

    def test_a_table_of_three_values_forces_flags(self):
        table = {"action_mask": {"b": spaces.Box(0, 2, (2, 3), np.int8)}, "x": Spec()}
        action = {"a": spaces.Discrete(2), "b": _FLAGS}
        policy = ActorPolicy(table, action, networks.MLP(()), depends_on={"b": ["a"]})
        rows = np.array([[1, 0, 1], [0, 1, 1]])
        drawn = policy.distribution({"action_mask": {"b": rows}, "x": 0}).sample(50, seed=0)
        np.testing.assert_array_equal(drawn["b"], rows[drawn["a"]])

    def test_a_stored_policy_keeps_its_reading_of_a_row_without_a_two(self):
        config = UniformPolicy({"action_mask": _THREE_VALUED}, _FLAGS).get_config()
        self.assertEqual(_legal(UniformPolicy.from_config(config), [1, 0, 0]), {"100"})
        del config["ones_force_flags"]
        stored_again = UniformPolicy.from_config(config).get_config()
        self.assertEqual(_legal(UniformPolicy.from_config(stored_again), [1, 0, 0]), {"000", "100"})

    def test_the_wrapper_s_masks_compare_equal_to_plain_flags(self):
        for high in (2, 3):
            wrapped = {"action_mask": Spec((3,), np.int8, 0, high, "binary")}
            self.assertEqual(masks.two_valued(wrapped), masks.two_valued({"action_mask": _FLAGS}))

    @parameterized.parameters(ActorPolicy, UniformPolicy, values.DiscreteActionValues)
    def test_a_mask_that_lies_too_deep_is_refused_until_it_is_named(self, kind):
        with self.assertRaisesRegex(ValueError, r"mask_key=\('agent', 'action_mask'\)"):
            kind(_DEEP, spaces.Discrete(4))
        named = kind(_DEEP, spaces.Discrete(4), mask_key=("agent", "action_mask"))
        self.assertEqual(named.mask_paths, {("agent", "action_mask"): ()})

    def test_a_stored_policy_that_ignored_a_deep_mask_still_opens(self):
        config = UniformPolicy(_DEEP, spaces.Discrete(4), mask_key=None).get_config()
        stored = UniformPolicy.from_config({**config, "mask_key": "action_mask"})
        self.assertEmpty(stored.mask_paths)


if __name__ == "__main__":
    absltest.main()
