"""Add NDConv, strip pooling, ECA and the counting loss to a counting net of your own.

    python examples/add_to_your_net.py

The net here is a small stand-in for yours, and it learns to count dots, so that nothing needs downloading.
"""

import argparse

import torch
from torch import Tensor, nn

import crowdops
from crowdops.nn import ECA, NDConv2d, StripPooling, collect_nd_loss


class YourNet(nn.Module):
    """Images (N, 3, H, W) to densities at a quarter of their size."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.BatchNorm2d(16), nn.ReLU())
        self.context = nn.Sequential(nn.Conv2d(16, 16, 3, padding=2, dilation=2), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.context(self.features(images))) / 10


def add_layers(net: YourNet) -> None:
    deformable = NDConv2d(16, 16, dilation=2)
    deformable.load_state_dict(net.context[0].state_dict(), strict=False)  # it starts as the convolution it replaces
    net.context[0] = deformable
    net.features.append(ECA(16))
    net.context.append(StripPooling(16, pool_size=(8, 4)))


def dots(device: str, side: int = 64) -> tuple[Tensor, Tensor]:
    """Four noisy images of up to 60 heads each, and their density maps."""
    heads = [side * torch.rand(count, 2, device=device) for count in torch.randint(60, (4,)).tolist()]
    images = 10 * crowdops.density_map(heads, (side, side), sigma=1.0) + 0.1 * torch.randn(
        4, 3, side, side, device=device
    )
    return images, crowdops.density_map(heads, (side, side), sigma=2.0, stride=4)


def count_error(net: nn.Module, images: Tensor, target: Tensor) -> float:
    with torch.no_grad():
        return (net.eval()(images) - target).sum((1, 2, 3)).abs().mean().item()


def main(steps: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = YourNet()
    add_layers(net)
    net.to(device)
    unseen = dots(device)
    print(f"before: off by {count_error(net, *unseen):.1f} heads an image")

    optimiser = torch.optim.Adam(net.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    net.train()
    for _ in range(steps):
        images, target = dots(device)
        with collect_nd_loss(net) as nd:
            density = net(images)
        loss = crowdops.counting_loss(density, target) + 1e-3 * nd.total
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    print(f"after: off by {count_error(net, *unseen):.1f} heads an image")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    main(parser.parse_args().steps)
