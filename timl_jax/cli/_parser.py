"""The commands' arguments."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from timl_jax import models
from timl_jax._display import printable
from timl_jax._tasks import TASKS
from timl_jax.cli import _train
from timl_jax.cli._commands import devices_command, eval_command, summary_command
from timl_jax.cli._convert import convert_command
from timl_jax.cli._predict import predict_command
from timl_jax.cli._reports import Report
from timl_jax.cli._train import train_command
from timl_jax.data.internal import DATASET_NAMES, TABLE_TASKS

_DATA = (
    "a folder of classes, or of images/ and masks/; a .csv or .tsv of file names and labels; "
    f"IDX or CIFAR files; or a name: {', '.join(DATASET_NAMES)}"
)
_FILES = "a saved model, an .onnx file, a net's JSON, a prototxt, ResNet weights (.safetensors)"
_NET = f"{_FILES}, or a name: {', '.join(models.BY_NAME)}"
_PRETRAINED = f"a folder of timm's files, or one of {', '.join(models.PRETRAINED)}"
_MODEL = f"a saved model, an .onnx file, or ImageNet weights: {_PRETRAINED}"
_AUGMENT = (
    f"none, or one or more with commas of {', '.join(_train.AUGMENTATIONS)} "
    "(default: shift, in fine-tuning or from ten epochs on)"
)
_CLUSTER = "train as one of COUNT processes; HOST is process 0's own address on a network that the others reach"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def parser() -> argparse.ArgumentParser:
    """Build the parser. Each command's `run` gives its JSON fields and its text."""
    top = _Parser(prog="timl", description="Train, evaluate and export convolutional networks.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], Report], summary: str) -> Callable[..., argparse.Action]:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        added.add_argument("--json", action="store_true", help="print one JSON object")
        return added.add_argument

    add = train = command("train", train_command, "train a net, and score it on held-out data")
    add("data", help=_DATA)
    add("--net", help=f"{_NET} (default: small, or unet for masks)")
    help_text = f"fine-tune ImageNet weights: {_PRETRAINED} (default: the --net, or else resnet18)"
    add("--pretrained", nargs="?", const="", metavar="NAME", help=help_text)
    add("--weights", metavar="FILE", help="a caffemodel or a safetensors file for --net, to fine-tune")
    add("--epochs", type=int, default=10, metavar="N", help="default: 10")
    add("--batch-size", type=int, metavar="N", help="default: 64, or less for a small set")
    add("--learning-rate", type=float, metavar="RATE", help="the peak of the schedule")
    add("--size", type=int, nargs="+", metavar="N", help="read a folder's images at N x N, or at HEIGHT WIDTH")
    add("--depth", type=int, choices=(8, 16), help="bits a sample to read images with (default: the files' own)")
    add("--task", choices=TABLE_TASKS, help="what a table's labels are, if they fit two of these")
    add("--ignore-label", type=int, metavar="N", help="the number of a class, in masks say, that counts for nothing")
    add("--patience", type=int, metavar="N", help="stop after N epochs that beat no earlier one, and keep the best")
    add("--augment", metavar="NAME", help=_AUGMENT)
    add("--label-smoothing", type=float, metavar="SHARE", help="default: 0.1 for classification")
    add("--mirror", action="store_true", help="mirror training images at random")
    add("--shift", type=int, default=0, metavar="N", help="shift training images at random by up to N pixels")
    add("--freeze", nargs="+", default=(), metavar="LAYER", help="names or patterns of layers to leave as they are")
    help_text = "keep batch normalisation's statistics (default: in fine-tuning)"
    add("--freeze-statistics", action=argparse.BooleanOptionalAction, help=help_text)
    add("--bfloat16", action="store_true", help="compute in bfloat16, with float32 weights")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--out", metavar="FILE", help="save the model here; FILE.checkpoint holds the run until it ends")
    add("--resume", action="store_true", help="continue from the checkpoint, if there is one")
    add("--overwrite", action="store_true", help="discard an unfinished run's checkpoint")
    add("--plot", metavar="FILE", help="write the learning curves as a picture")
    add("--history", metavar="FILE", help="write each epoch's figures as CSV")
    add("--device", default="0", metavar="ID", help="an id from `timl devices`, several with commas, or all")
    add("--cluster", nargs=3, metavar=("HOST:PORT", "COUNT", "INDEX"), help=_CLUSTER)

    add = evaluate = command("eval", eval_command, "score a model on data that it was not trained on")
    add("model", help=_MODEL)
    add("data", help=_DATA)
    add("--all", action="store_true", help="also score the images that the model was trained on")

    add = predict = command("predict", predict_command, "give the classes, the mask or the numbers of each image")
    add("model", help=_MODEL)
    add("images", nargs="+", help="image files, or folders of them")
    add("--top", type=int, default=1, metavar="N", help="how many classes to show (default: 1)")
    add("--masks", metavar="FOLDER", help="for segmentation: write each image's mask here, as a PNG of its own size")

    add = summary = command("summary", summary_command, "list a net's layers")
    add("model", help=_NET)

    add = convert = command("convert", convert_command, "turn a model into a model file or an ONNX file")
    add("input", help=_NET)
    add("output", help="an .onnx file, a net's .json, or otherwise a model file")
    add("--weights", metavar="FILE", help="a caffemodel, or a safetensors file")
    add("--class-names", nargs="+", metavar="NAME", help="name the outputs, in order")
    add("--task", choices=TASKS, help="say what the outputs mean")
    add("--opset", type=int, metavar="N", help="for ONNX: from 11 to 22 (default: 13)")
    add("--batch-size", type=int, metavar="N", help="for ONNX: a fixed batch size (default: any)")
    add("--logits", action="store_true", help="for ONNX: give class scores, and not probabilities")
    add(
        "--int8", dest="data", metavar="DATA", help="for ONNX: quantise, calibrating on some of DATA and scoring others"
    )

    command("devices", devices_command, "list the devices")

    for add in (evaluate, predict, summary, convert):
        add(
            "--size",
            type=int,
            nargs="+",
            metavar="N",
            help="the input size of a prototxt, an .onnx file or a named net",
        )
    for add in (evaluate, predict):
        add("--device", default="0", metavar="ID", help="an id from `timl devices`")
        add("--csv", nargs="?", const="-", metavar="FILE", help="write a row for each image, to FILE or to stdout")
    for add in (train, evaluate, convert):
        add("--cache", metavar="FOLDER", help="keep decoded images here, memory-mapped")
        add("--classes", choices=("outer", "inner", "both"), help="which folders of DATA/a/b/image are the classes")
        add("--images", dest="table_images", metavar="FOLDER", help="for a table: where its files are")
        add("--file", dest="table_file", metavar="COLUMN", help="for a table: the heading of the files' names")
        add("--label", dest="table_label", nargs="+", metavar="COLUMN", help="for a table: the labels' headings")
        add("--encoding", dest="table_encoding", metavar="NAME", help="for a table that is not Unicode, such as cp1252")
    for add in (train, evaluate, predict, summary, convert):
        imported = "for an .onnx file or Caffe weights"
        add("--mean", nargs="+", metavar="M", help=f"{imported}: one number a channel, imagenet, or mean.binaryproto")
        add("--scale", nargs="+", type=float, metavar="S", help=f"{imported}: the factor after the mean")
        add("--bgr", action="store_true", default=None, help=f"{imported}: the net was trained on BGR")
        add("--rgb", action="store_false", default=None, dest="bgr", help=f"{imported}: it was trained on RGB")
    return top
