import torch
from torch import nn

from uw_d2.solver.muon import Muon


def test_muon_matches_pytorch_for_kernels_and_adamw_for_the_rest():
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
    start = conv.weight.detach().flatten(1).clone()
    matrix, bias = nn.Parameter(start.clone()), nn.Parameter(conv.bias.detach().clone())
    rates = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": list(conv.parameters())}], torch.float32, **rates),
        torch.optim.Muon([matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **rates),
        torch.optim.AdamW([bias], **rates),
    ]
    for _ in range(3):
        conv.weight.grad, conv.bias.grad = map(torch.randn_like, conv.parameters())
        matrix.grad, bias.grad = conv.weight.grad.flatten(1).clone(), conv.bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (conv.weight.flatten(1) - matrix).norm() < 0.03 * (matrix - start).norm()
    torch.testing.assert_close(conv.bias, bias)
