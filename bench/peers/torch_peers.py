"""The PyTorch peers, on the CPU. Importing this needs PyTorch."""
# pyright: reportMissingImports=false

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bench.harness.errors import NotApplicable
from bench.harness.measure import Runner
from bench.peers import padding, torch_language_models, torch_models, training
from bench.workloads import language_models, models, vision_models
from bench.workloads.catalogue import Workload
from bench.workloads.weights import flatten

# Runs a batch a part at a time. Yields the indices of a part's items, and their results.
Parts = Callable[[list[Any]], Iterable[tuple[Any, Any]]]

_ONE_ITEM = {
    models.CNN: torch_models.cnn,
    vision_models.ResNet: torch_models.resnet,
    vision_models.UNet: torch_models.u_net,
    models.Transformer: torch_models.transformer,
    language_models.Encoder: torch_language_models.encoder,
    language_models.Decoder: torch_language_models.next_token_loss,
    models.GraphNet: torch_models.graph_net,
    models.Pooler: torch_models.pooler,
    models.NewtonSchulz: torch_models.newton_schulz,
}
_NESTED = {
    models.Transformer: torch_models.nested_transformer,
    language_models.Encoder: torch_language_models.nested_encoder,
    models.Pooler: torch_models.nested_pooler,
    models.NewtonSchulz: torch_models.nested_newton_schulz,
}
# With the tokens in a batch, tuned for a CPU.
_SORTED = {
    models.Transformer: (torch_models.padded_transformer, 2048),
    language_models.Encoder: (torch_language_models.padded_encoder, 512),
    language_models.Decoder: (torch_language_models.padded_next_token_loss, 256),
}
_MISSING = {
    **dict.fromkeys((models.CNN, vision_models.ResNet, vision_models.UNet), "convolution"),
    models.GraphNet: "indexing of a ragged axis",
    language_models.Decoder: "causal attention on a CPU",
}


def loop(model: Any, workload: Workload) -> Runner:
    weights, twin = _convert(model, workload)
    forward = _ONE_ITEM[type(model)](twin)
    if workload.training:
        return _stepper(weights, workload, lambda items: [(slice(None), torch.stack([forward(x) for x in items]))])
    return torch.inference_mode()(lambda items: [forward(x).numpy() for x in items])


def nested(model: Any, workload: Workload) -> Runner:
    if type(model) not in _NESTED:
        raise NotApplicable(f"nested tensors have no {_MISSING[type(model)]}")
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors is in prototype stage")
    weights, twin = _convert(model, workload)
    forward = _NESTED[type(model)](twin)
    if workload.training:
        return _stepper(weights, workload, lambda items: [(slice(None), forward(items))])
    if workload.domain.tree:
        return torch.inference_mode()(lambda items: [x.numpy() for x in forward(items).unbind()])
    return torch.inference_mode()(lambda items: list(forward(items).numpy()))


def sorted_batches(model: Any, workload: Workload) -> Runner:
    """Longest first, in batches of about equal numbers of tokens. With nothing to compile, each is padded exactly."""
    if type(model) not in _SORTED:
        raise NotApplicable("its items are not sequences of tokens")
    weights, twin = _convert(model, workload)
    make, most = _SORTED[type(model)]
    forward = make(twin)

    def parts(items: list[Any]) -> Iterator[tuple[np.ndarray, Any]]:
        lengths = padding.lengths_of(items)
        waiting = np.argsort(-lengths, kind="stable")
        while len(waiting):
            longest = int(lengths[waiting[0]])
            indices, waiting = np.split(waiting, [max(1, most // longest)])
            real = np.arange(longest) < lengths[indices, None]
            tokens = np.zeros(real.shape, items[0].dtype)
            tokens[real] = np.concatenate([items[index] for index in indices])
            yield indices, forward(torch.from_numpy(tokens), torch.from_numpy(real))

    def run(items: list[Any]) -> list[np.ndarray]:
        indices, results = zip(*parts(items))
        return list(torch.cat(results).numpy()[np.argsort(np.concatenate(indices))])

    return _stepper(weights, workload, parts) if workload.training else torch.inference_mode()(run)


def _convert(model: Any, workload: Workload) -> tuple[list[Any], Any]:
    """The weights as tensors, and the model with those for leaves."""
    arrays, rebuild = flatten(model)
    weights: list[Any] = [torch.tensor(np.asarray(array), requires_grad=workload.training) for array in arrays]
    return weights, rebuild(weights)


def _stepper(weights: list[Any], workload: Workload, parts: Parts) -> Runner:
    """Gradients add up over the parts. Adam updates a copy, so that every step starts from the same weights."""
    updated = [weight.detach().clone() for weight in weights]
    optimiser = torch.optim.Adam(updated, 1e-3, fused=True)

    def run(items: list[Any]) -> Any:
        inputs, labels = training.split_labels(items, workload.domain)
        total = torch.zeros(())
        for indices, losses in parts(inputs):
            if not workload.domain.own_loss:
                losses = functional.cross_entropy(losses, torch.from_numpy(labels[indices]).long(), reduction="none")
            loss = losses.sum() / len(items)
            loss.backward()
            total += loss.detach()
        for copy, weight in zip(updated, weights):
            copy.grad, weight.grad = weight.grad.contiguous(), None
        optimiser.step()
        return total.numpy(), [copy.grad.numpy() for copy in updated]

    return run


CONTENDERS: dict[str, Callable[[Any, Workload], Runner]] = {
    "torch-loop": loop,
    "torch-nested": nested,
    "torch-sorted": sorted_batches,
}
