"""A TensorDict as an observation, in a policy, its runtimes and a pool."""

import tempfile

import keras
import numpy as np
import tree
from absl.testing import absltest

import tfpolicies
from tfpolicies import TensorDict, networks, serving
from tfpolicies.specs import Spec

_LEAF = Spec((2,), low=-1, high=1)
_SPACE = {"arm/angle": _LEAF, "legs": {0: _LEAF, 1: (_LEAF, ())}}
_RANDOM = np.random.default_rng(0)
_PLAIN = tree.map_structure(lambda _: _RANDOM.random((3, 2), "f"), _SPACE)
_BATCHES = TensorDict(_PLAIN), TensorDict.from_nest(_PLAIN, (3,))


def setUpModule():
    keras.utils.set_random_seed(0)


class ObservationTest(absltest.TestCase):
    def test_runtimes_act_as_on_the_dict(self):
        policy = tfpolicies.ActorPolicy(_SPACE, _LEAF, networks.MLP((4,)))
        folder = self.enter_context(tempfile.TemporaryDirectory()) + "/export"
        tfpolicies.export(policy, folder)
        for actor in (policy, tfpolicies.CompiledPolicy(policy), serving.load_export(folder)):
            wanted = actor.act(_PLAIN, seed=1).action
            for batch in _BATCHES:
                np.testing.assert_array_equal(actor.act(batch, seed=1).action, wanted)
        with self.assertRaisesRegex(ValueError, "expected keys"):
            policy.act(_BATCHES[0] | {"arm": {"angle": _PLAIN["arm/angle"], "speed": 0}})

    def test_pool_takes_them_and_gives_dicts(self):
        for batch in _BATCHES:
            pool = tfpolicies.ReplayPool({"observation": _SPACE}, 8)
            pool.add_samples(TensorDict(observation=batch))
            stored = pool.last_n_batch(3)["observation"]
            self.assertIs(type(stored), dict)
            tree.map_structure(np.testing.assert_array_equal, stored, _PLAIN)


if __name__ == "__main__":
    absltest.main()
