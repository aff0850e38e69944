"""BatchNorm in NumPy, as courses have it written. Each is right."""

import numpy as np


def batchnorm_forward(x, gamma, beta, bn_param):
    eps, momentum = bn_param.get("eps", 1e-5), bn_param.get("momentum", 0.9)
    _, width = x.shape
    mean = bn_param.get("running_mean", np.zeros(width, x.dtype))
    var = bn_param.get("running_var", np.zeros(width, x.dtype))
    bn_param["running_mean"], bn_param["running_var"] = mean, var
    if bn_param["mode"] == "test":
        return gamma * (x - mean) / np.sqrt(var + eps) + beta, None
    bn_param["running_mean"] = momentum * mean + (1 - momentum) * x.mean(0)
    bn_param["running_var"] = momentum * var + (1 - momentum) * x.var(0)
    std = np.sqrt(x.var(0) + eps)
    h = (x - x.mean(0)) / std
    return gamma * h + beta, (h, gamma, std)


def batchnorm_backward(dout, cache):
    h, gamma, std = cache
    dh = dout * gamma
    dx = (dh - dh.mean(0) - h * (dh * h).mean(0)) / std
    return dx, (dout * h).sum(0), dout.sum(0)


class KeepsItsGradients:
    """It adds to them, makes its statistics lazily, and keeps no cache in eval."""

    def __init__(self, size, momentum=0.9):
        self.params = {"gamma": np.ones(size), "beta": np.zeros(size)}
        self.grads = {name: np.zeros(size) for name in self.params}
        self.momentum, self.mean, self.var = momentum, None, None

    def start(self, x):
        self.mean, self.var = np.zeros(x.shape[1]), np.ones(x.shape[1])

    def forward(self, x, train_flg=True):
        _, _ = x.shape
        if self.mean is None:
            self.start(x)
        gamma, beta = self.params.values()
        if not train_flg:
            return gamma * (x - self.mean) / np.sqrt(self.var + 1e-5) + beta
        self.mean = self.momentum * self.mean + (1 - self.momentum) * x.mean(0)
        self.var = self.momentum * self.var + (1 - self.momentum) * x.var(0)
        y, self.cache = batchnorm_forward(x, gamma, beta, {"mode": "train"})
        return y

    def backward(self, delta):
        dx, *gradients = batchnorm_backward(delta, self.cache)
        for name, gradient in zip(self.grads, gradients, strict=True):
            self.grads[name] += gradient
        return dx


class SeededByTheFirstBatch(KeepsItsGradients):
    def start(self, x):
        self.mean, self.var = x.mean(0), x.var(0)


class TakesAStep(KeepsItsGradients):
    def backward(self, output_error, learning_rate):
        dx, *gradients = batchnorm_backward(output_error, self.cache)
        for name, gradient in zip(self.params, gradients, strict=True):
            self.params[name] = self.params[name] - learning_rate * gradient
        return dx


class ReturnsNothing(KeepsItsGradients):
    def forward(self, inputs, training):
        self.output = super().forward(inputs, training)

    def backward(self, dvalues):
        self.dinputs = super().backward(dvalues)


class InputComesFirst(KeepsItsGradients):
    def backward(self, a, b):
        dx, dgamma, dbeta = batchnorm_backward(b, self.cache)
        return dx, dbeta, dgamma


class GivenItsVectors(KeepsItsGradients):
    backward = None

    def __init__(self, gamma, beta):
        super().__init__(1)
        self.params = {"gamma": gamma, "beta": beta}  # plain numbers would broadcast


CLASSES = [
    *(KeepsItsGradients, SeededByTheFirstBatch, TakesAStep),
    *(ReturnsNothing, InputComesFirst, GivenItsVectors),
]
