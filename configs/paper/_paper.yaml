# What all the paper's experiments share.
train: {epochs: 200}
sinkhorn: {cost: normalized}
log: {early_steps: 1000}  # W spikes at the start
