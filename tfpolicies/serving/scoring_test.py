"""What a client needs to log a served step, and to score it again."""

import pathlib
import shutil
import tempfile

import keras
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces
from numpy.testing import assert_allclose

import tfpolicies
from tfpolicies import networks, testing

_OBSERVED = spaces.Dict(
    x=spaces.Box(-1, 1, (2,)), action_mask=spaces.Dict(gears=spaces.MultiBinary(5))
)
_ACTION = spaces.Dict(force=spaces.Box(0, 3, (1,)), gears=spaces.MultiDiscrete([2, 3]))
_ROWS = {"x": np.float32([[0.5, -1], [0, 1]]), "action_mask": {"gears": [[1, 1, 0, 1, 1]] * 2}}


class ScoringTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        keras.utils.set_random_seed(0)
        cls.folder = pathlib.Path(cls.enter_context(tempfile.TemporaryDirectory()))
        cls.policy = tfpolicies.ActorPolicy(_OBSERVED, _ACTION, networks.Recurrent(4))
        cls.policy.head["force"].dense.bias.assign([14, 0])
        cls.policy.head["gears"].dense.bias.assign(np.log([1, 3, 9, 1, 4]))
        cls.policy.head["gears"].dense.kernel.assign(np.zeros((4, 5)))
        tfpolicies.export(cls.policy, cls.folder, version=4, mark_bad_rows=True)
        cls.server = cls.enter_context(testing.StandInServer(cls.folder, all_versions=True))

    def remote(self, protocol, **options):
        url = getattr(self.server, f"{protocol}_url")
        return self.enter_context(tfpolicies.RemotePolicy(url, "policy", **options))

    @parameterized.parameters("rest", "grpc")
    def test_a_saturated_step_rescores_exactly(self, protocol):
        remote = self.remote(protocol)
        state = remote.act(_ROWS, seed=0).state
        step = remote.act(_ROWS, state, seed=1)
        assert_allclose(
            remote.log_probs(_ROWS, step.action, state, info=step.info), step.log_prob, 1e-5
        )
        self.assertGreater(
            np.abs(remote.log_probs(_ROWS, step.action, state) - step.log_prob).min(), 1
        )

    @parameterized.parameters("rest", "grpc")
    def test_probabilities(self, protocol):
        found = self.remote(protocol).probabilities(_ROWS)
        self.assertIsNone(found["force"])
        assert_allclose(found["gears"], [[[0.25, 0.75, 0], [0, 0.2, 0.8]]] * 2, atol=1e-6)

    def test_a_step_names_its_version(self):
        remotes = [self.remote("rest"), self.remote("grpc"), self.remote("rest", version=4)]
        for wanted in ([4, 4, 4], [7, 7, 4]):
            found = [each.act_and_version(_ROWS, seed=3) for each in remotes]
            self.assertEqual([version for _, version in found], wanted)
            assert_allclose(found[0][0].log_prob, self.policy.act(_ROWS, seed=3).log_prob, 1e-5)
            if not (self.folder / "7").exists():
                shutil.copytree(self.folder / "4", self.folder / "7")


if __name__ == "__main__":
    absltest.main()
