"""Exports POLICY, a policy file, a checkpoint or a run, for TF Serving, ONNX or LiteRT.

For TF Serving it becomes a new version in DIR; for the other formats, DIR is the name of a file.
Either appears only after it has been loaded and compared with the policy, so a server may be
watching DIR. An existing version is never overwritten.
"""

from __future__ import annotations

import pathlib
import zipfile

from absl import flags

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import command, policy_source, shell, user_code
from tfpolicies.cli.command import UserError

ARGUMENTS = ("POLICY", "DIR")
_FLAGS = {
    "saved_model": ("version", "keep", "mark_bad_rows"),
    "onnx": ("sample",),
    "litert": ("greedy_only", "batch_size", "quantize"),
}
_SUFFIXES = {".onnx": "onnx", ".tflite": "litert"}


def define_flags(options: flags.FlagValues) -> None:
    into = {"flag_values": options}
    user_code.define_flag(options)
    flags.DEFINE_enum(
        "format", "saved_model", list(_FLAGS), "One of saved_model, onnx, litert.", **into
    )
    version = "The version to publish. Default: one more than the highest in DIR."
    flags.DEFINE_integer("version", None, version, lower_bound=0, **into)
    keep = "Afterwards, delete all but this many of the highest versions. Default: keep all."
    flags.DEFINE_integer("keep", None, keep, lower_bound=1, **into)
    mark = "Add the output `valid`, which is false for a bad row, so that it cannot fail its batch."
    flags.DEFINE_bool("mark_bad_rows", False, mark, **into)
    sample = "For ONNX: draw actions from the input `noise`, and not the greedy ones."
    flags.DEFINE_bool("sample", False, sample, **into)
    greedy = "For LiteRT: only the greedy signature, which also runs in TensorFlow Lite Micro."
    flags.DEFINE_bool("greedy_only", False, greedy, **into)
    flags.DEFINE_integer("batch_size", 1, "For LiteRT: the rows in a call.", lower_bound=1, **into)
    quantize = (
        "For LiteRT: greedy and int8, calibrated on the observations in this .npy file, or in "
        "this .npz file with an array for each key, such as arm/angle."
    )
    flags.DEFINE_string("quantize", None, quantize, **into)


def run(options: flags.FlagValues, policy_file: str, out: str) -> None:
    _check_flags(options, pathlib.Path(out))
    source = policy_source.find(pathlib.Path(policy_file))  # Before the wait for TensorFlow.
    if options.format != "saved_model" and pathlib.Path(out).is_file() and source.samefile(out):
        raise UserError(f"{out} is the policy itself; expected another name for its export.")
    write = {"saved_model": _saved_model, "onnx": _onnx, "litert": _litert}[options.format]
    with command.user_input():
        policy = policy_source.load(source, options["import"].value or ())
        try:
            write(policy, out, options)
        except ImportError as error:  # It says what to install.
            raise UserError(str(error)) from error


def _check_flags(options: flags.FlagValues, out: pathlib.Path) -> None:
    for other, names in _FLAGS.items():
        for name in names:
            if other != options.format and options[name].present:
                raise UserError(f"--{name.replace('_', '-')} is only for --format {other}.")
    meant = _SUFFIXES.get(out.suffix.lower(), options.format)
    if meant != options.format:
        raise UserError(f"{out} is named like a file of --format {meant}. Pass that, or rename it.")


def _saved_model(policy: tfpolicies.Policy, out: str, options: flags.FlagValues) -> None:
    path = tfpolicies.export(
        policy, out, options.version, keep=options.keep, mark_bad_rows=options.mark_bad_rows
    )
    print(f"Exported to {path}\nServe it with:\n  {shell.serve_command(out)}")


def _onnx(policy: tfpolicies.Policy, out: str, options: flags.FlagValues) -> None:
    tfpolicies.export_onnx(policy, out, sample=options.sample)
    _report(out)


def _litert(policy: tfpolicies.Policy, out: str, options: flags.FlagValues) -> None:
    given = options.quantize
    drift = tfpolicies.export_litert(
        policy,
        out,
        batch_size=options.batch_size,
        signatures=["serving_default"] if options.greedy_only else None,
        quantize=None if given is None else _observations(files.expand(given), policy),
    )
    _report(out)
    for name, moved in (drift or {}).items():
        if "changed" in moved:
            print(f"As int8, {moved['changed']:.1%} of the choices in {name} changed.")
        else:
            mean, most = moved["mean"], moved["max"]
            print(f"As int8, {name} moved by {mean:.2g} on average, and by {most:.2g} at most.")


def _report(out: str) -> None:
    print(f"Exported to {out} ({files.expand(out).stat().st_size / 1000:,.0f} kB)")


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
