# accelerate launch --config_file configs/ddp.yaml --num_processes 8 train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
parallelism_config:
  parallelism_config_cp_size: 2  # data parallelism takes the remaining processes
