"""Every head and policy passes the contract, and the contract catches what it claims to."""

import contextlib
import functools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import ActorPolicy, LatentPolicy, distributions, heads, networks, testing, values
from tfpolicies._core import rows
from tfpolicies.heads import log_scale
from tfpolicies.runtimes.step import NamedStep
from tfpolicies.testing import contract
from tfpolicies.testing.contract import live
from tools import suite

_VECTOR = spaces.Box(-1, 1, (3,))
_ACTION = spaces.Box(-2, 2, (2,))
_MASKED = spaces.Dict(x=_VECTOR, action_mask=spaces.MultiBinary(4))
_MIXED = spaces.Dict(move=_ACTION, tool=spaces.Discrete(4, start=-2))
_MIXED_MASKED = spaces.Dict(x=_VECTOR, action_mask=spaces.Dict(tool=spaces.MultiBinary(4)))
_STRUCTURED = {
    "units": {"features": spaces.Box(-5, 5, (4, 3)), "valid": spaces.MultiBinary(4)},
    "arm": {"angle": _ACTION, "tool": spaces.Discrete(3)},
}


def _mlp():
    return networks.MLP((8,))


def _normalized_gaussian():
    low, high = np.float32([-np.inf, 0, -1, 0.5]), np.float32([np.inf, np.inf, 1, 0.5])
    policy = ActorPolicy(_VECTOR, spaces.Box(low, high), _mlp(), normalize=True)
    policy.update_normalizer(np.random.default_rng(0).normal(0.3, 2, (50, 3)))
    return policy


def _flows():
    action = spaces.Tuple([spaces.Box(-1, 2, (3,)), spaces.Box(0, 1, (1,))])
    flows = heads.Flow(hidden_sizes=(8,)), heads.Flow(coupling="spline", hidden_sizes=(8,))
    return ActorPolicy(_VECTOR, action, _mlp(), flows)


def _other_continuous_heads():
    inputs = keras.Input((3,))
    hidden = keras.layers.Dropout(0.5)(keras.layers.LayerNormalization()(inputs))
    torso = keras.Model(inputs, {name: keras.layers.Dense(5, "tanh")(hidden) for name in "ab"})
    head = {
        "beta": heads.Beta(embedding="a"),
        "clipped": heads.Gaussian(squash=False, scale="global", embedding="b"),
        "mixture": heads.Mixture(2, embedding="a"),
        "log scale": log_scale.LogScaleGaussian(embedding="a"),
        "feature noise": log_scale.FeatureNoiseGaussian(clip_mean=0.2, embedding="b"),
        "point": heads.Deterministic(embedding="b"),
    }
    return ActorPolicy(_VECTOR, spaces.Dict(dict.fromkeys(head, _ACTION)), torso, head)


def _discrete_from_images():
    observation = spaces.Dict(
        image=spaces.Box(0, 255, (6, 6, 3), np.uint8),
        room=spaces.Discrete(3, start=1),
        action_mask=spaces.Dict(gears=spaces.MultiBinary(5)),
    )
    action = spaces.Dict(gears=spaces.MultiDiscrete([2, 3]), flags=spaces.MultiBinary([2, 2]))
    head = {"gears": heads.Categorical(learned_temperature="predicted")}
    return ActorPolicy(observation, action, _mlp(), head)


def _dependent():
    """A pointer, a ranking, tables of masks and bounds, and parents against the keys' order."""
    observation = spaces.Dict(
        units=spaces.Dict(features=spaces.Box(-1, 1, (4, 2)), valid=spaces.MultiBinary(4)),
        action_mask=spaces.Dict(tool=spaces.MultiBinary([4, 3])),
        limits=spaces.Dict(force=spaces.Box(-3, 3, (4, 3, 2, 2)), speed=spaces.Box(0, 1, (2,))),
    )
    action = spaces.Dict(
        flags=spaces.MultiBinary(2),
        order=spaces.MultiDiscrete([4, 4]),
        force=_ACTION,
        speed=spaces.Box(0, np.inf, ()),
        tool=spaces.Discrete(3, start=-1),
        unit=spaces.Discrete(4),
    )
    return ActorPolicy(
        observation,
        action,
        _mlp(),
        {
            "unit": heads.Pointer(hidden_size=8),
            "speed": heads.Beta(),
            "order": heads.Ranking(hidden_size=8),
        },
        preprocessors={"units": networks.SetEncoder(8)},
        depends_on={"tool": ["unit"], "force": ["unit", "tool"], "flags": ["force"]},
        bounds_key="limits",
    )


