"""The keys under which checkpoints store callbacks' state are part of the stored format."""

import importlib
import pkgutil

from composer import Callback

import callbacks
from callbacks.nan_guard import NanGuard
from callbacks.update import Update
from dalsegno.training.callback_state import CallbackStates
from llm.config.callbacks import NanGuardConfig
from llm.training.loss_scaler import LossScaler
from llm.training.step import StepStatus

# The class names of release 1, by the module that has each today. Rename a module here; never change a key.
RELEASE_1_KEYS = {
    "checkpointer": "Checkpointer",
    "compile_cache": "CompileCache",
    "deferred_gradient_sync": "DeferredSync",
    "garbage_collection": "GarbageCollection",
    "load_balancing": "LoadBalancing",
    "nan_guard": "NanGuard",
    "profiler": "Profiler",
    "sample_generator": "Samples",
    "stability_monitor": "Stability",
    "step_seed": "StepSeed",
    "step_timer": "StepSplit",
    "task_evaluator": "Tasks",
    "throughput_monitor": "Throughput",
    "update": "Gradients",
    "validation_metrics": "Validation",
    "weight_averaging": "Averaging",
}


def built_in_classes():
    for module_info in pkgutil.iter_modules(callbacks.__path__):
        module = importlib.import_module(f"callbacks.{module_info.name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Callback) and value.__module__ == module.__name__:
                yield module_info.name, value


def test_release_1s_keys_stay_and_no_new_key_can_be_a_users_class_name():
    keys = {module: cls.state_key for module, cls in built_in_classes() if hasattr(cls, "state_key")}
    assert {module: key for module, key in keys.items() if key.isidentifier()} == RELEASE_1_KEYS


def test_every_callback_with_state_declares_its_key():
    stateful = [cls for _, cls in built_in_classes() if "state_dict" in vars(cls)]
    assert NanGuard in stateful
    assert [cls for cls in stateful if "state_key" not in vars(cls)] == []


def build_update(status):
    return Update(status, clip_norm=None, skip_non_finite=True, loss_scaler=LossScaler(), router_loads=None)


def test_release_1s_state_is_restored_amid_a_bad_stretch():
    stored = {
        "LossScaler": {"scale": 512.0, "good_steps": 7},
        "NanGuard": {"baseline": [3.0, 2.5], "spike": [9.0], "skips": 1, "onset": [5, 48]},
    }
    status = StepStatus()
    update = build_update(status)
    guard = NanGuard(NanGuardConfig(), status)
    states = CallbackStates()
    states.add_built_in([update, guard])
    states.load_state_dict(stored)
    assert (update.loss_scaler.scale, update.loss_scaler.good_steps) == (512.0, 7)
    assert (guard.onset.step, guard.onset.position, status.suspect) == (5, 48, True)
    assert states.state_dict() == stored | {"NanGuard": stored["NanGuard"] | {"onset": (5, 48)}}


def test_a_programs_callbacks_are_keyed_by_class_name_and_numbered_as_in_release_1():
    def users_callback(name):
        return type(name, (Callback,), {"state_key": "unrelated"})()

    states = CallbackStates()
    states.add_built_in([build_update(StepStatus())])
    states.add_by_class_name([users_callback(name) for name in ("Update", "Gradients", "Count", "Count")])
    assert list(states.by_key) == ["Gradients", "LossScaler", "Update", "Gradients-1", "Count", "Count-1"]
