# For scripts that call ringspan.parallelize themselves, such as examples/finetune.py.
# accelerate only starts the ranks. Pass --num_processes to start more than two.
compute_environment: LOCAL_MACHINE
# Also without a GPU: MULTI_CPU would silently start a single process.
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
