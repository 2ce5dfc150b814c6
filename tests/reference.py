"""Naive float64 NumPy versions of the operators, written from their definitions. Images are NCHW."""

import itertools
import math

import numpy as np


def wide(x):
    return np.asarray(x).astype(np.float64)


def _windows(x, window, stride, padding, dilation):
    """Yield each tap, and the slices of the padded image that it reads."""
    counts = [(x.shape[2 + a] + sum(padding[a]) - (window[a] - 1) * dilation[a] - 1) // stride[a] + 1 for a in range(2)]
    for tap in itertools.product(*map(range, window)):
        starts = [tap[a] * dilation[a] for a in range(2)]
        yield tap, tuple(slice(starts[a], starts[a] + (counts[a] - 1) * stride[a] + 1, stride[a]) for a in range(2))


def conv2d(x, w, cotangent=None, *, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1, flip=False):
    """Give the output or, with a cotangent, the gradients in x and w."""
    x, w = wide(x), wide(w)[..., ::-1, ::-1] if flip else wide(w)
    padded = np.pad(x, ((0, 0), (0, 0), *padding))
    y, dx, dw = [0] * len(w), np.zeros_like(padded), np.zeros_like(w)
    for k in range(len(w)):
        first = k // (len(w) // groups) * w.shape[1]
        for (i, j), (rows, cols) in _windows(x, w.shape[2:], stride, padding, dilation):
            place = np.s_[:, first : first + w.shape[1], rows, cols]
            y[k] = y[k] + np.einsum("nchw,c->nhw", padded[place], w[k, :, i, j])
            if cotangent is not None:
                dx[place] += np.einsum("nhw,c->nchw", wide(cotangent)[:, k], w[k, :, i, j])
                dw[k, :, i, j] = np.einsum("nchw,nhw->c", padded[place], wide(cotangent)[:, k])
    if cotangent is None:
        return np.stack(y, 1)
    (top, _), (left, _) = padding
    return dx[..., top : top + x.shape[2], left : left + x.shape[3]], dw[..., ::-1, ::-1] if flip else dw


def im2col(x, window, stride, padding, dilation):
    padded = np.pad(wide(x), ((0, 0), (0, 0), *padding))
    taps = np.stack([padded[:, :, rows, cols] for _, (rows, cols) in _windows(x, window, stride, padding, dilation)], 2)
    return taps.reshape(len(x), -1, taps.shape[3] * taps.shape[4])


def pool(x, window, stride, padding, ceil_mode, count_padding=True):
    """Give the maxima, their flat indices and the means."""
    x, counts = wide(x), []
    for size, k, s, (before, after) in zip(x.shape[2:], window, stride, padding, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((size + before + after - k) / s) + 1
        counts.append(count - ((count - 1) * s >= size + before))
    maxima, indices, means = np.zeros((3, *x.shape[:2], *counts))
    for n, c, p, q in np.ndindex(maxima.shape):
        top, left = p * stride[0] - padding[0][0], q * stride[1] - padding[1][0]
        bottom, right = (
            min(top + window[0], x.shape[2] + padding[0][1]),
            min(left + window[1], x.shape[3] + padding[1][1]),
        )
        pixels = list(
            itertools.product(range(max(top, 0), min(bottom, x.shape[2])), range(max(left, 0), min(right, x.shape[3])))
        )
        values = np.array([x[n, c, h, w] for h, w in pixels])
        h, w = pixels[values.argmax()]
        maxima[n, c, p, q], indices[n, c, p, q] = x[n, c, h, w], (c * x.shape[2] + h) * x.shape[3] + w
        means[n, c, p, q] = values.sum() / ((bottom - top) * (right - left) if count_padding else len(values))
    return maxima, indices.astype(int), means


def lrn(x, size, alpha, beta, k, within_channel):
    """Give the output and the denominator."""
    x, d = wide(x), np.zeros(np.shape(x))

    def around(i):
        return slice(max(i - (size - 1) // 2, 0), i + size // 2 + 1)

    for n, c, h, w in np.ndindex(x.shape):
        near = x[n, c, around(h), around(w)] if within_channel else x[n, around(c), h, w]
        d[n, c, h, w] = k + alpha / size ** (1 + within_channel) * (near**2).sum()
    return x * d**-beta, d


def batch_norm_stats(x, eps=1e-5, channel_axis=1):
    channels = np.moveaxis(wide(x), channel_axis, 0).reshape(np.shape(x)[channel_axis], -1)
    return channels.mean(1), 1 / np.sqrt(channels.var(1) + eps)


def softmax(x, axis=-1):
    powers = np.exp(wide(x) - wide(x).max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
