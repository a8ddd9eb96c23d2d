# DDP on machines that share the output folder. Launch it on each, with its own --machine_rank and
# the --main_process_ip of rank 0. num_processes counts the GPUs of all machines together.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