def _options():
    option = spaces.Discrete(3)
    encoder = ActorPolicy(_MASKED, option, _mlp(), mask_key=None)
    observed = spaces.Dict(observation=_MASKED, latent=option)
    decoder = ActorPolicy(observed, spaces.Discrete(4), networks.Recurrent(4, "lstm"))
    return LatentPolicy(encoder, decoder, hold=3)


def _bottleneck():
    frames, latent = spaces.Dict(now=_VECTOR, goal=_VECTOR), spaces.Box(-np.inf, np.inf, (2,))
    encoder = ActorPolicy(frames, latent, networks.Recurrent(4), heads.Gaussian(scale="global"))
    decoder = ActorPolicy(spaces.Dict(observation=frames, latent=latent), _ACTION, _mlp())
    return LatentPolicy(encoder, decoder, prior=networks.Prior(["now"], _mlp()))


def _smoothed_recurrent():
    return tfpolicies.SmoothedPolicy(ActorPolicy(_MIXED_MASKED, _MIXED, networks.Recurrent(4)))


def _q_network():
    action, torso = spaces.Discrete(4, start=1), networks.Recurrent(4)
    return tfpolicies.QPolicy(
        values.DiscreteActionValues(_MASKED, action, torso, dueling=True), 0.5
    )


def _exploring():
    action = spaces.Dict({**_MIXED, "point": _ACTION})
    policy = ActorPolicy(_MIXED_MASKED, action, _mlp(), {"point": heads.Deterministic()})
    return tfpolicies.ExploringPolicy(policy, epsilon=0.3, temperature=0, noise_scale=0.5)


def _weightless():
    encoder = tfpolicies.UniformPolicy(_MIXED_MASKED, _ACTION, mask_key=None)
    observed = spaces.Dict(observation=_MIXED_MASKED, latent=_ACTION)
    return LatentPolicy(encoder, tfpolicies.ConstantPolicy(observed, _MIXED), hold=2)


def _planner():
    """With `_dependent` and `_windows`, it has the operations of all the others."""
    image, mask = spaces.Box(0, 255, (4, 4, 1), np.uint8), {"option": spaces.MultiBinary(3)}
    plan = {"goal": _ACTION, "option": spaces.Discrete(3)}
    observed = {"image": image, "room": spaces.Discrete(3), "action_mask": mask}
    before = keras.Sequential([keras.layers.Dense(4, "gelu"), keras.layers.LayerNormalization()])
    spline = heads.Flow(couplings=1, hidden_sizes=(4,), coupling="spline", bins=2)
    decoder = ActorPolicy(
        {"observation": observed, "latent": plan},
        {"mixture": _ACTION, "point": _ACTION, "spline": _ACTION},
        networks.Recurrent(4, before=before),
        {"mixture": heads.Mixture(2), "point": heads.Deterministic(), "spline": spline},
        preprocessors={
            "observation/image": networks.ConvNet([(2, 3, 1)], 2),
            "observation/room": keras.layers.Embedding(3, 2),
        },
        mask_key=None,
    )
    encoder = tfpolicies.ConstantPolicy(observed, plan)
    return tfpolicies.SmoothedPolicy(LatentPolicy(encoder, decoder, hold=2))


@keras.saving.register_keras_serializable(package="contract_test")
class Gate(keras.Layer):
    input_keys = ("arm", "units")

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(4)

    def call(self, parts):
        return self.dense(parts["arm"]) * parts["units"]


def _branches():
    arm = {"angle": keras.Input((2,), name="angle"), "tool": keras.Input((), name="tool")}
    reader = keras.Model(arm, keras.layers.Embedding(3, 2)(arm["tool"]) + arm["angle"])
    preprocessors = {"units": networks.SetEncoder(4), "arm": reader}
    return ActorPolicy(_STRUCTURED, _ACTION, Gate(), preprocessors=preprocessors, normalize=True)


def _named_inputs():
    units = {"features": keras.Input((4, 3)), "valid": keras.Input((4,))}
    given = {"units": units, "arm": {"angle": keras.Input((2,)), "tool": keras.Input((3,))}}
    joined = keras.layers.Concatenate()([networks.SetEncoder(4)(units), *given["arm"].values()])
    torso = networks.Recurrent(3, before=keras.Model(given, joined))
    return ActorPolicy(_STRUCTURED, spaces.Discrete(3), torso)


def _windows():
    """Windows of every dtype, beside a mask and a goal that have none."""
    observed = {
        "x": spaces.Box(-1, 1, (3, 2), np.float64),
        "image": spaces.Box(0, 255, (3, 4, 4, 1), np.uint8),
        "room": spaces.MultiDiscrete([3] * 3, start=[1] * 3),
        "lights": tfpolicies.specs.Spec((3, 2), bool, kind="binary"),
    }
    now = {"goal": _VECTOR, "action_mask": spaces.MultiBinary(4)}
    policy = ActorPolicy(observed | now, spaces.Discrete(4), _mlp(), encodings={"image": "raw"})
    return tfpolicies.HistoryPolicy(policy, 3, keys=list(observed))


