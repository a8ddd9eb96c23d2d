import pytest
import torch

from tilt_hf import TiltConfig, TiltForCausalLM, TiltForMaskedLM

encoders = pytest.mark.parametrize("encoder", ["transformer", "lstm"])
directions = pytest.mark.parametrize("bidirectional", [False, True])


def small_model(encoder="transformer", bidirectional=False, **config):
    """A model in which no parameter is left at a value, such as 0 or 1, that could hide a fault."""
    torch.manual_seed(0)
    shape = {"vocab_size": 37, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = TiltConfig(encoder, **shape | {"dropout": 0.0} | config, bidirectional=bidirectional)
    model = (TiltForMaskedLM if bidirectional else TiltForCausalLM)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def random_batch(lengths=(9, 2, 1, 30, 4), side="right"):
    """Padding holds random ids and labels, which the mask alone must hide."""
    generator = torch.Generator().manual_seed(1)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids, labels = torch.randint(37, (2, *mask.shape), generator=generator)
    labels[torch.rand(mask.shape, generator=generator) < 0.2] = -100
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
