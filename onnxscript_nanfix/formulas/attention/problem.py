"""One attention, and what is known of its operands."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import size_of
from onnxscript_nanfix.formulas.tracing import BOOL, DOUBLE, FLOAT, HALVES, Tensor
from onnxscript_nanfix.graphs.intervals import ANYTHING, Range
from onnxscript_nanfix.graphs.typing import are_equal

FIRST_OPSET = 23
# Two such scores are still less than the largest float16 apart.
_LARGEST_HALF_SCORE = 30000
# The domain and the operator of a node that stands for a problem until its form is chosen.
PLACEHOLDER = "pkg.onnxscript_nanfix", "Attention"


@dataclasses.dataclass(frozen=True)
class Options:
    """Named as the attributes of an Attention node, where that has them."""

    scale: float
    is_causal: int = 0
    # If the operands have three axes, with the heads along the last.
    q_num_heads: int = 0
    kv_num_heads: int = 0
    # Whether keys and values may have fewer heads than the queries.
    is_grouped: int = 0
    # Whether a causal row never reads a later key. Otherwise it adds -inf, and a NaN there shows.
    skips_later_keys: int = 0
    # What a row gives if its mask hides every key: "zero", "nan", or the values' "mean".
    dead_rows: str = "zero"


@dataclasses.dataclass(frozen=True)
class Bounds:
    q: Range = ANYTHING
    k: Range = ANYTHING
    v: Range = ANYTHING
    mask: Range = ANYTHING
    # The largest magnitude of a finite query's score with a finite key.
    scores: float = math.inf
    # Whether a token with a NaN in its query or its key has nothing but NaN in its value.
    values_show_nan: bool = False
    # False on the user's word that nothing overflows.
    overflows: bool = True

    def has_room(self, dtype: ir.DataType) -> bool:
        """Whether a bias of half the lowest value leaves a key no weight, and overflows with none.

        In a dtype with float32's range, no finite bias makes such a score overflow.
        """
        margin = 1.0 if dtype == ir.DataType.FLOAT16 else float(FLOAT.eps)
        return self.scores < float(dtype.max) * margin / 8

    def has_finite_scores(self, dtype: ir.DataType) -> bool:
        """NaN aside."""
        fits = self.has_room(dtype) or self.scores < _LARGEST_HALF_SCORE or not self.overflows
        return fits and not (self.q.inf or self.k.inf)

    @property
    def may_hide_nan(self) -> bool:
        """Whether the result can lose a NaN if the scores do."""
        return (self.q.nan or self.k.nan) and not self.values_show_nan


@dataclasses.dataclass(frozen=True)
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    options: Options
    bounds: Bounds = Bounds()

    @property
    def wide_dtype(self) -> ir.DataType:
        """That in which eager holds the scores."""
        return FLOAT if self.q.dtype in HALVES else self.q.dtype

    def mask_spans(self, axis: int) -> bool:
        """Whether the mask is known to be as long as the keys, for -1, or the queries, for -2."""
        shape, x = None if self.mask is None else self.mask.shape, self.k if axis == -1 else self.q
        return shape is not None and len(shape) > 1 and are_equal(shape[axis], x.shape[-2])

    def count_keys(self) -> Tensor:
        """By the mask if it can be, which all layers share."""
        is_shared = self.mask is not None and self.mask_spans(-1)
        return size_of(self.mask, -1) if is_shared else size_of(self.k, -2)  # type: ignore[arg-type]

    def _shapes(self, axis: int) -> list[Any]:
        return [x.shape[axis] for x in (self.q, self.k, self.v)]

    def _fits_a_node(self) -> bool:
        """It doesn't broadcast, takes no empty operand, and its scale is a positive float32."""
        q, mask, operands = self.q, self.mask, (self.q, self.k, self.v)
        if any(x.shape is None or len(x.shape) != 4 or 0 in x.shape for x in operands):
            return False
        if q.dtype == DOUBLE or self.options.scale <= 0:
            return False
        if mask is not None and (mask.dtype not in (BOOL, q.dtype) or self.options.is_causal):
            return False
        batches, heads = self._shapes(0), self._shapes(1)
        if 1 in batches and any(size != 1 for size in batches):
            return False
        if self.options.is_grouped:
            return all(isinstance(size, int) for size in heads) and heads[1] == heads[2]
        return 1 not in heads or all(size == 1 for size in heads)

    def _splits_floats(self) -> bool:
        """Whether CUDA's fused float32 kernel may take it, which makes NaN of an infinity."""
        heads, widths = self._shapes(1), self._shapes(3)
        is_odd = any(isinstance(width, int) and width % 8 for width in widths)
        is_shared = self.options.is_grouped and not are_equal(heads[0], heads[1])
        return self.q.dtype == FLOAT and not is_odd and not is_shared

    def takes_a_node(self, opset: int, *, is_for_cuda: bool) -> bool:
        """Whether an Attention node, with a guard in linear time, gives eager's answer.

        CUDA's kernels hold the scores in float32, and never read a key that is causally hidden.
        The CPU's holds them in the operands' dtype, and adds its lowest value to hide them.
        """
        if opset < FIRST_OPSET or not self._fits_a_node():
            return False
        bounds, options = self.bounds, self.options
        if self._splits_floats() and (bounds.k.inf or bounds.v.inf):
            return False
        is_tame = bounds.has_finite_scores(self.wide_dtype if is_for_cuda else self.q.dtype)
        if options.is_causal and not (is_for_cuda and options.skips_later_keys):
            later_values_matter = bounds.v.inf and not options.skips_later_keys
            return is_tame and not bounds.may_hide_nan and not later_values_matter
        return is_for_cuda or is_tame or self.q.dtype != ir.DataType.FLOAT16
