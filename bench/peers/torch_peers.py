"""The PyTorch peers, on the CPU. Importing this needs PyTorch."""
# pyright: reportMissingImports=false

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bench.harness.errors import NotApplicable
from bench.harness.measure import Runner
from bench.peers import torch_models
from bench.workloads import models
from bench.workloads.catalogue import Workload
from bench.workloads.weights import flatten

_ONE_ITEM = {
    models.CNN: torch_models.cnn,
    models.Transformer: torch_models.transformer,
    models.GraphNet: torch_models.graph_net,
    models.Pooler: torch_models.pooler,
    models.NewtonSchulz: torch_models.newton_schulz,
}
_NESTED = {
    models.Transformer: torch_models.nested_transformer,
    models.Pooler: torch_models.nested_pooler,
    models.NewtonSchulz: torch_models.nested_newton_schulz,
}
_MISSING = {models.CNN: "convolution", models.GraphNet: "indexing of a ragged axis"}


def loop(model: Any, workload: Workload) -> Runner:
    weights, twin = _convert(model, workload)
    forward = _ONE_ITEM[type(model)](twin)
    if workload.training:
        return _stepper(weights, lambda items: torch.stack([forward(x) for x in items]))
    return torch.inference_mode()(lambda items: [forward(x).numpy() for x in items])


def nested(model: Any, workload: Workload) -> Runner:
    if type(model) not in _NESTED:
        raise NotApplicable(f"nested tensors have no {_MISSING[type(model)]}")
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors is in prototype stage")
    weights, twin = _convert(model, workload)
    forward = _NESTED[type(model)](twin)
    if workload.training:
        return _stepper(weights, forward)
    if workload.domain.tree:
        return torch.inference_mode()(lambda items: [x.numpy() for x in forward(items).unbind()])
    return torch.inference_mode()(lambda items: list(forward(items).numpy()))


def _convert(model: Any, workload: Workload) -> tuple[list[Any], Any]:
    """The weights as tensors, and the model with those for leaves."""
    arrays, rebuild = flatten(model)
    weights: list[Any] = [torch.tensor(np.asarray(array), requires_grad=workload.training) for array in arrays]
    return weights, rebuild(weights)


def _stepper(weights: list[Any], logits: Callable[[list[Any]], Any]) -> Runner:
    """Adam updates a copy, so that every step starts from the same weights."""
    updated = [weight.detach().clone() for weight in weights]
    optimiser = torch.optim.Adam(updated, 1e-3, fused=True)

    def run(items: list[Any]) -> Any:
        labels = torch.tensor([int(label) for _, label in items])
        loss = functional.cross_entropy(logits([x for x, _ in items]), labels)
        grads = [grad.contiguous() for grad in torch.autograd.grad(loss, weights)]
        for weight, grad in zip(updated, grads):
            weight.grad = grad
        optimiser.step()
        return loss.detach().numpy(), [grad.numpy() for grad in grads]

    return run


CONTENDERS: dict[str, Callable[[Any, Workload], Runner]] = {"torch-loop": loop, "torch-nested": nested}
