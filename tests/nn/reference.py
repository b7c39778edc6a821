"""The decoder's pieces by their definitions, in float64."""

import numpy as np


def rms_norm(x, weight, eps):
    x = np.asarray(x, float)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def swiglu(x):
    a, b = np.split(np.asarray(x, float), 2, -1)
    return a * np.exp(-np.logaddexp(0, -a)) * b


def rope(x, offset, base, interleaved):
    tokens, _, size = x.shape[-3:]
    halves = (np.s_[..., 0::2], np.s_[..., 1::2])
    real, imaginary = halves if interleaved else (np.s_[..., : size // 2], np.s_[..., size // 2 :])
    out = np.array(x, float)
    angles = (offset + np.arange(tokens))[:, None, None] / base ** (np.arange(0, size, 2) / size)
    turned = (out[real] + 1j * out[imaginary]) * np.exp(1j * angles)
    out[real], out[imaginary] = turned.real, turned.imag
    return out


def attention(q, k, v, window=np.inf, scale=None):
    tokens, heads, size = q.shape[-3:]
    k, v = (np.repeat(np.asarray(a, float), heads // a.shape[-2], -2) for a in (k, v))
    scores = np.einsum("...thd,...shd->...hts", np.asarray(q, float), k) * (scale or size**-0.5)
    age = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    scores = np.where((age >= 0) & (age < window), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("...hts,...shd->...thd", weights / weights.sum(-1, keepdims=True), v)
