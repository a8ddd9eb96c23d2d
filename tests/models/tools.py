import pytest
import torch

from tilt_hf import TiltConfig, TiltForCausalLM, TiltForMaskedLM

encoders = pytest.mark.parametrize("encoder", ["transformer", "lstm"])
directions = pytest.mark.parametrize("bidirectional", [False, True])


def small_model(encoder="transformer", bidirectional=False, **config):
    """Build a language model, with noise on every parameter so that no 0 or 1 hides a fault."""
    torch.manual_seed(0)
    shape = {"vocab_size": 37, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = TiltConfig(encoder, **shape | {"dropout": 0.0} | config, bidirectional=bidirectional)
    model = (TiltForMaskedLM if bidirectional else TiltForCausalLM)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def random_batch(lengths=(9, 2, 1, 30, 4), side="right"):
    """Return a batch whose padding holds random ids and labels, which only the mask hides."""
    generator = torch.Generator().manual_seed(1)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids, labels = torch.randint(37, (2, *mask.shape), generator=generator)
    labels[torch.rand(mask.shape, generator=generator) < 0.2] = -100
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
