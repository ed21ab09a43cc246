"""CUDA's rules about where tensors live, on a machine with no GPU.

The arithmetic stays on the CPU. A storage that would be on the GPU carries a mark, which passes to
whatever is computed from it, and an operation that CUDA would refuse raises here too.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bayesclick.inference.components import network

GPU = torch.device("cuda", 0)
# A GPU tensor may be indexed by CPU tensors, and may meet a CPU scalar in elementwise operations.
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_ELEMENTWISE = ("where", "fill_", "masked_fill", "masked_fill_")


def _tensors(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(*value)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def on_gpu(tensor):
    return getattr(_storage(tensor), "on_gpu", False)


def _placed(result, gpu):
    for tensor in _tensors(result):
        _storage(tensor).on_gpu = gpu
    return result


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class _Generator(torch.Generator):
    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = GPU if _is_cuda(device) else torch.device("cpu")


class _Kernels(TorchDispatchMode):
    """Checks each kernel's operands, in backward passes too."""

    launches = 0
    in_gpu_call = False  # a tensor that torch itself makes during such a call is on the GPU

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        operands = list(_tensors(args, list((kwargs or {}).values())))
        on_cpu = [x for x in operands if not on_gpu(x)]
        gpu = len(on_cpu) < len(operands) if operands else self.in_gpu_call
        if gpu and not self._may_mix(kernel, args, on_cpu):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {kernel}.")
        self.launches += gpu
        result = kernel(*args, **(kwargs or {}))
        return _placed(result, True) if gpu and not kernel._schema.is_mutable else result

    @staticmethod
    def _may_mix(kernel, args, on_cpu):
        name = kernel.overloadpacket.__name__
        if not on_cpu or name in ("copy_", "set_"):
            return True
        if name in _INDEXING:
            return on_gpu(args[0]) and all(on_gpu(x) or not x.dim() for x in _tensors(args[2:]))
        if kernel._schema.is_mutable and not all(map(on_gpu, _tensors(args[0]))):
            return False
        elementwise = torch.Tag.pointwise in kernel.tags or name in _ELEMENTWISE
        return elementwise and not any(x.dim() for x in on_cpu)


class _Calls(TorchFunctionMode):
    """Answers for `device`, and does the moves between devices."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == Tensor.device.__get__ and on_gpu(args[0]):
            return GPU
        if function in (Tensor.numpy, Tensor.__array__) and on_gpu(args[0]):
            raise TypeError("Can't convert a cuda:0 device type tensor to numpy.")
        if function is Tensor.cpu:
            return self._moved(args[0], False)
        if function is Tensor.to:
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            tensor, like = args[0].to(dtype or args[0].dtype), next(_tensors(args[1:]), None)
            if device is None:
                return tensor
            return self._moved(tensor, _is_cuda(device) if like is None else on_gpu(like))
        return self._called(function, args, kwargs)

    def _called(self, function, args, kwargs):
        named = kwargs.get("device")
        gpu = any(map(on_gpu, _tensors(args, list(kwargs.values()))))
        if named is not None:
            gpu, kwargs["device"] = _is_cuda(named), "cpu"
        if (generator := kwargs.get("generator")) and _is_cuda(generator.device) != gpu:
            raise RuntimeError(f"Expected another device type for the generator, in {function}.")
        self.kernels.in_gpu_call = gpu and function not in (Tensor.__getitem__, Tensor.__setitem__)
        try:
            result = function(*args, **kwargs)
        finally:
            self.kernels.in_gpu_call = False
        copies = named is not None or function in (Tensor.new_tensor, Tensor.__deepcopy__)
        if not copies or not isinstance(result, Tensor):
            return result
        is_new = all(_storage(result) is not _storage(x) for x in _tensors(args))
        return _placed(result, gpu) if is_new else self._moved(result, gpu)

    @staticmethod
    def _moved(tensor, gpu):
        return tensor if on_gpu(tensor) == gpu else _placed(tensor.clone(), gpu)


@contextmanager
def simulated_cuda():
    """Within it, `device="cuda"` works. Gives an object that counts the GPU's `launches`."""
    kernels = _Kernels()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "Generator", _Generator)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device", lambda device: nullcontext())
        for name in ("get_rng_state", "set_rng_state", "manual_seed"):
            patch.setattr(torch.cuda, name, lambda *_: None)
        with _Calls(kernels), kernels:
            yield kernels
