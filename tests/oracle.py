"""The reference: NumPy float64 on unpacked weights. It shares no code with twinmoe."""

import numpy as np


def _wide(array):
    return np.asarray(array).astype(np.float64)


def _sigmoid(z):
    return np.exp(-np.logaddexp(0.0, -z))


def _best_first(scores):
    """Indices along the last axis. Ties go to the lower index."""
    return np.argsort(-scores, axis=-1, kind="stable")


def expert(x, gate, up, down):
    """One SwiGLU expert: gate and up are [I, H], down is [H, I]."""
    x = _wide(x)
    gated = x @ _wide(gate).T
    return (gated * _sigmoid(gated) * (x @ _wide(up).T)) @ _wide(down).T


def moe(x, gate, up, down, ids, weights):
    """The weighted sum of each token's experts. An id outside [0, E) contributes nothing."""
    x, ids, weights = _wide(x), np.asarray(ids), _wide(weights)
    y = np.zeros_like(x)
    for e in np.unique(ids[(ids >= 0) & (ids < len(gate))]):
        chosen = ids == e
        tokens = chosen.any(axis=1)
        share = np.where(chosen, weights, 0.0).sum(axis=1, keepdims=True)
        y[tokens] += share[tokens] * expert(x[tokens], gate[e], up[e], down[e])
    return y


def scores(x, weight, scoring="softmax"):
    """Every expert's score for every token, [T, E]."""
    logits = _wide(x) @ _wide(weight).T
    if scoring == "sigmoid":
        return _sigmoid(logits)
    assert scoring == "softmax", scoring
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def route(
    x,
    weight,
    top_k,
    scoring="softmax",
    selection_bias=None,
    num_groups=1,
    top_groups=1,
    renormalize=True,
    scaling_factor=1.0,
):
    """Each token's experts, best first, and their weights. The options are those of `Router`."""
    plain = scores(x, weight, scoring)
    biased = plain if selection_bias is None else plain + _wide(selection_bias)
    tokens, experts = plain.shape
    grouped = biased.reshape(tokens, num_groups, experts // num_groups).copy()
    ratings = np.sort(grouped, axis=2)[:, :, -2:].sum(axis=2)
    grouped[np.arange(tokens)[:, None], _best_first(ratings)[:, top_groups:]] = -np.inf
    ids = _best_first(grouped.reshape(tokens, experts))[:, :top_k]
    weights = np.take_along_axis(plain, ids, axis=1)
    if renormalize:
        total = weights.sum(axis=1, keepdims=True)
        weights = weights / np.where(total > 0, total, 1.0)
    return ids.astype(np.int32), weights * scaling_factor


def relative_error(got, want, axis=None):
    """The L2 norm of the difference over that of `want`; with `axis=-1`, of each row.

    Where `want` is zero, the error is 0 if `got` is too and infinite if not.
    """
    got, want = _wide(got), _wide(want)
    assert got.shape == want.shape, (got.shape, want.shape)
    error, size = (np.sqrt(np.square(a).sum(axis=axis)) for a in (got - want, want))
    with np.errstate(divide="ignore"):
        return error / np.where(error == 0, 1.0, size)
