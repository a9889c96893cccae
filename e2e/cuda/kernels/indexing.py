"""Gathers and scatters. None of them raises for an index that is out of range."""

import numpy as np

from e2e.cuda.kernels.call import is_float, kernel, wide

_COMBINED = {"add": np.add, "mul": np.multiply, "max": np.fmax, "min": np.fmin}


class Hang(BaseException):
    """The GPU would never return. Like a hang, it gets past an `except Exception`."""


def _in_range(indices, lengths):
    return (indices >= -np.asarray(lengths)) & (indices < lengths)


@kernel("Gather GatherElements GatherND")
def _gather(call):
    """It gives 0."""
    x, indices, axis = call.x, call.input(1), call.attribute("axis", 0)
    if call.node.op_type == "GatherND":
        first = call.attribute("batch_dims", 0)
        lengths = x.shape[first : first + indices.shape[-1]]
    else:
        lengths = x.shape[axis]
    is_sound = _in_range(indices, lengths)
    if is_sound.all() or not x.size:
        return call.on_the_cpu()
    (y,) = call.on_the_cpu(x, np.where(is_sound, indices, 0))
    if call.node.op_type == "GatherND":
        is_sound = is_sound.all(-1)
    later = x.ndim - 1 - axis % x.ndim if call.node.op_type == "Gather" else y.ndim - is_sound.ndim
    return [np.where(is_sound.reshape(is_sound.shape + (1,) * later), y, np.zeros_like(y))]


def _places(call):
    """The flat position that each update goes to, or -1."""
    x, indices = call.x, call.input(1)
    numbers = np.arange(x.size).reshape(x.shape)
    if call.node.op_type == "ScatterND":
        # It clamps an index.
        lengths = np.array(x.shape[: indices.shape[-1]])
        return numbers[tuple(np.moveaxis(indices.clip(-lengths, lengths - 1), -1, 0))]
    axis, coordinates = call.attribute("axis", 0), list(np.indices(indices.shape, sparse=True))
    is_sound = _in_range(indices, x.shape[axis])
    coordinates[axis] = np.where(is_sound, indices, 0)
    return np.where(is_sound, numbers[tuple(coordinates)], -1)


def _meets_a_nan(y, places, updates, reduction):
    """Whether some order of the updates has one find a NaN in its place."""
    if np.isnan(y[places]).any():
        return True
    if reduction != "mul":
        return False
    is_repeated = np.bincount(places, minlength=y.size) > 1
    products = [y.copy(), y.copy()]
    np.multiply.at(products[0], places, updates)
    np.multiply.at(products[1], places[::-1], updates[::-1])
    return (np.isnan(products) & is_repeated).any()


@kernel("ScatterElements ScatterND")
def _scatter(call):
    """Its loop for mul, max and min ends once a place equals what was read from it."""
    x, updates, reduction = call.x, call.input(2), call.attribute("reduction", "none")
    if not (x.size and updates.size):
        return [x]
    has_kernel = x.dtype in (np.float32, np.float16) or call.node.op_type == "ScatterElements"
    if reduction != "none" and not has_kernel:
        raise RuntimeError(f"element_type {x.dtype} not implemented for ScatterND operator.")
    places = _places(call)
    if places.shape != updates.shape:
        raise RuntimeError(f"Updates of the shape {updates.shape}, not {places.shape}.")
    y, updates, places = x.flatten(), updates[places >= 0], places[places >= 0]
    if reduction == "none":
        # Any update may win. Here it is the first, where on the CPU it is the last.
        y[places[::-1]] = updates[::-1]
    elif reduction != "add" and is_float(x) and _meets_a_nan(wide(y), places, updates, reduction):
        raise Hang(f"The GPU would never return from the {reduction} of {call.node.name!r}.")
    else:
        _COMBINED[reduction].at(y, places, updates)
    return [y.reshape(x.shape)]
