"""Exports POLICY, a policy file, a checkpoint or a run, for TF Serving, ONNX or LiteRT.

For TF Serving it becomes a new version in DIR; for the other formats, DIR is the name of a file.
Either appears only after it has been loaded and compared with the policy, so a server may be
watching DIR. An existing version is never overwritten.
"""

from __future__ import annotations

import argparse
import contextlib
import pathlib
import zipfile

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import command, literals, policy_source, shell, user_code
from tfpolicies.cli.command import SWITCH, UserError
from tfpolicies.runs.directory import Run

_FLAGS = {
    "saved_model": ("version", "keep", "mark_bad_rows", "tf_agents_signatures"),
    "onnx": ("sample",),
    "litert": ("greedy_only", "batch_size", "quantize"),
}
_SUFFIXES = {".onnx": "onnx", ".tflite": "litert"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("policy", metavar="POLICY", type=files.expand)
    add("out", metavar="DIR", type=files.expand)
    user_code.add_argument(parser)
    formats = command.flag_type(literals.choice, tuple(_FLAGS))
    add("--format", type=formats, default="saved_model", help="saved_model, onnx or litert.")
    version = "The version to publish. Default: one more than the highest in DIR."
    add("--version", type=command.whole(0), help=version)
    keep = "Afterwards, delete all but this many of the highest versions. Default: keep all."
    add("--keep", type=command.whole(1), help=keep)
    mark = "Add the output `valid`, which is false for a bad row, so that it cannot fail its batch."
    add("--mark-bad-rows", action=SWITCH, help=mark)
    old = "Add action and get_initial_state, for the clients of a TF-Agents PolicySaver."
    add("--tf-agents-signatures", action=SWITCH, help=old)
    sample = "For ONNX: draw actions from the input `noise`, and not the greedy ones."
    add("--sample", action=SWITCH, help=sample)
    greedy = "For LiteRT: only the greedy signature, which also runs in TensorFlow Lite Micro."
    add("--greedy-only", action=SWITCH, help=greedy)
    add("--batch-size", type=command.whole(1), help="For LiteRT: the rows in a call. Default: 1.")
    quantize = (
        "For LiteRT: greedy and int8, calibrated on the observations in this .npy file, or in "
        "this .npz file with an array for each key, such as arm/angle."
    )
    add("--quantize", metavar="FILE", type=files.expand, help=quantize)


def run(options: argparse.Namespace) -> None:
    out = options.out
    _check_flags(options, out)
    with command.user_input():
        source = policy_source.find(options.policy)  # Before the wait for TensorFlow.
    if options.format != "saved_model" and out.is_file() and source.samefile(out):
        raise UserError(f"{out} is the policy itself; expected another name for its export.")
    write = {"saved_model": _saved_model, "onnx": _onnx, "litert": _litert}[options.format]
    with command.user_input():
        policy = policy_source.load(source, options.imports or ())
        try:
            write(policy, out, options)
        except ImportError as error:  # It says what to install.
            raise UserError(str(error)) from error


def require_unused(folder: pathlib.Path) -> None:
    """For the commands that import, before they start TensorFlow."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is in use; expected a new or empty directory.")


def write_imported(
    policy: tfpolicies.Policy, folder: pathlib.Path, tf_agents_signatures: bool = False
) -> None:
    """Saves and exports an imported policy, laid out as a run's."""
    saved, export = Run(folder).policy, Run(folder).export
    with command.user_input():
        try:
            tfpolicies.save(policy, saved)
            tfpolicies.export(policy, export, tf_agents_signatures=tf_agents_signatures)
        except BaseException:  # Leaves the folder empty, so that the command can be run again.
            saved.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                export.rmdir()
            raise
    policy.summary()
    print(f"\nWrote {saved} and {export}\nServe it with:\n  {shell.serve_command(export)}")


def _check_flags(options: argparse.Namespace, out: pathlib.Path) -> None:
    for other, names in _FLAGS.items():
        for name in names:
            if other != options.format and getattr(options, name) is not None:
                raise UserError(f"--{name.replace('_', '-')} is only for --format {other}.")
    meant = _SUFFIXES.get(out.suffix.lower(), options.format)
    if meant != options.format:
        raise UserError(f"{out} is named like a file of --format {meant}. Pass that, or rename it.")


def _saved_model(policy: tfpolicies.Policy, out: pathlib.Path, options: argparse.Namespace) -> None:
    flags = {x: bool(getattr(options, x)) for x in ("mark_bad_rows", "tf_agents_signatures")}
    path = tfpolicies.export(policy, out, options.version, keep=options.keep, **flags)
    print(f"Exported to {path}\nServe it with:\n  {shell.serve_command(out)}")


def _onnx(policy: tfpolicies.Policy, out: pathlib.Path, options: argparse.Namespace) -> None:
    tfpolicies.export_onnx(policy, out, sample=bool(options.sample))
    _report(out)


def _litert(policy: tfpolicies.Policy, out: pathlib.Path, options: argparse.Namespace) -> None:
    given = options.quantize
    drift = tfpolicies.export_litert(
        policy,
        out,
        batch_size=options.batch_size or 1,
        signatures=["serving_default"] if options.greedy_only else None,
        quantize=None if given is None else _observations(given, policy),
    )
    _report(out)
    for name, moved in (drift or {}).items():
        if "changed" in moved:
            print(f"As int8, {moved['changed']:.1%} of the choices in {name} changed.")
        else:
            mean, most = moved["mean"], moved["max"]
            print(f"As int8, {name} moved by {mean:.2g} on average, and by {most:.2g} at most.")


def _report(out: pathlib.Path) -> None:
    print(f"Exported to {out} ({out.stat().st_size / 1000:,.0f} kB)")


def _observations(path: pathlib.Path, policy: tfpolicies.Policy) -> object:
    import numpy as np

    from tfpolicies._core.layout import Layout, path_name

    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise UserError(f"{path} is not a whole .npy or .npz file of numbers.") from None
    layout = Layout(policy.observation_spec, "observation")
    keys = [path_name(each) for each in layout.paths]
    if len(keys) == len(arrays) == 1:
        return layout.unflatten(arrays.values())
    if not set(keys) <= set(arrays):
        wanted = "one array" if len(keys) == 1 else f"the arrays {keys}"
        raise UserError(f"{path}: expected {wanted}, got {[key or 'one' for key in arrays]}.")
    return layout.unflatten(map(arrays.get, keys))
