"""ResNet-18's multiply-adds in ten equal parts, and two variants of them."""

import copy

import torch


def build():
    return torch.nn.Sequential(*(torch.nn.Conv2d(160, 160, 3, padding=1) for _ in range(10)))


class Unchanged:
    def prepare(self, model):
        return model


class OneMore:
    """Exactly 10% more work, and the same answer."""

    def prepare(self, model):
        extra = copy.deepcopy(model[0])

        def call(x):
            extra(x)
            return model(x)

        return call
