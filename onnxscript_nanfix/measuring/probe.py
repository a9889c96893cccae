"""A witness as a model, and the symptoms that its results show."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.comparing.comparer import wrong_for_a_kernel
from onnxscript_nanfix.guards._declaration import WITNESSES, Witness, X, Y
from onnxscript_nanfix.measuring import samples
from onnxscript_nanfix.runtimes import Feeds

_KINDS = ("finite", "nan", "inf", "both")
# Before most activations got a function body, which a runtime may expand in place of a kernel.
_WITHOUT_BODIES = 14


def first_opset(op_type: str, dtype: ir.DataType) -> int | None:
    """The first from 18 on in which the operator takes this dtype."""
    for opset in range(18, onnx.defs.onnx_opset_version() + 1):
        if onnx.defs.has(op_type, opset):
            schema = onnx.defs.get_schema(op_type, opset)
            formal = schema.inputs[op_type == "Where"].type_str
            allowed = {
                each.type_param_str: each.allowed_type_strs for each in schema.type_constraints
            }
            if f"tensor({dtype.name.lower()})" in allowed[formal]:
                return opset
    return None


class Probe:
    """One node for each size of the witness's input, side by side in one model."""

    def __init__(self, op_type: str, witness: Witness, dtype: ir.DataType, opset: int) -> None:
        self.op_type, self.witness, self.dtype, self.opset = op_type, witness, dtype, opset
        self._counts_digits = witness.x is not None and not callable(witness.x)
        given = samples.operands(witness)
        is_finite = all(np.isfinite(x).all() for each in given for x in each)
        self._inputs = {
            kind: [[self._operand(samples.with_only(kind, x)) for x in each] for each in given]
            for kind in (_KINDS[:1] if is_finite or dtype == ir.DataType.BOOL else _KINDS)
        }

    def _typed(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        return array > 0.5 if self.dtype == ir.DataType.BOOL else array.astype(self.dtype.numpy())

    def _operand(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype.numpy()) if self.dtype.is_integer() else self._typed(x)

    @functools.cached_property
    def _expected(self) -> dict[str, list[list[Any]]]:
        """By kind of input and by node, the outputs. Those that aren't compared are None."""

        def outputs(operands: list[np.ndarray]) -> list[Any]:
            is_whole = self.dtype.is_integer()
            found = self.witness.right(*(x if is_whole else x.astype(np.float64) for x in operands))
            found = found if isinstance(found, tuple) else [found]
            return [None if y is None else self._typed(np.asarray(y)) for y in found]

        with np.errstate(all="ignore"):
            return {kind: list(map(outputs, nodes)) for kind, nodes in self._inputs.items()}

    @property
    def kinds(self) -> list[str]:
        """The special values in each of `feeds`."""
        return list(self._inputs)

    @property
    def feeds(self) -> list[Feeds]:
        return [
            {
                f"{name}{n}": x
                for n, each in enumerate(nodes)
                for name, x in zip((X, Y), each, strict=False)
            }
            for nodes in self._inputs.values()
        ]

    def model(self, opset: int | None = None) -> onnx.ModelProto:
        opset = opset or self.opset
        attributes, given = dict(self.witness.attributes), list(self.witness.inputs)
        schema = onnx.defs.get_schema(self.op_type, opset)
        if "axes" in schema.attributes and len(given) > schema.max_input:
            attributes["axes"] = given.pop()
        weights = {
            position: onnx.numpy_helper.from_array(self._typed(np.array(each)), f"c{position}")
            for position, each in enumerate(given)
            if each is not None and not isinstance(each, str)
        }

        def described(name: str, x: np.ndarray) -> onnx.ValueInfoProto:
            kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            return onnx.helper.make_tensor_value_info(name, kind, x.shape)

        nodes, outputs = [], []
        for number, results in enumerate(self._expected["finite"]):
            inputs = [
                f"c{position}" if position in weights else f"{each}{number}" if each else ""
                for position, each in enumerate(given)
            ]
            names = [f"result{number}_{position}" for position in range(len(results))]
            outputs += [
                described(*each) for each in zip(names, results, strict=True) if each[1] is not None
            ]
            nodes.append(
                onnx.helper.make_node(self.op_type, inputs, names, f"node{number}", **attributes)
            )
        inputs_info = [described(*each) for each in self.feeds[0].items()]
        graph = onnx.helper.make_graph(
            nodes, "witness", inputs_info, outputs, list(weights.values())
        )
        imports = [onnx.helper.make_opsetid("", opset)]
        version = max(8, onnx.helper.find_min_ir_version_for(imports))
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=version)

    def symptoms(self, results: Sequence[Sequence[np.ndarray]]) -> set[str]:
        """Those that the outputs for `feeds` show."""
        wrong = {}
        for (kind, nodes), actual in zip(self._expected.items(), results, strict=True):
            expected = [y for each in nodes for y in each if y is not None]
            if len(actual) != len(expected):
                raise ValueError(f"it gave {len(actual)} outputs, not {len(expected)}")
            pairs = zip(actual, expected, strict=True)
            judged = (wrong_for_a_kernel(*pair, digits=self._counts_digits) for pair in pairs)
            wrong[kind] = np.concatenate([each.ravel() for each in judged])
        # What is wrong without a special value is not that value's doing.
        found = {kind for kind in wrong if (wrong[kind] & ~wrong["finite"]).any()}
        if (
            "both" in found
            and not (wrong["both"] & ~wrong["nan"] & ~wrong["inf"] & ~wrong["finite"]).any()
        ):
            found.remove("both")
        found = {"nan" if each == "both" else each for each in found}
        if wrong["finite"].any():
            found.add("digits" if self._counts_digits else "finite")
        return {self.witness.symptom} if found and self.witness.symptom else found


def probes(op_type: str, dtype: ir.DataType) -> list[Probe]:
    """None if the specification doesn't have the operator in this dtype."""
    if (opset := first_opset(op_type, dtype)) is None:
        return []
    found = [
        Probe(op_type, witness, dtype, opset)
        for witness in WITNESSES.get(op_type, ())
        if (dtype in witness.dtypes if witness.dtypes else dtype.is_floating_point())
    ]
    is_old = opset == 18 and onnx.defs.has(op_type, _WITHOUT_BODIES)
    schema: Any = onnx.defs.get_schema(op_type, opset)
    if is_old and dtype == ir.DataType.DOUBLE and schema.has_function:
        found += [Probe(op_type, each.witness, dtype, _WITHOUT_BODIES) for each in found[:1]]
    return found
