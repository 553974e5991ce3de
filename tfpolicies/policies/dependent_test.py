"""Dependent leaves, against enumeration and integration."""

import itertools
import os

import hypothesis
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import absltest, parameterized
from gymnasium import spaces
from hypothesis import strategies
from scipy import special

import tfpolicies
from tfpolicies import ActorPolicy, distributions, heads, networks, values
from tfpolicies.runtimes.interface import Interface
from tfpolicies.runtimes.step import choices
from tools import suite

_X = spaces.Box(-1, 1, (3,))
_ACTION = spaces.Dict(target=spaces.Discrete(3, start=-1), amount=spaces.Discrete(4, start=2))
_TABLED = spaces.Dict(x=_X, action_mask=spaces.Dict(amount=spaces.MultiBinary([3, 4])))
_TABLE = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]])
_OBSERVATION = {"x": [0.3, -0.5, 0.9], "action_mask": {"amount": _TABLE}}
_EVERY_ACTION = dict(
    zip(("target", "amount"), np.meshgrid(np.arange(-1, 2), np.arange(2, 6), indexing="ij"))
)


def _policy(observation, action, seed=0, **options):
    policy = ActorPolicy(observation, action, networks.MLP((8,), "tanh"), **options)
    random = np.random.default_rng(seed)
    for weight in policy.trainable_weights:
        weight.assign(random.normal(0, 0.25, weight.shape))
    return policy


def _tabled(seed=0):
    return _policy(_TABLED, _ACTION, seed, depends_on={"amount": ["target"]})


def _probs(policy, **options):
    return np.exp(policy.distribution(_OBSERVATION, **options).log_prob(_EVERY_ACTION))


def _repeat(observation, count):
    return {
        "x": np.tile(observation["x"], (count, 1)),
        "action_mask": {"amount": np.tile(observation["action_mask"]["amount"], (count, 1, 1))},
    }


class DiscreteTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy = _tabled()

    def setUp(self):
        super().setUp()
        self.enter_context(suite.op_by_op())

    @parameterized.parameters(1.0, 0.3)
    def test_probabilities_samples_and_entropy_agree(self, temperature):
        probs = _probs(self.policy, temperature=temperature)
        np.testing.assert_allclose(probs.sum(), 1, 1e-5)
        np.testing.assert_array_equal(probs > 0, _TABLE)
        step = self.policy.act(_repeat(_OBSERVATION, 50_000), seed=0, temperature=temperature)
        places = step.action["target"].numpy() + 1, step.action["amount"].numpy() - 2
        counts = np.zeros((3, 4))
        np.add.at(counts, places, 1 / 50_000)
        np.testing.assert_allclose(counts, probs, atol=0.01)
        np.testing.assert_allclose(np.exp(step.log_prob), probs[places], 1e-4)
        entropy = self.policy.distribution(_OBSERVATION, temperature=temperature).entropy()
        np.testing.assert_allclose(entropy, special.entr(probs).sum(), 1e-5)

    def test_temperature_sharpens_each_leaf_by_itself(self):
        plain, sharp = (
            _probs(self.policy),
            _probs(self.policy, temperature={"target": 1, "amount": 0.5}),
        )
        np.testing.assert_allclose(sharp.sum(1), plain.sum(1), 1e-5)
        np.testing.assert_allclose(
            sharp[2] / sharp[2].sum(), plain[2] ** 2 / sum(plain[2] ** 2), 1e-4
        )

    def test_the_greedy_action_takes_each_mode_in_turn(self):
        probs, action = _probs(self.policy), self.policy.actions(_OBSERVATION, deterministic=True)
        target = probs.sum(1).argmax()
        self.assertEqual(
            (action["target"], action["amount"]), (target - 1, probs[target].argmax() + 2)
        )

    def test_kl_and_its_gradient(self):
        other = _tabled(seed=1)
        legal = {name: values[_TABLE == 1] for name, values in _EVERY_ACTION.items()}
        weights = self.policy.trainable_weights + other.trainable_weights
        with tf.GradientTape(persistent=True) as tape:
            p, q = (each.distribution(_OBSERVATION) for each in (self.policy, other))
            got = p.kl_divergence(q)
            wanted = tf.reduce_sum(p.prob(legal) * (p.log_prob(legal) - q.log_prob(legal)))
        np.testing.assert_allclose(got, wanted, 1e-4)
        for a, b in zip(tape.gradient(got, weights), tape.gradient(wanted, weights), strict=True):
            np.testing.assert_allclose(*map(tf.convert_to_tensor, (a, b)), atol=1e-5)

    def test_kl_to_independent_leaves_and_back(self):
        dependent = _policy(_X, _ACTION, depends_on={"amount": "target"}).distribution([0, 1, 0])
        independent = _policy(_X, _ACTION, 1).distribution([0, 1, 0])
        for p, q in itertools.permutations((dependent, independent)):
            wanted = special.rel_entr(p.prob(_EVERY_ACTION), q.prob(_EVERY_ACTION)).sum()
            np.testing.assert_allclose(p.kl_divergence(q), wanted, 1e-4)
        opposite = _policy(_X, _ACTION, depends_on={"target": "amount"}).distribution([0, 1, 0])
        with self.assertRaisesRegex(ValueError, "opposite orders"):
            dependent.kl_divergence(opposite)

    def test_a_detached_distribution_is_a_snapshot(self):
        policy = _tabled()
        before, snapshot = _probs(policy), distributions.detach(policy.distribution(_OBSERVATION))
        policy.set_weights(_tabled(seed=1).get_weights())
        np.testing.assert_allclose(snapshot.prob(_EVERY_ACTION), before, 1e-6)
        self.assertGreater(np.abs(_probs(policy) - before).max(), 0.01)

    def test_so_is_one_whose_child_holds_a_tf_module(self):
        action = {"kind": spaces.Discrete(2), "size": spaces.Box(0, 1, (2,))}
        policy = _policy(_X, action, depends_on={"size": ["kind"]}, head={"size": _Skewed()})
        taken = {"kind": 1, "size": [0.3, 0.6]}
        with tf.GradientTape() as tape:
            live = policy.distribution([0, 1, 0])
            before = live.log_prob(taken)
        skewness = policy.head["size"].skew.skewness
        self.assertNotEqual(tape.gradient(before, skewness)[0], 0)
        snapshot = distributions.detach(live)
        skewness.assign_add([1.0, 1.0])
        np.testing.assert_allclose(snapshot.log_prob(taken), before, 1e-6)
        self.assertGreater(abs(policy.log_probs([0, 1, 0], taken) - before), 0.1)

    def test_it_passes_through_a_tf_function(self):
        entropy = tf.function(lambda distribution: (distribution.entropy(), distribution))
        for _ in range(2):
            got, returned = entropy(self.policy.distribution(_OBSERVATION))
        self.assertEqual(entropy.experimental_get_tracing_count(), 1)
        np.testing.assert_allclose(got, special.entr(returned.prob(_EVERY_ACTION)).sum(), 1e-5)

    def test_rebatching_keeps_each_row(self):
        observations = _repeat(_OBSERVATION, 6)
        observations["x"] = np.random.default_rng(0).uniform(-1, 1, (6, 3))
        whole = self.policy.distribution(observations)
        entropy = whole.entropy().numpy()
        np.testing.assert_allclose(
            distributions.reshape(whole, [2, 3]).entropy(), entropy.reshape(2, 3), 1e-5
        )
        np.testing.assert_allclose(whole[4].entropy(), entropy[4], 1e-5)
        swapped = distributions.concat(distributions.split(whole, 2)[::-1])
        np.testing.assert_allclose(swapped.entropy(), np.roll(entropy, 3), 1e-5)
        self.assertEqual(whole.sample([5, 2])["amount"].shape, (5, 2, 6))

    def test_parts_add_up_and_a_child_has_no_distribution_alone(self):
        whole, action = self.policy.distribution(_OBSERVATION), {"target": 1, "amount": 3}
        np.testing.assert_allclose(
            sum(whole.log_prob_parts(action).values()), whole.log_prob(action)
        )
        np.testing.assert_allclose(sum(whole.entropy_parts().values()), whole.entropy(), 1e-6)
        np.testing.assert_array_equal(whole.given(action).parts["amount"].legal(), _TABLE[2])
        with self.assertRaisesRegex(TypeError, "depends on others"):
            whole.parts["amount"].sample()
        self.assertEqual(whole.log_prob({"target": 7, "amount": 3}), -np.inf)

    def test_a_table_that_allows_nothing_is_loud(self):
        observations = _repeat(_OBSERVATION, 2)
        observations["action_mask"]["amount"][1] = 0
        with self.assertRaisesRegex(ValueError, "action_mask/amount: a row allows no action"):
            self.policy.act(observations)
        step = tf.function(lambda: self.policy.act(observations, seed=0), jit_compile=True)()
        np.testing.assert_array_equal(np.isnan(step.log_prob), [False, True])

    @suite.long
    def test_an_export_can_mark_such_a_row(self):
        observations = _repeat(_OBSERVATION, 2)
        observations["action_mask"]["amount"][1] = 0
        path = tfpolicies.export(self.policy, self.create_tempdir(), mark_bad_rows=True)
        outputs = tf.saved_model.load(os.fspath(path)).signatures["serving_default"](
            **{
                "observation/x": tf.constant(observations["x"], tf.float32),
                "observation/action_mask/amount": tf.constant(
                    observations["action_mask"]["amount"], tf.int8
                ),
            }
        )
        np.testing.assert_array_equal(outputs["valid"], [True, False])

    @hypothesis.settings(
        max_examples=12 if suite.IS_LONG else 3, deadline=None, derandomize=True, database=None
    )
    @hypothesis.given(strategies.integers(0, 2**32 - 1))
    def test_any_graph_gives_exactly_the_legal_actions_a_total_of_one(self, seed):
        random = np.random.default_rng(seed)
        names = random.permutation(list("abcd")).tolist()
        sizes = dict(zip(names, random.permutation([1, 3, 4, 5]).tolist()))
        parents = {
            name: [
                each for each in random.permutation(names[:place]).tolist() if random.random() < 0.6
            ]
            for place, name in enumerate(names)
        }
        tables = {n: random.random([sizes[x] for x in (*parents[n], n)]) < 0.5 for n in names}
        for table in tables.values():
            table.flat[0] = True
        policy = _policy(
            {"x": _X, "action_mask": {n: spaces.MultiBinary(t.shape) for n, t in tables.items()}},
            {name: spaces.Discrete(size) for name, size in sizes.items()},
            depends_on=parents,
        )
        every = dict(zip(names, np.indices(list(sizes.values()))))
        legal = np.all([tables[n][tuple(every[x] for x in (*parents[n], n))] for n in names], 0)
        distribution = policy.distribution({"x": [0, 1, 0], "action_mask": tables})
        probs = distribution.prob(every).numpy()
        np.testing.assert_array_equal(probs > 0, legal)
        np.testing.assert_allclose(probs.sum(), 1, 1e-5)
        np.testing.assert_allclose(distribution.entropy(), special.entr(probs).sum(), atol=1e-5)

    def test_nested_keys_and_tables_for_several_elements(self):
        action = spaces.Tuple([spaces.Dict(gears=spaces.MultiDiscrete([2, 3])), spaces.Discrete(4)])
        observation = {"x": _X, "action_mask": {0: {"gears": spaces.MultiBinary([4, 5])}}}
        policy = _policy(observation, action, depends_on={"0/gears": [1]})
        table = [[1, 0, 0, 1, 0], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 0, 1]]
        gears, choice = policy.distribution(
            {"x": [0, 0, 0], "action_mask": {0: {"gears": table}}}
        ).sample(200, seed=0)
        drawn = np.unique(np.c_[choice, gears["gears"]], axis=0)
        np.testing.assert_array_equal(drawn, [[0, 0, 1], [3, 1, 2]])

    @parameterized.parameters(
        ({"amount": ["target"], "target": ["amount"]}, ValueError, "no cycle, got action/"),
        ({"amount": ["amount"]}, ValueError, "no cycle"),
        ({"amount": ["tagret"]}, ValueError, "'tagret' is not in the action"),
        ({"size": ["target"]}, ValueError, "'size' is not in the action"),
        ({"amount": {"target"}}, TypeError, "a list of parents"),
        (["amount", "target"], TypeError, "expected a dict"),
        (None, ValueError, r"expected a mask of shape \(4,\)"),
    )
    def test_bad_dependencies(self, depends_on, error, message):
        with self.assertRaisesRegex(error, message):
            ActorPolicy(_TABLED, _ACTION, depends_on=depends_on)

    def test_an_export_has_no_probabilities_for_a_leaf_that_a_table_ties_to_another(self):
        action = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3), c=spaces.Discrete(4))
        observed = spaces.Dict(x=_X, action_mask=spaces.Dict(c=spaces.MultiBinary([3, 3, 4])))
        policy = _policy(observed, action, depends_on={"c": ["a", "b"]})
        interface = Interface(observed, action, (), policy.info_spec)
        self.assertEqual(choices(policy, interface), ["action/a"])
        values.ActionValue(observed, action, networks.MLP((2,)))  # It takes the table too.

    def test_two_flags_are_one_mask_under_a_parent_of_two_choices(self):
        action = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2))
        observed = spaces.Dict(x=_X, action_mask=spaces.Dict(b=spaces.MultiBinary(2)))
        policy = _policy(observed, action, depends_on={"b": ["a"]})
        row = {"x": np.zeros(3), "action_mask": {"b": [0, 1]}}
        scores = policy.distribution(row).log_prob({"a": [0, 1, 0, 1], "b": [0, 0, 1, 1]})
        np.testing.assert_equal(np.isfinite(scores), [False, False, True, True])

    def test_bad_tables(self):
        options = {"depends_on": {"amount": ["target"]}}
        with self.assertRaisesRegex(
            ValueError, r"or \(3, 4\) for each parent's choice, got \(4, 3\)"
        ):
            ActorPolicy({"action_mask": {"amount": spaces.MultiBinary([4, 3])}}, _ACTION, **options)
        flags = {"target": spaces.Discrete(2), "amount": spaces.MultiBinary(2)}
        with self.assertRaisesRegex(ValueError, "could be one mask or a table"):
            ActorPolicy({"action_mask": {"amount": spaces.MultiBinary([2, 2])}}, flags, **options)


