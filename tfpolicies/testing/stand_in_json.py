"""Reads and writes the bodies of REST predict calls by TF Serving's rules."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfpolicies.runtimes.interface import GREEDY, Arrays, Signature
from tfpolicies.specs import Array
from tfpolicies.testing.stand_in_core import Code, Refusal

# What a JSON integer is read as. The narrow types then wrap around, unchecked.
_READ_AS = {
    **dict.fromkeys(("int8", "uint8", "int16", "int32"), "int32"),
    **{name: name for name in ("uint32", "int64", "uint64")},
}
_CARRIED = {"bool", "float32", "float64", *_READ_AS}


def parse(body: bytes, signatures: Mapping[str, Signature]) -> tuple[str, Arrays, bool]:
    """A request's signature, its inputs, and whether it was given in rows."""
    try:
        request = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise Refusal(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict):
        raise Refusal("JSON Value is not an object")
    name = request.get("signature_name", "")
    if not isinstance(name, str):
        raise Refusal("'signature_name' key must be a string value.")
    name = name or GREEDY
    if name not in signatures:
        raise Refusal(f'Serving signature name: "{name}" not found in signature def')
    rows = signatures[name].inputs
    in_rows = "instances" in request
    if in_rows and "inputs" in request:
        raise Refusal("Expecting only one of 'inputs' or 'instances' keys to exist")
    if in_rows:
        columns = _from_rows(request["instances"], list(rows))
    elif "inputs" in request:
        columns = _from_columns(request["inputs"], list(rows))
    else:
        raise Refusal("Missing 'inputs' or 'instances' key")
    return name, {key: _array(key, columns[key], row.dtype) for key, row in rows.items()}, in_rows


def reply(outputs: Arrays, in_rows: bool) -> dict[str, Any]:
    """The reply to a request, in which a lone output has no name."""
    columns = {name: _values(array) for name, array in outputs.items()}
    if len(columns) == 1:
        return {"predictions" if in_rows else "outputs": next(iter(columns.values()))}
    if in_rows:
        return {"predictions": [dict(zip(columns, row)) for row in zip(*columns.values())]}
    return {"outputs": columns}


def _from_rows(instances: object, names: list[str]) -> dict[str, Any]:
    if not isinstance(instances, list) or not instances:
        raise Refusal("Expecting 'instances' to be a list with at least one value")
    if not isinstance(instances[0], dict):
        if len(names) > 1:
            raise Refusal("instances is a plain list, but expecting list of objects")
        return {names[0]: instances}
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or set(instance) != set(names):
            raise Refusal(
                f"Failed to process element: {index} of 'instances' list. "
                f"JSON object keys must be equal to: {','.join(names)}"
            )
    return {name: [instance[name] for instance in instances] for name in names}


def _from_columns(inputs: object, names: list[str]) -> dict[str, Any]:
    if not isinstance(inputs, dict):
        if len(names) > 1:
            raise Refusal("inputs is a plain value/list, but expecting an object")
        return {names[0]: inputs}
    for name in names:  # Other keys are ignored.
        if name not in inputs:
            raise Refusal(f"Missing named input: {name} in 'inputs' object.")
    return inputs


def _array(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.name not in _CARRIED:
        raise Refusal(f"Conversion of JSON Value to type: {dtype}", Code.UNIMPLEMENTED)
    shape, cells = [], [value]
    while cells and isinstance(cells[0], list):
        shape.append(len(cells[0]))
        if any(not isinstance(cell, list) or len(cell) != shape[-1] for cell in cells):
            raise Refusal(f"{name}: Encountered list at unexpected size or level")
        cells = [item for cell in cells for item in cell]
    if dtype.kind in "iu":
        limits = np.iinfo(_READ_AS[dtype.name])
        low, high = limits.min, limits.max
        wrong = [cell for cell in cells if type(cell) is not int or not low <= cell <= high]
    else:
        allowed = (bool,) if dtype.kind == "b" else (int, float)
        wrong = [cell for cell in cells if type(cell) not in allowed]
    if wrong:
        raise Refusal(
            f"{name}: JSON Value: {json.dumps(wrong[0])} is not of expected type: {dtype}"
        )
    try:
        with np.errstate(over="ignore"):
            return np.array(cells, _READ_AS.get(dtype.name, dtype)).astype(dtype).reshape(shape)
    except (OverflowError, ValueError) as error:
        raise Refusal(f"{name}: {error}") from None


def _values(array: Array) -> Any:
    if array.dtype.name not in _CARRIED:
        raise Refusal(f"Failed to write JSON value for tensor type: {array.dtype}")
    # A float32 is written with the few digits that identify it, not as the nearest double.
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
