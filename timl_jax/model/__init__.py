"""A net with its weights: prediction, evaluation and the model file."""

from timl_jax.model._batching import over_batches, padded
from timl_jax.model._evaluation import MEASURES, Evaluation
from timl_jax.model._heads import task_for_targets, unsaid_task
from timl_jax.model._image_files import ImageFiles
from timl_jax.model._model import Model
from timl_jax.model._model_file import ModelFile, load, load_train_state, save, write_model
from timl_jax.model._objective import Cost, Objective, Totals, checked_cost
from timl_jax.model._predicting import maps_of, predict_files
from timl_jax.model._prepared import Forward, Job
from timl_jax.model._scoring import evaluate_checked
from timl_jax.model._seen import Seen
from timl_jax.model._state import TrainState
from timl_jax.model._tensors import read_tensors
from timl_jax.model._tiles import best_classes, gives_maps

__all__ = [
    "MEASURES",
    "Cost",
    "Evaluation",
    "Forward",
    "ImageFiles",
    "Job",
    "Model",
    "ModelFile",
    "Objective",
    "Seen",
    "Totals",
    "TrainState",
    "best_classes",
    "checked_cost",
    "evaluate_checked",
    "gives_maps",
    "load",
    "load_train_state",
    "maps_of",
    "over_batches",
    "padded",
    "predict_files",
    "read_tensors",
    "save",
    "task_for_targets",
    "unsaid_task",
    "write_model",
]
