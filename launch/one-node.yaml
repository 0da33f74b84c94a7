# Accelerate: the GPUs of one node
#   accelerate launch --quiet --config_file one-node.yaml --num_processes 4 -m wbgan_dist train PRESET data.path=SHARDS
distributed_type: MULTI_GPU
num_processes: 8
