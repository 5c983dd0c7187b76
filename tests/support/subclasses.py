"""A tensor subclass that is made of other tensors, and needs no other package."""

import torch


class Scaled(torch.Tensor):
    """Codes with a scale for each row, and a context that is whatever it is given."""

    @staticmethod
    def __new__(cls, codes, scales, context=None):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)

    def __init__(self, codes, scales, context=None):
        self.codes, self.scales, self.context = codes, scales, context

    def __tensor_flatten__(self):
        return ["codes", "scales"], self.context

    @classmethod
    def __tensor_unflatten__(cls, tensors, context, shape, stride):
        return cls(tensors["codes"], tensors["scales"], context)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def scaled(context=None, rows=4):
    return Scaled(torch.randint(99, (rows, 6), dtype=torch.int8), torch.randn(rows, 1), context)
