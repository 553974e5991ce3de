"""Policy files and pickles."""

import copy
import functools
import json
import pathlib
import pickle
import subprocess
import sys
import tempfile
import warnings
import zipfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from gymnasium import spaces

import tfpolicies
from tfpolicies import ActorPolicy, LatentPolicy, SmoothedPolicy, heads, networks, values
from tools import suite

_VECTOR = spaces.Box(-1, 1, (2,))
_ROWS = np.float32([[0.5, -1], [0.1, 0.3]])


class _Doubles(keras.layers.Layer):
    def call(self, inputs):
        return 2 * inputs


def _policy(torso=None, **options):
    return ActorPolicy(_VECTOR, _VECTOR, torso or networks.MLP((4,)), **options)


def _latent(first, second):
    observed = {"observation": _VECTOR, "latent": _VECTOR}
    return LatentPolicy(
        _policy(first), ActorPolicy(observed, _VECTOR, second, observation_keys=["latent"])
    )


def _functional():
    inputs, dense = keras.Input((2,)), keras.layers.Dense(2, kernel_regularizer="l2")
    hidden = keras.layers.BatchNormalization()(dense(keras.ops.tanh(dense(inputs))))
    return keras.Model(inputs, 2 * hidden[:, :1] + inputs)


def _compiled():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "gelu")])
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_variables)
    return model


def _frozen(layer):
    layer.trainable = False
    return layer


def _frozen_head():
    policy = _policy(head=heads.Flow())
    policy.head.trainable = False
    return policy


def _thawed_torso():
    policy = _frozen(_policy())
    policy.torso.trainable = True
    return policy


def _frozen_layer_and_weight():
    policy = _policy(networks.MLP((4, 4)))
    policy.torso.layers[0].trainable = False
    policy.head.dense.bias.trainable = False
    return policy


def _thawed_in_a_frozen_decoder():
    policy = _latent(networks.MLP((4,)), networks.MLP((4,)))
    policy.decoder.trainable = False
    policy.decoder.head.trainable = True
    return policy


def _shared_torso():
    torso = networks.MLP((4,))
    return _latent(torso, torso)


def _shared_inner_layer():
    dense = keras.layers.Dense(3)
    return _latent(keras.Sequential([dense]), keras.Sequential([dense, keras.layers.Dense(2)]))


def _shared_cell():
    cell = keras.layers.GRUCell(2)
    return _latent(networks.Recurrent(cell=cell), networks.Recurrent(cell=[cell, cell]))


@functools.cache
def _saved_bytes():
    with tempfile.TemporaryDirectory() as folder:
        tfpolicies.save(_policy(), f"{folder}/policy.keras")
        return pathlib.Path(folder, "policy.keras").read_bytes()


def _cases(short, *long):
    """Named parameters, of which the short suite runs only those in the list."""
    return parameterized.named_parameters(*short, *(long if suite.IS_LONG else ()))


def _named(module, name, config=None):
    return {"module": module, "class_name": name, "config": config or {}, "registered_name": None}


def _as_pairs(value):
    if isinstance(value, dict):
        return {"pairs": [[key, _as_pairs(part)] for key, part in value.items()]}
    return value


class SavingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.directory / "policy.keras"
        tf.config.run_functions_eagerly(True)  # Each policy acts once, so a trace would not pay.
        self.addCleanup(tf.config.run_functions_eagerly, False)

    def _assert_same(self, got, wanted, rows=_ROWS):
        self.assertEqual(len(got.weights), len(wanted.weights))
        self.assertEqual(len(got.trainable_variables), len(wanted.trainable_variables))
        self.assertEqual(*([w.trainable for w in each.weights] for each in (got, wanted)))
        steps = (each.act(rows, seed=0) for each in (got, wanted))
        tf.nest.map_structure(np.testing.assert_array_equal, *steps)

    def _rewrite(self, member, change):
        with zipfile.ZipFile(self.path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members[member] = change(members[member])
        with zipfile.ZipFile(self.path, "w") as archive:
            for name, content in members.items():
                if content is not None:
                    archive.writestr(name, content)

    def _save_with(self, change):
        """Saves a policy whose configuration `change` has edited."""

        def edit(text):
            config = json.loads(text)
            change(config["config"])
            return json.dumps(config)

        self.path.write_bytes(_saved_bytes())
        self._rewrite("config.json", edit)

    @_cases(
        [
            ("functional torso", lambda: _policy(_functional())),
            ("TensorFlow activation", lambda: _policy(networks.MLP((4,), tf.nn.relu))),
            ("frozen layer and weight", _frozen_layer_and_weight),
            ("shared inner layer", _shared_inner_layer),
        ],
        ("compiled torso", lambda: _policy(_compiled())),
        (
            "Keras objects",
            lambda: _policy(
                networks.MLP(
                    (4,), keras.activations.silu, kernel_initializer=keras.initializers.Orthogonal()
                )
            ),
        ),
        ("bfloat16", lambda: _policy(networks.MLP((4,), dtype="mixed_bfloat16"))),
        (
            "normaliser and preprocessor",
            lambda: _policy(normalize=True, preprocessors=keras.layers.Dense(3)),
        ),
        ("frozen torso", lambda: _policy(_frozen(networks.MLP((4,))))),
        ("frozen cells", lambda: _policy(_frozen(networks.Recurrent(4)))),
        ("frozen head", _frozen_head),
        ("frozen policy", lambda: SmoothedPolicy(_frozen(_policy()))),
        ("thawed torso", _thawed_torso),
        ("thawed in a frozen decoder", _thawed_in_a_frozen_decoder),
        ("frozen functional torso", lambda: _policy(_frozen(_functional()))),
        ("frozen shared cell", lambda: _frozen(_shared_cell())),
        ("shared torso", _shared_torso),
        ("shared cell", _shared_cell),
    )
    def test_round_trip(self, make):
        policy, random = make(), np.random.default_rng(0)
        for weight in policy.weights:
            weight.assign_add(random.uniform(0, 0.5, weight.shape))
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            tfpolicies.save(policy, self.path)
            self._assert_same(tfpolicies.load(self.path), policy)
        self._assert_same(copy.deepcopy(policy), policy)

    @_cases(
        [("functional torso", lambda: _policy(_functional()))],
        ("normaliser and flow", lambda: _policy(normalize=True, head=heads.Flow())),
        ("wrapped shared cell", lambda: SmoothedPolicy(_shared_cell())),
    )
    def test_a_tensorflow_checkpoint(self, make):
        policy, random = make(), np.random.default_rng(0)
        for weight in policy.weights:
            weight.assign_add(random.uniform(0, 0.5, weight.shape))
        path = tf.train.Checkpoint(policy=policy).save(str(self.directory / "checkpoint"))
        tfpolicies.save(make(), self.path)
        for restored in (make(), _frozen(make()), tfpolicies.load(self.path)):
            tf.train.Checkpoint(policy=restored).restore(path).assert_consumed()
            np.testing.assert_equal(restored.get_weights(), policy.get_weights())

    def test_a_tensorflow_checkpoint_of_a_critic_and_its_optimizer(self):
        def make():
            critic, adam = values.StateValue(_VECTOR, networks.MLP((4,))), keras.optimizers.Adam()
            adam.build(critic.trainable_variables)
            return tf.train.Checkpoint(critic=critic, adam=adam)

        def train(run):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((run.critic(_ROWS) - 1) ** 2)
            run.adam.apply(tape.gradient(loss, run.critic.trainable_variables))
            return run.critic.get_weights()

        first, resumed = make(), make()
        train(first)
        resumed.restore(first.save(str(self.directory / "checkpoint"))).assert_consumed()
        np.testing.assert_equal(train(resumed), train(first))

    def test_keys_that_keras_or_json_would_misread(self):
        observed = {"class_name": _VECTOR, "config": {7: _VECTOR}, "pairs": _VECTOR}
        policy = ActorPolicy(observed, {"class_name": _VECTOR}, networks.MLP((4,)))
        tfpolicies.save(policy, self.path)
        rows = {"class_name": _ROWS, "config": {7: -_ROWS}, "pairs": _ROWS}
        self._assert_same(tfpolicies.load(self.path), policy, rows)

    @suite.long
    def test_a_pickle_opens_in_a_new_process(self):
        policy = SmoothedPolicy(_policy())
        script = (
            "import pickle, sys; sys.path[:] = sys.argv[1:];"
            "policy = pickle.load(sys.stdin.buffer);"
            "print(policy.actions([0.5, -1], seed=0).numpy().tolist())"
        )
        done = subprocess.run(
            [sys.executable, "-c", script, *sys.path],
            input=pickle.dumps(policy),
            capture_output=True,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        np.testing.assert_allclose(json.loads(done.stdout), policy.actions(_ROWS[0], seed=0), 1e-5)

    def test_own_classes_must_be_handed_over(self):
        policy = _policy(_Doubles())
        tfpolicies.save(policy, self.path)
        with self.assertRaisesRegex(ValueError, "needs '_Doubles'.*custom_objects"):
            tfpolicies.load(self.path)
        self._assert_same(tfpolicies.load(self.path, {"_Doubles": _Doubles}), policy)

    def test_a_refused_save_leaves_the_old_file(self):
        tfpolicies.save(_policy(), self.path)
        before = self.path.read_bytes()
        with self.assertRaisesRegex(ValueError, r"holds Python code \(Lambda\)"):
            tfpolicies.save(_policy(keras.layers.Lambda(keras.ops.tanh)), self.path)
        with self.assertRaisesRegex(ValueError, "ends in .keras"):
            tfpolicies.save(_policy(), self.directory / "policy.h5")
        with self.assertRaisesRegex(TypeError, "expected a tfpolicies.Policy"):
            tfpolicies.save(networks.MLP(), self.path)
        self.assertEqual(
            (list(self.directory.iterdir()), self.path.read_bytes()), ([self.path], before)
        )

    def test_the_name_does_not_choose_the_reader(self):
        policy = _policy()
        tfpolicies.save(policy, self.path)
        self._assert_same(tfpolicies.load(self.path.rename(self.directory / "policy.h5")), policy)

    def test_missing_and_foreign_files(self):
        with self.assertRaisesRegex(FileNotFoundError, "no such policy file"):
            tfpolicies.load(self.path)
        for write in (lambda path: path.write_bytes(pickle.dumps(1)), _functional().save):
            write(self.path)
            with self.assertRaisesRegex(ValueError, "is not a policy file"):
                tfpolicies.load(self.path)

    def test_cut_short(self):
        whole = _saved_bytes()
        for size in (0, 1, 100, len(whole) // 2, len(whole) - 1):
            self.path.write_bytes(whole[:size])
            with self.assertRaisesRegex(ValueError, "policy.keras is cut short"):
                tfpolicies.load(self.path)

    def test_a_changed_byte_is_noticed_or_harmless(self):
        policy = _policy()
        tfpolicies.save(policy, self.path)
        whole = self.path.read_bytes()
        # The last few hundred bytes are the archive's directory, which has no checksum.
        places = (*range(0, len(whole), 997), *range(len(whole) - 270, len(whole), 4))
        for place in places if suite.IS_LONG else places[::9]:
            self.path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x4D]) + whole[place + 1 :])
            try:
                loaded = tfpolicies.load(self.path)
            except ValueError as error:
                self.assertRegex(str(error), "policy.keras is (cut short|damaged|not a policy)")
            else:
                np.testing.assert_equal(loaded.get_weights(), policy.get_weights())

    @parameterized.parameters(
        ("tfpolicies.json", '{"format_version": 3}', "newer format version 3"),
        ("tfpolicies.json", '{"format_version": "1"}', "damaged"),
        ("tfpolicies.json", "[]", "damaged"),
        ("config.json", b"\xff", "damaged"),
        ("config.json", "[]", "damaged|not a policy"),
        ("config.json", None, "damaged"),
        ("config.json", '{"a":' * 900 + "1" + "}" * 900, "damaged|not a policy"),
        ("model.weights.h5", "", "damaged"),
        ("model.weights.h5", None, "damaged"),
    )
    def test_a_bad_member(self, member, content, message):
        self.path.write_bytes(_saved_bytes())
        self._rewrite(member, lambda _: content)
        with self.assertRaisesRegex(ValueError, message):
            tfpolicies.load(self.path)

    def test_weights_that_do_not_fit(self):
        self._save_with(
            lambda config: config["torso"]["config"].update(hidden_sizes={"items": [4, 4]})
        )
        with self.assertRaisesRegex(ValueError, "damaged"):
            tfpolicies.load(self.path)

    @parameterized.parameters(
        [_named("keras.layers", "Lambda")],
        [_named("keras.layers", "FlaxLayer")],
        [_named("keras.layers", "TFSMLayer", {"filepath": "absent"})],
        [_named(None, "__lambda__", {"value": "absent"})],
        [_named("keras.callbacks", "CSVLogger")],
        [_named("keras.config", "function", "enable_unsafe_deserialization")],
        [_named("keras.layers", "function", "deserialize")],
        [_named("builtins", "function", "print")],
        [_named("builtins", "function", "deserialize")],
        [_named("planted", "Layer")],
        [_named("keras_hub", "Layer")],
        [{**_named("keras_hub", "__typespec__"), "spec_name": "Spec"}],
        [{**_named("keras_hub", "Layer"), "registered_name": "tfpolicies>Absent"}],
        [{"class_name": "Dense", "config": {}, "registered_name": "tfpolicies>MLP"}],
    )
    def test_a_file_that_names_code_is_refused(self, entry):
        for name in ("planted", "keras_hub"):
            (self.directory / f"{name}.py").write_text("raise SystemExit('It was imported.')")
        sys.path.insert(0, str(self.directory))
        self.addCleanup(sys.path.remove, str(self.directory))
        for value, message in (
            (entry, "holds Python code|needs"),
            (_as_pairs(entry), "got its config"),
        ):
            self._save_with(
                lambda config, value=value: config["torso"]["config"].update(activation=value)
            )
            with self.assertRaisesRegex(ValueError, message):
                tfpolicies.load(self.path)


if __name__ == "__main__":
    absltest.main()
