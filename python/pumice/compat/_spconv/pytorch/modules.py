"""The base class of sparse layers, and the containers and wrappers around ordinary ones."""

from collections import OrderedDict
from typing import Any

from torch import nn

from pumice.compat._spconv.pytorch.core import SparseConvTensor
from pumice.sparse._internal import Step, declare_plain, is_known_empty, role_of, run_steps


class SparseModule(nn.Module):
    """SparseSequential hands these the sparse tensor, and other modules its features.

    mmdetection3d replaces this class's `_version` and `_load_from_state_dict`, so no subclass may
    define them.
    """

    _is_convolution = False

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: nn.Module) -> bool:
    return isinstance(module, SparseModule) and module._is_convolution


class SparseSequential(SparseModule):
    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if named else enumerate(args):
            self.add_module(str(name), module)
        for name, module in kwargs.items():
            if name in self._modules:
                raise ValueError(f"SparseSequential: the name {name!r} is taken")
            self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, idx: int) -> Any:
        return list(self._modules.values())[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None:
            name = str(len(self))
            if name in self._modules:
                raise KeyError(f"SparseSequential: the name {name!r} is taken")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        return run_steps(_steps(self), input, _call, SparseConvTensor.replace_feature)


def _steps(container: nn.Module) -> list[Step]:
    steps = []
    for module in container._modules.values():
        assert module is not None
        role = role_of(module)
        if role == "container" and isinstance(module, SparseSequential):
            steps += _steps(module)
        else:
            # SparseBatchNorm and SparseReLU do just what the container does for torch's.
            on_features = not is_spconv_module(module) or role in ("batch_norm", "relu")
            steps.append(Step(module, role, on_features))
    return steps


def _call(step: Step, input: Any) -> Any:
    if is_spconv_module(step.module) or not isinstance(input, SparseConvTensor):
        return step.module(input)
    if is_known_empty(input.indices):
        return input
    return input.replace_feature(step.module(input.features))


declare_plain("container", SparseSequential)
declare_plain("batch_norm", SparseBatchNorm)
declare_plain("relu", SparseReLU)


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Any:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name
