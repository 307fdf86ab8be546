"""Slow, obvious transcriptions in numpy's float64. They share no code with the product."""

import numpy as np
import torch

DEFAULTS = {"p1": 0.98, "p2": 0.2, "c1": 1, "c2": 1, "beta": 0.9, "beta2": 0.999, "eps": 1e-8, "lead": 0}
DEFAULTS |= {"weight_decay": 5e-4, "coupled_decay": False}
OWN = {"peftom": {"p2": 0.8, "c2": 0}, "fxts": {"p1": 20, "p2": 1.98}, "lion": {"beta": 0.95, "beta2": 0.98}}
OWN |= {"rowadam": {"beta2": 0.99}}


class Reference:
    def __init__(self, name, w, sizes=None, **settings):
        """`sizes` are those of the tensors that lie end to end in `w`."""
        self.sizes = sizes or [np.size(w)]
        self.name, self.w, self.t = name, np.array(w, np.float64), 0
        self.m, self.v = np.zeros_like(self.w), np.zeros_like(self.w)
        self.__dict__.update(DEFAULTS | OWN.get(name, {}) | settings)

    def force(self, x):
        return np.sign(x) * (self.c1 * np.abs(x) ** self.p2 + self.c2 * np.abs(x) ** (2 - self.p1))

    def direction(self, g):
        name, beta, before = self.name, self.beta, self.m
        if name == "lion":
            self.m = self.beta2 * before + (1 - self.beta2) * g
            return np.sign(beta * before + (1 - beta) * g)
        self.m = beta * before + (g if name in ("peftom", "sgdm") else (1 - beta) * g)
        x = g if name in ("eft", "signsgd", "sgd") else self.m + self.lead * beta * (self.m - before)
        if name in ("eft", "eftom", "peftom"):
            return self.force(x)
        if name in ("signsgd", "signum"):
            return np.sign(x)
        if name == "fxts":
            norm, (p1, p2) = np.linalg.norm(x), (self.p1, self.p2)
            return norm and self.c1 * x / norm ** ((p1 - 2) / (p1 - 1)) + self.c2 * x / norm ** ((p2 - 2) / (p2 - 1))
        if name in ("sgd", "sgdm"):
            return x
        if name == "adamw":
            self.v = self.beta2 * self.v + (1 - self.beta2) * g**2
        elif name == "rowadam":
            squares = np.concatenate([np.full(len(x), np.mean(x**2)) for x in blocks_of(g.ravel(), self.sizes)])
            self.v = self.beta2 * self.v + (1 - self.beta2) * squares.reshape(g.shape)
        else:
            self.v = self.beta2 * self.v + (1 - self.beta2) * (g - self.m) ** 2 + self.eps
        return x / (1 - beta**self.t) / (np.sqrt(self.v / (1 - self.beta2**self.t)) + self.eps)

    def step(self, g, lr):
        self.t, g = self.t + 1, np.array(g, np.float64)
        if self.coupled_decay:
            self.w = self.w - lr * self.direction(g + self.weight_decay * self.w)
        else:
            self.w = self.w * (1 - lr * self.weight_decay) - lr * self.direction(g)
        return self.w


def blocks_of(x, sizes):
    return [t[i : i + 128] for t in np.split(x, np.cumsum(sizes)[:-1]) for i in range(0, len(t), 128)]


def quantize(x, sizes):
    """Q of the tensors that lie end to end in `x`."""
    blocks = blocks_of(x, sizes)
    scales = torch.tensor([np.abs(block).mean() for block in blocks]).bfloat16().tolist()
    return np.concatenate([np.where(block > 0, scale, -scale) for block, scale in zip(blocks, scales, strict=True)])


def newton_schulz(m):
    """On the singular values themselves."""
    u, sigma, vt = np.linalg.svd(m, full_matrices=False)
    sigma = sigma / (np.linalg.norm(sigma) or 1)
    for _ in range(5):
        sigma = 3.4445 * sigma - 4.7750 * sigma**3 + 2.0315 * sigma**5
    return u * sigma @ vt


class MuonReference:
    def __init__(self, w, lead=1, weight_decay=5e-4):
        self.w, self.m, self.lead, self.weight_decay = np.array(w, np.float64), 0, lead, weight_decay

    def step(self, g, lr):
        before, self.m = self.m, 0.9 * self.m + 0.1 * np.array(g, np.float64)
        ahead = (self.m + self.lead * 0.9 * (self.m - before)).reshape(len(self.w), -1)
        u = 0.2 * np.sqrt(max(ahead.shape)) * newton_schulz(ahead).reshape(self.w.shape)
        self.w = self.w * (1 - lr * self.weight_decay) - lr * u
        return self.w
