"""What must stay the same for a checkpoint to be resumed."""

import dataclasses
import json
import os
import zlib
from collections.abc import Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from timl_jax import _interrupts, _probes, _tasks
from timl_jax._checks import AnyArray
from timl_jax.data import Dataset, Transform
from timl_jax.model import Model, ModelFile
from timl_jax.net import layer_probes, same_probes
from timl_jax.train import _fingerprints
from timl_jax.train._feed import Feed
from timl_jax.train._recipe import Recipe
from timl_jax.train._step import TrainStep
from timl_jax.train._stopping import Stopping

RATES = "learning rate, step count and head"
_WEIGHTS, _OPTIMIZER = "starting weights", "optimizer or its learning rate"
# Each is far above the rounding that another version of JAX or another machine brings.
_TOLERANCES = {_WEIGHTS: 1e-5, _OPTIMIZER: 5e-4, "cost function": 1e-4, "transform's mean or scale": 1e-5}
_TOLERANCES["augmentation"] = 1e-4
# What held in every run whose checkpoint does not say.
_UNSAID = {"settings": {"label_smoothing": 0.0, "freeze_statistics": False}, "probes": {"augmentation": None}}


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run's result, beside when it ends."""

    model: Model
    step: TrainStep
    feed: Feed
    stopping: Stopping
    recipe: Recipe
    rates: tuple[float, int, str | None] | None

    @property
    def transform(self) -> Transform:
        """The training transform."""
        return self.step.transform or Transform()

    def record(self) -> dict[str, Any]:
        """Give JSON values: plain "settings", "checksums" of large ones, and "probes", which hold to rounding."""
        objective, source = self.step.objective, self.feed.source
        settings = {
            "seed": self.feed.seed,
            "batch size": source.batch_size,
            "number of steps an epoch": source.steps,
            "task": self.model.task,
            "cost": "a function" if callable(objective.cost) else objective.cost,
            "class_weight": objective.class_weight,
            "ignore_label": objective.ignore_label,
            "head_weights": objective.head_weights,
            "top_n": objective.top_n,
            "freeze": sorted(self.step.frozen),
            "compute_dtype": self.step.compute_dtype and jnp.dtype(self.step.compute_dtype).name,
            RATES: self.rates,
            "label_smoothing": self.step.label_smoothing,
            "freeze_statistics": bool(self.step.freeze_statistics),
            "keep_best": self.stopping.keep_best,
        }
        steps = dataclasses.replace(self.transform, mean=None, scale=None, pixel_max=None, pixel_range=None).to_dict()
        checksums = {
            "training data": _data_checksum(self.feed.data if isinstance(source.data, Dataset) else source.data),
            "validation set": _data_checksum(self.stopping.validation),
            "class names": zlib.crc32(json.dumps(self.model.class_names).encode()),
            "transform": {name: value for name, value in steps.items() if value != getattr(Transform(), name)},
        }
        with _interrupts.deferred():
            # A net that cannot be saved fails now, and not after an epoch.
            self.model.net.to_json()
            layer_probes(self.model.net)
            record = {
                "settings": settings,
                "checksums": checksums,
                "probes": self._probes(),
                "recipe": vars(self.recipe),
            }
            return json.loads(json.dumps(record))

    def _probes(self) -> dict[str, _probes.Fingerprint | None]:
        model, objective, source = self.model, self.step.objective, self.feed.source
        found = dict.fromkeys(_TOLERANCES)
        if model.params is not None:
            found[_WEIGHTS] = _probes.fingerprint(*jax.tree.leaves(model.weights))
        if self.rates is None:
            found[_OPTIMIZER] = _fingerprints.of_optimizer(self.step.optimizer, model.net.weight_shapes[0])
        if callable(objective.cost):
            batch = self.feed.data.images[:1], self.feed.data.labels[:1]
            _, targets = jax.eval_shape(lambda: model.transform.with_targets(*batch, task=objective.task))
            found["cost function"] = _fingerprints.of_cost(objective, targets, source.batch_size)
        if self.step.augment is not None:
            found["augmentation"] = _fingerprints.of_augmentation(self.step, self.feed.data, source.batch_size)
        # The first batches of an iterable that shuffles give other statistics each time.
        if isinstance(source.data, Dataset | list | tuple) or model.params is not None:
            mean, scale = self.transform.mean, self.transform.scale
            found["transform's mean or scale"] = _probes.fingerprint(
                0 if mean is None else mean, 1 if scale is None else scale
            )
        return found

    def differences(self, record: dict[str, Any], file: ModelFile) -> list[str]:
        """Say how a checkpoint's run differs from the one that gave `record`."""
        saved = file.header["run"] | {part: own | file.header["run"].get(part, {}) for part, own in _UNSAID.items()}
        changed = [] if self._is_the_net_of(file) else ["net"]
        changed += [name for name, value in saved.get("checksums", {}).items() if value != record["checksums"][name]]
        for name, value in saved["probes"].items():
            same = _probes.agree(value, record["probes"][name], _TOLERANCES[name])
            changed += [] if same or (name == _WEIGHTS and not changed and self._starts_from(file)) else [name]
        if file.header["format"] == 1:
            changed += self._changed_since_format_1(file)
        return [
            f"its {name} was {saved['settings'][name]}, and is now {value}"
            for name, value in record["settings"].items()
            if saved["settings"].get(name, value) != value
        ] + [f"the {name} changed" for name in changed]

    def _is_the_net_of(self, file: ModelFile) -> bool:
        """A user's class may have moved to another module, and a layer may have gained an option since."""
        saved, own = dict(file.header["net"]), json.loads(self.model.net.to_json())
        layers = saved.pop("layers"), own.pop("layers")
        if saved != own or len(layers[0]) != len(layers[1]):
            return False
        pairs = zip(*layers, strict=True)
        same = all(old[name] == new.get(name) for old, new in pairs for name in old if name != "class")
        return same and same_probes(file.header["probes"], layer_probes(self.model.net))

    def _starts_from(self, file: ModelFile) -> bool:
        """Tell whether the model is what Ctrl-C returned, as when `model, _ = fit(model, ...)` is run again."""
        run = file.header["run"]
        if self.model.params is None or run["probes"][_WEIGHTS] is None or not run["history"]["interrupted"]:
            return False
        shapes = self.model.net.weight_shapes
        saved = file.tree("best", shapes)[0] if run["history"]["best_epoch"] else file.tree("params", shapes[0])
        return all(map(np.array_equal, jax.tree.leaves(saved), jax.tree.leaves(self.model.params), strict=True))

    def _changed_since_format_1(self, file: ModelFile) -> list[str]:
        """Format 1 kept checksums of a sample of a `Dataset` and of its transform, and nothing of the rest."""
        run, data, changed = file.header["run"], self.feed.data, []
        if run["history"]["loss"] and bool(run["history"]["validation_loss"]) != (self.stopping.validation is not None):
            changed.append("validation set")
        if "data's checksum" not in run["settings"]:
            return changed
        labels = np.asarray(data.labels[:: 1 if data.labels.ndim == 1 else max(len(data) // 64, 1)])
        if zlib.crc32(data.sample().tobytes() + labels.tobytes()) != run["settings"]["data's checksum"]:
            changed.append("training data")
        saved, fields = file.header["transform"], self.transform.to_dict()
        fields = {name: fields[name] for name in saved if name != "pixel_range"} | {"pixel_max": saved["pixel_max"]}
        if (
            not self.transform.framing.is_plain
            or zlib.crc32(repr(fields).encode()) != run["settings"]["transform's checksum"]
        ):
            changed.append("transform")
        return changed


def _data_checksum(data: object) -> Any:
    if isinstance(data, Dataset):
        return _checksum(data.images, data.labels)
    if isinstance(data, list | tuple):
        return _checksum(*(np.asarray(array) for batch in data for array in batch))
    return _examples_checksum(getattr(data, "dataset", None))  # its batches may be shuffled and augmented


def _examples_checksum(examples: object) -> list[Any] | None:
    """Describe what a PyTorch loader draws from: its arrays, or its list of (file, label), or else its length."""
    if hasattr(examples, "tensors"):
        return [_checksum(np.asarray(tensor)) for tensor in examples.tensors]
    if hasattr(examples, "imgs") and hasattr(examples, "classes"):
        return [zlib.crc32(ascii([(os.path.basename(file), label) for file, label in examples.imgs]).encode())]
    return [len(examples)] if isinstance(examples, Sized) else None


def _checksum(*arrays: AnyArray) -> int:
    """Give a checksum of the values, in which the width of integer labels plays no part."""
    checksum = 0
    for part in (part for array in arrays for part in _tasks.in_parts(array)):
        values = part.astype(np.int64) if part.ndim == 1 and part.dtype.kind in "iu" else np.ascontiguousarray(part)
        checksum = zlib.crc32(values.reshape(-1).view(np.uint8).data, checksum)
    return checksum
