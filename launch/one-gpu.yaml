# Accelerate: one GPU
#   accelerate launch --quiet --config_file one-gpu.yaml -m wbgan_dist train PRESET data.path=SHARDS
distributed_type: MULTI_GPU  # unlike NO, its launcher gives a stopped run 30 s to save
num_processes: 1
