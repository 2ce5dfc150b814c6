"""Drawn data sets: a red disc, a green square and a blue cross, in varied shades, over clutter."""

import numpy as np
from PIL import Image, ImageDraw

SHAPES = ["disc", "square", "cross"]


def scene(rng, size, kinds):
    """Give an image of (height, width) with some kinds of shape, its mask, and the radius of the last shape."""
    height, width = size
    image = Image.fromarray(rng.integers(60, 140, (height, width, 3), np.uint8))
    mask, unit, radius = Image.new("L", image.size), min(size), 0
    for _ in range(height * width * 6 // unit**2):  # strokes of any colour, the shapes' own among them
        ends = rng.uniform(0, [width, height, width, height]).tolist()
        ImageDraw.Draw(image).line(ends, tuple(rng.integers(0, 256, 3).tolist()))
    for kind in kinds:
        radius = unit * rng.uniform(0.14, 0.26)
        x, y = rng.uniform(radius, [width - radius, height - radius])
        colour = rng.integers(0, 110, 3) + 140 * (np.arange(3) == kind)
        for draw, fill in ((ImageDraw.Draw(image), tuple(colour.tolist())), (ImageDraw.Draw(mask), int(kind) + 1)):
            if kind == 2:
                draw.rectangle([x - radius, y - radius / 2.5, x + radius, y + radius / 2.5], fill)
                draw.rectangle([x - radius / 2.5, y - radius, x + radius / 2.5, y + radius], fill)
            else:
                (draw.ellipse, draw.rectangle)[kind]([x - radius, y - radius, x + radius, y + radius], fill)
    return image, mask, radius / unit


def write_masks(root, count, size=(32, 32)):
    rng = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for row in range(count):
        image, mask, _ = scene(rng, size, rng.permutation(3)[:2])
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
        image.save(root / "images" / f"{row:04}.png")
        mask.save(root / "masks" / f"{row:04}.png")
    return root


def write_tags(root, count, size=(32, 32)):
    """Write a table of the shapes that each image shows."""
    rng, lines = np.random.default_rng(1), ["file,tags"]
    (root / "images").mkdir(parents=True)
    for row in range(count):
        image, mask, _ = scene(rng, size, rng.permutation(3)[: rng.integers(1, 4)])
        image.save(root / "images" / f"{row:04}.png")
        lines.append(f"{row:04}.png,{';'.join(SHAPES[label - 1] for label in np.unique(mask)[1:])}")
    (root / "tags.csv").write_text("\n".join(lines))
    return root / "tags.csv"


def write_sizes(root, count, size=(32, 32)):
    """Write a table of each disc's radius: standardised, and as a weight of 370 ± 120."""
    rng, lines = np.random.default_rng(2), ["file,standard,weight"]
    (root / "images").mkdir(parents=True)
    for row in range(count):
        image, _, radius = scene(rng, size, [0])
        image.save(root / "images" / f"{row:04}.png")
        standard = (radius - 0.2) / (0.12 / 12**0.5)
        lines.append(f"{row:04},{standard:.6f},{370 + 120 * standard:.4f}")
    (root / "sizes.csv").write_text("\n".join(lines))
    return root / "sizes.csv"
