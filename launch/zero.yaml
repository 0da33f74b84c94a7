# Accelerate: DeepSpeed's ZeRO, on one node or several
#   accelerate launch --quiet --config_file zero.yaml -m wbgan_dist train PRESET data.path=SHARDS
# For several nodes, add --num_machines, --num_processes, --machine_rank and --main_process_ip.
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard
