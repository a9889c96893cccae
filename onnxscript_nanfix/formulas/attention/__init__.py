"""Scaled dot-product attention as eager computes it: a row with no score above -inf is 0."""