def _chunks():
    action = {"move": spaces.Box(-2, 2, (4, 2)), "tool": spaces.MultiDiscrete([3] * 4)}
    flow = {"move": heads.Flow(couplings=1, hidden_sizes=(4,))}
    policy = ActorPolicy(spaces.Box(-1, 1, (2, 3)), action, networks.Recurrent(4), flow)
    return tfpolicies.ChunkedPolicy(tfpolicies.HistoryPolicy(policy), play=3)


_POLICIES = {
    "gaussian": _normalized_gaussian,
    "flows": _flows,
    "other continuous heads": _other_continuous_heads,
    "discrete": _discrete_from_images,
    "uniform": lambda: tfpolicies.UniformPolicy(_MIXED_MASKED, _MIXED),
    "wrapped constant": lambda: tfpolicies.PolicyWrapper(
        tfpolicies.ConstantPolicy(_MIXED_MASKED, _MIXED)
    ),
    "dependent": _dependent,
    "exploring": _exploring,
    "options": _options,
    "Q-network": _q_network,
    "bottleneck": _bottleneck,
    "smoothed recurrent": _smoothed_recurrent,
    "weightless": _weightless,
    "planner": _planner,
    "branches": _branches,
    "named inputs": _named_inputs,
    "windows": _windows,
    "chunks": _chunks,
}
# A runtime sees only operations, so these stand for all in the short suite.
_COVERING = "dependent", "planner", "windows"
_MATHEMATICS = "shapes", "space", "seeds", "rescoring", "state", "saturation", "density"
_CONVERTED = "xla", "litert", "onnx"
# These run TensorFlow's own kernels, or share LiteRT's conversion, so one policy will do.
_THE_REST = [check for check in contract._CHECKS if check not in _MATHEMATICS + _CONVERTED]


@functools.cache
def _policy(name):
    keras.utils.set_random_seed(0)
    return _disturbed(_POLICIES[name]())


def _operations(policy):
    """Each kind of operation in a sampled step, with its dtypes, and its rank if that exceeds 4."""
    graph = NamedStep(policy, for_server=False).trace("sample", 3).graph
    found = set()
    for operation in graph.get_operations():
        tensors = *operation.inputs, *operation.outputs
        rank = max([4, *(each.shape.rank or 0 for each in tensors)])
        found.add((operation.type, rank, *sorted({each.dtype.name for each in tensors})))
    return found


def _disturbed(policy):
    random = np.random.default_rng(0)
    for weight in policy.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape))
    return policy


