"""`--attach`: adds the package's line to each trainer, and stands in for other launchers."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import runpy
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from _dtrain import imports, notices, rank

# Each module that has a Trainer, the method that trains, and the package's integration.
TRAINERS = {
    "transformers.trainer": ("train", "transformers"),
    "lightning.pytorch.trainer.trainer": ("fit", "lightning"),
    "pytorch_lightning.trainer.trainer": ("fit", "lightning"),
}
# What `accelerate launch` passes to a script, apart from its place in the job.
SETTINGS = ("ACCELERATE_", "FSDP_", "MEGATRON_LM_", "PARALLELISM_CONFIG_")

_attached: list[str] = []
_applied: set[str] = set()


def install() -> None:
    for name in TRAINERS:
        imports.after(name, _watch_trainer)
    imports.after("accelerate.commands.launch", _take_over_launching)
    imports.after("torch.distributed.run", _take_over_torchrun)
    imports.after("trl.cli.commands.training", _take_over_trl)
    imports.after("accelerate", _honour_config)
    atexit.register(_tell_if_unused)


def _watch_trainer(module: ModuleType) -> None:
    method, framework = TRAINERS[module.__name__]
    own = getattr(module.Trainer, method)

    @functools.wraps(own)
    def train(trainer: Any, *arguments: Any, **options: Any) -> Any:
        callbacks = getattr(trainer, "callback_handler", trainer).callbacks
        kinds = (kind for one in callbacks for kind in type(one).__mro__)
        if not any(kind.__module__.startswith("dtrain.integrations.") for kind in kinds):
            _integration(framework).attach(trainer)
        _attached.append(framework)
        return own(trainer, *arguments, **options)

    setattr(module.Trainer, method, train)


def _integration(framework: str) -> Any:
    try:
        return importlib.import_module(f"dtrain.integrations.{framework}")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("dtrain"):
            raise
        sys.exit(
            f"--attach needs dtrain's Python package, which {sys.executable} lacks; install it"
        )


def _tell_if_unused() -> None:
    if not _attached and not rank.has_failed:
        notices.say(
            "attach",
            "warning: --attach found no trainer of Transformers or Lightning, so it has saved "
            "nothing. A loop of your own needs a dtrain.Checkpointer",
        )


def _apply(arguments: Any, prepare: Any) -> None:
    """Accelerate's own code turns its config into variables."""
    size = int(rank.launch_variables["WORLD_SIZE"])
    if arguments.num_processes not in (1, size) and arguments.has_config:
        sys.exit(
            f"Accelerate's settings ask for {arguments.num_processes} processes, and this job has "
            f"{size}. Give dtrain launch --world-size {arguments.num_processes}, or change "
            "num_processes"
        )
    for name in _applied:
        os.environ.pop(name, None)
    # The launcher has placed the ranks, so Accelerate needs no address and no free port.
    arguments.num_machines, arguments.machine_rank, arguments.main_process_port = 1, 0, 0
    prepared = prepare(arguments)
    variables = prepared[1] if isinstance(prepared, tuple) else prepared
    _applied.update(
        name for name in variables if name.startswith(SETTINGS) and name not in os.environ
    )
    os.environ.update({name: variables[name] for name in _applied if name in variables})


def _run_here(prepare: Any, arguments: Any) -> None:
    _apply(arguments, prepare)
    if arguments.training_script:
        _run_script_of(arguments)


def _run_script_of(arguments: Any) -> None:
    """torchrun's arguments and those of `accelerate launch` have the same names."""
    if arguments.no_python:
        sys.exit("--attach cannot follow another launcher's --no-python; give dtrain that program")
    _run_script([arguments.training_script, *arguments.training_script_args], arguments.module)


def _run_script(words: list[str], is_module: bool = False) -> None:
    sys.argv[:] = words
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


def _take_over_torchrun(torchrun: Any) -> None:
    torchrun.run = _run_script_of


def _take_over_trl(training: Any) -> None:
    """With one device it starts a plain Python, which would have no probe."""
    training.subprocess = SimpleNamespace(run=lambda words, **_: _run_script(words[1:]))


def _take_over_launching(launch: Any) -> None:
    """A tool may start ranks of its own. Its script runs in this one instead."""
    own = launch.launch_command
    launch.simple_launcher = functools.partial(_run_here, launch.prepare_simple_launcher_cmd_env)
    launch.multi_gpu_launcher = functools.partial(_run_here, launch.prepare_multi_gpu_env)
    launch.deepspeed_launcher = functools.partial(_run_here, launch.prepare_deepspeed_cmd_env)

    def refuse(*_: object) -> None:
        sys.exit("dtrain cannot honour Accelerate's settings for TPUs or SageMaker")

    @functools.wraps(own)
    def launch_command(arguments: Any) -> None:
        arguments.config_file = (
            arguments.config_file or rank.launch_variables["DTRAIN_ATTACH"] or None
        )
        is_given = arguments.config_file or arguments.num_processes is not None
        arguments.has_config = is_given or os.path.isfile(launch.default_config_file)
        # Without a config, it would count this machine's GPUs and warn of its defaults.
        arguments.quiet = True
        own(arguments)

    launch.tpu_launcher = launch.tpu_pod_launcher = launch.sagemaker_launcher = refuse
    launch.launch_command = launch_command


def _honour_config(_accelerate: ModuleType) -> None:
    """Unlike other faults of the probe, a config that cannot be honoured ends the program."""
    try:
        launch = importlib.import_module("accelerate.commands.launch")
        if rank.launch_variables["DTRAIN_ATTACH"] or os.path.isfile(launch.default_config_file):
            launch.launch_command(launch.launch_command_parser().parse_args([""]))
    except Exception as error:
        sys.exit(f"cannot honour Accelerate's config: {error}")
