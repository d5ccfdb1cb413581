"""Makes jax.distributed.initialize() work without arguments, and lets a JAX rank be stopped."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any

from _dtrain import channel, harmless, imports, rank
from _dtrain.probe import world

PREEMPTION = "JAX_ENABLE_PREEMPTION_SERVICE"


def _config() -> Any:
    return sys.modules["jax._src.config"]


def _missing_variables(given: dict[str, Any]) -> dict[str, str]:
    variables = world.variables_for("jax")
    if PREEMPTION in variables and os.environ.get(PREEMPTION, "false") == "false":
        _config().update(PREEMPTION.lower(), False)
    # JAX would also choose the rank's GPU by these, unlike in a program that places itself.
    if given.get("process_id") is not None or given.get("cluster_detection_method") is not None:
        return {}
    ours = variables.get("JAX_COORDINATOR_ADDRESS", "")
    address = given.get("coordinator_address") or os.environ.get("JAX_COORDINATOR_ADDRESS", ours)
    if address == ours and ours.startswith("127."):
        variables["JAX_COORDINATOR_BIND_ADDRESS"] = ours
    return {name: value for name, value in variables.items() if name not in os.environ}


def _report_preemption_service(state: Any) -> None:
    if state.preemption_sync_manager is not None and channel.current is not None:
        channel.current.send_plain("SwallowsSigterm")


def _watch_initialize(distributed: Any) -> None:
    # A standby's packages may hold the public function already, but that looks this one up.
    original = distributed.State.initialize

    @functools.wraps(original)
    def initialize(*arguments: object, **options: object) -> None:
        lent: dict[str, str] = {}
        with harmless:
            lent = _missing_variables(
                inspect.signature(original).bind(*arguments, **options).arguments
            )
        os.environ.update(lent)
        try:
            original(*arguments, **options)
        finally:
            for name in lent:
                del os.environ[name]
        with harmless:
            _report_preemption_service(distributed.global_state)
            remedy = "Call jax.distributed.initialize() without arguments, and give --framework jax"
            world.check("JAX", distributed.global_state.num_processes, remedy)

    distributed.State.initialize = initialize


def _watch_preemption(utilities: Any) -> None:
    """A program that asks whether it is to save and stop, as Orbax does, gets the service back."""
    original = utilities.reached_preemption_sync_point
    state = sys.modules["jax._src.distributed"].global_state

    @functools.wraps(original)
    def reached_preemption_sync_point(step_id: int) -> object:
        if state.client is not None and state.preemption_sync_manager is None:
            with harmless:
                if PREEMPTION in world.variables_for("jax"):
                    _config().update(PREEMPTION.lower(), True)
                    state.initialize_preemption_sync_manager()
                    _report_preemption_service(state)
        return original(step_id)

    utilities.reached_preemption_sync_point = reached_preemption_sync_point


def _watch_backends(bridge: Any) -> None:
    start_backend = bridge._init_backend

    def look(backend: Any) -> None:
        remedy = "Call jax.distributed.initialize() before any other use of JAX"
        world.check("JAX", len({device.process_index for device in backend.devices()}), remedy)

    def init_backend(platform: str) -> object:
        backend = start_backend(platform)
        with harmless:
            # The hosts of a TPU find each other without it. Otherwise it has been checked already.
            is_apart = sys.modules["jax._src.distributed"].global_state.client is None
            if is_apart and (
                platform == "tpu"
                or not bridge.hardware_utils.num_available_tpu_chips_and_device_id()[0]
            ):
                look(backend) if world.framework() == "jax" else world.doubt(lambda: look(backend))
        return backend

    bridge._init_backend = init_backend


def install(_jax: object) -> None:
    distributed: Any = sys.modules["jax._src.distributed"]
    _watch_initialize(distributed)
    imports.after("jax._src.xla_bridge", _watch_backends)
    imports.after("jax.experimental.multihost_utils", _watch_preemption)
    # Left alone, JAX's Gloo needs the host's name to resolve to an address that others reach.
    if interface := rank.launch_variables.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        native = distributed._jax
        native.make_gloo_tcp_collectives = functools.partial(
            native.make_gloo_tcp_collectives, interface=interface
        )
