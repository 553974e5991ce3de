"""Measures log-prob error against saturation: tfpolicies, plain TFP and Stable-Baselines3.

Each library samples float32 actions from `tanh(N(loc, 1))` and scores them twice: fresh, by its
most accurate route, and stored, after a trip through NumPy. The reference is the 50-digit
log-density of the point that the library drew before the tanh.
"""

import argparse
import json
import pathlib
import subprocess
import sys
from typing import Any

import numpy as np

LOCS = np.array([0.1, 0.3, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 20, 30, 50, 100, 300, 1000], "f")
SAMPLES = 256
TABLE_LOCS = (1, 5, 12, 100, 1000)
STYLES: dict[str, dict[str, Any]] = {
    "tfpolicies": dict(color="tab:blue", marker="o"),
    "tfpolicies, no info": dict(color="tab:blue", marker="o", linestyle=":", fillstyle="none"),
    "TFP": dict(color="tab:orange", marker="s", fillstyle="none", markersize=7),
    "Stable-Baselines3": dict(color="tab:green", marker="^"),
}

# Arrays `[locs, samples]`: "point", and the log-probs by the name of their series.
Scores = dict[str, Any]


def _locs() -> np.ndarray:
    return np.repeat(LOCS[:, None, None], SAMPLES, axis=1)


# Each library is imported where it is used, because the peers have an interpreter of their own.
def score_ours() -> Scores:
    from tfpolicies import distributions

    noise = np.random.default_rng(0).standard_normal(_locs().shape, np.float32)
    draw = distributions.SquashedNormal(_locs(), 1.0).draw(noise)
    action, record = np.array(draw.value), np.array(draw.record)
    rebuilt = distributions.SquashedNormal(_locs(), 1.0)
    return {
        "point": (_locs().astype(np.float64) + noise)[..., 0],
        "fresh/tfpolicies": draw.log_prob,
        "stored/tfpolicies": rebuilt.with_record(record).log_prob(action),
        "stored/tfpolicies, no info": rebuilt.log_prob(action),
    }


def score_tfp() -> Scores:
    import tensorflow_probability as tfp

    normal = tfp.distributions.Normal(_locs()[..., 0], 1.0)
    squashed = tfp.distributions.TransformedDistribution(normal, tfp.bijectors.Tanh())
    action, log_prob = squashed.experimental_sample_and_log_prob(seed=(0, 0))
    return {
        "point": squashed.bijector.inverse(action),  # Exact, from the bijector's cache.
        "fresh/TFP": log_prob,
        "stored/TFP": squashed.log_prob(np.array(action)),
    }


def score_sb3() -> Scores:
    import torch  # type: ignore[import-not-found]
    from stable_baselines3.common import distributions  # type: ignore[import-not-found]

    torch.manual_seed(0)
    loc = torch.tensor(_locs().reshape(-1, 1))
    squashed = distributions.SquashedDiagGaussianDistribution(1)
    action, log_prob = squashed.log_prob_from_params(loc, torch.zeros_like(loc))
    scores = {
        "point": squashed.gaussian_actions,
        "fresh/Stable-Baselines3": log_prob,
        "stored/Stable-Baselines3": squashed.log_prob(torch.tensor(action.numpy())),
    }
    return {name: each.reshape(len(LOCS), SAMPLES).tolist() for name, each in scores.items()}


def errors(scores: Scores) -> dict[str, np.ndarray]:
    """Each series' absolute errors; infinite where the log-prob is not finite."""
    import mpmath

    def reference(point: float, loc: float) -> float:
        with mpmath.workdps(50):
            return float(mpmath.log(mpmath.npdf(point, loc) * mpmath.cosh(point) ** 2))

    points = np.asarray(scores["point"], np.float64)
    exact = np.vectorize(reference)(points, LOCS.astype(np.float64)[:, None])
    return {
        name: np.nan_to_num(np.abs(np.asarray(values) - exact), nan=np.inf, posinf=np.inf)
        for name, values in scores.items()
        if name != "point"
    }


def plot(means: dict[str, np.ndarray], out: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = dict(zip(("fresh", "stored"), figure.subplots(1, 2, sharey=True), strict=True))
    for name, mean in means.items():
        kind, library = name.split("/")
        panel, finite = panels[kind], np.isfinite(mean)
        style = {"markersize": 4, **STYLES[library]}
        panel.loglog(LOCS[finite], mean[finite], label=library, **style)
        if not finite.all():
            top = np.full((~finite).sum(), 1e7)
            panel.plot(
                LOCS[~finite], top, "x", color=style["color"], label=f"{library}, not finite"
            )
    for kind, panel in panels.items():
        panel.set(title=f"{kind.capitalize()} actions", xlabel="mean before tanh")
        panel.grid(alpha=0.3)
        panel.legend(loc="upper left", fontsize=9)
    panels["fresh"].set_ylabel("mean absolute error of the log-prob")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=100)


def print_table(means: dict[str, np.ndarray]) -> None:
    print("| action | library |", " | ".join(f"mean {loc}" for loc in TABLE_LOCS), "|")
    print("|---" * (2 + len(TABLE_LOCS)) + "|")
    for name in sorted(means, key=lambda name: name.split("/")[0]):
        row = means[name][np.isin(LOCS, TABLE_LOCS)]
        cells = [f"{error:.1e}" if np.isfinite(error) else "not finite" for error in row]
        print("|", " | ".join([*name.split("/"), *cells]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers-python",
        default=".venv-peers/bin/python",
        help="an interpreter that has Stable-Baselines3",
    )
    parser.add_argument("--out", type=pathlib.Path, default="docs/images/saturation.png")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        json.dump(score_sb3(), sys.stdout)
        return
    if not pathlib.Path(options.peers_python).is_file():
        parser.error(f"--peers-python: expected an interpreter, got {options.peers_python}")
    peer = subprocess.check_output([options.peers_python, __file__, "--as-peer"])
    means = {
        name: error.mean(axis=1)
        for scores in (score_ours(), score_tfp(), json.loads(peer))
        for name, error in errors(scores).items()
    }
    print_table(means)
    plot(means, options.out)


if __name__ == "__main__":
    main()