class EstimateTest(absltest.TestCase):
    def test_a_continuous_parent(self):
        action = {"aim": spaces.Box(2, 6, (1,)), "shot": spaces.Discrete(3)}
        p, q = (
            _policy(_X, action, seed, depends_on={"shot": ["aim"]}).distribution([0.2, 1, 0])
            for seed in (0, 1)
        )
        width = 4 / 4000
        aim, shot = np.meshgrid(2 + width * (np.arange(4000) + 0.5), np.arange(3), indexing="ij")
        density, other = (
            each.prob({"aim": aim[..., None], "shot": shot}).numpy() for each in (p, q)
        )
        np.testing.assert_allclose(density.sum() * width, 1, 2e-3)
        np.testing.assert_allclose(p.entropy(), special.entr(density).sum() * width, atol=0.01)
        self.assertGreater(np.ptp(density[500:-500, 0] / density[500:-500].sum(1)), 0.01)
        kept = (density > 0) & (other > 0)
        wanted = special.rel_entr(density[kept], other[kept]).sum() * width
        np.testing.assert_allclose(p.kl_divergence(q), wanted, 0.02)

    def test_a_large_discrete_parent_gets_the_entropys_gradient(self):
        # 2^11 values are too many to list. The child has a choice only if the first flag is set.
        action = {"flags": spaces.MultiBinary(11), "pick": spaces.Discrete(4)}
        policy = _policy(_X, action, depends_on={"pick": ["flags"]}, head={"pick": _FreeIfFirst()})
        bias = policy.head["flags"].dense.bias
        with tf.GradientTape(persistent=True) as tape:
            distribution = policy.distribution([0, 0, 0])
            got = distribution.entropy_parts()["pick"]
            wanted = distribution.parts["flags"].probs_parameter()[0, 1] * np.log(4)
        np.testing.assert_allclose(got, wanted, atol=0.15)
        np.testing.assert_allclose(tape.gradient(got, bias)[0], tape.gradient(wanted, bias)[0], 0.2)

    def test_moments_cover_the_parents(self):
        action = {"kind": spaces.Discrete(3), "size": spaces.Box(0, 5, (2,))}
        distribution = _policy(_X, action, depends_on={"size": ["kind"]}).distribution([1, 0, 0])
        samples = distribution.sample(40_000, seed=0)["size"].numpy()
        np.testing.assert_allclose(distribution.mean()["size"], samples.mean(0), 0.02)
        np.testing.assert_allclose(distribution.stddev()["size"], samples.std(0), 0.02)


class _Skewed(heads.Head):
    def set_up(self, spec, feature_size):
        self.skew = tfp.bijectors.SinhArcsinh(tf.Variable([0.1, 0.2]))

    def distribution(self, features, temperature, mask):
        return distributions.Transformed(features[:, -2:], 1.0, self.skew, spec=self.spec)


class _FreeIfFirst(heads.Head):
    """The torso's 8 features come first, and then the parent's flags, one-hot."""

    def set_up(self, spec, feature_size):
        pass

    def distribution(self, features, temperature, mask):
        logits = features[:, 8:9] * [50.0, 0, 0, 0]
        return distributions.Categorical(logits, spec=self.spec)


if __name__ == "__main__":
    absltest.main()
