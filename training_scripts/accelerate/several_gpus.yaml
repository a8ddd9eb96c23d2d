# DDP on one machine. Pass --num_processes for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
