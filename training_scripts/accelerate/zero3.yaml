# DeepSpeed ZeRO-3, which shares out moments, gradients and weights.
# The run's own flags set the batch, accumulation, clipping and precision.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false
