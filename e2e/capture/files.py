"""A model's export, compared with eager on whole inputs."""

import copy
import warnings

import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from onnxscript_nanfix.passes.size_checks import size_checks


class File:
    def __init__(self, model, *example, provider, axes=None, program=None, **options):
        self.model = model if isinstance(model, torch.nn.Module) else harness.Function(model)
        if axes is not None:
            options["dynamic_shapes"] = (axes,)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fixes = harness.fixes_for(provider)
            given = (self.model, example) if program is None else (program,)
            self.program = nanfix.export(*given, verbose=False, **fixes, **options)
        said = (str(each.message) for each in caught if each.category is UserWarning)
        self.warnings = [each for each in said if "axis name" not in each]
        self.run = harness.load(self.program.model_proto, provider)
        self.check(*example)

    @property
    def checks(self):
        return list(size_checks(self.program.model).values())

    def count(self, op_type):
        return [node.op_type for node in self.program.model.graph.all_nodes()].count(op_type)

    def check(self, *args):
        expected = contract.arrays(copy.deepcopy(self.model)(*copy.deepcopy(args)))
        actual = self.run(args)
        assert expected and len(actual) == len(expected)
        for ours, eagers in zip(actual, expected, strict=True):
            contract.assert_close(ours, eagers, 1e-5, 1e-5)

    def error(self, *args):
        with pytest.raises(Exception, match="This model was not exported for") as caught:
            self.run(args)
        return str(caught.value)


def inputs(shapes):
    return tuple(harness.noise(*shape, seed=seed) for seed, shape in enumerate(shapes))


def lengths(*sizes):
    return [[(2, size)] for size in sizes]


def rows(*pairs):
    return [[(n, 4), (m, 4)] for n, m in pairs]
