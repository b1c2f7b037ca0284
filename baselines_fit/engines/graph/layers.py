"""Each layer as a graph, and a network as the graph of its outputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...networks.convolution import Convolution, Image
from ...networks.layers import (
    RMS_EPSILON,
    Branches,
    Dense,
    Nonlinearity,
    RMSNorm,
    Tower,
    UsersNetwork,
)
from ...networks.network import MIN_LOG_STD, Network


def network_graph(network: Network, x: Any, params: Sequence[Any], tensor: Any) -> Any:
    """Return the outputs, from variables for the rows and for each parameter array."""
    arrays = iter(params)
    mean = _tower(network.mean, x, arrays, tensor)
    if network.std_kind == "none":
        return mean
    if network.std_kind == "shared":
        mean, log_std = mean[:, : network.outputs], mean[:, network.outputs :]
    elif network.std_kind == "network":
        log_std = _tower(network.std, x, arrays, tensor)
    else:
        log_std = tensor.zeros_like(mean) + next(arrays)
    floor = np.asarray(MIN_LOG_STD, log_std.dtype)
    return tensor.concatenate([mean, tensor.switch(tensor.lt(log_std, floor), floor, log_std)], 1)


def _tower(tower: Tower, x: Any, arrays: Iterator[Any], tensor: Any) -> Any:
    for layer in tower:
        own = [next(arrays) for _ in layer.shapes]
        x = _activate(layer.activation, _GRAPHS[type(layer)](layer, x, own, tensor), tensor)
    return x


def _activate(kind: Nonlinearity, h: Any, tensor: Any) -> Any:
    if callable(kind):
        return kind(h)
    if kind == "relu":
        # Unlike max(h, 0), this keeps NaN and has derivative 0 at 0, as the fused engine does.
        return h * tensor.gt(h, 0)
    if kind == "sigmoid":
        return (tensor.tanh(h / 2) + 1) / 2
    return tensor.tanh(h) if kind == "tanh" else h


def _dense(layer: Dense, x: Any, params: list[Any], tensor: Any) -> Any:
    weights, bias = params
    return tensor.dot(x, weights) + bias


def _rms_norm(layer: RMSNorm, x: Any, params: list[Any], tensor: Any) -> Any:
    mean_square = (x * x).sum(axis=1, keepdims=True) / np.asarray(layer.outputs, x.dtype)
    return x / tensor.sqrt(mean_square + np.asarray(RMS_EPSILON, x.dtype))


def _image(layer: Image, x: Any, params: list[Any], tensor: Any) -> Any:
    return x.T[layer.grid.ravel()].T


def _convolution(layer: Convolution, x: Any, params: list[Any], tensor: Any) -> Any:
    """Neither library has a usable convolution, so it is a `take` of patches and a `dot`."""
    weights, bias = params
    _, size, stride, pad = layer.filters
    # With the images on the last axis, taking a patch's pixel copies one run of memory.
    h = x.T
    places = np.arange(np.prod(layer.source)).reshape(layer.source)
    if any(pad):
        # A row of zeros goes first, and the padding reads that.
        h = tensor.concatenate([tensor.zeros_like(h[:1]), h])
        places = np.pad(places + 1, [(0, 0), *((total // 2, total - total // 2) for total in pad)])
    windows = sliding_window_view(places, size, axis=(1, 2))  # type: ignore[call-overload]
    # The axes become the channel, the place in the filter, and then the position.
    patches = windows[:, :: stride[0], :: stride[1]].transpose(0, 3, 4, 1, 2)
    columns = h[patches.ravel()].reshape((layer.shapes[0][0], -1))
    maps = tensor.dot(weights.T, columns) + bias.dimshuffle(0, "x")
    return maps.reshape((layer.outputs, -1)).T


def _branches(layer: Branches, x: Any, params: list[Any], tensor: Any) -> Any:
    arrays = iter(params)
    pairs = zip(layer.towers, layer.spans, strict=True)
    return reduce(add, (_tower(tower, x[:, span], arrays, tensor) for tower, span in pairs))


def _users_network(layer: UsersNetwork, x: Any, params: list[Any], tensor: Any) -> Any:
    output = layer.network.build(x.reshape((x.shape[0], *layer.input_shape)), params)
    if getattr(output, "ndim", None) != 2:
        raise ValueError("mean_network.build must return a variable of shape (N, output_dim)")
    return output


_GRAPHS: dict[type, Callable[..., Any]] = {
    Dense: _dense,
    RMSNorm: _rms_norm,
    Image: _image,
    Convolution: _convolution,
    Branches: _branches,
    UsersNetwork: _users_network,
}
