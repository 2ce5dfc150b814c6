"""Pictures, on matplotlib. Each function returns its figure, which a notebook shows and `savefig` writes."""

import dataclasses
import functools
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike

from timl_jax import _checks
from timl_jax._display import listing, palette, printable
from timl_jax._errors import ArgumentError
from timl_jax._extras import require
from timl_jax.data import Dataset
from timl_jax.model import MEASURES, Evaluation, Model
from timl_jax.train import History

__all__ = ["confusion", "curves", "feature_maps", "filters", "images", "masks", "mistakes"]

if TYPE_CHECKING:
    import matplotlib.figure

type Figure = matplotlib.figure.Figure  # evaluated lazily, as matplotlib is optional

_CELLS = 256


def curves(history: History) -> Figure:
    """Plot the loss against the epoch, and any accuracy, mean IoU, F1 or mean absolute error.

    >>> history = timl.History(loss=[1.2, 0.6, 0.4], accuracy=[0.6, 0.8, 0.9])  # as `fit` returns
    >>> timl.plot.curves(history).savefig("curves.png")
    """
    figures = [
        name for name in ("loss", "accuracy", *MEASURES) if vars(history).get(name) or history[f"validation_{name}"]
    ]
    if not figures:
        raise ArgumentError("the history has no finished epoch to plot")
    figure = _figure(4.2 * len(figures), 3)
    for axes, name in zip(figure.subplots(1, len(figures), squeeze=False)[0], figures, strict=True):
        for label, values in (("training", vars(history).get(name)), ("validation", history[f"validation_{name}"])):
            if values:
                axes.plot(range(1, len(values) + 1), values, ".-C0" if label == "training" else ".-C1", label=label)
        axes.set(xlabel="epoch", ylabel=MEASURES.get(name, name))
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def images(data: Dataset | ArrayLike, predictions: ArrayLike | None = None, *, count: int = 24) -> Figure:
    """Show the first `count` NCHW images, with a `Dataset`'s labels.

    `predictions` are classes, or rows of probabilities. A wrong one is red, with the label below it.

    >>> timl.plot.images(timl.data.load("digits").test, count=4).savefig("digits.png")
    """
    total = len(data) if isinstance(data, Dataset) else np.shape(data)[0]
    shown = (data if isinstance(data, Dataset) else Dataset(data, np.zeros(total)))[: _checks.integer("count", count)]
    labelled = shown.has_classes and shown.labels.ndim == 1

    def name(label: int) -> str:
        names = shown.class_names or ()
        return printable(names[label]) if 0 <= label < len(names) else str(label)

    titles = labels = [name(label) for label in np.asarray(shown.labels)] if labelled else []
    wrong = []
    if predictions is not None:
        guesses = np.asarray(predictions)
        if len(guesses) != total:
            raise ArgumentError(f"there are {len(guesses)} predictions for {total} images")
        guesses = guesses[:count] if guesses.ndim == 1 else guesses[:count].reshape(len(shown), -1).argmax(1)
        titles = [name(guess) for guess in guesses]
        wrong = [place for place, label in enumerate(labels) if titles[place] != label]
        for place in wrong:
            titles[place] += f"\n(is {labels[place]})"
    figure = _grid(np.asarray(shown.images), titles, stretch=shown.images.dtype != np.uint8)
    for place in wrong:
        figure.axes[place].title.set_color("tab:red")
    return figure


def mistakes(evaluation: Evaluation, data: Dataset, *, count: int = 24) -> Figure:
    """Show the worst `count` of an evaluation's mistakes, from the `Dataset` that it scored.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> data = timl.data.load("digits").test
    >>> timl.plot.mistakes(model.evaluate(data), data, count=4).savefig("mistakes.png")
    """
    if not isinstance(evaluation, Evaluation) or not isinstance(data, Dataset) or len(data) != evaluation.count:
        raise ArgumentError("mistakes takes an Evaluation, and then the Dataset that it scored")
    worst = evaluation.mistakes[: _checks.integer("count", count)]
    if not worst:
        (figure := _figure(2, 0.5)).text(0.5, 0.5, "no mistakes", ha="center", va="center")
        return figure
    rows = [each.index for each in worst]
    if evaluation.task == "segmentation" and evaluation.labels is not None and evaluation.predictions is not None:
        shown = Dataset(data.images[rows], evaluation.labels[rows], evaluation.class_names, task="segmentation")
        return masks(shown, evaluation.predictions[rows], count=count)
    titles = [f"{_short(each.prediction)}\n(is {_short(each.label)})" for each in worst]
    titles = [
        f"{title}\n{_short(each.path.name)}" if each.path else title for title, each in zip(titles, worst, strict=True)
    ]
    return _grid(np.asarray(data.images[rows]), titles, stretch=data.images.dtype != np.uint8, width=1.5)


