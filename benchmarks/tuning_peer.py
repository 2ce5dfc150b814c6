"""The fine-tuning recipe in PyTorch, as a process of its own: `python -m benchmarks.tuning_peer FOLDER NET SEED`."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

# A torchvision that is built for CUDA then imports beside a CPU build of torch.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")

import timm  # noqa: E402

SIZE, EPOCHS, BATCH = 128, 4, 16
NETS = {"resnet18": ("resnet18.a1_in1k", 6e-4), "efficientnet_b0": ("efficientnet_b0.ra_in1k", 2e-4)}


def read(folder, seed):
    """Give the images, their labels, and a stratified fifth to hold out."""
    files = sorted(Path(folder).glob("*/*.jpg"))
    labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    pixels = np.stack([Image.open(file).resize((SIZE, SIZE), Image.Resampling.BILINEAR) for file in files])
    images = (pixels.astype("f") - np.float32([123.675, 116.28, 103.53])) / np.float32([58.395, 57.12, 57.375])
    order = np.lexsort((np.random.default_rng(seed).random(len(files)), labels))
    held = np.isin(np.arange(len(files)), order[::5])
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels), torch.from_numpy(held)


def fit_head(net, images, labels):
    with torch.no_grad():
        x = torch.cat([net.forward_head(net.forward_features(part), pre_logits=True) for part in images.split(BATCH)])
    mean, head = x.mean(0), net.get_classifier()
    x = (x - mean) / (spread := (x - mean).std())
    solver = torch.optim.LBFGS(head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        solver.zero_grad()
        value = functional.cross_entropy(head(x), labels, label_smoothing=0.1)
        (value := value + 0.25 * x.shape[1] / len(x) * head.weight.square().sum()).backward()
        return value

    solver.step(loss)
    with torch.no_grad():
        head.bias -= head.weight.div_(spread) @ mean


def shifted(images):
    reach = SIZE // 16
    padded, corners = functional.pad(images, [reach] * 4, "reflect"), torch.randint(2 * reach + 1, (len(images), 2))
    moved = [image[:, top : top + SIZE, left : left + SIZE] for image, (top, left) in zip(padded, corners, strict=True)]
    return torch.stack(moved).contiguous(memory_format=torch.channels_last)


def tune(net, rate, images, labels):
    head, steps = set(net.get_classifier().parameters()), EPOCHS * -(-len(images) // BATCH)
    groups = [
        {"params": [each for each in net.parameters() if (each in head, each.ndim > 1) == (in_head, is_kernel)]}
        | {"lr": 1e-3 if in_head else rate, "weight_decay": 0.05 * is_kernel}
        for in_head in (False, True)
        for is_kernel in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: np.interp(at / steps, [0, 0.1, 1], [0.04, 1, 0]))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(net(shifted(images[rows])), labels[rows], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()


def main(folder, name, seed):
    torch.manual_seed(seed := int(seed))
    (images, labels, held), (weights, rate) = read(folder, seed), NETS[name]
    # In `eval` mode, batch normalisation keeps its statistics.
    net = timm.create_model(weights, pretrained=True, num_classes=10).eval().to(memory_format=torch.channels_last)
    fit_head(net, images[~held], labels[~held])
    tune(net, rate, images[~held], labels[~held])
    with torch.no_grad():
        best = torch.cat([net(part).argmax(1) for part in images[held].split(BATCH)])
    print(json.dumps({"accuracy": (best == labels[held]).float().mean().item()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