class _Faulty(heads.Gaussian):
    """A Gaussian head with one planted fault."""

    def __init__(self, fault, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.calls = fault, 0

    def set_up(self, spec, feature_size):
        super().set_up(spec, feature_size)
        self.unsaved = np.float32(np.random.default_rng().normal())

    def distribution(self, features, temperature, mask):
        loc, scale = self._shift_and_scale(features)
        if self.fault == "unsaved":
            loc += self.unsaved
        elif self.fault == "counter":
            self.calls += 1
            loc += 0.1 * self.calls
        elif self.fault == "own noise":
            loc += tf.random.normal(tf.shape(loc))
        elif self.fault == "batch mean":
            loc += tf.cumsum(loc)
        elif self.fault == "nan gradient":
            loc = tf.where(tf.abs(loc) > 1, loc, loc * tf.exp(loc**2))
        elif self.fault == "python":
            loc = tf.ensure_shape(tf.numpy_function(np.sin, [loc], tf.float32), loc.shape)
        return _FAULTY.get(self.fault, distributions.SquashedNormal)(loc, scale, spec=self.spec)


class _NoJacobian(distributions.SquashedNormal):
    def _log_det(self, point):
        return tf.zeros_like(point[..., 0])


class _Outside(distributions.SquashedNormal):
    def draw(self, noise):
        draw = super().draw(noise)
        return draw._replace(value=1.5 * draw.value)


class _WideEntropy(distributions.SquashedNormal):
    def _entropy(self):
        return super()._entropy()[..., None]


_FAULTY = {"no jacobian": _NoJacobian, "outside": _Outside, "wide entropy": _WideEntropy}


class _IgnoresMask(heads.Categorical):
    """Only in batches, so that the policy's constructor does not notice."""

    def distribution(self, features, temperature, mask):
        return super().distribution(features, temperature, mask if features.shape[0] == 1 else None)


class ContractTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    def check(self, names, checks):
        policies = {name: _policy(name) for name in names}
        before = [policy.get_weights() for policy in policies.values()]
        testing.check_policy(policies, only=checks)
        np.testing.assert_equal([policy.get_weights() for policy in policies.values()], before)

    # The planner only brings together parts that the others have.
    @parameterized.parameters(name for name in _POLICIES if name != "planner" or suite.IS_LONG)
    def test_the_mathematics(self, name):
        # For the few steps of a policy without state, tracing would take longer than they do.
        with contextlib.nullcontext() if _policy(name).state_spec else live.eagerly():
            self.check([name], _MATHEMATICS)

    def test_the_runtimes_that_convert_each_operation(self):
        self.check(_POLICIES if suite.IS_LONG else _COVERING, _CONVERTED)

    def test_the_rest(self):
        self.check(_POLICIES if suite.IS_LONG else ["options"], _THE_REST)

    def test_the_covering_policies_have_every_operation(self):
        found = {name: _operations(_policy(name)) for name in _POLICIES}
        covered = set().union(*(found[name] for name in _COVERING))
        lacking = {name: each - covered for name, each in found.items() if each - covered}
        self.assertEmpty(lacking, "Use these in one of _COVERING.")

    def test_every_head_and_policy_is_listed(self):
        policies = map(_policy, _POLICIES)
        listed = {type(layer) for policy in policies for layer in policy._flatten_layers()}
        public = [getattr(heads, name) for name in heads.__all__]
        # Registration is what lets a class be saved, so it also finds those not yet exported.
        public += keras.saving.get_custom_objects().values()
        ours = {
            each
            for each in public
            if isinstance(each, type)
            and issubclass(each, (heads.Head, tfpolicies.Policy))
            and each.__module__.startswith(("tfpolicies.heads.", "tfpolicies.policies."))
            and not each.__module__.endswith("_test")
        }
        self.assertContainsSubset([tfpolicies.SmoothedPolicy, heads.Flow], ours)
        self.assertEmpty(ours - listed - {heads.Head}, "Add a policy with these to _POLICIES.")

    @parameterized.parameters(
        ("wide entropy", "shapes", r"the entropy has shape \(1,\)"),
        ("outside", "space", "action is outside"),
        ("batch mean", "seeds", "rows in another order"),
        ("own noise", "rescoring", "differs from the log_prob"),
        ("nan gradient", "saturation", "gradient .* is not finite"),
        ("no jacobian", "density", "integral"),
        ("unsaved", "saving", "At step 0"),
        ("own noise", "eager", "At step 0"),
        ("counter", "traced", "At step 0"),
        ("python", "xla", "PyFunc"),
        ("python", "compiled", "fell back"),
        ("python", "litert", "does not convert"),
        ("python", "onnx", "does not convert to ONNX.*PyFunc"),
        ("python", "export", "calls Python"),
    )
    def test_a_fault_is_named(self, fault, check, cause):
        message = f"(?s)_Faulty fails the '{check}' check: .*{cause}"
        with self.assertRaisesRegex(testing.ContractError, message):
            testing.check_head(_Faulty(fault), _ACTION, only=[check])

    def test_a_head_that_ignores_its_mask_fails(self):
        with self.assertRaisesRegex(testing.ContractError, "the mask forbids"):
            testing.check_head(_IgnoresMask(), spaces.Discrete(4), only=["space"])

    def test_an_unroll_that_ignores_restarts_fails(self):
        def without_restarts(step, features, state, steps, scan=rows.scan_sequences):
            steps = steps and steps._replace(first=tf.zeros_like(steps.first))
            return scan(step, features, state, steps)

        self.enter_context(mock.patch.object(rows, "scan_sequences", without_restarts))
        policy = _disturbed(ActorPolicy(_VECTOR, _ACTION, networks.Recurrent(4)))
        with self.assertRaisesRegex(testing.ContractError, "'state' check: unroll differs"):
            testing.check_policy(policy, only=["state"])

    def test_given_observations_are_used(self):
        policy = tfpolicies.UniformPolicy(_MASKED, spaces.Discrete(4))
        observations = {"x": np.zeros((1, 3)), "action_mask": [[0, 0, 0, 0]]}
        with self.assertRaisesRegex(testing.ContractError, "allows no action"):
            testing.check_policy(policy, observations=observations, only=["space"])

    def test_bad_arguments(self):
        policy = tfpolicies.ConstantPolicy(_VECTOR, _ACTION)
        with self.assertRaisesRegex(ValueError, "skip: expected a list of"):
            testing.check_policy(policy, skip=["speed"])
        with self.assertRaisesRegex(ValueError, "no check"):
            testing.check_policy(policy, only=[])
        with self.assertRaisesRegex(TypeError, "expected a tfpolicies.Policy"):
            testing.check_policy(heads.Gaussian())


if __name__ == "__main__":
    absltest.main()