def _short(answer: object) -> str:
    parts = answer if isinstance(answer, tuple) else [answer]
    text = printable(", ".join(f"{part:.4g}" if isinstance(part, float) else str(part) for part in parts)) or "none"
    return text if len(text) <= 18 else f"{text[:17]}…"


def masks(data: Dataset, predictions: ArrayLike | None = None, *, count: int = 8) -> Figure:
    """Show the first `count` images, with their masks below them, and any predicted ones below those.

    `predictions` are classes, or probabilities, for each pixel, in the data's order of classes, and span their
    images. An ignored pixel is white. For a model that crops, or has another order, use `mistakes`.

    >>> images = timl.data.load("digits").test.images[:2]
    >>> data = timl.data.Dataset(images, (images[:, 0] > 127).astype(int), ["paper", "ink"])
    >>> timl.plot.masks(data).savefig("masks.png")
    """
    if not isinstance(data, Dataset) or not data.has_classes or data.labels.ndim != 3:
        raise ArgumentError("masks takes a Dataset that has a label for each pixel")
    shown = data[: _checks.integer("count", count)]
    layers = {"mask": np.asarray(shown.labels)}
    if predictions is not None:
        guesses = np.asarray(predictions)
        if len(guesses) != len(data) or guesses.ndim not in (3, 4):
            raise ArgumentError(f"predictions must be a mask for each of {len(data)} images, got shape {guesses.shape}")
        layers["predicted"] = guesses[:count] if guesses.ndim == 3 else guesses[:count].argmax(1)
    names = data.class_names or list(
        map(str, range(max(shown.num_classes, layers.get("predicted", np.zeros(1, int)).max() + 1)))
    )
    colours = np.vstack([palette(len(names)), np.full((1, 3), 255, np.uint8)])
    cols, height = min(len(shown), 8), 1 + len(layers)
    bands = math.ceil(len(shown) / cols)
    figure = _figure(1.2 * cols + 1.4, 1.2 * height * bands)
    for place, picture in enumerate(np.asarray(shown.images)):
        pictures = {"image": _displayed(picture, stretch=picture.dtype != np.uint8)}
        for name, labels in layers.items():
            known = (labels[place] >= 0) & (labels[place] < len(names)) & (labels[place] != data.ignore_label)
            pictures[name] = colours[np.where(known, labels[place].astype(int), -1)]
        for row, (name, pixels) in enumerate(pictures.items()):
            axes = figure.add_subplot(height * bands, cols, (place // cols * height + row) * cols + place % cols + 1)
            axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set(xticks=[], yticks=[], ylabel="" if place % cols else name)
    present = [label for label in range(len(names)) if any((each == label).any() for each in layers.values())][:20]
    patches = [require("matplotlib.patches", "demo").Patch(color=colours[label] / 255) for label in present]
    legend = figure.legend(patches, ["class"] * len(present), loc="outside right upper", fontsize=8)
    for text, label in zip(legend.get_texts(), present, strict=True):  # a legend would drop names like "_other"
        text.set(text=_short(names[label]), parse_math=False)
    return figure


def confusion(evaluation: Evaluation) -> Figure:
    """Show the confusion matrix, with each row shaded by its own shares. Past 256 classes, neighbours share a cell.

    >>> net = timl.Net((1, 8, 8), [L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> timl.plot.confusion(model.evaluate(timl.data.load("digits").test)).savefig("confusion.png")
    """
    names, total = evaluation.class_names, len(evaluation.class_names)
    if (
        evaluation.accuracy is not None
        and evaluation.labels is not None
        and evaluation.predictions is not None
        and total > _CELLS
    ):
        labels, predictions = (
            each.astype(np.int64) * _CELLS // total for each in (evaluation.labels, evaluation.predictions)
        )
        evaluation = dataclasses.replace(evaluation, class_names=names[:_CELLS], labels=labels, predictions=predictions)
    counts, side = evaluation.confusion, min(2.2 + 0.32 * total, 12)
    figure, shares = _figure(side, side), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(-0.5, total - 0.5, total - 0.5, -0.5))
    axes.set(xlabel="predicted", ylabel="true", title=f"accuracy {evaluation.accuracy:.2%}")
    if total <= 30:
        names = list(map(printable, names))
        upright = max(map(len, names)) > 2
        axes.set_xticks(range(len(names)), names, rotation=90 * upright, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        for row, col in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, col] > 0.5 else "black"
            axes.text(col, row, counts[row, col], ha="center", va="center", fontsize=8, color=colour)
    return figure


def filters(model: Model, layer: str | None = None, *, count: int = 32) -> Figure:
    """Show a convolution's kernels; by default the first one's. Those not over RGB show their first channel.

    >>> net = timl.Net((1, 8, 8), [L.Conv(4, 3), L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> timl.plot.filters(model, "conv1").savefig("filters.png")
    """
    params = model.weights[0]
    names = [each.name for each in model.net.layers if np.ndim(params.get(each.name, {}).get("weight")) == 4]
    kernels = np.asarray(params[_chosen(layer, names)]["weight"][:count], np.float32)
    return _grid(kernels[:, ::-1] if model.transform.bgr else kernels, [], stretch=True)


def feature_maps(model: Model, image: ArrayLike, layer: str | None = None, *, count: int = 32) -> Figure:
    """Show a layer's channels for one raw CHW image; by default the first layer's.

    >>> net = timl.Net((1, 8, 8), [L.Conv(4, 3), L.Dense(10)])
    >>> model = timl.Model(net, *net.init(jax.random.key(0)))
    >>> timl.plot.feature_maps(model, timl.data.load("digits").test.images[0]).savefig("maps.png")
    """
    layer = _chosen(layer, [each.name for each in model.net.layers if len(model.net.shapes[each.name]) == 3])
    batch = np.asarray(image)[None]
    model.check_images(batch)
    maps = np.asarray(model.net.activations(*model.weights, model.transform(batch))[layer])[0, :count]
    return _grid(maps[:, None], [str(channel) for channel in range(len(maps))], stretch=True, colours="viridis")


def _chosen(layer: str | None, names: Sequence[str]) -> str:
    if not names or layer not in (None, *names):
        raise ArgumentError(f"cannot show layer {layer!r}; those that can be shown are {listing(names) or 'none'}")
    return layer or names[0]


def _grid(
    pictures: np.ndarray, titles: Sequence[str], stretch: bool, colours: str = "gray", width: float = 1.1
) -> Figure:
    if not len(pictures):
        raise ArgumentError("there are no images to show")
    cols = min(len(pictures), 8)
    rows, lines = math.ceil(len(pictures) / cols), max((title.count("\n") + 1 for title in titles), default=0)
    figure = _figure(width * cols, (width + 0.2 * lines) * rows)
    for place, picture in enumerate(pictures):
        axes = figure.add_subplot(rows, cols, place + 1)
        axes.imshow(_displayed(picture, stretch), cmap=colours, vmin=0, vmax=1)
        axes.set_axis_off()
        if titles:
            axes.set_title(titles[place], fontsize=9, parse_math=False)
    return figure


def _displayed(picture: np.ndarray, stretch: bool) -> np.ndarray:
    """Give a CHW image as RGB or as its first channel, from 0 to 1."""
    picture = (picture.transpose(1, 2, 0) if len(picture) == 3 else picture[0]).astype(np.float32)
    return (picture - picture.min()) / (np.ptp(picture) or 1) if stretch else picture / 255


def _figure(width: float, height: float) -> Figure:
    return _figure_class()(figsize=(width, height), layout="constrained")


@functools.cache
def _figure_class() -> type[Figure]:
    class Shown(require("matplotlib.figure", "demo").Figure):  # type: ignore[misc]
        """A figure that a notebook shows once, and that pyplot does not keep alive."""

        def _repr_png_(self) -> bytes:
            self.savefig(png := io.BytesIO(), format="png", dpi=90)
            return png.getvalue()

    return Shown
