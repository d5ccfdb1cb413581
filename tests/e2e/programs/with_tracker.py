"""Logs to step 10, is killed at step 6 if it may restart, and then repeats from step 4."""

import os
import sys
import time

import dtrain
import faults

attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
tracker = os.environ.get("OWN_TRACKER") if rank == 0 else None
if tracker == "mlflow":
    import mlflow

    mlflow.set_experiment(os.environ["OWN_PLACE"])
    mlflow.start_run()
    mlflow.log_param("began_in", attempt)

    def own_log(step):
        mlflow.log_metric("own", step + attempt / 2, step=step)
elif tracker == "wandb":
    import wandb

    run = wandb.init(project=os.environ["OWN_PLACE"], settings=wandb.Settings(x_disable_stats=True))

    def own_log(step):
        run.log({"own": step}, step=step)
elif tracker == "clearml":
    from clearml import Task

    Task._report_subprocess_enabled = False  # Or it takes 20 s to end.
    nothing = {
        "auto_connect_frameworks": {"detect_repository": False},
        "auto_resource_monitoring": False,
    }
    task = Task.init(os.environ["OWN_PLACE"], "mine", **nothing)

    def own_log(step):
        task.get_logger().report_scalar("own", "own", step, step)


def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


for step in range(4 if attempt else 1, 11):
    dtrain.log(loss=step + attempt / 2, step=step)
    if tracker:
        own_log(step)
    if step == 6 and not attempt:
        if rank == 0:
            open("step6", "w").close()
        await_file("go" if "--waits" in sys.argv else "step6")
        faults.strike(rank)
        while os.environ.get("FAULT"):
            time.sleep(1)
