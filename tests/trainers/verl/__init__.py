import os

# verl reads these when it is imported.
os.environ.update(VERL_USE_EXTERNAL_MODULES="tests.trainers.verl.cpu_platform", VERL_PLATFORM="cpu")
os.environ.update(RAY_USAGE_STATS_ENABLED="0", WANDB_MODE="disabled")
