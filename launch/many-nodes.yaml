# Accelerate: several nodes
# On each node, with its own --machine_rank:
#   accelerate launch --quiet --config_file many-nodes.yaml --machine_rank 0 --main_process_ip FIRST_NODE \
#     -m wbgan_dist train PRESET data.path=SHARDS
distributed_type: MULTI_GPU
num_machines: 4
num_processes: 32  # the total over all nodes
main_process_port: 29500
