import contextlib
import io
import math
import re

import hypothesis
import keras
import numpy as np
from absl.testing import absltest
from gymnasium import spaces
from hypothesis import strategies as st

import tfpolicies
from tfpolicies import distributions, networks
from tfpolicies.policies.summary import one_line
from tools import suite

BOX = spaces.Box(-1, 1, (2,))
IMAGE = spaces.Box(0, 255, (4, 4, 1), np.uint8)


class Own(tfpolicies.Policy):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.logits = keras.layers.Dense(3)
        self.bias = self.add_weight(shape=(3,))
        self.set_specs(BOX, spaces.Discrete(3))

    def forward(self, rows):
        logits = self.logits(rows.observation) + self.bias
        return distributions.Categorical(logits, spec=self.action_spec), ()


class SummaryTest(absltest.TestCase):
    def rows(self, policy):
        """The cells of each row by its name, once the weights are seen to add up."""
        lines = []
        policy.summary(lines.append)
        name, header, _, *body, _, total = lines
        self.assertEqual(name, type(policy).__name__)
        end = header.index("Trainable") + len("Trainable")
        for cell, weights in (
            (slice(end - len("Trainable"), end), policy.trainable_weights),
            (slice(end, None), policy.non_trainable_weights),
        ):
            *parts, whole = (int(x[cell].replace(",", "").strip() or 0) for x in [*body, total])
            self.assertEqual(whole, sum(math.prod(each.shape) for each in weights))
            self.assertEqual(sum(parts), whole)
        return {name: rest for name, *rest in (re.split(r"\s{2,}", x.strip()) for x in body)}

    def test_every_kind_of_leaf(self):
        observed = spaces.Dict(
            image=IMAGE, x=BOX, side=spaces.Discrete(4), word=spaces.Discrete(9), noise=BOX,
            action_mask=spaces.Dict(target=spaces.MultiBinary(3)),
            limits=spaces.Dict(amount=spaces.Box(-1, 1, (2, 2))),
        )  # fmt: skip
        policy = tfpolicies.ActorPolicy(
            observed, spaces.Dict(target=spaces.Discrete(3), amount=BOX),
            networks.Recurrent(5, "lstm", before=networks.MLP((4,))),
            observation_keys=["image", "x", "side", "word"], normalize=True,
            preprocessors={"word": keras.layers.Embedding(9, 2, trainable=False)},
            depends_on={"amount": ["target"]}, bounds_key="limits",
        )  # fmt: skip
        rows = self.rows(policy)
        for name, cells in {
            "observation/image": ["(4, 4, 1)", "normalised, ConvNet"],
            "observation/x": ["(2,)", "normalised"],
            "observation/side": ["1 of 4", "one-hot"],
            "observation/word": ["1 of 9", "index, Embedding", "18"],
            "observation/noise": ["(2,)", "unused"],
            "observation/action_mask/target": ["(3,)", "mask"],
            "observation/limits/amount": ["(2, 2)", "bounds"],
            "torso": ["(5,)", "MLP(4) -> LSTM(5)"],
            "action/target": ["1 of 3", "Categorical, masked", "18"],
            "action/amount": ["(2,)", "Gaussian, given target, bounded"],
            "state/1": ["(5,)"],
        }.items():
            self.assertEqual(rows[name][: len(cells)], cells)
        self.assertNotIn("other weights", rows)

    def test_wrapped_latent_policy_with_a_frozen_encoder(self):
        encoder = tfpolicies.ActorPolicy(BOX, BOX, networks.MLP((2,)))
        encoder.trainable = False
        decoder = tfpolicies.ActorPolicy({"observation": BOX, "latent": BOX}, BOX, networks.MLP(()))
        policy = tfpolicies.SmoothedPolicy(tfpolicies.LatentPolicy(encoder, decoder))
        self.assertContainsSubset(["policy", "encoder", "decoder"], self.rows(policy))
        self.assertStartsWith(one_line(policy), "SmoothedPolicy(LatentPolicy(normalised -> MLP(2)")

    def test_a_user_s_own_policy(self):
        rows = self.rows(Own())
        self.assertEqual(rows["observation"], ["(2,)"])
        self.assertEqual(rows["logits"], ["Dense", "9"])
        self.assertEqual(rows["other weights"], ["3"])

    def test_prints_a_policy_without_weights(self):
        policy = tfpolicies.UniformPolicy(BOX, BOX)
        self.assertEqual(self.rows(policy)["observation"], ["(2,)", "unused"])
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            policy.summary()
        self.assertRegex(printed.getvalue(), r"^UniformPolicy\n(.*\n)*Total +0 +0\n$")

    def test_one_line(self):
        def line(observed):
            return one_line(
                tfpolicies.ActorPolicy(observed, spaces.Discrete(3), networks.MLP((4, 4)))
            )

        self.assertEqual(
            line({"image": IMAGE, "direction": spaces.Discrete(4)}),
            "direction: one-hot, image: ConvNet -> MLP(4, 4) -> Categorical",
        )
        self.assertEqual(line((BOX,) * 20), "20 x normalised -> MLP(4, 4) -> Categorical")

    @suite.long
    @hypothesis.settings(max_examples=8, deadline=None, derandomize=True, database=None)
    @hypothesis.given(
        st.lists(
            st.sampled_from([BOX, IMAGE, spaces.Discrete(2), spaces.Box(0, 1, (0,))]),
            min_size=1,
            max_size=4,
        ),
        st.booleans(),
        st.booleans(),
    )
    def test_each_leaf_is_listed_and_each_weight_counted_once(self, leaves, normalize, frozen):
        shared = keras.layers.Dense(2)
        policy = tfpolicies.ActorPolicy(
            tuple(leaves), (BOX, spaces.MultiDiscrete([2, 3])), networks.MLP((2,)),
            preprocessors={(i,): shared for i, each in enumerate(leaves) if each is BOX},
            normalize=normalize,
        )  # fmt: skip
        policy.torso.trainable = not frozen
        names = [f"observation/{index}" for index in range(len(leaves))]
        self.assertEqual(list(self.rows(policy)), [*names, "torso", "action/0", "action/1"])


if __name__ == "__main__":
    absltest.main()
