# DeepSpeed ZeRO-1, which shares out the optimizer's moments.
# The run's own flags set the batch, accumulation, clipping and precision.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 1
  zero3_init_flag: false
